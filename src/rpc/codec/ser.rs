//! The adapter between a value and a serializer.

use std::cell::{Cell, RefCell};
use std::fmt::Display;

use castaway::cast;
use serde::ser::{self, Serialize, Serializer};

use super::fingerprint::{Elements, Fingerprint, Part};
use super::flaw::{Flaw, Stash};
use super::shapes::{Shape, Shapes, TAG};
use super::stack::Stack;
use super::wide;

type Name = &'static str;

/// Longer text is not taken for a name.
const MAX_NAME_BYTES: usize = 256;

/// What the adapters of one value share. `NAMED` says whether the encoding has the names of fields. If
/// not, it knows them by their order.
pub(super) struct Writing<'a, const NAMED: bool> {
    /// The names to write into the outermost tuple, if that holds arguments and has not begun.
    arguments: Cell<&'static [Name]>,
    fingerprint: Fingerprint,
    /// The fingerprint as it was just after the latest `Some`.
    after_some: Cell<Option<u64>>,
    stack: Stack,
    /// Stands for the value's type, if what is new in that is wanted.
    root: Option<usize>,
    has_new_shape: Cell<bool>,
    shapes: Option<&'a Shapes>,
    notes: &'a Notes,
}

/// The parts of [`Writing`] that own memory. With nothing to drop, the rest can stay in registers.
#[derive(Default)]
pub(super) struct Notes {
    /// The named fields and arguments of the value whose shapes are not marked as sound yet.
    pub new_fields: RefCell<Vec<(Shape, Name)>>,
    stash: Stash,
}

impl<'a> Writing<'a, false> {
    /// For an encoding that knows fields by their order. It records the `shapes`, if given.
    #[inline(always)]
    pub fn positional(
        seed: u64,
        root: Option<usize>,
        shapes: Option<&'a Shapes>,
        notes: &'a Notes,
    ) -> Self {
        Self { shapes, ..Self::new(seed, root, notes) }
    }
}

#[cfg(feature = "msgpack")]
impl<'a> Writing<'a, true> {
    pub fn named(
        seed: u64,
        root: Option<usize>,
        arguments: &'static [Name],
        notes: &'a Notes,
    ) -> Self {
        Self { arguments: arguments.into(), ..Self::new(seed, root, notes) }
    }
}

impl<'a, const NAMED: bool> Writing<'a, NAMED> {
    #[inline(always)]
    fn new(seed: u64, root: Option<usize>, notes: &'a Notes) -> Self {
        Self {
            arguments: Cell::new(&[]),
            fingerprint: Fingerprint::new(seed),
            after_some: None.into(),
            stack: Stack::here(),
            root,
            has_new_shape: false.into(),
            shapes: None,
            notes,
        }
    }

    #[inline(always)]
    pub fn write<T: Serialize + ?Sized, S: Serializer>(
        &self,
        value: &T,
        serializer: S,
    ) -> Result<S::Ok, Flaw> {
        let adapter = Adapter(serializer, self);
        // Serde's own code for these is not always inlined, which would keep the fingerprint from
        // being a constant. With postcard, their width does not matter.
        if !NAMED {
            let narrow = cast!(value, &u32).map(|&number| number.into());
            if let Ok(number) = cast!(value, &u64).copied().or(narrow) {
                return adapter.serialize_u64(number);
            }
            let narrow = cast!(value, &i32).map(|&number| number.into());
            if let Ok(number) = cast!(value, &i64).copied().or(narrow) {
                return adapter.serialize_i64(number);
            }
        }
        // Serde writes these a byte at a time. With postcard, a block has the same bytes.
        let block = cast!(value, &Vec<u8>).map(Vec::as_slice).or_else(|value| cast!(value, &[u8]));
        match block {
            Ok(bytes) => adapter.serialize_bytes(bytes),
            Err(value) => value.serialize(adapter),
        }
    }

    /// Whether the value has a struct that has not been [checked](super::shapes) yet.
    #[inline(always)]
    pub fn has_new_shape(&self) -> bool {
        self.has_new_shape.get()
    }

    #[inline(always)]
    pub fn fingerprint(&self) -> u64 {
        self.fingerprint.get()
    }

    /// Notes a part that takes no bytes.
    #[inline(always)]
    pub fn add(&self, part: Part) {
        self.fingerprint.add(part);
    }

    #[inline(always)]
    fn check<T>(&self, outcome: Result<T, impl Display>) -> Result<T, Flaw> {
        outcome.map_err(|error| self.notes.stash.take_or(error, Flaw::other))
    }

    #[inline(always)]
    fn begin(&self, name: Name, variant: u32, fields: usize) -> Option<Shape> {
        let shape = Shape::new(self.root.filter(|_| !NAMED)?, name, variant, fields);
        self.shapes.inspect(|shapes| shapes.on_written(shape));
        if !shape.is_sound() {
            self.has_new_shape.set(true);
        }
        Some(shape)
    }

    #[inline(always)]
    fn choose(&self, name: Name, index: u32, variant: Name) {
        self.fingerprint.add_variant(index, variant);
        if let Some((shape, shapes)) = self.begin(name, index, TAG).zip(self.shapes) {
            shapes.on_field(shape, variant);
        }
    }

    /// Notes that a named encoding has written `field` of the struct or variant `owner`.
    #[inline(always)]
    fn note_field(&self, owner: Name, field: Name) {
        let Some(root) = self.root.filter(|_| NAMED) else { return };
        let shape = Shape::new(root, owner, 0, field.as_ptr().addr());
        if !shape.is_sound() && !self.notes.new_fields.borrow().contains(&(shape, field)) {
            self.notes.new_fields.borrow_mut().push((shape, field));
        }
    }

    /// Starts a value that has others inside it.
    #[inline(always)]
    fn open(&self, part: Part) -> Result<(), Flaw> {
        self.fingerprint.add(part);
        self.stack.descend()
    }

    #[inline(always)]
    fn open_collection(&self, part: Part, length: Option<usize>) -> Result<Elements, Flaw> {
        if length.is_none() && !NAMED {
            return Err(Flaw::unsupported(
                "postcard cannot write a collection of unknown length, such as `flatten` makes",
            ));
        }
        self.stack.descend()?;
        Ok(self.fingerprint.begin(part))
    }

    /// Notes a value that MessagePack writes as nil, as it does `Some` of such a value.
    #[inline(always)]
    fn add_nil(&self, part: Part) -> Result<(), Flaw> {
        if NAMED && Some(self.fingerprint.get()) == self.after_some.get() {
            return Err(Flaw::other(
                "MessagePack would write `Some(None)`, `Some(())` or `Some` of a null as `None`; use an enum of your own",
            ));
        }
        self.fingerprint.add(part);
        Ok(())
    }
}

/// A value inside another.
struct Inner<'a, T: ?Sized, const NAMED: bool>(&'a T, &'a Writing<'a, NAMED>);

impl<T: Serialize + ?Sized, const NAMED: bool> Serialize for Inner<'_, T, NAMED> {
    #[inline(always)]
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let outcome = self.1.write(self.0, serializer);
        outcome.map_err(|flaw| ser::Error::custom(self.1.notes.stash.put(flaw.one_level_up())))
    }
}

/// A serializer, or its state within a tuple struct or a tuple variant.
struct Adapter<'a, S, const NAMED: bool>(S, &'a Writing<'a, NAMED>);

/// The state within a list or a map.
struct Collection<'a, S, const NAMED: bool>(S, &'a Writing<'a, NAMED>, Elements);

/// The state within a tuple, and the names that are still to be written if it holds arguments.
struct Tuple<'a, S, const NAMED: bool>(S, &'a Writing<'a, NAMED>, &'static [Name]);

/// The state within a struct or a variant that has named fields.
struct Fields<'a, S, const NAMED: bool> {
    state: S,
    writing: &'a Writing<'a, NAMED>,
    name: Name,
    /// The name of the variant, or else of the struct.
    owner: Name,
    shape: Option<Shape>,
}

macro_rules! forward {
    ($($method:ident($type:ty) $part:ident)*) => {$(
        #[inline(always)]
        fn $method(self, value: $type) -> Result<S::Ok, Flaw> {
            self.1.fingerprint.add(Part::$part);
            self.1.check(self.0.$method(value))
        }
    )*};
}

/// rmp-serde would write these as 16 bytes, which a type of the other sign takes too.
macro_rules! forward_wide {
    ($($method:ident($type:ty) $part:ident)*) => {$(
        #[inline(always)]
        fn $method(self, value: $type) -> Result<S::Ok, Flaw> {
            self.1.fingerprint.add(Part::$part);
            self.1.check(match (u64::try_from(value), i64::try_from(value)) {
                _ if !NAMED => self.0.$method(value),
                (Ok(narrow), _) => self.0.serialize_u64(narrow),
                (_, Ok(narrow)) => self.0.serialize_i64(narrow),
                _ => self.0.collect_map([(wide::KEY, value.to_string())]),
            })
        }
    )*};
}

impl<'a, S: Serializer, const NAMED: bool> Serializer for Adapter<'a, S, NAMED> {
    type Ok = S::Ok;
    type Error = Flaw;
    type SerializeSeq = Collection<'a, S::SerializeSeq, NAMED>;
    type SerializeTuple = Tuple<'a, S::SerializeTuple, NAMED>;
    type SerializeTupleStruct = Adapter<'a, S::SerializeTupleStruct, NAMED>;
    type SerializeTupleVariant = Adapter<'a, S::SerializeTupleVariant, NAMED>;
    type SerializeMap = Collection<'a, S::SerializeMap, NAMED>;
    type SerializeStruct = Fields<'a, S::SerializeStruct, NAMED>;
    type SerializeStructVariant = Fields<'a, S::SerializeStructVariant, NAMED>;

    forward! {
        serialize_bool(bool) Bool serialize_char(char) Char
        serialize_f32(f32) F32 serialize_f64(f64) F64 serialize_i8(i8) I8 serialize_u8(u8) U8
        serialize_i16(i16) Signed serialize_i32(i32) Signed serialize_i64(i64) Signed
        serialize_u16(u16) Unsigned serialize_u32(u32) Unsigned serialize_u64(u64) Unsigned
    }

    forward_wide! { serialize_i128(i128) Signed serialize_u128(u128) Unsigned }

    #[inline(always)]
    fn serialize_str(self, text: &str) -> Result<S::Ok, Flaw> {
        self.1.fingerprint.add(Part::Text);
        // With `tag` and `flatten`, the names of variants and fields are written as plain text.
        if NAMED && text.len() <= MAX_NAME_BYTES {
            self.1.fingerprint.add_name(text);
        }
        self.1.check(self.0.serialize_str(text))
    }

    #[inline(always)]
    fn serialize_bytes(self, bytes: &[u8]) -> Result<S::Ok, Flaw> {
        self.1.fingerprint.add_block(bytes.len());
        self.1.check(self.0.serialize_bytes(bytes))
    }

    /// Serde reads what is inside `flatten` and `untagged` as if it were text, so addresses, times
    /// and their like must be written that way.
    #[inline(always)]
    fn is_human_readable(&self) -> bool {
        NAMED
    }

    #[inline(always)]
    fn serialize_none(self) -> Result<S::Ok, Flaw> {
        self.1.add_nil(Part::None)?;
        self.1.check(self.0.serialize_none())
    }

    #[inline(always)]
    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<S::Ok, Flaw> {
        self.1.open(Part::Some)?;
        self.1.after_some.set(Some(self.1.fingerprint.get()));
        self.1.check(self.0.serialize_some(&Inner(value, self.1)))
    }

    #[inline(always)]
    fn serialize_unit(self) -> Result<S::Ok, Flaw> {
        self.1.add_nil(Part::Unit)?;
        self.1.check(self.0.serialize_unit())
    }

    /// rmp-serde would write an empty list, which `untagged` does not take for one.
    #[inline(always)]
    fn serialize_unit_struct(self, _: Name) -> Result<S::Ok, Flaw> {
        self.serialize_unit()
    }

    #[inline(always)]
    fn serialize_unit_variant(self, name: Name, index: u32, variant: Name) -> Result<S::Ok, Flaw> {
        self.1.choose(name, index, variant);
        self.1.fingerprint.add(Part::Unit);
        self.1.check(self.0.serialize_unit_variant(name, index, variant))
    }

    #[inline(always)]
    fn serialize_newtype_struct<T>(self, name: Name, value: &T) -> Result<S::Ok, Flaw>
    where
        T: Serialize + ?Sized,
    {
        self.1.stack.descend()?;
        self.1.check(self.0.serialize_newtype_struct(name, &Inner(value, self.1)))
    }

    #[inline(always)]
    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        name: Name,
        index: u32,
        variant: Name,
        value: &T,
    ) -> Result<S::Ok, Flaw> {
        self.1.choose(name, index, variant);
        self.1.stack.descend()?;
        self.1.check(self.0.serialize_newtype_variant(name, index, variant, &Inner(value, self.1)))
    }

    #[inline(always)]
    fn serialize_seq(self, length: Option<usize>) -> Result<Self::SerializeSeq, Flaw> {
        let elements = self.1.open_collection(Part::List, length)?;
        Ok(Collection(self.1.check(self.0.serialize_seq(length))?, self.1, elements))
    }

    #[inline(always)]
    fn serialize_map(self, length: Option<usize>) -> Result<Self::SerializeMap, Flaw> {
        let elements = self.1.open_collection(Part::Map, length)?;
        Ok(Collection(self.1.check(self.0.serialize_map(length))?, self.1, elements))
    }

    #[inline(always)]
    fn serialize_tuple(self, length: usize) -> Result<Self::SerializeTuple, Flaw> {
        self.1.open(Part::Tuple)?;
        let names = if NAMED { self.1.arguments.take() } else { &[] };
        Ok(Tuple(self.1.check(self.0.serialize_tuple(length + names.len()))?, self.1, names))
    }

    #[inline(always)]
    fn serialize_tuple_struct(
        self,
        name: Name,
        length: usize,
    ) -> Result<Self::SerializeTupleStruct, Flaw> {
        self.1.open(Part::Tuple)?;
        self.1.begin(name, 0, length);
        Ok(Adapter(self.1.check(self.0.serialize_tuple_struct(name, length))?, self.1))
    }

    #[inline(always)]
    fn serialize_tuple_variant(
        self,
        name: Name,
        index: u32,
        variant: Name,
        length: usize,
    ) -> Result<Self::SerializeTupleVariant, Flaw> {
        self.1.choose(name, index, variant);
        self.1.open(Part::Tuple)?;
        self.1.begin(name, index, length);
        let state = self.0.serialize_tuple_variant(name, index, variant, length);
        Ok(Adapter(self.1.check(state)?, self.1))
    }

    #[inline(always)]
    fn serialize_struct(self, name: Name, length: usize) -> Result<Self::SerializeStruct, Flaw> {
        let Self(serializer, writing) = self;
        writing.open(Part::Struct)?;
        let state = writing.check(serializer.serialize_struct(name, length))?;
        Ok(Fields { state, writing, name, owner: name, shape: writing.begin(name, 0, length) })
    }

    #[inline(always)]
    fn serialize_struct_variant(
        self,
        name: Name,
        index: u32,
        variant: Name,
        length: usize,
    ) -> Result<Self::SerializeStructVariant, Flaw> {
        let Self(serializer, writing) = self;
        writing.choose(name, index, variant);
        writing.open(Part::Struct)?;
        let state = serializer.serialize_struct_variant(name, index, variant, length);
        let state = writing.check(state)?;
        Ok(Fields {
            state,
            writing,
            name,
            owner: variant,
            shape: writing.begin(name, index, length),
        })
    }
}

impl<S: ser::SerializeSeq, const NAMED: bool> ser::SerializeSeq for Collection<'_, S, NAMED> {
    type Ok = S::Ok;
    type Error = Flaw;

    #[inline(always)]
    fn serialize_element<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Flaw> {
        let Self(state, writing, elements) = self;
        writing.fingerprint.begin_element();
        writing.check(state.serialize_element(&Inner(value, writing)))?;
        writing.fingerprint.end_element(elements);
        Ok(())
    }

    #[inline(always)]
    fn end(self) -> Result<S::Ok, Flaw> {
        self.1.fingerprint.end(self.2);
        self.1.check(self.0.end())
    }
}

impl<S: ser::SerializeMap, const NAMED: bool> ser::SerializeMap for Collection<'_, S, NAMED> {
    type Ok = S::Ok;
    type Error = Flaw;

    #[inline(always)]
    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<(), Flaw> {
        self.1.fingerprint.begin_element();
        self.1.check(self.0.serialize_key(&Inner(key, self.1)))
    }

    #[inline(always)]
    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Flaw> {
        let Self(state, writing, elements) = self;
        writing.check(state.serialize_value(&Inner(value, writing)))?;
        writing.fingerprint.end_element(elements);
        Ok(())
    }

    #[inline(always)]
    fn end(self) -> Result<S::Ok, Flaw> {
        self.1.fingerprint.end(self.2);
        self.1.check(self.0.end())
    }
}

impl<S: ser::SerializeTuple, const NAMED: bool> ser::SerializeTuple for Tuple<'_, S, NAMED> {
    type Ok = S::Ok;
    type Error = Flaw;

    #[inline(always)]
    fn serialize_element<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Flaw> {
        let Self(state, writing, names) = self;
        if NAMED && let Some(name) = names.split_off_first() {
            writing.note_field("", name);
            writing.check(state.serialize_element(name))?;
        }
        writing.check(state.serialize_element(&Inner(value, writing)))
    }

    #[inline(always)]
    fn end(self) -> Result<S::Ok, Flaw> {
        self.1.fingerprint.add(Part::End);
        self.1.check(self.0.end())
    }
}

macro_rules! tuple_structs {
    ($($kind:ident)*) => {$(
        impl<S: ser::$kind, const NAMED: bool> ser::$kind for Adapter<'_, S, NAMED> {
            type Ok = S::Ok;
            type Error = Flaw;

            #[inline(always)]
            fn serialize_field<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Flaw> {
                self.1.check(self.0.serialize_field(&Inner(value, self.1)))
            }

            #[inline(always)]
            fn end(self) -> Result<S::Ok, Flaw> {
                self.1.fingerprint.add(Part::End);
                self.1.check(self.0.end())
            }
        }
    )*};
}

tuple_structs!(SerializeTupleStruct SerializeTupleVariant);

macro_rules! structs {
    ($($kind:ident)*) => {$(
        impl<S: ser::$kind, const NAMED: bool> ser::$kind for Fields<'_, S, NAMED> {
            type Ok = S::Ok;
            type Error = Flaw;

            #[inline(always)]
            fn serialize_field<T>(&mut self, field: Name, value: &T) -> Result<(), Flaw>
            where
                T: Serialize + ?Sized,
            {
                let Self { state, writing, name, owner, shape } = self;
                if let Some((shapes, shape)) = writing.shapes.zip(*shape) {
                    shapes.on_field(shape, field);
                }
                writing.note_field(owner, field);
                writing.fingerprint.add_name(field);
                let written = state.serialize_field(field, &Inner(value, writing));
                writing.check(written).map_err(|flaw| flaw.within(name))
            }

            fn skip_field(&mut self, field: Name) -> Result<(), Flaw> {
                if NAMED {
                    return self.writing.check(self.state.skip_field(field));
                }
                let what = format_args!("`{field}` is skipped, which would shift the other fields");
                Err(Flaw::unsupported(what).within(self.name))
            }

            #[inline(always)]
            fn end(self) -> Result<S::Ok, Flaw> {
                self.writing.fingerprint.add(Part::End);
                self.writing.check(self.state.end())
            }
        }
    )*};
}

structs!(SerializeStruct SerializeStructVariant);
