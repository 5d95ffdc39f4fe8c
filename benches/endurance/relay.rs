//! A relay on loopback, between one client and the server, that behaves like a bad network with a NAT.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use tokio::net::UdpSocket;

use crate::load::PEER_TIMEOUT;

/// Starts a relay to `server`, and returns the address for the client to call.
pub async fn start(server: SocketAddr, seed: u64) -> io::Result<SocketAddr> {
    let near = UdpSocket::bind("127.0.0.1:0").await?;
    let address = near.local_addr()?;
    tokio::spawn(async move { run(near, server, seed).await.expect("the relay's sockets work") });
    Ok(address)
}

async fn run(near: UdpSocket, server: SocketAddr, seed: u64) -> io::Result<()> {
    let (mut rng, mut far) =
        (fastrand::Rng::with_seed(seed), UdpSocket::bind("127.0.0.1:0").await?);
    let (mut client, mut up_at) = (server, Instant::now());
    let (mut buffers, mut held_back) = ([[0; 9000]; 2], [Vec::new(), Vec::new()]);
    let mut mishaps = tokio::time::interval(Duration::from_secs(3));
    loop {
        let [outward, inward] = &mut buffers;
        let (way, length) = tokio::select! {
            read = near.recv_from(outward) => {
                let (length, from) = read?;
                client = from;
                (0, length)
            }
            read = far.recv_from(inward) => (1, read?.0),
            _ = mishaps.tick() => {
                match rng.u8(..40) {
                    0 => up_at = Instant::now() + PEER_TIMEOUT * 3 / 2,
                    1..6 => up_at = up_at.max(Instant::now() + Duration::from_millis(500)),
                    _ => far = UdpSocket::bind("127.0.0.1:0").await?,
                }
                continue;
            }
        };
        let (socket, to) = [(&far, server), (&near, client)][way];
        let (datagram, mut copies) = (&mut buffers[way][..length], 1);
        match rng.u8(..100) {
            _ if Instant::now() < up_at => copies = 0,
            0 | 1 => copies = 0,
            2 => copies = 2,
            3 => datagram[rng.usize(..length)] ^= 1 << rng.u8(..8),
            // It changes places with the last one that was held back, which arrives very late.
            4 => {
                let late = std::mem::replace(&mut held_back[way], datagram.to_vec());
                socket.send_to(&late, to).await?;
                copies = 0;
            }
            _ => {}
        }
        for _ in 0..copies {
            socket.send_to(datagram, to).await?;
        }
    }
}
