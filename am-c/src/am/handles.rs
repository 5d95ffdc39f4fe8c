//! The numbers by which C knows endpoints and peers. None is used twice, so a stale one is noticed.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use amcell::job::Job;
use amcell::{Builder, Endpoint, Peer, State};

use super::error::{Code, Result};
use super::handlers;

/// What is behind an endpoint's handle.
pub struct Entry {
    /// This is spent once there is an endpoint.
    pub builder: Builder,
    pub endpoint: Option<Endpoint>,
    pub job: Option<Job>,
    pub books: State<Books>,
    is_destroyed: bool,
}

static ENTRIES: RwLock<BTreeMap<u64, Arc<Mutex<Entry>>>> = RwLock::new(BTreeMap::new());
static SERIAL: AtomicU64 = AtomicU64::new(1);

thread_local! {
    /// The entry that this thread has used last, which spares it the table's lock.
    static LATEST: Cell<Option<(u64, Arc<Mutex<Entry>>)>> = const { Cell::new(None) };
}

pub fn create() -> u64 {
    let handle = SERIAL.fetch_add(1, Ordering::Relaxed);
    let mut builder = Endpoint::builder();
    let books = builder.state(Books::default());
    let entry = Arc::new(Mutex::new(Entry {
        builder,
        endpoint: None,
        job: None,
        books,
        is_destroyed: false,
    }));
    ENTRIES.write().unwrap_or_else(PoisonError::into_inner).insert(handle, entry);
    handle
}

/// Lends `body` what is behind `handle`.
#[inline]
pub fn with<T>(handle: u64, body: impl FnOnce(&mut Entry) -> Result<T>) -> Result<T> {
    if handlers::is_running() {
        return Err(
            Code::Misuse.because("a handler can only reply, and send requests on its own endpoint")
        );
    }
    let gone = || Code::Stale.because("there is no such endpoint, or it has been destroyed");
    let latest = LATEST.try_with(Cell::take).ok().flatten().filter(|(known, _)| *known == handle);
    let look_up = || ENTRIES.read().unwrap_or_else(PoisonError::into_inner).get(&handle).cloned();
    let entry = latest.map(|(_, entry)| entry).or_else(look_up).ok_or_else(gone)?;
    let outcome = match entry.try_lock() {
        Ok(entry) if entry.is_destroyed => return Err(gone()),
        Ok(mut entry) => body(&mut entry),
        Err(_) => Err(Code::Misuse.because("another thread is using the endpoint")),
    };
    // A thread that is ending may have lost its variables.
    let _ = LATEST.try_with(|it| it.set(Some((handle, entry))));
    outcome
}

impl Entry {
    /// Makes its `handle` stale, and returns the endpoint if it had one.
    pub fn destroy(&mut self, handle: u64) -> Option<Endpoint> {
        ENTRIES.write().unwrap_or_else(PoisonError::into_inner).remove(&handle);
        self.is_destroyed = true;
        self.endpoint.take()
    }

    pub fn unbound(&mut self) -> Result<&mut Builder> {
        match self.endpoint {
            None => Ok(&mut self.builder),
            Some(_) => {
                Err(Code::Misuse
                    .because("this must come before the endpoint is bound, or joins a job"))
            }
        }
    }

    #[inline]
    pub fn bound(&mut self) -> Result<&mut Endpoint> {
        self.endpoint
            .as_mut()
            .ok_or_else(|| Code::Misuse.because("the endpoint must first be bound, or join a job"))
    }

    /// The endpoint, and the peer that `handle` stands for there.
    #[inline]
    pub fn peer(&mut self, handle: u64) -> Result<(&mut Endpoint, Peer)> {
        let books = self.books;
        let endpoint = self.bound()?;
        let peer = endpoint[books].peer(handle)?;
        Ok((endpoint, peer))
    }

    pub fn joined(&mut self) -> Result<(&mut Endpoint, Job)> {
        let job = self.job.ok_or_else(|| Code::Misuse.because("the endpoint has joined no job"))?;
        Ok((self.bound()?, job))
    }
}

/// What this library keeps in an endpoint's state.
#[derive(Default)]
pub struct Books {
    /// By [`Peer::index`], each with its handle. A handle is that index in the low 24 bits, and a serial
    /// number above them.
    peers: Vec<Option<(Peer, u64)>>,
    /// How many of the program's handlers have run.
    pub handled: u64,
}

impl Books {
    #[inline]
    pub fn handle_of(&mut self, peer: Peer) -> u64 {
        let index = peer.index();
        self.peers.resize(self.peers.len().max(index + 1), None);
        self.peers[index].take_if(|(known, _)| *known != peer);
        let new = || (peer, SERIAL.fetch_add(1, Ordering::Relaxed) << 24 | index as u64);
        self.peers[index].get_or_insert_with(new).1
    }

    #[inline]
    pub fn peer(&self, handle: u64) -> Result<Peer> {
        match self.peers.get(handle as usize & 0xFF_FFFF) {
            Some(&Some((peer, known))) if known == handle => Ok(peer),
            _ => Err(Code::Stale.because("the peer is another endpoint's, or is long gone")),
        }
    }
}
