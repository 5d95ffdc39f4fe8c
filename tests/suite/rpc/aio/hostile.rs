//! A relay between an async client and its server, which changes, drops and repeats their messages.
//!
//! The seeded test and the fuzzer in `tests/fuzz` both run [`play`]. Both ends make valid messages of every
//! kind, so the script need only say what happens to each.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use amcell::rpc::__macros::{Kind, LIST, Listed, Procedure};
use amcell::rpc::aio::__macros::Draft;
use amcell::rpc::aio::{self, Caller, Client, Incoming, Server, Stream};
use amcell::rpc::{Result, Tracing};
use amcell::sim::{Faults, Network};
use amcell::{Builder, Endpoint, Peer, ReplyId, RequestId};
use futures_util::{StreamExt, future, stream};

type Entry = (String, Vec<u8>, Option<f32>);

aio::service! {
    trait Store for StoreClient {
        async fn echo(entry: Entry) -> Entry;
        async fn count(stream entries: Entry) -> usize;
        stream repeat(entry: Entry) -> Entry;
        stream mirror(stream entries: Entry) -> Entry;
    }
}

aio::service! {
    trait Named for NamedClient as MessagePack {
        async fn sum(start: f32, more: u8 = 1, stream numbers: f32) -> f32;
    }
}

impl Store for () {
    async fn echo(&self, _: Caller, entry: Entry) -> Entry {
        entry
    }

    async fn count(&self, _: Caller, entries: Incoming<Entry>) -> usize {
        entries.count().await
    }

    async fn repeat(&self, _: Caller, entry: Entry) -> impl Stream<Item = Entry> {
        stream::repeat(entry).take(3)
    }

    async fn mirror(&self, _: Caller, entries: Incoming<Entry>) -> impl Stream<Item = Entry> {
        entries.map(Result::unwrap_or_default)
    }
}

impl Named for () {
    async fn sum(&self, _: Caller, start: f32, _: u8, numbers: Incoming<f32>) -> f32 {
        numbers.fold(start, async |sum, number| sum + number.unwrap_or_default()).await
    }
}

/// All that a client sends.
const REQUESTS: [&str; 10] = [
    "Store.echo/Postcard",
    "Store.count/Postcard",
    "Store.repeat/Postcard",
    "Store.mirror/Postcard",
    "Named.sum/MessagePack",
    "amcell.rpc.list/Postcard",
    "amcell.rpc.ping/Postcard",
    "amcell.rpc.steer",
    "amcell.rpc.upload",
    "amcell.rpc.long-answers",
];
const ANSWER: ReplyId<[u8]> = ReplyId::named("amcell.rpc.answer");
const LATE_ANSWER: RequestId<[u8]> = RequestId::named("amcell.rpc.late-answer");
const SERVER: &str = "10.0.0.1:1";
const RELAY: &str = "10.0.0.2:1";
/// How many kinds of call the client makes.
const CALLS: usize = 7;
const TIMEOUT: Duration = Duration::from_millis(60);

/// A procedure as `amcell call` has it, whose values have been typed.
static AS_TYPED: LazyLock<&Procedure> = LazyLock::new(|| {
    Procedure::by_name::<(String, f64)>("Named.sum", Kind { is_stream: false, has_upload: true })
});

struct Relay {
    /// The fuzzer's bytes. After them, messages pass unchanged.
    script: std::vec::IntoIter<u8>,
    server: Option<Peer>,
    /// The channel that each call has come by.
    callers: BTreeMap<[u8; 4], Peer>,
}

impl Relay {
    fn below(&mut self, limit: usize) -> usize {
        usize::from(self.script.next().unwrap_or(0)) % limit
    }

    /// What is passed on in place of `message`.
    fn tamper(&mut self, message: &[u8]) -> Vec<Vec<u8>> {
        let mut bytes = message.to_vec();
        let choice = self.below(32);
        let at = if choice < 24 { 0 } else { self.below(bytes.len() + 1) };
        match choice {
            ..24 => {}
            24 => return Vec::new(),
            25 => return vec![bytes; 2 + self.below(3)],
            26 => bytes.truncate(at),
            27 => bytes = [&bytes[..at], &bytes[at..].repeat(self.below(64))].concat(),
            _ => {
                let new = Vec::from_iter((0..=self.below(4)).map(|_| self.below(256) as u8));
                bytes.splice(at..bytes.len().min(at + self.below(5)), new);
            }
        }
        vec![bytes]
    }

    fn answer(&mut self, context: &mut amcell::Context, message: &[u8]) {
        let caller = message.first_chunk().and_then(|number| self.callers.get(number)).copied();
        for message in self.tamper(message) {
            _ = caller.map(|caller| context.post(caller, LATE_ANSWER, &message));
        }
    }
}

fn start_relay(network: &Network, script: &[u8]) -> Endpoint {
    let mut builder = Endpoint::builder();
    let script = Vec::from(script).into_iter();
    let relay = builder.state(Relay { script, server: None, callers: BTreeMap::new() });
    for id in REQUESTS.map(RequestId::<[u8]>::named) {
        builder.on_request_with(id, relay, move |relay, mut request, message| {
            relay.callers.extend(message.first_chunk().map(|&number| (number, request.peer())));
            for message in relay.tamper(message) {
                _ = request.post(relay.server.unwrap(), id, &message);
            }
        });
    }
    builder.on_reply_with(ANSWER, relay, |relay, mut reply, message| {
        relay.answer(&mut reply, message)
    });
    builder.on_request_with(LATE_ANSWER, relay, |relay, mut request, message| {
        relay.answer(&mut request, message)
    });
    builder.on_returned(|_, _| {}).encrypt(false);
    let mut endpoint = builder.bind_simulated(network, RELAY).unwrap();
    endpoint[relay].server = Some(endpoint.start_connect(SERVER).unwrap());
    endpoint
}

async fn call(client: &Client, choice: usize) -> Result<()> {
    let store = StoreClient::new(client.clone());
    let entry = || ("key".to_owned(), vec![1, 2, 3], Some(0.5));
    let entries = || stream::repeat(entry()).take(3);
    let numbers = stream::iter([1.0, 2.5]);
    let mut items = match choice {
        0 => return store.echo(entry()).await.map(drop),
        1 => return store.count(entries()).timeout(TIMEOUT).await.map(drop),
        2 => store.repeat(entry()).timeout(TIMEOUT).await?,
        3 => store.mirror(entries()).metadata("tracestate", "a=1").timeout(TIMEOUT).await?,
        4 => {
            return NamedClient::new(client.clone())
                .sum(0.5, 1, numbers)
                .timeout(TIMEOUT)
                .await
                .map(drop);
        }
        5 => {
            let draft =
                Draft::new(client, *AS_TYPED, false, ("start", 0.1)).upload(stream::empty::<f64>());
            return draft.with_result::<f32>().timeout(TIMEOUT).await.map(drop);
        }
        _ => {
            return Draft::new(client, LIST, true, ()).with_result::<Vec<Listed>>().await.map(drop);
        }
    };
    while items.next().await.transpose()?.is_some() {}
    Ok(())
}

/// Runs `work` while the network's clock and tokio's move on together. Panics if it takes over 5 s of those.
async fn beside<T>(network: &Network, relay: &mut Endpoint, work: impl Future<Output = T>) -> T {
    let tick = async {
        for _ in 0..2500 {
            network.sleep(Duration::from_millis(2)).unwrap();
            relay.poll().unwrap();
            tokio::time::advance(Duration::from_millis(2)).await;
        }
    };
    tokio::select! {
        biased;
        outcome = work => outcome,
        () = tick => panic!("a call hangs, or the server holds one for ever"),
    }
}

/// Follows `script`, and panics unless all calls end, and the server then holds nothing and serves others.
/// Returns which kinds of call have succeeded through the relay.
pub fn play(script: &[u8]) -> [bool; CALLS] {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    let network = Arc::new(Network::new(0, Faults::none()));
    fn on_host(network: &Arc<Network>, host: u8) -> impl Fn(&mut Builder) -> &mut Builder + use<> {
        let network = Arc::clone(network);
        move |builder| {
            builder.simulate(Arc::clone(&network), [10, 0, 0, host].into());
            builder.encrypt(false).close_timeout(Duration::ZERO)
        }
    }
    let client = |host, address| {
        let builder = Client::builder().address(address).configure(on_host(&network, host));
        builder.spin(Duration::ZERO).timeout(TIMEOUT)
    };
    runtime.unwrap().block_on(async {
        let server =
            Server::builder().serve(Store::into_service(())).serve(Named::into_service(()));
        let server = server.offer_list().intercept(Tracing::new()).spin(Duration::ZERO);
        let server = server.configure(on_host(&network, 1)).bind(SERVER).await.unwrap();
        let mut relay = start_relay(&network, script);
        let relayed = client(3, RELAY).start_connect().unwrap();
        let calls = future::join_all((0..CALLS).map(|choice| call(&relayed, choice)));
        let outcomes = beside(&network, &mut relay, calls).await;

        Vec::from_iter(relay.peers()).into_iter().for_each(|peer| relay.disconnect(peer));
        drop(relayed);
        let direct = client(4, SERVER).start_connect().unwrap();
        let check = async {
            call(&direct, 3).await.unwrap();
            while server.peers().await.iter().any(|peer| peer.calls + peer.held_bytes > 0) {}
        };
        beside(&network, &mut relay, check).await;
        std::array::from_fn(|choice| outcomes[choice].is_ok())
    })
}

#[test]
fn no_relay_breaks_an_async_client_or_server() {
    assert_eq!(play(&[]), [true; CALLS]);
    let seeds = crate::rig::seeds(0..200);
    let failures = seeds.clone().map(|seed| {
        let mut script = vec![0; 200];
        fastrand::Rng::with_seed(seed).fill(&mut script);
        let outcomes = crate::rig::without_panics(|| play(&script));
        outcomes
            .unwrap_or_else(|| panic!("script seed {seed}"))
            .iter()
            .filter(|&&is_ok| !is_ok)
            .count()
    });
    assert!(failures.sum::<usize>() >= seeds.count() / 2);
}
