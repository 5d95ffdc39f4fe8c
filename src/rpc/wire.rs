//! The messages of a call. Each starts with the call's number and a second word, which leaves 32 bytes
//! of a cell for the value. A second word of 0 is left out before a value, whose check word then
//! stands in its place.
//!
//! A call goes to the handler named after its procedure. It gets exactly one final answer: as its
//! reply if that is ready at once, and otherwise later as a request.

use std::time::Duration;

use super::codec::IS_CHECK;
use crate::{ReplyId, RequestId};

pub(super) const ANSWER: ReplyId<[u8]> = ReplyId::named("amcell.rpc.answer");
pub(super) const LATE_ANSWER: RequestId<[u8]> = RequestId::named("amcell.rpc.late-answer");
/// Has the call's number, and how many more items the caller has read. A count of 0 cancels the call.
pub(super) const CREDIT_OR_CANCEL: RequestId<[u8]> = RequestId::named("amcell.rpc.steer");
/// An item or the end of the caller's stream, with the header of an answer.
pub(super) const UPLOAD: RequestId<[u8]> = RequestId::named("amcell.rpc.upload");
/// Asks for the long results of a connection's first channel to be sent on this one.
pub(super) const LONG_ANSWERS_HERE: RequestId<[u8]> = RequestId::named("amcell.rpc.long-answers");

pub(super) const NUMBER_BYTES: usize = 4;
pub(super) const HEADER_BYTES: usize = 8;

/// Set in the number of a call that wants no result, and that outlives its caller.
pub(super) const ONE_WAY: u32 = 1 << 31;

/// Set in a call's second word if metadata comes before the arguments.
pub(super) const HAS_METADATA: u32 = 1 << 30;

/// A value longer than this would noticeably hold up the calls behind it.
pub(super) const LONG_BYTES: usize = 16 << 10;

#[inline(always)]
pub(super) fn is_one_way(number: u32) -> bool {
    number & ONE_WAY != 0
}

#[inline]
pub(super) fn header(call: u32, word: u32) -> [u8; HEADER_BYTES] {
    (u64::from(call) << 32 | u64::from(word)).to_be_bytes()
}

/// The call's number, the second word, and the value.
#[inline]
pub(super) fn split(message: &[u8]) -> Option<(u32, u32, &[u8])> {
    let (header, value) = message.split_first_chunk()?;
    let header = u64::from_be_bytes(*header);
    let number = (header >> 32) as u32;
    let word = header as u32;
    if word & IS_CHECK != 0 {
        return Some((number, 0, &message[NUMBER_BYTES..]));
    }
    Some((number, word, value))
}

/// A call's second word: its timeout in whole milliseconds, or 0 for none or one of over 12 days.
pub(super) fn timeout_word(timeout: Option<Duration>) -> u32 {
    let millis = timeout.and_then(|it| it.as_micros().div_ceil(1000).max(1).try_into().ok());
    millis.filter(|&millis| millis < HAS_METADATA).unwrap_or(0)
}

pub(super) fn timeout_of(word: u32) -> Option<Duration> {
    (word > 0).then(|| Duration::from_millis(word.into()))
}

/// The top byte of an answer's second word. The rest counts a stream's items so far.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum AnswerCode {
    Done = 0,
    Item = 1,
    End = 2,
    InvalidArguments = 3,
    InvalidResult = 4,
    Panicked = 5,
    Abandoned = 6,
    Busy = 7,
    TimedOut = 8,
    Cancelled = 9,
    ResultTooLarge = 10,
    /// The stream, or the procedure of a one-way call, has begun.
    Accepted = 11,
    /// The count is of further uploaded items that have been read. The first, of 0, starts them.
    Credit = 12,
    Refused = 13,
    Draining = 14,
    Failed = 15,
}

pub(super) const ITEM_MASK: u32 = 0xFF_FFFF;

impl AnswerCode {
    #[inline]
    pub fn header(self, call: u32, items: u32) -> [u8; HEADER_BYTES] {
        header(call, (self as u32) << 24 | items & ITEM_MASK)
    }

    #[inline]
    pub fn of(word: u32) -> Self {
        use AnswerCode::*;
        let all = [
            Done,
            Item,
            End,
            InvalidArguments,
            InvalidResult,
            Panicked,
            Abandoned,
            Busy,
            TimedOut,
            Cancelled,
            ResultTooLarge,
            Accepted,
            Credit,
            Refused,
            Draining,
            Failed,
        ];
        all.get((word >> 24) as usize).copied().unwrap_or(InvalidResult)
    }

    pub fn is_final(self) -> bool {
        !matches!(self, Self::Item | Self::Accepted | Self::Credit)
    }
}
