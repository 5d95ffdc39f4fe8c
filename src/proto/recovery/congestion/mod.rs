//! Congestion control: how many cells may be in flight, on all channels of a connection together.
//!
//! To add an algorithm, implement [`Controller`] beside [`cubic`], and choose it in
//! [`Congestion::new`]. Nothing else knows which one is in use.

mod cubic;
mod hystart;

use crate::time::Nanos;
use crate::wire::ETHERNET_CELLS;

/// Ten datagrams, as in RFC 6928.
pub(in crate::proto) const INITIAL_WINDOW: usize = 10 * ETHERNET_CELLS;

/// Two datagrams (RFC 9002, section 7.2), or a few more if they are tiny.
fn min_window(segment: usize) -> usize {
    (2 * segment).max(8)
}

/// What one acknowledgement has told of.
#[derive(Clone, Copy)]
pub(super) struct Acked {
    pub now: Nanos,
    pub cells: usize,
    /// When the last of them was sent.
    pub sent_at: Nanos,
    /// The round trip that it has measured, if any, and the smoothed one.
    pub sample: Option<Nanos>,
    pub round_trip: Nanos,
    /// Whether that is well above the shortest, which shows a queue on the path.
    pub is_queueing: bool,
    /// How many cells a datagram carries.
    pub segment: usize,
}

/// A congestion control algorithm. All amounts are in cells.
trait Controller: Send {
    /// How many cells may be in flight. This may change only in the calls that take `&mut self`.
    fn window(&self) -> usize;

    fn is_in_slow_start(&self) -> bool;

    /// Cells have arrived that were sent since the last loss, with the window in full use.
    fn on_acked(&mut self, acked: Acked);

    /// The losses of one round trip are one event, which has cost `lost` cells so far.
    fn on_lost(&mut self, is_first: bool, lost: usize, segment: usize);

    /// Nothing at all has got through for several timeouts (RFC 9002, section 7.6).
    fn on_persistent_congestion(&mut self, segment: usize);

    /// Every cell of the last event has turned up after all.
    fn undo(&mut self);
}

/// How a cell that was taken for lost has been found to have arrived.
#[derive(Clone, Copy)]
pub(super) enum Found {
    BeforeResend,
    /// It was acknowledged sooner than its second copy could have been.
    TooSoon,
    /// The peer has counted it as a duplicate (RFC 3708).
    Twice,
}

/// The losses of one round trip.
struct Event {
    lost: usize,
    /// How many have been found, in each of the three ways.
    found: [usize; 3],
}

/// One connection's controller, with what all controllers need.
pub(super) struct Congestion {
    controller: Box<dyn Controller>,
    /// Copies of the controller's, so that a message that is not held back makes no indirect call.
    window: usize,
    is_in_slow_start: bool,
    /// When the window was last in full use. One that is not must not grow, as nothing shows that
    /// the path can take more (RFC 9002, section 7.8).
    filled_at: Nanos,
    /// Cells that were sent until this time neither cut the window nor grow it.
    recovery_start: Nanos,
    /// The last loss event, while it can be undone.
    event: Option<Event>,
}

impl Congestion {
    /// Begins slow start at `window`. What was sent until `now` says nothing of the path.
    pub fn new(now: Nanos, window: usize) -> Self {
        Self {
            controller: Box::new(cubic::Cubic::new(window)),
            window,
            is_in_slow_start: true,
            filled_at: 0,
            recovery_start: now,
            event: None,
        }
    }

    #[inline]
    pub fn window(&self) -> usize {
        self.window
    }

    #[inline]
    pub fn is_in_slow_start(&self) -> bool {
        self.is_in_slow_start
    }

    /// Notes a burst that was sent `at` a time when `demand` cells were in flight or ready to be.
    #[inline]
    pub fn on_burst(&mut self, at: Nanos, demand: usize) {
        // Slow start is about to double the window, so half of it is full use.
        if demand << u32::from(self.is_in_slow_start) >= self.window {
            self.filled_at = at;
        }
    }

    /// Whether the arrival of cells that were sent at `sent_at` may grow the window.
    #[inline]
    pub fn is_earned_by(&self, sent_at: Nanos) -> bool {
        sent_at <= self.filled_at && sent_at > self.recovery_start
    }

    pub fn on_acked(&mut self, acked: Acked) {
        debug_assert!(self.is_earned_by(acked.sent_at));
        self.update(|controller| controller.on_acked(acked));
    }

    /// `cells` that were sent at `sent_at` are lost. Returns whether that is a new event, which
    /// then covers all that has been sent until `now`.
    pub fn on_lost(&mut self, now: Nanos, sent_at: Nanos, cells: usize, segment: usize) -> bool {
        let is_first = sent_at > self.recovery_start;
        if is_first {
            self.recovery_start = now;
            self.event = Some(Event { lost: 0, found: [0; 3] });
        }
        if let Some(event) = &mut self.event {
            event.lost += cells;
            let lost = event.lost;
            self.update(|controller| controller.on_lost(is_first, lost, segment));
        }
        is_first
    }

    /// Has the loss of cells that were sent until `now` not count.
    pub fn excuse_until(&mut self, now: Nanos) {
        self.recovery_start = now;
        self.event = None;
    }

    /// Whether cells have been taken for lost, and have not all been found.
    pub fn has_losses(&self) -> bool {
        self.event.is_some()
    }

    /// Undoes the last cut if all that it was for has now been found (RFC 9438, section 4.9).
    pub fn on_found(&mut self, cells: usize, how: Found) {
        let Some(event) = &mut self.event else { return };
        event.found[how as usize] += cells;
        // A cell that was resent in vain may be found in both of the last two ways.
        let [before_resend, too_soon, twice] = event.found;
        if before_resend + too_soon.max(twice) >= event.lost {
            self.event = None;
            self.recovery_start = 0;
            self.update(|controller| controller.undo());
        }
    }

    pub fn on_persistent_congestion(&mut self, segment: usize) {
        self.event = None;
        self.update(|controller| controller.on_persistent_congestion(segment));
    }

    fn update(&mut self, event: impl FnOnce(&mut dyn Controller)) {
        event(&mut *self.controller);
        self.window = self.controller.window();
        self.is_in_slow_start = self.controller.is_in_slow_start();
        debug_assert!(self.window > 0, "nothing would ever open the window again");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_window_that_is_in_use_grows_and_not_while_it_recovers() {
        let mut congestion = Congestion::new(0, INITIAL_WINDOW);
        congestion.on_burst(10, 100);
        assert!(!congestion.is_earned_by(10));
        congestion.on_burst(20, 130);
        assert_eq!([10, 20, 21].map(|at| congestion.is_earned_by(at)), [true, true, false]);
        congestion.on_lost(30, 10, 26, 26);
        assert!(!congestion.is_earned_by(20));
    }

    #[test]
    fn one_round_trip_has_one_cut_which_is_undone_only_if_all_of_its_cells_are_found() {
        let mut congestion = Congestion::new(0, INITIAL_WINDOW);
        assert_eq!([1, 2].map(|sent_at| congestion.on_lost(9, sent_at, 20, 26)), [true, false]);
        let found = [
            (10, Found::BeforeResend),
            (20, Found::TooSoon),
            (29, Found::Twice),
            (1, Found::Twice),
        ];
        let windows = found.map(|(cells, how)| {
            congestion.on_found(cells, how);
            congestion.window()
        });
        assert_eq!(windows, [182, 182, 182, 260]);
    }
}
