//! Postcard, which knows arguments, fields and variants only by their order.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::de::Reading;
use super::message::Discard;
use super::ser::Writing;
use super::shapes::Shapes;
use super::{Flaw, Message};
use crate::rpc::unwind::shielded;

#[derive(Clone, Copy, Debug)]
pub(super) struct Codec {
    /// Decodes the type, to check its [shapes](super::shapes).
    rehearse: fn(&[u8], &Shapes) -> Result<(), Flaw>,
}

impl Codec {
    pub const fn of<T: DeserializeOwned>() -> Self {
        Self { rehearse: |bytes, shapes| read::<T>(bytes, Some(shapes)).map(drop) }
    }

    /// Stands for the type.
    #[inline(always)]
    fn root(&self) -> Option<usize> {
        Some(self.rehearse as usize)
    }

    /// Adds `value` to `message`, and returns its fingerprint.
    #[inline(always)]
    pub fn encode<T: Serialize>(
        &self,
        seed: u64,
        value: &T,
        message: &mut Message,
    ) -> Result<u64, Flaw> {
        let writing = Writing::positional(seed, self.root(), None);
        writing.write(value, &mut postcard::Serializer { output: message })?;
        if writing.has_new_shape() {
            self.check_shapes(value)?;
        }
        Ok(writing.fingerprint())
    }

    /// Encodes `value` again, and decodes it, to see that its structs read what they write.
    #[cold]
    #[inline(never)]
    fn check_shapes<T: Serialize>(&self, value: &T) -> Result<(), Flaw> {
        let shapes = Shapes::default();
        let mut message = Message::new();
        let output = &mut postcard::Serializer { output: &mut message };
        Writing::positional(0, self.root(), Some(&shapes)).write(value, output)?;
        shapes.conclude(shielded(|| (self.rehearse)(message.bytes(), &shapes)))
    }
}

/// The value in `bytes`, if its fingerprint `is_as_sent`.
#[inline(always)]
pub(super) fn decode<T: Serialize + DeserializeOwned>(
    seed: u64,
    bytes: &[u8],
    is_as_sent: impl FnOnce(u64) -> bool,
) -> Result<T, Flaw> {
    let value = read(bytes, None)?;
    let writing = Writing::positional(seed, None, None);
    writing.write(&value, &mut postcard::Serializer { output: Discard })?;
    if !is_as_sent(writing.fingerprint()) {
        return Err(Flaw::mismatch(
            "an argument, a field or a variant has another name, place or type",
        ));
    }
    Ok(value)
}

#[inline(always)]
fn read<T: DeserializeOwned>(bytes: &[u8], shapes: Option<&Shapes>) -> Result<T, Flaw> {
    let mut decoder = postcard::Deserializer::from_bytes(bytes);
    let value = Reading::new(false, bytes, shapes).read(&mut decoder)?;
    match decoder.finalize() {
        Ok([]) => Ok(value),
        _ => Err(Flaw::mismatch("there are more bytes than the type has")),
    }
}
