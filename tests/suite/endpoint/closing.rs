//! Ending connections on purpose.

use std::sync::Arc;
use std::time::Duration;

use amcell::sim::{Faults, Network};
use amcell::{Builder, Cause, Endpoint, Error, Event, Outcome, Peer, RequestId};

use crate::rig::{
    ECHO, ECHOED, NOTE, PATIENCE, Rig, idle, logging, millis, on_every_rig, returned, seeds,
};

#[test]
fn a_close_delivers_what_both_sides_sent() {
    for seed in seeds(0..100) {
        let rig = Rig::simulated(seed, Faults::hostile().loss(0.3));
        let ((server, server_log), (client, log)) = (logging(), logging());
        let (server, mut client, peer) = rig.pair(server, client);
        client.request(peer, ECHO, b"first").unwrap();
        client.wait_handled(peer).unwrap();
        let mut server = server.stop();
        let back = server.peers().next().unwrap();
        for number in 0..200 {
            server.post(back, NOTE, number).unwrap();
            client.post(peer, NOTE, number).unwrap();
        }
        server.flush();
        let server = rig.spawn(move || {
            server.wait_closed(back).unwrap();
            server
        });
        client.close(peer).unwrap();
        let server = server();
        for log in [&client[log], &server[server_log]] {
            assert_eq!((&log.notes, log.causes()), (&Vec::from_iter(0..200), vec![Cause::Closed]));
        }
        assert!(matches!(
            client.request(peer, NOTE, 0),
            Err(Error::Disconnected { cause: Cause::Closed, .. })
        ));
    }
}

#[test]
fn a_close_ends_on_both_sides_wherever_the_network_falls_silent() {
    for datagrams in 0..8 {
        let rig = Rig::perfect();
        let [(mut server, server_log), (mut client, _)] = [logging(), logging()];
        server.peer_timeout(Some(millis(20_000)));
        client.peer_timeout(None);
        let (server, mut client, peer) = rig.pair(server, client);
        idle(&mut client, millis(1));
        let mut passed = 0..;
        rig.network().set_filter(move |_, _, _| passed.next() < Some(datagrams));
        client.request(peer, ECHO, b"last").unwrap();
        let outcome = client.close(peer);
        assert!(rig.network().elapsed() < millis(10_100));
        assert_eq!(outcome.is_ok(), datagrams >= 3, "{datagrams}: {outcome:?}");
        rig.network().sleep(millis(21_000)).unwrap();
        assert_eq!(server.stop()[server_log].causes().len(), 1);
    }
}

#[test]
fn dropping_an_endpoint_still_delivers() {
    on_every_rig(|rig| {
        let (builder, log) = logging();
        let (server, mut client, peer) = rig.pair(builder, logging().0);
        (0..1000).try_for_each(|number| client.batch(peer, NOTE, number)).unwrap();
        drop(client);
        let mut server = server.stop();
        server.poll_until(|server| !server[log].causes().is_empty()).unwrap();
        assert_eq!(server[log].notes, Vec::from_iter(0..1000));
    });
}

#[test]
fn a_drop_waits_for_a_slow_path_and_not_for_a_silent_peer() {
    for is_silent in [false, true] {
        let rig = Rig::simulated(1, Faults::none().bottleneck(1_000_000, 30_000));
        let (builder, log) = logging();
        let (server, mut client, peer) = rig.pair(builder, logging().0);
        rig.network().set_isolated(server.address, is_silent);
        (0..10_000).try_for_each(|number| client.post(peer, NOTE, number)).unwrap();
        let before = rig.network().elapsed();
        drop(client);
        let taken = rig.network().elapsed() - before;
        if is_silent {
            assert!(taken < millis(1100), "{taken:?}");
        } else {
            assert!(taken > millis(4000), "{taken:?}");
            let mut server = server.stop();
            server.poll_until(|server| !server[log].causes().is_empty()).unwrap();
            assert_eq!(server[log].notes, Vec::from_iter(0..10_000));
        }
    }
}

#[test]
fn a_disconnect_says_which_requests_will_never_run() {
    let rig = Rig::perfect();
    let (builder, log) = logging();
    let (server, mut client, peer) = rig.pair(builder, logging().0);
    idle(&mut client, millis(1));
    let mut server = server.stop();
    client.request(peer, NOTE, 1).unwrap();
    idle(&mut client, millis(100));
    let back = server.peers().next().unwrap();
    server.disconnect(back);
    assert_eq!(returned(client.wait_handled(peer))[0].outcome(), Outcome::NotRun);
    idle(&mut server, millis(1));
    assert_eq!((server[log].notes.len(), server[log].causes()), (0, vec![Cause::Closed]));
}

/// Lone messages skip the queues, so the keeper may find one in its handler at any point.
#[test]
fn lone_requests_with_slow_handlers_end_confirmed_or_returned_however_the_connection_ends() {
    const STEP: RequestId<u64> = RequestId::named("step");
    let addresses = ["10.0.0.1:1", "10.0.0.2:1"];
    for seed in seeds(0..60) {
        let faults = if seed % 2 == 0 { Faults::hostile() } else { Faults::none() };
        let network = Arc::new(Network::new(seed, faults));
        let sides = [0, 1].map(|side| {
            let ((mut builder, log), clock) = (logging(), Arc::downgrade(&network));
            builder.on_request_with(STEP, log, move |log, request, n| {
                log.notes.push(n);
                if (n + seed) % 5 == 0 {
                    clock.upgrade().unwrap().sleep(millis(70)).unwrap();
                }
                request.reply(ECHOED, &[n as u8]);
            });
            let back = builder.state(Vec::new());
            builder.on_returned_with(back, |back, _, request| back.push(request));
            let mut endpoint = builder.bind_simulated(&network, addresses[side]).unwrap();
            network.spawn(move || {
                let mut rng = fastrand::Rng::with_seed(2 * seed + side as u64);
                let (peer, mut sent) = (endpoint.start_connect(addresses[1 - side]).unwrap(), 0);
                while rng.u8(..30) > 0 && endpoint.request(peer, STEP, sent).is_ok() {
                    sent += 1;
                    let _ = endpoint.wait().on(peer).timeout(millis(rng.u64(..80))).until_handled();
                }
                if rng.bool() {
                    endpoint.disconnect(peer)
                } else {
                    _ = endpoint.close(peer)
                }
                endpoint.wait().on(peer).until(|_| false).unwrap_err();
                (sent, std::mem::take(&mut endpoint[log]), std::mem::take(&mut endpoint[back]))
            })
        });
        let [a, b] = sides.map(|side| side.join());
        for ((sent, log, back), (_, theirs, _)) in [(&a, &b), (&b, &a)] {
            let ran = theirs.notes.len() as u64;
            assert!(theirs.notes.iter().copied().eq(0..ran), "seed {seed}");
            let confirmed = log.echoes.iter().map(|echo| u64::from(echo[0]));
            let settled = confirmed.chain(back.iter().filter_map(|request| request.args(STEP)));
            assert!(settled.eq(0..*sent), "seed {seed}");
            let mut not_run = back.iter().filter(|request| request.outcome() == Outcome::NotRun);
            assert!(not_run.all(|request| request.args(STEP) >= Some(ran)), "seed {seed}");
        }
    }
}

/// A server that waits for its one client to close, and a client that has posted it 50,000 notes.
/// The result has what `wait_closed` gave, and how many notes ran.
fn posted_to_a_waiting_server(
    rig: &Rig,
    client: Builder,
) -> (Endpoint, Peer, impl FnOnce() -> (amcell::Result<()>, usize)) {
    let (builder, log) = logging();
    let (server, mut client, peer) = rig.pair(builder, client);
    idle(&mut client, millis(1));
    let mut server = server.stop();
    let back = server.peers().next().unwrap();
    (0..50_000).try_for_each(|number| client.post(peer, NOTE, number)).unwrap();
    (client, peer, rig.spawn(move || (server.wait_closed(back), server[log].notes.len())))
}

/// Runs `action` on the network as another program, after `time`.
fn after(network: &Arc<Network>, time: Duration, action: impl FnOnce(&Network) + Send + 'static) {
    let shared = Arc::clone(network);
    network.spawn(move || {
        shared.sleep(time).unwrap();
        action(&shared);
    });
}

#[test]
fn a_peer_that_is_killed_while_it_closes_has_not_closed() {
    let rig = Rig::perfect();
    let (mut client, peer, server) = posted_to_a_waiting_server(&rig, logging().0);
    let address = client.local_addr();
    after(rig.network(), Duration::from_micros(100), move |network| network.kill(address));
    // To the killed endpoint, its socket has broken.
    assert!(matches!(client.close(peer), Err(Error::Io(_))));
    let (outcome, ran) = server();
    assert!(ran < 50_000, "the test came too late");
    assert!(
        matches!(outcome, Err(Error::Disconnected { cause: Cause::PortClosed, .. })),
        "{outcome:?}"
    );
}

#[test]
fn a_socket_that_breaks_during_a_close_is_its_error() {
    for closes_all in [false, true] {
        let rig = Rig::perfect();
        let (_server, mut client, peer) = rig.pair(logging().0, logging().0);
        rig.network().kill(client.local_addr());
        let outcome = if closes_all { client.close_all() } else { client.close(peer) };
        assert!(matches!(outcome, Err(Error::Io(_))), "{outcome:?}");
    }
}

#[test]
fn a_close_outlasts_an_outage_that_is_within_the_timeouts() {
    for micros in [0, 15, 100, 300] {
        let rig = Rig::perfect();
        let (mut client, peer, server) = posted_to_a_waiting_server(&rig, logging().0);
        let address = client.local_addr();
        after(rig.network(), Duration::from_micros(micros), move |network| {
            network.set_isolated(address, true);
            network.sleep(millis(3000)).unwrap();
            network.set_isolated(address, false);
        });
        client.close(peer).unwrap();
        assert!(matches!(server(), (Ok(()), 50_000)) && rig.network().elapsed() > millis(3000));
    }
}

#[test]
fn a_close_fails_if_the_peer_is_killed_with_requests_of_its_own_still_to_come() {
    for micros in [0, 15, 100] {
        let rig = Rig::perfect();
        let (server, mut client, peer) = rig.pair(logging().0, logging().0);
        idle(&mut client, millis(1));
        let mut server = server.stop();
        let (back, address) = (server.peers().next().unwrap(), server.local_addr());
        (0..50_000).try_for_each(|number| server.post(back, NOTE, number)).unwrap();
        let _server = rig.serve(server);
        idle(&mut client, Duration::from_micros(50));
        after(rig.network(), Duration::from_micros(micros), move |network| network.kill(address));
        let outcome = client.close(peer);
        assert!(
            matches!(outcome, Err(Error::Disconnected { cause: Cause::PortClosed, .. })),
            "{outcome:?}"
        );
    }
}

#[test]
fn a_peer_that_gives_up_with_requests_unsent_has_not_closed_either() {
    let ways: [fn(Endpoint, Peer); 3] = [
        |mut client, peer| drop(returned(client.close(peer))),
        |mut client, peer| client.disconnect(peer),
        |client, _| drop(client),
    ];
    for leave in ways {
        // On this path 50,000 requests take longer than a close or a drop waits.
        let (rig, (mut client, _)) = (Rig::perfect(), logging());
        client.close_timeout(millis(500));
        let (client, peer, server) = posted_to_a_waiting_server(&rig, client);
        rig.network().set_faults(Faults::none().latency(millis(100)));
        leave(client, peer);
        let (outcome, ran) = server();
        assert!(ran < 50_000, "the path is too fast for the test");
        assert!(
            matches!(outcome, Err(Error::Disconnected { cause: Cause::Abandoned, .. })),
            "{outcome:?}"
        );
    }
}

#[test]
fn a_close_fails_even_if_a_handler_has_taken_the_requests_that_were_lost() {
    let (rig, (mut client, _)) = (Rig::perfect(), logging());
    client.on_returned(|_, _| {});
    let (server, mut client, peer) = rig.pair(logging().0, client);
    idle(&mut client, millis(1));
    let mut server = server.stop();
    client.request(peer, NOTE, 1).unwrap();
    let back = server.peers().next().unwrap();
    server.disconnect(back);
    assert!(matches!(client.close(peer), Err(Error::Disconnected { cause: Cause::Closed, .. })));
}

#[test]
fn how_each_of_thousands_of_peers_has_left_is_still_known() {
    // They are all there at once, or each comes after the last has gone.
    for at_once in [3000, 1] {
        let rig = Rig::perfect();
        let (builder, log) = logging();
        let server = rig.serve(rig.bind(builder));
        for first in (0..3000).step_by(at_once) {
            let mut clients = Vec::from_iter((0..at_once).map(|_| rig.bind(logging().0)));
            let peers = Vec::from_iter(
                clients.iter_mut().map(|client| client.connect(server.address).unwrap()),
            );
            for ((mut client, peer), number) in clients.into_iter().zip(peers).zip(first..) {
                client.request(peer, NOTE, 0).unwrap();
                client.wait_handled(peer).unwrap();
                if number % 2 == 0 {
                    client.close(peer).unwrap()
                } else {
                    rig.network().kill(client.local_addr())
                }
            }
        }
        rig.network().sleep(PATIENCE).unwrap();
        let mut server = server.stop();
        let connected =
            |event: &Event| if let Event::Connected(peer) = event { Some(*peer) } else { None };
        let peers = Vec::from_iter(server[log].events.iter().filter_map(connected));
        let closed = peers.into_iter().map(|peer| match server.wait_closed(peer) {
            Err(Error::Disconnected { cause: Cause::PortClosed | Cause::Restarted, .. }) => false,
            outcome => outcome.is_ok() || panic!("{outcome:?}"),
        });
        assert!(closed.eq((0..3000).map(|number| number % 2 == 0)));
    }
}
