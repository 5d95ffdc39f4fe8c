//! A neighbour that writes anything to the rings that it shares. The fuzzer runs this too.
//!
//! It finds the rings among the process's mappings, so the process must have no other endpoints.

use std::fs::File;
use std::os::unix::fs::FileExt;

use amcell::{Endpoint, ReplyId, RequestId};

const ECHO: RequestId<[u8]> = RequestId::named("echo");
const ECHOED: ReplyId<[u8]> = ReplyId::named("echoed");
const RING_BYTES: u64 = 16 << 10;
const SIZES: [usize; 8] = [0, 8, 40, 41, 300, 500, 3000, 40_000];

/// Each four bytes of `script` send a message, poll, or change a byte of a ring. Returns whether the
/// connection has outlasted that.
pub fn play(script: &[u8]) -> bool {
    let mut both = [(); 2].map(|()| {
        let mut builder = Endpoint::builder();
        builder.on_request(ECHO, |request, bytes| request.reply(ECHOED, bytes));
        builder.on_reply(ECHOED, |_, _| {}).on_returned(|_, _| {});
        builder.shared_memory(true).max_message_bytes(50_000).bind("127.0.0.1:0").unwrap()
    });
    let poll = |both: &mut [Endpoint; 2]| both.iter_mut().for_each(|it| _ = it.poll().unwrap());
    both[0].start_connect(both[1].local_addr()).unwrap();
    while both.iter().any(|endpoint| endpoint.peers().next().is_none()) {
        poll(&mut both);
    }
    let peers = both.each_ref().map(|endpoint| endpoint.peers().next().unwrap());
    let channel = both[0].open_channel(peers[0]).unwrap();
    let (memory, rings) = (File::options().read(true).write(true).open("/proc/self/mem"), rings());
    let memory = memory.unwrap();

    for &[action, first, second, value] in script.as_chunks().0.iter().take(64) {
        let side = usize::from(action >> 7);
        match action & 7 {
            0..3 => {
                let peer = if side == 0 && second & 1 == 1 { channel } else { peers[side] };
                let _ = both[side].try_request(peer, ECHO, &vec![value; SIZES[first as usize % 8]]);
            }
            3 => _ = both[side].poll().unwrap(),
            // A ring that has been given up is no longer mapped, and its address may be anyone's.
            _ if self::rings() != rings => break,
            _ => {
                // The first line says how far the reader is. What has not been read follows that.
                let (ring, mut position) = (rings[0] + side as u64 * RING_BYTES, [0; 8]);
                // These calls fail if the keeper has just given the ring up.
                let _ = memory.read_exact_at(&mut position, ring);
                let unread = (u64::from_ne_bytes(position) % 254 + 1) * 64;
                // Most changes hit the heads of the next few entries.
                let mask = [0x07, 0x47, 0xDF, 0xFFFF][usize::from(action >> 3 & 3)];
                let offset = u64::from(u16::from_le_bytes([first, second]) & mask);
                let byte = (unread + offset) % RING_BYTES;
                let _ = memory.write_all_at(&[value], ring + byte);
            }
        }
    }
    (0..8).for_each(|_| poll(&mut both));
    let has_lasted = both.iter().zip(peers).all(|(it, peer)| it.check_peer(peer).is_ok());
    // Otherwise each would wait, as it is dropped, for the other to take what it has sent.
    both.iter_mut().zip(peers).for_each(|(endpoint, peer)| endpoint.disconnect(peer));
    (0..2).for_each(|_| poll(&mut both));
    has_lasted
}

/// Where each endpoint has mapped the pair of rings.
fn rings() -> Vec<u64> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let start_if_rings = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let [start, end] = [start, end].map(|hex| u64::from_str_radix(hex, 16).unwrap());
        (line.contains("memfd:amcell") && end - start == 2 * RING_BYTES).then_some(start)
    };
    maps.lines().filter_map(start_if_rings).collect()
}
