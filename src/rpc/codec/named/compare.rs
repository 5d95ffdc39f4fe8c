//! Whether a value that has been read as another type still has all that was sent.

use std::cell::Cell;
use std::collections::HashMap;

use rmpv::ValueRef;

use super::defaults::{Defaults, Place};
use super::tree::{bytes_of, names_and_values, text_of};
use crate::rpc::codec::Flaw;
use crate::rpc::codec::names::TakenNames;

/// Sets and aliases take second tries, which nesting could multiply. So a comparison has this many
/// steps for each byte of its message.
const STEPS_PER_BYTE: usize = 16;

type Entries<'a> = [(ValueRef<'a>, ValueRef<'a>)];

/// Compares what was `sent` with what the receiver has `kept`, which is its value written again.
pub(super) struct Comparison<'a> {
    defaults: Defaults<'a>,
    names: TakenNames,
    steps_left: Cell<usize>,
}

impl<'a> Comparison<'a> {
    pub fn new(defaults: Defaults<'a>, names: TakenNames, bytes: usize) -> Self {
        Self { defaults, names, steps_left: Cell::new((bytes + 1024) * STEPS_PER_BYTE) }
    }

    /// The names have been compared as the arguments were read.
    pub fn of_arguments(&self, sent: &ValueRef, kept: &ValueRef) -> Result<(), Flaw> {
        let mut kept = names_and_values(kept).as_chunks().0.iter();
        for [name, sent] in names_and_values(sent).as_chunks().0 {
            let name = text_of(name).unwrap_or_default();
            match kept.next() {
                Some([_, kept]) => self.of_values(sent, kept).map_err(|flaw| flaw.within(name))?,
                None if self.defaults.has(Place::Argument, name, sent) => {}
                None => return Err(would_be_lost("argument", name)),
            }
        }
        Ok(())
    }

    pub fn of_values(&self, sent: &ValueRef, kept: &ValueRef) -> Result<(), Flaw> {
        use ValueRef::*;
        self.spend(1)?;
        let is_same = match (sent, kept) {
            (Map(sent), Map(kept)) => return self.of_maps(sent, kept),
            (Array(sent), Array(kept)) => return self.of_lists(sent, kept),
            (Array(list), Binary(bytes)) | (Binary(bytes), Array(list)) => {
                list.iter().map(ValueRef::as_u64).eq(bytes.iter().map(|&byte| Some(byte.into())))
            }
            (Integer(_) | F64(_), F32(_) | F64(_)) if self.defaults.is_from_text() => {
                sent.to_string() == kept.to_string()
            }
            (F32(_) | F64(_), F32(_) | F64(_)) => bits_of(sent) == bits_of(kept),
            // An enum has taken the name by an alias, or by `#[serde(other)]`.
            (String(_), String(_)) if sent != kept => {
                text_of(sent).is_some_and(|name| self.names.has(name))
            }
            _ => sent == kept,
        };
        if is_same { Ok(()) } else { Err(Flaw::mismatch("a value would change, as its type does")) }
    }

    /// A tuple struct can have gained fields with defaults, and a set has its own order.
    fn of_lists(&self, sent: &[ValueRef], kept: &[ValueRef]) -> Result<(), Flaw> {
        if sent.len() > kept.len() {
            return Err(Flaw::mismatch("a list would lose elements"));
        }
        let in_order =
            sent.iter().zip(kept).try_for_each(|(sent, kept)| self.of_values(sent, kept));
        in_order.or_else(|flaw| match (self.sorted(sent), self.sorted(kept)) {
            (Ok(sent), Ok(kept)) if sent == kept => Ok(()),
            _ => Err(flaw),
        })
    }

    fn of_maps(&self, sent: &Entries, kept: &Entries) -> Result<(), Flaw> {
        let mut unmatched = HashMap::new();
        for (key, value) in kept {
            unmatched.insert(self.bytes_of(key)?, value);
        }
        let mut unknown = Vec::new();
        for (key, value) in sent {
            let name = text_of(key);
            match unmatched.remove(&self.bytes_of(key)?) {
                Some(kept) => self
                    .of_values(value, kept)
                    .map_err(|flaw| name.into_iter().fold(flaw, Flaw::within))?,
                None => unknown.push((name, value)),
            }
        }
        for (name, value) in unknown {
            let Some(name) = name else { return Err(Flaw::mismatch("a map would lose an entry")) };
            // A name that the type has taken and has not written is an alias, or a field that it skips.
            let is_kept = || {
                self.names.has(name)
                    && (unmatched.is_empty()
                        || unmatched.values().any(|kept| self.of_values(value, kept).is_ok()))
            };
            self.spend(1)?;
            if !self.defaults.has(Place::Field, name, value) && !is_kept() {
                return Err(would_be_lost("field", name));
            }
        }
        Ok(())
    }

    fn sorted(&self, list: &[ValueRef]) -> Result<Vec<Vec<u8>>, Flaw> {
        let mut all =
            list.iter().map(|value| self.bytes_of(value)).collect::<Result<Vec<_>, _>>()?;
        all.sort_unstable();
        Ok(all)
    }

    fn bytes_of(&self, value: &ValueRef) -> Result<Vec<u8>, Flaw> {
        self.spend(1)?;
        let bytes = bytes_of(value);
        self.spend(bytes.len() / 8)?;
        Ok(bytes)
    }

    fn spend(&self, steps: usize) -> Result<(), Flaw> {
        let left = self.steps_left.get().checked_sub(steps);
        self.steps_left.set(left.unwrap_or(0));
        left.map(drop).ok_or_else(|| Flaw::mismatch("the value is too intricate to compare"))
    }
}

fn bits_of(float: &ValueRef) -> Option<u64> {
    match *float {
        ValueRef::F32(value) => Some(f64::from(value).to_bits()),
        ValueRef::F64(value) => Some(value.to_bits()),
        _ => None,
    }
}

fn would_be_lost(what: &str, name: &str) -> Flaw {
    Flaw::mismatch(format_args!(
        "the receiver has no {what} `{name}`, and its value is not the sender's default"
    ))
}
