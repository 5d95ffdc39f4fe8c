//! This rank's part of every region, and the checked execution of accesses to it.

use std::any::{TypeId, type_name};
use std::collections::BTreeMap;
use std::ops::Range;

use bytemuck::{Contiguous, pod_read_unaligned};

use super::element::{Adder, adder};
use super::error::AccessRefusal;
use super::segment::{Process, Segment};
use super::wire::{AccessHeader, Action, CONTIGUOUS, INDEXED, STRIDED};
use crate::RequestId;

/// No honest access reads more than this, and a stride of 0 could ask for any amount.
const MAX_ACCESS_BYTES: usize = 1 << 20;

pub(super) struct Part {
    /// Words of 16 bytes, so that any element type is aligned. A mapped region has none.
    pub words: Vec<u128>,
    /// For a mapped region: this rank's part, and by rank those of the others that it can reach.
    pub segment: Option<Segment>,
    pub neighbours: Vec<Option<Segment>>,
    /// The process that has made the part, if others may share its segments.
    pub shared_by: Option<Process>,
    pub type_id: TypeId,
    /// Stands for the type on the wire.
    pub type_tag: u32,
    pub element_bytes: usize,
    pub length: usize,
    /// How many elements each rank has.
    pub lengths: Vec<usize>,
    pub is_writable: bool,
}

pub(super) fn type_tag<T>() -> u32 {
    RequestId::<()>::named(type_name::<T>()).number() ^ size_of::<T>() as u32
}

impl Part {
    pub fn new<T: 'static>(length: usize, words: Vec<u128>, segment: Option<Segment>) -> Self {
        Self {
            words,
            segment,
            neighbours: Vec::new(),
            shared_by: None,
            type_id: TypeId::of::<T>(),
            type_tag: type_tag::<T>(),
            element_bytes: size_of::<T>(),
            length,
            lengths: Vec::new(),
            is_writable: true,
        }
    }

    /// Whether this process has the segments from a `fork`. The parent and its neighbours go on changing
    /// them, whereas all the child's other memory is as it was at the fork.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.shared_by.is_some_and(|maker| maker != Process::current())
    }

    /// The mapped part of another rank, or with `None` of this one.
    #[inline]
    pub fn segment_of(&self, neighbour: Option<usize>) -> Option<&Segment> {
        neighbour.map_or(self.segment.as_ref(), |rank| self.neighbours.get(rank)?.as_ref())
    }

    /// Copies this rank's elements from `index` on, which must be in range.
    #[inline]
    pub fn read(&self, index: usize, bytes: &mut [u8]) {
        let at = index * self.element_bytes;
        match &self.segment {
            Some(segment) => segment.read(at, bytes),
            None => bytes.copy_from_slice(&self.bytes()[at..][..bytes.len()]),
        }
    }

    /// Copies `bytes` to the offset `at` in this rank's part, if they fit.
    #[inline]
    pub fn write(&mut self, at: usize, bytes: &[u8]) -> Option<()> {
        (self.is_writable && at + bytes.len() <= self.length * self.element_bytes).then(|| {
            match &self.segment {
                Some(segment) => segment.write(at, bytes),
                None => self.bytes_mut()[at..][..bytes.len()].copy_from_slice(bytes),
            }
        })
    }

    /// This rank's part of a region that is not mapped.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        debug_assert!(self.segment.is_none(), "a mapped part is never lent as a slice");
        &bytemuck::cast_slice(&self.words)[..self.length * self.element_bytes]
    }

    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        debug_assert!(self.segment.is_none(), "a mapped part is never lent as a slice");
        &mut bytemuck::cast_slice_mut(&mut self.words)[..self.length * self.element_bytes]
    }

    /// These `bytes`, if a message can land in them without leaving an element half written between
    /// two polls. It lands in multiples of 8 bytes.
    #[inline]
    pub fn landing_place(&mut self, bytes: Range<usize>) -> Option<&mut [u8]> {
        if !fits_word(self.element_bytes) || !self.is_writable {
            None
        } else if self.segment.is_none() {
            self.bytes_mut().get_mut(bytes)
        } else {
            self.segment.as_mut()?.landing_place(bytes)
        }
    }
}

/// Whether no element of this size lies across two words.
#[inline]
fn fits_word(element_bytes: usize) -> bool {
    matches!(element_bytes, 1 | 2 | 4 | 8)
}

/// Changes `target` as `action` does with `operand`. An addition has an [`adder`].
#[inline(always)]
pub(super) fn apply(action: Action, add: Option<Adder>, target: &mut [u8], operand: &[u8]) {
    let mut bitwise =
        |op: fn(u8, u8) -> u8| target.iter_mut().zip(operand).for_each(|(a, &b)| *a = op(*a, b));
    match action {
        Action::Ping | Action::Get | Action::Signal => {}
        Action::FetchAnd => bitwise(|a, b| a & b),
        Action::FetchOr => bitwise(|a, b| a | b),
        Action::FetchXor => bitwise(|a, b| a ^ b),
        Action::Put | Action::Store | Action::Swap => target.copy_from_slice(operand),
        Action::Add | Action::FetchAdd => add.into_iter().for_each(|add| add(target, operand)),
        Action::CompareAndSwap => {
            if let Some(new) = operand.strip_prefix(&*target) {
                target.copy_from_slice(new);
            }
        }
    }
}

#[derive(Default)]
pub(super) struct Heap {
    pub parts: BTreeMap<u32, Part>,
    /// Region numbers start at 1 and are never reused, so a stale pointer finds nothing.
    last_region: u32,
    /// Bytes stored here that no `store_sync` has counted yet.
    pub stored_bytes: usize,
}

impl Heap {
    pub fn next_region(&mut self) -> Option<u32> {
        self.last_region = self.last_region.checked_add(1)?;
        Some(self.last_region)
    }

    /// Unmaps the parts of a rank that has gone. Accesses to them then go by message, and fail. Otherwise
    /// a loop on a word that the rank was to change would never end.
    pub fn unmap(&mut self, rank: usize) {
        let segments = self.parts.values_mut().filter_map(|part| part.neighbours.get_mut(rank));
        segments.for_each(|segment| *segment = None);
    }

    /// Where the values of a valid bulk put go.
    #[inline]
    pub fn place_of(&mut self, header: &AccessHeader) -> Option<&mut [u8]> {
        let is_put = header.action == Action::Put as u8 || header.action == Action::Store as u8;
        if !is_put || header.selection != CONTIGUOUS || header.count <= 1 {
            return None;
        }
        let part =
            self.parts.get_mut(&header.region).filter(|it| it.type_tag == header.type_tag)?;
        let start = usize::try_from(header.index).ok()?.checked_mul(part.element_bytes)?;
        let length = (header.count as usize).checked_mul(part.element_bytes)?;
        part.landing_place(start..start.checked_add(length)?)
    }

    /// Finishes a put of which `bytes` have landed in its [place](Self::place_of).
    pub fn on_landed(&mut self, header: &AccessHeader, bytes: usize) -> Result<(), AccessRefusal> {
        if self.place_of(header).is_none_or(|place| place.len() != bytes) {
            return Err(AccessRefusal::WrongType);
        }
        self.count_stored(header, bytes);
        Ok(())
    }

    #[inline]
    fn count_stored(&mut self, header: &AccessHeader, bytes: usize) {
        if header.action == Action::Store as u8 {
            self.stored_bytes = self.stored_bytes.saturating_add(bytes);
        }
    }

    /// Carries out an access, or none of it. What it reads is appended to `output`. It is to this
    /// rank's part, or to the mapped one of a `neighbour`.
    #[inline]
    pub fn execute(
        &mut self,
        neighbour: Option<usize>,
        header: &AccessHeader,
        body: &[u8],
        output: &mut Vec<u8>,
    ) -> Result<(), AccessRefusal> {
        let action = Action::from_integer(header.action)
            .filter(|&it| it != Action::Signal)
            .ok_or(AccessRefusal::WrongType)?;
        if action == Action::Ping {
            return Ok(());
        }
        let part = self.parts.get_mut(&header.region).ok_or(AccessRefusal::Freed)?;
        let size = part.element_bytes;
        let count = header.count as usize;
        let (selection, values) = Selection::read(header, body).ok_or(AccessRefusal::OutOfRange)?;
        let operands = match action {
            Action::Get => 0,
            Action::CompareAndSwap => 2,
            _ => 1,
        };
        let add = adder(header.number, size);
        let cannot_add = add.is_none() && matches!(action, Action::Add | Action::FetchAdd);
        if part.type_tag != header.type_tag || values.len() != operands * count * size || cannot_add
        {
            return Err(AccessRefusal::WrongType);
        }
        let length = neighbour.map_or(part.length, |rank| part.lengths[rank]);
        let mut is_inside =
            count * size <= MAX_ACCESS_BYTES && (part.is_writable || action == Action::Get);
        if is_inside {
            selection.for_each_run(|run| is_inside &= run.end <= length);
        }
        if !is_inside {
            return Err(AccessRefusal::OutOfRange);
        }

        let mut values = values;
        let fetches = !matches!(action, Action::Put | Action::Store | Action::Add);
        let mut next_operand = |elements: usize| {
            values.split_off(..operands * elements * size).expect("they were counted")
        };
        match (part.segment_of(neighbour), action) {
            (None, _) => selection.for_each_run(|run| {
                let target = &mut part.bytes_mut()[run.start * size..run.end * size];
                if fetches {
                    output.extend_from_slice(target);
                }
                apply(action, add, target, next_operand(run.len()));
            }),
            (Some(segment), Action::Get) => selection.for_each_run(|run| {
                let end = output.len();
                output.resize(end + run.len() * size, 0);
                segment.read(run.start * size, &mut output[end..]);
            }),
            (Some(segment), Action::Put | Action::Store) => selection
                .for_each_run(|run| segment.write(run.start * size, next_operand(run.len()))),
            (Some(_), _) if !fits_word(size) => return Err(AccessRefusal::NotAtomic),
            (Some(segment), _) => selection.for_each_run(|run| {
                for index in run {
                    let operand = next_operand(1);
                    let old =
                        segment.update(index * size, size, |it| apply(action, add, it, operand));
                    output.extend_from_slice(&old[..if fetches { size } else { 0 }]);
                }
            }),
        }
        debug_assert!(values.is_empty(), "every operand has been used");
        self.count_stored(header, count * size);
        Ok(())
    }
}

/// The elements that an access names.
#[derive(Clone, Copy)]
enum Selection<'a> {
    Contiguous { start: usize, count: usize },
    Strided { start: usize, blocks: usize, block: usize, step: usize },
    Indexed { start: usize, offsets: &'a [[u8; 8]] },
}

#[inline]
fn word(bytes: &[u8]) -> usize {
    usize::try_from(pod_read_unaligned::<u64>(bytes)).unwrap_or(usize::MAX)
}

impl<'a> Selection<'a> {
    /// The selection, and the values after it.
    #[inline]
    fn read(header: &AccessHeader, body: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let start = usize::try_from(header.index).ok()?;
        let count = header.count as usize;
        match header.selection {
            CONTIGUOUS => Some((Self::Contiguous { start, count }, body)),
            STRIDED => {
                let (words, values) = body.split_at_checked(16)?;
                let block = word(&words[..8]);
                let step = word(&words[8..]);
                (count.checked_rem(block)? == 0)
                    .then(|| (Self::Strided { start, blocks: count / block, block, step }, values))
            }
            INDEXED => {
                let (offsets, values) = body.split_at_checked(count.checked_mul(8)?)?;
                Some((Self::Indexed { start, offsets: offsets.as_chunks().0 }, values))
            }
            _ => None,
        }
    }

    /// Visits each run of consecutive elements. Sums saturate, which puts them out of range.
    #[inline]
    fn for_each_run(self, mut visit: impl FnMut(Range<usize>)) {
        let mut run = |start: usize, offset: usize, length| {
            let start = start.saturating_add(offset);
            visit(start..start.saturating_add(length));
        };
        match self {
            Self::Contiguous { start, count } => run(start, 0, count),
            Self::Strided { start, blocks, block, step } => {
                (0..blocks).for_each(|index| run(start, index.saturating_mul(step), block))
            }
            Self::Indexed { start, offsets } => {
                offsets.iter().for_each(|offset| run(start, word(offset), 1))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Callers check first, so only a broken or hostile one meets the owner's own checks.
    #[test]
    fn the_owner_refuses_any_bad_access_and_changes_nothing() {
        let mut rng = fastrand::Rng::with_seed(1);
        let part = Part { type_tag: 1, ..Part::new::<u64>(15, vec![0; 8], None) };
        let mut heap = Heap { parts: [(1, part)].into(), ..Heap::default() };
        let mut outcomes = [0; 4];
        for _ in 0..200_000 {
            let mut word = || if rng.u8(..8) == 0 { rng.u64(..) } else { rng.u64(..12) };
            let body: Vec<_> = (0..word() % 7).map(|_| word()).collect();
            let mut header = AccessHeader {
                action: word() as u8,
                selection: (word() % 4) as u8,
                number: word() as u8,
                wants_reply: 0,
                region: 1,
                type_tag: 1,
                count: word() as u32 / 3,
                index: word(),
            };
            header.region += u32::from(word() == 0);
            header.type_tag += u32::from(word() == 0);
            let before = heap.parts[&1].words.clone();
            let outcome = heap.execute(None, &header, bytemuck::cast_slice(&body), &mut Vec::new());
            assert!(outcome.is_ok() || heap.parts[&1].words == before);
            assert!(
                outcome.is_err()
                    || header.action == 0
                    || (header.region, header.type_tag) == (1, 1)
            );
            assert_eq!(heap.parts[&1].words[7] >> 64, 0, "nothing is written past the end");
            outcomes[outcome.err().map_or(3, |refusal| refusal as usize)] += 1;
        }
        assert!(outcomes.iter().all(|&count| count > 1000), "{outcomes:?}");
    }
}
