//! Waiting in one way on an endpoint, whether or not threads share it.

use super::{Context, Endpoint, EndpointGuard, Result};

/// What a layer's call can wait on: an [`Endpoint`], or the [`EndpointGuard`] of one that threads share.
pub trait Waiter {
    /// The endpoint.
    fn endpoint(&mut self) -> &mut Endpoint;

    /// Waits until `done` says so, and leaves returned requests for a later poll. A guard lets other threads
    /// use the endpoint meanwhile.
    ///
    /// # Errors
    /// As for [`EndpointGuard::wait_until`].
    fn until(&mut self, done: impl FnMut(&mut Context) -> bool) -> Result<()>;
}

impl Waiter for Endpoint {
    #[inline]
    fn endpoint(&mut self) -> &mut Endpoint {
        self
    }

    #[inline]
    fn until(&mut self, done: impl FnMut(&mut Context) -> bool) -> Result<()> {
        self.wait().keep_returned().until(done)
    }
}

impl Waiter for EndpointGuard<'_> {
    #[inline]
    fn endpoint(&mut self) -> &mut Endpoint {
        self
    }

    #[inline]
    fn until(&mut self, done: impl FnMut(&mut Context) -> bool) -> Result<()> {
        self.wait_until(None, done)
    }
}
