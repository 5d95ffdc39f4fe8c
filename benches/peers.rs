//! What many peers cost a server, on the simulated network: `cargo bench --bench peers`.

use std::time::{Duration, Instant};

use amcell::sim::{Faults, Network};
use amcell::{Endpoint, Peer, ReplyId, RequestId, Result};

const ECHO: RequestId<u64> = RequestId::named("echo");
const ECHOED: ReplyId<u64> = ReplyId::named("echoed");
const STEP: Duration = Duration::from_micros(1);

fn bind(network: &Network, port: u16) -> Result<Endpoint> {
    let mut builder = Endpoint::builder();
    builder
        .peer_timeout(None)
        .on_request(ECHO, |request, n| request.reply(ECHOED, n))
        .on_reply(ECHOED, |_, _| {});
    builder.bind_simulated(network, ("10.0.0.1", port))
}

/// Makes one round trip, and returns the real time that the server's polls took.
fn exchange(
    network: &Network,
    server: &mut Endpoint,
    client: &mut Endpoint,
    peer: Peer,
) -> Result<Duration> {
    let mut busy = Duration::ZERO;
    client.try_request(peer, ECHO, 1)?;
    while client.unconfirmed(peer) > 0 {
        network.sleep(STEP)?;
        let started = Instant::now();
        server.poll()?;
        busy += started.elapsed();
        client.poll()?;
    }
    client.prepare_to_sleep()?;
    network.sleep(STEP)?;
    Ok(busy)
}

/// The server's time to admit and serve `count` peers, and then its time for 10,000 round trips
/// with the last while the others are idle.
fn measure(count: u16) -> Result<[Duration; 2]> {
    let network = Network::new(1, Faults::none().latency(STEP));
    let (mut server, mut times) = (bind(&network, 1)?, [Duration::ZERO; 2]);
    for port in 2..count + 2 {
        let mut client = bind(&network, port)?;
        let peer = client.start_connect(server.local_addr())?;
        times[0] += exchange(&network, &mut server, &mut client, peer)?;
        for _ in 0..if port == count + 1 { 10_000 } else { 0 } {
            times[1] += exchange(&network, &mut server, &mut client, peer)?;
        }
        network.kill(client.local_addr());
    }
    assert_eq!(server.peers().count(), count.into());
    network.kill(server.local_addr());
    Ok(times)
}

fn main() -> Result<()> {
    let counts = [1, 1000, 10_000];
    let rounds = (0..9)
        .map(|_| counts.into_iter().map(measure).collect())
        .collect::<Result<Vec<Vec<_>>>>()?;
    for (index, count) in counts.into_iter().enumerate() {
        let [admit, serve] = [0, 1].map(|part| {
            let mut times: Vec<_> = rounds.iter().map(|round| round[index][part]).collect();
            times.sort();
            times[times.len() / 2]
        });
        println!(
            "{count:>6} peers: {admit:>9.2?} to admit and serve them, then {:.2?} a round trip",
            serve / 10_000
        );
    }
    Ok(())
}
