//! What the sockets of a group share.
//!
//! The kernel steers a datagram to its member, but gives an ICMP error to whichever its addresses hash to.
//! So a member passes each such report on to the others.

use std::collections::VecDeque;
use std::net::{SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::Waker;

use crate::route::{Fault, Route};
use crate::unwind::lock;

/// Further reports for a member are dropped. Each probe of a dead peer brings another.
const MAX_REPORTS: usize = 4096;

/// A socket's part in its group.
pub(super) struct Membership {
    index: usize,
    members: Arc<[Member]>,
    /// Whom the last report that was taken is about.
    pub origin: Route,
}

struct Member {
    /// The sockets stay open together, as the kernel renumbers them when one closes.
    _socket: UdpSocket,
    reports: Mutex<VecDeque<(SocketAddr, Fault)>>,
    has_reports: AtomicBool,
    waker: Waker,
}

impl Membership {
    /// Makes a group at `address` from a copy of each member's socket, and the way to end its sleep.
    pub fn all(
        address: SocketAddr,
        members: Vec<(UdpSocket, Waker)>,
    ) -> impl Iterator<Item = Self> {
        let members = Arc::<[_]>::from_iter(members.into_iter().map(|(socket, waker)| Member {
            _socket: socket,
            reports: Mutex::default(),
            has_reports: false.into(),
            waker,
        }));
        let origin = Route::to(address);
        (0..members.len()).map(move |index| Self { index, members: Arc::clone(&members), origin })
    }

    #[cold]
    pub fn pass_on(&self, remote: SocketAddr, fault: Fault) {
        for (_, member) in self.members.iter().enumerate().filter(|it| it.0 != self.index) {
            let mut reports = lock(&member.reports);
            if reports.len() < MAX_REPORTS {
                reports.push_back((remote, fault));
            }
            if !member.has_reports.swap(true, Ordering::SeqCst) {
                member.waker.wake_by_ref();
            }
        }
    }

    #[inline]
    pub fn has_reports(&self) -> bool {
        self.members[self.index].has_reports.load(Ordering::SeqCst)
    }

    /// The next report that another member has passed on.
    #[cold]
    pub fn take_report(&mut self) -> Option<Fault> {
        let member = &self.members[self.index];
        let mut reports = lock(&member.reports);
        let report = reports.pop_front();
        member.has_reports.store(!reports.is_empty(), Ordering::SeqCst);
        let (remote, fault) = report?;
        self.origin = Route::to(remote);
        Some(fault)
    }
}
