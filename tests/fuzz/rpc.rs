//! The RPC layer's messages and values.
#![no_main]

#[allow(dead_code)]
#[path = "../suite/rpc/hostile.rs"]
mod hostile_rpc;

libfuzzer_sys::fuzz_target!(|script: &[u8]| {
    let _ = hostile_rpc::play(script);
});
