//! Someone who has no key, sits between two sides that have one, and has rings to both.

use std::num::NonZeroU32;

use super::*;
use crate::record::{Content, Label, Record, RingId};
use crate::wire::Acks;

const RING: RingId = RingId(NonZeroU32::MIN);

/// A transport that gets rings for every call or join, if it `has_rings`.
#[derive(Default)]
struct Neighbourly {
    has_rings: bool,
    sent: Vec<(Route, Vec<Cell>)>,
    hung_up: Vec<RingId>,
}

impl DatagramSink for Neighbourly {
    fn send(&mut self, route: &Route, cells: &[Cell], _: usize) -> Result<(), Fault> {
        self.sent.push((*route, cells.to_vec()));
        Ok(())
    }

    fn call(&mut self, _: u64, _: &Route, _: Offer) -> Option<RingId> {
        self.has_rings.then_some(RING)
    }

    fn admit(&mut self, _: &Route, _: Offer) -> Option<RingId> {
        self.has_rings.then_some(RING)
    }

    fn hang_up(&mut self, ring: RingId) {
        self.hung_up.push(ring);
    }
}

/// Connects a caller to a callee, each with or without rings. All that follows the set-up reaches the
/// callee through its ring, however it was sent. Returns both sides, and the callee's connection ID.
fn connect(have_rings: [bool; 2]) -> ([(Protocol, Neighbourly); 2], u64) {
    let config = Config { key: Some(crate::Key::from_bytes([1; 32]).into()), door: 9, ..config() };
    let mut sides = [0, 1].map(|side| {
        let protocol = Side::new(config.clone(), 100 * (side as u64 + 1)..).protocol;
        (protocol, Neighbourly { has_rings: have_rings[side], ..Neighbourly::default() })
    });
    sides[0].0.dial(0, callee(Route::to(remote())), &[]).unwrap();
    let mut id = 0;
    for from in [0, 1, 0, 1, 0] {
        let (sender, sink) = &mut sides[from];
        sender.transmit(0, sink);
        let sent = sink.sent.last().unwrap().1.clone();
        let setup = Setup::decode(&sent[0]);
        if let Some(Setup::Welcome { offer, .. }) = setup {
            id = offer.id;
        }
        let route = Route { ring: setup.is_none().then_some(RING), ..Route::to(remote()) };
        let (receiver, sink) = &mut sides[1 - from];
        if let Some(response) = receiver.on_read(0, route, &mut sent.clone(), None) {
            receiver.send_response(response, sink);
        }
    }
    let (callee, sink) = &mut sides[1];
    callee.transmit(0, sink);
    (sides, id)
}

#[test]
fn rings_are_used_only_if_both_sides_have_said_so_under_the_key() {
    for have_rings in [[true, true], [true, false], [false, true]] {
        let ([(_, caller), (mut protocol, callee)], connection) = connect(have_rings);
        let are_joined = have_rings == [true, true];
        for sink in [&caller, &callee] {
            let (route, last) = sink.sent.last().unwrap();
            assert!(Setup::decode(&last[0]).is_none(), "the connection has opened");
            assert_eq!(route.ring.is_some(), are_joined);
        }
        assert_eq!(caller.hung_up.len(), usize::from(have_rings == [true, false]));

        let mut cells = Vec::new();
        push_message(&mut cells, Kind::Request, 7, &[1]);
        let label = Label { connection, channel: 0, number: 0, acks: Acks::default() };
        let route = Route { ring: Some(RING), ..Route::to(remote()) };
        protocol.on_record(0, &route, &Record { label, content: Content::Cells(&cells) }, None);
        let counters = protocol.counters();
        let expected = if are_joined { (1, 0) } else { (0, 1) };
        assert_eq!((counters.cells_received, counters.drops.unauthenticated), expected);
    }
}
