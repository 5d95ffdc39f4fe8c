//! `amcell bench memory`.

use std::cell::RefCell;
use std::time::Duration;

use amcell::Endpoint;
use amcell::job::Job;
use amcell::splitc::{self, Memory, Region};
use serde_json::json;

use super::Format;
use super::echo::WRONG_ECHO;
use super::flood::{self, BATCH, MESSAGE_BYTES, Numbered};
use super::machine::Cpus;
use super::rates::{self, Flood};
use super::report::{Circumstances, Report};
use super::trips::{Plan, Trip, round_trips};
use crate::Result;
use crate::protocol::{ECHO, ECHOED};

const ELEMENTS: usize = BATCH as usize;

// Rank 0 writes its orders into the other ranks' memory. An order is how many barriers to have
// entered before stopping, or one of these.
const KEEP_ENTERING_BARRIERS: u64 = u64::MAX - 1;
const LEAVE: u64 = u64::MAX;

/// Time global memory and barriers beside a plain active message, in a job over UDP.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  amcell bench memory\n  amcell bench memory --ranks 8 --json")]
pub struct MemoryBench {
    #[command(flatten)]
    format: Format,
    /// The job's size; rank 0 accesses rank 1, and all enter the barriers
    #[arg(long, value_name = "N", default_value = "2", value_parser = crate::values::count::<2, u16>)]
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
    echoes: RefCell<Numbered>,
}

impl MemoryBench {
    pub fn run(self) -> Result {
        if !self.as_rank {
            return super::run_as_job(self.ranks, Some("udp"));
        }
        let mut builder = Endpoint::builder();
        // The rows are of plain traffic, unless the job is started with --encrypt.
        builder.encrypt(false);
        let memory = Memory::install(&mut builder);
        builder.on_request(ECHO, |request, bytes| request.reply(ECHOED, bytes));
        let verified = flood::count_echoes(&mut builder);
        let (mut endpoint, job) = Job::join(builder)?;
        let cpus = Cpus::allowed();
        cpus.pin(job.rank());
        let data = memory.allocate(&mut endpoint, ELEMENTS)?;
        let orders = memory.allocate(&mut endpoint, 1)?;
        let rank = Rank {
            echoes: Numbered { peer: job.peer(&endpoint, 1)?, verified, sent: 0 }.into(),
            endpoint: endpoint.into(),
            job,
            memory,
            data,
            orders,
        };
        if job.rank() == 0 {
            self.lead(&rank)?.print(
                &self.format,
                &Circumstances::of_machine(
                    cpus.describe(json!({ "ranks": job.size(), "keyed": true })),
                ),
            )?;
            rank.order(LEAVE)?;
        } else {
            rank.follow()?;
        }
        Ok(job.finish(rank.endpoint.into_inner())?)
    }

    fn lead(&self, rank: &Rank) -> Result<Report> {
        let &Rank { memory, data, ref echoes, .. } = rank;
        let there = data.at(1, 0);
        let endpoint = || rank.endpoint.borrow_mut();
        let expect = |is_right: bool| if is_right { Ok(()) } else { Err(WRONG_ECHO.into()) };
        let mut sum = 0;
        let trips: Vec<(_, Box<dyn Trip>)> = vec![
            (
                "amcell-udp",
                Box::new(|| {
                    let endpoint = &mut *endpoint();
                    let echoes = &mut *echoes.borrow_mut();
                    echoes.send(endpoint, 1).and_then(|()| echoes.drain(endpoint)).map(drop)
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
        let plan = Plan::within(self.format.seconds(4.0), Duration::ZERO);
        let times = round_trips("one at a time", trips, plan, &mut || None)?;
        let floods: Vec<(_, Box<dyn Flood>)> = vec![
            ("amcell-udp", Box::new(Echoes { rank, before: echoes.borrow().sent })),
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
        let rates =
            rates::in_rounds("split-phase", floods, self.format.seconds(4.0), &mut || None)?;
        if rates.iter().any(|rate| rate.name == "get") {
            expect(data.local(&endpoint())?.iter().copied().eq(2..BATCH + 2))?;
        }

        let size = |name| if name == "amcell-udp" { MESSAGE_BYTES } else { 8 };
        let mut rows = Vec::from_iter(times.iter().map(|timed| timed.row(size(timed.name))));
        for rate in rates {
            match rows.iter_mut().find(|row| row["name"] == rate.name) {
                Some(row) => row["per_second"] = json!(rate.per_second.round() as u64),
                None => rows.push(rate.row(8)),
            }
        }
        Ok(Report::beside_plain("memory", json!({ "ranks": self.ranks }), rows))
    }
}

impl Rank {
    /// Makes split-phase accesses to each element in turn, which leave it at its index plus `base`.
    fn flood<'a>(
        &'a self,
        base: u64,
        access: impl Fn(&mut Endpoint, usize) -> splitc::Result<()> + 'a,
    ) -> Box<dyn Flood + 'a> {
        Box::new(Accesses { rank: self, base, access, done: 0 })
    }

    fn order(&self, order: u64) -> Result {
        let endpoint = &mut *self.endpoint.borrow_mut();
        Ok((1..self.job.size())
            .try_for_each(|rank| self.memory.write(endpoint, self.orders.at(rank, 0), order))?)
    }

    fn follow(&self) -> Result {
        let endpoint = &mut *self.endpoint.borrow_mut();
        let mut entered = 0;
        while self.memory.wait_until(endpoint, self.orders.here(0), |order| order > entered)?
            != LEAVE
        {
            self.job.barrier(endpoint)?;
            entered += 1;
        }
        Ok(())
    }
}

struct Echoes<'a> {
    rank: &'a Rank,
    before: u64,
}

impl Flood for Echoes<'_> {
    fn push(&mut self) -> Result {
        self.rank.echoes.borrow_mut().send(&mut self.rank.endpoint.borrow_mut(), BATCH)
    }

    fn drain(&mut self) -> Result<u64> {
        Ok(self.rank.echoes.borrow().drain(&mut self.rank.endpoint.borrow_mut())? - self.before)
    }
}

struct Accesses<'a, F> {
    rank: &'a Rank,
    base: u64,
    access: F,
    done: u64,
}

impl<F: Fn(&mut Endpoint, usize) -> splitc::Result<()>> Flood for Accesses<'_, F> {
    fn push(&mut self) -> Result {
        let endpoint = &mut *self.rank.endpoint.borrow_mut();
        self.done += BATCH;
        Ok((0..ELEMENTS).try_for_each(|index| (self.access)(endpoint, index))?)
    }

    fn drain(&mut self) -> Result<u64> {
        let Rank { memory, data, .. } = self.rank;
        let mut values = [0; ELEMENTS];
        let endpoint = &mut *self.rank.endpoint.borrow_mut();
        memory.sync(endpoint)?;
        memory.read_slice(endpoint, data.at(1, 0), &mut values)?;
        let is_right = values.into_iter().eq(self.base..self.base + BATCH);
        if is_right { Ok(self.done) } else { Err(WRONG_ECHO.into()) }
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
