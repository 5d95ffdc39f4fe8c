//! The subscribers of one topic.

use std::collections::{BTreeSet, HashMap};
use std::fmt::Display;

use super::subscriber::{Message, Subscriber};
use crate::unwind::shielded;
use crate::{Context, Error, Failure, Peer, RequestId, Result, Returned};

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
        let mut limits = self.all.iter().map(|each| context.max_message_bytes(each.peer));
        if let Some(limit) = limits.clone().next().filter(|_| limits.all(|it| it < bytes.len())) {
            return Err(Error::TooLarge { bytes: bytes.len(), limit });
        }
        let (message, mut failed) = (Message::new(key, bytes), Vec::new());
        for subscriber in &mut self.all {
            let was_waiting = subscriber.is_waiting();
            if subscriber.behind_bytes(context) > self.max_behind_bytes {
                let limit = self.max_behind_bytes;
                failed.push((subscriber.peer, format!("it is over {limit} bytes behind")));
            } else if let Err(error) = subscriber.offer(context, &message) {
                failed.push((subscriber.peer, error.to_string()));
            } else if subscriber.is_waiting() && !was_waiting {
                self.waiting.insert(subscriber.peer);
            }
        }
        for (peer, why) in failed {
            self.disconnect(context, peer, why);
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
            self.disconnect(context, peer, error);
        }
    }

    /// Sends all that has been held back for `peer`.
    pub fn send_all(&mut self, context: &mut Context, peer: Peer) {
        if self.waiting.remove(&peer)
            && let Err(error) = self.all[self.places[&peer]].send_held(context, true)
        {
            self.disconnect(context, peer, error);
        }
    }

    /// Takes the topic's own messages.
    pub fn on_returned(&mut self, context: &mut Context, returned: &Returned) -> bool {
        let is_ours = returned.handler() == self.id.number();
        if is_ours && self.places.contains_key(&returned.peer()) {
            match returned.failure() {
                Failure::Disconnected(_) => self.remove(returned.peer()),
                failure => self.disconnect(context, returned.peer(), failure),
            }
        }
        is_ours
    }

    /// Ends a subscriber that would miss a message, so that it knows.
    #[cold]
    fn disconnect(&mut self, context: &mut Context, peer: Peer, why: impl Display) {
        if let Some(address) = context.peer_addr(peer) {
            shielded(|| {
                log::warn!("disconnecting {address}, a subscriber to {}: {why}", self.name)
            });
        }
        self.remove(peer);
        context.disconnect(peer);
    }
}
