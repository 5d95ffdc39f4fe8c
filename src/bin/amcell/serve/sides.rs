//! The servers that a benchmark asks for besides the main one, each on a thread of its own.

use std::net::{IpAddr, SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use amcell::{Builder, Endpoint, Event, Key, State};

use super::baselines;
use super::waiting::ChosenWaiting;
use crate::Result;
use crate::protocol::{OPEN_SIDE, SIDE_PORT, SIDE_REFUSED, Side, SideRequest};
use crate::spin::TIMEOUT;

const MAX_SIDES: usize = 32;

pub struct Sides {
    /// Where the main endpoint listens, once it does.
    pub address: Option<SocketAddr>,
    is_protected: bool,
    threads: Threads,
}

/// Limits the side servers' threads. Each holds a clone of the `Arc`, whose count is thus theirs.
#[derive(Clone, Default)]
struct Threads(Arc<()>);

impl Threads {
    fn spawn(&self, serve: impl FnOnce() -> Result + Send + 'static) -> Result {
        if Arc::strong_count(&self.0) > MAX_SIDES {
            return Err(format!("the server is running {MAX_SIDES} baselines already").into());
        }
        let running = Arc::clone(&self.0);
        std::thread::Builder::new().spawn(move || {
            if let Err(error) = serve() {
                log::debug!("a baseline ended: {error}");
            }
            drop(running);
        })?;
        Ok(())
    }
}

pub fn install(builder: &mut Builder, is_protected: bool) -> State<Sides> {
    let sides = builder.state(Sides { address: None, is_protected, threads: Threads::default() });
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
    /// Serves TCP's baselines at the main endpoint's own port number, which a firewall is likeliest to
    /// have open. Returns whether it does.
    pub fn listen_for_tcp(&self, address: SocketAddr) -> bool {
        let threads = self.threads.clone();
        let accept = move |listener: TcpListener| {
            for stream in listener.incoming() {
                let served = stream
                    .map_err(Into::into)
                    .and_then(|it| threads.spawn(|| baselines::tcp_on_main_port(it)));
                if let Err(error) = served {
                    log::debug!("a TCP connection was not served: {error}");
                    // Threads or descriptors have run out, and will not be back at once.
                    std::thread::sleep(Duration::from_millis(10));
                }
            }
        };
        let listen = move || {
            TcpListener::bind(address)
                .and_then(|it| std::thread::Builder::new().spawn(move || accept(it)))
        };
        !self.is_protected
            && listen().inspect_err(|error| log::warn!("no TCP at {address}: {error}")).is_ok()
    }

    fn open(&self, client: Option<IpAddr>, wanted: SideRequest) -> Result<u16> {
        if self.is_protected {
            return Err(
                "a server with a key, an identity or --encrypt offers no plain baselines".into()
            );
        }
        let (mut address, client) = self.address.zip(client).ok_or("the server is not ready")?;
        address.set_port(0);
        let (port, serve) =
            match Side::from_number(wanted.side).ok_or("this server has no such baseline")? {
                Side::UdpRaw => baselines::udp(address, client, wanted.spin_time())?,
                side @ (Side::Keyed | Side::SharedMemory) => endpoint(address, side, wanted.key)?,
                #[cfg(target_os = "linux")]
                Side::ShmRaw if client.is_loopback() => {
                    baselines::shared_memory(address, client, wanted.size(), wanted.spin_time())?
                }
                Side::ShmRaw => return Err("this server shares no memory with you".into()),
                side => baselines::tcp(address, client, side, wanted)?,
            };
        self.threads.spawn(serve).map(|()| port)
    }
}

fn endpoint(address: SocketAddr, side: Side, key: [u8; 32]) -> Result<baselines::Opened> {
    let mut builder = Endpoint::builder();
    super::handlers::answer_benchmarks(&mut builder);
    builder.max_peers(1).encrypt(false).shared_memory(side == Side::SharedMemory);
    if side == Side::Keyed {
        builder.key(Key::from_bytes(key));
    }
    let events = builder.state(0);
    let waiting = ChosenWaiting::install(&mut builder);
    builder.on_event_with(events, |events, _, _: Event| *events += 1);
    let mut endpoint = builder.bind(address)?;
    let port = endpoint.local_addr().port();
    let serve = move || {
        // The first event is the client connecting, and the second is its leaving.
        endpoint.wait().timeout(TIMEOUT).until(|context| context[events] > 0)?;
        waiting.serve_until(&mut endpoint, |context| context[events] > 1)
    };
    Ok((port, Box::new(serve)))
}
