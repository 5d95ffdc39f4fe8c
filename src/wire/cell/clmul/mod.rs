//! The CRC-10 remainder by carry-less multiplication, with the best kernel that the CPU has.
#![allow(unsafe_code)]

#[cfg_attr(target_arch = "aarch64", path = "arm.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86.rs")]
mod cpu;
mod kernel;

use super::{Body, Cell, HeaderBytes, PAYLOAD_BYTES, header_word};

/// How many cells are taken at once. A value shows that the CPU can.
#[derive(Clone, Copy, Debug)]
pub(super) struct Width(usize);

/// Calls a function of the kernel for a [`Width`].
macro_rules! call {
    ($width:expr, $function:ident $arguments:tt) => {
        // SAFETY: `best_for` has found the features of this width.
        unsafe {
            match $width.0 {
                #[cfg(target_arch = "x86_64")]
                4 => cpu::by_fours::$function $arguments,
                #[cfg(target_arch = "x86_64")]
                2 => cpu::by_pairs::$function $arguments,
                _ => cpu::singly::$function $arguments,
            }
        }
    };
}

/// There must be enough cells for the width in each of these.
impl Width {
    /// The widest that the CPU has and that `cells` fill, if it has any.
    #[inline(always)]
    pub fn best_for(cells: usize) -> Option<Self> {
        Some(Self(cpu::width_for(cells))).filter(|width| width.0 > 0)
    }

    /// As [`super::copy_sealed`].
    #[inline(always)]
    pub fn copy_sealed(self, to: &mut [Cell], from: &[Cell], header: HeaderBytes, sequence: u16) {
        let header = header_word(header).to_be();
        call!(self, copy_sealed(to, from, header, sequence))
    }

    /// As [`super::seal_continued`], for cells like `blank`.
    #[inline(always)]
    pub fn seal_continued(
        self,
        to: &mut [Cell],
        payloads: &[[u8; PAYLOAD_BYTES]],
        blank: &Cell,
        header: HeaderBytes,
        sequence: u16,
    ) {
        let header = header_word(header).to_be();
        call!(self, seal_continued(to, payloads, blank, header, sequence))
    }

    /// As [`super::seal_bodies`].
    #[inline(always)]
    pub fn seal_bodies(
        self,
        to: &mut [Cell],
        bodies: &[Body],
        lengths: &[u8],
        header: HeaderBytes,
    ) {
        let header = header_word(header).to_be();
        call!(self, seal_bodies(to, bodies, lengths, header))
    }

    /// As [`super::open_bodies`].
    #[inline(always)]
    pub fn open_bodies(self, cells: &[Cell], bodies: &mut [Body], lengths: &mut [u8]) -> bool {
        call!(self, open_bodies(cells, bodies, lengths))
    }

    /// Whether each cell's CRC-10 is right.
    #[inline(always)]
    pub fn check(self, cells: &[Cell]) -> bool {
        call!(self, check(cells))
    }
}

/// As [`super::seal_pair`], or returns false if the CPU cannot take two cells at once.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub(super) fn seal_pair(
    to: &mut [Cell; 2],
    from: [&Cell; 2],
    headers: [HeaderBytes; 2],
    second: u16,
) -> bool {
    #[target_feature(enable = "vpclmulqdq,avx2")]
    fn seal(to: &mut [Cell; 2], from: [&Cell; 2], headers: [u64; 2], second: u16) {
        let numbers = bytemuck::cast([0, u128::from(second)]);
        cpu::by_pairs::put_sealed(to, cpu::by_pairs::thirds(from), headers, numbers);
    }
    let can = Width::best_for(2).is_some_and(|width| width.0 == 2);
    if can {
        // SAFETY: `best_for` has found both features.
        unsafe { seal(to, from, headers.map(|header| header_word(header).to_be()), second) };
    }
    can
}
