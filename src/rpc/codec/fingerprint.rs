//! A hash of a value's form: the kind of each part, and the names of fields and variants.
//!
//! The sender takes it as it writes the value. The receiver takes it again from the value that it has
//! read, so the two agree only if both types have made the same of the bytes. Numbers and text are
//! left out, and so a simple type's fingerprint is a constant that the compiler works out.
//!
//! The names of types and the widths of integers above 8 bits are left out too, as postcard's bytes
//! mean the same whatever those are. `docs/wire-format.md` has the rules.

use std::cell::Cell;

/// What a fingerprint is made of, besides names and the numbers of variants.
#[derive(Clone, Copy)]
pub(super) enum Part {
    Bool = 1,
    U8,
    I8,
    Unsigned,
    Signed,
    F32,
    F64,
    Char,
    Text,
    None,
    Some,
    Unit,
    Variant,
    Tuple,
    Struct,
    End,
    List,
    Map,
}

/// The fingerprint of nothing, with which each element of a collection starts too.
pub(super) const EMPTY: u64 = 0x243F_6A88_85A3_08D3;

#[inline(always)]
pub(super) const fn mix(hash: u64, word: u64) -> u64 {
    let product = (hash ^ word) as u128 * 0x9E37_79B9_7F4A_7C15;
    (product >> 64) as u64 ^ product as u64
}

/// Mixes in the length of `bytes`, and then each eight of them.
#[inline(always)]
pub(super) const fn mix_bytes(hash: u64, mut bytes: &[u8]) -> u64 {
    let mut hash = mix(hash, bytes.len() as u64);
    while let Some((word, rest)) = bytes.split_first_chunk() {
        hash = mix(hash, u64::from_le_bytes(*word));
        bytes = rest;
    }
    let mut last = [0; 8];
    last.split_at_mut(bytes.len()).0.copy_from_slice(bytes);
    mix(hash, u64::from_le_bytes(last))
}

/// The fingerprint of what has been written so far.
pub(super) struct Fingerprint(Cell<u64>);

/// A list or a map that is being written. Its elements count by their sum, as a `HashMap` has another
/// order at the receiver.
pub(super) struct Elements {
    before: u64,
    sum: u64,
}

impl Fingerprint {
    #[inline(always)]
    pub fn new(seed: u64) -> Self {
        Self(seed.into())
    }

    #[inline(always)]
    pub fn get(&self) -> u64 {
        self.0.get()
    }

    #[inline(always)]
    pub fn add(&self, part: Part) {
        self.0.set(mix(self.get(), part as u64));
    }

    #[inline(always)]
    pub fn add_name(&self, name: &str) {
        self.0.set(mix(self.get(), mix_bytes(EMPTY, name.as_bytes())));
    }

    #[inline(always)]
    pub fn add_variant(&self, index: u32, name: &str) {
        self.add(Part::Variant);
        self.0.set(mix(self.get(), index.into()));
        self.add_name(name);
    }

    /// A block counts as the list of its bytes, as serde may write a type either way.
    #[inline(always)]
    pub fn add_block(&self, length: usize) {
        let mut bytes = self.begin(Part::List);
        bytes.sum = mix(EMPTY, Part::U8 as u64).wrapping_mul(length as u64);
        self.end(bytes);
    }

    #[inline(always)]
    pub fn begin(&self, collection: Part) -> Elements {
        self.add(collection);
        Elements { before: self.get(), sum: 0 }
    }

    #[inline(always)]
    pub fn begin_element(&self) {
        self.0.set(EMPTY);
    }

    #[inline(always)]
    pub fn end_element(&self, elements: &mut Elements) {
        elements.sum = elements.sum.wrapping_add(self.get());
    }

    #[inline(always)]
    pub fn end(&self, elements: Elements) {
        self.0.set(mix(elements.before, elements.sum));
    }
}
