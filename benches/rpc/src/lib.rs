//! What the two benchmarks share.

use tokio::runtime::{Builder, Runtime};

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Keeps this thread, and those that it starts, to one CPU.
pub fn pin(cpu: usize) {
    assert!(
        core_affinity::set_for_current(core_affinity::CoreId { id: cpu }),
        "there is no CPU {cpu}"
    );
}

/// A runtime with this many worker threads. With none, it runs on the thread that blocks on it.
pub fn runtime(workers: usize) -> Result<Runtime> {
    Ok(match workers {
        0 => Builder::new_current_thread().enable_all().build()?,
        _ => Builder::new_multi_thread().worker_threads(workers).enable_all().build()?,
    })
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
