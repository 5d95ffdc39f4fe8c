//! Tagged messages.
//!
//! A short message is sent at once, as long as its sender has credit at the receiver (MPI's eager
//! protocol). Any other message is only offered. A [transfer](crate::transfer) then moves its
//! bytes to the buffer of the receive that takes it (the rendezvous protocol).
//!
//! Both kinds are matched in the order in which they were sent. A rank in `finish` starts no more receives,
//! so it declines the offers that no receive takes.

mod buffer;
mod envelope;
mod operations;

pub(super) use buffer::{Buffer, Lent};
pub(super) use envelope::{ElementType, Senders, Unreceived};
pub use envelope::{Envelope, Match};
pub(super) use operations::{CREDIT, OFFER, SHORT, Tagged};
