//! Values as bytes.
//!
//! The encodings themselves are postcard's and rmp-serde's. The adapters in [`ser`] and [`de`] lie
//! between those and a value's own code. They keep the reasons that postcard drops, refuse what it
//! would get wrong, bound what a message can make a decoder do, and copy byte buffers whole.

mod arguments;
mod block;
mod de;
mod flaw;
mod message;
mod ser;
mod shapes;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub(super) use arguments::decode_arguments;
pub use arguments::{Arguments, next_argument};
pub(super) use flaw::Flaw;
pub(super) use message::Message;
use shapes::Shapes;

/// How a service's values travel. Both sides must choose the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Encoding {
    /// The smallest and fastest. It has no field names, so both sides need the same types.
    #[default]
    Postcard,
    /// Names each field and variant, so that versions of a type can differ.
    #[cfg(feature = "msgpack")]
    MessagePack,
}

/// How values of one type are encoded.
#[derive(Clone, Copy, Debug)]
pub struct Schema {
    pub(super) encoding: Encoding,
    /// Decodes the type, to check its [shapes]. It is kept here because the code that encodes a value
    /// has only the bound `Serialize`.
    rehearse: fn(&[u8], &Shapes) -> Result<(), Flaw>,
}

impl Schema {
    /// The schema of `T`.
    pub const fn of<T: DeserializeOwned>(encoding: Encoding) -> Self {
        Self { encoding, rehearse: |bytes, shapes| postcard::<T>(bytes, Some(shapes)).map(drop) }
    }

    /// Replaces the contents of `message` with `value`, after room for a header.
    #[inline(always)]
    pub(super) fn encode<T: Serialize>(
        &self,
        value: &T,
        message: &mut Message,
    ) -> Result<(), Flaw> {
        message.clear();
        match self.encoding {
            Encoding::Postcard => {
                let writing = ser::Writing::positional::<T>(None);
                writing.write(value, &mut postcard::Serializer { output: &mut *message })?;
                if writing.has_new_shape() { self.check_shapes(value, message) } else { Ok(()) }
            }
            #[cfg(feature = "msgpack")]
            Encoding::MessagePack => {
                let mut serializer = rmp_serde::Serializer::new(message).with_struct_map();
                ser::Writing::named().write(value, &mut serializer)
            }
        }
    }

    /// `value` after room for a header.
    pub(super) fn to_vec<T: Serialize>(self, value: &T) -> Result<Vec<u8>, Flaw> {
        let mut message = Message::new();
        self.encode(value, &mut message)?;
        Ok(message.into_vec())
    }

    /// Encodes `value` again, and decodes it, to see that its structs read what they write.
    #[cold]
    #[inline(never)]
    fn check_shapes<T: Serialize>(&self, value: &T, message: &mut Message) -> Result<(), Flaw> {
        let shapes = Shapes::default();
        message.clear();
        let output = &mut postcard::Serializer { output: &mut *message };
        ser::Writing::positional::<T>(Some(&shapes)).write(value, output)?;
        shapes.conclude(crate::rpc::unwind::shielded(|| (self.rehearse)(message.value(), &shapes)))
    }
}

impl Encoding {
    /// The value that `bytes` hold.
    #[inline(always)]
    pub(super) fn decode<T: DeserializeOwned>(self, bytes: &[u8]) -> Result<T, Flaw> {
        match self {
            Self::Postcard => postcard(bytes, None),
            #[cfg(feature = "msgpack")]
            Self::MessagePack => message_pack(bytes),
        }
    }
}

#[inline(always)]
fn postcard<T: DeserializeOwned>(bytes: &[u8], shapes: Option<&Shapes>) -> Result<T, Flaw> {
    let mut decoder = postcard::Deserializer::from_bytes(bytes);
    let value = de::Reading::new(false, bytes, shapes).read(&mut decoder)?;
    match decoder.finalize() {
        Ok([]) => Ok(value),
        _ => Err(Flaw::mismatch("there are more bytes than the type has")),
    }
}

#[cfg(feature = "msgpack")]
#[inline(never)]
fn message_pack<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Flaw> {
    /// `untagged` and `flatten` walk a value a second time, where the stack is not watched.
    const MAX_DEPTH: usize = 256;
    let mut decoder = rmp_serde::Deserializer::from_read_ref(bytes);
    decoder.set_max_depth(MAX_DEPTH);
    de::Reading::new(true, bytes, None).read(&mut decoder).map_err(Flaw::explained)
}
