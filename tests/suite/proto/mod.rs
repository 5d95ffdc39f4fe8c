//! The protocol: set-up, protection, and paths.

#[cfg(feature = "encryption")]
mod encryption;
#[cfg(feature = "encryption")]
mod encryption_by_default;
pub mod hostile;
#[cfg(feature = "encryption")]
mod identities;
mod migration;
mod paths;
pub mod strangers;
pub mod throughput;
