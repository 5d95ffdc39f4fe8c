//! OpenSHMEM without its types. `shmem.c` makes each typed function from one of those here.
//!
//! A rank is a PE, or processing element, in the standard's words. Every pointer comes from the
//! program, which vouches for the local ones. Symmetric ones are checked.

mod access;
mod allocation;
mod allocator;
mod atomics;
mod build;
mod collectives;
mod dump;
mod ending;
mod fork;
mod handles;
mod heap;
mod link;
mod locks;
mod memory;
mod messages;
mod pages;
mod pe;
mod size;
mod start;
mod teams;
mod waits;
