//! The handlers of async procedures: from a request to a task, or straight to its reply.

use std::fmt;
use std::future::poll_fn;
use std::ops::ControlFlow::{Break, Continue};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker};

use tokio::sync::watch;

use super::BoxFuture;
use super::caller::{Caller, DrainBy, Inheritance};
use super::invocation::Invocation;
use super::layers::Layers;
use super::work::{Running, Starter, Work};
use crate::rpc::answer::Answer;
use crate::rpc::codec::Kind;
use crate::rpc::inbox::Inbox;
use crate::rpc::list::{LIST, list};
use crate::rpc::procedure::Procedure;
use crate::rpc::server::{Admitted, Token, reply};
use crate::rpc::turns::{Place, Places};
use crate::rpc::window::MAX_ITEMS;
use crate::rpc::wire::{self, AnswerCode};
use crate::rpc::{CallInfo, Rpc};
use crate::{Builder, Request};

/// None of a connection's procedures starts while this many bytes of answers wait to be sent to it.
const MAX_UNSENT_BYTES: usize = 32 << 20;

/// A service's procedures, from `into_service`, for [`ServerBuilder::serve`](super::ServerBuilder::serve).
#[derive(Clone)]
pub struct Service(Vec<Arc<Entry>>);

struct Entry {
    procedure: &'static Procedure,
    start: Box<dyn Fn(Invocation, Caller) -> BoxFuture<Answer> + Send + Sync>,
    is_quick: Arc<AtomicBool>,
}

/// What all procedures of a server share.
pub(super) struct Host {
    pub places: Places,
    pub layers: Layers,
    pub drain_by: Arc<watch::Receiver<DrainBy>>,
    pub runtime: tokio::runtime::Handle,
    /// Whether a procedure begins in its handler, where it can answer with the request's reply. With several
    /// threads it does not: it might block its own, and must not take the endpoint with it.
    pub begins_in_handler: bool,
    pub starter: Arc<Starter>,
}

impl Service {
    #[doc(hidden)]
    pub fn empty() -> Self {
        Self(Vec::new())
    }

    #[doc(hidden)]
    pub fn add<F: Future<Output = Answer> + Send + 'static>(
        &mut self,
        procedure: &'static Procedure,
        start: impl Fn(Invocation, Caller) -> F + Send + Sync + 'static,
    ) {
        let start = Box::new(move |invocation, caller| Box::pin(start(invocation, caller)) as _);
        self.0.push(Arc::new(Entry { procedure, start, is_quick: Arc::new(true.into()) }));
    }

    /// The service that gives the list of `procedures`, which are known by the time of its first call.
    pub(super) fn listing(procedures: Arc<OnceLock<Vec<&'static Procedure>>>) -> Self {
        let mut service = Self::empty();
        service.add(LIST, move |invocation, _| {
            let procedures = Arc::clone(&procedures);
            async move { invocation.result(list(procedures.wait())) }
        });
        service
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &'static str> {
        self.0.iter().map(|entry| entry.procedure.name)
    }

    pub(super) fn install(&self, builder: &mut Builder, rpc: Rpc, host: &Arc<Host>) {
        for entry in &self.0 {
            let entry = Arc::clone(entry);
            let host = Arc::clone(host);
            rpc.add_procedure(builder, entry.procedure);
            builder.on_request_owned(entry.procedure.id, move |request, message| {
                on_call(rpc, &entry, &host, request, message);
            });
        }
    }
}

fn on_call(rpc: Rpc, entry: &Arc<Entry>, host: &Arc<Host>, request: Request<'_>, message: Vec<u8>) {
    let Some((mut request, call)) = rpc.admit(request, entry.procedure, &message) else { return };
    let Admitted { number, mut info, mut observation, arguments_at } = call;
    let peer = request.peer();
    let deadline = info.deadline;
    let Kind { is_stream, has_upload } = entry.procedure.kind;
    info.deadline = deadline.map(|at| super::now() + at.saturating_duration_since(request.now()));
    if has_upload && wire::is_one_way(number) {
        // Such a call outlives its caller, so it could wait for ever.
        let refusal = Answer::invalid_arguments("a one-way call cannot have an upload");
        return reply(request, rpc.pending, number, refusal, &mut observation);
    }
    let reserved = request.with_state(rpc.pending, |pending, context| {
        pending.reserve(context, (peer, number), MAX_ITEMS)
    });
    let token = match reserved.expect("no handler runs while another has the layer's state") {
        Ok(token) => token,
        Err(refusal) => return reply(request, rpc.pending, number, refusal, &mut observation),
    };
    let upload = has_upload.then(Arc::<Inbox>::default);
    let kept_bytes = message.len();
    let run = Execution {
        entry: Arc::clone(entry),
        host: Arc::clone(host),
        token: Arc::clone(&token),
        request: (message, arguments_at),
        upload: upload.clone(),
        has_begun: None,
    };
    let begins_here = host.begins_in_handler && !(is_stream || has_upload);
    let mut inheritance = None;
    #[cfg(feature = "metrics")]
    let metered = info.is_gauged.then_some(info.procedure);
    let future: BoxFuture<_> = if !host.layers.is_empty() {
        Box::pin(run.through_layers(info))
    } else if begins_here && let Some(place) = run.try_take_place() {
        inheritance = Some(Inheritance::of(&info));
        run.start(place, info)
    } else {
        Box::pin(run.invoke(info))
    };
    let mut work = Work {
        future: Some(future),
        inheritance,
        #[cfg(feature = "metrics")]
        metered,
    };
    if begins_here && let Poll::Ready(answer) = work.poll(&mut Context::from_waker(Waker::noop())) {
        token.end();
        return reply(request, rpc.pending, number, answer, &mut observation);
    }
    let entered = request.with_state(rpc.pending, |pending, context| {
        pending.enter(context, token, kept_bytes, deadline, observation, upload)
    });
    let mut handle = entered.expect("no handler runs while another has the layer's state");
    // Only a runtime that shuts down drops it. The client must then find its server lost, and can go to another.
    handle.answers_when_dropped = false;
    let call =
        Running { work, handle, is_quick: Arc::clone(&entry.is_quick), has_begun: begins_here };
    if host.begins_in_handler || is_stream || has_upload {
        call.spawn(&host.runtime);
    } else {
        host.starter.start(call, &host.runtime);
    }
}

/// A call that has been admitted.
struct Execution {
    entry: Arc<Entry>,
    host: Arc<Host>,
    token: Arc<Token>,
    request: (Vec<u8>, usize),
    upload: Option<Arc<Inbox>>,
    has_begun: Option<Arc<AtomicBool>>,
}

impl Execution {
    /// Runs the call inside the tower layers. A stream leaves them once it has begun, as an idle
    /// stream would otherwise keep its place in their limits for ever.
    async fn through_layers(mut self, info: CallInfo) -> Answer {
        let host = Arc::clone(&self.host);
        let has_begun = Arc::<AtomicBool>::default();
        self.has_begun = Some(Arc::clone(&has_begun));
        let run = async move |info| {
            let mut rest = Box::pin(self.invoke(info));
            let answer = poll_fn(|context| match rest.as_mut().poll(context) {
                Poll::Pending if has_begun.load(Ordering::Relaxed) => Poll::Ready(None),
                other => other.map(Some),
            });
            match answer.await {
                Some(answer) => answer.error().map_or(Ok(Break(answer)), Err),
                None => Ok(Continue(rest)),
            }
        };
        match host.layers.around(info, run).await {
            Ok(Break(answer)) => answer,
            Ok(Continue(rest)) => rest.await,
            Err(error) => Answer::of_error(&error),
        }
    }

    fn try_take_place(&self) -> Option<Place> {
        let load = &self.token.load;
        let free = self.host.places.try_take(&load.turns);
        free.filter(|_| load.has_room(MAX_UNSENT_BYTES, &self.token))
    }

    async fn invoke(self, info: CallInfo) -> Answer {
        let place = match self.try_take_place() {
            Some(place) => place,
            None => Box::pin(wait_for_place(&self.host, &self.token)).await,
        };
        if info.deadline.is_some_and(|deadline| deadline <= super::now()) {
            return Answer::bare(AnswerCode::TimedOut);
        }
        Inheritance::of(&info).scope(self.start(place, info)).await
    }

    /// The procedure's future, which runs none of its code before it is polled.
    #[inline]
    fn start(self, place: Place, info: CallInfo) -> BoxFuture<Answer> {
        let Self { entry, host, token, request, upload, has_begun } = self;
        let caller =
            Caller { info, token: Arc::clone(&token), drain_by: Arc::clone(&host.drain_by) };
        let drain_by = Arc::clone(&host.drain_by);
        let invocation = Invocation {
            procedure: entry.procedure,
            token,
            request,
            upload,
            place,
            has_begun,
            drain_by,
        };
        (entry.start)(invocation, caller)
    }
}

/// Waits for a place to run. A call whose client does not take its answers waits without one.
async fn wait_for_place(host: &Host, token: &Arc<Token>) -> Place {
    let has_room = || token.load.has_room(MAX_UNSENT_BYTES, token);
    loop {
        poll_fn(|context| {
            token.window.watch(context.waker());
            if has_room() { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
        let place = host.places.take(&token.load.turns).await;
        if has_room() {
            return place;
        }
    }
}

impl fmt::Debug for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.names()).finish()
    }
}
