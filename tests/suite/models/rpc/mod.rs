//! Polled and async calls. A server with small limits meets polite, greedy, stalled and killed clients, and
//! may itself be drained or killed, and replaced. Async clients may balance, and may first meet another
//! server that hangs. A ledger of what really ran checks what callers are told.

mod clients;
mod servers;

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use amcell::rpc::Error;
use amcell::sim::Network;
use amcell::{Builder, Endpoint};
use fastrand::Rng;
use serde::{Deserialize, Serialize};

use super::{Check, Findings, faults, size};

const SERVER: &str = "10.0.0.1:5348";
const HANGING_SERVER: &str = "10.0.0.7:5348";
const MESSAGE_BYTES: usize = 24 << 10;
/// Leaves room in a message for what surrounds a value.
const VALUE_BYTES: usize = MESSAGE_BYTES - 200;
const REASSEMBLY_BYTES: usize = 2 * MESSAGE_BYTES;
const REPLY_BUDGET_BYTES: usize = 4 * MESSAGE_BYTES;
const MAX_ITEMS: usize = 4;
const CLIENTS: usize = 5;
/// A polite call may wait for stalled peers to lose their shares, and for a server to be replaced.
const PATIENCE: Duration = Duration::from_secs(60);

/// The arguments of every call.
#[derive(Clone, Serialize, Deserialize)]
pub struct Work {
    id: u64,
    bytes: Vec<u8>,
    /// The length of the result or of each item, and how many items there are.
    length: usize,
    items: usize,
    /// How long a slow procedure takes.
    delay: Duration,
}

fn pattern(id: u64, part: usize, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    Rng::with_seed(id << 8 | part as u64).fill(&mut bytes);
    bytes
}

impl Work {
    fn item(&self, index: usize) -> Vec<u8> {
        pattern(self.id, index + 1, self.length)
    }
}

#[derive(Clone, Copy, PartialEq, Debug)]
enum Fate {
    Lives,
    Drains,
    IsKilled,
}

/// How often a call may have run, by what its caller was told.
type Claim = std::ops::RangeInclusive<u32>;
type Gauge = Box<dyn Fn() -> [usize; 2] + Send>;

struct World {
    network: Arc<Network>,
    sabotage: Option<Check>,
    fate: Fate,
    has_hanging_server: bool,
    max_pending: usize,
    max_pending_bytes: usize,
    last_id: AtomicU64,
    runs: Mutex<BTreeMap<u64, u32>>,
    claims: Mutex<BTreeMap<u64, (Claim, String)>>,
    /// Those of each server so far.
    gauges: Mutex<Vec<Gauge>>,
    /// What the polled server's endpoint has last accounted for.
    accounted: AtomicUsize,
    busy_clients: AtomicUsize,
    other_servers: AtomicUsize,
    is_over: AtomicBool,
    findings: Findings,
}

impl World {
    fn work(&self, rng: &mut Rng) -> Work {
        let id = self.last_id.fetch_add(1, SeqCst);
        self.claims.lock().unwrap().insert(id, (0..=1, "nothing".into()));
        Work {
            id,
            bytes: pattern(id, 0, size(rng, VALUE_BYTES) >> (4 * rng.u8(..2))),
            length: size(rng, VALUE_BYTES),
            items: rng.usize(..=MAX_ITEMS),
            delay: Duration::from_millis(size(rng, 100) as u64),
        }
    }

    /// Is called by every procedure as it starts.
    fn on_run(&self, work: &mut Work) {
        let is_whole = work.bytes == pattern(work.id, 0, work.bytes.len());
        self.findings.require(Check::Value, is_whole, || format!("the arguments of {}", work.id));
        let runs = if self.sabotage == Some(Check::Outcome) { 2 } else { 1 };
        *self.runs.lock().unwrap().entry(work.id).or_default() += runs;
        work.id += u64::from(self.sabotage == Some(Check::Value));
        self.check_limits();
    }

    fn claim(&self, id: u64, claim: Claim, told: impl ToString) {
        self.claims.lock().unwrap().insert(id, (claim, told.to_string()));
    }

    /// Notes what a caller was told: its values or an error. It may have been `repeated`.
    fn on_outcome(
        &self,
        work: &Work,
        count: usize,
        outcome: Result<Vec<Vec<u8>>, &Error>,
        is_repeated: bool,
    ) {
        let most = if is_repeated { u32::MAX } else { 1 };
        match outcome {
            Ok(values) => {
                let is_right = values.into_iter().eq((0..count).map(|index| work.item(index)));
                self.findings
                    .require(Check::Value, is_right, || format!("the result of {}", work.id));
                self.claim(work.id, 1..=most, "a result");
            }
            Err(error) if error.is_safe_to_retry() => self.claim(work.id, 0..=0, error),
            Err(error) => self.claim(work.id, 0..=most, error),
        }
    }

    /// Checks a polite client's call that has no timeout.
    fn on_polite_call(&self, started: Duration, error: Option<&Error>, may_fail: bool) {
        let took = self.network.elapsed() - started;
        let is_fine = took < PATIENCE && (error.is_none() || may_fail);
        self.findings.require(Check::Progress, is_fine, || {
            format!("{error:?} after {took:?}, {:?}", self.fate)
        });
    }

    /// A connection's calls are refused at its limits, and those that it has by then can each still answer.
    fn check_limits(&self) {
        let most_calls = CLIENTS * self.max_pending;
        let most_bytes =
            CLIENTS * self.max_pending_bytes + most_calls * (1 + MAX_ITEMS) * MESSAGE_BYTES;
        for gauge in &*self.gauges.lock().unwrap() {
            let [calls, bytes] = gauge();
            let is_within = calls <= most_calls && bytes <= most_bytes;
            self.findings
                .require(Check::Limit, is_within, || format!("{calls} calls, {bytes} bytes"));
        }
    }

    fn held(&self) -> usize {
        let gauges = self.gauges.lock().unwrap();
        gauges.iter().flat_map(|gauge| gauge()).sum::<usize>() + self.accounted.load(SeqCst)
    }

    fn configure<'a>(&self, builder: &'a mut Builder, host: u8) -> &'a mut Builder {
        builder.simulate(Arc::clone(&self.network), IpAddr::from([10, 0, 0, host]));
        // Handshakes would take most of a run's time.
        builder.encrypt(false).window_cells(256).post_queue_cells(256);
        builder.max_message_bytes(MESSAGE_BYTES).max_reassembly_bytes(REASSEMBLY_BYTES);
        builder.reply_budget_bytes(REPLY_BUDGET_BYTES)
    }

    fn address(&self) -> SocketAddr {
        SERVER.parse().unwrap()
    }
}

/// Moves both clocks on together, until `is_done`. Steps grow while no datagram is sent.
async fn pass_time(
    world: &World,
    clock: &amcell::Clock,
    sent: &AtomicU64,
    mut is_done: impl FnMut() -> bool,
) {
    let mut step = Duration::ZERO;
    while !is_done() {
        step = match sent.swap(0, SeqCst) {
            0 => (step * 5 / 4).clamp(Duration::from_millis(1), Duration::from_millis(200)),
            _ => Duration::from_millis(1),
        };
        world.network.sleep(step).unwrap();
        let behind = clock.now().saturating_duration_since(tokio::time::Instant::now().into_std());
        tokio::time::advance(behind).await;
        tokio::task::yield_now().await;
        world.check_limits();
    }
}

fn run(seed: u64, sabotage: Option<Check>) -> BTreeMap<Check, String> {
    let mut rng = Rng::with_seed(seed);
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap();
    let network = Arc::new(Network::new(seed, faults(&mut rng)));
    let is_async = rng.bool();
    let world = Arc::new(World {
        network: Arc::clone(&network),
        sabotage,
        fate: [Fate::Lives, Fate::Lives, Fate::Drains, Fate::IsKilled][rng.usize(..4)],
        has_hanging_server: !is_async && rng.u8(..3) == 0,
        max_pending: rng.usize(2..6),
        max_pending_bytes: MESSAGE_BYTES * rng.usize(6..12),
        last_id: 0.into(),
        runs: Mutex::default(),
        claims: Mutex::default(),
        gauges: Mutex::default(),
        accounted: 0.into(),
        busy_clients: CLIENTS.into(),
        other_servers: 0.into(),
        is_over: false.into(),
        findings: Findings::default(),
    });
    let clock = Endpoint::builder().bind_simulated(&network, "10.0.0.99:0").unwrap().clock();
    let sent = Arc::new(AtomicU64::new(0));
    let counted = Arc::clone(&sent);
    network.set_filter(move |_, _, _| counted.fetch_add(1, SeqCst) < u64::MAX);

    let tasks = runtime.block_on(async {
        let (server, has_ended) = servers::start(&world, is_async, rng.fork());
        let mut tasks = clients::start(&world, is_async, &mut rng);
        tasks.extend(server);
        if world.has_hanging_server {
            tasks.push(servers::start_hanging(&world, rng.fork()));
        }
        let is_late = |limit| network.elapsed() > limit;
        let are_done = || world.busy_clients.load(SeqCst) == 0;
        pass_time(&world, &clock, &sent, || are_done() || is_late(5 * PATIENCE)).await;
        world.findings.require(Check::Progress, are_done(), || "a client hangs".into());

        // A killed client's share is freed when its loss is noticed.
        // A server that hangs holds its calls until it wakes.
        let limit = network.elapsed() + PATIENCE * if world.has_hanging_server { 3 } else { 1 };
        pass_time(&world, &clock, &sent, || world.held() == 0 || is_late(limit)).await;
        world
            .findings
            .require(Check::Leak, world.held() == 0, || format!("{} are held", world.held()));
        world.is_over.store(true, SeqCst);
        pass_time(&world, &clock, &sent, || has_ended.load(SeqCst)).await;
        pass_time(&world, &clock, &sent, || world.other_servers.load(SeqCst) == 0).await;
        tasks
    });
    drop(runtime);
    tasks.into_iter().for_each(|task| task.join());

    let runs = world.runs.lock().unwrap();
    for (id, (claim, told)) in &*world.claims.lock().unwrap() {
        let runs = runs.get(id).copied().unwrap_or(0);
        world.findings.require(Check::Outcome, claim.contains(&runs), || {
            format!("call {id} ran {runs} times, and its caller was told {told}")
        });
    }
    world.findings.take()
}

#[test]
fn calls_agree_with_their_model() {
    super::passes(run, 100);
}

#[test]
fn each_check_of_the_rpc_model_can_fail() {
    super::each_check_can_fail(run);
}
