//! The table of an endpoint's neighbours, and which of their rings it watches.
//!
//! An endpoint can have many neighbours, and mostly talks to few. The rings of the rest lie dormant:
//! polls pass them over, their memory is given back, and the doorbell wakes them.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::os::fd::RawFd;

use super::blocks::Loan;
use super::door::Meeting;
use super::neighbour::Neighbour;
use super::{FEW_NEIGHBOURS, MAX_NEIGHBOURS};
use crate::record::RingId;
use crate::route::Route;

/// A [`RingId`] is a neighbour's place here, plus a serial number so that the next one in that
/// place has another.
#[derive(Default)]
pub(super) struct Neighbours {
    pub places: Vec<Option<Neighbour>>,
    /// The places of those whose rings are not dormant.
    pub watched: Vec<usize>,
    by_fd: HashMap<RawFd, usize>,
    serial: u32,
}

impl Neighbours {
    pub fn len(&self) -> usize {
        self.by_fd.len()
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    /// Forgets them all. Their names are not given out again.
    pub fn clear(&mut self) {
        *self = Self { serial: self.serial, ..Self::default() };
    }

    pub fn iter(&self) -> impl Iterator<Item = &Neighbour> {
        self.places.iter().flatten()
    }

    pub fn watched(&self) -> impl Iterator<Item = &Neighbour> {
        self.watched.iter().flat_map(|&place| &self.places[place])
    }

    /// Lets the rings of quiet neighbours lie dormant, but for the few that were heard last.
    pub fn sweep(&mut self) {
        for neighbour in self.places.iter_mut().flatten() {
            neighbour.quiet_sweeps = neighbour.quiet_sweeps.saturating_add(1);
            neighbour.give_back_ring();
        }
        let at = |place: usize| self.places[place].as_ref().expect("it is watched");
        self.watched.sort_by_key(|&place| at(place).quiet_sweeps);
        let rests = |it: &Neighbour| it.quiet_sweeps > 1 && it.may_lie_dormant();
        let few = FEW_NEIGHBOURS.min(self.watched.len());
        self.watched.extract_if(few.., |place| rests(at(*place))).for_each(drop);
    }

    /// Answers the doorbell of the neighbour whose socket is `fd`, if there is one.
    pub fn on_doorbell(&mut self, fd: RawFd, has_hung_up: bool) {
        let Some(&place) = self.by_fd.get(&fd) else { return };
        self.places[place].iter_mut().for_each(|it| it.on_doorbell(has_hung_up));
        if !self.watched.contains(&place) {
            self.watched.push(place);
        }
    }

    pub fn add(&mut self, route: &Route, meeting: Meeting) -> RingId {
        let place = self.places.iter().position(Option::is_none).unwrap_or(self.places.len());
        debug_assert!(place < MAX_NEIGHBOURS);
        self.serial = self.serial % (u32::MAX / MAX_NEIGHBOURS as u32) + 1;
        let id = self.serial * MAX_NEIGHBOURS as u32 + place as u32;
        let id = RingId(NonZeroU32::new(id).expect("serial numbers start at 1"));
        let neighbour = Neighbour::new(Route { ring: Some(id), ..*route }, meeting);
        self.by_fd.insert(neighbour.raw_fd(), place);
        self.places.resize_with(self.places.len().max(place + 1), || None);
        self.places[place] = Some(neighbour);
        self.watched.push(place);
        id
    }

    /// One that has hung up, and has nothing left to be read.
    pub fn find_gone(&self) -> Option<Route> {
        self.iter().find(|neighbour| neighbour.is_gone()).map(|neighbour| neighbour.route)
    }

    pub fn remove(&mut self, id: RingId) -> Option<Neighbour> {
        let place = place_of(id);
        let gone = self.places.get_mut(place)?.take_if(|it| it.route.ring == Some(id))?;
        self.by_fd.remove(&gone.raw_fd());
        self.watched.retain(|&other| other != place);
        while self.places.pop_if(|last| last.is_none()).is_some() {}
        Some(gone)
    }

    #[inline(always)]
    pub fn get(&mut self, id: RingId) -> Option<&mut Neighbour> {
        let found = self.places.get_mut(place_of(id))?.as_mut();
        found.filter(|neighbour| neighbour.route.ring == Some(id))
    }

    /// Whether the block of `loan` can be used again.
    #[inline]
    pub fn has_returned(&mut self, loan: &Loan) -> bool {
        self.get(loan.ring).is_none_or(|it| it.has_read(loan.position))
    }
}

#[inline(always)]
pub(super) fn place_of(id: RingId) -> usize {
    id.0.get() as usize % MAX_NEIGHBOURS
}
