//! Further channels on one connection.

use std::collections::BTreeMap;
use std::time::Duration;

use amcell::cell::{Cell, VirtualCircuit};
use amcell::sim::Faults;
use amcell::{
    Builder, Cause, Endpoint, Error, Event, Failure, Key, Outcome, Peer, RequestId, State,
};

use crate::proto::throughput::{SINK, counting, path};
use crate::rig::{
    ECHO, NOTE, Rig, bare, connect_failure, idle, logging, millis, on_every_rig, returned, seeds,
};

#[test]
fn a_channel_is_a_peer_on_both_sides_and_is_closed_alone_or_with_its_connection() {
    on_every_rig(|rig| {
        let ((server, theirs), (client, ours)) = (logging(), logging());
        let (server, mut client, peer) = rig.pair(server, client);
        let [first, second] = [(); 2].map(|()| client.open_channel(peer).unwrap());
        assert_eq!([peer, second].map(|it| client.connection_of(it)), [Some(peer); 2]);
        assert_eq!(client.peer_addr(second), Some(server.address));
        client.poll_until(|client| client[ours].events.len() == 3).unwrap();
        client.request(first, ECHO, &[1; 5000]).unwrap();
        client.close(first).unwrap();
        assert!(matches!(client.request(first, NOTE, 0), Err(Error::Disconnected { .. })));
        client.request(peer, NOTE, 1).unwrap();
        client.wait_handled(peer).unwrap();
        (2..5000).try_for_each(|number| client.post(second, NOTE, number)).unwrap();
        client.close(peer).unwrap();
        let [connected, closed] = [Event::Connected, |it| Event::Disconnected(it, Cause::Closed)];
        let events = [[peer, first, second].map(connected), [first, second, peer].map(closed)];
        assert_eq!(
            (&client[ours].events[..], client[ours].echoes.len()),
            (events.as_flattened(), 1)
        );
        let mut server = server.stop();
        server
            .poll_until(|server| server.peers().count() == 0 && server[theirs].events.len() == 6)
            .unwrap();
        assert_eq!(server[theirs].causes(), [Cause::Closed; 3]);
        assert!(server[theirs].notes == Vec::from_iter(1..5000));
    });
}

#[test]
fn opening_a_channel_takes_no_round_trip_and_its_cells_have_a_circuit_of_their_own() {
    let rig = Rig::simulated(1, Faults::none().latency(millis(25)));
    let (_server, mut client, peer) = rig.pair(logging().0, logging().0);
    let (before, datagrams) = (rig.network().elapsed(), rig.record());
    let channel = client.open_channel(peer).unwrap();
    client.request(channel, ECHO, &[0; 4000]).unwrap();
    client.wait_handled(channel).unwrap();
    assert!(rig.network().elapsed() - before < millis(70));
    let datagrams = datagrams.lock().unwrap();
    let cells = datagrams
        .iter()
        .flat_map(|(_, _, bytes)| bytes.as_chunks().0)
        .map(|it| Cell::from_bytes(*it));
    let data = Vec::from_iter(cells.filter(|cell| cell.is_continued()));
    let circuit = data[0].header().circuit;
    assert!([33, 34].map(|vci| VirtualCircuit::new(0, vci)).contains(&circuit));
    assert!(data.iter().all(|cell| cell.header().circuit == circuit && cell.verify().is_ok()));
}

#[test]
fn a_call_on_its_own_channel_does_not_wait_for_16_mib_on_another() {
    for round_trip in [1, 10, 50] {
        let rig = Rig::simulated(1, path(round_trip, 100));
        let (mut server, client) = (counting().0, logging().0);
        server.on_request(NOTE, |_, _| {});
        let (_server, mut client, peer) = rig.pair(server, client);
        let calls = client.open_channel(peer).unwrap();
        client.post(peer, SINK, &vec![0; 16 << 20]).unwrap();
        let mut waits = Vec::new();
        while client.unconfirmed(peer) > 0 {
            let before = rig.network().elapsed();
            client.request(calls, NOTE, 0).unwrap();
            client.wait_handled(calls).unwrap();
            waits.push(rig.network().elapsed() - before);
        }
        waits.sort();
        // A full queue adds a round trip, or 2.4 ms. A call that it drops takes a timeout and a
        // probe more.
        let loaded = millis(round_trip) + millis(round_trip).max(Duration::from_micros(2400));
        let (usual, longest) = (waits[waits.len() * 99 / 100], waits[waits.len() - 1]);
        assert!(
            usual < loaded * 5 / 4 && longest < 4 * loaded,
            "{usual:?} and {longest:?} for {loaded:?}"
        );
    }
}

#[test]
fn busy_channels_get_equal_shares_of_one_congestion_window() {
    let rig = Rig::simulated(1, path(20, 50));
    let (builder, received) = counting();
    let (server, mut client, peer) = rig.pair(builder, counting().0);
    let channels = [peer, client.open_channel(peer).unwrap(), client.open_channel(peer).unwrap()];
    let sizes = [40, 4000, 40_000];
    while rig.network().elapsed() < millis(3000) {
        for (channel, size) in channels.into_iter().zip(sizes) {
            while client.try_request(channel, SINK, &vec![0; size]).is_ok() {}
        }
        idle(&mut client, millis(2));
    }
    let shares = Vec::from_iter(server.stop()[received].values().map(|&bytes| bytes as f64));
    let total: f64 = shares.iter().sum();
    assert!(
        total > 12e6 && shares.iter().all(|share| (0.31..0.36).contains(&(share / total))),
        "{shares:?}"
    );
}

#[test]
fn a_channel_whose_replies_are_not_taken_holds_up_no_other() {
    let rig = Rig::perfect();
    let (builder, log) = logging();
    let (_server, mut client, peer) = rig.pair(logging().0, builder);
    let stuck = client.open_channel(peer).unwrap();
    rig.network().set_filter(|_, _, bytes| bytes[19..23] == [0; 4]);
    while client.try_request(stuck, ECHO, &[0; 1000]).is_ok() {}
    client.request(peer, ECHO, &[1; 100_000]).unwrap();
    client.wait().on(peer).timeout(millis(2000)).until_handled().unwrap();
    assert_eq!(client[log].echoes.len(), 1);
}

#[test]
fn the_number_of_channels_is_limited_and_a_closed_one_frees_its_place() {
    let rig = Rig::perfect();
    let (server, mut client, peer) = rig.pair(logging().0, logging().0);
    let mut open =
        Vec::from_iter((0..Endpoint::MAX_CHANNELS).map(|_| client.open_channel(peer).unwrap()));
    for round in 0..2000 {
        assert_eq!(connect_failure(client.open_channel(peer)), Cause::TooManyChannels);
        client.close(open.swap_remove(round % open.len())).unwrap();
        open.push(client.open_channel(open[0]).unwrap());
    }
    idle(&mut client, millis(2000));
    let datagrams = rig.record();
    idle(&mut client, millis(10_000));
    assert!(datagrams.lock().unwrap().len() < 20, "idle channels send nothing");
    assert_eq!(server.stop().peers().count(), 1 + Endpoint::MAX_CHANNELS);
}

#[test]
fn a_channel_that_the_peer_has_no_room_for_returns_its_requests_as_not_run() {
    let rig = Rig::simulated(1, Faults::none().loss(0.2));
    let (mut builder, log) = logging();
    builder.max_peers(2);
    let (server, mut client, peer) = rig.pair(builder, logging().0);
    let [taken, refused] = [(); 2].map(|()| client.open_channel(peer).unwrap());
    client.post(taken, NOTE, 1).and(client.post(refused, NOTE, 2)).unwrap();
    let request = returned(client.wait_handled(refused)).remove(0);
    assert_eq!(
        (request.failure(), request.outcome()),
        (Failure::Disconnected(Cause::TooManyPeers), Outcome::NotRun)
    );
    client.close(peer).unwrap();
    assert_eq!(server.stop()[log].notes, [1]);
}

#[test]
fn a_bare_link_says_that_it_has_no_channels_and_a_closing_connection_takes_none() {
    let rig = Rig::perfect();
    let (_server, mut client, peer) = rig.pair(bare(logging().0), bare(logging().0));
    assert_eq!(connect_failure(client.open_channel(peer)), Cause::BareLink);
    let (_server, mut client, peer) = rig.pair(logging().0, logging().0);
    client.disconnect(peer);
    assert_eq!(connect_failure(client.open_channel(peer)), Cause::Closed);
    client.poll().unwrap();
    assert!(matches!(client.open_channel(peer), Err(Error::Disconnected { .. })));
}

#[test]
fn channels_end_before_their_connection_when_the_peer_is_lost_and_return_their_requests() {
    let rig = Rig::perfect();
    let (builder, log) = logging();
    let (server, mut client, peer) = rig.pair(logging().0, builder);
    let channel = client.open_channel(peer).unwrap();
    idle(&mut client, millis(1));
    rig.network().kill(server.address);
    client.request(channel, NOTE, 7).unwrap();
    assert_eq!(returned(client.wait_handled(channel))[0].args(NOTE), Some(7));
    client.wait_closed(peer).unwrap_err();
    assert_eq!(
        client[log].events[2..],
        [channel, peer].map(|it| Event::Disconnected(it, Cause::PortClosed))
    );
}

/// The name of a channel, and the number of a request on it.
const NUMBERED: RequestId<[u64]> = RequestId::named("numbered");

#[derive(Default)]
struct Books {
    /// For each channel of the peer's, how many requests have run.
    ran: BTreeMap<u64, u64>,
    /// For each of ours: how many were sent, and the first that was returned, and returned as not
    /// run.
    sent: BTreeMap<u64, (u64, Option<u64>, Option<u64>)>,
    faults: usize,
}

fn keeping_books(is_keyed: bool) -> (Builder, State<Books>) {
    let mut builder = crate::rig::builder();
    let books = builder.state(Books::default());
    builder.on_request_with(NUMBERED, books, |books, _, words| {
        let ran = books.ran.entry(words[0]).or_default();
        books.faults += usize::from(std::mem::replace(ran, *ran + 1) != words[1]);
    });
    builder.on_returned_with(books, |books, _, returned| {
        let words = returned.slice(NUMBERED).unwrap();
        let (_, first, first_not_run) = books.sent.get_mut(&words[0]).unwrap();
        first.get_or_insert(words[1]);
        if returned.outcome() == Outcome::NotRun {
            first_not_run.get_or_insert(words[1]);
        }
    });
    if is_keyed {
        builder.key(Key::from_bytes([3; 32]));
    }
    (builder, books)
}

/// Opens, uses, closes and drops channels at random, the peer's as well as its own.
fn churn(endpoint: &mut Endpoint, books: State<Books>, connection: Peer, seed: u64) {
    let (mut rng, mut names) = (fastrand::Rng::with_seed(seed), BTreeMap::new());
    for _ in 0..150 {
        let Some(peer) = rng.choice(Vec::from_iter(endpoint.peers())) else { return };
        match rng.u8(..12) {
            0 | 1 => _ = endpoint.open_channel(peer),
            2 if peer != connection => endpoint.disconnect(peer),
            3 if peer != connection => _ = endpoint.close(peer),
            4 | 5 => idle(endpoint, Duration::from_micros(rng.u64(..300))),
            _ => {
                let name = *names.entry(peer).or_insert_with(|| rng.u64(..));
                for _ in 0..rng.u8(..20) {
                    let mut words = vec![name; rng.usize(2..60)];
                    words[1] = endpoint[books].sent.entry(name).or_default().0;
                    let is_accepted = endpoint.post(peer, NUMBERED, &words).is_ok();
                    endpoint[books].sent.get_mut(&name).unwrap().0 += u64::from(is_accepted);
                }
            }
        }
    }
}

#[test]
fn channels_that_both_sides_open_and_end_at_random_lose_nothing_and_leave_nothing() {
    for seed in seeds(0..200) {
        let rig = Rig::simulated(seed, Faults::hostile());
        let sides =
            [(); 2].map(|()| keeping_books(seed % 2 == 0)).map(|(it, books)| (rig.bind(it), books));
        let mut addresses = sides.each_ref().map(|(endpoint, _)| endpoint.local_addr()).to_vec();
        let tasks = sides.map(|(mut endpoint, books)| {
            let (other, is_first) = (addresses.pop().unwrap(), !addresses.is_empty());
            rig.spawn(move || {
                let connection = endpoint.connect(other).unwrap();
                churn(&mut endpoint, books, connection, 2 * seed + u64::from(is_first));
                // In a third of the runs the connection is closed in the middle of it all.
                idle(&mut endpoint, millis(if is_first && seed % 3 == 0 { 0 } else { 3000 }));
                let left = endpoint.peers().count();
                if is_first {
                    idle(&mut endpoint, millis(if seed % 3 == 0 { 0 } else { 1000 }));
                    // The peer may still be dropping channels that have requests on them.
                    let closed = endpoint.close(connection);
                    assert!(closed.is_ok() || seed % 3 == 0, "{closed:?}");
                }
                endpoint.wait_closed(connection).unwrap();
                assert_eq!(endpoint.peers().count(), 0);
                (std::mem::take(&mut endpoint[books]), left)
            })
        });
        let [(a, a_left), (b, b_left)] = tasks.map(|join| join());
        assert!(seed % 3 == 0 || a_left == b_left, "both sides know which channels are open");
        for (sender, receiver) in [(&a, &b), (&b, &a)] {
            assert_eq!(receiver.faults, 0);
            for (name, &(sent, returned, not_run)) in &sender.sent {
                let ran = receiver.ran.get(name).copied().unwrap_or(0);
                assert!((returned.unwrap_or(sent)..=not_run.unwrap_or(sent)).contains(&ran));
            }
        }
    }
}

#[test]
fn closing_a_connection_fails_on_both_sides_if_a_channel_of_it_is_cut_off() {
    for are_channels_heard in [true, false] {
        let rig = Rig::perfect();
        let (builder, log) = logging();
        let (mut leaver, mut stayer) = (rig.bind(logging().0), rig.bind(builder));
        let theirs = leaver.connect(stayer.local_addr()).unwrap();
        let channel = leaver.open_channel(theirs).unwrap();
        stayer.poll_until(|stayer| stayer.peers().count() == 2).unwrap();
        let [ours, our_channel] = [0, 1].map(|index| stayer.peers().nth(index).unwrap());
        rig.network().set_filter(|_, _, bytes| bytes[19..23] == [0; 4]);
        leaver.try_request(channel, NOTE, 1).and(stayer.try_request(our_channel, NOTE, 2)).unwrap();
        rig.network().set_filter(move |_, _, bytes| are_channels_heard || bytes[19..23] == [0; 4]);
        leaver.disconnect(theirs);
        assert_eq!(returned(stayer.close(ours))[0].args(NOTE), Some(2));
        assert_eq!(stayer[log].causes(), [Cause::Abandoned; 2]);
    }
}

#[test]
fn the_poll_after_a_disconnect_ends_all_channels_and_returns_all_their_requests() {
    let rig = Rig::perfect();
    let (builder, log) = logging();
    let (_server, mut client, peer) = rig.pair(logging().0, builder);
    let channels = Vec::from_iter((0..200).map(|_| client.open_channel(peer).unwrap()));
    idle(&mut client, millis(1));
    channels.iter().try_for_each(|&channel| client.post(channel, NOTE, 1)).unwrap();
    client.disconnect(peer);
    assert_eq!((returned(client.poll()).len(), client[log].causes().len()), (200, 201));
}

#[test]
fn a_peer_that_denies_a_channel_while_its_handler_runs_is_cut_off_after_that_handler() {
    const SLOW: RequestId<()> = RequestId::named("slow");
    let rig = Rig::perfect();
    let ((mut builder, log), network) = (logging(), std::sync::Arc::clone(rig.network()));
    builder.on_request(SLOW, move |_, ()| network.sleep(millis(100)).unwrap());
    let (server, mut client, peer) = rig.pair(builder, logging().0);
    let datagrams = rig.record();
    client.request(peer, SLOW, ()).unwrap();
    idle(&mut client, millis(1));
    let is_status = |it: &(_, _, Vec<u8>)| it.1 == server.address && it.2.get(58) == Some(&0xCF);
    let (from, to, mut denial) = datagrams.lock().unwrap().drain(..).rfind(is_status).unwrap();
    denial[59] = 32;
    crate::proto::hostile::reseal(&mut denial);
    rig.network().inject(from, to, &denial);
    idle(&mut client, millis(200));
    assert_eq!(server.stop()[log].causes(), [Cause::ProtocolViolation]);
}

#[test]
fn the_events_of_a_channel_can_tell_its_connection() {
    let mut builder = logging().0;
    let connections = builder.state(Vec::new());
    builder.on_event_with(connections, |connections, context, event| {
        if let Event::Connected(peer) | Event::Disconnected(peer, _) = event {
            connections.push(context.connection_of(peer));
        }
    });
    let rig = Rig::perfect();
    let (_server, mut client, peer) = rig.pair(logging().0, builder);
    let channel = client.open_channel(peer).unwrap();
    client.close(peer).unwrap();
    assert_eq!(client[connections], [Some(peer); 4]);
    assert_eq!(client.connection_of(channel), None);
}
