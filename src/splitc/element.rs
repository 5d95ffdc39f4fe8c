//! The types that the owner of memory can add.

use bytemuck::{bytes_of, pod_read_unaligned};

use crate::job::op::{self, Number};

/// A primitive integer or float, which can be added to in global memory. Integers wrap.
pub trait Element: Number + sealed::Coded {}

pub(super) mod sealed {
    pub trait Coded {
        const CODE: u8;
    }
}

/// Adds a run of terms to as many sums.
pub(super) type Adder = fn(&mut [u8], &[u8]);

macro_rules! elements {
    ($($code:literal $type:ty,)*) => {
        $(
            impl Element for $type {}

            impl sealed::Coded for $type {
                const CODE: u8 = $code;
            }
        )*

        /// The addition of runs of the type with this code, if that type has this size.
        #[inline]
        pub(super) fn adder(code: u8, element_bytes: usize) -> Option<Adder> {
            match code {
                $($code if size_of::<$type>() == element_bytes => Some(add::<$type>),)*
                _ => None,
            }
        }
    };
}

elements!(1 u8, 2 u16, 3 u32, 4 u64, 5 usize, 6 i8, 7 i16, 8 i32, 9 i64, 10 isize, 11 f32, 12 f64,);

fn add<T: Number>(sums: &mut [u8], terms: &[u8]) {
    for (sum, term) in sums.chunks_exact_mut(size_of::<T>()).zip(terms.chunks_exact(size_of::<T>()))
    {
        let total: T = op::sum(pod_read_unaligned(sum), pod_read_unaligned(term));
        sum.copy_from_slice(bytes_of(&total));
    }
}
