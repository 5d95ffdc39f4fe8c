//! Ending connections on purpose.

use amcell::sim::Faults;
use amcell::{Cause, Error, Outcome};

use crate::rig::{ECHO, NOTE, Rig, idle, logging, millis, on_every_rig, returned};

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
