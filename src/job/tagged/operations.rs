//! The sends and receives that are under way.
#![allow(unsafe_code)]

use bytemuck::{Pod, bytes_of, pod_read_unaligned};

use super::buffer::Buffer;
use super::envelope::{ElementType, Envelope, Senders, Unreceived};
use crate::job::element::name_of;
use crate::job::error::{Error, Result};
use crate::job::roster::{Owner, Roster};
use crate::transfer::{
    self, Content, Index, Label, Lease, Message, Offer, Outcome, Pattern, SmallMap, Unexpected,
};
use crate::{Context, RequestId};

/// A label, and the bytes.
pub(in crate::job) const SHORT: RequestId<[u8]> = RequestId::named("amcell.job.short");
/// A label, and a transfer's offer.
pub(in crate::job) const OFFER: RequestId<[u8]> = RequestId::named("amcell.job.offer");
/// How much of its credit a sender gets back.
pub(in crate::job) const CREDIT: RequestId<[u8]> = RequestId::named("amcell.job.credit");

const MAX_SHORT_BYTES: usize = 16 << 10;
/// What a short message that waits takes besides its bytes.
const OVERHEAD_BYTES: usize = 256;
/// How many sends and receives a rank can have under way. This also bounds its offers at other ranks.
const MAX_OPERATIONS: usize = 1 << 20;

/// How many bytes of one sender's short messages can wait for their receives.
#[inline]
fn credit(roster: &Roster) -> usize {
    ((32 << 20) / roster.size()).clamp(32 << 10, 1 << 20)
}

struct Operation {
    /// It comes first, so that its lease is dropped before the buffer.
    stage: Stage,
    buffer: Buffer,
    /// The job rank at the other end, once it is known.
    rank: Option<usize>,
}

enum Stage {
    Posted(Pattern, ElementType),
    Moving(Lease<'static>, Envelope),
    /// A blocking call has yet to take this.
    Ended(Result<Envelope>),
}

#[derive(Default)]
struct Account {
    /// How much of our credit at the other rank is in use.
    spent: usize,
    /// How much of its credit here has become free, and has not been given back yet.
    freed: usize,
    /// What its messages take while they wait here for their receives: credit, and a count of offers.
    waiting_bytes: usize,
    waiting_offers: usize,
}

impl Account {
    /// The total that a waiting `message` counts towards, and how much it counts.
    fn total_for(&mut self, message: &Message<impl AsRef<[u8]>>) -> (&mut usize, usize) {
        match message.content {
            Content::Short(_) => (&mut self.waiting_bytes, message.bytes() + OVERHEAD_BYTES),
            Content::Offer(_) => (&mut self.waiting_offers, 1),
        }
    }
}

#[derive(Default)]
pub(in crate::job) struct Tagged {
    operations: SmallMap<u64, Operation>,
    last_id: u64,
    posted: Index,
    unexpected: Unexpected,
    /// By the number of the rank's contact.
    accounts: Vec<Account>,
    /// Why no message can be trusted to arrive any more.
    failure: Option<String>,
    /// This rank is in `finish`, and so will start no more receives.
    has_stopped_receiving: bool,
    /// The first offer that this rank has declined.
    declined: Option<Unreceived>,
}

#[inline]
fn split<H: Pod>(message: &[u8]) -> Option<(H, &[u8])> {
    message.split_at_checked(size_of::<H>()).map(|(head, rest)| (pod_read_unaligned(head), rest))
}

impl Tagged {
    #[inline]
    pub fn check(&self) -> Result<()> {
        match &self.failure {
            Some(why) => Err(Error::Aborted(why.clone())),
            None if self.operations.len() >= MAX_OPERATIONS => Err(Error::TooManyPending),
            None => Ok(()),
        }
    }

    #[inline]
    fn account(&mut self, roster: &Roster, rank: usize) -> &mut Account {
        let number = roster.contact(rank).expect("a message has crossed, or is about to").number;
        if number >= self.accounts.len() {
            self.accounts.resize_with(number + 1, Account::default);
        }
        &mut self.accounts[number]
    }

    #[inline]
    fn add(&mut self, operation: Operation) -> u64 {
        self.last_id += 1;
        self.operations.insert(self.last_id, operation);
        self.last_id
    }

    /// Starts sending `buffer` to the job rank `to`, as the member and with the tag in `pattern`.
    /// Returns the send's ID, unless it has gone at once.
    #[inline]
    pub fn send(
        &mut self,
        (roster, context): (&mut Roster, &mut Context),
        to: usize,
        (pattern, element): (Pattern, ElementType),
        mut buffer: Buffer,
    ) -> Result<Option<u64>> {
        self.check()?;
        let peer = roster.live_peer(context, to)?;
        let (from, tag) = pattern.from.zip(pattern.tag).expect("a send has a sender and a tag");
        let label = Label {
            team: pattern.team,
            from,
            tag,
            element: element.tag,
            element_bytes: element.bytes,
        };
        let (bytes, spent) = (buffer.bytes(), &mut self.account(roster, to).spent);
        let (length, cost) = (bytes.len(), bytes.len() + OVERHEAD_BYTES);
        if length <= MAX_SHORT_BYTES.min(roster.message_bytes - size_of::<Label>())
            && *spent + cost <= credit(roster)
        {
            *spent += cost;
            roster.post(context, to, SHORT, [bytes_of(&label), bytes]);
            if let Buffer::Owned(owned) = buffer {
                owned.finish(Ok(Envelope::of(label, length)));
            }
            return Ok(None);
        }
        // SAFETY: the stage keeps the lease, and ends before the buffer is used again.
        let lease = unsafe { buffer.lease(None) };
        let memory = lease.memory();
        let stage = Stage::Moving(lease, Envelope::of(label, length));
        let id = self.add(Operation { stage, buffer, rank: Some(to) });
        let offer = roster.transfers.offer(context, peer, memory, Owner::Tagged(id));
        roster.post(context, to, OFFER, [bytes_of(&label), &offer.encode()]);
        Ok(Some(id))
    }

    /// Starts a receive from the job rank `from`, or from any. `can_come` is asked if no message is
    /// there yet.
    #[inline]
    pub fn receive(
        &mut self,
        (roster, context): (&mut Roster, &mut Context),
        from: Option<usize>,
        (pattern, element): (Pattern, ElementType),
        mut buffer: Buffer,
        can_come: impl FnOnce(&Roster) -> Result<()>,
    ) -> Result<u64> {
        self.check()?;
        match self.unexpected.first(pattern) {
            Some(message) => fit(&mut buffer, element, message)?,
            None => {
                can_come(roster)?;
                if let Some(rank) = from.filter(|&rank| roster.contact(rank).is_none()) {
                    roster.peer(context, rank)?;
                }
            }
        }
        let id = self.add(Operation { stage: Stage::Posted(pattern, element), buffer, rank: from });
        match self.unexpected.take_first(pattern) {
            Some(message) => {
                let (total, amount) = self.account(roster, message.rank).total_for(&message);
                *total -= amount;
                self.accept(roster, context, id, &message);
            }
            None => self.posted.insert(pattern, id),
        }
        Ok(id)
    }

    pub fn waiting_bytes(&self) -> usize {
        self.accounts.iter().map(|account| account.waiting_bytes + account.waiting_offers).sum()
    }

    pub fn probe(&self, pattern: Pattern) -> Option<Envelope> {
        self.unexpected.first(pattern).map(|message| Envelope::of(message.label, message.bytes()))
    }

    #[inline]
    pub fn has_ended(&self, id: u64) -> bool {
        self.operations.get(&id).is_none_or(|it| matches!(it.stage, Stage::Ended(_)))
    }

    /// Takes a send or receive out, and returns the outcome of a blocking call that has ended.
    #[inline]
    pub fn take(&mut self, id: u64) -> Option<Result<Envelope>> {
        let operation = self.operations.remove(&id)?;
        match operation.stage {
            Stage::Ended(outcome) => return Some(outcome),
            Stage::Posted(pattern, _) => self.posted.remove(pattern, id),
            Stage::Moving(lease, _) => drop(lease),
        }
        None
    }

    pub fn cancel(&mut self, id: u64) {
        self.take(id);
    }

    #[inline]
    fn end(&mut self, id: u64, outcome: Result<Envelope>) {
        debug_assert!(!self.has_ended(id), "a send or receive ends once");
        if let Some(Operation { buffer: Buffer::Lent(_), stage, .. }) = self.operations.get_mut(&id)
        {
            *stage = Stage::Ended(outcome);
        } else if let Some(Operation { stage, buffer: Buffer::Owned(owned), .. }) =
            self.operations.remove(&id)
        {
            drop(stage);
            owned.finish(outcome);
        }
    }

    pub fn on_transfer_ended(&mut self, roster: &Roster, context: &Context, id: u64) {
        let Some(&Operation {
            stage: Stage::Moving(ref lease, envelope), rank: Some(rank), ..
        }) = self.operations.get(&id)
        else {
            return;
        };
        let outcome = match lease.outcome() {
            Some(Outcome::Done) => Ok(envelope),
            Some(Outcome::Declined) => {
                Err(Error::Unreceived { from: roster.rank, to: rank, tag: envelope.tag })
            }
            Some(Outcome::Failed) | None => Err(roster.transfer_error(context, rank)),
        };
        self.end(id, outcome);
    }

    /// Gives a receive the message that fits it.
    #[inline]
    fn accept(
        &mut self,
        roster: &mut Roster,
        context: &mut Context,
        id: u64,
        message: &Message<impl AsRef<[u8]>>,
    ) {
        let operation = self.operations.get_mut(&id).expect("it was posted");
        debug_assert!(matches!(operation.stage, Stage::Posted(..)));
        let (rank, envelope) = (message.rank, Envelope::of(message.label, message.bytes()));
        match &message.content {
            Content::Short(bytes) => {
                operation.buffer.bytes_mut()[..message.bytes()].copy_from_slice(bytes.as_ref());
                self.end(id, Ok(envelope));
                let freed = &mut self.account(roster, rank).freed;
                *freed += message.bytes() + OVERHEAD_BYTES;
                if *freed >= credit(roster) / 4 {
                    roster.post(context, rank, CREDIT, [bytes_of(&std::mem::take(freed)), &[]]);
                }
            }
            &Content::Offer(offer) => {
                // SAFETY: as in `send`.
                let lease = unsafe { operation.buffer.lease(Some(offer.bytes)) };
                let peer = roster.contact(rank).expect("it has sent a message").incoming.get();
                roster.transfers.fetch(context, peer, offer, lease.memory(), Owner::Tagged(id));
                operation.stage = Stage::Moving(lease, envelope);
                operation.rank = Some(rank);
            }
        }
    }

    /// Takes in a request from the job rank `rank`.
    #[inline]
    pub fn on_request(
        &mut self,
        (roster, context): (&mut Roster, &mut Context),
        rank: usize,
        (id, bytes): (RequestId<[u8]>, &[u8]),
    ) -> Option<()> {
        if id == CREDIT {
            let account = self.account(roster, rank);
            account.spent = account.spent.saturating_sub(split(bytes)?.0);
            return Some(());
        }
        let (label, rest) = split(bytes)?;
        let content =
            if id == SHORT { Content::Short(rest) } else { Content::Offer(Offer::decode(rest)?) };
        let message = Message { label, rank, content };
        // A receive that it does not fit fails, and the message is left for another.
        while let Some(id) = self.posted.take_first_for(label) {
            let Operation { buffer, stage: Stage::Posted(_, element), .. } =
                self.operations.get_mut(&id).expect("the index has only live receives")
            else {
                unreachable!("only posted receives are in the index")
            };
            match fit(buffer, *element, &message) {
                Ok(()) => {
                    self.accept(roster, context, id, &message);
                    return Some(());
                }
                Err(error) => self.end(id, Err(error)),
            }
        }
        if self.has_stopped_receiving {
            self.declined = self.declined.or(decline(roster, context, &message));
        }
        self.keep(roster, message);
        Some(())
    }

    /// Notes that no more receives will start, and fails the sends that wait for one.
    pub fn stop_receiving(&mut self, roster: &Roster, context: &mut Context) {
        self.has_stopped_receiving = true;
        for message in self.unexpected.iter() {
            self.declined = self.declined.or(decline(roster, context, message));
        }
    }

    /// The first message that no receive will take, now that no more will start.
    pub fn unreceived(&self, roster: &Roster) -> Option<Unreceived> {
        if !self.has_stopped_receiving {
            return None;
        }
        self.unexpected.iter().next().map(|message| Unreceived::at(roster.rank, message))
    }

    pub fn declined(&self) -> Option<Unreceived> {
        self.declined
    }

    /// Keeps a message for a later receive, unless its sender has broken the limits on those.
    fn keep(&mut self, roster: &Roster, message: Message<&[u8]>) {
        if self.failure.is_some() {
            return;
        }
        let account = self.account(roster, message.rank);
        let (total, amount) = account.total_for(&message);
        *total += amount;
        // The offer of a send that has failed stays here, so offers get some slack.
        if account.waiting_bytes > credit(roster) || account.waiting_offers > 2 * MAX_OPERATIONS {
            return self.fail(&format!("rank {} sent more than its credit allows", message.rank));
        }
        self.unexpected.push(message);
    }

    /// Fails each send or receive for whose other end `error` returns an error.
    #[cold]
    pub fn fail_each(&mut self, error: impl Fn(Senders) -> Option<Error>) {
        let failed = self.operations.iter().filter_map(|(&id, operation)| {
            let pattern = match operation.stage {
                Stage::Ended(_) => return None,
                Stage::Posted(pattern, _) => Some(pattern),
                Stage::Moving(..) => None,
            };
            let senders = Senders::new(operation.rank, pattern.map_or(0, |it| it.team));
            Some((id, pattern, error(senders)?))
        });
        for (id, pattern, error) in Vec::from_iter(failed) {
            pattern.inspect(|&pattern| self.posted.remove(pattern, id));
            self.end(id, Err(error));
        }
    }

    /// Fails all sends and receives, now and later.
    #[cold]
    pub fn fail(&mut self, why: &str) {
        self.fail_each(|_| Some(Error::Aborted(why.into())));
        self.failure = Some(why.into());
    }
}

/// If `message` is an offer whose sender is still there, tells that sender that no receive will accept it.
fn decline(
    roster: &Roster,
    context: &mut Context,
    message: &Message<impl AsRef<[u8]>>,
) -> Option<Unreceived> {
    let Content::Offer(offer) = message.content else { return None };
    let peer = roster.contact(message.rank)?.incoming.get();
    context.check_peer(peer).ok()?;
    transfer::decline(context, peer, offer);
    Some(Unreceived::at(roster.rank, message))
}

/// Makes room in `buffer` for `message`, or says why that does not fit.
#[inline]
fn fit(
    buffer: &mut Buffer,
    element: ElementType,
    message: &Message<impl AsRef<[u8]>>,
) -> Result<()> {
    let Envelope { from, tag, count } = Envelope::of(message.label, message.bytes());
    let is_same_type =
        (element.tag, element.bytes) == (message.label.element, message.label.element_bytes);
    let is_made = match buffer {
        Buffer::Owned(owned) => is_same_type && owned.resize(count),
        Buffer::Lent(_) => is_same_type,
    };
    let room = buffer.bytes_mut().len();
    if is_made && room >= message.bytes() {
        return Ok(());
    }
    let (theirs, ours) = match is_same_type {
        true => (element.name, format!("has room for {}", room / element.bytes.max(1) as usize)),
        false => (name_of(message.label.element), format!("takes {}", element.name)),
    };
    Err(Error::Mismatch(format!(
        "rank {from} sent {count} x {theirs} with tag {tag}, and the receive {ours}"
    )))
}
