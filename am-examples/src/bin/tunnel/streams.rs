//! All streams of one end, and the handlers that feed them.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::time::Duration;

use amcell::{Builder, Context, Event, Peer, State};
use mio::Registry;
use mio::net::TcpStream;

use crate::messages::{DATA, OPEN, RESET, ROOM, WINDOW_BYTES};
use crate::name::Name;
use crate::stream::{Progress, Stream};
use crate::tcp::prepare;

/// How soon to look again at what no event announces: a TCP connection that has found no channel or no
/// descriptor, and a reset that waits.
pub const RETRY_AFTER: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct Tunnel {
    pub streams: HashMap<Peer, Stream>,
    /// The channels whose streams have failed, or whose other ends have broken the rules.
    pub failed: Vec<Peer>,
}

pub fn install(builder: &mut Builder, target: Option<Name>, registry: Registry) -> State<Tunnel> {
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
    pub fn pump(
        &mut self,
        context: &mut Context,
        buffer: &mut [u8],
    ) -> (Vec<Peer>, Option<Duration>) {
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
