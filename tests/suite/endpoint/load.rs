//! Greedy and stopped peers: the one that causes a load waits, and the others go on.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use amcell::job::{Job, op};
use amcell::sim::{Faults, Network};
use amcell::{Builder, Cause, Endpoint, Error, Failure, Peer, RequestId};
use bytes::Bytes;

use crate::rig::{
    ECHO, ECHOED, NOTE, Rig, connect_failure, idle, logging, millis, on_every_rig, returned, seeds,
};

/// Is answered with this many bytes.
const FETCH: RequestId<usize> = RequestId::named("fetch");
const UNKNOWN: RequestId<[u8]> = RequestId::named("unknown");
const LONG: usize = 400_000;

/// A server for [`FETCH`], and how many bytes it has answered with.
fn fetching() -> (Builder, Arc<AtomicUsize>) {
    let (mut builder, made) = (logging().0, Arc::<AtomicUsize>::default());
    let count = Arc::clone(&made);
    builder.on_request(FETCH, move |request, bytes| {
        count.fetch_add(bytes, SeqCst);
        request.reply_from(ECHOED, vec![7; bytes]);
    });
    (builder, made)
}

fn fetch_on_channels(client: &mut Endpoint, peer: Peer, channels: usize) {
    for _ in 0..channels {
        let channel = client.open_channel(peer).unwrap();
        client.try_request(channel, FETCH, LONG).unwrap();
    }
}

#[test]
fn a_connection_that_takes_no_replies_is_made_only_its_share_on_all_channels_together() {
    let (rig, (mut server, made)) = (Rig::perfect(), fetching());
    server.reply_budget_bytes(16 * LONG);
    let (builder, log) = logging();
    let (server, mut greedy, peer) = rig.pair(server, builder);
    fetch_on_channels(&mut greedy, peer, 96);
    rig.network().sleep(millis(20_000)).unwrap();
    assert_eq!(made.load(SeqCst), 5 * LONG);

    let mut polite = rig.bind(logging().0);
    let other = polite.connect(server.address).unwrap();
    polite.request(other, FETCH, LONG).and_then(|()| polite.wait_handled(other)).unwrap();
    greedy.wait().until_handled().unwrap();
    assert_eq!(greedy[log].echoes.len(), 96);
}

#[test]
fn peers_that_take_nothing_give_their_shares_up_when_the_budget_is_used_up() {
    let (rig, (mut server, made)) = (Rig::perfect(), fetching());
    let log = server.reply_budget_bytes(16 * LONG).find_state::<crate::rig::Log>().unwrap();
    let server = rig.serve(rig.bind(server));
    let _stopped = [(); 30].map(|()| {
        let mut client = rig.bind(logging().0);
        let peer = client.connect(server.address).unwrap();
        fetch_on_channels(&mut client, peer, 4);
        rig.network().sleep(millis(10)).unwrap();
        client
    });
    assert!(made.load(SeqCst) <= (16 + 30) * LONG, "the budget, and one reply for each");

    let mut polite = rig.bind(logging().0);
    let peer = polite.connect(server.address).unwrap();
    for _ in 0..15 {
        (0..3).try_for_each(|_| polite.batch(peer, FETCH, LONG)).unwrap();
        polite.wait().on(peer).timeout(millis(100)).until_handled().unwrap();
        idle(&mut polite, millis(1000));
    }
    let server = server.stop();
    assert!(server[log].causes().contains(&Cause::Stalled));
    assert!(server.peers().count() <= 16 + 4, "{}", server.peers().count());
}

#[test]
fn long_messages_that_come_at_once_wait_their_turn_and_none_is_lost() {
    let run = |rig: &Rig| {
        let servers = [(); 24].map(|()| rig.serve(rig.bind(fetching().0)));
        let (mut builder, log) = logging();
        builder.max_reassembly_bytes(2 * LONG);
        let mut client = rig.bind(builder);
        let peers = servers.each_ref().map(|server| client.connect(server.address).unwrap());
        peers.into_iter().try_for_each(|peer| client.batch(peer, FETCH, LONG)).unwrap();
        client.wait().until_handled().unwrap();
        assert!(client[log].echoes == vec![vec![7; LONG]; 24]);
    };
    on_every_rig(run);
    seeds(0..2).for_each(|seed| run(&Rig::simulated(seed, Faults::hostile())));
}

/// Each side's requests wait for room for their replies, which wait for memory at the other side.
#[test]
fn two_peers_that_flood_each_other_past_their_budgets_lose_nothing() {
    for seed in seeds(0..6) {
        let rig = Rig::simulated(seed, if seed < 3 { Faults::none() } else { Faults::hostile() });
        let mut rng = fastrand::Rng::with_seed(seed);
        let endpoints = [(); 2].map(|()| {
            let (mut builder, log) = logging();
            builder.max_reassembly_bytes(LONG).reply_budget_bytes(rng.usize(..4 * LONG));
            (rig.bind(builder), log)
        });
        let mut others = [1, 0].map(|side| endpoints[side].0.local_addr()).into_iter();
        let sides = endpoints.map(|(mut endpoint, log)| {
            let (other, mut rng) = (others.next().unwrap(), rng.fork());
            rig.spawn(move || {
                let peer = endpoint.connect(other).unwrap();
                let channels = [(); 6].map(|()| endpoint.open_channel(peer).unwrap());
                let mut lengths = Vec::from_iter((0..12).map(|_| rng.usize(..=LONG)));
                for (&channel, &length) in channels.iter().cycle().zip(&lengths) {
                    endpoint.post(channel, ECHO, &vec![1; length]).unwrap();
                }
                endpoint.wait().until_handled().unwrap();
                let mut echoed = Vec::from_iter(endpoint[log].echoes.iter().map(Vec::len));
                [&mut lengths, &mut echoed].into_iter().for_each(|all| all.sort_unstable());
                assert_eq!(lengths, echoed, "seed {seed}");
                endpoint.close(peer).unwrap();
            })
        });
        sides.into_iter().for_each(|join| join());
    }
}

#[test]
fn senders_that_stop_halfway_are_found_out_together() {
    let (rig, (mut builder, _)) = (Rig::perfect(), logging());
    builder.max_reassembly_bytes(8 * LONG);
    let server = rig.serve(rig.bind(builder));
    // The last cell of a message that is all ones never gets through.
    let is_last = |cell: &[u8; 53]| cell[5] >> 6 == 0 && cell[11] == 1 && cell[51] >> 2 <= 40;
    rig.network().set_filter(move |_, _, bytes| !bytes.as_chunks().0.iter().any(is_last));
    let mut stopped = [(); 12].map(|()| {
        let mut client = rig.bind(logging().0);
        let peer = client.connect(server.address).unwrap();
        client.post(peer, ECHO, &vec![1; LONG]).unwrap();
        idle(&mut client, millis(20));
        client
    });
    let mut polite = rig.bind(logging().0);
    let peer = polite.connect(server.address).unwrap();
    polite.post(peer, ECHO, &vec![0; 6 * LONG]).unwrap();
    polite.wait().on(peer).timeout(millis(13_000)).until_handled().unwrap();

    rig.network().set_filter(|_, _, _| true);
    let failures = stopped.iter_mut().filter_map(|client| {
        let outcome = client.wait().until_handled();
        outcome.is_err().then(|| returned(outcome)[0].failure())
    });
    let failures = Vec::from_iter(failures);
    assert!(!failures.is_empty() && failures.iter().all(|&it| it == Failure::Overloaded));
}

#[test]
fn a_peer_with_one_long_message_does_not_queue_behind_all_the_channels_of_greedy_ones() {
    const BYTES: usize = 400_000;
    let (rig, mut builder) =
        (Rig::simulated(1, amcell::sim::Faults::none().latency(millis(1))), logging().0);
    builder.max_reassembly_bytes(BYTES).encrypt(false);
    let server = rig.serve(rig.bind(builder));
    let connect = || {
        let mut builder = logging().0;
        builder.encrypt(false);
        let mut client = rig.bind(builder);
        let peer = client.connect(server.address).unwrap();
        (client, peer)
    };
    let (mut modest, peer) = connect();
    let _greedy = [(); 5].map(|()| connect()).map(|(mut client, peer)| {
        for _ in 0..12 {
            let channel = client.open_channel(peer).unwrap();
            client.post(channel, ECHO, &vec![1; BYTES]).unwrap();
        }
        rig.serve(client)
    });
    idle(&mut modest, millis(30));
    let started = modest.now();
    modest.request(peer, ECHO, &vec![0; BYTES]).and_then(|()| modest.wait_handled(peer)).unwrap();
    // Each of the 60 others takes over 5 ms.
    assert!(modest.now() - started < millis(100), "{:?}", modest.now() - started);
}

#[test]
fn no_host_can_fill_the_table_of_peers() {
    let (rig, mut server) = (Rig::perfect(), logging().0);
    server.max_peers(640).encrypt(false);
    let server = rig.serve(rig.bind(server));
    let at =
        |host: &str| logging().0.encrypt(false).bind_simulated(rig.network(), (host, 0)).unwrap();
    let is_served = |host: &str| {
        let mut client = at(host);
        let peer = client.connect(server.address).unwrap();
        let channel = client.open_channel(peer).unwrap();
        client.request(channel, NOTE, 0).and_then(|()| client.wait_handled(channel)).is_ok()
    };
    let mut greedy = Vec::from_iter((0..3).map(|_| {
        let mut client = at("10.0.0.2");
        let peer = client.connect(server.address).unwrap();
        (0..Endpoint::MAX_CHANNELS).for_each(|_| _ = client.open_channel(peer).unwrap());
        idle(&mut client, millis(10));
        client
    }));
    assert!(is_served("10.0.0.2"), "channels have left room for a connection");
    let refusal = loop {
        let mut client = at("10.0.0.2");
        match client.connect(server.address) {
            Ok(_) => idle(&mut client, millis(1)),
            refused => break connect_failure(refused),
        }
        greedy.push(client);
    };
    assert_eq!(refusal, Cause::TooManyPeers);
    assert!(is_served("10.0.0.3"), "one host has left room for another");
}

#[test]
fn a_layer_can_always_enqueue_and_is_told_how_far_behind_the_peer_is() {
    let rig = Rig::perfect();
    let (server, log) = logging();
    let (server, mut client, peer) = rig.pair(server, logging().0);
    let posted = (0..).take_while(|&number| client.post(peer, NOTE, number).is_ok()).count() as u64;
    assert_eq!(client.excess_bytes(peer), 65_536 * 40, "the post queue lies beyond the window");
    for number in posted..posted + 1000 {
        client.enqueue(peer, NOTE, [&number.to_le_bytes()[..]]).unwrap();
    }
    assert_eq!(client.excess_bytes(peer), (65_536 + 1000) * 40);
    assert!(matches!(client.post(peer, NOTE, 0), Err(Error::Full)));
    client.wait_handled(peer).unwrap();
    assert_eq!(client.excess_bytes(peer), 0);
    assert!(server.stop()[log].notes.iter().copied().eq(0..posted + 1000));
}

#[test]
fn a_job_goes_on_while_the_programs_returned_requests_are_unread() {
    let network = Network::new(1, Faults::none());
    Job::simulate(
        &network,
        2,
        |_| (),
        |mut endpoint, job, ()| {
            let other = 1 - job.rank();
            let peer = job.peer(&endpoint, other).unwrap();
            while endpoint.batch(peer, UNKNOWN, &[0; 1000]).is_ok() {}
            job.send(&mut endpoint, other, 0, &[job.rank()]).unwrap();
            assert_eq!(job.receive::<usize>(&mut endpoint, other, 0).unwrap().0, [other]);
            assert_eq!(job.all_reduce_one(&mut endpoint, 1, op::sum).unwrap(), 2);
            assert!(matches!(endpoint.batch(peer, UNKNOWN, &[]), Err(Error::ReturnedUnread)));
            endpoint.wait().keep_returned().until_handled().unwrap();
            assert!(returned(endpoint.poll()).len() > 900);
            job.finish(endpoint).unwrap();
        },
    )
    .unwrap();
}

#[test]
fn one_buffer_goes_to_many_peers_and_is_let_go_when_all_have_confirmed() {
    on_every_rig(|rig| {
        let servers = [(); 3].map(|()| rig.serve(rig.bind(logging().0)));
        let (builder, log) = logging();
        let mut client = rig.bind(builder);
        let buffer = Bytes::from(Vec::from_iter((0..100_000).map(|at| at as u8)));
        for server in &servers {
            let peer = client.connect(server.address).unwrap();
            client.post_from(peer, ECHO, buffer.clone()).unwrap();
            assert!(!buffer.is_unique(), "it has been copied");
        }
        client.wait().until_handled().unwrap();
        idle(&mut client, millis(1));
        assert!(buffer.is_unique());
        assert!(client[log].echoes == vec![buffer.to_vec(); 3]);
    });
}
