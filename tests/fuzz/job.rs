//! The messages of jobs and global memory.
#![no_main]

#[path = "../suite/job/hostile.rs"]
mod hostile_job;

libfuzzer_sys::fuzz_target!(|script: &[u8]| {
    let _ = hostile_job::play(script);
});
