//! Looking names up.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};

/// The addresses of a name, of which there is at least one.
pub(crate) fn look_up(address: impl ToSocketAddrs) -> io::Result<Vec<SocketAddr>> {
    // With no descriptor to spare, the C library says that it does not know the name.
    let true_cause =
        |error| std::fs::File::open("/dev/null").err().filter(is_shortage).unwrap_or(error);
    let addresses = Vec::from_iter(address.to_socket_addrs().map_err(true_cause)?);
    if addresses.is_empty() { Err(io::ErrorKind::NotFound.into()) } else { Ok(addresses) }
}

fn is_shortage(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}
