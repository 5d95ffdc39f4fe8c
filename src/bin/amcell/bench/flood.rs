//! As many verified requests as will go, by each of the means that are compared.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use amcell::{Builder, Endpoint, Peer, ReplyId, RequestId, State};

use super::echo::{WRONG_ECHO, raw_retry};
use super::rates::Flood;
use super::rows::Way;
use super::server::{Connection, RawUdp, Server};
use crate::Result;
use crate::protocol::{ECHO, ECHOED, Side};
use crate::spin::{self, Spinning};

pub const MESSAGE_BYTES: usize = 40;
/// amcell's smallest and largest windows, in cells.
const LEAST_WINDOW: u64 = 4096;
const MOST_WINDOW: u64 = 1 << 21;
/// This many requests fill one of amcell's send calls.
pub const BATCH: u64 = 1170;
/// Plain UDP has no flow control, so it gets a window that fits a socket's default buffer.
const RAW_WINDOW: u64 = 128;

const FIXED_ECHO: RequestId<[u8; MESSAGE_BYTES]> = RequestId::new(ECHO.number());

/// How many requests the TCP and RPC rows may have unanswered: as many as amcell's window allows on
/// this path.
pub fn window(server: &Server) -> u64 {
    if server.path.is_quick { LEAST_WINDOW } else { MOST_WINDOW }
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

/// Numbered requests, whose echoes are counted in `verified`.
pub struct Numbered {
    pub peer: Peer,
    pub verified: State<u64>,
    pub sent: u64,
}

impl Numbered {
    #[inline]
    pub fn send(&mut self, endpoint: &mut Endpoint, count: u64) -> Result {
        endpoint.batch_all(self.peer, FIXED_ECHO, (self.sent..self.sent + count).map(message))?;
        self.sent += count;
        Ok(())
    }

    /// Waits for all the echoes, and returns how many there have been.
    #[inline]
    pub fn drain(&self, endpoint: &mut Endpoint) -> Result<u64> {
        endpoint.wait_handled(self.peer)?;
        self.delivered(endpoint)
    }

    #[inline]
    fn delivered(&self, endpoint: &Endpoint) -> Result<u64> {
        let answered = self.sent - endpoint.unconfirmed(self.peer) as u64;
        if endpoint[self.verified] == answered { Ok(answered) } else { Err(WRONG_ECHO.into()) }
    }
}

pub struct Amcell(Connection, Numbered);

impl Amcell {
    pub fn new(server: &mut Server, way: Way) -> Result<Self> {
        let (endpoint, peer, verified) = server.connect(way, count_echoes)?;
        Ok(Self(endpoint, Numbered { peer, verified, sent: 0 }))
    }
}

impl Flood for Amcell {
    fn push(&mut self) -> Result {
        self.1.send(&mut self.0, BATCH)
    }

    fn drain(&mut self) -> Result<u64> {
        let delivered = self.1.drain(&mut self.0)?;
        self.0.prepare_to_sleep()?;
        Ok(delivered)
    }

    fn delivered(&mut self) -> Result<u64> {
        self.0.poll()?;
        self.1.delivered(&self.0)
    }
}

pub struct Udp {
    socket: RawUdp,
    retry: Duration,
    sent: u64,
    /// The number of the next echo that can still come.
    awaited: u64,
    answered: u64,
}

impl Udp {
    pub fn new(server: &mut Server) -> Result<Self> {
        if !server.path.is_quick {
            server.warn(format!("udp-raw has no congestion control, so it keeps only {RAW_WINDOW} requests on their way"));
        }
        let socket = server.udp(Side::UdpRaw, 0)?;
        let retry = raw_retry(server);
        Ok(Self { socket, retry, sent: 0, awaited: 0, answered: 0 })
    }

    fn receive(&mut self) -> Result {
        let mut echo = [0; MESSAGE_BYTES];
        match spin::retry(self.retry, || self.socket.0.recv(&mut echo)) {
            // What was lost is not counted.
            Err(error) if error.kind() == ErrorKind::TimedOut => self.awaited = self.sent,
            outcome => {
                let number = bytemuck::cast::<_, [u64; 5]>(echo)[0];
                if outcome? != MESSAGE_BYTES || !is_message(echo, number) || number >= self.sent {
                    return Err(WRONG_ECHO.into());
                }
                (self.answered, self.awaited) = (self.answered + 1, self.awaited.max(number + 1));
            }
        }
        Ok(())
    }
}

impl Flood for Udp {
    fn push(&mut self) -> Result {
        while self.sent < self.awaited + RAW_WINDOW {
            spin::retry(spin::TIMEOUT, || self.socket.0.send(&message(self.sent)))?;
            self.sent += 1;
        }
        self.receive()
    }

    fn drain(&mut self) -> Result<u64> {
        while self.awaited < self.sent {
            self.receive()?;
        }
        Ok(self.answered)
    }

    fn delivered(&mut self) -> Result<u64> {
        Ok(self.answered)
    }
}

/// TCP with one write for each message, or for each batch.
pub struct Tcp {
    echoes: Echoes,
    per_write: u64,
    window: u64,
    batch: Vec<[u8; MESSAGE_BYTES]>,
    sent: u64,
}

impl Tcp {
    pub fn new(server: &mut Server, batched: bool) -> Result<Self> {
        let stream =
            server.tcp(if batched { Side::TcpBatched } else { Side::TcpSpin }, MESSAGE_BYTES)?;
        let buffer = vec![0; LEAST_WINDOW as usize * MESSAGE_BYTES];
        let echoes = Echoes { stream, buffer, held: 0, verified: 0 };
        let per_write = if batched { BATCH } else { 1 };
        Ok(Self { echoes, per_write, window: window(server), batch: Vec::new(), sent: 0 })
    }
}

impl Flood for Tcp {
    fn push(&mut self) -> Result {
        while self.sent + self.per_write > self.echoes.verified + self.window {
            self.echoes.read()?;
        }
        self.batch.clear();
        self.batch.extend((self.sent..self.sent + self.per_write).map(message));
        self.echoes.write(self.batch.as_flattened())?;
        self.sent += self.per_write;
        // With the large window the loop above never reads, and echoes that are left unread slow TCP down.
        if self.window > LEAST_WINDOW && self.sent.is_multiple_of(BATCH) {
            self.delivered()?;
        }
        Ok(())
    }

    fn drain(&mut self) -> Result<u64> {
        while self.echoes.verified < self.sent {
            self.echoes.read()?;
        }
        Ok(self.sent)
    }

    fn delivered(&mut self) -> Result<u64> {
        while self.echoes.try_read()? {}
        Ok(self.echoes.verified)
    }
}

struct Echoes {
    stream: TcpStream,
    buffer: Vec<u8>,
    held: usize,
    verified: u64,
}

impl Echoes {
    /// The server may be blocked on its echoes, so those are read while there is no room.
    fn write(&mut self, mut bytes: &[u8]) -> Result {
        while !bytes.is_empty() {
            let written = spin::retry(spin::TIMEOUT, || match self.stream.write(bytes) {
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
        let read = Spinning(&self.stream).read(&mut self.buffer[self.held..])?;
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
        self.verified += echoes.len() as u64;
        self.held = rest.len();
        self.buffer.copy_within(filled - self.held..filled, 0);
        Ok(())
    }
}
