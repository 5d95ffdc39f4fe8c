//! Two protocols, joined by a wire that the tests control datagram by datagram.

use std::net::SocketAddr;

use super::*;
use crate::peer::Cause;
use crate::route::{Capabilities, Fault, Route};
use crate::time::{MICROSECOND, MILLISECOND, SECOND};
use crate::wire::cell::{Cell, Kind, VirtualCircuit};
use crate::wire::{Addressee, FORMAT_1, FORMAT_2, Offer, Receipt, Setup, push_message};

#[derive(Default)]
struct Outbox(Vec<Vec<Cell>>);

impl DatagramSink for Outbox {
    fn send(&mut self, _: &Route, cells: &[Cell], per_datagram: usize) -> Result<(), Fault> {
        self.0.extend(cells.chunks(per_datagram).map(<[Cell]>::to_vec));
        Ok(())
    }

    fn capabilities(&self, _: &Route) -> Capabilities {
        Capabilities { max_carried_cells: 26, is_shared_memory: false }
    }
}

/// A protocol, with a stand-in for the dispatcher that answers each request with a receipt.
struct Side {
    protocol: Protocol,
    outbox: Outbox,
    is_polling: bool,
    /// The bytes of the requests and replies that it has handled.
    requests: Vec<u8>,
    replies: Vec<u8>,
    opened: Vec<Peer>,
    /// Each end's cause, and how many requests came back with it.
    ended: Vec<(Cause, usize)>,
}

fn config() -> Config {
    Config {
        framing: Framing::Framed,
        key: None,
        format: FORMAT_2,
        window_cells: [64; 2],
        budget_cells: 0,
        buffer_bytes: 8 << 20,
        max_carried_cells: 26,
        icmp_grace: None,
        max_message_bytes: 1000,
        max_peers: 10,
        peer_timeout: Some(30 * SECOND),
        has_fast_path: true,
    }
}

/// Each side takes the other to be here.
fn remote() -> SocketAddr {
    SocketAddr::from(([10, 0, 0, 1], 1))
}

impl Side {
    fn new(config: Config, mut random: impl Iterator<Item = u64> + Send + 'static) -> Self {
        Self {
            protocol: Protocol::new(config, Box::new(move || random.next())).unwrap(),
            outbox: Outbox::default(),
            is_polling: true,
            requests: Vec::new(),
            replies: Vec::new(),
            opened: Vec::new(),
            ended: Vec::new(),
        }
    }

    fn dial(&mut self, now: Nanos) -> Peer {
        self.protocol.dial(now, vec![Route::to(remote())], false).unwrap()
    }

    fn connection(&mut self) -> ChannelMut<'_> {
        self.protocol.channel_mut(*self.opened.last().unwrap()).unwrap()
    }

    /// Queues a request for each of `bytes`.
    fn send(&mut self, bytes: std::ops::Range<u8>) {
        let mut cells = Vec::new();
        bytes.for_each(|byte| push_message(&mut cells, Kind::Request, 7, &[byte]));
        self.connection().queue_requests(&mut cells);
    }

    fn receive(&mut self, now: Nanos, mut datagram: Vec<Cell>) {
        if let Some(answer) = self.protocol.on_read(now, Route::to(remote()), &mut datagram) {
            self.protocol.send_response(answer, &mut self.outbox);
        }
    }

    fn poll(&mut self, now: Nanos) {
        self.protocol.on_timers(now, &self.outbox);
        self.protocol.transmit(now, &mut self.outbox);
        while let Some(turn) = self.is_polling.then(|| self.protocol.take_turn()).flatten() {
            self.run(now, turn);
            self.protocol.transmit(now, &mut self.outbox);
        }
    }

    fn run(&mut self, now: Nanos, turn: Turn) {
        let mut cells = match turn {
            Turn::Input(cells) => cells,
            Turn::End(peer, cause) => {
                let left = self.protocol.known_channel(peer).take_unconfirmed().count();
                self.ended.push((cause, left));
                self.protocol.transmit(now, &mut self.outbox);
                return self.protocol.remove(peer);
            }
        };
        self.opened.extend(cells.opened.map(|_| cells.peer));
        let (mut answers, mut confirmed) = (Vec::new(), 0);
        for cell in &cells.inboxes.requests {
            self.requests.extend(cell.payload());
            if !cell.is_continued() {
                Receipt::Handled(1).push(&mut answers);
            }
        }
        for cell in &cells.inboxes.replies {
            confirmed += usize::from(!cell.is_continued());
            self.replies
                .extend(Some(cell.payload()).filter(|_| cell.kind() == Kind::Reply).unwrap_or(&[]));
        }
        cells.used = crate::wire::PerLane::from_fn(|lane| cells.inboxes[lane].len());
        let confirmation =
            Confirmation { requests: confirmed, are_all: false, are_short: false, are_sound: true };
        self.protocol.finish_turn(now, cells, &mut answers, confirmation);
    }
}

struct Pair {
    a: Side,
    b: Side,
    now: Nanos,
}

impl Pair {
    fn new() -> Self {
        Self { a: Side::new(config(), 100..), b: Side::new(config(), 200..), now: 0 }
    }

    fn connected() -> Self {
        let mut pair = Self::new();
        pair.a.dial(0);
        pair.run(MILLISECOND, usize::MAX);
        pair
    }

    /// Runs both sides for `time`. Only the first `passing` datagrams get through.
    fn run(&mut self, time: Nanos, mut passing: usize) {
        let end = self.now + time;
        while self.now < end {
            self.a.poll(self.now);
            self.b.poll(self.now);
            let [from_a, from_b] =
                [&mut self.a, &mut self.b].map(|side| std::mem::take(&mut side.outbox.0));
            let next_timer = self.a.protocol.next_timer().min(self.b.protocol.next_timer());
            let is_quiet = from_a.is_empty() && from_b.is_empty();
            self.now = if is_quiet {
                next_timer.clamp(self.now + 1, end)
            } else {
                self.now + 10 * MICROSECOND
            };
            for (side, datagrams) in [(&mut self.b, from_a), (&mut self.a, from_b)] {
                for datagram in datagrams.into_iter().take(passing) {
                    side.receive(self.now, datagram);
                    passing -= 1;
                }
            }
        }
    }
}

#[test]
fn the_callee_stores_nothing_before_the_join_and_tells_nobody_before_the_first_datagram() {
    for (passing, stored, opened) in [(2, 0, 0), (3, 1, 0), (4, 1, 0), (5, 1, 1)] {
        let mut pair = Pair::new();
        pair.a.dial(0);
        pair.run(MILLISECOND, passing);
        assert_eq!((pair.b.protocol.table.len(), pair.b.opened.len()), (stored, opened));
        pair.run(60 * SECOND, 0);
        assert_eq!((pair.b.protocol.table.len(), pair.b.ended.len()), (0, opened));
        assert_eq!(pair.a.ended, [(Cause::Silent, 0)]);
    }
}

#[test]
fn calls_that_cross_at_any_point_become_one_connection() {
    for passing in 0..6 {
        let mut pair = Pair::new();
        let from_a = pair.a.dial(0);
        pair.run(MILLISECOND, passing);
        let from_b = pair.b.dial(pair.now);
        pair.run(SECOND, usize::MAX);
        assert_eq!([&pair.a.opened[..], &pair.b.opened], [[from_a], [from_b]]);
        pair.a.send(0..3);
        pair.b.send(3..6);
        pair.run(MILLISECOND, usize::MAX);
        assert_eq!([pair.b.requests, pair.a.requests], [[0, 1, 2], [3, 4, 5]]);
    }
}

#[test]
fn a_connection_that_is_closed_while_it_is_dialed_still_delivers() {
    let mut pair = Pair::new();
    let peer = pair.a.dial(0);
    pair.a.opened.push(peer);
    pair.a.send(0..100);
    pair.a.connection().close();
    pair.run(SECOND, usize::MAX);
    assert_eq!(pair.b.requests, Vec::from_iter(0..100));
    assert_eq!([pair.a.ended, pair.b.ended], [[(Cause::Closed, 0)]; 2]);
}

#[test]
fn wherever_a_close_is_cut_off_it_is_clean_only_if_nothing_is_missing() {
    let mut causes = Vec::new();
    for passing in 1..60 {
        let mut pair = Pair::connected();
        pair.a.send(0..200);
        pair.b.send(0..200);
        pair.a.connection().close();
        pair.run(100 * SECOND, passing);
        for side in [&pair.a, &pair.b] {
            let [(cause, returned)] = side.ended[..] else { panic!("{:?}", side.ended) };
            assert!(
                cause != Cause::Closed || side.requests.len() == 200 && returned == 0,
                "{passing}"
            );
            causes.push(cause);
        }
    }
    assert!(causes.contains(&Cause::Closed) && causes.contains(&Cause::Silent));
}

#[test]
fn wherever_a_close_meets_an_outage_it_goes_on_afterwards() {
    for passing in 0..60 {
        let mut pair = Pair::connected();
        pair.a.send(0..200);
        pair.a.connection().close();
        pair.run(20 * SECOND, passing);
        pair.run(5 * SECOND, usize::MAX);
        assert_eq!(pair.b.requests.len(), 200);
        assert_eq!([pair.a.ended, pair.b.ended], [[(Cause::Closed, 0)]; 2], "{passing}");
    }
}

#[test]
fn a_side_that_leaves_with_requests_unsent_is_not_taken_to_have_closed() {
    for (count, cause) in [(10, Cause::Closed), (200, Cause::Abandoned)] {
        let mut pair = Pair::connected();
        pair.b.is_polling = false;
        pair.a.send(0..count);
        pair.run(MILLISECOND, usize::MAX);
        pair.a.connection().abandon(Cause::Closed);
        pair.run(MILLISECOND, usize::MAX);
        pair.b.is_polling = true;
        pair.b.poll(pair.now);
        assert_eq!(
            (pair.b.requests.len(), &pair.b.ended[..]),
            (count.min(64).into(), &[(cause, 0)][..])
        );
    }
}

#[test]
fn a_successor_has_no_turn_until_all_of_its_predecessor_has_run() {
    let mut pair = Pair::connected();
    pair.b.is_polling = false;
    pair.a.send(0..3);
    pair.run(MILLISECOND, usize::MAX);
    pair.a = Side::new(config(), 300..);
    pair.a.dial(pair.now);
    pair.run(MILLISECOND, usize::MAX);
    pair.a.send(3..6);
    pair.run(MILLISECOND, usize::MAX);
    let Pair { mut b, now, .. } = pair;
    let steps = [(); 3].map(|()| {
        assert_eq!(b.protocol.turns(), 1);
        let turn = b.protocol.take_turn().unwrap();
        b.run(now, turn);
        (b.requests.len(), b.ended.len(), b.opened.len())
    });
    assert_eq!(steps, [(3, 0, 1), (3, 1, 1), (6, 1, 2)]);
}

#[test]
fn the_fast_path_sends_the_same_bytes_and_leaves_the_same_state_as_the_general_one() {
    let exchange = |has_fast_path| {
        let config = Config { has_fast_path, key: Some(Key::from_bytes([1; 32])), ..config() };
        let mut pair =
            Pair { a: Side::new(config.clone(), 100..), b: Side::new(config, 200..), now: 0 };
        pair.a.dial(0);
        pair.run(MILLISECOND, usize::MAX);
        let (Pair { mut a, mut b, now }, mut wire, mut lone) = (pair, Vec::new(), 0);
        for now in (now..).step_by(1000).take(100) {
            let mut request = Vec::new();
            push_message(&mut request, Kind::Request, 7, &[now as u8]);
            let mut connection = a.protocol.known_channel(a.opened[0]);
            if !connection.send_lone(
                crate::wire::Lane::Requests,
                &request[0],
                &mut a.outbox,
                || now,
            ) {
                connection.queue_requests(&mut request);
            }
            a.poll(now);
            let mut datagram = a.outbox.0.pop().unwrap();
            wire.push(datagram.clone());
            if let Some(Lone { peer, cell }) =
                b.protocol.take_lone(now, &Route::to(remote()), &mut datagram)
            {
                let mut answer = Vec::new();
                Receipt::Handled(1).push(&mut answer);
                b.requests.extend(cell.payload());
                b.protocol.known_channel(peer).finish_lone_request(
                    now,
                    &mut answer,
                    Some(&mut b.outbox),
                );
                lone += 1;
            } else {
                b.receive(now, datagram);
            }
            b.poll(now);
            wire.extend(b.outbox.0.iter().cloned());
            a.receive(now + 500, b.outbox.0.pop().unwrap());
            a.poll(now + 500);
        }
        assert_eq!(lone, if has_fast_path { 100 } else { 0 });
        (wire, b.requests, a.protocol.counters(), b.protocol.counters())
    };
    assert!(exchange(true) == exchange(false));
}

/// The datagrams of the recorded exchanges, each with whether the caller sent it.
fn recordings(format: &'static Format) -> impl Iterator<Item = (Config, Vec<(bool, Vec<Cell>)>)> {
    let (circuit, is_first) = (VirtualCircuit::new(1, 100), format.version == FORMAT_1.version);
    // Today's endpoint offers format 2, and is told by the recording whether the other has it.
    let config = || Config { window_cells: [4096; 2], ..config() };
    let configs = [config(), Config { key: Some(Key::from_bytes([1; 32])), ..config() }];
    let configs = (configs.into_iter())
        .chain(is_first.then(|| Config { framing: Framing::bare(circuit, circuit), ..config() }));
    let datagram = |line: &str| {
        let byte = |at| u8::from_str_radix(&line[at..at + 2], 16).unwrap();
        let bytes = Vec::from_iter((2..line.len()).step_by(2).map(byte));
        (line.starts_with('>'), bytemuck::cast_slice(&bytes).to_vec())
    };
    let texts = if is_first {
        include_str!("../../tests/suite/wire_format_1.txt").split("\n\n")
    } else {
        include_str!("../../tests/suite/wire_format_2.txt").split("\n\n")
    };
    configs.zip(texts.map(move |text| text.lines().map(datagram).collect()))
}

/// Today's protocol takes each side of the exchanges that were recorded when a format was new. It
/// may answer as it likes, but it must understand every datagram.
#[test]
fn the_recorded_exchanges_of_both_formats_are_understood_from_both_sides() {
    let mut played = 0;
    for ((config, recording), is_caller) in [FORMAT_1, FORMAT_2]
        .into_iter()
        .flat_map(recordings)
        .flat_map(|one| [(one.clone(), true), (one, false)])
    {
        let setup = |datagram: &[Cell]| {
            let mut cells = datagram.to_vec();
            let datagram = config.framing.next_datagram(&mut &mut cells[..]).unwrap();
            if let Addressee::Setup(setup) = config.framing.addressee(&datagram) {
                Some(setup)
            } else {
                None
            }
        };
        // It is given the ID and the nonce that this side had.
        let own = recording.iter().filter(|(by_caller, _)| *by_caller == is_caller);
        let Offer { id, nonce, .. } = (own.filter_map(|(_, datagram)| setup(datagram)))
            .find_map(|setup| match setup {
                Setup::Join { offer, .. } | Setup::Welcome { offer, .. } => Some(offer),
                _ => None,
            })
            .unwrap();
        let mut side = Side::new(config.clone(), [1, 2, 3, 4, id, nonce].into_iter());
        if is_caller {
            let (peer, mut cells) = (side.dial(0), Vec::new());
            for bytes in [8, 8, 410, 0] {
                push_message(&mut cells, Kind::Request, 7, &vec![0; bytes]);
            }
            side.protocol.known_channel(peer).queue_requests(&mut cells);
        }
        for (now, (_, datagram)) in
            (1..).zip(recording.iter().filter(|(by_caller, _)| *by_caller != is_caller))
        {
            side.poll(now);
            if let Some(Setup::Join { offer, choice, .. }) = setup(datagram) {
                // A cookie is the callee's own affair, so the recorded one is swapped for today's.
                let Some(Setup::Challenge { cookie, .. }) = setup(&side.outbox.0[0]) else {
                    panic!()
                };
                let (join, mut sealed) = (Setup::Join { cookie, offer, choice }, Outbox::default());
                let route = Route::to(remote());
                side.protocol
                    .handshake
                    .send(&route, join, &mut sealed, &mut Counters::default())
                    .unwrap();
                side.receive(now, sealed.0.remove(0));
            }
            side.receive(now, datagram.clone());
        }
        side.poll(MILLISECOND);
        let drops = side.protocol.counters().drops;
        assert_eq!(drops.damaged + drops.malformed + drops.unauthenticated + drops.stale, 0);
        assert_eq!(side.ended, [(Cause::Closed, 0)]);
        if is_caller {
            assert_eq!(side.replies, [&b"one cell"[..], &[0xAB; 410]].concat());
        } else {
            assert_eq!(side.requests, [&b"one cell"[..], &[1; 8], &[0xAB; 410]].concat());
        }
        played += 1;
    }
    assert_eq!(played, 10);
}

#[test]
fn a_gap_shows_that_requests_are_missing_even_if_the_peer_never_says_so() {
    let mut pair = Pair::connected();
    pair.a.send(0..1);
    pair.run(10 * MICROSECOND, 0);
    pair.a.send(1..2);
    pair.run(10 * MICROSECOND, 1);
    pair.a.connection().abandon(Cause::Closed);
    pair.a.poll(pair.now);
    pair.b.receive(pair.now, pair.a.outbox.0.pop().unwrap());
    pair.b.poll(pair.now);
    assert_eq!(pair.b.ended, [(Cause::Abandoned, 0)]);
}

#[test]
fn a_side_that_has_had_all_requests_still_waits_for_its_whole_timeout_to_deliver_the_answers() {
    for (peer_timeout, has_ended) in [(Some(120 * SECOND), false), (None, true)] {
        let config = Config { peer_timeout, ..config() };
        let mut pair =
            Pair { a: Side::new(config.clone(), 100..), b: Side::new(config, 200..), now: 0 };
        pair.a.dial(0);
        pair.run(MILLISECOND, usize::MAX);
        pair.a.send(0..3);
        pair.a.connection().close();
        pair.run(60 * SECOND, 1);
        assert_eq!((pair.b.requests.len(), pair.b.ended.len()), (3, has_ended.into()));
    }
}

impl Pair {
    /// Puts a connection at rest where it would be after `cells` more in each lane.
    fn skip(&mut self, cells: u64) {
        self.run(SECOND, usize::MAX);
        for side in [&mut self.a, &mut self.b] {
            side.connection().skip(cells);
        }
    }
}

#[test]
fn numbers_wrap_and_datagrams_from_before_the_wrap_run_nothing_in_either_format() {
    let key = Some(Key::from_bytes([1; 32]));
    for (seed, format, key) in (0..40)
        .map(|it| (it, [FORMAT_1, FORMAT_2][it as usize % 2], key.clone().filter(|_| it % 4 < 2)))
    {
        let config = Config { format, key, ..config() };
        let mut pair =
            Pair { a: Side::new(config.clone(), 100..), b: Side::new(config, 200..), now: 0 };
        pair.a.dial(0);
        let (mut rng, mut expected) = (fastrand::Rng::with_seed(seed), Vec::new());
        let mut history: [Vec<Vec<Cell>>; 2] = Default::default();
        // Each step ends 100 cells before some field wraps. The last few bring every field round to
        // where it was for earlier datagrams.
        for cells in [(1 << 14) - 100, (1 << 24) - (1 << 14) - 200, (1 << 24) - 200]
            .into_iter()
            .chain([(1 << 29) - 200; 9])
        {
            pair.skip(cells);
            let Pair { a, b, now } = &mut pair;
            [&mut *a, &mut *b].into_iter().for_each(|side| side.send(0..200));
            expected.extend(0..200);
            while [&*a, &*b].iter().any(|side| side.requests.len() < expected.len()) {
                *now += 20 * MICROSECOND;
                let sent = [&mut *a, &mut *b].map(|side| {
                    side.poll(*now);
                    std::mem::take(&mut side.outbox.0)
                });
                for ((side, mut datagrams), history) in
                    [&mut *b, &mut *a].into_iter().zip(sent).zip(&mut history)
                {
                    history.extend(datagrams.iter().cloned());
                    datagrams.retain(|_| rng.u8(..10) > 0);
                    datagrams.extend(rng.choice(history.iter()).cloned());
                    rng.shuffle(&mut datagrams);
                    datagrams.into_iter().for_each(|datagram| side.receive(*now, datagram));
                }
                assert!(*now < 100 * SECOND, "seed {seed} is stuck");
            }
        }
        pair.a.connection().close();
        pair.run(SECOND, usize::MAX);
        for side in [pair.a, pair.b] {
            assert!(side.requests == expected && side.ended == [(Cause::Closed, 0)], "seed {seed}");
            assert!(side.protocol.counters().drops.stale > 0);
        }
    }
}
