//! An endpoint's transport on a simulated network.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};
use std::time::Duration;

use super::world::{Awaited, Content, Port, Simulation, World};
use crate::cell::Cell;
use crate::route::{Fault, Outlet, Route};
use crate::time::{MICROSECOND, NEVER, Nanos, nanos};
use crate::transport::{Arrival, Clock, Tend, Transport};

/// A program that reads nothing this often at one instant is spinning, so time moves on for it.
const SPIN_READS: u32 = 64;
const SPIN_STEP: Nanos = 100 * MICROSECOND;

pub(super) struct SimSocket {
    origin: Route,
    simulation: Arc<Simulation>,
    clock: Clock,
    address: SocketAddr,
    serial: u64,
    empty_reads: (Nanos, u32),
}

impl SimSocket {
    pub fn bind(
        simulation: Arc<Simulation>,
        clock: Clock,
        mut address: SocketAddr,
    ) -> io::Result<Self> {
        let mut world = simulation.world();
        if address.port() == 0 {
            let is_free =
                |&port: &u16| !world.ports.contains_key(&SocketAddr::new(address.ip(), port));
            let start = 32_768 + (world.serial % 16_384) as u16;
            address.set_port((start..=u16::MAX).find(is_free).ok_or(io::ErrorKind::AddrInUse)?);
        }
        if world.ports.contains_key(&address) {
            return Err(io::ErrorKind::AddrInUse.into());
        }
        world.serial += 1;
        let serial = world.serial;
        world.ports.insert(address, Port { serial, inbox: VecDeque::new(), is_woken: false });
        drop(world);
        Ok(Self {
            simulation,
            clock,
            address,
            serial,
            origin: Route::to(address),
            empty_reads: (0, 0),
        })
    }

    /// `None` once the endpoint has been killed.
    fn port<'a>(&self, world: &'a mut World) -> Option<&'a mut Port> {
        world.ports.get_mut(&self.address).filter(|port| port.serial == self.serial)
    }
}

fn killed() -> io::Error {
    io::Error::other("this endpoint was killed in the simulation")
}

impl Outlet for SimSocket {
    fn send(&mut self, route: &Route, cells: &[Cell], per_datagram: usize) -> Result<(), Fault> {
        let mut world = self.simulation.world();
        self.port(&mut world).ok_or(Fault::Dropped)?;
        for datagram in cells.chunks(per_datagram) {
            let (from, to, bytes) = (self.address, route.remote, bytemuck::cast_slice(datagram));
            if world.filter.as_mut().is_none_or(|passes| passes(from, to, bytes)) {
                world.send(self.simulation.now(), from, to, bytes);
            }
        }
        Ok(())
    }

    fn is_backed_up(&mut self) -> bool {
        false
    }

    fn receive_capacity(&self, _: &Route) -> usize {
        8 << 20
    }

    fn random(&mut self) -> Option<u64> {
        Some(self.simulation.world().weather.rng.u64(..))
    }
}

impl Transport for SimSocket {
    fn receive(&mut self, now: Nanos, buffer: &mut [Cell], _: bool) -> io::Result<Option<Arrival>> {
        let packet = self.port(&mut self.simulation.world()).ok_or_else(killed)?.inbox.pop_front();
        let Some(packet) = packet else {
            let reads = if self.empty_reads.0 == now { self.empty_reads.1 + 1 } else { 1 };
            self.empty_reads = (now, reads);
            if reads > SPIN_READS {
                self.simulation.park(Awaited::Port(self.address), now + SPIN_STEP)?;
                self.empty_reads = (self.simulation.now(), SPIN_READS - 2);
            }
            return Ok(None);
        };
        self.origin = Route::to(packet.from);
        Ok(Some(match packet.content {
            Content::Fault(fault) => Arrival::Fault(fault),
            Content::Bytes(bytes) => {
                match bytemuck::cast_slice_mut(buffer).get_mut(..bytes.len()) {
                    Some(start) => {
                        start.copy_from_slice(&bytes);
                        Arrival::of_bytes(bytes.len())
                    }
                    None => Arrival::Malformed,
                }
            }
        }))
    }

    fn origin(&self) -> Route {
        self.origin
    }

    fn wait(&mut self, timeout: Option<Duration>) -> io::Result<bool> {
        let deadline = timeout.map_or(NEVER, |timeout| self.simulation.now() + nanos(timeout));
        self.simulation.park(Awaited::Port(self.address), deadline)?;
        self.empty_reads.1 = 0;
        let mut world = self.simulation.world();
        let port = self.port(&mut world).ok_or_else(killed)?;
        port.is_woken = false;
        Ok(!port.inbox.is_empty())
    }

    fn route_to(&mut self, remote: SocketAddr) -> Option<Route> {
        Some(Route::to(remote))
    }

    fn local_addr(&self) -> SocketAddr {
        self.address
    }

    fn clock(&self) -> Clock {
        self.clock.clone()
    }

    fn waker(&self) -> Waker {
        Arc::new(SimWaker(Arc::clone(&self.simulation), self.address)).into()
    }

    fn descriptor(&self) -> io::Result<OwnedFd> {
        Err(io::Error::new(io::ErrorKind::Unsupported, "a simulated endpoint has no descriptor"))
    }

    fn keep(&self, endpoint: Weak<dyn Tend>) -> io::Result<()> {
        self.simulation.world().kept.push(endpoint);
        Ok(())
    }
}

impl Drop for SimSocket {
    fn drop(&mut self) {
        let mut world = self.simulation.world();
        if self.port(&mut world).is_some() {
            world.ports.remove(&self.address);
        }
    }
}

struct SimWaker(Arc<Simulation>, SocketAddr);

impl Wake for SimWaker {
    fn wake(self: Arc<Self>) {
        if let Some(port) = self.0.world().ports.get_mut(&self.1) {
            port.is_woken = true;
        }
    }
}
