//! What the dispatcher shares with whoever answers a call later, on any thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::load::{Charge, Load, STREAMS_STOP_AT};
use crate::Peer;
use crate::rpc::answer::Answer;
use crate::rpc::window::Window;
use crate::rpc::wire::{AnswerCode, HEADER_BYTES, is_one_way};

/// About what a waiting answer takes besides its bytes.
const OVERHEAD_BYTES: usize = 128;

/// A call's peer and its number.
pub(super) type CallKey = (Peer, u32);

/// Gives the next encoded item of a stream, or its end.
pub(super) type ItemSource = Box<dyn FnMut() -> Answer + Send>;

/// What a responder, a sink or a task leaves in the server's mailbox.
pub(super) enum Command {
    /// An answer to send, with the charge for its bytes. A final one also has the charge for its call.
    Answer(Arc<Token>, Answer, Charge, Option<Charge>),
    /// An iterator that takes the place of the call's sink, and the charge for the call.
    Feed(Arc<Token>, ItemSource, Charge),
    /// So much has been sent on this connection that its calls which have stopped can go on.
    Room(Arc<Load>),
}

/// One call that is answered later.
pub(in crate::rpc) struct Token {
    pub load: Arc<Load>,
    pub(super) key: CallKey,
    pub window: Window,
    pub(super) is_over: AtomicBool,
    /// Whether it is among its connection's calls that wait for room.
    pub(super) is_stopped: AtomicBool,
    /// Whether its procedure has been paused for that, and so may be holding what others need.
    pub is_paused: AtomicBool,
}

impl Token {
    pub fn number(&self) -> u32 {
        self.key.1
    }

    /// Whether the call has had its final answer, perhaps without its procedure.
    pub fn is_over(&self) -> bool {
        self.is_over.load(Ordering::SeqCst)
    }

    /// Whether nobody wants the answer.
    pub fn is_cancelled(&self) -> bool {
        self.is_over() || is_one_way(self.number())
    }

    pub fn end(&self) {
        self.is_over.store(true, Ordering::SeqCst);
        self.window.wake();
    }

    /// Whether its stream may make another item.
    pub fn has_room(self: &Arc<Self>) -> bool {
        self.window.has_room() && self.load.has_room(STREAMS_STOP_AT, self)
    }

    /// Counts `answer` against the window, if it is an item.
    pub(super) fn count(&self, answer: &Answer) {
        if answer.code == AnswerCode::Item {
            self.window.on_sent(answer.message.len() - HEADER_BYTES);
        }
    }

    /// Passes on an answer that is not the last.
    pub fn send(self: &Arc<Self>, answer: Answer) {
        debug_assert!(!answer.code.is_final());
        self.count(&answer);
        self.put(answer, None);
    }

    fn put(self: &Arc<Self>, answer: Answer, call: Option<Charge>) {
        let bytes = self.load.charge_unsent(answer.message.len() + OVERHEAD_BYTES);
        self.load.server.mailbox.put(Command::Answer(Arc::clone(self), answer, bytes, call));
    }
}

/// The right to end a call, which is used at most once.
pub(in crate::rpc) struct ReplyHandle {
    pub token: Arc<Token>,
    /// Gone once the call has been finished.
    charge: Option<Charge>,
    /// Whether a drop answers the call.
    pub answers_when_dropped: bool,
}

impl ReplyHandle {
    /// The server keeps `kept_bytes` of the call's request.
    pub(super) fn new(token: Arc<Token>, kept_bytes: usize) -> Self {
        Self { charge: Some(token.load.charge_call(kept_bytes)), token, answers_when_dropped: true }
    }

    /// Gives the final answer, unless that has been done.
    pub fn finish(&mut self, answer: Answer) {
        debug_assert!(answer.code.is_final());
        if let Some(charge) = self.charge.take() {
            self.token.put(answer, Some(charge));
        }
    }

    pub fn has_finished(&self) -> bool {
        self.charge.is_none()
    }

    pub(super) fn feed(&mut self, source: ItemSource) {
        if let Some(charge) = self.charge.take() {
            let feed = Command::Feed(Arc::clone(&self.token), source, charge);
            self.token.load.server.mailbox.put(feed);
        }
    }
}

impl Drop for ReplyHandle {
    fn drop(&mut self) {
        if self.answers_when_dropped && !self.has_finished() {
            let is_panic = std::thread::panicking();
            self.finish(Answer::bare(if is_panic {
                AnswerCode::Panicked
            } else {
                AnswerCode::Abandoned
            }));
        }
    }
}
