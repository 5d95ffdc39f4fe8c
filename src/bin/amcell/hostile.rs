//! Arbitrary bytes for each of the command's parsers. A seeded test runs this, and so does the fuzzer
//! in tests/fuzz/command.rs. Nothing here opens a socket or a file.

use std::fmt::Write;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use amcell::sim::{Faults, Network};
use amcell::{Endpoint, RequestId};

use crate::protocol::{self, MAX_BYTES, Side, SideRequest, Tally};
use crate::run::hosts::Hosts;
use crate::run::pmi;
use crate::serve::{handlers, waiting::ChosenWaiting};
use crate::{address, input, json, values};

/// The limit for a dump's repeats, which is low so that a run stays short.
const MAX_DUMP_BYTES: usize = 4096;

/// The first byte chooses a parser, and the rest is its input.
pub fn play(bytes: &[u8]) {
    let Some((choice, bytes)) = bytes.split_first() else { return };
    match choice % 12 {
        0 => decode(bytes),
        1 => decode(spell(bytes, &DUMP_WORDS).as_bytes()),
        2 => dump_and_decode(bytes),
        3 => arguments(&String::from_utf8_lossy(bytes)),
        4 => arguments(&spell(bytes, &ARGUMENT_WORDS)),
        5 => launch(spell(bytes, &PMI_WORDS).as_bytes()),
        6 => launch(bytes),
        7 => hosts(&String::from_utf8_lossy(bytes)),
        8 => hosts(&spell(bytes, &HOST_WORDS)),
        9 => call(&spell(bytes, &JSON_WORDS)),
        10 => print(bytes),
        _ => serve(bytes),
    }
}

#[rustfmt::skip]
const DUMP_WORDS: [&str; 16] = [
    "00000000  ", "0000: ", "\n00000010  ", "\n00000020  ", "\n00000035", "\n*", "\n", "0x", "\\x",
    "00 01 02 03 04 05 06 07  ", "a", "ff", " ", "|", "\nffffffffffffffff ", "\n1000 ",
];
#[rustfmt::skip]
const ARGUMENT_WORDS: [&str; 20] = [
    "1", "0", "65536", ".", "e", "-", "_", "k", "M", "iB", "ms", "µs", "inf", " ", ":", "::1", "[", "]",
    "%lo", "/",
];
#[rustfmt::skip]
const PMI_WORDS: [&str; 12] = [
    "\ncmd=init", "\ncmd=put", "\ncmd=get", "\ncmd=barrier_in", "\ncmd=get_maxes", "\ncmd=abort",
    "\ncmd=finalize", " key=a", " key=amcell-bystander", " value=", " cmd=get", "=",
];
#[rustfmt::skip]
const HOST_WORDS: [&str; 14] = [
    "a", "me@b.c", ":", " ", "\n", "\r\n", ",", "#", "slots", "max-slots", "=", "0", "4294967295", "-",
];
#[rustfmt::skip]
const JSON_WORDS: [&str; 16] = [
    "{", "}", "[", "]", ",", ":", "\"a\"", "\"b\"", "\"7\"", "1", "-1e999", "null", "\n", "a: u8", " = 1",
    "b: Option<",
];

/// Text in which most bytes stand for one of a parser's `words`, and the others for themselves.
fn spell(bytes: &[u8], words: &[&str]) -> String {
    let mut text = String::new();
    for &byte in bytes {
        match byte.checked_sub(224) {
            None => text += words[usize::from(byte) % words.len()],
            Some(rest) => text.push(char::from(b'0' + rest * 4)),
        }
    }
    text.trim_start().into()
}

fn decode(file: &[u8]) {
    match input::parse(file.to_vec(), MAX_DUMP_BYTES) {
        Ok(bytes) => assert!(bytes.len() <= 2 * MAX_DUMP_BYTES + 2 * file.len()),
        Err(error) => assert!(error.to_string().len() < 500),
    }
}

/// What `hexdump -C` prints for `bytes` must be read back as those.
fn dump_and_decode(bytes: &[u8]) {
    // A dump is recognised by its first three rows.
    let bytes = [&[0; 53], &bytes[..bytes.len().min(1000)]].concat();
    let mut dump = String::new();
    let mut previous = &[][..];
    for (index, row) in bytes.chunks(16).enumerate() {
        if row != previous {
            write!(dump, "{:08x} ", 16 * index).unwrap();
            row.iter().for_each(|byte| write!(dump, " {byte:02x}").unwrap());
            let shown = |&byte: &u8| if byte.is_ascii_graphic() { char::from(byte) } else { '.' };
            writeln!(dump, "  |{}|", String::from_iter(row.iter().map(shown))).unwrap();
        } else if !dump.ends_with("*\n") {
            dump += "*\n";
        }
        previous = row;
    }
    writeln!(dump, "{:08x}", bytes.len()).unwrap();
    assert_eq!(input::parse(dump.into(), MAX_DUMP_BYTES).unwrap(), bytes);
}

fn arguments(text: &str) {
    assert!(values::count::<1, u16>(text).ok() != Some(0));
    assert!(values::size(text).unwrap_or(0) <= MAX_BYTES);
    assert!(values::seconds(text).unwrap_or_default().as_secs() <= 1_000_000_000);
    let _ = values::circuits(text);
    let host = address::host_and_port(text).map_or("", |(host, _)| host);
    assert!(text.contains(host) || host == "127.0.0.1");
}

fn hosts(text: &str) {
    for hosts in [Hosts::of_text(text), Hosts::of_list(text)].into_iter().flatten() {
        assert!(hosts.0.iter().all(|(name, slots)| !name.starts_with('-') && *slots > 0));
        assert_eq!(hosts.deal(1000).slots(), 1000);
    }
}

/// The first line is what the user has typed, and the others are the arguments that the server declares.
fn call(text: &str) {
    let mut lines = text.lines();
    let given = json::parse(lines.next().unwrap_or_default()).ok();
    let declared = Vec::from_iter(lines.map(String::from));
    if let Ok(mut arguments) = json::arguments(given, Some(&declared)) {
        json::unquote_keys(&mut arguments);
        assert!(arguments.as_array().is_none_or(|all| all.len() <= 2 * declared.len()));
    }
}

/// Any result is printed as one line.
fn print(mut bytes: &[u8]) {
    if let Ok(value) = rmpv::decode::read_value_with_max_depth(&mut bytes, 256) {
        assert!(!json::print(value).unwrap().contains('\n'));
    }
}

/// A job of one rank, whose barriers never wait. Each line is answered until one fails the job.
fn launch(lines: &[u8]) {
    let failures = Arc::new(Mutex::new(0));
    let mut answers = Vec::new();
    let counted = Arc::clone(&failures);
    let count =
        move |it| *counted.lock().unwrap() += u32::from(matches!(it, pmi::Notice::Failed(_)));
    pmi::Server::new(1, count).converse(0, lines, &mut answers);
    let answers = String::from_utf8(answers).unwrap();
    let failures = *failures.lock().unwrap();
    assert!(failures <= 1 && answers.lines().all(|line| line.starts_with("cmd=")));
    if failures == 0 {
        assert_eq!(answers.lines().count(), String::from_utf8_lossy(lines).lines().count());
    }
}

/// Sends requests to the handlers of `serve`. Each is a byte for its handler, a length, and its bytes.
fn serve(mut script: &[u8]) {
    let handlers = [
        protocol::ECHO.number(),
        protocol::SINK.number(),
        protocol::SOAK.number(),
        protocol::GET_TALLY.number(),
        protocol::SET_SLEEPING.number(),
        protocol::SET_SPINNING.number(),
    ];
    let network = Network::new(1, Faults::none());
    let mut builder = Endpoint::builder();
    handlers::answer_benchmarks(&mut builder);
    handlers::answer_soak(&mut builder);
    ChosenWaiting::install(&mut builder);
    let mut server = builder.bind_simulated(&network, "10.0.0.1:0").unwrap();
    let mut builder = Endpoint::builder();
    builder.on_reply(protocol::ECHOED, |_, _| {}).on_reply(protocol::SPOILED, |_, ()| {});
    builder.on_reply(protocol::SOAKED, |_, _| {}).on_reply(protocol::TALLY, |_, _| {});
    builder.on_returned(|_, _| {});
    let mut client = builder.bind_simulated(&network, "10.0.0.2:0").unwrap();
    let peer = client.start_connect(server.local_addr()).unwrap();

    for _ in 0..32 {
        let [handler, length, rest @ ..] = script else { break };
        let message;
        (message, script) = rest.split_at(usize::from(length % 64).min(rest.len()));
        let id = RequestId::<[u8]>::new(handlers[usize::from(*handler) % handlers.len()]);
        client.post(peer, id, message).unwrap();
        read_as_plain_data(message);
    }
    for _ in 0..100 {
        if client.unconfirmed(peer) == 0 {
            return client.check_peer(peer).unwrap();
        }
        for endpoint in [&mut client, &mut server] {
            endpoint.poll_for(Duration::from_millis(1)).unwrap();
        }
    }
    panic!("the server has not answered every request");
}

/// Reads a request for a side server, and a server's tally. The side servers themselves need sockets.
fn read_as_plain_data(message: &[u8]) {
    let Some(bytes) = message.first_chunk::<40>() else { return };
    let wanted: SideRequest = bytemuck::pod_read_unaligned(bytes);
    assert!(wanted.size() <= MAX_BYTES && wanted.spin_time() <= Duration::from_secs(2));
    assert!(Side::from_number(wanted.side).is_none_or(|side| side as u32 == wanted.side));
    let tally: Tally = bytemuck::pod_read_unaligned(bytes);
    assert!(tally.faults_with(&tally)[0] >= tally.duplicates);
}

#[test]
fn no_input_breaks_a_parser() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..4000 {
        let most = 1 << random.u32(2..9);
        let length = random.usize(..most);
        play(&Vec::from_iter(std::iter::repeat_with(|| random.u8(..)).take(length)));
    }
    decode(&[b'z'; 10_000]);
    launch(b"cmd=init\ncmd=get key=\xFF\ncmd=init\n");
    launch(&[b"cmd=put key=a value=", &[b'x'; 3000][..], b" cmd=init\n"].concat());
}
