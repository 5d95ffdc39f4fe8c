//! Joining, once a rank can look the others up.

use std::time::Duration;

use crate::job::Job;
use crate::job::collective::{JOINING, Kind, Line, Members, Signature, Terms, WHOLE_JOB, children};
use crate::job::error::{Error, Result};
use crate::job::layer::Layer;
use crate::job::roster::{self, LookUp};
use crate::job::tagged::Tagged;
use crate::job::team::Team;
use crate::job::watch::DEFAULT_HANG_TIMEOUT;
use crate::{Endpoint, State};

/// What a rank knows before it has talked to any other.
pub(in crate::job) struct Start {
    pub rank: usize,
    pub size: usize,
    /// The same for ranks that share a loopback interface.
    pub host: u64,
    pub offers_memory: bool,
    pub look_up: LookUp,
    pub timeout: Duration,
}

impl Job {
    /// Connects the ranks as a binomial tree, through which they learn how the job is laid out.
    pub(in crate::job) fn connect(
        endpoint: &mut Endpoint,
        key: State<Layer>,
        Start { rank, size, host, offers_memory, look_up, timeout }: Start,
    ) -> Result<Self> {
        endpoint[key].roster.start(rank, size, look_up);
        endpoint[key].roster.offers_memory = offers_memory;
        endpoint[key].tagged = Tagged::new(size);
        let joining = Team { key, id: JOINING, rank, size };
        let (hosts, terms) = joining.lay_out(endpoint, host, timeout).map_err(|(other, error)| {
            let why = match error {
                Error::RankLost { cause, .. } => cause.to_string(),
                other => other.to_string(),
            };
            let tried = endpoint[key].roster.addresses(other).map(|it| format!(" at {it:?}"));
            let tried = tried.unwrap_or_default();
            let advice = match tried.is_empty() {
                true => "",
                false => "; UDP must pass between the hosts, and AMCELL_INTERFACE chooses the network",
            };
            Error::Join(format!("no connection to rank {other}{tried}: {why}{advice}"))
        })?;
        let Layer { roster, teams, watch, .. } = &mut endpoint[key];
        roster.hosts = hosts.into();
        roster.shares_memory = terms.shares_memory;
        roster.message_bytes =
            terms.message_bytes.clamp(crate::cell::PAYLOAD_BYTES, roster.message_bytes);
        teams.remove(JOINING);
        teams.insert(WHOLE_JOB, Line::new(Members::of_job(roster)));
        watch.timeout = Some(DEFAULT_HANG_TIMEOUT);
        Ok(Self(Team { id: WHOLE_JOB, ..joining }))
    }
}

impl Team {
    /// An error comes with the rank that it is about.
    fn lay_out(
        self,
        endpoint: &mut Endpoint,
        host: u64,
        timeout: Duration,
    ) -> Result<(Vec<u32>, Terms), (usize, Error)> {
        let Self { key, rank, size, .. } = self;
        let started_at = endpoint.now();
        let blame = |endpoint: &Endpoint, awaited: usize, error: Error| match endpoint[key]
            .roster
            .lost
            .first()
        {
            Some(&(rank, cause)) => (rank, Error::RankLost { rank, cause }),
            None => (awaited, error),
        };
        // The next rank gets every collective's agreement. The first rank of a job of one calls itself.
        let called = [rank & rank.saturating_sub(1), (rank + 1) % size];
        let called = Vec::from_iter(called.into_iter().filter(|&it| it != rank || size == 1));
        for &other in &called {
            endpoint[key].roster.peer(endpoint, other).map_err(|error| (other, error))?;
        }
        let mut limit = roster::message_bytes(size);
        for other in called.into_iter().chain(children(rank, size)) {
            let left = timeout.saturating_sub(endpoint.now() - started_at);
            let waited = endpoint.wait().timeout(left).until(|context| {
                let roster = &context[key].roster;
                let peer =
                    roster.contact(other).map(|it| it.peer).filter(|&it| context.is_open(it));
                limit = peer.map_or(limit, |peer| limit.min(context.max_message_bytes(peer)));
                peer.is_some() || !roster.lost.is_empty()
            });
            if waited.is_err() || !endpoint[key].roster.lost.is_empty() {
                return Err(blame(
                    endpoint,
                    other,
                    waited.err().map_or(Error::NotJoined, Error::from),
                ));
            }
        }

        let Layer { roster, teams, .. } = &mut endpoint[key];
        roster.message_bytes = limit.max(roster.message_bytes);
        roster.hosts = vec![0; size].into();
        teams.insert(JOINING, Line::new(Members::of_job(roster)));
        let own =
            Terms { message_bytes: roster.message_bytes, shares_memory: roster.offers_memory };
        let signature = Signature::new::<()>(Kind::Join, 0, 0);
        let laid_out =
            self.start(endpoint, signature, async move |line| line.lay_out(host, own).await);
        let laid_out = laid_out.and_then(|pending| {
            let left = timeout.saturating_sub(endpoint.now() - started_at);
            endpoint.wait().timeout(left).until(|context| pending.is_done(context))?;
            pending.wait(endpoint)
        });
        laid_out
            .map_err(|it| blame(endpoint, endpoint[key].teams.awaited(JOINING).unwrap_or(0), it))
    }
}
