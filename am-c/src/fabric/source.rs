//! The address that a program asks an endpoint to be bound to.

use std::ffi::{CStr, c_char};
use std::net::ToSocketAddrs;

use super::abi::guard;
use super::name::{NO_HOST, Name};

/// Makes the source address for a `node` and a `service`, either of which can be null. It is a name with no secret.
#[unsafe(no_mangle)]
extern "C" fn amcell_fabric_source(
    node: *const c_char,
    service: *const c_char,
    source: &mut Name,
) -> isize {
    let text = |text: *const c_char| {
        // SAFETY: it is a string if it is not null.
        (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy())
    };
    guard(|| {
        let port = text(service).map_or(Ok(0), |port| port.parse()).map_err(|_| libc::ENODATA)?;
        let resolve = |node: &str| (node, port).to_socket_addrs().ok()?.next().map(|it| it.ip());
        let ip = text(node).map(|node| resolve(&node).ok_or(libc::ENODATA)).transpose()?;
        let ip = ip.filter(|ip| !ip.is_unspecified());
        *source = Name::without_secret().at(NO_HOST, port, ip.as_slice());
        Ok(0)
    })
}
