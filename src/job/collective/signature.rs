//! What ranks must agree on in a collective, and the header that carries it in every message.

use std::any::type_name;

use bytemuck::{Pod, Zeroable};

use super::operation::Operation;
use crate::job::element::{name_of, tag_of};

macro_rules! kinds {
    ($($kind:ident $name:literal,)*) => {
        #[derive(Clone, Copy, PartialEq, Eq)]
        pub(in crate::job) enum Kind { $($kind),* }
        const KINDS: &[(Kind, &str)] = &[$((Kind::$kind, $name)),*];
    };
}

kinds! {
    Barrier "barrier",
    Broadcast "broadcast",
    Reduce "reduce",
    AllReduce "all_reduce",
    ReduceScatter "reduce_scatter",
    Scan "scan",
    ExclusiveScan "exclusive_scan",
    Gather "gather",
    GatherInto "gather_into",
    Scatter "scatter",
    ScatterInto "scatter_into",
    AllGather "all_gather",
    AllGatherParts "all_gather_parts",
    AllGatherPartsInto "all_gather_parts_into",
    AllToAll "all_to_all",
    AllToAllInto "all_to_all_into",
    Split "split",
    Quiesce "quiesce or finish",
    Join "join",
}

impl Kind {
    pub fn name(self) -> &'static str {
        KINDS[self as usize].1
    }

    fn has_root(self) -> bool {
        use Kind::*;
        matches!(self, Broadcast | Reduce | Gather | GatherInto | Scatter | ScatterInto)
    }

    /// Whether each rank's result rests on data from all. That data then shows that they agree.
    pub fn hears_from_all(self) -> bool {
        !(self.has_root() || matches!(self, Self::Barrier | Self::Scan | Self::ExclusiveScan))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::job) struct Signature {
    pub kind: Kind,
    /// The root. A collective that is given its parts' lengths has no root, and keeps their hash here.
    root: u32,
    element: u32,
    count: u64,
    operation: Operation,
    /// Only a rank's own signature has this.
    element_name: Option<&'static str>,
    /// `element` holds a layer's terms. Only a rank's own signature says so.
    is_untyped: bool,
}

impl Signature {
    #[inline]
    pub fn new<T>(kind: Kind, root: usize, count: usize) -> Self {
        let root = root.try_into().unwrap_or(u32::MAX);
        let element_name = Some(type_name::<T>());
        Self {
            kind,
            root,
            element: tag_of::<T>(),
            count: count as u64,
            operation: Operation::UNKNOWN,
            element_name,
            is_untyped: false,
        }
    }

    /// For a collective on so many `bytes`, whose meaning a layer sums up in `terms`.
    #[inline]
    pub fn untyped(kind: Kind, root: usize, bytes: usize, terms: u32) -> Self {
        Self { element: terms, is_untyped: true, ..Self::new::<u8>(kind, root, bytes) }
    }

    /// For a collective over parts of these lengths.
    pub fn with_parts<T>(kind: Kind, total: usize, counts: &[usize]) -> Self {
        let mix = |hash: u64, &count: &usize| fastrand::Rng::with_seed(hash ^ count as u64).u64(..);
        Self::new::<T>(kind, counts.iter().fold(1, mix) as u32 as usize, total)
    }

    /// For a reduction that combines values with `op`.
    #[inline]
    pub fn reducing<T: Pod>(self, op: &impl Fn(T, T) -> T) -> Self {
        Self { operation: Operation::of(op), ..self }
    }

    #[inline]
    pub fn agrees_with(&self, other: &Self) -> bool {
        self.kind == other.kind
            && self.root == other.root
            && self.element == other.element
            && self.count == other.count
            && (self.operation == other.operation
                || self.operation == Operation::UNKNOWN
                || other.operation == Operation::UNKNOWN)
    }

    /// Takes on another rank's operation if this one's is unknown. Later messages then pass it on, so two
    /// ranks that differ are found out even if they hear of each other only through such ranks.
    #[inline]
    pub fn learn_from(&mut self, other: &Self) {
        if self.operation == Operation::UNKNOWN {
            self.operation = other.operation;
        }
    }

    /// Says how `theirs` differs from this.
    #[cold]
    pub fn contrast(&self, [our_rank, their_rank]: [usize; 2], theirs: &Self) -> String {
        if self.is_untyped {
            let difference = if self.kind != theirs.kind {
                "called different collectives"
            } else if self.root != theirs.root {
                "given different roots"
            } else if self.count != theirs.count {
                "given different sizes"
            } else {
                "called different collectives, or given different types, operations or sizes"
            };
            return format!("ranks {our_rank} and {their_rank} have {difference}");
        }
        if let (Some(our_name), Some(their_name)) = (self.operation.name(), theirs.operation.name())
            && self.agrees_with(&Self { operation: Operation::UNKNOWN, ..*theirs })
        {
            // Either rank may have learnt its operation from a third, so neither is named.
            let call = self.describe();
            return format!("{call} was called with op::{our_name} and with op::{their_name}");
        }
        let element_name = self.element_name.filter(|_| self.element == theirs.element);
        let [ours, theirs] = [*self, Self { element_name, ..*theirs }].map(Self::describe);
        let theirs = if ours == theirs { "it with parts of other lengths".into() } else { theirs };
        format!("rank {our_rank} called {ours}, and rank {their_rank} called {theirs}")
    }

    fn describe(self) -> String {
        let element = self.element_name.unwrap_or_else(|| name_of(self.element));
        let values = match self.kind {
            Kind::Barrier | Kind::Split | Kind::Quiesce => return self.kind.name().into(),
            _ if self.count == 0 => element.into(),
            _ => format!("{} x {element}", self.count),
        };
        let root = self.kind.has_root().then(|| format!("root {}, ", self.root));
        format!("{} ({}{values})", self.kind.name(), root.unwrap_or_default())
    }
}

/// What starts every message of a collective. It leaves room in one cell for 12 bytes of data.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub(in crate::job) struct Header {
    pub team: u64,
    count: u64,
    root: u32,
    element: u32,
    /// The low bits of the collective's number. No rank is more than one ahead of another.
    pub number: u8,
    flags: u8,
    kind: u8,
    operation: Operation,
}

pub(super) const HEADER_BYTES: usize = size_of::<Header>();
/// A transfer's offer follows, and not the block itself.
pub(super) const IS_OFFER: u8 = 1;
/// The piece is also its sender's round of the agreement, which saves a message.
pub(super) const AGREES: u8 = 2;

impl Header {
    #[inline]
    pub fn new(team: u64, number: u64, signature: &Signature, flags: u8) -> Self {
        let Signature { kind, root, element, count, operation, .. } = *signature;
        Self {
            team,
            count,
            root,
            element,
            number: number as u8,
            flags,
            kind: kind as u8,
            operation,
        }
    }

    #[inline]
    pub fn of(message: &[u8]) -> Option<Self> {
        message.get(..HEADER_BYTES).map(bytemuck::pod_read_unaligned)
    }

    #[inline]
    pub fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    #[inline]
    pub fn signature(&self) -> Option<Signature> {
        let Self { root, element, count, operation, .. } = *self;
        let &(kind, _) = KINDS.get(usize::from(self.kind))?;
        Some(Signature {
            kind,
            root,
            element,
            count,
            operation,
            element_name: None,
            is_untyped: false,
        })
    }
}
