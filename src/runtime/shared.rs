//! The lock around an engine, which the program's thread shares with the keeper.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use super::clock::Clock;
use super::engine::Engine;
use super::host::Host;
use super::keeper::BackgroundProgress;
use super::stops::Stops;
use super::wake::WakeFlag;
use crate::fork::forks;
use crate::logging::log_later;
use crate::pool::Pool;
use crate::unwind::{lock, try_lock};

/// While this lives, none of the program's code may run: no handler, logger or destructor.
pub(crate) type Locked<'a> = MutexGuard<'a, Engine>;

/// The endpoint's handle to its engine.
#[derive(Clone)]
pub(crate) struct SharedEngine {
    kept: Arc<KeptEngine>,
    /// Declared after `kept`, so that it is dropped after it.
    _release: Arc<Release>,
    host: Arc<dyn Host>,
}

/// All that the keeper can reach of an endpoint.
struct KeptEngine {
    engine: Mutex<Engine>,
    /// The count of [`forks`] in the process whose keeper visits this engine.
    kept_at_fork: AtomicU64,
    pool: Pool,
    // The engine has these too, but is locked while the program sleeps.
    clock: Clock,
    stops: Arc<Stops>,
    wake_flag: Arc<WakeFlag>,
    /// Declared last, so that its end shows that the engine's sockets are closed.
    _life: Arc<()>,
}

/// Waits, as it is dropped, until its engine is gone. The keeper may hold that a moment longer than
/// the endpoint does, and the port must be free when the endpoint's drop returns.
struct Release(Weak<()>);

impl Drop for Release {
    fn drop(&mut self) {
        while self.0.strong_count() > 0 {
            std::thread::yield_now();
        }
    }
}

impl SharedEngine {
    /// Puts `engine` in the care of the host's keeper.
    pub fn new(engine: Engine, pool: Pool, host: Arc<dyn Host>) -> io::Result<Self> {
        let life = Arc::new(());
        let shared = Self {
            _release: Arc::new(Release(Arc::downgrade(&life))),
            kept: Arc::new(KeptEngine {
                pool,
                clock: engine.clock.clone(),
                stops: Arc::clone(&engine.stops),
                wake_flag: Arc::clone(&engine.wake_flag),
                engine: Mutex::new(engine),
                kept_at_fork: forks().into(),
                _life: life,
            }),
            host,
        };
        shared.keep()?;
        Ok(shared)
    }

    pub fn clock(&self) -> Clock {
        self.kept.clock.clone()
    }

    fn keep(&self) -> io::Result<()> {
        self.host.keep(Arc::<KeptEngine>::downgrade(&self.kept))
    }

    /// Whether this process has the engine from a `fork`, and has not used it. It is then still the
    /// parent's, and nothing may be sent or read for it here.
    #[inline(always)]
    pub fn is_inherited(&self) -> bool {
        self.kept.kept_at_fork.load(Relaxed) != forks()
    }

    /// Locks the engine to use it. A child that uses an inherited one takes it over, as a program
    /// does that binds its port and then becomes a daemon.
    #[inline(always)]
    pub fn lock(&self) -> Locked<'_> {
        if self.is_inherited() {
            self.take_over();
        }
        self.inspect()
    }

    /// Locks the engine only to look at it.
    #[inline(always)]
    pub fn inspect(&self) -> Locked<'_> {
        lock(&self.kept.engine)
    }

    #[cold]
    fn take_over(&self) {
        self.kept.kept_at_fork.store(forks(), Relaxed);
        if let Err(error) = self.inspect().leave_parent() {
            log_later!(Warn, "this process shares its port with its parent: {error}");
        }
        if let Err(error) = self.keep() {
            log_later!(
                Warn,
                "peers will take this process for dead while it does not poll: {error}"
            );
        }
    }
}

impl BackgroundProgress for KeptEngine {
    fn visit(&self) {
        self.pool.on_visit();
        // A program that sleeps in the endpoint holds the lock, and needs no help.
        if let Some(mut engine) = try_lock(&self.engine) {
            engine.make_progress();
        }
        if !self.stops.on_visit(self.clock.now()) {
            self.wake_flag.interrupt_sleep();
        }
    }
}
