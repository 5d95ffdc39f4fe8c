//! The steps that seal and check cells, written once for every kind of vector.
//!
//! Each 64-bit word of a cell is multiplied by its weight times x^64, modulo the polynomial. One
//! Montgomery step then divides the sum by x^64, which leaves the 10-bit remainder.

use crate::wire::cell::HEADER_BYTES;
use crate::wire::cell::crc10::POLYNOMIAL;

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
pub const WEIGHTS: [[u64; 2]; 3] =
    [[power(320), power(384)], [power(192), power(256)], [power(64), power(128)]];

/// The polynomial's inverse modulo x^64, and the polynomial.
pub const REDUCERS: [u64; 2] = {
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

pub const REVERSE: [u8; 16] = [15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0];

/// Moves a low 16-bit number to where a cell's first third has its flow control.
pub const TO_FLOW: [u8; 16] = [1, 0, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2];
/// Moves a remainder from the high word to where a cell's last third has its CRC-10.
pub const TO_TRAILER: [u8; 16] = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 9, 8];

pub const fn start_of_third(index: usize) -> usize {
    HEADER_BYTES + 16 * index
}

/// Makes a module with the same steps for each size of vector, with a cell to each 128 bits of it.
/// The operations have the meanings of x86's, and `Lane` must name a vector of 128 bits.
macro_rules! kernel {
    ($name:ident, $features:literal, $width:literal, $vector:ty,
     $shuffle:ident, $multiply:ident, $xor:ident, $or:ident, $and:ident, $add:ident,
     $shift_up:ident, $shift_down:ident) => {
        pub mod $name {
            use bytemuck::{Zeroable, cast, pod_read_unaligned};

            use super::*;
            use crate::wire::cell::clmul::kernel::*;
            use crate::wire::cell::{Cell, PAYLOAD_BYTES, SEQUENCE_MASK};

            #[inline]
            #[target_feature(enable = $features)]
            pub fn thirds(cells: [&Cell; $width]) -> [$vector; 3] {
                let mut thirds = [[Lane::zeroed(); $width]; 3];
                for index in 0..3 {
                    for lane in 0..$width {
                        thirds[index][lane] =
                            cast::<[u8; 16], _>(cells[lane].field(start_of_third(index)));
                    }
                }
                [cast(thirds[0]), cast(thirds[1]), cast(thirds[2])]
            }

            /// The thirds of cells that have these `payloads`, and are otherwise `blank`.
            #[inline]
            #[target_feature(enable = $features)]
            fn thirds_around(
                payloads: &[[u8; PAYLOAD_BYTES]; $width],
                blank: [$vector; 3],
            ) -> [$vector; 3] {
                let mut loaded = [[Lane::zeroed(); $width]; 3];
                for (index, start) in [0, 10, 24].into_iter().enumerate() {
                    for lane in 0..$width {
                        loaded[index][lane] = pod_read_unaligned(&payloads[lane][start..][..16]);
                    }
                }
                // Six bytes of the body come before the payload, and two after it.
                let first = $or($shift_up::<6>(cast(loaded[0])), blank[0]);
                [first, cast(loaded[1]), $or($shift_down::<2>(cast(loaded[2])), blank[2])]
            }

            /// The remainders in the high words, and zero in the low ones.
            #[inline]
            #[target_feature(enable = $features)]
            fn remainders(thirds: [$vector; 3]) -> $vector {
                let mut sum = Zeroable::zeroed();
                for index in 0..3 {
                    let words = $shuffle(thirds[index], cast([REVERSE; $width]));
                    sum = $xor(sum, $multiply::<0x00>(words, cast([WEIGHTS[index]; $width])));
                    sum = $xor(sum, $multiply::<0x11>(words, cast([WEIGHTS[index]; $width])));
                }
                let quotient = $multiply::<0x00>(sum, cast([REDUCERS; $width]));
                $xor(sum, $multiply::<0x10>(quotient, cast([REDUCERS; $width])))
            }

            #[inline]
            #[target_feature(enable = $features)]
            pub fn put_sealed(
                to: &mut [Cell; $width],
                mut thirds: [$vector; 3],
                headers: [u64; $width],
                numbers: $vector,
            ) {
                let numbers = $and(numbers, cast([SEQUENCE_MASK as u128; $width]));
                thirds[0] = $or(thirds[0], $shuffle(numbers, cast([TO_FLOW; $width])));
                let errors = $shuffle(remainders(thirds), cast([TO_TRAILER; $width]));
                thirds[2] = $xor(thirds[2], errors);
                for lane in 0..$width {
                    to[lane].put(0, headers[lane].to_ne_bytes());
                    for index in 0..3 {
                        let third = cast::<_, [[u8; 16]; $width]>(thirds[index])[lane];
                        to[lane].put(start_of_third(index), third);
                    }
                }
            }

            #[target_feature(enable = $features)]
            pub fn copy_sealed(to: &mut [Cell], from: &[Cell], header: u64, sequence: u16) {
                seal_each(to, from, header, sequence, |cells| thirds(cells.each_ref()));
            }

            #[target_feature(enable = $features)]
            pub fn seal_continued(
                to: &mut [Cell],
                payloads: &[[u8; PAYLOAD_BYTES]],
                blank: &Cell,
                header: u64,
                sequence: u16,
            ) {
                let blank = thirds([blank; $width]);
                seal_each(to, payloads, header, sequence, |group| thirds_around(group, blank));
            }

            // In all of these, cells left over are taken in a last group that overlaps.

            #[inline]
            #[target_feature(enable = $features)]
            fn seal_each<T>(
                to: &mut [Cell],
                from: &[T],
                header: u64,
                sequence: u16,
                thirds_of: impl Fn(&[T; $width]) -> [$vector; 3],
            ) {
                let lanes = const {
                    let (mut lanes, mut lane) = ([0_u128; $width], 0);
                    while lane < $width {
                        lanes[lane] = lane as u128;
                        lane += 1;
                    }
                    lanes
                };
                let (last, mut at) = (from.len() - $width, 0);
                while let (Some(to), Some(from)) =
                    (to[at..].first_chunk_mut::<$width>(), from[at..].first_chunk())
                {
                    let first = cast([sequence.wrapping_add(at as u16); 8 * $width]);
                    put_sealed(to, thirds_of(from), [header; $width], $add(cast(lanes), first));
                    if at == last {
                        return;
                    }
                    at = last.min(at + $width);
                }
            }

            #[target_feature(enable = $features)]
            pub fn reseal(cells: &mut [Cell]) {
                let last_thirds = |group: &[Cell; $width]| {
                    let thirds = thirds(group.each_ref());
                    let errors = $shuffle(remainders(thirds), cast([TO_TRAILER; $width]));
                    cast::<_, [[u8; 16]; $width]>($xor(thirds[2], errors))
                };
                let put = |group: &mut [Cell; $width], thirds: [[u8; 16]; $width]| {
                    for lane in 0..$width {
                        group[lane].put(start_of_third(2), thirds[lane]);
                    }
                };
                let Some(last) = cells.last_chunk().map(last_thirds) else { return };
                let count = cells.len();
                for group in cells[..count - 1].as_chunks_mut().0 {
                    put(group, last_thirds(group));
                }
                cells.last_chunk_mut().into_iter().for_each(|group| put(group, last));
            }

            #[target_feature(enable = $features)]
            pub fn check(cells: &[Cell]) -> bool {
                let Some((_, last)) = cells.split_last_chunk() else { return cells.is_empty() };
                let mut any = remainders(thirds(last.each_ref()));
                for group in cells[..cells.len() - 1].as_chunks().0 {
                    any = $or(any, remainders(thirds(group.each_ref())));
                }
                cast::<_, [u128; $width]>(any) == [0; $width]
            }
        }
    };
}

pub(super) use kernel;
