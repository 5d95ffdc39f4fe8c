//! What the dispatcher shares with whoever answers a call later, on any thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use crate::Peer;
use crate::rpc::answer::Answer;
use crate::rpc::mailbox::Mailbox;
use crate::rpc::window::Window;
use crate::rpc::wire::{AnswerCode, HEADER_BYTES, is_one_way};

/// A peer's streams stop while this many bytes wait to be posted to it.
const STREAMS_STOP_AT: usize = 4 << 20;
/// Streams and procedures that have stopped go on when fewer bytes than this wait.
const RESUME_BELOW: usize = 2 << 20;
/// About what a waiting answer takes besides its bytes.
const OVERHEAD_BYTES: usize = 128;

/// A call's peer and its number.
pub(super) type CallKey = (Peer, u32);

/// Gives the next encoded item of a stream, or its end.
pub(super) type ItemSource = Box<dyn FnMut() -> Answer + Send>;

/// What a responder, a sink or a task leaves in the server's mailbox.
pub(super) enum Command {
    /// An answer to send. After a final one, the service holds nothing more for the call.
    Answer(Arc<Token>, Answer, Charge),
    /// An iterator that takes the place of the call's sink.
    Feed(Arc<Token>, ItemSource),
    /// So much has been posted to this peer that its streams can go on.
    Room(Peer),
}

/// What all pending calls of one peer share: the mailbox, and the count of their unsent bytes.
pub(in crate::rpc) struct Line {
    peer: Peer,
    mailbox: Arc<Mailbox<Command>>,
    /// The bytes of answers that have been made and not yet posted.
    unsent: AtomicUsize,
    /// The count for all peers, which includes those bytes.
    total_queued: Arc<AtomicUsize>,
    /// A stream or a procedure has stopped because too many bytes are unsent.
    wants_room: AtomicBool,
}

impl Line {
    pub(super) fn new(
        peer: Peer,
        mailbox: &Arc<Mailbox<Command>>,
        total: &Arc<AtomicUsize>,
    ) -> Arc<Self> {
        let (mailbox, total_queued) = (Arc::clone(mailbox), Arc::clone(total));
        Arc::new(Self { peer, mailbox, unsent: 0.into(), total_queued, wants_room: false.into() })
    }

    pub(super) fn unsent(&self) -> usize {
        self.unsent.load(Ordering::SeqCst)
    }

    /// Whether fewer than `limit` bytes are unsent. If not, the dispatcher will wake the peer's calls
    /// when few are.
    pub fn has_room(&self, limit: usize) -> bool {
        debug_assert!(limit >= RESUME_BELOW);
        self.unsent() < limit || {
            self.wants_room.store(true, Ordering::SeqCst);
            self.unsent() < limit
        }
    }

    pub(super) fn charge(self: &Arc<Self>, answer: &Answer) -> Charge {
        let bytes = answer.message.len() + OVERHEAD_BYTES;
        self.unsent.fetch_add(bytes, Ordering::SeqCst);
        self.total_queued.fetch_add(bytes, Ordering::Relaxed);
        Charge(Arc::clone(self), bytes)
    }
}

/// Counts an answer's bytes as unsent, until it is dropped.
pub(super) struct Charge(Arc<Line>, usize);

impl Drop for Charge {
    fn drop(&mut self) {
        let Self(line, bytes) = self;
        line.total_queued.fetch_sub(*bytes, Ordering::Relaxed);
        let left = line.unsent.fetch_sub(*bytes, Ordering::SeqCst) - *bytes;
        if left < RESUME_BELOW && line.wants_room.swap(false, Ordering::SeqCst) {
            line.mailbox.put(Command::Room(line.peer));
        }
    }
}

/// One call that is answered later.
pub(in crate::rpc) struct Token {
    pub line: Arc<Line>,
    pub(super) key: CallKey,
    /// How many bytes of its request the server keeps for it.
    pub(super) kept_bytes: usize,
    pub window: Window,
    pub(super) is_over: AtomicBool,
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

    pub(super) fn end(&self) {
        self.is_over.store(true, Ordering::SeqCst);
        self.window.wake();
    }

    /// Whether its stream may make another item.
    pub fn has_room(&self) -> bool {
        self.window.has_room() && self.line.has_room(STREAMS_STOP_AT)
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
        self.put(answer);
    }

    fn put(self: &Arc<Self>, answer: Answer) {
        let charge = self.line.charge(&answer);
        self.line.mailbox.put(Command::Answer(Arc::clone(self), answer, charge));
    }
}

/// The right to end a call, which is used exactly once, if only by being dropped.
pub(in crate::rpc) struct ReplyHandle {
    pub token: Arc<Token>,
    has_finished: bool,
}

impl ReplyHandle {
    pub(super) fn new(token: Arc<Token>) -> Self {
        Self { token, has_finished: false }
    }

    /// Gives the final answer, unless that has been done.
    pub fn finish(&mut self, answer: Answer) {
        debug_assert!(answer.code.is_final());
        if !std::mem::replace(&mut self.has_finished, true) {
            self.token.put(answer);
        }
    }

    pub fn has_finished(&self) -> bool {
        self.has_finished
    }

    pub(super) fn feed(&mut self, source: ItemSource) {
        if !std::mem::replace(&mut self.has_finished, true) {
            self.token.line.mailbox.put(Command::Feed(Arc::clone(&self.token), source));
        }
    }
}

impl Drop for ReplyHandle {
    fn drop(&mut self) {
        if !self.has_finished {
            let is_panic = std::thread::panicking();
            self.finish(Answer::bare(if is_panic {
                AnswerCode::Panicked
            } else {
                AnswerCode::Abandoned
            }));
        }
    }
}
