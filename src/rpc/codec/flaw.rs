//! Why a value could not be encoded or decoded.

use std::cell::Cell;
use std::fmt::{self, Display};

use serde::de::{self, Expected, Unexpected};

use super::stack::MAX_STACK_BYTES;

/// The adapters' error type. A value's `Serialize` and `Deserialize` make their errors as this type,
/// which keeps the reasons that postcard's own would drop.
#[derive(Debug)]
pub(in crate::rpc) struct Flaw(Box<Details>);

#[derive(Debug)]
struct Details {
    reason: String,
    kind: Kind,
    has_place: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    /// The value was written from another type than the one that reads it.
    Mismatch,
    /// The type can never work with postcard.
    Unsupported,
    /// The stack has run out, this many levels below where the flaw has got to.
    TooDeep(usize),
    Other,
}

impl Flaw {
    #[cold]
    fn new(kind: Kind, reason: impl Display) -> Self {
        Self(Box::new(Details { reason: reason.to_string(), kind, has_place: false }))
    }

    pub(super) fn mismatch(reason: impl Display) -> Self {
        Self::new(Kind::Mismatch, reason)
    }

    pub(super) fn unsupported(what: impl Display) -> Self {
        Self::new(Kind::Unsupported, format_args!("{what}; the encoding MessagePack allows that"))
    }

    pub fn other(reason: impl Display) -> Self {
        Self::new(Kind::Other, reason)
    }

    pub(super) fn too_deep() -> Self {
        Self::new(Kind::TooDeep(0), "")
    }

    /// Counts a level of nesting that the flaw has come out of.
    #[cold]
    pub(super) fn one_level_up(mut self) -> Self {
        if let Kind::TooDeep(levels) = &mut self.0.kind {
            *levels += 1;
        }
        self
    }

    pub(super) fn is_unsupported(&self) -> bool {
        self.0.kind == Kind::Unsupported
    }

    /// Names the innermost type that it was met in.
    #[cold]
    pub(super) fn within(mut self, name: &str) -> Self {
        if !std::mem::replace(&mut self.0.has_place, true) {
            self.0.reason = format!("in `{name}`: {}", self.0.reason);
        }
        self
    }
}

/// Carries a flaw past the encoding's own code, whose error type has no room for it.
#[derive(Default)]
pub(super) struct Stash(Cell<Option<Flaw>>);

impl Stash {
    #[cold]
    pub fn put(&self, flaw: Flaw) -> &'static str {
        self.0.set(Some(flaw));
        "stashed"
    }

    /// The flaw that caused the encoding's `error`, or else what `own` makes of that.
    #[cold]
    pub fn take_or(&self, error: impl Display, own: fn(String) -> Flaw) -> Flaw {
        self.0.take().unwrap_or_else(|| own(error.to_string()))
    }
}

impl Display for Flaw {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let reason = &self.0.reason;
        match self.0.kind {
            Kind::Mismatch => write!(f, "the two sides' definitions differ: {reason}"),
            Kind::TooDeep(levels) => write!(
                f,
                "{reason}the value is nested too deeply: a depth of {levels} has used up the {} KiB of stack that it may take",
                MAX_STACK_BYTES >> 10
            ),
            Kind::Unsupported | Kind::Other => f.write_str(reason),
        }
    }
}

impl std::error::Error for Flaw {}

impl serde::ser::Error for Flaw {
    fn custom<T: Display>(reason: T) -> Self {
        Self::other(reason)
    }
}

impl de::Error for Flaw {
    fn custom<T: Display>(reason: T) -> Self {
        Self::other(reason)
    }

    fn invalid_type(found: Unexpected, expected: &dyn Expected) -> Self {
        Self::mismatch(de::value::Error::invalid_type(found, expected))
    }

    fn invalid_value(found: Unexpected, expected: &dyn Expected) -> Self {
        Self::mismatch(de::value::Error::invalid_value(found, expected))
    }

    fn invalid_length(found: usize, expected: &dyn Expected) -> Self {
        Self::mismatch(de::value::Error::invalid_length(found, expected))
    }

    fn unknown_variant(variant: &str, expected: &'static [&'static str]) -> Self {
        Self::mismatch(de::value::Error::unknown_variant(variant, expected))
    }

    fn unknown_field(field: &str, expected: &'static [&'static str]) -> Self {
        Self::mismatch(de::value::Error::unknown_field(field, expected))
    }

    fn missing_field(field: &'static str) -> Self {
        Self::mismatch(de::value::Error::missing_field(field))
    }
}
