//! Coverage-guided fuzzing of the RPC layer's messages and values:
//! `cargo fuzz run --fuzz-dir tests/fuzz -s none rpc -- -max_total_time=600`
#![no_main]

#[allow(dead_code)]
#[path = "../suite/hostile_rpc.rs"]
mod hostile_rpc;

libfuzzer_sys::fuzz_target!(|script: &[u8]| _ = hostile_rpc::play(script));
