//! Every feature of the RPC layer: on the hostile simulated network, on real transports, and
//! against another process that is killed.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use amcell::rpc::{Caller, Error, Handle, Responder, Rpc, Sink, service, wait_all, wait_any};
use amcell::sim::Faults;
use amcell::{Builder, Endpoint, Outcome, Peer, State};
use serde::{Deserialize, Serialize};

use crate::rig::{PATIENCE, Rig, Server, idle, millis, on_every_rig};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Tree {
    Leaf,
    Branch(Box<Tree>),
}

service! {
    trait Lab for LabClient {
        fn add(a: u64, b: u64) -> u64;
        fn divide(a: u64, b: u64) -> Result<u64, String>;
        fn bump() -> u64;
        fn mirror(bytes: [u8; 32]) -> [u8; 32];
        fn zeros(count: usize) -> Vec<u8>;
        fn plant(tree: Tree, names: Vec<String>);
        fn explode();
        fn time_left() -> Option<Duration>;
        /// How many parked calls are live and cancelled, and how many items have been drawn.
        fn census() -> (usize, usize, u64);
        fn release();
        deferred park(value: u64) -> u64;
        deferred abandon(by_panic: bool);
        deferred ask_caller(a: u64) -> u64;
        stream count(to: u64) -> u64;
        stream push(count: u64, finish: bool) -> u64;
    }
}

#[derive(Default)]
struct Bench {
    bumps: u64,
    parked: Vec<(u64, Responder<u64>)>,
    drawn: Arc<AtomicU64>,
}

impl Lab for Bench {
    fn add(&mut self, _: &mut Caller, a: u64, b: u64) -> u64 {
        a + b
    }

    fn divide(&mut self, _: &mut Caller, a: u64, b: u64) -> Result<u64, String> {
        a.checked_div(b).ok_or_else(|| "by zero".into())
    }

    fn bump(&mut self, _: &mut Caller) -> u64 {
        self.bumps += 1;
        self.bumps
    }

    fn mirror(&mut self, _: &mut Caller, bytes: [u8; 32]) -> [u8; 32] {
        bytes
    }

    fn zeros(&mut self, _: &mut Caller, count: usize) -> Vec<u8> {
        vec![0; count]
    }

    fn plant(&mut self, _: &mut Caller, _: Tree, _: Vec<String>) {}

    fn explode(&mut self, _: &mut Caller) {
        std::panic::resume_unwind(Box::new(()));
    }

    fn time_left(&mut self, caller: &mut Caller) -> Option<Duration> {
        caller.time_left()
    }

    fn census(&mut self, _: &mut Caller) -> (usize, usize, u64) {
        let cancelled =
            self.parked.iter().filter(|(_, responder)| responder.is_cancelled()).count();
        (self.parked.len() - cancelled, cancelled, self.drawn.load(Ordering::SeqCst))
    }

    fn release(&mut self, _: &mut Caller) {
        self.parked.drain(..).for_each(|(value, responder)| responder.respond(value));
    }

    fn park(&mut self, _: &mut Caller, value: u64, responder: Responder<u64>) {
        self.parked.push((value, responder));
    }

    fn abandon(&mut self, caller: &mut Caller, by_panic: bool, _responder: Responder<()>) {
        if by_panic {
            self.explode(caller);
        }
    }

    fn ask_caller(&mut self, caller: &mut Caller, a: u64, responder: Responder<u64>) {
        LabClient::new(caller.rpc(), caller.peer())
            .add(a, 1)
            .then(caller, |_, sum| responder.respond(sum.unwrap() * 10));
    }

    fn count(&mut self, _: &mut Caller, to: u64, sink: Sink<u64>) {
        let drawn = Arc::clone(&self.drawn);
        sink.feed((0..to).inspect(move |_| _ = drawn.fetch_add(1, Ordering::SeqCst)));
    }

    fn push(&mut self, _: &mut Caller, count: u64, finish: bool, mut sink: Sink<u64>) {
        let _ = (0..count).try_for_each(|item| sink.try_send(item));
        if finish {
            sink.finish();
        }
    }
}

fn lab() -> (Builder, Rpc, State<Bench>) {
    let mut builder = Endpoint::builder();
    let (rpc, bench) = (Rpc::install(&mut builder), Bench::default().serve(&mut builder));
    builder.max_message_bytes(1 << 20);
    (builder, rpc, bench)
}

struct Client {
    endpoint: Endpoint,
    rpc: Rpc,
    peer: Peer,
    lab: LabClient,
}

fn connect(rig: &Rig, address: std::net::SocketAddr) -> Client {
    let (mut builder, rpc, _) = lab();
    // Where closed ports are not reported, this is how a dead server is found.
    builder.peer_timeout(Some(millis(5000)));
    let mut endpoint = rig.bind(builder);
    let peer = endpoint.connect(address).unwrap();
    Client { endpoint, rpc, peer, lab: LabClient::new(rpc, peer) }
}

fn pair(rig: &Rig) -> (Server, Client) {
    let server = rig.serve(rig.bind(lab().0));
    let client = connect(rig, server.address);
    (server, client)
}

fn results_and_errors(Client { endpoint, rpc, peer, lab }: &mut Client) {
    assert_eq!(lab.add(2, 3).call(endpoint).unwrap(), 5);
    assert_eq!(lab.divide(1, 0).call(endpoint).unwrap(), Err("by zero".into()));
    assert_eq!(lab.zeros(500_000).call(endpoint).unwrap().len(), 500_000);
    assert!(matches!(lab.zeros(1 << 20).call(endpoint), Err(Error::ResultTooLarge)));
    let too_large = lab.plant(Tree::Leaf, vec!["x".repeat(1 << 20)]).call(endpoint).unwrap_err();
    assert!(matches!(too_large, Error::ArgumentsTooLarge) && too_large.is_safe_to_retry());
    assert!(matches!(lab.explode().call(endpoint), Err(Error::Panicked)));
    assert!(matches!(lab.abandon(false).call(endpoint), Err(Error::Abandoned)));
    assert!(matches!(lab.abandon(true).call(endpoint), Err(Error::Panicked)));

    // The same service as another version declares it: reordered, extended, and partly mistaken.
    service! {
        trait Lab for OtherClient {
            fn newer();
            fn plant(tree: Raw, names: u64);
            deferred add(a: u64, b: u64) -> u64;
            fn bump() -> (String, String);
            fn count(to: u64) -> u64;
        }
    }
    #[derive(Deserialize)]
    struct Raw(Vec<u8>);
    impl Serialize for Raw {
        fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            use serde::ser::SerializeTuple;
            let mut tuple = serializer.serialize_tuple(self.0.len())?;
            self.0.iter().try_for_each(|byte| tuple.serialize_element(byte))?;
            tuple.end()
        }
    }
    let other = OtherClient::new(*rpc, *peer);
    assert_eq!(other.add(1, 1).call(endpoint).unwrap(), 2);
    assert!(matches!(other.newer().call(endpoint), Err(Error::UnknownProcedure)));
    assert!(matches!(other.bump().call(endpoint), Err(Error::InvalidResult { .. })));
    assert!(matches!(other.count(1).call(endpoint), Err(Error::InvalidArguments { .. })));
    let nested = |depth| Raw([vec![1; depth], vec![0]].concat());
    let tree = (0..50).fold(Tree::Leaf, |tree, _| Tree::Branch(Box::new(tree)));
    lab.plant(tree, Vec::new()).call(endpoint).unwrap();
    let too_deep = other.plant(nested(300_000), 0).call(endpoint);
    assert!(
        matches!(too_deep, Err(Error::InvalidArguments { reason, .. }) if reason.contains("depth"))
    );
    assert!(matches!(
        other.plant(nested(0), u64::MAX / 2).call(endpoint),
        Err(Error::InvalidArguments { .. })
    ));
}

fn pipelining(Client { endpoint, lab, .. }: &mut Client) {
    let first = lab.bump().call(endpoint).unwrap();
    lab.bump().one_way(endpoint).unwrap();
    let tickets: Vec<_> = (0..10_000).map(|_| lab.bump().start(endpoint).unwrap()).collect();
    assert!(
        wait_all(endpoint, tickets).into_iter().map(Result::unwrap).eq(first + 2..first + 10_002)
    );

    let mut tickets = vec![lab.park(7).start(endpoint).unwrap()];
    tickets.push(lab.ask_caller(4).start(endpoint).unwrap());
    assert!(matches!(wait_any(endpoint, &mut tickets), Some((1, Ok(50)))));
    lab.release().one_way(endpoint).unwrap();
    assert!(matches!(wait_any(endpoint, &mut tickets), Some((0, Ok(7)))));
    assert!(wait_any(endpoint, &mut tickets).is_none());
}

fn deadlines_and_cancellation(Client { endpoint, lab, .. }: &mut Client) {
    assert!(
        (PATIENCE / 2..=PATIENCE)
            .contains(&lab.time_left().timeout(PATIENCE).call(endpoint).unwrap().unwrap())
    );
    assert!(matches!(lab.park(1).timeout(millis(20)).call(endpoint), Err(Error::TimedOut)));
    lab.park(2).start(endpoint).unwrap().cancel(endpoint);
    drop(lab.park(3).start(endpoint).unwrap());
    let kept = lab.park(4).start(endpoint).unwrap();
    // On a busy machine, the first call can expire before the server has started it.
    assert!(matches!(lab.census().call(endpoint).unwrap(), (2, 1 | 2, _)));
    // The answers to the first three come late, and must not be taken for these.
    lab.release().one_way(endpoint).unwrap();
    assert!((0..50).all(|n| lab.add(n, 100).call(endpoint).unwrap() == n + 100));
    assert_eq!(kept.wait(endpoint).unwrap(), 4);
}

fn streams(Client { endpoint, lab, .. }: &mut Client) {
    let before = lab.census().call(endpoint).unwrap().2;
    let mut endless = lab.count(u64::MAX).start(endpoint).unwrap();
    assert_eq!(endless.next(endpoint).unwrap(), Some(0));
    while lab.census().call(endpoint).unwrap().2 - before < 64 {}
    idle(endpoint, millis(20));
    assert_eq!(
        lab.census().call(endpoint).unwrap().2 - before,
        64,
        "the server waits for the reader"
    );
    drop(endless);

    let mut read = |mut stream: amcell::rpc::Stream<u64>, endpoint: &mut Endpoint| {
        let mut count = 0;
        loop {
            match stream.next(endpoint) {
                Ok(Some(item)) => assert_eq!(item, std::mem::replace(&mut count, item + 1)),
                ending => return (count, ending),
            }
        }
    };
    let read = &mut read;
    assert!(matches!(read(lab.count(1000).start(endpoint).unwrap(), endpoint), (1000, Ok(None))));
    assert!(matches!(read(lab.push(100, true).start(endpoint).unwrap(), endpoint), (64, Ok(None))));
    assert!(matches!(
        read(lab.push(3, false).start(endpoint).unwrap(), endpoint),
        (3, Err(Error::Abandoned))
    ));
}

const FEATURES: [fn(&mut Client); 4] =
    [results_and_errors, pipelining, deadlines_and_cancellation, streams];

/// Leaves every kind of call pending, has the server killed, and sees each fail.
fn killed_mid_call(Client { mut endpoint, lab, .. }: Client, kill: impl FnOnce()) {
    let endpoint = &mut endpoint;
    let (parked, mut stream) =
        (lab.park(1).start(endpoint).unwrap(), lab.count(u64::MAX).start(endpoint).unwrap());
    lab.add(0, 0).call(endpoint).unwrap();
    kill();
    let tickets: Vec<_> = (0..4000).map(|_| lab.bump().post(endpoint).unwrap()).collect();
    assert!(matches!(
        parked.wait(endpoint),
        Err(Error::PeerLost { outcome: Outcome::MayHaveRun, .. })
    ));
    assert!(
        wait_all(endpoint, tickets)
            .iter()
            .all(|result| matches!(result, Err(Error::PeerLost { .. })))
    );
    assert!(matches!(
        (0..100).find_map(|_| stream.next(endpoint).err()),
        Some(Error::PeerLost { .. })
    ));
    assert!(lab.bump().call(endpoint).unwrap_err().is_safe_to_retry());
    endpoint.poll().expect("the layer keeps its failures to itself");
}

#[test]
fn every_feature_works_on_every_transport() {
    on_every_rig(|rig| {
        let (_server, mut client) = pair(rig);
        FEATURES.iter().for_each(|feature| feature(&mut client));
    });
}

#[test]
fn every_feature_works_on_hostile_networks_until_the_server_is_killed() {
    for seed in 0..10 {
        let rig = Rig::simulated(seed, Faults::hostile());
        let (server, mut client) = pair(&rig);
        FEATURES.iter().for_each(|feature| feature(&mut client));
        killed_mid_call(client, || rig.network().kill(server.address));
    }
}

#[test]
fn every_feature_works_across_processes_until_the_server_is_killed() {
    if std::env::var_os("AMCELL_TEST_SERVER").is_some() {
        let mut endpoint = Rig::SharedMemory.bind(lab().0);
        println!("\nserving at {}", endpoint.local_addr());
        return idle(&mut endpoint, PATIENCE);
    }
    [Rig::Udp, Rig::SharedMemory].iter().for_each(against_another_process);
}

fn against_another_process(rig: &Rig) {
    let mut server = Command::new(std::env::current_exe().unwrap());
    server
        .args(["every_feature_works_across_processes", "--nocapture"])
        .env("AMCELL_TEST_SERVER", "1");
    let mut server = server.stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(server.stdout.take().unwrap()).lines();
    let address =
        lines.find_map(|line| line.ok()?.strip_prefix("serving at ")?.parse().ok()).unwrap();
    let mut client = connect(rig, address);
    FEATURES.iter().for_each(|feature| feature(&mut client));
    through_a_handle(rig, connect(rig, address));
    killed_mid_call(client, || server.kill().and_then(|()| server.wait()).map(drop).unwrap());
}

#[test]
fn a_call_with_32_bytes_each_way_is_one_cell_each_way() {
    let rig = Rig::perfect();
    let (_server, Client { mut endpoint, lab, .. }) = pair(&rig);
    let cells = |it: &amcell::Endpoint| (it.counters().cells_sent, it.counters().cells_received);
    assert_eq!(lab.mirror([0xFF; 32]).call(&mut endpoint).unwrap(), [0xFF; 32]);
    assert_eq!(cells(&endpoint), (1, 1));
    // A timeout takes four of those bytes.
    let timed = lab.divide(u64::MAX, u64::MAX).timeout(PATIENCE);
    assert_eq!(timed.call(&mut endpoint).unwrap(), Ok(1));
    assert_eq!(cells(&endpoint), (2, 2));
}

#[test]
fn a_fan_out_gives_each_peer_its_own_result() {
    let rig = Rig::simulated(3, Faults::hostile());
    let (_first, Client { mut endpoint, lab: client, peer, .. }) = pair(&rig);
    let others = [(); 2].map(|()| rig.serve(rig.bind(lab().0)));
    let [second, gone] = others.each_ref().map(|server| endpoint.connect(server.address).unwrap());
    client.bump().call(&mut endpoint).unwrap();
    endpoint.close(gone).unwrap();
    let tickets = client.bump().fan_out(&mut endpoint, [peer, gone, second]).unwrap();
    assert!(matches!(
        wait_all(&mut endpoint, tickets)[..],
        [Ok(2), Err(Error::PeerLost { .. }), Ok(1)]
    ));
}

#[test]
fn a_server_holds_no_more_calls_than_its_limit_and_survives_a_full_post_queue() {
    let rig = Rig::simulated(4, Faults::hostile());
    let (mut builder, rpc, _) = lab();
    builder.window_cells(16).post_queue_cells(0);
    let mut server = rig.bind(builder);
    rpc.set_max_pending(&mut server, 100).unwrap();
    let server = rig.serve(server);
    let Client { mut endpoint, lab, .. } = connect(&rig, server.address);
    let tickets: Vec<_> =
        (0..150).map(|value| lab.park(value).start(&mut endpoint).unwrap()).collect();
    lab.release().one_way(&mut endpoint).unwrap();
    let results = wait_all(&mut endpoint, tickets);
    assert!((0..100).all(|value| matches!(results[value], Ok(found) if found == value as u64)));
    assert!(results[100..].iter().all(|result| matches!(result, Err(Error::Busy))));
}

/// Waits for a future without blocking a simulated network.
fn resolve<T>(rig: &Rig, future: impl Future<Output = T>) -> T {
    let mut future = std::pin::pin!(future);
    loop {
        if let std::task::Poll::Ready(value) =
            future.as_mut().poll(&mut std::task::Context::from_waker(std::task::Waker::noop()))
        {
            return value;
        }
        match rig {
            Rig::Simulated(network) => network.sleep(millis(1)).unwrap(),
            _ => std::thread::yield_now(),
        }
    }
}

fn through_a_handle(rig: &Rig, Client { endpoint, lab, .. }: Client) {
    let (handle, drive) = Handle::with_driver(endpoint);
    let driver = rig.spawn(drive);
    resolve(rig, async {
        assert_eq!(lab.ask_caller(1).via(&handle).await.unwrap(), 20);
        lab.park(0).via(&handle).cancel();
        assert!(matches!(lab.census().via(&handle).await.unwrap(), (0, 1, _)));
        let mut stream = lab.count(100).via(&handle).await.unwrap();
        for expected in (0..100).map(Some).chain([None]) {
            assert_eq!(stream.next_via(&handle).await.unwrap(), expected);
        }
        assert!(matches!(
            handle.run(|_| std::panic::resume_unwind(Box::new(()))).await,
            Err::<(), _>(Error::Panicked)
        ));
    });
    if !matches!(rig, Rig::Simulated(_)) {
        std::thread::scope(|scope| {
            for thread in 0..4 {
                let handle = handle.clone();
                scope.spawn(move || {
                    assert!(
                        (0..200)
                            .all(|n| lab.add(thread, n).via(&handle).wait().unwrap() == thread + n)
                    )
                });
            }
        });
    }
    drop(handle);
    driver();
}

#[test]
fn threads_and_tasks_call_through_a_handle() {
    on_every_rig(|rig| {
        let (_server, client) = pair(rig);
        through_a_handle(rig, client);
    });
}

#[test]
fn callbacks_never_run_on_the_spot_and_a_dropped_stream_does_not_look_complete() {
    let rig = Rig::perfect();
    let (_server, Client { mut endpoint, lab, peer, .. }) = pair(&rig);
    let (report, reports) = std::sync::mpsc::channel();
    let sender = report.clone();
    let mut stream = lab.count(5).post(&mut endpoint).unwrap();
    stream.on_next(&mut endpoint, move |_, item| sender.send(item.map(drop)).unwrap());
    drop(stream);
    endpoint.poll().unwrap();
    assert!(matches!(reports.try_recv(), Ok(Err(Error::Cancelled))));

    endpoint.close(peer).unwrap();
    lab.bump().then(&mut endpoint, move |_, result| report.send(result.map(drop)).unwrap());
    assert!(reports.try_recv().is_err());
    endpoint.poll().unwrap();
    assert!(matches!(reports.try_recv(), Ok(Err(Error::PeerLost { .. }))));
}

#[test]
fn a_one_way_call_holds_nothing_and_reports_a_panic() {
    let rig = Rig::perfect();
    let (_server, Client { mut endpoint, lab, peer, .. }) = pair(&rig);
    lab.park(0).one_way(&mut endpoint).unwrap();
    assert!(matches!(lab.census().call(&mut endpoint).unwrap(), (0, 1, _)));
    lab.abandon(true).one_way(&mut endpoint).unwrap();
    assert_eq!(
        crate::rig::returned(endpoint.wait_handled(peer))[0].failure(),
        amcell::Failure::Panicked
    );
}
