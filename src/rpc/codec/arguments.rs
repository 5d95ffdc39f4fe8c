//! A procedure's arguments, as its server reads them. With MessagePack each follows its name, and
//! missing ones can have defaults. Postcard has only the values.

use std::fmt;
use std::marker::PhantomData;

use serde::de::value::SeqDeserializer;
use serde::de::{Deserialize, Deserializer, Error, IgnoredAny, SeqAccess, Visitor};
use serde::ser::{Serialize, SerializeTuple, Serializer};

/// The arguments of one procedure. `service!` implements it.
pub trait Arguments {
    /// Their values, as a client gives them.
    type Tuple: Serialize;

    /// Their names, in order.
    const NAMES: &[&str];

    /// Each as it is declared, with its type and any default.
    const DECLARED: &[&str];

    /// Reads each with [`ArgumentReader::next`].
    fn read<'de, S: SeqAccess<'de>>(
        reader: &mut ArgumentReader<S>,
    ) -> Result<Self::Tuple, S::Error>;

    /// Writes each as an element of `tuple`. Serde's own code for a tuple is not always inlined, and
    /// the compiler could then not work out its fingerprint.
    fn write<S: SerializeTuple>(values: &Self::Tuple, tuple: &mut S) -> Result<(), S::Error>;
}

/// The arguments that a caller has sent.
#[derive(Debug)]
pub struct ArgumentReader<S> {
    values: S,
    has_names: bool,
}

impl<'de, S: SeqAccess<'de>> ArgumentReader<S> {
    /// Reads the argument `name`, or takes its `default` if the caller has sent no more.
    #[inline(always)]
    pub fn next<T: Deserialize<'de>>(
        &mut self,
        name: &'static str,
        default: impl FnOnce() -> Option<T>,
    ) -> Result<T, S::Error> {
        if self.has_names {
            match self.values.next_element::<&str>()? {
                Some(sent) if sent == name => {}
                Some(sent) => {
                    return Err(differ(format_args!(
                        "the caller has the argument `{sent}` where the server has `{name}`"
                    )));
                }
                None => return default().ok_or_else(|| missing(name)),
            }
        }
        match self.values.next_element_seed(PhantomData) {
            Err(error) if self.has_names => Err(in_argument(name, error)),
            outcome => outcome?.ok_or_else(|| missing(name)),
        }
    }
}

#[cold]
fn in_argument<E: Error>(name: &str, error: E) -> E {
    E::custom(format_args!("in the argument `{name}`: {error}"))
}

#[cold]
fn missing<E: Error>(name: &str) -> E {
    differ(format_args!("the argument `{name}` is missing"))
}

#[cold]
fn differ<E: Error>(how: fmt::Arguments) -> E {
    E::custom(super::Flaw::mismatch(how))
}

/// The arguments `A` as one value.
pub(super) struct List<A: Arguments>(pub A::Tuple);

impl<A: Arguments> List<A> {
    /// Reads arguments that have no names before them.
    #[inline(always)]
    pub fn read_in_order<'de, S: SeqAccess<'de>>(values: S) -> Result<Self, S::Error> {
        A::read(&mut ArgumentReader { values, has_names: false }).map(Self)
    }
}

impl<A: Arguments> Serialize for List<A> {
    #[inline(always)]
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        BorrowedList::<A>(&self.0).serialize(serializer)
    }
}

/// The same, as a client has them.
pub(super) struct BorrowedList<'a, A: Arguments>(pub &'a A::Tuple);

impl<A: Arguments> Serialize for BorrowedList<'_, A> {
    #[inline(always)]
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if A::NAMES.is_empty() {
            return serializer.serialize_unit();
        }
        let mut tuple = serializer.serialize_tuple(A::NAMES.len())?;
        A::write(self.0, &mut tuple)?;
        tuple.end()
    }
}

impl<'de, A: Arguments> Deserialize<'de> for List<A> {
    #[inline(always)]
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let has_names = deserializer.is_human_readable();
        let visitor = ListVisitor::<A> { has_names, arguments: PhantomData };
        deserializer.deserialize_tuple(A::NAMES.len(), visitor).map(Self)
    }
}

struct ListVisitor<A> {
    has_names: bool,
    arguments: PhantomData<A>,
}

impl<'de, A: Arguments> Visitor<'de> for ListVisitor<A> {
    type Value = A::Tuple;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of arguments")
    }

    #[inline(always)]
    fn visit_seq<S: SeqAccess<'de>>(self, values: S) -> Result<A::Tuple, S::Error> {
        let mut reader = ArgumentReader { values, has_names: self.has_names };
        let arguments = A::read(&mut reader)?;
        // Further arguments change the fingerprint, which then leads to a look at what they hold.
        while reader.has_names && reader.values.next_element::<IgnoredAny>()?.is_some() {}
        Ok(arguments)
    }

    /// A tuple of no arguments is `()`.
    fn visit_unit<E: Error>(self) -> Result<A::Tuple, E> {
        self.visit_seq(SeqDeserializer::new(std::iter::empty::<()>()))
    }
}
