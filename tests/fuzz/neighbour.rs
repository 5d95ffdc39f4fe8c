//! What a neighbour can write to shared memory.
#![no_main]

#[path = "../suite/io/hostile_neighbour.rs"]
mod hostile_neighbour;

libfuzzer_sys::fuzz_target!(|script: &[u8]| {
    let _ = hostile_neighbour::play(script);
});
