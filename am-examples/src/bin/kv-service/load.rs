//! Clients of the first version. Each key has one writer, so a write that was lost or ran twice
//! shows in the key's version.

use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::stream;

use crate::Result;
use crate::api::v1::{Entry, KvClient};

pub static IS_OVER: AtomicBool = AtomicBool::new(false);
const LAST: &[u8] = b"last";

/// Writes and reads `key` until the run is over, and returns its last version.
pub async fn write(kv: KvClient, key: String) -> Result<u64> {
    for version in 1_u64.. {
        let is_last = IS_OVER.load(Ordering::Relaxed);
        let value = if is_last { LAST.to_vec() } else { version.to_be_bytes().to_vec() };
        assert_eq!(kv.put(key.clone(), value.clone()).await??, version);
        assert_eq!(kv.get(key.clone()).await??, Some(Entry { value, version }));
        if is_last {
            return Ok(version);
        }
    }
    Err("out of versions".into())
}

/// Uploads to `key` until the run is over, and returns its last version.
pub async fn upload(kv: KvClient, key: String) -> Result<u64> {
    let mut version = 0;
    while !IS_OVER.load(Ordering::Relaxed) {
        version += 1;
        let chunks = Vec::from_iter((0..8).map(|index| vec![version as u8 ^ index; 16 << 10]));
        let value = chunks.concat();
        assert_eq!(kv.upload(key.clone(), stream::iter(chunks)).await??, version);
        assert_eq!(kv.get(key.clone()).await??, Some(Entry { value, version }));
    }
    Ok(version)
}

/// Sees each version of `key` once, and returns the last.
pub async fn watch(kv: KvClient, key: String) -> Result<u64> {
    let mut version = 0;
    loop {
        // A server that drains ends the stream. The next goes on from where that was.
        let mut entries = kv.watch(key.clone(), version).await?;
        while let Some(entry) = entries.next().await {
            let entry = entry??;
            version += 1;
            assert_eq!(entry.version, version);
            if entry.value == LAST {
                return Ok(version);
            }
        }
    }
}
