//! The adapter between a value and a serializer.

use std::cell::Cell;
use std::fmt::Display;

use castaway::cast;
use serde::ser::{self, Serialize, Serializer};

use super::flaw::{Flaw, Stash};
use super::shapes::{Shape, Shapes, TAG};

/// What the adapters of one value share.
pub(super) struct Writing<'a> {
    /// The name of the value's type, unless the encoding has names of its own for fields.
    positional: Option<&'static str>,
    has_new_shape: Cell<bool>,
    shapes: Option<&'a Shapes>,
    stash: Stash,
}

impl<'a> Writing<'a> {
    /// For an encoding that knows fields by their order. It records the `shapes`, if given.
    #[inline(always)]
    pub fn positional<T>(shapes: Option<&'a Shapes>) -> Self {
        Self { positional: Some(std::any::type_name::<T>()), shapes, ..Self::named() }
    }

    #[inline(always)]
    pub fn named() -> Self {
        Self {
            positional: None,
            has_new_shape: false.into(),
            shapes: None,
            stash: Stash::default(),
        }
    }

    #[inline(always)]
    pub fn write<T: Serialize + ?Sized, S: Serializer>(
        &self,
        value: &T,
        serializer: S,
    ) -> Result<S::Ok, Flaw> {
        let adapter = Adapter(serializer, self);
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
    fn check<T>(&self, outcome: Result<T, impl Display>) -> Result<T, Flaw> {
        outcome.map_err(|error| self.stash.take_or(error, Flaw::other))
    }

    #[inline(always)]
    fn begin(&self, name: &'static str, variant: u32, fields: usize) -> Option<Shape> {
        let shape = Shape::new(self.positional?, name, variant, fields);
        self.shapes.inspect(|shapes| shapes.on_written(shape));
        if !shape.is_sound() {
            self.has_new_shape.set(true);
        }
        Some(shape)
    }

    #[inline(always)]
    fn choose(&self, name: &'static str, index: u32, variant: &'static str) {
        if let Some((shape, shapes)) = self.begin(name, index, TAG).zip(self.shapes) {
            shapes.on_field(shape, variant);
        }
    }

    #[inline(always)]
    fn check_length(&self, length: Option<usize>) -> Result<(), Flaw> {
        if length.is_none() && self.positional.is_some() {
            return Err(Flaw::unsupported(
                "postcard cannot write a collection of unknown length, such as `flatten` makes",
            ));
        }
        Ok(())
    }
}

/// A value inside another.
struct Inner<'a, T: ?Sized>(&'a T, &'a Writing<'a>);

impl<T: Serialize + ?Sized> Serialize for Inner<'_, T> {
    #[inline(always)]
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.1.write(self.0, serializer).map_err(|flaw| ser::Error::custom(self.1.stash.put(flaw)))
    }
}

/// A serializer, or its state within a collection.
struct Adapter<'a, S>(S, &'a Writing<'a>);

/// The state within a struct or a variant that has named fields.
struct Fields<'a, S>(Adapter<'a, S>, &'static str, Option<Shape>);

macro_rules! forward {
    ($($method:ident($type:ty))*) => {$(
        #[inline(always)]
        fn $method(self, value: $type) -> Result<S::Ok, Flaw> {
            self.1.check(self.0.$method(value))
        }
    )*};
}

type Name = &'static str;

impl<'a, S: Serializer> Serializer for Adapter<'a, S> {
    type Ok = S::Ok;
    type Error = Flaw;
    type SerializeSeq = Adapter<'a, S::SerializeSeq>;
    type SerializeTuple = Adapter<'a, S::SerializeTuple>;
    type SerializeTupleStruct = Adapter<'a, S::SerializeTupleStruct>;
    type SerializeTupleVariant = Adapter<'a, S::SerializeTupleVariant>;
    type SerializeMap = Adapter<'a, S::SerializeMap>;
    type SerializeStruct = Fields<'a, S::SerializeStruct>;
    type SerializeStructVariant = Fields<'a, S::SerializeStructVariant>;

    forward! {
        serialize_bool(bool) serialize_char(char) serialize_f32(f32) serialize_f64(f64)
        serialize_i8(i8) serialize_i16(i16) serialize_i32(i32) serialize_i64(i64) serialize_i128(i128)
        serialize_u8(u8) serialize_u16(u16) serialize_u32(u32) serialize_u64(u64) serialize_u128(u128)
        serialize_str(&str) serialize_bytes(&[u8])
    }

    /// Serde reads what is inside `flatten` and `untagged` as if it were text, so addresses, times
    /// and their like must be written that way.
    #[inline(always)]
    fn is_human_readable(&self) -> bool {
        self.1.positional.is_none()
    }

    #[inline(always)]
    fn serialize_none(self) -> Result<S::Ok, Flaw> {
        self.1.check(self.0.serialize_none())
    }

    #[inline(always)]
    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<S::Ok, Flaw> {
        self.1.check(self.0.serialize_some(&Inner(value, self.1)))
    }

    #[inline(always)]
    fn serialize_unit(self) -> Result<S::Ok, Flaw> {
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
        self.1.check(self.0.serialize_unit_variant(name, index, variant))
    }

    #[inline(always)]
    fn serialize_newtype_struct<T>(self, name: Name, value: &T) -> Result<S::Ok, Flaw>
    where
        T: Serialize + ?Sized,
    {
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
        self.1.check(self.0.serialize_newtype_variant(name, index, variant, &Inner(value, self.1)))
    }

    #[inline(always)]
    fn serialize_seq(self, length: Option<usize>) -> Result<Self::SerializeSeq, Flaw> {
        self.1.check_length(length)?;
        Ok(Adapter(self.1.check(self.0.serialize_seq(length))?, self.1))
    }

    #[inline(always)]
    fn serialize_map(self, length: Option<usize>) -> Result<Self::SerializeMap, Flaw> {
        self.1.check_length(length)?;
        Ok(Adapter(self.1.check(self.0.serialize_map(length))?, self.1))
    }

    #[inline(always)]
    fn serialize_tuple(self, length: usize) -> Result<Self::SerializeTuple, Flaw> {
        Ok(Adapter(self.1.check(self.0.serialize_tuple(length))?, self.1))
    }

    #[inline(always)]
    fn serialize_tuple_struct(
        self,
        name: Name,
        length: usize,
    ) -> Result<Self::SerializeTupleStruct, Flaw> {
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
        self.1.begin(name, index, length);
        let state = self.0.serialize_tuple_variant(name, index, variant, length);
        Ok(Adapter(self.1.check(state)?, self.1))
    }

    #[inline(always)]
    fn serialize_struct(self, name: Name, length: usize) -> Result<Self::SerializeStruct, Flaw> {
        let state = self.1.check(self.0.serialize_struct(name, length))?;
        Ok(Fields(Adapter(state, self.1), name, self.1.begin(name, 0, length)))
    }

    #[inline(always)]
    fn serialize_struct_variant(
        self,
        name: Name,
        index: u32,
        variant: Name,
        length: usize,
    ) -> Result<Self::SerializeStructVariant, Flaw> {
        self.1.choose(name, index, variant);
        let state = self.1.check(self.0.serialize_struct_variant(name, index, variant, length))?;
        Ok(Fields(Adapter(state, self.1), name, self.1.begin(name, index, length)))
    }
}

macro_rules! collections {
    ($($kind:ident: $($method:ident)*;)*) => {$(
        impl<S: ser::$kind> ser::$kind for Adapter<'_, S> {
            type Ok = S::Ok;
            type Error = Flaw;

            $(
                #[inline(always)]
                fn $method<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Flaw> {
                    self.1.check(self.0.$method(&Inner(value, self.1)))
                }
            )*

            #[inline(always)]
            fn end(self) -> Result<S::Ok, Flaw> {
                self.1.check(self.0.end())
            }
        }
    )*};
}

collections! {
    SerializeSeq: serialize_element;
    SerializeTuple: serialize_element;
    SerializeTupleStruct: serialize_field;
    SerializeTupleVariant: serialize_field;
    SerializeMap: serialize_key serialize_value;
}

macro_rules! structs {
    ($($kind:ident)*) => {$(
        impl<S: ser::$kind> ser::$kind for Fields<'_, S> {
            type Ok = S::Ok;
            type Error = Flaw;

            #[inline(always)]
            fn serialize_field<T>(&mut self, field: Name, value: &T) -> Result<(), Flaw>
            where
                T: Serialize + ?Sized,
            {
                let Self(Adapter(state, writing), name, shape) = self;
                if let Some((shapes, shape)) = writing.shapes.zip(*shape) {
                    shapes.on_field(shape, field);
                }
                let written = state.serialize_field(field, &Inner(value, writing));
                writing.check(written).map_err(|flaw| flaw.within(name))
            }

            fn skip_field(&mut self, field: Name) -> Result<(), Flaw> {
                let Self(Adapter(state, writing), name, _) = self;
                if writing.positional.is_none() {
                    return writing.check(state.skip_field(field));
                }
                let what = format_args!("`{field}` is skipped, which would shift the other fields");
                Err(Flaw::unsupported(what).within(name))
            }

            #[inline(always)]
            fn end(self) -> Result<S::Ok, Flaw> {
                self.0.1.check(self.0.0.end())
            }
        }
    )*};
}

structs!(SerializeStruct SerializeStructVariant);
