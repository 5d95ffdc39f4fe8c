//! Which connections are encrypted when the programs say nothing, or differ.

use amcell::job::Job;
use amcell::sim::Faults;
use amcell::{Cause, Endpoint, Key};

use crate::proto::hostile::reseal;
use crate::rig::{Datagrams, ECHO, NOTE, Rig, idle, logging, millis};

const SECRET: &[u8] = b"not for the path to read";
const HELLO: u8 = 0xC1;
const CHALLENGE: u8 = 0xC2;

fn bind(rig: &Rig, host: &str, encrypts: Option<bool>) -> Endpoint {
    let mut builder = logging().0;
    encrypts.map(|it| builder.encrypt(it));
    builder.bind_simulated(rig.network(), (host, 0)).unwrap()
}

fn shows_secret(datagrams: &Datagrams) -> bool {
    let shows = |bytes: &[u8]| bytes.windows(8).any(|bytes| bytes == &SECRET[..8]);
    datagrams.lock().unwrap().iter().any(|(.., bytes)| shows(bytes))
}

#[test]
fn traffic_that_leaves_the_host_is_encrypted_unless_both_sides_decline() {
    let choices = [None, Some(false), Some(true)];
    for (hosts, leaves) in [
        (["10.0.0.1", "10.0.0.2"], true),
        (["fd00::1", "fd00::2"], true),
        (["10.0.0.1", "10.0.0.1"], false),
        (["127.0.0.1", "127.0.0.2"], false),
        (["::1", "::1"], false),
    ] {
        for said in choices.into_iter().flat_map(|theirs| choices.map(|ours| [theirs, ours])) {
            let rig = Rig::perfect();
            let datagrams = rig.record();
            let server = rig.serve(bind(&rig, hosts[0], said[0]));
            let mut client = bind(&rig, hosts[1], said[1]);
            let peer = client.connect(server.address).unwrap();
            client.request(peer, ECHO, SECRET).and_then(|()| client.wait_handled(peer)).unwrap();
            let is_due = said.iter().any(|it| it.unwrap_or(leaves));
            let seen = [client.is_encrypted(peer), !shows_secret(&datagrams)];
            assert_eq!(seen, [is_due; 2], "{hosts:?} {said:?}");
        }
    }
}

#[test]
fn a_key_alone_hides_traffic_between_hosts() {
    let rig = Rig::perfect();
    let datagrams = rig.record();
    let [server, mut client] = ["10.0.0.1:1", "10.0.0.2:1"].map(|address| {
        logging().0.key(Key::from_bytes([1; 32])).bind_simulated(rig.network(), address).unwrap()
    });
    let server = rig.serve(server);
    let peer = client.connect(server.address).unwrap();
    client.request(peer, ECHO, SECRET).and_then(|()| client.wait_handled(peer)).unwrap();
    assert!(!shows_secret(&datagrams));
}

#[test]
fn a_job_hides_what_goes_between_its_hosts() {
    for (hosts, shows) in [([0, 1, 2], false), ([0; 3], true)] {
        let rig = Rig::perfect();
        let datagrams = rig.record();
        let rank = |mut endpoint, job: Job, ()| {
            let sent = job.start_send(&mut endpoint, (job.rank() + 1) % 3, 0, SECRET.to_vec())?;
            assert_eq!(job.receive::<u8>(&mut endpoint, (job.rank() + 2) % 3, 0)?.0, SECRET);
            sent.wait(&mut endpoint)?;
            job.finish(endpoint)
        };
        let outcomes = Job::simulate_on_hosts(rig.network(), &hosts, |_| {}, rank).unwrap();
        outcomes.into_iter().for_each(Result::unwrap);
        assert_eq!(shows_secret(&datagrams), shows);
    }
}

#[test]
fn calls_that_cross_between_hosts_make_one_encrypted_connection() {
    for seed in crate::rig::seeds(0..30) {
        let rig = Rig::simulated(seed, Faults::hostile());
        let ends = [("10.0.0.1", None), ("10.0.0.2", (seed % 2 == 0).then_some(false))]
            .map(|(host, said)| bind(&rig, host, said));
        let addresses = [ends[1].local_addr(), ends[0].local_addr()];
        let peers = [0, 1].map(|side| ends[side].start_connect(addresses[side]).unwrap());
        let [other, mut ours] = ends;
        let other = rig.serve(other);
        ours.request(peers[1], NOTE, 1).and_then(|()| ours.wait_handled(peers[1])).unwrap();
        assert!(ours.is_encrypted(peers[1]) && other.stop().is_encrypted(peers[0]));
    }
}

#[test]
fn endpoints_with_keys_of_their_own_admit_only_callers_that_have_those() {
    for seed in crate::rig::seeds(0..100) {
        let rig = Rig::simulated(seed, Faults::hostile());
        let key = |side: usize| Key::from_bytes([side as u8; 32]);
        let ends = [0, 1, 2].map(|side| {
            let mut builder = logging().0;
            builder.key(key(side)).encrypt(seed % 2 == 0);
            builder.bind_simulated(rig.network(), format!("10.0.0.{}:1", side + 1)).unwrap()
        });
        let call = |side: usize, to: usize, key| {
            ends[side]
                .start_connect_with_greeting(ends[to].local_addr(), Some(key), NOTE, 1)
                .unwrap()
        };
        let peers = [call(0, 1, key(1)), call(1, 0, key(0)), call(2, 0, key(1))];
        let [other, mut ours, mut stranger] = ends;
        let other = rig.serve(other);
        ours.request(peers[1], NOTE, 2).and_then(|()| ours.wait_handled(peers[1])).unwrap();
        let refused = stranger.wait().keep_returned().on(peers[2]).until(|_| false);
        assert!(matches!(refused, Err(amcell::Error::Disconnected { cause: Cause::WrongKey, .. })));
        assert!(other.stop().peers().eq([peers[0]]));
    }
}

/// A hello or a challenge with no features is that of a build without encryption, or of a 0.2 with no key.
#[test]
fn a_peer_that_cannot_encrypt_is_refused_with_the_cure() {
    for (kind, expected) in [(HELLO, Cause::EncryptionRequired), (CHALLENGE, Cause::CannotEncrypt)]
    {
        let rig = Rig::perfect();
        let (held, caught) = std::sync::mpsc::channel();
        rig.network().set_filter(move |from, to, it| held.send((from, to, it.to_vec())).is_err());
        let [mut server, mut client] = ["10.0.0.1", "10.0.0.2"].map(|host| bind(&rig, host, None));
        let peer = client.start_connect(server.local_addr()).unwrap();
        for _ in 0..250 {
            for (from, to, mut bytes) in caught.try_iter() {
                if bytes[5] == kind {
                    bytes[24..26].fill(0);
                }
                reseal(&mut bytes);
                rig.network().inject(from, to, &bytes);
            }
            idle(&mut server, millis(1));
            client.poll().unwrap();
        }
        let Err(amcell::Error::Disconnected { cause, .. }) = client.check_peer(peer) else {
            panic!("the call has not been refused")
        };
        assert!(cause == expected && cause.to_string().contains("AMCELL_ENCRYPT=0"), "{cause}");
        assert_eq!(server.peers().count(), 0);
    }
}

#[test]
fn a_plain_connection_does_not_follow_its_peer_to_another_host() {
    for (said, follows) in [(None, false), (Some(false), true)] {
        let rig = Rig::perfect();
        let server = rig.serve(bind(&rig, "10.0.0.1", said));
        let mut client = bind(&rig, "10.0.0.1", said);
        let peer = client.connect(server.address).unwrap();
        let (datagrams, elsewhere) = (rig.record(), "10.0.0.2:2".parse().unwrap());
        rig.network().set_public_address(client.local_addr(), elsewhere);
        client.request(peer, ECHO, SECRET).unwrap();
        assert_eq!(client.wait_handled(peer).is_ok(), follows);
        datagrams.lock().unwrap().retain(|(_, to, _)| *to == elsewhere);
        assert_eq!(shows_secret(&datagrams), follows);
    }
}
