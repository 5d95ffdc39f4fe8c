//! The adapter between a deserializer and a value.

use std::cell::Cell;
use std::fmt::{self, Display};

use castaway::cast;
use serde::de::value::SeqDeserializer;
use serde::de::{
    DeserializeSeed, Deserializer, EnumAccess, Error, MapAccess, SeqAccess, VariantAccess, Visitor,
};

use super::block::{self, Block};
use super::flaw::{Flaw, Stash};
use super::names::TakenNames;
use super::shapes::Shapes;
use super::stack::Stack;
use super::wide::Wide;

/// Collections may have this many elements more than the message has bytes. Only those that take
/// no bytes, such as `()`, can come near it.
const MAX_UNBACKED_ELEMENTS: usize = 1 << 20;

/// The elements of a value's collections may take this much memory, and this much more for each byte of
/// its message. One byte for a `None` can stand for an element of any size.
const BASE_MEMORY_BYTES: usize = 64 << 20;
const MEMORY_PER_BYTE: usize = 16;

/// The memory that the value in `bytes` may take.
#[inline(always)]
pub(super) fn memory_for(bytes: &[u8]) -> usize {
    bytes.len().saturating_mul(MEMORY_PER_BYTE).saturating_add(BASE_MEMORY_BYTES)
}

/// What the adapters of one value share.
pub(super) struct Reading<'a> {
    /// Whether the encoding says what each value is.
    is_described: bool,
    stack: Stack,
    elements_left: Cell<usize>,
    memory_left: Cell<usize>,
    /// What was written, if this is the sender's rehearsal.
    shapes: Option<&'a Shapes>,
    /// Is filled in, if given.
    pub names: Option<&'a TakenNames>,
    /// How many values the list had that has ended last.
    last_count: Cell<usize>,
    /// Is borrowed, so that there is nothing to drop and all this can stay in registers.
    stash: &'a Stash,
}

impl<'a> Reading<'a> {
    #[inline(always)]
    pub fn new(
        is_described: bool,
        bytes: &[u8],
        shapes: Option<&'a Shapes>,
        stash: &'a Stash,
    ) -> Self {
        Self {
            is_described,
            stack: Stack::here(),
            elements_left: (bytes.len() + MAX_UNBACKED_ELEMENTS).into(),
            memory_left: memory_for(bytes).into(),
            shapes,
            names: None,
            last_count: 0.into(),
            stash,
        }
    }

    #[inline(always)]
    pub fn read<'de, T: DeserializeSeed<'de>>(
        &self,
        seed: T,
        from: impl Deserializer<'de>,
    ) -> Result<T::Value, Flaw> {
        seed.deserialize(Adapter(from, self))
    }

    #[inline(always)]
    fn check<T>(&self, outcome: Result<T, impl Display>) -> Result<T, Flaw> {
        outcome.map_err(|error| self.stash.take_or(error, Flaw::mismatch))
    }

    #[inline(always)]
    fn pass<T, E: Error>(&self, outcome: Result<T, Flaw>) -> Result<T, E> {
        outcome.map_err(|flaw| E::custom(self.stash.put(flaw)))
    }

    /// As [`Self::pass`], for a value inside another.
    #[inline(always)]
    fn pass_up<T, E: Error>(&self, outcome: Result<T, Flaw>) -> Result<T, E> {
        self.pass(outcome.map_err(Flaw::one_level_up))
    }

    #[inline(always)]
    fn count_element(&self) -> Result<(), Flaw> {
        let left = self.elements_left.get().checked_sub(1);
        let refuse = || Flaw::other("a collection claims more elements than the message backs");
        left.map(|left| self.elements_left.set(left)).ok_or_else(refuse)
    }

    /// Counts an element of the type `T`.
    #[inline(always)]
    fn count_memory<T>(&self) -> Result<(), Flaw> {
        let Some(left) = self.memory_left.get().checked_sub(size_of::<T>()) else {
            return Err(Flaw::other(
                "the value would take more memory than 64 MiB and 16 times its message; put large elements in a `Box`, or send fewer",
            ));
        };
        self.memory_left.set(left);
        Ok(())
    }

    fn require_description(&self, visitor: &dyn serde::de::Expected) -> Result<(), Flaw> {
        if self.is_described {
            return self.stack.descend();
        }
        Err(Flaw::unsupported(format_args!(
            "postcard cannot read a type that asks what the bytes are, as `untagged`, `tag`, \
             `flatten` and `serde_json::Value` do (this one wants {visitor})"
        )))
    }

    /// Runs `read` for a struct or a variant, which knows `fields`.
    #[inline(always)]
    fn read_fields<T>(
        &self,
        name: Option<&'static str>,
        fields: (usize, &'static [Name]),
        read: impl FnOnce() -> Result<T, Flaw>,
    ) -> Result<T, Flaw> {
        self.stack.descend()?;
        let written = self.shapes.and_then(|shapes| Some((shapes, shapes.next(name)?)));
        let outcome = read();
        if let Some((shapes, shape)) = written
            && !outcome.as_ref().is_err_and(Flaw::is_unsupported)
        {
            shapes.compare(shape, fields, outcome.is_ok().then(|| self.last_count.get()))?;
        }
        outcome.map_err(|flaw| name.into_iter().fold(flaw, Flaw::within))
    }

    #[inline(always)]
    fn guard<V>(&'a self, visitor: V, role: Role) -> Guard<'a, V> {
        Guard { visitor, reading: self, role }
    }
}

/// A deserializer, a seed, or the access to an enum.
struct Adapter<'a, T>(T, &'a Reading<'a>);

macro_rules! forward {
    ($($method:ident)*) => {$(
        #[inline(always)]
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Flaw> {
            self.1.check(self.0.$method(self.1.guard(visitor, Role::Fixed)))
        }
    )*};
}

macro_rules! forward_wide {
    ($($method:ident)*) => {$(
        #[inline(always)]
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Flaw> {
            if self.1.is_described {
                return self.deserialize_any(Wide(visitor));
            }
            self.1.check(self.0.$method(self.1.guard(visitor, Role::Fixed)))
        }
    )*};
}

type Name = &'static str;

impl<'de, D: Deserializer<'de>> Deserializer<'de> for Adapter<'_, D> {
    type Error = Flaw;

    forward! {
        deserialize_bool deserialize_char deserialize_f32 deserialize_f64 deserialize_unit
        deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64
        deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64
        deserialize_str deserialize_string deserialize_bytes deserialize_byte_buf
    }

    forward_wide! { deserialize_i128 deserialize_u128 }

    #[inline(always)]
    fn is_human_readable(&self) -> bool {
        self.1.is_described
    }

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Flaw> {
        self.1.require_description(&visitor)?;
        self.1.check(self.0.deserialize_any(self.1.guard(visitor, Role::Any)))
    }

    fn deserialize_identifier<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Flaw> {
        // Postcard gives a variant's index by a deserializer of its own, which allows this.
        let expected = format_args!("postcard has no field names, which `flatten` needs");
        let outcome = self.0.deserialize_identifier(self.1.guard(visitor, Role::Name));
        match outcome {
            Err(_) if !self.1.is_described => {
                Err(self.1.stash.take_or(expected, Flaw::unsupported))
            }
            outcome => self.1.check(outcome),
        }
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Flaw> {
        self.1.require_description(&visitor)?;
        self.1.names.inspect(|it| it.ignore_latest());
        self.1.check(self.0.deserialize_ignored_any(self.1.guard(visitor, Role::Fixed)))
    }

    #[inline(always)]
    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Flaw> {
        self.1.stack.descend()?;
        self.1.check(self.0.deserialize_option(self.1.guard(visitor, Role::Fixed)))
    }

    #[inline(always)]
    fn deserialize_unit_struct<V>(self, name: Name, visitor: V) -> Result<V::Value, Flaw>
    where
        V: Visitor<'de>,
    {
        self.1.check(self.0.deserialize_unit_struct(name, self.1.guard(visitor, Role::Fixed)))
    }

    #[inline(always)]
    fn deserialize_newtype_struct<V>(self, name: Name, visitor: V) -> Result<V::Value, Flaw>
    where
        V: Visitor<'de>,
    {
        self.1.stack.descend()?;
        self.1.check(self.0.deserialize_newtype_struct(name, self.1.guard(visitor, Role::Fixed)))
    }

    #[inline]
    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Flaw> {
        let mut value: Option<V::Value> = None;
        if let Ok(block) = cast!(&mut value, &mut Option<Vec<u8>>)
            && block::is_serdes_own::<V>()
        {
            *block = Some(self.deserialize_byte_buf(Block)?);
            return Ok(value.expect("it has just been set"));
        }
        self.1.stack.descend()?;
        self.1.check(self.0.deserialize_seq(self.1.guard(visitor, Role::Collection)))
    }

    #[inline]
    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Flaw> {
        self.1.stack.descend()?;
        self.1.check(self.0.deserialize_map(self.1.guard(visitor, Role::Collection)))
    }

    #[inline(always)]
    fn deserialize_tuple<V: Visitor<'de>>(
        self,
        count: usize,
        visitor: V,
    ) -> Result<V::Value, Flaw> {
        self.1.stack.descend()?;
        self.1.check(self.0.deserialize_tuple(count, self.1.guard(visitor, Role::Fixed)))
    }

    #[inline(always)]
    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        name: Name,
        count: usize,
        visitor: V,
    ) -> Result<V::Value, Flaw> {
        let guard = self.1.guard(visitor, Role::Fixed);
        let read = || self.1.check(self.0.deserialize_tuple_struct(name, count, guard));
        self.1.read_fields(Some(name), (count, &[]), read)
    }

    #[inline(always)]
    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: Name,
        fields: &'static [Name],
        visitor: V,
    ) -> Result<V::Value, Flaw> {
        let guard = self.1.guard(visitor, Role::Fixed);
        let read = || self.1.check(self.0.deserialize_struct(name, fields, guard));
        self.1.read_fields(Some(name), (fields.len(), fields), read)
    }

    #[inline(always)]
    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: Name,
        variants: &'static [Name],
        visitor: V,
    ) -> Result<V::Value, Flaw> {
        self.1.stack.descend()?;
        self.1.shapes.map_or(Ok(()), |shapes| shapes.compare_variant(name, variants))?;
        let outcome = self.0.deserialize_enum(name, variants, self.1.guard(visitor, Role::Fixed));
        self.1.check(outcome).map_err(|flaw| flaw.within(name))
    }
}

/// What a visitor has been asked to read.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    /// Something whose length the type gives.
    Fixed,
    /// Something whose length the message gives.
    Collection,
    /// The name of a field or a variant.
    Name,
    /// Whatever comes.
    Any,
}

struct Guard<'a, V> {
    visitor: V,
    reading: &'a Reading<'a>,
    role: Role,
}

macro_rules! visit {
    ($($method:ident($($value:ident: $type:ty)?))*) => {$(
        #[inline(always)]
        fn $method<E: Error>(self $(, $value: $type)?) -> Result<V::Value, E> {
            self.reading.pass(self.visitor.$method($($value)?))
        }
    )*};
}

impl<'de, V: Visitor<'de>> Visitor<'de> for Guard<'_, V> {
    type Value = V::Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.visitor.expecting(f)
    }

    visit! {
        visit_bool(it: bool) visit_char(it: char) visit_f32(it: f32) visit_f64(it: f64)
        visit_i8(it: i8) visit_i16(it: i16) visit_i32(it: i32) visit_i64(it: i64) visit_i128(it: i128)
        visit_u8(it: u8) visit_u16(it: u16) visit_u32(it: u32) visit_u64(it: u64) visit_u128(it: u128)
        visit_str(it: &str) visit_bytes(it: &[u8])
        visit_none() visit_unit()
    }

    #[inline(always)]
    fn visit_borrowed_str<E: Error>(self, text: &'de str) -> Result<V::Value, E> {
        if let (Some(names), Role::Name) = (self.reading.names, self.role) {
            names.on_name(text);
        }
        self.reading.pass(self.visitor.visit_borrowed_str(text))
    }

    /// What `flatten` and `untagged` have kept as a block cannot become a `Vec<u8>` again, and a
    /// JSON value has no blocks. All of those take a list.
    #[inline(always)]
    fn visit_borrowed_bytes<E: Error>(self, bytes: &'de [u8]) -> Result<V::Value, E> {
        if self.role == Role::Any {
            return self.visit_seq(SeqDeserializer::new(bytes.iter().copied()));
        }
        self.reading.pass(self.visitor.visit_borrowed_bytes(bytes))
    }

    #[inline(always)]
    fn visit_some<D: Deserializer<'de>>(self, inner: D) -> Result<V::Value, D::Error> {
        self.reading.pass_up(self.visitor.visit_some(Adapter(inner, self.reading)))
    }

    #[inline(always)]
    fn visit_newtype_struct<D: Deserializer<'de>>(self, inner: D) -> Result<V::Value, D::Error> {
        self.reading.pass_up(self.visitor.visit_newtype_struct(Adapter(inner, self.reading)))
    }

    #[inline(always)]
    fn visit_seq<A: SeqAccess<'de>>(self, inner: A) -> Result<V::Value, A::Error> {
        self.reading.pass(self.reading.stack.descend())?;
        let mut list = List { inner, reading: self.reading, role: self.role, count: 0 };
        let outcome = self.visitor.visit_seq(&mut list);
        self.reading.last_count.set(list.count);
        self.reading.pass(outcome)
    }

    #[inline(always)]
    fn visit_map<A: MapAccess<'de>>(self, inner: A) -> Result<V::Value, A::Error> {
        self.reading.pass(self.visitor.visit_map(Map(inner, self.reading, self.role)))
    }

    #[inline(always)]
    fn visit_enum<A: EnumAccess<'de>>(self, inner: A) -> Result<V::Value, A::Error> {
        self.reading.pass(self.visitor.visit_enum(Adapter(inner, self.reading)))
    }
}

impl<'de, T: DeserializeSeed<'de>> DeserializeSeed<'de> for Adapter<'_, T> {
    type Value = T::Value;

    #[inline(always)]
    fn deserialize<D: Deserializer<'de>>(self, inner: D) -> Result<T::Value, D::Error> {
        self.1.pass_up(self.0.deserialize(Adapter(inner, self.1)))
    }
}

struct List<'a, A> {
    inner: A,
    reading: &'a Reading<'a>,
    role: Role,
    count: usize,
}

impl<'de, A: SeqAccess<'de>> SeqAccess<'de> for List<'_, A> {
    type Error = Flaw;

    #[inline(always)]
    fn next_element_seed<T>(&mut self, seed: T) -> Result<Option<T::Value>, Flaw>
    where
        T: DeserializeSeed<'de>,
    {
        let element =
            self.reading.check(self.inner.next_element_seed(Adapter(seed, self.reading)))?;
        self.count += usize::from(element.is_some());
        if self.role != Role::Fixed && element.is_some() {
            self.reading.count_element()?;
            self.reading.count_memory::<T::Value>()?;
        }
        Ok(element)
    }

    #[inline(always)]
    fn size_hint(&self) -> Option<usize> {
        self.inner.size_hint()
    }
}

struct Map<'a, A>(A, &'a Reading<'a>, Role);

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Map<'_, A> {
    type Error = Flaw;

    #[inline]
    fn next_key_seed<T: DeserializeSeed<'de>>(
        &mut self,
        seed: T,
    ) -> Result<Option<T::Value>, Flaw> {
        self.1.names.inspect(|it| it.confirm_latest());
        if self.2 != Role::Fixed {
            self.1.count_memory::<T::Value>()?;
        }
        let key = self.1.check(self.0.next_key_seed(Adapter(seed, self.1)));
        // A struct with `flatten` is read as a collection, and keeps any key for later.
        self.1.names.filter(|_| self.2 != Role::Fixed).inspect(|it| it.ignore_latest());
        key
    }

    #[inline]
    fn next_value_seed<T: DeserializeSeed<'de>>(&mut self, seed: T) -> Result<T::Value, Flaw> {
        self.1.count_element()?;
        if self.2 != Role::Fixed {
            self.1.count_memory::<T::Value>()?;
        }
        self.1.check(self.0.next_value_seed(Adapter(seed, self.1)))
    }

    #[inline]
    fn size_hint(&self) -> Option<usize> {
        self.0.size_hint()
    }
}

impl<'a, 'de, A: EnumAccess<'de>> EnumAccess<'de> for Adapter<'a, A> {
    type Error = Flaw;
    type Variant = Adapter<'a, A::Variant>;

    #[inline(always)]
    fn variant_seed<T: DeserializeSeed<'de>>(
        self,
        seed: T,
    ) -> Result<(T::Value, Self::Variant), Flaw> {
        let (tag, variant) = self.1.check(self.0.variant_seed(Adapter(seed, self.1)))?;
        Ok((tag, Adapter(variant, self.1)))
    }
}

impl<'de, A: VariantAccess<'de>> VariantAccess<'de> for Adapter<'_, A> {
    type Error = Flaw;

    #[inline(always)]
    fn unit_variant(self) -> Result<(), Flaw> {
        self.1.check(self.0.unit_variant())
    }

    #[inline(always)]
    fn newtype_variant_seed<T: DeserializeSeed<'de>>(self, seed: T) -> Result<T::Value, Flaw> {
        self.1.check(self.0.newtype_variant_seed(Adapter(seed, self.1)))
    }

    #[inline(always)]
    fn tuple_variant<V: Visitor<'de>>(self, count: usize, visitor: V) -> Result<V::Value, Flaw> {
        let guard = self.1.guard(visitor, Role::Fixed);
        self.1.read_fields(None, (count, &[]), || self.1.check(self.0.tuple_variant(count, guard)))
    }

    #[inline(always)]
    fn struct_variant<V>(self, fields: &'static [Name], visitor: V) -> Result<V::Value, Flaw>
    where
        V: Visitor<'de>,
    {
        let guard = self.1.guard(visitor, Role::Fixed);
        let read = || self.1.check(self.0.struct_variant(fields, guard));
        self.1.read_fields(None, (fields.len(), fields), read)
    }
}
