//! Collectives on plain bytes, for layers whose types are known only at run time.

use std::ops::DerefMut;
use std::pin::pin;
use std::task::Poll;

use crate::job::collective::{Kind, Line, Signature, resume};
use crate::job::combine::Combine;
use crate::job::error::{Error, Result};
use crate::job::layer::Layer;
use crate::job::team::Team;
use crate::job::waiting::{fail_team, report_accesses, send_owed};
use crate::job::watch::{Awaited, WaitSite};
use crate::unwind::shielded;
use crate::{Context, Endpoint, EndpointGuard};

/// A team's collectives, for bytes. Each works in place, and fails as the typed one of its name does.
#[derive(Clone, Copy, Debug)]
pub struct Untyped {
    team: Team,
    call: &'static str,
    terms: u32,
}

/// What an [untyped](Untyped) collective waits on: a `&mut Endpoint`, or an [`EndpointGuard`]. With a guard,
/// other threads can use the endpoint meanwhile, as for the collectives of other teams.
pub trait Waiter: DerefMut<Target = Endpoint> + Sized {
    /// Polls until `done` says so.
    ///
    /// # Errors
    /// If the endpoint has failed.
    fn until(self, done: impl FnMut(&mut Context) -> bool) -> crate::Result<Self>;
}

impl Waiter for &mut Endpoint {
    fn until(self, done: impl FnMut(&mut Context) -> bool) -> crate::Result<Self> {
        self.wait().keep_returned().until(done).map(|()| self)
    }
}

impl Waiter for EndpointGuard<'_> {
    #[inline]
    fn until(self, done: impl FnMut(&mut Context) -> bool) -> crate::Result<Self> {
        self.wait_until(None, done)
    }
}

impl Team {
    /// The collectives for a layer of another language. A hang report says that the rank is in `call`.
    /// Besides the kind of collective, its root and its size, all members must agree on `terms`, which can
    /// stand for a type and an operation.
    #[inline]
    pub fn untyped(self, call: &'static str, terms: u32) -> Untyped {
        Untyped { team: self, call, terms }
    }
}

#[allow(clippy::missing_errors_doc)]
impl Untyped {
    /// As [`Team::barrier`].
    pub fn barrier(self, endpoint: impl Waiter) -> Result<()> {
        let mut endpoint = self.run(endpoint, Kind::Barrier, 0, 0, Line::barrier)?;
        report_accesses(&mut endpoint, self.team.key)
    }

    /// As [`Team::broadcast`]. The root's `bytes` are only read.
    pub fn broadcast(self, endpoint: impl Waiter, root: usize, bytes: &mut [u8]) -> Result<()> {
        let length = bytes.len();
        let algorithm = async |line: &Line| line.broadcast(root, bytes).await;
        self.run(endpoint, Kind::Broadcast, root, length, algorithm).map(drop)
    }

    /// As [`Team::all_reduce`].
    pub fn all_reduce(
        self,
        endpoint: impl Waiter,
        bytes: &mut [u8],
        op: impl Combine,
    ) -> Result<()> {
        let length = bytes.len();
        let algorithm = async |line: &Line| line.all_reduce(bytes, op).await;
        self.run(endpoint, Kind::AllReduce, 0, length, algorithm).map(drop)
    }

    /// As [`Team::scan`].
    pub fn scan(self, endpoint: impl Waiter, bytes: &mut [u8], op: impl Combine) -> Result<()> {
        let length = bytes.len();
        let algorithm = async |line: &Line| line.scan(bytes, op).await;
        self.run(endpoint, Kind::Scan, 0, length, algorithm).map(drop)
    }

    #[inline]
    fn run<W: Waiter>(
        self,
        mut endpoint: W,
        kind: Kind,
        root: usize,
        bytes: usize,
        algorithm: impl AsyncFnOnce(&Line) -> Result<()>,
    ) -> Result<W> {
        let Team { key, id, .. } = self.team;
        let waiting = WaitSite::in_layer(self.call, Awaited::Team(id));
        let signature = Signature::untyped(kind, root, bytes, self.terms);
        let line = self.team.begin(&mut endpoint, signature, waiting)?;
        let mut algorithm = pin!(algorithm(&line));
        let turn = &mut || {
            shielded(|| resume(algorithm.as_mut())).unwrap_or(Poll::Ready(Err(Error::panicked())))
        };
        let mut outcome = Ok(false);
        endpoint[key].watch.enter(waiting);
        let mut endpoint = endpoint.until(|context| {
            let advance = |Layer { teams, roster, .. }: &mut Layer, context: &mut Context| {
                teams.advance(roster, context, id, turn)
            };
            outcome = context.with_state(key, advance).unwrap_or_else(|error| Err(error.into()));
            !matches!(outcome, Ok(false))
        })?;
        let outcome = outcome.and_then(|_| send_owed(&mut endpoint, key, id));
        endpoint[key].watch.leave();
        outcome.inspect_err(|error| fail_team(&mut endpoint, key, id, error))?;
        Ok(endpoint)
    }
}
