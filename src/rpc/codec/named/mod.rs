//! MessagePack, which names arguments, fields and variants, so that two sides can differ in them.
//!
//! If the fingerprints agree, the two types are alike as far as this value goes. If not, the receiver
//! writes what it has read, and takes the value only if that still has all that was sent.

mod compare;
mod defaults;
mod tree;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::de::{Reading, memory_for};
use super::flaw::Stash;
use super::names::TakenNames;
use super::ser::{Notes, Writing};
use super::{Flaw, Message};
use compare::Comparison;
use defaults::Defaults;

/// `untagged` and `flatten` walk a value a second time, where the stack is not watched.
const MAX_DEPTH: usize = 256;

#[derive(Clone, Copy, Debug)]
pub(super) struct Codec {
    /// The names of the arguments, if the type is a list of those.
    arguments: Option<&'static [&'static str]>,
    /// Decodes the type and encodes it again, which shows the defaults of what was left out.
    rewrite: fn(&Self, &[u8]) -> Result<Vec<u8>, Flaw>,
    /// Whether the values have been read from text, such as JSON.
    pub is_text: bool,
}

impl Codec {
    pub const fn of<T: Serialize + DeserializeOwned>(
        arguments: Option<&'static [&'static str]>,
    ) -> Self {
        let rewrite = |codec: &Self, bytes: &[u8]| codec.to_vec(&read::<T>(bytes, None)?);
        Self { arguments, rewrite, is_text: false }
    }

    pub fn of_text<T: Serialize + DeserializeOwned>() -> Self {
        Self { is_text: true, ..Self::of::<T>(None) }
    }

    /// Adds `value` and its type's [defaults] to `message`, and returns its fingerprint.
    #[inline(never)]
    pub fn encode<T: Serialize>(
        &self,
        seed: u64,
        value: &T,
        message: &mut Message,
    ) -> Result<u64, Flaw> {
        let root = self.rewrite as usize ^ seed as usize;
        let start = message.bytes().len();
        let notes = Notes::default();
        let fingerprint = self.write(seed, Some(root), value, &mut *message, &notes)?;
        let new_fields = notes.new_fields.take();
        if !new_fields.is_empty() {
            defaults::learn(self, root, &message.bytes()[start..], &new_fields);
        }
        if self.is_text {
            defaults::mark_as_text(message);
        } else {
            defaults::append(root, message);
        }
        Ok(fingerprint)
    }

    /// The value in `bytes`, if its fingerprint `is_as_sent` or it has lost nothing.
    #[inline(never)]
    pub fn decode<T: Serialize + DeserializeOwned>(
        &self,
        seed: u64,
        bytes: &[u8],
        is_as_sent: impl FnOnce(u64) -> bool,
    ) -> Result<T, Flaw> {
        let (bytes, defaults) = Defaults::split_off(bytes)?;
        let value = read(bytes, None)?;
        if is_as_sent(self.write(seed, None, &value, std::io::sink(), &Notes::default())?) {
            return Ok(value);
        }
        drop(value);
        let names = TakenNames::default();
        let value = read(bytes, Some(&names))?;
        let kept = self.to_vec(&value)?;
        let comparison = Comparison::new(defaults, names, bytes.len());
        let mut memory_left = memory_for(bytes);
        let sent = tree::read(&mut &bytes[..], &mut memory_left)?;
        let kept = tree::read(&mut &kept[..], &mut memory_left)?;
        match self.arguments {
            Some(_) => comparison.of_arguments(&sent, &kept)?,
            None => comparison.of_values(&sent, &kept)?,
        }
        Ok(value)
    }

    /// Returns the fingerprint of `value`.
    fn write<T: Serialize>(
        &self,
        seed: u64,
        root: Option<usize>,
        value: &T,
        output: impl std::io::Write,
        notes: &Notes,
    ) -> Result<u64, Flaw> {
        let writing = Writing::named(seed, root, self.arguments.unwrap_or_default(), notes);
        writing.write(value, &mut rmp_serde::Serializer::new(output).with_struct_map())?;
        Ok(writing.fingerprint())
    }

    fn to_vec<T: Serialize>(self, value: &T) -> Result<Vec<u8>, Flaw> {
        let mut message = Message::new();
        self.write(0, None, value, &mut message, &Notes::default())?;
        Ok(message.into_vec())
    }
}

fn read<T: DeserializeOwned>(bytes: &[u8], names: Option<&TakenNames>) -> Result<T, Flaw> {
    let mut decoder = rmp_serde::Deserializer::from_read_ref(bytes);
    decoder.set_max_depth(MAX_DEPTH);
    let stash = Stash::default();
    let mut reading = Reading::new(true, bytes, None, &stash);
    reading.names = names;
    reading.read(std::marker::PhantomData, &mut decoder).map_err(|flaw| {
        // The adapters keep only the text of rmp-serde's own errors.
        if flaw.to_string().ends_with(&rmp_serde::decode::Error::DepthLimitExceeded.to_string()) {
            let reason = "the value is nested too deeply: MessagePack stops at a depth of";
            return Flaw::other(format_args!("{reason} {MAX_DEPTH}"));
        }
        flaw
    })
}
