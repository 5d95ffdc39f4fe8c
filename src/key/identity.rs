//! An endpoint's own key pair, and the public half by which others know it.

use std::fmt;
use std::io;
use std::path::Path;
use std::str::FromStr;

use zeroize::Zeroizing;

use super::{Secret, file};

const PUBLIC_PREFIX: &str = "amcell-public-1:";
pub(super) const SECRET_PREFIX: &str = "amcell-secret-";
const SECRET_VERSION: &str = "1";
const WHAT: &str = "identity file";

/// An X25519 key pair, with which an endpoint [proves who it is](crate::Builder::identity). Making
/// one needs the feature `encryption`.
///
/// Clones share the secret half, which is wiped when the last is dropped. `Debug` does not show it.
#[derive(Clone, PartialEq, Eq)]
pub struct Identity {
    pub(crate) secret: Secret,
    public: PublicKey,
}

#[cfg(feature = "encryption")]
impl Identity {
    /// Makes an identity from the operating system's randomness.
    ///
    /// # Errors
    /// If the system has none to give.
    pub fn generate() -> io::Result<Self> {
        super::Key::generate().map(Self::of_key)
    }

    /// Uses 32 random bytes as the secret half.
    pub fn from_bytes(secret: [u8; 32]) -> Self {
        Self::of_key(super::Key::from_bytes(secret))
    }

    fn of_key(key: super::Key) -> Self {
        let secret = Secret::from(key);
        let public =
            x25519_dalek::PublicKey::from(&x25519_dalek::StaticSecret::from(*secret.bytes()));
        Self { secret, public: PublicKey(public.to_bytes()) }
    }

    /// Reads a file that [`save`](Self::save) or `amcell keygen --identity` has written.
    ///
    /// # Errors
    /// If the file cannot be read or holds something else. The message names the file.
    pub fn load(path: impl AsRef<Path>) -> io::Result<Self> {
        const OTHER: &str = "it holds no identity; `amcell keygen --identity FILE` makes one";
        file::load(WHAT, path.as_ref(), 4096, |text, _| {
            let [(_, line)] = Vec::from_iter(file::lines(text))[..] else { return Err(OTHER) };
            match line.strip_prefix(SECRET_PREFIX).and_then(|rest| rest.split_once(':')) {
                Some((SECRET_VERSION, digits)) => {
                    digits.parse().map(Self::of_key).or(Err("its secret is not 64 hex digits"))
                }
                Some(_) => Err("it has a later version than 1, which is the one known here"),
                None if line.starts_with(PUBLIC_PREFIX) => {
                    Err("it holds a public key, and not the secret that belongs to it")
                }
                None => Err(OTHER),
            }
        })
    }
}

impl Identity {
    /// The half to give to others.
    pub fn public_key(&self) -> PublicKey {
        self.public
    }

    /// Writes the identity to a new file that only its owner can read.
    ///
    /// # Errors
    /// If the file exists or cannot be written. The message names the file.
    pub fn save(&self, path: impl AsRef<Path>) -> io::Result<()> {
        let note = format!("# Keep this file secret. Its public key is {}\n", self.public);
        let digits = Zeroizing::new(self.secret.to_hex());
        file::save(WHAT, path.as_ref(), &[&note, SECRET_PREFIX, SECRET_VERSION, ":", &digits, "\n"])
    }
}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Identity").field("public", &self.public).finish_non_exhaustive()
    }
}

/// The public half of an [`Identity`]. Its text form is `amcell-public-1:` and 64 hex digits.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PublicKey([u8; 32]);

impl PublicKey {
    /// Takes an X25519 public key as it is.
    pub const fn from_bytes(bytes: [u8; 32]) -> Self {
        Self(bytes)
    }

    /// The X25519 public key.
    pub const fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{PUBLIC_PREFIX}{}", blake3::Hash::from_bytes(self.0))
    }
}

impl fmt::Debug for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for PublicKey {
    type Err = ParsePublicKeyError;

    fn from_str(text: &str) -> Result<Self, ParsePublicKeyError> {
        let digits = text.trim().strip_prefix(PUBLIC_PREFIX);
        let bytes = digits.and_then(|digits| blake3::Hash::from_hex(digits).ok());
        let is_secret = text.contains(SECRET_PREFIX);
        bytes.map(|bytes| Self(bytes.into())).ok_or(ParsePublicKeyError { is_secret })
    }
}

/// The text is not a [`PublicKey`]. The message does not quote it, as it may be a secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{}a public key is `amcell-public-1:` and 64 hex digits, as `amcell keygen --identity` prints it",
    if *.is_secret { "this is an identity's secret; " } else { "" }
)]
pub struct ParsePublicKeyError {
    is_secret: bool,
}
