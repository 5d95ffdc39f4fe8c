//! Features that have their own tests, used all at once.

use std::net::SocketAddr;

use amcell::sim::Faults;
use amcell::{Body, Cause, RequestId};

use crate::modes::Mode;
use crate::proto::throughput::path;
use crate::rig::{ECHO, ECHOED, NOTE, Rig, idle, millis, seeds};

/// Its head is the offset at which the rest lands.
const WRITE: RequestId<[u8]> = RequestId::named("write");
const BLOCK: usize = 20_000;
const ROUNDS: u64 = 8;

/// Keys are renewed every 256 cells. Each side opens a channel in each round, uses it and closes it,
/// while the client's address changes under them.
#[test]
fn encrypted_channels_come_and_go_in_both_directions_while_the_client_moves() {
    for seed in seeds(0..24) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let faults = [Faults::hostile(), path(50, 20).loss(0.01)][seed as usize % 2];
        let (rig, mode) =
            (Rig::simulated(seed, faults), Mode::ENCRYPTED[seed as usize % Mode::ENCRYPTED.len()]);
        let ((mut builder, theirs), (client, ours)) = (mode.logging(0), mode.logging(1));
        let disk = builder.state(vec![0_u8; ROUNDS as usize * BLOCK]);
        builder.on_request_landing(
            WRITE,
            disk,
            |disk, _, offset: usize| disk.get_mut(offset..),
            |_, request, offset, body| {
                assert!(request.is_encrypted(request.peer()) && body == Body::Landed(BLOCK));
                request.reply(ECHOED, &offset.to_ne_bytes());
            },
        );
        let (mut server, mut client) = (rig.bind(builder), rig.bind(client));
        let address = server.local_addr();
        let server = rig.spawn(move || {
            server.poll_until(|server| server.peers().next().is_some()).unwrap();
            let peer = server.peers().next().unwrap();
            for round in 0..ROUNDS {
                server.poll_until(|server| server[theirs].notes.len() > round as usize).unwrap();
                let channel = server.open_channel(peer).unwrap();
                server.post(channel, ECHO, &[round as u8; 9000]).unwrap();
                server.close(channel).unwrap();
            }
            server.request(peer, NOTE, 0).and_then(|()| server.wait_closed(peer)).unwrap();
            server
        });

        let peer = client.connect(address).unwrap();
        for round in 0..ROUNDS {
            let (channel, offset) = (client.open_channel(peer).unwrap(), round as usize * BLOCK);
            let block = [round as u8 + 1; BLOCK];
            client.post_from(channel, WRITE, [&offset.to_ne_bytes()[..], &block]).unwrap();
            client.post(peer, NOTE, round).unwrap();
            client.start_close(channel);
            idle(&mut client, millis(rng.u64(..200) >> rng.u8(..8)));
            let public = SocketAddr::from(([10, 1, 0, rng.u8(1..3)], 1000 + round as u16));
            rig.network().set_public_address(client.local_addr(), public);
        }
        let is_done = |client: &mut amcell::Context| !client[ours].notes.is_empty();
        client.wait().on(peer).until(is_done).and_then(|()| client.close(peer)).unwrap();
        idle(&mut client, millis(1000));

        let server = server();
        assert!(server[disk].chunks(BLOCK).zip(1..).all(|(block, n)| *block == [n; BLOCK]));
        assert!(server[theirs].notes.iter().copied().eq(0..ROUNDS));
        assert!(server[theirs].echoes.iter().zip(0..).all(|(echo, n)| **echo == [n; 9000]));
        for log in [&server[theirs], &client[ours]] {
            assert_eq!(log.echoes.len(), ROUNDS as usize);
            assert_eq!(log.causes(), [Cause::Closed; 2 * ROUNDS as usize + 1]);
        }
    }
}
