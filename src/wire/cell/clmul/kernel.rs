//! The steps that seal and check cells, written once for every kind of vector.
//!
//! Each 64-bit word of a cell is multiplied by its weight times x^64, modulo the polynomial. One
//! Montgomery step then divides the sum by x^64, which leaves the 10-bit remainder.

use crate::wire::cell::HEADER_BYTES;
use crate::wire::cell::crc10::POLYNOMIAL;

/// x^`exponent` modulo the polynomial.
const fn power(exponent: u32) -> u64 {
    let mut value = 1;
    let mut step = 0;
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
    let mut inverse = 0;
    let mut rest = 1_u64;
    let mut bit = 0;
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
            use crate::wire::cell::{Body, Cell, PAYLOAD_BYTES, SEQUENCE_MASK};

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
                // Six bytes of the body come before the payload, and two after it.
                let [first, second, third] = load(payloads, [0, 10, 24]);
                [
                    $or($shift_up::<6>(first), blank[0]),
                    second,
                    $or($shift_down::<2>(third), blank[2]),
                ]
            }

            /// The 16 bytes from each of `starts`, with a lane for each row.
            #[inline]
            #[target_feature(enable = $features)]
            fn load<const N: usize>(rows: &[[u8; N]; $width], starts: [usize; 3]) -> [$vector; 3] {
                let mut loaded = [[Lane::zeroed(); $width]; 3];
                for (index, start) in starts.into_iter().enumerate() {
                    for lane in 0..$width {
                        loaded[index][lane] = pod_read_unaligned(&rows[lane][start..][..16]);
                    }
                }
                [cast(loaded[0]), cast(loaded[1]), cast(loaded[2])]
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
            pub fn seal_bodies(to: &mut [Cell], bodies: &[Body], lengths: &[u8], header: u64) {
                // Takes each lane's own byte to its length indicator, and clears the rest.
                let to_trailer = const {
                    let (mut lanes, mut lane) = ([[0x80_u8; 16]; $width], 0);
                    while lane < $width {
                        lanes[lane][14] = lane as u8;
                        lane += 1;
                    }
                    lanes
                };
                let (last, mut at) = (bodies.len() - $width, 0);
                while let (Some(to), Some(bodies), Some(lengths)) = (
                    to[at..].first_chunk_mut::<$width>(),
                    bodies[at..].first_chunk::<$width>(),
                    lengths[at..].first_chunk::<$width>(),
                ) {
                    let mut word = [0; 4];
                    word[..$width].copy_from_slice(lengths);
                    let lengths = cast([u32::from_le_bytes(word) << 2; 4 * $width]);
                    let [first, second, third] = load(bodies, [0, 16, 30]);
                    let third = $or($shift_down::<2>(third), $shuffle(lengths, cast(to_trailer)));
                    put_sealed(to, [first, second, third], [header; $width], Zeroable::zeroed());
                    if at == last {
                        return;
                    }
                    at = last.min(at + $width);
                }
            }

            /// The copies cost next to nothing here, as they overlap the multiplications.
            #[target_feature(enable = $features)]
            pub fn open_bodies(cells: &[Cell], bodies: &mut [Body], lengths: &mut [u8]) -> bool {
                let (last, mut at) = (cells.len() - $width, 0);
                let mut any = Zeroable::zeroed();
                while let (Some(cells), Some(bodies), Some(lengths)) = (
                    cells[at..].first_chunk::<$width>(),
                    bodies[at..].first_chunk_mut::<$width>(),
                    lengths[at..].first_chunk_mut::<$width>(),
                ) {
                    any = $or(any, remainders(thirds(cells.each_ref())));
                    for lane in 0..$width {
                        bodies[lane] = cells[lane].body();
                        lengths[lane] = cells[lane].length_indicator();
                    }
                    if at == last {
                        return cast::<_, [u128; $width]>(any) == [0; $width];
                    }
                    at = last.min(at + $width);
                }
                false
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
