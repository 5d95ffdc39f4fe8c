//! Three servers behind one name, with metrics and a feed of prices: `exchange`.
//!
//! Under load, one server is replaced through its socket, one is killed and one hangs. No call may fail. This
//! process stands in for systemd, the name server and the clients, and each server is `exchange serve`.

mod api;
mod feed;
mod server;

use std::collections::BTreeMap;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::OwnedFd;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use amcell::rpc::aio::Client;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};
use tokio::task::JoinSet;

use api::ExchangeClient;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const CLIENTS: usize = 6;
const CALLERS_EACH: u64 = 8;
const TIMEOUT: Duration = Duration::from_secs(10);

static IS_OVER: AtomicBool = AtomicBool::new(false);
/// How many calls each server's process has answered.
static ANSWERS: Mutex<BTreeMap<u32, u64>> = Mutex::new(BTreeMap::new());

struct Process {
    child: Child,
    id: u32,
    metrics_page: SocketAddr,
}

impl Process {
    async fn start(socket: &UdpSocket) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("serve").stdin(OwnedFd::from(socket.try_clone()?)).stdout(Stdio::piped());
        let mut child = command.kill_on_drop(true).spawn()?;
        let mut lines = BufReader::new(child.stdout.take().expect("it is piped")).lines();
        let metrics_page = lines.next_line().await?.ok_or("the server has failed")?.parse()?;
        Ok(Self { id: child.id().ok_or("the server has gone")?, child, metrics_page })
    }

    async fn signal(&self, name: &str) -> Result {
        let status =
            Command::new("sh").args(["-c", &format!("kill -{name} {}", self.id)]).status().await?;
        if status.success() { Ok(()) } else { Err("cannot send a signal".into()) }
    }

    async fn drain(&mut self) -> Result {
        self.signal("TERM").await?;
        if self.child.wait().await?.success() { Ok(()) } else { Err("a drain has failed".into()) }
    }

    fn answers(&self) -> u64 {
        ANSWERS.lock().unwrap().get(&self.id).copied().unwrap_or(0)
    }

    /// Waits until it has answered a good many more calls.
    async fn under_load(&self) -> Result {
        let goal = self.answers() + 2000;
        let since = Instant::now();
        while self.answers() < goal {
            if since.elapsed() > 3 * TIMEOUT {
                return Err("a server gets no calls".into());
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Ok(())
    }

    async fn metrics(&self) -> Result<String> {
        let mut page = tokio::net::TcpStream::connect(self.metrics_page).await?;
        let mut text = String::new();
        page.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await?;
        page.read_to_string(&mut text).await?;
        Ok(text)
    }
}

/// Asks for quotes until the end, and returns the longest that one took.
async fn trade(exchange: ExchangeClient, stock: u64) -> Result<Duration> {
    let mut slowest = Duration::ZERO;
    let mut shares = 0;
    while !IS_OVER.load(SeqCst) {
        shares += 1;
        let started = Instant::now();
        let (cents, server) = exchange.quote(stock, shares).await?;
        assert_eq!(cents, api::cents(stock, shares));
        slowest = slowest.max(started.elapsed());
        *ANSWERS.lock().unwrap().entry(server).or_default() += 1;
    }
    Ok(slowest)
}

#[tokio::main]
async fn rehearse() -> Result {
    let feed = std::thread::spawn(|| feed::run(&IS_OVER));
    let bind = || UdpSocket::bind("127.0.0.1:0");
    let sockets = [bind()?, bind()?, bind()?];
    let name: Arc<[_]> =
        sockets.iter().map(UdpSocket::local_addr).collect::<std::io::Result<_>>()?;
    let mut first = Process::start(&sockets[0]).await?;
    let mut second = Process::start(&sockets[1]).await?;
    let third = Process::start(&sockets[2]).await?;
    // Only the first socket is kept for a successor.
    let [kept, ..] = { sockets };

    let mut callers = JoinSet::new();
    for _ in 0..CLIENTS {
        let name = Arc::clone(&name);
        let client =
            Client::builder().resolver(move || Ok(name.to_vec())).balance().timeout(TIMEOUT);
        let exchange = ExchangeClient::new(client.connect().await?);
        (0..CALLERS_EACH).for_each(|stock| _ = callers.spawn(trade(exchange.clone(), stock)));
    }
    for server in [&first, &second, &third] {
        server.under_load().await?;
    }
    println!("shares of the calls: {:?}", [&first, &second, &third].map(Process::answers));

    first.drain().await?;
    let mut successor = Process::start(&kept).await?;
    successor.under_load().await?;
    second.child.kill().await?;
    successor.under_load().await?;
    third.signal("USR1").await?;
    // The callers that the hung server holds must be freed before their timeout.
    tokio::time::sleep(TIMEOUT / 4).await;
    successor.under_load().await?;

    IS_OVER.store(true, SeqCst);
    let slowest =
        callers.join_all().await.into_iter().collect::<Result<Vec<_>>>()?.into_iter().max();
    let page = successor.metrics().await?;
    let is_count =
        |line: &&str| line.starts_with("amcell_rpc_calls_total") && line.contains("outcome=\"ok\"");
    let count = page.lines().find(is_count).ok_or("the page counts no calls")?;
    println!("{count}");
    assert!(
        count.ends_with(&format!(" {}", successor.answers())),
        "the clients saw {}",
        successor.answers()
    );
    successor.drain().await?;

    for (name, reading) in
        ["quick", "slow"].into_iter().zip(feed.join().expect("it does not panic")?)
    {
        let lag = reading.lag / reading.prices.max(1);
        println!(
            "the {name} subscriber read {} prices, on average {lag} behind the newest",
            reading.prices
        );
    }
    let calls: u64 = ANSWERS.lock().unwrap().values().sum();
    println!(
        "exchange: ok, none of {calls} calls failed, and the slowest took {:.2?}",
        slowest.unwrap_or_default()
    );
    Ok(())
}

fn main() -> Result {
    match std::env::args().nth(1).as_deref() {
        None => rehearse(),
        Some("serve") => server::run(),
        Some(_) => Err("usage: exchange [serve]".into()),
    }
}
