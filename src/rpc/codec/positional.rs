//! Postcard, which knows arguments, fields and variants only by their order.

use std::marker::PhantomData;

use postcard::de_flavors::Slice;
use serde::de::{Deserialize, DeserializeOwned, DeserializeSeed, SeqAccess};
use serde::ser::{Serialize, SerializeTuple};

use super::de::Reading;
use super::fingerprint::Part;
use super::flaw::Stash;
use super::message::Discard;
use super::ser::{Notes, Writing};
use super::shapes::Shapes;
use super::{Arguments, Flaw, Message};
use crate::unwind::shielded;

#[derive(Clone, Copy, Debug)]
pub(super) struct Codec {
    /// Decodes the type, to check its [shapes](super::shapes).
    rehearse: fn(&[u8], &Shapes) -> Result<(), Flaw>,
}

impl Codec {
    pub const fn of<T: DeserializeOwned>() -> Self {
        Self {
            rehearse: |bytes, shapes| {
                read(bytes, Some(shapes), |mut input| input.read::<T>()).map(drop)
            },
        }
    }

    /// Stands for the type.
    #[inline(always)]
    fn root(&self) -> Option<usize> {
        Some(self.rehearse as usize)
    }

    /// Adds `value` to `message` as `how` writes it, and returns its fingerprint.
    #[inline(always)]
    pub fn encode<T: Serialize>(
        &self,
        seed: u64,
        value: &T,
        message: &mut Message,
        how: impl FnOnce(Output<'_>, &T) -> Result<(), Flaw>,
    ) -> Result<u64, Flaw> {
        let notes = Notes::default();
        let writing = Writing::positional(seed, self.root(), None, &notes);
        how(
            Output { encoder: postcard::Serializer { output: message }, writing: &writing },
            value,
        )?;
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
        Writing::positional(0, self.root(), Some(&shapes), &Notes::default())
            .write(value, output)?;
        shapes.conclude(shielded(|| (self.rehearse)(message.bytes(), &shapes)))
    }
}

/// The value that `how` reads from `bytes`, if its fingerprint `is_as_sent`.
#[inline(always)]
pub(super) fn decode<T: Serialize>(
    seed: u64,
    bytes: &[u8],
    how: impl FnOnce(Input<'_, '_>) -> Result<T, Flaw>,
    is_as_sent: impl FnOnce(u64) -> bool,
) -> Result<T, Flaw> {
    let value = read(bytes, None, how)?;
    let notes = Notes::default();
    let writing = Writing::positional(seed, None, None, &notes);
    writing.write(&value, &mut postcard::Serializer { output: Discard })?;
    if !is_as_sent(writing.fingerprint()) {
        return Err(Flaw::mismatch(
            "an argument, a field or a variant has another name, place or type",
        ));
    }
    Ok(value)
}

#[inline(always)]
fn read<T>(
    bytes: &[u8],
    shapes: Option<&Shapes>,
    how: impl FnOnce(Input<'_, '_>) -> Result<T, Flaw>,
) -> Result<T, Flaw> {
    let mut decoder = postcard::Deserializer::from_bytes(bytes);
    let stash = Stash::default();
    let reading = &Reading::new(false, bytes, shapes, &stash);
    let value = how(Input { decoder: &mut decoder, reading })?;
    match decoder.finalize() {
        Ok([]) => Ok(value),
        _ => Err(Flaw::mismatch("there are more bytes than the type has")),
    }
}

/// A message that is being written. A tuple is only its elements, so arguments skip postcard's code for
/// that, which is not always inlined.
pub(super) struct Output<'a> {
    encoder: postcard::Serializer<&'a mut Message>,
    writing: &'a Writing<'a, false>,
}

impl Output<'_> {
    #[inline(always)]
    pub fn write<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Flaw> {
        self.writing.write(value, &mut self.encoder)
    }

    #[inline(always)]
    pub fn write_arguments<A: Arguments>(mut self, values: &A::Tuple) -> Result<(), Flaw> {
        if A::NAMES.is_empty() {
            return self.write(&());
        }
        self.writing.add(Part::Tuple);
        A::write(values, &mut self)?;
        self.end()
    }
}

impl SerializeTuple for Output<'_> {
    type Ok = ();
    type Error = Flaw;

    #[inline(always)]
    fn serialize_element<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Flaw> {
        self.write(value)
    }

    #[inline(always)]
    fn end(self) -> Result<(), Flaw> {
        self.writing.add(Part::End);
        Ok(())
    }
}

/// A message that is being read, from which arguments are taken in the same way.
pub(super) struct Input<'a, 'de> {
    decoder: &'a mut postcard::Deserializer<'de, Slice<'de>>,
    reading: &'a Reading<'a>,
}

impl<'de> Input<'_, 'de> {
    #[inline(always)]
    pub fn read<T: Deserialize<'de>>(&mut self) -> Result<T, Flaw> {
        self.reading.read(PhantomData, &mut *self.decoder)
    }
}

impl<'de> SeqAccess<'de> for Input<'_, 'de> {
    type Error = Flaw;

    #[inline(always)]
    fn next_element_seed<T>(&mut self, seed: T) -> Result<Option<T::Value>, Flaw>
    where
        T: DeserializeSeed<'de>,
    {
        self.reading.read(seed, &mut *self.decoder).map(Some)
    }
}
