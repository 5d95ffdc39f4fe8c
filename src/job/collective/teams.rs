//! The collective under way in each team, and the messages that wait for it.
//!
//! A team runs one collective at a time, and none ends at any rank before all have begun it. So no
//! rank is more than one ahead of another, which bounds what waits here.

use std::collections::{BTreeSet, VecDeque};
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;

use bytemuck::bytes_of;

use super::line::{Line, Slot};
use super::running::{Mail, Outbox, Resume, Running, resume};
use super::signature::{Header, Kind, Signature};
use crate::job::error::{Error, Result};
use crate::job::roster::{Roster, audience};
use crate::transfer::SmallMap;
use crate::unwind::shielded;
use crate::{Context, RequestId};

/// The ID of the team of all ranks.
pub(in crate::job) const WHOLE_JOB: u64 = 0;
/// The ID of the same ranks while they join, and do not know their hosts yet.
pub(in crate::job) const JOINING: u64 = 1;

/// A team's ID, the number of the collective that has failed, and why.
pub(in crate::job) const ABORT: RequestId<[u8]> = RequestId::named("amcell.job.abort");

/// How many teams that this rank has not made are remembered. Only the team of the `split` that is under
/// way matters. Any others have been released here, or never existed.
const MAX_UNMADE_TEAMS: usize = 1024;
/// Among this many different signatures, two disagree. Just two could differ in that one knows its operation.
const MAX_EARLY: usize = 3;

type Algorithm = Pin<Box<dyn Future<Output = Result<()>> + Send>>;

#[derive(Default)]
pub(in crate::job) struct Teams {
    /// By ID. A team's first messages can come before it is made.
    teams: SmallMap<u64, TeamState>,
    /// The teams that have non-blocking collectives under way.
    busy: BTreeSet<u64>,
    /// The latest teams that a message has named before they were made, oldest first.
    unmade: VecDeque<u64>,
}

#[derive(Default)]
struct TeamState {
    line: Option<Arc<Line>>,
    /// How many collectives have finished, which is the number of the next or running one.
    finished: u64,
    running: Option<Running>,
    /// The non-blocking ones, of which the first is running.
    queue: VecDeque<(Signature, Algorithm)>,
    /// The signatures that have come for a collective that has not begun here, and who sent each.
    early: Vec<(usize, Signature)>,
    mail: Mail,
    /// The first collective that has failed at any rank, and why.
    aborted: Option<(u64, String)>,
    has_failed: bool,
    /// This rank's own error, until a call returns it.
    error: Option<Error>,
}

impl Teams {
    pub fn insert(&mut self, id: u64, line: Line) {
        self.teams.get_or_insert_with(id, TeamState::default).line = Some(Arc::new(line));
    }

    pub fn remove(&mut self, id: u64) {
        self.teams.remove(&id);
        self.busy.remove(&id);
    }

    #[inline]
    pub fn line(&self, id: u64) -> Result<&Arc<Line>> {
        self.teams.get(&id).and_then(|team| team.line.as_ref()).ok_or_else(not_joined)
    }

    /// The number that the team's next collective will have.
    #[inline]
    pub fn next_number(&self, id: u64) -> u64 {
        self.teams.get(&id).map_or(0, |team| team.finished + team.queue.len() as u64)
    }

    #[inline]
    pub fn is_busy(&self, id: u64) -> bool {
        self.busy.contains(&id)
    }

    pub fn waiting_bytes(&self) -> usize {
        self.teams.iter().flat_map(|(_, team)| team.mail.pieces.iter()).map(|it| it.1.len()).sum()
    }

    /// The job rank that the team's collective waits for.
    pub fn awaited(&self, id: u64) -> Option<usize> {
        self.teams.get(&id)?.running.as_ref()?.awaited
    }

    /// Whether another rank is known to wait for this one in a collective of this `kind`.
    pub fn is_expected_in(&self, id: u64, kind: Kind) -> bool {
        self.teams.get(&id).is_some_and(|team| team.early.iter().any(|it| it.1.kind == kind))
    }

    /// Takes one job rank from the team's list of those whose messages may not have left yet.
    #[inline]
    pub fn take_owed(&mut self, id: u64) -> Option<usize> {
        self.teams.get_mut(&id)?.mail.owed.pop()
    }

    #[inline]
    fn team(&mut self, id: u64) -> Result<&mut TeamState> {
        self.teams.get_mut(&id).filter(|team| team.line.is_some()).ok_or_else(not_joined)
    }

    /// Whether the collective `number` has finished or failed.
    pub fn has_ended(&self, id: u64, number: u64) -> bool {
        self.teams.get(&id).is_none_or(|team| team.finished > number || team.has_failed)
    }

    /// Whether the collective `number` has finished, or the team's error if it never will.
    #[inline]
    pub fn outcome(&mut self, id: u64, number: u64) -> Result<bool> {
        let team = self.team(id)?;
        match &team.aborted {
            Some((_, why)) if team.has_failed && team.finished <= number => {
                Err(team.error.take().unwrap_or_else(|| Error::Aborted(why.clone())))
            }
            _ => Ok(team.finished > number),
        }
    }

    /// Begins a blocking collective, in a team that is not busy.
    #[inline]
    pub fn begin(
        &mut self,
        roster: &mut Roster,
        id: u64,
        signature: Signature,
    ) -> Result<Arc<Line>> {
        debug_assert!(!self.is_busy(id));
        self.outcome(id, u64::MAX)?;
        let team = self.team(id)?;
        if team.running.is_some() {
            return Err(Error::Mismatch(
                "two threads have called collectives of one team at once".into(),
            ));
        }
        Ok(Arc::clone(team.begin(roster, signature)))
    }

    /// Takes a blocking collective as far as it will go, and returns whether it has finished.
    #[inline]
    pub fn advance(
        &mut self,
        roster: &mut Roster,
        context: &mut Context,
        id: u64,
        algorithm: Resume<'_>,
    ) -> Result<bool> {
        let team = self.teams.get_mut(&id).ok_or_else(not_joined)?;
        team.advance(&mut Outbox { id, roster, context }, algorithm)
    }

    /// Adds a non-blocking collective, and returns its number.
    pub fn enqueue(&mut self, id: u64, signature: Signature, algorithm: Algorithm) -> Result<u64> {
        self.outcome(id, u64::MAX)?;
        let number = self.next_number(id);
        self.team(id)?.queue.push_back((signature, algorithm));
        self.busy.insert(id);
        Ok(number)
    }

    /// Takes a team's non-blocking collectives as far as they will go.
    #[inline]
    pub fn progress(&mut self, roster: &mut Roster, context: &mut Context, id: u64) {
        while self.is_busy(id) {
            let team = self.teams.get_mut(&id).expect("a busy team is there");
            let Some((signature, mut algorithm)) = team.queue.pop_front() else {
                self.busy.remove(&id);
                return;
            };
            if team.running.is_none() {
                team.begin(roster, signature);
            }
            let turn = &mut || {
                shielded(|| resume(algorithm.as_mut()))
                    .unwrap_or(Poll::Ready(Err(Error::panicked())))
            };
            match team.advance(&mut Outbox { id, roster, context }, turn) {
                Ok(true) => {}
                Ok(false) => return team.queue.push_front((signature, algorithm)),
                Err(error) => {
                    self.fail(roster, context, id, &error);
                    self.teams.get_or_insert_with(id, TeamState::default).error = Some(error);
                }
            }
        }
    }

    pub fn progress_all(&mut self, roster: &mut Roster, context: &mut Context) {
        self.busy.clone().into_iter().for_each(|id| self.progress(roster, context, id));
    }

    /// Fails a team for good, and tells the members that may be waiting for this rank. Every rank
    /// passes the first cause on, so that no rank blames a member that has only left because of it.
    #[cold]
    pub fn fail(&mut self, roster: &mut Roster, context: &mut Context, id: u64, error: &Error) {
        let Some(team) = self.team(id).ok().filter(|team| !team.has_failed) else { return };
        let why = match error {
            Error::Aborted(why) => why.clone(),
            _ => format!("at rank {}, {error}", roster.rank),
        };
        let line = team.line.take().expect("`team` has checked");
        let contacts = line.job_ranks().filter(|&rank| roster.contact(rank).is_some());
        let told = BTreeSet::from_iter(contacts.chain(audience_in(&line)));
        send_abort(roster, context, told, [id, team.finished], &why);
        *line.slot() = Slot::default();
        let line = Some(line);
        let finished = team.finished;
        let aborted = Some((team.finished, why));
        *team = TeamState { line, finished, aborted, has_failed: true, ..TeamState::default() };
        self.busy.remove(&id);
    }

    /// The state of the team that a message is for, which this rank may not have made yet.
    #[inline]
    fn named_by_message(&mut self, id: u64) -> &mut TeamState {
        if self.unmade.len() > MAX_UNMADE_TEAMS
            && let Some(oldest) = self.unmade.pop_front()
            && self.line(oldest).is_err()
        {
            self.teams.remove(&oldest);
        }
        self.teams.get_or_insert_with(id, || {
            self.unmade.push_back(id);
            TeamState::default()
        })
    }

    /// Notes that the collective `number` cannot finish, and no later one. Returns whether that is news.
    pub fn on_abort(&mut self, id: u64, number: u64, why: String) -> bool {
        let team = self.named_by_message(id);
        let is_news = !team.has_failed && team.aborted.as_ref().is_none_or(|it| number < it.0);
        if is_news {
            team.aborted = Some((number, why));
        }
        is_news
    }

    /// Passes the news of an abort on, as this rank may be long in coming to that collective.
    pub fn spread_abort(&self, roster: &Roster, context: &mut Context, id: u64) {
        if let Some(TeamState { line: Some(line), aborted: Some((number, why)), .. }) =
            self.teams.get(&id)
        {
            send_abort(roster, context, audience_in(line).collect(), [id, *number], why);
        }
    }

    /// Takes in an agreement, or a message with a `piece`, from the rank `from` in a job of so many `ranks`.
    #[inline]
    pub fn on_message(
        &mut self,
        from: usize,
        header: Header,
        piece: Option<Vec<u8>>,
        ranks: usize,
    ) {
        let team = self.named_by_message(header.team);
        let Some(theirs) = header.signature().filter(|_| !team.has_failed) else { return };
        match &mut team.running {
            Some(running) if header.number == team.finished as u8 => running.hear(from, theirs),
            _ if team.early.len() == MAX_EARLY
                || team.early.iter().any(|(_, known)| *known == theirs) => {}
            _ => team.early.push((from, theirs)),
        }
        if !team.mail.keep(from, &header, piece, ranks) {
            self.on_abort(header.team, 0, format!("rank {from} sent more than a collective has"));
        }
    }
}

fn audience_in(line: &Line) -> impl Iterator<Item = usize> {
    audience(line.rank, line.size).map(|member| line.job_rank(member))
}

fn send_abort(
    roster: &Roster,
    context: &mut Context,
    ranks: BTreeSet<usize>,
    head: [u64; 2],
    why: &str,
) {
    let text = &why.as_bytes()[..why.len().min(roster.message_bytes - size_of_val(&head))];
    for rank in ranks.into_iter().filter(|&rank| rank != roster.rank) {
        roster.post(context, rank, ABORT, [bytes_of(&head), text]);
    }
}

#[cold]
fn not_joined() -> Error {
    Error::NotJoined
}

impl TeamState {
    #[inline]
    fn begin(&mut self, roster: &mut Roster, signature: Signature) -> &Arc<Line> {
        let line = self.line.as_ref().expect("only a team that has been made begins");
        debug_assert!(self.running.is_none() && !self.has_failed, "one collective at a time");
        let barrier = (signature.kind == Kind::Barrier).then(|| roster.outstanding.next_barrier());
        let running = self.running.insert(Running::new(line, self.finished, signature, barrier));
        for (from, theirs) in self.early.drain(..) {
            running.hear(from, theirs);
        }
        line
    }

    fn advance(&mut self, outbox: &mut Outbox<'_>, algorithm: Resume<'_>) -> Result<bool> {
        // A handler can release the team while one of its blocking collectives waits.
        let (Some(line), Some(running)) = (&self.line, &mut self.running) else {
            return Err(Error::NotJoined);
        };
        let aborted = self.aborted.as_ref().filter(|(from, _)| *from <= self.finished);
        match (running.advance(line, &mut self.mail, outbox, algorithm), aborted) {
            (Ok(true), _) => {
                self.finished += 1;
                self.running = None;
                Ok(true)
            }
            (Ok(false) | Err(Error::RankLost { .. } | Error::Aborted(_)), Some((_, why))) => {
                Err(Error::Aborted(why.clone()))
            }
            (Ok(false), None) => Ok(false),
            (Err(error), _) => Err(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stray_messages_take_bounded_memory() {
        let mut teams = Teams::default();
        for number in 0..5000 {
            let signature = Signature::new::<u8>(Kind::Scan, 0, number as usize);
            teams.on_message(1, Header::new(number / 200, number, &signature, 0), None, 2);
            teams.on_abort(1000 + number, 0, String::new());
        }
        assert!(teams.teams.len() <= MAX_UNMADE_TEAMS + 1);
        assert!(teams.teams.iter().all(|(_, team)| team.early.len() <= MAX_EARLY));
        let flooded = teams.teams.get(&24).and_then(|team| team.aborted.as_ref());
        assert!(flooded.is_some_and(|(_, why)| why.contains("more than a collective has")));
    }
}
