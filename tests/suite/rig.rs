//! What the tests share: the same endpoints on a simulated network or on real sockets.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::Duration;

use amcell::sim::{Faults, Network};
use amcell::{Builder, Cause, Endpoint, Error, Event, Peer, ReplyId, RequestId, Returned, State};

pub const ECHO: RequestId<[u8]> = RequestId::named("echo");
pub const ECHOED: ReplyId<[u8]> = ReplyId::named("echoed");
/// Is logged, and gets no reply.
pub const NOTE: RequestId<u64> = RequestId::named("note");

pub const PATIENCE: Duration = Duration::from_secs(60);

pub fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// The seeds that a test runs: `usual`, or those in `AMCELL_TEST_SEED`, as in `7` or `1000..11000`.
pub fn seeds(usual: std::ops::Range<u64>) -> std::ops::Range<u64> {
    let Ok(text) = std::env::var("AMCELL_TEST_SEED") else { return usual };
    let number = |text: &str| text.parse::<u64>().expect("AMCELL_TEST_SEED is N or N..M");
    text.split_once("..")
        .map_or_else(|| number(&text)..number(&text) + 1, |(from, to)| number(from)..number(to))
}

/// A builder for UDP, whose fast path is off if `AMCELL_TEST_FAST_PATH` says so.
pub fn builder() -> Builder {
    let mut builder = Endpoint::builder();
    builder.shared_memory(false).fast_path(has_fast_path());
    builder
}

/// Has `builder` use a bare link.
pub fn bare(mut builder: Builder) -> Builder {
    let circuit = amcell::cell::VirtualCircuit::new(1, 100);
    builder.bare(circuit, circuit);
    builder
}

fn has_fast_path() -> bool {
    std::env::var("AMCELL_TEST_FAST_PATH").as_deref() != Ok("off")
}

/// What an endpoint from [`logging`] has seen.
#[derive(Default)]
pub struct Log {
    pub notes: Vec<u64>,
    pub echoes: Vec<Vec<u8>>,
    pub events: Vec<Event>,
}

impl Log {
    pub fn causes(&self) -> Vec<Cause> {
        let cause = |event: &Event| {
            if let Event::Disconnected(_, cause) = event { Some(*cause) } else { None }
        };
        self.events.iter().filter_map(cause).collect()
    }
}

pub fn logging() -> (Builder, State<Log>) {
    let mut builder = builder();
    let log = builder.state(Log::default());
    builder.on_request(ECHO, |request, bytes| request.reply(ECHOED, bytes));
    builder.on_reply_with(ECHOED, log, |log, _, bytes| log.echoes.push(bytes.to_vec()));
    builder.on_request_with(NOTE, log, |log, _, number| log.notes.push(number));
    builder.on_event_with(log, |log, _, event| log.events.push(event));
    (builder, log)
}

pub fn returned<T: std::fmt::Debug>(outcome: amcell::Result<T>) -> Vec<Returned> {
    match outcome {
        Err(Error::Returned(requests)) => requests,
        other => panic!("expected returned requests, got {other:?}"),
    }
}

pub fn connect_failure(outcome: amcell::Result<Peer>) -> Cause {
    match outcome {
        Err(Error::Connect { cause, .. }) => cause,
        other => panic!("expected a failure to connect, got {other:?}"),
    }
}

/// The result of `body`, unless anything on this thread has panicked meanwhile. The library catches a handler's
/// panic, so only the hook sees all of them.
#[cfg(all(feature = "msgpack", feature = "tracing"))]
pub fn without_panics<T>(body: impl FnOnce() -> T + std::panic::UnwindSafe) -> Option<T> {
    thread_local!(static PANICS: std::cell::Cell<usize> = const { std::cell::Cell::new(0) });
    static HOOK: std::sync::Once = std::sync::Once::new();
    HOOK.call_once(|| {
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            PANICS.set(PANICS.get() + 1);
            report(panic)
        }));
    });
    let before = PANICS.get();
    std::panic::catch_unwind(body).ok().filter(|_| PANICS.get() == before)
}

/// Polls for `time`.
pub fn idle(endpoint: &mut Endpoint, time: Duration) {
    endpoint.poll_for(time).unwrap();
}

pub enum Rig {
    Simulated(Arc<Network>),
    Udp,
    SharedMemory,
}

/// Runs `test` on a hostile simulated network and on each real transport.
pub fn on_every_rig(test: impl Fn(&Rig)) {
    for rig in [Rig::simulated(1, Faults::hostile()), Rig::Udp, Rig::SharedMemory] {
        test(&rig);
    }
}

pub type Datagrams = Arc<Mutex<Vec<(SocketAddr, SocketAddr, Vec<u8>)>>>;

impl Rig {
    pub fn simulated(seed: u64, faults: Faults) -> Self {
        Self::Simulated(Arc::new(Network::new(seed, faults)))
    }

    pub fn perfect() -> Self {
        Self::simulated(1, Faults::none())
    }

    pub fn network(&self) -> &Arc<Network> {
        let Self::Simulated(network) = self else { panic!("not a simulated rig") };
        network
    }

    /// Keeps a copy of every datagram from now on.
    pub fn record(&self) -> Datagrams {
        let datagrams = Datagrams::default();
        let copies = Arc::clone(&datagrams);
        self.network().set_filter(move |from, to, bytes| {
            copies.lock().unwrap().push((from, to, bytes.to_vec()));
            true
        });
        datagrams
    }

    pub fn bind(&self, mut builder: Builder) -> Endpoint {
        builder.shared_memory(matches!(self, Self::SharedMemory)).fast_path(has_fast_path());
        match self {
            Self::Simulated(network) => builder.bind_simulated(network, "10.0.0.1:0"),
            Self::Udp | Self::SharedMemory => builder.bind("127.0.0.1:0"),
        }
        .unwrap()
    }

    /// Runs `body` as another program, and returns a way to wait for its result.
    pub fn spawn<T: Send + 'static>(
        &self,
        body: impl FnOnce() -> T + Send + 'static,
    ) -> Box<dyn FnOnce() -> T> {
        if let Self::Simulated(network) = self {
            let task = network.spawn(body);
            Box::new(move || task.join())
        } else {
            let thread = std::thread::spawn(body);
            Box::new(move || thread.join().unwrap())
        }
    }

    /// Polls `endpoint` as another program until the result is stopped or dropped.
    pub fn serve(&self, mut endpoint: Endpoint) -> Server {
        let (address, waker, stopping) =
            (endpoint.local_addr(), endpoint.waker(), Arc::new(AtomicBool::new(false)));
        let stop = Arc::clone(&stopping);
        let join = self.spawn(move || {
            // An error means that the test has killed the endpoint.
            let _ = endpoint.wait().keep_returned().until(|_| stop.load(Ordering::SeqCst));
            endpoint
        });
        Server { address, waker, stopping, join: Some(join) }
    }

    /// A served endpoint, and another that is connected to it.
    pub fn pair(&self, server: Builder, client: Builder) -> (Server, Endpoint, Peer) {
        let server = self.serve(self.bind(server));
        let mut client = self.bind(client);
        let peer = client.connect(server.address).unwrap();
        assert_eq!(
            client.uses_shared_memory(peer),
            cfg!(target_os = "linux") && matches!(self, Self::SharedMemory)
        );
        (server, client, peer)
    }
}

pub struct Server {
    pub address: SocketAddr,
    waker: Waker,
    stopping: Arc<AtomicBool>,
    join: Option<Box<dyn FnOnce() -> Endpoint>>,
}

impl Server {
    pub fn stop(mut self) -> Endpoint {
        let join = self.join.take().unwrap();
        drop(self);
        join()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stopping.store(true, Ordering::SeqCst);
        self.waker.wake_by_ref();
    }
}
