//! Parallel jobs: ranks that connect to each other as they need to, and their collectives.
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

mod accesses;
mod bootstrap;
mod calls;
mod collective;
mod combine;
mod delivery;
mod element;
mod error;
mod layer;
mod loss;
pub mod op;
mod pending;
mod roster;
mod tagged;
mod team;
mod waiting;
mod watch;

use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

pub use accesses::Accesses;
#[doc(hidden)]
pub use bootstrap::LauncherHold;
pub use bootstrap::Site;
pub use calls::Untyped;
pub use combine::Combine;
pub use error::{Error, Result};
pub use pending::Pending;
pub use tagged::{Envelope, Match};
pub use team::Team;

use crate::sim::Network;
use crate::{Builder, Cause, Context, Endpoint};
use calls::Start;
use collective::WHOLE_JOB;
use layer::Layer;
use waiting::{wait_in_context, watched};
use watch::{Awaited, WaitSite};

/// This rank's handle to its job. It dereferences to the [`Team`] of all ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Job(Team);

impl Job {
    /// Binds the builder's endpoint with the job's random key, and waits for all ranks to do so.
    ///
    /// No request from another rank is handled before this returns, so state that depends on the
    /// rank can be set up straight after it.
    ///
    /// # Errors
    /// [`Error::Join`] if a launcher is detected and cannot be used, or a rank does not join.
    /// [`Error::Endpoint`] if the builder cannot be bound.
    pub fn join(mut builder: Builder) -> Result<(Endpoint, Self)> {
        let key = layer::install(&mut builder);
        let launch = bootstrap::Launch::detect().map_err(Error::Join)?;
        let hang_timeout = bootstrap::seconds("AMCELL_HANG_TIMEOUT").map_err(Error::Join)?;
        let (mut endpoint, start) = launch.bind(builder)?;
        let job = Self::connect(&mut endpoint, key, start)?;
        launch.finish().map_err(Error::Join)?;
        endpoint.with_state(key, |layer, context| {
            layer.is_launched = true;
            layer.watch.timeout = hang_timeout.or(layer.watch.timeout).filter(|it| !it.is_zero());
            layer.watch.start(context, true);
        })?;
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
        Self::simulate_on_hosts(network, &vec![0; size], install, body)
    }

    /// As [`simulate`](Self::simulate), with rank `r` on the simulated host numbered `hosts[r]`.
    /// Collectives choose their algorithms by which ranks share a host.
    ///
    /// # Errors
    /// If the ranks cannot connect.
    ///
    /// # Panics
    /// If `body` does.
    pub fn simulate_on_hosts<T: Send + 'static, R: Send + 'static>(
        network: &Network,
        hosts: &[u16],
        install: impl Fn(&mut Builder) -> T,
        body: impl Fn(Endpoint, Self, T) -> R + Send + Sync + 'static,
    ) -> Result<Vec<R>> {
        let bind = |&host: &u16| {
            let mut builder = Endpoint::builder();
            let installed = install(&mut builder);
            let key = layer::install(&mut builder);
            builder.allow_more_peers(2 * hosts.len() as u32);
            let address = SocketAddr::from((Ipv4Addr::from(0x0A00_0001 + u32::from(host)), 0));
            Ok((builder.bind_simulated(network, address)?, key, installed))
        };
        let ranks = hosts.iter().map(bind).collect::<Result<Vec<_>>>()?;
        let addresses: Arc<[_]> =
            ranks.iter().map(|(endpoint, ..)| endpoint.local_addr()).collect();
        let joining = Vec::from_iter(ranks.into_iter().enumerate().map(
            |(rank, (mut endpoint, key, installed))| {
                let addresses = Arc::clone(&addresses);
                let start = Start {
                    rank,
                    size: hosts.len(),
                    host: hosts[rank].into(),
                    offers_memory: false,
                    look_up: Box::new(move |rank| Ok(vec![addresses[rank]])),
                    timeout: Duration::MAX,
                };
                network.spawn(move || {
                    let job = Self::connect(&mut endpoint, key, start)?;
                    endpoint.with_state(key, |layer, context| layer.watch.start(context, false))?;
                    Ok((endpoint, job, installed))
                })
            },
        ));
        let joined = joining.into_iter().map(|task| task.join()).collect::<Result<Vec<_>>>()?;
        let body = Arc::new(body);
        let running = Vec::from_iter(joined.into_iter().map(|(endpoint, job, installed)| {
            let body = Arc::clone(&body);
            network.spawn(move || body(endpoint, job, installed))
        }));
        Ok(running.into_iter().map(|task| task.join()).collect())
    }

    /// The job that an endpoint has joined, for handlers, which are added before there is one.
    ///
    /// # Errors
    /// [`Error::NotJoined`].
    pub fn of(context: &Context) -> Result<Self> {
        let key = context.find_state::<Layer>().ok_or(Error::NotJoined)?;
        let roster = &context.state(key)?.roster;
        Ok(Self(Team { key, id: WHOLE_JOB, rank: roster.rank, size: roster.size() }))
    }

    /// Succeeds while no rank has gone. Check this in a wait for something that any rank may send.
    ///
    /// # Errors
    /// [`Error::RankLost`], with the first that went.
    #[inline]
    pub fn check_ranks(self, context: &Context) -> Result<()> {
        let first = context.state(self.key)?.roster.lost.first();
        first.map_or(Ok(()), |&(rank, cause)| Err(Error::RankLost { rank, cause }))
    }

    /// A length of message that every rank takes. A connection that has opened may
    /// [allow more](Context::max_message_bytes).
    pub fn max_message_bytes(self, context: &Context) -> usize {
        context.state(self.key).map_or(0, |layer| layer.roster.message_bytes)
    }

    /// The ranks that are known to have gone, in that order. The endpoint's wake handlers run when there is a
    /// new one, as it has had an event only if it was connected to that rank.
    pub fn lost_ranks(self, context: &Context) -> &[(usize, Cause)] {
        context.state(self.key).map_or(&[], |layer| &layer.roster.lost)
    }

    /// Polls until `is_done` says so or fails. A layer that is built on a job should wait with this:
    /// a [hang report](Self::set_hang_timeout) then says that this rank is in the call named `what`, and
    /// is waiting for `rank`.
    ///
    /// # Errors
    /// Those of `is_done`, and [`Error::Stranded`] if every other rank is in `finish`.
    #[track_caller]
    #[inline]
    pub fn wait_until<E: From<Error>>(
        self,
        endpoint: &mut Endpoint,
        what: &'static str,
        rank: Option<usize>,
        is_done: impl FnMut(&mut Context) -> Result<bool, E>,
    ) -> Result<(), E> {
        let waiting = WaitSite::here(what, Awaited::Rank(rank, None));
        watched(endpoint, self.key, waiting, |it| wait_in_context(it, self.key, is_done))
    }

    /// Has hang reports say that this rank is in `call`, until [`stop_waiting`](Self::stop_waiting). It is for a
    /// layer that cannot use [`wait_until`](Self::wait_until), as on a [`SharedEndpoint`](crate::SharedEndpoint).
    /// Several threads can be waiting at once.
    pub fn start_waiting(self, context: &mut Context, call: &'static str) {
        if let Ok(layer) = context.state_mut(self.key) {
            layer.watch.enter(WaitSite::in_layer(call, Awaited::Rank(None, None)));
        }
    }

    /// Ends a wait that [`start_waiting`](Self::start_waiting) has begun with this `call`.
    pub fn stop_waiting(self, context: &mut Context, call: &'static str) {
        if let Ok(layer) = context.state_mut(self.key) {
            layer.watch.leave(WaitSite::in_layer(call, Awaited::Rank(None, None)));
        }
    }

    /// Sets how long the whole job may go without progress before one rank writes a *hang report*, which
    /// says where each rank is waiting. `None` turns these reports off. Give all ranks the same timeout.
    /// It is 300 s unless `AMCELL_HANG_TIMEOUT` says otherwise.
    ///
    /// # Errors
    /// [`Error::NotJoined`].
    pub fn set_hang_timeout(self, context: &mut Context, timeout: Option<Duration>) -> Result<()> {
        context.state_mut(self.key)?.watch.timeout = timeout;
        Ok(())
    }

    /// Passes the text of each hang report that this rank writes to `reporter`, in place of stderr. Any
    /// rank may be the one that writes a report, so call this at all of them.
    ///
    /// # Errors
    /// [`Error::NotJoined`].
    pub fn on_hang_report(
        self,
        context: &mut Context,
        reporter: impl FnMut(&str) + Send + 'static,
    ) -> Result<()> {
        context.state_mut(self.key)?.watch.reporter = Some(Box::new(reporter));
        Ok(())
    }

    /// The bytes of the messages that wait here for a receive or a collective. It is for amcell's own tests.
    #[doc(hidden)]
    pub fn waiting_bytes(self, context: &Context) -> usize {
        context[self.key].tagged.waiting_bytes() + context[self.key].teams.waiting_bytes()
    }

    /// Has every barrier of this rank, in any team, complete a layer's `accesses` first.
    ///
    /// # Errors
    /// [`Error::NotJoined`].
    pub fn complete_in_barriers(
        self,
        context: &mut Context,
        accesses: impl Accesses,
    ) -> Result<()> {
        context.state_mut(self.key)?.roster.outstanding.add(accesses);
        Ok(())
    }
}

impl Deref for Job {
    type Target = Team;

    #[inline]
    fn deref(&self) -> &Team {
        &self.0
    }
}
