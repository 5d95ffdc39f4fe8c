//! Text that travels beside a call's arguments.

use std::fmt;

use super::error::{Error, Result};

/// Pairs of text that travel beside a call's arguments, such as a token or a trace ID.
///
/// A key has one value, and is compared exactly. A call can carry 64 pairs and 16 KiB.
///
/// `Debug` shows only the keys, as values are often secret.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Metadata(Vec<(String, String)>);

const MAX_PAIRS: usize = 64;
const MAX_BYTES: usize = 16 << 10;

impl Metadata {
    /// No pairs.
    pub const fn new() -> Self {
        Self(Vec::new())
    }

    /// The value of `key`.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.iter().find(|&(known, _)| known == key).map(|(_, value)| value)
    }

    /// Sets the value of `key`, in place of any that it had.
    pub fn insert(&mut self, key: impl Into<String>, value: impl Into<String>) {
        let key = key.into();
        let value = value.into();
        match self.0.iter_mut().find(|(known, _)| *known == key) {
            Some((_, old)) => *old = value,
            None => self.0.push((key, value)),
        }
    }

    /// Takes `key` out, and returns its value.
    pub fn remove(&mut self, key: &str) -> Option<String> {
        let index = self.0.iter().position(|(known, _)| known == key)?;
        Some(self.0.remove(index).1)
    }

    /// The keys and their values, in the order in which they were added.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value.as_str()))
    }

    /// Whether there are no pairs.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Its bytes on the wire, which are none if it is empty: a count, and then each key and value
    /// after a 16-bit length.
    #[inline]
    pub(super) fn encode(&self) -> Result<Vec<u8>> {
        if self.is_empty() { Ok(Vec::new()) } else { self.encode_pairs() }
    }

    fn encode_pairs(&self) -> Result<Vec<u8>> {
        let texts = || self.iter().flat_map(<[_; 2]>::from);
        let length: usize = texts().map(str::len).sum();
        if self.0.len() > MAX_PAIRS || length > MAX_BYTES {
            return Err(Error::invalid_arguments(format_args!(
                "the metadata has {} pairs and {length} bytes; the limits are {MAX_PAIRS} and {MAX_BYTES}",
                self.0.len()
            )));
        }
        let mut bytes = vec![self.0.len() as u8];
        for text in texts() {
            bytes.extend((text.len() as u16).to_be_bytes());
            bytes.extend(text.as_bytes());
        }
        Ok(bytes)
    }

    /// The metadata at the start of `bytes`, and what follows it.
    pub(super) fn decode(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (&count, mut rest) =
            bytes.split_first().filter(|it| usize::from(*it.0) <= MAX_PAIRS)?;
        let mut metadata = Self::new();
        let mut room = MAX_BYTES;
        let mut text = || {
            let length = u16::from_be_bytes(rest.split_off(..2)?.try_into().ok()?).into();
            room = room.checked_sub(length)?;
            str::from_utf8(rest.split_off(..length)?).ok()
        };
        for _ in 0..count {
            metadata.insert(text()?, text()?);
        }
        Some((metadata, rest))
    }
}

impl fmt::Debug for Metadata {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.iter().map(|(key, _)| key)).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_comes_back_whole_and_every_shorter_or_larger_form_is_refused() {
        let mut metadata = Metadata::new();
        assert!(metadata.encode().unwrap().is_empty());
        for (key, value) in [("a", "old"), ("", ""), ("a", "é\0")] {
            metadata.insert(key, value);
        }
        let bytes = metadata.encode().unwrap();
        assert_eq!(
            Metadata::decode(&[&bytes[..], b"!"].concat()),
            Some((metadata.clone(), &b"!"[..]))
        );
        assert!((0..bytes.len()).all(|length| Metadata::decode(&bytes[..length]).is_none()));
        assert!(Metadata::decode(&[[65].as_slice(), &[0; 300]].concat()).is_none());
        assert!(
            Metadata::decode(&[[1, 0, 0, 0x40, 1].as_slice(), &[0; 20_000]].concat()).is_none()
        );
        metadata.insert("long", "x".repeat(MAX_BYTES));
        assert!(metadata.encode().unwrap_err().to_string().contains("16384"));
    }
}
