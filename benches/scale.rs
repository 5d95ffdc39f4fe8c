//! What ten times as many of each thing cost to set up: `cargo bench --bench scale`.
//!
//! It fails if any costs over 40 times as much. Caches alone can make it 15 times, and work that
//! grows with the square costs 100 times. `.ci/run` has glibc keep the memory that is freed, as
//! otherwise only the larger size would pay for page faults.

use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use amcell::rpc::{Caller, Responder, Rpc, Sink, Ticket, wait_all, wait_any};
use amcell::sim::{Faults, Network};
use amcell::{Builder, Endpoint, Peer, ReplyId, RequestId, Result};

const MAX_RATIO: f64 = 40.0;
const UNKNOWN: RequestId<()> = RequestId::named("unknown");

/// Sets up this many of something, and returns how long the part in question took.
type Case = fn(usize) -> Result<Duration>;

fn timed(work: impl FnOnce() -> Result<()>) -> Result<Duration> {
    let started = Instant::now();
    work().map(|()| started.elapsed())
}

fn address(index: usize) -> SocketAddr {
    SocketAddr::from(([10, 1, (index >> 16) as u8, (index >> 8) as u8], 1 + (index & 255) as u16))
}

fn registering(register: impl FnOnce(&mut Builder)) -> Result<Duration> {
    timed(|| {
        let mut builder = Endpoint::builder();
        register(&mut builder);
        builder.bind("127.0.0.1:0").map(drop)
    })
}

/// An endpoint that is calling `count` addresses at which nobody answers.
fn calling(network: &Network, count: usize) -> Result<(Endpoint, Vec<Peer>)> {
    network.set_filter(|_, _, _| false);
    let endpoint = Endpoint::builder().max_peers(count).bind_simulated(network, "10.0.0.1:1")?;
    let peers =
        (0..count).map(|index| endpoint.start_connect(address(index))).collect::<Result<_>>()?;
    Ok((endpoint, peers))
}

amcell::rpc::service! {
    trait Null for NullClient {
        fn nothing();
        deferred never();
        stream items() -> Vec<u8>;
    }
}

impl Null for () {
    fn nothing(&mut self, _: &mut Caller) {}

    fn never(&mut self, _: &mut Caller, responder: Responder<()>) {
        std::mem::forget(responder);
    }

    fn items(&mut self, _: &mut Caller, sink: Sink<Vec<u8>>) {
        sink.feed((0..2).map(|_| vec![0; 4000]));
    }
}

/// A client of a [`Null`] server that runs in the background.
fn with_server(network: &Network) -> Result<(Endpoint, Rpc)> {
    let mut builder = Endpoint::builder();
    ().serve(builder.encrypt(false));
    let rpc = Rpc::install(&mut builder);
    let mut server = builder.bind_simulated(network, "10.0.0.2:1")?;
    rpc.set_max_pending(&mut server, usize::MAX).expect("it is that endpoint's");
    network.spawn(move || server.poll_until(|_| false));
    let mut builder = Endpoint::builder();
    let rpc = Rpc::install(builder.encrypt(false));
    Ok((builder.bind_simulated(network, "10.0.0.1:1")?, rpc))
}

/// An endpoint that has started `count` calls to itself.
fn with_tickets(network: &Network, count: usize) -> Result<(Endpoint, Vec<Ticket<()>>)> {
    let mut builder = Endpoint::builder();
    let rpc = Rpc::install(&mut builder);
    ().serve(&mut builder);
    let mut endpoint = builder.bind_simulated(network, "10.0.0.1:1")?;
    let call = NullClient::new(rpc, endpoint.connect("10.0.0.1:1")?).nothing();
    let tickets = (0..count).map(|_| call.start(&mut endpoint).expect("it is connected")).collect();
    Ok((endpoint, tickets))
}

const CASES: [(&str, usize, Case); 12] = [
    ("handlers", 20_000, |count| {
        registering(|builder| {
            // Named IDs are hashes, so they come in no order.
            for id in (0..count as u32).map(|number| number.wrapping_mul(0x9E37_79B1)) {
                builder.on_request(RequestId::<()>::new(id), |_, ()| {});
                builder.on_reply(ReplyId::<()>::new(id), |_, ()| {});
            }
        })
    }),
    ("states, each followed by a look for a layer's", 5000, |count| {
        registering(|builder| {
            for number in 0..count {
                builder.state(number);
                std::hint::black_box(builder.find_state::<Builder>());
            }
        })
    }),
    ("simulated endpoints on free ports", 3000, |count| {
        let (network, mut endpoints) = (Network::new(1, Faults::none()), Vec::new());
        timed(|| {
            (0..count).try_for_each(|_| {
                Endpoint::builder()
                    .bind_simulated(&network, "10.0.0.1:0")
                    .map(|one| endpoints.push(one))
            })
        })
    }),
    ("calls to peers", 5000, |count| {
        let network = Network::new(1, Faults::none());
        timed(|| calling(&network, count).map(drop))
    }),
    ("disconnections, and a wait for each", 5000, |count| {
        let network = Network::new(1, Faults::none());
        let (mut endpoint, peers) = calling(&network, count)?;
        timed(|| {
            peers.iter().for_each(|&peer| endpoint.disconnect(peer));
            peers.iter().for_each(|&peer| _ = endpoint.wait_closed(peer));
            Ok(())
        })
    }),
    ("peers whose returned requests are read one by one", 5000, |count| {
        let network = Network::new(1, Faults::none());
        let (mut endpoint, peers) = calling(&network, count)?;
        peers.iter().try_for_each(|&peer| endpoint.post(peer, UNKNOWN, ()))?;
        peers.iter().for_each(|&peer| endpoint.disconnect(peer));
        endpoint.wait().keep_returned().until_handled()?;
        timed(|| {
            assert!(peers.iter().all(|&peer| endpoint.wait_handled(peer).is_err()));
            Ok(())
        })
    }),
    ("clients that leave together with requests waiting", 1500, |count| {
        let network = Network::new(1, Faults::none());
        let mut builder = Endpoint::builder();
        let gone = builder.encrypt(false).state(0);
        builder.on_event_with(gone, |gone, _, event| {
            *gone += usize::from(matches!(event, amcell::Event::Disconnected(..)))
        });
        let mut server = builder.bind_simulated(&network, "10.0.0.1:1")?;
        let mut clients = Vec::new();
        for index in 0..count {
            let mut client =
                Endpoint::builder().encrypt(false).bind_simulated(&network, address(index))?;
            let peer = client.start_connect(server.local_addr())?;
            client.post(peer, UNKNOWN, ()).map(|()| clients.push((client, peer)))?;
        }
        clients.iter_mut().for_each(|(client, _)| client.flush());
        // The keeper makes the connections, and takes in the requests and the farewells.
        network.sleep(Duration::from_secs(1))?;
        clients.iter_mut().for_each(|(client, peer)| client.disconnect(*peer));
        // Otherwise the simulated keeper's visits to the clients would be timed too.
        drop(clients);
        network.sleep(Duration::from_secs(1))?;
        timed(|| server.poll_until(|server| server[gone] == count))
    }),
    ("tickets that are taken by `wait_any`", 20_000, |count| {
        let (mut endpoint, mut tickets) = with_tickets(&Network::new(1, Faults::none()), count)?;
        timed(|| {
            assert_eq!(std::iter::from_fn(|| wait_any(&mut endpoint, &mut tickets)).count(), count);
            Ok(())
        })
    }),
    ("streams that wait for room on one connection", 2000, |count| {
        let network = Network::new(1, Faults::none());
        let (mut endpoint, rpc) = with_server(&network)?;
        let null = NullClient::new(rpc, endpoint.connect("10.0.0.2:1")?);
        timed(|| {
            let open = |_| null.items().start(&mut endpoint).expect("it is connected");
            for mut stream in Vec::from_iter((0..count).map(open)) {
                while stream.next(&mut endpoint).expect("nothing fails").is_some() {}
            }
            Ok(())
        })
    }),
    ("lost channels with 200 calls pending on each", 25, |count| {
        let network = Network::new(1, Faults::none());
        let (mut endpoint, rpc) = with_server(&network)?;
        let (peer, mut tickets) = (endpoint.connect("10.0.0.2:1")?, Vec::new());
        for _ in 0..count {
            let null = NullClient::new(rpc, endpoint.open_channel(peer)?);
            tickets
                .extend((0..200).map(|_| null.never().start(&mut endpoint).expect("it is open")));
        }
        endpoint.wait().until_handled()?;
        endpoint.disconnect(peer);
        timed(|| endpoint.poll_until(|endpoint| endpoint.peers().next().is_none()))
    }),
    ("long messages that wait for memory", 25, |count| {
        const LONG: RequestId<[u8]> = RequestId::named("long");
        let network = Network::new(1, Faults::none());
        let mut builder = Endpoint::builder();
        builder.max_reassembly_bytes(400_000).on_request(LONG, |_, _| {});
        let mut endpoint = builder.bind_simulated(&network, "10.0.0.1:1")?;
        let peer = endpoint.connect(endpoint.local_addr())?;
        timed(|| {
            for _ in 0..count {
                let channel = endpoint.open_channel(peer)?;
                endpoint.post(channel, LONG, &[0; 200_000])?;
            }
            endpoint.wait().until_handled()
        })
    }),
    ("connections, after 1,000 finished tickets for each", 100, |count| {
        let network = Network::new(1, Faults::none());
        let (mut endpoint, tickets) = with_tickets(&network, 1000 * count)?;
        wait_all(&mut endpoint, tickets);
        let mut other = Endpoint::builder().bind_simulated(&network, "10.0.0.2:1")?;
        network.spawn(move || other.poll_until(|_| false));
        timed(|| {
            (0..count)
                .try_for_each(|_| endpoint.connect("10.0.0.2:1").and_then(|it| endpoint.close(it)))
        })
    }),
];

fn main() -> Result<ExitCode> {
    let mut code = ExitCode::SUCCESS;
    for (name, count, case) in CASES {
        // Whatever else the machine does can only add time, so the best run of each size counts.
        // The sizes take turns, so that a slow spell cannot fall on only one of them.
        let (mut few, mut many) = (Duration::MAX, Duration::MAX);
        for _ in 0..5 {
            (few, many) = (few.min(case(count)?), many.min(case(10 * count)?));
        }
        let ratio = many.div_duration_f64(few);
        println!("{count:>6} {name:<52}{few:>9.2?}, ten times as many {many:>9.2?}:{ratio:>6.1} x");
        if ratio > MAX_RATIO {
            code = ExitCode::FAILURE;
        }
    }
    Ok(code)
}
