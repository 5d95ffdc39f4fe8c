//! The second tier, which keeps every version of each key. It stays up while the first is replaced.

use std::collections::HashMap;
use std::sync::Mutex;

use amcell::rpc::aio::{self, Caller, Stream};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub value: Vec<u8>,
    pub version: u64,
    pub comment: String,
}

aio::service! {
    pub trait Store for StoreClient {
        async fn append(key: String, value: Vec<u8>, comment: String) -> u64;
        idempotent async fn last(key: String) -> Option<Record>;
        stream follow(key: String, version: u64) -> Record;
    }
}

type History = watch::Sender<Vec<Record>>;

#[derive(Default)]
pub struct Memory(Mutex<HashMap<String, History>>);

impl Memory {
    fn history(&self, key: String) -> History {
        self.0.lock().expect("nothing panics under it").entry(key).or_default().clone()
    }
}

impl Store for Memory {
    async fn append(&self, _: Caller, key: String, value: Vec<u8>, comment: String) -> u64 {
        let mut version = 0;
        self.history(key).send_modify(|records| {
            version = records.len() as u64 + 1;
            records.push(Record { value, version, comment });
        });
        version
    }

    async fn last(&self, _: Caller, key: String) -> Option<Record> {
        self.history(key).borrow().last().cloned()
    }

    async fn follow(&self, _: Caller, key: String, version: u64) -> impl Stream<Item = Record> {
        let start = (self.history(key).subscribe(), version as usize);
        futures_util::stream::unfold(start, |(mut history, seen)| async move {
            let record = history.wait_for(|records| records.len() > seen).await.ok()?[seen].clone();
            Some((record, (history, seen + 1)))
        })
    }
}
