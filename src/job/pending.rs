//! Non-blocking calls that have been started.

use std::fmt;

use super::delivery::Delivery;
use super::error::Result;
use super::layer::Layer;
use super::waiting::{end_barrier, fail_team, send_all_to, send_owed, wait, watched};
use super::watch::{Awaited, WaitSite};
use crate::{Context, Endpoint, State};

/// A collective, send or receive that has been started, and will give an `R`.
///
/// It makes progress in any poll. Dropping it does not stop it: the result is thrown away.
#[must_use = "a dropped call's result is thrown away"]
pub struct Pending<R> {
    key: State<Layer>,
    what: &'static str,
    source: Source,
    delivery: Delivery<R>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Source {
    Collective {
        team: u64,
        number: u64,
        is_barrier: bool,
    },
    /// A tagged message, to or from a job rank if that is known.
    Transfer {
        id: u64,
        rank: Option<usize>,
        tag: Option<u32>,
        is_send: bool,
    },
}

impl<R> Pending<R> {
    pub(super) fn new(
        key: State<Layer>,
        what: &'static str,
        start: impl FnOnce(Delivery<R>) -> Result<Source>,
    ) -> Result<Self> {
        let (theirs, delivery) = Delivery::pair();
        Ok(Self { key, what, source: start(theirs)?, delivery })
    }

    /// Whether the call has ended. To wait for any of several, poll until one says so.
    pub fn is_done(&self, context: &Context) -> bool {
        match (self.source, context.state(self.key)) {
            (Source::Collective { team, number, .. }, Ok(layer)) => {
                layer.teams.has_ended(team, number)
            }
            (Source::Transfer { .. }, Ok(_)) => self.delivery.has_come(),
            (_, Err(_)) => true,
        }
    }

    /// Polls until the call has ended, and returns its result.
    ///
    /// # Errors
    /// As for the call's blocking form.
    #[track_caller]
    pub fn wait(self, endpoint: &mut Endpoint) -> Result<R> {
        let key = self.key;
        match self.source {
            Source::Collective { team, number, is_barrier } => {
                watched(
                    endpoint,
                    key,
                    WaitSite::here(self.what, Awaited::Team(team)),
                    |endpoint| {
                        wait(endpoint, key, |layer, _| layer.teams.outcome(team, number))?;
                        send_owed(endpoint, key, team)
                    },
                )
                .inspect_err(|error| fail_team(endpoint, key, team, error))?;
                if is_barrier {
                    end_barrier(endpoint, key)?;
                }
            }
            Source::Transfer { id, rank, tag, is_send } => {
                let waiting = WaitSite::here(self.what, Awaited::Rank(rank, tag));
                watched(endpoint, key, waiting, |endpoint| {
                    wait(endpoint, key, |_, _| Ok(self.delivery.has_come()))
                        .inspect_err(|_| endpoint[key].tagged.cancel(id))?;
                    let sent_to = rank.filter(|_| is_send);
                    sent_to.map_or(Ok(()), |rank| send_all_to(endpoint, key, rank))
                })?;
            }
        }
        self.delivery.take()
    }
}

impl<R> fmt::Debug for Pending<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pending").field(&self.what).field(&self.source).finish()
    }
}
