//! What `benches/c/echo.c` does, in Rust: `echo serve` prints its port, and `echo ADDRESS` the median
//! round trip to there in nanoseconds.

use std::time::Instant;

use amcell::{Endpoint, ReplyId, RequestId};

const ECHO: RequestId<[u8]> = RequestId::named("amcell.echo");
const ECHOED: ReplyId<[u8]> = ReplyId::named("amcell.echoed");
const TRIPS: usize = 20_000;

fn main() -> amcell::Result<()> {
    let mut builder = Endpoint::builder();
    let echo = builder.state([0; 40]);
    builder.on_request(ECHO, |request, bytes| request.reply(ECHOED, bytes));
    builder.on_reply_with(ECHOED, echo, |echo, _, bytes| echo.copy_from_slice(bytes));
    let mut endpoint = builder.bind("127.0.0.1:0")?;
    let peer = match std::env::args().nth(1).as_deref() {
        Some("serve") => {
            println!("{}", endpoint.local_addr().port());
            return endpoint.poll_until(|_| false);
        }
        Some(address) if address.contains(':') => endpoint.connect(address)?,
        _ => return Ok(()),
    };
    let mut times = Vec::with_capacity(TRIPS);
    for trip in 0..TRIPS {
        let (message, started) = ([trip as u8; 40], Instant::now());
        endpoint.request(peer, ECHO, &message)?;
        endpoint.wait_handled(peer)?;
        times.push(started.elapsed());
        assert_eq!(endpoint[echo], message);
    }
    times.sort();
    println!("{}", times[TRIPS / 2].as_nanos());
    Ok(())
}
