//! Fair locks. A lock's home rank queues its takers, and each holder hands it to the next.

use std::collections::{HashMap, HashSet, VecDeque};

use bytemuck::{Pod, Zeroable};

use super::Memory;
use super::error::{Error, Result};
use crate::job::Job;
use crate::{Builder, Endpoint, ReplyId, RequestId, State};

const ACQUIRE: RequestId<Claim> = RequestId::named("amcell.splitc.acquire");
const RELEASE: RequestId<Lock> = RequestId::named("amcell.splitc.release");
const HAND_OVER: RequestId<Lock> = RequestId::named("amcell.splitc.hand-over");
const ACQUIRED: ReplyId<Lock> = ReplyId::named("amcell.splitc.acquired");
/// The next holder's rank, if anyone waits.
const RELEASED: ReplyId<[u64]> = ReplyId::named("amcell.splitc.released");

/// A lock that ranks get in the order in which they asked. It is only a name: it needs no
/// allocation, and can be sent or stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct Lock {
    home: u64,
    number: u64,
}

impl Lock {
    /// The lock with this number among those that rank `home` keeps the queues of.
    pub const fn new(home: usize, number: u64) -> Self {
        Self { home: home as u64, number }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Claim {
    lock: Lock,
    rank: u64,
}

#[derive(Default)]
pub(super) struct Locks {
    /// For each held lock whose home is here: the holder, and then those who wait.
    queues: HashMap<Lock, VecDeque<u64>>,
    held: HashSet<Lock>,
    /// The lock that this rank has asked for, and has not got yet.
    wanted: Option<Lock>,
    /// The home's answer to a release, once it has come: the rank that is next, if any waits.
    successor: Option<Option<u64>>,
}

impl Locks {
    fn on_granted(&mut self, lock: Lock) {
        self.held.extend(self.wanted.take_if(|wanted| *wanted == lock));
    }
}

pub(super) fn install(builder: &mut Builder) -> State<Locks> {
    let key = builder.state(Locks::default());
    builder.on_request_with(ACQUIRE, key, |locks, request, Claim { lock, rank }| {
        let queue = locks.queues.entry(lock).or_default();
        queue.push_back(rank);
        if queue.len() == 1 {
            request.reply(ACQUIRED, lock);
        }
    });
    builder.on_request_with(RELEASE, key, |locks, request, lock| {
        let next = locks
            .queues
            .get_mut(&lock)
            .and_then(|queue| queue.pop_front().and(queue.front().copied()));
        if next.is_none() {
            locks.queues.remove(&lock);
        }
        request.reply(RELEASED, next.as_slice());
    });
    builder.on_request_with(HAND_OVER, key, |locks, _, lock| locks.on_granted(lock));
    builder.on_reply_with(ACQUIRED, key, |locks, _, lock| locks.on_granted(lock));
    builder.on_reply_with(RELEASED, key, |locks, _, next| {
        locks.successor = Some(next.first().copied())
    });
    // The waits below report a lost rank.
    builder.intercept_returned(|_, returned| {
        [ACQUIRE.number(), RELEASE.number(), HAND_OVER.number()].contains(&returned.handler())
    });
    key
}

/// Locks. Both calls fail with [`Error::LockMisused`], or with [`Error::Job`] if any rank has gone,
/// since it may have been the holder.
impl Memory {
    /// Polls until this rank holds `lock`.
    #[track_caller]
    pub fn lock(self, endpoint: &mut Endpoint, lock: Lock) -> Result<()> {
        let job = self.job(endpoint)?;
        if endpoint[self.locks].held.contains(&lock) {
            return Err(Error::LockMisused);
        }
        job.check_ranks(endpoint)?;
        endpoint[self.locks].wanted = Some(lock);
        send(endpoint, job, lock.home, ACQUIRE, Claim { lock, rank: job.rank() as u64 })?;
        self.await_until(endpoint, "lock", None, |_, context| {
            Ok(context[self.locks].held.contains(&lock)
                || job.check_ranks(context).map(|()| false)?)
        })?;
        self.acquire_pages(endpoint);
        Ok(())
    }

    /// Completes this rank's accesses, so that the next holder sees them, and releases `lock`.
    #[track_caller]
    pub fn unlock(self, endpoint: &mut Endpoint, lock: Lock) -> Result<()> {
        let job = self.job(endpoint)?;
        if !endpoint[self.locks].held.remove(&lock) {
            return Err(Error::LockMisused);
        }
        let quiet = self.quiet(endpoint);
        self.release_pages(endpoint);
        send(endpoint, job, lock.home, RELEASE, lock)?;
        self.await_until(endpoint, "unlock", Some(lock.home as usize), |_, context| {
            Ok(context[self.locks].successor.is_some()
                || job.check_ranks(context).map(|()| false)?)
        })?;
        if let Some(next) = endpoint[self.locks].successor.take().flatten() {
            send(endpoint, job, next, HAND_OVER, lock)?;
        }
        quiet
    }
}

fn send<T: Pod>(
    endpoint: &mut Endpoint,
    job: Job,
    rank: u64,
    id: RequestId<T>,
    args: T,
) -> Result<()> {
    let peer = job.peer(endpoint, rank as usize)?;
    endpoint.request(peer, id, args).map_err(|error| Error::of_sending(rank as usize, error))
}
