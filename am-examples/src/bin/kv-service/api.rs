//! The service that clients call, in two versions. With MessagePack, each talks to the other.

/// A failure of the tier behind the service.
pub type Outcome<T> = Result<T, String>;

/// What the clients were built with.
pub mod v1 {
    use serde::{Deserialize, Serialize};

    use super::Outcome;

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    pub struct Entry {
        pub value: Vec<u8>,
        pub version: u64,
    }

    amcell::rpc::aio::service! {
        pub trait Kv for KvClient as MessagePack {
            /// Gives the key's new version, which is one more than its last.
            async fn put(key: String, value: Vec<u8>) -> Outcome<u64>;
            idempotent async fn get(key: String) -> Outcome<Option<Entry>>;
            /// The key's versions after `version`, until the server drains.
            stream watch(key: String, version: u64) -> Outcome<Entry>;
            /// As `put`, for a value that comes in pieces.
            async fn upload(key: String, stream chunks: Vec<u8>) -> Outcome<u64>;
        }
    }
}

/// Adds a field and an argument.
pub mod v2 {
    use serde::{Deserialize, Serialize};

    use super::Outcome;

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    pub struct Entry {
        pub value: Vec<u8>,
        pub version: u64,
        #[serde(default)]
        pub comment: String,
    }

    amcell::rpc::aio::service! {
        pub trait Kv for KvClient as MessagePack {
            async fn put(key: String, value: Vec<u8>, comment: String = String::new()) -> Outcome<u64>;
            idempotent async fn get(key: String) -> Outcome<Option<Entry>>;
            stream watch(key: String, version: u64) -> Outcome<Entry>;
            async fn upload(key: String, stream chunks: Vec<u8>) -> Outcome<u64>;
        }
    }
}
