//! Endpoints that share an address. The kernel gives a datagram to the member whose index is its
//! byte [`STEERING_BYTE`], which is the last of a connection ID or of a cookie.
//!
//! A hello has a zero there, so the first member answers it, and deals the callers out by the
//! cookies that it gives them. From the join on, a connection is one member's, wherever its peer
//! moves to.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::key::Secret;

/// Where the first cell of a datagram has the low byte of its connection ID or its cookie.
pub(crate) const STEERING_BYTE: u32 = 14;

/// One endpoint's part in a group.
#[derive(Clone, Debug)]
pub(crate) struct Member {
    index: u8,
    group: Arc<Group>,
}

#[derive(Debug)]
struct Group {
    size: usize,
    /// One member checks the cookie that another has made.
    cookie_secret: Secret,
    cookies_made: AtomicUsize,
}

impl Member {
    /// The most members that one byte tells apart.
    pub const MAX: usize = 256;

    /// The members of a new group.
    pub fn all(size: usize, cookie_secret: Secret) -> impl Iterator<Item = Self> {
        debug_assert!((1..=Self::MAX).contains(&size));
        let group = Arc::new(Group { size, cookie_secret, cookies_made: 0.into() });
        (0..size).map(move |index| Self { index: index as u8, group: Arc::clone(&group) })
    }

    pub(in crate::proto) fn cookie_secret(&self) -> Secret {
        self.group.cookie_secret.clone()
    }

    /// Turns a random number into a connection ID or a door that leads to this member.
    pub fn own(&self, id: u64) -> u64 {
        leading_to(self.index, id)
    }

    /// The door of the member that `cookie` leads to, given the `door` of any.
    pub(super) fn door_for(cookie: u64, door: u64) -> u64 {
        leading_to(cookie as u8, door)
    }

    /// Turns a cookie into one that leads to the member whose turn it is.
    pub(super) fn deal(&self, cookie: u64) -> u64 {
        let turn = self.group.cookies_made.fetch_add(1, Ordering::Relaxed);
        leading_to((turn % self.group.size) as u8, cookie)
    }
}

fn leading_to(index: u8, number: u64) -> u64 {
    number & !0xFF | u64::from(index)
}
