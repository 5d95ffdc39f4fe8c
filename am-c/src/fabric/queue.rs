//! Completion queues.

use std::collections::VecDeque;
use std::ffi::{CString, c_char, c_int};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, RwLock};
use std::time::{Duration, Instant};

use amcell::SharedEndpoint;

use super::abi::{EAVAIL, Handle, Result, broken, guard};
use crate::lock::lock;

/// With this many unread, no operation starts.
const MAX_ENTRIES: usize = 1 << 20;
/// Open MPI's blocking send spins on the queue even where its receiver needs the core.
const IDLE_READS_PER_YIELD: u32 = 128;
/// How long a read that may wait polls before it leaves that to the endpoints' threads.
const SPIN_TIME: Duration = Duration::from_micros(300);

/// It starts as `struct fi_cq_err_entry` does, and so as every format of entry.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Entry {
    pub context: usize,
    pub flags: u64,
    pub length: usize,
    pub buffer: usize,
    pub data: u64,
    pub tag: u64,
    pub overflow: usize,
    pub error: c_int,
    /// The place of its text in [`REASONS`], from 1 up.
    pub reason: c_int,
}

/// An error's code and reason.
#[derive(Clone, Copy)]
pub struct Fault(pub c_int, c_int);

/// The texts of errors. They name no peer, so there are few.
static REASONS: Mutex<Vec<CString>> = Mutex::new(Vec::new());

impl Fault {
    #[cold]
    pub fn new(code: c_int, why: impl ToString) -> Self {
        let why = CString::new(why.to_string()).unwrap_or_default();
        let mut known = lock(&REASONS);
        let place = known.iter().position(|reason| *reason == why).unwrap_or_else(|| {
            known.push(why);
            known.len() - 1
        });
        Self(code, place as c_int + 1)
    }
}

impl Entry {
    pub fn failed(self, Fault(error, reason): Fault) -> Self {
        Self { error, reason, length: 0, overflow: 0, ..self }
    }
}

#[derive(Default)]
pub struct Queue {
    state: Mutex<State>,
    on_entry: Condvar,
    is_full: AtomicBool,
    /// Those that a read polls.
    endpoints: RwLock<Vec<Arc<SharedEndpoint>>>,
}

#[derive(Default)]
struct State {
    entries: VecDeque<Entry>,
    /// How many reads in a row have found nothing.
    idle_reads: u32,
    sleepers: usize,
    /// How many signals there have been, and whether the last is still to end a wait.
    signals: u64,
    is_signalled: bool,
}

impl Queue {
    pub fn bind(&self, endpoint: &Arc<SharedEndpoint>) {
        self.unbind(endpoint);
        self.endpoints.write().unwrap_or_else(PoisonError::into_inner).push(Arc::clone(endpoint));
    }

    pub fn unbind(&self, endpoint: &Arc<SharedEndpoint>) {
        let mut endpoints = self.endpoints.write().unwrap_or_else(PoisonError::into_inner);
        endpoints.retain(|known| !Arc::ptr_eq(known, endpoint));
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.is_full.load(Relaxed)
    }

    #[inline]
    pub fn push(&self, entry: Entry) {
        let mut state = lock(&self.state);
        state.entries.push_back(entry);
        self.is_full.store(state.entries.len() >= MAX_ENTRIES, Relaxed);
        if state.sleepers > 0 {
            self.on_entry.notify_all();
        }
    }

    /// Polls the endpoints, unless there are entries.
    ///
    /// MPI reads until it finds nothing, so the first read after a success does not poll either. That would
    /// send a receipt by itself, just before the message that could have carried it.
    #[inline]
    fn refill(&self) -> Result<MutexGuard<'_, State>> {
        let mut state = lock(&self.state);
        if !state.entries.is_empty() {
            return Ok(state);
        }
        state.idle_reads = state.idle_reads.wrapping_add(1);
        let idle_reads = state.idle_reads;
        if idle_reads == 1 {
            return Ok(state);
        }
        drop(state);
        if idle_reads.is_multiple_of(IDLE_READS_PER_YIELD) {
            std::thread::yield_now();
        }
        for endpoint in &*self.endpoints.read().unwrap_or_else(PoisonError::into_inner) {
            endpoint.lock().and_then(|mut endpoint| endpoint.poll()).map_err(broken)?;
        }
        Ok(lock(&self.state))
    }

    /// Passes up to `count` entries to `give`, and stops at an error.
    #[inline]
    fn read(&self, count: usize, mut give: impl FnMut(usize, &Entry)) -> Result<usize> {
        let mut state = self.refill()?;
        let ready = state.entries.iter().take(count).take_while(|entry| entry.error == 0).count();
        match state.entries.front() {
            None => return Err(libc::EAGAIN),
            Some(first) if first.error != 0 => return Err(EAVAIL),
            Some(_) => state.idle_reads = 0,
        }
        state.entries.drain(..ready).enumerate().for_each(|(index, entry)| give(index, &entry));
        self.is_full.store(state.entries.len() >= MAX_ENTRIES, Relaxed);
        Ok(ready)
    }

    /// Waits for an entry, and returns false if a signal or the `timeout` comes first.
    fn wait(&self, since: Instant, timeout: Duration) -> Result<bool> {
        let mut state = self.refill()?;
        let signals = state.signals;
        while state.entries.is_empty() {
            let waited = since.elapsed();
            if std::mem::take(&mut state.is_signalled)
                || state.signals != signals
                || waited >= timeout
            {
                return Ok(false);
            } else if waited < SPIN_TIME {
                drop(state);
                state = self.refill()?;
            } else {
                state.sleepers += 1;
                let woken = self.on_entry.wait_timeout(state, timeout - waited);
                (state, _) = woken.unwrap_or_else(PoisonError::into_inner);
                state.sleepers -= 1;
            }
        }
        Ok(true)
    }
}

#[unsafe(no_mangle)]
extern "C" fn amcell_fabric_open_queue() -> Handle<Queue> {
    Box::default()
}

#[unsafe(no_mangle)]
extern "C" fn amcell_fabric_close_queue(_: Handle<Queue>) {}

/// Reads up to `count` entries of `size` bytes each. It waits for so many `milliseconds`, or without end
/// if that is negative.
#[unsafe(no_mangle)]
extern "C" fn amcell_fabric_read(
    queue: &Arc<Queue>,
    entries: *mut u8,
    size: usize,
    count: usize,
    milliseconds: c_int,
) -> isize {
    let give = |index: usize, entry: &Entry| {
        // SAFETY: the caller has room for `count`, and no format is longer than an `Entry`.
        unsafe { entries.add(index * size).copy_from(std::ptr::from_ref(entry).cast(), size) }
    };
    guard(|| {
        let timeout = u64::try_from(milliseconds).map_or(Duration::MAX, Duration::from_millis);
        let mut since = None;
        loop {
            match queue.read(count, give) {
                Err(libc::EAGAIN)
                    if milliseconds != 0
                        && queue.wait(*since.get_or_insert_with(Instant::now), timeout)? => {}
                outcome => return outcome,
            }
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn amcell_fabric_read_error(queue: &Arc<Queue>, entry: &mut Entry) -> isize {
    guard(|| {
        let mut state = lock(&queue.state);
        *entry = state.entries.front().copied().filter(|it| it.error != 0).ok_or(libc::EAGAIN)?;
        state.entries.pop_front();
        queue.is_full.store(state.entries.len() >= MAX_ENTRIES, Relaxed);
        Ok(1)
    })
}

#[unsafe(no_mangle)]
extern "C" fn amcell_fabric_signal(queue: &Arc<Queue>) {
    let mut state = lock(&queue.state);
    state.signals += 1;
    state.is_signalled = true;
    queue.on_entry.notify_all();
}

/// The text stays for as long as the process.
#[unsafe(no_mangle)]
extern "C" fn amcell_fabric_reason(reason: c_int) -> *const c_char {
    let known = lock(&REASONS);
    let text = known.get((reason as usize).wrapping_sub(1));
    text.map_or(c"the error's code says all".as_ptr(), |text| text.as_ptr())
}
