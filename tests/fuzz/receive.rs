//! Coverage-guided fuzzing of the receive path:
//! `cargo fuzz run --fuzz-dir tests/fuzz -s none receive -- -max_total_time=600`
#![no_main]

#[allow(dead_code)]
#[path = "../suite/hostile.rs"]
mod hostile;

libfuzzer_sys::fuzz_target!(|script: &[u8]| hostile::play(script, |_| {}));
