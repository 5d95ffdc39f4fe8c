//! Forwards TCP connections over one amcell connection, with a channel for each.
//!
//! ```text
//! tunnel serve --listen 10.0.0.2:5350 --target 127.0.0.1:6379 [--key-file FILE]
//! tunnel connect --listen 127.0.0.1:6379 --to 10.0.0.2:5350 [--key-file FILE]
//! ```
//!
//! Programs at both ends go on using their sockets. Between the two, a loss is repaired in about a
//! round trip, and holds up only its own stream. Without a key, anyone who can reach the far end
//! can reach its target.
//!
//! A connection that is reset at one end is reset at the other, after the bytes that came before. Up to
//! 256 connections are carried at once. A further one waits for a second, and is then reset.

mod entrance;
mod messages;
mod name;
mod stream;
mod streams;
mod tcp;

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use am_examples::Outcome;
use amcell::{Endpoint, Key};
use clap::Parser;
use mio::net::TcpListener;
use mio::{Events, Interest, Poll, Token};

use entrance::Entrance;
use messages::READ_BYTES;
use name::Name;
use streams::{RETRY_AFTER, install};

const MAX_CONNECTIONS: usize = 16;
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

fn run(Options { end, key_file, no_encrypt }: Options) -> Outcome {
    let mut builder = Endpoint::builder();
    let mut poll = Poll::new()?;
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
            (endpoint, Some(Entrance::new(listener, to)))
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
    let mut events = Events::with_capacity(1024);
    let mut buffer = vec![0; READ_BYTES];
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
