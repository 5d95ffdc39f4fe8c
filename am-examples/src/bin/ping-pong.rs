//! The smallest client and server: a request handler that replies, and a reply handler that counts.

use std::time::Instant;

use amcell::{Endpoint, Event, ReplyId, RequestId};

const PING: RequestId<u32> = RequestId::named("ping");
const PONG: ReplyId<u32> = ReplyId::named("pong");
const ROUND_TRIPS: u32 = 20_000;

fn main() -> amcell::Result<()> {
    let mut builder = Endpoint::builder();
    let client_left = builder.state(false);
    builder.on_request(PING, |request, n| request.reply(PONG, n + 1));
    builder.on_event_with(client_left, |left, _, event| {
        *left = matches!(event, Event::Disconnected(..))
    });
    let mut server = builder.bind("127.0.0.1:0")?;
    let address = server.local_addr();
    let server = std::thread::spawn(move || server.poll_until(|server| server[client_left]));

    let mut builder = Endpoint::builder();
    let last_pong = builder.state(0);
    builder.on_reply_with(PONG, last_pong, |last, _, n| *last = n);
    let mut client = builder.bind("127.0.0.1:0")?;
    let peer = client.connect(address)?;

    let started = Instant::now();
    for n in 0..ROUND_TRIPS {
        client.request(peer, PING, n)?;
        client.wait_handled(peer)?;
        assert_eq!(client[last_pong], n + 1);
    }
    println!(
        "ping-pong: ok, {ROUND_TRIPS} round trips of {:.1?} each",
        started.elapsed() / ROUND_TRIPS
    );
    client.close(peer)?;
    server.join().expect("the server does not panic")
}
