//! The libfabric provider, without libfabric's structures. The C files beside these have those, and call what
//! `core.h` declares.
//!
//! One of libfabric's endpoints is a [`port`]: a shared endpoint of amcell's, whose state is a [`layer`].

mod abi;
mod contacts;
mod layer;
mod name;
mod operation;
mod port;
mod queue;
mod source;
mod vector;
