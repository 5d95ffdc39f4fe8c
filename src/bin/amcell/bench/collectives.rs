//! `amcell bench collectives`.

use std::time::{Duration, Instant};

use amcell::Endpoint;
use amcell::job::{Job, op};
use amcell::splitc::{Mapped, Memory};
use serde_json::{Value, json};

use super::Format;
use super::interrupt::is_interrupted;
use super::machine::Cpus;
use super::report::{Circumstances, Report};
use crate::Result;

/// A row's time is the median of so many rounds.
const ROUNDS: usize = 11;

/// Time a job's collectives by size, with tagged messages and mapped memory.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  amcell bench collectives --ranks 4 --size 8,1M
  AMCELL_TRANSPORT=udp amcell bench collectives --json")]
pub struct Collectives {
    #[command(flatten)]
    format: Format,
    /// How many ranks the job has
    #[arg(long, value_name = "N", default_value = "2", value_parser = crate::values::count::<2, u16>)]
    ranks: u16,
    /// Bytes that each rank contributes, or sends to each rank; rounded up to a multiple of 8
    #[arg(long, value_name = "BYTES,...", default_value = "8,1K,64K,1M", value_delimiter = ',', value_parser = crate::values::size)]
    size: Vec<usize>,
    /// Be one rank of the job, instead of starting it
    #[arg(long, hide = true)]
    as_rank: bool,
}

struct Rank {
    endpoint: Endpoint,
    job: Job,
    round_time: Duration,
    rows: Vec<Value>,
}

impl Collectives {
    pub fn run(self) -> Result {
        if !self.as_rank {
            return super::run_as_job(self.ranks, None);
        }
        let mut builder = Endpoint::builder();
        // The rows are of plain traffic, unless the job is started with --encrypt.
        builder.encrypt(false);
        let memory = Memory::install(&mut builder);
        let (mut endpoint, job) = Job::join(builder)?;
        let cpus = Cpus::allowed();
        cpus.pin(job.rank());
        let words = memory.allocate_mapped(&mut endpoint, 2)?;
        let shares_memory = endpoint.uses_shared_memory(job.peer(&endpoint, 1)?);
        let mut rank =
            Rank { endpoint, job, round_time: self.format.seconds(0.02), rows: Vec::new() };

        rank.time("barrier", 0, |endpoint| Ok(job.barrier(endpoint).map(|()| true)?))?;
        self.size.iter().try_for_each(|size| rank.move_floats(size.div_ceil(8).max(1)))?;
        rank.access(memory, words)?;
        if job.rank() == 0 {
            let report = Report {
                benchmark: "collectives",
                caption: "Microseconds for each call at the slowest rank. A `send` is half a round trip.",
                columns: &[("bytes", "size", 1.0), ("time", "p50_ns", 1e3)],
                settings: json!({ "ranks": job.size(), "shared_memory": shares_memory, "sizes": self.size }),
                rows: rank.rows,
            };
            report.print(&self.format, &Circumstances::of_machine(cpus.describe(json!({}))))?;
        }
        Ok(job.finish(rank.endpoint)?)
    }
}

impl Rank {
    /// Adds the row for `call`, which returns whether its result is right.
    fn time(
        &mut self,
        name: &str,
        size: usize,
        mut call: impl FnMut(&mut Endpoint) -> Result<bool>,
    ) -> Result {
        let Self { endpoint, job, .. } = self;
        // If any rank has had Ctrl-C, all must skip the row.
        if job.all_reduce_one(endpoint, u8::from(is_interrupted()), op::max)? > 0 {
            return Ok(());
        }
        let mut round = |calls: u32| -> Result<f64> {
            job.barrier(endpoint)?;
            let started = Instant::now();
            for _ in 0..calls {
                call(endpoint)?
                    .then_some(())
                    .ok_or_else(|| format!("{name} gave a wrong result"))?;
            }
            Ok(job.all_reduce_one(endpoint, started.elapsed().as_secs_f64(), op::max)?)
        };
        // All ranks see the same times, so they agree on how many calls fill a round.
        let mut calls = 2;
        while round(calls)?.min(round(calls)?) < self.round_time.as_secs_f64() / 2.0 {
            calls *= 2;
        }
        let mut times = (0..ROUNDS).map(|_| round(calls)).collect::<Result<Vec<_>>>()?;
        times.sort_by(f64::total_cmp);
        let nanos =
            times[ROUNDS / 2] * 1e9 / f64::from(calls) / if name == "send" { 2.0 } else { 1.0 };
        self.rows
            .push(json!({ "name": name, "size": size, "p50_ns": (nanos * 10.0).round() / 10.0 }));
        Ok(())
    }

    fn move_floats(&mut self, count: usize) -> Result {
        let job = self.job;
        let bytes = 8 * count;
        let rank = job.rank();
        let size = job.size();
        let last = count - 1;
        // Zeros that were never written would all be one page, which is quicker to read than real data.
        let own = rank as f64;
        let mut values = vec![1.0; count];
        self.time("broadcast", bytes, |endpoint| {
            values[last] = own + 1.0;
            Ok(job.broadcast(endpoint, 0, &mut values).map(|()| values[last] == 1.0)?)
        })?;
        values.fill(0.0);
        self.time("all-reduce", bytes, |endpoint| {
            values[last] = 1.0;
            Ok(job
                .all_reduce(endpoint, &mut values, op::sum)
                .map(|()| values[last] == size as f64)?)
        })?;
        let parts = vec![vec![own + 1.0; count]; size];
        let highest = size as f64;
        self.time("all-gather", bytes, |it| {
            Ok(job.all_gather(it, &parts[0])?.last() == Some(&highest))
        })?;
        self.time("all-to-all", bytes, |it| {
            Ok(job.all_to_all(it, &parts)?[size - 1][last] == highest)
        })?;
        let all = parts.concat();
        let mut into = vec![0.0; count * size];
        self.time("all-to-all-into", bytes, |endpoint| {
            into[count * size - 1] = -1.0;
            Ok(job
                .all_to_all_into(endpoint, &all, &mut into)
                .map(|()| into.last() == Some(&highest))?)
        })?;
        self.time("send", bytes, |endpoint| {
            for sender in [0, 1] {
                if rank == sender {
                    job.send(endpoint, 1 - rank, 0, &parts[0])?;
                } else if rank == 1 - sender {
                    values[last] = -1.0;
                    job.receive_into(endpoint, sender, 0, &mut values)?;
                }
            }
            Ok(rank > 1 || values[last] == 2.0 - own)
        })
    }

    /// Rank 0 accesses rank 1's part, while the others wait in the round's collective.
    fn access(&mut self, memory: Memory, words: Mapped<u64>) -> Result {
        let is_idle = self.job.rank() > 0;
        let there = words.at(1, 0);
        let mut sum = 0;
        self.time("mapped-write", 8, |it| {
            Ok(is_idle || memory.write(it, there, 7).map(|()| true)?)
        })?;
        self.time("mapped-read", 8, |it| Ok(is_idle || memory.read(it, there)? == 7))?;
        self.time("mapped-fetch-add", 8, |endpoint| {
            sum += 1;
            Ok(is_idle || memory.fetch_add(endpoint, there + 1, 1)? == sum - 1)
        })
    }
}
