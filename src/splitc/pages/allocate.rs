//! The collectives that allocate and free shared pages.

use std::fs::File;
use std::io;
use std::marker::PhantomData;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::{Arc, LazyLock, Mutex};

use bytemuck::{Pod, Zeroable, bytes_of_mut, cast_slice_mut};
use corosensei::stack::DefaultStack;

use super::area::Area;
use super::cache::Cache;
use super::cell::SharedPages;
use super::home::{self, Home};
use super::link::{self, Link};
use super::pager::Pager;
use super::view::{self, Level, View};
use crate::job::{self, Combine, Job, Site};
use crate::mapping::Mapping;
use crate::random::rng;
use crate::splitc::Memory;
use crate::splitc::error::{Error, Result};
use crate::splitc::heap::type_tag;
use crate::{Builder, Locator, Waiter};

const DEFAULT_CACHE_BYTES: usize = 1 << 30;
const STACK_BYTES: usize = 1 << 20;
/// A region is whole blocks of this size, and starts at one. No system has larger pages.
const BLOCK_BYTES: usize = 64 << 10;
/// How many addresses are tried for one that every rank has free.
const MAX_TRIES: usize = 16;

/// Tells the ranks of a simulation, which share a process, from those of any other job.
static PROCESS: LazyLock<u64> = LazyLock::new(|| rng().u64(..) ^ u64::from(std::process::id()));

/// Where a rank's home is.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Whereabouts {
    host: u64,
    port: u32,
    count: u32,
    ips: [[u8; 16]; 8],
}

/// Keeps the greater of each word.
struct Greatest;

impl Combine for Greatest {
    fn element_bytes(&self) -> usize {
        size_of::<u64>()
    }

    fn combine(&self, ours: &mut [u8], theirs: &[u8], _: bool) {
        for (ours, theirs) in ours.as_chunks_mut().0.iter_mut().zip(theirs.as_chunks().0) {
            *ours = u64::from_le_bytes(*ours).max(u64::from_le_bytes(*theirs)).to_le_bytes();
        }
    }
}

/// The ranks of one allocation.
struct Meeting<'a, W> {
    job: Job,
    waiter: &'a mut W,
}

impl<W: Waiter> Meeting<'_, W> {
    /// Gives each rank the greatest of each word. So what only one rank fills in reaches all.
    fn share(&mut self, words: &mut [u8]) -> Result<()> {
        let collective = self.job.untyped("an allocation of shared pages", type_tag::<Pager>());
        Ok(collective.all_reduce(self.waiter, words, Greatest)?)
    }

    fn greatest<T: Pod>(&mut self, mut words: T) -> Result<T> {
        self.share(bytes_of_mut(&mut words)).map(|()| words)
    }

    fn is_same(&mut self, word: u64) -> Result<bool> {
        self.greatest([word, !word]).map(|found| found[0] == !found[1])
    }

    fn is_simulated(&mut self) -> Result<bool> {
        Ok(self.job.size() > 1 && self.is_same(*PROCESS)?)
    }

    /// Gives `ours` back, if every rank has one.
    fn if_all<T>(&mut self, ours: Option<T>) -> Result<Option<T>> {
        let is_missing = self.greatest(u64::from(ours.is_none()))? != 0;
        Ok(ours.filter(|_| !is_missing))
    }

    /// Fails at all ranks if `outcome` is an error at any.
    fn agree<T>(&mut self, outcome: Result<T>) -> Result<T> {
        let is_good = self.if_all(outcome.as_ref().ok())?.is_some();
        outcome.and_then(|ours| is_good.then_some(ours).ok_or(Error::CannotAllocate))
    }

    /// Maps each rank's `file` at one address. The first rank proposes them, far from where programs map others.
    fn map(&mut self, file: &File, bytes: usize) -> Result<View> {
        let is_simulated = self.is_simulated()?;
        for _ in 0..MAX_TRIES {
            let wanted = rng().u64(1 << 45..3 << 44) as usize / BLOCK_BYTES * BLOCK_BYTES;
            let first =
                (self.job.rank() == 0).then(|| View::map(file, bytes, wanted).ok()).flatten();
            let start = self.greatest(first.as_ref().map_or(0, |view| view.start as u64))? as usize;
            let view = first.or_else(|| View::map(file, bytes, start).ok());
            let is_placed = |view: &View| {
                is_simulated || view.start == start && start.is_multiple_of(BLOCK_BYTES)
            };
            if let Some(view) = self.if_all(view.filter(is_placed))? {
                return Ok(view);
            }
        }
        Err(Error::CannotAllocate)
    }

    /// Has all ranks map the first one's memory, if they can.
    fn share_outright(&mut self, bytes: usize) -> Result<Option<View>> {
        let job = self.job;
        let endpoint = self.waiter.endpoint();
        let is_near = (0..job.size()).all(|it| it == job.rank() || job.is_neighbour(endpoint, it));
        let is_possible = self.is_simulated()? || is_near;
        if self.if_all(is_possible.then_some(()))?.is_none() {
            return Ok(None);
        }
        let own = (job.rank() == 0).then(|| new_memory(bytes, bytes).ok()).flatten().map(|it| it.0);
        let locator =
            self.greatest(own.as_ref().and_then(|it| Locator::of(it).ok()).unwrap_or_default())?;
        let Some(file) = self.if_all(own.or_else(|| locator.open()))? else { return Ok(None) };
        let view = self.map(&file, bytes)?;
        self.agree(view.protect(0..bytes, Level::Write).map_err(Error::from))?;
        Ok(Some(view))
    }

    /// Binds this rank's two endpoints for pages, and tells all ranks where each home is.
    fn start_pager(&mut self) -> Result<Pager> {
        let rank = self.job.rank();
        let size = self.job.size();
        let site = Site::here();
        let page_bytes = self.greatest(rustix::param::page_size() as u64)? as usize;
        let is_one_host = self.is_same(site.host())?;
        let [mut server, mut client] = [(); 2].map(|()| self.waiter.endpoint().sibling());
        let bind = |builder: &mut Builder| {
            builder.allow_more_peers(size as u32).outlast_stops().trust_neighbours();
            if is_one_host { builder.bind("127.0.0.1:0") } else { builder.bind_any() }
        };
        let table = Arc::default();
        let mut homes = vec![Whereabouts::zeroed(); size];
        let mut start = || -> Result<_> {
            let lender = home::install(server.accept_connections(true), &table, size);
            let inbox = link::install(&mut client);
            let server = bind(&mut server)?;
            let client = bind(&mut client)?;
            let ours = &mut homes[rank];
            ours.host = site.host();
            ours.port = server.local_addr().port().into();
            let ips = if is_one_host { Vec::new() } else { site.offer(server.local_addr())? };
            for (place, ip) in ours.ips.iter_mut().zip(ips) {
                *place = match ip {
                    IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
                    IpAddr::V6(ip) => ip.octets(),
                };
                ours.count += 1;
            }
            Ok((
                client,
                inbox,
                Home::start(server, lender)?,
                DefaultStack::new(STACK_BYTES)?,
                cache_bytes()?,
            ))
        };
        let started = start();
        let (client, inbox, home, stack, cache_bytes) = self.agree(started)?;
        self.share(cast_slice_mut(&mut homes))?;
        let look_up = Box::new(move |rank: usize| {
            let Whereabouts { host, port, count, ips } = homes[rank];
            let ips = ips.iter().take(count as usize).map(|&ip| Ipv6Addr::from(ip).to_canonical());
            site.addresses(host, port as u16, &Vec::from_iter(ips))
        });
        let cache = Cache::new(
            Arc::clone(&table),
            Link::new(client, inbox, rank, look_up),
            page_bytes,
            cache_bytes,
        );
        Ok(Pager { cache: Mutex::new((cache, stack)), table, page_bytes, _home: home })
    }

    fn page(&mut self, pager: &Arc<Pager>, bytes: usize) -> Result<Arc<View>> {
        let place = [self.job.rank(), self.job.size()];
        let memory = self.agree(new_memory(bytes, bytes / place[1]))?;
        let view = Arc::new(self.map(&memory.0, bytes)?);
        let inserted = pager.insert(Area::new(Arc::clone(&view), memory, pager.page_bytes, place));
        let agreed = self.agree(inserted.ok_or(Error::CannotAllocate));
        agreed.inspect_err(|_| pager.remove(view.start..view.start + bytes))?;
        Ok(view)
    }
}

/// Makes a file of so many `bytes`, of which this host is to hold its `share`.
fn new_memory(bytes: usize, share: usize) -> Result<(File, Mapping)> {
    // Such a file can be made in any size, and one that is too large would get the process killed when it is used.
    std::hint::black_box(bytemuck::try_zeroed_slice_box::<u8>(share))
        .map_err(|()| Error::CannotAllocate)?;
    let explain = |error: io::Error| {
        io::Error::new(error.kind(), format!("cannot make shared pages: {error}"))
    };
    let (file, alias) = Mapping::create(bytes / 8).map_err(explain)?;
    view::withhold(alias.words().as_ptr().expose_provenance(), bytes)?;
    Ok((file.into(), alias))
}

fn cache_bytes() -> Result<usize> {
    let text = std::env::var_os("AMCELL_PAGE_CACHE_MIB").unwrap_or_default();
    match text.to_string_lossy().trim() {
        "" => Ok(DEFAULT_CACHE_BYTES),
        text => text
            .parse()
            .ok()
            .filter(|&it: &usize| it > 0)
            .map(|it| it.saturating_mul(1 << 20))
            .ok_or_else(|| {
                Error::InvalidArgument(format!(
                    "AMCELL_PAGE_CACHE_MIB is {text:?}, not a whole number from 1 up"
                ))
            }),
    }
}

/// Shared pages, on Linux. Allocating and freeing are collectives of the whole job, and fail at all ranks or none.
impl Memory {
    /// Allocates `length` zeroed elements that every rank reads and writes directly. Unless all ranks share
    /// memory, each is the home of an equal part, in the order of their ranks.
    ///
    /// A rank that needs a page of one that is lost says so on stderr, and exits with status 1.
    ///
    /// # Errors
    /// [`Error::CannotAllocate`], [`Error::UnsuitableElement`], and [`Error::Job`] if ranks differ in their
    /// lengths or types. A rank that cannot do its part gets the cause.
    pub fn allocate_shared<T: Pod>(
        self,
        waiter: &mut impl Waiter,
        length: usize,
    ) -> Result<SharedPages<T>> {
        let mut meeting = Meeting { job: self.job(waiter.endpoint())?, waiter };
        if !(meeting.is_same(length as u64)? && meeting.is_same(type_tag::<T>().into())?) {
            return Err(
                job::Error::Mismatch("they allocate different types or lengths".into()).into()
            );
        } else if size_of::<T>() == 0 || align_of::<T>() > align_of::<u128>() {
            return Err(Error::UnsuitableElement);
        }
        let bytes =
            length.max(1).checked_mul(size_of::<T>()).filter(|&it| it < isize::MAX as usize / 2);
        let bytes = bytes.ok_or(Error::CannotAllocate)?.next_multiple_of(BLOCK_BYTES);
        let (view, pager) = match meeting.share_outright(bytes)? {
            Some(view) => (Arc::new(view), None),
            None => {
                let pager = match meeting.waiter.endpoint()[self.key].pager.clone() {
                    Some(pager) => pager,
                    None => Arc::new(meeting.start_pager()?),
                };
                meeting.waiter.endpoint()[self.key].pager = Some(Arc::clone(&pager));
                (meeting.page(&pager, bytes)?, Some(pager))
            }
        };
        let number = &mut waiter.endpoint()[self.key].shared_allocations;
        *number += 1;
        Ok(SharedPages { view, pager, number: *number, length, element: PhantomData })
    }

    /// Frees shared pages once every rank has called this. Pages that are only dropped may keep their memory for
    /// as long as the endpoint, as other ranks may need them.
    ///
    /// # Errors
    /// [`Error::Job`] if ranks free different pages, or the collective fails.
    pub fn free_shared<T>(self, waiter: &mut impl Waiter, pages: SharedPages<T>) -> Result<()> {
        let mut meeting = Meeting { job: self.job(waiter.endpoint())?, waiter };
        // Another thread's release must not bring changes to a home that has freed them.
        self.release_pages(meeting.waiter.endpoint());
        if !meeting.is_same(pages.number)? {
            return Err(job::Error::Mismatch("they free different shared pages".into()).into());
        }
        if let Some(pager) = pages.pager {
            pager.remove(pages.view.start..pages.view.start + pages.view.bytes);
        }
        Ok(())
    }
}
