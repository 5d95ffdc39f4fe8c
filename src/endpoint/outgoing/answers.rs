//! The answers of one turn: exactly one for each request, in order.

use crate::endpoint::payload::{Payload, push_payload};
use crate::logging::log_later;
use crate::pool::Pool;
use crate::proto::Messages;
use crate::wire::cell::{Kind, PAYLOAD_BYTES};
use crate::wire::{Receipt, push_message};

/// A buffer with room for more cells than this is not kept for the next turn.
const MAX_KEPT_CELLS: usize = 10_000;

pub(in crate::endpoint) struct Answers {
    messages: Messages,
    /// The longest reply that the current peer can be sent.
    pub max_reply_bytes: usize,
    /// The turn's requests stop once this many cells have been made.
    pub room: usize,
    /// Requests in a row that were handled without a reply. They will share one receipt.
    silent: u32,
    /// How many of those have said that their receipt can wait, and whether all did that the last
    /// receipt stands for.
    pub deferrable: u32,
    is_receipt_deferrable: bool,
    /// How many of the cells answer requests before the current one.
    settled: usize,
    pub pool: Pool,
}

impl Answers {
    pub fn new(pool: Pool) -> Self {
        Self {
            messages: Messages::default(),
            max_reply_bytes: 0,
            room: 0,
            silent: 0,
            deferrable: 0,
            is_receipt_deferrable: false,
            settled: 0,
            pool,
        }
    }

    /// How many cells have been made.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.messages.len()
    }

    /// Whether the turn may run another request.
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.len() < self.room
    }

    /// How many of those cells are of long replies.
    #[inline(always)]
    pub fn long_cells(&self) -> usize {
        self.messages.long_cells()
    }

    pub fn messages_mut(&mut self) -> &mut Messages {
        &mut self.messages
    }

    /// Starts on a run of requests.
    #[inline(always)]
    pub fn begin(&mut self) {
        self.settled = self.messages.len();
    }

    #[inline(always)]
    pub fn reply(&mut self, handler: u32, bytes: &[u8]) {
        if bytes.len() <= PAYLOAD_BYTES {
            self.close_silent_run();
            push_message(&mut self.messages.cells, Kind::Reply, handler, bytes);
        } else {
            self.reply_from(handler, [bytes]);
        }
    }

    #[inline(never)]
    pub fn reply_from(&mut self, handler: u32, payload: impl Payload) {
        self.close_silent_run();
        let length = payload.length();
        let limit = self.max_reply_bytes.max(PAYLOAD_BYTES);
        if length <= limit {
            return push_payload(&mut self.messages, (Kind::Reply, handler), payload, &self.pool);
        }
        log_later!(Warn, "a reply of {length} bytes is over the limit of {limit}");
        Receipt::ReplyTooLarge(limit as u32).push(&mut self.messages.cells);
    }

    /// Ends a request whose handler returned.
    #[inline(always)]
    pub fn finish(&mut self) {
        if self.messages.len() == self.settled {
            self.silent += 1;
        }
        self.settled = self.messages.len();
    }

    /// Ends a request that failed, taking back any reply.
    #[cold]
    pub fn refuse(&mut self, receipt: Receipt) {
        self.messages.take_back(self.settled);
        self.close_silent_run();
        receipt.push(&mut self.messages.cells);
    }

    /// Makes the receipt for the requests that have lately been handled without a reply.
    #[inline(always)]
    pub fn close_silent_run(&mut self) {
        if self.silent > 0 {
            self.is_receipt_deferrable = self.deferrable == self.silent;
            Receipt::Handled(std::mem::take(&mut self.silent)).push(&mut self.messages.cells);
            self.settled = self.messages.len();
        }
    }

    /// Whether all that there is to send is a receipt that can wait. It is asked once for each turn.
    #[inline(always)]
    pub fn can_wait(&mut self) -> bool {
        std::mem::take(&mut self.deferrable) > 0
            && self.is_receipt_deferrable
            && self.messages.len() == 1
    }

    /// Lends the answers to `queue`, which must leave them empty.
    #[inline(always)]
    pub fn hand_over<R>(&mut self, queue: impl FnOnce(&mut Messages) -> R) -> R {
        debug_assert_eq!(self.silent, 0);
        let outcome = queue(&mut self.messages);
        debug_assert_eq!(self.messages.len(), 0);
        if self.messages.cells.capacity() > MAX_KEPT_CELLS {
            self.messages = Messages::default();
        }
        outcome
    }
}
