//! Traits that programs rely on, and that a change to a private field could take away.

use std::fmt::Debug;
use std::hash::Hash;

use amcell::{job, rpc, splitc};

fn is_handle<T: Copy + Debug + Eq + Hash + Send + Sync>() {}
fn is_error<T: std::error::Error + Send + Sync + 'static>() {}
fn is_shared<T: Debug + Send + Sync>() {}
fn is_movable<T: Debug + Send>() {}

/// The compiler makes these checks.
const _: &[fn()] = &[
    is_handle::<amcell::Peer>,
    is_handle::<amcell::State<f64>>,
    is_handle::<amcell::RequestId<[f64]>>,
    is_handle::<amcell::Event>,
    is_handle::<rpc::Rpc>,
    is_handle::<job::Job>,
    is_handle::<splitc::Memory>,
    is_handle::<splitc::Spread<f64>>,
    is_handle::<splitc::Mapped<f64>>,
    is_shared::<job::Pending<()>>,
    is_shared::<job::Pending<Vec<f64>>>,
    is_handle::<splitc::GlobalPtr<f64>>,
    is_error::<amcell::Error>,
    is_error::<amcell::Returned>,
    is_error::<rpc::Error>,
    is_error::<job::Error>,
    is_error::<splitc::Error>,
    is_shared::<rpc::Handle>,
    is_shared::<rpc::Ticket<u8>>,
    is_shared::<rpc::Stream<u8>>,
    is_shared::<rpc::Promise<u8>>,
    is_movable::<rpc::Responder<u8>>,
    is_movable::<rpc::Sink<u8>>,
    is_movable::<amcell::Builder>,
    is_movable::<amcell::Endpoint>,
];

#[cfg(feature = "tokio")]
const _: &[fn()] = &[
    is_shared::<rpc::aio::Client>,
    is_shared::<rpc::aio::Server>,
    is_shared::<rpc::aio::PeerStatus>,
    is_shared::<rpc::aio::Caller>,
    is_shared::<rpc::aio::Streaming<u8>>,
    is_shared::<rpc::aio::Incoming<u8>>,
    is_movable::<rpc::aio::Call<u8>>,
    is_movable::<rpc::aio::ClientBuilder>,
    is_movable::<rpc::aio::ServerBuilder>,
];
