//! What endpoints allocate. The counts are of the whole process, so the tests take turns.

use std::alloc::System;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use amcell::rpc::{Caller, Responder, Rpc};
use amcell::sim::{Faults, Network};
use amcell::{Builder, Endpoint, ReplyId, RequestId};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const ECHO: RequestId<[u8]> = RequestId::named("echo");
const ECHOED: ReplyId<[u8]> = ReplyId::named("echoed");

fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

fn live_bytes() -> isize {
    let stats = ALLOCATOR.stats();
    stats.bytes_allocated as isize - stats.bytes_deallocated as isize
}

fn echoing() -> Builder {
    let mut builder = Endpoint::builder();
    builder
        .on_request(ECHO, |request, bytes| request.reply(ECHOED, bytes))
        .on_reply(ECHOED, |_, _| {});
    builder
}

#[test]
fn a_steady_round_trip_allocates_nothing_and_is_one_send_on_each_side() {
    let _turn = take_turn();
    let [mut server, mut client] =
        [(); 2].map(|()| echoing().shared_memory(false).bind("127.0.0.1:0").unwrap());
    let peer = client.connect(server.local_addr()).unwrap();
    // A pause of this thread rightly causes an extra acknowledgement, so the best stretch counts.
    let stretches = (0..200).map(|_| {
        let sends = [&client, &server].map(|endpoint| endpoint.counters().send_calls);
        let before = ALLOCATOR.stats();
        for _ in 0..100 {
            client.request(peer, ECHO, &[7; 40]).unwrap();
            while server.poll().unwrap() == 0 {}
            client.wait_handled(peer).unwrap();
        }
        let change = ALLOCATOR.stats() - before;
        (
            change.allocations + change.reallocations,
            client.counters().send_calls - sends[0],
            server.counters().send_calls - sends[1],
        )
    });
    let stretches: Vec<_> = stretches.collect();
    assert_eq!(stretches.iter().min(), Some(&(0, 100, 100)));
    assert!(stretches.iter().filter(|stretch| stretch.0 == 0).count() > 100);
}

/// The page faults of this thread so far.
fn page_faults() -> u64 {
    let stat = std::fs::read_to_string("/proc/thread-self/stat").unwrap_or_default();
    stat.rsplit(") ").next().and_then(|rest| rest.split(' ').nth(7)?.parse().ok()).unwrap_or(0)
}

#[test]
fn steady_long_messages_allocate_nothing_and_touch_no_new_page() {
    let _turn = take_turn();
    for (shared_memory, size) in
        [false, true].into_iter().flat_map(|it| [200, 1000, 4096, 65_536, 1 << 20].map(|n| (it, n)))
    {
        let [mut server, mut client] =
            [(); 2].map(|()| echoing().shared_memory(shared_memory).bind("127.0.0.1:0").unwrap());
        let (peer, message) = (client.start_connect(server.local_addr()).unwrap(), vec![7; size]);
        let stretches = (0..400).map(|_| {
            let (faults, before) = (page_faults(), ALLOCATOR.stats());
            for _ in 0..10 {
                client.try_request(peer, ECHO, &message).unwrap();
                while client.unconfirmed(peer) > 0 {
                    server.poll().unwrap();
                    client.poll().unwrap();
                }
            }
            let change = ALLOCATOR.stats() - before;
            (change.allocations + change.reallocations, page_faults() - faults)
        });
        // Windows grow at first, and a pause of this thread rightly has buffers trimmed.
        let clean = stretches.filter(|&stretch| stretch == (0, 0)).take(10).count();
        assert_eq!(clean, 10, "{size} bytes, shared memory {shared_memory}");
    }
}

amcell::rpc::service! {
    trait Parking for ParkingClient {
        fn now() -> u64;
        deferred never() -> u64;
    }
}

#[derive(Default)]
struct Lot(Vec<Responder<u64>>);

impl Parking for Lot {
    fn now(&mut self, _: &mut Caller) -> u64 {
        1
    }

    fn never(&mut self, _: &mut Caller, responder: Responder<u64>) {
        self.0.push(responder);
    }
}

#[test]
fn a_million_dropped_cancelled_and_timed_out_calls_leave_memory_flat() {
    let _turn = take_turn();
    let network = Network::new(1, Faults::none().loss(0.01));
    let mut builder = Endpoint::builder();
    let lot = Lot::default().serve(&mut builder);
    builder.on_wake_with(lot, |lot, _| lot.0.retain(|responder| !responder.is_cancelled()));
    let mut server = builder.bind_simulated(&network, "10.0.0.1:1").unwrap();
    network.spawn(move || server.poll_until(|_| false));
    let mut builder = Endpoint::builder();
    let rpc = Rpc::install(&mut builder);
    let mut client = builder.bind_simulated(&network, "10.0.0.2:1").unwrap();
    let parking = ParkingClient::new(rpc, client.connect("10.0.0.1:1").unwrap());
    let levels = [(); 10].map(|()| {
        for _ in 0..34 {
            let mut late = Vec::new();
            for _ in 0..1000 {
                drop(parking.now().start(&mut client).unwrap());
                parking.never().start(&mut client).unwrap().cancel(&mut client);
                late.push(parking.never().timeout(Duration::from_millis(5)).start(&mut client));
            }
            let mut results = late.into_iter().map(|ticket| ticket?.wait(&mut client));
            assert!(results.all(|result| matches!(result, Err(amcell::rpc::Error::TimedOut))));
        }
        client.wait().timeout(Duration::from_secs(1)).until(|_| false).unwrap_err();
        live_bytes()
    });
    println!("live bytes after each 102,000 calls: {levels:?}");
    assert!(levels[9] - levels[1] < 400_000, "less than half a byte a call");
}

/// Returns the bytes that the server keeps for each of `count` peers that came and fell idle.
fn bytes_per_idle_peer(count: usize) -> isize {
    let network = Network::new(1, Faults::none());
    let mut builder = echoing();
    builder.peer_timeout(None);
    let mut server = builder.bind_simulated(&network, "10.0.0.1:1").unwrap();
    let before = live_bytes();
    for index in 0..count {
        let mut client =
            echoing().bind_simulated(&network, ("10.0.0.2", 1 + index as u16)).unwrap();
        let peer = client.start_connect(server.local_addr()).unwrap();
        client.try_request(peer, ECHO, &[0; 20_000]).unwrap();
        while client.unconfirmed(peer) > 0
            || client.prepare_to_sleep().unwrap() < Some(Duration::from_millis(1))
        {
            network.sleep(Duration::from_micros(10)).unwrap();
            server.poll().unwrap();
            client.poll().unwrap();
        }
        network.sleep(Duration::from_micros(10)).unwrap();
        network.set_isolated(client.local_addr(), true);
        network.kill(client.local_addr());
    }
    server.wait().timeout(Duration::from_secs(1)).until(|_| false).unwrap_err();
    assert_eq!(server.peers().count(), count);
    let each = (live_bytes() - before) / count as isize;
    println!("{count} peers: {each} bytes each when idle");
    each
}

#[test]
fn idle_peers_are_small_however_many_there_are() {
    let _turn = take_turn();
    let [few, many] = [1000, 10_000].map(bytes_per_idle_peer);
    assert!(few < 16 << 10 && many <= few + few / 10, "{few} and {many} bytes a peer");
}

#[test]
fn a_peer_that_keeps_talking_does_not_keep_the_buffers_of_a_long_message() {
    let _turn = take_turn();
    let network = Network::new(1, Faults::none());
    let mut builder = Endpoint::builder();
    builder.on_request(ECHO, |request, bytes| request.reply(ECHOED, &vec![0; 1 << bytes[0]]));
    let mut server = builder.bind_simulated(&network, "10.0.0.1:1").unwrap();
    network.spawn(move || server.poll_until(|_| false));
    // The client throws long replies away as they come, so what is kept is the server's.
    let mut client =
        echoing().max_reassembly_bytes(0).bind_simulated(&network, "10.0.0.2:1").unwrap();
    let peer = client.connect("10.0.0.1:1").unwrap();
    let before = live_bytes();
    for power in std::iter::once(22).chain([0; 30]) {
        client.request(peer, ECHO, &[power]).unwrap();
        client.poll_for(Duration::from_millis(100)).unwrap();
    }
    let kept = live_bytes() - before;
    assert!(kept < 1 << 20, "{kept} bytes");
}

amcell::rpc::service! {
    trait Mirror for MirrorClient {
        fn reflect(text: String) -> String;
    }
}

impl Mirror for () {
    fn reflect(&mut self, _: &mut Caller, text: String) -> String {
        text
    }
}

#[test]
fn the_buffers_of_a_long_message_are_given_back_in_seconds_even_by_a_program_that_does_not_poll() {
    let _turn = take_turn();
    for closes in [true, false] {
        let network = Network::new(1, Faults::none());
        let [mut server, mut client] = [echoing(), echoing()];
        ().serve(&mut server);
        let rpc = Rpc::install(&mut client);
        let mut server = server.bind_simulated(&network, "10.0.0.1:1").unwrap();
        network.spawn(move || server.poll_until(|_| false));
        let mut client = client.bind_simulated(&network, "10.0.0.2:1").unwrap();
        let (peer, before) = (client.connect("10.0.0.1:1").unwrap(), live_bytes());
        client.request(peer, ECHO, &vec![0; 12 << 20]).unwrap();
        MirrorClient::new(rpc, peer).reflect("x".repeat(6 << 20)).call(&mut client).unwrap();
        if closes {
            client.close(peer).unwrap();
        }
        network.sleep(Duration::from_secs(3)).unwrap();
        let kept = live_bytes() - before;
        assert!(kept < 1 << 20, "{kept} bytes");
    }
}

#[test]
fn the_start_of_a_long_message_takes_only_the_memory_of_what_has_come() {
    let _turn = take_turn();
    let network = Network::new(1, Faults::none());
    let mut server = echoing().bind_simulated(&network, "10.0.0.1:1").unwrap();
    let mut client = echoing().bind_simulated(&network, "10.0.0.2:1").unwrap();
    let peer = client.connect("10.0.0.1:1").unwrap();
    client.try_request(peer, ECHO, &vec![0; 16 << 20]).unwrap();
    let before = live_bytes();
    while server.counters().cells_received < 1000 {
        client.poll_for(Duration::from_micros(10)).unwrap();
        server.poll().unwrap();
    }
    let taken = live_bytes() - before;
    assert!((40_000..1 << 20).contains(&taken), "{taken} bytes");
}

#[test]
fn an_idle_channel_is_smaller_than_a_connection_and_a_grown_window_is_given_back() {
    let _turn = take_turn();
    let network = Network::new(1, Faults::none().latency(Duration::from_millis(25)));
    let mut server = echoing().bind_simulated(&network, "10.0.0.1:1").unwrap();
    network.spawn(move || server.poll_until(|_| false));
    let mut client = echoing().bind_simulated(&network, "10.0.0.2:1").unwrap();
    let peer = client.connect("10.0.0.1:1").unwrap();
    let settled = |client: &mut Endpoint| {
        client.wait().until_handled().unwrap();
        client.poll_for(Duration::from_secs(4)).unwrap();
        live_bytes()
    };
    let before = settled(&mut client);
    (0..2_000_000).try_for_each(|_| client.batch(peer, ECHO, &[0; 40])).unwrap();
    assert!(live_bytes() - before > 10 << 20, "the windows have grown");
    let after = settled(&mut client);
    assert!(after - before < 1 << 20, "{} bytes", after - before);
    for _ in 0..Endpoint::MAX_CHANNELS {
        let channel = client.open_channel(peer).unwrap();
        client.request(channel, ECHO, &[0; 400]).unwrap();
    }
    let each = (settled(&mut client) - after) / (2 * Endpoint::MAX_CHANNELS as isize);
    println!("an idle channel: {each} bytes on each side");
    assert!(each < 3000, "{each} bytes");
}

#[test]
fn the_table_of_calls_shrinks_again_after_many_tickets() {
    let _turn = take_turn();
    let network = Network::new(1, Faults::none());
    let mut builder = Endpoint::builder();
    let rpc = Rpc::install(&mut builder);
    ().serve(&mut builder);
    let mut endpoint = builder.bind_simulated(&network, "10.0.0.1:1").unwrap();
    let mirror = MirrorClient::new(rpc, endpoint.connect("10.0.0.1:1").unwrap());
    let (call, before) = (mirror.reflect(String::new()), live_bytes());
    let mut tickets = Vec::from_iter((0..300_000).map(|_| call.start(&mut endpoint).unwrap()));
    let last = tickets.pop().unwrap();
    assert!(amcell::rpc::wait_all(&mut endpoint, tickets).iter().all(Result::is_ok));
    endpoint.poll_for(Duration::from_secs(4)).unwrap();
    let kept = live_bytes() - before;
    assert!(kept < 2 << 20, "{kept} bytes");
    last.wait(&mut endpoint).unwrap();
}

/// Both ends are in this process. A waiting task has its own value, which is 4 kB of its share.
#[cfg(feature = "tokio")]
#[test]
fn ten_thousand_tasks_with_4_kb_values_all_succeed_in_bounded_memory() {
    use amcell::rpc::aio::{self, Client, Server};

    aio::service! { trait Slow for SlowClient { async fn echo(bytes: Vec<u8>) -> Vec<u8>; } }
    impl Slow for () {
        async fn echo(&self, _: aio::Caller, bytes: Vec<u8>) -> Vec<u8> {
            tokio::time::sleep(Duration::from_millis(1)).await;
            bytes
        }
    }
    let _turn = take_turn();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    for (tasks, calls_each) in [(10_000, 5), (100_000, 1)] {
        let peak = runtime.block_on(async {
            let server =
                Server::builder().serve(().into_service()).bind("127.0.0.1:0").await.unwrap();
            let client = SlowClient::new(Client::connect(server.local_addr()).await.unwrap());
            let (before, mut peak) = (live_bytes(), 0);
            let mut tasks = tokio::task::JoinSet::from_iter((0..tasks).map(|task| {
                let client = client.clone();
                async move {
                    for _ in 0..calls_each {
                        assert_eq!(
                            client.echo(vec![task as u8; 4000]).await.unwrap(),
                            [task as u8; 4000]
                        );
                    }
                }
            }));
            while let Some(ended) = tasks.join_next().await {
                ended.unwrap();
                peak = peak.max(live_bytes() - before);
            }
            drop(client);
            server.drain(Duration::from_secs(60)).await.unwrap();
            peak
        });
        println!("{tasks} tasks: {} MB at the peak", peak / 1_000_000);
        assert!(peak < tasks * 8000 + (100 << 20), "{peak} bytes");
    }
}
