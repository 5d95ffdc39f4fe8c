//! Streams from the server, to it, and both ways.

use amcell::rpc::Error;

use super::*;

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
    let items = lab.items(u64::MAX, 1).timeout(millis(500)).await.unwrap();
    probe.until_running(0).await;
    assert!(matches!(items.collect::<Vec<_>>().await.last(), Some(Err(Error::TimedOut))));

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
    let (server, probe, patient) = start(|it| it.max_running(1)).await;
    let client = Client::builder().address(server.local_addr()).timeout(millis(300));
    let lab = LabClient::new(client.connect().await.unwrap());
    let items = lab.items(5000, 1).await.unwrap();
    let upload = tokio::spawn(lab.measure(9, true, stream::iter([vec![1; 3]])));
    probe.until_running(2).await;
    assert!(matches!(lab.items(1, 1).await, Err(Error::TimedOut)));
    probe.gate.add_permits(1);
    assert_eq!(upload.await.unwrap().unwrap(), Ok(3));
    assert_eq!(items.map(Result::unwrap).count().await, 5000);
    patient.zeros(1).await.unwrap();
}
