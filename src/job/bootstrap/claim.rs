//! Names that only one live process on a host can have.

use super::exchange::CHILD;
use super::parse::Result;

/// Takes `name` for the life of the process, and returns false if another has it.
#[cfg(target_os = "linux")]
pub(super) fn claim(name: &str) -> bool {
    use std::os::linux::net::SocketAddrExt;
    use std::os::unix::net::{SocketAddr, UnixDatagram};

    let name = format!("amcell/claim/{}", blake3::hash(name.as_bytes()).to_hex());
    let bound = SocketAddr::from_abstract_name(name).and_then(|it| UnixDatagram::bind_addr(&it));
    !bound.map(std::mem::forget).is_err_and(|error| error.kind() == std::io::ErrorKind::AddrInUse)
}

#[cfg(not(target_os = "linux"))]
pub(super) fn claim(_: &str) -> bool {
    true
}

/// Fails if a live process has joined `job` as this rank. Its children have its variables, and would wait
/// for ranks that never come.
pub(super) fn claim_rank(job: &str, rank: usize) -> Result<()> {
    let is_taken = !claim(&format!("{job} {rank}"));
    if is_taken { Err(format!("another process is rank {rank} already; {CHILD}")) } else { Ok(()) }
}
