//! Two protocols, joined by a wire that the tests control datagram by datagram.

mod datagrams;
mod lifecycle;
mod rings;

use std::net::SocketAddr;

use super::*;
use crate::peer::Cause;
use crate::route::{Fault, Route};
use crate::time::{MICROSECOND, MILLISECOND, SECOND};
use crate::wire::cell::{Cell, Kind, VirtualCircuit};
use crate::wire::{Addressee, Offer, Receipt, Setup, push_message};

#[derive(Default)]
struct Outbox(Vec<Vec<Cell>>);

impl DatagramSink for Outbox {
    fn send(&mut self, _: &Route, cells: &[Cell], per_datagram: usize) -> Result<(), Fault> {
        self.0.extend(cells.chunks(per_datagram).map(<[Cell]>::to_vec));
        Ok(())
    }
}

fn callee(route: Route) -> Callee {
    Callee { routes: vec![route], is_self: false, identity: None, key: None }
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

pub(super) fn config() -> Config {
    Config {
        member: None,
        accepts_connections: true,
        framing: Framing::Framed,
        key: None,
        identity: None,
        clients: None,
        policy: Policy::Never,
        epoch_bits: crate::wire::EPOCH_BITS,
        window_cells: [64; 2],
        budget_cells: 0,
        buffer_bytes: 8 << 20,
        max_carried_cells: 26,
        icmp_grace: None,
        max_message_bytes: 1000,
        max_peers: 10,
        extra_peers: 0,
        peer_timeout: Some(30 * SECOND),
        outlasts_stops: false,
        has_fast_path: true,
        door: 0,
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
        self.protocol.dial(now, callee(Route::to(remote())), &[]).unwrap()
    }

    fn connection(&mut self) -> ChannelMut<'_> {
        self.protocol.channel_mut(*self.opened.last().unwrap()).unwrap()
    }

    /// Queues a request for each of `bytes`.
    fn send(&mut self, bytes: std::ops::Range<u8>) {
        let mut cells = Vec::new();
        bytes.for_each(|byte| push_message(&mut cells, Kind::Request, 7, &[byte]));
        self.connection().queue_requests(&mut cells.into());
    }

    fn receive(&mut self, now: Nanos, mut datagram: Vec<Cell>) {
        if let Some(answer) = self.protocol.on_read(now, Route::to(remote()), &mut datagram, None) {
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
        self.protocol.finish_turn(now, cells, &mut answers.into(), confirmation);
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

    /// Connects two sides that both have `config`.
    fn with(config: Config) -> Self {
        let mut pair =
            Self { a: Side::new(config.clone(), 100..), b: Side::new(config, 200..), now: 0 };
        pair.a.dial(0);
        pair.run(MILLISECOND, usize::MAX);
        pair
    }

    fn connected() -> Self {
        Self::with(config())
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

    /// Puts a connection at rest where it would be after `cells` more in each lane.
    fn skip(&mut self, cells: u64) {
        self.run(SECOND, usize::MAX);
        for side in [&mut self.a, &mut self.b] {
            side.connection().skip(cells);
        }
    }
}
