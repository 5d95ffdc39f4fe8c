//! Opening and closing, cut off at every point.

use super::*;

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
        let mut pair = Pair::with(config);
        pair.a.send(0..3);
        pair.a.connection().close();
        pair.run(60 * SECOND, 1);
        assert_eq!((pair.b.requests.len(), pair.b.ended.len()), (3, has_ended.into()));
    }
}

#[test]
fn one_socket_that_keeps_calling_cannot_fill_the_table_of_a_program_that_does_not_poll() {
    let most = crate::proto::setup::MAX_SLOTS_PER_ADDRESS;
    let mut pair = Pair::with(Config { max_peers: 100_000, ..config() });
    let call = |pair: &mut Pair, round: u64| {
        pair.a = Side::new(config(), 1000 + 10 * round..);
        pair.a.dial(pair.now);
        pair.run(MILLISECOND, usize::MAX);
        pair.a.opened.len()
    };
    pair.b.is_polling = false;
    let answered: usize = (1..300).map(|round| call(&mut pair, round)).sum();
    assert_eq!((answered, pair.b.protocol.table.len()), (most - 1, most));
    pair.b.is_polling = true;
    assert_eq!((call(&mut pair, 300), pair.b.protocol.table.len()), (1, 1));
}

#[test]
fn a_sleep_sends_held_acknowledgements_and_visits_no_peer_whose_timer_is_right() {
    let mut side = Side::new(config(), 100..);
    for port in 1..10 {
        let route = Route::to(([10, 0, 0, 2], port).into());
        side.protocol.dial(0, callee(route), &[]).unwrap();
    }
    side.poll(0);
    side.protocol.hasten_acks(side.protocol.next_timer() - 1, MILLISECOND);
    assert!(side.protocol.dirty.is_empty());

    let mut pair = Pair::connected();
    pair.b.is_polling = false;
    pair.a.send(0..1);
    pair.run(20 * MICROSECOND, 1);
    let Pair { b: Side { protocol, outbox, .. }, now, .. } = &mut pair;
    protocol.hasten_acks(*now, MILLISECOND);
    protocol.transmit(*now, outbox);
    assert!(outbox.0.len() == 1 && protocol.next_timer() > *now + MILLISECOND);
}
