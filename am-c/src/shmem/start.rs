//! Joining the job, and leaving it.

use std::ffi::c_int;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, Once};
use std::time::Duration;

use amcell::job::Job;
use amcell::{Builder, Endpoint, Event, Locator, RequestId};
use bytemuck::{Pod, Zeroable};

use super::allocator::Allocator;
use super::collectives::Collective;
use super::ending::{Call, RANK, STATUS, exit, flush_output, leave};
use super::memory::Memory;
use super::messages::{self, Messages};
use super::pe::{PE, Pe};
use super::teams::{FOR_SHARED, Team, hash};
use super::{build, fork, heap};

/// A status, and then 0 to say that the job is to end with it, or 1 once all PEs know.
const EXIT: RequestId<[c_int; 2]> = RequestId::named("amcell.shmem.exit");
const EXIT_TIME: Duration = Duration::from_secs(2);

/// The process that is a PE, until it finalizes. A child that it forks is none.
static PROCESS: AtomicU32 = AtomicU32::new(0);

/// What each PE tells the others as it joins.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Introduction {
    locator: Locator,
    heap_bytes: u64,
    build: u64,
}

fn install(builder: &mut Builder) {
    builder.on_request(EXIT, |_, [status, is_known]| {
        let status = *STATUS.get_or_init(|| status);
        // The launcher may kill this PE as soon as another has ended.
        if is_known == 0 { flush_output() } else { leave(status) }
    });
    builder.on_event(|context, event| {
        if let Event::Disconnected(peer, cause) = event
            && let Some(rank) = Job::of(context).ok().and_then(|job| job.rank_of(context, peer))
            && PROCESS.load(Ordering::SeqCst) != 0
        {
            Call::SERVING.fail(format_args!("PE {rank} has gone: {cause}"));
        }
    });
    builder.on_returned(|_, returned| {
        if !matches!(returned.failure(), amcell::Failure::Disconnected(_)) {
            Call::SERVING.fail(returned);
        }
    });
}

fn join(call: Call) -> Result<(), Box<dyn std::error::Error>> {
    let (bytes, mut builder) = (heap::size()?, Endpoint::builder());
    let installed = messages::install(&mut builder);
    install(&mut builder);
    let (mut endpoint, job) = Job::join(builder)?;
    let rank = *RANK.get_or_init(|| job.rank());

    let is_neighbour =
        |other| job.peer(&endpoint, other).is_ok_and(|it| endpoint.uses_shared_memory(it));
    let neighbours =
        Vec::from_iter((0..job.size()).map(|other| other != rank && is_neighbour(other)));
    let (start, locator, file) =
        heap::create(bytes, neighbours.contains(&true)).map_err(|error| {
            format!("cannot make a heap of {bytes} bytes, which SHMEM_SYMMETRIC_SIZE sets: {error}")
        })?;
    let ours = Introduction { locator, heap_bytes: bytes as u64, build: build::identify() };
    let all = job.all_gather(&mut endpoint, &[ours])?;
    if let Some(other) = all.iter().position(|theirs| theirs.heap_bytes != ours.heap_bytes) {
        return Err(format!("PE {other} has another SHMEM_SYMMETRIC_SIZE").into());
    }
    let mut heaps = Vec::from_iter(
        neighbours
            .iter()
            .zip(&all)
            .map(|(is_near, theirs)| is_near.then(|| heap::open(theirs.locator, bytes))?),
    );
    let shared_heaps = heaps.iter().flatten().copied().chain(file.is_some().then_some(start));
    fork::withhold(shared_heaps.map(|heap| heap..heap + bytes).collect())?;
    heaps[rank] = Some(start);
    // SHMEM_TEAM_SHARED must have the same members at each of them. If neighbours differ in which heaps
    // they could map, each PE gets a team of its own.
    let reached = Vec::from_iter((0..job.size()).filter(|&other| heaps[other].is_some()));
    let views = job.all_gather(&mut endpoint, &[hash(reached.iter().map(|&it| it as u64))])?;
    let shared =
        if reached.iter().all(|&other| views[other] == views[rank]) { reached } else { vec![rank] };
    drop(file);

    let shared =
        Team::new(job.part(&mut endpoint, hash([FOR_SHARED, shared[0] as u64]), &shared)?, shared);
    let memory = Memory::new(start..start + bytes, heaps, rank);
    let pe = Pe {
        job,
        messages: Messages::new(endpoint, job, installed, &memory.segments)?,
        memory,
        is_same_build: all.iter().map(|theirs| theirs.build == ours.build).collect(),
        allocator: Mutex::new(Allocator::new(bytes)),
        world: Team::new(*job, (0..job.size()).collect()),
        shared,
    };
    let pe = PE.get_or_init(|| pe);
    PROCESS.store(std::process::id(), Ordering::SeqCst);
    Collective::new(pe, call, &pe.world, "sync").sync();
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn amcell_shmem_init(call: Call) {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| call.check(join(call)));
    if PROCESS.load(Ordering::SeqCst) == 0 {
        call.fail("shmem_finalize has been called, and a job is joined only once");
    }
}

#[unsafe(no_mangle)]
extern "C" fn amcell_shmem_heap_bytes(call: Call) -> usize {
    Pe::get(call).memory.heap().len()
}

#[unsafe(no_mangle)]
extern "C" fn amcell_shmem_finalize(call: Call) {
    if PROCESS.load(Ordering::SeqCst) != std::process::id() || STATUS.get().is_some() {
        return;
    }
    let pe = Pe::get(call);
    Collective::new(pe, call, &pe.world, "finalize").barrier();
    PROCESS.store(0, Ordering::SeqCst);
    if let Ok(endpoint) = pe.messages.link.endpoint.take() {
        call.check(pe.job.finish(endpoint));
    }
}

#[unsafe(no_mangle)]
extern "C" fn amcell_shmem_global_exit(call: Call, status: c_int) -> ! {
    let status = *STATUS.get_or_init(|| status);
    if let Some(pe) = PE.get().filter(|_| PROCESS.load(Ordering::SeqCst) == std::process::id()) {
        flush_output();
        let mut endpoint = pe.messages.link.lock(call);
        for is_known in [0, 1] {
            for rank in (0..pe.job.size()).filter(|&rank| rank != pe.job.rank()) {
                // A PE that misses these ends when it finds another gone.
                _ = pe
                    .job
                    .peer(&endpoint, rank)
                    .map(|peer| endpoint.post(peer, EXIT, [status, is_known]));
            }
            let _ = endpoint
                .wait()
                .timeout(if is_known == 0 { EXIT_TIME } else { Duration::ZERO })
                .until_handled();
        }
        std::mem::forget(endpoint);
    }
    exit(status)
}
