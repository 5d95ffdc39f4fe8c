//! The wire, byte for byte, and what a peer may add to it.

use std::fmt::Write;
use std::net::SocketAddr;

use amcell::cell::VirtualCircuit;
#[cfg(feature = "encryption")]
use amcell::sim::Faults;
use amcell::{Builder, Cause, Error, RequestId};

#[cfg(feature = "encryption")]
use crate::modes::Mode;
use crate::proto::hostile::reseal;
use crate::rig::{Datagrams, ECHO, NOTE, Rig, idle, logging, millis};

/// A seeded exchange with every kind of cell in it, one datagram to a line.
fn transcript(configure: impl Fn(&mut Builder, u8)) -> String {
    let rig = Rig::perfect();
    let datagrams = rig.record();
    let [server, client] = [0, 1].map(|side| {
        let mut builder = logging().0;
        configure(&mut builder, side);
        builder
    });
    let (server, mut client, peer) = rig.pair(server, client);
    client.request(peer, ECHO, b"one cell").unwrap();
    client.wait_handled(peer).unwrap();
    rig.network().set_isolated(server.address, true);
    client.request(peer, NOTE, 0x0101_0101_0101_0101).unwrap();
    rig.network().set_isolated(server.address, false);
    client.batch(peer, ECHO, &[0xAB; 410]).unwrap();
    client.batch(peer, RequestId::<()>::new(7), ()).unwrap();
    client.close(peer).unwrap_err();
    idle(&mut client, millis(1));
    lines(&datagrams, server.address)
}

fn lines(datagrams: &Datagrams, server: SocketAddr) -> String {
    let mut text = String::new();
    for (from, _, bytes) in datagrams.lock().unwrap().iter() {
        let hex: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        writeln!(text, "{} {hex}", if *from == server { "<" } else { ">" }).unwrap();
    }
    text
}

#[test]
fn the_bytes_on_a_bare_link_are_those_recorded() {
    let circuit = VirtualCircuit::new(1, 100);
    let text = transcript(|builder, _| _ = builder.bare(circuit, circuit));
    assert!(text == include_str!("wire_format_bare.txt"), "the wire now carries:\n{text}");
    assert_eq!(RequestId::<()>::named("foobar").number(), 0xBF9C_F968, "names hash by FNV-1a");
}

/// An exchange with what only a framed link has: a channel, a status of two cells, a size probe and a
/// move.
#[cfg(feature = "encryption")]
fn further_transcript() -> String {
    let rig = Rig::simulated(1, Faults::none().max_datagram_bytes(9000));
    let datagrams = rig.record();
    let [server, client] = [(); 2].map(|()| {
        let mut builder = logging().0;
        builder.max_datagram_bytes(28 * 53).encrypt(false);
        builder
    });
    let (server, mut client, peer) = rig.pair(server, client);
    let channel = client.open_channel(peer).unwrap();
    for number in 0..12 {
        rig.network().set_faults(Faults::none().loss(if number % 2 == 0 { 1.0 } else { 0.0 }));
        client.request(channel, NOTE, number).unwrap();
    }
    client.close(channel).unwrap();
    client.request(peer, RequestId::<[u8]>::new(7), &[0xCD; 27 * 40]).unwrap();
    client.wait_handled(peer).unwrap_err();
    rig.network().set_public_address(client.local_addr(), "10.0.0.2:2".parse().unwrap());
    client.request(peer, NOTE, 12).unwrap();
    client.close(peer).unwrap();
    idle(&mut client, millis(1));
    lines(&datagrams, server.address)
}

/// Without the feature, a side does not say that it can encrypt.
#[cfg(feature = "encryption")]
#[test]
fn the_bytes_on_a_framed_link_are_those_recorded() {
    let keyed = transcript(|builder, side| Mode::Keyed.apply(builder, side));
    let text = [transcript(|_, _| {}), keyed, further_transcript()].join("\n");
    assert!(text == include_str!("wire_format_framed.txt"), "the wire now carries:\n{text}");
}

#[cfg(feature = "encryption")]
#[test]
fn the_bytes_on_the_wire_are_those_of_each_encrypted_mode() {
    let in_mode = |mode: &Mode| {
        transcript(|builder, side| {
            mode.apply(builder, side);
            builder.epoch_bits(4);
        })
    };
    let text = Vec::from_iter(Mode::ENCRYPTED.iter().map(in_mode)).join("\n");
    assert!(text == include_str!("wire_format_encrypted.txt"), "the wire now carries:\n{text}");
}

/// Has a client send three notes while `change` has each datagram on its way, as if both sides were
/// of a later release. Returns how the client's wait has ended.
fn call_as_later_release(mut change: impl FnMut(&mut Vec<u8>)) -> amcell::Result<()> {
    let rig = Rig::perfect();
    let (held, caught) = std::sync::mpsc::channel();
    rig.network().set_filter(move |from, to, bytes| held.send((from, to, bytes.to_vec())).is_err());
    let (builder, log) = logging();
    let (mut server, mut client) = (rig.bind(builder), rig.bind(logging().0));
    let peer = client.start_connect(server.local_addr())?;
    for round in 0..30 {
        if round % 10 == 0 {
            client.post(peer, NOTE, round / 10)?;
        }
        for (from, to, mut bytes) in caught.try_iter() {
            change(&mut bytes);
            reseal(&mut bytes);
            rig.network().inject(from, to, &bytes);
        }
        idle(&mut server, millis(1));
        client.poll()?;
    }
    client.wait().on(peer).keep_returned().timeout(millis(1000)).until_handled()?;
    assert_eq!(server[log].notes, [0, 1, 2]);
    for counters in [server.counters(), client.counters()] {
        assert_eq!((counters.drops.duplicate, counters.drops.malformed), (0, 0));
    }
    [&server, &client].into_iter().for_each(|end| rig.network().kill(end.local_addr()));
    Ok(())
}

#[test]
fn later_formats_features_flags_and_control_cells_are_ignored() {
    let mut changed = [0; 3];
    let outcome = call_as_later_release(|bytes| {
        if let 0xC1 | 0xC2 = bytes[5] {
            // Format 9, every feature but encryption, and all of the reserved bytes.
            bytes[23..35].fill(0xF8);
            bytes[23] = 9;
            changed[0] += 1;
        } else if bytes[5] == 0xC0 && bytes.len() > 53 {
            let has_status = bytes[58] == 0xCF;
            bytes[59] |= if has_status { 0x80 } else { 0 };
            let (at, mut unknown) = (if has_status { 106 } else { 53 }, bytes[53..106].to_vec());
            unknown[5] = 0xC9;
            bytes.splice(at..at, unknown);
            changed[1 + usize::from(has_status)] += 1;
        }
    });
    assert!(outcome.is_ok() && !changed.contains(&0), "{outcome:?} {changed:?}");
}

#[test]
fn a_refusal_with_a_later_code_ends_the_call_at_once() {
    let outcome = call_as_later_release(|bytes| {
        if bytes[5] == 0xC2 {
            bytes[5] = 0xC5;
            bytes[15..35].fill(0);
            bytes[22] = 200;
        }
    });
    assert!(
        matches!(
            outcome,
            Err(Error::Connect { cause: Cause::Refused, .. }
                | Error::Disconnected { cause: Cause::Refused, .. })
        ),
        "{outcome:?}"
    );
}
