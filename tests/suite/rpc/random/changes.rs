//! Random changes to a definition, and what must stay the same through any of them.

use fastrand::Rng;

use super::model::{Field, SCALARS, Scalar, Type, Value, new_name};

/// Changes `kind` in one place.
pub fn change(kind: &mut Type, rng: &mut Rng) {
    let goes_deeper = rng.u8(..3) > 0;
    match kind {
        _ if rng.u8(..12) == 0 => {
            let old = Box::new(kind.clone());
            let all = [Type::Option(old.clone()), Type::Newtype(old), Type::random(rng, 2)];
            *kind = rng.choice(all).unwrap();
        }
        Type::Scalar(scalar) => *scalar = *rng.choice(SCALARS).unwrap(),
        Type::Unit | Type::UnitStruct => *kind = Type::random(rng, 1),
        Type::Option(inner) | Type::Newtype(inner) | Type::List(inner) => change(inner, rng),
        Type::Map(key, value) => change(if rng.bool() { key } else { value }, rng),
        Type::Tuple(all) | Type::TupleStruct(all) => {
            // Nothing tells two places of one type apart, so elements are not swapped.
            let at = rng.usize(..all.len());
            match rng.u8(..4) {
                0 => all.push(Type::random(rng, 1)),
                1 if all.len() > 2 => _ = all.pop(),
                _ => change(&mut all[at], rng),
            }
        }
        Type::Struct(fields) if goes_deeper && !fields.is_empty() => {
            let at = rng.usize(..fields.len());
            change(&mut fields[at].kind, rng);
        }
        Type::Struct(fields) => {
            let added = Field::random(rng, 1);
            rearrange(fields, added, rng);
        }
        Type::Enum(variants) if goes_deeper => {
            let at = rng.usize(..variants.len());
            let variant = &mut variants[at].kind;
            change(variant, rng);
            if !matches!(variant, Type::Unit | Type::Newtype(_) | Type::Tuple(_) | Type::Struct(_))
            {
                *variant = Type::Newtype(Box::new(variant.clone()));
            }
        }
        Type::Enum(variants) => {
            let added = Field::random_variant(rng, 1);
            rearrange(variants, added, rng);
        }
    }
}

/// Adds, removes, renames or reorders.
fn rearrange(fields: &mut Vec<Field>, added: Field, rng: &mut Rng) {
    let at = rng.usize(..fields.len().max(1));
    match (rng.u8(..4), fields.len()) {
        (0, 2..) => _ = fields.remove(at),
        (1, 1..) => fields[at].name = new_name(rng),
        (2, 2..) => rng.shuffle(fields),
        _ => fields.insert(rng.usize(..=fields.len()), added),
    }
}

/// What a value says, whatever its type. Widths, wrappers and the order of fields are left out.
#[derive(Debug)]
pub enum Meaning {
    Nothing,
    /// A truth value, an integer, a float or a text, written out.
    Scalar(String),
    List(Vec<Meaning>),
    /// Each entry with whether it may be missing, as it has its default.
    Map(Vec<(Meaning, Meaning, bool)>),
}

impl PartialEq for Meaning {
    fn eq(&self, other: &Self) -> bool {
        let is_within = |some: &[(Self, Self, bool)], all: &[(Self, Self, bool)]| {
            some.iter().all(|(key, value, is_default)| {
                let mut found = all.iter().filter(|(other, ..)| other == key).peekable();
                match found.peek() {
                    Some(_) => found.any(|(_, other, _)| other == value),
                    None => *is_default || *value == Self::Nothing,
                }
            })
        };
        match (self, other) {
            (Self::Nothing, Self::Nothing) => true,
            (Self::Scalar(ours), Self::Scalar(theirs)) => ours == theirs,
            (Self::List(ours), Self::List(theirs)) => ours == theirs,
            (Self::Map(ours), Self::Map(theirs)) => {
                is_within(ours, theirs) && is_within(theirs, ours)
            }
            _ => false,
        }
    }
}

pub fn meaning(value: &Value) -> Meaning {
    let text = |text: &str| Meaning::Scalar(serde_json::to_string(text).unwrap());
    match value {
        Value::Scalar(Scalar::Bytes(all)) => {
            Meaning::List(all.iter().map(|byte| Meaning::Scalar(byte.to_string())).collect())
        }
        &Value::Scalar(Scalar::F32(float)) => meaning(&Value::Scalar(Scalar::F64(float.into()))),
        Value::Scalar(scalar) => Meaning::Scalar(serde_json::to_string(scalar).unwrap()),
        Value::Unit | Value::UnitStruct | Value::Option(None) => Meaning::Nothing,
        Value::Option(Some(inner)) | Value::Newtype(inner) => meaning(inner),
        Value::List(all) | Value::Tuple(all) | Value::TupleStruct(all) => {
            Meaning::List(all.iter().map(meaning).collect())
        }
        Value::Map(all) => Meaning::Map(
            all.iter().map(|(key, value)| (meaning(key), meaning(value), false)).collect(),
        ),
        Value::Struct(fields) => {
            let entry = |&(name, ref value, is_default): &(&str, _, _)| {
                (text(name), meaning(value), is_default)
            };
            Meaning::Map(fields.iter().map(entry).collect())
        }
        Value::Variant(_, name, inner) if meaning(inner) == Meaning::Nothing => text(name),
        Value::Variant(_, name, inner) => Meaning::Map(vec![(text(name), meaning(inner), false)]),
    }
}
