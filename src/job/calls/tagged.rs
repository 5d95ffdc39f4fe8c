//! Sending and receiving tagged messages.

use std::time::Duration;

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use crate::job::error::Result;
use crate::job::layer::Layer;
use crate::job::pending::{Pending, Source};
use crate::job::tagged::{Buffer, ElementType, Envelope, Label, Lent, Match, Wanted};
use crate::job::team::Team;
use crate::job::waiting::{send_all_to, wait, watched};
use crate::job::watch::{Awaited, WaitSite};
use crate::{Endpoint, State};

/// Tagged messages, as MPI's. A receive names a sender and a tag, or gives [`Match::Any`] for either. It takes
/// the first such message, and one sender's messages never overtake each other.
///
/// All fail with [`RankLost`](crate::job::Error::RankLost) if the other rank has gone, or any member
/// for a receive from any. A receive of another type or with too little room fails with
/// [`Mismatch`](crate::job::Error::Mismatch), and leaves the message for another. A message that nobody
/// receives fails [`finish`](crate::job::Job::finish), and its send too if that is still waiting.
#[allow(clippy::missing_errors_doc)]
impl Team {
    /// Sends `values` to the member `to`. A message of up to 16 KiB usually goes at once. A longer one
    /// waits for its receive, so two ranks that both send first would deadlock; they need
    /// [`send_receive_into`](Self::send_receive_into).
    #[track_caller]
    pub fn send<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        to: usize,
        tag: u32,
        values: &[T],
    ) -> Result<()> {
        let mut lending = Lending { endpoint, key: self.key, ids: [None; 2] };
        lending.send(self, to, tag, values)
    }

    /// Polls until a message has come, and returns its values.
    #[track_caller]
    pub fn receive<T: Pod + Send>(
        self,
        endpoint: &mut Endpoint,
        from: impl Into<Match<usize>>,
        tag: impl Into<Match<u32>>,
    ) -> Result<(Vec<T>, Envelope)> {
        self.start_receive(endpoint, from, tag, Vec::new())?.wait(endpoint)
    }

    /// Polls until a message has landed at the start of `values`.
    #[track_caller]
    pub fn receive_into<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        from: impl Into<Match<usize>>,
        tag: impl Into<Match<u32>>,
        values: &mut [T],
    ) -> Result<Envelope> {
        let mut lending = Lending { endpoint, key: self.key, ids: [None; 2] };
        let posted = lending.post(self, from.into().only(), tag.into().only(), values)?;
        lending.finish_receive(posted)
    }

    /// Sends `values` to the member `to` while it receives from the member `from` into `into`, both with
    /// `tag`. The receive is posted first, so ranks that exchange in pairs or in a ring cannot deadlock.
    ///
    /// At the edge of a grid, `to` or `from` can be `None`, and that half is then left out. The result
    /// is `None` if `from` is.
    #[track_caller]
    pub fn send_receive_into<T: Pod>(
        self,
        endpoint: &mut Endpoint,
        tag: u32,
        (to, values): (impl Into<Option<usize>>, &[T]),
        (from, into): (impl Into<Option<usize>>, &mut [T]),
    ) -> Result<Option<Envelope>> {
        let to = to.into();
        let layer = endpoint.state(self.key)?;
        to.map(|to| self.job_rank(layer, to)).transpose()?;
        let mut lending = Lending { endpoint, key: self.key, ids: [None; 2] };
        let posted = from.into().map(|from| lending.post(self, Some(from), Some(tag), into));
        let posted = posted.transpose()?;
        // A closure would hide the caller's line from a report.
        if let Some(to) = to {
            lending.send(self, to, tag, values)?;
        }
        let Some(posted) = posted else { return Ok(None) };
        lending.finish_receive(posted).map(Some)
    }

    /// Starts a [`send`](Self::send), whose result gives `values` back.
    pub fn start_send<T: Pod + Send>(
        self,
        endpoint: &mut Endpoint,
        to: usize,
        tag: u32,
        values: Vec<T>,
    ) -> Result<Pending<Vec<T>>> {
        Pending::new(self.key, "send", |delivery| {
            let buffer = Buffer::owned(values, |values, _| values, delivery);
            let (rank, id) = self.begin_send::<T>(endpoint, to, tag, buffer)?;
            endpoint.flush();
            Ok(Source::Transfer {
                id: id.unwrap_or(0),
                rank: Some(rank),
                tag: Some(tag),
                is_send: true,
            })
        })
    }

    /// Starts a [`receive`](Self::receive) that reuses the memory of `buffer`, which may be empty. The
    /// result is that vector, resized to the message.
    pub fn start_receive<T: Pod + Send>(
        self,
        endpoint: &mut Endpoint,
        from: impl Into<Match<usize>>,
        tag: impl Into<Match<u32>>,
        buffer: Vec<T>,
    ) -> Result<Pending<(Vec<T>, Envelope)>> {
        let from = from.into().only();
        let tag = tag.into().only();
        Pending::new(self.key, "receive", |delivery| {
            let buffer = Buffer::owned(buffer, |values, envelope| (values, envelope), delivery);
            let (rank, id) = self.begin_receive::<T>(endpoint, from, tag, buffer)?;
            endpoint.flush();
            Ok(Source::Transfer { id, rank, tag, is_send: false })
        })
    }

    /// Polls until a matching message has come, and describes it without receiving it.
    #[track_caller]
    pub fn probe(
        self,
        endpoint: &mut Endpoint,
        from: impl Into<Match<usize>>,
        tag: impl Into<Match<u32>>,
    ) -> Result<Envelope> {
        let wanted =
            self.wanted(endpoint.state(self.key)?, from.into().only(), tag.into().only())?;
        let waiting = WaitSite::here("probe", Awaited::Rank(wanted.rank, wanted.tag));
        let mut found = None;
        watched(endpoint, self.key, waiting, |endpoint| {
            wait(endpoint, self.key, |layer, context| {
                found = layer.probe(context, wanted)?;
                Ok(found.is_some())
            })
        })?;
        Ok(found.expect("the wait has ended"))
    }

    /// As [`probe`](Self::probe), but polls only once.
    pub fn try_probe(
        self,
        endpoint: &mut Endpoint,
        from: impl Into<Match<usize>>,
        tag: impl Into<Match<u32>>,
    ) -> Result<Option<Envelope>> {
        let wanted =
            self.wanted(endpoint.state(self.key)?, from.into().only(), tag.into().only())?;
        endpoint.poll_for(Duration::ZERO)?;
        endpoint.with_state(self.key, |layer, context| layer.probe(context, wanted))?
    }

    #[inline]
    fn wanted(self, layer: &Layer, from: Option<usize>, tag: Option<u32>) -> Result<Wanted> {
        let rank = from.map(|from| self.job_rank(layer, from)).transpose()?;
        Ok(Wanted { team: self.id, rank, tag })
    }

    #[inline]
    fn begin_send<T>(
        self,
        endpoint: &mut Endpoint,
        to: usize,
        tag: u32,
        buffer: Buffer,
    ) -> Result<(usize, Option<u64>)> {
        let element = ElementType::of::<T>();
        let label = Label {
            team: self.id,
            from: self.rank as u32,
            tag,
            element: element.tag,
            element_bytes: element.bytes,
        };
        endpoint.with_state(self.key, |layer, context| {
            let rank = self.job_rank(layer, to)?;
            let kind = (label, element);
            Ok((rank, layer.tagged.send((&mut layer.roster, context), rank, kind, buffer)?))
        })?
    }

    #[inline]
    fn begin_receive<T>(
        self,
        endpoint: &mut Endpoint,
        from: Option<usize>,
        tag: Option<u32>,
        buffer: Buffer,
    ) -> Result<(Option<usize>, u64)> {
        endpoint.with_state(self.key, |layer, context| {
            let wanted = self.wanted(layer, from, tag)?;
            let Layer { tagged, roster, teams, .. } = layer;
            let can_come = |roster: &_| Layer::check_senders(roster, teams, wanted.senders());
            let kind = (wanted, ElementType::of::<T>());
            Ok((wanted.rank, tagged.receive((roster, context), kind, buffer, can_come)?))
        })?
    }
}

/// The transfers to which a blocking call has lent its slices. Dropping this cancels them, so that no
/// transfer outlives a borrow, even if the call fails or panics.
struct Lending<'a> {
    endpoint: &'a mut Endpoint,
    key: State<Layer>,
    /// Those of the send and of the receive.
    ids: [Option<u64>; 2],
}

#[allow(unsafe_code)]
impl<'a> Lending<'a> {
    #[track_caller]
    #[inline]
    fn send<T: Pod>(&mut self, team: Team, to: usize, tag: u32, values: &'a [T]) -> Result<()> {
        // SAFETY: it is dropped at once or kept under `ids`, and `values` outlives this.
        let buffer = Buffer::Lent(unsafe { Lent::readable(cast_slice(values)) });
        let rank;
        (rank, self.ids[0]) = team.begin_send::<T>(self.endpoint, to, tag, buffer)?;
        let key = self.key;
        let id = &mut self.ids[0];
        watched(
            self.endpoint,
            key,
            WaitSite::here("send", Awaited::Rank(Some(rank), Some(tag))),
            |endpoint| {
                if id.is_some() {
                    finish(endpoint, key, id)?;
                }
                send_all_to(endpoint, key, rank)
            },
        )
    }

    /// Posts a receive, and returns what it waits for.
    #[inline]
    fn post<T: Pod>(
        &mut self,
        team: Team,
        from: Option<usize>,
        tag: Option<u32>,
        values: &'a mut [T],
    ) -> Result<Awaited> {
        // SAFETY: as in `send`, and `values` is borrowed exclusively for as long.
        let buffer = Buffer::Lent(unsafe { Lent::writable(cast_slice_mut(values)) });
        let (rank, id) = team.begin_receive::<T>(self.endpoint, from, tag, buffer)?;
        self.ids[1] = Some(id);
        Ok(Awaited::Rank(rank, tag))
    }

    #[track_caller]
    #[inline]
    fn finish_receive(&mut self, awaited: Awaited) -> Result<Envelope> {
        let key = self.key;
        let id = &mut self.ids[1];
        watched(self.endpoint, key, WaitSite::here("receive", awaited), |it| finish(it, key, id))
    }
}

/// Polls until the transfer in `lent` has ended, and takes it out.
fn finish(endpoint: &mut Endpoint, key: State<Layer>, lent: &mut Option<u64>) -> Result<Envelope> {
    let id = lent.expect("it has been started");
    wait(endpoint, key, |layer, _| Ok(layer.tagged.has_ended(id)))?;
    let outcome = endpoint[key].tagged.take_outcome(id);
    *lent = None;
    outcome.expect("only its caller takes it out")
}

impl Drop for Lending<'_> {
    #[inline]
    fn drop(&mut self) {
        for id in self.ids.into_iter().flatten() {
            match self.endpoint.state_mut(self.key) {
                Ok(layer) => layer.tagged.cancel(id),
                // A handler has swapped the context for another endpoint's, and the slice went with it.
                Err(_) => std::process::abort(),
            }
        }
    }
}
