//! Each library's server and client.
//!
//! All that use TCP have `TCP_NODELAY`. tarpc has bincode, copies bytes as a block, and spawns no
//! task per call. tonic has windows of 16 MiB, and takes bytes without a copy.

use std::net::SocketAddr;
use std::time::Duration;

use amcell::rpc::aio::{self, Caller, Client, Server};
use amcell_rpc_benches::Result;
use futures::StreamExt;
use serde_bytes::ByteBuf;
use tarpc::context::{self, Context};
use tarpc::serde_transport::Transport;
use tarpc::server::{BaseChannel, Channel};
use tarpc::tokio_serde::formats::Bincode;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Mutex;
use tonic::{Request, Response};

const ANY_PORT: &str = "127.0.0.1:0";
const WINDOW_BYTES: u32 = 16 << 20;

aio::service! {
    pub trait Amcell for AmcellClient {
        async fn add(a: u64, b: u64) -> u64;
        async fn echo(bytes: Vec<u8>) -> Vec<u8>;
    }
}

#[tarpc::service]
pub trait Tarpc {
    async fn add(a: u64, b: u64) -> u64;
    async fn echo(bytes: ByteBuf) -> ByteBuf;
}

include!(concat!(env!("OUT_DIR"), "/bench.Grpc.rs"));

#[derive(prost::Message)]
pub struct Pair(#[prost(uint64)] u64, #[prost(uint64)] u64);
#[derive(prost::Message)]
pub struct Sum(#[prost(uint64)] u64);
#[derive(prost::Message)]
pub struct Blob(#[prost(bytes = "bytes")] prost::bytes::Bytes);

#[derive(Clone)]
struct Procedures;

impl Amcell for Procedures {
    async fn add(&self, _: Caller, a: u64, b: u64) -> u64 {
        a + b
    }

    async fn echo(&self, _: Caller, bytes: Vec<u8>) -> Vec<u8> {
        bytes
    }
}

impl Tarpc for Procedures {
    async fn add(self, _: Context, a: u64, b: u64) -> u64 {
        a + b
    }

    async fn echo(self, _: Context, bytes: ByteBuf) -> ByteBuf {
        bytes
    }
}

#[tonic::async_trait]
impl grpc_server::Grpc for Procedures {
    async fn add(&self, pair: Request<Pair>) -> tonic::Result<Response<Sum>> {
        Ok(Sum(pair.get_ref().0 + pair.get_ref().1).into())
    }

    async fn echo(&self, blob: Request<Blob>) -> tonic::Result<Response<Blob>> {
        Ok(blob.into_inner().into())
    }
}

pub type Addresses = [SocketAddr; 5];

fn without_delay(stream: TcpStream) -> Result<TcpStream> {
    stream.set_nodelay(true)?;
    Ok(stream)
}

async fn serve_tcp(listener: TcpListener) -> Result<()> {
    let (mut stream, mut buffer) = (without_delay(listener.accept().await?.0)?, vec![0; 1 << 17]);
    while let length @ 1.. = stream.read(&mut buffer).await? {
        stream.write_all(&buffer[..length]).await?;
    }
    Ok(())
}

async fn serve_tarpc(listener: TcpListener) -> Result<()> {
    let transport =
        Transport::from((without_delay(listener.accept().await?.0)?, Bincode::default()));
    let calls = BaseChannel::with_defaults(transport).execute(Tarpc::serve(Procedures));
    calls.for_each_concurrent(None, |call| call).await;
    Ok(())
}

/// Starts every server, reports their addresses, and keeps them running.
pub async fn serve(report: std::sync::mpsc::Sender<Addresses>) -> Result<()> {
    let amcell = || Server::builder().serve(Procedures.into_service());
    let (usual, asleep) =
        (amcell().bind(ANY_PORT).await?, amcell().spin(Duration::ZERO).bind(ANY_PORT).await?);
    let (tcp, tarpc) = (TcpListener::bind(ANY_PORT).await?, TcpListener::bind(ANY_PORT).await?);
    let tonic =
        tonic::transport::server::TcpIncoming::bind(ANY_PORT.parse()?)?.with_nodelay(Some(true));
    report.send([
        tcp.local_addr()?,
        usual.local_addr(),
        asleep.local_addr(),
        tarpc.local_addr()?,
        tonic.local_addr()?,
    ])?;
    tokio::spawn(serve_tcp(tcp));
    tokio::spawn(serve_tarpc(tarpc));
    let server = tonic::transport::Server::builder().initial_stream_window_size(WINDOW_BYTES);
    let server = server.initial_connection_window_size(WINDOW_BYTES);
    Ok(server.serve_with_incoming(grpc_server::GrpcServer::new(Procedures), tonic).await?)
}

pub enum Contender {
    /// An echo with no framing and no calls, which can have only one in flight. It has its buffer.
    Tcp(Mutex<(TcpStream, Vec<u8>)>),
    Amcell(AmcellClient),
    Tarpc(TarpcClient),
    Tonic(grpc_client::GrpcClient<tonic::transport::Channel>),
}

pub async fn connect(
    [tcp, usual, asleep, tarpc, tonic]: Addresses,
) -> Result<[(&'static str, Contender); 6]> {
    let tcp = without_delay(TcpStream::connect(tcp).await?)?;
    let by_udp = || Client::builder().configure(|endpoint| endpoint.shared_memory(false));
    let udp = by_udp().address(usual).connect().await?;
    let asleep = by_udp().address(asleep).spin(Duration::ZERO).connect().await?;
    let tarpc =
        Transport::from((without_delay(TcpStream::connect(tarpc).await?)?, Bincode::default()));
    let tonic = tonic::transport::Endpoint::new(format!("http://{tonic}"))?;
    let tonic =
        tonic.initial_stream_window_size(WINDOW_BYTES).initial_connection_window_size(WINDOW_BYTES);
    Ok([
        ("tokio-tcp", Contender::Tcp(Mutex::new((tcp, Vec::new())))),
        ("amcell", Contender::Amcell(AmcellClient::new(Client::connect(usual).await?))),
        ("amcell-udp", Contender::Amcell(AmcellClient::new(udp))),
        ("amcell-udp-sleep", Contender::Amcell(AmcellClient::new(asleep))),
        ("tarpc", Contender::Tarpc(TarpcClient::new(Default::default(), tarpc).spawn())),
        ("tonic", Contender::Tonic(grpc_client::GrpcClient::new(tonic.connect().await?))),
    ])
}

impl Contender {
    /// Adds to `number`, or has this many `bytes` echoed, and checks the result.
    pub async fn call(&self, number: u64, bytes: usize) -> Result<()> {
        let value = || vec![number as u8; bytes];
        let is_echo =
            |echo: &[u8]| echo.len() == bytes && [echo[0], echo[bytes - 1]] == [number as u8; 2];
        let is_right = match (self, bytes) {
            (Self::Tcp(state), _) => {
                let (stream, buffer) = &mut *state.try_lock()?;
                buffer.resize(bytes.max(16), 0);
                buffer[0] = number as u8;
                stream.write_all(buffer).await?;
                buffer[0] ^= 1;
                stream.read_exact(buffer).await?;
                buffer[0] == number as u8
            }
            (Self::Amcell(client), 0) => client.add(number, 7).await? == number + 7,
            (Self::Amcell(client), _) => is_echo(&client.echo(value()).await?),
            (Self::Tarpc(client), 0) => {
                client.add(context::current(), number, 7).await? == number + 7
            }
            (Self::Tarpc(client), _) => {
                is_echo(&client.echo(context::current(), value().into()).await?)
            }
            (Self::Tonic(client), 0) => {
                client.clone().add(Pair(number, 7)).await?.get_ref().0 == number + 7
            }
            (Self::Tonic(client), _) => {
                is_echo(&client.clone().echo(Blob(value().into())).await?.get_ref().0)
            }
        };
        if is_right { Ok(()) } else { Err("a wrong result".into()) }
    }
}
