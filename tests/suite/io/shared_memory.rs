//! What rings and blocks add: calls can cross, rings can be full, and the ranks of a job share their blocks.

use std::time::Instant;

use amcell::{Builder, Endpoint, Key, RequestId};

use crate::modes::Mode;
use crate::rig::{ECHO, Log, NOTE, PATIENCE, Rig, logging, millis};

/// Polls all of `endpoints` in turn on this thread, until none waits for an answer.
fn settle(endpoints: &mut [Endpoint]) {
    let is_waiting = |it: &Endpoint| it.peers().any(|peer| it.unconfirmed(peer) > 0);
    while {
        endpoints.iter_mut().for_each(|endpoint| _ = endpoint.poll().unwrap());
        endpoints.iter().any(is_waiting)
    } {}
}

fn trusting(mut builder: Builder) -> Builder {
    builder.trust_neighbours();
    builder
}

#[test]
fn calls_that_cross_in_any_order_become_one_connection_even_if_a_side_has_no_door() {
    for (mode, seed) in Mode::ALL.iter().flat_map(|mode| (0..40).map(move |seed| (mode, seed))) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let has_doors = [true, seed % 2 == 0];
        let mut both = [0, 1].map(|side| {
            let mut builder = mode.logging(side).0;
            builder.accept_connections(has_doors[usize::from(side)]);
            Rig::SharedMemory.bind(builder)
        });
        let peers =
            [1, 0].map(|side| both[side].start_connect(both[1 - side].local_addr()).unwrap());
        let peers = [peers[1], peers[0]];
        let message = vec![seed as u8; 50_000];
        for side in [0, 1] {
            both[side].try_request(peers[side], ECHO, &message).unwrap();
        }
        let started = Instant::now();
        while (0..2).any(|side| both[side].unconfirmed(peers[side]) > 0) {
            assert!(started.elapsed() < PATIENCE);
            both[rng.usize(..2)].poll().unwrap();
        }
        for (endpoint, peer) in both.iter().zip(peers) {
            assert!(endpoint[endpoint.find_state::<Log>().unwrap()].echoes == [&message[..]]);
            assert!(endpoint.peers().eq([peer]));
            assert!(endpoint.uses_shared_memory(peer) || !has_doors[1]);
        }
    }
}

/// The order of the polls decides whose call is answered first, and so whose key the connection gets.
#[test]
fn calls_that_cross_with_each_others_keys_become_one_connection() {
    for seed in 0..120 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let keys = [1, 2].map(|byte| Key::from_bytes([byte; 32]));
        let mut both = [0, 1].map(|side| {
            let mut builder = logging().0;
            builder.key(keys[side].clone()).encrypt(seed % 2 == 0).shared_memory(seed % 3 != 0);
            builder.bind("127.0.0.1:0").unwrap()
        });
        let peers = [0, 1].map(|side| {
            for _ in 0..rng.usize(..4) {
                both[rng.usize(..2)].poll().unwrap();
            }
            let (address, key) = (both[1 - side].local_addr(), Some(keys[1 - side].clone()));
            let peer = both[side].start_connect_with_greeting(address, key, NOTE, 7).unwrap();
            both[side].try_request(peer, ECHO, b"hello").unwrap();
            peer
        });
        let started = Instant::now();
        while (0..2).any(|side| both[side].unconfirmed(peers[side]) > 0) {
            assert!(started.elapsed() < PATIENCE, "seed {seed}");
            both[rng.usize(..2)].poll().unwrap();
        }
        for (endpoint, peer) in both.iter().zip(peers) {
            assert!(endpoint[endpoint.find_state::<Log>().unwrap()].echoes == [b"hello"]);
            assert!(endpoint.peers().eq([peer]));
        }
    }
}

#[test]
fn neighbours_that_hold_all_the_blocks_and_read_nothing_hold_up_no_other() {
    const IGNORED: RequestId<[u8]> = RequestId::named("ignored");
    let reader = || std::mem::take(logging().0.on_request(IGNORED, |_, _| {}));
    let (builder, log) = logging();
    let (_reader, mut sender, to_reader) = Rig::SharedMemory.pair(reader(), trusting(builder));
    let mut idlers = Vec::from_iter((0..3).map(|_| Rig::SharedMemory.bind(reader())));
    let message = Vec::from_iter((0..2_000_000).map(|at| (at % 251) as u8));
    let to_idlers = idlers.iter().map(|idler| sender.connect(idler.local_addr()).unwrap());
    let to_idlers = Vec::from_iter(to_idlers);
    // A neighbour is offered the blocks with its first long message, and its keeper maps them.
    for &peer in to_idlers.iter().chain([&to_reader]) {
        sender.try_request(peer, IGNORED, &[0; 1000]).unwrap();
    }
    sender.poll_for(millis(100)).unwrap();
    for peer in to_idlers {
        sender.try_request(peer, ECHO, &message).unwrap();
    }
    sender.request(to_reader, ECHO, &message).unwrap();
    sender.wait_handled(to_reader).unwrap();
    assert!(sender[log].echoes == [&message[..]]);

    idlers.push(sender);
    settle(&mut idlers);
    let sender = idlers.pop().unwrap();
    assert!(sender[log].echoes == [&message[..]; 4]);
    assert_eq!(sender.counters().cells_retransmitted, 0);
}

#[test]
fn messages_that_find_the_ring_full_wait_and_keep_their_order() {
    let (builder, log) = logging();
    let mut both = [logging().0, builder].map(|builder| Rig::SharedMemory.bind(builder));
    let peer = both[0].connect(both[1].local_addr()).unwrap();
    // One at a time, each takes a slot of its own, and a ring has fewer than 256.
    (0..1000).for_each(|number| both[0].try_request(peer, NOTE, number).unwrap());
    assert!(both[0].uses_shared_memory(peer));
    settle(&mut both);
    assert!(both[1][log].notes.iter().copied().eq(0..1000));
}

#[test]
fn receipts_that_wait_leave_together_and_no_reply_overtakes_them() {
    const PATIENT: RequestId<()> = RequestId::named("patient");
    for is_fast in [true, false] {
        let mut both = [(); 2].map(|()| {
            let mut builder = logging().0;
            builder.fast_path(is_fast).on_request(PATIENT, |request, ()| request.confirm_later());
            Rig::SharedMemory.bind(builder)
        });
        let there = both[0].connect(both[1].local_addr()).unwrap();
        both[0].try_request(there, PATIENT, ()).unwrap();
        settle(&mut both);
        let peers = [there, both[1].peers().next().unwrap()];
        let before = both[1].counters().datagrams_sent;
        for round in 0..1000 {
            for side in [0, 1] {
                both[side].try_request(peers[side], PATIENT, ()).unwrap();
                both[1 - side].poll().unwrap();
            }
            if round % 300 == 299 {
                both[0].try_request(there, ECHO, &[(round / 300) as u8]).unwrap();
                settle(&mut both);
            }
            assert!(both[0].unconfirmed(there) < 300);
        }
        settle(&mut both);
        assert_eq!(both[0][both[0].find_state::<Log>().unwrap()].echoes, [[0], [1], [2]]);
        let records = both[1].counters().datagrams_sent - before;
        assert!(both[1].fast_path_messages() == 0 || records < 1900, "{records}");
    }
}
