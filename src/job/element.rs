//! Telling the types of elements apart, between ranks that are builds of one program.

use std::any::type_name;

use crate::RequestId;

/// A hash that stands for `T` in messages.
#[inline]
pub(super) fn tag_of<T>() -> u32 {
    RequestId::<()>::named(type_name::<T>()).number() ^ size_of::<T>() as u32
}

/// The name of the type with another rank's `tag`, as far as this rank can tell.
pub(super) fn name_of(tag: u32) -> &'static str {
    macro_rules! known {
        ($($type:ty)*) => { [$((tag_of::<$type>(), stringify!($type))),*] };
    }
    let known = known!(u8 u16 u32 u64 u128 usize i8 i16 i32 i64 i128 isize f32 f64);
    known.into_iter().find(|known| known.0 == tag).map_or("another type", |known| known.1)
}
