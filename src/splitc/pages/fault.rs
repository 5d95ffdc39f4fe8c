//! The handler of SIGSEGV, which serves the faults in shared pages and passes all others on.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};

use crate::fork::forks;
use crate::unwind::lock;

type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

/// Each install uses the next of these, which has an action of its own to pass true faults on to. So a handler of
/// the program's that calls or restores the one before it gets to the right one.
const ENTRIES: [Handler; 8] = [
    enter::<0>, enter::<1>, enter::<2>, enter::<3>, enter::<4>, enter::<5>, enter::<6>, enter::<7>,
];
const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
}

#[derive(Clone, Copy)]
pub(super) struct Fault {
    pub thread: usize,
    pub address: usize,
    /// Whether the CPU has said that it is a write. Not every one does.
    pub is_write: bool,
}

pub(super) trait Server: Send + Sync {
    /// Returns false if the fault is a true one.
    fn serve(&self, fault: Fault) -> bool;
}

/// The end and the server of a range of addresses.
type Watch = (usize, Weak<dyn Server>);

/// By their starts.
static WATCHED: Mutex<BTreeMap<usize, Watch>> = Mutex::new(BTreeMap::new());
/// For each entry, the action that it has replaced and the count of forks then. Those are never freed, as a
/// handler may be reading them.
static PREVIOUS: [AtomicPtr<(libc::sigaction, u64)>; ENTRIES.len()] =
    [const { AtomicPtr::new(null_mut()) }; _];
static INSTALLS: AtomicUsize = AtomicUsize::new(0);

pub(super) fn watch(bytes: Range<usize>, server: Weak<dyn Server>) {
    let mut watched = lock(&WATCHED);
    watched.retain(|_, (_, server)| server.strong_count() > 0);
    watched.insert(bytes.start, (bytes.end, server));
    drop(watched);
    install();
}

pub(super) fn unwatch(start: usize) {
    lock(&WATCHED).remove(&start);
}

/// Puts the handler first, unless it is already. The program may have installed one of its own since.
pub(super) fn install() {
    let _alone = lock(&WATCHED);
    // SAFETY: all zeros is a valid `sigaction`, and the handler has the signature that `SA_SIGINFO` asks for.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGSEGV, null(), &mut action);
        if ENTRIES.iter().any(|&entry| action.sa_sigaction == entry as usize) {
            return;
        }
        let entry = INSTALLS.fetch_add(1, SeqCst) % ENTRIES.len();
        PREVIOUS[entry].store(Box::into_raw(Box::new((action, forks()))), SeqCst);
        action.sa_sigaction = ENTRIES[entry] as usize;
        // The program's handler may need its own stack, for an overflow. No other signal may come while a fault
        // is served on a third, as the kernel would put it on top of this one.
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_RESTART;
        libc::sigfillset(&mut action.sa_mask);
        libc::sigaction(libc::SIGSEGV, &action, null_mut());
    }
}

fn server_of(address: usize) -> Option<Arc<dyn Server>> {
    let watched = lock(&WATCHED);
    let (_, (end, server)) = watched.range(..=address).next_back()?;
    if address < *end { server.upgrade() } else { None }
}

fn is_write(context: &libc::ucontext_t) -> bool {
    #[cfg(target_arch = "x86_64")]
    return context.uc_mcontext.gregs[libc::REG_ERR as usize] & 2 != 0;
    #[cfg(not(target_arch = "x86_64"))]
    {
        _ = context;
        false
    }
}

extern "C" fn enter<const ENTRY: usize>(
    signal: c_int,
    info: *mut libc::siginfo_t,
    context: *mut c_void,
) {
    on_signal(ENTRY, signal, info, context);
}

fn on_signal(entry: usize, signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel, or a handler that passes the signal on, gives a valid `info` and `context` or none.
    // `PREVIOUS` is set before this is installed.
    unsafe {
        let &(previous, generation) = &*PREVIOUS[entry].load(SeqCst);
        // A load or a store changes no `errno`, and is no point at which a thread is cancelled.
        let errno = *libc::__errno_location();
        let mut cancel_state = 0;
        pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut cancel_state);
        // A child of `fork` has no shared pages, and may have their locks from a thread that it lacks.
        let fault = info.as_ref().filter(|info| info.si_code > 0 && generation == forks());
        let is_served = fault.is_some_and(|info| {
            let address = info.si_addr().addr();
            let thread = libc::pthread_self() as usize;
            let is_write = context.cast::<libc::ucontext_t>().as_ref().is_some_and(is_write);
            server_of(address).is_some_and(|it| it.serve(Fault { thread, address, is_write }))
        });
        pthread_setcancelstate(cancel_state, &mut 0);
        *libc::__errno_location() = errno;
        if !is_served {
            pass_on(previous, signal, info, context);
        }
    }
}

/// Does what the kernel would have done with the `previous` action.
///
/// # Safety
/// The other arguments must be those of a handler.
unsafe fn pass_on(
    previous: libc::sigaction,
    signal: c_int,
    info: *mut libc::siginfo_t,
    context: *mut c_void,
) {
    // SAFETY: the caller has promised that, and the program's handler has the signature that its flags say.
    unsafe {
        let is_sent = info.as_ref().is_none_or(|info| info.si_code <= 0);
        // After many installs, handlers that call each other can form a circle. The kernel leaves this field 0.
        let passes = info.as_mut().map_or(0, |info| {
            info.si_errno += 1;
            info.si_errno as usize
        });
        let handler = if passes > ENTRIES.len() { libc::SIG_DFL } else { previous.sa_sigaction };
        if handler == libc::SIG_IGN && is_sent {
            return;
        }
        let has_handler = handler != libc::SIG_DFL && handler != libc::SIG_IGN;
        if !has_handler || previous.sa_flags & libc::SA_RESETHAND != 0 {
            libc::signal(signal, libc::SIG_DFL);
        }
        if !has_handler {
            // A fault comes again by itself when this returns.
            if is_sent {
                libc::raise(signal);
            }
            return;
        }
        if let Some(context) = context.cast::<libc::ucontext_t>().as_ref() {
            let mut mask = context.uc_sigmask;
            if previous.sa_flags & libc::SA_NODEFER == 0 {
                libc::sigaddset(&mut mask, signal);
            }
            for other in
                (1..=libc::SIGRTMAX()).filter(|&it| libc::sigismember(&previous.sa_mask, it) == 1)
            {
                libc::sigaddset(&mut mask, other);
            }
            libc::pthread_sigmask(libc::SIG_SETMASK, &mask, null_mut());
        }
        if previous.sa_flags & libc::SA_SIGINFO == 0 {
            std::mem::transmute::<usize, extern "C" fn(c_int)>(handler)(signal);
        } else {
            std::mem::transmute::<usize, Handler>(handler)(signal, info, context);
        }
    }
}
