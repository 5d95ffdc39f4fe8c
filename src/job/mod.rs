//! Parallel jobs: ranks that are all connected to each other, and their collectives.
//!
//! ```
//! use amcell::Endpoint;
//! use amcell::job::{Job, op};
//!
//! let (mut endpoint, job) = Job::join(Endpoint::builder())?;
//! let total = job.all_reduce_one(&mut endpoint, job.rank() + 1, op::sum)?;
//! assert_eq!(total, job.size() * (job.size() + 1) / 2);
//! job.finish(endpoint)?;
//! # Ok::<(), amcell::job::Error>(())
//! ```
//!
//! Start such a program with `amcell run -n 4 -- PROGRAM`, `mpiexec`, `mpirun` or `srun`. Run
//! alone, it is a job of one.

mod bootstrap;
mod collectives;
mod error;
pub mod op;
mod roster;
mod steps;
mod team;

use std::net::SocketAddr;
use std::ops::Deref;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use error::{Error, Result};
pub use team::{Barrier, Team};

use crate::sim::Network;
use crate::{Builder, Context, Endpoint, State};
use roster::{INTRODUCE, Membership, Roster, WHOLE_JOB};

/// This rank's handle to its job. It dereferences to the [`Team`] of all ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Job(Team);

impl Job {
    /// Binds the builder's endpoint with the job's random key, and connects it to every rank.
    ///
    /// No request from another rank is handled before this returns, so state that depends on the
    /// rank can be set up straight after it.
    ///
    /// # Errors
    /// [`Error::Join`] if a launcher is detected and cannot be used, or a rank does not join.
    /// [`Error::Endpoint`] if the builder cannot be bound.
    pub fn join(mut builder: Builder) -> Result<(Endpoint, Self)> {
        let key = roster::install(&mut builder);
        let mut launch = bootstrap::Launch::detect().map_err(Error::Join)?;
        let (mut endpoint, addresses) = launch.bind(builder)?;
        let timeout = launch.place.deadline.saturating_duration_since(Instant::now());
        let job = Self::connect(&mut endpoint, key, launch.place.rank, &addresses, timeout)?;
        launch.finish().map_err(Error::Join)?;
        Ok((endpoint, job))
    }

    /// Runs a job of `size` ranks on a [simulated network](crate::sim), and returns what `body`
    /// returns at each. `install` adds each rank's handlers, and its result is passed to `body`.
    ///
    /// # Errors
    /// If the ranks cannot connect.
    ///
    /// # Panics
    /// If `body` does.
    pub fn simulate<T: Send + 'static, R: Send + 'static>(
        network: &Network,
        size: usize,
        install: impl Fn(&mut Builder) -> T,
        body: impl Fn(Endpoint, Self, T) -> R + Send + Sync + 'static,
    ) -> Result<Vec<R>> {
        let bind = |_| {
            let mut builder = Endpoint::builder();
            let (installed, key) = (install(&mut builder), roster::install(&mut builder));
            Ok((builder.bind_simulated(network, "10.0.0.1:0")?, key, installed))
        };
        let ranks = (0..size).map(bind).collect::<Result<Vec<_>>>()?;
        let addresses: Arc<Vec<_>> =
            Arc::new(ranks.iter().map(|(endpoint, ..)| vec![endpoint.local_addr()]).collect());
        let joining = Vec::from_iter(ranks.into_iter().enumerate().map(
            |(rank, (mut endpoint, key, installed))| {
                let addresses = Arc::clone(&addresses);
                network.spawn(move || {
                    Self::connect(&mut endpoint, key, rank, &addresses, Duration::MAX)
                        .map(|job| (endpoint, job, installed))
                })
            },
        ));
        let (joined, body) = (
            joining.into_iter().map(|task| task.join()).collect::<Result<Vec<_>>>()?,
            Arc::new(body),
        );
        let running = Vec::from_iter(joined.into_iter().map(|(endpoint, job, installed)| {
            let body = Arc::clone(&body);
            network.spawn(move || body(endpoint, job, installed))
        }));
        Ok(running.into_iter().map(|task| task.join()).collect())
    }

    /// Calls the ranks up to this one, and is called by the rest.
    fn connect(
        endpoint: &mut Endpoint,
        key: State<Roster>,
        rank: usize,
        addresses: &[Vec<SocketAddr>],
        timeout: Duration,
    ) -> Result<Self> {
        let size = addresses.len();
        (endpoint[key].rank, endpoint[key].peers) = (rank, vec![None; size]);
        for (other, addresses) in addresses.iter().enumerate().take(rank + 1) {
            let peer = endpoint.start_connect(&addresses[..])?;
            endpoint.post(peer, INTRODUCE, rank as u64)?;
            endpoint[key].peers[other] = Some(peer);
            endpoint[key].ranks.insert(peer, other);
        }
        let missing = |context: &Context| {
            context[key]
                .peers
                .iter()
                .position(|peer| peer.is_none_or(|peer| context.unconfirmed(peer) > 0))
        };
        let waited = endpoint
            .wait()
            .timeout(timeout)
            .until(|context| context[key].first_lost.is_some() || missing(context).is_none());
        let failure = match (endpoint[key].first_lost, waited) {
            (Some((lost, cause)), _) => Some((lost, cause.to_string())),
            (None, Err(error)) => Some((missing(endpoint).unwrap_or(rank), error.to_string())),
            (None, Ok(())) => None,
        };
        if let Some((other, why)) = failure {
            let tried = &addresses[other];
            return Err(Error::Join(format!(
                "no connection to rank {other} at {tried:?}: {why}; AMCELL_INTERFACE chooses the network"
            )));
        }
        endpoint[key].teams.insert(
            WHOLE_JOB,
            Membership { members: (0..size).collect(), rank, started: 0, agreeing: None },
        );
        Ok(Self(Team { key, id: WHOLE_JOB, rank, size }))
    }

    /// The job that an endpoint has joined, for handlers, which are added before there is one.
    ///
    /// # Errors
    /// [`Error::NotJoined`].
    pub fn of(context: &Context) -> Result<Self> {
        let key = context.find_state::<Roster>().ok_or(Error::NotJoined)?;
        let roster = context.state(key)?;
        Ok(Self(Team { key, id: WHOLE_JOB, rank: roster.rank, size: roster.peers.len() }))
    }

    /// Succeeds while no rank has gone. A wait for something that any rank may send looks at this.
    ///
    /// # Errors
    /// [`Error::RankLost`], with the first that went.
    #[inline]
    pub fn check_ranks(self, context: &Context) -> Result<()> {
        context
            .state(self.key)?
            .first_lost
            .map_or(Ok(()), |(rank, cause)| Err(Error::RankLost { rank, cause }))
    }

    /// A collective that polls until every request of every rank has been handled, with the
    /// requests that those handlers posted, and so on.
    ///
    /// # Errors
    /// As for any collective, and [`Error::Endpoint`] if requests have been returned to this rank.
    pub fn quiesce(self, endpoint: &mut Endpoint) -> Result<()> {
        // Each rank counts what it has sent when all of that is confirmed. If the job's total is
        // the same twice running, no handler ran in between, and nothing is left to run one.
        let mut previous = None;
        loop {
            self.abort_on_error(endpoint, |endpoint| Ok(endpoint.wait().until_handled()?))?;
            let mut total =
                [endpoint.counters().requests_sent - endpoint.state(self.key)?.own_requests];
            self.all_reduce_as("quiesce", endpoint, &mut total, op::sum)?;
            if previous.replace(total) == Some(total) {
                return Ok(());
            }
        }
    }

    /// [Quiesces](Self::quiesce), and leaves the job. A rank that leaves any other way is lost to
    /// those that still need it.
    ///
    /// # Errors
    /// As for `quiesce`.
    pub fn finish(self, mut endpoint: Endpoint) -> Result<()> {
        self.quiesce(&mut endpoint)
    }
}

impl Deref for Job {
    type Target = Team;

    #[inline]
    fn deref(&self) -> &Team {
        &self.0
    }
}
