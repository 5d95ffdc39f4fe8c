//! The first tier, in both versions. Its calls to the store inherit each caller's deadline.

use amcell::rpc::aio::{Caller, Incoming, Stream};
use futures_util::{StreamExt, TryFutureExt, TryStreamExt};

use crate::api::{Outcome, v1, v2};
use crate::store::{Record, StoreClient};

const MAX_UPLOAD_BYTES: usize = 8 << 20;

pub struct Front(pub StoreClient);

impl v2::Kv for Front {
    async fn put(&self, _: Caller, key: String, value: Vec<u8>, comment: String) -> Outcome<u64> {
        self.0.append(key, value, comment).await.map_err(|error| error.to_string())
    }

    async fn get(&self, _: Caller, key: String) -> Outcome<Option<v2::Entry>> {
        Ok(self.0.last(key).await.map_err(|error| error.to_string())?.map(entry))
    }

    async fn watch(
        &self,
        caller: Caller,
        key: String,
        version: u64,
    ) -> impl Stream<Item = Outcome<v2::Entry>> {
        let records = self.0.follow(key, version).try_flatten_stream();
        records.map_ok(entry).map_err(|error| error.to_string()).take_until(caller.draining())
    }

    async fn upload(
        &self,
        caller: Caller,
        key: String,
        mut chunks: Incoming<Vec<u8>>,
    ) -> Outcome<u64> {
        let mut value = Vec::new();
        while let Some(chunk) = chunks.next().await {
            value.extend(chunk.map_err(|error| error.to_string())?);
            if value.len() > MAX_UPLOAD_BYTES {
                return Err(format!("a value can have at most {MAX_UPLOAD_BYTES} bytes"));
            }
        }
        // An old client could not read an entry that has a comment.
        v2::Kv::put(self, caller, key, value, String::new()).await
    }
}

fn entry(Record { value, version, comment }: Record) -> v2::Entry {
    v2::Entry { value, version, comment }
}

/// The old version is the new one without comments.
impl v1::Kv for Front {
    async fn put(&self, caller: Caller, key: String, value: Vec<u8>) -> Outcome<u64> {
        v2::Kv::put(self, caller, key, value, String::new()).await
    }

    async fn get(&self, caller: Caller, key: String) -> Outcome<Option<v1::Entry>> {
        Ok(v2::Kv::get(self, caller, key).await?.map(old_entry))
    }

    async fn watch(
        &self,
        caller: Caller,
        key: String,
        version: u64,
    ) -> impl Stream<Item = Outcome<v1::Entry>> {
        v2::Kv::watch(self, caller, key, version).await.map_ok(old_entry)
    }

    async fn upload(&self, caller: Caller, key: String, chunks: Incoming<Vec<u8>>) -> Outcome<u64> {
        v2::Kv::upload(self, caller, key, chunks).await
    }
}

fn old_entry(v2::Entry { value, version, .. }: v2::Entry) -> v1::Entry {
    v1::Entry { value, version }
}
