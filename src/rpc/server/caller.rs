//! What a polled procedure knows of its call.

use std::ops::{Deref, DerefMut};
use std::time::{Duration, Instant};

use crate::rpc::{Metadata, Rpc};
use crate::{Context, Peer};

/// The call that a procedure is serving. It dereferences to the endpoint's [`Context`].
#[derive(Debug)]
pub struct Caller<'a> {
    pub(super) context: &'a mut Context,
    pub(super) rpc: Rpc,
    pub(super) peer: Peer,
    pub(super) deadline: Option<Instant>,
    pub(super) metadata: &'a Metadata,
}

impl Caller<'_> {
    /// Who is calling. A client made with it calls back over the same connection.
    pub fn peer(&self) -> Peer {
        self.peer
    }

    /// The endpoint's RPC layer, for making clients.
    pub fn rpc(&self) -> Rpc {
        self.rpc
    }

    /// How much of the call's timeout is left, if it has one. The time that it has waited here for
    /// its turn has been taken off.
    pub fn time_left(&self) -> Option<Duration> {
        self.deadline.map(|deadline| deadline.saturating_duration_since(self.now()))
    }

    /// The call's metadata, as the interceptors have left it.
    pub fn metadata(&self) -> &Metadata {
        self.metadata
    }
}

impl Deref for Caller<'_> {
    type Target = Context;

    fn deref(&self) -> &Context {
        self.context
    }
}

impl DerefMut for Caller<'_> {
    fn deref_mut(&mut self) -> &mut Context {
        self.context
    }
}
