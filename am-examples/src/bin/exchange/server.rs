//! One server of the exchange. It takes its socket on stdin, as systemd's `StandardInput=socket` gives it.

use std::net::UdpSocket;
use std::os::fd::AsFd;
use std::time::Duration;

use amcell::rpc::Metrics;
use amcell::rpc::aio::{Caller, Server};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::signal::unix::{SignalKind, signal};

use crate::Result;
use crate::api::{self, Exchange};

const GRACE: Duration = Duration::from_secs(5);

struct Desk;

impl Exchange for Desk {
    async fn quote(&self, _: Caller, stock: u64, shares: u64) -> (u64, u32) {
        tokio::time::sleep(Duration::from_millis(1)).await;
        (api::cents(stock, shares), std::process::id())
    }
}

/// Serves until SIGTERM, and then drains. SIGUSR1 makes it hang, as a deadlock would.
#[tokio::main(flavor = "current_thread")]
pub async fn run() -> Result {
    let socket = UdpSocket::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let recorder = PrometheusBuilder::new().install_recorder()?;
    let page = TcpListener::bind("127.0.0.1:0").await?;
    let mut stop = signal(SignalKind::terminate())?;
    let mut hang = signal(SignalKind::user_defined1())?;
    let server =
        Server::builder().serve(Desk.into_service()).intercept(Metrics::new()).offer_list();
    let server = server.bind_socket(socket).await?;
    println!("{}", page.local_addr()?);
    let mut upkeep = tokio::time::interval(Duration::from_secs(5));
    loop {
        tokio::select! {
            _ = stop.recv() => return Ok(server.drain(GRACE).await?),
            _ = hang.recv() => std::thread::sleep(Duration::MAX),
            error = server.failed() => return Err(error.into()),
            _ = upkeep.tick() => recorder.run_upkeep(),
            reader = page.accept() => {
                let peers = server.peers().await;
                let calls: usize = peers.iter().map(|peer| peer.calls).sum();
                let comment = format!("# {} clients have {calls} calls under way\n", peers.len());
                tokio::spawn(show(reader?.0, comment, recorder.clone()));
            }
        }
    }
}

/// Answers any HTTP request with the Prometheus page.
async fn show(mut reader: TcpStream, comment: String, recorder: PrometheusHandle) -> Result {
    _ = tokio::time::timeout(GRACE, reader.read(&mut [0; 4096])).await??;
    let head = "HTTP/1.0 200 OK\r\nContent-Type: text/plain; version=0.0.4\r\n\r\n";
    Ok(reader.write_all(format!("{head}{comment}{}", recorder.render()).as_bytes()).await?)
}
