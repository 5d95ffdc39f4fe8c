//! `amcell bench memory`.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use amcell::job::Job;
use amcell::splitc::{self, Memory, Region};
use amcell::{Endpoint, Peer, State};
use serde_json::json;

use super::Format;
use super::echo::WRONG_ECHO;
use super::flood::{self, BATCH, MESSAGE_BYTES};
use super::machine::Cpus;
use super::measure::{self, Flood, Plan, Trip};
use super::report::{Report, latency_row};
use crate::Result;
use crate::protocol::{ECHO, ECHOED};

const ELEMENTS: usize = BATCH as usize;

// What rank 0 tells the others, besides the number of the barrier to stop after.
const KEEP_ENTERING_BARRIERS: u64 = u64::MAX - 1;
const LEAVE: u64 = u64::MAX;

/// Time global memory and barriers beside a plain active message, in a job over UDP.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  amcell bench memory\n  amcell bench memory --ranks 8 --json")]
pub struct MemoryBench {
    #[command(flatten)]
    format: Format,
    /// The job's size; rank 0 accesses rank 1, and all enter the barriers
    #[arg(long, value_name = "N", default_value = "2", value_parser = clap::value_parser!(u16).range(2..))]
    ranks: u16,
    /// Be one rank of the job, instead of starting it
    #[arg(long, hide = true)]
    as_rank: bool,
}

struct Rank {
    endpoint: RefCell<Endpoint>,
    job: Job,
    memory: Memory,
    data: Region<u64>,
    orders: Region<u64>,
    peer: Peer,
    echoes: State<u64>,
}

impl MemoryBench {
    pub fn run(self) -> Result {
        if !self.as_rank {
            return super::run_as_job(self.ranks, Some("udp"));
        }
        let mut builder = Endpoint::builder();
        let memory = Memory::install(&mut builder);
        builder.on_request(ECHO, |request, bytes| request.reply(ECHOED, bytes));
        let echoes = flood::count_echoes(&mut builder);
        let (mut endpoint, job) = Job::join(builder)?;
        let cpus = Cpus::allowed();
        cpus.pin(job.rank());
        let (data, orders) =
            (memory.allocate(&mut endpoint, ELEMENTS)?, memory.allocate(&mut endpoint, 1)?);
        let rank = Rank {
            peer: job.peer(&endpoint, 1)?,
            endpoint: endpoint.into(),
            job,
            memory,
            data,
            orders,
            echoes,
        };
        if job.rank() == 0 {
            self.lead(&rank)?.print(
                &self.format,
                cpus.describe(json!({ "ranks": job.size(), "keyed": true })),
            )?;
            rank.order(LEAVE)?;
        } else {
            rank.follow()?;
        }
        Ok(job.finish(rank.endpoint.into_inner())?)
    }

    fn lead(&self, rank: &Rank) -> Result<Report> {
        let &Rank { memory, data, peer, echoes, .. } = rank;
        let (there, endpoint) = (data.at(1, 0), || rank.endpoint.borrow_mut());
        let expect = |is_right: bool| if is_right { Ok(()) } else { Err(WRONG_ECHO.into()) };
        let mut sum = 0;
        let trips: Vec<(_, Box<dyn Trip>)> = vec![
            (
                "amcell-udp",
                Box::new(|| {
                    flood::send_verified(&mut endpoint(), peer, echoes, 1, || false).map(drop)
                }),
            ),
            ("write", Box::new(|| Ok(memory.write(&mut endpoint(), there, 7)?))),
            ("read", Box::new(|| expect(memory.read(&mut endpoint(), there)? == 7))),
            (
                "fetch-add",
                Box::new(move || {
                    sum += 1;
                    expect(memory.fetch_add(&mut endpoint(), there + 1, 1)? == sum - 1)
                }),
            ),
            ("barrier", Box::new(Barriers { rank, entered: 0 })),
        ];
        let times =
            measure::round_trips("one at a time", trips, Plan::within(self.format.seconds(4.0)))?;
        let floods: Vec<(_, Flood)> = vec![
            ("amcell-udp", Box::new(|time| flood::flood(&mut endpoint(), peer, echoes, time))),
            (
                "put",
                rank.flood(1, move |endpoint, index| {
                    memory.put(endpoint, there + index, index as u64 + 1)
                }),
            ),
            (
                "store",
                rank.flood(2, move |endpoint, index| {
                    memory.store(endpoint, there + index, index as u64 + 2)
                }),
            ),
            (
                "get",
                rank.flood(2, move |endpoint, index| {
                    memory.get(endpoint, data.here(index), there + index)
                }),
            ),
        ];
        let rates = measure::rates("split-phase", floods, self.format.turns(4.0, None))?;
        expect(data.local(&endpoint())?.iter().copied().eq(2..BATCH + 2))?;

        let size = |name| if name == "amcell-udp" { MESSAGE_BYTES } else { 8 };
        let mut rows: Vec<_> =
            times.iter().map(|(name, times)| latency_row(name, size(*name), times)).collect();
        rows[0]["per_second"] = json!(rates[0].1.round() as u64);
        rows.extend(rates[1..].iter().map(
            |(name, rate)| json!({ "name": name, "size": 8, "per_second": rate.round() as u64 }),
        ));
        Ok(Report::beside_plain("memory", json!({ "ranks": self.ranks }), rows))
    }
}

impl Rank {
    /// Makes split-phase accesses to each element in turn, which leave it at its index plus `base`.
    fn flood<'a>(
        &'a self,
        base: u64,
        access: impl Fn(&mut Endpoint, usize) -> splitc::Result<()> + 'a,
    ) -> Flood<'a> {
        Box::new(move |time: Duration| {
            let (endpoint, started, mut done) =
                (&mut *self.endpoint.borrow_mut(), Instant::now(), 0);
            while done == 0 || started.elapsed() < time {
                (0..ELEMENTS).try_for_each(|index| access(endpoint, index))?;
                done += BATCH;
            }
            self.memory.sync(endpoint)?;
            let mut values = [0; ELEMENTS];
            self.memory.read_slice(endpoint, self.data.at(1, 0), &mut values)?;
            if values.into_iter().eq(base..base + BATCH) {
                Ok(done)
            } else {
                Err(WRONG_ECHO.into())
            }
        })
    }

    fn order(&self, order: u64) -> Result {
        let endpoint = &mut *self.endpoint.borrow_mut();
        Ok((1..self.job.size())
            .try_for_each(|rank| self.memory.write(endpoint, self.orders.at(rank, 0), order))?)
    }

    fn follow(&self) -> Result {
        let (endpoint, mut entered) = (&mut *self.endpoint.borrow_mut(), 0);
        while self.memory.wait_until(endpoint, self.orders.here(0), |order| order > entered)?
            != LEAVE
        {
            self.job.barrier(endpoint)?;
            entered += 1;
        }
        Ok(())
    }
}

struct Barriers<'a> {
    rank: &'a Rank,
    entered: u64,
}

impl Trip for Barriers<'_> {
    fn trip(&mut self) -> Result {
        self.entered += 1;
        Ok(self.rank.job.barrier(&mut self.rank.endpoint.borrow_mut())?)
    }

    fn set_active(&mut self, active: bool) -> Result {
        // The others are in the next barrier already, so that is the one to stop after.
        self.rank.order(if active { KEEP_ENTERING_BARRIERS } else { self.entered + 1 })?;
        if active { Ok(()) } else { self.trip() }
    }
}
