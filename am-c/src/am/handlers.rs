//! Running the program's handlers, and what those may do.

use std::cell::Cell;
use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicU64, Ordering};

use amcell::{Context, Event, Outcome, Peer, ReplyId, Request, RequestId, State};

use super::error::{Code, Result};
use super::handles::{Books, Entry};

/// `amcell_message`.
#[repr(C)]
pub struct Message {
    pub endpoint: u64,
    pub peer: u64,
    pub token: u64,
    pub bytes: *const c_void,
    pub length: usize,
    pub handler: u32,
    pub outcome: c_int,
    pub why: *const c_char,
}

pub type Function = Option<unsafe extern "C" fn(*const Message, *mut c_void)>;

#[derive(Clone, Copy)]
pub struct Handler {
    function: unsafe extern "C" fn(*const Message, *mut c_void),
    user: *mut c_void,
    endpoint: u64,
    books: State<Books>,
}

// SAFETY: a handler runs only on the thread that the program itself polls on.
unsafe impl Send for Handler {}

/// What a running handler can reach.
enum Access<'a> {
    Context(&'a mut Context),
    /// The reply is sent when the handler returns, as the request is all that leads to the context.
    Request(Request<'a>, &'a mut Reply),
}

#[derive(Default)]
struct Reply {
    handler: Option<u32>,
    bytes: Vec<u8>,
}

struct Running<'a> {
    handler: Handler,
    token: u64,
    access: Access<'a>,
}

thread_local!(static RUNNING: Cell<*mut Running<'static>> = const { Cell::new(null_mut()) });
static TOKENS: AtomicU64 = AtomicU64::new(1);

impl Access<'_> {
    #[inline]
    fn context(&mut self) -> &mut Context {
        match self {
            Self::Context(context) => context,
            Self::Request(request, _) => request,
        }
    }
}

impl Handler {
    pub fn new(
        endpoint: u64,
        entry: &Entry,
        function: Function,
        user: *mut c_void,
    ) -> Result<Self> {
        let function = function.ok_or_else(|| Code::Invalid.because("the function is null"))?;
        Ok(Self { function, user, endpoint, books: entry.books })
    }

    #[inline]
    fn run<'a>(
        self,
        mut access: Access<'a>,
        (peer, handler, bytes): (Peer, u32, &[u8]),
        (outcome, why): (c_int, *const c_char),
    ) -> Access<'a> {
        let books = &mut access.context()[self.books];
        books.handled += 1;
        let endpoint = self.endpoint;
        let peer = books.handle_of(peer);
        let token = TOKENS.fetch_add(1, Ordering::Relaxed);
        let message = Message {
            endpoint,
            peer,
            token,
            bytes: bytes.as_ptr().cast(),
            length: bytes.len(),
            handler,
            outcome,
            why,
        };
        let mut running = Running { handler: self, token, access };
        RUNNING.set((&raw mut running).cast());
        // SAFETY: the program has given this function for such messages.
        unsafe { (self.function)(&raw const message, self.user) };
        RUNNING.set(null_mut());
        running.access
    }

    pub fn add_for_request(self, entry: &mut Entry, id: u32) -> Result {
        let mut reply = Reply::default();
        entry.unbound()?.on_request(RequestId::<[u8]>::new(id), move |request, bytes| {
            let message = (request.peer(), id, bytes);
            if let Access::Request(request, reply) =
                self.run(Access::Request(request, &mut reply), message, (0, null()))
                && let Some(id) = reply.handler.take()
            {
                request.reply_from(ReplyId::<[u8]>::new(id), &mut reply.bytes);
            }
        });
        Ok(())
    }

    pub fn add_for_reply(self, entry: &mut Entry, id: u32) -> Result {
        entry.unbound()?.on_reply(ReplyId::<[u8]>::new(id), move |mut reply, bytes| {
            let message = (reply.peer(), id, bytes);
            self.run(Access::Context(&mut reply), message, (0, null()));
        });
        Ok(())
    }

    pub fn add_for_returned(self, entry: &mut Entry) -> Result {
        entry.unbound()?.on_returned(move |context, returned| {
            let why = CString::new(returned.failure().to_string()).unwrap_or_default();
            let outcome = match returned.outcome() {
                Outcome::NotRun => 1,
                Outcome::Ran => 3,
                _ => 2,
            };
            let message = (returned.peer(), returned.handler(), returned.bytes());
            self.run(Access::Context(context), message, (outcome, why.as_ptr()));
        });
        Ok(())
    }

    pub fn add_for_disconnected(self, entry: &mut Entry) -> Result {
        entry.unbound()?.on_event(move |context, event| {
            if let Event::Disconnected(peer, cause) = event {
                let why = CString::new(cause.to_string()).unwrap_or_default();
                self.run(Access::Context(context), (peer, 0, &[]), (0, why.as_ptr()));
            }
        });
        Ok(())
    }
}

#[inline]
pub fn is_running() -> bool {
    !RUNNING.get().is_null()
}

#[inline]
fn with_running<T>(body: impl FnOnce(&mut Running<'_>) -> Option<T>) -> Option<T> {
    // SAFETY: it is set only while `run` waits for the program's function, and `body` calls none.
    unsafe { RUNNING.get().as_mut() }.and_then(body)
}

/// Queues a request, if a handler of `endpoint` is running.
#[inline]
pub fn post(endpoint: u64, peer: u64, id: RequestId<[u8]>, bytes: &[u8]) -> Option<Result> {
    with_running(|Running { handler, access, .. }| {
        let context = access.context();
        (handler.endpoint == endpoint)
            .then(|| Ok(context.post(context[handler.books].peer(peer)?, id, bytes)?))
    })
}

#[inline]
pub fn reply(token: u64, handler: u32, bytes: &[u8]) -> Result {
    let replied = with_running(|running| {
        (running.token == token).then(|| match &mut running.access {
            Access::Context(_) => Err(Code::Misuse.because("only a request can be replied to")),
            Access::Request(_, Reply { handler: Some(_), .. }) => {
                Err(Code::Misuse.because("the request has had its one reply"))
            }
            Access::Request(request, _)
                if bytes.len() > request.max_message_bytes(request.peer()) =>
            {
                Err(Code::TooLarge.because("the reply is longer than a message may be"))
            }
            Access::Request(_, reply) => {
                reply.handler = Some(handler);
                bytes.clone_into(&mut reply.bytes);
                Ok(())
            }
        })
    });
    replied.unwrap_or_else(|| Err(Code::Stale.because("the token's handler is not running")))
}
