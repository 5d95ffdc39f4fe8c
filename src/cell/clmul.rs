//! The CRC-10 remainder by carry-less multiplication, on x86-64.
//!
//! Each 64-bit word of a cell is multiplied by its weight times x^64, modulo the polynomial. One
//! Montgomery step then divides the sum by x^64, which leaves the 10-bit remainder.
#![allow(unsafe_code)]

use std::arch::is_x86_feature_detected as has;
use std::arch::x86_64::*;

use bytemuck::{Zeroable, cast};

use super::crc10::POLYNOMIAL;
use super::{Cell, HEADER_BYTES};

/// x^`exponent` modulo the polynomial.
const fn power(exponent: u32) -> u64 {
    let (mut value, mut step) = (1, 0);
    while step < exponent {
        value = (value << 1) ^ ((value >> 9) * POLYNOMIAL as u64);
        step += 1;
    }
    value
}

/// The weights of the low and high word in each 16 bytes of a cell's body.
const WEIGHTS: [[u64; 2]; 3] =
    [[power(320), power(384)], [power(192), power(256)], [power(64), power(128)]];

/// The polynomial's inverse modulo x^64, and the polynomial.
const REDUCERS: [u64; 2] = {
    let (mut inverse, mut rest, mut bit) = (0, 1_u64, 0);
    while bit < 64 {
        if rest >> bit & 1 == 1 {
            inverse |= 1 << bit;
            rest ^= (POLYNOMIAL as u64) << bit;
        }
        bit += 1;
    }
    [inverse, POLYNOMIAL as u64]
};

const REVERSE: [u8; 16] = [15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0];

/// Moves a remainder from the high word to where a cell's last third has its CRC-10.
const TO_TRAILER: [u8; 16] = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 9, 8];

/// How many cells are taken at once. A value shows that the CPU can.
#[derive(Clone, Copy, Debug)]
pub(super) struct Width(usize);

impl Width {
    /// The widest that the CPU has and that `cells` fill, if it has any.
    #[inline(always)]
    pub fn best_for(cells: usize) -> Option<Self> {
        if cells >= 4 && has!("vpclmulqdq") && has!("avx512bw") {
            Some(Self(4))
        } else if cells >= 2 && has!("vpclmulqdq") && has!("avx2") {
            Some(Self(2))
        } else {
            (has!("pclmulqdq") && has!("ssse3")).then_some(Self(1))
        }
    }

    /// Makes each cell's CRC-10 right. There must be enough of them for this width.
    #[inline(always)]
    pub fn fill(self, cells: &mut [Cell]) {
        // SAFETY: `best_for` has found the features of this width.
        unsafe {
            match self.0 {
                4 => by_fours::fill(cells),
                2 => by_pairs::fill(cells),
                _ => singly::fill(cells),
            }
        }
    }

    /// Whether each cell's CRC-10 is right. There must be enough of them for this width.
    #[inline(always)]
    pub fn check(self, cells: &[Cell]) -> bool {
        // SAFETY: `best_for` has found the features of this width.
        unsafe {
            match self.0 {
                4 => by_fours::check(cells),
                2 => by_pairs::check(cells),
                _ => singly::check(cells),
            }
        }
    }
}

const fn start_of_third(index: usize) -> usize {
    HEADER_BYTES + 16 * index
}

/// The same steps for each size of vector, with a cell to each 128 bits of it.
macro_rules! kernel {
    ($name:ident, $features:literal, $width:literal, $vector:ty,
     $shuffle:ident, $multiply:ident, $xor:ident, $or:ident) => {
        mod $name {
            use super::*;

            #[inline]
            #[target_feature(enable = $features)]
            fn thirds(cells: &[Cell; $width], index: usize) -> $vector {
                let mut thirds = [_mm_setzero_si128(); $width];
                for (third, cell) in thirds.iter_mut().zip(cells) {
                    *third = cast::<[u8; 16], _>(cell.field(start_of_third(index)));
                }
                cast(thirds)
            }

            /// The remainders in the high words, and zero in the low ones.
            #[inline]
            #[target_feature(enable = $features)]
            fn remainders(cells: &[Cell; $width]) -> $vector {
                let mut sum = Zeroable::zeroed();
                for (index, weights) in WEIGHTS.into_iter().enumerate() {
                    let words = $shuffle(thirds(cells, index), cast([REVERSE; $width]));
                    sum = $xor(sum, $multiply::<0x00>(words, cast([weights; $width])));
                    sum = $xor(sum, $multiply::<0x11>(words, cast([weights; $width])));
                }
                let quotient = $multiply::<0x00>(sum, cast([REDUCERS; $width]));
                $xor(sum, $multiply::<0x10>(quotient, cast([REDUCERS; $width])))
            }

            #[inline]
            #[target_feature(enable = $features)]
            fn mended_thirds(cells: &[Cell; $width]) -> [[u8; 16]; $width] {
                let errors = $shuffle(remainders(cells), cast([TO_TRAILER; $width]));
                cast($xor(thirds(cells, 2), errors))
            }

            // In both of these, cells left over are taken in a last group that overlaps.

            #[target_feature(enable = $features)]
            pub fn fill(cells: &mut [Cell]) {
                let put = |group: &mut [Cell], thirds: [[u8; 16]; $width]| {
                    for (cell, third) in group.iter_mut().zip(thirds) {
                        cell.put(start_of_third(2), third);
                    }
                };
                let Some((_, last)) = cells.split_last_chunk() else { return };
                let (last, count) = (mended_thirds(last), cells.len());
                for group in cells[..count - 1].as_chunks_mut().0 {
                    let thirds = mended_thirds(group);
                    put(group, thirds);
                }
                put(&mut cells[count - $width..], last);
            }

            #[target_feature(enable = $features)]
            pub fn check(cells: &[Cell]) -> bool {
                let Some((_, last)) = cells.split_last_chunk() else { return cells.is_empty() };
                let mut any = remainders(last);
                for group in cells[..cells.len() - 1].as_chunks().0 {
                    any = $or(any, remainders(group));
                }
                cast::<_, [u128; $width]>(any) == [0; $width]
            }
        }
    };
}

kernel! { singly, "pclmulqdq,ssse3", 1, __m128i,
_mm_shuffle_epi8, _mm_clmulepi64_si128, _mm_xor_si128, _mm_or_si128 }
kernel! { by_pairs, "vpclmulqdq,avx2", 2, __m256i,
_mm256_shuffle_epi8, _mm256_clmulepi64_epi128, _mm256_xor_si256, _mm256_or_si256 }
kernel! { by_fours, "vpclmulqdq,avx512bw", 4, __m512i,
_mm512_shuffle_epi8, _mm512_clmulepi64_epi128, _mm512_xor_si512, _mm512_or_si512 }
