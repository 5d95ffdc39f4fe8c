//! A rank's view of its job: who is who, and the messages of collectives that wait to be read.
//!
//! Every collective starts with an *agreement*: a dissemination barrier whose messages say what
//! is being called. A rank that hears of another call stops there, so nobody gets through.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use super::error::{Error, Result};
use crate::{Builder, Cause, Context, Event, Peer, RequestId, State};

pub(super) const INTRODUCE: RequestId<u64> = RequestId::named("amcell.job.introduce");
const AGREE: RequestId<Agreement> = RequestId::named("amcell.job.agree");
/// A team's ID, a byte that is 1 on a block's last piece, and the piece.
pub(super) const PIECE: RequestId<[u8]> = RequestId::named("amcell.job.piece");
/// A team's ID, and why it has failed.
const ABORT: RequestId<[u8]> = RequestId::named("amcell.job.abort");

const RETRY_AFTER: Duration = Duration::from_millis(1);

/// The ID of the team of all ranks.
pub(super) const WHOLE_JOB: u64 = 0;

/// Which collective is being called, with all that ranks must agree on.
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Signature {
    pub name: [u8; 12],
    pub root: u32,
    pub element_bytes: u64,
    pub count: u64,
}

impl Signature {
    pub fn new<T>(name: &str, root: usize, count: usize) -> Self {
        let name = std::array::from_fn(|index| name.as_bytes().get(index).copied().unwrap_or(b' '));
        Self { name, root: root as u32, element_bytes: size_of::<T>() as u64, count: count as u64 }
    }

    fn describe(&self) -> String {
        let Self { name, root, element_bytes, count } = self;
        format!(
            "{} (root {root}, {count} x {element_bytes} bytes)",
            name.trim_ascii().escape_ascii()
        )
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Agreement {
    team: u64,
    signature: Signature,
}

pub(super) struct Membership {
    /// The job ranks of the team's members, in team order.
    pub members: Vec<usize>,
    pub rank: usize,
    /// How many collectives have been started.
    pub started: u64,
    /// The agreement under way: the distance of its round, and whether that round has been sent.
    pub agreeing: Option<(Signature, usize, bool)>,
}

#[derive(Default)]
pub(super) struct TeamInbox {
    signatures: VecDeque<Signature>,
    pub blocks: VecDeque<Vec<u8>>,
    partial: Vec<u8>,
}

#[derive(Default)]
pub(super) struct Roster {
    pub rank: usize,
    pub peers: Vec<Option<Peer>>,
    pub ranks: HashMap<Peer, usize>,
    pub teams: HashMap<u64, Membership>,
    /// By team and by the sender's job rank. A team's first messages can come before it is made.
    pub inboxes: HashMap<(u64, usize), TeamInbox>,
    pub aborted_teams: BTreeSet<u64>,
    pub failed_teams: HashMap<u64, String>,
    /// Aborts, and the agreements of teams, that wait for room in a post queue.
    pub unsent_aborts: Vec<(Peer, Vec<u8>)>,
    held_up: BTreeSet<u64>,
    pub first_lost: Option<(usize, Cause)>,
    /// Requests that this layer has sent, which quiescence must not count.
    pub own_requests: u64,
}

pub(super) fn install(builder: &mut Builder) -> State<Roster> {
    let key = builder.state(Roster::default());
    builder.on_request_with(INTRODUCE, key, |roster, request, rank| {
        if let Some(slot @ None) = roster.peers.get_mut(rank as usize) {
            *slot = Some(request.peer());
            roster.ranks.insert(request.peer(), rank as usize);
        }
    });
    builder.on_request_with(AGREE, key, |roster, mut request, Agreement { team, signature }| {
        if let Some(inbox) = roster.inbox(team, request.peer()) {
            inbox.signatures.push_back(signature);
        }
        // The rank meets any error again when it waits.
        let _ = roster.advance(&mut request, team);
    });
    builder.on_request_with(PIECE, key, |roster, request, message| {
        if let Some((team, [is_last, piece @ ..])) = message.split_first_chunk()
            && let Some(inbox) = roster.inbox(u64::from_le_bytes(*team), request.peer())
        {
            inbox.partial.extend_from_slice(piece);
            inbox.blocks.extend((*is_last == 1).then(|| std::mem::take(&mut inbox.partial)));
        }
    });
    builder.on_request_with(ABORT, key, |roster, _, message| {
        if let Some((team, why)) = message.split_first_chunk() {
            roster
                .failed_teams
                .entry(u64::from_le_bytes(*team))
                .or_insert_with(|| String::from_utf8_lossy(why).into());
        }
    });
    builder.on_wake_with(key, |roster, context| {
        roster.send_aborts(context);
        for team in std::mem::take(&mut roster.held_up) {
            let _ = roster.advance(context, team);
        }
    });
    builder.on_event_with(key, |roster, _, event| {
        if let Event::Disconnected(peer, cause) = event {
            roster.first_lost =
                roster.first_lost.or(roster.ranks.get(&peer).map(|&rank| (rank, cause)));
        }
    });
    builder.intercept_returned_with(key, |roster, _, returned| {
        if let Some((team, _)) =
            returned.bytes().split_first_chunk().filter(|_| returned.handler() == PIECE.number())
        {
            roster
                .failed_teams
                .entry(u64::from_le_bytes(*team))
                .or_insert_with(|| returned.failure().to_string());
        }
        [INTRODUCE.number(), AGREE.number(), PIECE.number(), ABORT.number()]
            .contains(&returned.handler())
    });
    key
}

impl Roster {
    fn inbox(&mut self, team: u64, peer: Peer) -> Option<&mut TeamInbox> {
        let rank = *self.ranks.get(&peer).filter(|_| !self.failed_teams.contains_key(&team))?;
        Some(self.inboxes.entry((team, rank)).or_default())
    }

    /// The connection to a job rank, unless it has ended.
    pub fn live_peer(&self, context: &Context, rank: usize) -> Result<Peer> {
        let peer = self.peers.get(rank).copied().flatten().ok_or(Error::NotJoined)?;
        context.check_peer(peer).map(|()| peer).map_err(|error| Error::of_sending(rank, error))
    }

    pub fn send_aborts(&mut self, context: &mut Context) {
        self.unsent_aborts.retain(|(peer, message)| {
            let length = message.len().min(context.max_message_bytes(*peer));
            let posted = context.post(*peer, ABORT, &message[..length]);
            matches!(posted, Err(crate::Error::Full | crate::Error::ReturnedUnread))
        });
        if !self.unsent_aborts.is_empty() {
            context.wake_at(context.now() + RETRY_AFTER);
        }
    }

    pub fn check_team(&self, team: u64) -> Result<()> {
        self.failed_teams.get(&team).map_or(Ok(()), |why| Err(Error::Aborted(why.clone())))
    }

    /// Takes the team's agreement as far as it will go, and returns whether it is complete.
    pub fn advance(&mut self, context: &mut Context, team: u64) -> Result<bool> {
        loop {
            let membership = self.teams.get(&team).ok_or(Error::NotJoined)?;
            let (rank, size) = (membership.rank, membership.members.len());
            let Some((signature, distance, is_sent)) = membership.agreeing else { return Ok(true) };
            let [to, from] = [rank + distance, rank + size - distance]
                .map(|other| membership.members[other % size]);
            let next = if is_sent {
                let signatures = &mut self.inboxes.entry((team, from)).or_default().signatures;
                match signatures.front() {
                    Some(theirs) if *theirs == signature => signatures.pop_front(),
                    Some(theirs) => {
                        let (ours, theirs) = (signature.describe(), theirs.describe());
                        return Err(Error::Mismatch(format!(
                            "rank {} called {ours}, and rank {from} called {theirs}",
                            self.rank
                        )));
                    }
                    None => {
                        return self
                            .check_team(team)
                            .and_then(|()| self.live_peer(context, from))
                            .map(|_| false);
                    }
                };
                (2 * distance < size).then_some((signature, 2 * distance, false))
            } else {
                match context.post(
                    self.live_peer(context, to)?,
                    AGREE,
                    Agreement { team, signature },
                ) {
                    Err(crate::Error::Full) => {
                        self.held_up.insert(team);
                        context.wake_at(context.now() + RETRY_AFTER);
                        return Ok(false);
                    }
                    posted => posted?,
                }
                self.own_requests += 1;
                Some((signature, distance, true))
            };
            self.teams.entry(team).and_modify(|membership| membership.agreeing = next);
        }
    }
}
