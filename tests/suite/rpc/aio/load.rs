//! One client's load, and what the other clients of its server see of it.

use amcell::rpc::Rpc;
use tokio::task::JoinSet;

use super::*;

#[tokio::test]
async fn a_client_whose_uploads_never_end_leaves_a_place_for_every_other() {
    let (server, probe, greedy) = start(|server| server.max_running(64)).await;
    let mut uploads = JoinSet::new();
    for _ in 0..200 {
        uploads.spawn(greedy.measure(1, false, stream::pending()).into_future());
    }
    probe.until_running(64 - 8 + 1).await;
    for _ in 0..10 {
        let polite = connect(server.local_addr()).await;
        polite.zeros(1).timeout(PATIENCE / 3).await.unwrap();
    }
    assert_eq!(probe.running.load(SeqCst), 64 - 8 + 1);
}

#[tokio::test]
async fn connections_take_turns_for_a_place_however_many_calls_each_has() {
    let (server, probe, greedy) = start(|server| server.max_running(1)).await;
    let mut calls = JoinSet::new();
    for _ in 0..100 {
        calls.spawn(greedy.wait().into_future());
    }
    probe.until_running(1).await;
    let polite = tokio::spawn(connect(server.local_addr()).await.wait().into_future());
    // Each turn leaves time for the other client's call to arrive.
    while !polite.is_finished() {
        probe.gate.add_permits(1);
        tokio::time::sleep(millis(20)).await;
    }
    assert!(polite.await.unwrap().unwrap() < 100);
}

#[tokio::test]
async fn results_that_come_together_wait_for_their_own_client_and_for_no_other() {
    const CALLS: u64 = 60;
    const BYTES: usize = 1 << 20;
    aio::service! { trait Depot for DepotClient { async fn fetch(bytes: usize) -> Vec<u8>; } }
    impl Depot for Arc<Probe> {
        async fn fetch(&self, _: Caller, bytes: usize) -> Vec<u8> {
            Probe::wait(self).await;
            self.items.fetch_add(1, SeqCst);
            vec![0; bytes]
        }
    }
    let (builder, probe) = lab();
    let builder = builder.serve(Depot::into_service(Arc::clone(&probe)));
    let server = builder.max_pending_bytes(16 * BYTES).bind("127.0.0.1:0").await.unwrap();

    mod polled {
        amcell::rpc::service! { pub trait Depot for DepotClient { fn fetch(bytes: usize) -> Vec<u8>; } }
    }
    let mut builder = crate::rig::builder();
    let (rpc, mut endpoint) = (Rpc::install(&mut builder), builder.bind_any().unwrap());
    let depot = polled::DepotClient::new(rpc, endpoint.start_connect(server.local_addr()).unwrap());
    let tickets =
        Vec::from_iter((0..CALLS).map(|_| depot.fetch(BYTES).post(&mut endpoint).unwrap()));
    until(|| endpoint.poll().is_ok() && probe.running.load(SeqCst) == CALLS).await;

    // The client polls no more.
    probe.gate.add_permits(CALLS as usize);
    until(|| probe.items.load(SeqCst) >= 8).await;
    let polite = connect(server.local_addr()).await;
    for _ in 0..20 {
        polite.zeros(BYTES).await.unwrap();
    }
    assert!(probe.items.load(SeqCst) <= 16, "{:?}", probe.items);
    let results =
        tokio::task::spawn_blocking(move || amcell::rpc::wait_all(&mut endpoint, tickets));
    assert!(results.await.unwrap().into_iter().all(|result| result.unwrap().len() == BYTES));
}
