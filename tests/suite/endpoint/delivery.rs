//! Once each and in order, whatever the network does.

use std::time::Duration;

use amcell::sim::{Faults, Network};
use amcell::{Counters, Endpoint, Error, Peer, ReplyId, RequestId, State};

use crate::modes::Mode;
use crate::rig::{ECHO, NOTE, Rig, builder, logging, millis, on_every_rig, seeds};

const NUMBERED: RequestId<[u8]> = RequestId::named("numbered");
const ANSWER: ReplyId<[u8]> = ReplyId::named("answer");

/// Message `number`, whose length and every byte follow from the number.
fn message(number: u64) -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(number);
    let length = match rng.u32(..1000) {
        0 => rng.usize(..20_000),
        1..100 => rng.usize(..300),
        _ => rng.usize(..=40),
    };
    let mut bytes = vec![0; length];
    rng.fill(&mut bytes);
    bytes
}

/// Every third request has no reply.
fn has_reply(number: u64) -> bool {
    number % 3 != 2
}

#[derive(Default)]
struct Progress {
    requests: u64,
    replies_to: u64,
    mismatches: u64,
}

struct Side {
    endpoint: Endpoint,
    progress: State<Progress>,
    peer: Option<Peer>,
    sent: u64,
}

fn side(network: &Network, rng: &mut fastrand::Rng, mode: Mode, index: u8) -> Side {
    let mut builder = builder();
    let progress = builder.state(Progress::default());
    if let Some(cells) = [Some(16), Some(200), Some(4096), None][rng.usize(..4)] {
        builder.window_cells(cells);
    }
    mode.apply(&mut builder, index);
    builder.on_request_with(NUMBERED, progress, |progress, request, bytes| {
        let number = progress.requests;
        progress.requests += 1;
        progress.mismatches += u64::from(bytes != message(number));
        if has_reply(number) {
            request.reply(ANSWER, &message(!number));
        }
    });
    builder.on_reply_with(ANSWER, progress, |progress, _, bytes| {
        progress.replies_to += u64::from(!has_reply(progress.replies_to));
        progress.mismatches += u64::from(bytes != message(!progress.replies_to));
        progress.replies_to += 1;
    });
    Side {
        endpoint: builder.bind_simulated(network, "10.0.0.1:0").unwrap(),
        progress,
        peer: None,
        sent: 0,
    }
}

/// Two endpoints connect to each other at once and flood. The network prints the seed on failure.
fn flood_both_ways(seed: u64) -> Counters {
    let mut rng = fastrand::Rng::with_seed(seed);
    // The long runs wrap the sequence numbers several times while stragglers are held back.
    let (count, max_loss) = if seed.is_multiple_of(50) { (40_000, 0.05) } else { (1_000, 0.3) };
    let faults =
        (Faults::none().loss(rng.f64() * max_loss).bursts(0.003, 20).duplication(rng.f64() * 0.2))
            .corruption(rng.f64() * 0.05)
            .reordering(rng.f64() * 0.3, Duration::from_micros(rng.u64(..300)))
            .stragglers(0.05, millis(rng.u64(1..400)))
            .max_datagram_bytes(9000);
    let network = Network::new(seed, faults);
    let mode = Mode::any(&mut rng);
    let mut sides = [0, 1].map(|index| side(&network, &mut rng, mode, index));
    for index in 0..2 {
        let other = sides[1 - index].endpoint.local_addr();
        sides[index].peer = Some(sides[index].endpoint.start_connect(other).unwrap());
    }
    while sides
        .iter()
        .any(|side| side.sent < count || side.endpoint.unconfirmed(side.peer.unwrap()) > 0)
    {
        let mut pause = millis(1);
        for side in &mut sides {
            let peer = side.peer.unwrap();
            for _ in 0..rng.u64(..600).min(count - side.sent) {
                if side.endpoint.has_room(peer) {
                    side.endpoint.post(peer, NUMBERED, &message(side.sent)).unwrap();
                    side.sent += 1;
                }
            }
            side.endpoint.poll().unwrap();
            assert_eq!(side.endpoint[side.progress].mismatches, 0);
            pause = pause.min(side.endpoint.prepare_to_sleep().unwrap().unwrap_or(pause));
        }
        network.sleep(pause.clamp(Duration::from_micros(5), Duration::from_micros(60))).unwrap();
    }
    for side in &sides {
        let progress = &side.endpoint[side.progress];
        assert_eq!(
            (progress.requests, progress.replies_to, progress.mismatches),
            (count, count, 0)
        );
        assert_eq!(side.endpoint.peers().count(), 1, "crossed calls make one connection");
    }
    sides[0].endpoint.counters()
}

#[test]
fn a_thousand_seeds_deliver_once_and_in_order() {
    let all: Vec<_> = seeds(0..1000).map(flood_both_ways).collect();
    let total = |count: fn(&Counters) -> u64| all.iter().map(count).sum::<u64>();
    // Otherwise the faults were not really met.
    assert!(all.len() < 100 || total(|c| c.drops.damaged) > 0 && total(|c| c.drops.duplicate) > 0);
}

#[test]
fn a_seed_gives_the_same_run_every_time() {
    assert_eq!(flood_both_ways(3), flood_both_ways(3));
}

#[test]
fn messages_of_every_awkward_size_arrive_whole() {
    on_every_rig(|rig| {
        let (builder, log) = logging();
        let (_server, mut client, peer) = rig.pair(logging().0, builder);
        let sizes = [0, 1, 39, 40, 41, 79, 80, 81, 1040, 1041, 163_840, 163_841, 1 << 20];
        let messages =
            sizes.map(|size| (0..size).map(|index: usize| (index % 251) as u8).collect::<Vec<_>>());
        for message in &messages {
            client.request(peer, ECHO, message).unwrap();
        }
        client.wait_handled(peer).unwrap();
        assert!(client[log].echoes == messages);
    });
}

#[test]
fn the_default_limit_is_16_mib() {
    let (builder, log) = logging();
    let (_server, mut client, peer) = Rig::Udp.pair(logging().0, builder);
    let message = vec![9; (16 << 20) + 1];
    assert!(matches!(
        client.request(peer, ECHO, &message),
        Err(Error::TooLarge { limit: 0x100_0000, .. })
    ));
    client.request(peer, ECHO, &message[1..]).unwrap();
    client.wait_handled(peer).unwrap();
    assert!(client[log].echoes == [&message[1..]]);
}

#[test]
fn two_blocking_floods_do_not_deadlock() {
    on_every_rig(|rig| {
        let ends = [(); 2].map(|()| {
            let (mut builder, log) = logging();
            builder.window_cells(16);
            (rig.bind(builder), log)
        });
        let mut addresses =
            ends.iter().map(|(endpoint, _)| endpoint.local_addr()).collect::<Vec<_>>();
        let floods = ends.map(|(mut endpoint, log)| {
            let other = addresses.pop().unwrap();
            rig.spawn(move || {
                let peer = endpoint.connect(other).unwrap();
                for _ in 0..300 {
                    endpoint.request(peer, ECHO, &[1; 900]).unwrap();
                }
                endpoint.request(peer, NOTE, 0).unwrap();
                endpoint.poll_until(|context| !context[log].notes.is_empty()).unwrap();
                endpoint.close(peer).unwrap();
                endpoint[log].echoes.len()
            })
        });
        assert_eq!(floods.map(|join| join()), [300; 2]);
    });
}

#[test]
fn only_the_damaged_datagram_is_sent_again() {
    let rig = Rig::perfect();
    let (builder, log) = logging();
    let (server, mut client, peer) = rig.pair(builder, logging().0);
    crate::rig::idle(&mut client, millis(1));
    // The first datagram of the batch is caught, and delivered with one bit flipped.
    let (sender, caught) = std::sync::mpsc::channel();
    let mut sender = Some(sender);
    rig.network().set_filter(move |_, _, bytes| {
        sender.take().map(|sender| sender.send(bytes.to_vec())).is_none()
    });
    (0..78).try_for_each(|number| client.batch(peer, NOTE, number)).unwrap();
    client.flush();
    let mut damaged = caught.recv().unwrap();
    damaged[53 * 5 + 20] ^= 4;
    rig.network().inject(client.local_addr(), server.address, &damaged);
    client.wait_handled(peer).unwrap();
    let server = server.stop();
    assert_eq!(server[log].notes, Vec::from_iter(0..78));
    assert_eq!(server.peer_counters(server.peers().next().unwrap()).unwrap().drops.damaged, 1);
    assert_eq!(client.counters().cells_retransmitted, 26);
    assert_eq!(client.counters().round_trip.map(|time| time.as_micros()), Some(20));
}

#[test]
fn a_batch_waits_for_the_flush_and_shares_datagrams() {
    let rig = Rig::perfect();
    let (_server, mut client, peer) = rig.pair(logging().0, logging().0);
    crate::rig::idle(&mut client, millis(1));
    let datagrams = rig.record();
    let cells = || {
        Vec::from_iter(datagrams.lock().unwrap().drain(..).map(|(_, _, bytes)| bytes.len() / 53))
    };
    (0..60).try_for_each(|number| client.batch(peer, NOTE, number)).unwrap();
    assert_eq!(cells(), [0; 0]);
    client.flush();
    assert_eq!(cells(), [27, 27, 9]);
    client.request(peer, ECHO, &[0; 40]).unwrap();
    assert_eq!(cells(), [2]);
}
