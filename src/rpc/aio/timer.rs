//! Ending a call at its deadline, by tokio's clock.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Instant;

use tokio::time::Sleep;

use crate::rpc::{Error, Result};

/// Tokio's timer is made only if the call has to wait.
#[derive(Default)]
pub(super) struct Timer {
    deadline: Option<Instant>,
    sleep: Option<Pin<Box<Sleep>>>,
    /// Says whether an upload has begun, and has the deadline that holds if so.
    upload: Option<Box<(HasBegun, Option<Instant>)>>,
}

type HasBegun = Box<dyn Fn() -> bool + Send + Sync>;

impl Timer {
    pub fn new(deadline: Option<Instant>) -> Self {
        Self { deadline, ..Self::default() }
    }

    /// Has the `later` deadline take the place of the first, if an upload `has_begun` by then.
    pub fn extend_if(&mut self, has_begun: HasBegun, later: Option<Instant>) {
        self.upload = Some(Box::new((has_begun, later)));
    }

    pub fn poll(&mut self, context: &mut Context) -> Poll<()> {
        let Some(at) = self.deadline else { return Poll::Pending };
        let sleep = self.sleep.get_or_insert_with(|| Box::pin(tokio::time::sleep_until(at.into())));
        std::task::ready!(sleep.as_mut().poll(context));
        let Some(upload) = self.upload.take().filter(|upload| upload.0()) else {
            return Poll::Ready(());
        };
        *self = Self::new(upload.1);
        self.poll(context)
    }

    pub fn limit<T>(
        &mut self,
        mut work: Pin<&mut impl Future<Output = Result<T>>>,
    ) -> impl Future<Output = Result<T>> {
        poll_fn(move |context| match work.as_mut().poll(context) {
            Poll::Pending => self.poll(context).map(|()| Err(Error::TimedOut)),
            outcome => outcome,
        })
    }
}
