//! The parsers of keys, lists of clients and captured cells.
#![no_main]

#[allow(dead_code)]
#[path = "../suite/proto/hostile.rs"]
mod hostile;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = hostile::parse(bytes);
});
