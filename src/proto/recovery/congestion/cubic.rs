//! CUBIC (RFC 9438), with a datagram's cells for its segment.
//!
//! It departs from the RFC in three ways, each explained where it happens. All make it send less.

use super::hystart::HyStart;
use super::{Acked, Controller, min_window};
use crate::time::{Nanos, SECOND};

/// How quickly the window grows, in segments and seconds (section 5.1).
const C: f64 = 0.4;
/// What a loss leaves of the window (section 4.6).
const BETA: f64 = 0.7;
/// The growth each round trip that matches Reno's rate in spite of that gentler cut (section 4.3).
const ALPHA: f64 = 3.0 * (1.0 - BETA) / (1.0 + BETA);
/// A window of fewer segments than this is small.
const SMALL_WINDOW: f64 = 12.0;

pub(super) struct Cubic {
    now: State,
    /// The state before the last cut, in case that turns out to be needless (section 4.9).
    before_cut: State,
}

#[derive(Clone, Copy)]
struct State {
    window: f64,
    /// Below this the window is in slow start.
    threshold: f64,
    /// Only the first slow start has this. Later ones end at the threshold (RFC 9406, section 4.3).
    hystart: Option<HyStart>,
    /// The window before the last cut.
    prior: f64,
    /// Where the curve levels out.
    plateau: f64,
    epoch: Option<Epoch>,
}

/// The congestion avoidance since the last cut.
#[derive(Clone, Copy)]
struct Epoch {
    /// Seconds from the plateau, which are negative before it.
    time: f64,
    last_ack_at: Nanos,
    /// The window that Reno would have.
    reno: f64,
}

impl Cubic {
    pub fn new(window: usize) -> Self {
        let now = State {
            window: window as f64,
            threshold: f64::INFINITY,
            hystart: Some(HyStart::new()),
            prior: 0.0,
            plateau: 0.0,
            epoch: None,
        };
        Self { now, before_cut: now }
    }
}

impl State {
    fn avoid_congestion(&mut self, acked: Acked) {
        let window = self.window;
        let segment = acked.segment as f64;
        let seconds = |time: Nanos| time as f64 / SECOND as f64;
        self.plateau = self.plateau.max(if self.epoch.is_none() { window } else { 0.0 });
        let epoch = self.epoch.get_or_insert_with(|| Epoch {
            time: -((self.plateau - window) / segment / C).cbrt(),
            last_ack_at: acked.now,
            reno: window,
        });
        // Time in which the window was not in use does not count (section 4.2).
        epoch.time += seconds(acked.now.saturating_sub(epoch.last_ack_at).min(acked.round_trip));
        // The fast path applies acknowledgements late, so those of two channels can be out of
        // order.
        epoch.last_ack_at = epoch.last_ack_at.max(acked.now);
        let share = (acked.cells as f64 / window).min(1.0);
        let growth = if acked.is_queueing {
            // Beside Linux's TCP, which never grows faster than this, the RFC's faster growth would
            // take too much of a queue. And senders that each have a few datagrams in one would
            // overflow it every other round trip, so those grow more slowly still.
            ALPHA * (window / (SMALL_WINDOW * segment)).min(1.0).powi(2)
        } else if epoch.reno < self.prior {
            ALPHA
        } else {
            1.0
        };
        epoch.reno += share * segment * growth;
        let curve = |time: f64| self.plateau + C * segment * time * time * time;
        if curve(epoch.time) < epoch.reno {
            self.window = window.max(epoch.reno);
        } else {
            let target = curve(epoch.time + seconds(acked.round_trip)).clamp(window, 1.5 * window);
            self.window += share * (target - window);
        }
    }
}

impl Controller for Cubic {
    fn window(&self) -> usize {
        self.now.window as usize
    }

    fn is_in_slow_start(&self) -> bool {
        self.now.window < self.now.threshold
    }

    fn on_acked(&mut self, acked: Acked) {
        if !self.is_in_slow_start() {
            return self.now.avoid_congestion(acked);
        }
        let state = &mut self.now;
        let careful =
            |hystart: &mut HyStart| hystart.on_acked(acked.now, acked.sent_at, acked.sample);
        match state.hystart.as_mut().map_or(Some(1.0), careful) {
            Some(growth) => {
                state.window = state.threshold.min(state.window + growth * acked.cells as f64)
            }
            None => (state.threshold, state.prior) = (state.window, state.window),
        }
    }

    fn on_lost(&mut self, is_first: bool, lost: usize, segment: usize) {
        if is_first {
            self.before_cut = self.now;
        }
        let before = self.before_cut;
        // Slow start can have doubled the window past what the path holds before a loss is seen.
        // What was lost is that excess, and a plain cut would leave enough of it to overflow again.
        let excess = if before.window < before.threshold { lost as f64 } else { 0.0 };
        let held = (before.window - excess).max(before.window / 2.0);
        let window = (BETA * before.window).min(held).max(min_window(segment) as f64);
        // A flow that is losing ground gives way sooner (section 4.7).
        let plateau = if held < before.plateau { held * (1.0 + BETA) / 2.0 } else { held };
        let window = window.min(self.now.window);
        self.now =
            State { window, threshold: window, hystart: None, prior: held, plateau, epoch: None };
    }

    fn on_persistent_congestion(&mut self, segment: usize) {
        self.now =
            State { window: min_window(segment) as f64, plateau: 0.0, epoch: None, ..self.now };
    }

    fn undo(&mut self) {
        if self.now.window < self.before_cut.window {
            self.now = self.before_cut;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::MILLISECOND;

    /// Runs whole round trips from `now`, and returns the window in segments after them.
    fn run(cubic: &mut Cubic, now: &mut Nanos, round_trip: Nanos, rounds: u32) -> usize {
        for _ in 0..10 * rounds {
            *now += round_trip / 10;
            let (cells, sent_at) = (cubic.window() / 10, now.saturating_sub(round_trip));
            cubic.on_acked(Acked {
                now: *now,
                cells,
                sent_at,
                sample: None,
                round_trip,
                is_queueing: false,
                segment: 26,
            });
        }
        cubic.window() / 26
    }

    #[test]
    fn on_a_long_path_the_window_returns_to_its_plateau_in_the_time_that_the_rfc_gives() {
        let (mut cubic, mut now) = (Cubic::new(1001 * 26), 0);
        cubic.on_lost(true, 26, 26);
        // K is the cube root of 300 / 0.4, which is 9.1 s.
        let windows =
            [0, 45, 46, 50].map(|rounds| run(&mut cubic, &mut now, 100 * MILLISECOND, rounds));
        assert_eq!(windows, [700, 961, 999, 1050]);
    }

    #[test]
    fn on_a_short_path_it_grows_as_fast_as_reno() {
        let (mut cubic, mut now) = (Cubic::new(101 * 26), 0);
        cubic.on_lost(true, 26, 26);
        assert_eq!(
            [20, 36, 20].map(|rounds| run(&mut cubic, &mut now, MILLISECOND, rounds)),
            [81, 100, 120]
        );
    }

    #[test]
    fn slow_start_gives_back_what_it_has_overshot_by_and_a_needless_cut_is_undone() {
        let mut cubic = Cubic::new(1000);
        let windows = [(true, 26), (false, 400), (false, 900)].map(|(is_first, lost)| {
            cubic.on_lost(is_first, lost, 26);
            cubic.window()
        });
        assert!(windows == [700, 600, 500] && !cubic.is_in_slow_start());
        cubic.undo();
        assert!(cubic.window() == 1000 && cubic.is_in_slow_start());
    }
}
