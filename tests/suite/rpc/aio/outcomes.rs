//! What a client is told of a call is true, whichever way the call has gone.

use amcell::rpc::{Error, Rpc};
use amcell::{Endpoint, Outcome, Peer};

use super::*;
use crate::rig::{Rig, builder, returned};

/// A polled client, which can make one-way calls.
fn polled(address: SocketAddr) -> (Endpoint, Peer, impl Fn(&mut Endpoint)) {
    amcell::rpc::service! { trait Lab for OneWayClient { fn wait() -> u64; } }
    let mut builder = builder();
    let rpc = Rpc::install(builder.close_timeout(PATIENCE));
    let mut endpoint = Rig::Udp.bind(builder);
    let peer = endpoint.connect(address).unwrap();
    (endpoint, peer, move |endpoint| OneWayClient::new(rpc, peer).wait().one_way(endpoint).unwrap())
}

#[tokio::test]
async fn a_call_that_may_have_run_is_never_said_to_be_safe_to_retry() {
    let refusing = lab().0.intercept(|_: &mut amcell::rpc::CallInfo| Err("not today".into()));
    let refusing = refusing.bind("127.0.0.1:0").await.unwrap();
    for (second, words) in [(None, "may have run"), (Some(refusing.local_addr()), "not today")] {
        let mut doomed = tokio::runtime::Builder::new_multi_thread();
        let doomed = doomed.worker_threads(1).enable_all().build().unwrap();
        let (builder, probe) = lab();
        let first = doomed.spawn(builder.bind("127.0.0.1:0")).await.unwrap().unwrap();
        let mut client = Client::builder().address(first.local_addr());
        client = match second {
            Some(address) => client.address(address).retry_for(PATIENCE),
            None => client.retry_for(millis(50)),
        };
        let call = tokio::spawn(LabClient::new(client.connect().await.unwrap()).wait_again());
        probe.until_running(1).await;
        doomed.shutdown_background();
        let error = call.await.unwrap().unwrap_err();
        assert!(!error.is_safe_to_retry() && error.to_string().contains(words), "{error}");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_streams_of_a_dropped_server_end_with_an_error() {
    aio::service! { trait Feed for FeedClient { stream prices() -> u64; } }
    impl Feed for () {
        async fn prices(&self, caller: Caller) -> impl Stream<Item = u64> {
            stream::pending().take_until(caller.draining())
        }
    }
    for _ in 0..10 {
        let server =
            Server::builder().serve(Feed::into_service(())).bind("127.0.0.1:0").await.unwrap();
        let client = Client::builder().address(server.local_addr()).connect_timeout(PATIENCE);
        let feed = FeedClient::new(client.connect().await.unwrap());
        let all = futures_util::future::try_join_all((0..20).map(|_| feed.prices())).await.unwrap();
        drop(server);
        for mut prices in all {
            assert!(matches!(prices.next().await, Some(Err(Error::Failed { .. }))));
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn one_way_calls_wait_for_a_slow_server_and_all_run() {
    const CALLS: u64 = 30_000;
    let (server, probe, _) = start(|it| it).await;
    let (address, sent) = (server.local_addr(), Arc::new(AtomicU64::new(0)));
    let count = Arc::clone(&sent);
    let sender = tokio::task::spawn_blocking(move || {
        let (mut endpoint, peer, call) = polled(address);
        for _ in 0..CALLS {
            call(&mut endpoint);
            count.fetch_add(1, SeqCst);
        }
        endpoint.close(peer)
    });
    // No procedure ends until the sender has stopped, whether it waits or has sent all.
    let mut before = 0;
    while before == 0 || sent.load(SeqCst) > before {
        before = sent.load(SeqCst);
        tokio::time::sleep(millis(100)).await;
    }
    probe.gate.add_permits(CALLS as usize);
    sender.await.unwrap().unwrap();
    server.drain(PATIENCE).await.unwrap();
    assert_eq!(probe.started.load(SeqCst), CALLS);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn one_way_calls_that_a_server_has_queued_come_back_if_it_stops() {
    let (server, probe, _) = start(|it| it.max_running(1)).await;
    let (mut endpoint, peer, call) = polled(server.local_addr());
    (0..5).for_each(|_| call(&mut endpoint));
    endpoint.wait_handled(peer).unwrap();
    probe.until_running(1).await;
    drop(server);
    let back = returned(endpoint.close(peer));
    assert_eq!(back.len(), 5);
    assert!(back.iter().all(|call| call.outcome() != Outcome::NotRun));
    assert_eq!(back.iter().filter(|call| call.outcome() == Outcome::Ran).count(), 1);
}

#[tokio::test]
async fn an_upload_that_only_one_side_declares_does_not_run() {
    let (server, probe, _) = start(|it| it).await;
    aio::service! {
        trait Lab for OtherClient {
            async fn echo(bytes: Vec<u8>, stream more: u8) -> Vec<u8>;
            async fn measure(most: usize, waits: bool) -> Result<usize, String>;
            stream double(stream numbers: i64) -> u64;
        }
    }
    let client = Client::builder().address(server.local_addr()).connect_timeout(PATIENCE);
    let other = OtherClient::new(client.connect().await.unwrap());
    let errors = [
        other.echo(Vec::new(), stream::iter([1])).await.unwrap_err(),
        other.measure(1, false).await.unwrap_err(),
    ];
    assert!(errors.iter().all(|error| error.to_string().contains("definitions differ")));
    assert_eq!(probe.started.load(SeqCst), 0);
    // The procedure answers an item that is an error with 0.
    let mut doubled = other.double(stream::iter([-51])).await.unwrap();
    assert_eq!(doubled.next().await.unwrap().unwrap(), 0);
}

#[cfg(feature = "tower")]
#[tokio::test]
async fn a_polled_service_cannot_get_round_the_layers() {
    amcell::rpc::service! { trait Polled for Unused { fn run(); } }
    impl Polled for () {
        fn run(&mut self, _: &mut amcell::rpc::Caller) {}
    }
    let with_polled = || {
        lab().0.configure(|endpoint| {
            Polled::serve((), endpoint);
            endpoint
        })
    };
    let refuse = |_: aio::tower::Request| Err::<aio::tower::Request, _>("no");
    let guarded = with_polled().layer(tower::filter::FilterLayer::new(refuse));
    assert!(guarded.bind("127.0.0.1:0").await.unwrap_err().to_string().contains("polled service"));
    drop(with_polled().bind("127.0.0.1:0").await.unwrap());
}

#[cfg(feature = "tower")]
#[tokio::test]
async fn a_layer_cannot_say_that_a_call_which_ran_did_not() {
    let busy = || {
        let replace = |_| Err::<aio::tower::Response, tower::BoxError>(Error::Busy.into());
        tower::util::MapResultLayer::new(replace)
    };
    let (server, probe, _) = start(|it| it).await;
    let client = Client::builder().address(server.local_addr()).connect_timeout(PATIENCE);
    let lab = LabClient::new(client.layer(busy()).connect().await.unwrap());
    let error = lab.echo(Vec::new()).await.unwrap_err();
    assert!(!error.is_safe_to_retry() && probe.started.load(SeqCst) == 1, "{error}");
}
