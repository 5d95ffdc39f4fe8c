//! Handler IDs, and the arguments that they are typed with.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;

use bytemuck::Pod;

use crate::wire::handler_number;

/// What a message can carry: one plain-data value ([`Pod`]) or a slice of them, such as `[u8]`.
///
/// Values travel as their bytes in memory, so both sides must agree on the type. The receiver can
/// check only their size.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not plain data, so a message cannot carry it",
    note = "derive `bytemuck::Pod` for it, send its bytes as `[u8]`, or use `amcell::rpc`, which takes any serde type"
)]
pub trait Args: sealed::Sealed + 'static {
    /// How senders pass the arguments and handlers get them: `T` for `T`, `&[T]` for `[T]`.
    type Value<'a>: Copy;

    #[doc(hidden)]
    fn as_bytes<'a>(value: &'a Self::Value<'_>) -> &'a [u8];

    /// Calls `then` with the value in `bytes`, unless they have the wrong size.
    #[doc(hidden)]
    fn read<R>(bytes: &[u8], then: impl FnOnce(Self::Value<'_>) -> R) -> Option<R>;
}

mod sealed {
    pub trait Sealed {}
    impl<T: bytemuck::Pod> Sealed for T {}
    impl<T: bytemuck::Pod> Sealed for [T] {}
}

impl<T: Pod> Args for T {
    type Value<'a> = T;

    #[inline]
    fn as_bytes(value: &T) -> &[u8] {
        bytemuck::bytes_of(value)
    }

    #[inline]
    fn read<R>(bytes: &[u8], then: impl FnOnce(T) -> R) -> Option<R> {
        bytemuck::try_pod_read_unaligned(bytes).ok().map(then)
    }
}

impl<T: Pod> Args for [T] {
    type Value<'a> = &'a [T];

    #[inline]
    fn as_bytes<'a>(value: &'a &[T]) -> &'a [u8] {
        bytemuck::cast_slice(value)
    }

    #[inline]
    fn read<R>(bytes: &[u8], then: impl FnOnce(&[T]) -> R) -> Option<R> {
        if let Ok(values) = bytemuck::try_cast_slice(bytes) {
            return Some(then(values));
        }
        // A cell's payload is at an odd address. It is copied to the stack, so that aligning it
        // needs no allocation.
        let mut aligned = [0_u128; 3];
        if let Some(copy) = bytemuck::cast_slice_mut(&mut aligned).get_mut(..bytes.len()) {
            copy.copy_from_slice(bytes);
            if let Ok(values) = bytemuck::try_cast_slice::<u8, T>(copy) {
                return Some(then(values));
            }
        }
        (bytes.len().checked_rem(size_of::<T>())? == 0)
            .then(|| then(&bytemuck::pod_collect_to_vec(bytes)))
    }
}

macro_rules! handler_id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        pub struct $name<A: ?Sized> {
            number: u32,
            name: Option<&'static str>,
            args: PhantomData<fn(&A)>,
        }

        impl<A: ?Sized> $name<A> {
            /// The ID with this number.
            pub const fn new(number: u32) -> Self {
                Self { number, name: None, args: PhantomData }
            }

            /// The ID whose number is a hash of `name`. Binding fails if two handlers' IDs
            /// collide. Names that start with `amcell.` are the library's.
            pub const fn named(name: &'static str) -> Self {
                Self { number: handler_number(name), name: Some(name), args: PhantomData }
            }

            /// The number that cells carry.
            pub const fn number(self) -> u32 {
                self.number
            }
        }

        impl<A: ?Sized> Clone for $name<A> {
            fn clone(&self) -> Self {
                *self
            }
        }

        impl<A: ?Sized> Copy for $name<A> {}

        impl<A: ?Sized> PartialEq for $name<A> {
            fn eq(&self, other: &Self) -> bool {
                self.number == other.number
            }
        }

        impl<A: ?Sized> Eq for $name<A> {}

        impl<A: ?Sized> Hash for $name<A> {
            fn hash<H: Hasher>(&self, hasher: &mut H) {
                self.number.hash(hasher);
            }
        }

        impl<A: ?Sized> fmt::Debug for $name<A> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self.name {
                    Some(name) => write!(f, "{}({name:?})", stringify!($name)),
                    None => write!(f, "{}({})", stringify!($name), self.number),
                }
            }
        }
    };
}

handler_id! {
    /// Names a request handler whose [arguments](Args) are `A`.
    RequestId
}

handler_id! {
    /// Names a reply handler whose [arguments](Args) are `A`. Replies have their own set of IDs.
    ReplyId
}

impl<A: ?Sized> RequestId<A> {
    #[inline]
    pub(super) fn name(self) -> Option<&'static str> {
        self.name
    }
}
