//! One subscriber, and the messages that are held back for it.

use std::cell::OnceCell;
use std::collections::{HashMap, VecDeque};

use bytes::Bytes;

use super::pace::Pace;
use crate::cell::PAYLOAD_BYTES;
use crate::{Context, Peer, RequestId, Result};

/// The endpoint copies a message of up to about this length in any case.
const MAX_COPIED_BYTES: usize = 400;

/// A message that is being published.
pub(super) struct Message<'a> {
    key: Option<u64>,
    bytes: &'a [u8],
    /// The one copy that subscribers share, once any needs it.
    shared: OnceCell<Bytes>,
}

impl<'a> Message<'a> {
    pub fn new(key: Option<u64>, bytes: &'a [u8]) -> Self {
        Self { key, bytes, shared: OnceCell::new() }
    }

    fn share(&self) -> Bytes {
        self.shared.get_or_init(|| Bytes::copy_from_slice(self.bytes)).clone()
    }
}

pub(super) struct Subscriber {
    pub peer: Peer,
    id: RequestId<[u8]>,
    /// The messages that are held back, each with its key. One that replaces another takes its place.
    held: VecDeque<(Option<u64>, Bytes)>,
    held_bytes: usize,
    /// The place of each key among all messages that have ever been held, and that of the first in `held`.
    places: HashMap<u64, usize>,
    first_place: usize,
    pace: Pace,
}

fn cost(bytes: &[u8]) -> usize {
    bytes.len().max(PAYLOAD_BYTES)
}

impl Subscriber {
    pub fn new(peer: Peer, id: RequestId<[u8]>) -> Self {
        let (held, places) = Default::default();
        Self { peer, id, held, held_bytes: 0, places, first_place: 0, pace: Pace::new() }
    }

    /// Whether it waits for confirmations, to send more or to time them.
    #[inline]
    pub fn is_waiting(&self) -> bool {
        !self.held.is_empty() || self.pace.is_timing()
    }

    #[inline]
    pub fn behind_bytes(&self, context: &Context) -> usize {
        self.held_bytes + context.excess_bytes(self.peer)
    }

    /// Sends `message`, or holds it back if it or an earlier one may yet be replaced.
    #[inline]
    pub fn offer(&mut self, context: &mut Context, message: &Message<'_>) -> Result<()> {
        if !self.held.is_empty() || message.key.is_some() && !self.has_room(context) {
            self.hold(message);
            return Ok(());
        }
        if message.bytes.len() <= MAX_COPIED_BYTES {
            context.enqueue(self.peer, self.id, [message.bytes])?;
        } else {
            context.enqueue(self.peer, self.id, message.share())?;
        }
        if message.key.is_some() {
            self.on_sent(context);
        }
        Ok(())
    }

    fn hold(&mut self, message: &Message<'_>) {
        self.held_bytes += cost(message.bytes);
        let end = self.first_place + self.held.len();
        let place = message.key.map_or(end, |key| *self.places.entry(key).or_insert(end));
        match self.held.get_mut(place - self.first_place) {
            Some((_, old)) => self.held_bytes -= cost(&std::mem::replace(old, message.share())),
            None => self.held.push_back((message.key, message.share())),
        }
    }

    /// Sends the messages that are held back: `all` of them, or as many as its pace allows.
    pub fn send_held(&mut self, context: &mut Context, all: bool) -> Result<()> {
        while let Some(&(key, _)) = self.held.front()
            && (all || key.is_none() || self.has_room(context))
        {
            let (_, bytes) = self.held.pop_front().expect("there is a first");
            self.first_place += 1;
            self.held_bytes -= cost(&bytes);
            context.enqueue(self.peer, self.id, bytes)?;
            if let Some(key) = key {
                self.places.remove(&key);
                self.on_sent(context);
            }
        }
        if self.held.is_empty() && self.pace.is_timing() {
            self.pace.on_confirmed(context.confirmed(self.peer), || context.now());
            context.wake_on_room(self.peer);
        }
        debug_assert_eq!(self.held.is_empty(), self.held_bytes == 0);
        debug_assert!(self.places.len() <= self.held.len());
        Ok(())
    }

    /// Whether its pace allows another message that has a key. If not, the topic is woken when it may.
    fn has_room(&mut self, context: &mut Context) -> bool {
        self.pace.on_confirmed(context.confirmed(self.peer), || context.now());
        let has_room = self.pace.has_room(|| context.now());
        if !has_room {
            context.wake_on_room(self.peer);
        }
        has_room
    }

    fn on_sent(&mut self, context: &Context) {
        self.pace.on_sent(context.confirmed(self.peer) + context.unconfirmed(self.peer) as u64);
    }
}
