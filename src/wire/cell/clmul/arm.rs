//! The kernel of 64-bit ARM, which takes one cell at a time with PMULL.

use std::arch::aarch64::*;
use std::arch::is_aarch64_feature_detected as has;

use bytemuck::cast;

use super::kernel::kernel;

type Lane = uint8x16_t;

/// How many of `cells` the CPU can take at once: one, or none. To Rust, PMULL is part of `aes`.
#[inline(always)]
pub fn width_for(cells: usize) -> usize {
    usize::from(cells >= 1 && has!("aes"))
}

/// Multiplies the word of `a` that bit 0 of `WORDS` picks by the word of `b` that bit 4 picks.
#[inline]
#[target_feature(enable = "aes")]
fn multiply<const WORDS: usize>(a: Lane, b: Lane) -> Lane {
    let [a, b]: [[u64; 2]; 2] = cast([a, b]);
    cast(vmull_p64(a[WORDS & 1], b[WORDS >> 4]))
}

#[inline]
#[target_feature(enable = "neon")]
fn add_numbers(a: Lane, b: Lane) -> Lane {
    cast(vaddq_u16(cast(a), cast(b)))
}

/// An index past the end of its table gives a zero byte, so a lookup can shift.
#[inline]
#[target_feature(enable = "neon")]
fn shift_up<const BYTES: u8>(a: Lane) -> Lane {
    vqtbl1q_u8(a, cast::<[u8; 16], _>(std::array::from_fn(|at| (at as u8).wrapping_sub(BYTES))))
}

#[inline]
#[target_feature(enable = "neon")]
fn shift_down<const BYTES: i32>(a: Lane) -> Lane {
    vextq_u8::<BYTES>(a, vdupq_n_u8(0))
}

kernel! { singly, "aes", 1, Lane, vqtbl1q_u8, multiply, veorq_u8, vorrq_u8, vandq_u8, add_numbers,
shift_up, shift_down }
