//! A server's resident memory beside 100 greedy or stopped clients: `cargo bench --bench crowd --features tokio`.
//!
//! Each is a process of its own. It fails if the server takes over 1.3 times what the table in `docs/rpc.md`
//! allows, or if a call of one polite client fails. It needs Linux.

use std::error::Error;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use amcell::rpc::{self, Rpc, aio};
use amcell::{Builder, Context, Endpoint, Peer, Waiting};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const MIB: usize = 1 << 20;
const CLIENTS: usize = 100;
const CHANNELS: usize = 4;
/// The length of a greedy client's results and of some of its arguments, and how many calls it has under way.
const MESSAGE_BYTES: usize = MIB;
const CALLS: usize = 200;
/// It is long enough for stopped clients to lose their shares.
const RUN_TIME: Duration = Duration::from_secs(13);
const DELAY: Duration = Duration::from_millis(100);

mod polled {
    amcell::rpc::service! {
        pub trait Well for WellClient {
            fn quick(given: Vec<u8>, wanted: usize) -> Vec<u8>;
            deferred slow(given: Vec<u8>, wanted: usize) -> Vec<u8>;
            stream items(wanted: usize) -> Vec<u8>;
        }
    }
}

aio::service! {
    trait Well for WellClient {
        async fn quick(given: Vec<u8>, wanted: usize) -> Vec<u8>;
        async fn slow(given: Vec<u8>, wanted: usize) -> Vec<u8>;
        stream items(wanted: usize) -> Vec<u8>;
    }
}

impl polled::Well for () {
    fn quick(&mut self, _: &mut rpc::Caller, _: Vec<u8>, wanted: usize) -> Vec<u8> {
        vec![7; wanted]
    }

    fn slow(
        &mut self,
        _: &mut rpc::Caller,
        _: Vec<u8>,
        wanted: usize,
        responder: rpc::Responder<Vec<u8>>,
    ) {
        responder.respond(vec![7; wanted]);
    }

    fn items(&mut self, _: &mut rpc::Caller, wanted: usize, sink: rpc::Sink<Vec<u8>>) {
        sink.feed(std::iter::repeat_with(move || vec![7; wanted]));
    }
}

impl Well for () {
    async fn quick(&self, _: aio::Caller, _: Vec<u8>, wanted: usize) -> Vec<u8> {
        vec![7; wanted]
    }

    async fn slow(&self, _: aio::Caller, given: Vec<u8>, wanted: usize) -> Vec<u8> {
        drop(given);
        tokio::time::sleep(DELAY).await;
        vec![7; wanted]
    }

    async fn items(&self, _: aio::Caller, wanted: usize) -> impl aio::Stream<Item = Vec<u8>> {
        futures_util::stream::repeat_with(move || vec![7; wanted])
    }
}

/// What the table gives, if the four limits of 256 MiB are each set to `limit`.
fn allowed_bytes(limit: usize) -> usize {
    let (connections, longest) = (CLIENTS + 1, MESSAGE_BYTES);
    let windows = connections * CHANNELS * 870_000 + limit;
    let shared_memory = connections * (MIB + (32 << 10));
    let partly_received = limit + 2 * longest;
    let replies = limit + connections * (limit / 256 + longest);
    let pending = limit * 17 / 4 + connections * (5 * MIB + 3 * longest);
    windows
        + shared_memory
        + partly_received
        + replies
        + pending
        + CLIENTS * CALLS * 2048
        + 16 * MIB
        + 4 * longest
}

fn configure(builder: &mut Builder, limit: usize) -> &mut Builder {
    builder.max_reassembly_bytes(limit).reply_budget_bytes(limit).window_budget_bytes(limit)
}

fn serve(kind: &str, limit: usize) -> Result {
    if kind == "async" {
        return tokio::runtime::Runtime::new()?.block_on(async {
            let builder = aio::Server::builder().serve(().into_service()).max_pending_bytes(limit);
            let server =
                builder.configure(move |it| configure(it, limit)).bind("127.0.0.1:0").await?;
            println!("{}", server.local_addr());
            tokio::time::sleep(10 * RUN_TIME).await;
            Ok(())
        });
    }
    let mut builder = Endpoint::builder();
    let rpc = Rpc::install(&mut builder);
    polled::Well::serve((), &mut builder);
    let mut endpoint = configure(&mut builder, limit).bind("127.0.0.1:0")?;
    rpc.set_max_pending_bytes(&mut endpoint, limit)?;
    println!("{}", endpoint.local_addr());
    Ok(endpoint.poll_for(10 * RUN_TIME)?)
}

fn connect(address: &str) -> Result<(Endpoint, Rpc, Peer)> {
    let mut builder = Endpoint::builder();
    let rpc = Rpc::install(&mut builder);
    let mut endpoint = builder.waiting(Waiting::Sleep).bind("127.0.0.1:0")?;
    let peer = endpoint.connect(address)?;
    Ok((endpoint, rpc, peer))
}

/// Makes a call, and another whenever that one has given a result.
fn keep_calling(context: &mut Context, well: polled::WellClient, index: usize) {
    let given = vec![1; if index.is_multiple_of(25) { MESSAGE_BYTES } else { 0 }];
    let call = if index % 8 < 4 {
        well.quick(given, MESSAGE_BYTES)
    } else {
        well.slow(given, MESSAGE_BYTES)
    };
    call.then(context, move |context, result| {
        if result.is_ok() {
            keep_calling(context, well, index);
        }
    });
}

fn be_greedy(address: &str, number: usize) -> Result {
    let (mut endpoint, rpc, first) = connect(address)?;
    let mut wells = vec![polled::WellClient::new(rpc, first)];
    for _ in 1..CHANNELS {
        wells.push(polled::WellClient::new(rpc, endpoint.open_channel(first)?));
    }
    println!("connected");
    endpoint.poll_for(Duration::from_secs(1))?;
    let _unread: Vec<_> =
        wells.iter().map(|well| well.items(MESSAGE_BYTES / 8).post(&mut endpoint)).collect();
    (0..CALLS).for_each(|index| keep_calling(&mut endpoint, wells[index % CHANNELS], index));
    // A third never stop calling, a third stop polling, and a third are stopped.
    endpoint.poll_for(if number.is_multiple_of(3) {
        10 * RUN_TIME
    } else {
        DELAY * (number as u32 % 20)
    })?;
    if number % 3 == 1 {
        // SAFETY: it has no precondition.
        #[allow(unsafe_code)]
        unsafe {
            libc::raise(libc::SIGSTOP)
        };
    }
    std::thread::sleep(10 * RUN_TIME);
    Ok(())
}

/// A process of this program's, which is killed when this is dropped.
struct Part(Child);

impl Part {
    /// Returns it with the first line that it prints.
    fn start(arguments: &[&str]) -> Result<(Self, String)> {
        let mut part = Self(
            Command::new(std::env::current_exe()?)
                .args(arguments)
                .stdout(Stdio::piped())
                .spawn()?,
        );
        let line = BufReader::new(part.0.stdout.take().ok_or("no output")?).lines().next();
        Ok((part, line.ok_or("a process has failed to start")??))
    }

    fn peak_resident_bytes(&self) -> Result<usize> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.0.id()))?;
        let kilobytes =
            status.split("VmHWM:").nth(1).and_then(|rest| rest.split_whitespace().next());
        Ok(kilobytes.ok_or("no VmHWM")?.parse::<usize>()? << 10)
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

fn measure(kind: &str, limit: usize) -> Result {
    let (server, address) = Part::start(&["serve", kind, &limit.to_string()])?;
    let (mut endpoint, rpc, peer) = connect(&address)?;
    let start = |number: usize| Part::start(&["greedy", &address, &number.to_string()]);
    let _crowd = (0..CLIENTS).map(start).collect::<Result<Vec<_>>>()?;
    let (well, started) = (polled::WellClient::new(rpc, peer), Instant::now());
    let (mut calls, mut slowest) = (0, Duration::ZERO);
    while started.elapsed() < RUN_TIME {
        let (length, called) = ([10, 300_000][calls / 2 % 2], Instant::now());
        let call = if calls % 2 == 0 {
            well.quick(vec![1; length], length)
        } else {
            well.slow(vec![1; length], length)
        };
        if call.call(&mut endpoint)? != vec![7; length] {
            return Err("a wrong result".into());
        }
        calls += 1;
        slowest = slowest.max(called.elapsed());
    }
    let [resident, allowed] =
        [server.peak_resident_bytes()?, allowed_bytes(limit)].map(|it| it / MIB);
    let ratio = resident as f64 / allowed as f64;
    println!(
        "{kind}, limits of {} MiB: {resident} MiB resident, {ratio:.2} of the table's {allowed}; \
         {calls} polite calls, the slowest in {slowest:.1?}",
        limit / MIB
    );
    if ratio > 1.3 { Err("the server has taken too much".into()) } else { Ok(()) }
}

fn main() -> Result {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["serve", kind, limit] => serve(kind, limit.parse()?),
        ["greedy", address, number] => be_greedy(address, number.parse()?),
        _ => {
            let cases = ["polled", "async"].map(|kind| [(kind, 256 * MIB), (kind, 16 * MIB)]);
            cases.into_iter().flatten().try_for_each(|(kind, limit)| measure(kind, limit))
        }
    }
}
