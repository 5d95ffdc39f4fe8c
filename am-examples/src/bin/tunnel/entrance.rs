//! Giving each TCP connection that comes to the near end a channel.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use am_examples::Outcome;
use amcell::{Endpoint, Peer, State};
use mio::Registry;
use mio::net::{TcpListener, TcpStream};

use crate::messages::OPEN;
use crate::name::Name;
use crate::stream::Stream;
use crate::streams::Tunnel;
use crate::tcp::{prepare, unless_blocked};

/// How long TCP connections wait while all channels are in use and none ends.
const CHANNEL_PATIENCE: Duration = Duration::from_secs(1);

/// The near end's listener, and its connection to the far end.
pub struct Entrance {
    pub listener: TcpListener,
    far_end: Name,
    /// With the addresses that it was made to.
    connection: Option<(Peer, Vec<SocketAddr>)>,
    /// Since when no channel has been free.
    full_since: Option<Instant>,
    /// A TCP connection that waits for a channel. Those behind it wait in the listener's queue.
    pub waiting: Option<TcpStream>,
}

impl Entrance {
    pub fn new(listener: TcpListener, far_end: Name) -> Self {
        Self { listener, far_end, connection: None, full_since: None, waiting: None }
    }

    pub fn accept(
        &mut self,
        endpoint: &mut Endpoint,
        tunnel: State<Tunnel>,
        registry: &Registry,
    ) -> Outcome {
        loop {
            if self.waiting.is_none() {
                let accepted = unless_blocked(self.listener.accept())?;
                self.waiting = accepted.map(|(socket, _)| prepare(socket)).transpose()?;
                let addresses = self.far_end.addresses();
                // The streams of a connection to where the far end used to be go on by themselves.
                self.connection.take_if(|(peer, old)| {
                    endpoint.check_peer(*peer).is_err()
                        || !old.iter().all(|it| addresses.contains(it))
                });
            }
            let Some(socket) = self.waiting.take() else { return Ok(()) };
            let connection = match self.connection {
                Some((connection, _)) => connection,
                None => {
                    let addresses = self.far_end.addresses();
                    self.connection.insert((endpoint.start_connect(&addresses[..])?, addresses)).0
                }
            };
            endpoint.check_peer(connection)?;
            // It waits while the connection is being made, or has all the channels that it can have.
            let channel =
                match endpoint.is_open(connection).then(|| endpoint.open_channel(connection)) {
                    Some(Ok(channel)) => channel,
                    Some(Err(error))
                        if self.full_since.get_or_insert_with(Instant::now).elapsed()
                            > CHANNEL_PATIENCE =>
                    {
                        eprintln!("tunnel: a connection is refused: {error}");
                        continue;
                    }
                    _ => {
                        self.waiting = Some(socket);
                        return Ok(());
                    }
                };
            self.full_since = None;
            let stream =
                Stream::new(socket, registry).inspect_err(|_| endpoint.disconnect(channel))?;
            endpoint.post(channel, OPEN, ())?;
            endpoint[tunnel].streams.insert(channel, stream);
        }
    }
}
