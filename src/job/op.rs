//! The usual ways to combine values in a reduction. Any `Fn(T, T) -> T` that is associative will
//! do as well.
//!
//! Ranks that give one reduction different operations from this module get an error. That holds behind
//! a function pointer or a `dyn Fn` too, which is tried on the numbers 10 and 12 to see what it does. Any
//! other function is taken to do the same as the other ranks' operations.

use std::ops::{BitAnd, BitOr, BitXor};

use bytemuck::Pod;

/// What the names of these functions' types start with.
pub(super) const PATH: &str = concat!(module_path!(), "::");

/// A primitive integer or float. Integers wrap on overflow.
pub trait Number: Pod + PartialOrd + Send + sealed::Arithmetic {}

mod sealed {
    pub trait Arithmetic {
        fn plus(self, other: Self) -> Self;
        fn times(self, other: Self) -> Self;
    }
}

macro_rules! numbers {
    ($plus:path, $times:path: $($type:ty)*) => {$(
        impl Number for $type {}

        impl sealed::Arithmetic for $type {
            #[inline]
            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }

            #[inline]
            fn times(self, other: Self) -> Self {
                $times(self, other)
            }
        }
    )*};
}

numbers!(Self::wrapping_add, Self::wrapping_mul: u8 u16 u32 u64 usize i8 i16 i32 i64 isize);
numbers!(std::ops::Add::add, std::ops::Mul::mul: f32 f64);

/// `a + b`.
pub fn sum<T: Number>(a: T, b: T) -> T {
    a.plus(b)
}

/// `a * b`.
pub fn product<T: Number>(a: T, b: T) -> T {
    a.times(b)
}

/// A NaN must win wherever it is. Otherwise it would hide the values that it has met.
fn is_nan<T: PartialOrd>(value: &T) -> bool {
    value.partial_cmp(value).is_none()
}

/// The lesser, or `a` if they are equal. If either is NaN, so is the result.
pub fn min<T: PartialOrd>(a: T, b: T) -> T {
    if b < a || is_nan(&b) { b } else { a }
}

/// The greater, or `a` if they are equal. If either is NaN, so is the result.
pub fn max<T: PartialOrd>(a: T, b: T) -> T {
    if b > a || is_nan(&b) { b } else { a }
}

/// `a & b`.
pub fn and<T: BitAnd<Output = T>>(a: T, b: T) -> T {
    a & b
}

/// `a | b`.
pub fn or<T: BitOr<Output = T>>(a: T, b: T) -> T {
    a | b
}

/// `a ^ b`.
pub fn xor<T: BitXor<Output = T>>(a: T, b: T) -> T {
    a ^ b
}
