//! Accesses as messages, for memory that this process does not reach.
//!
//! One PE's requests to another run in order. So an answer shows that all earlier requests are
//! complete, and it need not say which request it belongs to.

use std::collections::VecDeque;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use amcell::job::Job;
use amcell::{Builder, Endpoint, EndpointGuard, Peer, ReplyId, RequestId, SharedEndpoint, State};
use bytemuck::bytes_of;

use super::atomics::Atomic;
use super::ending::{Call, is_exiting};
use super::link::Link;
use super::memory::{Memory, Place, copy};
use super::serving::{self, AtomicRequest, PIECE_BYTES};

/// A place, and the bytes for it.
const PUT: RequestId<[u8]> = RequestId::named("amcell.shmem.put");
/// A place and a length.
const GET: RequestId<[u64; 2]> = RequestId::named("amcell.shmem.get");
const ATOMIC: RequestId<AtomicRequest> = RequestId::named("amcell.shmem.atomic");
const ANSWER: ReplyId<[u8]> = ReplyId::named("amcell.shmem.answer");

/// After a wait, this many requests are each sent at once, for latency. Further ones are taken to be a
/// stream, and share datagrams.
const PROMPT_REQUESTS: u32 = 4;

/// This PE's memory. No other PE accesses it before it is set.
pub static MEMORY: OnceLock<Memory> = OnceLock::new();

/// What has been asked of one PE.
#[derive(Default)]
struct Account {
    /// The address and the length for each answer that is to come.
    awaited: VecDeque<(usize, usize)>,
    asked: u64,
    /// Whether a request that has no answer has followed the last one that has.
    is_open: bool,
    is_listed: bool,
}

#[derive(Default)]
pub struct Traffic {
    accounts: Vec<Account>,
    /// The PEs whose accounts may not be settled.
    listed: Vec<usize>,
}

pub struct Messages {
    pub link: Link,
    pub peers: Vec<Peer>,
    traffic: State<Traffic>,
    has_listed: AtomicBool,
    /// Requests since the last wait.
    streak: AtomicU32,
}

/// Runs a function of `serving`, and ends the job if it refuses the request.
#[inline]
fn serve<T>(access: impl FnOnce(&Memory) -> Option<T>) -> T {
    MEMORY.get().and_then(access).unwrap_or_else(|| {
        Call::SERVING
            .fail("another PE has named memory that this one lacks; all must run one program")
    })
}

pub fn install(builder: &mut Builder) -> State<Traffic> {
    builder.on_request(PUT, |_, message| serve(|memory| serving::put(memory, message)));
    builder.on_request(GET, |request, wanted| match wanted {
        // An empty get only asks for an answer, which shows that all earlier requests are complete.
        [_, 0] => request.reply(ANSWER, &[]),
        _ => serve(|memory| serving::get(memory, wanted, |bytes| request.reply(ANSWER, bytes))),
    });
    builder.on_request(ATOMIC, |request, wanted| {
        let old = serve(|memory| serving::atomic(memory, wanted));
        if wanted.is_answered != 0 {
            request.reply(ANSWER, &old[..wanted.atomic.width as usize]);
        }
    });
    let traffic = builder.state(Traffic::default());
    builder.on_reply_with(ANSWER, traffic, |traffic, reply, bytes| {
        let Some(rank) = Job::of(&reply).ok().and_then(|job| job.rank_of(&reply, reply.peer()))
        else {
            return;
        };
        let awaited = traffic.accounts.get_mut(rank).and_then(|it| it.awaited.pop_front());
        let Some((address, length)) = awaited.filter(|it| it.1 == bytes.len()) else {
            Call::SERVING.fail(format_args!("PE {rank} has sent an answer that fits no request"))
        };
        if length > 0 {
            // SAFETY: the program has given this memory until the access is complete.
            unsafe { copy(bytes.as_ptr(), std::ptr::with_exposed_provenance_mut(address), length) };
        }
    });
    traffic
}

/// Requests to one PE, which [`Batch::finish`] sends or queues.
pub struct Batch<'a> {
    messages: &'a Messages,
    turn: EndpointGuard<'a>,
    call: Call,
    rank: usize,
}

impl Messages {
    pub fn new(
        mut endpoint: Endpoint,
        job: Job,
        traffic: State<Traffic>,
    ) -> amcell::job::Result<Self> {
        let peers =
            (0..job.size()).map(|rank| job.peer(&endpoint, rank)).collect::<Result<Vec<_>, _>>()?;
        let accounts = peers.iter().map(|_| Account::default()).collect();
        endpoint[traffic] = Traffic { accounts, listed: Vec::new() };
        Ok(Self {
            link: Link { endpoint: SharedEndpoint::new(endpoint)?, job },
            peers,
            traffic,
            has_listed: false.into(),
            streak: 0.into(),
        })
    }

    #[inline]
    pub fn to(&self, call: Call, rank: usize) -> Batch<'_> {
        let mut turn = self.link.lock(call);
        let traffic = &mut turn[self.traffic];
        if !std::mem::replace(&mut traffic.accounts[rank].is_listed, true) {
            traffic.listed.push(rank);
            self.has_listed.store(true, Ordering::Relaxed);
        }
        Batch { messages: self, turn, call, rank }
    }

    /// Waits until `rank` has given so many answers.
    #[inline]
    fn wait_for<'a>(
        &'a self,
        call: Call,
        turn: EndpointGuard<'a>,
        rank: usize,
        answers: u64,
    ) -> EndpointGuard<'a> {
        self.end_streak();
        self.link.wait(call, turn, |context| {
            let account = &context[self.traffic].accounts[rank];
            account.asked - account.awaited.len() as u64 >= answers
        })
    }

    /// Completes all accesses so far to the PEs that `is_chosen`.
    #[inline]
    pub fn complete(&self, call: Call, is_chosen: impl Fn(usize) -> bool) {
        if !self.has_listed.load(Ordering::Relaxed) || is_exiting() {
            return;
        }
        let (mut turn, mut awaited) = (self.link.lock(call), Vec::new());
        let mut listed = std::mem::take(&mut turn[self.traffic].listed);
        listed.retain(|&rank| {
            if is_chosen(rank) && turn[self.traffic].accounts[rank].is_open {
                turn[self.traffic].accounts[rank].expect(std::ptr::null_mut(), 0);
                call.check(turn.batch(self.peers[rank], GET, [0, 0]));
            }
            let account = &mut turn[self.traffic].accounts[rank];
            awaited.extend(
                (is_chosen(rank) && !account.awaited.is_empty()).then_some((rank, account.asked)),
            );
            account.is_listed = account.is_open || !account.awaited.is_empty();
            account.is_listed
        });
        self.has_listed.store(!listed.is_empty(), Ordering::Relaxed);
        turn[self.traffic].listed = listed;
        for (rank, answers) in awaited {
            turn = self.wait_for(call, turn, rank, answers);
        }
    }

    /// Has the next few requests go at once.
    #[inline]
    pub fn end_streak(&self) {
        self.streak.store(0, Ordering::Relaxed);
    }
}

impl Account {
    #[inline]
    fn expect(&mut self, into: *mut u8, length: usize) {
        self.awaited.push_back((into.expose_provenance(), length));
        (self.asked, self.is_open) = (self.asked + 1, false);
    }
}

impl Batch<'_> {
    #[inline]
    fn account(&mut self) -> &mut Account {
        &mut self.turn[self.messages.traffic].accounts[self.rank]
    }

    #[inline]
    fn check(&self, sent: amcell::Result<()>) {
        sent.unwrap_or_else(|error| {
            self.call.fail(format_args!("cannot reach PE {}: {error}", self.rank))
        });
    }

    #[inline]
    pub fn put(&mut self, place: Place, bytes: &[u8]) {
        self.account().is_open = true;
        for (place, piece) in (place.0..).step_by(PIECE_BYTES).zip(bytes.chunks(PIECE_BYTES)) {
            let sent = self.turn.batch_from(
                self.messages.peers[self.rank],
                PUT,
                [bytes_of(&place), piece],
            );
            self.check(sent);
        }
    }

    #[inline]
    pub fn get(&mut self, place: Place, into: *mut u8, bytes: usize) {
        for start in (0..bytes).step_by(PIECE_BYTES) {
            let length = PIECE_BYTES.min(bytes - start);
            self.account().expect(into.wrapping_add(start), length);
            let sent = self.turn.batch(
                self.messages.peers[self.rank],
                GET,
                [place.0 + start as u64, length as u64],
            );
            self.check(sent);
        }
    }

    /// The old value goes `into` there, unless that is null.
    #[inline]
    pub fn atomic(&mut self, place: Place, atomic: Atomic, into: *mut u8) {
        match into.is_null() {
            true => self.account().is_open = true,
            false => self.account().expect(into, atomic.width as usize),
        }
        let request = AtomicRequest { place, atomic, is_answered: (!into.is_null()).into() };
        let sent = self.turn.batch(self.messages.peers[self.rank], ATOMIC, request);
        self.check(sent);
    }

    /// Lets the requests go, and waits for their answers if it `is_blocking`.
    #[inline]
    pub fn finish(mut self, is_blocking: bool) {
        let (asked, streak) = (self.account().asked, &self.messages.streak);
        if is_blocking || streak.load(Ordering::Relaxed) < PROMPT_REQUESTS {
            streak.store(streak.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
            self.turn.flush();
        }
        let Self { messages, turn, call, rank } = self;
        if is_blocking {
            messages.wait_for(call, turn, rank, asked);
        }
    }
}
