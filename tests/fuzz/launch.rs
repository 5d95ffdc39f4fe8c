//! What a rank reads as it joins: PMI answers and rendezvous files.
#![no_main]

#[path = "../../src/job/bootstrap/hostile.rs"]
mod hostile;
#[path = "../../src/job/bootstrap/parse.rs"]
mod parse;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = hostile::play(bytes);
});
