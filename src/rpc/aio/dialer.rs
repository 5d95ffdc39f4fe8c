//! The task of a client: it runs the endpoint, and keeps it connected to one of its servers, or to all.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Waker;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use super::YEARS;
use super::candidate::{Candidate, Setback, State};
use super::driver::Driver;
use super::health::LOOK_INTERVAL;
use super::link::{Alert, Link};
use super::status::ClientState;
use super::target::Target;
use crate::logging::log_now;
use crate::rpc::client::update;
use crate::rpc::{Error, Result};

/// The next address of one name is tried after this long, beside the first, as in RFC 8305.
const HEAD_START: Duration = Duration::from_millis(50);
/// No more connections than this are made at once.
const MAX_DIALS: usize = 32;
/// An error names no more addresses than this.
const MAX_REASONS: usize = 8;
/// How long a client that closes waits for a server that takes nothing.
const CLOSE_GRACE: Duration = Duration::from_secs(1);

/// What calls know of a client's servers.
pub(super) struct Status {
    pub state: ClientState,
    /// Those that calls go to, while it is connected.
    pub links: Vec<Arc<Link>>,
}

/// What a client shares with its task.
pub(super) struct Switchboard {
    pub status: watch::Sender<Status>,
    /// A copy for the program, whose borrows must not hold calls up.
    pub state: watch::Sender<ClientState>,
    pub alert: Arc<Alert>,
    pub is_dropped: AtomicBool,
}

impl Switchboard {
    pub fn new() -> Self {
        Self {
            status: watch::Sender::new(Status {
                state: ClientState::Connecting,
                links: Vec::new(),
            }),
            state: watch::Sender::new(ClientState::Connecting),
            alert: Arc::default(),
            is_dropped: false.into(),
        }
    }

    fn announce(&self, state: ClientState, links: Vec<Arc<Link>>) {
        let firsts = |links: &[Arc<Link>]| Vec::from_iter(links.iter().map(|link| link.first));
        let is_news = {
            let old = self.status.borrow();
            old.state != state || firsts(&old.links) != firsts(&links)
        };
        if is_news {
            self.state.send_replace(state.clone());
            self.status.send_replace(Status { state, links });
        }
    }
}

pub(super) struct Settings {
    pub balances: bool,
    pub connect_timeout: Duration,
    pub resolve_interval: Duration,
}

pub(super) struct Dialer {
    driver: Driver,
    board: Arc<Switchboard>,
    settings: Settings,
    targets: Vec<Target>,
    /// By the address that each reaches. A second connection to one would end the first.
    candidates: BTreeMap<SocketAddr, Candidate>,
    turns: u64,
    /// When it must next look, if nothing alerts it.
    wake_at: Instant,
}

/// How gladly a link is used. Only those of the best standing that there is get calls.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Standing {
    Good,
    Unlisted,
    Unresponsive,
}

fn standing(candidate: &Candidate) -> Option<Standing> {
    Some(match (candidate.usable()?.1, candidate.rank) {
        (false, _) => Standing::Unresponsive,
        (true, None) => Standing::Unlisted,
        (true, Some(_)) => Standing::Good,
    })
}

impl Dialer {
    pub fn new(
        driver: Driver,
        board: Arc<Switchboard>,
        settings: Settings,
        targets: Vec<Target>,
    ) -> Self {
        let candidates = BTreeMap::new();
        let wake_at = Instant::now();
        let mut dialer = Self { driver, board, settings, targets, candidates, turns: 0, wake_at };
        dialer.list_candidates(wake_at);
        dialer
    }

    pub fn run(mut self) -> impl Future<Output = ()> {
        /// Tells waiting calls that the client has stopped, also if the runtime drops this task.
        struct Stop(Arc<Switchboard>);
        impl Drop for Stop {
            fn drop(&mut self) {
                self.0.announce(ClientState::Stopped, Vec::new());
            }
        }
        let stop = Stop(Arc::clone(&self.board));
        async move {
            let outcome = self.stay_connected().await;
            drop(stop);
            for candidate in self.candidates.values_mut().filter(|it| it.is_connecting()) {
                candidate.hang_up(&mut self.driver, Instant::now());
            }
            if let Err(error) = outcome.and(self.driver.close(CLOSE_GRACE).await) {
                log_now!(Warn, "a client has stopped: {error}");
            }
        }
    }

    /// Returns when the client is dropped, or its endpoint breaks.
    async fn stay_connected(&mut self) -> Result<(), Error> {
        while !self.board.is_dropped.load(Ordering::SeqCst) {
            self.tend(Instant::now());
            let alerted = timeout_at(self.wake_at, self.board.alert.0.notified());
            _ = self.driver.run_during(alerted).await?;
        }
        Ok(())
    }

    fn tend(&mut self, now: Instant) {
        let alert = &self.board.alert;
        let waker = Waker::from(Arc::clone(&self.board.alert));
        self.wake_at = now + YEARS;
        for candidate in self.candidates.values_mut() {
            let next = candidate.tend(&mut self.driver, now, self.settings.connect_timeout, alert);
            self.wake_at = next.map_or(self.wake_at, |next| next.min(self.wake_at));
        }
        let changes = self.targets.iter_mut().map(|target| target.take_answer(now, &waker));
        if changes.filter(|&has_changed| has_changed).count() > 0 {
            self.list_candidates(now);
        }
        let is_good = |candidate: &Candidate| standing(candidate) == Some(Standing::Good);
        let has_good = self.candidates.values().any(is_good);
        let lacks_some = self.candidates.values().any(|it| it.rank.is_some() && !is_good(it));
        let is_short = !has_good || self.settings.balances && lacks_some;
        for target in &mut self.targets {
            let next = target.tend(now, is_short, self.settings.resolve_interval, &waker);
            self.wake_at = next.map_or(self.wake_at, |next| next.min(self.wake_at));
        }
        if is_short {
            self.dial(now);
        }
        self.announce();
        self.leave_others(now, is_short);
    }

    fn wake_by(&mut self, time: Instant) {
        self.wake_at = self.wake_at.min(time);
    }

    /// Gives each address that a target lists a candidate, and ranks them.
    fn list_candidates(&mut self, now: Instant) {
        self.candidates.values_mut().for_each(|candidate| candidate.rank = None);
        for (index, target) in self.targets.iter().enumerate() {
            for (place, &address) in target.addresses.iter().enumerate() {
                let candidate = self.candidates.entry(reached_by(address));
                let candidate = candidate.or_insert_with(|| Candidate::new(address, now));
                candidate.rank.get_or_insert((index, place));
            }
        }
    }

    /// Starts connecting to the addresses whose turn it is.
    fn dial(&mut self, now: Instant) {
        let mut idle =
            Vec::from_iter(self.candidates.iter().filter_map(|(&key, it)| match it.state {
                State::Idle(ready_at) => Some((it.last_turn, it.rank?, ready_at, key)),
                _ => None,
            }));
        idle.sort_unstable();
        let connecting = self.candidates.values().filter(|it| it.is_connecting());
        let mut dials = Vec::from_iter(connecting.filter_map(|it| Some((it.since, it.rank?.0))));
        for (_, (target, _), ready_at, key) in idle {
            let free_at =
                if self.settings.balances { Some(now) } else { self.free_at(target, &dials, now) };
            let Some(start_at) = free_at.filter(|_| dials.len() < MAX_DIALS) else { continue };
            if start_at.max(ready_at) > now {
                self.wake_by(start_at.max(ready_at));
                continue;
            }
            let candidate = self.candidates.get_mut(&key).expect("it has just been seen");
            self.turns += 1;
            candidate.last_turn = self.turns;
            candidate.dial(&mut self.driver, self.targets[target].key, now);
            if candidate.is_connecting() {
                dials.push((now, target));
            }
            // The next round finds when this attempt times out, or may be repeated.
            self.board.alert.0.notify_one();
        }
    }

    /// When a client that uses one server may dial an address of `target`. Targets are tried one after the
    /// other, so that is never while one of the `dials` is another's.
    fn free_at(&self, target: usize, dials: &[(Instant, usize)], now: Instant) -> Option<Instant> {
        if dials.iter().any(|&(_, other)| other != target) {
            return None;
        }
        let lookups = self.targets[..target].iter().filter_map(Target::unknown_since);
        let after_lookups = lookups.map(|since| since + self.settings.connect_timeout);
        let after_dials = dials.iter().map(|&(since, _)| since + HEAD_START);
        after_lookups.chain(after_dials).chain([now]).max()
    }

    /// Tells the calls which links to use, or why there is none.
    fn announce(&mut self) {
        let best = self.candidates.values().filter_map(standing).min();
        let of_best = self.candidates.values().filter(|it| standing(it) == best);
        let mut links = Vec::from_iter(of_best.filter_map(|it| Some(Arc::clone(it.usable()?.0))));
        let current = self.board.status.borrow().links.first().map(|link| link.first);
        if !self.settings.balances {
            links.sort_by_key(|link| Some(link.first) != current);
            links.truncate(1);
        }
        if !links.is_empty() {
            let addresses = links.iter().map(|link| link.address).collect();
            return self.board.announce(ClientState::Connected(addresses), links);
        }
        if current.is_some() {
            // What went wrong before the last connection says nothing of the next attempts.
            self.candidates.values_mut().for_each(|candidate| candidate.setback = None);
        }
        self.board.announce(self.verdict().unwrap_or(ClientState::Connecting), links);
    }

    /// Why the client has no server, if every name and address has had its try.
    fn verdict(&self) -> Option<ClientState> {
        let mut setbacks = Vec::new();
        for target in self.targets.iter().filter(|target| target.addresses.is_empty()) {
            setbacks.push((target.name.clone(), target.setback.clone()?));
        }
        let mut listed =
            Vec::from_iter(self.candidates.values().filter_map(|it| Some((it.rank?, it))));
        listed.sort_by_key(|&(rank, _)| rank);
        for ((target, _), candidate) in listed {
            let setback = match candidate.state {
                State::Up(..) => Setback::of(&Error::Draining),
                _ => candidate.setback.clone()?,
            };
            let name = &self.targets[target].name;
            let address = candidate.address.to_string();
            setbacks.push((
                if *name == address { address } else { format!("{name} at {address}") },
                setback,
            ));
        }
        let reasons =
            setbacks.iter().take(MAX_REASONS).map(|(name, it)| format!("{name}: {}", it.reason));
        Some(ClientState::Unavailable {
            reason: Vec::from_iter(reasons).join("; "),
            is_lasting: setbacks.iter().all(|(_, setback)| setback.is_lasting),
        })
    }

    /// Takes calls off the servers that hang, and leaves those that are not wanted once their calls have ended.
    fn leave_others(&mut self, now: Instant, is_short: bool) {
        let in_use = Vec::from_iter(self.board.status.borrow().links.iter().map(|link| link.first));
        let can_move = self.candidates.values().any(|it| matches!(it.usable(), Some((_, true))));
        let mut must_look_again = false;
        for candidate in self.candidates.values_mut() {
            let is_wanted = candidate.rank.is_some() && is_short;
            let is_idle = match &candidate.state {
                State::Idle(_) => continue,
                State::Dialing(_) | State::Greeting(..) => true,
                State::Up(link, _) if in_use.contains(&link.first) => continue,
                State::Up(link, health) => {
                    if health.is_hung && can_move {
                        let Driver { rpc, endpoint, .. } = &mut self.driver;
                        _ = update(rpc.calls, endpoint, |calls, context| {
                            calls.move_from(context, link.first);
                            calls.move_from(context, link.bulk);
                        });
                    }
                    // Its server will close it, or it is kept to see when that answers again.
                    if candidate.rank.is_some() && (health.is_hung || candidate.usable().is_none())
                    {
                        continue;
                    }
                    Arc::strong_count(link) == 1
                }
            };
            if !is_wanted && is_idle {
                candidate.hang_up(&mut self.driver, now);
            }
            must_look_again |= !is_wanted && !is_idle;
        }
        self.candidates.retain(|_, it| it.rank.is_some() || !matches!(it.state, State::Idle(_)));
        if must_look_again {
            self.wake_by(now + LOOK_INTERVAL);
        }
    }
}

/// The address that connecting to `address` reaches. A wildcard stands for this host.
fn reached_by(mut address: SocketAddr) -> SocketAddr {
    address.set_ip(match address.ip().to_canonical() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        other => other,
    });
    address
}
