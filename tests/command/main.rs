//! The `amcell` command, as a user runs it.
#![cfg(feature = "cli")]

mod arguments;
mod bench;
mod decode;
mod rig;
mod serve;
