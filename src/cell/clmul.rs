//! The CRC-10 remainder by carry-less multiplication, on x86-64.
//!
//! Each 64-bit word of a cell is multiplied by its weight times x^64, modulo the polynomial. One
//! Montgomery step then divides the sum by x^64, which leaves the 10-bit remainder.
#![allow(unsafe_code)]

use std::arch::x86_64::*;

use bytemuck::{cast, pod_read_unaligned};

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

/// Writes each cell's remainder to `remainders`, or returns false if the CPU cannot.
#[inline]
pub(super) fn remainders(cells: &[Cell], remainders: &mut [u16]) -> bool {
    if cells.len() > 1 && is_x86_feature_detected!("vpclmulqdq") && is_x86_feature_detected!("avx2")
    {
        // SAFETY: the CPU has both features, and the first implies `pclmulqdq`.
        unsafe { by_pairs(cells, remainders) };
    } else if is_x86_feature_detected!("pclmulqdq") && is_x86_feature_detected!("ssse3") {
        // SAFETY: the CPU has both features.
        unsafe { singly(cells, remainders) };
    } else {
        return false;
    }
    true
}

#[inline]
fn third(cell: &Cell, index: usize) -> __m128i {
    pod_read_unaligned(&cell.0[HEADER_BYTES + 16 * index..][..16])
}

#[inline]
#[target_feature(enable = "pclmulqdq,ssse3")]
fn singly(cells: &[Cell], remainders: &mut [u16]) {
    for (cell, remainder) in cells.iter().zip(remainders) {
        let mut sum = _mm_setzero_si128();
        for (index, weights) in WEIGHTS.into_iter().enumerate() {
            let words = _mm_shuffle_epi8(third(cell, index), cast(REVERSE));
            sum = _mm_xor_si128(sum, _mm_clmulepi64_si128::<0x00>(words, cast(weights)));
            sum = _mm_xor_si128(sum, _mm_clmulepi64_si128::<0x11>(words, cast(weights)));
        }
        let quotient = _mm_clmulepi64_si128::<0x00>(sum, cast(REDUCERS));
        let reduced = _mm_xor_si128(sum, _mm_clmulepi64_si128::<0x10>(quotient, cast(REDUCERS)));
        *remainder = _mm_extract_epi16::<4>(reduced) as u16;
    }
}

#[target_feature(enable = "vpclmulqdq,avx2")]
fn by_pairs(cells: &[Cell], remainders: &mut [u16]) {
    let (pairs, odd) = cells.as_chunks();
    let (paired, last) = remainders.split_at_mut(2 * pairs.len());
    for ([first, second], pair) in pairs.iter().zip(paired.as_chunks_mut::<2>().0) {
        let mut sum = _mm256_setzero_si256();
        for (index, weights) in WEIGHTS.into_iter().enumerate() {
            let bytes = _mm256_set_m128i(third(second, index), third(first, index));
            let words = _mm256_shuffle_epi8(bytes, cast([REVERSE; 2]));
            sum =
                _mm256_xor_si256(sum, _mm256_clmulepi64_epi128::<0x00>(words, cast([weights; 2])));
            sum =
                _mm256_xor_si256(sum, _mm256_clmulepi64_epi128::<0x11>(words, cast([weights; 2])));
        }
        let quotient = _mm256_clmulepi64_epi128::<0x00>(sum, cast([REDUCERS; 2]));
        let reduced =
            _mm256_xor_si256(sum, _mm256_clmulepi64_epi128::<0x10>(quotient, cast([REDUCERS; 2])));
        *pair =
            [_mm256_extract_epi16::<4>(reduced) as u16, _mm256_extract_epi16::<12>(reduced) as u16];
    }
    singly(odd, last);
}
