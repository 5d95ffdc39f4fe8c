//! What encryption hides, and what someone on the path cannot do to it.

use std::collections::HashSet;
use std::net::SocketAddr;

use amcell::cell::{Cell, VirtualCircuit};
use amcell::sim::Faults;
use amcell::{Builder, Endpoint, Error, Key};

use crate::modes::{Mode, identity};
use crate::proto::hostile::reseal;
use crate::rig::{
    Datagrams, ECHO, ECHOED, NOTE, Rig, connect_failure, idle, logging, millis, on_every_rig,
};

const JOIN: u8 = 0xC3;
const WELCOME: u8 = 0xC4;
/// Bytes 5 and 6 of an encrypted datagram.
const ENCRYPTED_LINK: [u8; 2] = [0xC0, 0x82];

fn bytes_of(datagrams: &Datagrams) -> Vec<Vec<u8>> {
    datagrams.lock().unwrap().drain(..).map(|(_, _, bytes)| bytes).collect()
}

/// The datagrams of a whole connection, in which each of `messages` is echoed.
fn record_echoes(mode: Mode, messages: &[&[u8]]) -> Vec<Vec<u8>> {
    let rig = Rig::perfect();
    let (datagrams, (builder, log)) = (rig.record(), mode.logging(1));
    let (_server, mut client, peer) = rig.pair(mode.logging(0).0, builder);
    assert_eq!(client.is_encrypted(peer), mode.is_encrypted());
    for message in messages {
        client.request(peer, ECHO, message).and_then(|()| client.wait_handled(peer)).unwrap();
    }
    client.close(peer).unwrap();
    assert!(client[log].echoes == messages);
    bytes_of(&datagrams)
}

#[test]
fn a_recording_shows_no_payload_or_handler_and_every_cell_is_valid() {
    let long = b"secret".repeat(3000);
    for &mode in Mode::PROTECTED {
        let datagrams = record_echoes(mode, &[b"secret", &long[..40], &long[..400], &long]);
        assert!(datagrams.iter().all(|datagram| datagram.len() % 53 == 0));
        let wire = datagrams.concat();
        assert!(wire.as_chunks().0.iter().all(|&cell| Cell::from_bytes(cell).verify().is_ok()));
        for telltale in [*b"secr", ECHO.number().to_be_bytes(), ECHOED.number().to_be_bytes()] {
            let shows = wire.windows(4).any(|bytes| bytes == telltale);
            assert_eq!(shows, !mode.is_encrypted(), "{mode:?}");
        }
    }
}

#[test]
fn messages_of_as_many_cells_look_alike() {
    for &mode in Mode::PROTECTED {
        let [short, long] = [[&[][..], &[1; 41]], [&[1; 40], &[1; 80]]].map(|messages| {
            let wire = record_echoes(mode, &messages).concat();
            Vec::from_iter(
                wire.as_chunks().0.iter().map(|&it| Cell::from_bytes(it).length_indicator()),
            )
        });
        assert_eq!(short == long, mode.is_encrypted(), "{mode:?}");
    }
}

#[test]
fn no_nonce_or_ciphertext_repeats_through_resends_moves_and_new_connections() {
    for &mode in Mode::ENCRYPTED {
        let rig = Rig::simulated(1, Faults::hostile());
        let datagrams = rig.record();
        let (server, mut client, mut peer) = rig.pair(mode.logging(0).0, mode.logging(1).0);
        for port in 1..4 {
            let channel = client.open_channel(peer).unwrap();
            for round in 0..10 {
                client.request([peer, channel][round % 2], ECHO, &[0; 4000]).unwrap();
            }
            rig.network().set_public_address(client.local_addr(), ([10, 1, 0, 1], port).into());
            client.wait().until_handled().and_then(|()| client.close(peer)).unwrap();
            peer = client.connect(server.address).unwrap();
        }
        assert!(client.counters().cells_retransmitted > 100);
        let (mut nonces, mut texts) = (HashSet::new(), HashSet::new());
        for datagram in bytes_of(&datagrams).iter().filter(|it| it[5..7] == ENCRYPTED_LINK) {
            // The receiver's ID and the position.
            assert!(nonces.insert(datagram[7..19].to_vec()));
            assert!(datagram.chunks(53).skip(1).all(|cell| texts.insert(cell[11..51].to_vec())));
        }
        assert!(texts.len() > 6000);
    }
}

/// Has side 1 call side 0 and send a note, while `meddle` has each datagram on its way. Returns whether
/// the note has run, which it may only do encrypted, and on the terms that the sides have offered.
fn call_past(modes: [Mode; 2], mut meddle: impl FnMut(&mut Vec<u8>)) -> bool {
    let rig = Rig::perfect();
    let (held, caught) = std::sync::mpsc::channel();
    rig.network().set_filter(move |from, to, bytes| held.send((from, to, bytes.to_vec())).is_err());
    let [(mut server, log), (mut client, _)] = [0, 1].map(|side| {
        let (mut builder, log) = modes[usize::from(side)].logging(side);
        builder.max_message_bytes(5000);
        (rig.bind(builder), log)
    });
    let peer = client.start_connect(server.local_addr()).unwrap();
    client.post(peer, NOTE, 7).unwrap();
    for _ in 0..12 {
        for (from, to, mut bytes) in caught.try_iter() {
            assert!(bytes[5] != ENCRYPTED_LINK[0] || bytes[6] == ENCRYPTED_LINK[1]);
            meddle(&mut bytes);
            reseal(&mut bytes);
            rig.network().inject(from, to, &bytes);
        }
        idle(&mut server, millis(1));
        let _ = client.poll();
    }
    for end in [&server, &client] {
        for peer in end.peers() {
            assert!(end.is_encrypted(peer) && end.max_message_bytes(peer) == 5000);
        }
    }
    [&server, &client].into_iter().for_each(|end| rig.network().kill(end.local_addr()));
    assert!(server[log].notes.len() <= 1);
    server[log].notes == [7]
}

#[test]
fn a_handshake_that_is_altered_anywhere_opens_nothing_on_other_terms() {
    for &mode in Mode::ENCRYPTED {
        let mut originals = Vec::new();
        assert!(call_past([mode; 2], |bytes| originals.push(bytes.clone())));
        for original in &originals[..4] {
            for at in (0..original.len()).filter(|at| (5..51).contains(&(at % 53))) {
                let has_run = call_past([mode; 2], |bytes| {
                    if bytes[5] == original[5] {
                        bytes[at] ^= 1 << (at % 8);
                    }
                });
                let (cell, offset) = (&original[at / 53 * 53..], at % 53);
                let is_bound = match original[5] {
                    JOIN | WELCOME if at < 53 => offset > 5,
                    JOIN | WELCOME => offset < 7 + usize::from(cell[6]),
                    _ => ![Mode::Identified, Mode::Anonymous].contains(&mode),
                };
                assert!(!(has_run && is_bound), "{mode:?}: byte {at} of {:#x}", original[5]);
            }
        }
    }
}

#[test]
fn an_offer_of_encryption_cannot_be_stripped() {
    use Mode::*;
    let pairs = [[Keyed, Encrypted], [Encrypted, Keyed], [Encrypted; 2], [Identified; 2]];
    for modes in pairs.into_iter().chain([[Open, Identified], [Identified, Open]]) {
        // Each bit of `kinds` has one of hello, challenge, join and welcome stripped.
        for (kinds, features, format) in (1..16).flat_map(|it| [(it, 0, 1), (it, 0, 2), (it, 1, 2)])
        {
            let has_run = call_past(modes, |bytes| match bytes[5] ^ 0xC0 {
                kind @ 1..=4 if kinds >> (kind - 1) & 1 == 0 => {}
                1 | 2 => bytes[23..26].copy_from_slice(&[format, 0, features]),
                3 | 4 => {
                    (bytes[6], bytes[24]) = (format, features);
                    bytes.truncate(53);
                }
                _ => {}
            });
            // What a keyed side says is that it can encrypt, so writing that changes nothing.
            let is_unchanged =
                features == 1 && modes[usize::from(kinds == 1)] == Keyed && kinds < 3;
            assert_eq!(has_run, is_unchanged, "{modes:?} {kinds:04b} {features} {format}");
        }
    }
}

#[test]
fn either_side_can_ask_for_encryption_and_it_takes_no_extra_round_trip() {
    use Mode::*;
    for [theirs, ours] in [
        [Keyed, Encrypted],
        [Encrypted, Keyed],
        [Identified; 2],
        [Keyed; 2],
        [Open, Anonymous],
        [Anonymous, Open],
    ] {
        let rig = Rig::simulated(1, Faults::none().latency(millis(1)));
        let (server, mut client, peer) = rig.pair(theirs.logging(0).0, ours.logging(1).0);
        assert_eq!(rig.network().elapsed(), millis(4));
        let channel = client.open_channel(peer).unwrap();
        client.request(channel, NOTE, 1).and_then(|()| client.wait_handled(channel)).unwrap();
        for end in [&server.stop(), &client] {
            let verdicts = Vec::from_iter(end.peers().map(|peer| end.is_encrypted(peer)));
            assert_eq!(verdicts, [theirs.is_encrypted() || ours.is_encrypted(); 2]);
        }
    }
}

#[test]
fn each_mismatch_is_told_apart_quickly() {
    use Mode::*;
    type Side = (Mode, fn(&mut Builder));
    let plain = |mode| -> Side { (mode, |_| {}) };
    let other_key = |mode| -> Side { (mode, |it| _ = it.key(Key::from_bytes([2; 32]))) };
    let other_identity = |mode| -> Side { (mode, |it| _ = it.identity(identity(2))) };
    let cases = [
        (plain(Encrypted), other_key(Encrypted), "WrongKey"),
        (plain(KeyedAndIdentified), other_key(KeyedAndIdentified), "WrongKey"),
        (plain(Encrypted), plain(Open), "KeyRequired"),
        (plain(Open), plain(Encrypted), "KeyUnexpected"),
        (plain(Encrypted), plain(Anonymous), "KeyRequired"),
        (plain(Identified), plain(Anonymous), "IdentityRequired"),
        (plain(Identified), plain(Open), "IdentityRequired"),
        (plain(KeyedAndIdentified), plain(Encrypted), "IdentityRequired"),
        (plain(Open), plain(Identified), "IdentityUnexpected"),
        (other_identity(Identified), plain(Identified), "WrongServer"),
        (other_identity(KeyedAndIdentified), plain(KeyedAndIdentified), "WrongServer"),
        (plain(Identified), other_identity(Identified), "UnknownClient"),
        (plain(KeyedAndIdentified), other_identity(KeyedAndIdentified), "UnknownClient"),
    ];
    for (theirs, ours, cause) in cases {
        let rig = Rig::perfect();
        let [(server, log), (mut client, _)] =
            [(0, theirs), (1, ours)].map(|(side, (mode, change))| {
                let (mut builder, log) = mode.logging(side);
                change(&mut builder);
                (rig.bind(builder), log)
            });
        let server = rig.serve(server);
        assert_eq!(format!("{:?}", connect_failure(client.connect(server.address))), cause);
        assert!(rig.network().elapsed() < millis(300) && server.stop()[log].events.is_empty());
    }
}

#[test]
fn encrypted_messages_cross_every_transport_and_reach_the_endpoint_itself() {
    on_every_rig(|rig| {
        for mode in Mode::ENCRYPTED {
            let (mut builder, log) = mode.logging(1);
            builder.epoch_bits(8);
            let (_server, mut client, peer) = rig.pair(mode.logging(0).0, builder);
            let messages = [0, 40, 41, 400, 1040, 200_000].map(|size| vec![size as u8; size]);
            messages.iter().try_for_each(|message| client.request(peer, ECHO, message)).unwrap();
            client.wait_handled(peer).unwrap();
            assert!(client[log].echoes == messages);

            // Side 1 expects and admits side 0, and now is side 0 as well.
            let (mut builder, log) = mode.logging(1);
            if [Mode::Identified, Mode::KeyedAndIdentified].contains(mode) {
                builder.identity(identity(0));
            }
            let mut alone = rig.bind(builder);
            let own = alone.connect(alone.local_addr()).unwrap();
            alone.request(own, ECHO, &messages[4]).and_then(|()| alone.wait_handled(own)).unwrap();
            assert!(alone[log].echoes == messages[4..5]);
        }
    });
}

#[test]
fn settings_that_cannot_encrypt_are_refused_by_name() {
    let circuit = VirtualCircuit::new(1, 100);
    let public = identity(0).public_key();
    let mistake = |outcome: amcell::Result<()>| match outcome {
        Err(Error::Config(text)) => text,
        other => panic!("{other:?}"),
    };
    let bind = |builder: &mut Builder| mistake(builder.bind("127.0.0.1:0").map(drop));
    assert!(bind(Endpoint::builder().server_key(public)).contains("need an `identity`"));
    for mode in Mode::ENCRYPTED {
        assert!(bind(mode.logging(0).0.bare(circuit, circuit)).contains("bare link"));
    }
    let (rig, address) = (Rig::perfect(), SocketAddr::from(([10, 0, 0, 2], 1)));
    let unnamed = rig.bind(logging().0).connect_with_server_key(address, public);
    assert!(mistake(unnamed.map(drop)).contains("has an `identity`"));
    let mut builder = logging().0;
    builder.identity(identity(1));
    assert!(mistake(rig.bind(builder).connect(address).map(drop)).contains("server's public key"));
}
