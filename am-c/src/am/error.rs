//! Errors as codes, each with a message that its thread can ask for.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::io::ErrorKind;
use std::panic::{AssertUnwindSafe, catch_unwind};

use amcell::{Error as Endpoint, job};

#[derive(Clone, Copy, Debug)]
pub enum Code {
    Invalid = -1,
    Stale = -2,
    Misuse = -3,
    System = -4,
    Disconnected = -5,
    Returned = -6,
    TooLarge = -7,
    Full = -8,
    TimedOut = -9,
    Job = -10,
    Internal = -11,
}

pub struct Error(pub Code, pub String);

pub type Result<T = (), E = Error> = std::result::Result<T, E>;

impl Code {
    pub fn because(self, why: &str) -> Error {
        Error(self, why.into())
    }
}

impl From<Endpoint> for Error {
    fn from(error: Endpoint) -> Self {
        let code = match &error {
            Endpoint::Io(error) if error.kind() == ErrorKind::InvalidInput => Code::Invalid,
            Endpoint::Io(_) => Code::System,
            Endpoint::Connect { .. } | Endpoint::Disconnected { .. } => Code::Disconnected,
            Endpoint::Returned(_) | Endpoint::ReturnedUnread => Code::Returned,
            Endpoint::TooLarge { .. } => Code::TooLarge,
            Endpoint::Full => Code::Full,
            Endpoint::TimedOut => Code::TimedOut,
            _ => Code::Invalid,
        };
        Self(code, error.to_string())
    }
}

impl From<job::Error> for Error {
    fn from(error: job::Error) -> Self {
        match error {
            job::Error::Endpoint(error) => error.into(),
            job::Error::NoSuchRank { .. } => Self(Code::Invalid, error.to_string()),
            error => Self(Code::Job, error.to_string()),
        }
    }
}

thread_local!(static MESSAGE: RefCell<CString> = RefCell::default());

/// Runs the body of the C function `call`, and turns an error or a panic into its code.
#[inline]
pub fn guard(call: &str, body: impl FnOnce() -> Result) -> c_int {
    let panicked = |_| Err(Code::Internal.because("amcell has a bug; stderr says where"));
    let Err(Error(code, why)) = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(panicked)
    else {
        return 0;
    };
    let message = CString::new(format!("{call}: {why}").replace('\0', " ")).unwrap_or_default();
    // A thread that is ending may have lost its variables, and then gets only the code.
    let _ = MESSAGE.try_with(|it| it.replace(message));
    code as c_int
}

#[unsafe(no_mangle)]
extern "C" fn amcell_error() -> *const c_char {
    MESSAGE.try_with(|it| it.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}
