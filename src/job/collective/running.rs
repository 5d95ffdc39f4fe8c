//! One collective from its start to its end: the steps of its algorithm, and the rounds of its agreement.

use std::pin::Pin;
use std::task::{Poll, Waker};

use bytemuck::bytes_of;

use super::line::{Line, MAX_SEGMENTS, Slot, Step};
use super::signature::{AGREES, HEADER_BYTES, Header, IS_OFFER, Kind, Signature};
use crate::job::error::{Error, Result};
use crate::job::roster::{self, Owner, Roster};
use crate::transfer::{Outcome, SmallMap};
use crate::{Context, Payload, RequestId};

/// A header alone.
pub(in crate::job) const AGREE: RequestId<[u8]> = RequestId::named("amcell.job.agree");
/// A header, and a block or its offer.
pub(in crate::job) const PIECE: RequestId<[u8]> = RequestId::named("amcell.job.piece");

/// Two collectives, with one round for each bit of a team's size, never have more agreements waiting.
const MAX_AGREEMENTS: usize = 2 * usize::BITS as usize;
/// Nor do they have more pieces from one rank.
const MAX_PIECES: usize = 8 * MAX_SEGMENTS;

/// Gives an algorithm its next turn.
pub(in crate::job) type Resume<'a> = &'a mut dyn FnMut() -> Poll<Result<()>>;

#[inline]
pub(in crate::job) fn resume<F: Future + ?Sized>(algorithm: Pin<&mut F>) -> Poll<F::Output> {
    algorithm.poll(&mut std::task::Context::from_waker(Waker::noop()))
}

/// A team's messages that have come and not been used, and those that may not have left.
#[derive(Default)]
pub(super) struct Mail {
    /// The collective's number, and the sender's job rank.
    agreements: Vec<(u8, usize)>,
    /// By the sender's job rank, and then in their order.
    pub pieces: SmallMap<(usize, u64), Vec<u8>>,
    arrivals: u64,
    /// The job ranks that have been sent something.
    pub owed: Vec<usize>,
}

impl Mail {
    /// Keeps an agreement, a `piece` or both. Returns false if no job of so many `ranks` would have sent it.
    #[inline]
    pub fn keep(
        &mut self,
        from: usize,
        header: &Header,
        piece: Option<Vec<u8>>,
        ranks: usize,
    ) -> bool {
        if piece.is_none() || header.has(AGREES) {
            if self.agreements.len() == MAX_AGREEMENTS {
                return false;
            }
            self.agreements.push((header.number, from));
        }
        let Some(piece) = piece else { return true };
        if self.pieces.len() >= MAX_PIECES * ranks || piece.len() > roster::message_bytes(ranks) {
            return false;
        }
        self.arrivals += 1;
        self.pieces.insert((from, self.arrivals), piece);
        true
    }

    #[inline]
    fn take_piece(&mut self, from: usize) -> Option<Vec<u8>> {
        let key = self.pieces.first_key_from((from, 0)).filter(|key| key.0 == from)?;
        self.pieces.remove(&key)
    }

    #[inline]
    fn owe(&mut self, rank: usize) {
        if self.owed.last() != Some(&rank) {
            self.owed.push(rank);
        }
    }
}

/// What a team needs in order to send.
pub(super) struct Outbox<'a> {
    pub id: u64,
    pub roster: &'a mut Roster,
    pub context: &'a mut Context,
}

impl Outbox<'_> {
    #[inline]
    fn post(&mut self, rank: usize, id: RequestId<[u8]>, payload: impl Payload) -> Result<()> {
        let peer = match self.roster.contact(rank) {
            Some(contact) => contact.peer,
            None => self.roster.live_peer(self.context, rank)?,
        };
        self.context.enqueue(peer, id, payload).map_err(|error| Error::of_sending(rank, error))?;
        self.roster.own_requests += 1;
        Ok(())
    }
}

/// The member that is less than a whole turn ahead of this one. A division would take longer.
#[inline]
fn ahead(line: &Line, distance: usize) -> usize {
    let member = line.rank + distance;
    member.checked_sub(line.size).unwrap_or(member)
}

pub(super) struct Running {
    number: u64,
    signature: Signature,
    /// A barrier sends nothing before this rank's earlier accesses are complete, so that no rank can leave it
    /// before then. Until they are, this is its number among the rank's barriers.
    barrier: Option<u64>,
    /// Whether the algorithm has had a turn, and whether it has finished.
    has_begun: bool,
    has_moved_data: bool,
    /// In its current round, the agreement goes to the member this far ahead. The distance doubles each
    /// round, up to `last_distance`.
    distance: usize,
    last_distance: usize,
    is_round_sent: bool,
    /// The job rank that it is held up by.
    pub awaited: Option<usize>,
    disagreement: Option<(usize, Signature)>,
}

impl Running {
    #[inline]
    pub fn new(line: &Line, number: u64, signature: Signature, barrier: Option<u64>) -> Self {
        debug_assert!(line.slot().step.is_none(), "the previous algorithm has left no step");
        let is_heard =
            signature.kind.hears_from_all() || signature.kind == Kind::Barrier && line.run > 1;
        Self {
            number,
            signature,
            barrier,
            has_begun: false,
            has_moved_data: false,
            distance: 1,
            // Two ranks that will hear from each other both start by sending.
            last_distance: match line.size {
                ..=2 if is_heard => 0,
                _ if is_heard => 1,
                size => size - 1,
            },
            is_round_sent: false,
            awaited: None,
            disagreement: None,
        }
    }

    /// Whether the collective may send its messages.
    #[inline]
    fn enter(&mut self, Outbox { roster, context, .. }: &mut Outbox<'_>) -> bool {
        let Some(barrier) = self.barrier else { return true };
        self.awaited = roster.outstanding.complete(context, barrier);
        let Some(owner) = self.awaited else {
            self.barrier = None;
            return true;
        };
        if let Some(contact) = roster.contact(owner) {
            context.wake_on_room(contact.peer);
        }
        false
    }

    /// Compares the signature of a message from the job rank `from` with this rank's.
    #[inline]
    pub fn hear(&mut self, from: usize, theirs: Signature) {
        if self.signature.agrees_with(&theirs) {
            self.signature.learn_from(&theirs);
        } else {
            self.disagreement = Some((from, theirs));
        }
    }

    /// Goes as far as it can, and returns whether the collective has finished.
    #[inline]
    pub fn advance(
        &mut self,
        line: &Line,
        mail: &mut Mail,
        outbox: &mut Outbox<'_>,
        algorithm: Resume<'_>,
    ) -> Result<bool> {
        if let Some((from, theirs)) = &self.disagreement {
            let ranks = [outbox.roster.rank, *from];
            return Err(Error::Mismatch(self.signature.contrast(ranks, theirs)));
        }
        if !self.enter(outbox) {
            return Ok(false);
        }
        self.awaited = None;
        // The algorithm goes first, so a rank that finds its own arguments wrong agrees to nothing.
        while !self.has_moved_data {
            if std::mem::replace(&mut self.has_begun, true) {
                self.awaited = self.take_step(line, &mut line.slot(), mail, outbox)?;
                if self.awaited.is_some() {
                    break;
                }
            }
            self.has_moved_data = algorithm()?.is_ready();
        }
        self.agree(line, mail, outbox)?;
        // Nobody may wait for a non-blocking collective, so its list is kept short here.
        if mail.owed.len() > 2 * line.size {
            mail.owed.sort_unstable();
            mail.owed.dedup();
        }
        let Some(rank) = self.awaited else {
            debug_assert!(self.has_moved_data && self.distance > self.last_distance);
            return Ok(true);
        };
        outbox.roster.watch(outbox.context, rank).map(|()| false)
    }

    /// Carries out the step in `slot`, or returns the job rank that it waits for.
    #[inline(never)]
    fn take_step(
        &mut self,
        line: &Line,
        slot: &mut Slot,
        mail: &mut Mail,
        outbox: &mut Outbox<'_>,
    ) -> Result<Option<usize>> {
        let id = outbox.id;
        let owner = Owner::Team(outbox.id);
        let Some(step) = slot.step.take() else { return Ok(None) };
        let (Step::Send(member)
        | Step::Offer(member, _)
        | Step::Receive(member)
        | Step::Fetch(member, ..)
        | Step::Await(member, _)) = step;
        let rank = line.job_rank(member);
        match step {
            Step::Send(_) => {
                slot.outgoing[..HEADER_BYTES]
                    .copy_from_slice(bytes_of(&self.header_for(member, line, id, 0)));
                outbox.post(rank, PIECE, &mut slot.outgoing)?;
                mail.owe(rank);
            }
            Step::Offer(_, memory) => {
                let peer = outbox.roster.live_peer(outbox.context, rank)?;
                let offer = outbox.roster.transfers.offer(outbox.context, peer, memory, owner);
                let header = self.header_for(member, line, id, IS_OFFER);
                outbox.post(rank, PIECE, [bytes_of(&header), &offer.encode()])?;
                mail.owe(rank);
            }
            Step::Receive(_) => match mail.take_piece(rank) {
                Some(piece) => outbox.context.recycle(std::mem::replace(&mut slot.incoming, piece)),
                None => slot.step = Some(step),
            },
            Step::Fetch(_, offer, memory) => {
                outbox.roster.live_peer(outbox.context, rank)?;
                let peer = outbox.roster.contact(rank).expect("it has offered").incoming.get();
                outbox.roster.transfers.fetch(outbox.context, peer, offer, memory.clone(), owner);
                slot.step = Some(Step::Await(member, memory));
                mail.owe(rank);
            }
            Step::Await(_, ref memory) => match memory.outcome() {
                Some(Outcome::Done) => {}
                Some(_) => return Err(outbox.roster.transfer_error(outbox.context, rank)),
                None => slot.step = Some(step),
            },
        }
        Ok(slot.step.is_some().then_some(rank))
    }

    /// The header of a piece for `member`, which takes the place of an agreement that is due to it.
    #[inline]
    fn header_for(&mut self, member: usize, line: &Line, team: u64, mut flags: u8) -> Header {
        let is_due = !self.is_round_sent && self.distance <= self.last_distance;
        if is_due && member == ahead(line, self.distance) {
            self.is_round_sent = true;
            flags |= AGREES;
        }
        Header::new(team, self.number, &self.signature, flags)
    }

    #[inline]
    fn agree(&mut self, line: &Line, mail: &mut Mail, outbox: &mut Outbox<'_>) -> Result<()> {
        while self.distance <= self.last_distance {
            let [to, from] = [self.distance, line.size - self.distance]
                .map(|step| line.job_rank(ahead(line, step)));
            if !self.is_round_sent {
                let header = Header::new(outbox.id, self.number, &self.signature, 0);
                outbox.post(to, AGREE, [bytes_of(&header)])?;
                self.is_round_sent = true;
                mail.owe(to);
            }
            let Some(at) = mail.agreements.iter().position(|&it| it == (self.number as u8, from))
            else {
                outbox.roster.watch(outbox.context, from)?;
                self.awaited.get_or_insert(from);
                break;
            };
            mail.agreements.swap_remove(at);
            self.distance *= 2;
            self.is_round_sent = false;
        }
        Ok(())
    }
}
