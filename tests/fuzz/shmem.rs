//! The size of OpenSHMEM's heap. Its accesses are those of global memory, which `job` covers.
#![no_main]

#[path = "../../am-c/src/shmem/size.rs"]
mod size;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Some(bytes) = size::parse_size(text) {
        assert!(bytes.is_multiple_of(1 << 16) && (1..1 << 57).contains(&bytes));
    }
});
