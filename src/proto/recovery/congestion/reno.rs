//! Slow start and additive increase as in RFC 5681, with a cut to 70% at a loss.

use super::Controller;
use crate::time::Nanos;
use crate::wire::MAX_CARRIED_CELLS;

const INITIAL_CELLS: usize = 128;
const MIN_CELLS: usize = 8;

pub(super) struct Reno {
    window: usize,
    max_window: usize,
    /// Below this the window doubles each round trip.
    slow_start_threshold: usize,
    acked_this_round: usize,
    /// When the window was last cut. Cells sent before then cannot cause another cut.
    recovery_start: Option<Nanos>,
}

impl Reno {
    pub fn new(max_window: usize) -> Self {
        Self {
            window: INITIAL_CELLS,
            max_window,
            slow_start_threshold: max_window,
            acked_this_round: 0,
            recovery_start: None,
        }
    }
}

impl Controller for Reno {
    fn window(&self) -> usize {
        self.window
    }

    fn on_acked(&mut self, cells: usize) {
        self.acked_this_round += cells;
        if self.window < self.slow_start_threshold {
            self.window = (self.window + cells).min(self.slow_start_threshold);
        } else if self.acked_this_round >= self.window {
            self.acked_this_round = 0;
            // A small window grows by less than a datagram, or many senders would overshoot.
            let growth = (self.window / 8).clamp(1, MAX_CARRIED_CELLS);
            self.window = (self.window + growth).min(self.max_window);
        }
    }

    fn on_lost(&mut self, sent_at: Nanos, now: Nanos) {
        if self.recovery_start.is_none_or(|start| sent_at >= start) {
            self.recovery_start = Some(now);
            self.window = (self.window * 7 / 10).max(MIN_CELLS);
            self.slow_start_threshold = self.window;
            self.acked_this_round = 0;
        }
    }

    fn on_idle(&mut self) {
        *self = Self::new(self.max_window);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_window_doubles_is_cut_once_a_round_trip_and_then_grows_by_a_datagram() {
        let mut reno = Reno::new(1000);
        let round = |reno: &mut Reno| {
            reno.on_acked(reno.window());
            reno.window()
        };
        assert_eq!([(); 4].map(|()| round(&mut reno)), [256, 512, 1000, 1000]);
        reno.on_lost(10, 20);
        reno.on_lost(19, 21);
        assert_eq!([reno.window(), round(&mut reno), round(&mut reno)], [700, 726, 752]);
        (20..99).for_each(|now| reno.on_lost(now, now));
        assert_eq!([reno.window(), round(&mut reno)], [MIN_CELLS, MIN_CELLS + 1]);
        reno.on_idle();
        assert_eq!(round(&mut reno), 256);
    }
}
