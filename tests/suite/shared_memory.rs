//! What rings and blocks add: they can be full, and all neighbours share the blocks.

use std::collections::HashMap;

use amcell::{Endpoint, Peer};

use crate::rig::{ECHO, NOTE, Rig, logging};

/// Polls all of `endpoints` in turn on this thread, until none waits for an answer.
fn settle(endpoints: &mut [Endpoint]) {
    let is_waiting = |it: &Endpoint| it.peers().any(|peer| it.unconfirmed(peer) > 0);
    while {
        endpoints.iter_mut().for_each(|endpoint| _ = endpoint.poll().unwrap());
        endpoints.iter().any(is_waiting)
    } {}
}

#[test]
fn neighbours_that_hold_all_the_blocks_and_read_nothing_hold_up_no_other() {
    let (builder, log) = logging();
    let (_reader, mut sender, to_reader) = Rig::SharedMemory.pair(logging().0, builder);
    let mut idlers = Vec::from_iter((0..3).map(|_| Rig::SharedMemory.bind(logging().0)));
    let message = Vec::from_iter((0..2_000_000).map(|at| (at % 251) as u8));
    let to_idlers = idlers.iter().map(|idler| sender.connect(idler.local_addr()).unwrap());
    for peer in Vec::from_iter(to_idlers) {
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

/// The size of each piece of shared memory that this process has mapped, by its inode.
fn shared_memory() -> HashMap<u64, usize> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let piece = |line: &str| {
        let fields = Vec::from_iter(line.split_whitespace());
        let (start, end) = fields[0].split_once('-').unwrap();
        let [start, end] = [start, end].map(|hex| usize::from_str_radix(hex, 16).unwrap());
        (fields[4].parse().unwrap(), end - start)
    };
    maps.lines().filter(|line| line.contains("memfd:amcell")).map(piece).collect()
}

/// How much memory `ranks` endpoints share once each has sent a long message to every other.
fn bytes_for_all_to_all(ranks: usize) -> usize {
    let before = shared_memory();
    let mut all = Vec::from_iter((0..ranks).map(|_| Rig::SharedMemory.bind(logging().0)));
    for (caller, called) in (0..ranks).flat_map(|caller| (0..caller).map(move |to| (caller, to))) {
        let address = all[called].local_addr();
        let peer: Peer = all[caller].start_connect(address).unwrap();
        all[caller].try_request(peer, ECHO, &[1; 30_000]).unwrap();
        settle(&mut all);
        assert!(all[caller].uses_shared_memory(peer));
    }
    shared_memory().iter().filter(|(inode, _)| !before.contains_key(inode)).map(|it| it.1).sum()
}

#[test]
fn twenty_four_ranks_that_all_talk_share_far_less_than_100_mib() {
    // Other tests' memory is counted too, which can only make this stricter.
    let bytes = bytes_for_all_to_all(24);
    println!("24 ranks share {:.1} MiB", bytes as f64 / f64::from(1 << 20));
    assert!((24 << 20..60 << 20).contains(&bytes), "{bytes} bytes");
}
