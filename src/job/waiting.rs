//! How the job's calls wait.

use super::error::{Error, Result};
use super::layer::Layer;
use super::watch::WaitSite;
use crate::{Context, Endpoint, State, Waiter};

/// Runs `body`, during which a report says that this rank is `waiting`.
#[inline]
pub(super) fn watched<W: Waiter, R, E: From<Error>>(
    waiter: &mut W,
    key: State<Layer>,
    waiting: WaitSite,
    body: impl FnOnce(&mut W) -> Result<R, E>,
) -> Result<R, E> {
    /// Ends the wait even if `body` panics.
    struct Entered<'a, W: Waiter>(&'a mut W, State<Layer>, WaitSite);
    impl<W: Waiter> Drop for Entered<'_, W> {
        #[inline]
        fn drop(&mut self) {
            if let Ok(layer) = self.0.endpoint().state_mut(self.1) {
                layer.watch.leave(self.2);
            }
        }
    }
    waiter.endpoint().state_mut(key).map_err(Error::from)?.watch.enter(waiting);
    let entered = Entered(waiter, key, waiting);
    body(entered.0)
}

/// Polls until `is_done` says so or fails, or until nobody is left who could end the wait.
#[inline]
pub(super) fn wait_in_context<E: From<Error>>(
    waiter: &mut impl Waiter,
    key: State<Layer>,
    mut is_done: impl FnMut(&mut Context) -> Result<bool, E>,
) -> Result<(), E> {
    let mut outcome = Ok(());
    let waited = waiter.until(|context| {
        match is_done(context) {
            Ok(false) if !context[key].watch.is_stranded => return false,
            Ok(false) => outcome = Err(Error::Stranded.into()),
            Ok(true) => {}
            Err(error) => outcome = Err(error),
        }
        true
    });
    waited.map_err(Error::from)?;
    outcome
}

/// As [`wait_in_context`], for the layer's own conditions.
#[inline]
pub(super) fn wait(
    waiter: &mut impl Waiter,
    key: State<Layer>,
    mut is_done: impl FnMut(&mut Layer, &mut Context) -> Result<bool>,
) -> Result<()> {
    // Copying a whole `Result` that has just been written stalls the CPU, so only an error is moved.
    wait_in_context(waiter, key, |context| {
        let mut failure = None;
        let note = |layer: &mut Layer, cx: &mut Context| {
            is_done(layer, cx).map_err(|error| failure = Some(error)) == Ok(true)
        };
        let is_done = context.with_state(key, note)?;
        failure.map_or(Ok(is_done), Err)
    })
}

/// Polls until what has been sent to a job rank has left. Otherwise the rest would leave only at the
/// keeper's pace, once the program computes.
#[inline]
pub(super) fn send_all_to(endpoint: &mut Endpoint, key: State<Layer>, rank: usize) -> Result<()> {
    let peer = endpoint[key].roster.contact(rank).map(|contact| contact.peer);
    Ok(peer.map_or(Ok(()), |peer| endpoint.wait_sent(peer))?)
}

/// As [`send_all_to`], for all that a team's collectives have sent.
#[inline]
pub(super) fn send_owed(endpoint: &mut Endpoint, key: State<Layer>, team: u64) -> Result<()> {
    while let Some(rank) = endpoint[key].teams.take_owed(team) {
        send_all_to(endpoint, key, rank)?;
    }
    Ok(())
}

/// Fails if an access of this rank has, and the program has not been told.
#[inline]
pub(super) fn report_accesses(endpoint: &mut Endpoint, key: State<Layer>) -> Result<()> {
    endpoint.with_state(key, |layer, context| layer.roster.outstanding.report(context))?
}

/// Ends a barrier that has passed, and [reports accesses](report_accesses).
#[inline]
pub(super) fn end_barrier(endpoint: &mut Endpoint, key: State<Layer>) -> Result<()> {
    endpoint.with_state(key, |layer, context| {
        layer.roster.outstanding.on_passed(context);
        layer.roster.outstanding.report(context)
    })?
}

/// Fails a team at all of its ranks.
#[cold]
pub(super) fn fail_team(endpoint: &mut Endpoint, key: State<Layer>, team: u64, error: &Error) {
    // With another endpoint there is no team to fail.
    let _ = endpoint.with_state(key, |layer, context| {
        layer.teams.fail(&mut layer.roster, context, team, error);
    });
    endpoint.flush();
}
