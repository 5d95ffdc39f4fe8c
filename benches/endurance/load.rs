//! The server and its clients, which check all that they receive.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use amcell::publish::Topic;
use amcell::rpc::aio::{self, Caller, Client, Incoming, Server, Stream};
use amcell::{Builder, Endpoint, Event, Key, Peer, ReplyId, RequestId, Waiting, rpc};
use futures_util::stream;

pub const PEER_TIMEOUT: Duration = Duration::from_secs(4);
pub const COUNTED: [&str; 6] =
    ["requests", "replies", "calls", "published", "failed calls", "lost connections"];
/// The counts before this one must go on rising.
pub const FIRST_FAILURE: usize = 4;
pub static COUNTS: [AtomicU64; 6] = [const { AtomicU64::new(0) }; 6];

/// Each word of a request is its number on its channel, and the reply has the same words.
const ECHO: RequestId<[u64]> = RequestId::named("echo");
const ECHOED: ReplyId<[u64]> = ReplyId::named("echoed");
/// Each word is the message's number in its topic. Only the odd ones can be replaced.
const NEWS: RequestId<[u64]> = RequestId::named("news");
const TASKS: usize = 4;

fn count(name: &str) {
    COUNTS[COUNTED.iter().position(|it| *it == name).expect("it is counted")].fetch_add(1, Relaxed);
}

/// From 1 to 131,072, and mostly small.
fn any_size(rng: &mut fastrand::Rng) -> usize {
    1 + (rng.usize(..1 << 17) >> rng.u8(..60).min(17))
}

fn configure(builder: &mut Builder) -> &mut Builder {
    builder.key(Key::from_bytes([7; 32])).encrypt(true).peer_timeout(Some(PEER_TIMEOUT))
}

/// Adds handlers that check that each channel's messages count up from 0.
fn add_handlers(builder: &mut Builder) {
    fn check(next: &mut HashMap<Peer, u64>, peer: Peer, words: &[u64]) {
        let next = next.entry(peer).or_default();
        assert!(!words.is_empty() && words.iter().all(|word| word == next), "{next} is missing");
        *next += 1;
    }
    let next = builder.state(HashMap::new());
    let news = Topic::install(builder, NEWS, 1 << 20);
    let mut published = 0;
    builder.on_request_with(ECHO, next, move |next, mut request, words| {
        let peer = request.peer();
        check(next, peer, words);
        if words[0] == 0 {
            news.subscribe(&mut request, peer).expect("its request is running");
        }
        published += 1;
        let message = &[published; 200][..words.len().min(200)];
        let outcome = match published % 2 {
            0 => news.publish(&mut request, message),
            _ => news.publish_newest(&mut request, published % 8, message),
        };
        outcome.expect("every subscriber takes so much");
        request.reply(ECHOED, words);
        count("requests");
    });
    builder.on_reply_with(ECHOED, next, |next, reply, words| {
        check(next, reply.peer(), words);
        count("replies");
    });
    let last_even = builder.state(HashMap::new());
    builder.on_request_with(NEWS, last_even, |last_even, request, words| {
        assert!(words.iter().all(|&word| word == words[0]));
        if words[0] % 2 == 0 {
            let last = last_even.insert(request.peer(), words[0]);
            assert!(
                last.is_none_or(|last| last + 2 == words[0]),
                "{last:?} is followed by {}",
                words[0]
            );
        }
        count("published");
    });
    builder.on_event_with(next, move |next, context, event| {
        if let Event::Disconnected(peer, _) = event {
            next.remove(&peer);
            context[last_even].remove(&peer);
        }
    });
}

aio::service! {
    trait Work for WorkClient {
        async fn once(task: usize, serial: u64, bytes: Vec<u8>) -> Vec<u8>;
        async fn sum(stream numbers: u64) -> Option<u64>;
        stream count_up() -> u64;
    }
}

/// The serial number of each task's last call.
struct Worker([AtomicU64; TASKS]);

impl Work for Worker {
    async fn once(&self, _: Caller, task: usize, serial: u64, bytes: Vec<u8>) -> Vec<u8> {
        assert_ne!(self.0[task].swap(serial, Relaxed), serial, "a call has run twice");
        bytes
    }

    async fn sum(&self, _: Caller, mut numbers: Incoming<u64>) -> Option<u64> {
        let mut sum = 0;
        while let Some(number) = numbers.next().await {
            sum += number.ok()?;
        }
        Some(sum)
    }

    async fn count_up(&self, _: Caller) -> impl Stream<Item = u64> {
        stream::iter(0..)
    }
}

pub async fn server() -> rpc::Result<Server> {
    let server =
        Server::builder().serve(Worker(Default::default()).into_service()).configure(|it| {
            add_handlers(it);
            configure(it)
        });
    server.endpoints(2).bind("127.0.0.1:0").await
}

/// Sends for ever on a connection and on channels that come and go, and connects again after a loss.
pub fn polled_client(server: SocketAddr, seed: u64, shares_memory: bool) {
    let (mut builder, mut rng) = (Endpoint::builder(), fastrand::Rng::with_seed(seed));
    configure(builder.shared_memory(shares_memory).waiting(Waiting::Sleep).on_returned(|_, _| {}));
    add_handlers(&mut builder);
    let mut endpoint = builder.bind("127.0.0.1:0").expect("loopback has a free port");
    let mut use_connection = |endpoint: &mut Endpoint| -> amcell::Result<()> {
        let mut channels = [(endpoint.connect(server)?, 0); 2];
        loop {
            channels[1] = (endpoint.open_channel(channels[0].0)?, 0);
            for _ in 0..rng.u8(..) {
                let (peer, sent) = &mut channels[rng.usize(..2)];
                endpoint.batch(*peer, ECHO, &vec![*sent; any_size(&mut rng)])?;
                *sent += 1;
                endpoint.poll_for(Duration::from_millis(rng.u64(..8).saturating_sub(4)))?;
            }
            if rng.bool() {
                endpoint.close(channels[1].0)?;
            } else {
                endpoint.disconnect(channels[1].0);
            }
        }
    };
    loop {
        let _ = use_connection(&mut endpoint);
        count("lost connections");
        // A connection that is only in doubt must not be taken for a new one.
        Vec::from_iter(endpoint.peers()).into_iter().for_each(|peer| endpoint.disconnect(peer));
        endpoint.poll_for(Duration::from_millis(100)).expect("the socket works");
    }
}

/// Starts tasks that call, upload, and read streams that they drop halfway.
pub fn async_client(server: SocketAddr) -> Result<(), crate::Failure> {
    let client = Client::builder().address(server).configure(configure).start_connect()?;
    for task in 0..TASKS {
        let (work, mut rng) =
            (WorkClient::new(client.clone()), fastrand::Rng::with_seed(task as u64));
        tokio::spawn(async move {
            for serial in 1.. {
                let (size, timeout) = (any_size(&mut rng), Duration::from_millis(rng.u64(..2000)));
                let outcome = call(&work, (task, serial), size, timeout).await;
                count(if outcome.is_ok() { "calls" } else { "failed calls" });
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        });
    }
    Ok(())
}

async fn call(
    work: &WorkClient,
    (task, serial): (usize, u64),
    size: usize,
    timeout: Duration,
) -> rpc::Result<()> {
    let items = size as u64 / 64;
    match serial % 16 {
        0 => {
            let sum = work.sum(stream::iter(0..items)).timeout(timeout).await?;
            assert!(sum.is_none_or(|sum| sum == (0..items).sum::<u64>()));
        }
        1 => {
            let mut numbers = work.count_up().timeout(timeout).await?;
            for expected in 0..items {
                assert_eq!(numbers.next().await.transpose()?, Some(expected));
            }
        }
        _ => {
            let bytes = vec![serial as u8; size];
            assert!(work.once(task, serial, bytes.clone()).timeout(timeout).await? == bytes);
        }
    }
    Ok(())
}
