//! Tagged messages.
//!
//! A short message is sent at once, as long as its sender has credit at the receiver (MPI's eager
//! protocol). Any other message is only offered. Its bytes follow when a receive has accepted the offer,
//! and land in the buffer of that receive (the rendezvous protocol).
//!
//! Both kinds are matched in the order in which they were sent. A rank in `finish` starts no more receives,
//! so it declines the offers that no receive takes.

mod buffer;
mod matching;
mod small_map;
mod transfers;

pub(super) use buffer::{Buffer, Lent};
pub(super) use matching::{ElementType, Pattern, Senders, Unreceived};
pub use matching::{Envelope, Match};
pub(super) use transfers::{ACCEPT, CREDIT, DATA, DECLINE, OFFER, SHORT, Transfers};
