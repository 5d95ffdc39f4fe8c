//! Global memory in the style of Split-C, built on the public API of endpoints and jobs.
//!
//! ```
//! use amcell::Endpoint;
//! use amcell::job::Job;
//! use amcell::splitc::{Layout, Memory};
//!
//! let mut builder = Endpoint::builder();
//! let memory = Memory::install(&mut builder);
//! let (mut endpoint, job) = Job::join(builder)?;
//!
//! let counts = memory.spread::<u64>(&mut endpoint, 100, Layout::Cyclic)?;
//! for index in 0..100 {
//!     memory.accumulate(&mut endpoint, counts.at(index), 1)?;
//! }
//! job.barrier(&mut endpoint)?;
//! assert_eq!(memory.read(&mut endpoint, counts.at(42))?, job.size() as u64);
//! job.finish(endpoint)?;
//! # Ok::<(), amcell::splitc::Error>(())
//! ```
//!
//! Accesses from one rank to one owner take effect in the order made, each element at once, and
//! only while the owner polls, unless the region is [mapped](Mapped). Nothing else is ordered without
//! a [`sync`](Memory::sync), a [`barrier`](crate::job::Team::barrier) or a [`Lock`].

mod access;
mod allocate;
mod barrier;
mod element;
mod error;
mod foreign;
mod heap;
mod lock;
mod operations;
#[cfg(target_os = "linux")]
mod pages;
mod pointer;
mod region;
mod replicated;
mod segment;
mod shared;
mod sync;
mod wire;

pub use access::Stride;
pub use element::Element;
pub use error::{Error, Result};
#[doc(hidden)]
pub use foreign::{Atomic, Mark};
pub use lock::Lock;
#[cfg(target_os = "linux")]
pub use pages::{SharedCell, SharedPages};
pub use pointer::GlobalPtr;
pub use region::{Layout, Mapped, Region, Spread};
pub use replicated::Replicated;

use crate::job::Job;
use crate::{Builder, Context, State};

/// The global memory layer of one endpoint, which must join a [`Job`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Memory {
    key: State<shared::Shared>,
    locks: State<lock::Locks>,
    counter: u64,
}

impl Memory {
    /// Adds the layer to an endpoint, or finds it if it is there.
    pub fn install(builder: &mut Builder) -> Self {
        let found = builder.find_state().zip(builder.find_state());
        let (key, locks) =
            found.unwrap_or_else(|| (shared::install(builder), lock::install(builder)));
        Self { key, locks, counter: shared::PLAIN }
    }

    fn job(self, context: &mut Context) -> Result<Job> {
        if let Some(job) = context.state(self.key)?.job {
            return Ok(job);
        }
        // The layer is installed before there is a job.
        let job = Job::of(context)?;
        context[self.key].job = Some(job);
        job.complete_in_barriers(context, barrier::Accesses(self.key))?;
        Ok(job)
    }
}
