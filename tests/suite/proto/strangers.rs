//! Keys, limits, and traffic from those who should not be sending.

use std::net::SocketAddr;

use amcell::{Builder, Cause, Failure, Key, State};

use crate::modes::Mode;
use crate::proto::hostile::reseal;
use crate::rig::{
    ECHO, Log, NOTE, Rig, connect_failure, idle, logging, millis, on_every_rig, returned,
};

fn keyed(key: Option<u8>) -> (Builder, State<Log>) {
    let (mut builder, log) = logging();
    if let Some(byte) = key {
        builder.key(Key::from_bytes([byte; 32]));
    }
    (builder, log)
}

/// A hello in the given version of the wire format.
pub fn hello(version: u8) -> [u8; 53] {
    let mut bytes = [0; 53];
    bytes[5..7].copy_from_slice(&[0xC1, version]);
    bytes[22..24].copy_from_slice(&[1, 2]);
    reseal(&mut bytes);
    bytes
}

#[test]
fn a_wrong_or_missing_key_says_so() {
    on_every_rig(|rig| {
        for (theirs, ours, cause) in [
            (Some(1), Some(2), Cause::WrongKey),
            (Some(1), None, Cause::KeyRequired),
            (None, Some(1), Cause::KeyUnexpected),
        ] {
            let (builder, log) = keyed(theirs);
            let server = rig.serve(rig.bind(builder));
            assert_eq!(connect_failure(rig.bind(keyed(ours).0).connect(server.address)), cause);
            assert!(server.stop()[log].events.is_empty());
        }
    });
}

#[test]
fn keys_are_read_as_people_save_them_and_never_shown() {
    let key = Key::generate().unwrap();
    let path = std::env::temp_dir().join(format!("amcell-test-{}.key", std::process::id()));
    let hex = key.to_hex();
    let utf16 = format!("\u{feff}{hex}\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [
        format!("\u{feff}{}\r\n", hex.to_uppercase()).into_bytes(),
        format!(" {hex}\n\n").into_bytes(),
        utf16,
    ] {
        std::fs::write(&path, bytes).unwrap();
        assert_eq!(Key::load(&path).unwrap(), key);
    }
    assert!(key.save(&path).is_err(), "an existing file is never overwritten");
    std::fs::write(&path, &hex[1..]).unwrap();
    let shown = format!("{} {key:?}", Key::load(&path).unwrap_err());
    assert!(shown.contains("64 hex digits") && !shown.contains(&hex[8..16]));
    std::fs::remove_file(path).unwrap();
}

#[test]
fn forged_altered_and_replayed_traffic_runs_no_handler() {
    Mode::PROTECTED.iter().copied().for_each(forge_alter_and_replay);
}

fn forge_alter_and_replay(mode: Mode) {
    let rig = Rig::perfect();
    let (network, datagrams) = (rig.network(), rig.record());
    let (builder, log) = mode.logging(0);
    let (server, mut client, peer) = rig.pair(builder, mode.logging(1).0);
    (0..3).try_for_each(|number| client.request(peer, NOTE, number)).unwrap();
    client.wait_handled(peer).unwrap();
    let recorded = datagrams.lock().unwrap().clone();
    let replay = || {
        for (from, to, bytes) in recorded.iter().chain(recorded.iter().rev()) {
            network.inject(*from, *to, bytes);
            network.inject(*to, *from, bytes);
            network.sleep(millis(1)).unwrap();
        }
    };
    replay();
    // Every bit is flipped in turn with the checksums made right, which also moves sequence
    // numbers.
    for (from, to, bytes) in &recorded {
        for bit in 0..bytes.len() * 8 {
            let mut altered = bytes.clone();
            altered[bit / 8] ^= 1 << (bit % 8);
            reseal(&mut altered);
            network.inject(*from, *to, &altered);
        }
    }
    idle(&mut client, millis(1000));
    client.request(peer, NOTE, 3).unwrap();
    client.close(peer).unwrap();
    // With the connection over and its cookie still good, the whole set-up is played again.
    replay();
    let server = server.stop();
    assert_eq!((&server[log].notes[..], server[log].events.len()), (&[0, 1, 2, 3][..], 2));
    assert!(server.counters().drops.unauthenticated > 1000);
}

#[test]
fn a_stranger_is_sent_no_more_than_it_sent_and_takes_no_place() {
    Mode::ALL.iter().copied().for_each(replay_from_elsewhere);
}

fn replay_from_elsewhere(mode: Mode) {
    let rig = Rig::perfect();
    let datagrams = rig.record();
    let (mut builder, _) = mode.logging(0);
    builder.max_peers(1);
    let (server, mut client, peer) = rig.pair(builder, mode.logging(1).0);
    client.request(peer, ECHO, &[0; 100]).unwrap();
    client.close(peer).unwrap();
    idle(&mut client, millis(10));
    let recorded = std::mem::take(&mut *datagrams.lock().unwrap());
    let mut answered = 0;
    for (port, (_, _, bytes)) in (1..).zip(recorded.iter().cycle().take(2000)) {
        rig.network().inject(SocketAddr::from(([10, 9, 9, 9], port)), server.address, bytes);
        rig.network().sleep(millis(1)).unwrap();
        let answer: usize =
            datagrams.lock().unwrap().drain(..).map(|(_, _, bytes)| bytes.len()).sum();
        assert!(answer <= bytes.len());
        answered += answer;
    }
    assert!(answered > 0);
    client.connect(server.address).unwrap();
    let before = rig.network().elapsed();
    let refused = rig.bind(mode.logging(1).0).connect(server.address);
    assert_eq!(connect_failure(refused), Cause::TooManyPeers);
    assert!(rig.network().elapsed() - before < millis(300));
}

#[test]
fn reassembly_is_refused_past_its_limit() {
    let rig = Rig::perfect();
    let ((mut server, _), (client, log)) = (logging(), logging());
    server.max_reassembly_bytes(10_000);
    let (_server, mut client, peer) = rig.pair(server, client);
    for size in [10_001, 10_000, 10_000] {
        client.request(peer, ECHO, &vec![0; size]).unwrap();
    }
    client.wait().keep_returned().until_handled().unwrap();
    assert_eq!(
        Vec::from_iter(returned(client.poll()).iter().map(|request| request.failure())),
        [Failure::Overloaded]
    );
    assert_eq!(client[log].echoes.len(), 2);
}

/// amcell 0.1 has wire format 1, and so sends zero where a hello or a challenge names a newer one.
#[test]
fn a_version_mismatch_names_both_versions() {
    let rig = Rig::perfect();
    let (network, datagrams) = (rig.network(), rig.record());
    let last = || datagrams.lock().unwrap().pop().unwrap().2;
    let (mut endpoint, other) = (rig.bind(logging().0), "10.0.0.2:9".parse().unwrap());
    let mut old_hello = hello(1);
    old_hello[23..26].fill(0);
    reseal(&mut old_hello);
    for hello in [old_hello, hello(3)] {
        network.inject(other, endpoint.local_addr(), &hello);
        idle(&mut endpoint, millis(1));
        assert_eq!(last()[5..7], [0xC5, 2], "a refusal that names format 2");
    }

    let (old_challenge, later_refusal) = ([0xC2, 1], [0xC5, 3]);
    for (start, theirs) in [(old_challenge, 1), (later_refusal, 3)] {
        let (held, caught) = std::sync::mpsc::channel();
        network.set_filter(move |_, _, bytes| held.send(bytes.to_vec()).is_err());
        let peer = endpoint.start_connect(other).unwrap();
        let mut answer = caught.recv().unwrap();
        answer[5..7].copy_from_slice(&start);
        answer.copy_within(15..23, 7);
        answer[15..35].fill(0);
        reseal(&mut answer);
        network.inject(other, endpoint.local_addr(), &answer);
        let error = endpoint.wait().on(peer).until(|_| false).unwrap_err().to_string();
        assert!(error.contains(&format!("wire format {theirs}, and this side 2")), "{error}");
    }
}

#[test]
fn a_mirror_cannot_pass_for_a_peer() {
    Mode::PROTECTED.iter().for_each(|mode| call_a_mirror(mode.logging(0)));
    // This one would admit itself, and expects a server with its own public key.
    #[cfg(feature = "encryption")]
    {
        let ((mut builder, log), identity) =
            (Mode::Identified.logging(0), crate::modes::identity(1));
        builder.identity(identity);
        call_a_mirror((builder, log));
    }
}

fn call_a_mirror((builder, log): (Builder, State<Log>)) {
    let rig = Rig::perfect();
    let datagrams = rig.record();
    let (mut endpoint, mirror) = (rig.bind(builder), rig.bind(logging().0));
    rig.network().set_isolated(mirror.local_addr(), true);
    endpoint.start_connect(mirror.local_addr()).unwrap();
    for _ in 0..50 {
        for (from, _, bytes) in std::mem::take(&mut *datagrams.lock().unwrap()) {
            rig.network().set_isolated(mirror.local_addr(), false);
            rig.network().inject(mirror.local_addr(), from, &bytes);
            rig.network().set_isolated(mirror.local_addr(), true);
        }
        idle(&mut endpoint, millis(1));
    }
    assert!(endpoint.counters().datagrams_received >= 3 && endpoint[log].events.is_empty());
}

#[test]
fn an_endpoint_that_only_dials_out_runs_nothing_for_a_stranger() {
    let rig = Rig::Udp;
    let (publisher, (mut builder, log)) = (rig.serve(rig.bind(logging().0)), logging());
    let mut subscriber = builder.bind_any().unwrap();
    let port = ("127.0.0.1", subscriber.local_addr().port());
    subscriber.connect(publisher.address).unwrap();
    let refusal = rig.bind(logging().0).connect(port).unwrap_err().to_string();
    assert!(refusal.contains("accepts no connections"), "{refusal}");

    // Those that it has called can send it requests, and it can call itself.
    let mut publisher = publisher.stop();
    let back = publisher.connect(port).unwrap();
    publisher.request(back, NOTE, 1).unwrap();
    subscriber.poll_until(|it| it[log].notes == [1]).unwrap();
    subscriber.connect(port).unwrap();
    assert_eq!(subscriber.peers().count(), 2);
}

#[test]
fn the_builder_can_say_whether_connections_are_accepted() {
    let open = logging().0.accept_connections(true).bind_any().unwrap();
    let closed = logging().0.accept_connections(false).bind("127.0.0.1:0").unwrap();
    let mut caller = Rig::Udp.bind(logging().0);
    caller.connect(("127.0.0.1", open.local_addr().port())).unwrap();
    assert_eq!(connect_failure(caller.connect(closed.local_addr())), Cause::NotAccepting);
}
