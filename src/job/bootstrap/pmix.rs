//! PMIx, through the system's library. The types are those of the standard's ABI, version 1.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr::{null, null_mut};
use std::sync::mpsc;
use std::time::Instant;

use libloading::Library;

use super::claim::claim_rank;
use super::environment::{number, variable};
use super::exchange::{Exchange, LATE};
use super::parse::Result;

const LIBRARY: &str = if cfg!(target_os = "macos") { "libpmix.2.dylib" } else { "libpmix.so.2" };
const ANY_RANK: u32 = u32::MAX - 1;
const GLOBAL_SCOPE: u8 = 3;
// The kinds of value.
const BOOL: u16 = 1;
const STRING: u16 = 3;
const UINT32: u16 = 14;

#[derive(Clone, Copy)]
#[repr(C)]
struct Process {
    namespace: [u8; 256],
    rank: u32,
}

#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    flag: bool,
    text: *mut c_char,
    number: u32,
    /// The room of the largest kinds.
    _words: [usize; 3],
}

#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

#[derive(Clone, Copy)]
struct Functions {
    init: unsafe extern "C" fn(*mut Process, *const Info, usize) -> c_int,
    put: unsafe extern "C" fn(u8, *const c_char, *mut Value) -> c_int,
    commit: unsafe extern "C" fn() -> c_int,
    fence: unsafe extern "C" fn(*const Process, usize, *const Info, usize) -> c_int,
    get: unsafe extern "C" fn(
        *const Process,
        *const c_char,
        *const Info,
        usize,
        *mut *mut Value,
    ) -> c_int,
    finalize: unsafe extern "C" fn(*const Info, usize) -> c_int,
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
}

impl Functions {
    /// Loads the library for the life of the process, as it has a thread.
    fn load() -> std::result::Result<Self, libloading::Error> {
        // SAFETY: the standard fixes these signatures.
        unsafe {
            let library = Box::leak(Box::new(Library::new(LIBRARY)?));
            Ok(Self {
                init: *library.get("PMIx_Init")?,
                put: *library.get("PMIx_Put")?,
                commit: *library.get("PMIx_Commit")?,
                fence: *library.get("PMIx_Fence")?,
                get: *library.get("PMIx_Get")?,
                finalize: *library.get("PMIx_Finalize")?,
                error_string: *library.get("PMIx_Error_string")?,
            })
        }
    }

    fn check(&self, name: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it gives a constant string for any status.
        let why = unsafe { CStr::from_ptr((self.error_string)(status)) };
        Err(format!("PMIx_{name} failed: {}", why.to_string_lossy()))
    }
}

/// Runs a call that has no timeout of its own on another thread. Any thread that the library starts from there
/// takes none of the program's signals.
fn by_deadline<T: Send + 'static>(
    deadline: Instant,
    call: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, outcome) = mpsc::channel();
    crate::spawn_thread("amcell-pmix", move || _ = sender.send(call()))
        .map_err(|it| it.to_string())?;
    let outcome = outcome.recv_timeout(deadline.saturating_duration_since(Instant::now()));
    outcome.map_err(|_| format!("not every rank joined {LATE}"))?
}

fn text(text: String) -> Result<CString> {
    CString::new(text).map_err(|error| error.to_string())
}

pub(super) struct Pmix {
    functions: Functions,
    own: Process,
    size: usize,
}

impl Pmix {
    pub fn open(deadline: Instant) -> Result<Self> {
        // A static executable has no table of symbols. It could load the library, but would crash in it.
        // SAFETY: it only looks a name up.
        if unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"malloc".as_ptr()) }.is_null() {
            return Err("PMIX_RANK is set, and a program that is linked statically cannot use PMIx; link it dynamically, or use MPICH's `mpiexec`".into());
        }
        let functions = Functions::load().map_err(|error| {
            let cause = std::error::Error::source(&error).map_or(error.to_string(), |it| it.to_string());
            format!("PMIX_RANK is set, and {LIBRARY} cannot be loaded ({cause}); install libpmix, or name its folder in LD_LIBRARY_PATH")
        })?;
        let job = ["PMIX_NAMESPACE", "PMIX_SERVER_URI2", "PMIX_SERVER_URI4"].map(variable);
        claim_rank(&format!("{job:?}"), number("PMIX_RANK")?)?;
        let own = by_deadline(deadline, move || {
            let mut own = Process { namespace: [0; _], rank: 0 };
            // SAFETY: it fills `own` in.
            functions.check("Init", unsafe { (functions.init)(&mut own, null(), 0) }).map(|()| own)
        });
        let own =
            own.map_err(|why| format!("PMIX_RANK is set, but no launcher answers ({why})"))?;
        let mut pmix = Self { functions, own, size: 0 };
        // SAFETY: the kind says which field is set.
        pmix.size =
            pmix.read(ANY_RANK, c"pmix.job.size", UINT32, |data| unsafe { data.number })? as usize;
        if own.rank as usize >= pmix.size {
            return Err(format!("PMIx gives rank {} of {}", own.rank, pmix.size));
        }
        Ok(pmix)
    }

    /// What `take` makes of a value of this `kind`. It must free what the value points to.
    fn read<T>(
        &self,
        rank: u32,
        key: &CStr,
        kind: u16,
        take: impl FnOnce(&Data) -> T,
    ) -> Result<T> {
        let process = Process { rank, ..self.own };
        let mut value = null_mut();
        // SAFETY: on success the library gives a value from `malloc`, which is ours.
        unsafe {
            let status = (self.functions.get)(&process, key.as_ptr(), null(), 0, &mut value);
            self.functions.check("Get", status)?;
            let taken = value.as_ref().filter(|it| it.kind == kind).map(|it| take(&it.data));
            libc::free(value.cast());
            taken.ok_or_else(|| format!("PMIx gives another kind of value for {key:?}"))
        }
    }
}

impl Exchange for Pmix {
    fn place(&self) -> (usize, usize) {
        (self.own.rank as usize, self.size)
    }

    fn share(&mut self, round: &str, word: &str, deadline: Instant) -> Result<()> {
        let functions = self.functions;
        let key = text(format!("amcell.{round}"))?;
        let word = text(word.into())?;
        by_deadline(deadline, move || {
            let mut value = Value { kind: STRING, data: Data { text: word.as_ptr().cast_mut() } };
            // Without this, a host that has fetched a rank's earlier words would not fetch its later ones.
            let name = b"pmix.collect";
            let flag = Value { kind: BOOL, data: Data { flag: true } };
            let mut collect = Info { key: [0; _], flags: 0, value: flag };
            collect.key[..name.len()].copy_from_slice(name);
            // SAFETY: the library only reads these, and copies what it keeps.
            unsafe {
                if !word.is_empty() {
                    functions
                        .check("Put", (functions.put)(GLOBAL_SCOPE, key.as_ptr(), &mut value))?;
                }
                functions.check("Commit", (functions.commit)())?;
                functions.check("Fence", (functions.fence)(null(), 0, &collect, 1))
            }
        })
    }

    fn get(&mut self, round: &str, rank: usize, _: Instant) -> Result<String> {
        // SAFETY: the kind says that it is a string from `malloc`, or null.
        let take = |data: &Data| unsafe {
            let word =
                (!data.text.is_null()).then(|| CStr::from_ptr(data.text).to_string_lossy().into());
            libc::free(data.text.cast());
            word.unwrap_or_default()
        };
        self.read(rank as u32, &text(format!("amcell.{round}"))?, STRING, take)
    }

    fn finalize(&mut self) {
        // SAFETY: it matches the one `init`.
        unsafe { (self.functions.finalize)(null(), 0) };
    }
}
