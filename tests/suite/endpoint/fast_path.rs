//! The fast path changes how soon messages arrive, and nothing else.

use std::time::Duration;

use amcell::sim::{Faults, Network};
use amcell::{Endpoint, Failure, Key, ReplyId, RequestId};

use crate::rig::{millis, seeds};

/// The first byte says what the handler does.
const ASK: RequestId<[u8]> = RequestId::named("ask");
const ANSWER: ReplyId<[u8]> = ReplyId::named("answer");

/// What the handlers of one side have seen. Each list is in an order that amcell promises.
#[derive(Debug, Default, PartialEq)]
struct Seen {
    requests: Vec<Vec<u8>>,
    answers: Vec<Result<Vec<u8>, Failure>>,
}

/// Both sides ask each other things, mostly one at a time. Returns what each has seen, and how many
/// messages took the fast path.
fn converse(seed: u64, fast_paths: [bool; 2]) -> ([Seen; 2], u64) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let faults = [Faults::none(), Faults::none().loss(0.03), Faults::hostile()][rng.usize(..3)];
    let (network, is_keyed) = (Network::new(seed, faults), rng.bool());
    let addresses = ["10.0.0.1:1", "10.0.0.2:1"];
    let sides = [0, 1].map(|side| {
        let (mut builder, mut rng) = (Endpoint::builder(), rng.fork());
        builder.fast_path(fast_paths[side]).window_cells([16, 4096][rng.usize(..2)]);
        if is_keyed {
            builder.key(Key::from_bytes([7; 32]));
        }
        let seen = builder.state(Seen::default());
        builder.on_request_with(ASK, seen, |seen, request, bytes| {
            seen.requests.push(bytes.to_vec());
            match bytes.first() {
                None | Some(..40) => {}
                Some(40..50) => request.reply(ANSWER, &bytes.repeat(5)),
                Some(50..55) => request.reply(ReplyId::<()>::named("unknown"), ()),
                Some(55..60) => std::panic::resume_unwind(Box::new(())),
                Some(_) => request.reply(ANSWER, bytes),
            }
        });
        builder.on_reply_with(ANSWER, seen, |seen, _, bytes| seen.answers.push(Ok(bytes.to_vec())));
        builder
            .on_returned_with(seen, |seen, _, returned| seen.answers.push(Err(returned.failure())));
        let mut endpoint = builder.bind_simulated(&network, addresses[side]).unwrap();
        network.spawn(move || {
            let peer = endpoint.connect(addresses[1 - side]).unwrap();
            for _ in 0..60 {
                let length = if rng.u8(..10) == 0 { rng.usize(..500) } else { rng.usize(..=40) };
                let bytes = Vec::from_iter((0..length).map(|_| rng.u8(..)));
                let id = if rng.u8(..30) == 0 { RequestId::named("unknown") } else { ASK };
                match rng.u8(..8) {
                    0 => endpoint.post(peer, id, &bytes),
                    _ => endpoint.request(peer, id, &bytes),
                }
                .unwrap();
                match rng.u8(..8) {
                    0 => {}
                    1 => endpoint.poll_for(Duration::from_micros(rng.u64(..300))).unwrap(),
                    _ => endpoint.wait_handled(peer).unwrap(),
                }
            }
            // Only the last request is this long, so the other side knows when it has had them all.
            endpoint.request(peer, ASK, &[0; 501]).unwrap();
            endpoint.wait_handled(peer).unwrap();
            let has_had_all =
                |seen: &Seen| seen.requests.last().is_some_and(|last| last.len() == 501);
            endpoint
                .wait()
                .timeout(millis(60_000))
                .until(|context| has_had_all(&context[seen]))
                .unwrap();
            endpoint.close(peer).unwrap();
            (std::mem::take(&mut endpoint[seen]), endpoint.fast_path_messages())
        })
    });
    let [(a, fast_at_a), (b, fast_at_b)] = sides.map(|side| side.join());
    ([a, b], fast_at_a + fast_at_b)
}

#[test]
fn the_same_is_delivered_with_the_fast_path_on_and_off() {
    for seed in seeds(0..150) {
        let [(on, fast), (off, none), (mixed, _)] =
            [[true; 2], [false; 2], [true, false]].map(|fast_paths| converse(seed, fast_paths));
        assert!(on == off && on == mixed, "seed {seed}");
        assert!(fast > 0 && none == 0 && on[0].requests.len() > 40, "seed {seed}: {fast}, {none}");
    }
}

#[test]
fn a_receipt_that_waits_leaves_with_the_next_request_or_from_the_keeper() {
    use crate::rig::{NOTE, Rig, millis};

    for is_fast in [true, false] {
        let rig = Rig::perfect();
        let [(mut ours, _), (mut theirs, heard)] = [(); 2].map(|()| {
            let mut builder = amcell::Endpoint::builder();
            let heard = builder.fast_path(is_fast).state(0);
            builder.on_request_with(NOTE, heard, |heard, request, _| {
                *heard += 1;
                request.confirm_later();
            });
            (rig.bind(builder), heard)
        });
        let peer = ours.start_connect(theirs.local_addr()).unwrap();
        for _ in 0..10 {
            [&mut ours, &mut theirs].into_iter().for_each(|it| it.poll_for(millis(10)).unwrap());
        }
        for (round, is_answered) in [(1, true), (2, false)] {
            let sent = theirs.counters().datagrams_sent;
            ours.request(peer, NOTE, 0).unwrap();
            theirs.poll_until(|context| context[heard] == round).unwrap();
            assert_eq!(theirs.counters().datagrams_sent, sent);
            if is_answered {
                let back = theirs.peers().next().unwrap();
                theirs.request(back, NOTE, 0).unwrap();
                assert_eq!(theirs.counters().datagrams_sent, sent + 1);
            }
            let limit = millis(if is_answered { 1 } else { 60 });
            ours.wait().timeout(limit).until_handled().unwrap();
            for _ in 0..3 {
                [&mut ours, &mut theirs]
                    .into_iter()
                    .for_each(|it| it.poll_for(millis(10)).unwrap());
            }
        }
    }
}
