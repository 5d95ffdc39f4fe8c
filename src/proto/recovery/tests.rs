//! A sender that is told what the tests please.

use super::*;
use crate::proto::lanes::Lanes;
use crate::time::{MICROSECOND, MILLISECOND, NEVER};
use crate::wire::cell::Cell;
use crate::wire::{Ack, Acks, BARE, FRAMED, Format, Framing, Offer, SackRange, Status};

pub(super) fn open_lanes(format: &'static Format) -> Lanes {
    let offer = Offer { id: 1, version: 2, credit: 16, ..Offer::default() };
    let mut lanes = Lanes::new([4096; 2]);
    lanes.open(format, [offer; 2]);
    lanes
}

struct Sender {
    recovery: Recovery,
    pipe: Pipe,
    lanes: Lanes,
    now: Nanos,
}

impl Sender {
    fn new() -> Self {
        Self::of(BARE)
    }

    /// One that has ample credit, and has measured a round trip of 100 µs.
    fn of(format: &'static Format) -> Self {
        let pipe = Pipe::new(format, PathSize::new(26), 0);
        let mut sender =
            Self { recovery: Recovery::new(), pipe, lanes: open_lanes(format), now: 0 };
        sender.pipe.on_sample(0, 100 * MICROSECOND);
        sender.hear(0, &[], None);
        sender
    }

    /// Queues `count` requests, and returns the numbers of the cells that then go out.
    fn send(&mut self, count: usize) -> Vec<u16> {
        let Self { recovery, pipe, lanes, now } = self;
        let mut burst = Burst::new();
        burst.restart(Framing::bare(CIRCUIT, CIRCUIT), 0, 1);
        lanes.send.requests.append(&mut vec![Cell([0; 53]); count].into());
        let most = pipe.allowance(*now, true);
        recovery.fill(*now, pipe, &mut lanes.send, (&mut burst, most), &mut Counters::default());
        recovery.assert_invariants(&lanes.send);
        *now += MICROSECOND;
        burst.cells().iter().map(Cell::sequence).collect()
    }

    fn hear(&mut self, received: u32, beyond: &[(u32, u32)], echo: Option<u16>) {
        self.hear_status(received, beyond, |status| status.echo = echo);
    }

    /// Takes in a status that arrives a round trip from now.
    fn hear_status(
        &mut self,
        received: u32,
        beyond: &[(u32, u32)],
        change: impl FnOnce(&mut Status),
    ) {
        let range = |&(start, end)| SackRange {
            offset: start - received,
            length: end - start,
            ..SackRange::default()
        };
        let mut status = Status { ranges: beyond.iter().map(range).collect(), ..Status::default() };
        change(&mut status);
        let acks = Acks { requests: Ack { received, credit: 4096 }, ..Acks::default() };
        self.now += 100 * MICROSECOND;
        self.recovery.on_acks(self.now, &mut self.pipe, &mut self.lanes.send, acks, Some(&status));
        self.recovery.assert_invariants(&self.lanes.send);
        assert_eq!(self.pipe.in_flight, self.recovery.in_flight());
    }

    fn timer(&mut self) -> Nanos {
        self.recovery.arm_probe_timer(self.now, &self.pipe, &self.lanes.send, false)
    }

    fn time_out(&mut self) -> Option<u16> {
        self.now = self.timer();
        self.recovery.on_probe_timeout(self.now, || false);
        self.recovery.take_probe(self.now, &mut self.pipe)
    }

    fn window(&self) -> usize {
        self.pipe.load(None).congestion_window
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
    let probe = sender.time_out();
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
    assert_eq!((sender.lanes.send.requests.received(), sender.pipe.in_flight), (5, 0));
}

#[test]
fn where_a_framed_status_leaves_ranges_out_only_resent_cells_get_the_benefit_of_the_doubt() {
    let mut sender = Sender::of(FRAMED);
    let omitting = |status: &mut Status| status.ranges[1].follows_omission = true;
    sender.send(8);
    sender.hear(0, &[(1, 2), (3, 4)], None);
    assert_eq!(sender.send(1), [0, 2, 8]);
    sender.hear_status(0, &[(1, 2), (8, 9)], omitting);
    assert_eq!(sender.send(0), [0, 4, 5, 6, 7]);
}

#[test]
fn a_cut_is_undone_when_the_peer_says_that_it_has_had_all_the_resent_cells_twice() {
    let mut sender = Sender::of(FRAMED);
    sender.send(4);
    sender.hear(0, &[(2, 4)], None);
    assert_eq!((sender.send(0), sender.window()), (vec![0, 1], 182));
    sender.hear_status(4, &[], |status| status.duplicates = 1);
    assert_eq!(sender.window(), 182);
    sender.hear_status(4, &[], |status| status.duplicates = 2);
    assert_eq!(sender.window(), 260);
}

#[test]
fn a_round_trip_that_is_far_longer_than_the_timeout_is_still_measured() {
    let mut sender = Sender { pipe: Pipe::new(BARE, PathSize::new(26), 0), ..Sender::new() };
    sender.send(1);
    let (first, sent_at) = (sender.time_out(), sender.now);
    while sender.now < 50 * MILLISECOND {
        sender.time_out();
    }
    sender.hear(1, &[], first);
    assert_eq!(sender.pipe.round_trip(), Some(sender.now - sent_at));
}

#[test]
fn a_window_that_is_lost_whole_in_an_outage_starts_again_from_the_smallest() {
    for (timeouts, window) in [(2, 182), (3, 52)] {
        let mut sender = Sender::new();
        sender.send(10);
        let probe = (0..timeouts).map(|_| sender.time_out()).last().unwrap();
        sender.hear(0, &[], probe);
        assert_eq!(sender.window(), window);
    }
}
