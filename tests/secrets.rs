//! Memory that is given back holds no secret. This needs an allocator, and so a program, of its own.
#![cfg(feature = "encryption")]
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use amcell::sim::{Faults, Network};
use amcell::{Clients, Endpoint, Identity, Key, RequestId};

/// The secrets are made of this byte, which is "c7" in their files.
const MARK: u8 = 0xC7;
/// What the handshake derives from such a key.
static PSK: OnceLock<[u8; 32]> = OnceLock::new();
static LEAKS: AtomicUsize = AtomicUsize::new(0);

struct Searching;

// SAFETY: it passes each call on to the system's allocator.
unsafe impl GlobalAlloc for Searching {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are the ones that this needs.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        let (mut raw, mut hex, mut latest) = (0, 0, [0; 32]);
        for offset in 0..layout.size() {
            // SAFETY: the block is still allocated, and was zeroed at first.
            let byte = unsafe { start.add(offset).read_volatile() };
            raw = if byte == MARK { raw + 1 } else { 0 };
            hex = if byte == b"c7"[hex % 2] { hex + 1 } else { 0 };
            latest.copy_within(1.., 0);
            latest[31] = byte;
            let is_secret = raw == 24 || hex == 48 || PSK.get() == Some(&latest);
            LEAKS.fetch_add(usize::from(is_secret), SeqCst);
        }
        // SAFETY: as above.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Searching = Searching;

#[test]
fn keys_and_identities_are_wiped_from_the_heap() {
    const NOTE: RequestId<()> = RequestId::named("note");
    let psk =
        PSK.get_or_init(|| blake3::keyed_hash(&[MARK; 32], b"amcell 2 handshake key\0").into());
    drop(std::hint::black_box([vec![MARK; 32], psk.to_vec()]));
    assert_eq!(LEAKS.swap(0, SeqCst), 2, "the search finds what is there");

    let paths = ["key", "identity"].map(|name| {
        std::env::temp_dir().join(format!("amcell-test-{}-wiped.{name}", std::process::id()))
    });
    Key::from_bytes([MARK; 32]).save(&paths[0]).unwrap();
    Identity::from_bytes([MARK; 32]).save(&paths[1]).unwrap();
    for has_identity in [false, true] {
        let network = Network::new(1, Faults::none());
        let mut ends = [(); 2].map(|()| {
            let mut builder = Endpoint::builder();
            builder.key(Key::load(&paths[0]).unwrap()).encrypt(true).on_request(NOTE, |_, ()| {});
            if has_identity {
                let identity = Identity::load(&paths[1]).unwrap();
                builder.server_key(identity.public_key()).identity(identity);
                builder.clients(Clients::from_fn(|_| true));
            }
            builder.bind_simulated(&network, "10.0.0.1:0").unwrap()
        });
        let address = ends[1].local_addr();
        let peer = ends[0].start_connect(address).unwrap();
        ends[0].post(peer, NOTE, ()).unwrap();
        while ends[0].unconfirmed(peer) > 0 {
            ends.iter_mut()
                .for_each(|it| it.poll_for(std::time::Duration::from_millis(1)).unwrap());
        }
    }
    paths.iter().try_for_each(std::fs::remove_file).unwrap();
    assert_eq!(LEAKS.load(SeqCst), 0);
}
