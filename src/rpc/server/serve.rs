//! The server's handlers: the layer's own, and one for each polled procedure.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde::Serialize;

use super::admit::{Admitted, reply};
use super::caller::Caller;
use super::pending::Pending;
use super::responder::{Responder, Sink};
use super::token::ReplyHandle;
use crate::rpc::answer::Answer;
use crate::rpc::codec::{Arguments, Message, Schema};
use crate::rpc::intercept::Observation;
use crate::rpc::list::{LIST, list};
use crate::rpc::procedure::{NoArguments, PING, Procedure};
use crate::rpc::window::POLLED_ITEMS;
use crate::rpc::wire::{self, ANSWER, AnswerCode, LONG_BYTES, NUMBER_BYTES};
use crate::rpc::{Metadata, Rpc};
use crate::unwind::shielded;
use crate::{Builder, Event, Request, State};

static NO_METADATA: Metadata = Metadata::new();

pub(in crate::rpc) fn install(builder: &mut Builder) -> State<Pending> {
    let key = builder.state(Pending::new());
    builder.on_request_with(wire::CREDIT_OR_CANCEL, key, |pending, mut request, message| {
        if let Some((number, credit, _)) = wire::split(message) {
            let call = (request.peer(), number);
            pending.on_credit_or_cancel(&mut request, call, credit);
        }
    });
    builder.on_request_with(wire::UPLOAD, key, |pending, mut request, message| {
        if let Some((number, word, value)) = wire::split(message) {
            let call = (request.peer(), number);
            pending.on_upload(&mut request, call, word, value);
        }
    });
    builder.on_request_with(wire::LONG_ANSWERS_HERE, key, |pending, request, _| {
        let first = request.connection_of(request.peer());
        if let Some(first) = first.filter(|&first| request.check_peer(first).is_ok()) {
            pending.channel(&request, first).long_answers = Some(request.peer());
        }
    });
    builder.on_request_with(PING.id, key, on_ping);
    builder.on_wake_with(key, Pending::on_wake);
    builder.intercept_returned_with(key, Pending::on_returned);
    builder.on_event_with(key, |pending, context, event| {
        if let Event::Disconnected(peer, _) = event {
            pending.on_lost(context, peer);
        }
    });
    builder.before_close(move |context, peer| {
        context.with_state(key, |pending, context| pending.may_close(context, peer)).unwrap_or(true)
    });
    builder.on_closing(move |context, _| _ = context.with_state(key, Pending::read_mailbox));
    key
}

fn on_ping(pending: &mut Pending, mut request: Request<'_>, message: &[u8]) {
    let (peer, Some((number, ..))) = (request.peer(), wire::split(message)) else { return };
    pending.read_mailbox(&mut request);
    let is_ending = pending.is_draining || pending.channel(&request, peer).is_closing;
    let answer = if is_ending { Answer::draining() } else { Answer::bare(AnswerCode::Done) };
    request.reply(ANSWER, &answer.numbered(number, 0));
}

/// Is among the states of an endpoint that serves a polled procedure.
pub(in crate::rpc) struct PolledService;

/// Becomes a procedure's responder or sink.
#[doc(hidden)]
#[expect(missing_debug_implementations, reason = "only the macro sees it")]
pub struct Later(ReplyHandle, &'static Schema);

impl<R: Serialize> From<Later> for Responder<R> {
    fn from(later: Later) -> Self {
        Self::new(later.0, later.1)
    }
}

impl<T: Serialize> From<Later> for Sink<T> {
    fn from(later: Later) -> Self {
        Self::new(later.0, later.1)
    }
}

impl Rpc {
    /// Has the endpoint tell any caller which procedures it serves, as `amcell call` asks. That is a call like
    /// any other, named `amcell.rpc.list`, so an interceptor can refuse it.
    pub fn offer_list(self, builder: &mut Builder) {
        let key = builder.state(());
        self.serve_fn::<_, NoArguments, _>(
            builder,
            || LIST,
            key,
            move |(), caller, ()| list(&caller[self.pending].procedures),
        );
    }

    /// Notes a procedure for the list.
    pub(in crate::rpc) fn add_procedure(
        self,
        builder: &mut Builder,
        procedure: &'static Procedure,
    ) {
        if let Some(pending) = builder.state_mut(self.pending) {
            pending.procedures.push(procedure);
        }
    }

    fn add_polled(self, builder: &mut Builder, procedure: &'static Procedure) {
        self.add_procedure(builder, procedure);
        if builder.find_state::<PolledService>().is_none() {
            builder.state(PolledService);
        }
    }

    #[doc(hidden)]
    pub fn serve_fn<S: 'static, A: Arguments, R: Serialize>(
        self,
        builder: &mut Builder,
        procedure: impl Fn() -> &'static Procedure + Send + 'static,
        key: State<S>,
        run: impl Fn(&mut S, &mut Caller<'_>, A::Tuple) -> R + Send + 'static,
    ) {
        self.add_polled(builder, procedure());
        let mut answer = Message::new();
        let mut is_plain = None::<Arc<AtomicBool>>;
        builder.on_request_with(procedure().id, key, move |service, mut request, message| {
            // `procedure` is a function so that the compiler sees its encoding as a constant here.
            let procedure = procedure();
            let is_plain =
                is_plain.get_or_insert_with(|| Arc::clone(&request[self.pending].is_plain));
            let plain =
                wire::split(message).filter(|it| it.1 == 0 && is_plain.load(Ordering::Relaxed));
            let Some((number, _, bytes)) = plain else {
                return self.run_fn::<A, R>(request, procedure, message, |caller, it| {
                    run(service, caller, it)
                });
            };
            let unobserved = |request, answer| {
                reply(request, self.pending, number, answer, &mut Observation::default());
            };
            let arguments = match procedure.arguments.decode_arguments::<A>(bytes) {
                Ok(arguments) => arguments,
                Err(flaw) => return unobserved(request, Answer::invalid_arguments(flaw)),
            };
            let peer = request.peer();
            let context = &mut *request;
            let caller =
                &mut Caller { context, rpc: self, peer, deadline: None, metadata: &NO_METADATA };
            let result = run(service, caller, arguments);
            if wire::is_one_way(number) {
                return request.reply(ANSWER, &AnswerCode::Done.header(number, 0));
            }
            match procedure.result.encode(&result, NUMBER_BYTES, &mut answer) {
                Ok(()) if answer.bytes().len() <= LONG_BYTES => {
                    request.reply(ANSWER, answer.numbered(number))
                }
                Ok(()) => {
                    let message = std::mem::replace(&mut answer, Message::new()).into_vec();
                    unobserved(request, Answer { code: AnswerCode::Done, message })
                }
                Err(flaw) => {
                    answer = Message::new();
                    unobserved(request, Answer::invalid_result(flaw))
                }
            }
        });
    }

    /// The general way to run a `fn` procedure.
    #[inline(never)]
    fn run_fn<A: Arguments, R: Serialize>(
        self,
        request: Request<'_>,
        procedure: &'static Procedure,
        message: &[u8],
        run: impl FnOnce(&mut Caller<'_>, A::Tuple) -> R,
    ) {
        let Some((mut request, mut call, arguments)) =
            self.unpack::<A>(request, procedure, message)
        else {
            return;
        };
        let result =
            call.info.trace.in_scope(|| run(&mut self.caller(&mut request, &call), arguments));
        let answer = Answer::result(call.number, &procedure.result, &result);
        reply(request, self.pending, call.number, answer, &mut call.observation);
    }

    #[doc(hidden)]
    pub fn serve_later<S: 'static, A: Arguments>(
        self,
        builder: &mut Builder,
        procedure: &'static Procedure,
        key: State<S>,
        run: impl Fn(&mut S, &mut Caller<'_>, A::Tuple, Later) + Send + 'static,
    ) {
        self.add_polled(builder, procedure);
        builder.on_request_with(procedure.id, key, move |service, request, message| {
            let Some((mut request, mut call, arguments)) =
                self.unpack::<A>(request, procedure, message)
            else {
                return;
            };
            let peer = request.peer();
            let number = call.number;
            let entered = request.with_state(self.pending, |pending, context| {
                let token = pending.reserve(context, (peer, number), POLLED_ITEMS)?;
                let observation = std::mem::take(&mut call.observation);
                Ok(pending.enter(context, token, 0, call.info.deadline, observation, None))
            });
            let handle = match entered.expect("no handler runs while another has the layer's state")
            {
                Ok(handle) => handle,
                Err(refusal) => {
                    return reply(request, self.pending, number, refusal, &mut call.observation);
                }
            };
            if procedure.kind.is_stream || wire::is_one_way(number) {
                handle.token.send(Answer::bare(AnswerCode::Accepted));
            }
            let caller = &mut self.caller(&mut request, &call);
            let later = Later(handle, &procedure.result);
            let run = || call.info.trace.in_scope(|| run(service, caller, arguments, later));
            // The responder reports a panic as it is dropped. A one-way caller may wait only until its
            // request is confirmed, so it is told with that.
            if shielded(run).is_none() && wire::is_one_way(number) {
                request.reply(ANSWER, &AnswerCode::Panicked.header(number, 0));
            }
        });
    }

    /// Admits a call and decodes its arguments, or answers it.
    fn unpack<'a, A: Arguments>(
        self,
        request: Request<'a>,
        procedure: &'static Procedure,
        message: &[u8],
    ) -> Option<(Request<'a>, Admitted, A::Tuple)> {
        let (request, mut call) = self.admit(request, procedure, message)?;
        match procedure.arguments.decode_arguments::<A>(&message[call.arguments_at..]) {
            Ok(arguments) => Some((request, call, arguments)),
            Err(flaw) => {
                let answer = Answer::invalid_arguments(flaw);
                reply(request, self.pending, call.number, answer, &mut call.observation);
                None
            }
        }
    }

    fn caller<'a>(self, request: &'a mut Request<'_>, call: &'a Admitted) -> Caller<'a> {
        let peer = request.peer();
        let deadline = call.info.deadline;
        let metadata = &call.info.metadata;
        Caller { context: request, rpc: self, peer, deadline, metadata }
    }
}
