//! Tagged messages.
//!
//! A short message is sent at once, as long as its sender has credit at the receiver (MPI's eager
//! protocol). Any other message is only offered. Its bytes follow when a receive has accepted the offer,
//! and land in the buffer of that receive (the rendezvous protocol).
//!
//! Both kinds are matched in the order in which they were sent.

mod buffer;
mod matching;
mod small_map;
mod transfers;

pub(super) use buffer::{Buffer, Lent};
pub(super) use matching::{ElementType, Pattern, Senders};
pub use matching::{Envelope, Match};
pub(super) use transfers::{ACCEPT, CREDIT, DATA, OFFER, SHORT, Transfers};
