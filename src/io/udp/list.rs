//! Reading datagrams by the list, for a kernel that does not join them.

use std::collections::VecDeque;
use std::io;
use std::os::fd::BorrowedFd;

use super::syscalls::{self, Details};
use crate::wire::MAX_CARRIED_CELLS;
use crate::wire::cell::CELL_BYTES;

const DATAGRAMS: usize = 16;
/// One byte over the longest datagram, so that one that was cut short is no whole number of cells.
const SLOT_BYTES: usize = (1 + MAX_CARRIED_CELLS) * CELL_BYTES + 1;

pub(super) struct ReadList {
    slots: Box<[[u8; SLOT_BYTES]; DATAGRAMS]>,
    unread: VecDeque<(usize, Details)>,
}

impl ReadList {
    pub fn new() -> Self {
        Self { slots: Box::new([[0; _]; _]), unread: VecDeque::with_capacity(DATAGRAMS) }
    }

    /// Copies the next datagram into `buffer`, with a system call only when the list is used up.
    pub fn receive(&mut self, fd: BorrowedFd, buffer: &mut [u8]) -> io::Result<Details> {
        let Self { slots, unread } = self;
        if unread.is_empty() {
            syscalls::receive_many(fd, slots, |details| unread.push_back((unread.len(), details)))?;
        }
        let (slot, details) =
            unread.pop_front().ok_or(io::Error::from_raw_os_error(libc::EAGAIN))?;
        buffer[..details.bytes].copy_from_slice(&slots[slot][..details.bytes]);
        Ok(details)
    }
}
