//! The sends and receives that are under way.
#![allow(unsafe_code)]

use super::buffer::Buffer;
use super::envelope::{ElementType, Envelope, Label, Senders, Unreceived, Wanted};
use crate::Context;
use crate::job::element::name_of;
use crate::job::error::{Error, Result};
use crate::job::roster::Roster;
use crate::transfer::{self, MAX_OPERATIONS, Mail, Mailbox, Message, Outcome, SmallMap};

const MAX_SHORT_BYTES: usize = 16 << 10;

struct Operation {
    buffer: Buffer,
    senders: Senders,
    /// What a receive takes, until it has its message.
    element: ElementType,
    /// That of a send, or of the message that a receive has.
    envelope: Envelope,
}

// SAFETY: a vector's bytes stay in place, and a blocking call does not use the slice that it has lent.
unsafe impl transfer::Buffer for Operation {
    #[inline]
    fn bytes(&mut self) -> &[u8] {
        self.buffer.bytes()
    }

    #[inline]
    fn room(&mut self) -> &mut [u8] {
        self.buffer.bytes_mut()
    }
}

pub(in crate::job) struct Tagged {
    mailbox: Mailbox<Label, Operation>,
    /// The outcomes that blocking calls have yet to take.
    ended: SmallMap<u64, Result<Envelope>>,
    /// Why no message can be trusted to arrive any more.
    failure: Option<String>,
    /// This rank is in `finish`, and so will start no more receives.
    has_stopped_receiving: bool,
    /// The first offer that this rank has declined.
    declined: Option<Unreceived>,
}

impl Default for Tagged {
    fn default() -> Self {
        Self::new(1)
    }
}

impl Tagged {
    /// For a job of `size` ranks.
    pub fn new(size: usize) -> Self {
        Self {
            mailbox: Mailbox::new(((32 << 20) / size).clamp(32 << 10, 1 << 20)),
            ended: SmallMap::default(),
            failure: None,
            has_stopped_receiving: false,
            declined: None,
        }
    }

    #[inline]
    pub fn check(&self) -> Result<()> {
        match &self.failure {
            Some(why) => Err(Error::Aborted(why.clone())),
            None if self.mailbox.under_way() >= MAX_OPERATIONS => Err(Error::TooManyPending),
            None => Ok(()),
        }
    }

    /// Starts sending `buffer` to the job rank `to`. Returns the send's ID, unless it has gone at once.
    #[inline]
    pub fn send(
        &mut self,
        (roster, context): (&mut Roster, &mut Context),
        to: usize,
        (label, element): (Label, ElementType),
        mut buffer: Buffer,
    ) -> Result<Option<u64>> {
        self.check()?;
        let peer = roster.live_peer(context, to)?;
        let number = roster.contact(to).expect("it has a peer").number;
        let bytes = buffer.bytes();
        let envelope = Envelope::of(label, bytes.len());
        if bytes.len() <= MAX_SHORT_BYTES.min(roster.message_bytes - size_of::<Label>())
            && self.mailbox.send_short(context, (number, peer), label, bytes)
        {
            if let Buffer::Owned(owned) = buffer {
                owned.finish(Ok(envelope));
            }
            return Ok(None);
        }
        let send = Operation { buffer, senders: Senders::Rank(to), element, envelope };
        Ok(Some(self.mailbox.offer((&mut roster.transfers, context), peer, label, send)))
    }

    /// Starts a receive. `can_come` is asked if no message is there yet.
    #[inline]
    pub fn receive(
        &mut self,
        (roster, context): (&mut Roster, &mut Context),
        (wanted, element): (Wanted, ElementType),
        mut buffer: Buffer,
        can_come: impl FnOnce(&Roster) -> Result<()>,
    ) -> Result<u64> {
        self.check()?;
        if let Some(rank) = wanted.rank.filter(|&rank| roster.contact(rank).is_none()) {
            roster.peer(context, rank)?;
        }
        let pattern = wanted.pattern(roster).expect("the sender is a contact now");
        match self.mailbox.peek(pattern) {
            Some(message) => fit(&mut buffer, element, message)?,
            None => can_come(roster)?,
        }
        let id = self.mailbox.new_id();
        let envelope = Envelope { from: 0, tag: 0, count: 0 };
        let receive = Operation { buffer, senders: wanted.senders(), element, envelope };
        match self.mailbox.take(pattern) {
            Some(message) => self.accept(roster, context, (id, receive), &message),
            None => self.mailbox.post(id, pattern, receive),
        }
        Ok(id)
    }

    pub fn waiting_bytes(&self) -> usize {
        self.mailbox.waiting_bytes()
    }

    pub fn probe(&mut self, roster: &Roster, wanted: Wanted) -> Option<Envelope> {
        let message = self.mailbox.peek(wanted.pattern(roster)?)?;
        Some(Envelope::of(message.label, message.bytes()))
    }

    /// Takes the outcome of a blocking call's send or receive, once it has ended.
    #[inline]
    pub fn take_outcome(&mut self, id: u64) -> Option<Result<Envelope>> {
        self.ended.remove(&id)
    }

    #[inline]
    pub fn has_ended(&self, id: u64) -> bool {
        self.ended.get(&id).is_some()
    }

    pub fn cancel(&mut self, id: u64) {
        self.mailbox.remove(id);
        self.ended.remove(&id);
    }

    #[inline]
    fn end(&mut self, id: u64, buffer: Buffer, outcome: Result<Envelope>) {
        match buffer {
            Buffer::Lent(_) => self.ended.insert(id, outcome),
            Buffer::Owned(owned) => owned.finish(outcome),
        }
    }

    pub fn on_transfer_ended(&mut self, roster: &Roster, context: &Context, id: u64) {
        let Some((operation, outcome)) = self.mailbox.take_ended(id) else { return };
        let Operation { buffer, senders: Senders::Rank(rank), envelope, .. } = operation else {
            unreachable!("a transfer has one rank at its other end")
        };
        let outcome = match outcome {
            Outcome::Done => Ok(envelope),
            Outcome::Declined => {
                Err(Error::Unreceived { from: roster.rank, to: rank, tag: envelope.tag })
            }
            Outcome::Failed => Err(roster.transfer_error(context, rank)),
        };
        self.end(id, buffer, outcome);
    }

    /// Gives a receive the message that fits it.
    #[inline]
    fn accept(
        &mut self,
        roster: &mut Roster,
        context: &mut Context,
        (id, mut receive): (u64, Operation),
        message: &Message<Label, impl AsRef<[u8]>>,
    ) {
        receive.senders = Senders::Rank(roster.rank_of_contact(message.sender));
        receive.envelope = Envelope::of(message.label, message.bytes());
        let transfers = &mut roster.transfers;
        if let Some(done) = self.mailbox.accept((transfers, context), (id, receive), message) {
            self.end(id, done.buffer, Ok(done.envelope));
        }
    }

    /// Takes in one of the mailbox's requests.
    #[inline]
    pub fn on_mail(&mut self, roster: &mut Roster, context: &mut Context, mail: Mail<'_>) {
        let Some(rank) = roster.rank_of(mail.peer) else { return };
        let number = roster.contact(rank).expect("it has a peer").number;
        let Some(message) = self.mailbox.read(number, mail) else { return };
        // A receive that it does not fit fails, and the message is left for another.
        while let Some((id, mut receive)) = self.mailbox.take_receive(&message) {
            match fit(&mut receive.buffer, receive.element, &message) {
                Ok(()) => return self.accept(roster, context, (id, receive), &message),
                Err(error) => self.end(id, receive.buffer, Err(error)),
            }
        }
        if self.has_stopped_receiving && message.decline(context) {
            self.declined.get_or_insert(Unreceived::at(roster, &message));
        }
        if self.failure.is_none() && !self.mailbox.keep(message) {
            self.fail(&format!("rank {rank} sent more than its credit allows"));
        }
    }

    /// Notes that no more receives will start, and fails the sends that wait for one.
    pub fn stop_receiving(&mut self, roster: &Roster, context: &mut Context) {
        self.has_stopped_receiving = true;
        for message in self.mailbox.waiting().filter(|message| message.decline(context)) {
            self.declined.get_or_insert(Unreceived::at(roster, message));
        }
    }

    /// The first message that no receive will take, now that no more will start.
    pub fn unreceived(&self, roster: &Roster) -> Option<Unreceived> {
        if !self.has_stopped_receiving {
            return None;
        }
        self.mailbox.waiting().next().map(|message| Unreceived::at(roster, message))
    }

    pub fn declined(&self) -> Option<Unreceived> {
        self.declined
    }

    /// Fails each send or receive for whose other end `error` returns an error.
    #[cold]
    pub fn fail_each(&mut self, error: impl Fn(Senders) -> Option<Error>) {
        let failed =
            self.mailbox.operations().filter_map(|(id, it)| Some((id, error(it.senders)?)));
        for (id, error) in Vec::from_iter(failed) {
            let operation = self.mailbox.remove(id).expect("it has just been listed");
            self.end(id, operation.buffer, Err(error));
        }
    }

    /// Fails all sends and receives, now and later.
    #[cold]
    pub fn fail(&mut self, why: &str) {
        self.fail_each(|_| Some(Error::Aborted(why.into())));
        self.failure = Some(why.into());
    }
}

/// Makes room in `buffer` for `message`, or says why that does not fit.
#[inline]
fn fit(
    buffer: &mut Buffer,
    element: ElementType,
    message: &Message<Label, impl AsRef<[u8]>>,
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
