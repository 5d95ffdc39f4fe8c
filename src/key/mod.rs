//! The key that peers share, identities, and their files.

mod clients;
mod file;
mod identity;

use std::ops::Deref;
use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;
use std::{fmt, io};

pub(crate) use clients::ListWatch;
pub use clients::{Clients, ParseClientsError};
pub use identity::{Identity, ParsePublicKeyError, PublicKey};
use zeroize::{Zeroize, Zeroizing};

/// A 256-bit secret that lets endpoints authenticate each other's datagrams.
///
/// It also makes [encryption](crate::Builder::encrypt) proof against impostors. Its text form
/// is 64 hex digits, which `Debug` does not show. To tell peers apart, give each an [`Identity`].
///
/// It is plain data, so that it can be a constant. A builder wipes the one that it is given when that
/// is no longer needed, and any clones are the program's to look after.
#[derive(Clone, PartialEq, Eq)]
pub struct Key(blake3::Hash);

impl Key {
    /// Makes a key from the operating system's randomness.
    ///
    /// # Errors
    /// If the system has none to give.
    pub fn generate() -> io::Result<Self> {
        let mut bytes = [0; 32];
        getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
        Ok(Self::from_bytes(bytes))
    }

    /// Uses 32 bytes as a key. They should be random: a password is too easy to guess.
    pub const fn from_bytes(bytes: [u8; 32]) -> Self {
        Self(blake3::Hash::from_bytes(bytes))
    }

    /// The secret as 64 hex digits, which [`str::parse`] reads back.
    pub fn to_hex(&self) -> String {
        self.0.to_hex().to_string()
    }

    /// Reads a key file: 64 hex digits, with any white space.
    ///
    /// # Errors
    /// If the file cannot be read or holds something else. The message names the file.
    pub fn load(path: impl AsRef<Path>) -> io::Result<Self> {
        file::load("key file", path.as_ref(), 4096, |text, _| {
            text.parse().map_err(
                |error: ParseKeyError| -> Box<dyn std::error::Error + Send + Sync> {
                    match text.contains(identity::SECRET_PREFIX) {
                        true => "it holds an identity, and not a shared key".into(),
                        false => error.into(),
                    }
                },
            )
        })
    }

    /// Writes the key to a new file that only its owner can read.
    ///
    /// # Errors
    /// If the file exists or cannot be written. The message names the file.
    pub fn save(&self, path: impl AsRef<Path>) -> io::Result<()> {
        file::save("key file", path.as_ref(), &[&Zeroizing::new(self.to_hex()), "\n"])
    }
}

/// A key that is wiped when its last clone is dropped. It is never moved, so it leaves no copies.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Secret(Arc<Wiped>);

#[derive(Debug, PartialEq, Eq)]
struct Wiped(Key);

impl Drop for Wiped {
    fn drop(&mut self) {
        self.0.0.zeroize();
    }
}

impl From<Key> for Secret {
    fn from(mut key: Key) -> Self {
        let secret = Self(Arc::new(Wiped(key.clone())));
        key.0.zeroize();
        secret
    }
}

impl Deref for Secret {
    type Target = Key;

    fn deref(&self) -> &Key {
        &self.0.0
    }
}

impl Secret {
    /// Returns `None` if `random` has no numbers to give.
    pub fn random(mut random: impl FnMut() -> Option<u64>) -> Option<Self> {
        let words = Zeroizing::new([random()?, random()?, random()?, random()?]);
        Some(Key::from_bytes(bytemuck::cast(*words)).into())
    }

    pub fn bytes(&self) -> &[u8; 32] {
        self.0.0.0.as_bytes()
    }

    /// The first `N` bytes of keyed BLAKE3 of `purpose` and `input`.
    pub fn derive<const N: usize>(&self, purpose: &str, input: &[u8]) -> [u8; N] {
        let mut output = [0; N];
        let mut hasher = Zeroizing::new(blake3::Hasher::new_keyed(self.bytes()));
        hasher.update(purpose.as_bytes()).update(&[0]).update(input);
        Zeroizing::new(hasher.finalize_xof()).fill(&mut output);
        output
    }
}

impl FromStr for Key {
    type Err = ParseKeyError;

    fn from_str(text: &str) -> Result<Self, ParseKeyError> {
        let mut digits = Zeroizing::new(String::with_capacity(text.len()));
        digits.extend(text.split_whitespace());
        // The parser's own error would quote part of the secret.
        blake3::Hash::from_hex(&*digits).map(Self).map_err(|_| ParseKeyError)
    }
}

/// The text is not a [`Key`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a key is exactly 64 hex digits; `amcell keygen` makes one")]
#[non_exhaustive]
pub struct ParseKeyError;

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}
