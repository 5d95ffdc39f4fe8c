//! The congestion window: how many cells may be in flight.

use super::MAX_WINDOW;
use crate::time::Nanos;

const INITIAL_CELLS: usize = 128;
const MIN_CELLS: usize = 8;
const MAX_CELLS: usize = 2 * MAX_WINDOW;

/// One full datagram.
const MAX_GROWTH_CELLS: usize = 26;

pub(crate) struct Congestion {
    window: usize,
    /// Below this the window doubles each round trip.
    threshold: usize,
    acked_this_round: usize,
    reduced_at: Option<Nanos>,
    /// Whether the window has held cells back lately. One that is not in use does not grow.
    pub is_limiting: bool,
}

impl Congestion {
    pub fn new() -> Self {
        Self {
            window: INITIAL_CELLS,
            threshold: MAX_CELLS,
            acked_this_round: 0,
            reduced_at: None,
            is_limiting: false,
        }
    }

    #[inline]
    pub fn window(&self) -> usize {
        self.window
    }

    #[inline]
    pub fn on_acked(&mut self, cells: usize) {
        if !self.is_limiting {
            return;
        }
        self.acked_this_round += cells;
        if self.window < self.threshold {
            self.window = (self.window + cells).min(self.threshold);
        } else if self.acked_this_round >= self.window {
            self.acked_this_round = 0;
            // A small window grows by less than a datagram, or many senders would overshoot.
            let growth = (self.window / 8).clamp(1, MAX_GROWTH_CELLS);
            self.window = (self.window + growth).min(MAX_CELLS);
        }
    }

    /// Shrinks the window, once for all the losses of a round trip.
    pub fn on_lost(&mut self, sent_at: Nanos, now: Nanos) {
        if self.reduced_at.is_none_or(|reduced_at| sent_at >= reduced_at) {
            self.reduced_at = Some(now);
            self.window = (self.window * 7 / 10).max(MIN_CELLS);
            self.threshold = self.window;
            self.acked_this_round = 0;
        }
    }

    /// After a pause, nothing is known of the path's load.
    pub fn on_idle(&mut self) {
        *self = Self::new();
    }
}
