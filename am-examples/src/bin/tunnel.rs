//! Forwards TCP connections over one amcell connection, with a channel for each.
//!
//! ```text
//! tunnel serve --listen 10.0.0.2:5350 --target 127.0.0.1:6379 [--key-file FILE]
//! tunnel connect --listen 127.0.0.1:6379 --to 10.0.0.2:5350 [--key-file FILE]
//! ```
//!
//! Programs at both ends go on using their sockets. Between the two, a loss is repaired in about a
//! round trip, and holds up only its own stream. Without a key, traffic is open, and anyone who can
//! reach the far end can reach its target.

use std::collections::{HashMap, VecDeque};
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, ToSocketAddrs};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::time::Duration;

use am_examples::Outcome;
use amcell::{Builder, Context, Endpoint, Error, Event, Key, Peer, RequestId, State};
use clap::Parser;
use mio::net::{TcpListener, TcpStream};
use mio::{Events, Interest, Poll, Registry, Token};

/// A channel's first request. It names no address, as the far end has only one target.
const OPEN: RequestId<()> = RequestId::named("tunnel.open");
/// Bytes of the stream. An empty message ends that direction.
const DATA: RequestId<[u8]> = RequestId::named("tunnel.data");
/// The sender of this has written so many bytes to its socket, and has room for as many more.
const ROOM: RequestId<u32> = RequestId::named("tunnel.room");

/// How much of a stream can wait for a slow reader.
const WINDOW_BYTES: usize = 2 << 20;
const READ_BYTES: usize = 64 << 10;
const MAX_CONNECTIONS: usize = 16;
/// How soon to try again to accept a TCP connection that has found no channel or no descriptor.
const RETRY_AFTER: Duration = Duration::from_millis(10);
/// The token of the endpoint and of the listener. A socket's is its descriptor.
const OTHER: Token = Token(usize::MAX);

/// Forward TCP connections over amcell.
#[derive(Parser)]
struct Options {
    #[command(subcommand)]
    end: End,
    /// Encrypt with the key in this file (see `amcell keygen`), and talk only to its holders
    #[arg(long, global = true, value_name = "FILE")]
    key_file: Option<PathBuf>,
}

#[derive(clap::Subcommand)]
enum End {
    /// The far end: take tunnels at a UDP address, and connect each stream to the target
    Serve {
        #[arg(long, value_parser = address)]
        listen: SocketAddr,
        #[arg(long, value_parser = address)]
        target: SocketAddr,
    },
    /// The near end: take TCP connections, and forward them to the far end
    Connect {
        #[arg(long, value_parser = address)]
        listen: SocketAddr,
        #[arg(long, value_parser = address)]
        to: SocketAddr,
    },
}

fn address(text: &str) -> io::Result<SocketAddr> {
    text.to_socket_addrs()?.next().ok_or(ErrorKind::NotFound.into())
}

fn prepare(socket: TcpStream) -> io::Result<TcpStream> {
    let options = socket2::SockRef::from(&socket);
    // Until both directions have ended, a close is a reset, so that no cut stream looks whole.
    options.set_linger(Some(Duration::ZERO))?;
    // A program whose host has vanished would otherwise keep its channel for ever.
    options.set_tcp_keepalive(&socket2::TcpKeepalive::new().with_time(Duration::from_secs(60)))?;
    socket.set_nodelay(true).map(|()| socket)
}

/// One TCP connection, at either end of its channel.
struct Stream {
    socket: TcpStream,
    /// Whether the socket may have bytes to read. mio reports only when that becomes true.
    is_readable: bool,
    has_error: bool,
    /// How many more bytes the other end has room for.
    credit: usize,
    /// What has been read from the socket and not yet sent. An empty vector is the end of the stream.
    unsent: Option<Vec<u8>>,
    has_sent_end: bool,
    /// What has come from the other end, and is not yet written to the socket.
    unwritten: VecDeque<u8>,
    /// How many bytes have been written since the other end was last told of its room.
    freed: usize,
    has_received_end: bool,
    has_written_end: bool,
}

impl Stream {
    fn new(mut socket: TcpStream, registry: &Registry) -> io::Result<Self> {
        let token = Token(socket.as_raw_fd() as usize);
        registry.register(&mut socket, token, Interest::READABLE | Interest::WRITABLE)?;
        Ok(Self {
            socket,
            is_readable: true,
            has_error: false,
            credit: WINDOW_BYTES,
            unsent: None,
            has_sent_end: false,
            unwritten: VecDeque::new(),
            freed: 0,
            has_received_end: false,
            has_written_end: false,
        })
    }

    /// Writes what has come to the socket, and tells the other end of the room that this makes.
    fn write(&mut self, context: &mut Context, channel: Peer) -> Outcome {
        // A stream that is held back, or has ended one way, might make no call that shows a reset.
        if std::mem::take(&mut self.has_error) {
            self.socket.take_error()?.map_or(Ok(()), Err)?;
        }
        while !self.unwritten.is_empty() {
            let Some(written) = unless_blocked(self.socket.write(self.unwritten.as_slices().0))?
            else {
                break;
            };
            self.unwritten.drain(..written);
            self.freed += written;
        }
        if self.has_received_end && self.unwritten.is_empty() && !self.has_written_end {
            // A shutdown would abort a connection that is still being made. An empty write would block
            // in that state, so it shows when the shutdown is safe.
            self.has_written_end = unless_blocked(self.socket.write(&[]))?.is_some();
            self.has_written_end.then(|| self.socket.shutdown(Shutdown::Write)).transpose()?;
        } else if self.freed >= WINDOW_BYTES / 4
            && !self.has_received_end
            && is_sent(context.post(channel, ROOM, self.freed as u32))?
        {
            self.freed = 0;
        }
        Ok(())
    }

    /// Sends one read's worth, if the other end has room. Returns whether there may be more.
    fn read(
        &mut self,
        context: &mut Context,
        channel: Peer,
        buffer: &mut [u8],
    ) -> Result<bool, Box<dyn std::error::Error>> {
        if self.unsent.is_none() && self.is_readable && self.credit > 0 && !self.has_sent_end {
            let room = &mut buffer[..READ_BYTES.min(self.credit)];
            let read = unless_blocked(self.socket.read(room))?;
            (self.is_readable, self.unsent) =
                (read.is_some(), read.map(|read| room[..read].to_vec()));
            self.credit -= read.unwrap_or(0);
        }
        let Some(bytes) = &self.unsent else { return Ok(false) };
        let has_gone = is_sent(context.post(channel, DATA, bytes))?;
        if has_gone {
            (self.has_sent_end, self.unsent) = (bytes.is_empty(), None);
        }
        Ok(has_gone)
    }
}

fn unless_blocked<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// A full queue is no failure: the answers that empty it wake the loop.
fn is_sent(posted: amcell::Result<()>) -> amcell::Result<bool> {
    match posted {
        Err(Error::Full) => Ok(false),
        posted => posted.map(|()| true),
    }
}

#[derive(Default)]
struct Tunnel {
    streams: HashMap<Peer, Stream>,
    /// The channels whose streams have failed, or whose other ends have broken the rules.
    failed: Vec<Peer>,
}

fn install(builder: &mut Builder, target: Option<SocketAddr>, registry: Registry) -> State<Tunnel> {
    let tunnel = builder.state(Tunnel::default());
    builder.on_request_with(OPEN, tunnel, move |tunnel, request, ()| {
        let socket = target
            .ok_or(ErrorKind::Unsupported.into())
            .and_then(TcpStream::connect)
            .and_then(prepare);
        match socket.and_then(|socket| Stream::new(socket, &registry)) {
            Ok(stream) => _ = tunnel.streams.insert(request.peer(), stream),
            Err(error) => {
                eprintln!("tunnel: cannot connect to the target: {error}");
                tunnel.failed.push(request.peer());
            }
        }
    });
    builder.on_request_with(DATA, tunnel, |tunnel, request, bytes| {
        let is_in_window = |it: &&mut Stream| it.unwritten.len() + bytes.len() <= WINDOW_BYTES;
        match tunnel.streams.get_mut(&request.peer()).filter(is_in_window) {
            Some(stream) if bytes.is_empty() => stream.has_received_end = true,
            Some(stream) => stream.unwritten.extend(bytes),
            None => tunnel.failed.push(request.peer()),
        }
    });
    builder.on_request_with(ROOM, tunnel, |tunnel, request, bytes| {
        if let Some(stream) = tunnel.streams.get_mut(&request.peer()) {
            stream.credit = stream.credit.saturating_add(bytes as usize);
        }
    });
    builder.on_event_with(tunnel, |tunnel, _, event| {
        // A stream that has ended both ways only has its last bytes to write.
        if let Event::Disconnected(channel, _) = event
            && tunnel
                .streams
                .get(&channel)
                .is_some_and(|it| !(it.has_received_end && it.has_sent_end))
        {
            tunnel.streams.remove(&channel);
        }
    });
    builder.on_returned(|_, _| {});
    tunnel
}

impl Tunnel {
    /// Moves each stream on. Returns the channels that are done with, and whether any has more to send.
    fn pump(&mut self, context: &mut Context, buffer: &mut [u8]) -> (Vec<Peer>, bool) {
        let (mut finished, mut has_more) = (Vec::new(), false);
        self.streams.retain(|&channel, stream| {
            match stream
                .write(context, channel)
                .and_then(|()| stream.read(context, channel, buffer))
            {
                Ok(_)
                    if stream.has_sent_end
                        && stream.has_written_end
                        && context.unconfirmed(channel) == 0 =>
                {
                    let _ = socket2::SockRef::from(&stream.socket).set_linger(None);
                    finished.push(channel);
                }
                Ok(more) => {
                    has_more |= more;
                    return true;
                }
                Err(error) => {
                    eprintln!("tunnel: a stream has failed: {error}");
                    self.failed.push(channel);
                }
            }
            false
        });
        (finished, has_more)
    }
}

/// The near end's listener, and its connection to the far end.
struct Entrance {
    listener: TcpListener,
    far_end: SocketAddr,
    connection: Option<Peer>,
    /// A TCP connection that waits for a channel. Those behind it wait in the listener's queue.
    waiting: Option<TcpStream>,
}

impl Entrance {
    fn accept(
        &mut self,
        endpoint: &mut Endpoint,
        tunnel: State<Tunnel>,
        registry: &Registry,
    ) -> Outcome {
        loop {
            if self.waiting.is_none() {
                let accepted = unless_blocked(self.listener.accept())?;
                self.waiting = accepted.map(|(socket, _)| prepare(socket)).transpose()?;
                self.connection.take_if(|it| endpoint.check_peer(*it).is_err());
            }
            let Some(socket) = self.waiting.take() else { return Ok(()) };
            let connection = match self.connection {
                Some(connection) => connection,
                None => *self.connection.insert(endpoint.start_connect(self.far_end)?),
            };
            endpoint.check_peer(connection)?;
            // It waits while the connection is being made, or has all the channels that it can have.
            let opened = endpoint.is_open(connection).then(|| endpoint.open_channel(connection));
            let Some(Ok(channel)) = opened else {
                self.waiting = Some(socket);
                return Ok(());
            };
            let stream =
                Stream::new(socket, registry).inspect_err(|_| endpoint.disconnect(channel))?;
            endpoint.post(channel, OPEN, ())?;
            endpoint[tunnel].streams.insert(channel, stream);
        }
    }
}

fn run(Options { end, key_file }: Options) -> Outcome {
    let (mut builder, mut poll) = (Endpoint::builder(), Poll::new()?);
    if let Some(path) = key_file {
        builder.key(Key::load(path)?).encrypt(true);
    }
    builder.max_peers(MAX_CONNECTIONS * (1 + Endpoint::MAX_CHANNELS)).max_message_bytes(READ_BYTES);
    let target = if let End::Serve { target, .. } = end { Some(target) } else { None };
    let tunnel = install(&mut builder, target, poll.registry().try_clone()?);
    let (mut endpoint, mut entrance) = match end {
        End::Serve { listen, .. } => (builder.bind(listen)?, None),
        End::Connect { listen, to } => {
            let mut listener = TcpListener::bind(listen)
                .map_err(|it| format!("cannot listen on {listen}: {it}"))?;
            poll.registry().register(&mut listener, OTHER, Interest::READABLE)?;
            let endpoint =
                if to.ip().is_loopback() { builder.bind((to.ip(), 0)) } else { builder.bind_any() };
            (endpoint?, Some(Entrance { listener, far_end: to, connection: None, waiting: None }))
        }
    };
    let listening =
        entrance.as_ref().map_or(Ok(endpoint.local_addr()), |it| it.listener.local_addr());
    println!("listening on {}", listening?);

    let descriptor = endpoint.descriptor()?;
    poll.registry().register(
        &mut mio::unix::SourceFd(&descriptor.as_raw_fd()),
        OTHER,
        Interest::READABLE,
    )?;
    let (mut events, mut buffer) = (Events::with_capacity(1024), vec![0; READ_BYTES]);
    loop {
        let accepted = entrance
            .as_mut()
            .map_or(Ok(()), |it| it.accept(&mut endpoint, tunnel, poll.registry()));
        let must_retry = accepted.inspect_err(|error| eprintln!("tunnel: {error}")).is_err()
            || entrance.as_ref().is_some_and(|it| it.waiting.is_some());
        endpoint.poll()?;
        let (finished, has_more) =
            endpoint.with_state(tunnel, |it, context| it.pump(context, &mut buffer))?;
        finished.into_iter().for_each(|channel| endpoint.start_close(channel));
        for channel in std::mem::take(&mut endpoint[tunnel].failed) {
            endpoint.disconnect(channel);
        }
        let limits = [
            endpoint.prepare_to_sleep()?,
            has_more.then_some(Duration::ZERO),
            must_retry.then_some(RETRY_AFTER),
        ];
        match poll.poll(&mut events, limits.into_iter().flatten().min()) {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            polled => polled?,
        }
        let ready: HashMap<_, _> = events.iter().map(|it| (it.token().0, it.is_error())).collect();
        for stream in endpoint[tunnel].streams.values_mut() {
            if let Some(&has_error) = ready.get(&(stream.socket.as_raw_fd() as usize)) {
                (stream.is_readable, stream.has_error) = (true, stream.has_error || has_error);
            }
        }
    }
}

fn main() {
    if let Err(error) = run(Options::parse()) {
        eprintln!("tunnel: {error}");
        std::process::exit(1);
    }
}
