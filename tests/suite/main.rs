//! The library, through its public API.

mod callbacks;
mod cells;
mod channels;
mod closing;
mod delivery;
mod failure;
mod fairness;
mod fast_path;
mod handlers;
mod hostile;
mod job;
mod migration;
mod paths;
mod promises;
mod rig;
mod rpc;
mod sockets;
mod splitc;
mod strangers;
mod throughput;
mod traits;
mod wire_format;
