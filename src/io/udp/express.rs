//! The express socket: a second socket on the endpoint's port, connected to its busiest peer.
//!
//! Being connected, it skips the route lookup. Being watched by epoll only around a sleep, it skips
//! the wake-up call. Together that is a sixth of a round trip. The kernel gives it all of its
//! peer's datagrams, so it is never closed while it may hold some.

use std::io;
use std::net::SocketAddr;

use mio::Registry;

use super::EXPRESS;
use super::bind::Bound;
use super::socket::Socket;
use crate::io::readiness::WatchForSleep;
use crate::logging::log_later;
use crate::route::{Route, canonical};

/// Sends in a row to one peer that earn it the express socket.
const EARNED_AFTER_SENDS: u32 = 128;
/// The port of the discard service (RFC 863), from which no endpoint's datagrams come.
const DISCARD_PORT: u16 = 9;

pub(super) struct Express {
    pub socket: Socket,
    /// The route that it is connected for, or `None` once it has been [parked](Self::park).
    route: Option<Route>,
    local: SocketAddr,
    watch: WatchForSleep,
}

impl Express {
    #[inline(always)]
    pub fn serves(&self, route: &Route) -> bool {
        self.route.as_ref() == Some(route)
    }

    #[inline(always)]
    pub fn before_read(&mut self, registry: &Registry) {
        self.watch.before_read(registry, self.socket.raw_fd());
    }

    #[inline(always)]
    pub fn after_read(&mut self) {
        self.watch.after_read();
    }

    pub fn is_parked(&self) -> bool {
        self.route.is_none()
    }

    #[cold]
    pub fn unwatch(&mut self, registry: &Registry) {
        self.watch.end(registry, self.socket.raw_fd());
    }

    /// Has epoll watch the socket. If that fails, the socket is parked, and must be dropped.
    pub fn before_sleep(&mut self, registry: &Registry) -> io::Result<()> {
        let fd = self.socket.raw_fd();
        self.watch.before_sleep(registry, fd, EXPRESS).inspect_err(|_| self.park())
    }

    /// Sends the peer's further datagrams to the main socket, by connecting this one to a port that
    /// sends nothing. Closing would not do that while a forked child has a copy of the descriptor.
    pub fn park(&mut self) {
        if let Some(mut route) = self.route.take() {
            route.remote.set_port(DISCARD_PORT);
            // If this fails, the socket is closed a little later all the same.
            let _ = self.socket.connect(&route);
        }
    }
}

/// Finds out which peer gets nearly all the traffic.
#[derive(Default)]
pub(super) struct BusiestPeer {
    /// The last route that the main socket sent to, and how many times in a row.
    streak: Option<(Route, u32)>,
    /// A route that has earned the express socket, and waits for a moment at which it can move.
    waiting: Option<Route>,
}

impl BusiestPeer {
    /// Counts a send by the main socket.
    #[inline(never)]
    pub fn on_send(&mut self, route: &Route) {
        let streak = self.streak.filter(|(last, _)| last == route);
        let sends = streak.map_or(1, |(_, sends)| sends.saturating_add(1));
        self.streak = Some((*route, sends));
        if sends == EARNED_AFTER_SENDS {
            self.waiting = Some(*route);
        }
    }

    #[inline(always)]
    pub fn end_streak(&mut self) {
        self.streak = None;
    }

    /// Whether the last send was by the main socket, so that an answer may come to it.
    #[inline(always)]
    pub fn has_streak(&self) -> bool {
        self.streak.is_some()
    }

    #[inline(always)]
    pub fn is_waiting(&self) -> bool {
        self.waiting.is_some()
    }

    /// Moves `express` to the route that is waiting. Both sockets must have been found empty.
    pub fn serve(
        &mut self,
        express: &mut Option<Express>,
        main: &Socket,
        bound: &Bound,
        registry: &Registry,
    ) {
        let Some(route) = self.waiting.take() else { return };
        let Some(local) = local_address(bound.address, &route) else { return };
        let outcome = match express {
            Some(old) if old.local == local => {
                old.socket.connect(&route).map(|()| old.route = Some(route))
            }
            Some(old) if old.route.is_some() => {
                // It is bound to another address. It is replaced once it has been found empty
                // again.
                old.park();
                self.waiting = Some(route);
                Ok(())
            }
            _ => {
                express.take().into_iter().for_each(|mut old| old.unwatch(registry));
                main.share_port(local, &route, bound.wanted_receive_bytes).and_then(|socket| {
                    let route = Some(route);
                    let mut new = Express { socket, route, local, watch: WatchForSleep::default() };
                    // Another event loop may be asleep on the endpoint's descriptor already.
                    new.before_sleep(registry).map(|()| *express = Some(new))
                })
            }
        };
        if let Err(error) = outcome {
            log_later!(Debug, "no connected socket for {}: {error}", route.remote);
        }
    }
}

/// The one address that a socket for `route` must be bound to, if that is known.
fn local_address(bound: SocketAddr, route: &Route) -> Option<SocketAddr> {
    let mut local = canonical(bound);
    local.set_ip(route.local.unwrap_or(local.ip()));
    // A link-local address means nothing without its interface, which is the peer's too.
    if let (SocketAddr::V6(local), SocketAddr::V6(remote)) = (&mut local, route.remote) {
        local.set_scope_id(local.scope_id().max(remote.scope_id()));
    }
    Some(local).filter(|local| !local.ip().is_unspecified())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_unbroken_run_of_sends_earns_the_express_socket_and_only_once() {
        let [a, b] = ["10.0.0.1:1", "10.0.0.1:2"].map(|text| Route::to(text.parse().unwrap()));
        let mut busiest = BusiestPeer::default();
        let mut send = |route, times| {
            (0..times).for_each(|_| busiest.on_send(route));
            busiest.waiting.take()
        };
        assert_eq!([send(&a, 127), send(&b, 1), send(&a, 127)], [None; 3]);
        assert_eq!([send(&a, 1), send(&a, 1000), send(&b, 128)], [Some(a), None, Some(b)]);
    }
}
