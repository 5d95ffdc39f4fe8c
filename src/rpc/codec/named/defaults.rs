//! The defaults of a type's fields and arguments.
//!
//! A receiver that lacks a field may drop it only if nothing is lost by that, which is if it holds the
//! sender's own default. So each message ends with a hash of each default that its type has.
//!
//! Serde does not tell defaults. The first time that a field is written, its sender takes it out of
//! the message, reads the rest, and sees what its own type has put in its place.

use std::collections::{BTreeMap, HashSet};
use std::sync::{PoisonError, RwLock};

use rmpv::ValueRef;

use super::Codec;
use super::tree::{bytes_of, names_and_values, parse, text_of};
use crate::rpc::codec::fingerprint::{EMPTY, mix, mix_bytes};
use crate::rpc::codec::shapes::Shape;
use crate::rpc::codec::{Flaw, Message};
use crate::unwind::shielded;

/// Serde has no tuples or arrays with more elements than this, so a longer list can be cut short.
const LONGEST_TUPLE: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Place {
    Field,
    Argument,
}

type Hash = [u8; 4];

/// Stands alone in place of the hashes, if the value has been read from text.
const FROM_TEXT: Hash = *b"text";

/// What has been found out about one type.
#[derive(Default)]
struct Learned {
    /// `None` if there is no default, or the type has several structs that disagree about this name.
    by_name: BTreeMap<(Place, &'static str), Option<Hash>>,
    /// What its messages end with.
    hashes: Vec<Hash>,
}

static TYPES: RwLock<BTreeMap<usize, Learned>> = RwLock::new(BTreeMap::new());

/// The defaults that a message has come with.
pub(super) struct Defaults<'a>(&'a [Hash]);

impl<'a> Defaults<'a> {
    /// The value of a message, and the defaults that follow it.
    pub fn split_off(bytes: &'a [u8]) -> Result<(&'a [u8], Self), Flaw> {
        let split = bytes.split_last().and_then(|(&count, rest)| {
            rest.split_at_checked(rest.len().checked_sub(size_of::<Hash>() * usize::from(count))?)
        });
        let (value, hashes) = split.ok_or_else(|| Flaw::other("the value is cut short"))?;
        Ok((value, Self(hashes.as_chunks().0)))
    }

    /// Whether the value has been read from text, so that its numbers stand for their digits.
    pub fn is_from_text(&self) -> bool {
        self.0 == [FROM_TEXT]
    }

    /// Whether nothing is lost if `value` is dropped.
    pub fn has(&self, place: Place, name: &str, value: &ValueRef) -> bool {
        *value == ValueRef::Nil || self.0.contains(&hash(place, name, value))
    }
}

fn hash(place: Place, name: &str, value: &ValueRef) -> Hash {
    let named = mix_bytes(mix(EMPTY, place as u64), name.as_bytes());
    (mix_bytes(named, &bytes_of(value)) as u32).to_be_bytes()
}

/// Ends `message` with the known defaults of the type `root`, and their count.
pub(super) fn append(root: usize, message: &mut Message) {
    let types = TYPES.read().unwrap_or_else(PoisonError::into_inner);
    let hashes = types.get(&root).map_or(&[][..], |learned| &learned.hashes);
    message.extend(hashes.as_flattened());
    message.extend(&[hashes.len() as u8]);
}

pub(super) fn mark_as_text(message: &mut Message) {
    message.extend(&FROM_TEXT);
    message.extend(&[1]);
}

/// Finds the defaults of `fields`, which the value in `bytes` is the first to have.
#[cold]
pub(super) fn learn(codec: &Codec, root: usize, bytes: &[u8], fields: &[(Shape, &'static str)]) {
    let Ok(mut value) = parse(bytes) else { return };
    let names = HashSet::from_iter(fields.iter().map(|&(_, name)| name));
    thin(&mut value, &names, &mut HashSet::new());
    let rewrite = |value: &ValueRef| shielded(|| (codec.rewrite)(codec, &bytes_of(value)))?.ok();

    let mut found = Vec::new();
    for (index, &name) in codec.arguments.unwrap_or_default().iter().enumerate() {
        let earlier = ValueRef::Array(names_and_values(&value)[..2 * index].to_vec());
        let default = rewrite(&earlier).and_then(|filled| {
            let filled = parse(&filled).ok()?;
            default_of(Place::Argument, name, names_and_values(&filled).get(2 * index + 1)?)
        });
        found.push(((Place::Argument, name), default));
    }
    for name in names {
        let mut without = value.clone();
        let count = take_out(&mut without, name).len();
        if count > 0 {
            let default = rewrite(&without).and_then(|filled| {
                let values = take_out(&mut parse(&filled).ok()?, name);
                let is_same = values.len() == count && values.iter().all(|each| *each == values[0]);
                default_of(Place::Field, name, values.first().filter(|_| is_same)?)
            });
            found.push(((Place::Field, name), default));
        }
    }

    let mut types = TYPES.write().unwrap_or_else(PoisonError::into_inner);
    let learned = types.entry(root).or_default();
    for (key, default) in found {
        let known = learned.by_name.entry(key).or_insert(default);
        known.take_if(|known| Some(*known) != default);
    }
    learned.hashes = learned.by_name.values().flatten().copied().take(u8::MAX.into()).collect();
    fields.iter().for_each(|(shape, _)| shape.mark_sound());
}

/// Nil needs no hash, as it can always be dropped.
fn default_of(place: Place, name: &str, value: &ValueRef) -> Option<Hash> {
    (*value != ValueRef::Nil).then(|| hash(place, name, value))
}

/// Removes the field `name` from every struct in `value`, and returns what it held.
fn take_out<'a>(value: &mut ValueRef<'a>, name: &str) -> Vec<ValueRef<'a>> {
    match value {
        ValueRef::Array(list) => list.iter_mut().flat_map(|each| take_out(each, name)).collect(),
        ValueRef::Map(entries) => {
            let own = entries.extract_if(.., |(key, _)| text_of(key) == Some(name));
            let mut taken = Vec::from_iter(own.map(|(_, held)| held));
            taken.extend(entries.iter_mut().flat_map(|(_, each)| take_out(each, name)));
            taken
        }
        _ => Vec::new(),
    }
}

/// Cuts long collections down to the elements that have a struct with another choice of the fields
/// `names` than has been `seen`, so that trying each field is quick. Returns whether `value` has one.
fn thin(
    value: &mut ValueRef,
    names: &HashSet<&'static str>,
    seen: &mut HashSet<Vec<&'static str>>,
) -> bool {
    let mut has_news = false;
    match value {
        ValueRef::Array(list) => {
            let is_short = list.len() <= LONGEST_TUPLE;
            list.retain_mut(|each| {
                let is_new = thin(each, names, seen);
                has_news |= is_new;
                is_new || is_short
            });
        }
        ValueRef::Map(entries) => {
            let field = |key: &ValueRef| names.get(text_of(key)?).copied();
            has_news = seen.insert(entries.iter().filter_map(|(key, _)| field(key)).collect());
            // No struct has this many fields.
            let is_short = entries.len() <= LONGEST_TUPLE * LONGEST_TUPLE;
            entries.retain_mut(|(_, each)| {
                let is_new = thin(each, names, seen);
                has_news |= is_new;
                is_new || is_short
            });
        }
        _ => {}
    }
    has_news
}
