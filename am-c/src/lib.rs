//! amcell for C programs, on Linux. The headers in `include` say what each call does.

#![cfg(target_os = "linux")]

mod am;
mod fabric;
mod lock;
mod shmem;
