//! The trace that a call is part of. Without the feature `tracing`, there is none.

#[cfg(feature = "tracing")]
pub(super) use enabled::Trace;
#[cfg(feature = "tracing")]
pub use enabled::Tracing;

#[cfg(not(feature = "tracing"))]
#[derive(Clone, Debug, Default)]
pub(super) struct Trace {}

#[cfg(not(feature = "tracing"))]
impl Trace {
    pub fn in_scope<R>(&self, body: impl FnOnce() -> R) -> R {
        body()
    }
}

#[cfg(feature = "tracing")]
mod enabled;
