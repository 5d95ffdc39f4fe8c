//! A connected peer that sends any RPC message, to an endpoint that both serves and makes calls.
//!
//! The seeded test and the fuzzer in `tests/fuzz` both run [`play`]. `aio/hostile.rs` does the same for
//! async clients and servers.

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::Duration;

use amcell::rpc::{Caller, Responder, Rpc, Sink, Stream, Ticket, Tracing, service};
use amcell::sim::{Faults, Network};
use amcell::{Endpoint, Failure, Peer, ReplyId, RequestId, State};
use serde::{Deserialize, Serialize};

/// A value with each of serde's kinds of type.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Value {
    Unit,
    Boxed(Option<Box<Value>>),
    Bytes(Vec<u8>),
    Scalars(bool, char, i64, u128),
    Named { text: String, pair: Pair },
    List(Vec<Value>),
    Map(BTreeMap<u16, Value>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Pair([u8; 2], f32);

/// A value that only MessagePack can read, as it asks what the bytes are.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Loose {
    Value(Value),
    List(Vec<Loose>),
    Map(BTreeMap<String, Loose>),
}

fn sample() -> Value {
    Value::List(vec![
        Value::Boxed(Some(Box::new(Value::Unit))),
        Value::Bytes(vec![1, 2, 3]),
        Value::Scalars(true, 'é', -300, 1 << 70),
        Value::Named { text: "text".into(), pair: Pair([4, 5], 0.5) },
        Value::Map([(7, Value::Unit)].into()),
    ])
}

service! {
    trait Plain for PlainClient {
        fn echo(value: Value) -> Value;
        deferred park(value: Value) -> Value;
        stream repeat(value: Value) -> Value;
        /// Its result is long enough for a channel of its own.
        fn long(value: Value) -> Vec<u8>;
    }
}

service! {
    trait Packed for PackedClient as MessagePack {
        fn echo(value: Value, more: Option<Loose> = None) -> Value;
        fn loose(value: Loose);
    }
}

const PROCEDURES: [RequestId<[u8]>; 6] = [
    RequestId::named("Plain.echo/Postcard"),
    RequestId::named("Plain.park/Postcard"),
    RequestId::named("Plain.repeat/Postcard"),
    RequestId::named("Plain.long/Postcard"),
    RequestId::named("Packed.echo/MessagePack"),
    RequestId::named("Packed.loose/MessagePack"),
];
const ANSWER: ReplyId<[u8]> = ReplyId::named("amcell.rpc.answer");
const LATE_ANSWER: RequestId<[u8]> = RequestId::named("amcell.rpc.late-answer");
const CONTROLS: [RequestId<[u8]>; 4] = [
    RequestId::named("amcell.rpc.steer"),
    RequestId::named("amcell.rpc.upload"),
    RequestId::named("amcell.rpc.ping/Postcard"),
    RequestId::named("amcell.rpc.long-answers"),
];
const TRACE: &[u8] = b"00-0123456789abcdef0123456789abcdef-0123456789abcdef-01";
const MAX_PENDING: usize = 4;

type Parked = Vec<(Value, Responder<Value>)>;

impl Plain for Parked {
    fn echo(&mut self, _: &mut Caller, value: Value) -> Value {
        value
    }

    fn park(&mut self, _: &mut Caller, value: Value, responder: Responder<Value>) {
        self.push((value, responder));
    }

    fn repeat(&mut self, _: &mut Caller, _: Value, sink: Sink<Value>) {
        sink.feed(std::iter::repeat_n(Value::Unit, 70));
    }

    fn long(&mut self, _: &mut Caller, _: Value) -> Vec<u8> {
        vec![0; 17_000]
    }
}

impl Packed for () {
    fn echo(&mut self, _: &mut Caller, value: Value, _: Option<Loose>) -> Value {
        value
    }

    fn loose(&mut self, _: &mut Caller, _: Loose) {}
}

/// The fuzzer's bytes, and then zeros.
struct Script<'a>(&'a [u8]);

impl Script<'_> {
    fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    fn below(&mut self, limit: usize) -> usize {
        usize::from(self.byte()) % limit
    }

    /// A 32-bit word, which is usually small.
    fn word(&mut self) -> u32 {
        match self.byte() {
            small @ ..0xE0 => u32::from(small % 8),
            0xE0..0xF0 => u32::MAX,
            _ => u32::from_be_bytes([(); 4].map(|()| self.byte())),
        }
    }

    /// `valid`, often with changes. Repeating a part nests a value deeply.
    fn damaged(&mut self, valid: &[u8]) -> Vec<u8> {
        let mut bytes = valid.to_vec();
        for _ in 0..self.below(8).saturating_sub(3) {
            let at = self.below(bytes.len() + 1);
            let end = bytes.len().min(at + 1 + self.below(10));
            let new = match self.below(4) {
                0 => bytes[at..end].repeat(self.below(256)),
                1 => Vec::from_iter((0..self.below(16)).map(|_| self.byte())),
                2 => [&[self.byte()], bytes.get(at + 1..end).unwrap_or_default()].concat(),
                _ => return bytes[..at].to_vec(),
            };
            bytes.splice(at..end, new);
        }
        bytes
    }

    fn metadata(&mut self) -> Vec<u8> {
        let mut bytes = vec![2];
        for text in
            [&b"traceparent"[..], &self.damaged(TRACE), b"tracestate", &self.damaged(b"a=1,b=2")]
        {
            bytes.extend((text.len() as u16).to_be_bytes());
            bytes.extend(text);
        }
        self.damaged(&bytes)
    }
}

fn message(number: u32, word: u32, rest: &[u8]) -> Vec<u8> {
    // A plain call or result has no second word before its value.
    let word = if word == 0 && rest.len() > 4 { &[][..] } else { &word.to_be_bytes() };
    [&number.to_be_bytes(), word, rest].concat()
}

/// What the hostile peer has been sent.
#[derive(Default)]
struct Seen {
    /// The victim's calls: the index of the procedure, and the message.
    calls: Vec<(usize, Vec<u8>)>,
    /// A bit for each code that an answer has had.
    codes: u32,
    last_answer: Vec<u8>,
}

impl Seen {
    /// A result has its check word where other answers have their code.
    fn note(&mut self, answer: &[u8]) {
        self.codes |= 1 << if answer[4] < 0x80 { answer[4] } else { 0 };
        self.last_answer = answer.to_vec();
    }
}

fn hostile(network: &Network) -> (Endpoint, State<Seen>) {
    let mut builder = Endpoint::builder();
    let seen = builder.state(Seen::default());
    for (index, id) in PROCEDURES.into_iter().enumerate() {
        builder.on_request_with(id, seen, move |seen, _, it| seen.calls.push((index, it.to_vec())));
    }
    builder.on_reply_with(ANSWER, seen, |seen, _, answer| seen.note(answer));
    builder.on_request_with(LATE_ANSWER, seen, |seen, _, answer| seen.note(answer));
    builder.on_returned_with(seen, |seen, _, returned| {
        seen.codes |= u32::from(returned.failure() == Failure::Panicked) << PANICKED;
    });
    (builder.bind_simulated(network, "10.0.0.1:0").unwrap(), seen)
}

const PANICKED: u8 = 5;

struct Victim {
    endpoint: Endpoint,
    rpc: Rpc,
    parked: State<Parked>,
    tickets: Vec<Ticket<Value>>,
    streams: Vec<Stream<Value>>,
}

impl Victim {
    fn new(network: &Network, is_traced: bool) -> Self {
        let mut builder = Endpoint::builder();
        let (rpc, parked) = (Rpc::install(&mut builder), Parked::new().serve(&mut builder));
        Packed::serve((), builder.on_returned(|_, _| {}));
        let mut endpoint = builder.bind_simulated(network, "10.0.0.2:0").unwrap();
        rpc.set_max_pending(&mut endpoint, MAX_PENDING).unwrap();
        if is_traced {
            rpc.intercept_incoming(&mut endpoint, Tracing::new()).unwrap();
            rpc.intercept_outgoing(&mut endpoint, Tracing::new()).unwrap();
        }
        Self { endpoint, rpc, parked, tickets: Vec::new(), streams: Vec::new() }
    }

    fn call(&mut self, peer: Peer, choice: usize) {
        let (plain, packed) = (PlainClient::new(self.rpc, peer), PackedClient::new(self.rpc, peer));
        let (endpoint, soon) = (&mut self.endpoint, Duration::from_millis(3));
        match choice {
            0 => self.tickets.extend(plain.echo(sample()).post(endpoint)),
            1 => self.tickets.extend(packed.echo(sample(), None).post(endpoint)),
            2 => self.tickets.extend(plain.park(sample()).timeout(soon).post(endpoint)),
            3 => _ = plain.park(sample()).post_one_way(endpoint),
            _ => self.streams.extend(plain.repeat(sample()).post(endpoint)),
        }
    }

    /// Takes the results and items that have come, and returns how many of them were valid.
    fn read(&mut self) -> usize {
        let (endpoint, mut valid) = (&mut self.endpoint, 0);
        for ticket in Vec::from_iter(self.tickets.extract_if(.., |it| it.is_ready(endpoint))) {
            valid += usize::from(ticket.wait(endpoint).is_ok());
        }
        self.streams.retain_mut(|stream| {
            while stream.is_ready(endpoint) {
                match stream.next(endpoint) {
                    Ok(None) => return false,
                    item => valid += usize::from(item.is_ok()),
                }
            }
            true
        });
        valid
    }

    fn respond(&mut self) {
        self.endpoint[self.parked].drain(..).for_each(|(value, it)| it.respond(value));
    }
}

/// A procedure's arguments and its result or item, as a correct peer encodes them.
struct Sample {
    arguments: Vec<u8>,
    result: Vec<u8>,
}

static SAMPLES: LazyLock<Vec<Sample>> = LazyLock::new(|| {
    let network = Network::new(0, Faults::none());
    let (mut recorder, seen) = hostile(&network);
    let Victim { mut endpoint, rpc, .. } = Victim::new(&network, false);
    let peer = endpoint.connect(recorder.local_addr()).unwrap();
    let (plain, packed) = (PlainClient::new(rpc, peer), PackedClient::new(rpc, peer));
    let context = &mut *endpoint;
    drop((plain.echo(sample()).post(context), plain.park(sample()).post(context)));
    let _stream = plain.repeat(sample()).post(context);
    drop((plain.long(sample()).post(context), packed.echo(sample(), None).post(context)));
    drop(packed.loose(Loose::Value(sample())).post(context));
    endpoint.flush();
    recorder.poll_for(Duration::from_millis(1)).unwrap();
    let calls = std::mem::take(&mut recorder[seen].calls);
    let back = recorder.peers().next().unwrap();
    let results = [0, 4].map(|procedure| {
        recorder.request(back, PROCEDURES[procedure], &calls[procedure].1).unwrap();
        endpoint.poll_for(Duration::from_millis(1)).unwrap();
        recorder.wait_handled(back).unwrap();
        recorder[seen].last_answer[4..].to_vec()
    });
    let sample = |(procedure, call): &(usize, Vec<u8>)| Sample {
        arguments: call[4..].to_vec(),
        result: results[procedure / 4].clone(),
    };
    calls.iter().map(sample).collect()
});

/// Follows `script`, and panics unless the victim ends all calls and can serve others afterwards.
/// Returns a bit for each code that the victim has answered with, and how many values it has taken.
pub fn play(script: &[u8]) -> (u32, usize) {
    let (script, network) = (&mut Script(script), Network::new(0, Faults::none()));
    let mode = script.byte();
    let (mut attacker, seen) = hostile(&network);
    let mut victim = Victim::new(&network, mode & 4 != 0);
    let run = |attacker: &mut Endpoint, victim: &mut Victim, micros| {
        attacker.poll().unwrap();
        network.sleep(Duration::from_micros(micros)).unwrap();
        victim.endpoint.poll().unwrap();
    };
    let first = attacker.start_connect(victim.endpoint.local_addr()).unwrap();
    attacker.post(first, CONTROLS[2], &[0; 8]).unwrap();
    (0..6).for_each(|_| run(&mut attacker, &mut victim, 10));
    let back = victim.endpoint.peers().next().unwrap();
    let channels = [first, attacker.open_channel(first).unwrap()];

    let samples = &*SAMPLES;
    let mut valid = 0;
    while !script.0.is_empty() {
        let operation = script.byte();
        let peer = channels[usize::from(operation >= 0xE0)];
        let (id, mut bytes) = match operation % 16 {
            0..5 => {
                let (procedure, number, timeout) = (script.below(6), script.word(), script.word());
                let (word, metadata) = match operation & 16 {
                    0 => (timeout & !(3 << 30), Vec::new()),
                    _ => (timeout & !(1 << 31) | 1 << 30, script.metadata()),
                };
                let rest = [metadata, script.damaged(&samples[procedure].arguments)].concat();
                (PROCEDURES[procedure], message(number, word, &rest))
            }
            5 | 6 => (CONTROLS[script.below(4)], message(script.word(), script.word(), &[])),
            7..11 => {
                let recent = attacker[seen].calls.iter().nth_back(script.below(3));
                let (procedure, number) = match recent {
                    Some((index, call)) => {
                        (*index, u32::from_be_bytes(*call.first_chunk().unwrap()))
                    }
                    None => (0, script.word()),
                };
                let code = script.below(24).saturating_sub(8) as u32;
                let value = script.damaged(&samples[procedure].result);
                (LATE_ANSWER, message(number, (code << 24) ^ (script.word() / 4), &value))
            }
            other => {
                match (other, script.below(5)) {
                    (11 | 12, choice) => victim.call(back, choice),
                    (13, _) => valid += victim.read(),
                    (14, 0) => victim.respond(),
                    (14, 1) => drop((victim.streams.pop(), victim.tickets.pop())),
                    (14, 2) => drop(victim.endpoint[victim.parked].pop()),
                    (14, _) => _ = victim.tickets.pop().map(|it| it.cancel(&mut victim.endpoint)),
                    (_, choice) => run(&mut attacker, &mut victim, 1000 << choice),
                }
                (0..2).for_each(|_| run(&mut attacker, &mut victim, 10));
                continue;
            }
        };
        if operation & 0xE0 == 0xC0 {
            bytes.truncate(script.below(16));
        }
        _ = attacker.post(peer, id, &bytes);
        run(&mut attacker, &mut victim, 10);
    }

    attacker.disconnect(first);
    attacker.poll().unwrap();
    let wait = victim.endpoint.wait().timeout(Duration::from_secs(60));
    wait.until(|context| context.peers().next().is_none()).unwrap();
    valid += victim.read();
    assert!(victim.tickets.is_empty() && victim.streams.is_empty(), "a call outlives its peer");
    victim.respond();
    // At this limit, any answer that is still counted as unsent makes the next call busy.
    victim.rpc.set_max_pending_bytes(&mut victim.endpoint, 1).unwrap();
    let own = victim.endpoint.connect(victim.endpoint.local_addr()).unwrap();
    let mut items = PlainClient::new(victim.rpc, own).repeat(sample()).post(&mut victim.endpoint);
    assert_eq!(items.as_mut().unwrap().next(&mut victim.endpoint).unwrap(), Some(Value::Unit));
    for endpoint in [&attacker, &victim.endpoint] {
        network.kill(endpoint.local_addr());
    }
    assert_eq!(attacker[seen].codes & 1 << PANICKED, 0, "a handler has panicked");
    (attacker[seen].codes, valid)
}

#[test]
fn no_script_breaks_a_client_or_a_server() {
    let (seeds, mut codes, mut valid) = (crate::rig::seeds(0..1000), 0, 0);
    for seed in seeds.clone() {
        let mut script = vec![0; 400];
        fastrand::Rng::with_seed(seed).fill(&mut script);
        let outcome = crate::rig::without_panics(|| play(&script));
        let outcome = outcome.unwrap_or_else(|| panic!("script seed {seed}"));
        (codes, valid) = (codes | outcome.0, valid + outcome.1);
    }
    // The scripts get as far as results, items, refusals, timeouts and cancellations.
    let expected = [0, 1, 3, 6, 7, 8, 9, 11].iter().fold(0, |all, code| all | 1 << code);
    assert!(
        seeds.count() < 1000 || codes & expected == expected && valid > 100,
        "{codes:b} {valid}"
    );
}
