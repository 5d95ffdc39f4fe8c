//! Messages that must not be lost to a full post queue.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use crate::{Context, Error, Peer, RequestId};

/// Posting fails while too many returned requests are unread. Nothing tells a layer when the program
/// has read them, so the layer tries again after this long.
pub(super) const RETRY_AFTER: Duration = Duration::from_millis(10);

/// Keeps each peer's messages in order until its post queue takes them. Each message has a guard
/// `G`, which is dropped then.
pub(super) struct Outbox<G> {
    waiting: BTreeMap<Peer, VecDeque<Waiting<G>>>,
}

type Waiting<G> = (RequestId<[u8]>, Vec<u8>, G);

impl<G> Outbox<G> {
    pub fn new() -> Self {
        Self { waiting: BTreeMap::new() }
    }

    pub fn is_backed_up(&self, peer: Peer) -> bool {
        self.waiting.contains_key(&peer)
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub fn send(
        &mut self,
        context: &mut Context,
        peer: Peer,
        id: RequestId<[u8]>,
        mut message: Vec<u8>,
        guard: G,
    ) {
        if self.is_backed_up(peer) || must_wait(context, peer, id, &mut message) {
            self.waiting.entry(peer).or_default().push_back((id, message, guard));
        }
    }

    /// Posts the waiting messages that now fit. The owner calls this at every wake-up.
    pub fn retry(&mut self, context: &mut Context) {
        self.waiting.retain(|&peer, messages| {
            while let Some((id, message, _)) = messages.front_mut()
                && !must_wait(context, peer, *id, message)
            {
                messages.pop_front();
            }
            !messages.is_empty()
        });
    }

    pub fn forget(&mut self, peer: Peer) {
        self.waiting.remove(&peer);
    }
}

/// Tries to post, and asks for a wake-up if that must be tried again. A message for a peer that has
/// gone needs no second try.
fn must_wait(
    context: &mut Context,
    peer: Peer,
    id: RequestId<[u8]>,
    message: &mut Vec<u8>,
) -> bool {
    match context.post_from(peer, id, message) {
        Err(Error::Full) => context.wake_on_room(peer),
        Err(Error::ReturnedUnread) => context.wake_at(context.now() + RETRY_AFTER),
        _ => return false,
    }
    true
}
