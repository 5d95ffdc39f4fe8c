//! The servers that a benchmark asks for besides the main one, each on a thread of its own.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use amcell::{Builder, Endpoint, Event, Key, State};

use super::baselines;
use crate::Result;
use crate::protocol::{MAX_BYTES, OPEN_SIDE, SIDE_PORT, SIDE_REFUSED, Side, SideRequest};
use crate::spin::PATIENCE;

const MAX_SIDES: usize = 32;

pub struct Sides {
    /// Where the main endpoint listens, once it does.
    pub address: Option<SocketAddr>,
    keyed: bool,
    /// Each thread holds a clone, which counts them.
    running: Arc<()>,
}

pub fn install(builder: &mut Builder, keyed: bool) -> State<Sides> {
    let sides = builder.state(Sides { address: None, keyed, running: Arc::new(()) });
    builder.on_request_with(OPEN_SIDE, sides, |sides, request, wanted| {
        let client = request.peer_addr(request.peer()).map(|address| address.ip());
        match sides.open(client, wanted) {
            Ok(port) => request.reply(SIDE_PORT, port),
            Err(error) => request.reply(SIDE_REFUSED, error.to_string().as_bytes()),
        }
    });
    sides
}

impl Sides {
    fn open(&self, client: Option<IpAddr>, wanted: SideRequest) -> Result<u16> {
        if self.keyed {
            return Err("a server with a key offers no unauthenticated baselines".into());
        } else if Arc::strong_count(&self.running) > MAX_SIDES {
            return Err(format!("the server is running {MAX_SIDES} baselines already").into());
        }
        let (mut address, client) = self.address.zip(client).ok_or("the server is not ready")?;
        address.set_port(0);
        let size = (wanted.message_bytes as usize).min(MAX_BYTES);
        let (port, serve) =
            match Side::from_number(wanted.side).ok_or("this server has no such baseline")? {
                Side::UdpRaw => baselines::udp(address, client)?,
                side @ (Side::Keyed | Side::SharedMemory) => endpoint(address, side, wanted.key)?,
                #[cfg(target_os = "linux")]
                Side::ShmRaw if client.is_loopback() => {
                    baselines::shared_memory(address, client, size)?
                }
                Side::ShmRaw => return Err("this server shares no memory with you".into()),
                side => baselines::tcp(address, client, side, size.max(1))?,
            };
        let running = Arc::clone(&self.running);
        std::thread::Builder::new().spawn(move || {
            if let Err(error) = serve() {
                log::debug!("a baseline ended: {error}");
            }
            drop(running);
        })?;
        Ok(port)
    }
}

fn endpoint(address: SocketAddr, side: Side, key: [u8; 32]) -> Result<baselines::Opened> {
    let mut builder = Endpoint::builder();
    super::answer_benchmarks(&mut builder);
    builder.max_peers(1).shared_memory(side == Side::SharedMemory);
    if side == Side::Keyed {
        builder.key(Key::from_bytes(key));
    }
    let events = builder.state(0);
    builder.on_event_with(events, |events, _, _: Event| *events += 1);
    let mut endpoint = builder.bind(address)?;
    let port = endpoint.local_addr().port();
    let serve = move || {
        endpoint.wait().timeout(PATIENCE).until(|context| context[events] > 0)?;
        Ok(endpoint.poll_until(|context| context[events] > 1)?)
    };
    Ok((port, Box::new(serve)))
}
