//! Joining the job, and leaving it.

use std::ffi::c_int;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use amcell::job::{Job, LauncherHold};
use amcell::{Builder, Endpoint, Locator, RequestId};
use bytemuck::{Pod, Zeroable};

use super::allocator::Allocator;
use super::build;
use super::collectives::Collective;
use super::ending::{Call, RANK, STATUS, exit, flush_output, leave};
use super::heap::{self, Heaps};
use super::memory::Memory;
use super::messages::{self, Messages};
use super::pages::Pages;
use super::pe::Pe;
use super::teams::{FOR_SHARED, Team, hash};
use crate::lock::lock;

/// A status, and then 0 to say that the job is to end with it, or 1 once all PEs know.
const EXIT: RequestId<[c_int; 2]> = RequestId::named("amcell.shmem.exit");
const EXIT_TIME: Duration = Duration::from_secs(2);

/// The process that is a PE, until it finalizes. A child that it forks is none.
static PROCESS: AtomicU32 = AtomicU32::new(0);
/// How many calls of `shmem_init` have had no `shmem_finalize` yet.
static DEPTH: Mutex<u64> = Mutex::new(0);
/// A PE can be initialized again at any time, and its exit handlers can need the other PEs' addresses.
static HOLD: Mutex<Option<LauncherHold>> = Mutex::new(None);

/// It is also so in a child of `fork`, whose calls then say that it is no PE.
pub fn is_initialized() -> bool {
    PROCESS.load(Ordering::SeqCst) != 0
}

fn is_pe() -> bool {
    PROCESS.load(Ordering::SeqCst) == std::process::id()
}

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
    builder.on_wake(|context| {
        if let Ok(job) = Job::of(context)
            && let Some((rank, cause)) = job.lost_ranks(context).first()
            && is_initialized()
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
    let bytes = heap::size()?;
    let mut builder = Endpoint::builder();
    let installed = messages::install(&mut builder);
    install(&mut builder);
    lock(&HOLD).get_or_insert_default();
    let (mut endpoint, job) = Job::join(builder)?;
    let rank = *RANK.get_or_init(|| job.rank());

    let neighbours =
        Vec::from_iter((0..job.size()).filter(|&other| job.is_neighbour(&endpoint, other)));
    let (mut heaps, locator) = Heaps::create(bytes, [rank, job.size()], !neighbours.is_empty())
        .map_err(|error| {
            format!("cannot make a heap of {bytes} bytes, which SHMEM_SYMMETRIC_SIZE sets: {error}")
        })?;
    let ours = Introduction { locator, heap_bytes: bytes as u64, build: build::identify() };
    let all = job.all_gather(&mut endpoint, &[ours])?;
    if let Some(other) = all.iter().position(|theirs| theirs.heap_bytes != ours.heap_bytes) {
        return Err(format!("PE {other} has another SHMEM_SYMMETRIC_SIZE").into());
    }
    neighbours.into_iter().for_each(|other| _ = heaps.open(other, all[other].locator));
    heaps.withhold()?;
    // SHMEM_TEAM_SHARED must have the same members at each of them. If neighbours differ in which heaps
    // they could map, each PE gets a team of its own.
    let reached = Vec::from_iter((0..job.size()).filter(|&other| heaps.starts[other].is_some()));
    let views = job.all_gather(&mut endpoint, &[hash(reached.iter().map(|&it| it as u64))])?;
    let shared =
        if reached.iter().all(|&other| views[other] == views[rank]) { reached } else { vec![rank] };

    let shared =
        Team::new(job.part(&mut endpoint, hash([FOR_SHARED, shared[0] as u64]), &shared)?, shared);
    let memory = Memory::new(heaps, rank);
    let pe = Pe {
        job,
        messages: Messages::new(endpoint, job, installed, &memory.segments)?,
        memory,
        pages: Pages::default(),
        is_same_build: all.iter().map(|theirs| theirs.build == ours.build).collect(),
        allocator: Mutex::new(Allocator::new(bytes)),
        world: Team::new(*job, (0..job.size()).collect()),
        shared,
        splits: Mutex::default(),
    };
    pe.install();
    let pe = Pe::get(call);
    PROCESS.store(std::process::id(), Ordering::SeqCst);
    Collective::new(pe, call, &pe.world, "sync").sync();
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn amcell_shmem_init(call: Call) {
    let mut depth = lock(&DEPTH);
    if *depth == 0 {
        call.check(join(call));
    }
    *depth += 1;
}

#[unsafe(no_mangle)]
extern "C" fn amcell_shmem_is_initialized() -> bool {
    is_pe()
}

#[unsafe(no_mangle)]
extern "C" fn amcell_shmem_heap_bytes(call: Call) -> usize {
    Pe::get(call).memory.heap().len()
}

/// Waits for all PEs, and leaves the job if this `is_last`.
fn finalize(call: Call, is_last: bool) {
    let pe = Pe::get(call);
    Collective::new(pe, call, &pe.world, "finalize").barrier();
    if is_last {
        PROCESS.store(0, Ordering::SeqCst);
        if let Ok(endpoint) = pe.messages.link.endpoint.take() {
            call.check(pe.job.finish(endpoint));
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn amcell_shmem_finalize(call: Call) {
    if !is_pe() || STATUS.get().is_some() {
        return;
    }
    let mut depth = lock(&DEPTH);
    let Some(left) = depth.checked_sub(1) else { return };
    *depth = left;
    finalize(call, left == 0);
    if left == 0 {
        // SAFETY: the endpoint has gone, and the standard forbids the program to use the heap again.
        unsafe { Pe::get(call).memory.heaps.release() };
        Pe::get(call).pages.free_all();
    }
}

/// Older programs never finalize. One that fails must not wait for the others. The heap stays, as threads may
/// still be using it.
#[unsafe(no_mangle)]
extern "C" fn amcell_shmem_at_exit(call: Call, status: c_int) {
    if status == 0 && is_pe() && STATUS.get().is_none() {
        finalize(call, true);
    }
    drop(HOLD.try_lock().map(|mut hold| hold.take()));
}

#[unsafe(no_mangle)]
extern "C" fn amcell_shmem_global_exit(call: Call, status: c_int) -> ! {
    let status = *STATUS.get_or_init(|| status);
    if is_pe() {
        let pe = Pe::get(call);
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
