//! Integers of 128 bits in MessagePack. Those that fit 64 bits are plain integers, and any other is a
//! map with one entry, which holds its digits.

use std::fmt;

use serde::de::{Error, MapAccess, Visitor};

pub(super) const KEY: &str = "integer";

/// Reads such an integer for the visitor that it holds.
pub(super) struct Wide<V>(pub V);

impl<'de, V: Visitor<'de>> Visitor<'de> for Wide<V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.expecting(f)
    }

    fn visit_u64<E: Error>(self, value: u64) -> Result<V::Value, E> {
        self.0.visit_u64(value)
    }

    fn visit_i64<E: Error>(self, value: i64) -> Result<V::Value, E> {
        self.0.visit_i64(value)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<V::Value, A::Error> {
        let Some((KEY, digits)) = map.next_entry::<&str, &str>()? else {
            return Err(Error::missing_field(KEY));
        };
        match digits.parse() {
            Ok(value) => self.0.visit_u128(value),
            Err(_) => self.0.visit_i128(digits.parse().map_err(Error::custom)?),
        }
    }
}
