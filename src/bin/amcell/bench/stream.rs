//! Stamped messages one way, by each of the means that are compared.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use amcell::{Builder, Peer, State};

use super::rates::Flood;
use super::rows::Way;
use super::server::{Connection, Server};
use crate::Result;
use crate::protocol::{SINK, SPOILED, Side, stamp};
use crate::spin::{self, ETHERNET_DATAGRAM_BYTES, Spinning};

/// Both amcell and TCP are given small messages in batches of about this size.
const BATCH_BYTES: usize = 48 << 10;
/// How long a push waits for room.
const PUSH_TIMEOUT: Duration = Duration::from_millis(1);
const CHECKPOINT_INTERVAL: Duration = Duration::from_millis(2);

/// Messages of one size, and how many of them have been made.
pub struct Batch {
    bytes: Vec<u8>,
    size: usize,
    pub messages: u64,
}

impl Batch {
    pub fn new(size: usize) -> Self {
        Self { bytes: vec![0xA5; size * (BATCH_BYTES / size).max(1)], size, messages: 0 }
    }

    /// Stamps the next batch, and returns its messages. Stamps are odd, so that no message looks like a checkpoint.
    pub fn next(&mut self) -> std::slice::Chunks<'_, u8> {
        self.messages += (self.bytes.len() / self.size) as u64;
        self.bytes.chunks_mut(self.size).for_each(|message| stamp(message, self.messages << 1 | 1));
        self.bytes.chunks(self.size)
    }
}

/// Readies an endpoint to stream, and returns the state that says whether a message arrived spoiled.
pub fn install(builder: &mut Builder, is_on_loopback: bool) -> State<bool> {
    if is_on_loopback {
        builder.max_datagram_bytes(ETHERNET_DATAGRAM_BYTES);
    }
    let is_spoiled = builder.state(false);
    builder.on_reply_with(SPOILED, is_spoiled, |is_spoiled, _, ()| *is_spoiled = true);
    is_spoiled
}

pub struct Amcell {
    endpoint: Connection,
    peer: Peer,
    is_spoiled: State<bool>,
    batch: Batch,
}

impl Amcell {
    pub fn new(server: &mut Server, way: Way, size: usize) -> Result<Self> {
        let is_on_loopback = server.is_on_loopback();
        let (endpoint, peer, is_spoiled) = server.connect(way, |it| install(it, is_on_loopback))?;
        Ok(Self { endpoint, peer, is_spoiled, batch: Batch::new(size) })
    }
}

impl Flood for Amcell {
    fn push(&mut self) -> Result {
        let Self { endpoint, peer, .. } = self;
        if !endpoint.has_room(*peer) {
            match endpoint.wait().on(*peer).timeout(PUSH_TIMEOUT).until(|it| it.has_room(*peer)) {
                Err(amcell::Error::TimedOut) => return Ok(()),
                waited => waited?,
            }
        }
        Ok(self.batch.next().try_for_each(|message| endpoint.batch(*peer, SINK, message))?)
    }

    fn drain(&mut self) -> Result<u64> {
        self.endpoint.wait_handled(self.peer)?;
        self.endpoint.prepare_to_sleep()?;
        self.delivered()
    }

    fn delivered(&mut self) -> Result<u64> {
        if self.endpoint[self.is_spoiled] {
            return Err("a message arrived spoiled".into());
        }
        Ok(self.batch.messages - self.endpoint.unconfirmed(self.peer) as u64)
    }
}

/// TCP says nothing of what has arrived. So now and then a message is all zero, and the server
/// answers that checkpoint with a byte.
pub struct Tcp {
    stream: TcpStream,
    pub batch: Batch,
    checkpoint: Vec<u8>,
    /// Whether the checkpoint is being written, or the batch.
    is_in_checkpoint: bool,
    /// How many of its bytes are still to be written.
    unwritten: usize,
    /// When the next checkpoint is due. None is until `delivered` has been called.
    checkpoint_at: Option<Instant>,
    /// For each checkpoint that has had no answer, the count of messages up to and including it.
    unanswered: VecDeque<u64>,
    delivered: u64,
}

impl Tcp {
    pub fn new(server: &mut Server, size: usize) -> Result<Self> {
        Ok(Self {
            stream: server.tcp(Side::TcpSink, size)?,
            batch: Batch::new(size),
            checkpoint: vec![0; size],
            is_in_checkpoint: false,
            unwritten: 0,
            checkpoint_at: None,
            unanswered: VecDeque::new(),
            delivered: 0,
        })
    }

    fn begin_checkpoint(&mut self) {
        self.batch.messages += 1;
        self.unanswered.push_back(self.batch.messages);
        self.is_in_checkpoint = true;
        self.unwritten = self.checkpoint.len();
    }

    /// Makes one write, which may fail for want of room.
    pub fn write(&mut self) -> io::Result<()> {
        if self.unwritten == 0 {
            if self.checkpoint_at.is_some_and(|at| at <= Instant::now()) {
                self.checkpoint_at = Some(Instant::now() + CHECKPOINT_INTERVAL);
                self.begin_checkpoint();
            } else {
                _ = self.batch.next();
                self.is_in_checkpoint = false;
                self.unwritten = self.batch.bytes.len();
            }
        }
        let bytes = if self.is_in_checkpoint { &self.checkpoint } else { &self.batch.bytes };
        self.unwritten -= self.stream.write(&bytes[bytes.len() - self.unwritten..])?;
        Ok(())
    }

    fn finish_writing(&mut self) -> io::Result<()> {
        while self.unwritten > 0 {
            spin::retry(spin::TIMEOUT, || self.write())?;
        }
        Ok(())
    }
}

impl Flood for Tcp {
    fn push(&mut self) -> Result {
        match spin::retry(PUSH_TIMEOUT, || self.write()) {
            Err(error) if error.kind() == ErrorKind::TimedOut => Ok(()),
            written => Ok(written?),
        }
    }

    fn drain(&mut self) -> Result<u64> {
        self.finish_writing()?;
        self.begin_checkpoint();
        self.finish_writing()?;
        Spinning(&self.stream).read_exact(&mut vec![0; self.unanswered.drain(..).len()])?;
        Ok(self.batch.messages)
    }

    fn delivered(&mut self) -> Result<u64> {
        self.checkpoint_at.get_or_insert_with(Instant::now);
        let answers = match self.stream.read(&mut [0; 256]) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
            read => read?.min(self.unanswered.len()),
        };
        self.delivered = self.unanswered.drain(..answers).next_back().unwrap_or(self.delivered);
        Ok(self.delivered)
    }
}
