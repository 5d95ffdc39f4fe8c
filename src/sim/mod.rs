//! A seeded, faulty network in virtual time, for testing handlers.
//!
//! Bind endpoints with [`Builder::bind_simulated`](crate::Builder::bind_simulated) and use them as
//! usual. Time passes only while everything waits, so a 30 s timeout takes a few milliseconds, and
//! the same seed gives the same run.
//!
//! ```
//! use amcell::sim::{Faults, Network};
//! use amcell::{Endpoint, RequestId};
//!
//! const ADD: RequestId<u64> = RequestId::named("add");
//!
//! let network = Network::new(7, Faults::hostile());
//! let mut builder = Endpoint::builder();
//! let sum = builder.state(0);
//! builder.on_request_with(ADD, sum, |sum, _, n| *sum += n);
//! let mut server = builder.bind_simulated(&network, "10.0.0.1:5348")?;
//! let server = network.spawn(move || server.poll_until(|server| server[sum] == 5050));
//!
//! let mut client = Endpoint::builder().bind_simulated(&network, "10.0.0.2:0")?;
//! let peer = client.connect("10.0.0.1:5348")?;
//! for n in 1..=100 {
//!     client.request(peer, ADD, n)?;
//! }
//! server.join()?;
//! # Ok::<(), amcell::Error>(())
//! ```

mod faults;
mod nat;
mod socket;
mod world;

use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;
use std::{fmt, io};

pub use faults::Faults;

use crate::io::Transport;
use crate::runtime::Host;
use crate::time::{NEVER, nanos};
use crate::unwind::lock;
use world::{Simulation, TASK, WaitFor};

/// A simulated network. Dropping it makes every wait on it fail, and waits for its tasks to end.
///
/// Waits also fail after an hour of virtual time, so a stuck test ends. If the network is dropped
/// by a panic, it prints its seed.
pub struct Network {
    simulation: Arc<Simulation>,
    threads: Mutex<Vec<(usize, JoinHandle<()>)>>,
}

impl Network {
    /// A network whose every random choice follows from `seed`.
    pub fn new(seed: u64, faults: Faults) -> Self {
        let simulation = Arc::new(Simulation::new(seed, faults::FaultInjector::new(seed, faults)));
        Self { simulation, threads: Mutex::default() }
    }

    /// Changes the faults from now on.
    pub fn set_faults(&self, faults: Faults) {
        self.simulation.world().injector.faults = faults;
    }

    /// Shows `passes` the sender, receiver and bytes of each datagram that an endpoint sends, and
    /// drops those for which it returns false. It must not call the network or an endpoint. If it
    /// panics, the panic is raised at the next wait on the network.
    pub fn set_filter(
        &self,
        passes: impl FnMut(SocketAddr, SocketAddr, &[u8]) -> bool + Send + 'static,
    ) {
        self.simulation.world().filter = Some(Box::new(passes));
    }

    /// Cuts the endpoint at `address` off from all others, or lets it back.
    pub fn set_isolated(&self, address: SocketAddr, isolated: bool) {
        let set = &mut self.simulation.world().isolated;
        if isolated {
            set.insert(address)
        } else {
            set.remove(&address)
        };
    }

    /// Has the others see the endpoint that is bound to `address` at `public`, as a NAT would. The
    /// address at which they saw it before becomes a closed port. The filter and
    /// [`set_isolated`](Self::set_isolated) know the endpoint by its public address.
    pub fn set_public_address(&self, address: SocketAddr, public: SocketAddr) {
        self.simulation.world().nat.map(address, public);
    }

    /// Closes the port at `address` with no word to its peers, as SIGKILL would. The endpoint's
    /// calls fail from then on, and the address can be bound again.
    pub fn kill(&self, address: SocketAddr) {
        self.simulation.world().ports.remove(&address);
    }

    /// Sends any bytes, from any address, subject to the faults.
    pub fn inject(&self, from: SocketAddr, to: SocketAddr, datagram: &[u8]) {
        self.simulation.world().send(self.simulation.now(), from, to, datagram);
    }

    /// The virtual time since the network was made.
    pub fn elapsed(&self) -> Duration {
        Duration::from_nanos(self.simulation.now())
    }

    /// Lets virtual time pass. The caller's endpoints are meanwhile like those of a program that
    /// computes without polling.
    ///
    /// # Errors
    /// If the network's hour is up, or the thread is not one of its own.
    pub fn sleep(&self, duration: Duration) -> io::Result<()> {
        self.simulation.park(WaitFor::Time, self.simulation.now() + nanos(duration))
    }

    /// Runs `body` as another program on the network. Tasks are threads that take turns: one runs
    /// until it waits on an endpoint, so a task must not block in any other way.
    ///
    /// # Panics
    /// If the system cannot start a thread.
    pub fn spawn<T: Send + 'static>(&self, body: impl FnOnce() -> T + Send + 'static) -> Task<T> {
        let mut world = self.simulation.world();
        let index = world.tasks.len();
        world.tasks.push(world::TaskState {
            parked: Some((WaitFor::Time, 0)),
            is_finished: false,
            baton: Arc::default(),
        });
        drop(world);
        let task =
            Task { simulation: Arc::clone(&self.simulation), index, outcome: Arc::default() };
        let simulation = Arc::clone(&self.simulation);
        let outcome = Arc::clone(&task.outcome);
        let thread = std::thread::spawn(move || {
            TASK.set(index);
            drop(simulation.await_baton(simulation.world(), index));
            let result = catch_unwind(AssertUnwindSafe(body));
            *lock(&outcome) = Some(result);
            // An endpoint in the result may wait as it is dropped, which needs the baton.
            drop(outcome);
            let mut world = simulation.world();
            world.tasks[index].is_finished = true;
            drop(simulation.pass_baton(world));
        });
        lock(&self.threads).push((index, thread));
        task
    }

    pub(crate) fn bind(&self, address: SocketAddr) -> io::Result<Box<dyn Transport>> {
        Ok(Box::new(socket::SimSocket::bind(Arc::clone(&self.simulation), address)?))
    }

    pub(crate) fn host(&self) -> Arc<dyn Host> {
        Arc::<Simulation>::clone(&self.simulation)
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the simulated network's seed was {}", self.simulation.seed);
        }
        self.simulation.world().is_over = true;
        for (index, thread) in
            lock(&self.threads).drain(..).filter(|(index, _)| *index != TASK.get())
        {
            // The error only repeats that the network is over.
            let _ = self.simulation.park(WaitFor::Task(index), NEVER);
            if self.simulation.world().tasks[index].is_finished {
                let _ = thread.join();
            }
        }
        let panic = self.simulation.world().filter_panic.take_if(|_| !std::thread::panicking());
        if let Some(panic) = panic {
            resume_unwind(panic);
        }
    }
}

impl fmt::Debug for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Network")
            .field("seed", &self.simulation.seed)
            .field("elapsed", &self.elapsed())
            .finish()
    }
}

/// A program running on a [`Network`]. Dropping the handle leaves it running.
pub struct Task<T> {
    simulation: Arc<Simulation>,
    index: usize,
    outcome: Arc<Mutex<Option<std::thread::Result<T>>>>,
}

impl<T> Task<T> {
    /// Lets the simulation run until the task returns.
    ///
    /// # Panics
    /// If the task panicked, or can never finish.
    pub fn join(self) -> T {
        let waited = self.simulation.park(WaitFor::Task(self.index), NEVER);
        let outcome = lock(&self.outcome).take();
        match outcome {
            Some(outcome) => outcome.unwrap_or_else(|panic| resume_unwind(panic)),
            None => panic!("the task cannot finish: {waited:?}"),
        }
    }
}

impl<T> fmt::Debug for Task<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Task").field(&self.index).finish()
    }
}
