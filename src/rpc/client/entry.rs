//! One place in the caller's table of calls.

use std::sync::Arc;
use std::time::Instant;

use super::remote::Remote;
use crate::rpc::codec::CHECK_BYTES;
use crate::rpc::error::Error;
use crate::rpc::inbox::Inbox;
use crate::rpc::intercept::Observation;
use crate::rpc::window::Window;
use crate::{Context, Peer};

/// The longest result that one cell carries.
const SHORT_BYTES: usize = CHECK_BYTES + 32;

pub(super) type Callback = Box<dyn FnOnce(&mut Context) + Send>;

pub(super) struct Entry {
    pub number: u32,
    pub peer: Peer,
    pub procedure: u32,
    /// The server has yet to give its final answer.
    pub is_open: bool,
    /// A ticket still refers to the call.
    pub is_held: bool,
    /// The call has ended for the caller, which can be before the server knows. Unless there is an
    /// error among the extras, it has succeeded.
    pub has_ended: bool,
    short_result: [u8; SHORT_BYTES],
    short_length: u8,
    pub extras: Option<Box<Extras>>,
    /// Where a stream, or a call from another thread, delivers to, until it has ended.
    pub inbox: Option<Arc<Inbox>>,
    /// The next free place, while this one is free.
    pub next_free: u32,
    /// The reference that this place's last ticket held. Reusing it saves two atomic operations.
    pub spare_remote: Option<Arc<Remote>>,
}

impl Entry {
    /// A free place.
    pub fn new(number: u32, peer: Peer, next_free: u32) -> Self {
        Self {
            number,
            peer,
            procedure: 0,
            is_open: false,
            is_held: false,
            has_ended: false,
            short_result: [0; _],
            short_length: 0,
            extras: None,
            inbox: None,
            next_free,
            spare_remote: None,
        }
    }

    #[inline(always)]
    pub fn is_free(&self) -> bool {
        !(self.is_open || self.is_held)
    }

    pub fn extras(&mut self) -> &mut Extras {
        self.extras.get_or_insert_default()
    }

    #[inline(always)]
    pub fn set_result(&mut self, value: &[u8]) {
        match value.len() {
            // For a check word and a small number, a call to copy costs more than two stores.
            length @ 4..=8 => {
                self.short_result[..4].copy_from_slice(&value[..4]);
                self.short_result[length - 4..length].copy_from_slice(&value[length - 4..]);
            }
            length @ ..=SHORT_BYTES => self.short_result[..length].copy_from_slice(value),
            _ => return self.set_long_result(value),
        }
        self.short_length = value.len() as u8;
    }

    #[inline(never)]
    fn set_long_result(&mut self, value: &[u8]) {
        self.extras().long_result = Some(value.to_vec());
    }

    #[inline(always)]
    pub fn short_result(&self) -> &[u8] {
        &self.short_result[..usize::from(self.short_length).min(SHORT_BYTES)]
    }
}

/// The parts that most calls do not need, boxed to keep an entry small.
#[derive(Default)]
pub(super) struct Extras {
    pub deadline: Option<Instant>,
    pub callback: Option<Callback>,
    pub observation: Observation,
    /// Its key in the backlog, until it is sent.
    pub queued_as: Option<u64>,
    // A ticket's call keeps its outcome here.
    pub long_result: Option<Vec<u8>>,
    pub error: Option<Error>,
    pub is_stream: bool,
    pub upload: Option<Upload>,
}

pub(super) struct Upload {
    pub window: Arc<Window>,
    #[cfg_attr(not(feature = "tokio"), expect(dead_code, reason = "only async calls upload"))]
    pub items_sent: u32,
}

impl Drop for Entry {
    fn drop(&mut self) {
        // It is still open only if the endpoint is being dropped.
        self.inbox.iter().for_each(|inbox| inbox.end(Err(Error::Stopped)));
    }
}
