//! Messages that the program has made, and the protocol has not been given yet. They wait here so
//! that making one takes no lock.

mod answers;
mod staging;

pub(super) use answers::Answers;
pub(super) use staging::{Staged, Staging};
