//! Plain data is little-endian, so the library must not build for a big-endian host.

use std::fs::File;
use std::process::Command;

/// What the compiler says of the library when it is given these further `arguments`.
///
/// It is given only the crate's root, and so always fails, but only after it has expanded the macros.
fn complaints(arguments: &[&str]) -> String {
    let output = Command::new(std::env::var_os("RUSTC").unwrap_or("rustc".into()))
        .current_dir(env!("CARGO_TARGET_TMPDIR"))
        .stdin(File::open(concat!(env!("CARGO_MANIFEST_DIR"), "/src/lib.rs")).unwrap())
        .args(["-", "--edition=2024", "--crate-type=lib", "--emit=metadata"])
        .args(["--error-format=short", "--out-dir", env!("CARGO_TARGET_TMPDIR")])
        .args(arguments)
        .output()
        .unwrap();
    String::from_utf8_lossy(&output.stderr).into_owned()
}

#[test]
fn a_build_for_a_big_endian_host_is_refused() {
    const REFUSAL: &str = "error: amcell needs a little-endian host";
    // Naming a big-endian target would need that target's standard library.
    let as_big_endian = ["--cfg", "target_endian=\"big\"", "-A", "explicit_builtin_cfgs_in_flags"];
    assert!(complaints(&as_big_endian).contains(REFUSAL));
    assert!(!complaints(&[]).contains(REFUSAL));
}
