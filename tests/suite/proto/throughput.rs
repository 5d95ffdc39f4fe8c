//! Filling paths that have a capacity and a queue, in virtual time.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use amcell::sim::Faults;
use amcell::{Builder, Counters, Endpoint, Peer, ReplyId, RequestId, State};

use crate::rig::{ECHO, Rig, builder, idle, logging, millis, seeds};

pub const SINK: RequestId<[u8]> = RequestId::named("sink");
const FETCH: RequestId<u32> = RequestId::named("fetch");
const FETCHED: ReplyId<[u8]> = ReplyId::named("fetched");

/// The payload's share of the IP packets, in full datagrams at an MTU of 1500.
const CEILING: f64 = (26.0 * 40.0) / (27.0 * 53.0 + 28.0);

/// A path with an MTU of 1500, whose queue holds one round trip or 30 kB.
pub fn path(round_trip_ms: u64, mbit: u64) -> Faults {
    let queue = (125 * mbit * round_trip_ms).max(30_000) as usize;
    let faults = Faults::none().latency(millis(round_trip_ms) / 2).max_datagram_bytes(1472);
    faults.bottleneck(mbit * 1_000_000, queue)
}

/// Each datagram is up to 4 ms late, so that many overtake each other.
fn shuffled(faults: Faults) -> Faults {
    faults.reordering(1.0, millis(4))
}

type Received = State<BTreeMap<Peer, usize>>;

/// A builder that counts the payload from each peer.
pub fn counting() -> (Builder, Received) {
    let mut builder = builder();
    let received = builder.state(BTreeMap::new());
    builder.on_request_with(SINK, received, |received, request, bytes| {
        *received.entry(request.peer()).or_default() += bytes.len();
    });
    builder.on_request(FETCH, |request, bytes| request.reply(FETCHED, &vec![0; bytes as usize]));
    builder.on_reply_with(FETCHED, received, |received, reply, bytes| {
        *received.entry(reply.peer()).or_default() += bytes.len();
    });
    builder.on_returned(|_, _| {});
    (builder, received)
}

/// What one side does with its first peer.
#[derive(Clone, Copy)]
enum Load {
    None,
    Send(usize),
    Fetch(u32),
}

#[derive(Clone, Copy)]
struct Run {
    faults: Faults,
    seed: u64,
    time: Duration,
    callers: usize,
    there: Load,
    back: Load,
    configure: [fn(&mut Builder); 2],
}

/// What a side has had from each peer when the time is up, in Mbit/s of payload.
struct Outcome {
    rates: Vec<f64>,
    counters: Counters,
}

impl Outcome {
    fn total(&self) -> f64 {
        self.rates.iter().sum()
    }

    fn resent(&self) -> f64 {
        self.counters.cells_retransmitted as f64 / self.counters.cells_sent as f64
    }
}

impl Run {
    fn on(faults: Faults) -> Self {
        let (there, back) = (Load::Send(16_384), Load::None);
        Self {
            faults,
            seed: 1,
            time: millis(7000),
            callers: 1,
            there,
            back,
            configure: [|_| {}; 2],
        }
    }

    /// Returns the server's outcome, and then the callers'. The time includes connecting.
    fn go(self) -> Vec<Outcome> {
        let (rig, mut server) = (Rig::simulated(self.seed, self.faults), None);
        let sides = Vec::from_iter((0..=self.callers).map(|index| {
            let (mut builder, received) = counting();
            self.configure[index.min(1)](&mut builder);
            let mut endpoint = rig.bind(builder);
            let address = *server.get_or_insert(endpoint.local_addr());
            let load = if index == 0 { self.back } else { self.there };
            rig.spawn(move || {
                let end = endpoint.now() + self.time;
                if index > 0 {
                    endpoint.connect(address).unwrap();
                }
                work(&mut endpoint, load, end);
                let rate = |&bytes| bytes as f64 * 8e-6 / self.time.as_secs_f64();
                let rates = endpoint[received].values().map(rate).collect();
                (Outcome { rates, counters: endpoint.counters() }, endpoint)
            })
        }));
        let (outcomes, endpoints): (_, Vec<_>) = sides.into_iter().map(|join| join()).unzip();
        endpoints.iter().for_each(|endpoint| rig.network().kill(endpoint.local_addr()));
        outcomes
    }
}

fn work(endpoint: &mut Endpoint, load: Load, end: std::time::Instant) {
    let message = vec![0; if let Load::Send(bytes) = load { bytes } else { 0 }];
    endpoint.poll_until(|context| context.peers().count() > 0).unwrap();
    let peer = endpoint.peers().next().unwrap();
    while let Some(left) = end.checked_duration_since(endpoint.now()).filter(|it| !it.is_zero()) {
        match load {
            Load::Send(_) if endpoint.has_room(peer) => {
                endpoint.batch(peer, SINK, &message).unwrap()
            }
            Load::Fetch(bytes) if endpoint.has_room(peer) => {
                endpoint.batch(peer, FETCH, bytes).unwrap()
            }
            Load::None => idle(endpoint, left),
            _ => _ = endpoint.wait().timeout(left).until(|context| context.has_room(peer)),
        }
    }
}

#[track_caller]
fn assert_fills(outcome: &Outcome, mbit: u64, share: f64) {
    let reached = outcome.total() / (mbit as f64 * CEILING);
    assert!(
        (share..=1.0).contains(&reached),
        "{reached:.3} of {mbit} Mbit/s: {:?}",
        outcome.counters
    );
}

#[test]
fn one_sender_fills_short_and_long_paths_in_seven_seconds_and_resends_little() {
    for (round_trip, mbit, share) in
        [(1, 10, 0.98), (10, 40, 0.98), (50, 40, 0.93), (100, 100, 0.86)]
    {
        let outcomes = Run::on(path(round_trip, mbit)).go();
        assert_fills(&outcomes[0], mbit, share);
        assert!(outcomes[1].resent() < 0.03, "{round_trip} ms: {}", outcomes[1].resent());
    }
}

#[test]
fn small_messages_long_ones_and_replies_all_fill_a_long_path() {
    for there in [Load::Send(40), Load::Send(1 << 20), Load::Fetch(4000)] {
        let outcomes = Run { there, time: millis(5000), ..Run::on(path(50, 80)) }.go();
        assert_fills(&outcomes[usize::from(matches!(there, Load::Fetch(_)))], 80, 0.85);
    }
}

#[test]
fn both_ways_fill_at_once_even_with_reordering() {
    for (round_trip, mbit) in [(1, 10), (10, 10), (50, 40)] {
        for (faults, share) in
            [(path(round_trip, mbit), 0.8), (shuffled(path(round_trip, mbit)), 0.75)]
        {
            let outcomes = Run { back: Load::Send(16_384), ..Run::on(faults) }.go();
            outcomes.iter().for_each(|outcome| assert_fills(outcome, mbit, share));
        }
    }
}

#[test]
fn reordering_costs_little_and_causes_few_needless_resends() {
    for seed in seeds(0..2) {
        let rarely_late = path(50, 60).reordering(0.01, millis(20));
        for faults in [shuffled(path(50, 60)), rarely_late] {
            let outcomes = Run { seed, time: millis(4000), ..Run::on(faults) }.go();
            assert_fills(&outcomes[0], 60, 0.8);
            assert!(outcomes[0].counters.drops.duplicate * 200 < outcomes[1].counters.cells_sent);
        }
    }
}

#[test]
fn with_random_loss_the_rate_is_at_least_that_of_reno() {
    for seed in seeds(0..3) {
        let outcomes =
            Run { seed, time: millis(10_000), ..Run::on(path(20, 100).loss(0.001)) }.go();
        // Reno has 1.22 / sqrt(loss) segments in each round trip.
        let reno = 1.22 / 0.001_f64.sqrt() * 26.0 * 40.0 * 8e-6 / 0.020;
        assert!(outcomes[0].total() > 0.85 * reno, "{} against {reno}", outcomes[0].total());
    }
}

#[test]
fn a_shallow_queue_causes_few_resends_and_no_needless_ones() {
    let outcomes = Run::on(path(10, 10).bottleneck(10_000_000, 8000)).go();
    assert_fills(&outcomes[0], 10, 0.95);
    assert!(outcomes[1].resent() < 0.015 && outcomes[0].counters.drops.duplicate == 0);
}

#[test]
fn windows_grow_with_a_deep_queue_on_a_short_path() {
    let deep = path(0, 100).latency(Duration::from_micros(50)).bottleneck(100_000_000, 2 << 20);
    let outcomes = Run { there: Load::Send(16 << 20), time: millis(8000), ..Run::on(deep) }.go();
    let round_trip = outcomes[1].counters.round_trip.unwrap();
    assert!(
        round_trip > millis(30),
        "a window of 4,096 cells would queue for 18 ms: {round_trip:?}"
    );
}

#[test]
fn eight_senders_share_a_bottleneck_fairly_and_resend_little() {
    for (round_trip, mbit) in [(1, 100), (10, 100), (50, 100), (100, 100)] {
        let outcomes = Run { callers: 8, ..Run::on(path(round_trip, mbit)) }.go();
        let (rates, total) = (&outcomes[0].rates, outcomes[0].total());
        assert_fills(&outcomes[0], mbit, 0.9);
        let jain = total * total / (8.0 * rates.iter().map(|rate| rate * rate).sum::<f64>());
        let resent = outcomes[1..].iter().map(Outcome::resent).sum::<f64>() / 8.0;
        assert!(jain > 0.9 && resent < 0.02, "{rates:?}, {resent}");
    }
}

#[test]
fn a_window_that_is_set_holds_on_either_side() {
    let fixed: fn(&mut Builder) = |builder| _ = builder.window_cells(1000);
    for (configure, cells) in [([fixed, |_| {}], 1000.0), ([|_| {}, fixed], 1000.0)] {
        let outcomes = Run { configure, there: Load::Send(40), ..Run::on(path(50, 100)) }.go();
        let per_round_trip = outcomes[0].total() / 8e-6 * 0.050 / 40.0;
        assert!((0.85 * cells..cells).contains(&per_round_trip), "{per_round_trip} of {cells}");
    }
}

#[test]
fn the_budget_bounds_all_windows_together_and_is_shared_equally() {
    let small: fn(&mut Builder) = |builder| _ = builder.window_budget_bytes(40_000 * 53);
    let faults = Faults::none().latency(millis(50));
    let outcomes =
        Run { callers: 4, configure: [small, |_| {}], time: millis(5000), ..Run::on(faults) }.go();
    for rate in &outcomes[0].rates {
        let per_round_trip = rate / 8e-6 * 0.1 / 40.0;
        assert!((10_000.0..14_096.0).contains(&per_round_trip), "{:?}", outcomes[0].rates);
    }
}

/// Counts the bytes that `from` sends, and those of its longest datagram.
fn count_bytes(rig: &Rig, from: SocketAddr) -> Arc<Mutex<(usize, usize)>> {
    let counts = Arc::new(Mutex::new((0, 0)));
    let counted = Arc::clone(&counts);
    rig.network().set_filter(move |sender, _, bytes| {
        let (total, longest) = &mut *counted.lock().unwrap();
        if sender == from {
            (*total, *longest) = (*total + bytes.len(), bytes.len().max(*longest));
        }
        true
    });
    counts
}

#[test]
fn over_64_mib_can_be_in_flight() {
    let rig = Rig::simulated(1, Faults::none().latency(millis(50)).max_datagram_bytes(9000));
    let (server, mut client, _) = rig.pair(counting().0, counting().0);
    let counts = count_bytes(&rig, client.local_addr());
    // Nothing that is sent within one round trip can have been acknowledged.
    let is_reached = (0..20).any(|_| {
        let end = client.now() + millis(100);
        work(&mut client, Load::Send(1 << 18), end);
        std::mem::take(&mut counts.lock().unwrap().0) / 53 * 40 * 168 / 169 > 64 << 20
    });
    assert!(is_reached && client.counters().cells_retransmitted == 0);
    [server.address, client.local_addr()].into_iter().for_each(|at| rig.network().kill(at));
}

#[test]
fn datagrams_grow_to_what_the_path_and_both_settings_allow_and_shrink_in_a_black_hole() {
    for (mtu, limits, cells) in [
        (9000, [usize::MAX; 2], 169),
        (4000, [usize::MAX; 2], 74),
        (1420, [usize::MAX; 2], 26),
        (9000, [1472, usize::MAX], 27),
        (9000, [usize::MAX, 1000], 18),
    ] {
        let rig = Rig::simulated(1, path(2, 100).max_datagram_bytes(mtu - 28));
        let [server, client] = limits.map(|limit| {
            let mut builder = counting().0;
            builder.max_datagram_bytes(limit);
            builder
        });
        let (_server, mut client, peer) = rig.pair(server, client);
        let longest_after_a_while = |client: &mut Endpoint| {
            let end = client.now() + millis(1000);
            work(client, Load::Send(100_000), end);
            let counts = count_bytes(&rig, client.local_addr());
            client.wait_handled(peer).unwrap();
            counts.lock().unwrap().1
        };
        assert_eq!(longest_after_a_while(&mut client), cells * 53, "MTU {mtu}");
        rig.network().set_faults(path(2, 100).max_datagram_bytes(900));
        assert_eq!(longest_after_a_while(&mut client), 16 * 53, "MTU {mtu}");
    }
}

#[test]
fn the_round_trip_is_measured_at_any_delay_on_both_kinds_of_link_and_causes_no_probes() {
    for (is_bare, one_way) in
        [true, false].into_iter().flat_map(|it| [5, 25, 400].map(|ms| (it, ms)))
    {
        let rig = Rig::simulated(1, Faults::none().latency(millis(one_way)));
        let side = || if is_bare { crate::rig::bare(logging().0) } else { logging().0 };
        let (_server, mut client, peer) = rig.pair(side(), side());
        for _ in 0..40 {
            client.request(peer, ECHO, b"ping").unwrap();
            client.wait_handled(peer).unwrap();
        }
        let Counters { round_trip, probes_sent, cells_retransmitted, .. } = client.counters();
        let error = round_trip.unwrap().abs_diff(millis(2 * one_way));
        assert!(error < Duration::from_micros(100) && cells_retransmitted == 0, "{round_trip:?}");
        // On the longest path, each quarter of a second without news brings a keep-alive.
        assert!(probes_sent <= if one_way < 100 { 2 } else { 45 }, "{probes_sent} at {one_way} ms");
    }
}

#[test]
fn copies_of_datagrams_do_not_switch_congestion_control_off() {
    let outcomes = Run::on(path(20, 20).duplication(0.2)).go();
    assert!(outcomes[1].resent() < 0.02, "{}", outcomes[1].resent());
}
