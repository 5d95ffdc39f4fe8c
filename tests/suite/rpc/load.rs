//! Polled RPC under load, past its deadlines, and while it closes.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use amcell::rpc::{Caller, Error, Handle, Responder, Rpc, Sink, service, wait_all, wait_any};
use amcell::sim::{Faults, Network};
use amcell::{Endpoint, Peer, State};

use crate::rig::{PATIENCE, Rig, Server, builder, idle, millis, on_every_rig, seeds};

service! {
    trait Mill for MillClient {
        fn echo(bytes: Vec<u8>) -> Vec<u8>;
        /// Takes this many milliseconds.
        fn work(time: u64) -> Option<Duration>;
        /// Is answered with this many bytes, when the test says.
        deferred park(bytes: usize) -> Vec<u8>;
        deferred soon(number: u64) -> u64;
        /// Each item takes `time` milliseconds to make.
        stream items(count: u64, bytes: usize, time: u64) -> (u64, Vec<u8>);
        stream spiteful() -> u64;
    }
}

struct Works {
    network: Option<Arc<Network>>,
    parked: Vec<(usize, Responder<Vec<u8>>)>,
    /// How many procedures have run, and items have been made.
    made: Arc<AtomicU64>,
}

fn pause(network: &Option<Arc<Network>>, time: u64) {
    match network {
        _ if time == 0 => {}
        Some(network) => network.sleep(millis(time)).unwrap(),
        None => std::thread::sleep(millis(time)),
    }
}

impl Mill for Works {
    fn echo(&mut self, _: &mut Caller, bytes: Vec<u8>) -> Vec<u8> {
        bytes
    }

    fn work(&mut self, caller: &mut Caller, time: u64) -> Option<Duration> {
        self.made.fetch_add(1, SeqCst);
        let left = caller.time_left();
        pause(&self.network, time);
        left
    }

    fn park(&mut self, _: &mut Caller, bytes: usize, responder: Responder<Vec<u8>>) {
        self.parked.push((bytes, responder));
    }

    fn soon(&mut self, _: &mut Caller, number: u64, responder: Responder<u64>) {
        responder.respond(number);
    }

    fn items(
        &mut self,
        _: &mut Caller,
        count: u64,
        bytes: usize,
        time: u64,
        sink: Sink<(u64, Vec<u8>)>,
    ) {
        let (network, made) = (self.network.clone(), Arc::clone(&self.made));
        sink.feed((0..count).map(move |index| {
            pause(&network, time);
            made.fetch_add(1, SeqCst);
            (index, vec![7; bytes])
        }));
    }

    fn spiteful(&mut self, _: &mut Caller, sink: Sink<u64>) {
        struct Spite(u64);
        impl Drop for Spite {
            fn drop(&mut self) {
                std::panic::resume_unwind(Box::new(()));
            }
        }
        let spite = Spite(1);
        sink.feed((0..3).map(move |_| [&spite][0].0));
    }
}

impl Works {
    fn release(&mut self) {
        self.parked.drain(..).for_each(|(bytes, responder)| responder.respond(vec![1; bytes]));
    }
}

fn mill(rig: &Rig) -> (Endpoint, Rpc, State<Works>) {
    let network = if let Rig::Simulated(network) = rig { Some(Arc::clone(network)) } else { None };
    let mut builder = builder();
    let works = Works { network, parked: Vec::new(), made: Arc::default() }.serve(&mut builder);
    let rpc = Rpc::install(&mut builder);
    (rig.bind(builder), rpc, works)
}

fn served(rig: &Rig) -> (Server, Arc<AtomicU64>) {
    let (endpoint, _, works) = mill(rig);
    let made = Arc::clone(&endpoint[works].made);
    (rig.serve(endpoint), made)
}

fn connect(rig: &Rig, address: std::net::SocketAddr) -> (Endpoint, MillClient, Peer) {
    let (mut endpoint, rpc, _) = mill(rig);
    let peer = endpoint.connect(address).unwrap();
    (endpoint, MillClient::new(rpc, peer), peer)
}

#[test]
fn no_answer_is_lost_at_a_clean_close() {
    let close = |rig: &Rig, count: usize, polls: bool| {
        let (mut server, _, works) = mill(rig);
        let address = server.local_addr();
        let server = rig.spawn(move || {
            server.poll_until(|server| server[works].parked.len() == count).unwrap();
            server[works].release();
            (0..u8::from(polls)).for_each(|_| _ = server.poll().unwrap());
            server.close_all().unwrap();
        });
        let (mut endpoint, mill, _) = connect(rig, address);
        let tickets =
            Vec::from_iter((0..count).map(|_| mill.park(4000).start(&mut endpoint).unwrap()));
        assert!(wait_all(&mut endpoint, tickets).into_iter().all(|it| it.unwrap().len() == 4000));
        endpoint.close_all().unwrap();
        server();
    };
    on_every_rig(|rig| {
        [(1, false), (1000, true)].into_iter().for_each(|(n, polls)| close(rig, n, polls))
    });
    for seed in seeds(0..20) {
        close(&Rig::simulated(seed, Faults::hostile()), 30, false);
    }
}

#[test]
fn a_caller_that_closes_still_gets_the_answers_that_were_ready() {
    on_every_rig(|rig| {
        let (server, _) = served(rig);
        let (mut endpoint, mill, peer) = connect(rig, server.address);
        let tickets = Vec::from_iter((0..2000).map(|n| mill.soon(n).start(&mut endpoint).unwrap()));
        endpoint.close(peer).unwrap();
        assert!(wait_all(&mut endpoint, tickets).into_iter().map(Result::unwrap).eq(0..2000));
    });
}

#[test]
fn a_draining_server_refuses_new_calls_and_finishes_the_rest() {
    for is_answered in [true, false] {
        let rig = Rig::simulated(3, Faults::hostile());
        let (mut server, rpc, works) = mill(&rig);
        let (address, network) = (server.local_addr(), Arc::clone(rig.network()));
        let server = rig.spawn(move || {
            server.poll_until(|server| server[works].parked.len() == 1).unwrap();
            let (_, responder) = server[works].parked.remove(0);
            let clock = Arc::clone(&network);
            let worker = network.spawn(move || {
                clock.sleep(millis(if is_answered { 5000 } else { 20_000 })).unwrap();
                responder.respond(vec![1]);
            });
            let drained = rpc.drain(&mut server, millis(10_000));
            worker.join();
            drained
        });
        let (mut endpoint, mill, _) = connect(&rig, address);
        let parked = mill.park(1).start(&mut endpoint).unwrap();
        idle(&mut endpoint, millis(2000));
        let refused = mill.work(0).call(&mut endpoint).unwrap_err();
        assert!(matches!(refused, Error::Draining) && refused.is_safe_to_retry());
        match (is_answered, parked.wait(&mut endpoint), endpoint.close_all(), server()) {
            (true, Ok(_), Ok(()), Ok(())) => {}
            (false, Err(Error::Failed { .. }), Ok(()), Err(Error::NotDrained { calls: 1, .. })) => {
            }
            other => panic!("{other:?}"),
        }
    }
}

#[test]
fn a_stream_of_long_items_makes_no_call_busy() {
    let rig = Rig::perfect();
    let (server, _) = served(&rig);
    let (mut endpoint, mill, _) = connect(&rig, server.address);
    let mut stream = mill.items(u64::MAX, 256 << 10, 0).start(&mut endpoint).unwrap();
    stream.next(&mut endpoint).unwrap();
    let tickets = Vec::from_iter((0..300).map(|n| mill.soon(n).start(&mut endpoint).unwrap()));
    assert!(wait_all(&mut endpoint, tickets).into_iter().map(Result::unwrap).eq(0..300));
}

#[test]
fn unsent_answers_make_calls_busy_only_at_the_limit_of_bytes() {
    let rig = Rig::perfect();
    let (mut server, rpc, works) = mill(&rig);
    rpc.set_max_pending_bytes(&mut server, 1 << 20).unwrap();
    let (mut endpoint, mill, _) = connect(&rig, server.local_addr());
    for (bytes, is_busy) in [(100, false), (1 << 20, true), (100, false)] {
        let parked =
            Vec::from_iter((0..40).map(|_| mill.park(bytes).start(&mut endpoint).unwrap()));
        endpoint.flush();
        server.poll_until(|server| server[works].parked.len() == 40).unwrap();
        server[works].release();
        let late = mill.soon(1).start(&mut endpoint).unwrap();
        endpoint.flush();
        idle(&mut server, millis(100));
        let serving = rig.serve(server);
        assert_eq!(matches!(late.wait(&mut endpoint), Err(Error::Busy)), is_busy);
        assert!(wait_all(&mut endpoint, parked).iter().all(Result::is_ok));
        server = serving.stop();
    }
}

#[test]
fn an_unread_stream_stops_at_its_credit_in_items_or_bytes() {
    for (bytes, ahead) in [(8 << 20, 1), (300 << 10, 4), (10, 64)] {
        let rig = Rig::perfect();
        let (server, made) = served(&rig);
        let (mut endpoint, mill, _) = connect(&rig, server.address);
        let mut stream = mill.items(3 * ahead, bytes, 0).start(&mut endpoint).unwrap();
        idle(&mut endpoint, millis(5000));
        assert_eq!(made.load(SeqCst), ahead);
        let indexes = std::iter::from_fn(|| stream.next(&mut endpoint).unwrap()).map(|it| it.0);
        assert!(indexes.eq(0..3 * ahead));
    }
}

#[test]
fn an_item_that_is_slow_to_make_is_sent_when_it_is_made() {
    let rig = Rig::perfect();
    let (server, _) = served(&rig);
    let (mut endpoint, mill, _) = connect(&rig, server.address);
    let (start, mut stream) =
        (endpoint.now(), mill.items(100, 1, 50).start(&mut endpoint).unwrap());
    for count in 1..=3 {
        stream.next(&mut endpoint).unwrap();
        assert!(endpoint.now() - start < millis(50 * count + 10), "{:?}", endpoint.now() - start);
    }
}

#[test]
fn an_iterator_that_panics_when_dropped_costs_no_other_answer() {
    let rig = Rig::perfect();
    let (server, _) = served(&rig);
    let (mut endpoint, mill, _) = connect(&rig, server.address);
    mill.spiteful().timeout(millis(1)).start(&mut endpoint).map(drop).unwrap();
    let mut stream = mill.spiteful().start(&mut endpoint).unwrap();
    let tickets = Vec::from_iter((0..50).map(|n| mill.soon(n).start(&mut endpoint).unwrap()));
    assert!(wait_all(&mut endpoint, tickets).into_iter().map(Result::unwrap).eq(0..50));
    assert_eq!(std::iter::from_fn(|| stream.next(&mut endpoint).unwrap()).count(), 3);
}

#[test]
fn expired_calls_are_not_started_and_time_left_counts_queueing() {
    let rig = Rig::perfect();
    let (server, made) = served(&rig);
    let (mut endpoint, mill, _) = connect(&rig, server.address);
    let (start, call) = (endpoint.now(), mill.work(50).timeout(millis(190)));
    let tickets = Vec::from_iter((0..100).map(|_| call.start(&mut endpoint).unwrap()));
    let results = wait_all(&mut endpoint, tickets);
    let left =
        Vec::from_iter(results.iter().flatten().map(|left| left.unwrap().as_millis().div_ceil(10)));
    assert_eq!(left, [19, 14, 9]);
    assert!(results[3..].iter().all(|result| matches!(result, Err(Error::TimedOut))));
    mill.echo(Vec::new()).call(&mut endpoint).unwrap();
    assert_eq!((made.load(SeqCst), (endpoint.now() - start).as_millis() / 10), (4, 20));
}

#[test]
fn a_call_that_expires_while_the_window_is_full_is_never_sent() {
    let rig = Rig::perfect();
    let (mut server, _, works) = mill(&rig);
    let (mut endpoint, mill, peer) = connect(&rig, server.local_addr());
    while endpoint.has_room(peer) {
        mill.echo(vec![0; 1000]).post_one_way(&mut endpoint).unwrap();
    }
    let (start, call) = (endpoint.now(), mill.work(0).timeout(millis(100)));
    let posted = call.post(&mut endpoint).unwrap();
    assert!(matches!(call.call(&mut endpoint), Err(Error::TimedOut)));
    assert!(matches!(posted.wait(&mut endpoint), Err(Error::TimedOut)));
    assert_eq!((endpoint.now() - start).as_millis(), 100);
    idle(&mut server, millis(100));
    idle(&mut endpoint, millis(100));
    idle(&mut server, millis(100));
    assert_eq!(server[works].made.load(SeqCst), 0);
}

#[test]
fn one_way_calls_to_a_dead_peer_do_not_stop_calls_to_a_live_one() {
    let rig = Rig::perfect();
    let ((live, _), (dying, ..)) = (served(&rig), mill(&rig));
    let (mut endpoint, rpc, _) = mill(&rig);
    let [live_mill, dead_mill] = [live.address, dying.local_addr()]
        .map(|at| MillClient::new(rpc, endpoint.connect(at).unwrap()));
    let posted = (0..20_000).take_while(|_| dead_mill.work(0).post_one_way(&mut endpoint).is_ok());
    assert!(posted.count() > 15_000);
    rig.network().kill(dying.local_addr());
    endpoint.wait().keep_returned().until(|context| context.peers().count() == 1).unwrap();
    assert_eq!(live_mill.soon(7).call(&mut endpoint).unwrap(), 7);
    assert!(crate::rig::returned(endpoint.poll()).len() > 15_000);
}

#[test]
fn wait_any_gives_each_of_many_tickets_once_and_a_shrunk_table_keeps_its_calls() {
    let rig = Rig::perfect();
    let (server, _, works) = mill(&rig);
    let server = rig.serve(server);
    let (mut endpoint, mill, _) = connect(&rig, server.address);
    let mut stragglers = Vec::new();
    for _ in 0..3 {
        let (mut numbers, mut tickets) = (Vec::from_iter(0..30_000_u32), Vec::new());
        for number in &numbers {
            tickets.push(mill.echo(number.to_be_bytes().into()).start(&mut endpoint).unwrap());
            if number % 5000 == 4999 {
                stragglers.push(mill.park(stragglers.len()).start(&mut endpoint).unwrap());
            }
        }
        while let Some((index, result)) = wait_any(&mut endpoint, &mut tickets) {
            assert_eq!(result.unwrap(), numbers.remove(index).to_be_bytes());
        }
        assert!(numbers.is_empty());
    }
    idle(&mut endpoint, millis(100));
    let mut server = server.stop();
    server[works].release();
    let _server = rig.serve(server);
    assert!(wait_all(&mut endpoint, stragglers).into_iter().map(|it| it.unwrap().len()).eq(0..18));
}

fn with_handle() -> (Server, Handle, MillClient) {
    let (server, _) = served(&Rig::Udp);
    let (endpoint, mill, _) = connect(&Rig::Udp, server.address);
    (server, Handle::spawn(endpoint).unwrap(), mill)
}

#[test]
fn calls_through_a_handle_wait_their_turn_and_run_in_order() {
    let (_server, handle, mill) = with_handle();
    let promises = Vec::from_iter((0..3000).map(|n| mill.echo(vec![n as u8; 4000]).via(&handle)));
    let mut last = mill.soon(1).via(&handle);
    while std::pin::Pin::new(&mut last).poll(&mut Context::from_waker(Waker::noop())).is_pending() {
        std::thread::yield_now();
    }
    for (n, promise) in promises.into_iter().enumerate() {
        assert_eq!(promise.wait().unwrap(), [n as u8; 4000]);
    }
}

#[test]
fn a_dropped_promise_loses_no_item() {
    let (_server, handle, mill) = with_handle();
    let (mut stream, mut indexes) = (mill.items(20, 1, 2).via(&handle).wait().unwrap(), Vec::new());
    loop {
        // This is what `select!` does to the branch that loses.
        let next = std::pin::pin!(stream.next_via(&handle));
        match next.poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(Ok(Some((index, _)))) => indexes.push(index),
            Poll::Ready(end) => break assert!(end.unwrap().is_none()),
            Poll::Pending => std::thread::sleep(millis(1)),
        }
    }
    assert!(indexes.into_iter().eq(0..20));
}

#[tokio::test]
async fn timeouts_hold_while_the_handles_thread_is_busy() {
    let (_server, handle, mill) = with_handle();
    // On a busy machine, a short timeout can pass before the stream has started.
    let start = |time| mill.items(1, 1, 0).timeout(millis(time)).via(&handle).wait().ok();
    let mut stream = [300, 3000, 30_000].into_iter().find_map(start).unwrap();
    let (release, released) = std::sync::mpsc::channel::<()>();
    let busy = handle.run(move |_| released.recv_timeout(PATIENCE).is_ok());
    let call = mill.work(0).timeout(millis(20));
    assert!(matches!(call.clone().via(&handle).await, Err(Error::TimedOut)));
    assert!(matches!(call.via(&handle).wait(), Err(Error::TimedOut)));
    let late = mill.items(1, 1, 0).timeout(millis(20)).via(&handle).await;
    assert!(matches!(late, Err(Error::TimedOut)));
    while let Ok(Some(_)) = stream.next_via(&handle).await {}
    release.send(()).unwrap();
    assert!(busy.await.unwrap());
}

#[test]
fn a_promise_is_cancelled_though_the_handles_queue_is_full() {
    let (_server, handle, mill) = with_handle();
    let sent = || handle.run(|endpoint| endpoint.requests_sent()).wait().unwrap();
    let (before, (release, released)) = (sent(), std::sync::mpsc::channel::<()>());
    let (enter, entered) = std::sync::mpsc::channel();
    let busy =
        handle.run(move |_| enter.send(()).is_ok() && released.recv_timeout(PATIENCE).is_ok());
    entered.recv().unwrap();
    let call = mill.work(0).via(&handle);
    (0..70_000).for_each(|_| drop(handle.run(|_| ())));
    assert!(matches!(handle.run(|_| ()).wait(), Err(Error::Busy)));
    call.cancel();
    release.send(()).unwrap();
    assert!(busy.wait().unwrap());
    while handle.run(|_| ()).wait().is_err() {}
    assert_eq!(sent(), before + 2, "the call, and its cancellation");
}

#[test]
fn a_connection_has_one_share_for_all_its_channels_and_no_crowd_shuts_a_newcomer_out() {
    let rig = Rig::perfect();
    let (mut server, rpc, _) = mill(&rig);
    rpc.set_max_pending(&mut server, 100).unwrap();
    let server = rig.serve(server);
    // Returns the endpoint, and how many of its calls the server has taken.
    let fill = |channels: usize| {
        let (mut endpoint, rpc, _) = mill(&rig);
        let peer = endpoint.connect(server.address).unwrap();
        let mut tickets = Vec::new();
        for _ in 0..channels {
            let mill = MillClient::new(rpc, endpoint.open_channel(peer).unwrap());
            tickets.extend((0..100).map(|_| mill.park(0).start(&mut endpoint).unwrap()));
        }
        idle(&mut endpoint, millis(10));
        let taken = tickets.iter().filter(|ticket| !ticket.is_ready(&endpoint)).count();
        (endpoint, taken)
    };
    let greedy = fill(16);
    assert_eq!(greedy.1, 100);
    let crowd = Vec::from_iter((0..60).map(|_| fill(1)));
    let taken = Vec::from_iter(crowd.iter().map(|(_, taken)| *taken));
    assert!(!taken.contains(&0) && taken.iter().sum::<usize>() < 1700, "{taken:?}");
}

#[test]
fn a_client_with_one_call_at_a_time_is_never_busy_while_others_hold_all_the_bytes() {
    let rig = Rig::perfect();
    let (mut server, rpc, works) = mill(&rig);
    rpc.set_max_pending_bytes(&mut server, 4 << 20).unwrap();
    let (address, gauge) = (server.local_addr(), rpc.gauge(&server));
    let _server = rig.spawn(move || {
        server.poll_until(|server| {
            server[works].release();
            false
        })
    });
    let stopped = Vec::from_iter((0..6).map(|_| {
        let (mut endpoint, mill, _) = connect(&rig, address);
        let ticket = mill.park(4 << 20).start(&mut endpoint).unwrap();
        endpoint.flush();
        (endpoint, ticket)
    }));
    let (mut endpoint, mill, _) = connect(&rig, address);
    idle(&mut endpoint, millis(100));
    assert!(gauge()[1] > 16 << 20);
    for _ in 0..5 {
        assert_eq!(mill.park(2 << 20).call(&mut endpoint).unwrap().len(), 2 << 20);
    }
    drop(stopped);
}
