//! The collectives that go on while their caller does something else.

use bytemuck::{Pod, cast_slice_mut};

use crate::Endpoint;
use crate::job::collective::{Kind, Signature};
use crate::job::combine::Typed;
use crate::job::error::Result;
use crate::job::pending::Pending;
use crate::job::team::Team;

/// Non-blocking collectives. Each takes its values as a `Vec`, makes progress in any poll, and gives
/// its result through a [`Pending`]. A team runs its collectives in the order started, so a blocking
/// collective first completes these. One rank may start what another calls in the blocking form.
#[allow(clippy::missing_errors_doc)]
impl Team {
    /// Enters a [`barrier`](Self::barrier) without waiting for the others. It completes the accesses
    /// that were made before this call.
    pub fn start_barrier(self, endpoint: &mut Endpoint) -> Result<Pending<()>> {
        let signature = Signature::new::<()>(Kind::Barrier, 0, 0);
        self.start(endpoint, signature, |line| async move { line.barrier().await })
    }

    /// Starts a [`broadcast`](Self::broadcast).
    pub fn start_broadcast<T: Pod + Send + Sync>(
        self,
        endpoint: &mut Endpoint,
        root: usize,
        mut values: Vec<T>,
    ) -> Result<Pending<Vec<T>>> {
        let signature = Signature::new::<T>(Kind::Broadcast, root, values.len());
        self.start(endpoint, signature, move |line| async move {
            line.broadcast(root, &mut values).await.map(|()| values)
        })
    }

    /// Starts a [`reduce`](Self::reduce).
    pub fn start_reduce<T: Pod + Send + Sync>(
        self,
        endpoint: &mut Endpoint,
        root: usize,
        mut values: Vec<T>,
        op: impl Fn(T, T) -> T + Send + Sync + 'static,
    ) -> Result<Pending<Vec<T>>> {
        let signature = Signature::new::<T>(Kind::Reduce, root, values.len()).reducing(&op);
        self.start(endpoint, signature, move |line| async move {
            line.reduce(root, cast_slice_mut(&mut values), Typed::new(op)).await.map(|()| values)
        })
    }

    /// Starts an [`all_reduce`](Self::all_reduce).
    pub fn start_all_reduce<T: Pod + Send + Sync>(
        self,
        endpoint: &mut Endpoint,
        mut values: Vec<T>,
        op: impl Fn(T, T) -> T + Send + Sync + 'static,
    ) -> Result<Pending<Vec<T>>> {
        let signature = Signature::new::<T>(Kind::AllReduce, 0, values.len()).reducing(&op);
        self.start(endpoint, signature, |line| async move {
            line.all_reduce(cast_slice_mut(&mut values), Typed::new(op)).await.map(|()| values)
        })
    }

    /// Starts a [`reduce_scatter`](Self::reduce_scatter).
    pub fn start_reduce_scatter<T: Pod + Send + Sync>(
        self,
        endpoint: &mut Endpoint,
        values: Vec<T>,
        counts: Vec<usize>,
        op: impl Fn(T, T) -> T + Send + Sync + 'static,
    ) -> Result<Pending<Vec<T>>> {
        let signature =
            Signature::with_parts::<T>(Kind::ReduceScatter, values.len(), &counts).reducing(&op);
        self.start(endpoint, signature, |line| async move {
            line.reduce_scatter(&values, &counts, op).await
        })
    }

    /// Starts a [`scan`](Self::scan).
    pub fn start_scan<T: Pod + Send + Sync>(
        self,
        endpoint: &mut Endpoint,
        mut values: Vec<T>,
        op: impl Fn(T, T) -> T + Send + Sync + 'static,
    ) -> Result<Pending<Vec<T>>> {
        let signature = Signature::new::<T>(Kind::Scan, 0, values.len()).reducing(&op);
        self.start(endpoint, signature, |line| async move {
            line.scan(cast_slice_mut(&mut values), Typed::new(op)).await.map(|()| values)
        })
    }

    /// Starts an [`exclusive_scan`](Self::exclusive_scan).
    pub fn start_exclusive_scan<T: Pod + Send + Sync>(
        self,
        endpoint: &mut Endpoint,
        mut values: Vec<T>,
        initial: T,
        op: impl Fn(T, T) -> T + Send + Sync + 'static,
    ) -> Result<Pending<Vec<T>>> {
        let signature = Signature::new::<T>(Kind::ExclusiveScan, 0, values.len()).reducing(&op);
        self.start(endpoint, signature, move |line| async move {
            line.exclusive_scan(&mut values, initial, op).await.map(|()| values)
        })
    }

    /// Starts a [`gather`](Self::gather).
    pub fn start_gather<T: Pod + Send + Sync>(
        self,
        endpoint: &mut Endpoint,
        root: usize,
        values: Vec<T>,
    ) -> Result<Pending<Option<Vec<Vec<T>>>>> {
        let signature = Signature::new::<T>(Kind::Gather, root, 0);
        self.start(endpoint, signature, move |line| async move { line.gather(root, &values).await })
    }

    /// Starts a [`scatter`](Self::scatter).
    pub fn start_scatter<T: Pod + Send + Sync>(
        self,
        endpoint: &mut Endpoint,
        root: usize,
        parts: Vec<Vec<T>>,
    ) -> Result<Pending<Vec<T>>> {
        let signature = Signature::new::<T>(Kind::Scatter, root, 0);
        self.start(endpoint, signature, move |line| async move { line.scatter(root, &parts).await })
    }

    /// Starts an [`all_gather`](Self::all_gather).
    pub fn start_all_gather<T: Pod + Send + Sync>(
        self,
        endpoint: &mut Endpoint,
        values: Vec<T>,
    ) -> Result<Pending<Vec<T>>> {
        let signature = Signature::new::<T>(Kind::AllGather, 0, values.len());
        self.start(endpoint, signature, |line| async move { line.all_gather(&values).await })
    }

    /// Starts an [`all_gather_parts`](Self::all_gather_parts).
    pub fn start_all_gather_parts<T: Pod + Send + Sync>(
        self,
        endpoint: &mut Endpoint,
        values: Vec<T>,
    ) -> Result<Pending<Vec<Vec<T>>>> {
        let signature = Signature::new::<T>(Kind::AllGatherParts, 0, 0);
        self.start(endpoint, signature, |line| async move { line.all_gather_parts(&values).await })
    }

    /// Starts an [`all_to_all`](Self::all_to_all).
    pub fn start_all_to_all<T: Pod + Send + Sync>(
        self,
        endpoint: &mut Endpoint,
        parts: Vec<Vec<T>>,
    ) -> Result<Pending<Vec<Vec<T>>>> {
        let signature = Signature::new::<T>(Kind::AllToAll, 0, 0);
        self.start(endpoint, signature, |line| async move { line.all_to_all(&parts).await })
    }
}
