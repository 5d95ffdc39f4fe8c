//! The Ethernet frames and the kernel's answers that AF_XDP reads.
#![no_main]
#![allow(dead_code)]

#[path = "../../src/io/udp/xdp/frame.rs"]
mod frame;
#[path = "../../src/io/udp/xdp/netlink.rs"]
mod netlink;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some((addresses, payload)) = frame::parse(bytes) {
        let (headers, mut room) =
            (frame::Headers { link_addresses: [[2; 6]; 2], addresses }, [0; 5000]);
        let length = headers.write(payload, &mut room).unwrap();
        assert_eq!(frame::parse(&room[..length]), Some((addresses, payload)));
    }
    assert!(netlink::find(bytes, 1).is_none_or(|value| value.len() + 4 <= bytes.len()));
});
