//! One send or receive, and the label of its message.

use amcell::transfer::{self, Message, Pattern};
use bytemuck::{Pod, Zeroable};

use super::abi::{COMPLETION, ETRUNC, MSG, REMOTE_CQ_DATA, TAGGED};
use super::queue::Entry;

/// What the program asks for. Its `flags` are libfabric's, and have either `MSG` or `TAGGED`.
#[derive(Default)]
#[repr(C)]
pub struct Request {
    pub bytes: *mut u8,
    pub length: usize,
    pub address: u64,
    pub tag: u64,
    pub ignored: u64,
    pub data: u64,
    pub flags: u64,
    pub context: usize,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub struct Label {
    tag: u64,
    data: u64,
    /// `MSG` or `TAGGED`, and perhaps `REMOTE_CQ_DATA`.
    flags: u32,
}

impl transfer::Label for Label {
    #[inline]
    fn group(&self) -> u64 {
        u64::from(self.flags) & (MSG | TAGGED)
    }

    #[inline]
    fn tag(&self) -> u64 {
        self.tag
    }
}

impl Request {
    #[inline]
    pub fn label(&self) -> Label {
        let data = if self.flags & REMOTE_CQ_DATA == 0 { 0 } else { self.data };
        Label { tag: self.tag, data, flags: (self.flags & (MSG | TAGGED | REMOTE_CQ_DATA)) as u32 }
    }

    #[inline]
    pub fn pattern(&self, sender: Option<usize>) -> Pattern {
        Pattern { group: self.flags & (MSG | TAGGED), sender, tag: self.tag, ignored: self.ignored }
    }

    /// The operation, whose `direction` is `SEND` or `RECV`.
    #[inline]
    pub fn operation(&self, direction: u64) -> Operation {
        let flags = direction | self.flags & (MSG | TAGGED);
        Operation {
            memory: Memory::Lent(self.bytes, self.length),
            entry: Entry { context: self.context, flags, ..Entry::default() },
            report: if self.flags & COMPLETION == 0 { Report::Failure } else { Report::Always },
            contact: None,
        }
    }
}

pub enum Memory {
    Lent(*mut u8, usize),
    /// A send's bytes, once the program has its own memory back.
    Copied(Box<[u8]>),
}

/// When an operation's end makes an entry.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Report {
    Always,
    Failure,
    /// The program takes it for done already.
    Never,
}

pub struct Operation {
    pub memory: Memory,
    pub entry: Entry,
    pub report: Report,
    /// The other end, once it is known.
    pub contact: Option<usize>,
}

// SAFETY: the program leaves the memory alone until the operation has completed.
unsafe impl Send for Operation {}

// SAFETY: as above, and a box's bytes stay in place.
unsafe impl transfer::Buffer for Operation {
    #[inline]
    fn bytes(&mut self) -> &[u8] {
        match self.memory {
            Memory::Lent(_, 0) => &[],
            // SAFETY: the program has lent them.
            Memory::Lent(start, length) => unsafe { std::slice::from_raw_parts(start, length) },
            Memory::Copied(ref bytes) => bytes,
        }
    }

    #[inline]
    fn room(&mut self) -> &mut [u8] {
        match self.memory {
            Memory::Lent(_, 0) | Memory::Copied(_) => &mut [],
            // SAFETY: only a receive is asked, and the program has lent its memory for writing.
            Memory::Lent(start, length) => unsafe { std::slice::from_raw_parts_mut(start, length) },
        }
    }
}

impl Operation {
    /// Notes in the entry what a peek has found.
    #[inline]
    pub fn describe(&mut self, message: &Message<Label, impl AsRef<[u8]>>) {
        let Label { tag, data, flags } = message.label;
        let flags = self.entry.flags | u64::from(flags) & REMOTE_CQ_DATA;
        self.entry = Entry { tag, data, flags, length: message.bytes(), ..self.entry };
        self.contact = Some(message.sender);
    }

    /// Notes in the entry what a receive gets.
    #[inline]
    pub fn assign(&mut self, message: &Message<Label, impl AsRef<[u8]>>) {
        self.describe(message);
        let room = transfer::Buffer::room(self).len();
        if room < message.bytes() {
            let overflow = message.bytes() - room;
            self.entry = Entry { length: room, overflow, error: ETRUNC, ..self.entry };
        }
    }
}
