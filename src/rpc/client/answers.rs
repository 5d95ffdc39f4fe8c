//! The caller's handlers: answers, returned calls and lost peers.

use super::calls::{Calls, update};
use super::entry::Entry;
use crate::rpc::answer::error_of;
use crate::rpc::error::Error;
use crate::rpc::wire::{
    self, ANSWER, AnswerCode, CREDIT_OR_CANCEL, ITEM_MASK, LATE_ANSWER, UPLOAD,
};
use crate::{Builder, Cause, Context, Event, Failure, Outcome, Peer, RequestId, Returned, State};

pub(in crate::rpc) fn install(builder: &mut Builder) -> State<Calls> {
    let key = builder.state(Calls::new());
    builder.on_reply(ANSWER, move |mut reply, message| {
        on_message(key, reply.peer(), &mut reply, message)
    });
    builder.on_request(LATE_ANSWER, move |mut request, message| {
        let calls = &mut request[key];
        let entry = wire::split(message).and_then(|(number, ..)| calls.table.get(number));
        calls.answered_late.extend(entry.map(|entry| entry.procedure));
        on_message(key, request.peer(), &mut request, message)
    });
    builder.intercept_returned(move |context, returned| {
        update(key, context, |calls, context| calls.on_returned(context, returned)).unwrap_or(false)
    });
    builder.on_wake(move |context| _ = update(key, context, Calls::on_wake));
    builder.on_event(move |context, event| {
        _ = update(key, context, |calls, context| match event {
            Event::Connected(peer) => calls.post_backlog(context, peer),
            Event::Disconnected(peer, cause) => calls.on_lost(context, peer, cause),
        });
    });
    builder.before_close(move |context, peer| {
        update(key, context, |calls, context| calls.may_close(context, peer)).unwrap_or(true)
    });
    builder.on_closing(move |context, peer| {
        _ = update(key, context, |calls, context| calls.on_closing(context, peer));
    });
    key
}

/// The table is not borrowed for a whole run of answers, since each callback must follow its own.
#[inline(always)]
fn on_message(key: State<Calls>, peer: Peer, context: &mut Context, message: &[u8]) {
    let Some((number, word, value)) = wire::split(message) else { return };
    let calls = &mut context[key];
    match calls.table.get_mut(number) {
        Some(entry)
            if word == 0
                && entry.extras.is_none()
                && (entry.is_open & entry.is_held)
                && entry.peer == peer =>
        {
            entry.set_result(value);
            entry.is_open = false;
            entry.has_ended = true;
            calls.endings = calls.endings.wrapping_add(1);
        }
        _ => on_other_message(key, peer, context, message),
    }
}

#[inline(never)]
fn on_other_message(key: State<Calls>, peer: Peer, context: &mut Context, message: &[u8]) {
    let Some((number, word, value)) = wire::split(message) else { return };
    // A long result can come on a further channel of the call's connection.
    let is_awaited = |entry: &Entry| {
        is_sent(entry) && (entry.peer == peer || Some(entry.peer) == context.connection_of(peer))
    };
    if context[key].table.get(number).is_some_and(is_awaited) {
        _ = update(key, context, |calls, context| calls.on_answer(context, number, word, value));
    }
}

fn is_sent(entry: &Entry) -> bool {
    entry.is_open && entry.extras.as_ref().is_none_or(|extras| extras.queued_as.is_none())
}

impl Calls {
    fn on_answer(&mut self, context: &mut Context, number: u32, word: u32, value: &[u8]) {
        let entry = self.entry(number);
        let code = AnswerCode::of(word);
        if wire::is_one_way(number) && !code.is_final() {
            let peer = entry.peer;
            return self.one_way.on_begun(peer, number);
        }
        let is_stream = entry.extras.as_ref().is_some_and(|extras| extras.is_stream);
        if code == AnswerCode::Done && !is_stream {
            return self.close(number, Ok(Some(value)));
        }
        let extras = entry.extras.get_or_insert_default();
        let stream = entry.inbox.as_ref().filter(|_| is_stream);
        let is_in_step = stream.is_some_and(|inbox| inbox.is_in_step(word));
        let is_expected = match (code, stream, &extras.upload) {
            (AnswerCode::End, ..) if is_in_step => return self.close(number, Ok(None)),
            (AnswerCode::Accepted, Some(inbox), _) => {
                inbox.accept();
                true
            }
            (AnswerCode::Item, Some(inbox), _) => is_in_step && inbox.push(value),
            (AnswerCode::Credit, _, Some(upload)) => match word & ITEM_MASK {
                0 => {
                    upload.window.open();
                    true
                }
                items => upload.window.on_credit(items as usize),
            },
            _ => false,
        };
        if is_expected {
            let callback = extras.callback.take();
            return self.callbacks.extend(callback);
        }
        let error = error_of(code, value);
        if code.is_final() {
            self.close(number, Err(error))
        } else {
            self.abort(context, number, error)
        }
    }

    fn on_returned(&mut self, context: &mut Context, returned: &Returned) -> bool {
        let handler = returned.handler();
        let failure = returned.failure();
        let number = wire::split(returned.bytes()).map_or(u32::MAX, |(number, ..)| number);
        let entry = self.table.get(number).filter(|it| is_sent(it) && it.peer == returned.peer());
        if entry.is_some_and(|entry| entry.procedure == handler) {
            // A one-way call goes on to the program as it is.
            self.one_way.end(returned.peer(), number, true, None);
            self.close(number, Err(Error::of_returned(returned)));
            return !wire::is_one_way(number);
        }
        if entry.is_some()
            && handler == UPLOAD.number()
            && !matches!(failure, Failure::Disconnected(_))
        {
            let reason = format!("an item was not taken: {failure}");
            self.abort(context, number, Error::Failed { reason });
        }
        let is_own = |id: &RequestId<[u8]>| id.number() == handler;
        [CREDIT_OR_CANCEL, UPLOAD, wire::LONG_ANSWERS_HERE].iter().any(is_own)
            || self.answered_late.contains(&handler) && !returned.is_from_layer()
    }

    fn on_lost(&mut self, context: &mut Context, peer: Peer, cause: Cause) {
        // This fails the calls that were never sent.
        self.post_backlog(context, peer);
        self.closing.remove(&peer);
        for number in self.table.open_calls(peer) {
            self.close(number, Err(Error::PeerLost { cause, outcome: Outcome::MayHaveRun }));
        }
    }
}
