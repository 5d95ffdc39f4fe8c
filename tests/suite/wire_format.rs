//! Wire format 1, byte for byte. If this fails, peers of earlier releases no longer understand us.

use std::fmt::Write;

use amcell::cell::VirtualCircuit;
use amcell::{Builder, Key, RequestId};

use crate::rig::{ECHO, NOTE, Rig, idle, logging, millis};

/// A seeded exchange with every kind of cell in it, one datagram to a line.
fn transcript(format: u8, configure: fn(&mut Builder)) -> String {
    let rig = Rig::perfect();
    let datagrams = rig.record();
    let [server, client] = [(); 2].map(|()| {
        let mut builder = logging().0;
        configure(builder.newest_format(format));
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
    let mut text = String::new();
    for (from, _, bytes) in datagrams.lock().unwrap().iter() {
        let hex: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        writeln!(text, "{} {hex}", if *from == server.address { "<" } else { ">" }).unwrap();
    }
    text
}

#[test]
fn the_bytes_on_the_wire_are_those_of_format_1() {
    let transcripts = [
        transcript(1, |_| {}),
        transcript(1, |builder| _ = builder.key(Key::from_bytes([1; 32]))),
        transcript(2, |builder| {
            _ = builder.bare(VirtualCircuit::new(1, 100), VirtualCircuit::new(1, 100))
        }),
    ];
    let text = transcripts.join("\n");
    assert!(text == include_str!("wire_format_1.txt"), "the wire now carries:\n{text}");
    assert_eq!(RequestId::<()>::named("foobar").number(), 0xBF9C_F968, "names hash by FNV-1a");
}
