//! What both sides know of a procedure.

use serde::Serialize;
use serde::de::{DeserializeOwned, SeqAccess};
use serde::ser::SerializeTuple;

use super::codec::{ArgumentReader, Arguments, Encoding, Kind, Schema};
use crate::RequestId;

/// One procedure of a service. `service!` makes a constant of it.
#[derive(Debug)]
pub struct Procedure {
    /// `Trait.name`.
    pub(super) name: &'static str,
    pub(super) id: RequestId<[u8]>,
    pub(super) kind: Kind,
    pub(super) arguments: Schema,
    /// That of its result, or of each item of its stream.
    pub(super) result: Schema,
    /// The text of each argument, and of the upload and the result.
    pub(super) declared_arguments: &'static [&'static str],
    pub(super) declared_types: [&'static str; 2],
}

impl Procedure {
    /// A procedure with arguments `A` and result `R`. Its `handler` is named after its encoding too,
    /// so that one encoding is never read as another.
    pub const fn new<A: Arguments, R: Serialize + DeserializeOwned>(
        name: &'static str,
        handler: &'static str,
        encoding: Encoding,
        kind: Kind,
        declared_types: [&'static str; 2],
    ) -> Self {
        Self {
            name,
            id: RequestId::named(handler),
            kind,
            arguments: Schema::of_arguments::<A>(encoding, kind),
            result: Schema::of::<R>(encoding),
            declared_arguments: A::DECLARED,
            declared_types,
        }
    }

    /// A MessagePack procedure that is known only by its `name`, and whose values are any `T` that has been
    /// read from text. Its arguments are one list, of names and values in turns. It is never freed.
    #[cfg(feature = "msgpack")]
    pub fn by_name<T: Serialize + DeserializeOwned>(name: &str, kind: Kind) -> &'static Self {
        Box::leak(Box::new(Self {
            name: name.to_owned().leak(),
            id: RequestId::named(format!("{name}/MessagePack").leak()),
            kind,
            arguments: Schema::of_text::<T>(kind),
            result: Schema::of::<T>(Encoding::MessagePack),
            declared_arguments: &[],
            declared_types: ["", ""],
        }))
    }
}

/// The arguments of the layer's own procedures.
pub(super) struct NoArguments;

impl Arguments for NoArguments {
    type Tuple = ();

    const NAMES: &[&str] = &[];
    const DECLARED: &[&str] = &[];

    fn read<'de, S: SeqAccess<'de>>(_: &mut ArgumentReader<S>) -> Result<(), S::Error> {
        Ok(())
    }

    fn write<S: SerializeTuple>((): &(), _: &mut S) -> Result<(), S::Error> {
        Ok(())
    }
}

/// A procedure that every server has. Its answer follows all answers that were ready before, and says
/// whether the server is draining.
pub(super) const PING: &Procedure = {
    const KIND: Kind = Kind { is_stream: false, has_upload: false };
    const HANDLER: &str = "amcell.rpc.ping/Postcard";
    &Procedure::new::<NoArguments, ()>(
        "amcell.rpc.ping",
        HANDLER,
        Encoding::Postcard,
        KIND,
        ["", ""],
    )
};

/// The [`Encoding`] that a service names.
#[cfg(feature = "msgpack")]
#[doc(hidden)]
#[macro_export]
macro_rules! __rpc_encoding {
    ($encoding:ident) => {
        $crate::rpc::Encoding::$encoding
    };
}

/// The [`Encoding`] that a service names, or an error that names the missing feature.
#[cfg(not(feature = "msgpack"))]
#[doc(hidden)]
#[macro_export]
macro_rules! __rpc_encoding {
    (MessagePack) => {
        ::core::compile_error!("`as MessagePack` needs amcell's feature `msgpack`")
    };
    ($encoding:ident) => {
        $crate::rpc::Encoding::$encoding
    };
}

/// What the macros for polled and async services have in common.
#[doc(hidden)]
#[macro_export]
macro_rules! __rpc_shared {
    (@result) => { () };
    (@result $result:ty) => { $result };

    // Needs `__Arguments`.
    (@procedure $service:ident $name:ident $encoding:ident $kind:tt [$($upload:ident: $item:ty)?] [$($result:ty)?]) => {
        &const {
            $crate::rpc::__macros::Procedure::new::<__Arguments, $crate::__rpc_shared!(@result $($result)?)>(
                ::core::concat!(::core::stringify!($service), ".", ::core::stringify!($name)),
                ::core::concat!(::core::stringify!($service), ".", ::core::stringify!($name), "/", ::core::stringify!($encoding)),
                $crate::__rpc_encoding!($encoding),
                $crate::rpc::__macros::Kind {
                    is_stream: $crate::__rpc_shared!(@is_stream $kind),
                    has_upload: !<[&str]>::is_empty(&[$(::core::stringify!($upload))?]),
                },
                [
                    ::core::concat!($(::core::stringify!($upload), ": ", ::core::stringify!($item))?),
                    ::core::concat!($(::core::stringify!($result))?),
                ],
            )
        }
    };

    (@is_stream stream) => { true };
    (@is_stream $kind:tt) => { false };

    // Defines `__Arguments`.
    (@arguments $($arg:ident: $type:ty $(= $default:expr)?),*) => {
        struct __Arguments;

        impl $crate::rpc::__macros::Arguments for __Arguments {
            type Tuple = ($($type,)*);

            const NAMES: &[&str] = &[$(::core::stringify!($arg)),*];
            const DECLARED: &[&str] = &[$(::core::concat!(
                ::core::stringify!($arg), ": ", ::core::stringify!($type) $(, " = ", ::core::stringify!($default))?
            )),*];

            #[inline(always)]
            fn read<'de, __List: $crate::rpc::__macros::SeqAccess<'de>>(
                _reader: &mut $crate::rpc::__macros::ArgumentReader<__List>,
            ) -> ::core::result::Result<Self::Tuple, __List::Error> {
                ::core::result::Result::Ok(($(
                    _reader.next::<$type>(::core::stringify!($arg), || {
                        ::core::option::Option::None $(.or(::core::option::Option::Some($default)))?
                    })?,
                )*))
            }

            #[inline(always)]
            fn write<__List: $crate::rpc::__macros::SerializeTuple>(
                ($($arg,)*): &Self::Tuple,
                _tuple: &mut __List,
            ) -> ::core::result::Result<(), __List::Error> {
                $(_tuple.serialize_element($arg)?;)*
                ::core::result::Result::Ok(())
            }
        }
    };

    (@allow_default Postcard $default:expr) => {
        ::core::compile_error!("postcard cannot tell that an argument is missing, so a default needs `as MessagePack` after the client's name");
    };
    (@allow_default $encoding:ident $default:expr) => {};

    // Mistakes in the outline of a service.
    (@no_client) => {
        ::core::compile_error!("a service names its client too, as in `trait Store for StoreClient { .. }`");
    };
    (@several) => { ::core::compile_error!("`service!` takes one trait; use it once for each"); };

    // Runs `$body` unless a `cfg` attribute removes the procedure. A statement cannot have most
    // attributes, so the body is an inherent function. If that is removed, the call finds the empty
    // function of the trait `__Absent`.
    (@if_present [$($attribute:tt)*] <$generic:ident: $bound:ident>($($arg:ident: $type:ty),*) $body:block) => {{
        struct __Procedure;
        #[allow(dead_code)]
        trait __Absent {
            fn add<$generic: $bound>($(_: $type),*) {}
        }
        impl __Absent for __Procedure {}
        #[allow(deprecated, unused, unfulfilled_lint_expectations, clippy::must_use_unit)]
        impl __Procedure {
            $($attribute)*
            fn add<$generic: $bound>($($arg: $type),*) $body
        }
        #[allow(deprecated, unused_must_use)]
        __Procedure::add($($arg),*);
    }};
}
