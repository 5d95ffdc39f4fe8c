//! Messages that must not be lost to a full post queue. There are a few for each pending call.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use crate::{Context, Error, Peer, RequestId};

const RETRY_AFTER: Duration = Duration::from_millis(1);

pub(super) struct Outbox {
    id: RequestId<[u8]>,
    waiting: BTreeMap<Peer, VecDeque<Vec<u8>>>,
}

impl Outbox {
    pub fn new(id: RequestId<[u8]>) -> Self {
        Self { id, waiting: BTreeMap::new() }
    }

    pub fn is_backed_up(&self, peer: Peer) -> bool {
        self.waiting.contains_key(&peer)
    }

    pub fn waiting_for(&self, peer: Peer) -> usize {
        self.waiting.get(&peer).map_or(0, VecDeque::len)
    }

    pub fn send(&mut self, context: &mut Context, peer: Peer, message: &[u8]) {
        if self.is_backed_up(peer) || must_wait(context, peer, self.id, message) {
            self.waiting.entry(peer).or_default().push_back(message.to_vec());
            context.wake_at(context.now() + RETRY_AFTER);
        }
    }

    pub fn retry(&mut self, context: &mut Context) {
        self.waiting.retain(|&peer, messages| {
            while messages
                .front()
                .is_some_and(|message| !must_wait(context, peer, self.id, message))
            {
                messages.pop_front();
            }
            !messages.is_empty()
        });
        if !self.waiting.is_empty() {
            context.wake_at(context.now() + RETRY_AFTER);
        }
    }
}

/// Tries to post. A message for a peer that has gone needs no second try.
fn must_wait(context: &mut Context, peer: Peer, id: RequestId<[u8]>, message: &[u8]) -> bool {
    matches!(context.post(peer, id, message), Err(Error::Full | Error::ReturnedUnread))
}
