//! Telling a new datagram from a late one, and a late one from one that is too late to read.

/// How a datagram's position compares with those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Age {
    Newest,
    /// It has been overtaken or repeated. The lanes drop whatever they have had before.
    Late,
    /// It is so far behind that its cells could be taken for later ones with the same numbers.
    Stale,
}

pub(super) struct ReplayWindow {
    /// The position just past the newest datagram.
    newest_end: u64,
    max_lateness_cells: u64,
}

impl ReplayWindow {
    pub fn new(max_lateness_cells: u64) -> Self {
        Self { newest_end: 0, max_lateness_cells }
    }

    /// The position that the next datagram will have, if none is lost.
    #[inline]
    pub fn next_position(&self) -> u64 {
        self.newest_end
    }

    /// Judges an authentic datagram of `cells` at `position`.
    #[inline(always)]
    pub fn record(&mut self, position: u64, cells: usize) -> Age {
        if position >= self.newest_end {
            self.newest_end = position.saturating_add(cells as u64);
            Age::Newest
        } else if self.newest_end - position > self.max_lateness_cells {
            Age::Stale
        } else {
            Age::Late
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_datagram_is_late_up_to_the_limit_and_stale_past_it() {
        let mut window = ReplayWindow::new(100);
        let ages = [0, 198, 198, 100, 99, 200, 100].map(|position| window.record(position, 2));
        use Age::*;
        assert_eq!(ages, [Newest, Newest, Late, Late, Stale, Newest, Stale]);
        assert_eq!([u64::MAX, 0].map(|position| window.record(position, 27)), [Newest, Stale]);
    }
}
