//! The promises of `docs/guarantees.md` that belong to no other file. That page names the test of
//! each promise in a comment.

use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::Path;

use amcell::cell::VirtualCircuit;
use amcell::{Cause, Endpoint, Error, Failure, Key, RequestId};

use crate::proto::hostile::reseal;
use crate::rig::{ECHO, ECHOED, NOTE, PATIENCE, Rig, idle, logging, millis, returned};

/// Adds all the Rust files under `folder` to `text`.
pub fn read_all(folder: &Path, text: &mut String) {
    for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        if path.extension().is_some_and(|extension| extension == "rs") {
            *text += &std::fs::read_to_string(path).unwrap();
        } else if path.is_dir() && !path.ends_with("fuzz") {
            read_all(&path, text);
        }
    }
}

#[test]
fn every_test_that_the_guarantees_name_exists() {
    let mut sources = String::new();
    for folder in ["src", "tests"] {
        read_all(&Path::new(env!("CARGO_MANIFEST_DIR")).join(folder), &mut sources);
    }
    let comments = include_str!("../../docs/guarantees.md").split("<!-- tests:").skip(1);
    let names = Vec::from_iter(
        comments.flat_map(|rest| rest.split("-->").next().unwrap().split_whitespace()),
    );
    let missing =
        Vec::from_iter(names.iter().filter(|name| !sources.contains(&format!("fn {name}()"))));
    assert!(names.len() > 50 && missing.is_empty(), "{missing:?}");
}

#[test]
fn a_panic_in_any_kind_of_handler_or_in_what_it_throws_ends_only_that_call() {
    struct PanicsAgain;
    impl Drop for PanicsAgain {
        fn drop(&mut self) {
            resume_unwind(Box::new(()));
        }
    }
    fn fail() -> bool {
        resume_unwind(Box::new(PanicsAgain))
    }
    const FAIL: RequestId<()> = RequestId::named("fail");
    let (rig, (mut builder, log)) = (Rig::perfect(), logging());
    builder
        .on_request(FAIL, |_, ()| _ = fail())
        .on_event(|_, _| _ = fail())
        .on_wake(|_| _ = fail());
    builder.on_wake_with(log, |log, _| log.notes.push(1)).intercept_returned(|_, _| fail());
    builder.on_returned_with(log, |log, _, _| {
        log.notes.push(2);
        fail();
    });
    let mut endpoint = rig.bind(builder);
    let peer = endpoint.connect(endpoint.local_addr()).unwrap();
    endpoint.waker().wake();
    endpoint.request(peer, FAIL, ()).unwrap();
    endpoint.wait_handled(peer).unwrap();
    // A wait's condition is no handler, so its panic reaches the caller. The endpoint is unharmed.
    let panicking = |_: &mut _| resume_unwind(Box::new(()));
    assert!(catch_unwind(AssertUnwindSafe(|| endpoint.poll_until(panicking))).is_err());
    endpoint.request(peer, NOTE, 3).unwrap();
    endpoint.close(peer).unwrap();
    assert_eq!((&endpoint[log].notes[..], endpoint[log].events.len()), (&[1, 2, 3][..], 2));
}

#[test]
fn a_panic_in_the_networks_filter_reaches_the_test_and_spares_the_endpoint() {
    let rig = Rig::perfect();
    let (builder, log) = logging();
    let (_server, mut client, peer) = rig.pair(logging().0, builder);
    rig.network().set_filter(|_, _, _| resume_unwind(Box::new(7_u8)));
    client.request(peer, ECHO, b"x").unwrap();
    let panic = catch_unwind(AssertUnwindSafe(|| client.wait_handled(peer))).unwrap_err();
    assert_eq!(panic.downcast_ref(), Some(&7_u8));
    client.wait_handled(peer).unwrap();
    assert_eq!(client[log].echoes, [b"x"]);
}

#[test]
fn a_peer_that_closes_is_noticed_at_once_and_a_quiet_one_that_is_killed_at_the_next_probe() {
    // The last case has been quiet for so long that it is probed at a quarter of the timeout.
    for (quiet, is_killed, expected) in
        [(1, false, 0..1), (1, true, 845..855), (60_000, true, 200..7701)]
    {
        let rig = Rig::perfect();
        let (server, mut client, peer) = rig.pair(logging().0, logging().0);
        idle(&mut client, millis(quiet));
        let before = rig.network().elapsed();
        if is_killed {
            rig.network().kill(server.address);
        }
        drop(server.stop());
        assert_eq!(client.wait_closed(peer).is_err(), is_killed);
        let took = (rig.network().elapsed() - before).as_millis();
        assert!(expected.contains(&took), "{took} ms");
    }
}

#[test]
fn a_peer_that_takes_no_replies_is_made_a_window_of_them_and_one_more() {
    const ASK: RequestId<()> = RequestId::named("ask");
    let (rig, (mut builder, log)) = (Rig::perfect(), logging());
    builder.window_cells(100).on_request_with(ASK, log, |log, request, ()| {
        log.notes.push(0);
        request.reply(ECHOED, &[0; 30 * 40]);
    });
    let (server, mut client, peer) = rig.pair(builder, logging().0);
    let address = server.address;
    idle(&mut client, millis(1));
    rig.network().set_filter(move |from, _, _| from != address);
    (0..50).try_for_each(|_| client.post(peer, ASK, ())).unwrap();
    idle(&mut client, millis(1000));
    assert_eq!(server.stop()[log].notes.len(), 4);
}

#[test]
fn one_address_can_have_four_connections() {
    let rig = Rig::perfect();
    let (server, address) =
        (rig.serve(rig.bind(logging().0)), SocketAddr::from(([10, 0, 0, 1], 1)));
    // Only set-up gets through, so no connection ever opens and replaces the ones before.
    rig.network().set_filter(|_, _, bytes| bytes.len() == 53);
    let outcomes = [(); 5].map(|()| {
        let mut client = logging().0.bind_simulated(rig.network(), address).unwrap();
        let outcome = client.connect(server.address);
        rig.network().kill(address);
        outcome.map_or_else(|error| Err(crate::rig::connect_failure(Err(error))), |_| Ok(()))
    });
    assert_eq!(outcomes, [Ok(()), Ok(()), Ok(()), Ok(()), Err(Cause::TooManyPeers)]);
}

#[test]
fn a_datagram_needs_both_ids_and_its_answer_goes_to_the_known_address() {
    let rig = Rig::perfect();
    let (builder, log) = crate::modes::Mode::Open.logging(0);
    let (server, mut client, peer) = rig.pair(builder, logging().0);
    idle(&mut client, millis(1));
    let (datagrams, elsewhere) = (rig.record(), SocketAddr::from(([10, 9, 9, 9], 9)));
    rig.network().set_isolated(client.local_addr(), true);
    client.request(peer, NOTE, 1).unwrap();
    let (_, _, request) = datagrams.lock().unwrap().pop().unwrap();
    let answers_to = |byte_to_change: Option<usize>| {
        let mut bytes = request.clone();
        byte_to_change.into_iter().for_each(|at| bytes[at] ^= 1);
        reseal(&mut bytes);
        rig.network().inject(elsewhere, server.address, &bytes);
        rig.network().sleep(std::time::Duration::from_micros(50)).unwrap();
        Vec::from_iter(datagrams.lock().unwrap().drain(..).map(|(_, to, bytes)| (to, bytes.len())))
    };
    assert_eq!(answers_to(Some(14)), [(elsewhere, 53)], "the receiver's ID is wrong: a reset");
    assert_eq!(answers_to(Some(50)), [], "the sender's ID is wrong");
    let answers = answers_to(None);
    assert_eq!(
        answers,
        [(client.local_addr(), 159), (elsewhere, 106)],
        "only a challenge goes there"
    );
    rig.network().set_isolated(client.local_addr(), false);
    client.wait_handled(peer).unwrap();
    assert_eq!(server.stop()[log].notes, [1]);
}

#[test]
fn a_forged_reset_ends_a_connection_only_if_the_peer_stays_silent() {
    let rig = Rig::perfect();
    let [(mut server, _), (mut client, _)] = [logging(), logging()];
    [&mut server, &mut client]
        .into_iter()
        .for_each(|builder| _ = builder.key(Key::from_bytes([1; 32])));
    let (server, mut client, peer) = rig.pair(server, client);
    let datagrams = rig.record();
    client.request(peer, ECHO, b"in the clear").unwrap();
    let (_, _, request) = datagrams.lock().unwrap()[0].clone();
    assert!(request.windows(12).any(|bytes| bytes == b"in the clear"), "a key does not encrypt");
    let mut reset = [0; 53];
    (reset[5], reset[6]) = (0xC6, 1);
    reset[7..15].copy_from_slice(&request[7..15]);
    reseal(&mut reset);
    for silence in [140, 210] {
        client.wait_handled(peer).unwrap();
        idle(&mut client, millis(1));
        rig.network().inject(server.address, client.local_addr(), &reset);
        rig.network().set_isolated(server.address, true);
        idle(&mut client, millis(silence));
        rig.network().set_isolated(server.address, false);
        idle(&mut client, millis(1000));
        assert_eq!(client.check_peer(peer).is_ok(), silence < 200);
    }
    let circuit = VirtualCircuit::new(1, 100);
    let bare = Endpoint::builder()
        .key(Key::from_bytes([1; 32]))
        .bare(circuit, circuit)
        .bind("127.0.0.1:0");
    assert!(matches!(bare, Err(Error::Config(why)) if why.contains("no room")));
}

#[test]
fn the_default_limits_are_those_of_the_manual() {
    let rig = Rig::perfect();
    let mut client = rig.bind(logging().0);
    rig.network().set_filter(|_, _, _| false);
    let call = |port| client.start_connect(SocketAddr::from(([10, 9, 9, 9], port)));
    let peers = Vec::from_iter((1..).map_while(|port| call(port).ok()));
    assert!(
        peers.len() == 16_384
            && matches!(call(0), Err(Error::Connect { cause: Cause::TooManyPeers, .. }))
    );
    assert_eq!((0..).take_while(|&n| client.try_request(peers[0], NOTE, n).is_ok()).count(), 4096);
    assert_eq!((0..).take_while(|&n| client.post(peers[0], NOTE, n).is_ok()).count(), 65_536);
    assert_eq!(
        (0..9).take_while(|_| client.try_request(peers[1], ECHO, &[0; 200_000]).is_ok()).count(),
        2
    );

    client.disconnect(peers[0]);
    let requests = returned(client.poll());
    assert_eq!(
        (requests.len(), requests[0].failure()),
        (69_632, Failure::Disconnected(Cause::Closed))
    );
    assert!(client.wait().on(peers[0]).timeout(PATIENCE).until(|_| false).is_err());
    rig.network().kill(client.local_addr());
}
