//! What global memory does in the barriers of the job and of its teams.

use bytemuck::bytes_of;

use super::error::Error;
use super::shared::{Destination, PLAIN, Shared};
use super::wire::{ACCESS, PING};
use crate::{Context, State, job};

/// This rank's accesses, as the job sees them.
pub(super) struct Accesses(pub State<Shared>);

impl job::Accesses for Accesses {
    fn complete(&self, context: &mut Context, barrier: u64) -> Option<usize> {
        let shared = context.state_mut(self.0).ok()?;
        shared.epoch = shared.epoch.max(barrier);
        if shared.awaited > 0 || shared.unfenced > 0 {
            let complete = |shared: &mut Shared, context: &mut _| shared.complete(context, barrier);
            if let Some(awaited) = context.with_state(self.0, complete).ok()? {
                return Some(awaited);
            }
        }
        context[self.0].release_pages();
        None
    }

    fn on_passed(&self, context: &mut Context) {
        if let Ok(shared) = context.state(self.0) {
            shared.acquire_pages();
        }
    }

    fn take_error(&self, context: &mut Context) -> Option<job::Error> {
        let shared = context.state_mut(self.0).ok()?;
        match shared.report(PLAIN) {
            Err(Error::Job(error)) => return Some(error),
            Err(error) => return Some(job::Error::Access(error.into())),
            Ok(()) => {}
        }
        // The error of a handle with its own counter stays for that handle's sync, which must fail too.
        let failed = shared.errors.values_mut().find(|failed| !failed.is_announced)?;
        failed.is_announced = true;
        Some(job::Error::Access(failed.error.to_string().into()))
    }
}

impl Shared {
    #[inline]
    pub(super) fn release_pages(&self) {
        #[cfg(target_os = "linux")]
        self.pager.iter().for_each(|pager| pager.release());
    }

    #[inline]
    pub(super) fn acquire_pages(&self) {
        #[cfg(target_os = "linux")]
        self.pager.iter().for_each(|pager| pager.acquire());
    }

    /// Pings the ranks whose accesses before `barrier` will give no reply. Returns a rank that has yet to
    /// answer such an access or its ping.
    fn complete(&mut self, context: &mut Context, barrier: u64) -> Option<usize> {
        let precedes = |since: Option<u64>| since.is_some_and(|epoch| epoch < barrier);
        let mut awaited = None;
        for place in 0..self.targets.ranks.len() {
            let rank = self.targets.ranks[place];
            if precedes(self.targets[rank].unfenced_since) {
                self.ping(context, rank);
            }
            let target = &self.targets[rank];
            let oldest = target.awaited.front().map(|reply| reply.since);
            if precedes(oldest.or(target.unfenced_since)) {
                awaited.get_or_insert(rank);
            }
        }
        awaited
    }

    /// If there is no room for the ping, the accesses stay unfenced for another try.
    fn ping(&mut self, context: &mut Context, rank: usize) {
        match context.post(self.targets[rank].peer, ACCESS, bytes_of(&PING)) {
            Ok(()) => self.expect(rank, PLAIN, Destination::Nowhere),
            Err(crate::Error::Full) => {}
            Err(error) => {
                self.take_unfenced(rank);
                self.fail(PLAIN, Error::of_sending(rank, error));
            }
        }
    }
}
