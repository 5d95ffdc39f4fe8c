//! Tagged messages.
//!
//! A short message goes at once, while its sender has credit. Any other is only offered. Its bytes
//! follow when a receive has accepted it, and land in that one's buffer. Both kinds are matched in
//! the order in which they were sent.

mod buffer;
mod matching;
mod table;
mod transfers;

pub(super) use buffer::{Buffer, Lent};
pub use matching::Envelope;
pub(super) use matching::{Element, Pattern};
pub(super) use transfers::{ACCEPT, CREDIT, DATA, OFFER, SHORT, Transfers};
