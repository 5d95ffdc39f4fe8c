//! The changes to shared pages that a home is sent.
#![no_main]

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

#[path = "../../src/splitc/pages/diff.rs"]
mod diff;

libfuzzer_sys::fuzz_target!(|message: &[u8]| {
    let [page, copy] = [(); 2].map(|()| [(); 64].map(|()| AtomicU64::new(0)));
    let mut rest = message;
    while let Some((_, changes)) = diff::read(&mut rest) {
        diff::apply(&page, changes);
    }
    let mut written = Vec::new();
    diff::write(&mut written, 0, &page, &[0; 64]);
    if let Some((_, changes)) = diff::read(&mut &written[..]) {
        diff::apply(&copy, changes);
    }
    assert!(page.iter().zip(&copy).all(|(word, same)| word.load(Relaxed) == same.load(Relaxed)));
});
