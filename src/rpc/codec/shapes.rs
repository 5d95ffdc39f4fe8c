//! Finding structs that do not read the fields that they write.
//!
//! Postcard has no field names, so a field that is skipped one way only shifts those after it. Serde
//! tells a serializer of `skip_serializing_if` on a named field, but of no other such skip. So the
//! first value that has a struct of a new shape is decoded by its sender, with the two compared.
//! A skipped variant shifts the numbers of later ones, and is found in the same way.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};

use super::Flaw;

/// The keys of the shapes that have passed, each in one of [`PROBES`] places. A shape that finds no
/// room is only checked again.
static SOUND: [AtomicU64; 4096] = [const { AtomicU64::new(0) }; _];
const PROBES: usize = 16;

/// A struct, a variant's fields or the choice of a variant, as it was written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Shape {
    key: u64,
    name: &'static str,
    variant: u32,
    /// This is [`TAG`] for the choice of a variant.
    fields: usize,
}

pub(super) const TAG: usize = usize::MAX;

impl Shape {
    /// `root` stands for the whole value's type, which tells apart most structs that share a name.
    #[inline(always)]
    pub fn new(root: usize, name: &'static str, variant: u32, fields: usize) -> Self {
        let parts = [root, name.as_ptr().addr(), variant as usize, fields];
        let mix = |key: u64, part| {
            (key.rotate_left(26) ^ part as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15)
        };
        Self { key: parts.into_iter().fold(0, mix) | 1, name, variant, fields }
    }

    #[inline(always)]
    fn places(self) -> impl Iterator<Item = &'static AtomicU64> {
        (0..PROBES).map(move |probe| &SOUND[((self.key >> 52) as usize + probe) % SOUND.len()])
    }

    #[inline]
    pub fn is_sound(self) -> bool {
        self.places().any(|place| place.load(Ordering::Relaxed) == self.key)
    }

    pub fn mark_sound(self) {
        let claim = |place: &AtomicU64| {
            place.compare_exchange(0, self.key, Ordering::Relaxed, Ordering::Relaxed).is_ok()
        };
        _ = self.is_sound() || self.places().any(claim);
    }
}

/// The shapes of one value, in the order in which they begin.
#[derive(Default)]
pub(super) struct Shapes {
    written: RefCell<Vec<Shape>>,
    names: RefCell<HashMap<u64, Vec<&'static str>>>,
    read: Cell<usize>,
    /// The reader has met another struct than was written. Such a type converts by code of its own,
    /// and nothing more can be told of it.
    is_lost: Cell<bool>,
}

impl Shapes {
    pub fn on_written(&self, shape: Shape) {
        self.written.borrow_mut().push(shape);
    }

    pub fn on_field(&self, shape: Shape, field: &'static str) {
        let mut names = self.names.borrow_mut();
        let names = names.entry(shape.key).or_default();
        if names.len() < shape.fields && !names.contains(&field) {
            names.push(field);
        }
    }

    /// What was written of the struct that is now to be read. A variant has no `name`.
    pub fn next(&self, name: Option<&str>) -> Option<Shape> {
        let shape = self.written.borrow().get(self.read.replace(self.read.get() + 1)).copied();
        let shape = shape.filter(|shape| name.is_none_or(|name| name == shape.name));
        self.is_lost.set(self.is_lost.get() || shape.is_none());
        shape.filter(|_| !self.is_lost.get())
    }

    /// Compares `shape` with a reader that knows `known` fields, by these `names` and aliases if it
    /// has any. `read` is how many it took, unless it failed.
    pub fn compare(
        &self,
        shape: Shape,
        (known, names): (usize, &[&str]),
        read: Option<usize>,
    ) -> Result<(), Flaw> {
        let all = self.names.borrow();
        let written = all.get(&shape.key).map_or(&[][..], Vec::as_slice);
        let has_moved = |(index, name)| names.contains(name) && names.get(index) != Some(name);
        let is_shifted = known == shape.fields && written.iter().enumerate().any(has_moved);
        if read.unwrap_or(known) == shape.fields && !is_shifted {
            return Ok(());
        }
        let unwritten = names.iter().filter(|name| !written.contains(name));
        let unread = written.iter().filter(|name| !names.contains(name));
        let odd = Vec::from_iter(unwritten.chain(unread).map(|name| format!("`{name}`")));
        let field = if odd.is_empty() { "a field".into() } else { odd.join(" or ") };
        let what = format!("{field} is skipped one way only, which would shift the other fields");
        Err(Flaw::unsupported(what).within(shape.name))
    }

    /// Compares the next choice of a variant with a reader that knows these `variants` and aliases.
    pub fn compare_variant(&self, name: &str, variants: &[&str]) -> Result<(), Flaw> {
        let Some(shape) = self.next(Some(name)) else { return Ok(()) };
        let all = self.names.borrow();
        let place = |written| variants.iter().position(|known| known == written);
        match all.get(&shape.key).and_then(|names| names.first()) {
            // Aliases can only move a name further back in the list.
            Some(written) if place(written).is_some_and(|at| at < shape.variant as usize) => {
                let what = format!("a skipped variant before `{written}` would shift its number");
                Err(Flaw::unsupported(what).within(name))
            }
            _ => Ok(()),
        }
    }

    /// Judges the value by how its rehearsal went, which is `None` for a panic.
    pub fn conclude(&self, rehearsal: Option<Result<(), Flaw>>) -> Result<(), Flaw> {
        match rehearsal {
            Some(Ok(())) => self.written.borrow().iter().for_each(|shape| shape.mark_sound()),
            Some(Err(flaw)) if flaw.is_unsupported() => return Err(flaw),
            // The receiver may have another type, or will find the same and say so.
            _ => {}
        }
        Ok(())
    }
}
