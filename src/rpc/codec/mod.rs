//! Values as bytes.
//!
//! The encodings themselves are postcard's and rmp-serde's. The adapters in [`ser`] and [`de`] lie
//! between those and a value's own code. They keep the reasons that postcard drops, refuse what an
//! encoding would get wrong, bound what a message can make a decoder do, and copy byte buffers whole.
//!
//! Each value starts with a check word, by which its receiver knows whether it has read what was
//! written. See [`fingerprint`].

mod arguments;
mod block;
mod de;
mod encoded;
mod fingerprint;
mod flaw;
mod message;
#[cfg(feature = "msgpack")]
mod named;
mod names;
mod positional;
mod ser;
mod shapes;
mod stack;
mod wide;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use arguments::{ArgumentReader, Arguments};
use arguments::{BorrowedList, List};
pub(super) use encoded::Encoded;
pub(super) use flaw::Flaw;
pub(super) use message::Message;

pub(super) const CHECK_BYTES: usize = 4;
/// Is set in every check word, and in no other word that can follow a call's number.
pub(super) const IS_CHECK: u32 = 1 << 31;
const IS_STREAM: u32 = 1 << 30;
const HAS_UPLOAD: u32 = 1 << 29;
const FINGERPRINT_BITS: u32 = HAS_UPLOAD - 1;

/// How a service's values travel. Both sides must choose the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Encoding {
    /// The smallest and fastest. It has no field names, so a call fails if its types differ between
    /// the two sides.
    #[default]
    Postcard,
    /// Names each field and variant, so that versions of a type can differ.
    #[cfg(feature = "msgpack")]
    MessagePack,
}

/// What a procedure takes and gives besides single values.
#[derive(Clone, Copy, Debug)]
pub struct Kind {
    /// It gives a stream.
    pub is_stream: bool,
    /// It takes one.
    pub has_upload: bool,
}

impl Kind {
    /// The bits that the check word of its arguments has.
    const fn flags(self) -> u32 {
        let stream = if self.is_stream { IS_STREAM } else { 0 };
        let upload = if self.has_upload { HAS_UPLOAD } else { 0 };
        IS_CHECK | stream | upload
    }
}

/// Reads a result or an item. As a function, it spares its holders the bounds that it needs.
pub(super) type Decoder<T> = fn(&[u8]) -> Result<T, Flaw>;

/// Writes the arguments `A`, as [`Schema::encode_arguments`] does.
pub(super) type Encoder<A> = fn(&Schema, &A, usize, &mut Message) -> Result<(), Flaw>;

impl Encoding {
    #[inline(always)]
    pub(super) fn decoder<T: Serialize + DeserializeOwned>(self) -> Decoder<T> {
        match self {
            Self::Postcard => |bytes| const { Schema::of::<T>(Self::Postcard) }.decode(bytes),
            #[cfg(feature = "msgpack")]
            Self::MessagePack => |bytes| const { Schema::of::<T>(Self::MessagePack) }.decode(bytes),
        }
    }
}

/// How values of one type are encoded.
#[derive(Clone, Copy, Debug)]
pub struct Schema {
    codec: Codec,
    /// The bits of the check word that are not the fingerprint's.
    flags: u32,
    /// What fingerprints start from.
    seed: u64,
}

/// An encoding, with the way for a sender to try what its own type makes of some bytes. That is kept
/// here because the code that encodes a value has only the bound `Serialize`.
#[derive(Clone, Copy, Debug)]
enum Codec {
    Postcard(positional::Codec),
    #[cfg(feature = "msgpack")]
    MessagePack(named::Codec),
}

impl Schema {
    /// The schema of a result or an item.
    pub const fn of<T: Serialize + DeserializeOwned>(encoding: Encoding) -> Self {
        Self::new::<T>(encoding, None, IS_CHECK)
    }

    /// The schema of the arguments of a procedure of this `kind`.
    pub(super) const fn of_arguments<A: Arguments>(encoding: Encoding, kind: Kind) -> Self {
        Self::new::<List<A>>(encoding, Some(A::NAMES), kind.flags())
    }

    /// The same for arguments that have been read from text, whose numbers have no types.
    #[cfg(feature = "msgpack")]
    pub(super) fn of_text<T: Serialize + DeserializeOwned>(kind: Kind) -> Self {
        let codec = Codec::MessagePack(named::Codec::of_text::<T>());
        Self { codec, flags: kind.flags(), seed: fingerprint::EMPTY }
    }

    /// The schema of the items that are uploaded after these arguments.
    #[cfg(feature = "tokio")]
    pub(super) fn of_upload<T: Serialize + DeserializeOwned>(&self) -> Self {
        match self.codec {
            #[cfg(feature = "msgpack")]
            Codec::MessagePack(codec) if codec.is_text => Self { flags: IS_CHECK, ..*self },
            _ => Self::of::<T>(self.encoding()),
        }
    }

    const fn new<T: Serialize + DeserializeOwned>(
        encoding: Encoding,
        arguments: Option<&'static [&'static str]>,
        flags: u32,
    ) -> Self {
        let codec = match encoding {
            Encoding::Postcard => Codec::Postcard(positional::Codec::of::<T>()),
            #[cfg(feature = "msgpack")]
            Encoding::MessagePack => Codec::MessagePack(named::Codec::of::<T>(arguments)),
        };
        let mut seed = fingerprint::EMPTY;
        let mut names = arguments;
        while let Some([name, rest @ ..]) = names {
            seed = fingerprint::mix_bytes(seed, name.as_bytes());
            names = Some(rest);
        }
        Self { codec, flags, seed }
    }

    #[inline(always)]
    pub(super) fn encoding(&self) -> Encoding {
        match self.codec {
            Codec::Postcard(_) => Encoding::Postcard,
            #[cfg(feature = "msgpack")]
            Codec::MessagePack(_) => Encoding::MessagePack,
        }
    }

    /// Replaces the contents of `message` with `value`, after `room` bytes for a header.
    #[inline(always)]
    pub(super) fn encode<T: Serialize>(
        &self,
        value: &T,
        room: usize,
        message: &mut Message,
    ) -> Result<(), Flaw> {
        self.encode_by(value, room, message, |mut output, value| output.write(value))
    }

    /// `how` writes the value with postcard.
    #[inline(always)]
    fn encode_by<T: Serialize>(
        &self,
        value: &T,
        room: usize,
        message: &mut Message,
        how: impl FnOnce(positional::Output<'_>, &T) -> Result<(), Flaw>,
    ) -> Result<(), Flaw> {
        message.clear(room + CHECK_BYTES);
        let fingerprint = match &self.codec {
            Codec::Postcard(codec) => codec.encode(self.seed, value, message, how)?,
            #[cfg(feature = "msgpack")]
            Codec::MessagePack(codec) => codec.encode(self.seed, value, message)?,
        };
        message.put(room, self.flags | fingerprint as u32 & FINGERPRINT_BITS);
        Ok(())
    }

    /// As [`Self::encode`].
    #[inline(always)]
    pub(super) fn encode_arguments<A: Arguments>(
        &self,
        values: &A::Tuple,
        room: usize,
        message: &mut Message,
    ) -> Result<(), Flaw> {
        self.encode_by(&BorrowedList::<A>(values), room, message, |output, list| {
            output.write_arguments::<A>(list.0)
        })
    }

    /// `value` after `room` bytes for a header.
    pub(super) fn to_vec<T: Serialize>(self, value: &T, room: usize) -> Result<Vec<u8>, Flaw> {
        let mut message = Message::new();
        self.encode(value, room, &mut message)?;
        Ok(message.into_vec())
    }

    #[inline(always)]
    pub(super) fn decode_arguments<A: Arguments>(&self, bytes: &[u8]) -> Result<A::Tuple, Flaw> {
        self.decode_by(bytes, |input| List::read_in_order(input))
            .map(|List::<A>(arguments)| arguments)
    }

    #[inline(always)]
    fn decode<T: Serialize + DeserializeOwned>(&self, bytes: &[u8]) -> Result<T, Flaw> {
        self.decode_by(bytes, |mut input| input.read())
            .map_err(|flaw| flaw.within(std::any::type_name::<T>()))
    }

    /// The value that `bytes` hold, if it is the one that was sent. `how` reads it from postcard's.
    #[inline(always)]
    fn decode_by<T: Serialize + DeserializeOwned>(
        &self,
        bytes: &[u8],
        how: impl FnOnce(positional::Input<'_, '_>) -> Result<T, Flaw>,
    ) -> Result<T, Flaw> {
        let Some((check, bytes)) = bytes.split_first_chunk() else {
            return Err(Flaw::other("the value is missing"));
        };
        let check = u32::from_be_bytes(*check);
        if check & !FINGERPRINT_BITS != self.flags {
            return Err(Flaw::mismatch("only one side has a stream, or an upload"));
        }
        let is_as_sent = |fingerprint: u64| (fingerprint as u32 ^ check) & FINGERPRINT_BITS == 0;
        match &self.codec {
            Codec::Postcard(_) => positional::decode(self.seed, bytes, how, is_as_sent),
            #[cfg(feature = "msgpack")]
            Codec::MessagePack(codec) => codec.decode(self.seed, bytes, is_as_sent),
        }
    }
}
