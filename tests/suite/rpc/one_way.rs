//! One-way calls to a polled server: each runs or comes back.

use std::collections::VecDeque;
use std::time::Duration;

use amcell::rpc::{CallInfo, Caller, Error, Responder, Rpc, service};
use amcell::sim::Faults;
use amcell::{Endpoint, Outcome, Peer, State};

use crate::rig::{Rig, builder, idle, millis, returned, seeds};

service! {
    trait Post for PostClient {
        fn stamp(number: u32);
        deferred carry(number: u32);
        fn parcel(bytes: usize) -> String;
    }
}

#[derive(Default)]
struct Office {
    seen: Vec<u32>,
    carried: VecDeque<Responder<()>>,
}

impl Post for Office {
    fn stamp(&mut self, _: &mut Caller, number: u32) {
        self.seen.push(number);
    }

    fn carry(&mut self, _: &mut Caller, number: u32, responder: Responder<()>) {
        self.seen.push(number);
        self.carried.push_back(responder);
    }

    fn parcel(&mut self, _: &mut Caller, bytes: usize) -> String {
        "x".repeat(bytes)
    }
}

fn office(rig: &Rig) -> (Endpoint, Rpc, State<Office>) {
    let mut builder = builder();
    let (rpc, office) = (Rpc::install(&mut builder), Office::default().serve(&mut builder));
    (rig.bind(builder), rpc, office)
}

fn client_of(rig: &Rig, server: &Endpoint) -> (Endpoint, Rpc, Peer) {
    let (mut client, rpc, _) = office(rig);
    let peer = client.connect(server.local_addr()).unwrap();
    (client, rpc, peer)
}

#[test]
fn a_slow_server_makes_the_sender_wait_and_runs_every_call() {
    let rig = Rig::perfect();
    let (mut server, _, office) = office(&rig);
    let (mut client, rpc, peer) = client_of(&rig, &server);
    let server = rig.spawn(move || {
        idle(&mut server, millis(200));
        while server.peers().next().is_some() {
            server[office].carried.drain(..).for_each(|responder| responder.respond(()));
            idle(&mut server, millis(200));
        }
        std::mem::take(&mut server[office].seen)
    });
    let post = PostClient::new(rpc, peer);
    (0..50_000).for_each(|number| post.carry(number).one_way(&mut client).unwrap());
    client.close(peer).unwrap();
    assert!(server().into_iter().eq(0..50_000));
}

#[test]
fn a_drop_delivers_the_calls_and_answers_that_the_layer_still_holds() {
    let rig = Rig::perfect();
    let (mut server, _, state) = office(&rig);
    let address = server.local_addr();
    let server = rig.spawn(move || {
        server.poll_until(|context| context[state].seen == [1, 2]).unwrap();
        server[state].carried.pop_front().unwrap().respond(());
    });
    let (mut hasty, rpc, _) = office(&rig);
    let post = PostClient::new(rpc, hasty.start_connect(address).unwrap());
    post.stamp(1).timeout(millis(5000)).post_one_way(&mut hasty).unwrap();
    drop(hasty);

    let (mut client, rpc, _) = office(&rig);
    let post = PostClient::new(rpc, client.connect(address).unwrap());
    post.carry(2).timeout(millis(5000)).call(&mut client).unwrap();
    server();
}

#[test]
fn a_handler_is_told_when_it_has_posted_too_many() {
    let rig = Rig::perfect();
    let (server, _, office) = office(&rig);
    let (mut client, rpc, peer) = client_of(&rig, &server);
    let post = |number| PostClient::new(rpc, peer).carry(number).post_one_way(&mut client);
    let (count, error) =
        (0..).map(post).enumerate().find_map(|(at, sent)| Some((at, sent.err()?))).unwrap();
    assert!(matches!(error, Error::Busy));
    let server = rig.serve(server);
    client.close(peer).unwrap();
    assert_eq!(server.stop()[office].seen.len(), count);
}

#[test]
fn a_call_that_did_not_run_comes_back_with_the_reason() {
    let rig = Rig::perfect();
    let (mut server, served, office) = office(&rig);
    let check =
        |call: &mut CallInfo| call.metadata().get("no").map_or(Ok(()), |why| Err(why.into()));
    served.intercept_incoming(&mut server, check).unwrap();
    served.set_max_pending(&mut server, 0).unwrap();
    let (mut client, rpc, peer) = client_of(&rig, &server);
    let post = PostClient::new(rpc, peer);
    post.stamp(1).metadata("no", "not today").one_way(&mut client).unwrap();
    post.carry(2).one_way(&mut client).unwrap();
    {
        service! { trait Post for OtherClient { fn stamp(number: i32); } }
        OtherClient::new(rpc, peer).stamp(3).one_way(&mut client).unwrap();
    }
    post.stamp(4).timeout(millis(10)).one_way(&mut client).unwrap();
    idle(&mut client, millis(100));
    let server = rig.serve(server);
    let all = returned(client.close(peer));
    assert_eq!(all.len(), 4);
    for (call, words) in
        all.iter().zip(["not today", "too many", "definitions differ", "timed out"])
    {
        assert!(call.to_string().contains(words) && call.to_string().contains("Post."), "{call}");
        assert!(call.outcome() == Outcome::NotRun || words == "timed out", "{call}");
    }
    assert!(server.stop()[office].seen.is_empty());
}

#[test]
fn whatever_ends_the_server_each_call_has_run_or_come_back_with_a_true_outcome() {
    let mut not_run = 0;
    for seed in seeds(0..200) {
        let (rig, mut rng) =
            (Rig::simulated(seed, Faults::hostile()), fastrand::Rng::with_seed(seed));
        let (mut server, served, office) = office(&rig);
        let (mut client, rpc, peer) = client_of(&rig, &server);
        served.set_max_pending(&mut server, rng.usize(..200)).unwrap();
        let (life, ending) = (Duration::from_micros(rng.u64(..5000)), rng.u8(..3));
        let network = rig.network().clone();
        let server = rig.spawn(move || {
            idle(&mut server, life);
            match ending {
                0 => _ = served.drain(&mut server, millis(1)),
                1 => _ = server.close_all(),
                _ => {}
            }
            network.kill(server.local_addr());
            std::mem::take(&mut server[office].seen)
        });
        let post = PostClient::new(rpc, peer);
        let mut accepted = Vec::new();
        for number in 0..120 {
            let call = if rng.bool() { post.stamp(number) } else { post.carry(number) };
            accepted.extend(call.one_way(&mut client).ok().map(|()| number));
            idle(&mut client, Duration::from_micros(rng.u64(..100)));
        }
        let back = match client.close(peer) {
            Err(amcell::Error::Returned(all)) => all,
            _ => Vec::new(),
        };
        let seen = server();
        for number in accepted {
            // The numbers are small enough for one byte, which ends the call.
            let mut own = back.iter().filter(|call| call.bytes().last() == Some(&(number as u8)));
            let (outcome, has_run) =
                (own.next().map(|call| call.outcome()), seen.contains(&number));
            let is_true = match outcome {
                None | Some(Outcome::Ran) => has_run,
                Some(Outcome::NotRun) => !has_run,
                Some(Outcome::MayHaveRun) => true,
            };
            assert!(is_true && own.next().is_none(), "seed {seed}, call {number}: {outcome:?}");
            not_run += usize::from(outcome == Some(Outcome::NotRun));
        }
    }
    assert!(not_run > 0 || seeds(0..200).count() < 200);
}

/// A late answer can arrive while its request's confirmation waits behind a lost reply.
#[test]
fn a_call_that_has_had_its_answer_does_not_come_back_when_the_server_is_lost() {
    let rig = Rig::simulated(1, Faults::none().latency(millis(1)));
    let (mut server, _, office) = office(&rig);
    let (mut client, rpc, peer) = client_of(&rig, &server);
    let address = server.local_addr();
    let server = rig.spawn(move || {
        while server.poll_for(millis(1)).is_ok() {
            server[office].carried.drain(..).for_each(|responder| responder.respond(()));
        }
    });
    let post = PostClient::new(rpc, peer);
    rig.network().set_filter(|_, _, datagram| datagram.len() < 500);
    let lost = post.parcel(1000).start(&mut client).unwrap();
    idle(&mut client, millis(3));
    post.carry(1).one_way(&mut client).unwrap();
    post.carry(2).call(&mut client).unwrap();
    rig.network().kill(address);
    assert!(matches!(lost.wait(&mut client).map(drop), Err(Error::PeerLost { .. })));
    client.poll().unwrap();
    server();
}

#[test]
fn calls_with_callbacks_wait_for_room_in_order() {
    let rig = Rig::perfect();
    let (server, _, office) = office(&rig);
    let mut builder = builder();
    let (rpc, answered) = (Rpc::install(builder.post_queue_cells(64)), builder.state(0));
    let mut client = rig.bind(builder);
    let post = PostClient::new(rpc, client.connect(server.local_addr()).unwrap());
    for number in 0..5000 {
        post.stamp(number).then(&mut client, move |cx, result| {
            cx[answered] += u32::from(result.is_ok());
        });
    }
    let server = rig.serve(server);
    idle(&mut client, millis(1000));
    assert_eq!(client[answered], 5000);
    assert!(server.stop()[office].seen.iter().copied().eq(0..5000));
}
