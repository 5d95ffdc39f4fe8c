//! The sends and receives that are under way.

use std::collections::BTreeSet;

use bytemuck::{Pod, bytes_of, pod_read_unaligned};

use super::buffer::Buffer;
use super::matching::{
    Content, ElementType, Envelope, Index, Label, Message, Pattern, Senders, Unexpected, Unreceived,
};
use super::small_map::SmallMap;
use crate::job::element::name_of;
use crate::job::error::{Error, Result};
use crate::job::roster::Roster;
use crate::{Context, RequestId};

/// A label, and the bytes.
pub(in crate::job) const SHORT: RequestId<[u8]> = RequestId::named("amcell.job.short");
/// A label, the length in bytes, and the ID of the send.
pub(in crate::job) const OFFER: RequestId<[u8]> = RequestId::named("amcell.job.offer");
/// The IDs of a send and of its receive.
pub(in crate::job) const ACCEPT: RequestId<[u8]> = RequestId::named("amcell.job.accept");
/// The ID and the tag of a send that no receive will accept.
pub(in crate::job) const DECLINE: RequestId<[u8]> = RequestId::named("amcell.job.decline");
/// The ID of a receive, an offset, and the bytes for there.
pub(in crate::job) const DATA: RequestId<[u8]> = RequestId::named("amcell.job.data");
/// How much of its credit a sender gets back.
pub(in crate::job) const CREDIT: RequestId<[u8]> = RequestId::named("amcell.job.credit");

const MAX_SHORT_BYTES: usize = 16 << 10;
/// What a short message that waits takes besides its bytes.
const OVERHEAD_BYTES: usize = 256;
/// How many sends and receives a rank can have under way. This also bounds its offers at other ranks.
const MAX_TRANSFERS: usize = 1 << 20;

/// How many bytes of one sender's short messages can wait for their receives.
#[inline]
fn credit(roster: &Roster) -> usize {
    ((32 << 20) / roster.size()).clamp(32 << 10, 1 << 20)
}

struct Transfer {
    buffer: Buffer,
    /// The job rank at the other end, once it is known.
    rank: Option<usize>,
    stage: Stage,
}

enum Stage {
    Posted(Pattern, ElementType),
    Landing {
        envelope: Envelope,
        bytes_left: usize,
    },
    Offered,
    Sending {
        theirs: u64,
        sent: usize,
    },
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
            Content::Offer { .. } => (&mut self.waiting_offers, 1),
        }
    }
}

#[derive(Default)]
pub(in crate::job) struct Transfers {
    transfers: SmallMap<u64, Transfer>,
    last_id: u64,
    posted: Index,
    unexpected: Unexpected,
    /// The sends that wait for room.
    held_up: BTreeSet<u64>,
    /// By job rank.
    accounts: Vec<Account>,
    /// Why no message can be trusted to arrive any more.
    failure: Option<String>,
    /// This rank is in `finish`, and so will start no more receives.
    has_stopped_receiving: bool,
    /// The first offer that this rank has declined.
    declined: Option<Unreceived>,
}

/// The outcome of a send, whose envelope nobody reads.
const SENT: Envelope = Envelope { from: 0, tag: 0, count: 0 };

#[inline]
fn split<H: Pod>(message: &[u8]) -> Option<(H, &[u8])> {
    message.split_at_checked(size_of::<H>()).map(|(head, rest)| (pod_read_unaligned(head), rest))
}

impl Transfers {
    #[inline]
    pub fn check(&self) -> Result<()> {
        match &self.failure {
            Some(why) => Err(Error::Aborted(why.clone())),
            None if self.transfers.len() >= MAX_TRANSFERS => Err(Error::TooManyPending),
            None => Ok(()),
        }
    }

    #[inline]
    fn account(&mut self, rank: usize) -> &mut Account {
        if rank >= self.accounts.len() {
            self.accounts.resize_with(rank + 1, Account::default);
        }
        &mut self.accounts[rank]
    }

    #[inline]
    fn add(&mut self, transfer: Transfer) -> u64 {
        self.last_id += 1;
        self.transfers.insert(self.last_id, transfer);
        self.last_id
    }

    /// Starts sending `buffer` to the job rank `to`, as the member and with the tag in `pattern`.
    /// Returns the transfer's ID, unless it has gone at once.
    #[inline]
    pub fn send(
        &mut self,
        (roster, context): (&Roster, &mut Context),
        to: usize,
        (pattern, element): (Pattern, ElementType),
        mut buffer: Buffer,
    ) -> Result<Option<u64>> {
        self.check().and_then(|()| roster.live_peer(context, to))?;
        let (from, tag) = pattern.from.zip(pattern.tag).expect("a send has a sender and a tag");
        let label = Label {
            team: pattern.team,
            from,
            tag,
            element: element.tag,
            element_bytes: element.bytes,
        };
        let (bytes, spent) = (buffer.bytes(), &mut self.account(to).spent);
        let (length, cost) = (bytes.len(), bytes.len() + OVERHEAD_BYTES);
        if length <= MAX_SHORT_BYTES.min(roster.message_bytes - size_of::<Label>())
            && *spent + cost <= credit(roster)
        {
            *spent += cost;
            roster.post(context, to, SHORT, [bytes_of(&label), bytes]);
            if let Buffer::Owned(owned) = buffer {
                owned.finish(Ok(SENT));
            }
            return Ok(None);
        }
        let id = self.add(Transfer { buffer, rank: Some(to), stage: Stage::Offered });
        roster.post(context, to, OFFER, [bytes_of(&label), bytes_of(&[length as u64, id])]);
        Ok(Some(id))
    }

    /// Starts a receive from the job rank `from`, or from any. `can_come` is asked if no message is
    /// there yet.
    #[inline]
    pub fn receive(
        &mut self,
        (roster, context): (&Roster, &mut Context),
        from: Option<usize>,
        (pattern, element): (Pattern, ElementType),
        mut buffer: Buffer,
        can_come: impl FnOnce(&Roster) -> Result<()>,
    ) -> Result<u64> {
        self.check()?;
        match self.unexpected.first(pattern) {
            Some(message) => fit(&mut buffer, element, message)?,
            None => can_come(roster)?,
        }
        let id = self.add(Transfer { buffer, rank: from, stage: Stage::Posted(pattern, element) });
        match self.unexpected.take_first(pattern) {
            Some(message) => {
                let (total, amount) = self.account(message.rank).total_for(&message);
                *total -= amount;
                self.accept(roster, context, id, &message);
            }
            None => self.posted.insert(pattern, id),
        }
        Ok(id)
    }

    pub fn probe(&self, pattern: Pattern) -> Option<Envelope> {
        self.unexpected.first(pattern).map(|message| message.label.envelope(message.bytes()))
    }

    #[inline]
    pub fn has_ended(&self, id: u64) -> bool {
        self.transfers.get(&id).is_none_or(|it| matches!(it.stage, Stage::Ended(_)))
    }

    /// Takes a transfer out, and returns the outcome of a blocking call that has ended.
    #[inline]
    pub fn take(&mut self, id: u64) -> Option<Result<Envelope>> {
        match self.transfers.remove(&id)?.stage {
            Stage::Ended(outcome) => return Some(outcome),
            Stage::Posted(pattern, _) => self.posted.remove(pattern, id),
            _ => {}
        }
        None
    }

    pub fn cancel(&mut self, id: u64) {
        self.take(id);
    }

    #[inline]
    fn end(&mut self, id: u64, outcome: Result<Envelope>) {
        debug_assert!(!self.has_ended(id), "a transfer ends once");
        match self.transfers.get_mut(&id) {
            Some(Transfer { buffer: Buffer::Lent(_), stage, .. }) => *stage = Stage::Ended(outcome),
            _ => {
                if let Some(Buffer::Owned(owned)) = self.transfers.remove(&id).map(|it| it.buffer) {
                    owned.finish(outcome);
                }
            }
        }
    }

    /// Gives a receive the message that fits it.
    #[inline]
    fn accept(
        &mut self,
        roster: &Roster,
        context: &mut Context,
        id: u64,
        message: &Message<impl AsRef<[u8]>>,
    ) {
        let transfer = self.transfers.get_mut(&id).expect("it was posted");
        debug_assert!(matches!(transfer.stage, Stage::Posted(..)));
        let (rank, envelope) = (message.rank, message.label.envelope(message.bytes()));
        match &message.content {
            Content::Short(bytes) => {
                transfer.buffer.bytes_mut()[..message.bytes()].copy_from_slice(bytes.as_ref());
                self.end(id, Ok(envelope));
                let freed = &mut self.account(rank).freed;
                *freed += message.bytes() + OVERHEAD_BYTES;
                if *freed >= credit(roster) / 4 {
                    roster.post(context, rank, CREDIT, [bytes_of(&std::mem::take(freed)), &[]]);
                }
            }
            &Content::Offer { bytes, id: theirs } => {
                transfer.stage = Stage::Landing { envelope, bytes_left: bytes };
                transfer.rank = Some(rank);
                match roster.live_peer(context, rank) {
                    Ok(_) => roster.post(context, rank, ACCEPT, [bytes_of(&[theirs, id]), &[]]),
                    Err(error) => self.end(id, Err(error)),
                }
            }
        }
    }

    /// Takes in any request but [`DATA`] from the job rank `rank`.
    #[inline]
    pub fn on_request(
        &mut self,
        (roster, context): (&Roster, &mut Context),
        rank: usize,
        (id, bytes): (RequestId<[u8]>, &[u8]),
    ) -> Option<()> {
        if id == CREDIT {
            let account = self.account(rank);
            account.spent = account.spent.saturating_sub(split(bytes)?.0);
            return Some(());
        } else if id == ACCEPT {
            let ([ours, theirs], _) = split::<[u64; 2]>(bytes)?;
            let stage =
                &mut self.transfers.get_mut(&ours).filter(|it| it.rank == Some(rank))?.stage;
            matches!(stage, Stage::Offered).then(|| *stage = Stage::Sending { theirs, sent: 0 })?;
            return self.send_data(roster, context, ours);
        } else if id == DECLINE {
            let ([ours, tag], _) = split::<[u64; 2]>(bytes)?;
            let transfer = self.transfers.get(&ours)?;
            if transfer.rank == Some(rank) && matches!(transfer.stage, Stage::Offered) {
                self.end(
                    ours,
                    Err(Error::Unreceived { from: roster.rank, to: rank, tag: tag as u32 }),
                );
            }
            return Some(());
        }
        let (label, rest) = split(bytes)?;
        let content = if id == SHORT {
            Content::Short(rest)
        } else {
            let ([bytes, id], _) = split::<[u64; 2]>(rest)?;
            Content::Offer { bytes: bytes as usize, id }
        };
        let message = Message { label, rank, content };
        // A receive that it does not fit fails, and the message is left for another.
        while let Some(id) = self.posted.take_first_for(label) {
            let Transfer { buffer, stage: Stage::Posted(_, element), .. } =
                self.transfers.get_mut(&id).expect("the index has only live receives")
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
        self.unexpected.iter().next().map(|message| message.unreceived_at(roster.rank))
    }

    pub fn declined(&self) -> Option<Unreceived> {
        self.declined
    }

    /// Keeps a message for a later receive, unless its sender has broken the limits on those.
    fn keep(&mut self, roster: &Roster, message: Message<&[u8]>) {
        if self.failure.is_some() {
            return;
        }
        let account = self.account(message.rank);
        let (total, amount) = account.total_for(&message);
        *total += amount;
        // The offer of a send that has failed stays here, so offers get some slack.
        if account.waiting_bytes > credit(roster) || account.waiting_offers > 2 * MAX_TRANSFERS {
            return self.fail(&format!("rank {} sent more than its credit allows", message.rank));
        }
        self.unexpected.push(message);
    }

    fn send_data(&mut self, roster: &Roster, context: &mut Context, id: u64) -> Option<()> {
        let Transfer { buffer, rank: Some(rank), stage: Stage::Sending { theirs, sent } } =
            self.transfers.get_mut(&id)?
        else {
            return None;
        };
        let (peer, bytes) = (roster.live_peer(context, *rank).ok()?, buffer.bytes());
        loop {
            let head = [*theirs, *sent as u64];
            let end = bytes.len().min(*sent + roster.message_bytes - size_of_val(&head));
            let posted = context.post_from(peer, DATA, [bytes_of(&head), &bytes[*sent..end]]);
            if let Err(crate::Error::Full) = posted {
                context.wake_on_room(peer);
                self.held_up.insert(id);
                return Some(());
            }
            *sent = end;
            if end == bytes.len() {
                self.end(id, Ok(SENT));
                return Some(());
            }
        }
    }

    pub fn on_wake(&mut self, roster: &Roster, context: &mut Context) {
        let mut full = BTreeSet::new();
        for id in std::mem::take(&mut self.held_up) {
            let rank = self.transfers.get(&id).and_then(|transfer| transfer.rank);
            if full.contains(&rank) {
                self.held_up.insert(id);
            } else if self.send_data(roster, context, id).is_some() && self.held_up.contains(&id) {
                full.insert(rank);
            }
        }
    }

    /// Where the bytes of a [`DATA`] with this head go.
    #[inline]
    pub fn place(&mut self, [id, offset]: [u64; 2]) -> Option<&mut [u8]> {
        let transfer = self.transfers.get_mut(&id)?;
        matches!(transfer.stage, Stage::Landing { .. }).then_some(())?;
        transfer.buffer.bytes_mut().get_mut(offset as usize..)
    }

    pub fn on_landed(&mut self, id: u64, bytes: usize) {
        let stage = self.transfers.get_mut(&id).map(|transfer| &mut transfer.stage);
        if let Some(Stage::Landing { envelope, bytes_left }) = stage {
            *bytes_left = bytes_left.saturating_sub(bytes);
            if let (0, envelope) = (*bytes_left, *envelope) {
                self.end(id, Ok(envelope));
            }
        }
    }

    /// Fails each transfer for whose other end `error` returns an error.
    #[cold]
    pub fn fail_each(&mut self, error: impl Fn(Senders) -> Option<Error>) {
        let failed = self.transfers.iter().filter_map(|(&id, transfer)| {
            let pattern = match transfer.stage {
                Stage::Ended(_) => return None,
                Stage::Posted(pattern, _) => Some(pattern),
                _ => None,
            };
            Some((
                id,
                pattern,
                error(Senders::new(transfer.rank, pattern.map_or(0, |it| it.team)))?,
            ))
        });
        for (id, pattern, error) in Vec::from_iter(failed) {
            pattern.inspect(|&pattern| self.posted.remove(pattern, id));
            self.end(id, Err(error));
        }
    }

    /// Fails all transfers, now and later.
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
    let Content::Offer { id, .. } = message.content else { return None };
    roster.live_peer(context, message.rank).ok()?;
    roster.post(context, message.rank, DECLINE, [bytes_of(&[id, message.label.tag.into()]), &[]]);
    Some(message.unreceived_at(roster.rank))
}

/// Makes room in `buffer` for `message`, or says why that does not fit.
#[inline]
fn fit(
    buffer: &mut Buffer,
    element: ElementType,
    message: &Message<impl AsRef<[u8]>>,
) -> Result<()> {
    let Envelope { from, tag, count } = message.label.envelope(message.bytes());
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
