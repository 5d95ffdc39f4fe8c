//! A sender that is told what the tests please.

use super::*;
use crate::proto::lanes::Lanes;
use crate::time::{MICROSECOND, NEVER};
use crate::wire::cell::Cell;
use crate::wire::{Ack, FORMAT_1, Framing, SackRange};

struct Sender {
    recovery: Recovery,
    lanes: Lanes,
    now: Nanos,
}

impl Sender {
    /// One that has ample credit, and has measured a round trip of 100 µs.
    fn new() -> Self {
        let mut lanes = Lanes::new(4096);
        lanes.open(FORMAT_1);
        let mut sender =
            Self { recovery: Recovery::new(FORMAT_1, FORMAT_1.datagram_sizes), lanes, now: 0 };
        sender.recovery.round_trip.record(100 * MICROSECOND);
        sender.hear(0, &[], None);
        sender
    }

    /// Queues `count` requests, and returns the numbers of the cells that then go out.
    fn send(&mut self, count: usize) -> Vec<u16> {
        let mut burst = Burst::new();
        burst.restart(Framing::bare(CIRCUIT, CIRCUIT), 1);
        self.lanes.send.requests.append(&mut vec![Cell([0; 53]); count]);
        self.recovery.fill(self.now, &mut self.lanes.send, &mut burst, &mut Counters::default());
        self.recovery.assert_invariants(&self.lanes.send);
        self.now += MICROSECOND;
        burst.cells().iter().map(Cell::sequence).collect()
    }

    /// Takes in a status that arrives a round trip from now.
    fn hear(&mut self, received: u32, beyond: &[(u16, u16)], echo: Option<u16>) {
        let mut status = Status { echo, ..Status::default() };
        status.acks.requests = Ack { received, credit: 4096 };
        for (range, &(start, end)) in status.ranges.iter_mut().zip(beyond) {
            let offset = start - received as u16;
            *range = SackRange { lane: Lane::Requests, offset, length: end - start };
        }
        self.now += 100 * MICROSECOND;
        self.recovery.on_acks(self.now, &mut self.lanes.send, status.acks, Some(&status), true);
        self.recovery.assert_invariants(&self.lanes.send);
    }

    fn timer(&mut self) -> Nanos {
        self.recovery.arm_probe_timer(self.now, &self.lanes.send, false)
    }
}

const CIRCUIT: crate::wire::cell::VirtualCircuit = crate::wire::cell::VirtualCircuit::new(0, 32);

#[test]
fn exactly_the_overtaken_cells_are_resent_and_before_new_ones() {
    let mut sender = Sender::new();
    sender.send(10);
    sender.hear(2, &[(4, 5), (6, 8)], None);
    assert_eq!(sender.send(1), [2, 3, 5, 10]);
    sender.hear(2, &[(4, 5), (6, 8)], None);
    assert_eq!(sender.send(0), [0; 0], "the same report again says nothing of the second copies");
}

#[test]
fn a_timeout_sends_a_probe_and_only_its_answer_causes_a_resend() {
    let mut sender = Sender::new();
    assert_eq!(sender.timer(), NEVER);
    sender.send(3);
    sender.now = sender.timer();
    sender.recovery.on_probe_timeout(sender.now, || true);
    let probe = sender.recovery.take_probe(sender.now);
    assert_eq!((probe, sender.send(1)), (Some(1), vec![3]));
    sender.hear(1, &[], probe);
    assert_eq!(sender.send(0), [1, 2], "cell 3 was sent after the probe");
    sender.hear(4, &[], None);
    assert_eq!(sender.timer(), NEVER);
}

#[test]
fn a_path_that_is_seen_to_reorder_gets_more_time() {
    let mut sender = Sender::new();
    sender.send(2);
    sender.hear(0, &[(1, 2)], None);
    sender.hear(2, &[], None);
    assert_eq!(sender.send(1), [2], "cell 0 turned up before it was resent");
    sender.send(1);
    sender.hear(2, &[(3, 4)], None);
    assert_eq!(sender.send(0), [0; 0]);
}

#[test]
fn cells_that_a_full_status_is_silent_about_are_not_taken_for_lost() {
    let mut sender = Sender::new();
    sender.send(20);
    sender.hear(0, &[(1, 2), (3, 4), (5, 6), (7, 8), (9, 10), (11, 12)], None);
    assert_eq!(sender.send(0), [0, 2, 4, 6, 8, 10]);
    sender.hear(2, &[(3, 4), (5, 6), (7, 8), (9, 10), (11, 12), (13, 14)], None);
    assert_eq!(sender.send(0), [12]);
}

#[test]
fn an_acknowledgement_of_cells_that_were_never_sent_is_ignored() {
    let mut sender = Sender::new();
    sender.send(5);
    sender.hear(6, &[], None);
    assert_eq!(sender.lanes.send.requests.received(), 0);
    sender.hear(5, &[(100, 200)], None);
    sender.hear(3, &[], None);
    assert_eq!((sender.lanes.send.requests.received(), sender.recovery.budget()), (5, 128));
}
