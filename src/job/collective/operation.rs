//! Telling which of the built-in operations a reduction has been given.

use std::any::{TypeId, type_name};

use bytemuck::Pod;

use crate::job::op;
use crate::unwind::shielded;

/// The built-in operations, in the order of their codes from 1.
const NAMES: [&str; 7] = ["sum", "product", "min", "max", "and", "or", "xor"];
/// Two operands, and what each of the operations makes of them. No two results are the same.
const OPERANDS: [u8; 2] = [12, 10];
const RESULTS: [u8; 7] = [22, 120, 10, 12, 8, 14, 6];

/// The code of a built-in operation, as it goes in a header.
#[derive(Clone, Copy, PartialEq, Eq, Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub(super) struct Operation(u8);

impl Operation {
    /// Stands for a function of the program's, which may do the same as any built-in one.
    pub const UNKNOWN: Self = Self(0);

    #[inline]
    pub fn of<T: Pod, F: Fn(T, T) -> T>(function: &F) -> Self {
        // Each function has a type of its own, whose name is its path.
        let name = type_name::<F>().trim_start_matches('&');
        let place = match name.strip_prefix(op::PATH) {
            Some(rest) => NAMES.iter().position(|name| rest.starts_with(name)),
            None if is_pointer(name) => recognise(function),
            None => None,
        };
        place.map_or(Self::UNKNOWN, |place| Self(place as u8 + 1))
    }

    pub fn name(self) -> Option<&'static str> {
        NAMES.get(usize::from(self.0).checked_sub(1)?).copied()
    }
}

/// Whether the type with this name is a function pointer or holds a `dyn Fn`, and so can be any function.
#[inline]
fn is_pointer(type_name: &str) -> bool {
    !type_name.ends_with("}}") && (type_name.starts_with("fn(") || type_name.contains("dyn "))
}

/// Finds the built-in operation that gives the same results as `function`, if `T` is a primitive number.
/// Addresses cannot tell, as the compiler may copy a function.
fn recognise<T: Pod>(function: &impl Fn(T, T) -> T) -> Option<usize> {
    macro_rules! try_as {
        ($($type:ty)*) => {$(
            if TypeId::of::<T>() == TypeId::of::<$type>() {
                let [a, b]: [T; 2] = OPERANDS.map(|operand| bytemuck::cast(operand as $type));
                // Both orders are tried, or a function that picks its first operand would pass for `max`.
                let results = shielded(|| [function(a, b), function(b, a)])?;
                let results: [$type; 2] = bytemuck::cast(results);
                return RESULTS.iter().position(|&result| results == [result as $type; 2]);
            }
        )*};
    }
    try_as!(u8 u16 u32 u64 u128 usize i8 i16 i32 i64 i128 isize f32 f64);
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_built_in_operation_has_its_name_in_every_form_and_other_functions_have_none() {
        macro_rules! check {
            ($($name:ident)*) => {$(
                let pointer: fn(i8, i8) -> i8 = op::$name;
                let boxed: Box<dyn Fn(u64, u64) -> u64> = Box::new(op::$name);
                for found in [
                    Operation::of::<u32, _>(&op::$name),
                    Operation::of::<u32, _>(&&op::$name),
                    Operation::of(&pointer),
                    Operation::of(&boxed),
                ] {
                    assert_eq!(found.name(), Some(stringify!($name)));
                }
            )*};
        }
        check!(sum product min max and or xor);
        assert_eq!(Operation::of::<[u8; 2], _>(&op::min).name(), Some("min"));
        let first: fn(u8, u8) -> u8 = |a, _| a;
        assert_eq!(Operation::of(&first).name(), None);
        // A closure is never tried.
        let calls = std::cell::Cell::new(0);
        let counted = |a: u8, b| a + b + calls.replace(1);
        assert_eq!(Operation::of(&counted).name(), None);
        assert_eq!(calls.get(), 0);
    }
}
