//! One verified round trip, by each of the means that are compared. Each ends with the echo in
//! the caller's own buffer, and is checked after the clock has stopped.

use std::io::{self, ErrorKind, Read, Write};
use std::time::{Duration, Instant};

use amcell::{Body, Peer, State, Waiting};

use super::rows::Way;
use super::server::{Connection, RawUdp, Server};
use super::trips::Trip;
use crate::Result;
use crate::protocol::{ECHO, ECHOED, SET_SLEEPING, SET_SPINNING, Side, stamp};
use crate::spin::{self, Buffer, Spinning};

/// Plain UDP has no retransmission, so a lost datagram is sent again after this long.
pub fn raw_retry(server: &Server) -> Duration {
    Duration::from_millis(20) + 2 * server.path.round_trip
}

pub const WRONG_ECHO: &str = "the echo differs from what was sent";

/// A payload that changes with every trip.
pub struct Message {
    pub bytes: Buffer,
    number: u64,
}

impl Message {
    pub fn new(size: usize) -> Self {
        let mut bytes = Buffer::zeroed(size);
        bytes.iter_mut().enumerate().for_each(|(index, byte)| *byte = index as u8);
        Self { bytes, number: 0 }
    }

    /// Checks the `echo` of this message, and changes to the next.
    #[inline]
    pub fn check(&mut self, echo: &[u8]) -> Result {
        let is_right = *self.bytes == *echo;
        self.number += 1;
        stamp(&mut self.bytes, self.number);
        if is_right { Ok(()) } else { Err(WRONG_ECHO.into()) }
    }
}

pub struct AmcellEcho {
    endpoint: Connection,
    peer: Peer,
    /// The last echo, and its length.
    echo: State<(Buffer, usize)>,
    message: Message,
    waiting: Waiting,
}

impl AmcellEcho {
    pub fn new(server: &mut Server, way: Way, size: usize, waiting: Waiting) -> Result<Self> {
        let (endpoint, peer, echo) = server.connect(way, |builder| {
            let echo = builder.state((Buffer::zeroed(size), 0));
            builder.waiting(waiting);
            builder.on_reply_landing(
                ECHOED,
                echo,
                |(bytes, _), _, ()| Some(bytes),
                |(_, length), _, (), body| {
                    *length = if let Body::Landed(it) = body { it } else { 0 }
                },
            );
            echo
        })?;
        Ok(Self { endpoint, peer, echo, message: Message::new(size), waiting })
    }
}

impl Trip for AmcellEcho {
    fn trip(&mut self) -> Result {
        self.endpoint.request(self.peer, ECHO, &self.message.bytes)?;
        Ok(self.endpoint.wait_handled(self.peer)?)
    }

    fn check(&mut self) -> Result {
        let (bytes, length) = &mut self.endpoint[self.echo];
        self.message.check(&bytes[..std::mem::take(length)])
    }

    fn set_active(&mut self, active: bool) -> Result {
        if self.waiting != Waiting::SpinThenSleep {
            let id = if self.waiting == Waiting::Sleep { SET_SLEEPING } else { SET_SPINNING };
            self.endpoint.request(self.peer, id, u8::from(active))?;
        }
        // A request to start needs no wait, as the trips that warm up follow it.
        if !active {
            self.endpoint.wait_handled(self.peer)?;
        }
        // Sends the last acknowledgement, or the server would probe during other rows' turns.
        self.endpoint.prepare_to_sleep()?;
        Ok(())
    }
}

/// A trip with no protocol. `exchange` sends its first argument, and fills the second.
struct Baseline<F> {
    message: Message,
    echo: Buffer,
    exchange: F,
}

fn baseline<F: FnMut(&[u8], &mut [u8]) -> io::Result<()>>(size: usize, exchange: F) -> Baseline<F> {
    Baseline { message: Message::new(size), echo: Buffer::zeroed(size), exchange }
}

impl<F: FnMut(&[u8], &mut [u8]) -> io::Result<()>> Trip for Baseline<F> {
    fn trip(&mut self) -> Result {
        Ok((self.exchange)(&self.message.bytes, &mut self.echo)?)
    }

    fn check(&mut self) -> Result {
        self.message.check(&self.echo)
    }
}

/// Spins on `receive`, and calls `remind` each time that nothing has come for `interval`.
#[inline]
fn await_echo(
    interval: Duration,
    mut receive: impl FnMut() -> io::Result<()>,
    remind: impl Fn() -> io::Result<usize>,
) -> io::Result<()> {
    let mut since = None;
    loop {
        match spin::retry(interval, &mut receive) {
            Err(error)
                if error.kind() == ErrorKind::TimedOut
                    && since.get_or_insert_with(Instant::now).elapsed() < spin::TIMEOUT => {}
            outcome => return outcome,
        }
        remind()?;
    }
}

pub fn udp(server: &mut Server, size: usize) -> Result<impl Trip + use<>> {
    let socket = server.udp(Side::UdpRaw, 0)?;
    let retry = raw_retry(server);
    Ok(baseline(size, move |sent, echo| {
        let RawUdp(socket) = &socket;
        let start = &sent[..size.min(8)];
        socket.send(sent)?;
        // An echo with another stamp is a late one, of a datagram that was sent twice.
        let receive = || match socket.recv(echo)? {
            length if length == size && echo.starts_with(start) => Ok(()),
            _ => Err(ErrorKind::WouldBlock.into()),
        };
        await_echo(retry, receive, || socket.send(sent))
    }))
}

pub fn tcp(server: &mut Server, side: Side, size: usize) -> Result<impl Trip + use<>> {
    let mut stream = server.tcp(side, size)?;
    Ok(baseline(size, move |sent, echo| {
        if side == Side::TcpBlocking {
            stream.write_all(sent)?;
            stream.read_exact(echo)
        } else {
            Spinning(&stream).write_all(sent)?;
            Spinning(&stream).read_exact(echo)
        }
    }))
}

#[cfg(target_os = "linux")]
pub fn shared_memory(server: &mut Server, size: usize) -> Result<impl Trip + use<>> {
    /// A server that has not answered for this long has probably gone to sleep.
    const RING_AFTER: Duration = Duration::from_millis(1);

    let doorbell = server.udp(Side::ShmRaw, size)?;
    let mut place = [0_u32; 2];
    let receive = || doorbell.0.recv(bytemuck::bytes_of_mut(&mut place)).map(drop);
    await_echo(RING_AFTER, receive, || doorbell.0.send(&[1]))?;
    let path = format!("/proc/{}/fd/{}", place[0], place[1]);
    let mut mailbox = (std::fs::File::options().read(true).write(true).open(&path))
        .and_then(|file| crate::mailbox::Mailbox::open(&file, size, 0))
        .map_err(|error| format!("cannot share {path} with the server: {error}"))?;
    Ok(baseline(size, move |sent, echo| {
        let RawUdp(doorbell) = &doorbell;
        mailbox.send(sent);
        await_echo(RING_AFTER, || mailbox.try_receive(echo), || doorbell.send(&[1]))
    }))
}
