//! The identities that a server admits, and the file that lists them.

use std::collections::HashSet;
use std::path::Path;
use std::str::FromStr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::task::Waker;
use std::{fmt, io};

use super::{PublicKey, file};
use crate::unwind::{lock, shielded};

/// Room for about 200,000 clients.
const MAX_FILE_BYTES: usize = 16 << 20;

/// The clients that a server [admits](crate::Builder::clients): those in a list, and those that a
/// callback accepts.
///
/// Clones share the list, so any thread or handler can change it while servers run. Each of them ends
/// the connections of a removed client at its next poll, before it runs any handler, whichever side has
/// called.
///
/// As text, the list has a public key on each line, which a name can follow. A `#` starts a comment.
#[derive(Clone, Default)]
pub struct Clients(Arc<Shared>);

type Callback = Box<dyn Fn(PublicKey) -> bool + Send + Sync>;

#[derive(Default)]
struct Shared {
    keys: Mutex<HashSet<PublicKey>>,
    callback: Option<Callback>,
    watches: Mutex<Vec<Weak<ListWatch>>>,
}

/// Tells one endpoint that it must look at its clients again.
pub(crate) struct ListWatch {
    is_due: AtomicBool,
    /// The keys that have left the list since it last looked.
    unlisted: Mutex<HashSet<PublicKey>>,
    waker: Waker,
}

impl ListWatch {
    /// If a look is due, the keys that have left the list since the last.
    #[inline]
    pub fn take(&self) -> Option<HashSet<PublicKey>> {
        (self.is_due.load(Ordering::Relaxed) && self.is_due.swap(false, Ordering::AcqRel))
            .then(|| std::mem::take(&mut *lock(&self.unlisted)))
    }
}

impl Clients {
    /// An empty list, which admits nobody.
    pub fn new() -> Self {
        Self::default()
    }

    /// Also admits each client for which `admits` returns true. That is asked in a poll, when a
    /// client connects and after each [`recheck`](Self::recheck), so it must be quick. A panic
    /// refuses the client.
    ///
    /// A client proves that it has the key only afterwards, so being asked shows nothing yet.
    pub fn from_fn(admits: impl Fn(PublicKey) -> bool + Send + Sync + 'static) -> Self {
        Self(Arc::new(Shared { callback: Some(Box::new(admits)), ..Shared::default() }))
    }

    /// Reads a list from a file of up to 16 MiB.
    ///
    /// # Errors
    /// If the file cannot be read, or has a bad line. The message names the file and the line.
    pub fn load(path: impl AsRef<Path>) -> io::Result<Self> {
        let path = path.as_ref();
        let clients = Self::new();
        clients.reload(path).map(|()| clients)
    }

    /// Replaces the list with the one in a file.
    ///
    /// # Errors
    /// As for [`load`](Self::load). The list is then unchanged.
    pub fn reload(&self, path: impl AsRef<Path>) -> io::Result<()> {
        let keys =
            file::load("list of clients", path.as_ref(), MAX_FILE_BYTES + 1, |text, is_cut| {
                if is_cut {
                    Err("it is over 16 MiB".into())
                } else {
                    parse(text).map_err(|it| it.to_string())
                }
            })?;
        self.replace(keys);
        Ok(())
    }

    /// Replaces the list with `keys`.
    pub fn replace(&self, keys: impl IntoIterator<Item = PublicKey>) {
        let keys = HashSet::from_iter(keys);
        let mut listed = lock(&self.0.keys);
        let unlisted = Vec::from_iter(listed.difference(&keys).copied());
        *listed = keys;
        drop(listed);
        self.tell_servers(&unlisted);
    }

    /// Adds a client to the list, and returns whether it is new there.
    pub fn insert(&self, key: PublicKey) -> bool {
        lock(&self.0.keys).insert(key)
    }

    /// Takes a client off the list, and returns whether it was there.
    pub fn remove(&self, key: PublicKey) -> bool {
        let was_listed = lock(&self.0.keys).remove(&key);
        self.tell_servers(was_listed.then_some(key).as_slice());
        was_listed
    }

    /// Whether a client is in the list. The callback is not asked.
    pub fn contains(&self, key: PublicKey) -> bool {
        lock(&self.0.keys).contains(&key)
    }

    /// Has the servers ask again about the clients that have called them. Call it when the callback
    /// would now refuse one.
    pub fn recheck(&self) {
        self.tell_servers(&[]);
    }

    fn tell_servers(&self, unlisted: &[PublicKey]) {
        let watches = Vec::from_iter(lock(&self.0.watches).iter().filter_map(Weak::upgrade));
        for watch in watches {
            lock(&watch.unlisted).extend(unlisted);
            watch.is_due.store(true, Ordering::Release);
            watch.waker.wake_by_ref();
        }
    }

    /// The verdict on a client, unless that takes the callback, which is the program's code.
    pub(crate) fn judge_by_list(&self, key: PublicKey) -> Option<bool> {
        Some(self.contains(key)).filter(|&is_listed| is_listed || self.0.callback.is_none())
    }

    /// The verdict on a client. The caller must hold no lock.
    pub(crate) fn judge(&self, key: PublicKey) -> bool {
        let ask = || self.0.callback.as_ref().is_some_and(|admits| admits(key));
        self.contains(key) || shielded(ask) == Some(true)
    }

    pub(crate) fn watch(&self, waker: Waker) -> Arc<ListWatch> {
        let watch = Arc::new(ListWatch { is_due: false.into(), unlisted: Mutex::default(), waker });
        let mut watches = lock(&self.0.watches);
        watches.retain(|watch| watch.strong_count() > 0);
        watches.push(Arc::downgrade(&watch));
        watch
    }
}

fn parse(text: &str) -> Result<HashSet<PublicKey>, ParseClientsError> {
    let parse_line = |(line, text): (usize, &str)| {
        let (key, name) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
        let reason = match key.parse::<PublicKey>() {
            Err(error) => error.to_string(),
            Ok(_) if name.contains("amcell-public-") => "each key needs a line of its own".into(),
            Ok(key) => return Ok(key),
        };
        Err(ParseClientsError { line, reason })
    };
    file::lines(text).map(parse_line).collect()
}

impl FromIterator<PublicKey> for Clients {
    fn from_iter<Keys: IntoIterator<Item = PublicKey>>(keys: Keys) -> Self {
        let clients = Self::new();
        clients.replace(keys);
        clients
    }
}

impl FromStr for Clients {
    type Err = ParseClientsError;

    fn from_str(text: &str) -> Result<Self, ParseClientsError> {
        parse(text).map(Self::from_iter)
    }
}

/// A line of a list of [`Clients`] is wrong.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {reason}")]
pub struct ParseClientsError {
    line: usize,
    reason: String,
}

impl fmt::Debug for Clients {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let listed = lock(&self.0.keys).len();
        let has_callback = self.0.callback.is_some();
        f.debug_struct("Clients")
            .field("listed", &listed)
            .field("has_callback", &has_callback)
            .finish()
    }
}
