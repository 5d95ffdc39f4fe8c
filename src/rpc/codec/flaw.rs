//! Why a value could not be encoded or decoded.

use std::cell::Cell;
use std::fmt::{self, Display};

use serde::de::{self, Expected, Unexpected};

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
    /// The bytes are not those of the type, which is all that postcard can tell.
    Mismatch,
    /// The type can never work with postcard.
    Unsupported,
    Other,
}

impl Flaw {
    #[cold]
    fn new(kind: Kind, reason: impl Display) -> Self {
        Self(Box::new(Details { reason: reason.to_string(), kind, has_place: false }))
    }

    pub fn mismatch(reason: impl Display) -> Self {
        Self::new(Kind::Mismatch, reason)
    }

    pub(super) fn unsupported(what: impl Display) -> Self {
        Self::new(Kind::Unsupported, format_args!("{what}; the encoding MessagePack allows that"))
    }

    pub fn other(reason: impl Display) -> Self {
        Self::new(Kind::Other, reason)
    }

    pub(super) fn is_unsupported(&self) -> bool {
        self.0.kind == Kind::Unsupported
    }

    /// For an encoding whose mismatches have reasons that are worth giving.
    #[cfg(feature = "msgpack")]
    pub(super) fn explained(mut self) -> Self {
        self.0.kind = Kind::Other;
        self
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
        f.write_str(&self.0.reason)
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
}
