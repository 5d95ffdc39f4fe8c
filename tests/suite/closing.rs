//! Ending connections on purpose.

use std::sync::Arc;

use amcell::sim::{Faults, Network};
use amcell::{Cause, Error, Outcome, RequestId};

use crate::rig::{ECHO, ECHOED, NOTE, Rig, idle, logging, millis, on_every_rig, returned};

#[test]
fn a_close_delivers_what_both_sides_sent() {
    for seed in 0..100 {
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
    for seed in 0..60 {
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
