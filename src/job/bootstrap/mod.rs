//! Finding the other ranks, through whichever launcher started this one.

mod claim;
mod detect;
mod environment;
mod exchange;
mod folder;
#[cfg(test)]
mod hostile;
mod parse;
mod pmi;
mod pmix;
mod session;
mod site;

use std::time::{Duration, Instant};

pub(super) use environment::seconds;
pub use session::LauncherHold;
pub(super) use session::{excuse, on_finished};
pub use site::Site;

use super::Error;
use super::calls::Start;
use crate::{Builder, Endpoint, Key};
use environment::variable;
use parse::Result;
use session::Joining;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Launch {
    joining: Joining,
    deadline: Instant,
}

impl Launch {
    pub fn detect() -> Result<Self> {
        let deadline = Instant::now() + seconds("AMCELL_JOIN_TIMEOUT")?.unwrap_or(DEFAULT_TIMEOUT);
        Ok(Self { joining: Joining::begin(deadline)?, deadline })
    }

    /// Binds an endpoint with the job's key, and tells the launcher where that is.
    pub fn bind(&self, mut builder: Builder) -> super::Result<(Endpoint, Start)> {
        let &Joining { rank, size, .. } = &self.joining;
        let site = Site::here();
        let host = site.host();
        let offers_memory =
            builder.allows_shared_memory().map_err(|it| Error::Join(it.to_string()))?;
        let is_one_host = self.configure(&mut builder, &site).map_err(Error::Join)?;
        let endpoint = if is_one_host { builder.bind("127.0.0.1:0") } else { builder.bind_any() }?;
        let mut ours = format!("{host:x}/{}", endpoint.local_addr().port());
        if !is_one_host {
            let ips =
                site.offer(endpoint.local_addr()).map_err(|it| Error::Join(it.to_string()))?;
            ours.extend(ips.iter().map(|ip| format!(",{ip}")));
        }
        self.joining.share("address", &ours, self.deadline).map_err(Error::Join)?;
        let joining = self.joining.clone();
        let look_up = Box::new(move |other| {
            let theirs = match other == rank {
                true => ours.clone(),
                false => joining.get("address", other, Instant::now() + DEFAULT_TIMEOUT)?,
            };
            let (host, port, ips) = parse::whereabouts(&theirs)?;
            site.addresses(host, port, &ips).map_err(|error| error.to_string())
        });
        let timeout = self.deadline.saturating_duration_since(Instant::now());
        Ok((endpoint, Start { rank, size, host, offers_memory, look_up, timeout }))
    }

    /// Gives the builder the job's settings, and returns whether all ranks are on one host.
    fn configure(&self, builder: &mut Builder, site: &Site) -> Result<bool> {
        let host = format!("{:x}", site.host());
        let &Joining { rank, size, .. } = &self.joining;
        let deadline = self.deadline;
        let is_here = |other| self.joining.get("host", other, deadline).map(|it| it == host);
        self.joining.share("host", &host, deadline)?;
        let mut verdict = String::new();
        if rank == 0 {
            // With several hosts, the last rank is as a rule on another, so that is the only look-up.
            let elsewhere = (1..size).rev().map(is_here).find(|it| *it != Ok(true)).transpose()?;
            let key = Key::generate().map_err(|error| error.to_string())?;
            verdict = format!("{}/{}", elsewhere.is_none(), key.to_hex());
        }
        self.joining.share("job", &verdict, deadline)?;
        let verdict = self.joining.get("job", 0, deadline)?;
        let (is_one_host, key) = verdict.split_once('/').unwrap_or_default();
        builder.key(key.parse().map_err(|_| "rank 0 gave no key")?).trust_neighbours();
        // Two calls that cross can make two connections.
        builder.accept_connections(true).allow_more_peers(2 * size as u32).outlast_stops();
        if variable("AMCELL_XDP").is_some()
            && is_one_host != "true"
            && (rank == 0 || !is_here(rank - 1)?)
        {
            site.use_xdp(builder, &verdict).map_err(|error| error.to_string())?;
        }
        Ok(is_one_host == "true")
    }

    /// Returns once every rank has called it. Nobody polls meanwhile, so no handler runs early.
    pub fn finish(self) -> Result<()> {
        self.joining.finish(self.deadline)
    }
}

impl Drop for Launch {
    fn drop(&mut self) {
        self.joining.clean_up();
    }
}
