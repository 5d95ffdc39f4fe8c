//! The messages of collectives.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Mutex, MutexGuard, PoisonError};

use amcell::{Builder, RequestId};
use bytemuck::{bytes_of, pod_read_unaligned};

use super::ending::Call;
use super::messages::Messages;

/// The ID of a group and the sender's rank, what kind of collective it is for, and the data.
const LETTER: RequestId<[u8]> = RequestId::named("amcell.shmem.letter");
const HEAD_BYTES: usize = 24;

/// The letters that have not been read, by group and sender. Each collective waits for every member
/// or for its children, so none runs far ahead.
static MAIL: Mutex<BTreeMap<[u64; 2], VecDeque<Vec<u8>>>> = Mutex::new(BTreeMap::new());

fn mail() -> MutexGuard<'static, BTreeMap<[u64; 2], VecDeque<Vec<u8>>>> {
    MAIL.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn install(builder: &mut Builder) {
    builder.on_request_owned(LETTER, |request, letter| {
        if letter.len() < HEAD_BYTES {
            Call::SERVING.fail("another PE has sent a collective's message that has no header");
        }
        mail().entry(pod_read_unaligned(&letter[..16])).or_default().push_back(letter);
        request.confirm_later();
    });
}

/// One PE's part in one collective.
#[derive(Clone, Copy)]
pub struct Post<'a> {
    pub messages: &'a Messages,
    pub call: Call,
    pub group: u64,
    /// This PE's rank in the job.
    pub rank: usize,
    /// All members must have the same.
    pub signature: u64,
}

impl Post<'_> {
    pub fn send(self, to: usize, bytes: &[u8]) {
        let head = [self.group, self.rank as u64, self.signature];
        let sent = self.messages.link.lock(self.call).request_from(
            self.messages.peers[to],
            LETTER,
            [bytes_of(&head), bytes],
        );
        sent.unwrap_or_else(|error| self.call.fail(format_args!("cannot reach PE {to}: {error}")));
    }

    /// Waits for the next letter from the job rank `from`, which must hold `bytes` of data.
    pub fn receive<T>(self, from: usize, bytes: usize, read: impl FnOnce(&[u8]) -> T) -> T {
        let (key, mut letter) = ([self.group, from as u64], None);
        self.messages.end_streak();
        self.messages.link.wait(self.call, || {
            let mut mail = mail();
            letter = mail.get_mut(&key).and_then(VecDeque::pop_front);
            if letter.is_some() && mail[&key].is_empty() {
                mail.remove(&key);
            }
            letter.is_some()
        });
        let letter = letter.expect("the wait has ended");
        if letter[16..HEAD_BYTES] != self.signature.to_ne_bytes()
            || letter.len() != HEAD_BYTES + bytes
        {
            self.call.fail(format_args!(
                "PE {from} has called another collective, or given another size or root"
            ));
        }
        read(&letter[HEAD_BYTES..])
    }
}
