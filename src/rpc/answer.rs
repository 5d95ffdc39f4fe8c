//! Answers, and how failures travel in them.

use serde::Serialize;

use super::codec::{Flaw, Schema};
use super::error::Error;
use super::wire::{AnswerCode, HEADER_BYTES};

const MAX_REASON_BYTES: usize = 1000;

#[derive(Clone, Copy)]
enum Detail {
    Invalid = 2,
    Refused = 3,
    Draining = 4,
    Failed = 5,
}

/// An answer that has yet to be given its call's number.
#[derive(Debug)]
pub struct Answer {
    pub(super) code: AnswerCode,
    /// Room for a header, and the value.
    pub(super) message: Vec<u8>,
}

impl Answer {
    pub(super) fn bare(code: AnswerCode) -> Self {
        Self { code, message: vec![0; HEADER_BYTES] }
    }

    /// `value` under `code`, or the failure to encode it.
    pub(super) fn of<T: Serialize>(code: AnswerCode, schema: Schema, value: &T) -> Self {
        schema
            .to_vec(value)
            .map_or_else(|flaw| Self::bad_result(&flaw), |message| Self { code, message })
    }

    pub(super) fn bad_arguments(flaw: &Flaw) -> Self {
        Self::detailed(AnswerCode::BadArguments, Detail::Invalid, &flaw.to_string())
    }

    pub(super) fn bad_result(flaw: &Flaw) -> Self {
        Self::detailed(AnswerCode::BadResult, Detail::Invalid, &flaw.to_string())
    }

    pub(super) fn refused(reason: &str) -> Self {
        Self::detailed(AnswerCode::BadArguments, Detail::Refused, reason)
    }

    pub(super) fn draining() -> Self {
        Self::detailed(AnswerCode::Busy, Detail::Draining, "")
    }

    /// For a procedure that has started, and cannot be finished.
    pub(super) fn failed(reason: &str) -> Self {
        Self::detailed(AnswerCode::Abandoned, Detail::Failed, reason)
    }

    /// Says that `items` more of an upload have been read.
    #[cfg(feature = "tokio")]
    pub(super) fn credit(items: u32) -> Self {
        Self { code: AnswerCode::Credit, message: super::wire::header(0, items).into() }
    }

    /// The answer for which a caller sees `error`, or the nearest that there is.
    #[cfg(feature = "tokio")]
    pub(super) fn of_error(error: &Error) -> Self {
        match error {
            Error::InvalidArguments { reason } => Self::bad_arguments(&Flaw::other(reason)),
            Error::InvalidResult { reason } => Self::bad_result(&Flaw::other(reason)),
            Error::Refused { reason } => Self::refused(reason),
            Error::Failed { reason } => Self::failed(reason),
            Error::Panicked => Self::bare(AnswerCode::Panicked),
            other => Self::failed(&other.to_string()),
        }
    }

    #[cold]
    fn detailed(code: AnswerCode, detail: Detail, reason: &str) -> Self {
        let mut answer = Self::bare(code);
        answer.message.push(detail as u8);
        answer.message.extend(reason.bytes().take(MAX_REASON_BYTES));
        answer
    }

    /// Makes it fit a message of `limit` bytes: a reason is cut short, and a value is refused.
    pub(super) fn fit(&mut self, limit: usize) {
        let limit = limit.max(HEADER_BYTES + 1);
        if self.message.len() > limit && matches!(self.code, AnswerCode::Done | AnswerCode::Item) {
            *self = Self::bare(AnswerCode::ResultTooLarge);
        }
        self.message.truncate(limit);
    }

    /// The whole message, for the call `number` that has had `items`.
    pub(super) fn numbered(mut self, number: u32, items: u32) -> Vec<u8> {
        self.message[..HEADER_BYTES].copy_from_slice(&self.code.header(number, items));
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
pub(super) fn error_of(code: AnswerCode, value: &[u8]) -> Error {
    use AnswerCode::*;
    let has = |detail: Detail| value.first() == Some(&(detail as u8));
    let text = value.get(1..value.len().min(1 + MAX_REASON_BYTES)).unwrap_or_default();
    let reason = String::from_utf8_lossy(text).into_owned();
    match code {
        BadArguments if has(Detail::Refused) => Error::Refused { reason },
        BadArguments => Error::InvalidArguments { reason },
        BadResult => Error::InvalidResult { reason },
        Done | Item | End | Accepted | Credit => {
            Error::invalid_result("the two sides differ in what is a stream")
        }
        Busy if has(Detail::Draining) => Error::Draining,
        Busy => Error::Busy,
        Abandoned if has(Detail::Failed) => Error::Failed { reason },
        Abandoned => Error::Abandoned,
        Panicked => Error::Panicked,
        TimedOut => Error::TimedOut,
        Cancelled => Error::Cancelled,
        ResultTooLarge => Error::ResultTooLarge,
    }
}
