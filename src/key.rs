//! The key that peers share, and its file.

use std::fmt;
use std::io::{self, Read, Write};
use std::path::Path;
use std::str::FromStr;

/// A 256-bit secret that lets endpoints authenticate each other's datagrams.
///
/// It does not encrypt: anyone on the path can read payloads. Its text form is 64 hex digits,
/// which `Debug` does not show.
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
        let read = || {
            let mut bytes = Vec::new();
            std::fs::File::open(&path)?.take(4096).read_to_end(&mut bytes)?;
            // Editors and shells on Windows add a byte order mark, or save UTF-16.
            bytes.retain(|byte| !matches!(byte, 0 | 0xEF | 0xBB | 0xBF | 0xFE | 0xFF));
            let key = String::from_utf8_lossy(&bytes).parse::<Self>();
            key.map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
        };
        read().map_err(|error| about_file(path.as_ref(), &error))
    }

    /// Writes the key to a new file that only its owner can read.
    ///
    /// # Errors
    /// If the file exists or cannot be written. The message names the file.
    pub fn save(&self, path: impl AsRef<Path>) -> io::Result<()> {
        use std::os::unix::fs::OpenOptionsExt;
        let mut options = std::fs::OpenOptions::new();
        let file = options.write(true).create_new(true).mode(0o600).open(&path);
        file.and_then(|mut file| file.write_all((self.to_hex() + "\n").as_bytes()))
            .map_err(|error| about_file(path.as_ref(), &error))
    }

    /// Keyed BLAKE3 of `purpose` and `input`, cut to 128 bits.
    pub(crate) fn derive(&self, purpose: &str, input: &[u8]) -> [u8; 16] {
        let mut output = [0; 16];
        let mut hasher = blake3::Hasher::new_keyed(self.0.as_bytes());
        hasher.update(purpose.as_bytes()).update(&[0]).update(input);
        hasher.finalize_xof().fill(&mut output);
        output
    }
}

fn about_file(path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("key file {}: {error}", path.display()))
}

impl FromStr for Key {
    type Err = ParseKeyError;

    fn from_str(text: &str) -> Result<Self, ParseKeyError> {
        let digits: String = text.split_whitespace().collect();
        // The parser's own error would quote part of the secret.
        blake3::Hash::from_hex(digits).map(Self).map_err(|_| ParseKeyError)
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
