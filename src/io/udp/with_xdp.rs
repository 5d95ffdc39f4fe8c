//! How the UDP transport reads when it has [AF_XDP](super::xdp) beside its sockets.

use std::io;

use super::xdp::{Xdp, explain};
use super::{Found, Source, Udp};
use crate::io::socket_schedule::SPIN_LOOKS;
use crate::route::{Fault, Route};
use crate::time::Nanos;

const HAS_XDP: &str = "only a transport that uses AF_XDP reads this way";

impl Udp {
    /// Takes this socket's datagrams on the interface with this `name` through AF_XDP.
    pub fn use_xdp(&mut self, name: &str) -> io::Result<()> {
        let xdp = Xdp::open(name, &self.bound, self.main.reads_local_address())
            .map_err(|error| explain(name, &error))?;
        // A nap could watch only the UDP socket.
        self.xdp = Some(Box::new(xdp));
        self.can_nap = Some(false);
        Ok(())
    }

    /// As [`Self::read`], from the rings and, when it is their turn, from the sockets.
    #[inline(never)]
    pub(super) fn read_with_xdp(
        &mut self,
        now: Nanos,
        may_spin: bool,
    ) -> io::Result<Option<Found>> {
        // While the socket gets everything, what is left in the rings is older, and goes first.
        let is_bulk = self.xdp().receives_bulk();
        let is_udp_due = self.xdp().on_read(now) && !is_bulk;
        if is_udp_due && let Some(found) = self.read_beside_xdp(now)? {
            return Ok(Some(found));
        }
        let is_udp_active =
            is_bulk || self.may_hold_more() || self.xdp().udp_schedule.is_active(now);
        let xdp = self.xdp.as_mut().expect(HAS_XDP);
        let buffer = &mut self.buffer[..];
        if xdp.await_frame(if may_spin && !is_udp_active { SPIN_LOOKS } else { 1 })
            && let Some(bytes) = xdp.receive(bytemuck::cast_slice_mut(buffer), self.poll.registry())
        {
            self.source = Source::Xdp;
            return Ok(Some(Found::Bytes(bytes as u32)));
        }
        if is_udp_active && !is_udp_due { self.read_beside_xdp(now) } else { Ok(None) }
    }

    /// Sends by AF_XDP, or returns `None` if `bytes` are for a socket.
    #[inline(always)]
    pub(super) fn send_by_xdp(
        &mut self,
        route: &Route,
        bytes: &[u8],
        segment: usize,
    ) -> Option<Result<(), Fault>> {
        let express = self.express.as_ref().map(|express| &express.socket);
        let is_idle = || express.into_iter().chain([&self.main]).all(|it| it.unsent_bytes() == 0);
        self.xdp.as_mut()?.send(route, (bytes, segment), is_idle)
    }

    fn read_beside_xdp(&mut self, now: Nanos) -> io::Result<Option<Found>> {
        let found = self.read_sockets(now, false)?;
        match found {
            Some(Found::Bytes(bytes)) => self.xdp().on_socket_read(bytes as usize),
            // The report may have changed a route, or its MTU.
            Some(Found::Fault(_)) => self.xdp().forget_next_hops(),
            None => self.xdp().on_socket_drained(),
        }
        Ok(found)
    }

    #[inline(always)]
    fn xdp(&mut self) -> &mut Xdp {
        self.xdp.as_mut().expect(HAS_XDP)
    }
}
