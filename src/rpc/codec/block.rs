//! Reading a `Vec<u8>` with one copy, where serde would ask for each byte.

use std::any::type_name;
use std::fmt;
use std::sync::LazyLock;

use serde::de::value::{self, SeqAccessDeserializer};
use serde::de::{Deserialize, Deserializer, Error, SeqAccess, Visitor};

/// Whether `V` is the visitor that serde has for `Vec<u8>`. Another one that gives that type may
/// check or convert its elements, and must not be passed over.
pub(super) fn is_serdes_own<V>() -> bool {
    static NAME: LazyLock<String> = LazyLock::new(|| {
        Vec::<u8>::deserialize(NameOfVisitor).err().iter().map(|it| it.to_string()).collect()
    });
    type_name::<V>() == *NAME
}

/// Fails with the name of the visitor that it is given.
struct NameOfVisitor;

impl<'de> Deserializer<'de> for NameOfVisitor {
    type Error = value::Error;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, value::Error> {
        Err(Error::custom(type_name::<V>()))
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
        unit_struct newtype_struct seq tuple tuple_struct map struct enum identifier ignored_any
    }
}

/// Takes a block of bytes, or a list of them, as another version's type may have written.
pub(super) struct Block;

impl<'de> Visitor<'de> for Block {
    type Value = Vec<u8>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("bytes")
    }

    #[inline]
    fn visit_bytes<E: Error>(self, bytes: &[u8]) -> Result<Vec<u8>, E> {
        Ok(bytes.to_vec())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Vec<u8>, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(list))
    }
}
