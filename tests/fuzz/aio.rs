//! Async calls, streams, uploads and the list of procedures.
#![no_main]

#[path = "../suite/rpc/aio/hostile.rs"]
mod hostile_aio;

libfuzzer_sys::fuzz_target!(|script: &[u8]| {
    let _ = hostile_aio::play(script);
});
