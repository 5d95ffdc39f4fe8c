//! Coverage-guided fuzzing of the parsers of keys, lists of clients and captured cells:
//! `cargo fuzz run --fuzz-dir tests/fuzz -s none parse -- -max_total_time=600`
#![no_main]

#[allow(dead_code)]
#[path = "../suite/hostile.rs"]
mod hostile;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = hostile::parse(bytes);
});
