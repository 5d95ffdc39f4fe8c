//! Answering encrypted joins: who is calling, and whether they may.
//!
//! A list of clients is consulted here. A callback is the program's code, so such a caller waits as
//! an [`Applicant`] until the program's thread has asked it, with the lock released.

use super::Caller;
use crate::key::PublicKey;
use crate::peer::Peer;
use crate::proto::Protocol;
use crate::proto::handshake::{Join, Responder};
use crate::route::DatagramSink;
use crate::time::Nanos;
use crate::wire::{Refusal, Setup};

/// At most this many callers wait for the program to poll. Further joins are dropped, and their
/// callers ask again.
const MAX_APPLICANTS: usize = 64;

/// A caller that has said who it is, and has had no answer.
pub(crate) struct Applicant {
    pub identity: PublicKey,
    join: Join,
    responder: Responder,
}

impl Protocol {
    /// Answers the encrypted joins whose turn has come.
    #[cold]
    pub(in crate::proto) fn answer_joins(&mut self, now: Nanos, sink: &mut dyn DatagramSink) {
        while let Some((join, message)) = self.joins.pop(now) {
            let has_applied = self.applicants.iter().any(|it| it.join.offer == join.offer);
            if !(self.repeat_welcome(join, sink) || has_applied) {
                self.read_join(now, join, &message, sink);
            }
        }
    }

    /// Sends the welcome again if `join` has made a connection already, and returns whether it has.
    fn repeat_welcome(&mut self, join: Join, sink: &mut dyn DatagramSink) -> bool {
        let Some(known) = self.table.linked_to(join.offer) else { return false };
        // An open connection has no welcome left to send, and its peer needs none.
        if let Some(message) = known.welcome().map(<[u8]>::to_vec) {
            let has_rings = known.has_admitted(join.offer);
            let offer = known.local_offer().answering(join.offer).with_rings(has_rings);
            self.send_setup(
                &join.route,
                Setup::Welcome { to: join.offer.id, offer },
                &message,
                sink,
            );
        }
        true
    }

    fn read_join(&mut self, now: Nanos, join: Join, message: &[u8], sink: &mut dyn DatagramSink) {
        let Some(responder) =
            self.handshake.credentials().respond(join.offer, message, &mut self.random)
        else {
            self.strays.drops.unauthenticated += 1;
            // With only a key, the join's tag has shown that the caller has the right one.
            if join.offer.features.identifies() {
                self.refuse_join(now, join, (Refusal::WrongServer, None), sink);
            }
            return;
        };
        let Some(identity) = responder.identity() else {
            return self.welcome(now, join, responder, sink);
        };
        let applicant = Applicant { identity, join, responder };
        match self.config.clients.as_ref().map_or(Some(false), |it| it.judge_by_list(identity)) {
            Some(is_admitted) => self.decide(now, applicant, is_admitted, sink),
            None if self.applicants.len() < MAX_APPLICANTS => self.applicants.push(applicant),
            None => {}
        }
    }

    #[inline]
    pub fn has_applicants(&self) -> bool {
        !self.applicants.is_empty()
    }

    /// The callers that wait for the callback. Each must be passed to [`Self::decide`].
    pub fn take_applicants(&mut self) -> Vec<Applicant> {
        std::mem::take(&mut self.applicants)
    }

    pub fn decide(
        &mut self,
        now: Nanos,
        Applicant { identity, join, responder }: Applicant,
        is_admitted: bool,
        sink: &mut dyn DatagramSink,
    ) {
        if !is_admitted {
            self.refuse_join(now, join, (Refusal::UnknownClient, Some(identity)), sink);
        } else if !self.repeat_welcome(join, sink) {
            self.welcome(now, join, responder, sink);
        }
    }

    fn welcome(
        &mut self,
        now: Nanos,
        join: Join,
        responder: Responder,
        sink: &mut dyn DatagramSink,
    ) {
        let Some((crossed, ours)) = self.place_for(join.route, responder.identity()) else {
            return self.refuse_join(now, join, (Refusal::Full, None), sink);
        };
        let rings = sink.admit(&join.route, join.offer);
        let answer = ours.answering(join.offer).with_rings(rings.is_some());
        let Some((session, message)) = responder.finish(answer) else {
            self.spare_rings.extend(rings);
            return self.strays.drops.unauthenticated += 1;
        };
        let slot = crossed.unwrap_or_else(|| self.add_connection(now, join.route, ours));
        self.link(slot, [join.route; 2], join.offer, Some(session), Caller::They);
        self.mark_dirty(slot).connection.keep_rings(rings, join.offer, sink);
        self.mark_dirty(slot).connection.keep_welcome(message);
        self.repeat_welcome(join, sink);
    }

    fn refuse_join(
        &mut self,
        now: Nanos,
        join: Join,
        (reason, identity): (Refusal, Option<PublicKey>),
        sink: &mut dyn DatagramSink,
    ) {
        self.refusals.note(now, join.route.remote, reason, identity);
        let refusal = Setup::Refusal { to: join.offer.id, reason, choice: join.choice };
        self.send_setup(&join.route, refusal, &[], sink);
    }

    /// The connections with an identity, each with whether this side has called it. Those that have
    /// ended are included, as their requests may not have run yet.
    pub fn identified(&self) -> Vec<(Peer, PublicKey, bool)> {
        let identified = self.channels().filter(|it| it.is_first()).filter_map(|channel| {
            let connection = self.table.connection(channel.peer().index());
            Some((channel.peer(), connection.identity()?, connection.was_dialed()))
        });
        identified.collect()
    }
}
