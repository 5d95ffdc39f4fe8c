//! What the command makes of its arguments.

use crate::rig::*;

#[test]
fn bad_arguments_get_a_message_that_names_the_cause() {
    let (_server, address) = serve("");
    for (arguments, cause) in [
        (&*format!("serve --listen {address}"), "cannot bind"),
        ("ping 127.0.0.1:port", "HOST:PORT"),
        ("ping fe80::1", "fe80::1%eth0"),
        ("ping [fe80::1%no-such-interface]:5348", "such an interface"),
        ("ping [::1]5348", "HOST:PORT"),
        ("ping 127.0.0.1:1 --bare 1/5:1/100", "reserved"),
        ("ping 127.0.0.1:1 --bare 1:100", "two circuits"),
        ("ping 127.0.0.1:1 --key-file /no/such/key", "/no/such/key"),
        ("ping 127.0.0.1:1 --interval nan", "seconds"),
        ("soak 127.0.0.1:1 --count 1 --size 7", "8 bytes"),
        ("bench latency --size 17M", "16M"),
        ("serve --listen 0 --xdp no-such-one", "AF_XDP"),
        ("bench rate --xdp eth0", "--to"),
        ("soak 127.0.0.1:1 --count 1.5", "whole number"),
        ("decode 00zz", "neither hex nor a file"),
        ("decode 0011", "53-byte"),
    ] {
        assert!(fail(arguments).contains(cause), "{arguments}");
    }
}

#[test]
fn a_port_alone_and_numbers_with_units_are_understood() {
    let (_server, address) = serve("--peer-timeout 5s");
    let port = address.rsplit(':').next().unwrap();
    assert!(fail(&format!("serve --listen {port}")).contains(&format!("cannot bind {address}")));
    assert_eq!(
        json(&format!("soak {port} --listen 0 --count 1e3 --size 1KB --json"))["sent"],
        1000
    );
    assert!(succeed(&format!("ping :{port} --count 1_0 --interval 1ms")).contains("10 replies"));
}

#[test]
fn completions_cover_the_commands() {
    assert!(succeed("completions bash").contains("latency"));
}
