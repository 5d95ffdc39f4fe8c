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
//!
//! A connection that is reset at one end is reset at the other, after the bytes that came before. Up to
//! 256 connections are carried at once. A further one waits for a second, and is then reset.

use std::collections::{HashMap, VecDeque};
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, ToSocketAddrs};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use am_examples::Outcome;
use am_examples::name::Name;
use am_examples::tcp::unacknowledged_bytes;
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
/// A channel's last request, if the sender's TCP connection has been reset or has failed.
const RESET: RequestId<()> = RequestId::named("tunnel.reset");

/// How much of a stream can wait for a slow reader.
const WINDOW_BYTES: usize = 2 << 20;
const READ_BYTES: usize = 64 << 10;
const MAX_CONNECTIONS: usize = 16;
/// How long the bytes before a reset wait for a reader that takes none of them.
const RESET_PATIENCE: Duration = Duration::from_secs(10);
/// How soon to look again at what no event announces: a TCP connection that has found no channel or no
/// descriptor, and a reset that waits.
const RETRY_AFTER: Duration = Duration::from_millis(10);
/// How long TCP connections wait while all channels are in use and none ends.
const CHANNEL_PATIENCE: Duration = Duration::from_secs(1);
/// The token of the endpoint and of the listener. A socket's is its descriptor.
const OTHER: Token = Token(usize::MAX);

/// Forward TCP connections over amcell.
#[derive(Parser)]
struct Options {
    #[command(subcommand)]
    end: End,
    /// Talk only to holders of the key in this file (see `amcell keygen`), and encrypt on loopback too
    #[arg(long, global = true, value_name = "FILE")]
    key_file: Option<PathBuf>,
    /// Encrypt only if the other end asks for that
    #[arg(long, global = true)]
    no_encrypt: bool,
}

#[derive(clap::Subcommand)]
enum End {
    /// The far end: take tunnels at a UDP address, and connect each stream to the target
    Serve {
        #[arg(long, value_parser = address)]
        listen: SocketAddr,
        #[arg(long, value_parser = Name::new)]
        target: Name,
    },
    /// The near end: take TCP connections, and forward them to the far end
    Connect {
        #[arg(long, value_parser = address)]
        listen: SocketAddr,
        #[arg(long, value_parser = Name::new)]
        to: Name,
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
    /// The connection has been reset or has failed. What came before that can still be read.
    is_broken: bool,
    /// A call has reported that the socket's input was cut short. A later read would show a proper end.
    is_cut: bool,
    /// How many more bytes the other end has room for.
    credit: usize,
    /// What has been read from the socket and not yet sent. An empty vector is the end of the stream.
    unsent: Option<Vec<u8>>,
    /// Nothing more is to be read from the socket.
    has_read_all: bool,
    has_sent_end: bool,
    has_sent_reset: bool,
    /// What has come from the other end, and is not yet written to the socket.
    unwritten: VecDeque<u8>,
    /// How many bytes have been written since the other end was last told of its room.
    freed: usize,
    has_received_end: bool,
    has_written_end: bool,
    has_received_reset: bool,
    /// While a reset waits for a reader: how many bytes that has yet to take, and since when.
    backlog: Option<(usize, Instant)>,
}

/// How a stream stands after its turn.
enum Progress {
    /// An event will say when it can go on.
    Idle,
    HasMore,
    /// A reset waits for the bytes before it.
    Resetting,
    Done,
}

impl Stream {
    fn new(mut socket: TcpStream, registry: &Registry) -> io::Result<Self> {
        let token = Token(socket.as_raw_fd() as usize);
        registry.register(&mut socket, token, Interest::READABLE | Interest::WRITABLE)?;
        Ok(Self {
            socket,
            is_readable: true,
            is_broken: false,
            is_cut: false,
            credit: WINDOW_BYTES,
            unsent: None,
            has_read_all: false,
            has_sent_end: false,
            has_sent_reset: false,
            unwritten: VecDeque::new(),
            freed: 0,
            has_received_end: false,
            has_written_end: false,
            has_received_reset: false,
            backlog: None,
        })
    }

    /// Moves the stream on in both directions.
    fn pump(
        &mut self,
        context: &mut Context,
        channel: Peer,
        buffer: &mut [u8],
    ) -> amcell::Result<Progress> {
        if !self.is_broken
            && let Err(error) = self.write()
        {
            self.on_error(&error);
        }
        if self.has_received_reset {
            return Ok(self.drain(buffer));
        }
        if self.is_broken {
            // The other end's program may read its answer only once it has written everything.
            self.freed += std::mem::take(&mut self.unwritten).len();
        }
        if self.freed >= WINDOW_BYTES / 4
            && !self.has_received_end
            && !self.has_sent_reset
            && is_sent(context.post(channel, ROOM, self.freed as u32))?
        {
            self.freed = 0;
        }
        self.read(buffer);
        if let Some(bytes) = &self.unsent {
            if !is_sent(context.post(channel, DATA, bytes))? {
                return Ok(Progress::Idle);
            }
            self.has_sent_end = bytes.is_empty();
            self.unsent = None;
            return Ok(Progress::HasMore);
        }
        if self.is_broken {
            return self.send_reset(context, channel);
        }
        if self.has_sent_end && self.has_written_end && context.unconfirmed(channel) == 0 {
            let _ = socket2::SockRef::from(&self.socket).set_linger(None);
            return Ok(Progress::Done);
        }
        Ok(Progress::Idle)
    }

    fn on_error(&mut self, error: &io::Error) {
        eprintln!("tunnel: a stream has failed: {error}");
        self.is_broken = true;
        self.is_readable = true;
        // Linux reports a reset that follows a proper end as a broken pipe.
        self.is_cut |= error.kind() != ErrorKind::BrokenPipe;
    }

    /// Writes what has come to the socket.
    fn write(&mut self) -> io::Result<()> {
        while !self.unwritten.is_empty() {
            let Some(written) = unless_blocked(self.socket.write(self.unwritten.as_slices().0))?
            else {
                return Ok(());
            };
            self.unwritten.drain(..written);
            self.freed += written;
        }
        // A shutdown would abort a connection that is still being made. An empty write would block in
        // that state, so it shows when the shutdown is safe.
        if self.has_received_end
            && !self.has_written_end
            && unless_blocked(self.socket.write(&[]))?.is_some()
        {
            // This fails only after a reset, which the next event announces and a read reports.
            self.has_written_end = self.socket.shutdown(Shutdown::Write).is_ok();
        }
        Ok(())
    }

    /// Makes one read's worth `unsent`, if the other end has room.
    fn read(&mut self, buffer: &mut [u8]) {
        if self.unsent.is_some() || self.has_read_all || !self.is_readable || self.credit == 0 {
            return;
        }
        let room = &mut buffer[..READ_BYTES.min(self.credit)];
        match unless_blocked(self.socket.read(room)) {
            Ok(None) => self.is_readable = false,
            Ok(Some(0)) if self.is_cut => self.has_read_all = true,
            Ok(Some(read)) => {
                self.unsent = Some(room[..read].to_vec());
                self.credit -= read;
                self.has_read_all = read == 0;
                self.backlog = None;
            }
            Err(error) => {
                self.on_error(&error);
                self.has_read_all = true;
            }
        }
    }

    /// Tells the other end that this connection is broken, once all that it held has been sent.
    fn send_reset(&mut self, context: &mut Context, channel: Peer) -> amcell::Result<Progress> {
        if !self.has_read_all && !self.has_lost_patience(WINDOW_BYTES) {
            return Ok(Progress::Resetting);
        }
        self.has_read_all = true;
        if !self.has_sent_reset {
            self.has_sent_reset = is_sent(context.post(channel, RESET, ()))?;
        }
        let is_done = self.has_sent_reset && context.unconfirmed(channel) == 0;
        Ok(if is_done { Progress::Done } else { Progress::Idle })
    }

    /// After the other end's reset, waits until this end's program has all that came before it. Dropping
    /// the stream then resets this connection too.
    fn drain(&mut self, buffer: &mut [u8]) -> Progress {
        let backlog = self.unwritten.len() + unacknowledged_bytes(&self.socket).unwrap_or(0);
        if self.is_broken || backlog == 0 || self.has_lost_patience(backlog) {
            return Progress::Done;
        }
        // The program may read its answer only once it has written everything.
        match self.socket.read(buffer) {
            Ok(1..) => Progress::HasMore,
            Err(error) if error.kind() != ErrorKind::WouldBlock => Progress::Done,
            _ => Progress::Resetting,
        }
    }

    /// Whether a reader has had the same `backlog` of bytes to take for too long.
    fn has_lost_patience(&mut self, backlog: usize) -> bool {
        self.backlog.take_if(|(earlier, _)| *earlier != backlog);
        let (_, since) = self.backlog.get_or_insert((backlog, Instant::now()));
        since.elapsed() > RESET_PATIENCE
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

fn install(builder: &mut Builder, target: Option<Name>, registry: Registry) -> State<Tunnel> {
    let tunnel = builder.state(Tunnel::default());
    builder.on_request_with(OPEN, tunnel, move |tunnel, request, ()| {
        let socket = target
            .as_ref()
            .ok_or(ErrorKind::Unsupported.into())
            .and_then(|target| TcpStream::connect(target.addresses()[0]))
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
    builder.on_request_with(RESET, tunnel, |tunnel, request, ()| {
        if let Some(stream) = tunnel.streams.get_mut(&request.peer()) {
            stream.has_received_reset = true;
        }
    });
    builder.on_event_with(tunnel, |tunnel, _, event| {
        // A stream that has ended both ways, or has been reset, only has its last bytes to write.
        if let Event::Disconnected(channel, _) = event
            && let Some(stream) = tunnel.streams.get(&channel)
            && !(stream.has_received_end && stream.has_sent_end || stream.has_received_reset)
        {
            tunnel.streams.remove(&channel);
        }
    });
    builder.on_returned(|_, _| {});
    tunnel
}

impl Tunnel {
    /// Moves each stream on. Returns the channels that are done with, and how soon to come again even if
    /// there is no event.
    fn pump(&mut self, context: &mut Context, buffer: &mut [u8]) -> (Vec<Peer>, Option<Duration>) {
        let mut finished = Vec::new();
        let mut pause = None;
        self.streams.retain(|&channel, stream| {
            match stream.pump(context, channel, buffer) {
                Ok(Progress::Idle) => {}
                Ok(Progress::HasMore) => pause = Some(Duration::ZERO),
                Ok(Progress::Resetting) => pause = pause.or(Some(RETRY_AFTER)),
                Ok(Progress::Done) => {
                    finished.push(channel);
                    return false;
                }
                Err(error) => {
                    eprintln!("tunnel: a stream has failed: {error}");
                    self.failed.push(channel);
                    return false;
                }
            }
            true
        });
        (finished, pause)
    }
}

/// The near end's listener, and its connection to the far end.
struct Entrance {
    listener: TcpListener,
    far_end: Name,
    /// With the addresses that it was made to.
    connection: Option<(Peer, Vec<SocketAddr>)>,
    /// Since when no channel has been free.
    full_since: Option<Instant>,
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

fn run(Options { end, key_file, no_encrypt }: Options) -> Outcome {
    let (mut builder, mut poll) = (Endpoint::builder(), Poll::new()?);
    if let Some(path) = key_file {
        builder.key(Key::load(path)?).encrypt(true);
    }
    if no_encrypt {
        builder.encrypt(false);
    }
    builder.max_peers(MAX_CONNECTIONS * (1 + Endpoint::MAX_CHANNELS)).max_message_bytes(READ_BYTES);
    let target = if let End::Serve { target, .. } = &end { Some(target.clone()) } else { None };
    let tunnel = install(&mut builder, target, poll.registry().try_clone()?);
    let (mut endpoint, mut entrance) = match end {
        End::Serve { listen, .. } => (builder.bind(listen)?, None),
        End::Connect { listen, to } => {
            let mut listener = TcpListener::bind(listen)
                .map_err(|it| format!("cannot listen on {listen}: {it}"))?;
            poll.registry().register(&mut listener, OTHER, Interest::READABLE)?;
            builder.accept_connections(false);
            let endpoint = match to.fixed.filter(|to| to.ip().is_loopback()) {
                Some(to) => builder.bind((to.ip(), 0))?,
                None => builder.bind_any()?,
            };
            let entrance = Entrance {
                listener,
                far_end: to,
                connection: None,
                full_since: None,
                waiting: None,
            };
            (endpoint, Some(entrance))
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
        let (finished, pause) =
            endpoint.with_state(tunnel, |it, context| it.pump(context, &mut buffer))?;
        finished.into_iter().for_each(|channel| endpoint.start_close(channel));
        for channel in std::mem::take(&mut endpoint[tunnel].failed) {
            endpoint.disconnect(channel);
        }
        let limits = [endpoint.prepare_to_sleep()?, pause, must_retry.then_some(RETRY_AFTER)];
        match poll.poll(&mut events, limits.into_iter().flatten().min()) {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            polled => polled?,
        }
        let ready: HashMap<_, _> = events.iter().map(|it| (it.token().0, it.is_error())).collect();
        for stream in endpoint[tunnel].streams.values_mut() {
            if let Some(&has_error) = ready.get(&(stream.socket.as_raw_fd() as usize)) {
                stream.is_readable = true;
                // The error is left in the socket, so that a read reports it after the bytes before it.
                stream.is_broken |= has_error;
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
