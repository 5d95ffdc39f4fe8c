//! A cache's requests to the homes, each of which it waits for.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io;
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::area::Area;
use super::wire::{ASK, CHANGES, FETCH, Fetch, MAX_FETCH_BYTES, MAX_STALE, PAGES, STALE};
use crate::{Args, Builder, Endpoint, Error, Peer, RequestId, State};

/// A home answers even while its rank computes, so a longer wait is worth a word. The job's own hang reports cannot
/// see this wait.
const PATIENCE: Duration = Duration::from_secs(10);

/// Says why, and ends the process, which ends the job. A load or a store has no other way to fail.
#[cold]
pub(super) fn end_job(why: impl Display) -> ! {
    say(why);
    // SAFETY: it has no precondition. Exit handlers could touch the pages.
    unsafe { libc::_exit(1) }
}

/// A thread that waits in a fault may have the lock on Rust's stderr, so this does without.
fn say(what: impl Display) {
    let line = format!("amcell: shared pages: {what}\n");
    // SAFETY: the line has so many bytes.
    unsafe { libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len()) };
}

pub(super) fn or_end_job<T>(outcome: Result<T, impl Display>) -> T {
    outcome.unwrap_or_else(|error| end_job(error))
}

/// Gives the addresses of a rank's home.
pub(super) type LookUp = Box<dyn Fn(usize) -> io::Result<Vec<SocketAddr>> + Send>;

/// Where the replies go.
#[derive(Default)]
pub(super) struct Inbox {
    /// The area that is being fetched for, and the length in bytes of each run that is awaited, by its first page.
    area: Option<Arc<Area>>,
    awaited: BTreeMap<usize, usize>,
    stale: Vec<usize>,
    /// The homes that have more stale pages to tell of.
    unfinished: Vec<Peer>,
}

pub(super) fn install(builder: &mut Builder) -> State<Inbox> {
    let key = builder.state(Inbox::default());
    builder.on_reply_with(PAGES, key, |inbox, _, reply| {
        let Some((first, bytes)) = reply.split_first_chunk() else { return };
        let first = u64::from_le_bytes(*first) as usize;
        if let Some(area) = &inbox.area
            && inbox.awaited.get(&first) == Some(&bytes.len())
        {
            or_end_job(area.store(first, bytes).map_err(|it| format!("cannot keep a copy: {it}")));
            inbox.awaited.remove(&first);
        }
    });
    builder.on_reply_with(STALE, key, |inbox, reply, pages| {
        inbox.stale.extend(pages.iter().map(|&page| page as usize));
        inbox.unfinished.extend((pages.len() >= MAX_STALE).then_some(reply.peer()));
    });
    // A wait notices that the home has gone.
    builder.on_returned(|context, returned| context.disconnect(returned.peer()));
    key
}

pub(super) struct Link {
    endpoint: Endpoint,
    inbox: State<Inbox>,
    rank: u64,
    look_up: LookUp,
    /// The homes that have been called, by rank.
    homes: BTreeMap<usize, Peer>,
    /// Those that have had requests since the last wait.
    busy: Vec<usize>,
}

impl Link {
    pub fn new(endpoint: Endpoint, inbox: State<Inbox>, rank: usize, look_up: LookUp) -> Self {
        Self {
            endpoint,
            inbox,
            rank: rank as u64,
            look_up,
            homes: BTreeMap::new(),
            busy: Vec::new(),
        }
    }

    fn lose(&self, home: usize, why: impl Display) -> ! {
        end_job(format_args!("rank {} needs those of rank {home}, which is lost: {why}", self.rank))
    }

    fn send<A: Args + ?Sized>(&mut self, home: usize, id: RequestId<A>, args: A::Value<'_>) {
        if !self.homes.contains_key(&home) {
            let addresses = (self.look_up)(home).unwrap_or_else(|error| self.lose(home, error));
            let peer = self.endpoint.start_connect(&addresses[..]);
            self.homes.insert(home, peer.unwrap_or_else(|error| self.lose(home, error)));
        }
        if self.busy.last() != Some(&home) {
            self.busy.push(home);
        }
        let peer = self.homes[&home];
        // The batch would wait for room too, but without a word.
        let has_room = if self.endpoint.has_room(peer) { Ok(()) } else { self.wait_for(home) };
        let sent = has_room.and_then(|()| self.endpoint.batch(peer, id, args));
        sent.unwrap_or_else(|error| self.lose(home, error));
    }

    /// Waits until all that has been sent has been handled.
    pub fn wait(&mut self) {
        while let Some(home) = self.busy.pop() {
            self.wait_for(home).unwrap_or_else(|error| self.lose(home, error));
        }
    }

    fn wait_for(&mut self, home: usize) -> crate::Result<()> {
        let peer = self.homes[&home];
        match self.endpoint.wait().on(peer).timeout(PATIENCE).until_handled() {
            Err(Error::TimedOut) => {
                let rank = self.rank;
                say(format_args!(
                    "rank {rank} has waited {PATIENCE:?} for rank {home}, and goes on; is that stopped, or does a firewall drop UDP?"
                ));
                self.endpoint.wait_handled(peer)
            }
            outcome => outcome,
        }
    }

    /// Fetches `runs` of pages, each of which has `page_bytes`, into their `area`.
    pub fn fetch(&mut self, area: &Arc<Area>, runs: &[Range<usize>], page_bytes: usize) {
        self.endpoint[self.inbox].area = Some(Arc::clone(area));
        for Range { start, end } in runs.iter().cloned() {
            let mut first = start;
            while first < end {
                let home = area.home_of(first);
                let most = (MAX_FETCH_BYTES / page_bytes).max(1);
                let count =
                    (first..end).take(most).take_while(|&it| area.home_of(it) == home).count();
                self.endpoint[self.inbox].awaited.insert(first, count * page_bytes);
                self.send(
                    home,
                    FETCH,
                    Fetch { rank: self.rank, first: first as u64, count: count as u64 },
                );
                first += count;
            }
        }
        self.wait();
        let inbox = &mut self.endpoint[self.inbox];
        inbox.area = None;
        if let Some(&page) = inbox.awaited.keys().next() {
            self.lose(area.home_of(page), "it has sent other pages than were asked for");
        }
    }

    /// The start of a message of diffs.
    pub fn start_changes(&self) -> Vec<u8> {
        self.rank.to_le_bytes().into()
    }

    /// Sends the diffs in `message`, if it has any, and takes them out of it.
    pub fn send_changes(&mut self, home: usize, message: &mut Vec<u8>) {
        if message.len() > size_of::<u64>() {
            self.send(home, CHANGES, &message[..]);
            message.truncate(size_of::<u64>());
        }
    }

    /// Asks the homes which copies are stale. Returns those, and the ranks of the homes that cannot say. A rank
    /// may leave after its last barrier, so that is no error until one of its pages is needed.
    pub fn ask(&mut self) -> (Vec<usize>, Vec<usize>) {
        let mut asked = Vec::from_iter(self.homes.keys().copied());
        while !asked.is_empty() {
            for home in &asked {
                _ = self.endpoint.batch(self.homes[home], ASK, self.rank);
            }
            for &home in &asked {
                if let Err(error @ Error::Io(_)) = self.wait_for(home) {
                    end_job(error);
                }
            }
            let unfinished = std::mem::take(&mut self.endpoint[self.inbox].unfinished);
            asked.retain(|home| unfinished.contains(&self.homes[home]));
        }
        let lost = self.homes.iter().filter(|(_, peer)| self.endpoint.check_peer(**peer).is_err());
        let lost = lost.map(|(&rank, _)| rank).collect();
        (std::mem::take(&mut self.endpoint[self.inbox].stale), lost)
    }
}
