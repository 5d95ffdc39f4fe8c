//! The messages between a cache and a home. A page's number is its address over its size.

use bytemuck::{Pod, Zeroable};

use crate::{ReplyId, RequestId};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Fetch {
    pub rank: u64,
    pub first: u64,
    pub count: u64,
}

pub(super) const FETCH: RequestId<Fetch> = RequestId::named("amcell.pages.fetch");
/// The first page's number, and the pages.
pub(super) const PAGES: ReplyId<[u8]> = ReplyId::named("amcell.pages.pages");
/// The writer's rank, and then [diffs](super::diff).
pub(super) const CHANGES: RequestId<[u8]> = RequestId::named("amcell.pages.changes");
/// The asker's rank.
pub(super) const ASK: RequestId<u64> = RequestId::named("amcell.pages.ask");
/// Pages whose copies have gone stale. If there are [`MAX_STALE`], there may be more.
pub(super) const STALE: ReplyId<[u64]> = ReplyId::named("amcell.pages.stale");

pub(super) const MAX_STALE: usize = 1 << 15;
/// The most that one fetch asks for. A long run takes several, so that the home sends while the cache stores.
pub(super) const MAX_FETCH_BYTES: usize = 128 << 10;
