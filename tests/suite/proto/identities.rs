//! Knowing who the peer is, and choosing who may call.

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use amcell::rpc::{CallInfo, Caller, Rpc};
use amcell::{Builder, Cause, Clients, Event, Identity, PublicKey, RequestId, State};

use crate::modes::{Mode, identity};
use crate::rig::{ECHO, Log, NOTE, Rig, connect_failure, idle, logging, millis, on_every_rig};

fn public(side: u8) -> PublicKey {
    identity(side).public_key()
}

/// The server is side 0.
fn server(clients: &Clients) -> (Builder, State<Log>) {
    let (mut builder, log) = logging();
    builder.identity(identity(0)).clients(clients.clone());
    (builder, log)
}

fn client(side: u8) -> Builder {
    let mut builder = logging().0;
    builder.identity(identity(side)).server_key(public(0)).on_returned(|_, _| {});
    builder
}

fn scratch(name: &str) -> PathBuf {
    std::env::temp_dir().join(format!("amcell-test-{}-{name}", std::process::id()))
}

#[test]
fn handlers_and_events_know_who_the_peer_is_on_every_channel() {
    const WHO: RequestId<u8> = RequestId::named("who");
    on_every_rig(|rig| {
        let (mut builder, _) = server(&[1, 2].map(public).into_iter().collect());
        let [asked, announced] = [(); 2].map(|()| builder.state(Vec::new()));
        builder.on_request_with(WHO, asked, |asked, request, _| {
            asked.push(request.peer_identity(request.peer()));
        });
        builder.on_event_with(announced, |announced, context, event| {
            if let Event::Connected(peer) | Event::Disconnected(peer, _) = event {
                announced.push(context.peer_identity(peer));
            }
        });
        let server = rig.serve(rig.bind(builder));
        for side in [1, 2] {
            let mut client = rig.bind(client(side));
            let first = client.connect(server.address).unwrap();
            for peer in [first, client.open_channel(first).unwrap()] {
                assert_eq!(client.peer_identity(peer), Some(public(0)));
                client.request(peer, WHO, 0).and_then(|()| client.wait_handled(peer)).unwrap();
            }
            client.close(first).unwrap();
            assert_eq!(client.peer_identity(first), None);
        }
        let mut server = server.stop();
        server.poll_until(|context| context[announced].len() == 8).unwrap();
        assert_eq!(server[asked], [1, 1, 2, 2].map(|side| Some(public(side))));
        assert_eq!(server[announced].iter().filter(|it| **it == Some(public(1))).count(), 4);
        assert_eq!(server[announced].iter().filter(|it| **it == Some(public(2))).count(), 4);
    });
}

#[test]
fn procedures_and_interceptors_know_who_the_peer_is() {
    amcell::rpc::service! { trait Desk for DeskClient { fn who() -> Option<String>; } }
    struct Clerk;
    impl Desk for Clerk {
        fn who(&mut self, caller: &mut Caller) -> Option<String> {
            caller.peer_identity(caller.peer()).map(|key| key.to_string())
        }
    }
    let seen = Arc::new(Mutex::new(Vec::new()));
    let note = || {
        let seen = Arc::clone(&seen);
        move |call: &mut CallInfo| {
            seen.lock().unwrap().push(call.peer_identity());
            Ok(())
        }
    };
    let rig = Rig::perfect();
    let [mut theirs, mut ours] = [0, 1].map(|side| Mode::Identified.logging(side).0);
    let [serving, calling] = [&mut theirs, &mut ours].map(Rpc::install);
    Clerk.serve(&mut theirs);
    let [mut server, mut client] = [theirs, ours].map(|builder| rig.bind(builder));
    serving.intercept_incoming(&mut server, note()).unwrap();
    calling.intercept_outgoing(&mut client, note()).unwrap();
    let server = rig.serve(server);
    let peer = client.connect(server.address).unwrap();
    let who = DeskClient::new(calling, peer).who().call(&mut client).unwrap();
    assert_eq!(who, Some(public(1).to_string()));
    assert_eq!(*seen.lock().unwrap(), [Some(public(0)), Some(public(1))]);
}

#[test]
fn a_removed_client_loses_its_connections_and_runs_nothing_more() {
    on_every_rig(|rig| {
        let clients = Clients::new();
        let (builder, log) = server(&clients);
        let server = rig.serve(rig.bind(builder));
        let [mut removed, mut kept] = [1, 2].map(|side| rig.bind(client(side)));
        assert_eq!(connect_failure(removed.connect(server.address)), Cause::UnknownClient);
        assert!(clients.insert(public(1)) && clients.insert(public(2)));
        let [first, other] =
            [&mut removed, &mut kept].map(|it| it.connect(server.address).unwrap());
        let channel = removed.open_channel(first).unwrap();
        removed.request(channel, NOTE, 1).and_then(|()| removed.wait_handled(channel)).unwrap();

        // The server is asleep, and the removal alone must wake it.
        assert!(clients.remove(public(1)) && !clients.contains(public(1)));
        removed.poll_until(|context| context.peers().count() == 0).unwrap();
        assert_eq!(connect_failure(removed.connect(server.address)), Cause::UnknownClient);
        kept.request(other, NOTE, 2).and_then(|()| kept.wait_handled(other)).unwrap();

        // This request has arrived by the time that its client is removed.
        let mut server = server.stop();
        kept.request(other, NOTE, 3).unwrap();
        idle(&mut kept, millis(100));
        clients.replace([]);
        server.poll_until(|context| context.peers().count() == 0).unwrap();
        assert_eq!(server[log].notes, [1, 2]);
        assert_eq!(server[log].causes(), [Cause::UnknownClient; 3]);
    });
}

#[test]
fn a_removed_client_runs_nothing_whoever_has_called_and_even_if_it_has_left() {
    for (has_server_called, has_left) in [(false, true), (true, false), (true, true)] {
        let (rig, clients) = (Rig::perfect(), Clients::from_iter([1, 2].map(public)));
        let (builder, log) = server(&clients);
        let (mut server, mut client) = (rig.bind(builder), client(1));
        client.clients(Clients::from_iter([public(0)]));
        let mut client = rig.bind(client);
        if has_server_called {
            let serving = rig.serve(client);
            server.connect_with_server_key(serving.address, public(1)).unwrap();
            idle(&mut server, millis(10));
            client = serving.stop();
        } else {
            let serving = rig.serve(server);
            client.connect(serving.address).unwrap();
            idle(&mut client, millis(10));
            server = serving.stop();
        }
        let peer = client.peers().next().unwrap();
        client.request(peer, NOTE, 1).unwrap();
        if has_left {
            client.disconnect(peer);
        }
        idle(&mut client, millis(100));
        clients.remove(public(1));
        idle(&mut server, millis(10));
        assert!(server[log].notes.is_empty() && server.peers().count() == 0);
    }
}

#[test]
fn a_change_of_the_list_leaves_a_server_that_was_never_on_it() {
    let (rig, clients) = (Rig::perfect(), Clients::from_iter([public(2)]));
    let mut builder = client(1);
    builder.clients(clients.clone());
    let (_server, mut client, peer) = rig.pair(Mode::Identified.logging(0).0, builder);
    assert!(!clients.remove(public(0)));
    clients.replace([]);
    client.request(peer, NOTE, 1).and_then(|()| client.wait_handled(peer)).unwrap();
}

#[test]
fn a_call_from_a_clients_address_with_another_identity_does_not_end_it_at_once() {
    let rig = Rig::perfect();
    let (builder, log) = server(&[1, 2].map(public).into_iter().collect());
    let (server, first, _) = rig.pair(builder, client(1));
    let address = first.local_addr();
    rig.network().kill(address);
    let mut second = client(2).bind_simulated(rig.network(), address).unwrap();
    let peer = second.connect(server.address).unwrap();
    second.request(peer, NOTE, 1).and_then(|()| second.wait_handled(peer)).unwrap();
    let mut server = server.stop();
    assert_eq!(server.peers().count(), 2);
    idle(&mut server, millis(1000));
    assert_eq!((server.peers().count(), server[log].causes().len()), (1, 1));
}

#[test]
fn a_client_that_is_removed_during_its_handshake_is_never_announced() {
    let (rig, clients) = (Rig::perfect(), Clients::from_iter([public(1)]));
    let (builder, log) = server(&clients);
    let (mut server, mut client) = (rig.bind(builder), rig.bind(client(1)));
    let peer = client.start_connect(server.local_addr()).unwrap();
    client.post(peer, NOTE, 1).unwrap();
    for _ in 0..2 {
        idle(&mut server, millis(1));
        client.poll().unwrap();
    }
    assert!(client.is_encrypted(peer));
    clients.remove(public(1));
    idle(&mut server, millis(100));
    assert!(server[log].notes.is_empty() && server.peers().count() == 0);
}

#[test]
fn a_callback_admits_refuses_or_panics_and_is_asked_again_on_demand() {
    let lowest = Arc::new(AtomicU64::new(1));
    let limit = Arc::clone(&lowest);
    let clients = Clients::from_fn(move |key| match (1..4).find(|&side| key == public(side)) {
        Some(side) => u64::from(side) >= limit.load(SeqCst),
        None => std::panic::resume_unwind(Box::new(())),
    });
    let rig = Rig::perfect();
    let server = rig.serve(rig.bind(server(&clients).0));
    let mut ends = [1, 2, 4].map(|side| rig.bind(client(side)));
    let [first, second, third] = ends.each_mut().map(|end| end.connect(server.address));
    assert_eq!(connect_failure(third), Cause::UnknownClient);
    lowest.store(2, SeqCst);
    clients.recheck();
    ends.iter_mut().for_each(|end| idle(end, millis(1)));
    assert!(
        ends[0].check_peer(first.unwrap()).is_err() && ends[1].check_peer(second.unwrap()).is_ok()
    );
}

#[test]
fn one_client_names_a_key_for_each_server_and_admits_nobody_unless_it_says_so() {
    let rig = Rig::perfect();
    let mut servers = [0, 2].map(|side| {
        let mut builder = server(&Clients::from_iter([public(1)])).0;
        builder.identity(identity(side));
        rig.serve(rig.bind(builder))
    });
    let mut client = rig.bind(client(1));
    for (server, side) in servers.iter_mut().zip([0, 2]) {
        let peer = client.connect_with_server_key(server.address, public(side)).unwrap();
        assert_eq!(client.peer_identity(peer), Some(public(side)));
        // The open connection does not stand in for one to another key, and outlasts the attempt.
        let unreal = PublicKey::from_bytes([0; 32]);
        for wrong in [public(3), unreal] {
            assert_eq!(
                connect_failure(client.connect_with_server_key(server.address, wrong)),
                Cause::WrongServer
            );
        }
        client.request(peer, NOTE, 1).and_then(|()| client.wait_handled(peer)).unwrap();
    }
    let client = rig.serve(client);
    let outcome =
        rig.bind(server(&Clients::new()).0).connect_with_server_key(client.address, public(1));
    assert_eq!(connect_failure(outcome), Cause::UnknownClient);
}

#[test]
fn handshakes_cost_nothing_from_unproven_addresses_and_a_flood_of_them_is_paced() {
    let asked = Arc::new(AtomicU64::new(0));
    let count = Arc::clone(&asked);
    // The callback is asked once for each join whose public-key operations have been done.
    let clients = Clients::from_fn(move |_| count.fetch_add(1, SeqCst) < u64::MAX);
    let rig = Rig::perfect();
    let (network, datagrams) = (rig.network(), rig.record());
    let (server, mut steady, peer) = rig.pair(server(&clients).0, client(1));
    let join = datagrams.lock().unwrap()[2].2.clone();
    for port in 1..2000 {
        network.inject(([10, 9, 9, 9], port).into(), server.address, &join);
        idle(&mut steady, std::time::Duration::from_micros(50));
    }
    assert_eq!((join.len(), asked.swap(0, SeqCst)), (4 * 53, 1));

    let started = network.elapsed();
    let mut crowd = Vec::from_iter((0..300).map(|index| {
        let address = std::net::SocketAddr::from(([10, 2, 0, (index % 20) as u8], 0));
        let end = client(2).bind_simulated(network, address).unwrap();
        end.start_connect(server.address).unwrap();
        end
    }));
    while crowd.iter().any(|end| end.peers().count() == 0) {
        crowd.iter_mut().for_each(|end| _ = end.poll().unwrap());
        let before = network.elapsed();
        steady.request(peer, ECHO, b"x").and_then(|()| steady.wait_handled(peer)).unwrap();
        assert!(network.elapsed() - before < millis(1));
        idle(&mut steady, millis(2));
        let spent = (network.elapsed() - started).as_millis() as u64;
        assert!(asked.load(SeqCst) <= spent + 5 && spent < 2000);
    }
    assert_eq!(asked.load(SeqCst), 300);
}

#[test]
fn a_list_is_read_as_people_write_it_and_a_bad_line_changes_nothing() {
    let [a, b] = [1, 2].map(public);
    let (path, clients) = (scratch("clients"), Clients::new());
    let upper = b.to_string().replace(&b.to_string()[16..], &b.to_string()[16..].to_uppercase());
    let text = format!("\u{feff}# Büro\r\n\r\n  {a} Zoë's laptop\r\n{upper}\t# spare\r\n{a}#again");
    let utf16 = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [text.replace("\r\n", "\r").into_bytes(), text.into_bytes(), utf16] {
        clients.replace([public(3)]);
        std::fs::write(&path, bytes).and_then(|()| clients.reload(&path)).unwrap();
        assert_eq!([a, b, public(3)].map(|key| clients.contains(key)), [true, true, false]);
    }
    let secret = format!("amcell-secret-1:{}", "5e".repeat(32));
    for (line, reason) in [
        (a.to_string()[..70].to_string(), "64 hex digits"),
        (format!("laptop {a}"), "64 hex digits"),
        (format!("{a} {b}"), "a line of its own"),
        (secret, "an identity's secret"),
    ] {
        std::fs::write(&path, format!("# first\r\n\r\n{line}\r\n")).unwrap();
        let error = clients.reload(&path).unwrap_err().to_string();
        let parts = [path.to_str().unwrap(), "line 3: ", reason];
        assert!(
            parts.iter().all(|part| error.contains(part)) && !error.contains("5e5e"),
            "{error}"
        );
        assert!(clients.contains(a) && clients.contains(b));
    }
    assert!(Clients::load("/dev/zero").unwrap_err().to_string().contains("over 16 MiB"));
    std::fs::remove_file(path).unwrap();
}

#[test]
fn an_identity_file_is_private_has_a_version_and_is_never_overwritten_or_shown() {
    let (path, made) = (scratch("identity"), Identity::generate().unwrap());
    made.save(&path).unwrap();
    assert_eq!(std::fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    assert!(identity(0).save(&path).is_err() && Identity::load(&path).unwrap() == made);

    // The pair is the first of RFC 7748, section 6.1.
    let secret = "77076d0a7318a57d3c16c17251b26645df4c2f87ebc0992ab177fba51db92c2a";
    let public = "amcell-public-1:8520f0098930a754748b7ddcb43ef75a0dbf3a0d26381af4eba4a98eaa9b4e6a";
    let load = |text: String| std::fs::write(&path, text).and_then(|()| Identity::load(&path));
    let stored = load(format!("# a note\r\namcell-secret-1:{secret}\r\n")).unwrap();
    assert_eq!(stored.public_key().to_string(), public);
    let mut shown = format!("{stored:?} {:?}", logging().0.identity(stored.clone()));
    for (text, reason) in [
        (format!("amcell-secret-2:{secret}"), "later version"),
        (format!("amcell-secret-1:{}", &secret[1..]), "64 hex digits"),
        (public.into(), "holds a public key"),
        (secret.into(), "keygen --identity"),
    ] {
        shown += &load(text).unwrap_err().to_string();
        assert!(shown.contains(reason), "{shown}");
    }
    assert!(!shown.contains(&secret[8..16]) && !shown.contains("119, 7, 109"), "{shown}");
    std::fs::remove_file(path).unwrap();
}
