//! Tagged messages: the sends and receives that are under way, and the messages that wait.
#![allow(unsafe_code)]

use std::fmt;

use bytemuck::{bytes_of, try_pod_read_unaligned};

use super::matching::{Content, Label, Message, Pattern, Posted, Unexpected};
use super::{Lease, Offer, Outcome, SmallMap, Transfers, decline};
use crate::{Context, Peer, RequestId, Returned};

/// A label, and the bytes.
const SHORT: RequestId<[u8]> = RequestId::named("amcell.transfer.short");
/// A label, and a transfer's offer.
const OFFER: RequestId<[u8]> = RequestId::named("amcell.transfer.offer");
/// How much more credit a sender gets.
const CREDIT: RequestId<[u8]> = RequestId::named("amcell.transfer.credit");
pub(super) const MAIL: [RequestId<[u8]>; 3] = [SHORT, OFFER, CREDIT];

/// A request for a layer's mailbox, which [`Mailbox::read`] takes.
#[derive(Clone, Copy, Debug)]
pub struct Mail<'a> {
    /// The connection that it has come by.
    pub peer: Peer,
    pub(super) id: RequestId<[u8]>,
    pub(super) bytes: &'a [u8],
}

/// Whether a request that has come back had a message of a [`Mailbox`], or the offer of one.
pub fn is_message(returned: &Returned) -> bool {
    [SHORT.number(), OFFER.number()].contains(&returned.handler())
}

/// What a short message that waits takes besides its bytes.
const OVERHEAD_BYTES: usize = 256;
/// How many sends can be under way, which bounds an endpoint's offers at each other.
pub const MAX_OPERATIONS: usize = 1 << 20;

/// A send or receive, with its memory and all else that its layer keeps for it.
///
/// # Safety
/// The memory must stay in place when this moves, and nothing else may use it while a [`Mailbox`] has this. That
/// mailbox must be part of its endpoint's state, so that no poll can be filling the memory when it is given back.
pub unsafe trait Buffer: Send {
    /// The bytes to send.
    fn bytes(&mut self) -> &[u8];

    /// The room to receive into.
    fn room(&mut self) -> &mut [u8];
}

struct Operation<B> {
    /// It comes first, so that its lease is dropped before the buffer.
    stage: Stage,
    buffer: B,
}

enum Stage {
    Posted(Pattern),
    Moving(Lease<'static>),
}

/// The credit between this endpoint and one other.
#[derive(Clone)]
struct Account {
    /// How much of ours is left there.
    available: usize,
    /// How much it has here in all, and how much of that has become free and is still to be given back.
    granted: usize,
    freed: usize,
    /// What its messages take while they wait here for their receives: credit, and a count of offers.
    waiting_bytes: usize,
    waiting_offers: usize,
}

impl Account {
    /// The total that a waiting `message` counts towards, and how much it counts.
    fn total_for<L>(&mut self, message: &Message<L, impl AsRef<[u8]>>) -> (&mut usize, usize) {
        match &message.content {
            Content::Short(bytes) => {
                (&mut self.waiting_bytes, bytes.as_ref().len() + OVERHEAD_BYTES)
            }
            Content::Offer(_) => (&mut self.waiting_offers, 1),
        }
    }
}

/// A layer's tagged messages, with labels of type `L`.
///
/// A short message goes at once while its sender has credit at the receiver, which is MPI's eager protocol.
/// Any other is only offered, and a transfer moves its bytes to the receive that takes it. Both kinds are
/// matched in the order in which they were sent.
///
/// The layer numbers the other endpoints from 0 up. A send or receive has an ID, which is never 0, and its
/// transfer belongs to `O::from(id)`. A request to a peer that has gone is dropped, as that has its own event.
pub struct Mailbox<L, B> {
    operations: SmallMap<u64, Operation<B>>,
    last_id: u64,
    posted: Posted,
    unexpected: Unexpected<L>,
    accounts: Vec<Account>,
    credit: usize,
}

impl<L: Label, B: Buffer> Mailbox<L, B> {
    /// One in which `credit` bytes of each sender's short messages can wait. All endpoints must give the same.
    pub fn new(credit: usize) -> Self {
        Self {
            operations: SmallMap::default(),
            last_id: 0,
            posted: Posted::default(),
            unexpected: Unexpected::default(),
            accounts: Vec::new(),
            credit,
        }
    }

    /// How many sends and receives are under way. The layer must start no more sends at [`MAX_OPERATIONS`].
    #[inline]
    pub fn under_way(&self) -> usize {
        self.operations.len()
    }

    #[inline]
    fn account(&mut self, number: usize) -> &mut Account {
        if number >= self.accounts.len() {
            let new = Account {
                available: self.credit,
                granted: self.credit,
                freed: 0,
                waiting_bytes: 0,
                waiting_offers: 0,
            };
            self.accounts.resize(number + 1, new);
        }
        &mut self.accounts[number]
    }

    /// Gives a sender credit for so many more `bytes`, from now on.
    pub fn grant(&mut self, context: &mut Context, sender: usize, peer: Peer, bytes: usize) {
        self.account(sender).granted += bytes;
        _ = context.enqueue(peer, CREDIT, [bytes_of(&bytes)]);
    }

    /// Sends a message at once if there is credit for it, and returns whether there was.
    #[inline]
    pub fn send_short(
        &mut self,
        context: &mut Context,
        (to, peer): (usize, Peer),
        label: L,
        bytes: &[u8],
    ) -> bool {
        let account = self.account(to);
        let Some(left) = account.available.checked_sub(bytes.len() + OVERHEAD_BYTES) else {
            return false;
        };
        account.available = left;
        _ = context.enqueue(peer, SHORT, [bytes_of(&label), bytes]);
        true
    }

    /// Offers a message, and returns the send's ID.
    pub fn offer<O: From<u64>>(
        &mut self,
        (transfers, context): (&mut Transfers<O>, &mut Context),
        peer: Peer,
        label: L,
        mut buffer: B,
    ) -> u64 {
        let id = self.new_id();
        // SAFETY: the operation keeps the lease, and drops it before the buffer is given back.
        let lease = unsafe { Lease::readable(&*std::ptr::from_ref(buffer.bytes())) };
        let offer = transfers.offer(context, peer, lease.memory(), id.into());
        self.operations.insert(id, Operation { stage: Stage::Moving(lease), buffer });
        _ = context.enqueue(peer, OFFER, [bytes_of(&label), &offer.encode()]);
        id
    }

    /// An ID for a receive.
    #[inline]
    pub fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// The first waiting message that `pattern` takes.
    #[inline]
    pub fn peek(&mut self, pattern: Pattern) -> Option<&Message<L>> {
        self.unexpected.first(pattern)
    }

    /// Takes that message out. It keeps its sender's credit until it is [accepted](Self::accept).
    #[inline]
    pub fn take(&mut self, pattern: Pattern) -> Option<Message<L>> {
        let message = self.unexpected.take_first(pattern)?;
        let (total, amount) = self.account(message.sender).total_for(&message);
        *total -= amount;
        Some(message)
    }

    /// Has the newest receive wait, as no message is there for it.
    #[inline]
    pub fn post(&mut self, id: u64, pattern: Pattern, buffer: B) {
        debug_assert!(id == self.last_id && self.peek(pattern).is_none());
        self.operations.insert(id, Operation { stage: Stage::Posted(pattern), buffer });
        self.posted.insert(pattern, id);
    }

    /// Takes in a request from the endpoint numbered `sender`, and returns its message if it has one.
    #[inline]
    pub fn read<'a>(&mut self, sender: usize, mail: Mail<'a>) -> Option<Message<L, &'a [u8]>> {
        let Mail { peer, id, bytes } = mail;
        if id == CREDIT {
            let account = self.account(sender);
            account.available =
                account.available.saturating_add(try_pod_read_unaligned(bytes).ok()?);
            return None;
        }
        let (label, rest) = bytes.split_at_checked(size_of::<L>())?;
        let content =
            if id == SHORT { Content::Short(rest) } else { Content::Offer(Offer::decode(rest)?) };
        Some(Message { label: try_pod_read_unaligned(label).ok()?, sender, peer, content })
    }

    /// Takes out the first receive that waits for a `message` which has just been read.
    #[inline]
    pub fn take_receive(&mut self, message: &Message<L, &[u8]>) -> Option<(u64, B)> {
        let id = self.posted.first_for(message)?;
        Some((id, self.remove(id).expect("the index has only live receives")))
    }

    /// Keeps a message that no receive waits for. Returns false, and drops it, if its sender has broken the
    /// limits on those.
    pub fn keep(&mut self, message: Message<L, &[u8]>) -> bool {
        let account = self.account(message.sender);
        let (total, amount) = account.total_for(&message);
        *total += amount;
        // The offer of a send that has failed stays here, so offers get some slack.
        let is_within = account.waiting_bytes <= account.granted
            && account.waiting_offers <= 2 * MAX_OPERATIONS;
        if is_within {
            self.unexpected.push(message);
        }
        is_within
    }

    /// Gives the receive `id` as much of `message` as it has room for. Returns the buffer if that is done,
    /// and otherwise keeps it until [its transfer ends](Self::take_ended).
    #[inline]
    pub fn accept<O: From<u64>>(
        &mut self,
        (transfers, context): (&mut Transfers<O>, &mut Context),
        (id, mut buffer): (u64, B),
        message: &Message<L, impl AsRef<[u8]>>,
    ) -> Option<B> {
        let room = buffer.room();
        let length = room.len().min(message.bytes());
        match &message.content {
            Content::Short(bytes) => {
                room[..length].copy_from_slice(&bytes.as_ref()[..length]);
                let account = self.account(message.sender);
                account.freed += message.bytes() + OVERHEAD_BYTES;
                if account.freed >= account.granted / 4 {
                    let freed = std::mem::take(&mut account.freed);
                    _ = context.enqueue(message.peer, CREDIT, [bytes_of(&freed)]);
                }
                Some(buffer)
            }
            &Content::Offer(offer) => {
                // SAFETY: as in `offer`. `Buffer` promises that no poll runs at the drop.
                let lease =
                    unsafe { Lease::writable(&mut *std::ptr::from_mut(&mut room[..length])) };
                transfers.fetch(context, message.peer, offer, lease.memory(), id.into());
                self.operations.insert(id, Operation { stage: Stage::Moving(lease), buffer });
                None
            }
        }
    }

    /// Takes out the send or receive whose transfer [has ended](super::Host::on_ended), if it is still there.
    pub fn take_ended(&mut self, id: u64) -> Option<(B, Outcome)> {
        let Stage::Moving(lease) = &self.operations.get(&id)?.stage else { return None };
        let outcome = lease.outcome()?;
        Some((self.remove(id)?, outcome))
    }

    /// Takes a send or receive out, which cancels it.
    #[inline]
    pub fn remove(&mut self, id: u64) -> Option<B> {
        let Operation { stage, buffer } = self.operations.remove(&id)?;
        match stage {
            Stage::Posted(pattern) => self.posted.remove(pattern, id),
            Stage::Moving(lease) => drop(lease),
        }
        Some(buffer)
    }

    /// The sends and receives that are under way, with their IDs.
    pub fn operations(&self) -> impl Iterator<Item = (u64, &B)> {
        self.operations.iter().map(|(&id, operation)| (id, &operation.buffer))
    }

    /// The messages that wait, oldest first.
    pub fn waiting(&self) -> impl Iterator<Item = &Message<L>> {
        self.unexpected.iter()
    }

    /// The credit that they hold, and a byte for each offer.
    pub(crate) fn waiting_bytes(&self) -> usize {
        self.accounts.iter().map(|account| account.waiting_bytes + account.waiting_offers).sum()
    }
}

impl<L, B> Message<L, B> {
    /// If this is an offer whose sender is still there, fails its send and returns true. It must then not be
    /// accepted.
    pub fn decline(&self, context: &mut Context) -> bool {
        match self.content {
            Content::Offer(offer) if context.check_peer(self.peer).is_ok() => {
                decline(context, self.peer, offer);
                true
            }
            _ => false,
        }
    }
}

impl<L, B> fmt::Debug for Mailbox<L, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mailbox")
            .field("operations", &self.operations.len())
            .finish_non_exhaustive()
    }
}
