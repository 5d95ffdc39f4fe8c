//! Repeats each kind of short message between two ranks, so that `benches/cost.sh` can count what one costs.

use std::time::Instant;

use amcell::job::{Job, op};
use amcell::{Endpoint, ReplyId, RequestId, State, Waiting};

const ECHO: RequestId<[u8; 40]> = RequestId::named("echo");
const ECHOED: ReplyId<[u8; 40]> = ReplyId::named("echoed");

type Result = std::result::Result<(), Box<dyn std::error::Error>>;
type Work = fn(&mut Rank) -> Result;

struct Rank {
    endpoint: Endpoint,
    job: Job,
    /// How many requests and replies it has handled.
    handled: State<u64>,
}

impl Rank {
    /// The rank `asker` sends a request, and both wait until they have handled a message.
    #[inline(always)]
    fn echo(&mut self, asker: usize) -> Result {
        let Self { endpoint, job, handled } = self;
        if job.rank() == asker {
            endpoint.request(job.peer(endpoint, 1 - asker)?, ECHO, [7; 40])?;
        }
        endpoint.poll_until(|context| context[*handled] > 0)?;
        endpoint[*handled] -= 1;
        Ok(())
    }
}

#[inline(never)]
fn request(rank: &mut Rank) -> Result {
    rank.echo(0)
}

#[inline(never)]
fn reply(rank: &mut Rank) -> Result {
    rank.echo(1)
}

#[inline(never)]
fn send(Rank { endpoint, job, .. }: &mut Rank) -> Result {
    let mut value = [0_u64];
    for sender in [0, 1] {
        if job.rank() == sender {
            job.send(endpoint, 1 - sender, 0, &[7_u64])?;
        } else {
            job.receive_into(endpoint, sender, 0, &mut value)?;
        }
    }
    assert_eq!(value, [7]);
    Ok(())
}

#[inline(never)]
fn barrier(Rank { endpoint, job, .. }: &mut Rank) -> Result {
    Ok(job.barrier(endpoint)?)
}

#[inline(never)]
fn all_reduce(Rank { endpoint, job, .. }: &mut Rank) -> Result {
    assert_eq!(job.all_reduce_one(endpoint, 1_u64, op::sum)?, 2);
    Ok(())
}

fn main() -> Result {
    let mut builder = Endpoint::builder();
    let handled = builder.state(0);
    builder.on_request_with(ECHO, handled, |handled, request, bytes| {
        *handled += 1;
        request.reply(ECHOED, bytes);
    });
    builder.on_reply_with(ECHOED, handled, |handled, _, _| *handled += 1);
    builder.waiting(Waiting::Spin);
    let (endpoint, job) = Job::join(builder)?;
    if job.size() != 2 {
        println!("this is a job of two ranks, which benches/cost.sh starts");
        return Ok(job.finish(endpoint)?);
    }
    let rounds: u32 = std::env::args().nth(1).ok_or("how many rounds?")?.parse()?;
    let mut rank = Rank { endpoint, job, handled };
    let works: [(&str, Work); _] = [
        ("request", request),
        ("reply", reply),
        ("send", send),
        ("barrier", barrier),
        ("all_reduce", all_reduce),
    ];
    for (name, work) in works {
        job.barrier(&mut rank.endpoint)?;
        let started = Instant::now();
        for _ in 0..rounds {
            work(&mut rank)?;
        }
        if job.rank() == 0 {
            println!("{name} {} ns", (started.elapsed() / rounds).as_nanos());
        }
    }
    Ok(job.finish(rank.endpoint)?)
}
