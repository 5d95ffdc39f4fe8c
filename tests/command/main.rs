//! The `amcell` command, as a user runs it.
#![cfg(feature = "cli")]

mod arguments;
mod bench;
mod call;
mod decode;
mod health;
mod rig;
mod serve;
