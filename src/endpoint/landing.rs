//! Handlers for long messages that spare a copy: those that keep a message's buffer, and those that
//! say where it lands.

use std::mem::take;

use bytemuck::{Pod, pod_read_unaligned};

use super::args::{ReplyId, RequestId};
use super::builder::Builder;
use super::dispatch::{Handler, Placer};
use super::handlers::{Reply, Request};
use super::register::lend;
use super::state::State;
use crate::peer::Peer;
use crate::wire::Lane;

/// What follows the head of a message, for a [landing](Builder::on_request_landing) handler.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Body<'a> {
    /// This many bytes are at the start of the place that was given.
    Landed(usize),
    /// No place was given, so here are the bytes.
    Unplaced(&'a [u8]),
}

impl Builder {
    /// As [`on_request`](Self::on_request), for a handler that keeps the bytes. A long message is
    /// handed over in the buffer that it was put together in.
    ///
    /// The buffer can be [sent on](Request::reply_from), again with no copy.
    pub fn on_request_owned(
        &mut self,
        id: RequestId<[u8]>,
        mut handler: impl FnMut(Request<'_>, Vec<u8>) + Send + 'static,
    ) -> &mut Self {
        let handler: Handler = Box::new(move |context, run| {
            let mut long = run.take_buffer();
            run.each_request::<[u8]>(context, |request, bytes| {
                handler(request, long.take().unwrap_or_else(|| bytes.to_vec()))
            })
        });
        self.add_request(id, handler)
    }

    /// As [`on_request_owned`](Self::on_request_owned), for replies.
    pub fn on_reply_owned(
        &mut self,
        id: ReplyId<[u8]>,
        mut handler: impl FnMut(Reply<'_>, Vec<u8>) + Send + 'static,
    ) -> &mut Self {
        let handler: Handler = Box::new(move |context, run| {
            let mut long = run.take_buffer();
            run.each_reply::<[u8]>(context, |reply, bytes| {
                handler(reply, long.take().unwrap_or_else(|| bytes.to_vec()))
            })
        });
        self.add_reply(id, handler)
    }

    /// Has requests to `id` land in memory of the state, as their bytes arrive.
    ///
    /// Each request starts with a head of type `H`. From that, `place` says where the rest goes, or
    /// gives `None` to have it passed to `handler` as usual. The handler runs once all has arrived.
    ///
    /// - `place` is asked again whenever more has arrived, and must then give the same memory. It is
    ///   first asked after the handlers of the peer's earlier requests have run.
    /// - Until the handler runs, other handlers and the program can see a part of the message in
    ///   its place. If the request fails, that part stays. A part always ends a multiple of 40 bytes
    ///   from the start of the message.
    /// - A request that is shorter than its head or too long for its place, or whose place is taken
    ///   away, is returned with [`Failure::WrongSize`](crate::Failure::WrongSize).
    ///
    /// ```
    /// # use amcell::{Body, Endpoint, RequestId};
    /// const WRITE: RequestId<[u8]> = RequestId::named("write");
    /// let mut builder = Endpoint::builder();
    /// let disk = builder.state(vec![0_u8; 1 << 20]);
    /// builder.on_request_landing(
    ///     WRITE,
    ///     disk,
    ///     |disk, _, offset: u32| disk.get_mut(offset as usize..),
    ///     |_, _, offset, body| assert_eq!((offset, body), (512, Body::Landed(100_000))),
    /// );
    /// let mut endpoint = builder.bind("127.0.0.1:0")?;
    /// let peer = endpoint.connect(endpoint.local_addr())?;
    /// endpoint.request_from(peer, WRITE, [&512_u32.to_ne_bytes()[..], &[7; 100_000]])?;
    /// endpoint.wait_handled(peer)?;
    /// assert_eq!(endpoint[disk][511..513], [0, 7]);
    /// # Ok::<(), amcell::Error>(())
    /// ```
    pub fn on_request_landing<S: 'static, H: Pod>(
        &mut self,
        id: RequestId<[u8]>,
        key: State<S>,
        place: impl Fn(&mut S, Peer, H) -> Option<&mut [u8]> + Clone + Send + 'static,
        mut handler: impl FnMut(&mut S, Request<'_>, H, Body<'_>) + Send + 'static,
    ) -> &mut Self {
        self.add_placer((Lane::Requests, id.number()), key, place.clone());
        let handler: Handler = Box::new(move |context, run| {
            let mut landed = run.landed();
            lend(context, key, |state, context| {
                run.try_each_request(context, |request, bytes| {
                    let (head, rest) = split_head(bytes)?;
                    let body = land(rest, take(&mut landed), place(state, request.peer(), head))?;
                    handler(state, request, head, body);
                    Some(())
                })
            })
        });
        self.check(key).add_request(id, handler)
    }

    /// As [`on_request_landing`](Self::on_request_landing), for replies. The request of one that
    /// does not fit is returned with [`Failure::WrongReplySize`](crate::Failure::WrongReplySize).
    pub fn on_reply_landing<S: 'static, H: Pod>(
        &mut self,
        id: ReplyId<[u8]>,
        key: State<S>,
        place: impl Fn(&mut S, Peer, H) -> Option<&mut [u8]> + Clone + Send + 'static,
        mut handler: impl FnMut(&mut S, Reply<'_>, H, Body<'_>) + Send + 'static,
    ) -> &mut Self {
        self.add_placer((Lane::Replies, id.number()), key, place.clone());
        let handler: Handler = Box::new(move |context, run| {
            let mut landed = run.landed();
            lend(context, key, |state, context| {
                run.try_each_reply(context, |reply, bytes| {
                    let (head, rest) = split_head(bytes)?;
                    let body = land(rest, take(&mut landed), place(state, reply.peer(), head))?;
                    handler(state, reply, head, body);
                    Some(())
                })
            })
        });
        self.check(key).add_reply(id, handler)
    }

    fn add_placer<S: 'static, H: Pod>(
        &mut self,
        (lane, handler): (Lane, u32),
        key: State<S>,
        place: impl Fn(&mut S, Peer, H) -> Option<&mut [u8]> + Send + 'static,
    ) {
        let placer = Placer::new(size_of::<H>(), move |states, peer, head| {
            place(states.get_mut(key)?, peer, pod_read_unaligned(head))
        });
        self.handlers.placers[lane].insert(handler, placer);
    }
}

#[inline(always)]
fn split_head<H: Pod>(bytes: &[u8]) -> Option<(H, &[u8])> {
    bytes.split_at_checked(size_of::<H>()).map(|(head, rest)| (pod_read_unaligned(head), rest))
}

/// Copies the `rest` of a body to its `place`, after the part that has `landed`. Returns `None` if
/// it does not fit.
#[inline(always)]
fn land<'a>(rest: &'a [u8], landed: usize, place: Option<&mut [u8]>) -> Option<Body<'a>> {
    let Some(place) = place else { return (landed == 0).then_some(Body::Unplaced(rest)) };
    place.get_mut(landed..landed + rest.len())?.copy_from_slice(rest);
    Some(Body::Landed(landed + rest.len()))
}
