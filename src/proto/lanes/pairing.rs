//! Finding the requests that answers belong to, and those that will get none.

use super::send_lane::SendLane;
use crate::wire::cell::{Cell, Kind};
use crate::wire::{Piece, Receipt};

/// A copy of a request that has had no answer, to be returned to the program.
pub(crate) struct UnconfirmedRequest {
    pub handler: u32,
    pub bytes: Vec<u8>,
    /// Whether all of it may have reached the peer's handlers.
    pub may_have_run: bool,
    cells: u64,
}

impl SendLane {
    /// Where the oldest `count` requests end, or `None` if not that many have been sent. Knowing
    /// that they `are_short`, a cell each, saves looking for their last cells.
    #[inline]
    pub fn end_of_requests(&self, count: usize, are_short: bool) -> Option<u64> {
        debug_assert!(
            !are_short || self.cells_of_requests(count).is_none_or(|cells| cells == count)
        );
        let cells = if are_short { count } else { self.cells_of_requests(count)? };
        Some(self.front() + cells as u64).filter(|&end| end <= self.next())
    }

    /// How many cells the oldest `count` requests have, if that many are queued.
    fn cells_of_requests(&self, mut count: usize) -> Option<usize> {
        let mut cells = 0;
        for span in self.queued() {
            if count == 0 {
                break;
            }
            span.read(|piece| match piece {
                Piece::Fragment(long) => {
                    count -= 1;
                    cells += long.cells();
                }
                Piece::Cells(short) => {
                    for cell in short {
                        count -= usize::from(!cell.is_continued());
                        cells += 1;
                        if count == 0 {
                            break;
                        }
                    }
                }
            });
        }
        (count == 0).then_some(cells)
    }

    /// For a reply lane: how many requests are answered by the cells that it still keeps.
    pub fn requests_answered(&self) -> u64 {
        let count =
            |cell: &Cell| match Receipt::decode(cell).filter(|_| cell.kind() == Kind::Receipt) {
                Some(Receipt::Handled(count)) => u64::from(count),
                _ => u64::from(!cell.is_continued()),
            };
        let in_piece = |piece: Piece<'_>| match piece {
            Piece::Cells(cells) => cells.iter().map(count).sum(),
            Piece::Fragment(_) => 1,
        };
        self.queued().map(|span| span.read(in_piece)).sum()
    }

    /// The oldest request that is queued.
    pub fn oldest_request(&self) -> Option<UnconfirmedRequest> {
        let cells = self.cells_of_requests(1)?;
        // The cells of one message are never divided among pieces.
        let (handler, bytes) = self.queued().next()?.read(|piece| match piece.slice(0..cells) {
            Piece::Fragment(long) => (long.handler, long.bytes.to_vec()),
            Piece::Cells(cells) => {
                (cells[0].handler(), cells.iter().flat_map(Cell::payload).copied().collect())
            }
        });
        let may_have_run = self.front() + cells as u64 <= self.next();
        Some(UnconfirmedRequest { handler, bytes, may_have_run, cells: cells as u64 })
    }
}

/// The requests that were left when a connection ended, oldest first.
pub(crate) struct UnconfirmedRequests {
    lane: SendLane,
    /// A request that ends after this cell has not run, and never will.
    last_to_run: u64,
}

impl UnconfirmedRequests {
    /// Empties `lane`. The peer has promised to run no request cell from `not_run_from` on.
    pub(in crate::proto) fn take(lane: &mut SendLane, not_run_from: u64) -> Self {
        let mut lane = std::mem::replace(lane, SendLane::new());
        let last_to_run = not_run_from.min(lane.next());
        lane.give_up();
        Self { lane, last_to_run }
    }
}

impl Iterator for UnconfirmedRequests {
    type Item = UnconfirmedRequest;

    fn next(&mut self) -> Option<UnconfirmedRequest> {
        let request = self.lane.oldest_request()?;
        let end = self.lane.front() + request.cells;
        self.lane.release(end);
        Some(UnconfirmedRequest { may_have_run: end <= self.last_to_run, ..request })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::push_message;

    /// Requests of 1, 3, 1 and 2 cells, of which the first 6 cells have been sent.
    fn lane() -> SendLane {
        let (mut lane, mut cells) = (SendLane::new(), Vec::new());
        for (handler, bytes) in [(1, 0), (2, 81), (3, 40), (4, 41)] {
            push_message(&mut cells, Kind::Request, handler, &vec![handler as u8; bytes]);
        }
        lane.append(&mut cells.into());
        lane.advance(6);
        lane
    }

    #[test]
    fn an_answer_pairs_only_with_a_request_that_has_been_sent_whole() {
        let ends = [0, 1, 2, 3, 4, 5].map(|count| lane().end_of_requests(count, false));
        assert_eq!(ends, [Some(0), Some(1), Some(4), Some(5), None, None]);
    }

    #[test]
    fn what_is_left_comes_back_whole_and_says_what_cannot_have_run() {
        for (not_run_from, may_have_run) in [(u64::MAX, 3), (4, 2), (3, 1), (0, 0)] {
            let left = Vec::from_iter(UnconfirmedRequests::take(&mut lane(), not_run_from));
            let found = left.iter().map(|request| (request.handler, request.bytes.len()));
            assert!(found.eq([(1, 0), (2, 81), (3, 40), (4, 41)]));
            let flags = left.iter().map(|request| request.may_have_run);
            assert!(flags.eq((0..4).map(|index| index < may_have_run)));
        }
    }
}
