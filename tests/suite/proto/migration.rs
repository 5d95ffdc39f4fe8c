//! Peers whose addresses change, and those who only pretend that they have.

use std::net::SocketAddr;

use amcell::sim::Faults;

use crate::modes::Mode;
use crate::proto::hostile::reseal;
use crate::proto::throughput::path;
use crate::rig::{ECHO, NOTE, Rig, idle, logging, millis, seeds};

const ELSEWHERE: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::new(10, 9, 9, 9)), 9);

#[test]
fn nothing_is_lost_through_changes_of_port_and_address() {
    for seed in seeds(90..150) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let faults = [Faults::hostile(), path(10, 20).loss(0.01), path(100, 20)][seed as usize % 3];
        let (rig, mode) = (Rig::simulated(seed, faults), Mode::any(&mut rng));
        let ((server, theirs), (client, ours)) = (mode.logging(0), mode.logging(1));
        let (server, mut client, peer) = rig.pair(server, client);
        let (channel, mut public) = (client.open_channel(peer).unwrap(), client.local_addr());
        for round in 0..6 {
            (500 * round..500 * (round + 1))
                .try_for_each(|it| client.post(peer, NOTE, it))
                .unwrap();
            client.post(channel, ECHO, &vec![round as u8; 50_000]).unwrap();
            idle(&mut client, millis(rng.u64(..400) >> rng.u8(..8)));
            public = SocketAddr::from(([10, 1, 0, rng.u8(1..3)], 1000 + round as u16));
            rig.network().set_public_address(client.local_addr(), public);
        }
        client.request(peer, NOTE, 3000).unwrap();
        client.wait().until_handled().unwrap();
        assert!(rig.network().elapsed() < millis(10_000));
        assert!(
            client[ours].echoes.iter().zip(0..6).filter(|(it, n)| **it == [*n; 50_000]).count()
                == 6
        );
        idle(&mut client, millis(1));
        let server = server.stop();
        assert!(
            server[theirs].notes == Vec::from_iter(0..=3000) && server[theirs].causes().is_empty()
        );
        assert_eq!(
            Vec::from_iter(server.peers().map(|it| server.peer_addr(it))),
            [Some(public); 2]
        );
    }
}

#[test]
fn a_client_that_only_receives_is_followed_too_though_its_old_port_is_closed() {
    let rig = Rig::simulated(1, path(20, 20));
    let (builder, log) = Mode::Open.logging(0);
    let (_server, mut client, peer) = rig.pair(Mode::Open.logging(0).0, builder);
    client.request(peer, ECHO, &vec![0; 2 << 20]).unwrap();
    idle(&mut client, millis(300));
    rig.network().set_public_address(client.local_addr(), ELSEWHERE);
    client.wait().on(peer).timeout(millis(2000)).until_handled().unwrap();
    assert_eq!(client[log].echoes.len(), 1);
}

/// Someone who sees the client's datagrams sends copies from elsewhere, and relays what comes back.
#[test]
fn copies_that_are_raced_replayed_or_altered_redirect_nothing_and_draw_little() {
    for are_originals_late in [false, true] {
        let rig = Rig::simulated(1, Faults::none().latency(millis(1)));
        let (network, (builder, log)) = (rig.network(), Mode::Keyed.logging(0));
        let (server, mut client, peer) = rig.pair(builder, Mode::Keyed.logging(0).0);
        // Its port is open, so that no ICMP error gives it away.
        let spy = logging().0.bind_simulated(network, ELSEWHERE).unwrap();
        let (datagrams, mut sent, mut drawn, mut seen) = (rig.record(), 0, 0, Vec::new());
        for round in 0..400 {
            network.set_faults(Faults::none().latency(millis(if are_originals_late {
                3
            } else {
                1
            })));
            client.try_request(peer, ECHO, &[0; 4000]).unwrap();
            client.poll().unwrap();
            network.set_faults(Faults::none());
            for (from, to, bytes) in std::mem::take(&mut *datagrams.lock().unwrap()) {
                if to == ELSEWHERE {
                    drawn += bytes.len();
                    network.inject(server.address, client.local_addr(), &bytes);
                } else if from == client.local_addr() {
                    seen.push(bytes.clone());
                    let (old, mut altered) = (seen[round % seen.len()].clone(), bytes.clone());
                    altered[15] ^= 0x40;
                    reseal(&mut altered);
                    for copy in [bytes, old, altered] {
                        sent += copy.len();
                        network.inject(ELSEWHERE, server.address, &copy);
                    }
                }
            }
            network.sleep(millis(2)).unwrap();
        }
        client.wait_handled(peer).unwrap();
        assert!(drawn <= sent / 3 && drawn > 0, "{drawn} bytes for {sent}");
        let server = server.stop();
        assert_eq!(server.peer_addr(server.peers().next().unwrap()), Some(client.local_addr()));
        assert!(server[log].causes().is_empty());
        drop(spy);
    }
}

#[test]
fn a_peer_that_gives_a_false_address_cannot_aim_its_replies_there() {
    let rig = Rig::perfect();
    let (_server, mut client, peer) = rig.pair(Mode::Keyed.logging(0).0, Mode::Keyed.logging(0).0);
    let (network, own) = (rig.network(), client.local_addr());
    client.request(peer, ECHO, &vec![0; 1 << 20]).unwrap();
    let (sent, received) = std::sync::mpsc::channel();
    network.set_public_address(own, ELSEWHERE);
    network.set_filter(move |from, to, bytes| {
        sent.send((from, to, bytes.len())).is_ok() && to != ELSEWHERE
    });
    let _ = client.wait().keep_returned().timeout(millis(5000)).until(|_| false);
    let all = Vec::from_iter(received.try_iter());
    let total = |is_counted: fn(&&(SocketAddr, SocketAddr, usize)) -> bool| {
        all.iter().filter(is_counted).map(|it| it.2).sum::<usize>()
    };
    let (from_there, to_there) = (total(|it| it.0 == ELSEWHERE), total(|it| it.1 == ELSEWHERE));
    assert!((1..=2 * from_there).contains(&to_there), "{to_there} bytes for {from_there}");
}

#[test]
fn a_closed_port_is_outlasted_for_a_time_that_suits_the_path_or_that_is_set() {
    for (one_way, grace, outage, survives) in [
        (0, None, 400, true),
        (0, None, 700, false),
        (200, None, 900, true),
        (0, Some(5000), 4500, true),
        (0, Some(100), 400, false),
    ] {
        let rig = Rig::simulated(1, Faults::none().latency(millis(one_way)));
        let mut builder = Mode::Open.logging(1).0;
        grace.into_iter().for_each(|grace| _ = builder.icmp_grace(millis(grace)));
        let (server, mut client, peer) = rig.pair(Mode::Open.logging(0).0, builder);
        client.request(peer, NOTE, 0).and_then(|()| client.wait_handled(peer)).unwrap();
        // The server is hidden, and says nothing meanwhile.
        rig.network().set_public_address(server.address, ELSEWHERE);
        rig.network().set_isolated(ELSEWHERE, true);
        client.request(peer, NOTE, 1).unwrap();
        idle(&mut client, millis(outage));
        rig.network().set_public_address(server.address, server.address);
        assert_eq!(client.wait_handled(peer).is_ok(), survives, "{outage} ms with {grace:?}");
    }
}

#[test]
fn a_peer_is_followed_to_a_far_longer_path() {
    let rig = Rig::perfect();
    let (_server, mut client, peer) = rig.pair(Mode::Open.logging(0).0, Mode::Open.logging(1).0);
    client.request(peer, NOTE, 0).and_then(|()| client.wait_handled(peer)).unwrap();
    rig.network().set_faults(Faults::none().latency(millis(400)));
    // The old address drops what comes for it, and does not say that its port is closed.
    rig.network().set_isolated(client.local_addr(), true);
    rig.network().set_public_address(client.local_addr(), ELSEWHERE);
    client.request(peer, NOTE, 1).unwrap();
    client.wait().on(peer).timeout(millis(4000)).until_handled().unwrap();
}
