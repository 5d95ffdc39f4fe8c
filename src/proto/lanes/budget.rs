//! The memory that all of an endpoint's windows grow into, and its fair division.

/// All amounts are in cells.
pub(in crate::proto) struct Budget {
    total: usize,
    lent: usize,
    /// How many windows want a part.
    borrowers: usize,
}

/// What one window has from the [`Budget`].
#[derive(Default)]
pub(super) struct Loan {
    cells: u32,
    is_wanted: bool,
}

impl Loan {
    pub fn is_open(&self) -> bool {
        self.cells > 0 || self.is_wanted
    }
}

impl Budget {
    pub fn new(total: usize) -> Self {
        Self { total, lent: 0, borrowers: 0 }
    }

    /// Changes `loan` to the `wanted` cells, as far as they are free and within an equal share.
    /// Returns how many may be used from now on. Cells that are still `held` stay lent, so that
    /// nobody else is given their memory before it is free.
    pub(super) fn lend(&mut self, loan: &mut Loan, wanted: usize, held: usize) -> usize {
        let had = loan.cells as usize;
        let is_wanted = wanted > 0;
        self.borrowers += usize::from(is_wanted);
        self.borrowers -= usize::from(loan.is_wanted);
        let others = self.lent - had;
        let usable = wanted.min(self.total / self.borrowers.max(1)).min(self.total - others);
        let cells = usable.max(held.min(had));
        *loan = Loan { cells: cells as u32, is_wanted };
        self.lent = others + cells;
        debug_assert!(self.lent <= self.total);
        usable
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newcomer_gets_its_share_as_fast_as_the_first_frees_it() {
        let (mut budget, [mut first, mut second]) = (Budget::new(100), <[Loan; 2]>::default());
        assert_eq!(budget.lend(&mut first, 500, 0), 100);
        assert_eq!(budget.lend(&mut second, 500, 0), 0);
        assert_eq!([budget.lend(&mut first, 500, 80), budget.lend(&mut second, 500, 0)], [50, 20]);
        assert_eq!([budget.lend(&mut first, 500, 9), budget.lend(&mut second, 500, 0)], [50, 50]);
        assert_eq!([budget.lend(&mut first, 0, 0), budget.lend(&mut second, 500, 0)], [0, 100]);
        assert!(!first.is_open() && second.is_open());
    }
}
