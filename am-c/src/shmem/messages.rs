//! Accesses as messages, for memory that this process does not reach.
//!
//! One PE's requests to another run in order. So an answer shows that all before it are complete, and
//! needs no word of where it goes.

use std::collections::VecDeque;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};

use amcell::job::Job;
use amcell::{Builder, Endpoint, Peer, ReplyId, RequestId, State};
use bytemuck::{Pod, Zeroable, bytes_of, pod_read_unaligned};

use super::atomics::Atomic;
use super::ending::{Call, is_exiting};
use super::link::{Link, Turn};
use super::memory::{Memory, Place, Use, copy};

/// A place, and the bytes for it.
const PUT: RequestId<[u8]> = RequestId::named("amcell.shmem.put");
/// A place and a length.
const GET: RequestId<[u64; 2]> = RequestId::named("amcell.shmem.get");
const ATOMIC: RequestId<AtomicRequest> = RequestId::named("amcell.shmem.atomic");
const ANSWER: ReplyId<[u8]> = ReplyId::named("amcell.shmem.answer");

/// Long accesses are cut into messages of this size, which overlap on the way.
pub const PIECE_BYTES: usize = 128 << 10;
/// So many requests with no wait between go at once. Further ones are a stream, and share datagrams.
const PROMPT_REQUESTS: u32 = 4;

/// This PE's memory. No other PE accesses it before it is set.
pub static MEMORY: OnceLock<Memory> = OnceLock::new();

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct AtomicRequest {
    place: Place,
    atomic: Atomic,
    is_answered: u64,
}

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
    /// By rank: how many answers have landed. Threads wait on these without the endpoint.
    answered: &'static [AtomicU64],
}

pub struct Messages {
    pub link: Link,
    pub peers: Vec<Peer>,
    traffic: State<Traffic>,
    answered: &'static [AtomicU64],
    has_listed: AtomicBool,
    /// Requests since the last wait.
    streak: AtomicU32,
}

fn locate(place: Place, bytes: usize, wanted: Use) -> *mut u8 {
    let found = MEMORY.get().and_then(|memory| memory.locate(place, bytes, wanted));
    found.unwrap_or_else(|| {
        Call::SERVING
            .fail("another PE has named memory that this one lacks; all must run one program")
    })
}

pub fn install(builder: &mut Builder) -> State<Traffic> {
    builder.on_request(PUT, |_, message| {
        let (place, bytes) = message.split_at(size_of::<Place>());
        // SAFETY: `locate` has checked the place.
        unsafe {
            copy(
                bytes.as_ptr(),
                locate(pod_read_unaligned(place), bytes.len(), Use::Write),
                bytes.len(),
            )
        };
    });
    builder.on_request(GET, |request, [place, length]| match length as usize {
        0 => request.reply(ANSWER, &[]),
        length => {
            let (at, mut word) = (locate(Place(place), length, Use::Read), 0_u64);
            // SAFETY: as above. The program must not change what another PE is reading, but for a word.
            request.reply(ANSWER, unsafe {
                let at = if length > 8 {
                    at
                } else {
                    (copy(at, (&raw mut word).cast(), length), (&raw mut word).cast()).1
                };
                std::slice::from_raw_parts(at, length)
            });
        }
    });
    builder.on_request(ATOMIC, |request, AtomicRequest { place, atomic, is_answered }| {
        // SAFETY: as above, and the sender has checked the alignment, which is the same here.
        let old = unsafe { atomic.apply(locate(place, atomic.width as usize, atomic.wanted())) };
        if is_answered != 0 {
            request.reply(ANSWER, &old[..atomic.width as usize]);
        }
    });
    let traffic = builder.state(Traffic::default());
    builder.on_reply_with(ANSWER, traffic, |traffic, reply, bytes| {
        let Some(rank) = Job::of(&reply).ok().and_then(|job| job.rank_of(&reply, reply.peer()))
        else {
            return;
        };
        if let Some((address, length)) =
            traffic.accounts[rank].awaited.pop_front().filter(|it| it.1 > 0)
        {
            // SAFETY: the program has given this memory until the access is complete.
            unsafe {
                copy(
                    bytes[..length].as_ptr(),
                    std::ptr::with_exposed_provenance_mut(address),
                    length,
                )
            };
        }
        traffic.answered[rank].fetch_add(1, Ordering::Release);
    });
    traffic
}

/// Requests to one PE, which [`Batch::finish`] sends or queues.
pub struct Batch<'a> {
    messages: &'a Messages,
    turn: Turn<'a>,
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
        let answered = &*Vec::from_iter(peers.iter().map(|_| AtomicU64::new(0))).leak();
        let accounts = peers.iter().map(|_| Account::default()).collect();
        endpoint[traffic] = Traffic { accounts, listed: Vec::new(), answered };
        Ok(Self {
            link: Link::new(endpoint)?,
            peers,
            traffic,
            answered,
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
    fn wait_for(&self, call: Call, rank: usize, answers: u64) {
        self.end_streak();
        self.link.wait(call, || self.answered[rank].load(Ordering::Acquire) >= answers);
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
        turn.has_stirred = !awaited.is_empty();
        drop(turn);
        awaited.into_iter().for_each(|(rank, answers)| self.wait_for(call, rank, answers));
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
        drop(turn);
        if is_blocking {
            messages.wait_for(call, rank, asked);
        }
    }
}
