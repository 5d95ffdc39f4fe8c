//! Congestion control: how many cells may be in flight.
//!
//! To add an algorithm, implement [`Controller`] beside [`reno`], and choose it in
//! [`Congestion::new`]. Nothing else knows which one is in use.

mod reno;

use crate::time::Nanos;
use crate::wire::Format;

/// A congestion control algorithm. All amounts are in cells, of both lanes together.
trait Controller: Send {
    /// How many cells may be in flight. This may change only in the calls below.
    fn window(&self) -> usize;

    /// `cells` have arrived, at a time when the window was holding others back.
    fn on_acked(&mut self, cells: usize);

    /// Cells that were sent at `sent_at` are lost. One event on the path can cause many calls.
    fn on_lost(&mut self, sent_at: Nanos, now: Nanos);

    /// Nothing has been sent for a while, so nothing is known of the path's load any more.
    fn on_idle(&mut self);
}

/// One connection's controller, with what all controllers need.
pub(super) struct Congestion {
    controller: Box<dyn Controller>,
    /// A copy of the controller's, so that a message that is not held back makes no indirect call.
    window: usize,
    /// Whether the window has held cells back lately. One that is not in use must not grow, as
    /// nothing shows that the path can take more (RFC 9002, section 7.8).
    is_limiting: bool,
}

impl Congestion {
    pub fn new(format: &Format) -> Self {
        // Both lanes can have a full window in flight.
        let controller = Box::new(reno::Reno::new(2 * format.max_window_cells));
        Self { window: controller.window(), controller, is_limiting: false }
    }

    #[inline]
    pub fn window(&self) -> usize {
        self.window
    }

    #[inline]
    pub fn set_limiting(&mut self, is_limiting: bool) {
        self.is_limiting = is_limiting;
    }

    #[inline]
    pub fn on_acked(&mut self, cells: usize) {
        if self.is_limiting {
            self.update(|controller| controller.on_acked(cells));
        }
    }

    pub fn on_lost(&mut self, sent_at: Nanos, now: Nanos) {
        self.update(|controller| controller.on_lost(sent_at, now));
    }

    pub fn on_idle(&mut self) {
        self.is_limiting = false;
        self.update(|controller| controller.on_idle());
    }

    #[inline]
    fn update(&mut self, event: impl FnOnce(&mut dyn Controller)) {
        event(&mut *self.controller);
        self.window = self.controller.window();
        debug_assert!(self.window > 0, "nothing would ever open the window again");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_that_is_not_in_use_does_not_grow() {
        let mut congestion = Congestion::new(crate::wire::FORMAT_1);
        let initial = congestion.window();
        congestion.on_acked(10);
        assert_eq!(congestion.window(), initial);
        congestion.set_limiting(true);
        congestion.on_acked(10);
        assert_eq!(congestion.window(), initial + 10);
    }
}
