//! Calls that have been started, and whose result is yet to be taken.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::calls::{Calls, update};
use super::remote::Remote;
use crate::rpc::codec::Decoder;
use crate::rpc::error::{Error, Result};
use crate::{Context, Endpoint, State};

/// `wait_any` takes the first ticket that has ended from a list of up to this many, as shifting the
/// rest costs little.
const FEW_TICKETS: usize = 1024;

/// A hold on a call, which tells the table when it is dropped.
pub(super) struct Hold {
    number: u32,
    /// Gone only when the call has been released.
    remote: Option<Arc<Remote>>,
}

impl Hold {
    #[inline(always)]
    pub fn new(number: u32, remote: Arc<Remote>) -> Self {
        Self { number, remote: Some(remote) }
    }

    #[inline(always)]
    fn key(&self) -> State<Calls> {
        self.remote.as_ref().expect("taking the result uses the hold up").key()
    }
}

impl Drop for Hold {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(remote) = self.remote.take() {
            remote.abandon(self.number);
        }
    }
}

/// A call whose result is yet to be taken. It borrows nothing, so any number can be kept.
///
/// Dropping it does not cancel the call: the result is thrown away when it comes.
#[must_use = "a dropped ticket's result is thrown away"]
pub struct Ticket<R> {
    pub(super) hold: Hold,
    pub(super) decode: Decoder<R>,
}

impl<R> Ticket<R> {
    /// Whether [`wait`](Self::wait) would return at once.
    #[inline]
    pub fn is_ready(&self, context: &Context) -> bool {
        context.state(self.hold.key()).map_or(true, |calls| calls.has_ended(self.hold.number))
    }

    /// Polls until the call has ended.
    ///
    /// # Errors
    /// Any way that a call can [fail](Error).
    #[inline(always)]
    pub fn wait(mut self, endpoint: &mut Endpoint) -> Result<R> {
        let calls = endpoint.state_mut(self.hold.key())?;
        let Some(value) = calls.take_plain(self.hold.number, self.decode, &mut self.hold.remote)
        else {
            return self.wait_longer(endpoint);
        };
        // Its drop has nothing left to do, and would not be inlined.
        std::mem::forget(self);
        Ok(value)
    }

    #[inline(never)]
    fn wait_longer(self, endpoint: &mut Endpoint) -> Result<R> {
        if !self.is_ready(endpoint) {
            endpoint.wait().keep_returned().until(|context| self.is_ready(context))?;
        }
        self.take(endpoint)
    }

    fn take(mut self, context: &mut Context) -> Result<R> {
        let calls = context.state_mut(self.hold.key())?;
        let number = self.hold.number;
        calls.take_plain(number, self.decode, &mut self.hold.remote).map(Ok).unwrap_or_else(|| {
            self.hold.remote = None;
            calls.take(number, self.decode)
        })
    }

    /// Gives the call up, and tells the server. The procedure may have run, or may still.
    pub fn cancel(self, context: &mut Context) {
        // With another endpoint's context this is a plain drop.
        let _ = update(self.hold.key(), context, |calls, context| {
            calls.abort(context, self.hold.number, Error::Cancelled)
        });
    }

    /// Has `callback` run with the result, from a poll and never on the spot. This is how a handler
    /// uses a call's result, since it cannot wait. Only the error for another endpoint's context
    /// comes at once.
    pub fn then(
        self,
        context: &mut Context,
        callback: impl FnOnce(&mut Context, Result<R>) + Send + 'static,
    ) where
        R: 'static,
    {
        let key = self.hold.key();
        let number = self.hold.number;
        let callback = move |context: &mut Context| {
            let result = self.take(context);
            callback(context, result);
        };
        match context.state_mut(key) {
            Ok(calls) => calls.set_callback(
                Some(number).filter(|_| !calls.has_ended(number)),
                Box::new(callback),
            ),
            Err(_) => callback(context),
        }
    }
}

/// Polls until one of `tickets` has ended, and removes it. Returns the index that it had and its
/// result, or `None` if there are no tickets. If several have ended, it can be any of them. The
/// others keep their order. If the endpoint itself fails, the first ticket is given up with that
/// error.
pub fn wait_any<R>(
    endpoint: &mut Endpoint,
    tickets: &mut Vec<Ticket<R>>,
) -> Option<(usize, Result<R>)> {
    let key = tickets.first()?.hold.key();
    let count = tickets.len();
    if count > FEW_TICKETS {
        let_many_end(endpoint, key, tickets);
    }
    let mut index = 0;
    let mut searched_at = None;
    let waited = endpoint.wait().keep_returned().until(|context| {
        let endings = context.state(key).ok().map(|calls| calls.endings);
        if endings.is_some() && searched_at == endings {
            return false;
        }
        let is_ready = |ticket: &Ticket<R>| ticket.is_ready(context);
        let found = match count {
            ..=FEW_TICKETS => tickets.iter().position(is_ready),
            // Taking the last that has ended moves the fewest.
            _ => tickets.iter().rposition(is_ready),
        };
        searched_at = endings;
        found.inspect(|&at| index = at).is_some()
    });
    let ticket = tickets.remove(index);
    Some((index, waited.map_err(Error::from).and_then(|()| ticket.take(endpoint))))
}

/// Polls until a 16th of `tickets` have ended, one of the last few has, or polls end no more calls.
/// `wait_any` searches from the back, past every ticket that is still under way, so taking results
/// as they come would be quadratic in the number of tickets.
fn let_many_end<R>(endpoint: &mut Endpoint, key: State<Calls>, tickets: &[Ticket<R>]) {
    let endings = |context: &Context| context.state(key).map_or(0, |calls| calls.endings);
    let first = endings(endpoint);
    let mut idle_polls = 0;
    while idle_polls < 3
        && (endings(endpoint).wrapping_sub(first) as usize) < tickets.len() / 16
        && !tickets.iter().rev().take(16).any(|ticket| ticket.is_ready(endpoint))
    {
        let before = endings(endpoint);
        let has_ended = endpoint.poll_for(Duration::ZERO).is_ok() && endings(endpoint) != before;
        idle_polls = if has_ended { 0 } else { idle_polls + 1 };
    }
}

/// Polls until all of `tickets` have ended, and returns their results in the same order.
pub fn wait_all<R>(
    endpoint: &mut Endpoint,
    tickets: impl IntoIterator<Item = Ticket<R>>,
) -> Vec<Result<R>> {
    tickets.into_iter().map(|ticket| ticket.wait(endpoint)).collect()
}

impl<R> fmt::Debug for Ticket<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Ticket").field(&self.hold.number).finish()
    }
}
