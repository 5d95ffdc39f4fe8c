//! The shared key, and the keys and tags derived from it.

use std::fmt;
use std::io::{self, Read, Write};
use std::path::Path;
use std::str::FromStr;

use aegis::aegis128l::Aegis128LMac;
use aegis::aegis128x2::Aegis128X2Mac;

pub(crate) type Tag = [u8; 16];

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
    pub(crate) fn derive(&self, purpose: &str, input: &[u8]) -> Tag {
        let mut output = Tag::default();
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
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ParseKeyError;

impl fmt::Display for ParseKeyError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a key is exactly 64 hex digits; `amcell keygen` makes one")
    }
}

impl std::error::Error for ParseKeyError {}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}

/// Above 10 cells, the MAC with two lanes makes up for its slower start.
const MAX_SHORT_BYTES: usize = 10 * crate::cell::CELL_BYTES;

/// The keys of one direction of one connection.
pub(crate) struct DatagramKey {
    short_key: [u8; 16],
    long_key: [u8; 16],
    /// A short datagram's MAC that has been started ahead of time, and the position that it is for.
    prepared: Option<(u64, Aegis128LMac<16>)>,
}

impl DatagramKey {
    /// `direction` says who sends to whom, in which connection.
    pub fn new(key: &Key, direction: &[u8]) -> Self {
        Self {
            short_key: key.derive("amcell 1 short datagrams", direction),
            long_key: key.derive("amcell 1 long datagrams", direction),
            prepared: None,
        }
    }

    /// The AEGIS MAC of a datagram. No two datagrams under one key share a `position`.
    #[inline]
    pub fn tag(&mut self, position: u64, datagram: &[u8]) -> Tag {
        if datagram.len() > MAX_SHORT_BYTES {
            let mut mac = Aegis128X2Mac::<16>::new_with_nonce(&self.long_key, &nonce(position));
            mac.update(datagram);
            return mac.finalize();
        }
        if !self.is_prepared_for(position) {
            let mut mac = self.start(position);
            mac.update(datagram);
            return mac.finalize();
        }
        // The state is large, so it takes the datagram in where it lies.
        self.prepared.iter_mut().for_each(|(_, mac)| mac.update(datagram));
        self.prepared.take().map(|(_, mac)| mac.finalize()).expect("it was there just now")
    }

    /// Does the part of [`Self::tag`] that needs no datagram, which is a third of a short one's.
    pub fn prepare(&mut self, position: u64) {
        if !self.is_prepared_for(position) {
            self.prepared = Some((position, self.start(position)));
        }
    }

    #[inline(always)]
    fn is_prepared_for(&self, position: u64) -> bool {
        self.prepared.as_ref().is_some_and(|(expected, _)| *expected == position)
    }

    #[inline(always)]
    fn start(&self, position: u64) -> Aegis128LMac<16> {
        Aegis128LMac::new_with_nonce(&self.short_key, &nonce(position))
    }
}

fn nonce(position: u64) -> [u8; 16] {
    u128::from(position).to_be_bytes()
}

pub(crate) fn tags_match(a: &Tag, b: &Tag) -> bool {
    constant_time_eq::constant_time_eq_16(a, b)
}
