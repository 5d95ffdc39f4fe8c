//! OpenSHMEM's requests, and of its heap's size.
#![no_main]
#![allow(dead_code)]

#[path = "../../am-c/src/shmem/atomics.rs"]
mod atomics;
#[path = "../../am-c/src/shmem/hostile.rs"]
mod hostile;
#[path = "../../am-c/src/shmem/memory.rs"]
mod memory;
#[path = "../../am-c/src/shmem/serving.rs"]
mod serving;
#[path = "../../am-c/src/shmem/size.rs"]
mod size;

libfuzzer_sys::fuzz_target!(|script: &[u8]| {
    let _ = hostile::play(script);
});
