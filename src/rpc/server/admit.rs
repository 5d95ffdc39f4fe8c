//! The checks before a procedure runs: metadata, interceptors, draining and the deadline. `serve_fn`
//! skips them for a call that needs none.

use super::pending::Pending;
use crate::rpc::Rpc;
use crate::rpc::answer::Answer;
use crate::rpc::intercept::{CallInfo, Observation, Time};
use crate::rpc::metadata::Metadata;
use crate::rpc::procedure::Procedure;
use crate::rpc::wire::{self, ANSWER, AnswerCode, HAS_METADATA, LONG_BYTES};
use crate::{Request, State};

/// Long results go on their own channel only while fewer bytes than this wait for the peer. Beyond
/// that they are sent as replies, which hold up the calls behind them and so slow the caller down.
const MAX_SET_ASIDE_BYTES: usize = 32 << 20;

/// A call that may run.
pub(in crate::rpc) struct Admitted {
    pub number: u32,
    pub info: CallInfo,
    pub observation: Observation,
    /// Where its arguments begin in the request.
    pub arguments_at: usize,
}

impl Rpc {
    /// Reads a call's header, and asks the interceptors. If the call must not run, it is answered.
    pub(in crate::rpc) fn admit<'a>(
        self,
        request: Request<'a>,
        procedure: &'static Procedure,
        message: &[u8],
    ) -> Option<(Request<'a>, Admitted)> {
        let (number, word, rest) = wire::split(message)?;
        let peer = request.peer();
        let decoded = if word & HAS_METADATA == 0 {
            Some((Metadata::new(), rest))
        } else {
            Metadata::decode(rest)
        };
        let word = word & !HAS_METADATA;
        let Some((metadata, rest)) = decoded else {
            let answer = Answer::invalid_arguments("the metadata cannot be read");
            reply(request, self.pending, number, answer, &mut Observation::default());
            return None;
        };
        let mut info = CallInfo::new(procedure.name, true, metadata);
        info.set_peer(&request, peer);
        info.deadline = wire::timeout_of(word).map(|timeout| request.arrived_at() + timeout);
        let pending = &request[self.pending];
        let begun = pending
            .interceptors
            .begin(&mut info, || (Time::Endpoint(request.clock()), request.arrived_at()));
        let (mut observation, refusal) = match begun {
            Err(error) => (Observation::default(), Answer::of_error(&error)),
            Ok(observation) if pending.is_draining => (observation, Answer::draining()),
            Ok(observation) if info.deadline.is_some_and(|deadline| deadline <= request.now()) => {
                (observation, Answer::bare(AnswerCode::TimedOut))
            }
            Ok(observation) => {
                let arguments_at = message.len() - rest.len();
                return Some((request, Admitted { number, info, observation, arguments_at }));
            }
        };
        reply(request, self.pending, number, refusal, &mut observation);
        None
    }
}

/// Gives the final answer to a call that was never entered in [`Pending`].
pub(in crate::rpc) fn reply(
    mut request: Request<'_>,
    key: State<Pending>,
    number: u32,
    mut answer: Answer,
    observation: &mut Observation,
) {
    let peer = request.peer();
    answer.fit(request.max_message_bytes(peer));
    observation.finish(|| answer.error());
    if answer.message.len() > LONG_BYTES
        && let Some(channel) = request[key].long_answers(&request, peer)
        && request[key].channels[&peer].load.unsent() < MAX_SET_ASIDE_BYTES
    {
        _ = request.with_state(key, |pending, context| {
            pending.post(context, channel, answer.numbered(number, 0))
        });
    } else {
        request.reply_from(ANSWER, answer.numbered(number, 0));
    }
}
