//! No peer, and no run of slow handlers, holds the others up.

use std::sync::Arc;
use std::time::Duration;

use amcell::sim::Network;
use amcell::{Builder, Endpoint, Error, Event, RequestId};

use crate::rig::{ECHO, NOTE, Rig, idle, logging, millis};

/// Is logged like a note, and takes as many milliseconds as its second number says.
const WORK: RequestId<[u64; 2]> = RequestId::named("work");
const OTHER_WORK: RequestId<[u64; 2]> = RequestId::named("other work");

/// Takes `time` of the rig's clock, as a handler that computes does.
fn computer(rig: &Rig) -> impl Fn(Duration) + Send + use<> {
    let network = if let Rig::Simulated(network) = rig {
        Arc::downgrade(network)
    } else {
        Default::default()
    };
    move |time| match network.upgrade() {
        _ if time.is_zero() => {}
        Some(network) => Network::sleep(&network, time).unwrap(),
        None => std::thread::sleep(time),
    }
}

fn working(rig: &Rig) -> (Builder, amcell::State<crate::rig::Log>) {
    let ((mut builder, log), compute) = (logging(), computer(rig));
    builder.on_request_with(WORK, log, move |log, _, [number, time]| {
        log.notes.push(number);
        compute(millis(time));
    });
    let compute = computer(rig);
    builder.on_request_with(OTHER_WORK, log, move |log, _, [number, time]| {
        log.notes.push(number);
        compute(millis(time));
    });
    (builder, log)
}

/// The longest of 20 round trips, in the endpoint's own time.
fn longest_round_trip(client: &mut Endpoint, peer: amcell::Peer) -> Duration {
    let times = [(); 20].map(|()| {
        let before = client.now();
        client.request(peer, ECHO, b"x").unwrap();
        client.wait_handled(peer).unwrap();
        client.now() - before
    });
    times.into_iter().max().unwrap()
}

#[test]
fn a_client_that_leaves_much_work_behind_takes_turns_with_the_others() {
    let rig = Rig::perfect();
    let (builder, log) = working(&rig);
    let (server, mut leaving, peer) = rig.pair(builder, logging().0);
    let mut staying = rig.bind(logging().0);
    let staying_peer = staying.connect(server.address).unwrap();
    (0..800).try_for_each(|number| leaving.batch(peer, WORK, [number, 10])).unwrap();
    drop(leaving);
    assert!(longest_round_trip(&mut staying, staying_peer) < millis(31));
    assert!(rig.network().elapsed() < millis(8000), "the work was over before the round trips");
    idle(&mut staying, millis(8000));
    let server = server.stop();
    assert_eq!((&server[log].notes, server[log].causes().len()), (&Vec::from_iter(0..800), 1));
}

#[test]
fn a_successor_waits_for_the_work_that_its_predecessor_left_and_nobody_else_does() {
    let rig = Rig::perfect();
    let (mut builder, log) = working(&rig);
    builder.on_event_with(log, |log, _, event| {
        log.notes.push(if matches!(event, Event::Connected(_)) { 1000 } else { 2000 })
    });
    let (server, mut old, peer) = rig.pair(builder, logging().0);
    let address = old.local_addr();
    (0..100).try_for_each(|number| old.batch(peer, WORK, [number, 10])).unwrap();
    drop(old);
    let mut new = logging().0.bind_simulated(rig.network(), address).unwrap();
    let peer = new.connect(server.address).unwrap();
    new.request(peer, NOTE, 3000).unwrap();
    new.wait_handled(peer).unwrap();
    let expected = [vec![1000], Vec::from_iter(0..100), vec![2000, 1000, 3000]];
    assert_eq!(server.stop()[log].notes, expected.concat());
}

#[test]
fn returning_a_lost_peers_requests_to_a_slow_handler_holds_up_only_waits_that_name_it() {
    let rig = Rig::perfect();
    let ((mut builder, log), compute) = (logging(), computer(&rig));
    builder.on_returned_with(log, move |log, context, returned| {
        assert!(context.check_peer(returned.peer()).is_err());
        log.notes.extend(returned.args(NOTE));
        compute(millis(10));
    });
    let (lost, mut client, lost_peer) = rig.pair(logging().0, builder);
    let healthy = rig.serve(rig.bind(logging().0));
    let healthy_peer = client.connect(healthy.address).unwrap();
    rig.network().kill(lost.address);
    (0..800).try_for_each(|number| client.post(lost_peer, NOTE, number)).unwrap();
    client.poll_until(|client| !client[log].notes.is_empty()).unwrap();
    assert!(longest_round_trip(&mut client, healthy_peer) < millis(31));
    assert!(client[log].notes.len() < 100 && client[log].causes().is_empty());
    assert!(matches!(client.request(lost_peer, NOTE, 0), Err(Error::Disconnected { .. })));
    assert_eq!((&client[log].notes, client[log].causes().len()), (&Vec::from_iter(0..800), 1));
}

/// The most slow handlers that one poll runs, when 30 of them follow `quick` ones.
fn most_slow_handlers_in_a_poll(rig: &Rig, quick: u64) -> u64 {
    let (builder, log) = working(rig);
    let (server, mut client, peer) = rig.pair(builder, logging().0);
    idle(&mut client, millis(1));
    // The server's keeper takes all of the requests in before the first poll.
    let mut server = server.stop();
    for number in 0..quick + 30 {
        let id = if number < quick + 3 { WORK } else { OTHER_WORK };
        client.post(peer, id, [number, if number < quick { 0 } else { 10 }]).unwrap();
    }
    while server.counters().cells_received < quick + 30 {
        idle(&mut client, millis(5));
    }
    let slow_so_far = |server: &Endpoint| (server[log].notes.len() as u64).saturating_sub(quick);
    let mut most = 0;
    while slow_so_far(&server) < 30 {
        let before = slow_so_far(&server);
        server.poll().unwrap();
        most = most.max(slow_so_far(&server) - before);
    }
    most
}

#[test]
fn handlers_that_turn_slow_overrun_a_poll_by_a_few_at_most() {
    assert_eq!(
        [140, 1025].map(|quick| most_slow_handlers_in_a_poll(&Rig::perfect(), quick)),
        [1; 2]
    );
    // On a busy machine the keeper, whose beat shows that time has passed, can be late by any
    // amount. So it is enough that one of many tries is cut short.
    assert!((0..20).any(|_| most_slow_handlers_in_a_poll(&Rig::Udp, 140) <= 15));
}

#[test]
fn peers_that_stop_just_short_of_a_long_message_leave_the_others_their_share() {
    const LONGEST: usize = 1 << 18;
    let (rig, (mut builder, _)) = (Rig::perfect(), logging());
    builder.max_message_bytes(LONGEST).max_reassembly_bytes(16 * LONGEST);
    let server = rig.serve(rig.bind(builder));
    // The last cells of a message that is all ones never get through.
    let is_last = |cell: &[u8; 53]| cell[5] >> 6 == 0 && cell[11] == 1 && cell[51] >> 2 <= 40;
    rig.network().set_filter(move |_, _, bytes| !bytes.as_chunks().0.iter().any(is_last));
    let _stalled = [(); 16].map(|()| {
        let mut client = rig.bind(logging().0);
        let peer = client.connect(server.address).unwrap();
        client.request(peer, ECHO, &vec![1; LONGEST]).unwrap();
        idle(&mut client, millis(5));
        assert_eq!(client.unconfirmed(peer), 1);
        client
    });
    let (builder, log) = logging();
    let mut client = rig.bind(builder);
    let peer = client.connect(server.address).unwrap();
    for size in [LONGEST / 4, LONGEST, LONGEST] {
        client.request(peer, ECHO, &vec![0; size]).unwrap();
    }
    client.wait_handled(peer).unwrap();
    assert_eq!(client[log].echoes.len(), 3);
    rig.network().set_filter(|_, _, _| true);
}

#[test]
fn a_disconnect_takes_effect_at_the_next_poll_however_busy_the_endpoint_is() {
    let rig = Rig::perfect();
    let (builder, log) = working(&rig);
    let mut server = rig.bind(builder);
    let mut clients = [(); 2].map(|()| rig.bind(logging().0));
    for client in &mut clients {
        let peer = client.connect(server.local_addr()).unwrap();
        (0..10).try_for_each(|number| client.request(peer, WORK, [number, 10])).unwrap();
    }
    server.poll_until(|server| server.peers().count() == 2).unwrap();
    server.poll().unwrap();
    for (gone, peer) in (1..).zip(Vec::from_iter(server.peers()).into_iter().rev()) {
        server.disconnect(peer);
        server.poll().unwrap();
        assert_eq!(server[log].causes().len(), gone);
    }
}
