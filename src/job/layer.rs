//! The job's state in an endpoint, and the handlers that feed it.

use bytemuck::{bytes_of, pod_read_unaligned};

use super::bootstrap;
use super::collective::{ABORT, AGREE, Header, PIECE, Teams};
use super::error::{Error, Result};
use super::loss::{self, LOST};
use super::roster::{INTRODUCE, Owner, Roster};
use super::tagged::{Envelope, Senders, Tagged, Wanted};
use super::watch::{ANSWER, ASK, View, Watch};
use crate::transfer::{self, MAX_DEFERRED_BYTES, Mail, Transfers};
use crate::{Builder, Cause, Context, Event, Failure, Peer, Returned, State};

/// In an abort, this stands for all tagged messages and transfers in place of a team.
const TAGGED: u64 = u64::MAX;

#[derive(Default)]
pub(super) struct Layer {
    pub roster: Roster,
    pub teams: Teams,
    pub tagged: Tagged,
    pub watch: Watch,
    /// Whether the job was joined through a launcher, and is not simulated.
    pub is_launched: bool,
    /// Whether every rank is known to be in `finish`, so that those which leave are no news.
    pub is_parting: bool,
    /// Whether the launcher has been told that another rank failed first.
    is_excused: bool,
}

pub(super) fn install(builder: &mut Builder) -> State<Layer> {
    let key = builder.state(Layer::default());
    builder.on_request_with(INTRODUCE, key, |layer, mut request, [from, to]| {
        let peer = request.peer();
        // An address that several hosts have can lead to the wrong rank, whose handlers must not run.
        if to as usize == layer.roster.rank {
            layer.roster.introduce(from as usize, peer);
        } else {
            request.disconnect(peer);
        }
    });
    builder.on_request_with(LOST, key, |layer, mut request, message| {
        if let Some((rank, cause)) = loss::read(message).filter(|it| it.0 != layer.roster.rank) {
            layer.on_lost(&mut request, rank, cause);
        }
    });

    builder.on_request_with(AGREE, key, |layer, mut request, message| {
        layer.on_collective(request.peer(), &mut request, Header::of(message), None);
        request.confirm_later();
    });
    builder.on_request_owned(PIECE, move |mut request, message| {
        let peer = request.peer();
        let header = Header::of(&message);
        let length = message.len();
        _ = request
            .with_state(key, |layer, cx| layer.on_collective(peer, cx, header, Some(message)));
        if length <= MAX_DEFERRED_BYTES {
            request.confirm_later();
        }
    });
    builder.on_request_with(ABORT, key, |layer, mut request, message| {
        if let Some((head, why)) = message.split_at_checked(16) {
            let [team, number] = pod_read_unaligned(head);
            layer.excuse();
            layer.abort(&mut request, team, number, String::from_utf8_lossy(why).into());
        }
    });

    transfer::install(builder, key);

    builder.on_request_with(ASK, key, |layer, request, question| {
        if let Some(rank) = layer.roster.rank_of(request.peer()) {
            let answer =
                layer.with_view(|watch, view| watch.on_ask(view, &request, rank, question));
            request.reply(ANSWER, &answer);
        }
    });
    builder.on_reply_with(ANSWER, key, |layer, mut reply, answer| {
        if let Some(rank) = layer.roster.rank_of(reply.peer()) {
            layer.with_view(|watch, view| watch.on_answer(view, &mut reply, rank, answer));
        }
    });

    builder.on_wake_with(key, |layer, context| {
        layer.teams.progress_all(&mut layer.roster, context);
        layer.with_view(|watch, view| watch.on_wake(view, context));
    });
    builder.on_event_with(key, |layer, context, event| {
        if let Event::Disconnected(peer, cause) = event
            && let Some(rank) = layer.roster.rank_of(peer)
        {
            if let Some(contact) = layer.roster.contact(rank) {
                let both = [contact.peer, contact.incoming.get()];
                contact.has_ended.set(both.iter().all(|&it| context.check_peer(it).is_err()));
            }
            layer.on_lost(context, rank, cause);
        }
    });
    builder.intercept_returned_with(key, Layer::on_returned);
    key
}

impl transfer::Host for Layer {
    type Owner = Owner;

    #[inline]
    fn transfers(&mut self) -> &mut Transfers<Owner> {
        &mut self.roster.transfers
    }

    fn on_ended(&mut self, context: &mut Context, owner: Owner) {
        match owner {
            Owner::Team(id) => self.teams.progress(&mut self.roster, context, id),
            Owner::Tagged(id) => self.tagged.on_transfer_ended(&self.roster, context, id),
        }
    }

    #[inline]
    fn on_mail(&mut self, context: &mut Context, mail: Mail<'_>) {
        self.tagged.on_mail(&mut self.roster, context, mail);
    }
}

impl Layer {
    fn with_view<R>(&mut self, body: impl FnOnce(&mut Watch, &mut View<'_>) -> R) -> R {
        let Self { roster, teams, watch, .. } = self;
        body(watch, &mut View { roster, teams })
    }

    #[inline]
    fn on_collective(
        &mut self,
        peer: Peer,
        context: &mut Context,
        header: Option<Header>,
        piece: Option<Vec<u8>>,
    ) {
        if let Some((rank, header)) = self.roster.rank_of(peer).zip(header) {
            self.teams.on_message(rank, header, piece, self.roster.size());
            self.teams.progress(&mut self.roster, context, header.team);
        }
    }

    /// Tells the launcher that if this rank fails now, another has failed first.
    fn excuse(&mut self) {
        if self.is_launched && !std::mem::replace(&mut self.is_excused, true) {
            bootstrap::excuse();
        }
    }

    fn abort(&mut self, context: &mut Context, team: u64, number: u64, why: String) {
        if team == TAGGED {
            self.tagged.fail(&why);
            self.roster.transfers.fail(context);
        } else {
            if self.teams.on_abort(team, number, why) {
                self.teams.spread_abort(&self.roster, context, team);
            }
            self.teams.progress(&mut self.roster, context, team);
        }
    }

    fn on_lost(&mut self, context: &mut Context, rank: usize, cause: Cause) {
        if self.roster.note_loss(rank, cause) && !self.is_parting {
            self.excuse();
            loss::spread(&self.roster, context, rank, cause);
            // Other layers have had no event if this rank was not connected to that one.
            context.waker().wake();
        }
        self.teams.progress_all(&mut self.roster, context);
        let Self { roster, teams, tagged, .. } = self;
        tagged.fail_each(|senders| Self::check_senders(roster, teams, senders).err());
    }

    fn on_returned(&mut self, context: &mut Context, returned: &Returned) -> bool {
        let is_collective = [AGREE.number(), PIECE.number()].contains(&returned.handler());
        let is_tagged = transfer::has_handler(returned.handler());
        let team = Header::of(returned.bytes()).filter(|_| is_collective).map(|it| it.team);
        // The loss of a rank has its own event. Any other refusal leaves a gap that nothing fills, even
        // if the call that sent the message has returned.
        if let Some(team) = team.or(is_tagged.then_some(TAGGED))
            && let Some(refuser) = self.roster.rank_of(returned.peer())
            && !matches!(returned.failure(), Failure::Disconnected(_))
        {
            let why = format!("rank {refuser} refused a message: {}", returned.failure());
            let text = &why.as_bytes()[..why.len().min(self.roster.message_bytes - 16)];
            self.roster.post(context, refuser, ABORT, [bytes_of(&[team, 0]), text]);
            self.abort(context, team, 0, why);
        }
        is_collective
            || is_tagged
            || [ABORT.number(), INTRODUCE.number(), LOST.number(), ASK.number()]
                .contains(&returned.handler())
    }

    /// Fails if any of `senders` has gone.
    #[inline]
    pub fn check_senders(roster: &Roster, teams: &Teams, senders: Senders) -> Result<()> {
        let id = match senders {
            _ if roster.lost.is_empty() => return Ok(()),
            Senders::Rank(rank) => return roster.check(rank),
            Senders::Team(id) => id,
        };
        // The members of a released team are forgotten, so any rank may have been one.
        let is_member = |rank| teams.line(id).ok().is_none_or(|it| it.member_of(rank).is_some());
        let lost = roster.lost.iter().find(|(rank, _)| is_member(*rank));
        lost.map_or(Ok(()), |&(rank, cause)| Err(Error::RankLost { rank, cause }))
    }

    /// Describes the first waiting message that is `wanted`. Fails if none waits and a sender has gone.
    pub fn probe(&mut self, context: &Context, wanted: Wanted) -> Result<Option<Envelope>> {
        self.tagged.check()?;
        match self.tagged.probe(&self.roster, wanted) {
            None => {
                wanted.rank.map(|rank| self.roster.peer(context, rank)).transpose()?;
                Self::check_senders(&self.roster, &self.teams, wanted.senders()).map(|()| None)
            }
            found => Ok(found),
        }
    }
}
