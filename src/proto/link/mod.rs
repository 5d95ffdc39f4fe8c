//! The link gives back what ATM had and UDP lacks: a datagram belongs to one connection, comes
//! from its peer, and is never so late that its sequence numbers mislead.
//!
//! A connection's sizes and checks are its link's.

mod cipher;
mod protection;
mod replay;

use crate::wire::cell::Cell;
use crate::wire::{
    Acks, Burst, Datagram, ENCRYPTED, Flaw, Format, Framing, LaneFields, LinkCell, Offer,
};
pub(super) use protection::Keying;
use protection::Protection;
use replay::{Age, ReplayWindow};

/// One side's sealing and checking of a connection's datagrams.
pub(super) struct Link {
    framing: Framing,
    /// `None` on a bare link, which has no link cells, and trusts its path to keep order.
    framed: Option<Framed>,
}

/// The state for writing and checking link cells.
pub(super) struct Framed {
    /// The version byte of its link cells.
    version: u8,
    remote_id: u64,
    protection: Protection,
    /// The position of the next datagram. It is the nonce of a keyed link, so it only grows.
    cells_sent: u64,
    replay: ReplayWindow,
}

/// A datagram that has passed the link's checks.
pub(super) struct Checked<'a> {
    /// What its link cell says. On a bare link, all of that is zero.
    pub lanes: LaneFields,
    /// Its place among the peer's datagrams. A bare link has no such thing.
    pub position: Option<u64>,
    /// The cells after the link cell.
    pub cells: &'a [Cell],
    /// Whether it is newer than all before it, and so no replay. If not, it is still safe to read.
    pub is_newest: bool,
}

/// Why a link drops a datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Rejection {
    Flaw(Flaw),
    Stale,
    Unauthenticated,
}

impl Link {
    pub fn new(framing: Framing, keying: Keying<'_>, [local, remote]: [Offer; 2]) -> Self {
        let format = framing.format();
        let has_link_cells = framing.has_connection_ids();
        let is_encrypted = matches!(keying, Keying::Exchanged(..));
        assert_eq!(is_encrypted, remote.features.encrypts(), "a link has what was agreed");
        debug_assert!(
            has_link_cells || matches!(keying, Keying::None),
            "a bare link has no room for a tag"
        );
        let framed = has_link_cells.then(|| Framed {
            version: format.version | if is_encrypted { ENCRYPTED } else { 0 },
            remote_id: remote.id,
            protection: Protection::new(keying, local, remote),
            cells_sent: 0,
            replay: ReplayWindow::new(format.max_lateness_cells),
        });
        Self { framing, framed }
    }

    #[inline]
    pub fn format(&self) -> &'static Format {
        self.framing.format()
    }

    /// Whether each datagram names its connection and carries acknowledgements. If not, only status
    /// cells acknowledge.
    #[inline(always)]
    pub fn has_link_cells(&self) -> bool {
        self.framed.is_some()
    }

    /// Whether a reset for the connection `id` is about this link. A bare one has no IDs to
    /// compare.
    pub fn is_reset_by(&self, id: u64) -> bool {
        self.framed.as_ref().is_none_or(|framed| framed.remote_id == id)
    }

    /// Whether no datagram has been sealed. Only then may another link take this one's place.
    pub fn is_unused(&self) -> bool {
        self.framed.as_ref().is_none_or(|framed| framed.cells_sent == 0)
    }

    /// Empties `burst`, for datagrams of `channel` that each carry up to `cells`.
    #[inline]
    pub fn start(&self, burst: &mut Burst, channel: u32, cells: usize) {
        burst.restart(self.framing, channel, cells);
        if self.framed.as_ref().is_some_and(|framed| framed.version & ENCRYPTED != 0) {
            burst.pack();
        }
    }

    /// Writes the link cell of each datagram in `burst`.
    #[inline]
    pub fn seal(&mut self, burst: &mut Burst, channel: u32, acks: Acks) {
        let Some(framed) = &mut self.framed else { return };
        let lanes = LaneFields { channel, acks, bases: burst.bases() };
        burst.for_each_datagram(|datagram, packed| {
            let link_cell = framed.next_link_cell(datagram.len(), lanes);
            framed.protection.seal(&link_cell, datagram, packed);
        });
    }

    /// The part that writes link cells, for sealing a datagram that is not in a burst.
    #[inline(always)]
    pub fn framed(&mut self) -> Option<&mut Framed> {
        self.framed.as_mut()
    }

    /// Checks a datagram's checksums, its sender and its age, and decrypts it.
    #[inline(always)]
    pub fn check<'a>(&mut self, datagram: Datagram<'a>) -> Result<Checked<'a>, Rejection> {
        // A MAC covers every other bit, so the cells' own checksums only tell damage from forgery. A
        // cipher checks them as it takes the cells in.
        let has_key = (self.framed.as_ref())
            .is_some_and(|framed| !matches!(framed.protection, Protection::SenderId { .. }));
        if has_key { datagram.check_link_cell() } else { datagram.check() }
            .map_err(Rejection::Flaw)?;
        let Some(framed) = &mut self.framed else {
            let lanes = LaneFields::default();
            let cells = datagram.cells;
            return Ok(Checked { lanes, position: None, cells, is_newest: true });
        };
        let LinkCell { lanes, position, .. } = match framed.authenticate(datagram.cells) {
            Ok(link_cell) => link_cell,
            Err(rejection) => {
                return Err(datagram.check().map_or_else(Rejection::Flaw, |()| rejection));
            }
        };
        let cells = datagram.cells;
        let is_newest = match framed.replay.record(position, cells.len()) {
            Age::Newest => true,
            Age::Late => false,
            Age::Stale => return Err(Rejection::Stale),
        };
        Ok(Checked { lanes, position: Some(position), cells: &cells[1..], is_newest })
    }

    /// As [`Self::check`], for a link cell and one cell, if that is the newest datagram and `choose`
    /// returns `Some` for the cell. If not, neither the link nor the datagram has changed, so the
    /// general path can check it again.
    #[inline(always)]
    pub fn check_lone<'a, T>(
        &mut self,
        datagram: Datagram<'a>,
        choose: impl Fn(&Cell) -> Option<T>,
    ) -> Option<(Checked<'a>, T)> {
        let framed = self.framed.as_mut()?;
        let (LinkCell { lanes, position, .. }, choice) = if framed.version & ENCRYPTED == 0 {
            let choice = choose(&datagram.cells[1])?;
            datagram.check().ok()?;
            (framed.authenticate(datagram.cells).ok().filter(|it| framed.is_newest(it))?, choice)
        } else {
            datagram.check_link_cell().ok()?;
            let mut copy = [datagram.cells[0], datagram.cells[1]];
            let link_cell =
                framed.authenticate(&mut copy).ok().filter(|it| framed.is_newest(it))?;
            let choice = choose(&copy[1])?;
            datagram.cells[1] = copy[1];
            (link_cell, choice)
        };
        framed.replay.record(position, datagram.cells.len());
        let cells = &datagram.cells[1..];
        Some((Checked { lanes, position: Some(position), cells, is_newest: true }, choice))
    }
}

impl Framed {
    /// Reads the link cell of a datagram that comes from the peer.
    #[inline(always)]
    fn authenticate(&mut self, cells: &mut [Cell]) -> Result<LinkCell, Rejection> {
        let mut link_cell = LinkCell::decode(&cells[0]).ok_or(Rejection::Flaw(Flaw::Malformed))?;
        link_cell.widen_position(self.replay.next_position());
        if link_cell.version == self.version && self.protection.is_authentic(&link_cell, cells) {
            Ok(link_cell)
        } else {
            Err(Rejection::Unauthenticated)
        }
    }

    #[inline(always)]
    fn is_newest(&self, link_cell: &LinkCell) -> bool {
        link_cell.position >= self.replay.next_position()
    }

    #[inline(always)]
    fn next_link_cell(&mut self, cells: usize, lanes: LaneFields) -> LinkCell {
        let position = self.cells_sent;
        self.cells_sent += cells as u64;
        LinkCell { version: self.version, to: self.remote_id, position, lanes }
    }

    /// Makes `datagram` one that carries only `cell`, as cell `number` of its lane.
    #[inline(always)]
    pub fn seal_one(
        &mut self,
        datagram: &mut [Cell; 2],
        cell: &Cell,
        number: u64,
        lanes: LaneFields,
    ) {
        let link_cell = self.next_link_cell(datagram.len(), lanes);
        self.protection.seal_one(&link_cell, datagram, cell, number as u16);
    }

    /// Has the next datagrams, with this many cells in all, be lost.
    #[cfg(test)]
    pub fn skip(&mut self, cells: u64) {
        self.cells_sent += cells;
    }

    /// Has the peer's next datagrams, with this many cells in all, be received.
    #[cfg(test)]
    pub fn skip_incoming(&mut self, cells: u64) {
        self.replay.record(self.replay.next_position() + cells - 1, 1);
    }

    /// Uses the wait for an answer to start on the tags of the next datagram each way.
    #[inline]
    pub fn prepare_tags(&mut self) {
        self.protection.prepare(self.cells_sent, self.replay.next_position());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::key::{Key, Secret};
    use crate::wire::cell::{Kind, VirtualCircuit};
    use crate::wire::{FRAMED, Features, Lane, Piece};

    /// The byte that a key is made of. From 100 on, that is for encryption.
    type Terms = Option<u8>;
    const ENCRYPTING: Terms = Some(100);
    const ALL_TERMS: [Terms; 3] = [None, Some(1), ENCRYPTING];

    fn link(terms: Terms, ids: [u64; 2]) -> Link {
        link_with_epochs(terms, ids, 10)
    }

    fn link_with_epochs(key: Terms, ids: [u64; 2], epoch_bits: u32) -> Link {
        let secret = |byte| Secret::from(Key::from_bytes([byte; 32]));
        let shared = key.map(secret);
        let (keying, features) = match key {
            Some(byte @ 100..) => {
                let secrets = ids.map(|id| secret(byte + id as u8));
                (Keying::Exchanged(secrets, epoch_bits), Features::ENCRYPTS)
            }
            _ => (shared.as_ref().map_or(Keying::None, Keying::Shared), Features::NONE),
        };
        let offer = |id| Offer { id, nonce: id + 100, version: 2, features, ..Offer::default() };
        Link::new(Framing::Framed, keying, ids.map(offer))
    }

    fn request() -> Cell {
        Cell::new(VirtualCircuit::new(0, 32), Kind::Request, 0, 7, b"x").unwrap()
    }

    fn send(link: &mut Link, cells: usize) -> Vec<Cell> {
        let mut burst = Burst::new();
        link.start(&mut burst, 0, 26);
        burst.push_run(Lane::Requests, Piece::Cells(&vec![request(); cells]), 5);
        link.seal(&mut burst, 0, Acks::default());
        burst.cells().to_vec()
    }

    fn receive(link: &mut Link, sent: &[Cell]) -> Result<bool, Rejection> {
        let mut cells = sent.to_vec();
        let datagram = Framing::Framed.next_datagram(&mut &mut cells[..]).unwrap();
        let checked = link.check(datagram)?;
        assert!(checked.cells.iter().all(|cell| cell.payload() == b"x" && cell.handler() == 7));
        Ok(checked.is_newest)
    }

    #[test]
    fn only_the_peer_with_the_same_key_is_believed() {
        for (terms, cells) in ALL_TERMS.into_iter().flat_map(|terms| [(terms, 1), (terms, 26)]) {
            let datagram = send(&mut link(terms, [1, 2]), cells);
            assert_eq!(receive(&mut link(terms, [2, 1]), &datagram), Ok(true));
            for mut other in [link(Some(2), [2, 1]), link(terms, [2, 3]), link(terms, [1, 2])] {
                assert_eq!(receive(&mut other, &datagram), Err(Rejection::Unauthenticated));
            }
        }
    }

    #[test]
    fn a_replay_is_never_the_newest_and_becomes_stale() {
        for terms in ALL_TERMS {
            let (mut sender, mut receiver) = (link(terms, [1, 2]), link(terms, [2, 1]));
            let first = send(&mut sender, 1);
            assert_eq!([(); 2].map(|()| receive(&mut receiver, &first)), [Ok(true), Ok(false)]);
            sender.framed().unwrap().skip(FRAMED.max_lateness_cells - 4);
            for verdict in [Ok(false), Err(Rejection::Stale)] {
                assert_eq!(receive(&mut receiver, &send(&mut sender, 1)), Ok(true));
                assert_eq!(receive(&mut receiver, &first), verdict);
            }
        }
    }

    #[test]
    fn a_datagram_whose_short_position_has_come_round_again_is_not_believed() {
        for terms in ALL_TERMS {
            let (mut sender, mut receiver) = (link(terms, [1, 2]), link(terms, [2, 1]));
            sender.framed().unwrap().skip(100);
            let first = send(&mut sender, 1);
            for _ in 0..4 {
                sender.framed().unwrap().skip((1 << 30) - 10);
                assert_eq!(receive(&mut receiver, &send(&mut sender, 1)), Ok(true));
            }
            assert_eq!(receive(&mut receiver, &first), Err(Rejection::Unauthenticated));
        }
    }

    #[test]
    fn a_lone_cell_that_is_not_chosen_can_be_checked_again() {
        for terms in ALL_TERMS {
            let (sent, mut receiver) = (send(&mut link(terms, [1, 2]), 1), link(terms, [2, 1]));
            let taken = [false, true, true].map(|is_chosen| {
                let mut cells = sent.clone();
                let choose = |cell: &Cell| is_chosen.then(|| cell.handler());
                let lone = receiver.check_lone(Datagram::of_one_cell(&mut cells).unwrap(), choose);
                let handler = lone.map(|(_, handler)| handler);
                assert!(handler.is_some() || cells == sent);
                handler
            });
            assert_eq!(taken, [None, Some(7), None]);
        }
    }

    #[test]
    fn no_bit_of_a_protected_datagram_can_be_changed() {
        for (terms, cells) in [(Some(1), 1), (ENCRYPTING, 0), (ENCRYPTING, 1), (ENCRYPTING, 11)] {
            let sent = send(&mut link(terms, [1, 2]), cells);
            let mut receiver = link(terms, [2, 1]);
            for (index, bit) in (0..=cells).flat_map(|index| (0..414).map(move |bit| (index, bit)))
            {
                let mut altered = sent.clone();
                altered[index].0[bit / 8] ^= 0x80 >> (bit % 8);
                altered[index].seal();
                assert!(altered == sent || receive(&mut receiver, &altered).is_err(), "{bit}");
            }
            assert_eq!(receive(&mut receiver, &sent), Ok(true));
        }
    }

    #[test]
    fn keys_are_renewed_and_a_late_datagram_still_has_its_own() {
        let (mut sender, mut receiver) = (link(ENCRYPTING, [1, 2]), link(ENCRYPTING, [2, 1]));
        let sent = Vec::from_iter((0..200).map(|_| send(&mut sender, 20)));
        let verdicts = [199, 0, 100, 198].map(|index| receive(&mut receiver, &sent[index]));
        assert_eq!(verdicts, [Ok(true), Ok(false), Ok(false), Ok(false)]);

        let secrets = [102, 101].map(|byte| Key::from_bytes([byte; 32]).into());
        let offers = [Offer { features: Features::ENCRYPTS, ..Offer::default() }; 2];
        let mut stuck = Link::new(Framing::Framed, Keying::Exchanged(secrets, 30), offers);
        let verdicts = [48, 49].map(|index| receive(&mut stuck, &sent[index]));
        assert_eq!(
            verdicts,
            [Ok(true), Err(Rejection::Unauthenticated)],
            "the epoch ends at 1,024"
        );
    }

    /// The recordings in `tests/suite` have only low positions, and keys that are renewed early.
    /// These tags are of the longest short datagram at the end of an epoch, and of the shortest long
    /// one at the start of the next. Both positions have more than 32 bits.
    #[test]
    fn the_tags_of_each_protection_are_frozen() {
        let mut tags = Vec::new();
        for terms in ALL_TERMS {
            let mut sender = link_with_epochs(terms, [1, 2], crate::wire::EPOCH_BITS);
            sender.framed().unwrap().skip((5 << 30) - 10);
            let [short, long] = [9, 10].map(|cells| crate::wire::tag(&send(&mut sender, cells)[0]));
            let [short, long] = [short, long].map(u128::from_be_bytes);
            tags.push(format!("{short:032x} {long:032x}"));
        }
        assert_eq!(
            tags,
            [
                "000000013ffffff60000000000000001 00000001400000000000000000000001",
                "ca1f827c5f32f777e3ce3dd935cf83bf a4e1495618770874488a238ac056d46b",
                "58df61b834373a195738ded2e0c61d43 2741e8101a3e6fea7200c707afb162cb"
            ]
        );
    }

    #[test]
    fn a_cell_sealed_alone_has_the_bytes_of_a_burst_of_one() {
        for terms in ALL_TERMS {
            let (mut alone, mut in_burst) = (link(terms, [1, 2]), link(terms, [1, 2]));
            for is_prepared in [false, true, false] {
                let (framed, mut datagram) = (alone.framed().unwrap(), [request(); 2]);
                if is_prepared {
                    framed.prepare_tags();
                }
                framed.seal_one(&mut datagram, &request(), 5, LaneFields::default());
                assert!(datagram[..] == send(&mut in_burst, 1));
            }
        }
    }
}
