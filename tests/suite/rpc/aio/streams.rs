//! Streams from the server, to it, and both ways.

use amcell::rpc::Error;

use super::*;
use crate::rig::Rig;
use crate::rpc::wire::{ANSWER, HAS_UPLOAD, LATE, Raw, UPLOAD, check};

#[tokio::test]
async fn a_stream_is_made_only_as_it_is_read_and_stops_when_dropped() {
    let (_server, probe, lab) = start(|it| it.max_running(1)).await;
    for (bytes, ahead) in [(1, 1024), (300 << 10, 4), (8 << 20, 1)] {
        probe.items.store(0, SeqCst);
        let mut items = lab.items(u64::MAX, bytes).await.unwrap();
        settles_at(&probe.items, ahead, &lab).await;
        for index in 0..3 * ahead {
            assert_eq!(items.next().await.unwrap().unwrap(), (index, vec![7; bytes]));
        }
        drop(items);
        probe.until_running(0).await;
    }
    assert!(lab.items(0, 0).await.unwrap().next().await.is_none());
}

#[tokio::test]
async fn a_stream_ends_with_its_error_and_a_dropped_read_loses_nothing() {
    let (_server, probe, lab) = start(|it| it).await;
    let mut items = lab.items(1, 16 << 20).await.unwrap();
    assert!(matches!(items.next().await, Some(Err(Error::ResultTooLarge))));
    assert!(items.next().await.is_none());
    with_enough_time(async |timeout| {
        let Ok(items) = lab.items(u64::MAX, 1).timeout(timeout).await else { return false };
        probe.until_running(0).await;
        assert!(matches!(items.collect::<Vec<_>>().await.last(), Some(Err(Error::TimedOut))));
        true
    })
    .await;

    let (mut items, mut count) = (lab.items(5000, 10).await.unwrap(), 0);
    loop {
        tokio::select! {
            item = items.next() => match item {
                Some(item) => assert_eq!(item.unwrap().0, (count, count += 1).0),
                None => break assert_eq!(count, 5000),
            },
            () = tokio::task::yield_now() => {}
        }
    }
}

#[tokio::test]
async fn an_upload_is_drawn_only_as_it_is_read() {
    let (_server, probe, lab) = start(|it| it).await;
    for (bytes, ahead) in [(1, 1024), (300 << 10, 4)] {
        let drawn = Arc::new(AtomicU64::new(0));
        let counter = Arc::clone(&drawn);
        let chunks = stream::repeat_with(move || (counter.fetch_add(1, SeqCst), vec![0; bytes]).1);
        let call = tokio::spawn(lab.measure(usize::MAX, true, chunks.take(5 * ahead)));
        settles_at(&drawn, ahead as u64, &lab).await;
        probe.gate.add_permits(1);
        assert_eq!(call.await.unwrap().unwrap(), Ok(5 * ahead * bytes));
    }
    assert_eq!(lab.measure(9, false, stream::empty()).await.unwrap(), Ok(0));
    assert_eq!(lab.measure(3, false, stream::repeat(vec![0; 10])).await.unwrap(), Ok(30));
}

#[tokio::test]
async fn an_upload_that_breaks_never_looks_complete() {
    let (_server, probe, lab) = start(|it| it).await;
    let good = || stream::iter([vec![0; 10]]);
    let too_long = good().chain(stream::iter([vec![0; 16 << 20]]));
    let panics = good().chain(stream::poll_fn(|_| std::panic::resume_unwind(Box::new(()))));
    assert!(matches!(lab.measure(9, false, too_long).await, Err(Error::Failed { .. })));
    assert!(matches!(lab.measure(9, false, panics).await, Err(Error::Failed { .. })));
    let stalls = lab.measure(9, false, good().chain(stream::pending())).timeout(millis(50));
    assert!(matches!(stalls.await, Err(Error::TimedOut)));
    probe.until_running(0).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_stream_each_way_can_be_a_dialogue_or_a_flood() {
    let (_server, _, lab) = start(|it| it).await;
    let (send, mut numbers) = tokio::sync::mpsc::channel(1);
    let mut doubled = lab.double(stream::poll_fn(move |cx| numbers.poll_recv(cx))).await.unwrap();
    for number in 1..100 {
        send.send(number).await.unwrap();
        assert_eq!(doubled.next().await.unwrap().unwrap(), 2 * number);
    }
    drop(send);
    assert!(doubled.next().await.is_none());

    let doubled = lab.double(stream::iter(1..50_000)).await.unwrap().map(Result::unwrap);
    assert!(doubled.collect::<Vec<_>>().await.into_iter().eq((2..100_000).step_by(2)));
}

#[tokio::test]
async fn a_clients_timeout_is_for_the_start_of_a_stream_and_not_for_its_length() {
    with_enough_time(async |timeout| {
        let (server, probe, patient) = start(|it| it.max_running(1)).await;
        let client = Client::builder().address(server.local_addr()).timeout(timeout);
        let lab = LabClient::new(client.connect().await.unwrap());
        let Ok(items) = lab.items(5000, 1).await else { return false };
        let upload = tokio::spawn(lab.measure(9, true, stream::iter([vec![1; 3]])));
        probe.until_running(2).await;
        assert!(matches!(lab.items(1, 1).await, Err(Error::TimedOut)));
        probe.gate.add_permits(1);
        assert_eq!(upload.await.unwrap().unwrap(), Ok(3));
        assert_eq!(items.map(Result::unwrap).count().await, 5000);
        patient.zeros(1).await.unwrap();
        true
    })
    .await;
}

/// Runs `test` with a peer that sends the bytes of its choice to `server`.
async fn as_raw_peer(server: &Server, test: fn(&mut Raw)) {
    let address = server.local_addr();
    tokio::task::spawn_blocking(move || test(&mut Raw::connect(&Rig::Udp, address))).await.unwrap();
}

#[tokio::test]
async fn an_upload_that_breaks_the_rules_ends_and_holds_nothing() {
    let (server, _, lab) = start(|it| it.max_running(1)).await;
    as_raw_peer(&server, |raw| {
        let check = check(HAS_UPLOAD, &["most", "waits"], "tuple unsigned bool end");
        raw.send("Lab.measure/Postcard", &format!("ffffffff {check} 09 00"))
            .expect(ANSWER, "ffffffff 03 000000 ..");
        // An item and an end that are out of step, and a code that no upload has.
        for message in ["N 01 000001 00", "N 02 000001", "N 00 000000"] {
            raw.send("Lab.measure/Postcard", &format!("N {check} 09 00"))
                .expect(LATE, "N 0c 000000");
            raw.send(UPLOAD, message).expect(LATE, "N 0f 000000 ..");
        }
        // One item more than the window has.
        raw.send("Lab.measure/Postcard", &format!("N {check} 09 01")).expect(LATE, "N 0c 000000");
        (0..1025).for_each(|item| _ = raw.send(UPLOAD, &format!("N 01 {item:06x} 00")));
        raw.expect(LATE, "N 0f 000000 ..");
    })
    .await;
    lab.zeros(1).await.unwrap();
}

#[tokio::test]
async fn unread_uploads_count_towards_the_limit_of_bytes_until_they_are_read_or_dropped() {
    let (server, probe, lab) = start(|it| it.max_pending_bytes(100_000)).await;
    let chunks = |count| stream::repeat(vec![0; 50_000]).take(count);
    for _ in 0..3 {
        let failed = lab.measure(9, true, chunks(9)).await;
        assert!(matches!(&failed, Err(Error::Failed { reason, .. }) if reason.contains("unread")));
    }
    probe.until_running(0).await;

    let impatient = Client::builder().address(server.local_addr()).retry_for(Duration::ZERO);
    let lab = LabClient::new(impatient.connect().await.unwrap());
    let (send, mut more) = tokio::sync::mpsc::channel(1);
    let items = chunks(3).chain(stream::poll_fn(move |context| more.poll_recv(context)));
    let upload = tokio::spawn(lab.measure(9, true, items));
    probe.until_running(1).await;
    // A stream goes on the same channel as the upload, and so shares its limit.
    for is_busy in [true, false] {
        let start = Instant::now();
        while matches!(lab.items(0, 0).await, Err(Error::Busy)) != is_busy {
            assert!(start.elapsed() < PATIENCE);
        }
        probe.gate.add_permits(1);
    }
    drop(send);
    assert_eq!(upload.await.unwrap().unwrap(), Ok(150_000));
}
