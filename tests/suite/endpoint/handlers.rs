//! Handlers, their state, and the ways in which a request comes back.

use std::time::Duration;

use amcell::{Endpoint, Error, Failure, Outcome, Peer, ReplyId, RequestId};

use crate::rig::{
    ECHO, ECHOED, NOTE, PATIENCE, Rig, idle, logging, millis, on_every_rig, returned,
};

#[test]
fn each_failure_comes_back_typed_and_the_receiver_carries_on() {
    const PANIC: RequestId<u8> = RequestId::named("panic");
    const ANSWER_WITH: RequestId<[u32; 2]> = RequestId::named("answer with");
    const NUMBER: ReplyId<u64> = ReplyId::named("number");
    on_every_rig(|rig| {
        let (mut server, log) = logging();
        server.max_message_bytes(1000).on_request_with(PANIC, log, |log, request, _| {
            log.notes.push(99);
            request.reply(ECHOED, b"taken back");
            std::panic::resume_unwind(Box::new(()));
        });
        server.on_request(ANSWER_WITH, |request, [id, size]| {
            request.reply(ReplyId::<[u8]>::new(id), &vec![0; size as usize])
        });
        let (mut client, client_log) = logging();
        client.on_reply(NUMBER, |_, _| std::panic::resume_unwind(Box::new(())));
        let (server, mut client) = (rig.serve(rig.bind(server)), rig.bind(client));

        // Until the connection opens the server's limit is unknown, so the server enforces it.
        let peer = client.start_connect(server.address).unwrap();
        client.post(peer, ECHO, &[0; 1001]).unwrap();
        client.post(peer, NOTE, 1).unwrap();
        client.post(peer, RequestId::<u16>::named("nobody"), 77).unwrap();
        client.post(peer, RequestId::<u32>::new(NOTE.number()), 2).unwrap();
        client.post(peer, PANIC, 0).unwrap();
        for answer in
            [[ECHOED.number(), 1001], [12345, 1], [NUMBER.number(), 7], [NUMBER.number(), 8]]
        {
            client.post(peer, ANSWER_WITH, answer).unwrap();
        }
        client.post(peer, NOTE, 3).unwrap();
        client.wait().keep_returned().until_handled().unwrap();

        let requests = returned(client.poll());
        assert!(matches!(requests[0].failure(), Failure::TooLarge { limit: 1000, .. }));
        assert!(matches!(requests[4].failure(), Failure::ReplyTooLarge { limit: 1000, .. }));
        let expected = [
            (requests[0].failure(), Outcome::NotRun),
            (Failure::UnknownHandler, Outcome::NotRun),
            (Failure::WrongSize, Outcome::NotRun),
            (Failure::Panicked, Outcome::Ran),
            (requests[4].failure(), Outcome::Ran),
            (Failure::UnknownReplyHandler, Outcome::Ran),
            (Failure::WrongReplySize, Outcome::Ran),
            (Failure::ReplyHandlerPanicked, Outcome::Ran),
        ];
        assert_eq!(Vec::from_iter(requests.iter().map(|r| (r.failure(), r.outcome()))), expected);
        assert_eq!(requests[1].args(RequestId::<u16>::named("nobody")), Some(77));
        assert_eq!((requests[0].slice(ECHO), requests[1].slice(ECHO)), (Some(vec![0; 1001]), None));
        assert!(matches!(
            client.request(peer, ECHO, &[0; 1001]),
            Err(Error::TooLarge { limit: 1000, .. })
        ));
        assert!(client[client_log].echoes.is_empty());
        assert_eq!(server.stop()[log].notes, [1, 99, 3]);
    });
}

#[test]
fn typed_slices_arrive_at_any_length() {
    const SUM: RequestId<[f64]> = RequestId::named("sum");
    let mut builder = Endpoint::builder();
    let sums = builder.state(Vec::new());
    builder.on_request_with(SUM, sums, |sums, _, values| sums.push(values.iter().sum::<f64>()));
    let mut endpoint = Rig::Udp.bind(builder);
    let peer = endpoint.connect(endpoint.local_addr()).unwrap();
    for count in [0, 5, 1000] {
        endpoint.request(peer, SUM, &vec![0.5; count]).unwrap();
    }
    endpoint.request(peer, RequestId::<[u8]>::named("sum"), &[0; 9]).unwrap();
    assert_eq!(returned(endpoint.wait_handled(peer))[0].failure(), Failure::WrongSize);
    assert_eq!(endpoint[sums], [0.0, 2.5, 500.0]);
}

#[test]
fn an_endpoint_is_its_own_peer_and_can_close_that() {
    on_every_rig(|rig| {
        let (builder, log) = logging();
        let mut endpoint = rig.bind(builder);
        let peer = endpoint.connect(endpoint.local_addr()).unwrap();
        (0..5000).try_for_each(|number| endpoint.batch(peer, NOTE, number)).unwrap();
        endpoint.close(peer).unwrap();
        assert_eq!(endpoint[log].notes, Vec::from_iter(0..5000));
        assert_eq!(endpoint[log].events.len(), 2);
    });
}

#[test]
fn handlers_forward_to_other_peers_and_see_a_full_queue() {
    const FORWARD: RequestId<u64> = RequestId::named("forward");
    on_every_rig(|rig| {
        let (builder, log) = logging();
        let last = rig.serve(rig.bind(builder));
        let mut builder = Endpoint::builder();
        let (next, accepted) = (builder.state(None::<Peer>), builder.state(0));
        builder.window_cells(16).post_queue_cells(100).on_request(
            FORWARD,
            move |mut request, count| {
                let next = request[next].unwrap();
                for number in 0..count {
                    match request.post(next, NOTE, number) {
                        Ok(()) => request[accepted] += 1,
                        Err(error) => assert!(matches!(error, Error::Full)),
                    }
                }
            },
        );
        let mut middle = rig.bind(builder);
        middle[next] = Some(middle.connect(last.address).unwrap());
        let mut first = rig.bind(Endpoint::builder());
        let peer = first.start_connect(middle.local_addr()).unwrap();
        first.try_request(peer, FORWARD, 500).unwrap();
        middle.poll_until(|middle| middle[accepted] > 0).unwrap();
        middle.wait().until_handled().unwrap();
        assert_eq!(middle[accepted], 116);
        assert_eq!(last.stop()[log].notes, Vec::from_iter(0..116));
    });
}

#[test]
fn try_request_stops_at_the_window_and_a_wait_at_its_timeout() {
    let rig = Rig::perfect();
    let (mut builder, _) = logging();
    builder.window_cells(20);
    let (server, mut client, peer) = rig.pair(logging().0, builder);
    let _not_polling = server.stop();
    assert_eq!(
        (0..100).take_while(|&number| client.try_request(peer, NOTE, number).is_ok()).count(),
        20
    );
    assert!(matches!(client.try_request(peer, NOTE, 0), Err(Error::Full)));
    let before = rig.network().elapsed();
    assert!(matches!(client.wait().timeout(millis(300)).until_handled(), Err(Error::TimedOut)));
    assert_eq!(rig.network().elapsed() - before, millis(300));
}

#[test]
fn unread_returns_stop_the_sender_rather_than_pile_up() {
    let rig = Rig::perfect();
    let (_server, mut client, peer) = rig.pair(Endpoint::builder(), Endpoint::builder());
    let sent =
        (0..1_000_000).take_while(|&number| client.batch(peer, NOTE, number).is_ok()).count();
    assert!(matches!(client.batch(peer, NOTE, 0), Err(Error::ReturnedUnread)));
    client.wait().keep_returned().until_handled().unwrap();
    assert_eq!(returned(client.poll()).len(), sent);
    client.batch(peer, NOTE, 0).unwrap();
}

#[test]
fn a_flooding_peer_does_not_starve_another() {
    const SLOW: RequestId<u64> = RequestId::named("slow");
    let (mut builder, log) = logging();
    builder.on_request_with(SLOW, log, |log, _, who| {
        log.notes.push(who);
        std::thread::sleep(millis(2));
    });
    let server = Rig::Udp.serve(Rig::Udp.bind(builder));
    let mut clients = [(); 2].map(|()| Rig::Udp.bind(Endpoint::builder()));
    let peers = clients.each_mut().map(|client| client.connect(server.address).unwrap());
    (0..2000).try_for_each(|_| clients[0].batch(peers[0], SLOW, 0)).unwrap();
    clients[0].flush();
    clients[1].request(peers[1], SLOW, 1).unwrap();
    clients[1].wait_handled(peers[1]).unwrap();
    assert!(server.stop()[log].notes.iter().position(|&who| who == 1).unwrap() < 1000);
}

#[test]
fn mistakes_are_refused_by_name() {
    let mistake = |make: &dyn Fn(&mut amcell::Builder)| {
        let mut builder = logging().0;
        make(&mut builder);
        builder.bind("127.0.0.1:0").unwrap_err().to_string()
    };
    let foreign = Endpoint::builder().state(0_u8);
    assert!(mistake(&|b| _ = b.on_request(NOTE, |_, _| {})).contains("\"note\") has two handlers"));
    assert!(
        mistake(&|b| _ = b.on_request(RequestId::<u8>::new(NOTE.number()), |_, _| {}))
            .contains("same number")
    );
    assert!(mistake(&|b| _ = b.on_wake_with(foreign, |_, _| {})).contains("another builder"));
    assert!(mistake(&|b| _ = b.window_cells(4097)).contains("window_cells is 4097"));
    assert!(mistake(&|b| _ = b.peer_timeout(Some(Duration::ZERO))).contains("peer_timeout"));

    let [mut one, mut other] = [(); 2].map(|()| Rig::Udp.bind(logging().0));
    assert!(matches!(one.state(foreign), Err(Error::StateUnavailable)));
    let peers =
        [&mut one, &mut other].map(|endpoint| endpoint.connect(endpoint.local_addr()).unwrap());
    assert!(matches!(
        one.request(peers[1], NOTE, 0),
        Err(Error::Disconnected { cause: amcell::Cause::Unknown, .. })
    ));
}

#[test]
fn alarms_and_wakers_run_the_wake_handlers() {
    let mut builder = Endpoint::builder();
    let wakes = builder.state(0);
    builder.on_wake_with(wakes, |wakes, _| *wakes += 1);
    let mut endpoint = Rig::Udp.bind(builder);
    idle(&mut endpoint, millis(5));
    assert_eq!(endpoint[wakes], 0);
    let due = endpoint.now() + millis(10);
    endpoint.wake_at(due);
    endpoint.wait().timeout(PATIENCE).until(|context| context[wakes] == 1).unwrap();
    assert!(endpoint.now() >= due);
    let waker = endpoint.waker();
    std::thread::spawn(move || (std::thread::sleep(millis(20)), waker.wake()));
    endpoint.poll_until(|context| context[wakes] == 2).unwrap();
}

#[test]
fn a_returned_request_is_named_as_its_sender_named_it() {
    let rig = Rig::perfect();
    let (_server, mut client, peer) = rig.pair(logging().0, logging().0);
    client.request(peer, RequestId::<()>::named("misspelt"), ()).unwrap();
    let message = client.wait_handled(peer).unwrap_err().to_string();
    assert!(message.starts_with("a request for \"misspelt\" failed (not run)"), "{message}");
}

#[test]
fn a_builder_chains_up_to_its_one_endpoint() {
    let taken = Endpoint::builder().max_peers(1).bind("127.0.0.1:0").unwrap();
    let (mut builder, log) = logging();
    assert!(matches!(builder.bind(taken.local_addr()), Err(Error::Io(_))));
    assert!(builder.bind("127.0.0.1:0").unwrap()[log].notes.is_empty());
    assert!(matches!(builder.bind("127.0.0.1:0"), Err(Error::Config(_))));
}

#[test]
fn a_failure_in_a_run_of_requests_takes_back_its_own_reply_and_no_other() {
    const MIXED: RequestId<u8> = RequestId::named("mixed");
    let mut server = Endpoint::builder();
    server.on_request(MIXED, |request, n| {
        if n % 3 != 0 {
            request.reply(ECHOED, &[n]);
        }
        if n % 7 == 0 {
            std::panic::resume_unwind(Box::new(()));
        }
    });
    let (rig, (client, log)) = (Rig::perfect(), logging());
    let (_server, mut client, peer) = rig.pair(server, client);
    (0..=255).for_each(|n| client.batch(peer, MIXED, n).unwrap());
    client.wait().keep_returned().until_handled().unwrap();
    let failed = returned(client.poll()).into_iter().filter_map(|request| request.args(MIXED));
    assert!(failed.eq((0..=255).step_by(7)));
    assert_eq!(
        client[log].echoes.concat(),
        Vec::from_iter((0..=255).filter(|n| n % 3 != 0 && n % 7 != 0))
    );
}

#[test]
fn an_iterator_is_batched_in_order_up_to_an_error_or_a_panic() {
    on_every_rig(|rig| {
        let (mut client, log) = logging();
        client.max_message_bytes(100);
        let (_server, mut client, peer) = rig.pair(logging().0, client);
        let mut sent = Vec::from_iter((0..9000).map(|n: usize| vec![n as u8; n % 47]));
        sent.extend([vec![0; 101], vec![1]]);
        let mut all = sent.iter().map(Vec::as_slice);
        assert!(matches!(client.batch_all(peer, ECHO, &mut all), Err(Error::TooLarge { .. })));
        assert_eq!(all.len(), 1);
        let failing = (0..)
            .map(|n| if n < 99 { &sent[n][..] } else { std::panic::resume_unwind(Box::new(())) });
        let batching = std::panic::AssertUnwindSafe(|| client.batch_all(peer, ECHO, failing));
        assert!(std::panic::catch_unwind(batching).is_err());
        client.wait_handled(peer).unwrap();
        assert!(client[log].echoes == [&sent[..9000], &sent[..99]].concat());
    });
}
