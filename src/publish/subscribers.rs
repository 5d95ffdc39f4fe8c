//! The subscribers of one topic.

use std::collections::{BTreeSet, HashMap};
use std::fmt::Display;

use super::subscriber::{Message, Subscriber};
use crate::logging::log_now;
use crate::{Cause, Context, Failure, Peer, RequestId, Result, Returned};

pub(super) struct Subscribers {
    id: RequestId<[u8]>,
    /// How the log names the topic.
    name: String,
    max_behind_bytes: usize,
    all: Vec<Subscriber>,
    /// Where each is in `all`.
    places: HashMap<Peer, usize>,
    /// Those that wait for confirmations.
    waiting: BTreeSet<Peer>,
}

impl Subscribers {
    pub fn new<A: ?Sized>(id: RequestId<A>, max_behind_bytes: usize) -> Self {
        let (all, places, waiting) = Default::default();
        let name = format!("{id:?}");
        Self { id: RequestId::new(id.number()), name, max_behind_bytes, all, places, waiting }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Subscriber> {
        self.all.iter()
    }

    pub fn add(&mut self, peer: Peer) {
        self.places.entry(peer).or_insert_with(|| {
            self.all.push(Subscriber::new(peer, self.id));
            self.all.len() - 1
        });
    }

    pub fn remove(&mut self, peer: Peer) {
        let Some(place) = self.places.remove(&peer) else { return };
        self.all.swap_remove(place);
        if let Some(moved) = self.all.get(place) {
            self.places.insert(moved.peer, place);
        }
        self.waiting.remove(&peer);
    }

    pub fn publish(&mut self, context: &mut Context, key: Option<u64>, bytes: &[u8]) -> Result<()> {
        // A subscriber that is being lost has a limit of 0.
        let limits = self.all.iter().map(|each| (each.peer, context.max_message_bytes(each.peer)));
        let mut limits = limits.filter(|&(_, limit)| limit > 0).peekable();
        if let Some(&(first, _)) = limits.peek()
            && limits.all(|(_, limit)| limit < bytes.len())
        {
            // This fails, with the limit.
            return context.enqueue(first, self.id, [bytes]);
        }
        let message = Message::new(key, bytes);
        let mut failed = Vec::new();
        for subscriber in &mut self.all {
            let was_waiting = subscriber.is_waiting();
            if subscriber.behind_bytes(context) > self.max_behind_bytes {
                let limit = self.max_behind_bytes;
                failed.push((
                    subscriber.peer,
                    Cause::TooSlow,
                    format!("it is over {limit} bytes behind"),
                ));
            } else if let Err(error) = subscriber.offer(context, &message) {
                failed.push((subscriber.peer, Cause::Unhandled, error.to_string()));
            } else if subscriber.is_waiting() && !was_waiting {
                self.waiting.insert(subscriber.peer);
            }
        }
        for (peer, cause, why) in failed {
            self.disconnect(context, peer, cause, why);
        }
        Ok(())
    }

    /// Sends what has been held back, as far as each subscriber has caught up.
    pub fn send_waiting(&mut self, context: &mut Context) {
        let mut failed = Vec::new();
        self.waiting.retain(|peer| {
            let subscriber = &mut self.all[self.places[peer]];
            failed.extend(subscriber.send_held(context, false).err().map(|error| (*peer, error)));
            subscriber.is_waiting()
        });
        for (peer, error) in failed {
            self.disconnect(context, peer, Cause::Unhandled, error);
        }
    }

    /// Sends all that has been held back for `peer`.
    pub fn send_all(&mut self, context: &mut Context, peer: Peer) {
        if self.waiting.remove(&peer)
            && let Err(error) = self.all[self.places[&peer]].send_held(context, true)
        {
            self.disconnect(context, peer, Cause::Unhandled, error);
        }
    }

    /// Takes the topic's own messages. It takes those of any later topic with the same handler too, so the peer
    /// need not be a subscriber here.
    pub fn on_returned(&mut self, context: &mut Context, returned: &Returned) -> bool {
        let is_ours = returned.handler() == self.id.number();
        if is_ours {
            match returned.failure() {
                Failure::Disconnected(_) => self.remove(returned.peer()),
                failure => self.disconnect(context, returned.peer(), Cause::Unhandled, failure),
            }
        }
        is_ours
    }

    /// Ends a subscriber that would miss a message, so that it knows.
    #[cold]
    fn disconnect(&mut self, context: &mut Context, peer: Peer, cause: Cause, why: impl Display) {
        if let Some(address) = context.peer_addr(peer) {
            log_now!(Warn, "disconnecting {address}, a subscriber to {}: {why}", self.name);
        }
        self.remove(peer);
        context.disconnect_for(peer, cause);
    }
}
