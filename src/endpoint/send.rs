//! The three ways to send a request: now, without waiting, and in a batch.

use super::Endpoint;
use super::args::{Args, RequestId};
use super::error::{Error, Result};
use super::payload::Payload;
use crate::peer::Peer;
use crate::proto::Channel;
use crate::time::{NEVER, Nanos};
use crate::wire::Burst;

/// A batch goes out by itself once it fills one send call.
const FULL_BATCH_CELLS: usize = Burst::FULL_CELLS;

impl Endpoint {
    /// Sends a request, which is on the wire when this returns. While the peer's window is full
    /// it polls, so handlers may run. [`Wait::request`](crate::Wait::request) does that with a timeout.
    ///
    /// A request that is accepted either runs once or comes back as [`Returned`](crate::Returned).
    ///
    /// # Errors
    /// [`Error::TooLarge`], [`Error::Disconnected`] and [`Error::ReturnedUnread`] all mean that
    /// the request was not accepted. [`Error::Io`] means that the socket is broken, and the request
    /// may have been.
    #[inline]
    #[track_caller]
    pub fn request<A: Args + ?Sized>(
        &mut self,
        peer: Peer,
        id: RequestId<A>,
        args: A::Value<'_>,
    ) -> Result<()> {
        let bytes = A::as_bytes(&args);
        if self.stage(peer, id, bytes, 0).is_err() {
            self.stage_when_room(peer, id, bytes, NEVER)?;
        }
        self.wait_sent(peer)
    }

    /// Sends a request if the peer's window has room, and neither waits nor runs handlers. What
    /// congestion holds back goes out with later polls.
    ///
    /// # Errors
    /// [`Error::Full`] if there is no room, and otherwise as for [`request`](Self::request).
    pub fn try_request<A: Args + ?Sized>(
        &mut self,
        peer: Peer,
        id: RequestId<A>,
        args: A::Value<'_>,
    ) -> Result<()> {
        self.stage(peer, id, A::as_bytes(&args), 0)?;
        self.flush();
        Ok(())
    }

    /// Adds a request to the peer's batch, so that many share a datagram and a system call. The
    /// next poll, wait or [`flush`](Self::flush) sends the batch, as does its filling up. While
    /// the peer's window is full this polls, like [`request`](Self::request).
    ///
    /// # Errors
    /// As for [`request`](Self::request).
    #[inline(always)]
    #[track_caller]
    pub fn batch<A: Args + ?Sized>(
        &mut self,
        peer: Peer,
        id: RequestId<A>,
        args: A::Value<'_>,
    ) -> Result<()> {
        match self.peers.stage(peer, id.number(), A::as_bytes(&args)) {
            Some(staged) if staged < FULL_BATCH_CELLS => {}
            Some(_) => self.flush_staged(),
            None => return self.batch_when_room(peer, id, args),
        }
        Ok(())
    }

    #[cold]
    #[inline(never)]
    #[track_caller]
    fn batch_when_room<A: Args + ?Sized>(
        &mut self,
        peer: Peer,
        id: RequestId<A>,
        args: A::Value<'_>,
    ) -> Result<()> {
        if self.stage_when_room(peer, id, A::as_bytes(&args), NEVER)? >= FULL_BATCH_CELLS {
            self.flush_staged();
        }
        Ok(())
    }

    /// [Batches](Self::batch) a request for each of `all`, with less work for each than a loop has.
    ///
    /// # Errors
    /// As for [`request`](Self::request). The last item taken from `all` was then not accepted, and
    /// those before it were.
    #[inline]
    #[track_caller]
    pub fn batch_all<'a, A: Args + ?Sized>(
        &mut self,
        peer: Peer,
        id: RequestId<A>,
        all: impl IntoIterator<Item = A::Value<'a>>,
    ) -> Result<()> {
        let mut all = all.into_iter().fuse();
        let mut next = all.next();
        while let Some(args) = next {
            self.batch(peer, id, args)?;
            next = self.peers.stage_short::<A>(peer, id.number(), &mut all, FULL_BATCH_CELLS - 1);
        }
        Ok(())
    }

    /// As [`request`](Self::request), from several slices or from a buffer that is given up. The
    /// handler gets the bytes as one message.
    ///
    /// ```
    /// # use amcell::{Endpoint, RequestId};
    /// # const STORE: RequestId<[u8]> = RequestId::named("store");
    /// # let mut endpoint = Endpoint::builder().on_request(STORE, |_, _| {}).bind("127.0.0.1:0")?;
    /// # let peer = endpoint.connect(endpoint.local_addr())?;
    /// let body = vec![7; 100_000];
    /// endpoint.request_from(peer, STORE, [b"header".as_slice(), &body])?;
    /// endpoint.request_from(peer, STORE, body)?;
    /// # Ok::<(), amcell::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`request`](Self::request).
    #[track_caller]
    pub fn request_from<A: Args + ?Sized>(
        &mut self,
        peer: Peer,
        id: RequestId<A>,
        payload: impl Payload,
    ) -> Result<()> {
        self.batch_from(peer, id, payload)?;
        self.wait_sent(peer)
    }

    /// As [`batch`](Self::batch), from any [`Payload`].
    ///
    /// # Errors
    /// As for [`request`](Self::request).
    #[track_caller]
    pub fn batch_from<A: Args + ?Sized>(
        &mut self,
        peer: Peer,
        id: RequestId<A>,
        payload: impl Payload,
    ) -> Result<()> {
        self.wait_for_room(peer, id, payload.length(), NEVER)?;
        if self.peers.stage_allowed(peer, id.number(), payload) >= FULL_BATCH_CELLS {
            self.flush_staged();
        }
        Ok(())
    }

    /// Sends all batched and posted requests that the windows allow, without waiting.
    #[inline]
    pub fn flush(&mut self) {
        if self.peers.has_staged() {
            self.flush_staged();
        }
    }

    #[inline(never)]
    fn flush_staged(&mut self) {
        self.dispatcher.flush(&mut self.engine.lock());
    }

    /// Returns how many cells are now staged for the peer.
    #[inline(always)]
    #[track_caller]
    pub(super) fn stage_when_room<A: ?Sized>(
        &mut self,
        peer: Peer,
        id: RequestId<A>,
        bytes: &[u8],
        deadline: Nanos,
    ) -> Result<usize> {
        loop {
            if let Some(staged) = self.peers.stage(peer, id.number(), bytes) {
                return Ok(staged);
            }
            self.wait_for_room(peer, id, bytes.len(), deadline)?;
        }
    }

    #[inline(never)]
    #[track_caller]
    fn wait_for_room<A: ?Sized>(
        &mut self,
        peer: Peer,
        id: RequestId<A>,
        bytes: usize,
        deadline: Nanos,
    ) -> Result<()> {
        loop {
            match self.make_room(peer, id, bytes, 0) {
                Err(Error::Full) => {
                    let mut wait = self.wait().on(peer).keep_returned();
                    wait.deadline = deadline;
                    wait.until(|context| context.has_room(peer))?
                }
                // This wait fails with the same error, once the peer's requests have all come back.
                Err(Error::Disconnected { .. }) => {
                    return self.wait().on(peer).keep_returned().until(|_| false);
                }
                outcome => return outcome,
            }
        }
    }

    /// Polls until the requests that are queued for `peer` have left, or have been returned. Call it
    /// before a long computation, during which the rest would leave only slowly.
    ///
    /// # Errors
    /// [`Error::Io`] if the socket is broken.
    pub fn wait_sent(&mut self, peer: Peer) -> Result<()> {
        self.wait_sent_until(peer, NEVER)
    }

    #[inline(always)]
    pub(super) fn wait_sent_until(&mut self, peer: Peer, deadline: Nanos) -> Result<()> {
        let mut engine = self.engine.lock();
        if self.peers.has_staged() {
            self.dispatcher.flush(&mut engine);
        }
        let Some(end) = engine.protocol.channel(peer).and_then(Channel::end_of_unsent) else {
            return Ok(());
        };
        drop(engine);
        self.drive(deadline, |endpoint, _| {
            let has_left = |channel: &Channel| channel.has_sent(end);
            Ok(endpoint.engine.lock().protocol.channel(peer).is_none_or(has_left))
        })
    }
}
