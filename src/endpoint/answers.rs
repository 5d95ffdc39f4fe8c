//! The answers of one turn: exactly one for each request, in order.

use crate::cell::{Cell, Kind, PAYLOAD_BYTES};
use crate::circuit::message::{Receipt, push_message};

#[derive(Default)]
pub(super) struct Answers {
    pub cells: Vec<Cell>,
    /// The longest reply that the current peer can be sent.
    pub max_reply_bytes: usize,
    /// Requests handled without a reply, which will share one receipt.
    silent: u32,
    /// How many of the cells answer requests before the current one.
    settled: usize,
}

impl Answers {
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
        if bytes.len() <= self.max_reply_bytes {
            return push_message(&mut self.cells, Kind::Reply, handler, bytes);
        }
        log::warn!(
            "a reply of {} bytes is over the limit of {}",
            bytes.len(),
            self.max_reply_bytes
        );
        Receipt::ReplyTooLarge(self.max_reply_bytes as u32).push(&mut self.cells);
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

    #[inline(always)]
    pub fn close_silent_run(&mut self) {
        if self.silent > 0 {
            Receipt::Handled(std::mem::take(&mut self.silent)).push(&mut self.cells);
            self.settled = self.cells.len();
        }
    }
}
