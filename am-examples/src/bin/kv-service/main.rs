//! A key-value service on tokio, which is upgraded under load: `kv-service`.
//!
//! Clients call a first tier, which checks their token, keeps metrics and calls a store. The first
//! tier is drained, and a version with a new field takes its address. No call may fail or run twice.

mod api;
mod around;
mod front;
mod load;
mod store;

use std::sync::atomic::Ordering;
use std::time::Duration;

use amcell::rpc::aio::{Client, Server, ServerBuilder};
use amcell::rpc::{self, Error};
use tokio::task::JoinSet;

use api::{v1, v2};
use around::{Metrics, require_token, send_token};
use front::Front;
use store::{Memory, Store, StoreClient};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const TOKEN: &str = "open sesame";
const CLIENTS: usize = 4;
const WRITERS_EACH: usize = 16;

fn front_tier(metrics: &Metrics) -> ServerBuilder {
    let endpoints = if cfg!(target_os = "linux") { 2 } else { 1 };
    Server::builder()
        .endpoints(endpoints)
        .intercept(metrics.clone())
        .intercept(require_token(TOKEN))
}

async fn connect(server: &Server, token: &'static str) -> rpc::Result<Client> {
    let builder = Client::builder().address(server.local_addr()).intercept(send_token(token));
    builder.timeout(Duration::from_secs(30)).connect().await
}

/// Waits until a server has answered a good many calls of each kind, unless a client ends first.
async fn under_load(metrics: &Metrics, clients: &mut JoinSet<Result<u64>>) -> Result<()> {
    let served = |name| metrics.tallies().get(name).map_or(0, |tally| tally.served);
    while served("Kv.put") < 5000 || served("Kv.upload") < 10 {
        if let Ok(ended) = tokio::time::timeout(Duration::from_millis(5), clients.join_next()).await
        {
            return Err(format!("a client has ended early: {ended:?}").into());
        }
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let store_server =
        Server::builder().serve(Memory::default().into_service()).bind("127.0.0.1:0").await?;
    let store = StoreClient::new(Client::connect(store_server.local_addr()).await?);
    let metrics = [Metrics::default(), Metrics::default()];
    let old = front_tier(&metrics[0]).serve(v1::Kv::into_service(Front(store.clone())));
    let old = old.bind("127.0.0.1:0").await?;

    let stranger = v1::KvClient::new(connect(&old, "let me in").await?);
    assert!(matches!(stranger.get("0/0".into()).await, Err(Error::Refused { .. })));
    let mut writers = JoinSet::new();
    let mut watchers = JoinSet::new();
    for client in 0..CLIENTS {
        let kv = v1::KvClient::new(connect(&old, TOKEN).await?);
        for writer in 0..WRITERS_EACH {
            writers.spawn(load::write(kv.clone(), format!("{client}/{writer}")));
        }
        writers.spawn(load::upload(kv.clone(), format!("{client}/file")));
        watchers.spawn(load::watch(kv, format!("{client}/0")));
    }
    under_load(&metrics[0], &mut writers).await?;

    // A new client can already talk to the old server, which refuses only what it would lose.
    let new_kv = v2::KvClient::new(connect(&old, TOKEN).await?);
    let put_motto = |comment: &str| new_kv.put("motto".into(), b"cells".to_vec(), comment.into());
    put_motto("").await??;
    assert!(matches!(put_motto("by a new client").await, Err(Error::InvalidArguments { .. })));

    let address = old.local_addr();
    old.drain(Duration::from_secs(30)).await?;
    let new =
        front_tier(&metrics[1]).serve(v2::Kv::into_service(Front(store))).bind(address).await?;
    under_load(&metrics[1], &mut writers).await?;
    put_motto("by a new client").await??;
    let motto = new_kv.get("motto".into()).await??.ok_or("the key is gone")?;
    assert_eq!(motto.comment, "by a new client");

    load::IS_OVER.store(true, Ordering::Relaxed);
    let writes = writers.join_all().await.into_iter().sum::<Result<u64>>()? + 2;
    let watched = watchers.join_all().await.into_iter().sum::<Result<u64>>()?;
    new.drain(Duration::from_secs(30)).await?;
    store_server.drain(Duration::from_secs(30)).await?;

    let mut writes_served = 0;
    for (version, metrics) in (1..).zip(metrics) {
        for (&name, tally) in metrics.tallies().iter() {
            let served = tally.served;
            let turned_away = tally.turned_away;
            let mean = tally.time / served.max(1);
            println!(
                "v{version} {name:<10}{served:>7} served in {mean:>9.2?} each,{turned_away:>4} turned away"
            );
            writes_served += if ["Kv.put", "Kv.upload"].contains(&name) { served } else { 0 };
        }
    }
    assert_eq!(u64::from(writes_served), writes);
    println!(
        "kv-service: ok, {writes} writes ran once each across the upgrade, and {watched} were watched"
    );
    Ok(())
}
