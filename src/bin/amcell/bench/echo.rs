//! One verified round trip, by each of the means that are compared.

use std::io::{ErrorKind, Read, Write};
use std::time::{Duration, Instant};

use amcell::{Endpoint, Peer, State, Waiting};

use super::measure::Trip;
use super::server::{Server, Way};
use crate::Result;
use crate::protocol::{ECHO, ECHOED, SET_SLEEPING, Side, stamp};
use crate::spin::{self, Spinning};

/// Plain UDP has no retransmission, so a lost datagram is sent again after this long.
pub const RAW_RETRY: Duration = Duration::from_millis(20);

pub const WRONG_ECHO: &str = "the echo differs from what was sent";

/// A payload that changes with every trip.
struct Message {
    bytes: Vec<u8>,
    number: u64,
}

impl Message {
    fn new(size: usize) -> Self {
        Self { bytes: (0..size).map(|index| index as u8).collect(), number: 0 }
    }

    #[inline]
    fn next(&mut self) -> &[u8] {
        self.number += 1;
        stamp(&mut self.bytes, self.number);
        &self.bytes
    }
}

pub struct AmcellEcho {
    endpoint: Endpoint,
    peer: Peer,
    echo: State<Vec<u8>>,
    message: Message,
    sleeps: bool,
}

impl AmcellEcho {
    pub fn new(server: &mut Server, way: Way, size: usize, sleeps: bool) -> Result<Self> {
        let (endpoint, peer, echo) = server.connect(way, |builder| {
            let echo = builder.state(Vec::new());
            builder.waiting(if sleeps { Waiting::Sleep } else { Waiting::SpinThenSleep });
            builder.on_reply_with(ECHOED, echo, |echo, _, bytes| bytes.clone_into(echo));
            echo
        })?;
        Ok(Self { endpoint, peer, echo, message: Message::new(size), sleeps })
    }
}

impl Trip for AmcellEcho {
    fn trip(&mut self) -> Result {
        self.endpoint.request(self.peer, ECHO, self.message.next())?;
        self.endpoint.wait_handled(self.peer)?;
        if self.endpoint[self.echo] == self.message.bytes { Ok(()) } else { Err(WRONG_ECHO.into()) }
    }

    fn set_active(&mut self, active: bool) -> Result {
        if self.sleeps {
            self.endpoint.request(self.peer, SET_SLEEPING, u8::from(active))?;
            self.endpoint.wait_handled(self.peer)?;
        }
        // Sends the last acknowledgement, or the server would probe during other rows' turns.
        self.endpoint.prepare_to_sleep()?;
        Ok(())
    }
}

pub fn udp(server: &mut Server, size: usize) -> Result<impl Trip + use<>> {
    let (socket, mut message, mut echo) = (server.udp()?, Message::new(size), vec![0; size + 1]);
    Ok(move || {
        let (socket, sent) = (&socket, message.next());
        let mut first_loss = None;
        loop {
            socket.0.send(sent)?;
            // An echo that differs is a late one, of a datagram that was sent twice.
            let outcome = spin::retry(RAW_RETRY, || match socket.0.recv(&mut echo)? {
                length if echo[..length] == *sent => Ok(()),
                _ => Err(ErrorKind::WouldBlock.into()),
            });
            let may_retry = outcome.is_err()
                && first_loss.get_or_insert_with(Instant::now).elapsed() < spin::PATIENCE;
            match outcome {
                Err(error) if error.kind() == ErrorKind::TimedOut && may_retry => {}
                outcome => return Ok(outcome?),
            }
        }
    })
}

pub fn tcp(server: &mut Server, side: Side, size: usize) -> Result<impl Trip + use<>> {
    let (mut stream, mut message, mut echo) =
        (server.tcp(side, size)?, Message::new(size), vec![0; size]);
    Ok(move || {
        let sent = message.next();
        if side == Side::TcpBlocking {
            stream.write_all(sent)?;
            stream.read_exact(&mut echo)?;
        } else {
            Spinning(&stream).write_all(sent)?;
            Spinning(&stream).read_exact(&mut echo)?;
        }
        if echo == sent { Ok(()) } else { Err(WRONG_ECHO.into()) }
    })
}
