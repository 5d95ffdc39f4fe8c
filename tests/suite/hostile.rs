//! A peer that knows the connection IDs and sends anything, with valid checksums.
//!
//! The seeded test and the fuzzer in `tests/fuzz` both run [`play`].

use std::sync::{Arc, Mutex};
use std::time::Duration;

use amcell::cell::{Cell, VirtualCircuit};
use amcell::sim::{Faults, Network};
use amcell::{Endpoint, Error, ReplyId, RequestId};

const ECHO: RequestId<[u8]> = RequestId::new(0);
const ECHOED: ReplyId<[u8]> = ReplyId::new(0);

/// Makes the checksums of every whole cell right.
pub fn reseal(datagram: &mut [u8]) {
    for bytes in datagram.as_chunks_mut().0 {
        let mut cell = Cell::from_bytes(*bytes);
        cell.seal();
        *bytes = *cell.as_bytes();
    }
}

fn endpoint(network: &Network, bare: bool) -> Endpoint {
    let mut builder = Endpoint::builder();
    builder
        .max_message_bytes(4000)
        .window_cells(64)
        .max_peers(8)
        .close_timeout(Duration::from_millis(50));
    if bare {
        builder.bare(VirtualCircuit::new(0, 32), VirtualCircuit::new(0, 32));
    }
    builder
        .on_request(ECHO, |request, bytes| request.reply(ECHOED, bytes))
        .on_reply(ECHOED, |_, _| {});
    builder.on_returned(|_, _| {});
    builder.bind_simulated(network, "10.0.0.1:0").unwrap()
}

/// Follows `script`, and panics unless the victim can still serve a newcomer afterwards.
pub fn play(script: &[u8]) {
    let mut script = script.iter().copied();
    let (network, bare) =
        (Network::new(0, Faults::none()), script.next().is_some_and(|byte| byte % 4 == 0));
    let seen = Arc::new(Mutex::new(Vec::new()));
    let copies = Arc::clone(&seen);
    network.set_filter(move |from, to, bytes| {
        copies.lock().unwrap().push((from, to, bytes.to_vec()));
        true
    });
    let mut ends = [(); 2].map(|()| endpoint(&network, bare));
    let addresses = [1, 0].map(|other: usize| ends[other].local_addr());
    let run = |ends: &mut [Endpoint; 2], micros| {
        network.sleep(Duration::from_micros(micros)).unwrap();
        ends.iter_mut().for_each(|end| _ = end.poll().unwrap());
    };
    ends[0].start_connect(addresses[0]).unwrap();
    (0..6).for_each(|_| run(&mut ends, 10));

    let mut position = 1000_u64;
    while let Some(operation) = script.next() {
        let mut next = || usize::from(script.next().unwrap_or(0));
        let side = usize::from(operation >> 7);
        match operation % 8 {
            0 => run(&mut ends, 1 << (next() % 18)),
            1 | 2 => {
                if let Ok(peer) = ends[side].start_connect(addresses[side]) {
                    let _ = ends[side].try_request(peer, ECHO, &vec![0; next().pow(2) / 16]);
                }
            }
            3 if operation & 0x70 == 0 => {
                if let Ok(peer) = ends[side].start_connect(addresses[side]) {
                    if next() % 2 == 0 {
                        ends[side].disconnect(peer)
                    } else {
                        _ = ends[side].close(peer)
                    }
                }
            }
            3 => network.set_faults(Faults::none().loss(next() as f64 / 400.0)),
            _ => {
                let seen = seen.lock().unwrap();
                let (from, to, mut bytes) = seen[seen.len() - 1 - next() % seen.len()].clone();
                drop(seen);
                if operation & 8 != 0 && !bare {
                    // Passes as the newest datagram.
                    position += 64;
                    bytes[15..23].copy_from_slice(&position.to_be_bytes());
                }
                if operation & 16 != 0 {
                    bytes.extend_from_within(bytes.len() - 53..);
                }
                for _ in 0..next() % 8 {
                    let at = (next() % 3 * 53 + 5 + next() % 48) % bytes.len();
                    bytes[at] = next() as u8;
                }
                reseal(&mut bytes);
                network.inject(from, to, &bytes);
                run(&mut ends, 10);
            }
        }
    }

    network.set_faults(Faults::none());
    assert!(matches!(ends[1].close_all(), Ok(()) | Err(Error::TimedOut)));
    network.kill(addresses[1]);
    ends[0] = endpoint(&network, bare);
    let peer = ends[0].start_connect(addresses[0]).unwrap();
    ends[0].try_request(peer, ECHO, &[0; 100]).unwrap();
    (0..20).for_each(|_| run(&mut ends, 10));
    assert!(ends[0].check_peer(peer).is_ok() && ends[0].unconfirmed(peer) == 0);
    addresses.into_iter().chain([ends[0].local_addr()]).for_each(|address| network.kill(address));
}

#[test]
fn no_script_breaks_an_endpoint() {
    for seed in crate::rig::seeds(0..3000) {
        let mut script = vec![0; 600];
        fastrand::Rng::with_seed(seed).fill(&mut script);
        assert!(std::panic::catch_unwind(|| play(&script)).is_ok(), "script seed {seed}");
    }
}
