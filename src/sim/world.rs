//! The simulation's state, and the scheduler that lets one thread run at a time.

use std::any::Any;
use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};

use super::faults::FaultInjector;
use super::nat::Nat;
use crate::route::Fault;
use crate::runtime::{BackgroundProgress, Clock, Host, KEEPER_INTERVAL};
use crate::time::{NEVER, Nanos, SECOND, nanos};
use crate::unwind::lock;

/// Waits that reach this time fail, so a test that is stuck ends rather than hangs.
const TIME_LIMIT: Nanos = 3600 * SECOND;

thread_local! {
    /// Which task this thread is. Task 0 is whoever made the network.
    pub(super) static TASK: Cell<usize> = const { Cell::new(0) };
}

pub(super) type Filter = Box<dyn FnMut(SocketAddr, SocketAddr, &[u8]) -> bool + Send>;

pub(super) enum PacketContent {
    Bytes(Vec<u8>),
    Fault(Fault),
}

pub(super) struct Packet {
    pub from: SocketAddr,
    pub to: SocketAddr,
    pub content: PacketContent,
}

pub(super) struct Port {
    /// Tells this endpoint from an earlier one at the same address.
    pub serial: u64,
    pub inbox: VecDeque<Packet>,
    pub is_woken: bool,
}

/// What a task waits for, besides its deadline.
#[derive(Clone, Copy)]
pub(super) enum WaitFor {
    Time,
    Port(SocketAddr),
    Task(usize),
}

pub(super) struct TaskState {
    /// `None` while the task runs, and once it has finished.
    pub parked: Option<(WaitFor, Nanos)>,
    pub is_finished: bool,
    pub baton: Arc<Condvar>,
}

pub(super) struct World {
    pub injector: FaultInjector,
    pub ports: BTreeMap<SocketAddr, Port>,
    pub isolated: BTreeSet<SocketAddr>,
    pub nat: Nat,
    pub tasks: Vec<TaskState>,
    pub filter: Option<Filter>,
    pub serial: u64,
    pub is_over: bool,
    in_transit: BTreeMap<(Nanos, u64), Packet>,
    running: usize,
    kept: Vec<Weak<dyn BackgroundProgress>>,
    /// When the simulated keeper next makes its round.
    visit_at: Nanos,
    /// How many free ports have been looked for in turn.
    ports_tried: usize,
    /// A panic of the filter's, which waits to be raised where it can do no harm.
    pub filter_panic: Option<Box<dyn Any + Send>>,
}

pub(super) struct Simulation {
    pub seed: u64,
    now: Arc<AtomicU64>,
    clock: Clock,
    world: Mutex<World>,
}

impl World {
    /// A port from 32,768 up that nothing at `ip` is bound to.
    pub fn free_port(&mut self, ip: IpAddr) -> Option<u16> {
        // Each search goes on from where the last one ended, so none walks past all ports in use.
        let others = std::iter::repeat_with(|| {
            self.ports_tried += 1;
            u16::MAX - (self.ports_tried % 32_768) as u16
        });
        (std::iter::once(32_768 + (self.serial % 16_384) as u16).chain(others.take(32_768)))
            .find(|&port| !self.ports.contains_key(&SocketAddr::new(ip, port)))
    }

    /// Asks the filter about a datagram. That runs in the middle of an endpoint's send, so a panic
    /// is held back, and the filter is removed.
    pub fn passes(&mut self, from: SocketAddr, to: SocketAddr, datagram: &[u8]) -> bool {
        let Some(passes) = &mut self.filter else { return true };
        catch_unwind(AssertUnwindSafe(|| passes(from, to, datagram))).unwrap_or_else(|panic| {
            self.filter = None;
            self.filter_panic = Some(panic);
            true
        })
    }

    pub fn send(&mut self, now: Nanos, from: SocketAddr, to: SocketAddr, datagram: &[u8]) {
        if self.isolated.contains(&from) || self.isolated.contains(&to) {
            return;
        }
        self.injector.carry(now, to, datagram, |delay, bytes| {
            self.serial += 1;
            self.in_transit.insert(
                (now + delay, self.serial),
                Packet { from, to, content: PacketContent::Bytes(bytes) },
            );
        });
    }

    fn deliver_until(&mut self, now: Nanos) {
        while let Some(entry) = self.in_transit.first_entry().filter(|entry| entry.key().0 <= now) {
            let mut packet = entry.remove();
            if self.port_behind(packet.to).is_none() {
                packet = Packet {
                    from: packet.to,
                    to: packet.from,
                    content: PacketContent::Fault(Fault::PortClosed),
                };
            }
            if let Some(port) = self.port_behind(packet.to) {
                port.inbox.push_back(packet);
            }
        }
    }

    fn port_behind(&mut self, public: SocketAddr) -> Option<&mut Port> {
        self.ports.get_mut(&self.nat.private(public)?)
    }

    fn can_run(&self, now: Nanos, task: usize) -> bool {
        self.tasks[task].parked.is_some_and(|(awaited, deadline)| {
            deadline <= now
                || match awaited {
                    WaitFor::Task(other) => self.tasks[other].is_finished,
                    _ if self.is_over => true,
                    WaitFor::Time => false,
                    WaitFor::Port(address) => self
                        .ports
                        .get(&address)
                        .is_none_or(|port| port.is_woken || !port.inbox.is_empty()),
                }
        })
    }
}

impl Simulation {
    pub fn new(seed: u64, injector: FaultInjector) -> Self {
        let first = TaskState { parked: None, is_finished: false, baton: Arc::default() };
        let world = World {
            injector,
            ports: BTreeMap::new(),
            isolated: BTreeSet::new(),
            nat: Nat::default(),
            tasks: vec![first],
            kept: Vec::new(),
            filter: None,
            serial: 0,
            is_over: false,
            in_transit: BTreeMap::new(),
            running: 0,
            visit_at: 0,
            ports_tried: 0,
            filter_panic: None,
        };
        let now = Arc::default();
        Self { seed, clock: Clock::simulated(Arc::clone(&now)), now, world: Mutex::new(world) }
    }

    pub fn world(&self) -> MutexGuard<'_, World> {
        lock(&self.world)
    }

    pub fn now(&self) -> Nanos {
        self.now.load(Ordering::Relaxed)
    }

    /// Lets the other tasks and the clock run until the wait is over.
    pub fn park(&self, awaited: WaitFor, deadline: Nanos) -> io::Result<()> {
        let mut world = self.world();
        if let Some(panic) = world.filter_panic.take_if(|_| !std::thread::panicking()) {
            drop(world);
            resume_unwind(panic);
        }
        let me = TASK.get();
        if world.running != me {
            return Err(io::Error::other(
                "only a network's own threads can wait on it; use Network::spawn",
            ));
        }
        world.tasks[me].parked = Some((awaited, deadline));
        let world = self.await_baton(self.pass_baton(world), me);
        if world.is_over {
            return Err(io::Error::other(format!(
                "the simulated network (seed {}) was dropped, or has run for an hour of its time",
                self.seed
            )));
        }
        Ok(())
    }

    pub fn await_baton<'a>(
        &self,
        world: MutexGuard<'a, World>,
        me: usize,
    ) -> MutexGuard<'a, World> {
        let baton = Arc::clone(&world.tasks[me].baton);
        baton.wait_while(world, |world| world.running != me).unwrap_or_else(PoisonError::into_inner)
    }

    /// Hands over to the next task that can run, moving the clock on until there is one.
    pub fn pass_baton<'a>(&'a self, mut world: MutexGuard<'a, World>) -> MutexGuard<'a, World> {
        loop {
            let now = self.now();
            let count = world.tasks.len();
            let last = world.running;
            world.deliver_until(now);
            world.is_over |= now >= TIME_LIMIT;
            let mut others_first = (1..=count).map(|step| (last + step) % count);
            // When it is all over, tasks that only wait for each other are let go as well.
            let stuck =
                || (0..count).find(|&task| world.is_over && world.tasks[task].parked.is_some());
            if let Some(next) = others_first.find(|&task| world.can_run(now, task)).or_else(stuck) {
                (world.running, world.tasks[next].parked) = (next, None);
                if next != last {
                    world.tasks[next].baton.notify_one();
                }
                return world;
            }
            if world.visit_at <= now {
                world.visit_at = now + nanos(KEEPER_INTERVAL);
                world.kept.retain(|endpoint| endpoint.strong_count() > 0);
                let kept = world.kept.clone();
                drop(world);
                kept.iter().filter_map(Weak::upgrade).for_each(|endpoint| endpoint.visit());
                world = self.world();
                continue;
            }
            let arrival = world.in_transit.first_key_value().map_or(NEVER, |(key, _)| key.0);
            let deadlines = world.tasks.iter().filter_map(|task| Some(task.parked?.1));
            self.now
                .store(deadlines.fold(arrival.min(world.visit_at), Nanos::min), Ordering::Relaxed);
        }
    }
}

impl Host for Simulation {
    fn clock(&self) -> Clock {
        self.clock.clone()
    }

    fn random(&self) -> Option<u64> {
        Some(self.world().injector.rng.u64(..))
    }

    fn keep(&self, endpoint: Weak<dyn BackgroundProgress>) -> io::Result<()> {
        self.world().kept.push(endpoint);
        Ok(())
    }
}
