//! The answers of one turn: exactly one for each request, in order.

use crate::cell::{Cell, Kind};
use crate::circuit::message::{Receipt, push_message};

#[derive(Default)]
pub(super) struct Answers {
    pub cells: Vec<Cell>,
    /// The longest reply that the current peer can be sent.
    pub max_reply_bytes: usize,
    /// Requests handled without a reply, which will share one receipt.
    silent: u32,
    /// Where the answer to the current request starts, if it has one.
    current: Option<usize>,
}

impl Answers {
    #[inline(always)]
    pub fn reply(&mut self, handler: u32, bytes: &[u8]) {
        self.close_silent_run();
        self.current = Some(self.cells.len());
        if bytes.len() <= self.max_reply_bytes {
            push_message(&mut self.cells, Kind::Reply, handler, bytes);
        } else {
            self.refuse_reply(bytes.len());
        }
    }

    #[cold]
    fn refuse_reply(&mut self, bytes: usize) {
        log::warn!("a reply of {bytes} bytes is over the limit of {}", self.max_reply_bytes);
        Receipt::ReplyTooLarge(self.max_reply_bytes as u32).push(&mut self.cells);
    }

    /// Ends a request whose handler returned.
    #[inline]
    pub fn finish(&mut self) {
        self.silent += u32::from(self.current.take().is_none());
    }

    /// Ends a request that failed, taking back any reply.
    #[cold]
    pub fn refuse(&mut self, receipt: Receipt) {
        if let Some(start) = self.current.take() {
            self.cells.truncate(start);
        }
        self.close_silent_run();
        receipt.push(&mut self.cells);
    }

    #[inline]
    pub fn close_silent_run(&mut self) {
        if self.silent > 0 {
            Receipt::Handled(std::mem::take(&mut self.silent)).push(&mut self.cells);
        }
    }
}
