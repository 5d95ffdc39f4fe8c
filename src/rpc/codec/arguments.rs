//! A procedure's arguments, as its server reads them: missing ones can have defaults, and further
//! ones are ignored. Postcard does not say how many there are, so with it neither happens.

use std::fmt;
use std::marker::PhantomData;

use serde::de::value::SeqDeserializer;
use serde::de::{Deserialize, Deserializer, Error, IgnoredAny, SeqAccess, Visitor};

use super::{Encoding, Flaw};

/// The arguments of one procedure. `service!` implements it.
pub trait Arguments: Sized {
    /// How many there are.
    const COUNT: usize;

    /// Reads each with [`next_argument`].
    fn read<'de, S: SeqAccess<'de>>(values: &mut S) -> Result<Self, S::Error>;
}

/// Reads the argument `name`, or takes its `default` if the caller has sent no more.
#[inline(always)]
pub fn next_argument<'de, S: SeqAccess<'de>, T: Deserialize<'de>>(
    values: &mut S,
    name: &'static str,
    default: impl FnOnce() -> Option<T>,
) -> Result<T, S::Error> {
    let missing = || S::Error::custom(format_args!("the argument `{name}` is missing"));
    values.next_element()?.or_else(default).ok_or_else(missing)
}

#[inline(always)]
pub(in crate::rpc) fn decode_arguments<A: Arguments>(
    encoding: Encoding,
    bytes: &[u8],
) -> Result<A, Flaw> {
    encoding.decode(bytes).map(|List(arguments)| arguments)
}

struct List<A>(A);

impl<'de, A: Arguments> Deserialize<'de> for List<A> {
    #[inline(always)]
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_tuple(A::COUNT, ListVisitor(PhantomData)).map(Self)
    }
}

struct ListVisitor<A>(PhantomData<A>);

impl<'de, A: Arguments> Visitor<'de> for ListVisitor<A> {
    type Value = A;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of arguments")
    }

    #[inline(always)]
    fn visit_seq<S: SeqAccess<'de>>(self, mut values: S) -> Result<A, S::Error> {
        let arguments = A::read(&mut values)?;
        while values.next_element::<IgnoredAny>()?.is_some() {}
        Ok(arguments)
    }

    /// A tuple of no arguments is `()`.
    fn visit_unit<E: Error>(self) -> Result<A, E> {
        A::read(&mut SeqDeserializer::new(std::iter::empty::<()>()))
    }
}
