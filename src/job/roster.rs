//! A rank's view of its job: who is who, where they are, and who has gone.
//!
//! A rank is connected to when it is first needed, which a shared reference must be able to do.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use super::accesses::Outstanding;
use super::error::{Error, Result};
use crate::transfer::Transfers;
use crate::{Cause, Context, Peer, RequestId};

/// The caller's rank, and the rank that it means to call.
pub(super) const INTRODUCE: RequestId<[u32; 2]> = RequestId::named("amcell.job.introduce");

/// The longest message in a job of `size` ranks, transfers aside. Large jobs use less, so that one from every
/// rank at once takes little memory.
pub(super) fn message_bytes(size: usize) -> usize {
    ((64 << 20) / size).clamp(32 << 10, 65 << 10)
}

/// Gives a rank's addresses, or says why it cannot.
pub(super) type LookUp = Box<dyn Fn(usize) -> Result<Vec<SocketAddr>, String> + Send>;

/// What a transfer belongs to: a team's collective, or a tagged send or receive, by their IDs.
#[derive(Clone, Copy)]
pub(super) enum Owner {
    Team(u64),
    Tagged(u64),
}

impl From<u64> for Owner {
    fn from(id: u64) -> Self {
        Self::Tagged(id)
    }
}

/// A rank that this one has called, or has been called by.
pub(super) struct Contact {
    /// The connection that this rank's requests go on.
    pub peer: Peer,
    /// The one that the other's come on. It differs if their calls have crossed by different addresses, or if the
    /// other's had ended before this rank called.
    pub incoming: Cell<Peer>,
    /// How many contacts were made before it.
    pub number: usize,
    /// Whether both have ended, so that all its requests have been handled.
    pub has_ended: Cell<bool>,
}

#[derive(Default)]
pub(super) struct Roster {
    pub rank: usize,
    look_up: Option<LookUp>,
    /// By rank.
    contacts: Box<[OnceCell<Box<Contact>>]>,
    /// The ranks of the contacts, by their numbers.
    contacted: RefCell<Vec<usize>>,
    /// By [`Peer::index`].
    ranks: RefCell<Vec<Option<(Peer, usize)>>>,
    /// For each rank, the number of its host. Hosts are numbered in the order of their first ranks.
    pub hosts: Arc<[u32]>,
    /// Whether this rank offers shared memory, and whether all do.
    pub offers_memory: bool,
    pub shares_memory: bool,
    /// The longest message that every rank takes.
    pub message_bytes: usize,
    /// The ranks that are known to have gone, in that order, and the same by rank.
    pub lost: Vec<(usize, Cause)>,
    causes: BTreeMap<usize, Cause>,
    /// Requests of collectives and surveys, which are not the program's traffic.
    pub own_requests: u64,
    /// The accesses of other layers, which barriers complete.
    pub outstanding: Outstanding,
    pub transfers: Transfers<Owner>,
}

impl Roster {
    pub fn start(&mut self, rank: usize, size: usize, look_up: LookUp) {
        self.rank = rank;
        self.look_up = Some(look_up);
        self.contacts = (0..size).map(|_| OnceCell::new()).collect();
        self.message_bytes = crate::cell::PAYLOAD_BYTES;
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.contacts.len()
    }

    #[inline]
    pub fn contact(&self, rank: usize) -> Option<&Contact> {
        Some(self.contacts.get(rank)?.get()?)
    }

    /// The rank of the contact with this number.
    #[inline]
    pub fn rank_of_contact(&self, number: usize) -> usize {
        self.contacted.borrow()[number]
    }

    pub fn addresses(&self, rank: usize) -> Result<Vec<SocketAddr>> {
        let look_up = self.look_up.as_ref().filter(|_| rank < self.size());
        let unknown = |why| std::io::Error::other(format!("cannot find rank {rank}: {why}"));
        Ok(look_up.ok_or(Error::NotJoined)?(rank).map_err(unknown)?)
    }

    /// The connection to a rank, which is started if there has been none.
    #[inline]
    pub fn peer(&self, context: &Context, rank: usize) -> Result<Peer> {
        match self.contact(rank) {
            Some(contact) => Ok(contact.peer),
            None => self.call(context, rank),
        }
    }

    #[cold]
    fn call(&self, context: &Context, rank: usize) -> Result<Peer> {
        let addresses = self.addresses(rank)?;
        let ranks = [self.rank as u32, rank as u32];
        let peer = context.start_connect_with_greeting(&addresses[..], None, INTRODUCE, ranks)?;
        self.introduce(rank, peer);
        Ok(peer)
    }

    /// Notes that `peer` is `rank`, unless the peer is known or there is no such rank.
    pub fn introduce(&self, rank: usize, peer: Peer) {
        let Some(slot) = self.contacts.get(rank).filter(|_| self.rank_of(peer).is_none()) else {
            return;
        };
        let new = || {
            let number = self.contacted.borrow().len();
            self.contacted.borrow_mut().push(rank);
            Box::new(Contact { peer, incoming: peer.into(), number, has_ended: false.into() })
        };
        let contact = slot.get_or_init(new);
        contact.incoming.set(peer);
        contact.has_ended.set(false);
        let ranks = &mut *self.ranks.borrow_mut();
        ranks.resize(ranks.len().max(peer.index() + 1), None);
        ranks[peer.index()] = Some((peer, rank));
    }

    #[inline]
    pub fn rank_of(&self, peer: Peer) -> Option<usize> {
        let (known, rank) = (*self.ranks.borrow().get(peer.index())?)?;
        (known == peer).then_some(rank)
    }

    /// Fails if a rank that is waited for has gone. It is connected to, so that its loss is noticed here
    /// whatever the others are doing.
    #[inline(always)]
    pub fn watch(&self, context: &Context, rank: usize) -> Result<()> {
        if self.lost.is_empty() && self.contact(rank).is_some() {
            return Ok(());
        }
        self.peer(context, rank).and_then(|_| self.check(rank))
    }

    /// As [`Self::peer`], unless the rank has gone.
    #[inline(always)]
    pub fn live_peer(&self, context: &Context, rank: usize) -> Result<Peer> {
        match self.contact(rank) {
            Some(&Contact { peer, .. }) if context.is_open(peer) => Ok(peer),
            _ => self.unopened_peer(context, rank),
        }
    }

    #[cold]
    fn unopened_peer(&self, context: &Context, rank: usize) -> Result<Peer> {
        let Some(&Contact { peer, .. }) = self.contact(rank) else {
            return match self.causes.get(&rank) {
                Some(&cause) => Err(Error::RankLost { rank, cause }),
                None => self.call(context, rank),
            };
        };
        context.check_peer(peer).map(|()| peer).map_err(|error| Error::of_sending(rank, error))
    }

    /// Notes that a rank has gone, and returns whether that is news.
    pub fn note_loss(&mut self, rank: usize, cause: Cause) -> bool {
        let is_news = rank < self.size() && !self.causes.contains_key(&rank);
        if is_news {
            self.causes.insert(rank, cause);
            self.lost.push((rank, cause));
        }
        is_news
    }

    /// Fails if no more can come from `rank`. Word of its loss may overtake its last messages, so only the end of
    /// its connections counts.
    #[inline]
    pub fn check(&self, rank: usize) -> Result<()> {
        match self.causes.get(&rank) {
            Some(&cause) if self.contact(rank).is_some_and(|it| it.has_ended.get()) => {
                Err(Error::RankLost { rank, cause })
            }
            _ => Ok(()),
        }
    }

    /// The error for a transfer with `rank` that has failed.
    #[cold]
    pub fn transfer_error(&self, context: &Context, rank: usize) -> Error {
        let given_up = || Error::Aborted(format!("rank {rank} has given up a transfer"));
        self.live_peer(context, rank).err().unwrap_or_else(given_up)
    }

    /// How many requests the program has sent, with its tagged messages and all transfers.
    pub fn program_requests(&self, context: &Context) -> u64 {
        context.requests_sent() - self.own_requests
    }

    /// Queues a request. One to a rank that has gone is dropped, as the loss has its own event.
    #[inline]
    pub fn post(&self, cx: &mut Context, to: usize, id: RequestId<[u8]>, parts: [&[u8]; 2]) {
        let contact = self.contact(to).map(|contact| contact.peer);
        if let Some(peer) = contact.or_else(|| self.unopened_peer(cx, to).ok()) {
            let queued = cx.enqueue(peer, id, parts);
            debug_assert!(matches!(queued, Ok(()) | Err(crate::Error::Disconnected { .. })));
        }
    }
}

/// The places to which `place` passes news on among `count`: its parent in the tree by which they have joined,
/// and those that are a power of two ahead. So many ways lead to each that ranks which compute seldom hold it up.
pub(super) fn audience(place: usize, count: usize) -> impl Iterator<Item = usize> {
    let distances = (0..usize::BITS).map(|bit| 1 << bit).take_while(move |&it| it < count);
    let parent = place.checked_sub(1).map(|before| place & before);
    distances.map(move |distance| (place + distance) % count).chain(parent)
}
