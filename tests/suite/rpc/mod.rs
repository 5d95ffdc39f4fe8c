//! Calls, polled and async.

#[cfg(feature = "tokio")]
mod aio;
pub mod around;
mod callbacks;
mod definitions;
#[cfg(all(feature = "msgpack", feature = "tracing"))]
mod hostile;
mod load;
mod one_way;
mod polled;
mod random;
pub mod values;
pub mod wire;
