//! Shared pages, in jobs of real processes. Each rank is this program, running [`a_rank_plays_its_part`].
#![cfg(all(target_os = "linux", feature = "cli"))]

use std::ops::Range;
use std::process::{Command, Output, Stdio};

use amcell::Endpoint;
use amcell::job::Job;
use amcell::sim::{Faults, Network};
use amcell::splitc::{Error, Lock, Memory, Result, SharedCell};

const LOCKS: usize = 4;
const PHASES: usize = 6;

/// Runs a job whose ranks play this `part`.
fn run(ranks: usize, part: &str, variables: &[(&str, &str)]) -> Output {
    let mut launcher = Command::new(env!("CARGO_BIN_EXE_amcell"));
    launcher.args(["run", "-n", &ranks.to_string(), "--"]).arg(std::env::current_exe().unwrap());
    launcher.args(["a_rank_plays_its_part", "--nocapture"]).stdin(Stdio::null());
    launcher.env("AMCELL_TEST_RANK", part).envs(variables.iter().copied()).output().unwrap()
}

const PAGED: (&str, &str) = ("AMCELL_TRANSPORT", "udp");
const SMALL_CACHE: (&str, &str) = ("AMCELL_PAGE_CACHE_MIB", "1");

fn expect_success(ranks: usize, part: &str, variables: &[(&str, &str)]) {
    let output = run(ranks, part, variables);
    assert!(output.status.success(), "{ranks} ranks: {}", String::from_utf8_lossy(&output.stderr));
}

fn expect_failure(part: &str, variables: &[(&str, &str)], text: &str) {
    let output = run(2, part, variables);
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && errors.contains(text), "{errors}");
}

/// Who may use a run of bytes between two barriers.
#[derive(Clone, Copy, PartialEq)]
enum Use {
    ReadByAll,
    WrittenBy(usize),
    Locked(usize),
}

/// What every rank knows of a random program with no data race. Its runs of bytes are mostly far shorter than
/// a page, so that ranks share pages falsely.
struct Phase {
    runs: Vec<(Range<usize>, Use)>,
    /// For each rank, the sets of locks that it holds together, one set after another.
    sections: Vec<Vec<u8>>,
}

impl Phase {
    fn new(rng: &mut fastrand::Rng, bytes: usize, ranks: usize) -> Self {
        let (mut runs, mut start) = (Vec::new(), 0);
        while start < bytes {
            let most = [3, 20, 500, 9000, bytes / 30][rng.usize(..5)];
            let end = bytes.min(start + rng.usize(1..=most.max(1)));
            let kind = match rng.u8(..8) {
                0..3 => Use::ReadByAll,
                3 if end - start < 9000 => Use::Locked(rng.usize(..LOCKS)),
                _ => Use::WrittenBy(rng.usize(..ranks)),
            };
            runs.push((start..end, kind));
            start = end;
        }
        let sections =
            (0..ranks).map(|_| (0..rng.u8(..4)).map(|_| rng.u8(1..1 << LOCKS)).collect());
        Self { runs, sections: sections.collect() }
    }

    fn bytes(&self, kind: Use) -> impl Iterator<Item = usize> {
        self.runs.iter().filter(move |run| run.1 == kind).flat_map(|run| run.0.clone())
    }

    fn turns(&self, lock: usize) -> u8 {
        self.sections.iter().flatten().filter(|&&set| set >> lock & 1 == 1).count() as u8
    }
}

fn written(old: u8, at: usize, rank: usize) -> u8 {
    old.wrapping_mul(5) ^ (at * 7 + rank) as u8
}

/// Runs the program of one seed, and checks each byte that it reads against a sequential run. The first bytes count
/// the turns at each lock, so a holder knows what it must find.
fn run_program(endpoint: &mut Endpoint, job: Job, memory: Memory, seed: u64) -> Result<()> {
    let (mut rng, rank) = (fastrand::Rng::with_seed(seed), job.rank());
    let mut model =
        vec![0_u8; [100, 30_000, 300_000, 2_500_000][seed as usize % 4] + rng.usize(..5000)];
    let pages = memory.allocate_shared::<u8>(endpoint, LOCKS + model.len())?;
    let (turns, cells) = pages.split_at(LOCKS);
    let mut turns_before = [0_u8; LOCKS];
    for number in 0..PHASES {
        let phase = Phase::new(&mut rng, model.len(), job.size());
        let check = |at: usize, more: u8| {
            assert_eq!(
                cells[at].get(),
                model[at].wrapping_add(more),
                "seed {seed}, phase {number}, byte {at}"
            );
        };
        // A second thread reads and writes while the first takes its locks.
        std::thread::scope(|scope| -> Result<()> {
            scope.spawn(|| {
                for at in phase.bytes(Use::WrittenBy(rank)) {
                    if at % 3 == number % 3 {
                        check(at, 0);
                    }
                    cells[at].set(written(model[at], at, rank));
                }
                phase
                    .bytes(Use::WrittenBy(rank))
                    .for_each(|at| assert_eq!(cells[at].get(), written(model[at], at, rank)));
            });
            for set in &phase.sections[rank] {
                let held = Vec::from_iter((0..LOCKS).filter(|lock| set >> lock & 1 == 1));
                for &lock in &held {
                    memory.lock(endpoint, Lock::new(lock % job.size(), lock as u64))?;
                    let taken = turns[lock].get() - turns_before[lock];
                    for at in phase.bytes(Use::Locked(lock)) {
                        check(at, taken);
                        cells[at].set(cells[at].get().wrapping_add(1));
                    }
                    turns[lock].set(turns[lock].get() + 1);
                }
                for &lock in held.iter().rev() {
                    memory.unlock(endpoint, Lock::new(lock % job.size(), lock as u64))?;
                }
            }
            phase.bytes(Use::ReadByAll).for_each(|at| check(at, 0));
            Ok(())
        })?;
        match number % 3 {
            0 => memory.barrier(endpoint)?,
            1 => job.barrier(endpoint)?,
            _ => job.start_barrier(endpoint)?.wait(endpoint)?,
        }
        for (run, kind) in phase.runs.iter().cloned() {
            match kind {
                Use::ReadByAll => {}
                Use::WrittenBy(writer) => {
                    run.for_each(|at| model[at] = written(model[at], at, writer))
                }
                Use::Locked(lock) => {
                    run.for_each(|at| model[at] = model[at].wrapping_add(phase.turns(lock)))
                }
            }
        }
        (0..LOCKS).for_each(|lock| turns_before[lock] += phase.turns(lock));
    }
    assert!(cells.iter().map(SharedCell::get).eq(model), "seed {seed}");
    memory.free_shared(endpoint, pages)
}

fn seeds(ranks: usize) -> Range<u64> {
    let Ok(text) = std::env::var("AMCELL_TEST_SEED") else {
        return 4 * ranks as u64..4 * ranks as u64 + 4;
    };
    match text.split_once("..") {
        Some((first, end)) => first.parse().unwrap()..end.parse().unwrap(),
        None => text.parse().unwrap()..text.parse::<u64>().unwrap() + 1,
    }
}

/// Whether the kernel can read a cell now, which it cannot if its page would fault.
fn is_accessible<T: amcell::bytemuck::Pod>(cell: &SharedCell<T>) -> bool {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    maps.lines().any(|line| {
        let mut words = line.split([' ', '-']).map(|word| usize::from_str_radix(word, 16));
        let range = words.next().unwrap().unwrap()..words.next().unwrap().unwrap();
        range.contains(&cell.as_ptr().addr()) && line.split(' ').nth(1).unwrap().starts_with('r')
    })
}

#[test]
fn a_rank_plays_its_part() -> Result<()> {
    if std::env::var_os("AMCELL_TEST_SEED").is_none() {
        // A fault that hangs would otherwise hold up all tests.
        std::thread::spawn(|| {
            std::thread::sleep(std::time::Duration::from_secs(300));
            std::process::abort()
        });
    }
    let mut builder = Endpoint::builder();
    let memory = Memory::install(&mut builder);
    let (mut endpoint, job) = Job::join(builder)?;
    let (rank, endpoint_ref) = (job.rank(), &mut endpoint);
    const WORDS: usize = (64 << 10) / 8;
    match std::env::var("AMCELL_TEST_RANK").as_deref().unwrap_or("model") {
        "cached" => {
            let pages = memory.allocate_shared::<u64>(endpoint_ref, 200 * WORDS)?;
            let theirs = &pages[(1 - rank) * 100 * WORDS..][..100 * WORDS];
            assert_eq!([0, 20].map(|at| theirs[at * WORDS].get()), [0; 2]);
            assert!(!is_accessible(&theirs[10 * WORDS]), "a lone fault fetches only its page");
            theirs[40 * WORDS..48 * WORDS + 1].iter().for_each(|cell| _ = cell.get());
            assert!(is_accessible(&theirs[50 * WORDS]), "a run of faults fetches ahead");
            theirs[60 * WORDS].set(1);
            job.barrier(endpoint_ref)?;
            pages[(rank * 100 + 20) * WORDS].set(7);
            job.barrier(endpoint_ref)?;
            assert_eq!(
                [0, 20, 60].map(|at| is_accessible(&theirs[at * WORDS])),
                [true, false, true]
            );
            assert_eq!(theirs[20 * WORDS].get(), 7);
        }
        "scattered" => {
            // Every other page makes more runs than a process may have mappings.
            let (stride, count) = (1024, 80_000);
            let pages = memory.allocate_shared::<u64>(endpoint_ref, stride * count)?;
            if rank == 0 {
                (count / 2..count).for_each(|at| pages[at * stride].set(at as u64));
            }
            job.barrier(endpoint_ref)?;
            (count / 2..count).for_each(|at| assert_eq!(pages[at * stride].get(), at as u64));
        }
        "pinned" => {
            // The writes make more runs inside the prepared range than the limit on those.
            let (stride, count) = (8192, 17_000);
            let pages = memory.allocate_shared::<u8>(endpoint_ref, 3 * stride * count)?;
            if rank == 0 {
                pages.prepare(2 * stride * count..3 * stride * count, false)?;
                (2 * count..3 * count).for_each(|at| pages[at * stride].set(1));
                assert_eq!(pages[0].get() + pages[stride * count * 7 / 4].get(), 0);
                assert!(is_accessible(&pages[0]) && is_accessible(&pages[2 * stride * count]));
            }
        }
        "logged" => {
            /// It holds its lock while it formats a line.
            struct Logger(std::sync::Mutex<String>);
            impl log::Log for Logger {
                fn enabled(&self, _: &log::Metadata<'_>) -> bool {
                    true
                }
                fn log(&self, record: &log::Record<'_>) {
                    std::fmt::write(&mut *self.0.lock().unwrap(), *record.args()).unwrap();
                }
                fn flush(&self) {}
            }
            static LOGGER: Logger = Logger(std::sync::Mutex::new(String::new()));
            log::set_logger(&LOGGER).map(|()| log::set_max_level(log::LevelFilter::Info)).unwrap();
            let pages = memory.allocate_shared::<u64>(endpoint_ref, 2 * WORDS)?;
            log::info!("it is {:?}", pages[(1 - rank) * WORDS]);
            assert!(LOGGER.0.lock().unwrap().contains("it is 0"));
        }
        "large" => {
            let pages = memory.allocate_shared::<u64>(endpoint_ref, 8 << 20)?;
            if rank == 0 {
                pages[4 << 20..].iter().for_each(|cell| cell.set(3));
                let status = std::fs::read_to_string("/proc/self/status").unwrap();
                let line = status.lines().find_map(|line| line.strip_prefix("RssShmem:")).unwrap();
                assert!(
                    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() <= 2 << 10,
                    "{line}"
                );
                assert!(matches!(
                    pages.prepare(4 << 20..5 << 20, false),
                    Err(Error::InvalidArgument(_))
                ));
            }
            job.barrier(endpoint_ref)?;
            assert!(pages[4 << 20..].iter().all(|cell| cell.get() == 3));
        }
        "mistakes" => {
            assert!(matches!(
                memory.allocate_shared::<u8>(endpoint_ref, 1 + rank),
                Err(Error::Job(_))
            ));
            assert!(matches!(
                memory.allocate_shared::<u8>(endpoint_ref, 1 << 50),
                Err(Error::CannotAllocate)
            ));
            assert!(matches!(
                memory.allocate_shared::<u64>(endpoint_ref, usize::MAX),
                Err(Error::CannotAllocate)
            ));
            assert!(matches!(
                memory.allocate_shared::<()>(endpoint_ref, 1),
                Err(Error::UnsuitableElement)
            ));
            let mut both = vec![memory.allocate_shared::<[u16; 3]>(endpoint_ref, 0)?];
            both.push(memory.allocate_shared(endpoint_ref, 5)?);
            both[1][rank].set([1, 2, 3]);
            job.barrier(endpoint_ref)?;
            assert_eq!((both[0].len(), both[1][1 - rank].get()), (0, [1, 2, 3]));
            assert!(matches!(both[1].prepare(2..6, true), Err(Error::OutOfRange(_))));
            assert!(matches!(
                memory.free_shared(endpoint_ref, both.remove(rank)),
                Err(Error::Job(_))
            ));
        }
        "leave" => {
            let pages = memory.allocate_shared::<u64>(endpoint_ref, 2 * WORDS)?;
            if rank == 1 {
                return Ok(());
            }
            while job.check_ranks(endpoint_ref).is_ok() {
                endpoint_ref.poll_for(std::time::Duration::from_millis(10))?;
            }
            std::thread::sleep(std::time::Duration::from_millis(300));
            panic!("it has read {}", pages[WORDS].get());
        }
        "overflow" => {
            fn recurse(depth: u64) -> u64 {
                if depth == u64::MAX { 0 } else { std::hint::black_box(recurse(depth + 1)) + 1 }
            }
            let _pages = memory.allocate_shared::<u64>(endpoint_ref, 1)?;
            recurse(0);
        }
        _ => seeds(job.size()).try_for_each(|seed| run_program(endpoint_ref, job, memory, seed))?,
    }
    Ok(job.finish(endpoint)?)
}

#[test]
fn programs_with_no_race_agree_with_their_model() {
    for ranks in [2, 3, 8] {
        expect_success(ranks, "model", &[PAGED]);
    }
    expect_success(4, "model", &[PAGED, SMALL_CACHE]);
    expect_success(5, "model", &[("AMCELL_TRANSPORT", "auto")]);
}

#[test]
fn a_simulated_job_shares_its_pages_too() {
    let body = |mut endpoint, job: Job, memory| {
        run_program(&mut endpoint, job, memory, 1).and(Ok(job.finish(endpoint)?))
    };
    let outcomes = Job::simulate_on_hosts(
        &Network::new(1, Faults::hostile()),
        &[0, 1, 1],
        Memory::install,
        body,
    );
    outcomes.unwrap().into_iter().for_each(Result::unwrap);
}

#[test]
fn only_pages_that_others_have_changed_are_dropped_and_runs_are_fetched_ahead() {
    expect_success(2, "cached", &[PAGED]);
}

#[test]
fn scattered_pages_outnumber_the_mappings_that_a_process_may_have() {
    expect_success(2, "scattered", &[PAGED]);
    expect_success(2, "pinned", &[PAGED]);
}

#[test]
fn a_logger_can_fault() {
    expect_success(2, "logged", &[PAGED]);
}

#[test]
fn a_region_can_be_far_larger_than_the_cache() {
    expect_success(2, "large", &[PAGED, SMALL_CACHE]);
}

#[test]
fn mistakes_fail_at_every_rank() {
    expect_success(2, "mistakes", &[PAGED]);
    expect_success(2, "mistakes", &[("AMCELL_TRANSPORT", "auto")]);
    expect_failure("model", &[PAGED, ("AMCELL_PAGE_CACHE_MIB", "1G")], "AMCELL_PAGE_CACHE_MIB is");
}

#[test]
fn a_fault_on_a_lost_ranks_page_ends_the_job() {
    expect_failure("leave", &[PAGED], "rank 0 needs those of rank 1, which is lost");
}

#[test]
fn a_stack_overflow_is_still_reported() {
    expect_failure("overflow", &[PAGED], "has overflowed its stack");
}
