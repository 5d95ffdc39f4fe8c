//! Collectives on plain bytes, for layers whose types are known only at run time.

use crate::Waiter;
use crate::job::collective::{Kind, Line, Signature};
use crate::job::combine::Combine;
use crate::job::error::Result;
use crate::job::team::Team;
use crate::job::waiting::end_barrier;
use crate::job::watch::{Awaited, WaitSite};

/// A team's collectives, for bytes. Each works in place, and fails as the typed one of its name does.
#[derive(Clone, Copy, Debug)]
pub struct Untyped {
    team: Team,
    call: &'static str,
    terms: u32,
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
    pub fn barrier(self, endpoint: &mut impl Waiter) -> Result<()> {
        self.run(endpoint, Kind::Barrier, 0, 0, Line::barrier)?;
        end_barrier(endpoint.endpoint(), self.team.key)
    }

    /// As [`Team::broadcast`]. The root's `bytes` are only read.
    pub fn broadcast(
        self,
        endpoint: &mut impl Waiter,
        root: usize,
        bytes: &mut [u8],
    ) -> Result<()> {
        let length = bytes.len();
        self.run(endpoint, Kind::Broadcast, root, length, async |line| {
            line.broadcast(root, bytes).await
        })
    }

    /// As [`Team::all_reduce`].
    pub fn all_reduce(
        self,
        endpoint: &mut impl Waiter,
        bytes: &mut [u8],
        op: impl Combine,
    ) -> Result<()> {
        let length = bytes.len();
        self.run(endpoint, Kind::AllReduce, 0, length, async |line| {
            line.all_reduce(bytes, op).await
        })
    }

    /// As [`Team::scan`].
    pub fn scan(
        self,
        endpoint: &mut impl Waiter,
        bytes: &mut [u8],
        op: impl Combine,
    ) -> Result<()> {
        let length = bytes.len();
        self.run(endpoint, Kind::Scan, 0, length, async |line| line.scan(bytes, op).await)
    }

    /// As [`Team::exclusive_scan`], with zeros for the first member.
    pub fn exclusive_scan(
        self,
        endpoint: &mut impl Waiter,
        bytes: &mut [u8],
        op: impl Combine,
    ) -> Result<()> {
        let length = bytes.len();
        self.run(endpoint, Kind::ExclusiveScan, 0, length, async |line| {
            line.scan(bytes, op).await?;
            line.pass_on(bytes, 0).await
        })
    }

    #[inline]
    fn run(
        self,
        endpoint: &mut impl Waiter,
        kind: Kind,
        root: usize,
        bytes: usize,
        algorithm: impl AsyncFnOnce(&Line) -> Result<()>,
    ) -> Result<()> {
        let waiting = WaitSite::in_layer(self.call, Awaited::Team(self.team.id));
        let signature = Signature::untyped(kind, root, bytes, self.terms);
        self.team.run_at(endpoint, waiting, signature, algorithm)
    }
}
