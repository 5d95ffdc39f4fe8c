//! The receiving half of a circuit: sorts cells into lanes, and decides when to acknowledge.

use super::receive::ReceiveLane;
use super::rtt::ACK_DELAY;
use super::status::{Island, MAX_ISLANDS, encode_acks};
use super::{MAX_WINDOW, REPLIES, REQUESTS};
use crate::cell::{Cell, Kind, SEQUENCE_MASK};
use crate::counters::Counters;
use crate::link::MAX_CARRIED_CELLS;
use crate::link::packet::AckBytes;
use crate::time::{MICROSECOND, NEVER, Nanos};

/// From this many unacknowledged cells the sender may be held up by its congestion window.
const PROMPT_ACK_CELLS: usize = 4;
/// Just long enough for the program to send something that carries the acknowledgement.
const PROMPT_ACK_DELAY: Nanos = 5 * MICROSECOND;

/// What Linux charges to a socket's buffer for a datagram, and for each cell in it.
const DATAGRAM_COST_BYTES: usize = 780;
const CELL_COST_BYTES: usize = 60;
const MIN_SHARE_CELLS: usize = 4;

pub(crate) struct Receiver {
    pub lanes: [ReceiveLane; 2],
    /// When an acknowledgement must go out even if nothing else does.
    pub ack_at: Nanos,
    pub echo: Option<u16>,
    pub saw_duplicate: bool,
    unacknowledged: usize,
    /// Recent cells per datagram, in sixteenths.
    packing: usize,
    /// How many cells of this peer's fit its part of the socket's buffer.
    share: u64,
    /// The bytes and the packing that `share` was worked out from.
    share_basis: (usize, usize),
}

impl Receiver {
    pub fn new(window: usize) -> Self {
        Self {
            lanes: [ReceiveLane::new(window), ReceiveLane::new(window)],
            ack_at: NEVER,
            echo: None,
            saw_duplicate: false,
            unacknowledged: 0,
            packing: 16,
            share_basis: (0, 0),
            share: super::INITIAL_CREDIT,
        }
    }

    /// The lane of `cell`, if it is a whole message, the next in that lane, and all that waits.
    #[inline(always)]
    pub fn lane_expecting(&self, cell: &Cell) -> Option<usize> {
        lane_of(cell).filter(|&lane| self.lanes[lane].expects(cell) && !self.has_news())
    }

    /// Takes an [expected](Self::lane_expecting) cell, which goes to its handler by itself.
    #[inline(always)]
    pub fn on_lone(&mut self, now: Nanos, lane: usize, counters: &mut Counters) {
        self.lanes[lane].received += 1;
        self.note_arrival(now, 1, false, counters);
    }

    /// Takes the data cells of one datagram.
    #[inline]
    pub fn on_cells(&mut self, now: Nanos, cells: &[Cell], counters: &mut Counters) {
        let Some(last) = cells.last() else { return };
        let had_gaps = self.has_gaps();
        let mut new = 0;
        let mut rest = cells;
        while let Some(first) = rest.first() {
            let (run, after) = rest.split_at(run_length(rest));
            if let Some(lane) = lane_of(first) {
                new += self.lanes[lane].accept(run);
            }
            rest = after;
        }
        counters.drops.duplicate += (cells.len() - new) as u64;
        self.saw_duplicate |= new < cells.len();
        // No reply will carry the acknowledgement of half a message.
        let is_urgent = had_gaps || self.has_news() || last.is_continued();
        self.note_arrival(now, cells.len(), is_urgent, counters);
    }

    #[inline]
    fn note_arrival(&mut self, now: Nanos, cells: usize, is_urgent: bool, counters: &mut Counters) {
        counters.cells_received += cells as u64;
        self.packing = (3 * self.packing + 16 * cells) / 4;
        self.unacknowledged += cells;
        let delay = if is_urgent {
            0
        } else if self.unacknowledged >= PROMPT_ACK_CELLS {
            PROMPT_ACK_DELAY
        } else {
            ACK_DELAY
        };
        self.ack_at = self.ack_at.min(now + delay);
    }

    /// Sets the peer's part of the socket's buffer, so that senders together do not overrun it.
    #[inline]
    pub fn set_share(&mut self, bytes: usize) {
        if std::mem::replace(&mut self.share_basis, (bytes, self.packing)) == (bytes, self.packing)
        {
            return;
        }
        let cell_cost = CELL_COST_BYTES * self.packing + DATAGRAM_COST_BYTES * 16;
        self.share = (bytes * self.packing / cell_cost).clamp(MIN_SHARE_CELLS, MAX_WINDOW) as u64;
    }

    /// Arranges to hand out the credit that handlers have freed, if the sender needs it.
    #[inline]
    pub fn on_consumed(&mut self, now: Nanos) {
        if self.lanes.iter().any(|lane| lane.is_short_of_credit(self.share)) {
            self.ack_at = self.ack_at.min(now + PROMPT_ACK_DELAY);
        }
    }

    #[inline]
    fn has_gaps(&self) -> bool {
        self.lanes.iter().any(ReceiveLane::has_gaps)
    }

    /// Whether there is more to say than a link cell holds.
    #[inline]
    pub fn has_news(&self) -> bool {
        self.has_gaps() || self.saw_duplicate
    }

    /// The acknowledgements for a datagram that is about to go out.
    #[inline]
    pub fn take_acks(&mut self) -> AckBytes {
        (self.ack_at, self.unacknowledged) = (NEVER, 0);
        encode_acks([REQUESTS, REPLIES].map(|lane| self.lanes[lane].ack(self.share)))
    }

    pub fn islands(&self) -> [Island; MAX_ISLANDS] {
        let [requests, replies] = [REQUESTS, REPLIES].map(|lane| self.lanes[lane].islands(lane));
        let for_requests = MAX_ISLANDS - replies.len().min(MAX_ISLANDS / 2);
        let mut islands = requests.take(for_requests).chain(replies);
        std::array::from_fn(|_| islands.next().unwrap_or_default())
    }
}

#[inline]
fn lane_of(cell: &Cell) -> Option<usize> {
    match cell.kind() {
        Kind::Request => Some(REQUESTS),
        Kind::Reply | Kind::Receipt => Some(REPLIES),
        Kind::Control => None,
    }
}

/// How many cells at the start have one kind and consecutive numbers.
#[inline]
fn run_length(cells: &[Cell]) -> usize {
    let first = cells[0].flow();
    let before_wrap = usize::from(SEQUENCE_MASK - (first & SEQUENCE_MASK)) + 1;
    let cells = &cells[..cells.len().min(before_wrap)];
    // A full datagram is usually one run, which a loop of fixed length shows without branching.
    if let Ok(full) = <&[Cell; MAX_CARRIED_CELLS]>::try_from(cells) {
        let mut differences = 0;
        for (index, cell) in full.iter().enumerate() {
            differences |= cell.flow().wrapping_sub(index as u16) ^ first;
        }
        if differences == 0 {
            return full.len();
        }
    }
    let mut expected = first;
    let breaks = |cell: &Cell| {
        let next = expected.wrapping_add(1);
        cell.flow() != std::mem::replace(&mut expected, next)
    };
    cells.iter().position(breaks).unwrap_or(cells.len())
}
