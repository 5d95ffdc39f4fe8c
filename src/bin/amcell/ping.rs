//! `amcell ping`.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use amcell::{Endpoint, Error, Peer, State};

use crate::Result;
use crate::options::ClientOptions;
use crate::protocol::{ECHO, ECHOED, stamp};
use crate::values::{count, seconds, size};

/// How often a wait looks for Ctrl-C.
const INTERRUPT_CHECK: Duration = Duration::from_millis(100);

/// Time round trips to a server, in the manner of ping(8).
#[derive(clap::Args)]
#[command(after_help = "Examples:
  amcell ping 127.0.0.1:5348 --count 3
  amcell ping 127.0.0.1:7001 --listen 127.0.0.1:7000 --bare 1/100:1/100")]
pub struct Ping {
    #[command(flatten)]
    client: ClientOptions,
    /// Stop after this many, instead of at Ctrl-C
    #[arg(short, long, value_name = "N", value_parser = count::<1, u64>)]
    count: Option<u64>,
    /// Wait this long between requests
    #[arg(short, long, value_name = "SECONDS", default_value = "1", value_parser = seconds)]
    interval: Duration,
    /// Bytes in each request
    #[arg(short, long, value_name = "BYTES", default_value = "40", value_parser = size)]
    size: usize,
}

struct Pinger {
    endpoint: Endpoint,
    peer: Peer,
    echo: State<Option<Vec<u8>>>,
    interrupted: Arc<AtomicBool>,
    sent: u64,
    received: u64,
    /// Of round trips in microseconds.
    least: f64,
    most: f64,
    sum: f64,
    sum_of_squares: f64,
}

impl Ping {
    pub fn run(self) -> Result {
        let mut builder = self.client.builder()?;
        let echo = builder.state(None);
        builder.on_reply_with(ECHOED, echo, |echo, _, bytes| *echo = Some(bytes.to_vec()));
        let (endpoint, peer) = self.client.connect(builder)?;
        let interrupted = Arc::default();
        signal_hook::flag::register(signal_hook::consts::SIGINT, Arc::clone(&interrupted))?;
        let mut pinger = Pinger {
            endpoint,
            peer,
            echo,
            interrupted,
            sent: 0,
            received: 0,
            least: f64::MAX,
            most: 0.0,
            sum: 0.0,
            sum_of_squares: 0.0,
        };
        let outcome = pinger.ping(&self);
        pinger.summarize(&self.client.server)?;
        outcome.and_then(|()| if pinger.received == 0 { Err("no reply".into()) } else { Ok(()) })
    }
}

impl Pinger {
    fn ping(&mut self, options: &Ping) -> Result {
        let (size, count) = (options.size, options.count.unwrap_or(u64::MAX));
        let address = self.endpoint.peer_addr(self.peer).ok_or("the server has gone")?;
        let way = if self.endpoint.uses_shared_memory(self.peer) { "shared memory" } else { "UDP" };
        writeln!(
            io::stdout(),
            "PING {} ({address}): {size} data bytes, by {way}",
            options.client.server
        )?;
        let mut message = vec![0xA5; size];
        while self.sent < count && !self.interrupted.load(Ordering::Relaxed) {
            self.sent += 1;
            stamp(&mut message, self.sent);
            let started = Instant::now();
            self.endpoint.try_request(self.peer, ECHO, &message)?;
            let Some(echo) = self.await_echo(None)? else { break };
            let micros = started.elapsed().as_secs_f64() * 1e6;
            if echo != message {
                return Err("the reply differs from the request".into());
            }
            self.received += 1;
            (self.least, self.most) = (self.least.min(micros), self.most.max(micros));
            (self.sum, self.sum_of_squares) =
                (self.sum + micros, self.sum_of_squares + micros * micros);
            writeln!(
                io::stdout(),
                "{size} bytes from {address}: seq={} time={micros:.1} us",
                self.sent
            )?;
            if self.sent < count {
                self.await_echo(Some(started + options.interval))?;
            }
        }
        Ok(())
    }

    /// Gives `None` at `deadline` or Ctrl-C.
    fn await_echo(&mut self, deadline: Option<Instant>) -> Result<Option<Vec<u8>>> {
        let echo = self.echo;
        loop {
            let left = deadline.map_or(INTERRUPT_CHECK, |deadline| {
                deadline.saturating_duration_since(Instant::now())
            });
            if left.is_zero() || self.interrupted.load(Ordering::Relaxed) {
                return Ok(None);
            }
            match self
                .endpoint
                .wait()
                .on(self.peer)
                .timeout(left.min(INTERRUPT_CHECK))
                .until(|cx| cx[echo].is_some())
            {
                Err(Error::TimedOut) => {}
                outcome => return Ok(outcome.map(|()| self.endpoint[echo].take())?),
            }
        }
    }

    fn summarize(&self, server: &str) -> io::Result<()> {
        let (mut out, resent) = (io::stdout(), self.endpoint.counters().cells_retransmitted);
        writeln!(out, "\n--- {server} ping statistics ---")?;
        writeln!(
            out,
            "{} requests sent, {} replies received, {resent} cells retransmitted",
            self.sent, self.received
        )?;
        if self.received > 0 {
            let mean = self.sum / self.received as f64;
            let deviation =
                (self.sum_of_squares / self.received as f64 - mean * mean).max(0.0).sqrt();
            writeln!(
                out,
                "rtt min/avg/max/mdev = {:.1}/{mean:.1}/{:.1}/{deviation:.1} us",
                self.least, self.most
            )?;
        }
        Ok(())
    }
}
