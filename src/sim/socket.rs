//! An endpoint's transport on a simulated network.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::Duration;

use super::world::{PacketContent, Port, Simulation, WaitFor, World};
use crate::io::{Arrival, Spin, Transport};
use crate::route::{DatagramSink, Fault, Route};
use crate::time::{MICROSECOND, NEVER, Nanos, nanos};
use crate::wire::cell::Cell;
use crate::wire::{ETHERNET_CELLS, MAX_CARRIED_CELLS};

/// A program that reads nothing this often at one instant is spinning, so time moves on for it.
const SPIN_READS: u32 = 64;
const SPIN_STEP: Nanos = 100 * MICROSECOND;

pub(super) struct SimSocket {
    /// The last datagram read, and where it came from.
    last_read: (Route, Vec<u8>),
    simulation: Arc<Simulation>,
    address: SocketAddr,
    serial: u64,
    max_carried_cells: usize,
    /// The instant of the last read that found nothing, and how many did at that instant.
    empty_reads: (Nanos, u32),
}

impl SimSocket {
    pub fn bind(simulation: Arc<Simulation>, mut address: SocketAddr) -> io::Result<Self> {
        let mut world = simulation.world();
        if address.port() == 0 {
            address.set_port(world.free_port(address.ip()).ok_or(io::ErrorKind::AddrInUse)?);
        }
        if world.ports.contains_key(&address) {
            return Err(io::ErrorKind::AddrInUse.into());
        }
        world.serial += 1;
        let serial = world.serial;
        world.ports.insert(address, Port { serial, inbox: VecDeque::new(), is_woken: false });
        let is_jumbo = world.injector.faults.has_datagram_limit();
        drop(world);
        Ok(Self {
            max_carried_cells: if is_jumbo { MAX_CARRIED_CELLS } else { ETHERNET_CELLS },
            simulation,
            address,
            serial,
            last_read: (Route::to(address), Vec::new()),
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

impl DatagramSink for SimSocket {
    fn send(&mut self, route: &Route, cells: &[Cell], per_datagram: usize) -> Result<(), Fault> {
        let mut world = self.simulation.world();
        self.port(&mut world).ok_or(Fault::Dropped)?;
        let from = world.nat.public(self.address);
        let to = route.remote;
        for datagram in cells.chunks(per_datagram) {
            let bytes = bytemuck::cast_slice(datagram);
            if world.passes(from, to, bytes) {
                world.send(self.simulation.now(), from, to, bytes);
            }
        }
        Ok(())
    }
}

impl Transport for SimSocket {
    fn receive(&mut self, now: Nanos, _: Spin) -> io::Result<Option<Arrival<'_>>> {
        let packet = self.port(&mut self.simulation.world()).ok_or_else(killed)?.inbox.pop_front();
        let Some(packet) = packet else {
            let reads = if self.empty_reads.0 == now { self.empty_reads.1 + 1 } else { 1 };
            self.empty_reads = (now, reads);
            if reads > SPIN_READS {
                self.simulation.park(WaitFor::Port(self.address), now + SPIN_STEP)?;
                self.empty_reads = (self.simulation.now(), SPIN_READS - 2);
            }
            return Ok(None);
        };
        Ok(Some(match packet.content {
            PacketContent::Fault(fault) => Arrival::Fault(packet.from, fault),
            PacketContent::Bytes(bytes) => {
                self.last_read = (Route::to(packet.from), bytes);
                let (route, bytes) = &mut self.last_read;
                match bytemuck::try_cast_slice_mut(bytes) {
                    Ok(cells @ [_, ..]) => Arrival::Cells(route, cells),
                    _ => Arrival::Malformed,
                }
            }
        }))
    }

    fn wait(&mut self, timeout: Option<Duration>) -> io::Result<bool> {
        let deadline = timeout.map_or(NEVER, |timeout| self.simulation.now() + nanos(timeout));
        self.simulation.park(WaitFor::Port(self.address), deadline)?;
        self.empty_reads.1 = 0;
        let mut world = self.simulation.world();
        let port = self.port(&mut world).ok_or_else(killed)?;
        port.is_woken = false;
        Ok(!port.inbox.is_empty())
    }

    fn route_to(&mut self, remote: SocketAddr) -> io::Result<Route> {
        Ok(Route::to(remote))
    }

    fn local_addr(&self) -> SocketAddr {
        self.address
    }

    fn buffer_bytes(&self) -> usize {
        8 << 20
    }

    fn max_carried_cells(&self) -> usize {
        self.max_carried_cells
    }

    fn waker(&self) -> Waker {
        Arc::new(SimWaker(Arc::clone(&self.simulation), self.address)).into()
    }

    fn descriptor(&self) -> io::Result<OwnedFd> {
        Err(io::Error::new(io::ErrorKind::Unsupported, "a simulated endpoint has no descriptor"))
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
