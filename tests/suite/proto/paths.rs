//! Narrow, lossy and overloaded paths, and the bare link through a switch.

use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use amcell::cell::{Cell, Header, VirtualCircuit};
use amcell::sim::Faults;
use amcell::{Cause, Endpoint, Failure};

use crate::rig::{ECHO, NOTE, PATIENCE, Rig, logging, millis, returned};

#[test]
fn datagrams_shrink_until_they_get_through_and_grow_again() {
    for mtu in [1400, 1232, 548, 300, 106] {
        let rig = Rig::simulated(mtu as u64, Faults::none().max_datagram_bytes(mtu).loss(0.01));
        let (builder, log) = logging();
        let (_server, mut client, peer) = rig.pair(logging().0, builder);
        client.request(peer, ECHO, &vec![5; 200_000]).unwrap();
        client.wait_handled(peer).unwrap();
        assert_eq!(client[log].echoes[0].len(), 200_000);
        assert!(rig.network().elapsed() < millis(1000), "{mtu}: {:?}", rig.network().elapsed());

        rig.network().set_faults(Faults::none());
        let datagrams = rig.record();
        for _ in 0..5 {
            crate::rig::idle(&mut client, millis(6000));
            client.request(peer, ECHO, &[5; 26 * 40]).unwrap();
        }
        assert_eq!(
            datagrams.lock().unwrap().iter().map(|(_, _, bytes)| bytes.len()).max(),
            Some(27 * 53)
        );
    }
}

#[test]
fn a_lost_cell_costs_hundreds_of_simulated_microseconds() {
    let rig = Rig::simulated(5, Faults::none().loss(0.01));
    let (_server, mut client, peer) = rig.pair(logging().0, logging().0);
    let mut times = Vec::from_iter((0..5000).map(|_| {
        let before = rig.network().elapsed();
        client.request(peer, ECHO, b"x").unwrap();
        client.wait_handled(peer).unwrap();
        rig.network().elapsed() - before
    }));
    times.sort();
    assert!((Duration::from_micros(100)..Duration::from_micros(500)).contains(&times[4950]));
}

#[test]
fn thirty_two_senders_share_a_small_buffer_with_little_retransmission() {
    for (batched, count) in [(true, 20_000), (false, 2000)] {
        let (mut builder, log) = logging();
        // Linux doubles this, to 212,992.
        builder.receive_buffer_bytes(106_496);
        let server = Rig::Udp.serve(Rig::Udp.bind(builder));
        let address = server.address;
        let senders = Vec::from_iter((0..32).map(|_| {
            Rig::Udp.spawn(move || {
                let mut client = Rig::Udp.bind(Endpoint::builder());
                let peer = client.connect(address).unwrap();
                for number in 0..count {
                    if batched {
                        client.batch(peer, NOTE, number)
                    } else {
                        client.request(peer, NOTE, number)
                    }
                    .unwrap();
                }
                client.close(peer).unwrap();
                client.counters().cells_retransmitted
            })
        }));
        let resent: u64 = senders.into_iter().map(|join| join()).sum();
        println!("batched {batched}: {resent} of {} cells retransmitted", 32 * count);
        assert_eq!(server.stop()[log].notes.len() as u64, 32 * count);
        assert!(resent * 10 < 32 * count);
    }
}

/// Acts as a software ATM switch between two ports, with 5% loss, until it has been idle a while.
fn switch(ends: [(SocketAddr, VirtualCircuit, VirtualCircuit); 2]) -> SocketAddr {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let address = socket.local_addr().unwrap();
    std::thread::spawn(move || {
        let (mut rng, mut buffer) = (fastrand::Rng::with_seed(1), [0; 2000]);
        while let Ok((length, from)) = socket.recv_from(&mut buffer) {
            let Ok(mut bytes) = <[u8; 53]>::try_from(&buffer[..length]) else { continue };
            let header = Cell::from_bytes(bytes).header();
            let known =
                ends.iter().position(|end| (end.0, end.1, 0) == (from, header.circuit, header.gfc));
            let Some(side) = known.filter(|_| rng.f64() > 0.05) else { continue };
            let (to, _, circuit) = ends[1 - side];
            bytes[..5].copy_from_slice(&Header { circuit, clp: rng.bool(), ..header }.to_bytes());
            socket.send_to(&bytes, to).unwrap();
        }
    });
    address
}

#[test]
fn a_bare_link_works_through_a_lossy_switch() {
    let circuits =
        [(1, 100), (2, 200), (6, 777), (3, 33)].map(|(vpi, vci)| VirtualCircuit::new(vpi, vci));
    let [(mut server, server_log), (mut client, log)] = [logging(), logging()];
    server.bare(circuits[0], circuits[1]);
    client.bare(circuits[2], circuits[3]);
    let (server, mut client) = (Rig::Udp.serve(Rig::Udp.bind(server)), Rig::Udp.bind(client));
    let switch = switch([
        (server.address, circuits[0], circuits[1]),
        (client.local_addr(), circuits[2], circuits[3]),
    ]);
    let peer = client.connect(switch).unwrap();
    (0..20_000).try_for_each(|number| client.batch(peer, NOTE, number)).unwrap();
    client.request(peer, ECHO, &[3; 5000]).unwrap();
    client.close(peer).unwrap();
    assert!(client[log].echoes == [[3; 5000]] && client.counters().cells_retransmitted > 0);
    assert!(server.stop()[server_log].notes == Vec::from_iter(0..20_000));
}

#[test]
fn a_bare_link_tells_a_restarted_peer_from_the_old_one() {
    let rig = Rig::simulated(2, Faults::none().loss(0.1));
    let bare = || {
        let (mut builder, log) = logging();
        builder.bare(VirtualCircuit::new(1, 100), VirtualCircuit::new(1, 100));
        (builder, log)
    };
    let (server, mut client, peer) = rig.pair(bare().0, bare().0);
    rig.network().kill(server.address);
    let (mut builder, log) = bare();
    let server = rig.serve(builder.bind_simulated(rig.network(), server.address).unwrap());
    client.request(peer, NOTE, 0).unwrap();
    assert_eq!(
        returned(client.wait_handled(peer))[0].failure(),
        Failure::Disconnected(Cause::Restarted)
    );
    for number in 1..4 {
        let address = client.local_addr();
        rig.network().kill(address);
        client = bare().0.bind_simulated(rig.network(), address).unwrap();
        let peer = client.connect(server.address).unwrap();
        client.request(peer, NOTE, number).unwrap();
        client.wait_handled(peer).unwrap();
    }
    assert_eq!(server.stop()[log].notes, [1, 2, 3]);
}
