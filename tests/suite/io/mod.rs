//! The transports.

#[cfg(target_os = "linux")]
mod shared_memory;
