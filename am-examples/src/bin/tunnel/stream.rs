//! Moving one TCP connection's bytes to and from its channel.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use amcell::{Context, Error, Peer};
use mio::net::TcpStream;
use mio::{Interest, Registry, Token};

use crate::messages::{DATA, READ_BYTES, RESET, ROOM, WINDOW_BYTES};
use crate::tcp::{unacknowledged_bytes, unless_blocked};

/// How long the bytes before a reset wait for a reader that takes none of them.
const RESET_PATIENCE: Duration = Duration::from_secs(10);

/// One TCP connection, at either end of its channel.
pub struct Stream {
    pub socket: TcpStream,
    /// Whether the socket may have bytes to read. mio reports only when that becomes true.
    pub is_readable: bool,
    /// The connection has been reset or has failed. What came before that can still be read.
    pub is_broken: bool,
    /// A call has reported that the socket's input was cut short. A later read would show a proper end.
    is_cut: bool,
    /// How many more bytes the other end has room for.
    pub credit: usize,
    /// What has been read from the socket and not yet sent. An empty vector is the end of the stream.
    unsent: Option<Vec<u8>>,
    /// Nothing more is to be read from the socket.
    has_read_all: bool,
    pub has_sent_end: bool,
    has_sent_reset: bool,
    /// What has come from the other end, and is not yet written to the socket.
    pub unwritten: VecDeque<u8>,
    /// How many bytes have been written since the other end was last told of its room.
    freed: usize,
    pub has_received_end: bool,
    has_written_end: bool,
    pub has_received_reset: bool,
    /// While a reset waits for a reader: how many bytes that has yet to take, and since when.
    backlog: Option<(usize, Instant)>,
}

/// How a stream stands after its turn.
pub enum Progress {
    /// An event will say when it can go on.
    Idle,
    HasMore,
    /// A reset waits for the bytes before it.
    Resetting,
    Done,
}

impl Stream {
    pub fn new(mut socket: TcpStream, registry: &Registry) -> io::Result<Self> {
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
    pub fn pump(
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

/// A full queue is no failure: the answers that empty it wake the loop.
fn is_sent(posted: amcell::Result<()>) -> amcell::Result<bool> {
    match posted {
        Err(Error::Full) => Ok(false),
        posted => posted.map(|()| true),
    }
}
