//! Answers, and how failures travel in them.

use serde::Serialize;

use super::codec::{Flaw, Schema};
use super::error::{Error, Refusal};
use super::wire::{AnswerCode, HEADER_BYTES, NUMBER_BYTES, is_one_way};

const MAX_REASON_BYTES: usize = 1000;

/// An answer that has yet to be given its call's number.
#[derive(Debug)]
pub struct Answer {
    pub(super) code: AnswerCode,
    /// Room for a header, and then a value or a reason. A result has room only for the number.
    pub(super) message: Vec<u8>,
}

impl Answer {
    pub(super) fn bare(code: AnswerCode) -> Self {
        Self { code, message: vec![0; HEADER_BYTES] }
    }

    /// The result of the call `number` if that wants it, or the failure to encode it.
    pub(super) fn result<T: Serialize>(number: u32, schema: &Schema, value: &T) -> Self {
        if is_one_way(number) {
            return Self::bare(AnswerCode::Done);
        }
        Self::of(AnswerCode::Done, schema.to_vec(value, NUMBER_BYTES))
    }

    /// An item of a stream, or the failure to encode it.
    pub(super) fn item<T: Serialize>(schema: &Schema, value: &T) -> Self {
        Self::of(AnswerCode::Item, schema.to_vec(value, HEADER_BYTES))
    }

    fn of(code: AnswerCode, encoded: Result<Vec<u8>, Flaw>) -> Self {
        encoded.map_or_else(Self::invalid_result, |message| Self { code, message })
    }

    pub(super) fn invalid_arguments(reason: impl ToString) -> Self {
        Self::with_reason(AnswerCode::InvalidArguments, reason)
    }

    pub(super) fn invalid_result(reason: impl ToString) -> Self {
        Self::with_reason(AnswerCode::InvalidResult, reason)
    }

    pub(super) fn refused(kind: Refusal, reason: &str) -> Self {
        let mut answer = Self::with_reason(AnswerCode::Refused, reason);
        answer.message.insert(HEADER_BYTES, kind as u8);
        answer
    }

    pub(super) fn draining() -> Self {
        Self::bare(AnswerCode::Draining)
    }

    /// For a procedure that has started, and cannot be finished.
    pub(super) fn failed(reason: &str) -> Self {
        Self::with_reason(AnswerCode::Failed, reason)
    }

    /// Says that `items` more of an upload have been read.
    #[cfg(feature = "tokio")]
    pub(super) fn credit(items: u32) -> Self {
        Self { code: AnswerCode::Credit, message: super::wire::header(0, items).into() }
    }

    /// The answer for which a caller sees `error`, or the nearest that there is.
    pub(super) fn of_error(error: &Error) -> Self {
        match error {
            Error::InvalidArguments { reason } => Self::invalid_arguments(reason),
            Error::InvalidResult { reason } => Self::invalid_result(reason),
            Error::Refused { kind, reason } => Self::refused(*kind, reason),
            Error::Failed { reason } => Self::failed(reason),
            Error::Panicked => Self::bare(AnswerCode::Panicked),
            other => Self::failed(&other.to_string()),
        }
    }

    #[cold]
    fn with_reason(code: AnswerCode, reason: impl ToString) -> Self {
        let mut answer = Self::bare(code);
        answer.message.extend(reason.to_string().bytes().take(MAX_REASON_BYTES));
        answer
    }

    /// Makes it fit a message of `limit` bytes: a reason is cut short, and a value is refused.
    pub(super) fn fit(&mut self, limit: usize) {
        let limit = limit.max(HEADER_BYTES);
        if self.message.len() > limit && matches!(self.code, AnswerCode::Done | AnswerCode::Item) {
            *self = Self::bare(AnswerCode::ResultTooLarge);
        }
        self.message.truncate(limit);
    }

    /// The whole message, for the call `number` that has had `items`.
    pub(super) fn numbered(mut self, number: u32, items: u32) -> Vec<u8> {
        let room = if self.code == AnswerCode::Done { NUMBER_BYTES } else { HEADER_BYTES };
        self.message[..room].copy_from_slice(&self.code.header(number, items)[..room]);
        self.message
    }

    /// The error that the caller will see, if any.
    pub(super) fn error(&self) -> Option<Error> {
        (!matches!(self.code, AnswerCode::Done | AnswerCode::End))
            .then(|| error_of(self.code, &self.message[HEADER_BYTES..]))
    }
}

/// The error for an answer that is a failure, or is of a kind that its call cannot have.
#[cold]
pub(super) fn error_of(code: AnswerCode, mut value: &[u8]) -> Error {
    use AnswerCode::*;
    let kind = if code == Refused { value.split_off_first().copied() } else { None };
    let reason = String::from_utf8_lossy(&value[..value.len().min(MAX_REASON_BYTES)]).into_owned();
    match code {
        InvalidArguments => Error::InvalidArguments { reason },
        InvalidResult => Error::InvalidResult { reason },
        Done | Item | End | Accepted | Credit => {
            Error::invalid_result("an answer has come that does not belong to such a call")
        }
        Refused => Error::Refused { kind: Refusal::of_byte(kind.unwrap_or(0)), reason },
        Failed => Error::Failed { reason },
        Draining => Error::Draining,
        Busy => Error::Busy,
        Abandoned => Error::Abandoned,
        Panicked => Error::Panicked,
        TimedOut => Error::TimedOut,
        Cancelled => Error::Cancelled,
        ResultTooLarge => Error::ResultTooLarge,
    }
}
