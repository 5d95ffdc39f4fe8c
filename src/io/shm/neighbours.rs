//! The table of an endpoint's neighbours.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::os::fd::RawFd;

use super::MAX_NEIGHBOURS;
use super::blocks::Loan;
use super::door::Meeting;
use super::neighbour::Neighbour;
use crate::record::RingId;

/// A [`RingId`] is a neighbour's place here, plus a serial number so that the next one in that
/// place has another.
#[derive(Default)]
pub(super) struct Neighbours {
    pub places: Vec<Option<Neighbour>>,
    by_fd: HashMap<RawFd, usize>,
    serial: u32,
}

impl Neighbours {
    pub fn len(&self) -> usize {
        self.by_fd.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Neighbour> {
        self.places.iter().flatten()
    }

    pub fn add(&mut self, meeting: Meeting) -> RingId {
        let place = self.places.iter().position(Option::is_none).unwrap_or(self.places.len());
        debug_assert!(place < MAX_NEIGHBOURS);
        self.serial = self.serial % (u32::MAX / MAX_NEIGHBOURS as u32) + 1;
        let id = self.serial * MAX_NEIGHBOURS as u32 + place as u32;
        let id = RingId(NonZeroU32::new(id).expect("serial numbers start at 1"));
        let neighbour = Neighbour::new(id, meeting);
        self.by_fd.insert(neighbour.raw_fd(), place);
        self.places.resize_with(self.places.len().max(place + 1), || None);
        self.places[place] = Some(neighbour);
        id
    }

    /// Takes out one that has hung up, and has nothing left to be read.
    pub fn remove_gone(&mut self) -> Option<Neighbour> {
        let gone = self.places.iter_mut().find_map(|place| place.take_if(|it| it.is_gone()))?;
        self.by_fd.remove(&gone.raw_fd());
        while self.places.pop_if(|last| last.is_none()).is_some() {}
        Some(gone)
    }

    #[inline(always)]
    pub fn get(&mut self, id: RingId) -> Option<&mut Neighbour> {
        let found = self.places.get_mut(id.0.get() as usize % MAX_NEIGHBOURS)?.as_mut();
        found.filter(|neighbour| neighbour.route.ring == Some(id))
    }

    /// Whether the block of `loan` can be used again.
    #[inline]
    pub fn has_returned(&mut self, loan: &Loan) -> bool {
        self.get(loan.ring).is_none_or(|it| it.has_read(loan.position))
    }

    pub fn with_fd(&mut self, fd: RawFd) -> Option<&mut Neighbour> {
        self.places[*self.by_fd.get(&fd)?].as_mut()
    }

    /// The rings to the endpoint at `remote`. If two have called each other at once, either pair
    /// will do.
    pub fn ring_to(&self, remote: SocketAddr) -> Option<RingId> {
        self.iter().find(|it| it.route.remote == remote && !it.has_hung_up())?.route.ring
    }
}
