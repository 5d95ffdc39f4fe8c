//! Not being held up by a peer: disconnecting it from a handler, sending with a timeout, leaving, and handing a
//! socket on.

use std::net::UdpSocket;
use std::time::Duration;

use amcell::{Cause, Context, Endpoint, Error, Outcome, RequestId};

use crate::rig::{
    ECHO, NOTE, PATIENCE, Rig, builder, idle, logging, millis, on_every_rig, returned,
};

#[test]
fn a_handler_can_disconnect_a_peer_whose_further_requests_then_never_run() {
    const VOTE: RequestId<u64> = RequestId::named("vote");
    on_every_rig(|rig| {
        for count in [4, 1000] {
            let (mut server, log) = logging();
            server.on_request_with(VOTE, log, |log, mut request, vote| {
                log.notes.push(vote);
                if vote == 3 {
                    let peer = request.peer();
                    request.disconnect(peer);
                }
            });
            let (server, mut client, peer) = rig.pair(server, logging().0);
            for vote in 0..count {
                client.batch(peer, VOTE, vote).unwrap();
                if count == 4 && vote < 3 {
                    client.wait_handled(peer).unwrap();
                }
            }
            let mut back = Vec::new();
            while client.check_peer(peer).is_ok() {
                if let Err(Error::Returned(requests)) = client.wait().on(peer).until(|_| false) {
                    back.extend(requests);
                }
            }
            let mut server = server.stop();
            // The poll after the one that disconnected announces the end.
            server.poll().unwrap();
            assert_eq!(
                (&server[log].notes[..], server[log].causes()),
                (&[0, 1, 2, 3][..], vec![Cause::Closed])
            );
            let never = back.iter().filter(|it| it.outcome() == Outcome::NotRun);
            assert!(never.map(|it| it.args(VOTE).unwrap()).all(|vote| vote > 3));
            assert!(back.len() as u64 >= count - 4);
        }
    });
}

#[test]
fn a_connection_that_is_being_disconnected_is_not_given_out_again() {
    on_every_rig(|rig| {
        let (builder, log) = logging();
        let (server, mut client, old) = rig.pair(builder, logging().0);
        let context: &mut Context = &mut client;
        context.disconnect(old);
        let new = context.start_connect(server.address).unwrap();
        context.post(new, NOTE, 7).unwrap();
        client.wait_handled(new).unwrap();
        assert!(client.check_peer(old).is_err());
        assert_eq!(server.stop()[log].notes, [7]);
    });
}

#[test]
fn leaving_fails_only_if_a_request_has_not_arrived_or_has_come_back_unread() {
    for case in ["arrives", "is silent", "is killed", "has come back", "has left"] {
        let rig = Rig::perfect();
        let (server, mut client, peer) = rig.pair(logging().0, logging().0);
        client.request(peer, NOTE, 0).unwrap();
        client.wait_handled(peer).unwrap();
        match case {
            "arrives" => {}
            "is silent" => rig.network().set_isolated(server.address, true),
            "has left" => {
                drop(server.stop());
                rig.network().sleep(millis(100)).unwrap();
            }
            _ => rig.network().kill(server.address),
        }
        client.batch(peer, NOTE, 1).unwrap();
        if case == "has come back" {
            idle(&mut client, PATIENCE);
        }
        match (case, client.leave()) {
            ("arrives", Ok(())) | ("has come back", Err(Error::Returned(_))) => {}
            ("is silent", Err(Error::Disconnected { cause: Cause::Silent, .. })) => {}
            ("is killed", Err(Error::Disconnected { cause: Cause::PortClosed, .. })) => {}
            ("has left", Err(Error::Disconnected { cause: Cause::Closed, .. })) => {}
            other => panic!("{other:?}"),
        }
    }
}

#[test]
fn a_send_with_a_timeout_is_accepted_or_says_that_it_was_not() {
    let rig = Rig::perfect();
    let (builder, log) = logging();
    let (server, mut client, peer) = rig.pair(builder, logging().0);
    let mut server = server.stop();
    let mut accepted = 0;
    let (error, took) = loop {
        let before = rig.network().elapsed();
        match client.wait().timeout(millis(200)).request(peer, NOTE, accepted) {
            Ok(()) => accepted += 1,
            Err(error) => break (error, rig.network().elapsed() - before),
        }
    };
    assert!(
        matches!(error, Error::TimedOut) && (millis(200)..millis(210)).contains(&took),
        "{error} {took:?}"
    );
    let closed = rig.spawn(move || client.close(peer));
    server.poll_until(|context| !context[log].causes().is_empty()).unwrap();
    closed().unwrap();
    assert!(server[log].notes.iter().copied().eq(0..accepted));
}

#[test]
fn a_peer_that_has_stopped_holds_a_leaving_endpoint_only_for_what_it_lacks_and_within_the_grace() {
    // Whether it lacks a request, the grace and the close timeout in ms, and how long leaving takes.
    for (lacks, grace, timeout, expected) in [
        (false, 5000, 10_000, 1000..1200),
        (false, 0, 10_000, 250..300),
        (true, 5000, 10_000, 5000..5200),
        (true, 5000, 2000, 5000..5010),
    ] {
        let (rig, (mut builder, _)) = (Rig::perfect(), logging());
        builder.close_timeout(millis(timeout));
        let (frozen, mut leaver, peer) = rig.pair(logging().0, builder);
        let (builder, log) = logging();
        let healthy = rig.serve(rig.bind(builder));
        let other = leaver.connect(healthy.address).unwrap();
        idle(&mut leaver, millis(10));
        rig.network().set_isolated(frozen.address, true);
        leaver.post(other, NOTE, 1).unwrap();
        if lacks {
            leaver.post(peer, NOTE, 2).unwrap();
        }
        let before = rig.network().elapsed();
        let outcome = leaver.start_leaving(millis(grace)).wait(&mut leaver);
        let took = (rig.network().elapsed() - before).as_millis();
        assert!(expected.contains(&took), "{took} ms, not {expected:?}");
        if lacks {
            assert_eq!(returned(outcome).len(), 1)
        } else {
            outcome.unwrap()
        }
        assert_eq!(healthy.stop()[log].notes, [1]);
    }
}

#[test]
fn leaving_waits_for_a_slow_path() {
    let rig = Rig::simulated(1, amcell::sim::Faults::none().latency(millis(150)));
    let (builder, log) = logging();
    let (server, mut client, peer) = rig.pair(builder, logging().0);
    (0..20_000).for_each(|number| client.post(peer, NOTE, number).unwrap());
    client.start_leaving(Duration::ZERO).wait(&mut client).unwrap();
    assert_eq!(server.stop()[log].notes.len(), 20_000);
}

#[test]
fn what_arrives_between_two_servers_waits_in_the_socket_that_they_inherit() {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    for members in if cfg!(target_os = "linux") { [1, 3, 1, 2] } else { [1; 4] } {
        let (builder, log) = logging();
        let mut client = Rig::Udp.bind(builder);
        let peer = client.start_connect(socket.local_addr().unwrap()).unwrap();
        // A closed port would have ended the attempt by now.
        idle(&mut client, millis(300));
        let builders = (0..members).map(|_| logging().0);
        let servers = Endpoint::bind_group_socket(builders, socket.try_clone().unwrap()).unwrap();
        let servers = Vec::from_iter(servers.into_iter().map(|it| Rig::Udp.serve(it)));
        for _ in 0..200 {
            client.request(peer, ECHO, b"there").unwrap();
            client.wait().on(peer).timeout(PATIENCE).until_handled().unwrap();
        }
        assert_eq!(client[log].echoes.len(), 200);
        servers.into_iter().for_each(|server| drop(server.stop()));
    }
}

#[test]
fn a_socket_that_cannot_serve_is_refused_with_the_reason() {
    use socket2::{Domain, Socket, Type};

    let connected = UdpSocket::bind("127.0.0.1:0").unwrap();
    connected.connect(connected.local_addr().unwrap()).unwrap();
    let listener = Socket::from(std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let file = std::os::fd::OwnedFd::from(std::fs::File::open("/dev/null").unwrap());
    for (socket, why) in [
        (connected, "is connected"),
        (Socket::new(Domain::IPV4, Type::DGRAM, None).unwrap().into(), "is not bound"),
        (listener.into(), "no UDP socket"),
        (file.into(), "no UDP socket"),
    ] {
        let error = builder().bind_socket(socket).unwrap_err();
        assert!(error.to_string().contains(why), "{error}");
    }
}
