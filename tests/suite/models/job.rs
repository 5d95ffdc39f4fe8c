//! Jobs with global memory. Every rank follows one random program, and works out by itself, from the seed
//! alone, what each step must give.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use amcell::job::{self, Job, Match, Team};
use amcell::sim::Network;
use amcell::splitc::{self, Lock, Memory, Region, Stride};
use amcell::{Builder, Endpoint, RequestId, State};
use fastrand::Rng;

use super::{Check, Findings, faults, size};

const STEPS: u64 = 12;
/// Each rank writes a slot of so many elements at every rank. Two counters follow the slots.
const SLOT: usize = 300;
/// What a sender's short messages may take at their receiver, as `docs/jobs.md` says.
const CREDIT_BYTES: usize = 1 << 20;
const PATIENCE: Duration = Duration::from_secs(120);

/// A step's salt, the rank that began a chain, and how many hops that has made.
const HOP: RequestId<[u64; 3]> = RequestId::named("hop");
const HOPS: u64 = 4;
/// Each hop that has come, with the rank that its peer was known as.
type Hops = Vec<([u64; 3], Option<usize>)>;

struct Plan {
    seed: u64,
    message_bytes: usize,
    /// The rank that is killed, and before which step.
    victim: Option<(usize, u64)>,
    sabotage: Option<Check>,
    network: Arc<Network>,
    is_killed: AtomicBool,
    findings: Findings,
}

/// The composition of two maps `x -> a x + b`, which is associative and shows the order of its operands.
fn compose(first: u64, second: u64) -> u64 {
    let [[a, b], [c, d]] = [first, second].map(|map| [map as u32, (map >> 32) as u32]);
    u64::from(a.wrapping_mul(c)) | u64::from(b.wrapping_mul(c).wrapping_add(d)) << 32
}

/// The values that the rank `from` has for `to` in the step with this `salt`.
fn values(salt: u64, from: usize, to: usize, count: usize) -> Vec<u64> {
    let mut rng = Rng::with_seed(salt ^ (from << 32 | to << 16) as u64);
    (0..count).map(|_| rng.u64(..) | 1).collect()
}

/// The rank that a chain has reached after its hops. The first pairs the ranks off, so that their calls cross.
fn stop_of([salt, first, hops]: [u64; 3], ranks: usize) -> usize {
    match hops {
        0 => first as usize,
        1 => (salt as u32 as usize + ranks - first as usize) % ranks,
        _ => Rng::with_seed(salt ^ first << 8 ^ hops).usize(..ranks),
    }
}

fn pass_on(context: &mut amcell::Context, [salt, first, hops]: [u64; 3]) {
    let (job, next) = (Job::of(context).unwrap(), [salt, first, hops + 1]);
    let peer = job.peer(context, stop_of(next, job.size())).unwrap();
    // It fails only if that rank has been killed.
    _ = context.enqueue(peer, HOP, [bytemuck::bytes_of(&next)]);
}

struct Rank<'a> {
    plan: &'a Plan,
    endpoint: Endpoint,
    job: Job,
    memory: Memory,
    hops: State<Hops>,
    /// Choices that all ranks make alike, and those of this rank.
    common: Rng,
    own: Rng,
    /// What the two counters at rank 0 have come to.
    counters: u64,
}

impl Rank<'_> {
    fn expect<T: PartialEq>(&self, what: &str, found: T, expected: T) {
        let rank = self.job.rank();
        self.plan
            .findings
            .require(Check::Value, found == expected, || format!("{what} at rank {rank}"));
    }

    /// A count of elements, which is often too many for one message.
    fn count(&mut self) -> usize {
        size(&mut self.common, (self.plan.message_bytes * 2).min(12_000))
    }

    fn collective(&mut self, team: Team) -> job::Result<()> {
        let (salt, count, kind) = (self.common.u64(..), self.count(), self.common.u8(..12));
        let (rank, ranks, root) = (team.rank(), team.size(), self.common.usize(..team.size()));
        let of = |from| values(salt, from, 0, count);
        let part = |from: usize, to: usize| values(salt, from, to, count / (1 + (from + to) % 3));
        let combined = |ranks| {
            let pair = |a: Vec<u64>, b| a.into_iter().zip(b).map(|(a, b)| compose(a, b)).collect();
            (0..ranks).map(of).reduce(pair).unwrap_or(vec![1; count])
        };
        let (mut ours, parts) = (of(rank), Vec::from_iter((0..ranks).map(|to| part(rank, to))));
        if self.plan.sabotage == Some(Check::Value) {
            ours.reverse();
        }
        let (is_blocking, endpoint) = (self.own.bool(), &mut self.endpoint);
        macro_rules! either {
            ($blocking:expr, $started:expr) => {
                if is_blocking { $blocking } else { $started?.wait(endpoint)? }
            };
        }
        let (found, expected) = match kind {
            0 => (
                either!(
                    team.broadcast(endpoint, root, &mut ours).map(|()| ours)?,
                    team.start_broadcast(endpoint, root, ours)
                ),
                of(root),
            ),
            1 => (
                either!(
                    team.reduce(endpoint, root, &mut ours, compose).map(|()| ours)?,
                    team.start_reduce(endpoint, root, ours, compose)
                ),
                if rank == root { combined(ranks) } else { of(rank) },
            ),
            2 => (
                either!(
                    team.all_reduce(endpoint, &mut ours, compose).map(|()| ours)?,
                    team.start_all_reduce(endpoint, ours, compose)
                ),
                combined(ranks),
            ),
            3 => (
                either!(
                    team.scan(endpoint, &mut ours, compose).map(|()| ours)?,
                    team.start_scan(endpoint, ours, compose)
                ),
                combined(rank + 1),
            ),
            4 => (
                either!(
                    team.exclusive_scan(endpoint, &mut ours, 1, compose).map(|()| ours)?,
                    team.start_exclusive_scan(endpoint, ours, 1, compose)
                ),
                combined(rank),
            ),
            5 => {
                let start = |rank| count * rank / ranks;
                let counts = Vec::from_iter((0..ranks).map(|rank| start(rank + 1) - start(rank)));
                let found = either!(
                    team.reduce_scatter(endpoint, &ours, &counts, compose)?,
                    team.start_reduce_scatter(endpoint, ours, counts, compose)
                );
                (found, combined(ranks)[start(rank)..start(rank + 1)].to_vec())
            }
            6 => {
                let found = either!(
                    team.gather(endpoint, root, &parts[root])?,
                    team.start_gather(endpoint, root, parts[root].clone())
                );
                let senders = if rank == root { 0..ranks } else { 0..0 };
                (
                    found.unwrap_or_default().concat(),
                    senders.flat_map(|from| part(from, root)).collect(),
                )
            }
            7 => (
                either!(
                    team.scatter(endpoint, root, &parts)?,
                    team.start_scatter(endpoint, root, parts)
                ),
                part(root, rank),
            ),
            8 => (
                either!(team.all_gather(endpoint, &ours)?, team.start_all_gather(endpoint, ours)),
                (0..ranks).flat_map(of).collect(),
            ),
            9 => {
                let found = either!(
                    team.all_gather_parts(endpoint, &parts[0])?,
                    team.start_all_gather_parts(endpoint, parts[0].clone())
                );
                (found.concat(), (0..ranks).flat_map(|from| part(from, 0)).collect())
            }
            10 => {
                let found = either!(
                    team.all_to_all(endpoint, &parts)?,
                    team.start_all_to_all(endpoint, parts)
                );
                (found.concat(), (0..ranks).flat_map(|from| part(from, rank)).collect())
            }
            _ => {
                let all = Vec::from_iter((0..ranks).flat_map(|to| values(salt, rank, to, count)));
                let mut into = vec![0; all.len()];
                team.all_to_all_into(endpoint, &all, &mut into)?;
                (into, (0..ranks).flat_map(|from| values(salt, from, rank, count)).collect())
            }
        };
        self.expect(&format!("collective {kind} of {count}"), found, expected);
        Ok(())
    }

    fn exchange_in_a_ring(&mut self, tag: u32) -> job::Result<()> {
        let (salt, count, job) = (self.common.u64(..), self.count(), self.job);
        let (rank, ranks, distance) = (job.rank(), job.size(), self.common.usize(..job.size()));
        let (to, from) = ((rank + distance) % ranks, (rank + ranks - distance) % ranks);
        let (ours, mut theirs) = (values(salt, rank, to, count), vec![0; count]);
        let endpoint = &mut self.endpoint;
        match self.own.u8(..3) {
            0 => _ = job.send_receive_into(endpoint, tag, (to, &ours), (from, &mut theirs))?,
            1 => {
                let sent = job.start_send(endpoint, to, tag, ours)?;
                theirs = job.receive(endpoint, Match::Any, tag)?.0;
                sent.wait(endpoint)?;
            }
            _ => {
                let received = job.start_receive(endpoint, from, tag, Vec::new())?;
                job.send(endpoint, to, tag, &ours)?;
                theirs = received.wait(endpoint)?.0;
            }
        }
        self.expect("a ring", theirs, values(salt, from, rank, count));
        Ok(())
    }

    /// Handlers pass chains of requests on, often to ranks that they have never talked to.
    fn relay(&mut self) -> job::Result<()> {
        let (salt, job) = (self.common.u64(..), self.job);
        pass_on(&mut self.endpoint, [salt, job.rank() as u64, 0]);
        job.quiesce(&mut self.endpoint)?;
        let all = (0..job.size() as u64)
            .flat_map(|first| (1..=HOPS).map(move |hops| [salt, first, hops]));
        let ours = all.filter(|&hop| stop_of(hop, job.size()) == job.rank());
        let with_sender =
            |hop: [u64; 3]| (hop, Some(stop_of([salt, hop[1], hop[2] - 1], job.size())));
        let mut found =
            Vec::from_iter(self.endpoint[self.hops].extract_if(.., |it| it.0[0] == salt));
        found.sort_unstable();
        self.expect("a relay", found, ours.map(with_sender).collect());
        Ok(())
    }

    /// One greedy rank sends to another, which polls for a while before it receives.
    fn flood(&mut self, tag: u32) -> job::Result<()> {
        let (salt, job) = (self.common.u64(..), self.job);
        let [from, to] = [(); 2].map(|()| self.common.usize(..job.size()));
        let count = self.count().min(2000);
        let messages = if self.common.u8(..4) == 0 { 150 } else { 10 };
        let mut sends = Vec::new();
        for number in (0..messages).filter(|_| job.rank() == from) {
            sends.push(job.start_send(
                &mut self.endpoint,
                to,
                tag,
                values(salt, number, 0, count),
            )?);
        }
        if job.rank() == to {
            self.endpoint.poll_for(Duration::from_millis(300))?;
            self.check_limit();
            for number in 0..messages {
                let found = job.receive::<u64>(&mut self.endpoint, from, tag)?.0;
                self.expect("a flood", found, values(salt, number, 0, count));
            }
        }
        sends.into_iter().try_for_each(|sent| sent.wait(&mut self.endpoint).map(drop))
    }

    fn access_memory(&mut self, region: Region<u64>) -> splitc::Result<()> {
        let Self { memory, job, .. } = *self;
        let (salt, rank, ranks) = (self.common.u64(..), job.rank(), job.size());
        let count = size(&mut self.common, SLOT.min(self.plan.message_bytes / 4));
        let (added, locked) = (region.at(0, ranks * SLOT), region.at(0, ranks * SLOT + 1));
        let endpoint = &mut self.endpoint;
        for to in 0..ranks {
            let (at, ours) = (region.at(to, rank * SLOT), values(salt, rank, to, count));
            match self.own.u8(..4) {
                0 => memory.write_slice(endpoint, at, &ours)?,
                1 => memory.put_slice(endpoint, at, &ours)?,
                2 => memory.put_strided(
                    endpoint,
                    at,
                    Stride { blocks: count, length: 1, step: 1 },
                    &ours,
                )?,
                _ => (0..count)
                    .try_for_each(|index| memory.store(endpoint, at + index, ours[index]))?,
            }
        }
        match self.own.bool() {
            true => memory.accumulate(endpoint, added, 1)?,
            false => _ = memory.fetch_add(endpoint, added, 1)?,
        }
        let lock = Lock::new(self.common.usize(..ranks), salt);
        memory.lock(endpoint, lock)?;
        let seen = memory.read(endpoint, locked)?;
        memory.put(endpoint, locked, seen + 1)?;
        memory.unlock(endpoint, lock)?;
        match self.own.bool() {
            true => job.barrier(endpoint)?,
            false => job.start_barrier(endpoint)?.wait(endpoint)?,
        }

        self.counters += ranks as u64;
        let [from, to] = [(); 2].map(|()| self.own.usize(..ranks));
        let (mut found, mut counters) = (vec![0; count], [0; 2]);
        memory.read_slice(endpoint, region.at(to, from * SLOT), &mut found)?;
        memory.read_slice(endpoint, added, &mut counters)?;
        self.expect("a slot", found, values(salt, from, to, count));
        self.expect("the counters", counters, [self.counters; 2]);
        memory.barrier(&mut self.endpoint)
    }

    /// Besides its tagged messages, a rank can have sent a few short blocks of each of two collectives.
    fn check_limit(&self) {
        let credit = if self.plan.sabotage == Some(Check::Limit) { 0 } else { CREDIT_BYTES };
        let limit = self.job.size() * (credit + 4 * self.plan.message_bytes.min(65 << 10));
        let held = self.job.waiting_bytes(&self.endpoint);
        self.plan.findings.require(Check::Limit, held <= limit, || format!("{held} > {limit}"));
    }

    fn follow_the_program(&mut self) -> splitc::Result<()> {
        let Self { plan, job, memory, .. } = *self;
        self.common = Rng::with_seed(!plan.seed);
        if self.common.bool() {
            self.relay()?;
        }
        let region = memory.allocate(&mut self.endpoint, job.size() * SLOT + 2)?;
        let order = Rng::with_seed(plan.seed + job.rank() as u64).i64(..);
        let half = job.split(&mut self.endpoint, job.rank() as u64 % 2, order)?;
        for step in 0..STEPS {
            if plan.victim == Some((job.rank(), step)) {
                // The end comes in the middle of a later call, as a rule.
                let (network, address) = (Arc::clone(&plan.network), self.endpoint.local_addr());
                let delay = Duration::from_micros(size(&mut self.own, 3000) as u64);
                plan.is_killed.store(plan.sabotage != Some(Check::Outcome), SeqCst);
                plan.network.spawn(move || network.sleep(delay).map(|()| network.kill(address)));
            }
            if self.own.u8(..12) == 0 {
                let stall = Duration::from_millis(size(&mut self.own, 2000) as u64);
                plan.network.sleep(if plan.sabotage == Some(Check::Progress) {
                    PATIENCE
                } else {
                    stall
                })?;
            }
            // Teams of different sizes draw differently, so each step starts afresh.
            self.common = Rng::with_seed(Rng::with_seed(plan.seed).u64(..) ^ step);
            match self.common.u8(..11) {
                0..4 => self.collective(*job)?,
                4 => self.collective(half)?,
                5 | 6 => self.exchange_in_a_ring(step as u32)?,
                7 => self.flood(step as u32)?,
                8 => self.relay()?,
                _ => self.access_memory(region)?,
            }
            self.check_limit();
        }
        if plan.sabotage == Some(Check::Leak) {
            job.send(&mut self.endpoint, 0, u32::MAX, &[0_u8])?;
        }
        job.quiesce(&mut self.endpoint)?;
        // The others' next collective may have begun, with a header and a word from each.
        let (held, allowed) = (job.waiting_bytes(&self.endpoint), 36 * (job.size() - 1));
        plan.findings
            .require(Check::Leak, held <= allowed && held % 36 == 0, || format!("{held} bytes"));
        let accounted = self.endpoint.accounted_bytes()[0];
        plan.findings.require(Check::Leak, accounted == 0, || format!("{accounted} partial bytes"));
        Ok(())
    }
}

fn run(seed: u64, sabotage: Option<Check>) -> BTreeMap<Check, String> {
    let mut rng = Rng::with_seed(seed);
    // In a small job, nearly all ranks are soon connected.
    let most_ranks = if seed % 5 == 4 { 16 } else { 6 };
    let (ranks, host_count) = (rng.usize(1..=most_ranks), rng.u16(1..=6));
    let hosts = Vec::from_iter((0..ranks).map(|_| rng.u16(..host_count)));
    let plan = Arc::new(Plan {
        seed,
        message_bytes: [64, 100, 1000, 1000, 5000, 16 << 20][rng.usize(..6)],
        victim: (rng.u8(..4) == 0).then(|| (rng.usize(..ranks), rng.u64(..STEPS))),
        sabotage,
        network: Arc::new(Network::new(seed, faults(&mut rng))),
        is_killed: false.into(),
        findings: Findings::default(),
    });
    let is_tight = rng.bool();
    let install = |builder: &mut Builder| {
        builder.max_message_bytes(plan.message_bytes);
        if is_tight {
            builder.window_cells(64).post_queue_cells(16);
            builder.max_reassembly_bytes(2 * plan.message_bytes.min(256 << 10));
        }
        let hops = builder.state(Hops::new());
        builder.on_request_with(HOP, hops, |hops, mut request, hop| {
            hops.push((hop, Job::of(&request).unwrap().rank_of(&request, request.peer())));
            if hop[2] < HOPS {
                pass_on(&mut request, hop);
            }
        });
        (Memory::install(builder), hops)
    };
    let shared = Arc::clone(&plan);
    let body = move |mut endpoint: Endpoint, job: Job, (memory, hops)| {
        job.set_hang_timeout(&mut endpoint, None).unwrap();
        let own = Rng::with_seed(seed << 8 | job.rank() as u64);
        let plan = &*shared;
        let mut rank =
            Rank { plan, endpoint, job, memory, hops, common: own.clone(), own, counters: 0 };
        let outcome = rank.follow_the_program().and_then(|()| Ok(job.finish(rank.endpoint)?));
        let is_true = match &outcome {
            Ok(()) => true,
            Err(splitc::Error::Job(
                job::Error::RankLost { .. } | job::Error::Aborted(_) | job::Error::Endpoint(_),
            )) => plan.is_killed.load(SeqCst),
            Err(_) => false,
        };
        plan.findings
            .require(Check::Outcome, is_true, || format!("rank {}: {outcome:?}", job.rank()));
    };
    Job::simulate_on_hosts(&plan.network, &hosts, install, body).unwrap();
    let elapsed = plan.network.elapsed();
    plan.findings.require(Check::Progress, elapsed < PATIENCE, || format!("it took {elapsed:?}"));
    // The killer holds the network, which only its maker may drop.
    _ = plan.network.sleep(Duration::from_millis(4));
    plan.findings.take()
}

#[test]
fn jobs_agree_with_their_model() {
    super::passes(run, 100);
}

#[test]
fn each_check_of_the_job_model_can_fail() {
    super::each_check_can_fail(run);
}
