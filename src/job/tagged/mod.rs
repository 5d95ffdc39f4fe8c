//! Tagged messages, with types, on a [mailbox](crate::transfer::Mailbox).
//!
//! A rank in `finish` starts no more receives, so it declines the offers that no receive takes.

mod buffer;
mod envelope;
mod operations;

pub(super) use buffer::{Buffer, Lent};
pub(super) use envelope::{ElementType, Label, Senders, Unreceived, Wanted};
pub use envelope::{Envelope, Match};
pub(super) use operations::Tagged;
