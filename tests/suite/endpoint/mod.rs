//! The endpoint: handlers, sending, waiting and closing.

mod channels;
mod closing;
mod delivery;
mod failure;
mod fairness;
mod fast_path;
#[cfg(target_os = "linux")]
mod group;
mod handlers;
mod leaving;
mod load;
mod long_messages;
mod sockets;
mod threads;
