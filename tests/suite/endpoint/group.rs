//! Endpoints that share an address.

use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use amcell::{Cause, Endpoint, Error, Event, Key};

use crate::modes::Mode;
use crate::rig::{NOTE, PATIENCE, Rig, builder};

/// A NAT in front of one client, whose outer port is the one that `outer` chooses.
fn relay(server: SocketAddr, outer: Arc<AtomicUsize>) -> SocketAddr {
    let sockets = [(); 4].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
    sockets.iter().for_each(|socket| socket.set_nonblocking(true).unwrap());
    let (address, started) = (sockets[0].local_addr().unwrap(), std::time::Instant::now());
    std::thread::spawn(move || {
        let (mut buffer, mut client) = (vec![0; 65_536], address);
        while let Some(port) =
            sockets.get(outer.load(SeqCst)).filter(|_| started.elapsed() < PATIENCE)
        {
            if let Ok((length, from)) = sockets[0].recv_from(&mut buffer) {
                client = from;
                _ = port.send_to(&buffer[..length], server);
            } else if let Ok(length) = port.recv(&mut buffer) {
                _ = sockets[0].send_to(&buffer[..length], client);
            } else {
                std::thread::sleep(std::time::Duration::from_micros(200));
            }
        }
    });
    address
}

#[test]
fn a_group_shares_its_clients_and_each_keeps_its_endpoint_when_it_moves() {
    for mode in Mode::ALL {
        let (builders, logs): (Vec<_>, Vec<_>) = (0..3).map(|_| mode.logging(0)).unzip();
        let members = Endpoint::bind_group(builders, "127.0.0.1:0").unwrap();
        let servers = Vec::from_iter(members.into_iter().map(|member| Rig::Udp.serve(member)));
        for number in 0..6 {
            let outer = Arc::new(AtomicUsize::new(1));
            let mut client = Rig::Udp.bind(mode.logging(1).0);
            let peer = client.connect(relay(servers[0].address, Arc::clone(&outer))).unwrap();
            for port in 1..4 {
                outer.store(port, SeqCst);
                client.request(peer, NOTE, number).unwrap();
                client.wait_handled(peer).unwrap();
            }
            client.close_all().unwrap();
            outer.store(usize::MAX, SeqCst);
        }
        let notes =
            servers.into_iter().zip(logs).map(|(server, log)| server.stop()[log].notes.clone());
        let notes = Vec::from_iter(notes);
        // A hello that is repeated is dealt a turn of its own, so the shares need not be equal.
        assert!(notes.iter().filter(|notes| !notes.is_empty()).count() > 1, "{notes:?}");
        assert!(notes.iter().flat_map(|notes| notes.chunks(3)).all(|three| three == [three[0]; 3]));
        assert_eq!(notes.concat().len(), 18);
    }
}

#[test]
fn each_member_shares_memory_with_its_clients_but_not_past_a_relay() {
    for mode in Mode::ALL {
        let sharing = |side| std::mem::take(mode.logging(side).0.shared_memory(true));
        let members = Endpoint::bind_group((0..3).map(|_| sharing(0)), "127.0.0.1:0").unwrap();
        let servers = Vec::from_iter(members.into_iter().map(|member| Rig::Udp.serve(member)));
        let outer = Arc::new(AtomicUsize::new(1));
        let direct = servers[0].address;
        for address in [direct; 9].into_iter().chain([relay(direct, Arc::clone(&outer))]) {
            let mut client = sharing(1).bind_any().unwrap();
            let peer = client.connect(address).unwrap();
            client.request(peer, NOTE, 7).unwrap();
            client.wait_handled(peer).unwrap();
            assert_eq!(client.uses_shared_memory(peer), address == direct);
        }
        outer.store(usize::MAX, SeqCst);
    }
}

#[test]
fn every_member_hears_that_the_port_of_its_client_is_closed() {
    // The portable calls get no such reports.
    if std::env::var("AMCELL_UDP").is_ok_and(|calls| calls == "portable") {
        return;
    }
    let lost = Arc::new(AtomicUsize::new(0));
    let members = (0..4).map(|_| {
        let (mut builder, lost) = (builder(), Arc::clone(&lost));
        builder.peer_timeout(None).on_request(NOTE, |_, _| {}).on_event(move |_, event| {
            lost.fetch_add(
                matches!(event, Event::Disconnected(_, Cause::PortClosed)).into(),
                SeqCst,
            );
        });
        builder
    });
    let members = Endpoint::bind_group(members, "127.0.0.1:0").unwrap();
    let servers = Vec::from_iter(members.into_iter().map(|member| Rig::Udp.serve(member)));
    let outer = Arc::new(AtomicUsize::new(1));
    let _clients = [(); 12].map(|()| {
        let mut client = Rig::Udp.bind(builder());
        let peer = client.connect(relay(servers[0].address, Arc::clone(&outer))).unwrap();
        client.request(peer, NOTE, 0).unwrap();
        client.wait_handled(peer).unwrap();
        client
    });
    // The relays end, and their ports close with no farewell.
    outer.store(usize::MAX, SeqCst);
    let since = std::time::Instant::now();
    while lost.load(SeqCst) < 12 {
        assert!(since.elapsed() < PATIENCE / 3, "{lost:?} of 12 were noticed");
        std::thread::sleep(crate::rig::millis(10));
    }
}

#[test]
fn a_group_refuses_what_it_cannot_do_and_keeps_its_port_to_itself() {
    let group = |count, address: &str| Endpoint::bind_group((0..count).map(|_| builder()), address);
    let is_mistake =
        |outcome: amcell::Result<Vec<Endpoint>>| matches!(outcome, Err(Error::Config(_)));
    assert!(is_mistake(group(0, "127.0.0.1:0")) && is_mistake(group(usize::MAX, "127.0.0.1:0")));
    let mut keyed = builder();
    keyed.key(Key::generate().unwrap());
    assert!(is_mistake(Endpoint::bind_group([keyed, builder()], "127.0.0.1:0")));

    let members = group(2, "127.0.0.1:0").unwrap();
    let address = members[0].local_addr();
    assert!(matches!(members[1].start_connect(address), Err(Error::Config(_))));
    assert!(matches!(group(2, &address.to_string()), Err(Error::Io(_))));
    drop(members);
    assert_eq!(group(2, &address.to_string()).unwrap().len(), 2);
}
