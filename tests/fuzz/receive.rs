//! The receive path.
#![no_main]

#[allow(dead_code)]
#[path = "../suite/proto/hostile.rs"]
mod hostile;

libfuzzer_sys::fuzz_target!(|script: &[u8]| hostile::play(script, |_| {}));
