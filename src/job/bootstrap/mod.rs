//! Finding the other ranks, through whichever launcher started this one.

mod addresses;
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

use std::time::{Duration, Instant};

pub(super) use environment::seconds;
pub use session::LauncherHold;
pub(super) use session::{excuse, on_finished};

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

#[cfg(feature = "xdp")]
fn use_xdp(builder: &mut Builder, interface: &str) -> Result<()> {
    builder.xdp(interface.trim());
    Ok(())
}

#[cfg(not(feature = "xdp"))]
fn use_xdp(_: &mut Builder, _: &str) -> Result<()> {
    Err("AMCELL_XDP is set, and this program was built without amcell's feature `xdp`".into())
}

impl Launch {
    pub fn detect() -> Result<Self> {
        let deadline = Instant::now() + seconds("AMCELL_JOIN_TIMEOUT")?.unwrap_or(DEFAULT_TIMEOUT);
        Ok(Self { joining: Joining::begin(deadline)?, deadline })
    }

    /// Binds an endpoint with the job's key, and tells the launcher where that is.
    pub fn bind(&self, mut builder: Builder) -> super::Result<(Endpoint, Start)> {
        let (&Joining { rank, size, .. }, host) = (&self.joining, addresses::host_id());
        let offers_memory =
            builder.allows_shared_memory().map_err(|it| Error::Join(it.to_string()))?;
        let is_one_host =
            self.configure(&mut builder, &format!("{host:x}")).map_err(Error::Join)?;
        let endpoint = if is_one_host { builder.bind("127.0.0.1:0") } else { builder.bind_any() }?;
        let offer = addresses::offer(endpoint.local_addr(), is_one_host).map_err(Error::Join)?;
        let ours = format!("{host:x}/{offer}");
        self.joining.share("address", &ours, self.deadline).map_err(Error::Join)?;
        let (joining, own_ips) = (self.joining.clone(), addresses::own_ips());
        let look_up = Box::new(move |other| {
            let theirs = match other == rank {
                true => ours.clone(),
                false => joining.get("address", other, Instant::now() + DEFAULT_TIMEOUT)?,
            };
            parse::addresses(&theirs, &ours, &own_ips)
        });
        let timeout = self.deadline.saturating_duration_since(Instant::now());
        Ok((endpoint, Start { rank, size, host, offers_memory, look_up, timeout }))
    }

    /// Gives the builder the job's settings, and returns whether all ranks are on one host.
    fn configure(&self, builder: &mut Builder, host: &str) -> Result<bool> {
        let (&Joining { rank, size, .. }, deadline) = (&self.joining, self.deadline);
        let is_here = |other| self.joining.get("host", other, deadline).map(|it| it == host);
        self.joining.share("host", host, deadline)?;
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
        // An interface serves one endpoint, so only one rank on each host can have it.
        if let Some(interface) = variable("AMCELL_XDP").filter(|_| is_one_host != "true")
            && (rank == 0 || !is_here(rank - 1)?)
            && claim::claim(&verdict)
        {
            use_xdp(builder, &interface)?;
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
