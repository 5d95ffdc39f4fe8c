//! Serves the calculator on tokio, to polled and async clients, until Ctrl-C: `tokio-server [ADDR]`.

use std::time::Duration;

use am_examples::calculator::aio::{Arithmetic, Calculator};
use amcell::rpc::{self, aio::Server};

#[tokio::main]
async fn main() -> rpc::Result<()> {
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:5349".into());
    let server = Server::builder().serve(Arithmetic.into_service()).bind(address).await?;
    println!("listening on {}", server.local_addr());
    tokio::signal::ctrl_c().await?;
    server.drain(Duration::from_secs(10)).await
}
