//! Numbers that differ between processes, and need not be secret.

use std::hash::{BuildHasher, RandomState};

/// A new generator. fastrand's own for the thread is the program's, which may have seeded it.
pub(crate) fn rng() -> fastrand::Rng {
    fastrand::Rng::with_seed(RandomState::new().hash_one(()))
}
