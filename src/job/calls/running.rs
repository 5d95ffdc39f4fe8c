//! Running a collective's algorithm, to its end or in the background.

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::pin;
use std::sync::Arc;

use crate::job::collective::{Kind, Line, Members, Resume, Signature, resume};
use crate::job::error::{Error, Result};
use crate::job::layer::Layer;
use crate::job::pending::{Pending, Source};
use crate::job::team::Team;
use crate::job::waiting::{fail_team, send_owed, wait, watched};
use crate::job::watch::{Awaited, WaitSite};
use crate::{Context, Endpoint, Waiter};

impl Team {
    #[track_caller]
    #[inline]
    pub(in crate::job) fn run<R>(
        self,
        endpoint: &mut Endpoint,
        signature: Signature,
        algorithm: impl AsyncFnOnce(&Line) -> Result<R>,
    ) -> Result<R> {
        let waiting = WaitSite::here(signature.kind.name(), Awaited::Team(self.id));
        self.run_at(endpoint, waiting, signature, algorithm)
    }

    #[inline]
    pub(super) fn run_at<R>(
        self,
        waiter: &mut impl Waiter,
        waiting: WaitSite,
        signature: Signature,
        algorithm: impl AsyncFnOnce(&Line) -> Result<R>,
    ) -> Result<R> {
        let line = self.begin(waiter, signature, waiting)?;
        let mut value = None;
        let mut algorithm = pin!(algorithm(&line));
        self.drive(waiter, waiting, &mut || {
            resume(algorithm.as_mut()).map_ok(|it| value = Some(it))
        })?;
        Ok(value.expect("the algorithm has finished"))
    }

    fn begin(
        self,
        waiter: &mut impl Waiter,
        signature: Signature,
        waiting: WaitSite,
    ) -> Result<Arc<Line>> {
        if waiter.endpoint().state(self.key)?.teams.is_busy(self.id) {
            let is_free = |layer: &mut Layer, _: &mut _| Ok(!layer.teams.is_busy(self.id));
            let waited = watched(waiter, self.key, waiting, |it| wait(it, self.key, is_free));
            waited.inspect_err(|error| fail_team(waiter.endpoint(), self.key, self.id, error))?;
        }
        let Layer { teams, roster, .. } = &mut waiter.endpoint()[self.key];
        teams.begin(roster, self.id, signature)
    }

    fn drive<W: Waiter>(
        self,
        waiter: &mut W,
        waiting: WaitSite,
        algorithm: Resume<'_>,
    ) -> Result<()> {
        let Self { key, id, .. } = self;
        let to_the_end = |waiter: &mut W| {
            wait(waiter, key, |Layer { teams, roster, .. }, context| {
                teams.advance(roster, context, id, algorithm)
            })?;
            send_owed(waiter.endpoint(), key, id)
        };
        // The program may catch its reduction's panic, and the others must not wait for ever.
        match catch_unwind(AssertUnwindSafe(|| watched(waiter, key, waiting, to_the_end))) {
            Ok(outcome) => {
                outcome.inspect_err(|error| fail_team(waiter.endpoint(), key, id, error))
            }
            // A handler has swapped the context for another endpoint's, and the leases went with it.
            Err(_) if waiter.endpoint().state(key).is_err() => std::process::abort(),
            Err(panic) => {
                fail_team(waiter.endpoint(), key, id, &Error::panicked());
                resume_unwind(panic)
            }
        }
    }

    pub(super) fn start<R: Send + 'static, F: Future<Output = Result<R>> + Send + 'static>(
        self,
        endpoint: &mut Endpoint,
        signature: Signature,
        algorithm: impl FnOnce(Arc<Line>) -> F,
    ) -> Result<Pending<R>> {
        let algorithm = algorithm(Arc::clone(endpoint.state(self.key)?.teams.line(self.id)?));
        let pending = Pending::new(self.key, signature.kind.name(), |deliver| {
            let algorithm = Box::pin(async move { algorithm.await.map(|it| deliver.give(Ok(it))) });
            endpoint.with_state(self.key, |Layer { teams, roster, .. }, context| {
                let number = teams.enqueue(self.id, signature, algorithm)?;
                teams.progress(roster, context, self.id);
                let is_barrier = signature.kind == Kind::Barrier;
                Ok(Source::Collective { team: self.id, number, is_barrier })
            })?
        });
        endpoint.flush();
        pending
    }

    /// Makes a team of the ranks that give the same `color`, numbered by `order` and then by rank.
    ///
    /// # Errors
    /// As for any collective.
    #[track_caller]
    pub fn split(self, endpoint: &mut Endpoint, color: u64, order: i64) -> Result<Self> {
        let signature = Signature::new::<()>(Kind::Split, 0, 0);
        let ours = [[color, order as u64]];
        let all = self.run(endpoint, signature, async |line| line.all_gather(&ours).await)?;
        let mut chosen: Vec<_> = (0..self.size).filter(|&rank| all[rank][0] == color).collect();
        chosen.sort_by_key(|&rank| all[rank][1] as i64);
        let number = endpoint.state(self.key)?.teams.next_number(self.id);
        self.make_part(endpoint, [number, color], &chosen)
    }

    /// Makes a team of the `members` of this one, numbered in that order, with no collective. Only they call
    /// this, all with the same `name` and list. If this team has a part of that name already, that is returned.
    ///
    /// # Errors
    /// [`Error::NoSuchRank`], and [`Error::Mismatch`] if the list lacks this rank, has a rank twice, or
    /// differs from the list that the name has.
    #[doc(hidden)]
    pub fn part(self, context: &mut Context, name: u64, members: &[usize]) -> Result<Self> {
        self.make_part(context, [u64::MAX, name], members)
    }

    fn make_part(self, context: &mut Context, name: [u64; 2], members: &[usize]) -> Result<Self> {
        let id = [self.id, name[0], name[1]]
            .into_iter()
            .fold(1, |id: u64, word| fastrand::Rng::with_seed(id ^ word).u64(..));
        let layer = context.state_mut(self.key)?;
        let job_ranks = members.iter().map(|&member| self.job_rank(layer, member));
        let job_ranks = job_ranks.collect::<Result<Vec<_>>>()?;
        let Some(rank) = members.iter().position(|&member| member == self.rank) else {
            return Err(Error::Mismatch(format!(
                "the team lacks rank {}, which makes it",
                self.rank
            )));
        };
        let Layer { teams, roster, .. } = layer;
        match teams.line(id) {
            Ok(known) if known.job_ranks().eq(job_ranks.iter().copied()) => {}
            Ok(_) => return Err(Error::Mismatch("two different teams have one name".into())),
            Err(_) if BTreeSet::from_iter(members).len() < members.len() => {
                return Err(Error::Mismatch("the team has a rank twice".into()));
            }
            Err(_) => teams.insert(id, Line::new(Members::of_part(roster, &job_ranks, rank))),
        }
        Ok(Self { id, rank, size: members.len(), ..self })
    }
}
