//! How barriers complete the accesses of a layer above the job, such as global memory.

use super::error::{Error, Result};
use crate::Context;

/// A layer's accesses to other ranks, which every barrier completes once they have been given to
/// [`Job::complete_in_barriers`](super::Job::complete_in_barriers).
///
/// The job's own state is lent while these run, so they cannot call the job or its teams.
pub trait Accesses: Send + 'static {
    /// Takes the accesses that precede a barrier towards completion, without waiting. Returns a job rank
    /// that has yet to answer one of them, or `None` if all are complete or have failed.
    ///
    /// A rank's barriers are numbered upwards from 1 over all its teams, and several can be under way.
    /// An access precedes a barrier if it was made before the first call with that number or a greater
    /// one. The barrier calls again when the rank that was returned has answered a request, if not before.
    fn complete(&self, context: &mut Context, barrier: u64) -> Option<usize>;

    /// Is called as a barrier returns, when every member has completed its accesses.
    fn on_passed(&self, _context: &mut Context) {}

    /// Takes the error of an access that has failed, if the program has not been told of that yet.
    fn take_error(&self, context: &mut Context) -> Option<Error>;
}

/// The accesses of all layers.
#[derive(Default)]
pub(super) struct Outstanding {
    layers: Vec<Box<dyn Accesses>>,
    barriers: u64,
}

impl Outstanding {
    pub fn add(&mut self, layer: impl Accesses) {
        self.layers.push(Box::new(layer));
    }

    /// The number of a barrier that begins now.
    #[inline]
    pub fn next_barrier(&mut self) -> u64 {
        self.barriers += 1;
        self.barriers
    }

    /// As [`Accesses::complete`], for all layers.
    #[inline]
    pub fn complete(&self, context: &mut Context, barrier: u64) -> Option<usize> {
        let mut awaited = None;
        // Every layer is called, so that their round trips overlap.
        for layer in &self.layers {
            awaited = awaited.or(layer.complete(context, barrier));
        }
        awaited
    }

    #[inline]
    pub fn on_passed(&self, context: &mut Context) {
        self.layers.iter().for_each(|layer| layer.on_passed(context));
    }

    /// Fails if an access has, and the program has not been told.
    #[inline]
    pub fn report(&self, context: &mut Context) -> Result<()> {
        match self.layers.iter().find_map(|layer| layer.take_error(context)) {
            Some(error) => Err(error),
            None => Ok(()),
        }
    }
}
