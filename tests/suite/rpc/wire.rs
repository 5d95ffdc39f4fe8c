//! The bytes of each RPC message, as `docs/wire-format.md` gives them.
//!
//! A sample is words: hex digits, `'text'`, `N` for the call's number, `????????` for any check
//! word, and a last `..` for a reason
//! whose wording is free.

use std::collections::VecDeque;

use amcell::rpc::{Caller, Responder, Rpc, Sink, service};
use amcell::{Endpoint, Peer, ReplyId, RequestId, State};

use crate::rig::{PATIENCE, Rig, builder, millis};
use crate::rpc::around::guard;

pub const ANSWER: &str = "amcell.rpc.answer";
pub const LATE: &str = "amcell.rpc.late-answer";
pub const UPLOAD: &str = "amcell.rpc.upload";
const STEER: &str = "amcell.rpc.steer";
const PING: &str = "amcell.rpc.ping/Postcard";
const LONG: &str = "amcell.rpc.long-answers";

pub const IS_STREAM: u32 = 1 << 30;
pub const HAS_UPLOAD: u32 = 1 << 29;

/// A check word in hex, worked out as the manual says from the names of the `arguments` and the
/// `parts` of the value.
pub fn check(flags: u32, arguments: &[&str], parts: &str) -> String {
    const PARTS: &str = "bool u8 i8 unsigned signed f32 f64 char text none some unit variant tuple struct end list map";
    let mix = |hash: u64, word: u64| {
        let product = u128::from(hash ^ word) * 0x9E37_79B9_7F4A_7C15;
        (product >> 64) as u64 ^ product as u64
    };
    let mut hash = 0x243F_6A88_85A3_08D3;
    for name in arguments {
        let mut padded = name.as_bytes().to_vec();
        padded.resize(name.len() / 8 * 8 + 8, 0);
        let words = padded.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word));
        hash = words.fold(mix(hash, name.len() as u64), mix);
    }
    for part in parts.split(' ') {
        hash = mix(hash, 1 + PARTS.split(' ').position(|known| known == part).unwrap() as u64);
    }
    format!("{:08x}", 1 << 31 | flags | hash as u32 & (HAS_UPLOAD - 1))
}

type Received = VecDeque<(&'static str, Peer, Vec<u8>)>;

/// An endpoint with no RPC layer, which sends and expects samples.
pub struct Raw {
    pub endpoint: Endpoint,
    received: State<Received>,
    /// The channel that it sends on, and the call's number. A call that it receives sets both.
    peer: Option<Peer>,
    pub number: u32,
    skips_checks: bool,
}

impl Raw {
    fn new(rig: &Rig) -> Self {
        let mut builder = builder();
        let received = builder.state(Received::new());
        builder.on_reply_with(ReplyId::<[u8]>::named(ANSWER), received, |all, reply, bytes| {
            all.push_back((ANSWER, reply.peer(), bytes.to_vec()))
        });
        let procedures = [
            "Wire.add/Postcard",
            "Wire.count/Postcard",
            "Wire.sum/Postcard",
            "Packed.echo/MessagePack",
        ];
        for name in [LATE, UPLOAD, STEER, PING, LONG].into_iter().chain(procedures) {
            builder.on_request_with(
                RequestId::<[u8]>::named(name),
                received,
                move |all, it, bytes| all.push_back((name, it.peer(), bytes.to_vec())),
            );
        }
        Self {
            endpoint: rig.bind(builder),
            received,
            peer: None,
            number: 0x0102_0304,
            skips_checks: false,
        }
    }

    pub fn connect(rig: &Rig, address: std::net::SocketAddr) -> Self {
        let mut raw = Self::new(rig);
        raw.peer = Some(raw.endpoint.connect(address).unwrap());
        raw
    }

    fn bytes(&self, sample: &str) -> Vec<u8> {
        let hex = |digits: &[u8]| u8::from_str_radix(str::from_utf8(digits).unwrap(), 16).unwrap();
        let bytes = sample.split_whitespace().flat_map(|word| match word {
            "N" => self.number.to_be_bytes().to_vec(),
            ".." => Vec::new(),
            "????????" => vec![0; 4],
            text if text.starts_with('\'') => text.trim_matches('\'').into(),
            digits => digits.as_bytes().chunks(2).map(hex).collect(),
        });
        bytes.collect()
    }

    pub fn send(&mut self, handler: &'static str, sample: &str) -> &mut Self {
        let (id, bytes) = (RequestId::<[u8]>::named(handler), self.bytes(sample));
        self.endpoint.request(self.peer.unwrap(), id, &bytes).unwrap();
        self
    }

    /// Checks the next message, and returns the channel that it came on.
    #[track_caller]
    pub fn expect(&mut self, handler: &str, sample: &str) -> Peer {
        let key = self.received;
        // An async client also pings, on its first channel, a server that keeps it waiting.
        let has_next = |context: &mut amcell::Context| {
            let is_first = |peer| context.connection_of(peer) == Some(peer);
            let mut checks = context[key].iter().map(|it| it.0 == PING && is_first(it.1));
            checks.position(|is_check| !(is_check && self.skips_checks))
        };
        let mut next = None;
        let wait = self.endpoint.wait().timeout(PATIENCE);
        wait.until(|context| {
            next = has_next(context);
            next.is_some()
        })
        .unwrap();
        self.endpoint[key].drain(..next.unwrap());
        let (name, peer, mut bytes) = self.endpoint[key].pop_front().unwrap();
        if ![ANSWER, LATE, UPLOAD, STEER, LONG].contains(&name) {
            (self.peer, self.number) =
                (Some(peer), u32::from_be_bytes(*bytes.first_chunk().unwrap()));
        }
        let expected = self.bytes(sample);
        if let Some((before, _)) = sample.split_once("????????") {
            bytes[self.bytes(before).len()..][..4].fill(0);
        }
        if sample.ends_with("..") {
            bytes.truncate(expected.len());
        }
        assert_eq!((name, format!("{bytes:02x?}")), (handler, format!("{expected:02x?}")));
        peer
    }
}

service! {
    trait Wire for WireClient {
        fn add(a: u32, b: u32) -> u32;
        fn read(key: String) -> Option<String>;
        fn zeros(count: usize) -> Vec<u8>;
        deferred never();
        stream count(to: u8) -> u8;
    }
}

impl Wire for Vec<Responder<()>> {
    fn add(&mut self, _: &mut Caller, a: u32, b: u32) -> u32 {
        a + b
    }

    fn read(&mut self, caller: &mut Caller, key: String) -> Option<String> {
        caller.metadata().get(&key).map(String::from)
    }

    fn zeros(&mut self, _: &mut Caller, count: usize) -> Vec<u8> {
        vec![0; count]
    }

    fn never(&mut self, _: &mut Caller, responder: Responder<()>) {
        self.push(responder);
    }

    fn count(&mut self, _: &mut Caller, to: u8, sink: Sink<u8>) {
        sink.feed(0..to);
    }
}

#[test]
fn a_server_reads_and_writes_the_samples() {
    let (rig, mut builder) = (Rig::perfect(), builder());
    let (rpc, parked) = (Rpc::install(&mut builder), Wire::serve(Vec::new(), &mut builder));
    let mut server = rig.bind(builder);
    rpc.intercept_incoming(&mut server, guard).unwrap();
    let address = server.local_addr();
    let server = rig.spawn(move || {
        server.poll_until(|server| server[parked].len() == 3).unwrap();
        rpc.drain(&mut server, millis(1000)).unwrap_err();
    });
    let raw = &mut Raw::connect(&rig, address);
    let (nothing, number, byte) =
        (check(0, &[], "unit"), check(0, &[], "unsigned"), check(0, &[], "u8"));
    let add = check(0, &["a", "b"], "tuple unsigned unsigned end");
    let read = check(0, &["key"], "tuple text end");
    let zeros = check(0, &["count"], "tuple unsigned end");
    let some_text = check(0, &[], "some text");
    for (handler, call, answer) in [
        (PING, format!("N {nothing}"), "N 00 000000"),
        ("Wire.add/Postcard", format!("N {add} ac02 01"), &format!("N {number} ad02")),
        ("Wire.add/Postcard", format!("N 00000000 {add} ac02 01"), &format!("N {number} ad02")),
        ("Wire.add/Postcard", format!("80000001 {add} ac02 01"), "80000001 00 000000"),
        ("Wire.add/Postcard", format!("N {add} 01"), "N 03 000000 .."),
        ("Wire.add/Postcard", format!("N {zeros} 01 01"), "N 03 000000 .."),
        (
            "Wire.read/Postcard",
            format!("N 40000000 02 0001 'a' 0000 0001 'k' 0002 c3a9 {read} 01 'k'"),
            &format!("N {some_text} 01 02 c3a9"),
        ),
        ("Wire.read/Postcard", "N 40000000 01 0001".into(), "N 03 000000 .."),
        (
            "Wire.read/Postcard",
            format!("N 400003e8 01 0002 'no' 0003 'why' {read} 00"),
            "N 0d 000000 00 'why'",
        ),
        ("Wire.zeros/Postcard", format!("N {zeros} 80808008"), "N 0a 000000"),
    ] {
        raw.send(handler, &call).expect(ANSWER, answer);
    }

    let count = check(IS_STREAM, &["to"], "tuple u8 end");
    raw.send("Wire.count/Postcard", &format!("N {count} 41")).expect(LATE, "N 0b 000000");
    (0..64).for_each(|item| _ = raw.expect(LATE, &format!("N 01 {item:06x} {byte} {item:02x}")));
    raw.send(STEER, "N 00000020").expect(LATE, &format!("N 01 000040 {byte} 40"));
    raw.expect(LATE, "N 02 000041");

    let first = raw.peer.unwrap();
    let second = raw.endpoint.open_channel(first).unwrap();
    raw.endpoint.request(second, RequestId::<[u8]>::named(LONG), &[]).unwrap();
    raw.endpoint.wait_handled(second).unwrap();
    let channel = raw
        .send("Wire.zeros/Postcard", &format!("N {zeros} 808002"))
        .expect(LATE, "N ???????? 808002 ..");
    assert_eq!(channel, second);

    raw.send("Wire.never/Postcard", &format!("N 00000005 {nothing}")).expect(LATE, "N 08 000000");
    raw.send("Wire.never/Postcard", &format!("N {nothing}"))
        .send(STEER, "N 00000000")
        .expect(LATE, "N 09 000000");
    // The third call of `never` starts the drain, and is ended by it.
    raw.send("Wire.never/Postcard", &format!("N {nothing}")).endpoint.wait_handled(first).unwrap();
    raw.send("Wire.add/Postcard", &format!("00000009 {add} 01 01"))
        .expect(ANSWER, "00000009 0e 000000");
    raw.send(PING, &format!("00000009 {nothing}")).expect(ANSWER, "00000009 0e 000000");
    raw.expect(LATE, "N 0f 000000 ..");
    raw.endpoint.close_all().unwrap();
    server();
}

fn client_of(rig: &Rig, raw: &Raw) -> (Endpoint, Rpc, Peer) {
    let mut builder = builder();
    let (rpc, mut client) = (Rpc::install(&mut builder), rig.bind(builder));
    let peer = client.connect(raw.endpoint.local_addr()).unwrap();
    (client, rpc, peer)
}

#[test]
fn a_client_writes_and_reads_the_samples() {
    let rig = Rig::perfect();
    let raw = &mut Raw::new(&rig);
    let (mut client, rpc, peer) = client_of(&rig, raw);
    let (client, wire) = (&mut client, WireClient::new(rpc, peer));
    let add = check(0, &["a", "b"], "tuple unsigned unsigned end");
    let result = format!("{} ad02", check(0, &[], "unsigned"));
    for (answer, outcome) in [
        (&*result, "Ok(301)"),
        ("03 000000 'why'", r#"Err(InvalidArguments { reason: "why" })"#),
        ("04 000000 'why'", r#"Err(InvalidResult { reason: "why" })"#),
        ("05 000000", "Err(Panicked)"),
        ("06 000000", "Err(Abandoned)"),
        ("0f 000000 'why'", r#"Err(Failed { reason: "why" })"#),
        ("07 000000", "Err(Busy)"),
        ("0d 000000 01 'why'", r#"Err(Refused { kind: Overloaded, reason: "why" })"#),
        ("0d 000000 7f 'why'", r#"Err(Refused { kind: Other, reason: "why" })"#),
        ("0e 000000", "Err(Draining)"),
        ("08 000000", "Err(TimedOut)"),
        ("09 000000", "Err(Cancelled)"),
        ("0a 000000", "Err(ResultTooLarge)"),
        // A later release can add reasons and codes.
        ("07 000000 'why'", "Err(Busy)"),
        ("7f 000000 'why'", r#"Err(InvalidResult { reason: "why" })"#),
    ] {
        let ticket =
            wire.add(300, 1).metadata("k", "é").timeout(millis(1000)).start(client).unwrap();
        client.flush();
        raw.expect("Wire.add/Postcard", &format!("N 400003e8 01 0001 'k' 0002 c3a9 {add} ac02 01"));
        raw.send(LATE, &format!("N {answer}"));
        assert_eq!(format!("{:?}", ticket.wait(client)), outcome);
    }
    wire.add(1, 2).one_way(client).unwrap();
    raw.expect("Wire.add/Postcard", &format!("N {add} 01 02"));
    assert_eq!(raw.number >> 31, 1);

    let mut stream = wire.count(99).start(client).unwrap();
    client.flush();
    raw.expect(
        "Wire.count/Postcard",
        &format!("N {} 63", check(IS_STREAM, &["to"], "tuple u8 end")),
    );
    raw.send(LATE, "N 0b 000000");
    for item in 0..32 {
        raw.send(LATE, &format!("N 01 {item:06x} {} {item:02x}", check(0, &[], "u8")));
        assert_eq!(stream.next(client).unwrap(), Some(item));
    }
    client.flush();
    raw.expect(STEER, "N 00000020");
    drop(stream);
    client.poll_for(millis(1)).unwrap();
    raw.expect(STEER, "N 00000000");
}

/// amcell 0.2 has no check words, and names a procedure's handler without its encoding.
#[test]
fn a_call_of_amcell_0_2_finds_no_procedure() {
    let (rig, mut builder) = (Rig::perfect(), builder());
    Wire::serve(Vec::new(), &mut builder);
    let server = rig.serve(rig.bind(builder));
    let raw = &mut Raw::connect(&rig, server.address);
    raw.send("Wire.add", "N 00000000 01 01");
    let back = crate::rig::returned(raw.endpoint.wait().until_handled());
    assert_eq!(back[0].failure(), amcell::Failure::UnknownHandler);
}

#[cfg(feature = "msgpack")]
#[test]
fn message_pack_has_the_samples_bytes() {
    #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
    enum Kind {
        Bare,
        Sized(u16),
        Named {
            #[serde(default)]
            data: Vec<u8>,
            none: Option<()>,
        },
        Pair(i8, std::net::Ipv4Addr),
    }
    service! { trait Packed for PackedClient as MessagePack { fn echo(kinds: Vec<Kind>) -> Vec<Kind>; } }
    const VALUE: &str = "94 a4 'Bare' 81 a5 'Sized' cd012c \
        81 a5 'Named' 82 a4 'data' c402 0102 a4 'none' c0 81 a4 'Pair' 92 ff a8 '10.0.0.1'";
    let kinds = vec![
        Kind::Bare,
        Kind::Sized(300),
        Kind::Named { data: vec![1, 2], none: None },
        Kind::Pair(-1, [10, 0, 0, 1].into()),
    ];
    let rig = Rig::perfect();
    let raw = &mut Raw::new(&rig);
    let (mut client, rpc, peer) = client_of(&rig, raw);
    let ticket = PackedClient::new(rpc, peer).echo(kinds.clone()).start(&mut client).unwrap();
    client.flush();
    raw.expect("Packed.echo/MessagePack", &format!("N ???????? 92 a5 'kinds' {VALUE} cd3c04cb 01"));
    // With another fingerprint, the value is taken because nothing of it is lost.
    raw.send(LATE, &format!("N 80000000 {VALUE} 00"));
    assert_eq!(ticket.wait(&mut client).unwrap(), kinds);

    // No arguments are nil, and not an empty list.
    {
        service! { trait Packed for PackedClient as MessagePack { fn echo(); } }
        PackedClient::new(rpc, peer).echo().one_way(&mut client).unwrap();
    }
    raw.expect("Packed.echo/MessagePack", &format!("N {} c0 00", check(0, &[], "unit")));
}

#[cfg(feature = "tokio")]
mod uploads {
    use amcell::rpc::aio::{self, Caller, Client, Incoming, Server};
    use futures_util::{StreamExt, stream};

    use super::{HAS_UPLOAD, LATE, LONG, PATIENCE, PING, Raw, Rig, UPLOAD, check};

    aio::service! { trait Wire for WireClient { async fn sum(stream numbers: u8) -> u8; } }

    impl Wire for () {
        async fn sum(&self, _: Caller, numbers: Incoming<u8>) -> u8 {
            numbers.fold(0, async |sum, number| sum + number.unwrap()).await
        }
    }

    #[test]
    fn an_async_server_reads_and_writes_the_samples() {
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let server =
            runtime.block_on(Server::builder().serve(().into_service()).bind("127.0.0.1:0"));
        let raw = &mut Raw::connect(&Rig::Udp, server.as_ref().unwrap().local_addr());
        let (sum, byte) = (check(HAS_UPLOAD, &[], "unit"), check(0, &[], "u8"));
        raw.send("Wire.sum/Postcard", &format!("N {sum}")).expect(LATE, "N 0c 000000");
        (0..32).for_each(|item| _ = raw.send(UPLOAD, &format!("N 01 {item:06x} {byte} 02")));
        raw.expect(LATE, "N 0c 000020");
        raw.send(UPLOAD, "N 02 000020").expect(LATE, &format!("N {byte} 40"));
    }

    #[test]
    fn an_async_client_writes_and_reads_the_samples() {
        let (runtime, raw) = (tokio::runtime::Runtime::new().unwrap(), &mut Raw::new(&Rig::Udp));
        raw.skips_checks = true;
        let client = Client::builder().address(raw.endpoint.local_addr()).connect_timeout(PATIENCE);
        let call = runtime.spawn(async {
            WireClient::new(client.connect().await?).sum(stream::iter([7, 8])).await
        });
        let second = raw.expect(LONG, "");
        assert_ne!(raw.endpoint.connection_of(second), Some(second));
        let (sum, byte) = (check(HAS_UPLOAD, &[], "unit"), check(0, &[], "u8"));
        assert_eq!(raw.expect(PING, &format!("N {}", check(0, &[], "unit"))), second);
        assert_eq!(
            raw.send(LATE, "N 00 000000").expect("Wire.sum/Postcard", &format!("N {sum}")),
            second
        );
        raw.send(LATE, "N 0c 000000").expect(UPLOAD, &format!("N 01 000000 {byte} 07"));
        raw.expect(UPLOAD, &format!("N 01 000001 {byte} 08"));
        raw.expect(UPLOAD, "N 02 000002");
        raw.send(LATE, &format!("N {byte} 0f")).endpoint.wait_handled(second).unwrap();
        assert_eq!(runtime.block_on(call).unwrap().unwrap(), 15);
    }
}
