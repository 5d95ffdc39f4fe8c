//! The server side of PMI-1, as Flux RFC 13 describes it.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex, PoisonError};

const MAX_LINE_BYTES: usize = 2048;
const MAX_KEYS_PER_RANK: usize = 1024;
/// A rank puts this key when it learns that another rank has failed.
const BYSTANDER_KEY: &str = "amcell-bystander";

/// What the server learns that matters for how the job ends.
pub enum Notice {
    /// Why the job cannot go on.
    Failed(String),
    /// This rank has heard of another's failure, so a failure of its own is only a consequence.
    Bystander(usize),
}

#[derive(Clone)]
pub struct Server {
    size: usize,
    shared: Arc<(Mutex<Store>, Condvar)>,
    notify: Arc<dyn Fn(Notice) + Send + Sync>,
}

#[derive(Default)]
struct Store {
    values: HashMap<String, String>,
    /// How many times any rank has entered a barrier.
    arrivals: usize,
    has_failed: bool,
    /// The first rank whose socket has closed. No barrier can complete after that.
    absent: Option<usize>,
}

impl Server {
    pub fn new(size: usize, notify: impl Fn(Notice) + Send + Sync + 'static) -> Self {
        Self { size, shared: Arc::default(), notify: Arc::new(notify) }
    }

    /// Answers `rank` on a thread of its own.
    pub fn serve(&self, rank: usize, socket: UnixStream) -> io::Result<()> {
        let server = self.clone();
        let converse = move || server.converse(rank, BufReader::new(&socket), &socket);
        std::thread::Builder::new().spawn(converse).map(drop)
    }

    /// Answers each line from `rank`, until the rank has gone or has failed the job.
    pub fn converse(&self, rank: usize, mut from: impl BufRead, mut to: impl Write) {
        let mut line = Vec::new();
        while let Ok(1..) = from.by_ref().take(MAX_LINE_BYTES as u64).read_until(b'\n', &mut line) {
            if line.len() == MAX_LINE_BYTES && !line.ends_with(b"\n") {
                self.fail(format!("rank {rank} sent a PMI line of over {MAX_LINE_BYTES} bytes"));
                return;
            }
            let Some(answer) = self.answer(rank, &String::from_utf8_lossy(&line)) else { return };
            line.clear();
            if to.write_all(format!("cmd={answer}\n").as_bytes()).is_err() {
                break;
            }
        }
        self.store().absent.get_or_insert(rank);
        self.shared.1.notify_all();
    }

    fn store(&self) -> std::sync::MutexGuard<'_, Store> {
        self.shared.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Gives `None` if the line has failed the job.
    fn answer(&self, rank: usize, line: &str) -> Option<String> {
        let fields: HashMap<_, _> =
            line.split_whitespace().filter_map(|pair| pair.split_once('=')).collect();
        let field = |name| fields.get(name).copied().unwrap_or_default();
        Some(match field("cmd") {
            "init" => "response_to_init pmi_version=1 pmi_subversion=1 rc=0".into(),
            "get_maxes" => "maxes kvsname_max=256 keylen_max=256 vallen_max=1024 rc=0".into(),
            "get_my_kvsname" => "my_kvsname kvsname=amcell rc=0".into(),
            "get_appnum" => "appnum appnum=0 rc=0".into(),
            "get_universe_size" => format!("universe_size size={} rc=0", self.size),
            "put" if field("key") == BYSTANDER_KEY => {
                (self.notify)(Notice::Bystander(rank));
                "put_result rc=0".into()
            }
            "put" if self.store().values.len() >= self.size * MAX_KEYS_PER_RANK => {
                "put_result rc=-1 msg=too_many_keys".into()
            }
            "put" => {
                self.store().values.insert(field("key").into(), field("value").into());
                "put_result rc=0".into()
            }
            "get" => match self.store().values.get(field("key")) {
                Some(value) => format!("get_result rc=0 value={value}"),
                None => "get_result rc=-1 msg=no_such_key".into(),
            },
            "barrier_in" => {
                self.barrier();
                "barrier_out rc=0".into()
            }
            "finalize" => "finalize_ack rc=0".into(),
            "abort" => return self.fail(format!("rank {rank} aborted the job")),
            other => {
                return self.fail(format!("rank {rank} sent the unknown PMI command {other:?}"));
            }
        })
    }

    /// Waits until all ranks have entered. If a rank has gone, it fails the job and never returns.
    fn barrier(&self) {
        let mut store = self.store();
        let complete_at = (store.arrivals / self.size + 1) * self.size;
        store.arrivals += 1;
        self.shared.1.notify_all();
        let waiting = |store: &mut Store| store.arrivals < complete_at && store.absent.is_none();
        let mut store =
            self.shared.1.wait_while(store, waiting).unwrap_or_else(PoisonError::into_inner);
        if let Some(absent) = store.absent.filter(|_| store.arrivals < complete_at) {
            if !std::mem::replace(&mut store.has_failed, true) {
                self.fail(format!("rank {absent} ended without joining the job"));
            }
            // The rank is left waiting for its signal, so that it adds no error of its own.
            drop(self.shared.1.wait_while(store, |_| true));
        }
    }

    fn fail(&self, why: String) -> Option<String> {
        (self.notify)(Notice::Failed(why));
        None
    }
}
