//! The library, through its public API.

#[cfg(feature = "tokio")]
mod aio;
mod callbacks;
mod cells;
mod channels;
mod closing;
mod collectives;
mod delivery;
#[cfg(feature = "encryption")]
mod encryption;
#[cfg(feature = "encryption")]
mod encryption_by_default;
mod failure;
mod fairness;
mod fast_path;
mod file_formats;
#[cfg(target_os = "linux")]
mod group;
mod guarantees;
mod handlers;
mod hangs;
mod hostile;
mod hostile_job;
#[cfg(all(feature = "msgpack", feature = "tracing"))]
mod hostile_rpc;
#[cfg(feature = "encryption")]
mod identities;
mod job;
mod layering;
mod load;
mod long_messages;
mod lost_rank;
mod migration;
mod modes;
mod paths;
mod rig;
mod rpc;
mod rpc_around;
mod rpc_definitions;
mod rpc_load;
mod rpc_one_way;
mod rpc_random;
mod rpc_values;
mod rpc_wire;
#[cfg(target_os = "linux")]
mod shared_memory;
mod sockets;
mod splitc;
mod strangers;
mod tagged;
mod threads;
mod throughput;
#[cfg(feature = "encryption")]
mod together;
mod traits;
mod untyped;
mod wire_format;
