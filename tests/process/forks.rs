//! What a child of `fork` has of its parent's endpoints.

use super::*;

#[test]
fn a_forked_child_that_binds_has_a_keeper_of_its_own() {
    in_own_process(|| {
        let address = serve(echoing().bind("127.0.0.1:0").unwrap());
        let (_, has_succeeded) = fork((), |()| {
            let (mut client, peer) = connect(address);
            compute_and_exchange(&mut client, peer);
        });
        assert!(has_succeeded());
    });
}

#[test]
fn a_forked_child_can_drop_what_it_has_inherited_at_any_moment() {
    in_own_processes(&[false, true], |&shared_memory| {
        let address = serve(echoing().shared_memory(shared_memory).bind("127.0.0.1:0").unwrap());
        let mut client = echoing().shared_memory(shared_memory).bind("127.0.0.1:0").unwrap();
        let peer = client.connect(address).unwrap();
        // These make the keeper's rounds long, so that some forks come in the middle of one.
        let mut all =
            (client, Vec::from_iter((0..100).map(|_| echoing().bind("127.0.0.1:0").unwrap())));
        exchange(&mut all.0, peer);
        for _ in 0..100 {
            all.0.post(peer, ECHO, b"is sent once, by the parent").unwrap();
            let has_succeeded;
            (all, has_succeeded) = fork(all, |all| assert_eq!(all.0.counters().drops.duplicate, 0));
            assert!(has_succeeded());
        }
        exchange(&mut all.0, peer);
        assert_eq!(all.0.uses_shared_memory(peer), shared_memory);
    });
}

#[test]
fn a_forked_child_can_take_over_an_endpoint_as_a_daemon_does() {
    in_own_process(|| {
        let address = serve(echoing().bind("127.0.0.1:0").unwrap());
        let (_, has_succeeded) = fork((), |()| {
            let client = echoing().bind("127.0.0.1:0").unwrap();
            let (reader, writer) = std::io::pipe().unwrap();
            let ((_client, reader, writer), _) =
                fork((client, reader, writer), |(mut client, _, mut writer)| {
                    // The parent is still there, and its keeper would take our datagrams.
                    std::thread::sleep(TIMEOUT / 8);
                    let port = client.local_addr();
                    let peer = client.connect(address).unwrap();
                    compute_and_exchange(&mut client, peer);
                    assert_eq!(client.local_addr(), port);
                    std::io::Write::write_all(&mut writer, b"done").unwrap();
                });
            drop(writer);
            // Replacing the program ends the parent's use of the endpoint, as an exit would.
            let mut verdict = Command::new("grep");
            panic!(
                "{}",
                std::os::unix::process::CommandExt::exec(
                    verdict.args(["-q", "done"]).stdin(reader)
                )
            );
        });
        assert!(has_succeeded());
    });
}

#[test]
fn a_forked_child_sends_nothing_on_its_parents_connections() {
    let links: &[fn(&mut Builder) -> &mut Builder] = &[
        |builder| builder,
        |builder| builder.shared_memory(true),
        #[cfg(feature = "encryption")]
        |builder| builder.key(amcell::Key::from_bytes([1; 32])).encrypt(true),
    ];
    in_own_processes(links, |link| {
        let bind = || link(&mut echoing()).bind("127.0.0.1:0").unwrap();
        let address = serve(bind());
        // Each way of first using the endpoint.
        let uses: [fn(&mut Endpoint, Peer); 6] = [
            |client, _| _ = client.poll(),
            |client, peer| _ = client.request(peer, ECHO, b"x"),
            |client, peer| _ = client.post(peer, ECHO, &[0; 4000]).map(|()| client.flush()),
            |client, peer| _ = client.open_channel(peer),
            |client, peer| _ = client.close(peer),
            |client, peer| client.disconnect(peer),
        ];
        for first_use in uses {
            let mut client = bind();
            let peer = client.connect(address).unwrap();
            let channel = client.open_channel(peer).unwrap();
            exchange(&mut client, peer);
            let (mut client, has_succeeded) = fork(client, |mut client| {
                let sent = client.counters().datagrams_sent;
                first_use(&mut client, peer);
                let _ = client.wait().keep_returned().until(|it| it.check_peer(peer).is_err());
                for gone in [client.check_peer(peer), client.check_peer(channel)] {
                    let is_forked =
                        matches!(gone, Err(Error::Disconnected { cause: Cause::Forked, .. }));
                    assert!(is_forked, "{gone:?}");
                }
                assert_eq!(client.counters().datagrams_sent, sent);
            });
            assert!(has_succeeded());
            exchange(&mut client, peer);
        }
    });
}

#[test]
fn a_client_and_its_forked_child_call_at_once_and_each_gets_its_own_results() {
    amcell::rpc::service! { trait Mirror for MirrorClient { fn echo(number: u32) -> u32; } }
    impl Mirror for () {
        fn echo(&mut self, _: &mut Caller, number: u32) -> u32 {
            number
        }
    }
    in_own_processes(&[false, true], |&shared_memory| {
        let (mut server, mut client) = (Endpoint::builder(), Endpoint::builder());
        Mirror::serve((), server.shared_memory(shared_memory));
        let address = serve(server.bind("127.0.0.1:0").unwrap());
        let rpc = Rpc::install(client.shared_memory(shared_memory));
        let mut client = client.bind_any().unwrap();
        let inherited = MirrorClient::new(rpc, client.connect(address).unwrap());
        let call_many = |mirror: MirrorClient, client: &mut Endpoint, from| {
            (from..from + 2000)
                .for_each(|number| assert_eq!(mirror.echo(number).call(client).unwrap(), number));
        };
        let unsent = inherited.echo(7).start(&mut client).unwrap();
        let ((mut client, unsent), has_succeeded) =
            fork((client, unsent), |(mut client, unsent)| {
                // The parent goes on to send that call.
                assert!(!unsent.wait(&mut client).unwrap_err().is_safe_to_retry());
                assert!(
                    inherited.echo(1).call(&mut client).unwrap_err().to_string().contains("fork")
                );
                let own = MirrorClient::new(rpc, client.connect(address).unwrap());
                call_many(own, &mut client, 10_000);
                let handle = amcell::rpc::Handle::spawn(client).unwrap();
                std::thread::sleep(TIMEOUT / 8);
                assert_eq!(own.echo(2).via(&handle).wait().unwrap(), 2);
            });
        assert_eq!(unsent.wait(&mut client).unwrap(), 7);
        call_many(inherited, &mut client, 0);
        assert!(has_succeeded());
        call_many(inherited, &mut client, 0);
    });
}

#[test]
fn a_handle_or_an_async_client_that_a_child_has_inherited_fails_its_calls() {
    amcell::rpc::service! { trait Mirror for MirrorClient { fn echo(); } }
    impl Mirror for () {
        fn echo(&mut self, _: &mut Caller) {}
    }
    fn assert_forked(outcome: amcell::rpc::Result<()>) {
        use amcell::rpc::Error::PeerLost;
        assert!(matches!(outcome, Err(PeerLost { cause: Cause::Forked, .. })), "{outcome:?}");
    }
    in_own_process(|| {
        let mut builder = echoing();
        ().serve(&mut builder);
        let address = serve(builder.bind("127.0.0.1:0").unwrap());
        let mut builder = Endpoint::builder();
        let rpc = Rpc::install(&mut builder);
        let mut endpoint = builder.bind_any().unwrap();
        let mirror = MirrorClient::new(rpc, endpoint.connect(address).unwrap());
        let handle = amcell::rpc::Handle::spawn(endpoint).unwrap();
        assert!(fork((), |()| assert_forked(mirror.echo().via(&handle).wait())).1());
        mirror.echo().via(&handle).wait().unwrap();

        #[cfg(feature = "tokio")]
        {
            amcell::rpc::aio::service! { trait Mirror for AsyncClient { async fn echo(); } }
            let runtime =
                || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            let parents = runtime();
            let client = parents.block_on(amcell::rpc::aio::Client::connect(address)).unwrap();
            let call = async || AsyncClient::new(client.clone()).echo().await;
            assert!(fork((), |()| assert_forked(runtime().block_on(call()))).1());
            parents.block_on(call()).unwrap();
        }
    });
}

#[test]
fn a_request_that_came_before_a_fork_runs_only_in_the_parent() {
    in_own_process(|| {
        let mut builder = Endpoint::builder();
        let runs = builder.state(0);
        builder.on_request_with(ECHO, runs, |runs, _, _| *runs += 1);
        let server = builder.bind("127.0.0.1:0").unwrap();
        let (mut client, peer) = connect(server.local_addr());
        let before = server.counters().datagrams_received;
        client.request(peer, ECHO, b"once").unwrap();
        // The keeper reads it.
        while server.counters().datagrams_received < before + 2 {
            client.poll_for(TIMEOUT / 8).unwrap();
        }
        let (mut server, has_succeeded) = fork(server, |mut server| {
            (0..3).for_each(|_| _ = server.poll().unwrap());
            assert_eq!(server[runs], 0);
        });
        assert!(has_succeeded());
        server.poll_until(|server| server[runs] == 1).unwrap();
    });
}
