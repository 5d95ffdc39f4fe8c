//! A PE that sends anything, and a `SHMEM_SYMMETRIC_SIZE` that says anything.
//!
//! The seeded test and `tests/fuzz/shmem.rs` both run [`play`].

use super::atomics::Atomic;
use super::memory::{Memory, Place, Program};
use super::serving::{self, AtomicRequest};
use super::size::parse_size;

/// Serves the requests in `script` from a small heap between two guards, which no request may change or
/// read. Returns how many were carried out.
pub fn play(script: &[u8]) -> usize {
    const GUARD: u64 = 0xA5A5_A5A5_A5A5_A5A5;
    let size = parse_size(&String::from_utf8_lossy(script));
    assert!(
        size.is_none_or(|bytes| bytes.is_multiple_of(1 << 16) && (1..1 << 57).contains(&bytes))
    );

    let mut words = [[GUARD; 16], [0; 16], [GUARD; 16]];
    let start = words.as_mut_ptr().expose_provenance() + size_of_val(&words[0]);
    let heap = start..start + size_of_val(&words[1]);
    let memory = Memory::new(heap, vec![Some(start)], Program::default(), 0);
    let word = |byte: u8| match byte {
        ..160 => u64::from(byte),
        160..192 => u64::MAX - u64::from(byte - 160),
        _ => 1 << (byte - 192),
    };
    let serve = |&[kind, place, length, value]: &[u8; 4]| match kind % 3 {
        0 => {
            let message = [&word(place).to_ne_bytes()[..], &[1; 64]].concat();
            serving::put(&memory, &message[..usize::from(length % 64)])
        }
        1 => serving::get(&memory, [word(place), word(length)], |bytes| {
            assert!(bytes.len() as u64 == word(length) && word(place) + word(length) <= 128);
        }),
        _ => {
            let (operation, width) = (u32::from(kind / 3 % 8), u32::from(length % 10));
            let atomic = Atomic { operation, width, value: [value; 8], condition: [0; 8] };
            let request = AtomicRequest { place: Place(word(place)), atomic, is_answered: 1 };
            serving::atomic(&memory, request).map(drop)
        }
    };
    let served = script.as_chunks().0.iter().filter_map(serve).count();
    assert!(std::hint::black_box(&words)[0] == [GUARD; 16] && words[2] == [GUARD; 16]);
    served
}

#[test]
fn no_request_reaches_beyond_symmetric_memory() {
    let served = (0..500).map(|seed| {
        let mut script = [0; 400];
        fastrand::Rng::with_seed(seed).fill(&mut script);
        play(&script)
    });
    assert!(served.sum::<usize>() > 5000);
}
