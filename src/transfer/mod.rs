//! Long transfers and tagged messages. Jobs and the libfabric provider are built on them. An endpoint has
//! room for only one such layer, so this is no part of the API.
//!
//! A transfer moves a block of bytes from a sender's own memory to its final place at a peer. The sender makes
//! an offer, and nothing more moves until the receiver has a place for the bytes. A neighbour then reads them
//! straight from the sender's process, if the system allows that. Any other receiver accepts the offer, and
//! the bytes follow as requests that land in that place. Either end can cancel at any time.
//!
//! A layer keeps its [`Transfers`] and a [`Mailbox`] in its state, and calls [`install`]. The mailbox pairs
//! messages with the receives that choose them by sender and tag.

mod direct;
mod lease;
mod mailbox;
mod matching;
mod offer;
mod receiving;
mod sending;
mod small_map;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt;

use bytemuck::{Pod, Zeroable, bytes_of};

pub use lease::Outcome;
pub(crate) use lease::{Lease, Memory};
pub use mailbox::{Buffer, MAX_OPERATIONS, Mail, Mailbox, is_message};
pub use matching::{Label, Message, Pattern};
pub(crate) use offer::Offer;
pub(crate) use small_map::SmallMap;

use mailbox::MAIL;
use sending::Outgoing;

use crate::{Body, Builder, Context, Event, Failure, Peer, RequestId, State};

/// What the receiver of an offer has decided.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Verdict {
    id: u32,
    kind: u32,
    /// How many of the bytes it wants, if it accepts.
    bytes: u64,
}

const VERDICT: RequestId<Verdict> = RequestId::named("amcell.transfer.verdict");
const ACCEPTED: u32 = 0;
const TAKEN: u32 = 1;
const DECLINED: u32 = 2;
/// The next bytes of the oldest accepted offer. With none, it says that the rest will not come.
const DATA: RequestId<[u8]> = RequestId::named("amcell.transfer.data");

/// The receipt for a request of up to this length waits for the next message in the other direction. A longer
/// one is confirmed at once, because its sender needs the room in its window.
pub const MAX_DEFERRED_BYTES: usize = 4 << 10;
/// Other requests to the same peer wait behind a piece. It is a whole number of cells.
const PIECE_BYTES: usize = 256_000;
/// The fewest offers among which the cancelled ones are looked for.
const MIN_SWEEP: usize = 64;

/// The transfers of one layer. `O` says whom each belongs to there.
pub struct Transfers<O> {
    /// The offers that have had no verdict, by their IDs.
    offered: BTreeMap<u32, End<O>>,
    last_id: u32,
    sweep_at: usize,
    /// Offers that are to be read directly, once this endpoint's queued requests have left.
    to_read: Vec<(End<O>, Offer)>,
    /// The neighbours whose memory could not be read.
    unreadable: BTreeSet<Peer>,
    /// The accepted transfers with each peer, which move in that order.
    outgoing: BTreeMap<Peer, Outgoing<O>>,
    incoming: BTreeMap<Peer, VecDeque<Progress<O>>>,
    /// Where the bytes of a cancelled transfer land.
    waste: Vec<u8>,
    /// The owners of the transfers that have ended, until they are told.
    ended: Vec<O>,
    is_broken: bool,
}

/// This endpoint's end of a transfer.
struct End<O> {
    peer: Peer,
    memory: Memory,
    owner: O,
}

struct Progress<O> {
    /// It is `None` for an offer that was accepted after it had been cancelled.
    end: Option<End<O>>,
    moved: usize,
    /// How many bytes are to move in all.
    bytes: usize,
}

impl<O> fmt::Debug for Transfers<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfers").finish_non_exhaustive()
    }
}

impl<O> Default for Transfers<O> {
    fn default() -> Self {
        Self {
            offered: BTreeMap::new(),
            last_id: 0,
            sweep_at: MIN_SWEEP,
            to_read: Vec::new(),
            unreadable: BTreeSet::new(),
            outgoing: BTreeMap::new(),
            incoming: BTreeMap::new(),
            waste: Vec::new(),
            ended: Vec::new(),
            is_broken: false,
        }
    }
}

impl<O> End<O> {
    fn finish(self, outcome: Outcome, ended: &mut Vec<O>) {
        if self.memory.finish(outcome) {
            ended.push(self.owner);
        }
    }
}

/// The state of a layer that has transfers.
pub trait Host: Send + 'static {
    /// What a transfer belongs to.
    type Owner;

    /// The layer's transfers.
    fn transfers(&mut self) -> &mut Transfers<Self::Owner>;

    /// Is called when a transfer has ended, unless this end has cancelled it.
    fn on_ended(&mut self, context: &mut Context, owner: Self::Owner);

    /// Is called for each request that the layer's mailbox is to [read](Mailbox::read).
    fn on_mail(&mut self, context: &mut Context, mail: Mail<'_>);
}

/// Adds the handlers, which one layer of an endpoint can have. The layer must itself see to requests that are
/// refused, as it has to tell the peer of those. One way is to disconnect it.
pub fn install<H: Host>(builder: &mut Builder, key: State<H>) {
    for id in MAIL {
        builder.on_request_with(id, key, move |host, mut request, bytes| {
            let mail = Mail { peer: request.peer(), id, bytes };
            host.on_mail(&mut request, mail);
            if bytes.len() <= MAX_DEFERRED_BYTES {
                request.confirm_later();
            }
        });
    }
    builder.on_request_with(VERDICT, key, |host, mut request, verdict| {
        let peer = request.peer();
        host.transfers().on_verdict(&mut request, peer, verdict);
        announce(host, &mut request);
        request.confirm_later();
    });
    builder.on_request_landing(
        DATA,
        key,
        |host, peer, ()| host.transfers().place(peer),
        |host, mut request, (), body| {
            if let Body::Landed(bytes) = body {
                host.transfers().on_landed(request.peer(), bytes);
                announce(host, &mut request);
            }
        },
    );
    builder.intercept_returned_with(key, |host, context, returned| {
        let is_lost = [VERDICT.number(), DATA.number()].contains(&returned.handler())
            && matches!(returned.failure(), Failure::Disconnected(_));
        if is_lost {
            host.transfers().fail_with(context, |peer| peer == returned.peer());
        }
        is_lost
    });
    builder.on_event_with(key, |host, context, event| {
        if let Event::Disconnected(peer, _) = event {
            host.transfers().on_lost(context, peer);
            announce(host, context);
        }
    });
    builder.on_wake_with(key, |host, context| {
        host.transfers().on_wake(context);
        announce(host, context);
    });
}

fn announce<H: Host>(host: &mut H, context: &mut Context) {
    for owner in std::mem::take(&mut host.transfers().ended) {
        host.on_ended(context, owner);
    }
}

/// Whether the requests to this `handler` are those of transfers or of a mailbox.
pub(crate) fn has_handler(handler: u32) -> bool {
    handler == VERDICT.number()
        || handler == DATA.number()
        || MAIL.iter().any(|id| id.number() == handler)
}

fn send_verdict(context: &mut Context, peer: Peer, offer: Offer, kind: u32, bytes: usize) {
    let verdict = Verdict { id: offer.id, kind, bytes: bytes as u64 };
    // A peer that has gone has its own event.
    _ = context.enqueue(peer, VERDICT, [bytes_of(&verdict)]);
}

/// Tells `peer` that its offer will never be fetched.
pub(crate) fn decline(context: &mut Context, peer: Peer, offer: Offer) {
    send_verdict(context, peer, offer, DECLINED, 0);
}

impl<O> Transfers<O> {
    fn on_wake(&mut self, context: &mut Context) {
        self.outgoing.retain(|&peer, outgoing| outgoing.advance(context, peer, &mut self.ended));
        for (end, offer) in std::mem::take(&mut self.to_read) {
            self.read_directly(context, end, offer);
        }
    }

    /// Ends a transfer outside this module's handlers. Its owner is told in the next poll.
    fn finish_soon(&mut self, context: &mut Context, end: End<O>, outcome: Outcome) {
        end.finish(outcome, &mut self.ended);
        context.wake_at(context.now());
    }

    /// Fails the transfers with a peer that has gone, unless it has confirmed all of their bytes.
    fn on_lost(&mut self, context: &mut Context, peer: Peer) {
        if let Some(outgoing) = self.outgoing.get_mut(&peer) {
            outgoing.end_confirmed(&mut self.ended);
        }
        self.unreadable.remove(&peer);
        self.fail_with(context, |other| other == peer);
    }

    /// Fails all transfers, now and later. That is due at both ends once one of their requests has been
    /// refused, as later pieces could land in the wrong place.
    pub(crate) fn fail(&mut self, context: &mut Context) {
        self.is_broken = true;
        self.fail_with(context, |_| true);
    }

    #[cold]
    fn fail_with(&mut self, context: &mut Context, is_chosen: impl Fn(Peer) -> bool) {
        let mut failed = Vec::new();
        let ids = Vec::from_iter(
            self.offered.iter().filter(|(_, end)| is_chosen(end.peer)).map(|(&id, _)| id),
        );
        failed.extend(ids.iter().filter_map(|id| self.offered.remove(id)));
        failed.extend(
            self.to_read.extract_if(.., |(end, _)| is_chosen(end.peer)).map(|(end, _)| end),
        );
        for (_, outgoing) in self.outgoing.iter_mut().filter(|(peer, _)| is_chosen(**peer)) {
            failed.extend(outgoing.unsent.drain(..).filter_map(|progress| progress.end));
            failed.extend(outgoing.unconfirmed.drain(..));
        }
        for (_, incoming) in self.incoming.iter_mut().filter(|(peer, _)| is_chosen(**peer)) {
            failed.extend(incoming.drain(..).filter_map(|progress| progress.end));
        }
        self.incoming.retain(|&peer, _| !is_chosen(peer));
        for end in failed {
            self.finish_soon(context, end, Outcome::Failed);
        }
    }
}
