//! As many verified requests as will go, by each of the means that are compared.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use amcell::{Builder, Endpoint, Peer, ReplyId, RequestId, State};

use super::echo::{RAW_RETRY, WRONG_ECHO};
use super::measure::Flood;
use super::server::{Server, Way};
use crate::Result;
use crate::protocol::{ECHO, ECHOED, Side};
use crate::spin::{self, Spinning};

pub const MESSAGE_BYTES: usize = 40;
/// amcell's smallest and largest windows, and the batch that fills one of its send calls.
const WINDOWS: [u64; 2] = [4096, 1 << 21];
pub const BATCH: u64 = 1170;
/// Plain UDP has no flow control, so it gets a window that fits a socket's default buffer.
const RAW_WINDOW: u64 = 128;

const FIXED_ECHO: RequestId<[u8; MESSAGE_BYTES]> = RequestId::new(ECHO.number());

/// How many requests a row that counts its own may have unanswered: as many as amcell's window
/// allows on this path.
pub fn window(server: &Server) -> u64 {
    WINDOWS[usize::from(server.long_round_trip.is_some())]
}

#[inline]
fn message(number: u64) -> [u8; MESSAGE_BYTES] {
    bytemuck::cast([number, !number, number ^ 0x5555, number << 8, number.swap_bytes()])
}

#[inline]
fn is_message(echo: [u8; MESSAGE_BYTES], number: u64) -> bool {
    let [found, expected]: [[u64; 5]; 2] = [echo, message(number)].map(bytemuck::cast);
    found.into_iter().zip(expected).fold(0, |differences, (a, b)| differences | a ^ b) == 0
}

/// Counts the echoes that are right. After one wrong echo the count stays behind for good.
pub fn count_echoes(builder: &mut Builder) -> State<u64> {
    let verified = builder.state(0);
    builder.on_reply_with(
        ReplyId::<[u8; MESSAGE_BYTES]>::new(ECHOED.number()),
        verified,
        |verified, _, echo| *verified += u64::from(is_message(echo, *verified)),
    );
    verified
}

/// Sends batches of `count` for as long as `more` says, and waits for all their echoes.
#[inline]
pub fn send_verified(
    endpoint: &mut Endpoint,
    peer: Peer,
    verified: State<u64>,
    count: u64,
    mut more: impl FnMut() -> bool,
) -> Result<u64> {
    let first = endpoint[verified];
    let mut sent = first;
    while sent == first || more() {
        endpoint.batch_all(peer, FIXED_ECHO, (sent..sent + count).map(message))?;
        sent += count;
    }
    endpoint.wait_handled(peer)?;
    if endpoint[verified] == sent { Ok(sent - first) } else { Err(WRONG_ECHO.into()) }
}

pub fn flood(
    endpoint: &mut Endpoint,
    peer: Peer,
    verified: State<u64>,
    time: Duration,
) -> Result<u64> {
    let started = Instant::now();
    let sent = send_verified(endpoint, peer, verified, BATCH, || started.elapsed() < time)?;
    endpoint.prepare_to_sleep()?;
    Ok(sent)
}

pub fn amcell(server: &mut Server, way: Way) -> Result<Flood<'static>> {
    let (mut endpoint, peer, verified) = server.connect(way, count_echoes)?;
    Ok(Box::new(move |time| flood(&mut endpoint, peer, verified, time)))
}

pub fn udp(server: &mut Server) -> Result<Flood<'static>> {
    let (socket, mut sent) = (server.udp(Side::UdpRaw, 0)?, 0);
    Ok(Box::new(move |time| {
        let (started, mut answered, mut awaited, mut echo) =
            (Instant::now(), 0, sent, [0; MESSAGE_BYTES]);
        let socket = &socket;
        loop {
            while sent < awaited + RAW_WINDOW && started.elapsed() < time {
                spin::retry(spin::PATIENCE, || socket.0.send(&message(sent)))?;
                sent += 1;
            }
            if awaited == sent {
                return Ok(answered);
            }
            match spin::retry(RAW_RETRY, || socket.0.recv(&mut echo)) {
                // What was lost is not counted.
                Err(error) if error.kind() == ErrorKind::TimedOut => awaited = sent,
                outcome => {
                    let number = bytemuck::cast::<_, [u64; 5]>(echo)[0];
                    if outcome? != MESSAGE_BYTES || !is_message(echo, number) || number >= sent {
                        return Err(WRONG_ECHO.into());
                    }
                    (answered, awaited) = (answered + 1, awaited.max(number + 1));
                }
            }
        }
    }))
}

/// TCP with one write for each message, or for each batch.
pub fn tcp(server: &mut Server, batched: bool) -> Result<Flood<'static>> {
    let stream =
        server.tcp(if batched { Side::TcpBatched } else { Side::TcpSpin }, MESSAGE_BYTES)?;
    let (per_write, window) = (if batched { BATCH } else { 1 }, window(server));
    Ok(Box::new(move |time: Duration| {
        let mut echoes = Echoes {
            stream: &stream,
            buffer: vec![0; WINDOWS[0] as usize * MESSAGE_BYTES],
            held: 0,
            verified: 0,
        };
        let (started, mut sent, mut batch) = (Instant::now(), 0, Vec::new());
        while started.elapsed() < time {
            while sent + per_write > echoes.verified + window {
                echoes.read()?;
            }
            batch.clear();
            batch.extend((sent..sent + per_write).map(message));
            echoes.write(batch.as_flattened())?;
            sent += per_write;
            // A large window never makes it wait, and echoes that are left unread slow TCP down.
            if window > WINDOWS[0] && sent % BATCH == 0 {
                while echoes.try_read()? {}
            }
        }
        while echoes.verified < sent {
            echoes.read()?;
        }
        Ok(sent)
    }))
}

struct Echoes<'a> {
    stream: &'a TcpStream,
    buffer: Vec<u8>,
    held: usize,
    verified: u64,
}

impl Echoes<'_> {
    /// The server may be blocked on its echoes, so those are read while there is no room.
    fn write(&mut self, mut bytes: &[u8]) -> Result {
        while !bytes.is_empty() {
            let written = spin::retry(spin::PATIENCE, || match self.stream.write(bytes) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.stream.peek(&mut [0]).map(|_| 0)
                }
                outcome => outcome,
            })?;
            bytes = &bytes[written..];
            if written == 0 {
                self.read()?;
            }
        }
        Ok(())
    }

    fn try_read(&mut self) -> Result<bool> {
        match self.stream.read(&mut self.buffer[self.held..]) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(false),
            read => self.verify(read?).map(|()| true),
        }
    }

    fn read(&mut self) -> Result {
        let read = Spinning(self.stream).read(&mut self.buffer[self.held..])?;
        self.verify(read)
    }

    /// Checks the echoes that `read` more bytes have made whole.
    fn verify(&mut self, read: usize) -> Result {
        let filled = self.held + read;
        let (echoes, rest) = self.buffer[..filled].as_chunks();
        if read == 0
            || !echoes.iter().zip(self.verified..).all(|(echo, number)| is_message(*echo, number))
        {
            return Err(WRONG_ECHO.into());
        }
        (self.verified, self.held) = (self.verified + echoes.len() as u64, rest.len());
        self.buffer.copy_within(filled - self.held..filled, 0);
        Ok(())
    }
}
