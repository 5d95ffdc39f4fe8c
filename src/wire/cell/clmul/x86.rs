//! The kernels of x86-64, which take one, two or four cells at once.

use std::arch::is_x86_feature_detected as has;
use std::arch::x86_64::*;

use super::kernel::kernel;

type Lane = __m128i;

/// The most cells that the CPU can take at once, and that `cells` fill. It may be none.
#[inline(always)]
pub fn width_for(cells: usize) -> usize {
    if cells >= 4 && has!("vpclmulqdq") && has!("avx512bw") {
        4
    } else if cells >= 2 && has!("vpclmulqdq") && has!("avx2") {
        2
    } else {
        usize::from(cells >= 1 && has!("pclmulqdq") && has!("ssse3"))
    }
}

kernel! { singly, "pclmulqdq,ssse3", 1, __m128i, _mm_shuffle_epi8, _mm_clmulepi64_si128,
_mm_xor_si128, _mm_or_si128, _mm_and_si128, _mm_add_epi16, _mm_bslli_si128, _mm_bsrli_si128 }
kernel! { by_pairs, "vpclmulqdq,avx2", 2, __m256i, _mm256_shuffle_epi8, _mm256_clmulepi64_epi128,
_mm256_xor_si256, _mm256_or_si256, _mm256_and_si256, _mm256_add_epi16, _mm256_bslli_epi128,
_mm256_bsrli_epi128 }
kernel! { by_fours, "vpclmulqdq,avx512bw", 4, __m512i, _mm512_shuffle_epi8, _mm512_clmulepi64_epi128,
_mm512_xor_si512, _mm512_or_si512, _mm512_and_si512, _mm512_add_epi16, _mm512_bslli_epi128,
_mm512_bsrli_epi128 }
