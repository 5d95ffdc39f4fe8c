//! How a connection comes to use shared memory.
//!
//! Set-up always goes by UDP, so addresses, keys and identities are proved as on any wire. Before its
//! join, the caller brings a pair of rings to the door that the challenge has named. Two rules then keep
//! everyone else out of the connection:
//!
//! - A side writes only to rings that are known to lead to its peer. The caller learns that from the
//!   welcome, and the callee from the next rule.
//! - A side takes records only from a ring that has brought an authentic datagram which says that it
//!   was written to a ring. By the first rule, nobody else has ever seen such a datagram.
//!
//! Two calls that cross have a pair each, and each direction may then use another.

use super::Connection;
use crate::record::RingId;
use crate::route::{DatagramSink, Route};
use crate::wire::Offer;

/// The rings that a connection holds, whether it uses them or not.
#[derive(Default)]
pub(super) struct Rings {
    /// What this side has brought to the peer's door.
    pub called: Option<RingId>,
    /// What the maker of this offer has brought to ours.
    admitted: Option<(RingId, Box<Offer>)>,
}

impl Connection {
    /// Keeps the `rings` that have come with the join of `theirs`, in place of an earlier join's.
    pub fn keep_rings(
        &mut self,
        rings: Option<RingId>,
        theirs: Offer,
        sink: &mut dyn DatagramSink,
    ) {
        let admitted = rings.map(|ring| (ring, Box::new(theirs)));
        if let Some((stale, _)) = std::mem::replace(&mut self.rings.admitted, admitted) {
            sink.hang_up(stale);
        }
    }

    pub fn has_admitted(&self, theirs: Offer) -> bool {
        self.rings.admitted.as_ref().is_some_and(|(_, offer)| **offer == theirs)
    }

    /// Has the connection write to the rings of its own call, as the welcome says that the peer has them.
    pub fn use_called_rings(&mut self) {
        self.route.ring = self.rings.called;
    }

    /// Notes that the peer has shown that it writes to `ring`. A connection that this opens writes to
    /// the other ring of that pair.
    pub fn set_peers_ring(&mut self, ring: RingId) {
        self.source.ring = Some(ring);
        if !self.is_open() {
            self.route.ring = Some(ring);
        }
    }

    /// Gives up the rings of this side's call, if the connection has opened without them. The peer
    /// cannot be using them, as nothing has been written there.
    pub fn take_spare_rings(&mut self) -> Option<RingId> {
        self.rings.called.take_if(|ring| self.route.ring != Some(*ring))
    }

    pub fn hang_up_rings(&mut self, sink: &mut dyn DatagramSink) {
        let Rings { called, admitted } = std::mem::take(&mut self.rings);
        for ring in called.into_iter().chain(admitted.map(|(ring, _)| ring)) {
            sink.hang_up(ring);
        }
    }

    /// Whether either direction goes through `ring`.
    pub fn uses_ring(&self, ring: RingId) -> bool {
        self.route.ring == Some(ring) || self.source.ring == Some(ring)
    }

    /// Whether the peer writes to a ring.
    #[inline(always)]
    pub fn is_neighbour(&self) -> bool {
        self.source.ring.is_some()
    }

    /// Records have no tag, so they are believed only from the ring that the peer is known to have.
    #[inline(always)]
    pub fn takes_records_from(&self, route: &Route) -> bool {
        self.is_open() && self.source.ring == route.ring
    }
}
