//! Asking the program's [`Clients`] about callers, and ending the connections of those removed.

use std::sync::Arc;

use crate::key::{Clients, ListWatch};
use crate::peer::Cause;
use crate::runtime::{Engine, Locked, SharedEngine};

pub(in crate::endpoint) struct Admitter {
    pub clients: Clients,
    pub watch: Arc<ListWatch>,
}

impl Admitter {
    /// No channel may be lent to the dispatcher. The lock is released while the callback runs.
    #[inline(never)]
    pub(super) fn run<'a>(&self, shared: &'a SharedEngine, mut engine: Locked<'a>) -> Locked<'a> {
        let unlisted = self.watch.take();
        if !(unlisted.is_some() || engine.protocol.has_applicants()) {
            return engine;
        }
        let applicants = engine.protocol.take_applicants();
        let mut removed = Vec::new();
        if let Some(unlisted) = unlisted {
            // A server that this side has called need never have been one of its clients.
            removed = engine.protocol.identified();
            removed.retain(|(_, key, was_dialed)| !was_dialed || unlisted.contains(key));
        }
        drop(engine);

        removed.retain(|&(_, key, _)| !self.clients.judge(key));
        let verdicts = Vec::from_iter(applicants.iter().map(|it| self.clients.judge(it.identity)));

        let mut engine = shared.lock();
        let now = engine.read_clock();
        let Engine { protocol, transport, .. } = &mut *engine;
        for (applicant, is_admitted) in applicants.into_iter().zip(verdicts) {
            protocol.decide(now, applicant, is_admitted, &mut **transport);
        }
        for peer in Vec::from_iter(removed.iter().flat_map(|it| protocol.with_channels(it.0))) {
            protocol.channel_mut(peer).iter_mut().for_each(|it| it.abandon(Cause::UnknownClient));
        }
        engine.transmit();
        engine
    }
}
