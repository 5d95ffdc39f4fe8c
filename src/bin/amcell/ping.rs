//! `amcell ping`.

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use amcell::rpc::{self, Rpc};
use amcell::{Context, Endpoint, Error, Failure, Peer, State};

use crate::options::ClientOptions;
use crate::protocol::{ECHO, ECHOED, stamp};
use crate::values::{count, seconds, size};
use crate::{Result, warn};

/// How often a wait looks for Ctrl-C.
const INTERRUPT_CHECK: Duration = Duration::from_millis(100);
/// Without `--timeout`, a server has this long to answer a request that it has received.
const POLL_TIME: Duration = Duration::from_secs(3);
/// By then, one whose path still works has been heard within this time.
const KEEP_ALIVE_TIME: Duration = Duration::from_secs(2);

/// Time round trips to any endpoint in the manner of ping(8), and check its health.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  amcell ping 127.0.0.1:5348 --count 3
  amcell ping 127.0.0.1:7001 --listen 127.0.0.1:7000 --bare 1/100:1/100

The exit status is 0 if the server is serving, 3 if it is draining, 4 if its program does not
poll, and 1 if it cannot be reached.")]
pub struct Ping {
    #[command(flatten)]
    client: ClientOptions,
    /// Stop after this many, instead of at Ctrl-C
    #[arg(short, long, value_name = "N", value_parser = count::<1, u64>)]
    count: Option<u64>,
    /// Wait this long between requests
    #[arg(short, long, value_name = "SECONDS", default_value = "1", value_parser = seconds)]
    interval: Duration,
    /// Wait this long for the connection, and for each answer [default: 3 for a server that does not poll, and
    /// otherwise the peer timeout]
    #[arg(short = 'W', short_alias = 't', long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
    /// Bytes in each request, if the server echoes them as `amcell serve` does
    #[arg(short, long, value_name = "BYTES", default_value = "40", value_parser = size)]
    size: usize,
}

/// What a server has shown of itself. The numbers are exit statuses.
#[derive(Clone, Copy, PartialEq)]
enum Health {
    Serving = 0,
    Draining = 3,
    NotPolling = 4,
}

/// How the wait for an answer has ended.
#[derive(PartialEq)]
enum Waited {
    Answered,
    NotPolling,
    Interrupted,
}

struct Pinger {
    endpoint: Endpoint,
    peer: Peer,
    rpc: Rpc,
    echo: State<Option<Result<Vec<u8>, Failure>>>,
    /// Until the server has shown that it has no handler for that.
    echoes: bool,
    timeout: Option<Duration>,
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
    pub fn run(self) -> Result<ExitCode> {
        let mut builder = self.client.builder()?;
        let rpc = Rpc::install(&mut builder);
        let echo = builder.state(None);
        builder.on_reply_with(ECHOED, echo, |echo, _, bytes| *echo = Some(Ok(bytes.to_vec())));
        builder.on_returned_with(echo, |echo, _, returned| *echo = Some(Err(returned.failure())));
        let (mut endpoint, server) = self.client.bind(builder)?;
        let peer = endpoint.start_connect(&server[..])?;
        let wait = endpoint.wait().on(peer).timeout(self.timeout.unwrap_or(Duration::MAX));
        wait.until(|context| context.is_open(peer)).map_err(|error| match error {
            Error::Disconnected { cause, .. } => {
                format!("cannot connect to {}: {cause}", server[0])
            }
            Error::TimedOut => format!(
                "cannot connect to {}: no answer; its process is stopped, or its host or the path is down",
                server[0]
            ),
            other => format!("cannot connect to {}: {other}", server[0]),
        })?;
        let interrupted = Arc::default();
        signal_hook::flag::register(signal_hook::consts::SIGINT, Arc::clone(&interrupted))?;
        let mut pinger = Pinger {
            endpoint,
            peer,
            rpc,
            echo,
            echoes: true,
            timeout: self.timeout,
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
        // Dropping the endpoint would wait for a server that has not had the last request.
        pinger.endpoint.disconnect(peer);
        let health = outcome?.ok_or("no reply")?;
        match health {
            Health::Serving => {}
            Health::Draining => {
                warn(format_args!("the server is draining, and takes no new calls"))
            }
            Health::NotPolling => warn(format_args!(
                "the server has the request, and its program does not poll; it is stuck, or busy with something else"
            )),
        }
        Ok(ExitCode::from(health as u8))
    }
}

impl Pinger {
    /// Returns what the last round trip has shown.
    fn ping(&mut self, options: &Ping) -> Result<Option<Health>> {
        let size = options.size;
        let count = options.count.unwrap_or(u64::MAX);
        let address = self.endpoint.peer_addr(self.peer).ok_or("the server has gone")?;
        let way = if self.endpoint.uses_shared_memory(self.peer) { "shared memory" } else { "UDP" };
        writeln!(
            io::stdout(),
            "PING {} ({address}): {size} data bytes, by {way}",
            options.client.server
        )?;
        let mut message = vec![0xA5; size];
        let mut health = None;
        while self.sent < count && !self.interrupted.load(Ordering::Relaxed) {
            self.sent += 1;
            stamp(&mut message, self.sent);
            let mut started = Instant::now();
            let Some(found) = self.round_trip(&message, &mut started)? else { break };
            let micros = started.elapsed().as_secs_f64() * 1e6;
            if *health.insert(found) == Health::NotPolling {
                break;
            }
            self.received += 1;
            self.least = self.least.min(micros);
            self.most = self.most.max(micros);
            self.sum += micros;
            self.sum_of_squares += micros * micros;
            let what = if self.echoes { format!("{size} bytes") } else { "answer".into() };
            let note = if found == Health::Draining { " draining" } else { "" };
            writeln!(
                io::stdout(),
                "{what} from {address}: seq={} time={micros:.1} us{note}",
                self.sent
            )?;
            // A server that has drained closes the connection, and there is no more to learn.
            if self.sent < count
                && let Err(error) = self.pause(started + options.interval)
            {
                return if found == Health::Draining { Ok(health) } else { Err(error) };
            }
        }
        Ok(health)
    }

    /// Has the server echo `message`, or else answer in any way that it can. Gives `None` at Ctrl-C.
    fn round_trip(&mut self, message: &[u8], started: &mut Instant) -> Result<Option<Health>> {
        let echo = self.echo;
        if self.echoes {
            self.endpoint.try_request(self.peer, ECHO, message)?;
            let waited = self.await_answer(|context| context[echo].is_some())?;
            match self.endpoint[echo].take() {
                None => return Ok((waited == Waited::NotPolling).then_some(Health::NotPolling)),
                Some(Ok(echo)) if echo == message => return Ok(Some(Health::Serving)),
                Some(Ok(_)) => return Err("the reply differs from the request".into()),
                Some(Err(Failure::UnknownHandler)) => self.echoes = false,
                Some(Err(failure)) => return Err(failure.to_string().into()),
            }
            *started = Instant::now();
        }
        let ticket = self.rpc.ping(self.peer).start(&mut self.endpoint)?;
        match self.await_answer(|context| ticket.is_ready(context))? {
            Waited::Answered => {}
            Waited::NotPolling => return Ok(Some(Health::NotPolling)),
            Waited::Interrupted => return Ok(None),
        }
        match ticket.wait(&mut self.endpoint) {
            Err(rpc::Error::Draining) => Ok(Some(Health::Draining)),
            Err(error @ (rpc::Error::PeerLost { .. } | rpc::Error::Endpoint(_))) => {
                Err(error.into())
            }
            // An endpoint without RPC returns the call, and that too takes a poll.
            _ => Ok(Some(Health::Serving)),
        }
    }

    fn await_answer(&mut self, mut has_come: impl FnMut(&mut Context) -> bool) -> Result<Waited> {
        let started = Instant::now();
        let mut datagrams = 0;
        let mut heard_at = started;
        while !self.interrupted.load(Ordering::Relaxed) {
            let pause = INTERRUPT_CHECK.min(self.timeout.unwrap_or(Duration::MAX));
            match self.endpoint.wait().on(self.peer).timeout(pause).until(&mut has_come) {
                Err(Error::TimedOut) => {}
                outcome => return Ok(outcome.map(|()| Waited::Answered)?),
            }
            let Some(counters) = self.endpoint.peer_counters(self.peer) else { continue };
            if std::mem::replace(&mut datagrams, counters.datagrams_received) != datagrams {
                heard_at = Instant::now();
            }
            // The server's keeper takes requests in, whatever its program does.
            let has_request = counters.queued_bytes == 0;
            match self.timeout {
                _ if started.elapsed() < self.timeout.unwrap_or(POLL_TIME) => {}
                Some(_) if has_request => return Ok(Waited::NotPolling),
                Some(timeout) => return Err(format!("the server is silent for {timeout:?}").into()),
                None if has_request && heard_at.elapsed() < KEEP_ALIVE_TIME => {
                    return Ok(Waited::NotPolling);
                }
                None => {}
            }
        }
        Ok(Waited::Interrupted)
    }

    /// Polls until `deadline` or Ctrl-C.
    fn pause(&mut self, deadline: Instant) -> Result {
        while let Some(left) = deadline.checked_duration_since(Instant::now())
            && !self.interrupted.load(Ordering::Relaxed)
        {
            match self
                .endpoint
                .wait()
                .on(self.peer)
                .timeout(left.min(INTERRUPT_CHECK))
                .until(|_| false)
            {
                Err(Error::TimedOut) => {}
                outcome => outcome?,
            }
        }
        Ok(())
    }

    fn summarize(&self, server: &str) -> io::Result<()> {
        let mut out = io::stdout();
        let resent = self.endpoint.counters().cells_retransmitted;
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
