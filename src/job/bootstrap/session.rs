//! A process's one conversation with its launcher, which lasts for as long as ranks may be looked up.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::detect;
use super::exchange::{Alone, Exchange};
use super::parse::Result;
use crate::unwind::lock;

const MAX_RANKS: usize = 1 << 20;

static LAUNCHED: Mutex<Option<Arc<Mutex<Session>>>> = Mutex::new(None);
static HOLDS: AtomicUsize = AtomicUsize::new(0);

struct Session {
    /// `None` once the launcher has been told that this rank may leave.
    exchange: Option<Box<dyn Exchange>>,
    /// A child of `fork` must not speak for its parent.
    process: u32,
    joins: u32,
    is_in_job: bool,
}

impl Session {
    fn new(exchange: Box<dyn Exchange>) -> Arc<Mutex<Self>> {
        let exchange = Some(exchange);
        let process = std::process::id();
        Arc::new(Mutex::new(Self { exchange, process, joins: 0, is_in_job: false }))
    }

    fn exchange(&mut self) -> Result<&mut dyn Exchange> {
        match &mut self.exchange {
            _ if self.process != std::process::id() => Err("a child of fork is no rank".into()),
            Some(exchange) => Ok(&mut **exchange),
            None => Err("this process has left the job".into()),
        }
    }

    fn finalize(&mut self) {
        if HOLDS.load(SeqCst) == 0 && self.exchange().map(Exchange::finalize).is_ok() {
            self.exchange = None;
        }
    }
}

/// One join's part of the conversation.
#[derive(Clone)]
pub(super) struct Joining {
    pub rank: usize,
    pub size: usize,
    session: Arc<Mutex<Session>>,
    /// What tells its rounds from those of earlier joins.
    suffix: String,
}

impl Joining {
    pub fn begin(deadline: Instant) -> Result<Self> {
        let launched = &mut *lock(&LAUNCHED);
        if launched.is_none()
            && let Some(launcher) = detect::launcher()?
        {
            *launched = Some(Session::new(launcher.open(deadline)?));
            finalize_at_a_good_exit();
        }
        let shared = launched.clone().unwrap_or_else(|| Session::new(Box::<Alone>::default()));
        let session = &mut *lock(&shared);
        if session.exchange.is_none() || std::mem::replace(&mut session.is_in_job, true) {
            return Err("this process has joined it already".into());
        }
        let (rank, size) = session.exchange()?.place();
        if size > MAX_RANKS {
            return Err(format!("it has {size} ranks, and {MAX_RANKS} is the most"));
        }
        session.joins += 1;
        let suffix = if session.joins > 1 { session.joins.to_string() } else { String::new() };
        Ok(Self { rank, size, session: Arc::clone(&shared), suffix })
    }

    pub fn share(&self, round: &str, word: &str, deadline: Instant) -> Result<()> {
        lock(&self.session).exchange()?.share(&format!("{round}{}", self.suffix), word, deadline)
    }

    pub fn get(&self, round: &str, rank: usize, deadline: Instant) -> Result<String> {
        lock(&self.session).exchange()?.get(&format!("{round}{}", self.suffix), rank, deadline)
    }

    pub fn finish(&self, deadline: Instant) -> Result<()> {
        lock(&self.session).exchange()?.finish(deadline)
    }

    pub fn clean_up(&self) {
        _ = lock(&self.session).exchange().map(Exchange::clean_up);
    }
}

/// Runs `talk`, unless there is no launcher or another thread is talking to it, as one can be at an exit.
fn with_launcher(talk: impl FnOnce(&mut Session)) {
    if let Some(session) = LAUNCHED.try_lock().ok().and_then(|launched| launched.clone())
        && let Ok(mut session) = session.try_lock()
    {
        talk(&mut session);
    }
}

pub(in crate::job) fn on_finished() {
    with_launcher(|session| {
        session.is_in_job = false;
        session.finalize();
    });
}

pub(in crate::job) fn excuse() {
    with_launcher(|session| _ = session.exchange().map(Exchange::excuse));
}

/// Keeps the process known to its launcher, past [`finish`](crate::job::Job::finish) and into its exit handlers.
/// Meanwhile it can [join](crate::job::Job::join) again, as a library that is initialised twice must.
///
/// Dropping the last hold tells the launcher that the process may leave. Most launchers end the whole job if
/// a process exits before that.
#[derive(Debug)]
pub struct LauncherHold(());

impl Default for LauncherHold {
    fn default() -> Self {
        HOLDS.fetch_add(1, SeqCst);
        Self(())
    }
}

impl Drop for LauncherHold {
    fn drop(&mut self) {
        HOLDS.fetch_sub(1, SeqCst);
        with_launcher(|session| {
            if !session.is_in_job {
                session.finalize();
            }
        });
    }
}

/// A program may also end well without `finish`.
#[allow(unsafe_code)]
fn finalize_at_a_good_exit() {
    #[cfg(target_env = "gnu")]
    {
        use libc::c_void;
        unsafe extern "C" {
            fn on_exit(handler: extern "C" fn(i32, *mut c_void), data: *mut c_void) -> i32;
        }
        extern "C" fn handler(status: i32, _: *mut c_void) {
            if status == 0 {
                on_finished();
            }
        }
        // SAFETY: this is glibc's signature, and the handler does not unwind.
        unsafe { on_exit(handler, std::ptr::null_mut()) };
    }
    // Only glibc tells an exit handler the status, so elsewhere every exit must pass for a good one.
    #[cfg(not(target_env = "gnu"))]
    {
        extern "C" fn handler() {
            on_finished();
        }
        // SAFETY: the handler does not unwind.
        unsafe { libc::atexit(handler) };
    }
}
