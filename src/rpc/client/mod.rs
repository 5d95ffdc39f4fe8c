//! Making calls from a program that polls, from handlers, and from other threads.

mod answers;
mod backlog;
mod call;
mod calls;
mod driver;
mod entry;
mod handle;
mod one_way;
mod promise;
mod remote;
mod stream;
mod submit;
mod table;
mod ticket;
mod timer;

pub(super) use answers::install;
pub use call::{Call, StreamCall};
pub(super) use calls::Calls;
#[cfg(feature = "tokio")]
pub(super) use calls::update;
pub use handle::Handle;
pub use promise::Promise;
#[cfg(feature = "tokio")]
pub(super) use remote::{Note, Reader, Remote, read_value};
pub use stream::Stream;
#[cfg(feature = "tokio")]
pub(super) use submit::{InboxTaker, Order, Taker};
pub use ticket::{Ticket, wait_all, wait_any};
