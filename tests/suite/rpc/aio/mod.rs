//! Async clients and servers, over loopback.

mod around;
mod balance;
mod calls;
#[cfg(all(feature = "msgpack", feature = "tracing"))]
mod hostile;
mod inside;
mod load;
mod outcomes;
mod runtime;
mod staying_up;
mod streams;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use amcell::rpc::aio::{self, Caller, Client, Incoming, Server, ServerBuilder, Stream};
use futures_util::{StreamExt, stream};
use tokio::sync::Semaphore;

use crate::rig::{PATIENCE, millis};

aio::service! {
    trait Lab for LabClient {
        async fn echo(bytes: Vec<u8>) -> Vec<u8>;
        async fn zeros(count: usize) -> Vec<u8>;
        /// Waits for a permit of the gate.
        async fn wait() -> u64;
        idempotent async fn wait_again() -> u64;
        async fn explode(after_waiting: bool);
        async fn read(key: String) -> Option<String>;
        /// Calls the server `hops` further on. The last gives the time left, after it has waited if asked.
        async fn forward(address: SocketAddr, hops: u8, waits: bool) -> Option<Duration>;
        /// Holds its thread until it is cancelled.
        blocking fn hog();
        stream items(count: u64, bytes: usize) -> (u64, Vec<u8>);
        /// Adds up the lengths of this many items at most, after it has waited if asked.
        async fn measure(most: usize, waits: bool, stream chunks: Vec<u8>) -> Result<usize, String>;
        stream fn double(stream numbers: u64) -> u64;
        #[cfg(any())]
        async fn absent(value: NoSuchType);
    }
}

/// What the procedures have done.
struct Probe {
    started: AtomicU64,
    running: AtomicU64,
    items: AtomicU64,
    gate: Semaphore,
}

struct Running<'a>(&'a Probe);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.0.running.fetch_sub(1, SeqCst);
    }
}

impl Probe {
    fn enter(&self) -> (u64, Running<'_>) {
        self.running.fetch_add(1, SeqCst);
        (self.started.fetch_add(1, SeqCst), Running(self))
    }

    async fn wait(&self) -> u64 {
        let (number, _running) = self.enter();
        self.gate.acquire().await.unwrap().forget();
        number
    }

    async fn until_running(&self, count: u64) {
        until(|| self.running.load(SeqCst) == count).await;
    }
}

impl Lab for Arc<Probe> {
    async fn echo(&self, _: Caller, bytes: Vec<u8>) -> Vec<u8> {
        self.enter();
        bytes
    }

    async fn zeros(&self, _: Caller, count: usize) -> Vec<u8> {
        vec![0; count]
    }

    async fn wait(&self, _: Caller) -> u64 {
        Probe::wait(self).await
    }

    async fn wait_again(&self, _: Caller) -> u64 {
        Probe::wait(self).await
    }

    async fn explode(&self, _: Caller, after_waiting: bool) {
        if after_waiting {
            tokio::time::sleep(millis(1)).await;
        }
        std::panic::resume_unwind(Box::new(()));
    }

    async fn read(&self, caller: Caller, key: String) -> Option<String> {
        caller.metadata().get(&key).map(String::from)
    }

    async fn forward(
        &self,
        caller: Caller,
        address: SocketAddr,
        hops: u8,
        waits: bool,
    ) -> Option<Duration> {
        let _running = self.enter();
        if hops > 0 {
            return connect(address).await.forward(address, hops - 1, waits).await.ok()?;
        } else if waits {
            std::future::pending::<()>().await;
        }
        caller.time_left()
    }

    fn hog(&self, caller: Caller) {
        let _running = self.enter();
        while !caller.is_cancelled() {
            std::thread::sleep(millis(1));
        }
    }

    async fn items(
        &self,
        caller: Caller,
        count: u64,
        bytes: usize,
    ) -> impl Stream<Item = (u64, Vec<u8>)> {
        let running = self.enter().1;
        let items = stream::iter(0..count).map(move |index| {
            [&running][0].0.items.fetch_add(1, SeqCst);
            (index, vec![7; bytes])
        });
        items.take_until(caller.draining())
    }

    async fn measure(
        &self,
        _: Caller,
        most: usize,
        waits: bool,
        chunks: Incoming<Vec<u8>>,
    ) -> Result<usize, String> {
        let _running = self.enter();
        if waits {
            self.gate.acquire().await.unwrap().forget();
        }
        let (mut chunks, mut bytes) = (chunks.take(most), 0);
        while let Some(chunk) = chunks.next().await {
            bytes += chunk.map_err(|error| error.to_string())?.len();
        }
        Ok(bytes)
    }

    async fn double(&self, _: Caller, numbers: Incoming<u64>) -> impl Stream<Item = u64> {
        numbers.map(|number| number.map_or(0, |number| 2 * number))
    }
}

fn lab() -> (ServerBuilder, Arc<Probe>) {
    let [started, running, items] = [0; 3].map(AtomicU64::new);
    let probe = Arc::new(Probe { started, running, items, gate: Semaphore::new(0) });
    (Server::builder().serve(Arc::clone(&probe).into_service()), probe)
}

async fn connect(address: SocketAddr) -> LabClient {
    let client = Client::builder().address(address).connect_timeout(PATIENCE);
    LabClient::new(client.connect().await.unwrap())
}

/// For a test that needs some steps to end within a timeout, which a busy machine may not allow.
/// `test` says whether they did, and is otherwise run again with a longer timeout.
async fn with_enough_time(test: impl AsyncFn(Duration) -> bool) {
    for doublings in 0..7 {
        if test(millis(200 << doublings)).await {
            return;
        }
    }
    panic!("no timeout was long enough");
}

async fn start(
    settings: impl FnOnce(ServerBuilder) -> ServerBuilder,
) -> (Server, Arc<Probe>, LabClient) {
    let (builder, probe) = lab();
    let server = settings(builder).bind("127.0.0.1:0").await.unwrap();
    let client = connect(server.local_addr()).await;
    (server, probe, client)
}

#[track_caller]
fn until(mut is_so: impl FnMut() -> bool) -> impl Future<Output = ()> {
    let (start, place) = (Instant::now(), std::panic::Location::caller());
    async move {
        while !is_so() {
            assert!(start.elapsed() < PATIENCE / 3, "waited in vain at {place}");
            tokio::time::sleep(millis(1)).await;
        }
    }
}

#[track_caller]
fn until_async(mut is_so: impl AsyncFnMut() -> bool) -> impl Future<Output = ()> {
    let (start, place) = (Instant::now(), std::panic::Location::caller());
    async move {
        while !is_so().await {
            assert!(start.elapsed() < PATIENCE / 3, "waited in vain at {place}");
            tokio::time::sleep(millis(1)).await;
        }
    }
}

/// Waits until `count` is `expected`, and sees that it stays so while calls go to and fro.
async fn settles_at(count: &AtomicU64, expected: u64, lab: &LabClient) {
    until(|| count.load(SeqCst) >= expected).await;
    for _ in 0..20 {
        lab.zeros(1).await.unwrap();
        tokio::time::sleep(millis(1)).await;
    }
    assert_eq!(count.load(SeqCst), expected);
}
