//! Mixed load with faults, for as long as is asked, watching memory and descriptors:
//! `cargo bench --bench endurance --features tokio -- SECONDS`. The default is an hour.
//!
//! One encrypted server, a group of two endpoints, has handlers, a topic and an async service. Two lasting clients, one polled and one
//! async, reach it through [faulty relays](relay). Short-lived processes call it directly, by UDP or
//! shared memory, and are killed. The run fails if any message is wrong, out of order or run twice, or
//! if the least that the process holds in the last third is well above that in the second.

mod load;
mod relay;

use std::net::SocketAddr;
use std::process::{Command, ExitCode};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<std::alloc::System> = &INSTRUMENTED_SYSTEM;

type Failure = Box<dyn std::error::Error>;

/// What is watched, and by how much its least value may rise.
const WATCHED: [(&str, usize); 5] = [
    ("heap kB", 4096),
    ("resident kB", 32_768),
    ("descriptors", 4),
    ("mappings", 32),
    ("threads", 2),
];

fn held() -> Result<[usize; 5], Failure> {
    let heap = ALLOCATOR.stats();
    let status = std::fs::read_to_string("/proc/self/status")?;
    let field = |name| status.split_whitespace().skip_while(|it| *it != name).nth(1).unwrap_or("");
    Ok([
        heap.bytes_allocated.saturating_sub(heap.bytes_deallocated) / 1024,
        field("VmRSS:").parse()?,
        std::fs::read_dir("/proc/self/fd")?.count(),
        std::fs::read_to_string("/proc/self/maps")?.lines().count(),
        field("Threads:").parse()?,
    ])
}

/// Starts a client in a process of its own, and kills it a moment later.
fn kill_a_client(server: SocketAddr, rng: &mut fastrand::Rng) -> Result<(), Failure> {
    let mut command = Command::new(std::env::current_exe()?);
    let mut client = command.args([server.to_string(), rng.u64(..).to_string()]).spawn()?;
    std::thread::sleep(Duration::from_millis(rng.u64(..600)));
    client.kill()?;
    client
        .wait()?
        .code()
        .map_or(Ok(()), |code| Err(format!("a client has ended with {code}").into()))
}

fn main() -> Result<ExitCode, Failure> {
    // A handler's panic would only return its request, and here it must end the run.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::exit(101)
    }));
    let seconds = match &Vec::from_iter(std::env::args().skip(1).filter(|it| it != "--bench"))[..] {
        [] => 3600,
        [seconds] => seconds.parse()?,
        [server, seed, ..] => {
            // This ends a client whose parent has gone without killing it.
            let (server, seed) = (server.parse()?, seed.parse()?);
            std::thread::spawn(move || load::polled_client(server, seed, seed % 2 == 0));
            std::thread::sleep(Duration::from_secs(60));
            return Ok(ExitCode::FAILURE);
        }
    };

    let runtime = tokio::runtime::Runtime::new()?;
    let server = runtime.block_on(load::server())?;
    let address = server.local_addr();
    let relayed = runtime.block_on(relay::start(address, 1))?;
    std::thread::spawn(move || load::polled_client(relayed, 1, false));
    runtime.block_on(async { load::async_client(relay::start(address, 2).await?) })?;

    let (started, mut rng) = (Instant::now(), fastrand::Rng::with_seed(1));
    let mut least = [[usize::MAX; 5]; 3];
    for (part, least) in (1..).zip(&mut least) {
        let before = load::COUNTS.each_ref().map(|count| count.load(Relaxed));
        let (mut most, mut kills) = ([0; 5], 0);
        while started.elapsed() < Duration::from_secs(seconds) * part / 3 {
            kill_a_client(address, &mut rng)?;
            kills += 1;
            for (index, value) in held()?.into_iter().enumerate() {
                (least[index], most[index]) = (least[index].min(value), most[index].max(value));
            }
        }
        print!("part {part}: {kills} kills");
        for (index, name) in load::COUNTED.into_iter().enumerate() {
            let count = load::COUNTS[index].load(Relaxed) - before[index];
            assert!(count > 0 || index >= load::FIRST_FAILURE, "no {name}");
            print!(", {count} {name}");
        }
        for (index, (name, _)) in WATCHED.into_iter().enumerate() {
            print!("; {name} {} to {}", least[index], most[index]);
        }
        println!();
    }
    // The first samples come before buffers and stacks have been used, so the middle part is the base.
    let has_grown = (0..5).any(|index| least[2][index] > least[1][index] + WATCHED[index].1);
    std::process::exit(has_grown.into())
}
