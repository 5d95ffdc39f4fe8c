//! Giving the core up in a wait that nothing will wake. An endpoint's own waits are in [`idle`](super::idle).

use std::cell::Cell;
use std::time::{Duration, Instant};

use super::idle::HOGGED_YIELD;

/// For how long a thread sleeps in place of yielding, once it has met one that keeps the core.
const HOGGED_TIME: Duration = Duration::from_millis(100);
/// The system adds about 50 µs.
const SHORT_SLEEP: Duration = Duration::from_micros(1);
/// How long a wait spins before it yields, and before it sleeps. The second outlasts the peer's sleep.
const SPIN_BEFORE_YIELD: Duration = Duration::from_micros(5);
const SPIN_BEFORE_SLEEP: Duration = Duration::from_micros(100);

thread_local! {
    static HOGGED_UNTIL: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Lets other threads run, once a wait that began at `since` has spun for a little. Call it in each round of
/// a loop that watches shared memory, as the process that it waits for may need this core.
///
/// Beside a thread that keeps the core it sleeps briefly, where a yield would cost a whole time slice.
pub fn give_way(since: Instant) {
    let now = Instant::now();
    if HOGGED_UNTIL.get().is_some_and(|until| now < until) {
        if now - since > SPIN_BEFORE_SLEEP {
            std::thread::sleep(SHORT_SLEEP);
        }
    } else if now - since > SPIN_BEFORE_YIELD {
        std::thread::yield_now();
        if now.elapsed() > Duration::from_nanos(HOGGED_YIELD) {
            HOGGED_UNTIL.set(Some(Instant::now() + HOGGED_TIME));
        }
    }
}
