//! A peer that knows the connection IDs and sends anything, with valid checksums.
//!
//! The seeded test and the fuzzer in `tests/fuzz` both run [`play`], and [`parse`] for text.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use amcell::cell::{Cell, Header, VirtualCircuit};
use amcell::sim::{Faults, Network};
use amcell::{Clients, Endpoint, Error, Key, Peer, PublicKey, ReplyId, RequestId};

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

/// The links that a script can choose from by its first byte.
#[derive(Clone, Copy, PartialEq)]
enum Link {
    Bare,
    /// With windows that are fixed and small, or that tune themselves.
    Framed {
        is_tuned: bool,
    },
    Keyed,
    /// With no key, no tag keeps a changed join from the key exchange.
    #[cfg(feature = "encryption")]
    Encrypted {
        has_key: bool,
        has_identity: bool,
    },
}

fn endpoint(network: &Network, link: Link) -> Endpoint {
    let mut builder = Endpoint::builder();
    builder
        .encrypt(false)
        .max_message_bytes(4000)
        .max_peers(8)
        .close_timeout(Duration::from_millis(50));
    match link {
        Link::Bare => builder.bare(VirtualCircuit::new(0, 32), VirtualCircuit::new(0, 32)),
        Link::Framed { .. } => builder.window_budget_bytes(1 << 20),
        Link::Keyed => builder.key(Key::from_bytes([1; 32])),
        #[cfg(feature = "encryption")]
        Link::Encrypted { has_identity: false, has_key: false } => builder.encrypt(true),
        #[cfg(feature = "encryption")]
        Link::Encrypted { has_identity: false, .. } => {
            builder.key(Key::from_bytes([1; 32])).encrypt(true)
        }
        #[cfg(feature = "encryption")]
        Link::Encrypted { has_key, .. } => {
            if has_key {
                builder.key(Key::from_bytes([1; 32]));
            }
            let identity = amcell::Identity::from_bytes([1; 32]);
            builder.server_key(identity.public_key()).identity(identity);
            builder.clients(Clients::from_fn(|_| true))
        }
    };
    builder.epoch_bits(6);
    if link != (Link::Framed { is_tuned: true }) {
        builder.window_cells(64);
    }
    builder
        .on_request(ECHO, |request, bytes| request.reply(ECHOED, bytes))
        .on_reply(ECHOED, |_, _| {});
    builder.on_returned(|_, _| {});
    builder.bind_simulated(network, "10.0.0.1:0").unwrap()
}

/// The connection to `address`, one of the endpoint's channels, or a new one.
fn choose(endpoint: &mut Endpoint, address: SocketAddr, choice: usize) -> Option<Peer> {
    let open = Vec::from_iter(endpoint.peers());
    match (choice % 4, open.get(choice / 4 % open.len().max(1))) {
        (0, Some(&peer)) => endpoint.open_channel(peer).ok(),
        (1, Some(&peer)) => Some(peer),
        _ => endpoint.start_connect(address).ok(),
    }
}

/// Has a datagram pass as the one at `position`.
fn make_newest(datagram: &mut [u8], position: u64) {
    let bytes = position.to_be_bytes();
    datagram[15..19].copy_from_slice(&bytes[4..]);
    datagram[35..43].copy_from_slice(&bytes);
}

/// Puts the cells of a framed datagram on the circuit of the channel that its link cell names.
fn set_circuit(datagram: &mut [u8]) {
    let channel = u32::from_be_bytes(datagram[19..23].try_into().unwrap());
    let header = Header::new(VirtualCircuit::new(0, 32 + (channel % 65_504) as u16)).to_bytes();
    datagram.chunks_mut(53).skip(1).for_each(|cell| cell[..5].copy_from_slice(&header));
}

/// Replaces all that follows the first cell of `datagram` with cells of the script's choice. Changing
/// single bytes would seldom make the rarer kinds, or a field that is small enough to be believed.
fn invent_cells(datagram: &mut Vec<u8>, link: Link, mut next: impl FnMut() -> usize) {
    datagram.truncate(if link == Link::Bare { 0 } else { 53 });
    if datagram.get(5..7) == Some(&[0xC0, 2]) {
        datagram[19..23].copy_from_slice(&(next() as u32 % 16).saturating_sub(8).to_be_bytes());
    }
    for _ in 0..=next() % 3 {
        let mut cell = [0; 53];
        cell[..5].copy_from_slice(&Header::new(VirtualCircuit::new(0, 32)).to_bytes());
        cell[5] = match next() as u8 {
            // A request, a reply or a receipt; a control cell of type 7; or any control cell.
            choice @ ..96 => (choice / 32) << 6,
            choice @ ..224 => 0xC7 | choice << 3,
            _ => 0xC0 | next() as u8,
        };
        (cell[6], cell[51]) = (next() as u8, [4, 40, 41, next() as u8][next() % 4] << 2);
        for _ in 0..next() % 6 {
            cell[7 + next() % 44] = next() as u8 >> (next() % 8);
        }
        datagram.extend(cell);
    }
}

/// Follows `script`, and panics unless the victim can still serve a newcomer afterwards. `watch` is
/// shown each datagram that the script makes.
pub fn play(script: &[u8], mut watch: impl FnMut(&[u8])) {
    let mut script = script.iter().copied();
    let link = match script.next().unwrap_or(0) % 14 {
        0..=3 => Link::Bare,
        #[cfg(feature = "encryption")]
        choice @ (4..=6) => Link::Encrypted { has_key: choice != 5, has_identity: choice != 4 },
        7 => Link::Keyed,
        #[cfg(feature = "encryption")]
        8 => Link::Encrypted { has_key: false, has_identity: false },
        choice => Link::Framed { is_tuned: choice % 2 == 1 },
    };
    let network = Network::new(0, Faults::none().max_datagram_bytes(9000));
    let seen = Arc::new(Mutex::new(Vec::new()));
    let copies = Arc::clone(&seen);
    network.set_filter(move |from, to, bytes| {
        copies.lock().unwrap().push((from, to, bytes.to_vec()));
        true
    });
    let mut ends = [(); 2].map(|()| endpoint(&network, link));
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
                if let Some(peer) = choose(&mut ends[side], addresses[side], next()) {
                    let _ = ends[side].try_request(peer, ECHO, &vec![0; next().pow(2) / 16]);
                }
            }
            3 if operation & 0x60 == 0 => {
                if let Some(peer) = choose(&mut ends[side], addresses[side], next()) {
                    if next() % 2 == 0 {
                        ends[side].disconnect(peer)
                    } else {
                        _ = ends[side].close(peer)
                    }
                }
            }
            3 => {
                let latency = Duration::from_micros(10 << (next() % 8));
                network.set_faults(Faults::none().loss(next() as f64 / 400.0).latency(latency))
            }
            _ => {
                let seen = seen.lock().unwrap();
                let (mut from, to, mut bytes) = seen[seen.len() - 1 - next() % seen.len()].clone();
                drop(seen);
                if operation & 8 != 0 && link != Link::Bare {
                    position += 256;
                    make_newest(&mut bytes, position);
                }
                if operation & 0x68 == 0x68 {
                    from.set_port(9);
                }
                if operation & 16 != 0 {
                    bytes.extend_from_within(bytes.len() - 53..);
                }
                let is_invented = operation % 8 == 7;
                if is_invented {
                    invent_cells(&mut bytes, link, &mut next);
                }
                for _ in 0..if is_invented { 0 } else { next() % 8 } {
                    let at = (next() % 4 * 53 + 5 + next() % 48) % bytes.len();
                    bytes[at] = next() as u8;
                }
                if bytes[5] == 0xC0 && bytes[6] & 0x7F == 2 {
                    set_circuit(&mut bytes);
                }
                reseal(&mut bytes);
                watch(&bytes);
                network.inject(from, to, &bytes);
                run(&mut ends, 10);
            }
        }
    }

    network.set_faults(Faults::none());
    assert!(matches!(ends[1].close_all(), Ok(()) | Err(Error::TimedOut)));
    network.kill(addresses[1]);
    // What is still on its way arrives, and may open channels that take the newcomer's place.
    ends[1].poll_for(Duration::from_millis(2)).unwrap();
    assert!(matches!(ends[1].close_all(), Ok(()) | Err(Error::TimedOut)));
    ends[0] = endpoint(&network, link);
    let peer = ends[0].start_connect(addresses[0]).unwrap();
    ends[0].try_request(peer, ECHO, &[0; 100]).unwrap();
    // An encrypted join can have to wait for its turn.
    (0..30).for_each(|round| run(&mut ends, if round < 10 { 500 } else { 10 }));
    assert!(ends[0].check_peer(peer).is_ok() && ends[0].unconfirmed(peer) == 0);
    addresses.into_iter().chain([ends[0].local_addr()]).for_each(|address| network.kill(address));
}

/// Gives `bytes` to each parser of what people write or capture, and returns how many took it.
pub fn parse(bytes: &[u8]) -> usize {
    let cells = bytes.as_chunks().0.iter().copied().map(Cell::from_bytes);
    assert_eq!(amcell::explain_all(cells).count(), bytes.len() / 53);
    let text = String::from_utf8_lossy(bytes);
    let (public, listed) = (text.parse::<PublicKey>(), text.parse::<Clients>());
    if let Ok(key) = public {
        assert!(key.to_string().eq_ignore_ascii_case(text.trim()));
        assert!(listed.is_ok_and(|clients| clients.contains(key)));
    }
    let path = std::env::temp_dir().join(format!("amcell-parse-{}", std::process::id()));
    std::fs::write(&path, bytes).unwrap();
    let verdicts = [
        public.is_ok(),
        Key::load(&path).is_ok(),
        Clients::load(&path).is_ok(),
        #[cfg(feature = "encryption")]
        amcell::Identity::load(&path).is_ok(),
    ];
    std::fs::remove_file(path).unwrap();
    verdicts.into_iter().filter(|&is_taken| is_taken).count()
}

#[test]
fn no_text_breaks_a_parser() {
    let digits = "0123456789abcdeF".repeat(2);
    let words =
        ["amcell-public-1:", "amcell-secret-1:", &digits, &digits, "\r", "\n", "#", " é", "\0"];
    let taken = crate::rig::seeds(0..5000).map(|seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        parse(
            String::from_iter((0..rng.u8(..6)).map(|_| words[rng.usize(..words.len())])).as_bytes(),
        )
    });
    let taken = Vec::from_iter(taken);
    assert!(taken.len() < 5000 || (0..3).all(|count| taken.contains(&count)));
}

#[test]
fn no_script_breaks_an_endpoint() {
    // The kind of each cell that was sent, with a control cell's type and choice.
    let (mut kinds, seeds) = (std::collections::BTreeSet::new(), crate::rig::seeds(0..3000));
    let kind = |cell: &[u8]| if cell[5] >= 0xC0 { cell[5] } else { cell[5] & 0xC0 };
    for seed in seeds.clone() {
        let mut script = vec![0; 600];
        fastrand::Rng::with_seed(seed).fill(&mut script);
        let run = || play(&script, |bytes| kinds.extend(bytes.chunks(53).map(kind)));
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(run));
        assert!(outcome.is_ok(), "script seed {seed}");
    }
    assert!(seeds.count() < 300 || kinds.len() == 3 + 64, "{kinds:x?}");
}
