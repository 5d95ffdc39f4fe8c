//! The size of OpenSHMEM's heap, and the provider's names. Their messages are those that `job` covers.
#![no_main]
#![allow(dead_code)]

#[path = "../../am-c/src/fabric/name.rs"]
mod name;
#[path = "../../am-c/src/shmem/size.rs"]
mod size;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some(bytes) = size::parse_size(&String::from_utf8_lossy(bytes)) {
        assert!(bytes.is_multiple_of(1 << 16) && (1..1 << 57).contains(&bytes));
    }
    if let Some(bytes) = bytes.get(..size_of::<name::Name>()) {
        let name: name::Name = bytemuck::pod_read_unaligned(bytes);
        assert!(name.ips().len() <= 9 && name.to_string().len() < 300);
        assert!(!name.is_valid() || name.port() != 0);
    }
});
