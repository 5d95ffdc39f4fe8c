//! The collectives that return when they are done.

use bytemuck::{Pod, cast_slice_mut};

use crate::Endpoint;
use crate::job::collective::{Kind, Line, Signature};
use crate::job::combine::Typed;
use crate::job::error::Result;
use crate::job::team::Team;
use crate::job::waiting::end_barrier;

/// Blocking collectives. A name that ends in `_into` fills a buffer of the caller's, in which the ranks'
/// parts lie end to end. A name that begins with `start_` does not block.
///
/// Every collective fails as [`Team`] says: with [`Error::Mismatch`](crate::job::Error::Mismatch),
/// [`RankLost`](crate::job::Error::RankLost) or [`Aborted`](crate::job::Error::Aborted). Its buffers
/// may then hold anything.
#[allow(clippy::missing_errors_doc)]
impl Team {
    /// Polls until all members have called this, and the accesses to [global memory](crate::splitc) that
    /// they made before it are complete. To wait for requests of your own, use
    /// [`Job::quiesce`](crate::job::Job::quiesce).
    ///
    /// If one of this rank's accesses has failed, the barrier takes place all the same, and then returns
    /// that error here. The team can go on.
    #[track_caller]
    pub fn barrier(self, endpoint: &mut Endpoint) -> Result<()> {
        self.run(endpoint, Signature::new::<()>(Kind::Barrier, 0, 0), Line::barrier)?;
        end_barrier(endpoint, self.key)
    }

    /// Copies `root`'s `values` to all ranks.
    #[track_caller]
    pub fn broadcast<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        root: usize,
        values: &mut [T],
    ) -> Result<()> {
        let signature = Signature::new::<T>(Kind::Broadcast, root, values.len());
        self.run(endpoint, signature, async |line| line.broadcast(root, values).await)
    }

    /// Combines all ranks' `values`, element by element, into those of `root`. The other ranks'
    /// values stay as they are.
    ///
    /// Operands keep the order of the ranks, and their grouping depends only on the team's size,
    /// so floats give the same bits in every run.
    #[track_caller]
    pub fn reduce<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        root: usize,
        values: &mut [T],
        op: impl Fn(T, T) -> T,
    ) -> Result<()> {
        let signature = Signature::new::<T>(Kind::Reduce, root, values.len()).reducing(&op);
        self.run(endpoint, signature, async |line| {
            line.reduce(root, cast_slice_mut(values), Typed::new(op)).await
        })
    }

    /// As [`reduce`](Self::reduce), with the same result at every rank.
    #[track_caller]
    pub fn all_reduce<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        values: &mut [T],
        op: impl Fn(T, T) -> T,
    ) -> Result<()> {
        let signature = Signature::new::<T>(Kind::AllReduce, 0, values.len()).reducing(&op);
        self.run(endpoint, signature, async |line| {
            line.all_reduce(cast_slice_mut(values), Typed::new(op)).await
        })
    }

    /// As [`all_reduce`](Self::all_reduce), for a single value.
    #[track_caller]
    pub fn all_reduce_one<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        mut value: T,
        op: impl Fn(T, T) -> T,
    ) -> Result<T> {
        self.all_reduce(endpoint, std::slice::from_mut(&mut value), op).map(|()| value)
    }

    /// As [`all_reduce`](Self::all_reduce), but each rank gets only its own part of the result. The
    /// parts lie end to end, and `counts` has the length of each.
    #[track_caller]
    pub fn reduce_scatter<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        values: &[T],
        counts: &[usize],
        op: impl Fn(T, T) -> T,
    ) -> Result<Vec<T>> {
        let signature =
            Signature::with_parts::<T>(Kind::ReduceScatter, values.len(), counts).reducing(&op);
        self.run(endpoint, signature, async |line| line.reduce_scatter(values, counts, op).await)
    }

    /// Replaces each rank's `values` with the combination of those of rank 0 up to its own.
    #[track_caller]
    pub fn scan<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        values: &mut [T],
        op: impl Fn(T, T) -> T,
    ) -> Result<()> {
        let signature = Signature::new::<T>(Kind::Scan, 0, values.len()).reducing(&op);
        self.run(endpoint, signature, async |line| {
            line.scan(cast_slice_mut(values), Typed::new(op)).await
        })
    }

    /// As [`scan`](Self::scan), leaving each rank's own values out. Rank 0, which has no rank
    /// before it, gets `initial` in every element.
    #[track_caller]
    pub fn exclusive_scan<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        values: &mut [T],
        initial: T,
        op: impl Fn(T, T) -> T,
    ) -> Result<()> {
        let signature = Signature::new::<T>(Kind::ExclusiveScan, 0, values.len()).reducing(&op);
        self.run(endpoint, signature, async |line| line.exclusive_scan(values, initial, op).await)
    }

    /// Gives `root` each rank's `values`, which may differ in number. The others get `None`.
    #[track_caller]
    pub fn gather<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        root: usize,
        values: &[T],
    ) -> Result<Option<Vec<Vec<T>>>> {
        let signature = Signature::new::<T>(Kind::Gather, root, 0);
        self.run(endpoint, signature, async |line| line.gather(root, values).await)
    }

    /// Fills `root`'s `all` with each rank's `values`, end to end. Every rank must give the same
    /// number of values. Only the root's `all` is used.
    #[track_caller]
    pub fn gather_into<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        root: usize,
        values: &[T],
        all: &mut [T],
    ) -> Result<()> {
        let signature = Signature::new::<T>(Kind::GatherInto, root, values.len());
        self.run(endpoint, signature, async |line| line.gather_into(root, values, all).await)
    }

    /// Gives rank `r` the root's `parts[r]`. The parts may differ in length. Only `root`'s
    /// parts are read.
    #[track_caller]
    pub fn scatter<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        root: usize,
        parts: &[Vec<T>],
    ) -> Result<Vec<T>> {
        let signature = Signature::new::<T>(Kind::Scatter, root, 0);
        self.run(endpoint, signature, async |line| line.scatter(root, parts).await)
    }

    /// Cuts the root's `all` into equal parts, and fills `own` at rank `r` with part `r`. Only the root's
    /// `all` is read.
    #[track_caller]
    pub fn scatter_into<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        root: usize,
        all: &[T],
        own: &mut [T],
    ) -> Result<()> {
        let signature = Signature::new::<T>(Kind::ScatterInto, root, own.len());
        self.run(endpoint, signature, async |line| line.scatter_into(root, all, own).await)
    }

    /// Gives every rank all ranks' `values`, end to end in rank order. Every rank must give the same
    /// number of values; [`all_gather_parts`](Self::all_gather_parts) lets the numbers differ.
    #[track_caller]
    pub fn all_gather<T: Pod>(self, endpoint: &mut Endpoint, values: &[T]) -> Result<Vec<T>> {
        let signature = Signature::new::<T>(Kind::AllGather, 0, values.len());
        self.run(endpoint, signature, async |line| line.all_gather(values).await)
    }

    /// As [`all_gather`](Self::all_gather), into a buffer of the caller's.
    #[track_caller]
    pub fn all_gather_into<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        values: &[T],
        all: &mut [T],
    ) -> Result<()> {
        let signature = Signature::new::<T>(Kind::AllGather, 0, values.len());
        self.run(endpoint, signature, async |line| line.all_gather_into(values, all).await)
    }

    /// Gives every rank each rank's `values`, which may differ in number.
    #[track_caller]
    pub fn all_gather_parts<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        values: &[T],
    ) -> Result<Vec<Vec<T>>> {
        let signature = Signature::new::<T>(Kind::AllGatherParts, 0, 0);
        self.run(endpoint, signature, async |line| line.all_gather_parts(values).await)
    }

    /// As [`all_gather_parts`](Self::all_gather_parts), in place, for parts whose lengths all ranks know.
    /// The parts lie end to end in `values`, and `counts` has the length of each. Every rank must have
    /// put its own part there, and gets the others' parts.
    #[track_caller]
    pub fn all_gather_parts_into<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        values: &mut [T],
        counts: &[usize],
    ) -> Result<()> {
        let signature = Signature::with_parts::<T>(Kind::AllGatherPartsInto, values.len(), counts);
        self.run(endpoint, signature, async |line| {
            let starts = line.starts(counts, values.len())?;
            line.all_gather_in_place(values, &|place| starts[place]).await
        })
    }

    /// Sends `parts[r]` to rank `r`, and returns what each rank sent here. Lengths may all differ.
    #[track_caller]
    pub fn all_to_all<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        parts: &[Vec<T>],
    ) -> Result<Vec<Vec<T>>> {
        let signature = Signature::new::<T>(Kind::AllToAll, 0, 0);
        self.run(endpoint, signature, async |line| line.all_to_all(parts).await)
    }

    /// As [`all_to_all`](Self::all_to_all), for equal parts that lie end to end in both buffers.
    #[track_caller]
    pub fn all_to_all_into<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        values: &[T],
        into: &mut [T],
    ) -> Result<()> {
        let signature = Signature::new::<T>(Kind::AllToAllInto, 0, values.len());
        self.run(endpoint, signature, async |line| line.all_to_all_into(values, into).await)
    }
}
