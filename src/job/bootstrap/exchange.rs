//! What amcell needs of a launcher.

use std::time::Instant;

use super::parse::Result;

pub(super) const LATE: &str = "within the join timeout, which AMCELL_JOIN_TIMEOUT sets in seconds";
pub(super) const CHILD: &str = "a program that a rank starts cannot join the rank's job";

/// A way for ranks to trade a few words, without being connected.
pub(super) trait Exchange: Send {
    /// This process's rank, and how many there are.
    fn place(&self) -> (usize, usize);

    /// Gives `word`, unless it is empty, and returns once every rank has called this. A word has no space or `=`.
    fn share(&mut self, round: &str, word: &str, deadline: Instant) -> Result<()>;

    /// The word that `rank` has given in a round that is over.
    fn get(&mut self, round: &str, rank: usize, deadline: Instant) -> Result<String>;

    /// Ends a join, once every rank has called this.
    fn finish(&mut self, deadline: Instant) -> Result<()> {
        self.share("ready", "", deadline)
    }

    /// Runs at the end of a join, whether or not that has succeeded.
    fn clean_up(&mut self) {}

    /// Says that if this rank fails now, another has failed first.
    fn excuse(&mut self) {}

    /// Says that this rank may now leave. Until then, most launchers end the job if it does.
    fn finalize(&mut self) {}
}

/// The exchange of a job of one, which has only its latest word to remember.
#[derive(Default)]
pub(super) struct Alone(String);

impl Exchange for Alone {
    fn place(&self) -> (usize, usize) {
        (0, 1)
    }

    fn share(&mut self, _: &str, word: &str, _: Instant) -> Result<()> {
        self.0 = word.into();
        Ok(())
    }

    fn get(&mut self, _: &str, _: usize, _: Instant) -> Result<String> {
        Ok(self.0.clone())
    }
}
