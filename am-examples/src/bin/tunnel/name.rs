//! A host's name whose addresses stay fresh, for a loop that must not wait for a name server.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{Arc, Mutex};
use std::time::Duration;

const RESOLVE_INTERVAL: Duration = Duration::from_secs(2);

/// `HOST:PORT`, which a thread resolves again every 2 s, unless it is an address.
#[derive(Clone)]
pub struct Name {
    addresses: Arc<Mutex<Vec<SocketAddr>>>,
    /// The address, if that is what was given.
    pub fixed: Option<SocketAddr>,
}

fn resolve(text: &str) -> io::Result<Vec<SocketAddr>> {
    let addresses = Vec::from_iter(text.to_socket_addrs()?);
    if addresses.is_empty() { Err(io::ErrorKind::NotFound.into()) } else { Ok(addresses) }
}

impl Name {
    /// Resolves `text` for the first time.
    pub fn new(text: &str) -> io::Result<Self> {
        let name = Self { addresses: Arc::new(resolve(text)?.into()), fixed: text.parse().ok() };
        if name.fixed.is_none() {
            let text = text.to_owned();
            let addresses = Arc::downgrade(&name.addresses);
            std::thread::Builder::new().spawn(move || {
                loop {
                    std::thread::sleep(RESOLVE_INTERVAL);
                    let Some(addresses) = addresses.upgrade() else { return };
                    if let Ok(fresh) = resolve(&text) {
                        *addresses.lock().expect("nothing panics under it") = fresh;
                    }
                }
            })?;
        }
        Ok(name)
    }

    /// The addresses of the last look-up that gave any.
    pub fn addresses(&self) -> Vec<SocketAddr> {
        self.addresses.lock().expect("nothing panics under it").clone()
    }
}
