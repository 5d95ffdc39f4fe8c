//! The library, through its public API.

mod endpoint;
mod file_formats;
mod guarantees;
mod io;
mod job;
mod layering;
mod models;
mod modes;
mod proto;
mod publish;
mod rig;
mod rpc;
mod splitc;
#[cfg(feature = "encryption")]
mod together;
mod traits;
mod wire;
