//! Dead peers are reported, and busy ones are not.

use std::collections::HashSet;
use std::time::Duration;

use amcell::sim::Faults;
use amcell::{Cause, Endpoint, Error, Event, Failure, Outcome, RequestId};

use crate::rig::{
    ECHO, NOTE, PATIENCE, Rig, connect_failure, idle, logging, millis, returned, seeds,
};

#[test]
fn a_killed_peer_returns_each_unconfirmed_request_within_a_second() {
    let rig = Rig::perfect();
    let (builder, log) = logging();
    let (server, mut client, peer) = rig.pair(logging().0, builder);
    rig.network().kill(server.address);
    (0..1000).try_for_each(|number| client.batch(peer, NOTE, number)).unwrap();
    let requests = returned(client.poll_until(|_| false));
    assert!(rig.network().elapsed() < millis(1000));
    assert_eq!(
        Vec::from_iter(requests.iter().filter_map(|request| request.args(NOTE))),
        Vec::from_iter(0..1000)
    );
    assert_eq!(requests[0].failure(), Failure::Disconnected(Cause::PortClosed));
    assert_eq!(
        [requests[0].outcome(), requests[999].outcome()],
        [Outcome::MayHaveRun, Outcome::NotRun]
    );
    assert_eq!(client[log].causes(), [Cause::PortClosed]);
    assert!(matches!(client.wait().on(peer).until(|_| false), Err(Error::Disconnected { .. })));
    assert!(matches!(client.wait_handled(peer), Err(Error::Disconnected { .. })));
}

#[test]
fn silence_ends_a_connection_at_the_timeout_or_never() {
    for timeout in [Some(Duration::from_secs(30)), Some(millis(500)), None] {
        let rig = Rig::perfect();
        let [(mut server, _), (mut client, log)] = [logging(), logging()];
        server.peer_timeout(None);
        client.peer_timeout(timeout);
        let (server, mut client, peer) = rig.pair(server, client);
        rig.network().set_isolated(server.address, true);
        let outcome = client.wait().on(peer).timeout(Duration::from_secs(600)).until(|_| false);
        if let Some(timeout) = timeout {
            assert!(matches!(outcome, Err(Error::Disconnected { cause: Cause::Silent, .. })));
            assert!((timeout..timeout * 11 / 10).contains(&rig.network().elapsed()));
        } else {
            rig.network().set_isolated(server.address, false);
            client.request(peer, ECHO, b"still there").unwrap();
            client.wait_handled(peer).unwrap();
            assert_eq!(client[log].echoes.len(), 1);
        }
    }
}

#[test]
fn a_peer_that_computes_for_minutes_is_neither_dead_nor_flooded() {
    let rig = Rig::perfect();
    let (builder, log) = logging();
    let (mut busy, mut client) = (rig.bind(builder), rig.bind(logging().0));
    let peer = client.connect(busy.local_addr()).unwrap();
    client.post(peer, ECHO, &vec![0; 1 << 20]).unwrap();
    client.post(peer, NOTE, 1).unwrap();
    idle(&mut client, Duration::from_secs(300));
    let counters = client.counters();
    assert!(counters.probes_sent < 700 && counters.cells_retransmitted == 0, "{counters:?}");
    assert!(busy[log].events.is_empty(), "no handler runs outside a poll");
    let client = rig.serve(client);
    busy.poll_until(|busy| busy[log].notes == [1]).unwrap();
    drop(client);
}

#[test]
fn a_handler_may_run_longer_than_the_timeout() {
    const SLOW: RequestId<()> = RequestId::named("slow");
    let [mut server, mut client] = [(); 2].map(|()| Endpoint::builder());
    server
        .peer_timeout(Some(millis(1000)))
        .on_request(SLOW, |_, ()| std::thread::sleep(millis(2500)));
    client.peer_timeout(Some(millis(1000)));
    let (_server, mut client, peer) = Rig::Udp.pair(server, client);
    client.request(peer, SLOW, ()).unwrap();
    client.wait_handled(peer).unwrap();
    assert_eq!(client.counters().cells_retransmitted, 0);
}

#[test]
fn a_restarted_server_gets_nothing_that_was_meant_for_the_old_one() {
    let rig = Rig::perfect();
    let (server, mut client, old) = rig.pair(logging().0, logging().0);
    rig.network().kill(server.address);
    let (mut builder, log) = logging();
    let server = rig.serve(builder.bind_simulated(rig.network(), server.address).unwrap());
    client.request(old, NOTE, 1).unwrap();
    assert_eq!(
        returned(client.wait_handled(old))[0].failure(),
        Failure::Disconnected(Cause::Restarted)
    );
    let new = client.connect(server.address).unwrap();
    assert_ne!(new, old);
    client.request(new, NOTE, 2).unwrap();
    client.wait_handled(new).unwrap();
    assert_eq!(server.stop()[log].notes, [2]);
}

#[test]
fn a_server_sees_the_old_client_go_before_its_successor_comes_and_forgets_both() {
    let rig = Rig::perfect();
    let (builder, log) = logging();
    let (server, mut client, _) = rig.pair(builder, logging().0);
    for _ in 0..2 {
        idle(&mut client, millis(1));
        let address = client.local_addr();
        rig.network().kill(address);
        client = logging().0.bind_simulated(rig.network(), address).unwrap();
        client.connect(server.address).unwrap();
    }
    idle(&mut client, millis(1));
    rig.network().set_isolated(client.local_addr(), true);
    rig.network().sleep(PATIENCE).unwrap();
    let server = server.stop();
    assert_eq!(server[log].causes(), [Cause::Restarted, Cause::Restarted, Cause::Silent]);
    assert!(
        server[log]
            .events
            .chunks(2)
            .all(|pair| matches!(pair, [Event::Connected(a), Event::Disconnected(b, _)] if a == b))
    );
    assert_eq!(server.peers().count(), 0);
}

#[test]
fn an_absent_peer_delays_no_other() {
    let rig = Rig::perfect();
    let (absent, mut client, to_absent) = rig.pair(logging().0, logging().0);
    let healthy = rig.serve(rig.bind(logging().0));
    let to_healthy = client.connect(healthy.address).unwrap();
    rig.network().set_isolated(absent.address, true);
    while client.post(to_absent, NOTE, 0).is_ok() {}
    let before = rig.network().elapsed();
    for _ in 0..1000 {
        client.request(to_healthy, ECHO, b"x").unwrap();
        client.wait_handled(to_healthy).unwrap();
    }
    assert_eq!(rig.network().elapsed() - before, millis(20));
}

#[test]
fn connecting_to_nothing_fails_with_the_reason() {
    let rig = Rig::perfect();
    let mut client = rig.bind(logging().0);
    assert_eq!(connect_failure(client.connect("10.0.0.9:1")), Cause::PortClosed);
    rig.network().set_faults(Faults::none().loss(1.0));
    assert_eq!(connect_failure(client.connect("10.0.0.9:1")), Cause::Silent);
}

/// Either side is killed at a random moment and restarted. The client sends again only what came
/// back as not run, so nothing may run twice, and nothing confirmed may be missing.
#[test]
fn two_hundred_random_kills_hang_nothing_and_run_nothing_twice() {
    for seed in seeds(0..200) {
        let rig = Rig::simulated(seed, Faults::hostile());
        let (network, mut rng) = (rig.network(), fastrand::Rng::with_seed(seed));
        let (builder, mut log) = logging();
        let (mut server, mut client, mut peer) = rig.pair(builder, logging().0);
        let (mut ran, mut excused) = (Vec::new(), HashSet::new());
        (0..2000).try_for_each(|number| client.batch(peer, NOTE, number)).unwrap();
        idle(&mut client, Duration::from_micros(rng.u64(..3000)));
        if rng.bool() {
            let address = server.address;
            network.kill(address);
            ran.clone_from(&server.stop()[log].notes);
            let mut fresh = logging();
            (server, log) = (rig.serve(fresh.0.bind_simulated(network, address).unwrap()), fresh.1);
            client.batch(peer, NOTE, 2000).unwrap();
            let requests = returned(client.wait_handled(peer));
            peer = client.connect(address).unwrap();
            for request in requests {
                let number = request.args(NOTE).unwrap();
                if request.outcome() == Outcome::NotRun {
                    client.batch(peer, NOTE, number).unwrap();
                } else {
                    excused.insert(number);
                }
            }
        } else {
            excused.extend(2000 - client.unconfirmed(peer) as u64..2000);
            let address = client.local_addr();
            network.kill(address);
            client = logging().0.bind_simulated(network, address).unwrap();
            peer = client.connect(server.address).unwrap();
            client.batch(peer, NOTE, 2000).unwrap();
        }
        client.wait_handled(peer).unwrap();
        idle(&mut client, millis(100));
        ran.extend(&server.stop()[log].notes);
        assert!(
            ran.is_sorted_by(|a, b| a < b),
            "each ran once, and nothing old after anything new"
        );
        assert!(
            (0..=2000)
                .all(|number| excused.contains(&number) || ran.binary_search(&number).is_ok())
        );
    }
}

#[test]
fn a_dead_peer_is_noticed_by_an_endpoint_that_is_always_being_woken() {
    let rig = Rig::perfect();
    let (server, mut client, peer) = rig.pair(logging().0, logging().0);
    client.request(peer, ECHO, b"x").unwrap();
    client.wait_handled(peer).unwrap();
    rig.network().set_isolated(server.address, true);
    while client.check_peer(peer).is_ok() && rig.network().elapsed() < PATIENCE {
        client.waker().wake();
        client.poll().unwrap();
        rig.network().sleep(millis(5)).unwrap();
    }
    assert!(matches!(
        client.check_peer(peer),
        Err(Error::Disconnected { cause: Cause::Silent, .. })
    ));
}

#[test]
fn another_event_loop_is_not_told_to_sleep_on_returned_requests() {
    let rig = Rig::perfect();
    let (_server, mut client, peer) = rig.pair(Endpoint::builder(), Endpoint::builder());
    client.request(peer, NOTE, 0).unwrap();
    client.wait().keep_returned().timeout(millis(10)).until(|_| false).unwrap_err();
    assert_eq!(client.prepare_to_sleep().unwrap(), Some(Duration::ZERO));
}

#[test]
fn a_straggler_does_not_revive_an_earlier_connection() {
    let rig = Rig::perfect();
    let (builder, log) = logging();
    let (server, mut client) = (rig.serve(rig.bind(builder)), rig.bind(logging().0));
    let (hold, held) = std::sync::mpsc::channel();
    rig.network()
        .set_filter(move |_, _, bytes| bytes.len() == 53 || hold.send(bytes.to_vec()).is_err());
    let old = client.connect(server.address).unwrap();
    client.request(old, NOTE, 1).unwrap();
    let stragglers: Vec<_> = held.try_iter().collect();
    client.disconnect(old);
    drop(held);
    let new = client.connect(server.address).unwrap();
    client.wait().keep_returned().timeout(millis(1)).until(|_| false).unwrap_err();
    stragglers
        .iter()
        .for_each(|bytes| rig.network().inject(client.local_addr(), server.address, bytes));
    client.request(new, NOTE, 2).unwrap();
    client.wait_handled(new).unwrap();
    assert_eq!(server.stop()[log].notes, [2]);
}
