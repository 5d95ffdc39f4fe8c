//! Finding the other ranks, through whichever launcher started this one.

mod addresses;
mod folder;
mod pmi;

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crate::{Builder, Endpoint, Key};

/// Why the job cannot be joined.
type Result<T> = std::result::Result<T, String>;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

/// A launcher's way for ranks to trade a few words before they are connected.
trait Exchange {
    /// Gives `word`, which has no space or `=`, and returns every rank's.
    fn trade(&mut self, round: &str, word: &str) -> Result<Vec<String>>;

    /// Returns once every rank has called it.
    fn finish(&mut self) -> Result<()>;
}

struct Alone;

impl Exchange for Alone {
    fn trade(&mut self, _: &str, word: &str) -> Result<Vec<String>> {
        Ok(vec![word.into()])
    }

    fn finish(&mut self) -> Result<()> {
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

impl Launch {
    pub fn detect() -> Result<Self> {
        let timeout = match variable("AMCELL_JOIN_TIMEOUT") {
            Some(_) => Duration::from_secs(number("AMCELL_JOIN_TIMEOUT")?.min(1 << 30) as u64),
            None => DEFAULT_TIMEOUT,
        };
        let deadline = Instant::now() + timeout;
        let place = |rank_name, size_name| {
            static JOINED: AtomicBool = AtomicBool::new(false);
            let (rank, size) = (number(rank_name)?, number(size_name)?);
            if JOINED.swap(true, Ordering::Relaxed) {
                return Err("this process has joined it already".into());
            }
            let is_sane = rank < size && size <= 1 << 20;
            is_sane
                .then_some(Place { rank, size, deadline })
                .ok_or_else(|| format!("{rank_name} is {rank} and {size_name} is {size}"))
        };
        let is_set = |name: &&str| variable(name).is_some();
        // An inner launcher's variables come first, as it may run inside an outer one's allocation.
        let (place, exchange): (_, Box<dyn Exchange>) = if is_set(&"PMI_FD") {
            let place = place("PMI_RANK", "PMI_SIZE")?;
            (place, Box::new(pmi::Pmi::open(number("PMI_FD")?, place)?))
        } else if ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"].iter().any(is_set) {
            let place = place("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")?;
            let names = [
                "PMIX_NAMESPACE",
                "OMPI_MCA_ess_base_jobid",
                "OMPI_MCA_orte_precondition_transports",
            ];
            (place, Box::new(folder::Folder::open(&names, place)?))
        } else if is_set(&"PMI_PORT") {
            return Err("the launcher offers PMI on a port; start it without -pmi-port".into());
        } else if is_set(&"SLURM_STEP_NUM_TASKS") {
            let place = place("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")?;
            let names =
                ["SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"];
            (place, Box::new(folder::Folder::open(&names, place)?))
        } else if let Some(name) =
            ["PMI_RANK", "PMI_SIZE", "PMIX_RANK", "PMI_ID"].into_iter().find(is_set)
        {
            return Err(format!(
                "{name} is set, but the launcher gives no PMI_FD; use one that speaks PMI-1, or unset it"
            ));
        } else {
            (Place { rank: 0, size: 1, deadline }, Box::new(Alone))
        };
        Ok(Self { place, exchange })
    }

    /// Binds an endpoint with the job's key, and returns it with the addresses of each rank.
    pub fn bind(
        &mut self,
        mut builder: Builder,
    ) -> super::Result<(Endpoint, Vec<Vec<SocketAddr>>)> {
        let hosts = self.configure(&mut builder).map_err(super::Error::Join)?;
        let is_one_host = hosts.iter().all(|host| *host == hosts[0]);
        let endpoint = if is_one_host { builder.bind("127.0.0.1:0") } else { builder.bind_any() }?;
        let addresses = addresses::offer(endpoint.local_addr(), is_one_host)
            .and_then(|offer| self.exchange.trade("address", &offer))
            .and_then(|words| {
                addresses::choose(
                    &Vec::from_iter(hosts.iter().map(String::as_str)),
                    &words,
                    self.place.rank,
                )
            });
        Ok((endpoint, addresses.map_err(super::Error::Join)?))
    }

    /// Sets the job's key, encryption and transport, and returns the host of each rank.
    fn configure(&mut self, builder: &mut Builder) -> Result<Vec<String>> {
        let secret = if self.place.rank == 0 {
            Key::generate().map_err(|error| error.to_string())?.to_hex()
        } else {
            String::new()
        };
        let words = self.exchange.trade("host", &format!("{}/{secret}", addresses::host_id()))?;
        let (hosts, secrets): (Vec<_>, Vec<_>) =
            words.iter().map(|word| word.split_once('/').unwrap_or((word, ""))).unzip();
        builder.key(secrets[0].parse().map_err(|_| "rank 0 gave no key")?);

        match variable("AMCELL_ENCRYPT").as_deref() {
            None | Some("0" | "false" | "no" | "off") => {}
            Some("1" | "true" | "yes" | "on") => _ = builder.encrypt(true),
            Some(other) => return Err(format!("AMCELL_ENCRYPT is {other:?}; it can be 1 or 0")),
        }
        builder.shared_memory(match variable("AMCELL_TRANSPORT").as_deref() {
            None | Some("auto") => true,
            Some("udp") => false,
            Some(other) => {
                return Err(format!("AMCELL_TRANSPORT is {other:?}; it can be auto or udp"));
            }
        });
        Ok(hosts.into_iter().map(String::from).collect())
    }

    pub fn finish(mut self) -> Result<()> {
        self.exchange.finish()
    }
}
