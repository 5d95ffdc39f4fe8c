//! Coverage-guided fuzzing of the messages of jobs and global memory:
//! `cargo fuzz run --fuzz-dir tests/fuzz -s none job -- -max_total_time=600`
#![no_main]

#[path = "../suite/hostile_job.rs"]
mod hostile_job;

libfuzzer_sys::fuzz_target!(|script: &[u8]| {
    let _ = hostile_job::play(script);
});
