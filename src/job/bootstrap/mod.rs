//! Finding the other ranks, through whichever launcher started this one.

mod addresses;
mod detect;
mod folder;
#[cfg(test)]
mod hostile;
mod parse;
mod pmi;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

pub(super) use pmi::{excuse, finalize};

use crate::{Builder, Endpoint, Key};
use parse::Result;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

/// A launcher's way for ranks to trade a few words before they are connected.
trait Exchange {
    /// Gives `word`, which has no space or `=`, and returns exactly one word for each rank.
    fn trade(&mut self, round: &str, word: &str) -> Result<Vec<String>>;

    /// Returns once every rank has called it.
    fn finish(self: Box<Self>) -> Result<()>;
}

struct Alone;

impl Exchange for Alone {
    fn trade(&mut self, _: &str, word: &str) -> Result<Vec<String>> {
        Ok(vec![word.into()])
    }

    fn finish(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

#[derive(Clone, Copy)]
pub(super) struct Place {
    pub rank: usize,
    pub size: usize,
    pub deadline: Instant,
}

pub(super) struct Launch {
    pub place: Place,
    exchange: Box<dyn Exchange>,
}

/// What all ranks know of each other.
pub(super) struct Directory {
    pub addresses: Vec<Vec<SocketAddr>>,
    /// For each rank, a number that stands for its host.
    pub hosts: Vec<usize>,
    /// Whether all of them offer shared memory.
    pub shares_memory: bool,
}

fn variable(name: &str) -> Option<String> {
    std::env::var_os(name)
        .map(|value| value.to_string_lossy().into())
        .filter(|value: &String| !value.is_empty())
}

fn number(name: &str) -> Result<usize> {
    let text = variable(name)
        .ok_or_else(|| format!("a launcher was detected, but it did not set {name}"))?;
    text.trim().parse().map_err(|_| format!("{name} is {text:?}, not a number"))
}

const LATE: &str = "within the join timeout, which AMCELL_JOIN_TIMEOUT sets in seconds";

const CHILD: &str = "a program that a rank starts cannot join the rank's job";

/// The time that a variable gives in seconds, if it is set.
pub(super) fn seconds(name: &str) -> Result<Option<Duration>> {
    let read = |text: String| {
        let seconds = text.trim().trim_end_matches('s').trim_end().parse::<f64>().ok();
        let time = seconds.filter(|it| *it >= 0.0).map(|it| Duration::from_secs_f64(it.min(1e9)));
        time.ok_or_else(|| format!("{name} is {text:?}, not a number of seconds"))
    };
    variable(name).map(read).transpose()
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
        static JOINED: AtomicBool = AtomicBool::new(false);
        let deadline = Instant::now() + seconds("AMCELL_JOIN_TIMEOUT")?.unwrap_or(DEFAULT_TIMEOUT);
        let Some(launcher) = detect::launcher()? else {
            return Ok(Self {
                place: Place { rank: 0, size: 1, deadline },
                exchange: Box::new(Alone),
            });
        };
        let (rank, size) = (number(launcher.rank)?, number(launcher.size)?);
        if JOINED.swap(true, Ordering::Relaxed) {
            return Err("this process has joined it already".into());
        } else if rank >= size || size > 1 << 20 {
            return Err(format!("{} is {rank} and {} is {size}", launcher.rank, launcher.size));
        }
        let place = Place { rank, size, deadline };
        let exchange: Box<dyn Exchange> = match launcher.job {
            [] => Box::new(pmi::Pmi::open(number("PMI_FD")?, place)?),
            names => Box::new(folder::Folder::open(names, place)?),
        };
        Ok(Self { place, exchange })
    }

    /// Binds an endpoint with the job's key, and finds the other ranks.
    pub fn bind(&mut self, mut builder: Builder) -> super::Result<(Endpoint, Directory)> {
        let (hosts, shares_memory) = self.configure(&mut builder).map_err(super::Error::Join)?;
        let is_one_host = hosts.iter().all(|host| *host == hosts[0]);
        // An interface serves one endpoint, so only the first rank on each host can have it.
        let is_first = !hosts[..self.place.rank].contains(&hosts[self.place.rank]);
        if let Some(interface) = variable("AMCELL_XDP").filter(|_| is_first && !is_one_host) {
            use_xdp(&mut builder, &interface).map_err(super::Error::Join)?;
        }
        builder.accept_connections(true);
        let endpoint = if is_one_host { builder.bind("127.0.0.1:0") } else { builder.bind_any() }?;
        let addresses = addresses::offer(endpoint.local_addr(), is_one_host)
            .and_then(|offer| self.exchange.trade("address", &offer))
            .and_then(|words| {
                parse::addresses(
                    &Vec::from_iter(hosts.iter().map(String::as_str)),
                    &words,
                    self.place.rank,
                )
            });
        let mut numbers = HashMap::new();
        let hosts =
            hosts.iter().enumerate().map(|(rank, it)| *numbers.entry(it).or_insert(rank)).collect();
        Ok((
            endpoint,
            Directory { addresses: addresses.map_err(super::Error::Join)?, hosts, shares_memory },
        ))
    }

    /// Sets the job's key and transport. Returns the host of each rank, and whether all
    /// offer shared memory.
    fn configure(&mut self, builder: &mut Builder) -> Result<(Vec<String>, bool)> {
        let shares_memory = builder.allows_shared_memory().map_err(|error| error.to_string())?;
        let secret = match self.place.rank {
            0 => Key::generate().map_err(|error| error.to_string())?.to_hex(),
            _ => String::new(),
        };
        let ours = format!("{}/{shares_memory}/{secret}", addresses::host_id());
        let words = self.exchange.trade("host", &ours)?;
        let (hosts, do_all_share, key) = parse::hosts(&words);
        builder.key(key.parse().map_err(|_| "rank 0 gave no key")?).trust_neighbours();
        Ok((hosts.into_iter().map(String::from).collect(), do_all_share))
    }

    pub fn finish(self) -> Result<()> {
        self.exchange.finish()
    }
}
