//! A sample of each version of each file that users store. Every later release must read them, so
//! they never change. Their secrets are public examples.

use std::path::{Path, PathBuf};

use amcell::{Clients, Key, PublicKey};

fn sample(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples").join(name)
}

fn assert_saves_as(name: &str, save: impl FnOnce(&Path) -> std::io::Result<()>) {
    let path = std::env::temp_dir().join(format!("amcell-{}-{name}", std::process::id()));
    let saved = save(&path).and_then(|()| std::fs::read_to_string(&path)).unwrap();
    std::fs::remove_file(path).unwrap();
    assert_eq!(saved, std::fs::read_to_string(sample(name)).unwrap());
}

/// The two public keys of RFC 7748, section 6.1.
fn public_keys() -> [PublicKey; 2] {
    let halves: [[u128; 2]; 2] = [
        [0x8520f0098930a754748b7ddcb43ef75a, 0x0dbf3a0d26381af4eba4a98eaa9b4e6a],
        [0xde9edb7d7b7dc1b4d35b61c2ece43537, 0x3f8343c85b78674dadfc7e146f882b4f],
    ];
    halves.map(|halves| PublicKey::from_bytes(bytemuck::cast(halves.map(u128::to_be_bytes))))
}

#[test]
fn key_file_1_is_read_and_written_as_recorded() {
    let key = Key::load(sample("key-1.txt")).unwrap();
    assert_eq!(key, Key::from_bytes(std::array::from_fn(|index| index as u8)));
    assert_saves_as("key-1.txt", |path| key.save(path));
    assert!(Key::load(sample("identity-1.txt")).unwrap_err().to_string().contains("an identity"));
}

#[cfg(feature = "encryption")]
#[test]
fn identity_file_1_is_read_and_written_as_recorded() {
    let identity = amcell::Identity::load(sample("identity-1.txt")).unwrap();
    assert_eq!(identity.public_key(), public_keys()[0]);
    assert_saves_as("identity-1.txt", |path| identity.save(path));
}

#[test]
fn list_of_clients_1_is_read_as_recorded() {
    let clients = Clients::load(sample("clients-1.txt")).unwrap();
    assert!(public_keys().into_iter().all(|key| clients.contains(key)));
    assert!(!clients.contains(PublicKey::from_bytes([0; 32])));
}

/// In UTF-16, one byte of `č` is a carriage return, and one of `Ċ` a line feed.
#[cfg(feature = "encryption")]
#[test]
fn a_comment_in_a_list_of_clients_stays_a_comment_in_any_encoding() {
    let [admitted, former] =
        [1, 2].map(|byte| amcell::Identity::from_bytes([byte; 32]).public_key());
    let text = format!("\u{FEFF}# Kovač {former}\r\n{admitted} Zoë\r\n# Ċ {former}\r\n");
    let little: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let big = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
    let path = format!("{}/comments-{}", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    for bytes in [little, big, text.clone().into_bytes(), text.repeat(2).into_bytes()] {
        std::fs::write(&path, bytes).unwrap();
        let clients = amcell::Clients::load(&path).unwrap();
        assert!(!clients.remove(former) && clients.remove(admitted));
    }
    std::fs::remove_file(path).unwrap();
}
