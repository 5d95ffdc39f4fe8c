//! A rank is killed while the others use it in every way at once, over a mix of transports.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use amcell::Endpoint;
use amcell::job::{Job, op};
use amcell::sim::{Faults, Network};
use amcell::splitc::{Memory, Result};

use crate::rig::{PATIENCE, millis};

/// Ranks 0 and 3 reduce with this rank, 1 and 4 exchange tagged messages with it, and 2 and 5 add to its
/// part of a mapped region. Ranks 0 to 2 are one group of neighbours, and 3 to 5 are elsewhere.
const VICTIM: usize = 6;

/// Works until a call fails. The victim calls `on_busy` once all the others are at work.
fn work(
    endpoint: &mut Endpoint,
    job: Job,
    memory: Memory,
    mut on_busy: impl FnMut(),
) -> Result<()> {
    let (rank, mut values) = (job.rank(), vec![0_u64; 5000]);
    let (team, ours) = (job.split(endpoint, rank as u64 % 3, 0)?, values.clone());
    let counts = memory.allocate_mapped::<u64>(endpoint, VICTIM)?;
    let victim = job.peer(endpoint, VICTIM)?;
    endpoint.poll_until(|context| context.is_open(victim))?;
    let is_near = endpoint.uses_shared_memory(victim);
    assert!(rank == VICTIM || counts.is_direct(endpoint, VICTIM) == is_near);
    let mut has_told = false;
    loop {
        match rank % 3 {
            0 => team.all_reduce(endpoint, &mut values, op::max)?,
            1 => _ = job.send_receive_into(endpoint, 0, (VICTIM, &ours), (VICTIM, &mut values))?,
            _ => _ = memory.fetch_add(endpoint, counts.at(VICTIM, rank), 1)?,
        }
        if rank == VICTIM {
            for other in [1, 4] {
                job.send_receive_into(endpoint, 0, (other, &ours), (other, &mut values))?;
            }
            let added =
                [memory.read(endpoint, counts.here(2))?, memory.read(endpoint, counts.here(5))?];
            if !added.contains(&0) && !std::mem::replace(&mut has_told, true) {
                on_busy();
            }
        }
    }
}

/// The error that ends a survivor's work, and that of a barrier after it.
fn errors(endpoint: &mut Endpoint, job: Job, memory: Memory, on_busy: impl FnMut()) -> String {
    let first = work(endpoint, job, memory, on_busy).unwrap_err();
    format!("{first} | {}", job.barrier(endpoint).unwrap_err())
}

fn assert_names_the_victim(errors: &str) {
    assert_eq!(errors.matches(&format!("rank {VICTIM} has gone")).count(), 2, "{errors}");
}

#[test]
fn every_simulated_rank_soon_learns_which_was_killed() {
    for seed in crate::rig::seeds(0..6) {
        let network = Arc::new(Network::new(seed, Faults::none().loss(0.01)));
        let (shared, hosts) = (Arc::clone(&network), [0, 0, 0, 1, 1, 2, seed as u16 % 4]);
        let body = move |mut endpoint: Endpoint, job, memory| {
            let address = endpoint.local_addr();
            let errors = errors(&mut endpoint, job, memory, || {
                let network = Arc::clone(&shared);
                let delay = millis(1) * (seed % 50) as u32 / 7;
                shared.spawn(move || network.sleep(delay).map(|()| network.kill(address)));
            });
            // The endpoint stays until all are done, so that no other rank is lost.
            (errors, endpoint)
        };
        let ends = Job::simulate_on_hosts(&network, &hosts, Memory::install, body).unwrap();
        ends[..VICTIM].iter().for_each(|(errors, _)| assert_names_the_victim(errors));
        assert!(network.elapsed() < millis(3000), "seed {seed}: {:?}", network.elapsed());
    }
}

/// A process of the real job, which is killed when this is dropped.
struct Rank(Child);

impl Rank {
    /// The rest of the next line of its output that starts with `mark`.
    fn line(&mut self, mark: &str) -> String {
        let mut lines = BufReader::new(self.0.stdout.as_mut().unwrap()).lines();
        lines.find_map(|line| Some(line.unwrap().strip_prefix(mark)?.into())).expect(mark)
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        _ = (self.0.kill(), self.0.wait());
    }
}

fn be_a_rank() {
    std::thread::spawn(|| {
        std::thread::sleep(3 * PATIENCE);
        std::process::exit(1)
    });
    let mut builder = Endpoint::builder();
    let memory = Memory::install(&mut builder);
    let (mut endpoint, job) = Job::join(builder).unwrap();
    let first = job.peer(&endpoint, 0).unwrap();
    endpoint.poll_until(|context| context.is_open(first)).unwrap();
    let is_near = endpoint.uses_shared_memory(first);
    let offers_memory = std::env::var("AMCELL_TRANSPORT").unwrap() == "auto";
    assert_eq!(is_near, offers_memory && cfg!(target_os = "linux"));
    println!("\nerrors: {}", errors(&mut endpoint, job, memory, || println!("\nbusy")));
    // It stays until all have spoken, so that no other rank is lost.
    _ = std::io::stdin().read(&mut [0]);
}

/// The ranks are copies of this test. They meet in a folder, as under plain `srun`, because a launcher that
/// speaks PMI would end the survivors itself.
#[test]
fn every_real_rank_learns_which_was_killed() {
    if std::env::var_os("AMCELL_TEST_IS_RANK").is_some() {
        return be_a_rank();
    }
    let folder = std::env::temp_dir().join(format!("amcell-lost-rank-{}", std::process::id()));
    for victims_transport in ["auto", "udp"] {
        let transports = ["auto", "auto", "auto", "udp", "udp", "udp", victims_transport];
        let start = |(rank, transport): (usize, &str)| {
            let mut command = Command::new(std::env::current_exe().unwrap());
            command
                .args([
                    "--exact",
                    "job::lost_rank::every_real_rank_learns_which_was_killed",
                    "--nocapture",
                ])
                .envs([("AMCELL_TEST_IS_RANK", "1"), ("AMCELL_TRANSPORT", transport)])
                .envs([("SLURM_PROCID", &*rank.to_string()), ("SLURM_STEP_NUM_TASKS", "7")])
                .env("SLURM_JOB_ID", victims_transport)
                .env("AMCELL_RENDEZVOUS", &folder);
            Rank(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap())
        };
        let mut ranks = Vec::from_iter(transports.into_iter().enumerate().map(start));
        ranks[VICTIM].line("busy");
        ranks.truncate(VICTIM);
        ranks.iter_mut().for_each(|rank| assert_names_the_victim(&rank.line("errors: ")));
    }
    _ = std::fs::remove_dir_all(folder);
}
