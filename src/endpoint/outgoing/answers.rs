//! The answers of one turn: exactly one for each request, in order.

use crate::logging::log_later;
use crate::runtime::Pool;
use crate::wire::cell::{Cell, Kind, PAYLOAD_BYTES};
use crate::wire::{Receipt, cells_for, push_message};

pub(in crate::endpoint) struct Answers {
    cells: Vec<Cell>,
    /// The longest reply that the current peer can be sent.
    pub max_reply_bytes: usize,
    /// Requests in a row that were handled without a reply. They will share one receipt.
    silent: u32,
    /// How many of the cells answer requests before the current one.
    settled: usize,
    pool: Pool<Cell>,
}

impl Answers {
    pub fn new(pool: Pool<Cell>) -> Self {
        Self { cells: Vec::new(), max_reply_bytes: 0, silent: 0, settled: 0, pool }
    }

    /// How many cells have been made.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.cells.len()
    }

    /// Starts on a run of requests.
    #[inline(always)]
    pub fn begin(&mut self) {
        self.settled = self.cells.len();
    }

    #[inline(always)]
    pub fn reply(&mut self, handler: u32, bytes: &[u8]) {
        self.close_silent_run();
        if bytes.len() <= PAYLOAD_BYTES {
            push_message(&mut self.cells, Kind::Reply, handler, bytes);
        } else {
            self.reply_at_length(handler, bytes);
        }
    }

    #[inline(never)]
    fn reply_at_length(&mut self, handler: u32, bytes: &[u8]) {
        let (length, limit) = (bytes.len(), self.max_reply_bytes);
        if length <= limit {
            self.pool.reserve(&mut self.cells, cells_for(length));
            return push_message(&mut self.cells, Kind::Reply, handler, bytes);
        }
        log_later!(Warn, "a reply of {length} bytes is over the limit of {limit}");
        Receipt::ReplyTooLarge(limit as u32).push(&mut self.cells);
    }

    /// Ends a request whose handler returned.
    #[inline(always)]
    pub fn finish(&mut self) {
        if self.cells.len() == self.settled {
            self.silent += 1;
        }
        self.settled = self.cells.len();
    }

    /// Ends a request that failed, taking back any reply.
    #[cold]
    pub fn refuse(&mut self, receipt: Receipt) {
        self.cells.truncate(self.settled);
        self.close_silent_run();
        receipt.push(&mut self.cells);
    }

    /// Makes the receipt for the requests that have lately been handled without a reply.
    #[inline(always)]
    pub fn close_silent_run(&mut self) {
        if self.silent > 0 {
            Receipt::Handled(std::mem::take(&mut self.silent)).push(&mut self.cells);
            self.settled = self.cells.len();
        }
    }

    /// Lends the cells to `queue`, which must leave the vector empty.
    #[inline(always)]
    pub fn hand_over<R>(&mut self, queue: impl FnOnce(&mut Vec<Cell>) -> R) -> R {
        debug_assert_eq!(self.silent, 0);
        let outcome = queue(&mut self.cells);
        self.pool.reclaim(&mut self.cells);
        outcome
    }
}
