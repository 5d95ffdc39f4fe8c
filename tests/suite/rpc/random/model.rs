//! Types that are chosen at run time, and that read and write as derived ones do.

use std::fmt;

use fastrand::Rng;
use serde::de::{
    DeserializeSeed, EnumAccess, Error, IgnoredAny, MapAccess, SeqAccess, VariantAccess, Visitor,
};
use serde::ser::{
    SerializeStruct, SerializeStructVariant, SerializeTuple, SerializeTupleStruct,
    SerializeTupleVariant,
};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub type Name = &'static str;

/// A name that no other type has. The library remembers what it has found out about each.
pub fn new_name(rng: &mut Rng) -> Name {
    format!("n{:x}", rng.u64(..)).leak()
}

/// Defines the scalars, with the way to make one from 128 random bits.
macro_rules! scalars {
    ($($name:ident($type:ty) = $make:expr;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum ScalarType { $($name),* }

        pub const SCALARS: &[ScalarType] = &[$(ScalarType::$name),*];

        #[derive(Clone, Debug, PartialEq, Serialize)]
        #[serde(untagged)]
        pub enum Scalar { $($name($type)),* }

        impl ScalarType {
            fn make(self, bits: u128) -> Scalar {
                match self { $(Self::$name => Scalar::$name(($make as fn(u128) -> $type)(bits))),* }
            }

            fn read<'de, D: Deserializer<'de>>(self, from: D) -> Result<Scalar, D::Error> {
                match self { $(Self::$name => <$type>::deserialize(from).map(Scalar::$name)),* }
            }
        }

        impl Scalar {
            fn form(&self) -> Name {
                match self { $(Self::$name(_) => stringify!($name)),* }
            }
        }
    };
}

scalars! {
    Bool(bool) = |bits| bits & 1 == 1;
    U8(u8) = |bits| bits as u8;
    U16(u16) = |bits| bits as u16;
    U32(u32) = |bits| bits as u32;
    U64(u64) = |bits| bits as u64;
    U128(u128) = |bits| bits;
    I8(i8) = |bits| bits as i8;
    I16(i16) = |bits| bits as i16;
    I32(i32) = |bits| bits as i32;
    I64(i64) = |bits| bits as i64;
    I128(i128) = |bits| bits as i128;
    F32(f32) = |bits| bits as i32 as f32 / 10.0;
    F64(f64) = |bits| bits as i64 as f64 / 10.0;
    Char(char) = |bits| char::from_u32(bits as u32 % 0x3000).unwrap();
    Text(String) = |bits| "aé".repeat(bits as usize % 4);
    Bytes(Vec<u8>) = |bits| bits.to_le_bytes()[..bits as usize % 17].to_vec();
}

#[derive(Clone, Debug)]
pub enum Type {
    Scalar(ScalarType),
    Unit,
    UnitStruct,
    Option(Box<Type>),
    Newtype(Box<Type>),
    List(Box<Type>),
    Map(Box<Type>, Box<Type>),
    Tuple(Vec<Type>),
    TupleStruct(Vec<Type>),
    Struct(Vec<Field>),
    /// The type of a variant is `Unit`, `Newtype`, `Tuple` or `Struct`.
    Enum(Vec<Field>),
}

/// A field or a variant. Only a scalar field can have a default, which is its zero.
#[derive(Clone, Debug)]
pub struct Field {
    pub name: Name,
    pub kind: Type,
    pub has_default: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Scalar(Scalar),
    Unit,
    UnitStruct,
    Option(Option<Box<Value>>),
    Newtype(Box<Value>),
    List(Vec<Value>),
    Map(Vec<(Value, Value)>),
    Tuple(Vec<Value>),
    TupleStruct(Vec<Value>),
    /// Each field with whether it has its default.
    Struct(Vec<(Name, Value, bool)>),
    Variant(u32, Name, Box<Value>),
}

impl Field {
    pub fn random(rng: &mut Rng, depth: u8) -> Self {
        Self { name: new_name(rng), kind: Type::random(rng, depth), has_default: rng.bool() }
    }

    pub fn random_variant(rng: &mut Rng, depth: u8) -> Self {
        let kind = match rng.u8(..4) {
            0 => Type::Unit,
            1 => Type::Newtype(Box::new(Type::random(rng, depth))),
            2 => Type::Tuple(some(rng, 2, |rng| Type::random(rng, depth))),
            _ => Type::Struct(some(rng, 1, |rng| Self::random(rng, depth))),
        };
        Self { name: new_name(rng), kind, has_default: false }
    }

    fn default(&self) -> Option<Value> {
        match self.kind {
            Type::Scalar(scalar) if self.has_default => Some(Value::Scalar(scalar.make(0))),
            Type::Option(_) => Some(Value::Option(None)),
            _ => None,
        }
    }

    fn with(&self, value: Value) -> (Name, Value, bool) {
        let is_default = self.default().as_ref() == Some(&value);
        (self.name, value, is_default)
    }
}

fn some<T>(rng: &mut Rng, least: usize, mut make: impl FnMut(&mut Rng) -> T) -> Vec<T> {
    (0..rng.usize(least..4)).map(|_| make(rng)).collect()
}

impl Type {
    pub fn random(rng: &mut Rng, depth: u8) -> Self {
        let inner = |rng: &mut Rng| Self::random(rng, depth - 1);
        match rng.u8(..if depth == 0 { 6 } else { 18 }) {
            0..5 => Self::Scalar(*rng.choice(SCALARS).unwrap()),
            5 if rng.bool() => Self::Unit,
            5 => Self::UnitStruct,
            6 | 7 => Self::Option(Box::new(inner(rng))),
            8 => Self::Newtype(Box::new(inner(rng))),
            9 => Self::List(Box::new(inner(rng))),
            10 => Self::Map(Box::new(inner(rng)), Box::new(inner(rng))),
            11 => Self::Tuple(some(rng, 1, inner)),
            12 => Self::TupleStruct(some(rng, 2, inner)),
            13..16 => Self::Struct(some(rng, 0, |rng| Field::random(rng, depth - 1))),
            _ => Self::Enum(some(rng, 1, |rng| Field::random_variant(rng, depth - 1))),
        }
    }

    pub fn value(&self, rng: &mut Rng) -> Value {
        match self {
            Self::Scalar(scalar) => {
                let bits = [0, rng.u128(..4), !rng.u128(..4), rng.u128(..) >> rng.u8(..128)];
                Value::Scalar(scalar.make(rng.choice(bits).unwrap()))
            }
            Self::Unit => Value::Unit,
            Self::UnitStruct => Value::UnitStruct,
            Self::Option(inner) => Value::Option(rng.bool().then(|| Box::new(inner.value(rng)))),
            Self::Newtype(inner) => Value::Newtype(Box::new(inner.value(rng))),
            Self::List(inner) => Value::List(some(rng, 0, |rng| inner.value(rng))),
            Self::Map(key, value) => {
                Value::Map(some(rng, 0, |rng| (key.value(rng), value.value(rng))))
            }
            Self::Tuple(all) => Value::Tuple(all.iter().map(|each| each.value(rng)).collect()),
            Self::TupleStruct(all) => {
                Value::TupleStruct(all.iter().map(|each| each.value(rng)).collect())
            }
            Self::Struct(fields) => Value::Struct(
                fields.iter().map(|field| field.with(field.kind.value(rng))).collect(),
            ),
            Self::Enum(variants) => {
                let index = rng.usize(..variants.len());
                let Field { name, kind, .. } = &variants[index];
                Value::Variant(index as u32, name, Box::new(kind.value(rng)))
            }
        }
    }
}

impl Value {
    /// Its type in serde's data model.
    pub fn form(&self) -> String {
        let first_word = |value: &Self| format!("{value:?}").split('(').next().unwrap().to_string();
        match self {
            Self::Scalar(scalar) => scalar.form().into(),
            Self::Variant(_, _, inner) => first_word(inner) + " variant",
            other => first_word(other),
        }
    }

    pub fn has_some_of_nothing(&self) -> bool {
        let text = format!("{self:?}").replace("Newtype(", "");
        text.contains("Some(Unit") || text.contains("Some(Option(None")
    }
}

impl Serialize for Value {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        macro_rules! write_all {
            ($state:expr, $method:ident, $all:expr, $each:pat => $($argument:expr),*) => {{
                let mut state = $state?;
                for $each in $all {
                    state.$method($($argument),*)?;
                }
                state.end()
            }};
        }
        match self {
            Self::Scalar(Scalar::Bytes(bytes)) => to.serialize_bytes(bytes),
            Self::Scalar(scalar) => scalar.serialize(to),
            Self::Unit => to.serialize_unit(),
            Self::UnitStruct => to.serialize_unit_struct("T"),
            Self::Option(inner) => inner.serialize(to),
            Self::Newtype(inner) => to.serialize_newtype_struct("T", inner),
            Self::List(all) => to.collect_seq(all),
            Self::Map(all) => to.collect_map(all.iter().map(|(key, value)| (key, value))),
            Self::Tuple(all) => {
                write_all!(to.serialize_tuple(all.len()), serialize_element, all, each => each)
            }
            Self::TupleStruct(all) => {
                write_all!(to.serialize_tuple_struct("T", all.len()), serialize_field, all, each => each)
            }
            Self::Struct(all) => {
                write_all!(to.serialize_struct("T", all.len()), serialize_field, all, (name, value, _) => name, value)
            }
            &Self::Variant(index, name, ref inner) => match &**inner {
                Self::Newtype(inner) => to.serialize_newtype_variant("T", index, name, inner),
                Self::Tuple(all) => {
                    write_all!(to.serialize_tuple_variant("T", index, name, all.len()), serialize_field, all, each => each)
                }
                Self::Struct(all) => {
                    write_all!(to.serialize_struct_variant("T", index, name, all.len()), serialize_field, all, (name, value, _) => name, value)
                }
                _ => to.serialize_unit_variant("T", index, name),
            },
        }
    }
}

fn names(fields: &[Field]) -> &'static [Name] {
    Vec::from_iter(fields.iter().map(|field| field.name)).leak()
}

impl<'de> DeserializeSeed<'de> for &Type {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<Value, D::Error> {
        match self {
            Type::Scalar(scalar) => scalar.read(from).map(Value::Scalar),
            Type::Unit => from.deserialize_unit(self),
            Type::UnitStruct => from.deserialize_unit_struct("T", self),
            Type::Option(_) => from.deserialize_option(self),
            Type::Newtype(_) => from.deserialize_newtype_struct("T", self),
            Type::List(_) => from.deserialize_seq(self),
            Type::Map(..) => from.deserialize_map(self),
            Type::Tuple(all) => from.deserialize_tuple(all.len(), self),
            Type::TupleStruct(all) => from.deserialize_tuple_struct("T", all.len(), self),
            Type::Struct(fields) => from.deserialize_struct("T", names(fields), self),
            Type::Enum(variants) => from.deserialize_enum("T", names(variants), self),
        }
    }
}

fn unexpected<T, E: Error>() -> Result<T, E> {
    Err(E::custom("the type has no such form"))
}

impl<'de> Visitor<'de> for &Type {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value of a random type")
    }

    fn visit_unit<E: Error>(self) -> Result<Value, E> {
        match self {
            Type::Unit => Ok(Value::Unit),
            Type::UnitStruct => Ok(Value::UnitStruct),
            _ => unexpected(),
        }
    }

    fn visit_none<E: Error>(self) -> Result<Value, E> {
        Ok(Value::Option(None))
    }

    fn visit_some<D: Deserializer<'de>>(self, from: D) -> Result<Value, D::Error> {
        let Type::Option(inner) = self else { return unexpected() };
        Ok(Value::Option(Some(Box::new(inner.deserialize(from)?))))
    }

    fn visit_newtype_struct<D: Deserializer<'de>>(self, from: D) -> Result<Value, D::Error> {
        let Type::Newtype(inner) = self else { return unexpected() };
        Ok(Value::Newtype(Box::new(inner.deserialize(from)?)))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Value, A::Error> {
        if let Type::List(inner) = self {
            let all = std::iter::from_fn(|| list.next_element_seed(&**inner).transpose());
            return all.collect::<Result<_, _>>().map(Value::List);
        }
        let mut next = |kind: &Type| list.next_element_seed(kind)?.map_or_else(unexpected, Ok);
        match self {
            Type::Tuple(all) => all.iter().map(next).collect::<Result<_, _>>().map(Value::Tuple),
            Type::TupleStruct(all) => {
                all.iter().map(next).collect::<Result<_, _>>().map(Value::TupleStruct)
            }
            Type::Struct(fields) => {
                let all = fields.iter().map(|field| Ok(field.with(next(&field.kind)?)));
                all.collect::<Result<_, _>>().map(Value::Struct)
            }
            _ => unexpected(),
        }
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Value, A::Error> {
        if let Type::Map(key, value) = self {
            let all = std::iter::from_fn(|| map.next_entry_seed(&**key, &**value).transpose());
            return all.collect::<Result<_, _>>().map(Value::Map);
        }
        let Type::Struct(fields) = self else { return unexpected() };
        let mut values = Vec::from_iter(fields.iter().map(Field::default));
        while let Some(place) = map.next_key_seed(Identifier(fields))? {
            match place {
                Some(index) => values[index] = Some(map.next_value_seed(&fields[index].kind)?),
                None => _ = map.next_value::<IgnoredAny>()?,
            }
        }
        let all = fields.iter().zip(values).map(|(field, value)| {
            value.map(|value| field.with(value)).ok_or_else(|| Error::missing_field(field.name))
        });
        all.collect::<Result<_, _>>().map(Value::Struct)
    }

    fn visit_enum<A: EnumAccess<'de>>(self, access: A) -> Result<Value, A::Error> {
        let Type::Enum(variants) = self else { return unexpected() };
        let (Some(index), access) = access.variant_seed(Identifier(variants))? else {
            return unexpected();
        };
        let Field { name, kind, .. } = &variants[index];
        let value = match kind {
            Type::Newtype(inner) => {
                Value::Newtype(Box::new(access.newtype_variant_seed(&**inner)?))
            }
            Type::Tuple(all) => access.tuple_variant(all.len(), kind)?,
            Type::Struct(fields) => access.struct_variant(names(fields), kind)?,
            _ => access.unit_variant().map(|()| Value::Unit)?,
        };
        Ok(Value::Variant(index as u32, name, Box::new(value)))
    }
}

/// Finds a field or a variant by its number or its name.
struct Identifier<'a>(&'a [Field]);

impl<'de> DeserializeSeed<'de> for Identifier<'_> {
    type Value = Option<usize>;

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<Option<usize>, D::Error> {
        from.deserialize_identifier(self)
    }
}

impl Visitor<'_> for Identifier<'_> {
    type Value = Option<usize>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a name")
    }

    fn visit_u64<E: Error>(self, index: u64) -> Result<Option<usize>, E> {
        Ok(Some(index as usize).filter(|&index| index < self.0.len()))
    }

    fn visit_str<E: Error>(self, name: &str) -> Result<Option<usize>, E> {
        Ok(self.0.iter().position(|field| field.name == name))
    }
}
