//! What real sockets add: address families, wildcards, ICMP errors and shared ports.

use std::net::{SocketAddr, UdpSocket};

use amcell::{Cause, Endpoint, Peer, Waiting};

use crate::rig::{ECHO, NOTE, PATIENCE, Rig, connect_failure, idle, logging, millis};

/// The portable fallback hears no ICMP errors and cannot choose its source address.
fn is_portable() -> bool {
    !cfg!(target_os = "linux") || std::env::var("AMCELL_UDP").is_ok_and(|name| name == "portable")
}

fn has_ipv6() -> bool {
    UdpSocket::bind("[::1]:0").is_ok()
}

/// Enough round trips for both sides to move to their connected sockets.
fn exchange(client: &mut Endpoint, peer: Peer) {
    for _ in 0..300 {
        client.request(peer, ECHO, &[1; 100]).unwrap();
        client.wait().on(peer).timeout(PATIENCE).until_handled().unwrap();
    }
}

#[test]
fn every_family_and_wildcard_can_be_reached() {
    let mut cases = vec![
        ("127.0.0.1", "127.0.0.1"),
        ("0.0.0.0", "127.0.0.2"),
        ("localhost", "localhost"),
        ("0.0.0.0", "0.0.0.0"),
    ];
    if has_ipv6() {
        cases.extend([
            ("[::1]", "[::1]"),
            ("[::]", "[::1]"),
            ("[::]", "127.0.0.3"),
            ("[::]", "[::ffff:127.0.0.1]"),
        ]);
    }
    for (bound, called) in cases {
        let server = Rig::Udp.serve(logging().0.bind(format!("{bound}:0")).unwrap());
        let (mut builder, log) = logging();
        let mut client = builder.bind_any().unwrap();
        let peer = client.connect(format!("{called}:{}", server.address.port())).unwrap();
        exchange(&mut client, peer);
        assert_eq!(client[log].echoes.len(), 300, "{bound} called as {called}");
    }
}

#[test]
fn a_name_with_two_addresses_works_in_either_order() {
    let server = Rig::Udp.serve(Rig::Udp.bind(logging().0));
    let other = if has_ipv6() { "::1" } else { "127.0.0.2" };
    let wrong = SocketAddr::new(other.parse().unwrap(), server.address.port());
    for addresses in [[wrong, server.address], [server.address, wrong]] {
        let mut client = logging().0.bind_any().unwrap();
        let peer = client.connect(&addresses[..]).unwrap();
        assert_eq!(client.peer_addr(peer), Some(server.address));
    }
}

#[test]
fn a_wildcard_server_answers_from_the_address_that_was_called() {
    let server = Rig::Udp.serve(logging().0.bind("0.0.0.0:0").unwrap());
    let caller = UdpSocket::bind("127.0.0.1:0").unwrap();
    caller.set_read_timeout(Some(PATIENCE)).unwrap();
    caller
        .send_to(&crate::proto::strangers::hello(1), ("127.0.0.2", server.address.port()))
        .unwrap();
    let from = caller.recv_from(&mut [0; 100]).unwrap().1;
    assert_eq!(from.ip().to_string(), if is_portable() { "127.0.0.1" } else { "127.0.0.2" });
}

#[test]
fn a_closed_port_fails_its_own_connection_and_no_other() {
    let (mut builder, log) = logging();
    builder.peer_timeout(Some(millis(if is_portable() { 1500 } else { 30_000 })));
    let (_server, mut client, healthy) = Rig::Udp.pair(logging().0, builder);
    // Bound and connected elsewhere, so the port stays ours and still refuses the client.
    let closed = UdpSocket::bind("127.0.0.1:0").unwrap();
    closed.connect(closed.local_addr().unwrap()).unwrap();
    client.start_connect(closed.local_addr().unwrap()).unwrap();
    exchange(&mut client, healthy);
    let expected = if is_portable() { Cause::Silent } else { Cause::PortClosed };
    assert_eq!(connect_failure(client.connect(closed.local_addr().unwrap())), expected);
    assert!(
        client.check_peer(healthy).is_ok()
            && client[log].causes().iter().all(|&cause| cause == expected)
    );
    assert_eq!(client.peer_counters(healthy).unwrap().drops.unsent, 0);
}

#[test]
fn a_port_in_use_is_never_shared_and_is_free_after_a_drop() {
    let (server, mut client, peer) = Rig::Udp.pair(logging().0, logging().0);
    exchange(&mut client, peer);
    let intruder = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::DGRAM, None).unwrap();
    intruder.set_reuse_address(true).unwrap();
    assert!(intruder.bind(&server.address.into()).is_err());
    assert!(
        Endpoint::builder().bind(server.address).unwrap_err().to_string().contains("cannot bind")
    );
    let address = server.address;
    drop(server.stop());
    Endpoint::builder().bind(address).unwrap();
}

#[test]
fn a_second_client_is_served_while_the_first_has_the_connected_socket() {
    for waiting in [Waiting::Spin, Waiting::Sleep, Waiting::SpinThenSleep] {
        let (mut builder, log) = logging();
        builder.waiting(waiting);
        let (server, mut first, peer) = Rig::Udp.pair(builder, logging().0);
        exchange(&mut first, peer);
        let mut second = Rig::Udp.bind(logging().0);
        let second_peer = second.connect(server.address).unwrap();
        exchange(&mut second, second_peer);
        first.request(peer, NOTE, 1).unwrap();
        first.wait_handled(peer).unwrap();
        assert_eq!(server.stop()[log].notes, [1]);
    }
}

#[test]
fn an_endpoint_that_waits_in_its_read_still_hears_wakers_timers_and_newcomers() {
    let (mut builder, log) = logging();
    let mut client = logging().0;
    builder.waiting(Waiting::Sleep);
    client.waiting(Waiting::Sleep);
    let (server, mut client, peer) = Rig::Udp.pair(builder, client);
    let steady = |client: &mut Endpoint| {
        for _ in 0..300 {
            client.request(peer, ECHO, b"x").unwrap();
            client.wait_handled(peer).unwrap();
        }
    };
    steady(&mut client);
    let outcome = client.wait().timeout(millis(30)).until(|_| false);
    assert!(matches!(outcome, Err(amcell::Error::TimedOut)));
    steady(&mut client);
    let mut newcomer = Rig::Udp.bind(logging().0);
    let to_server = newcomer.connect(server.address).unwrap();
    newcomer.request(to_server, NOTE, 1).unwrap();
    newcomer.wait_handled(to_server).unwrap();
    steady(&mut client);
    let (address, server) = (server.address, server.stop());
    assert_eq!((&server[log].notes[..], server.counters().drops.malformed), (&[1][..], 0));
    let _outlives_its_endpoint = server.waker();
    drop(server);
    Endpoint::builder().bind(address).unwrap();
}

#[test]
fn empty_and_odd_datagrams_are_counted_and_ignored() {
    let mut server = Rig::Udp.bind(logging().0);
    let stranger = UdpSocket::bind("127.0.0.1:0").unwrap();
    for length in [0, 1, 52, 54, 9000] {
        stranger.send_to(&vec![0; length], server.local_addr()).unwrap();
    }
    idle(&mut server, millis(50));
    assert_eq!(server.counters().drops.malformed, 5);
}

#[test]
fn another_event_loop_can_drive_an_endpoint() {
    [Rig::Udp, Rig::SharedMemory].into_iter().for_each(drive_from_mio);
}

fn drive_from_mio(rig: Rig) {
    use std::os::fd::AsRawFd;
    let (builder, log) = logging();
    let mut server = rig.bind(builder);
    let address = server.local_addr();
    let client = Rig::Udp.spawn(move || {
        let mut client = rig.bind(logging().0);
        let peer = client.connect(address).unwrap();
        exchange(&mut client, peer);
        client.request(peer, NOTE, 1).unwrap();
    });
    let (mut poll, descriptor) = (mio::Poll::new().unwrap(), server.descriptor().unwrap());
    let fd = descriptor.as_raw_fd();
    let mut source = mio::unix::SourceFd(&fd);
    poll.registry().register(&mut source, mio::Token(0), mio::Interest::READABLE).unwrap();
    while server[log].notes.is_empty() {
        poll.poll(&mut mio::Events::with_capacity(1), server.prepare_to_sleep().unwrap()).unwrap();
        server.poll().unwrap();
    }
    client();
    assert_eq!(server[log].notes, [1]);
}

#[test]
fn one_endpoint_serves_shared_memory_and_udp_peers_at_once_even_asleep() {
    let (mut builder, log) = logging();
    builder.waiting(Waiting::Sleep);
    let (server, mut near, near_peer) = Rig::SharedMemory.pair(builder, logging().0);
    let mut far = Rig::Udp.bind(logging().0);
    let far_peer = far.connect(server.address).unwrap();
    let far = Rig::Udp.spawn(move || exchange(&mut far, far_peer));
    exchange(&mut near, near_peer);
    far();
    assert_eq!(near.counters().cells_retransmitted, 0);
    assert!(server.stop()[log].causes().iter().all(|&cause| cause == Cause::Closed));

    let plain = Rig::Udp.serve(Rig::Udp.bind(logging().0));
    let plain_peer = near.connect(plain.address).unwrap();
    assert!(!near.uses_shared_memory(plain_peer));
}

#[test]
#[ignore = "needs the namespaces of .ci/networks"]
fn datagrams_for_absent_neighbours_do_not_block_a_healthy_peer() {
    let healthy: std::net::SocketAddrV4 =
        std::env::var("AMCELL_TEST_NEIGHBOUR").unwrap().parse().unwrap();
    let mut builder = Endpoint::builder();
    builder.on_reply(amcell::ReplyId::<[u8]>::named("amcell.echoed"), |_, _| {});
    let mut client = builder.bind("0.0.0.0:0").unwrap();
    let peer = client.connect(healthy).unwrap();
    // Unchecked, their retries would wait for ARP in numbers that overflow the send buffer.
    let [a, b, c, _] = healthy.ip().octets();
    for (host, port) in (110..250).flat_map(|host| (1..15).map(move |port| (host, port))) {
        client.start_connect(SocketAddr::from(([a, b, c, host], port))).unwrap();
    }
    for _ in 0..100 {
        client.request(peer, amcell::RequestId::<[u8]>::named("amcell.echo"), b"x").unwrap();
        client.wait_handled(peer).unwrap();
        idle(&mut client, millis(28));
    }
    assert_eq!(client.peer_counters(peer).unwrap().drops.unsent, 0);
}

#[test]
#[cfg(target_os = "linux")]
#[ignore = "needs root, to become another user"]
fn shared_memory_is_closed_to_another_user() {
    let server = Rig::Udp.serve(Rig::SharedMemory.bind(logging().0));
    let as_user = |user, run: Box<dyn FnOnce() -> Endpoint + Send>| {
        Rig::Udp.spawn(move || {
            rustix::thread::set_thread_uid(rustix::thread::Uid::from_raw(user)).unwrap();
            run()
        })()
    };
    let call = |user, address| {
        let connect = move || {
            let mut client = Rig::SharedMemory.bind(logging().0);
            let peer = client.connect(address).unwrap();
            exchange(&mut client, peer);
            client
        };
        let client = as_user(user, Box::new(connect));
        client.uses_shared_memory(client.peers().next().unwrap())
    };
    assert_eq!([0, 1000].map(|user| call(user, server.address)), [true, false]);
    // This server has opened its door as the other user, and runs as root. So the caller sees its own
    // user behind the door, and it is the server that refuses.
    let other = Rig::Udp.serve(as_user(1000, Box::new(|| Rig::SharedMemory.bind(logging().0))));
    assert_eq!([0, 1000].map(|user| call(user, other.address)), [false, false]);
}

#[test]
fn asking_two_servers_in_turn_loses_no_reply_when_the_connected_socket_moves() {
    // The second pair of servers is called from different addresses, which needs a new socket.
    let mut cases = vec![("127.0.0.1", ["127.0.0.1", "127.0.0.1"])];
    cases.extend(has_ipv6().then_some(("[::]", ["127.0.0.1", "[::1]"])));
    for (own, hosts) in cases {
        // One thread runs all three, so a datagram is never late, and any that is resent was lost.
        let mut servers = hosts.map(|host| logging().0.bind(format!("{host}:0")).unwrap());
        let mut client = logging().0.bind(format!("{own}:0")).unwrap();
        let peers = servers.each_ref().map(|server| client.connect(server.local_addr()).unwrap());
        for round in 0..40 {
            let (server, peer) = (&mut servers[round % 2], peers[round % 2]);
            for _ in 0..200 {
                while client.try_request(peer, ECHO, b"x").is_err() {}
                server.poll().unwrap();
            }
            while client.unconfirmed(peers[1 - round % 2]) > 0 {
                client.poll().unwrap();
                servers.iter_mut().for_each(|server| _ = server.poll().unwrap());
            }
        }
        let resent = servers.each_ref().map(|server| server.counters().cells_retransmitted);
        assert_eq!(resent, [0, 0], "from {own}");
    }
}

/// Tries to bind the server's port again and again while clients come and go, as `user` if one is
/// given. Returns whether that ever worked.
fn can_intrude(user: Option<u32>) -> bool {
    let server = Rig::Udp.serve(Rig::Udp.bind(logging().0));
    let (address, (stop, stopped)) = (server.address, std::sync::mpsc::channel::<()>());
    let intruder = Rig::Udp.spawn(move || {
        #[cfg(target_os = "linux")]
        if let Some(user) = user {
            rustix::thread::set_thread_uid(rustix::thread::Uid::from_raw(user)).unwrap();
        }
        let socket =
            socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::DGRAM, None).unwrap();
        socket.set_reuse_address(true).unwrap();
        socket.set_reuse_port(user.is_some()).unwrap();
        let is_running = || stopped.try_recv() == Err(std::sync::mpsc::TryRecvError::Empty);
        std::iter::repeat_with(is_running)
            .take_while(|&goes_on| goes_on)
            .any(|_| socket.bind(&address.into()).is_ok())
    });
    for _ in 0..60 {
        let mut client = logging().0.waiting(Waiting::Sleep).bind("127.0.0.1:0").unwrap();
        let talk = |client: &mut Endpoint| {
            let peer = client.start_connect(address)?;
            (0..140).try_for_each(|_| {
                client.request(peer, ECHO, b"x")?;
                client.wait().on(peer).timeout(millis(5000)).until_handled()
            })
        };
        if talk(&mut client).is_err() {
            break;
        }
    }
    drop(stop);
    intruder()
}

#[test]
fn no_program_can_take_a_servers_port_while_clients_come_and_go() {
    assert!(!can_intrude(None));
}

#[test]
#[cfg(target_os = "linux")]
#[ignore = "needs root, to become another user"]
fn a_port_is_closed_to_another_user() {
    assert!(!can_intrude(Some(65534)));
}
