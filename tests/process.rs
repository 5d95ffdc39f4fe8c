//! What the rest of the process can do to an endpoint: fork, signals, loggers, sandboxes and
//! limits.
//!
//! Each of these changes the whole process, so each test runs in one of its own.
#![cfg(target_os = "linux")]
#![allow(unsafe_code)]

#[path = "suite/io/hostile_neighbour.rs"]
mod hostile_neighbour;

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use amcell::rpc::{Caller, Rpc};
use amcell::{Builder, Cause, Endpoint, Error, Peer, ReplyId, RequestId, Waiting};
use rustix::process::{
    Pid, Resource, Rlimit, Signal, WaitOptions, getrlimit, kill_process, setrlimit, waitpid,
};
use seccompiler::{
    SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

const ECHO: RequestId<[u8]> = RequestId::named("echo");
const ECHOED: ReplyId<[u8]> = ReplyId::named("echoed");
const TIMEOUT: Duration = Duration::from_millis(800);
const CASE: &str = "AMCELL_TEST_CASE";

/// A command that runs the current test again, as `case`.
fn again(case: usize) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]);
    command.env(CASE, case.to_string());
    command
}

fn current_case() -> Option<usize> {
    Some(std::env::var(CASE).ok()?.parse().unwrap())
}

/// Runs `test` with each of `cases`, in a new process each time.
fn in_own_processes<T>(cases: &[T], test: impl Fn(&T)) {
    if let Some(case) = current_case() {
        // SAFETY: it takes no pointer. The signal ends a test that hangs.
        unsafe { libc::alarm(120) };
        return test(&cases[case]);
    }
    for case in 0..cases.len() {
        let output = again(case).output().unwrap();
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(
            output.status.success() && text.contains("1 passed"),
            "case {case}: {}\n{text}",
            output.status
        );
    }
}

fn in_own_process(test: impl Fn()) {
    in_own_processes(&[()], |()| test());
}

/// Forks. The child runs `body` and exits. The parent gets `given` back, and a way to wait for
/// whether the child has succeeded.
fn fork<T>(given: T, body: impl FnOnce(T)) -> (T, impl FnOnce() -> bool) {
    // SAFETY: the test's other threads hold no lock that the child takes, which is what is tested.
    let child = unsafe { libc::fork() };
    assert!(child >= 0);
    if child == 0 {
        // SAFETY: neither call takes a pointer.
        unsafe {
            libc::alarm(60);
            libc::_exit(catch_unwind(AssertUnwindSafe(|| body(given))).is_err().into())
        }
    }
    (given, move || {
        let child = Pid::from_raw(child);
        let (_, status) = waitpid(child, WaitOptions::empty()).unwrap().unwrap();
        status.exit_status() == Some(0)
    })
}

/// A builder for UDP.
fn echoing() -> Builder {
    let mut builder = Endpoint::builder();
    builder.shared_memory(false).peer_timeout(Some(TIMEOUT));
    builder
        .on_request(ECHO, |request, bytes| request.reply(ECHOED, bytes))
        .on_reply(ECHOED, |_, _| {});
    builder
}

fn serve(mut server: Endpoint) -> SocketAddr {
    let address = server.local_addr();
    std::thread::spawn(move || server.poll_until(|_| false));
    address
}

fn connect(address: SocketAddr) -> (Endpoint, Peer) {
    let mut client = echoing().bind("127.0.0.1:0").unwrap();
    let peer = client.connect(address).unwrap();
    (client, peer)
}

/// Enough round trips for a connected socket, and then one that needs batches.
fn exchange(client: &mut Endpoint, peer: Peer) {
    for size in [40; 200].into_iter().chain([200_000]) {
        client.request(peer, ECHO, &vec![0; size]).unwrap();
        client.wait_handled(peer).unwrap();
    }
}

/// Does not poll for longer than the peer's timeout, so only the keeper can keep the connection.
fn compute_and_exchange(client: &mut Endpoint, peer: Peer) {
    std::thread::sleep(2 * TIMEOUT);
    exchange(client, peer);
}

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

#[test]
fn a_call_that_expires_while_its_server_is_stopped_is_not_started() {
    amcell::rpc::service! { trait Counter for CounterClient { fn count() -> u32; } }
    impl Counter for u32 {
        fn count(&mut self, _: &mut Caller) -> u32 {
            *self += 1;
            *self
        }
    }
    let cases =
        [(false, Waiting::SpinThenSleep), (false, Waiting::Spin), (true, Waiting::SpinThenSleep)];
    in_own_processes(&cases, |&(shared_memory, waiting)| {
        let (reader, writer) = std::io::pipe().unwrap();
        let (writer, has_succeeded) = fork(writer, |mut writer| {
            let mut builder = Endpoint::builder();
            Counter::serve(0, builder.shared_memory(shared_memory).waiting(waiting));
            let mut server = builder.bind("127.0.0.1:0").unwrap();
            let line = format!("{} {}\n", std::process::id(), server.local_addr());
            std::io::Write::write_all(&mut writer, line.as_bytes()).unwrap();
            server.poll_until(|server| server.peers().count() == 1).unwrap();
            server.poll_until(|server| server.peers().count() == 0).unwrap();
        });
        drop(writer);
        let line = BufReader::new(reader).lines().next().unwrap().unwrap();
        let (process, address) = line.split_once(' ').unwrap();
        let process = Pid::from_raw(process.parse().unwrap()).unwrap();
        let mut builder = Endpoint::builder();
        let rpc = Rpc::install(builder.shared_memory(shared_memory));
        let mut client = builder.bind("127.0.0.1:0").unwrap();
        let counter = CounterClient::new(rpc, client.connect(address).unwrap());
        assert_eq!(counter.count().call(&mut client).unwrap(), 1);

        kill_process(process, Signal::STOP).unwrap();
        waitpid(Some(process), WaitOptions::UNTRACED).unwrap();
        counter.count().timeout(Duration::from_millis(200)).call(&mut client).unwrap_err();
        let patient = counter.count().timeout(Duration::from_secs(50)).start(&mut client).unwrap();
        client.poll_for(Duration::from_millis(300)).unwrap();
        kill_process(process, Signal::CONT).unwrap();
        assert_eq!(patient.wait(&mut client).unwrap(), 2);
        client.close_all().unwrap();
        assert!(has_succeeded());
    });
}

#[test]
fn a_signal_that_is_blocked_after_the_bind_goes_to_sigwait() {
    in_own_process(|| {
        // In the child there is no thread but this one and amcell's.
        let (_, has_succeeded) = fork((), |()| {
            let handle =
                amcell::rpc::Handle::spawn(echoing().bind("127.0.0.1:0").unwrap()).unwrap();
            handle.run(|_| ()).wait().unwrap();
            std::thread::sleep(TIMEOUT / 8);
            for signal in [libc::SIGTERM, libc::SIGINT, libc::SIGUSR1, libc::SIGRTMIN()] {
                let (mut set, mut received) = (std::mem::MaybeUninit::uninit(), 0);
                // SAFETY: `sigemptyset` initializes the set before any other call reads it.
                unsafe {
                    libc::sigemptyset(set.as_mut_ptr());
                    libc::sigaddset(set.as_mut_ptr(), signal);
                    libc::pthread_sigmask(libc::SIG_BLOCK, set.as_ptr(), std::ptr::null_mut());
                    libc::kill(libc::getpid(), signal);
                    libc::sigwait(set.as_ptr(), &raw mut received);
                }
                assert_eq!(received, signal);
            }
        });
        assert!(has_succeeded());
    });
}

/// Panics or blocks for ever, unless the thread is called `spared`.
struct BadLogger {
    blocks: AtomicBool,
    calls: AtomicUsize,
}

impl log::Log for BadLogger {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, _: &log::Record) {
        if std::thread::current().name() != Some("spared") {
            self.calls.fetch_add(1, Ordering::SeqCst);
            while self.blocks.load(Ordering::SeqCst) {
                std::thread::park();
            }
            panic!("the logger panics");
        }
    }

    fn flush(&self) {}
}

#[test]
fn a_logger_that_panics_or_blocks_stops_no_keeper() {
    static LOGGER: BadLogger =
        BadLogger { blocks: AtomicBool::new(false), calls: AtomicUsize::new(0) };
    in_own_processes(&[false, true], |&blocks| {
        LOGGER.blocks.store(blocks, Ordering::SeqCst);
        log::set_logger(&LOGGER).unwrap();
        log::set_max_level(log::LevelFilter::Trace);
        let spared = || std::thread::Builder::new().name("spared".into());
        let test = move || {
            // The keeper opens this one's connection, and then its own thread meets the logger.
            let mut logging = echoing().bind("127.0.0.1:0").unwrap();
            let (mut client, peer) = connect(logging.local_addr());
            std::thread::sleep(TIMEOUT / 8);
            std::thread::spawn(move || logging.poll_until(|_| false));
            client.poll_for(2 * TIMEOUT).unwrap();
            assert!(client.check_peer(peer).is_ok() && LOGGER.calls.load(Ordering::SeqCst) > 0);
            if !blocks {
                exchange(&mut client, peer);
            }
            let mut other = echoing().bind("127.0.0.1:0").unwrap();
            let (mut client, peer) = connect(other.local_addr());
            spared().spawn(move || other.poll_until(|_| false)).unwrap();
            compute_and_exchange(&mut client, peer);
        };
        spared().spawn(test).unwrap().join().unwrap();
    });
}

/// Makes a system call fail with `error` on all threads, if its arguments from the second on are
/// `values`.
fn refuse(call: libc::c_long, values: &[libc::c_int], error: libc::c_int) {
    let equals = |(&value, index)| {
        SeccompCondition::new(index, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, value as u64)
    };
    let conditions = values.iter().zip(1..).map(equals).collect::<Result<Vec<_>, _>>().unwrap();
    let rules = [(call, Vec::from_iter(SeccompRule::new(conditions).ok()))];
    let (refusal, cpu) =
        (SeccompAction::Errno(error as u32), std::env::consts::ARCH.try_into().unwrap());
    let filter = SeccompFilter::new(rules.into(), SeccompAction::Allow, refusal, cpu).unwrap();
    seccompiler::apply_filter_all_threads(&seccompiler::BpfProgram::try_from(filter).unwrap())
        .unwrap();
}

#[test]
fn a_sandbox_may_refuse_any_socket_option_or_call_that_is_not_needed() {
    use libc::*;
    let cases: &[&[(c_long, &[c_int])]] = &[
        &[(SYS_setsockopt, &[IPPROTO_IP, IP_MTU_DISCOVER])],
        &[(SYS_setsockopt, &[IPPROTO_IP, IP_RECVERR])],
        &[(SYS_setsockopt, &[IPPROTO_IP, IP_PKTINFO])],
        &[(SYS_setsockopt, &[IPPROTO_IPV6])],
        &[(SYS_setsockopt, &[SOL_SOCKET, SO_REUSEPORT])],
        &[(SYS_setsockopt, &[]), (SYS_getsockopt, &[])],
        &[(SYS_setsockopt, &[SOL_UDP]), (SYS_sendmmsg, &[]), (SYS_recvmmsg, &[])],
        &[(SYS_connect, &[])],
        &[(SYS_memfd_create, &[])],
        &[(SYS_accept4, &[])],
    ];
    let cases = Vec::from_iter(cases.iter().flat_map(|case| [(case, EPERM), (case, ENOSYS)]));
    in_own_processes(&cases, |&(refused, error)| {
        refused.iter().for_each(|&(call, values)| refuse(call, values, error));
        for shared_memory in [false, true] {
            let port =
                serve(echoing().shared_memory(shared_memory).bind("0.0.0.0:0").unwrap()).port();
            let mut client = echoing().shared_memory(shared_memory).bind_any().unwrap();
            let peer = client.connect(("127.0.0.1", port)).unwrap();
            exchange(&mut client, peer);
        }
    });
}

#[test]
fn a_bind_that_the_system_refuses_says_why_and_can_be_tried_again() {
    let cases = [
        (libc::SYS_socket, libc::EMFILE, "Too many open files"),
        (libc::SYS_epoll_create1, libc::EMFILE, "Too many open files"),
        (libc::SYS_eventfd2, libc::ENOMEM, "memory"),
        (libc::SYS_getrandom, libc::EIO, "random numbers"),
        (libc::SYS_clone3, libc::EAGAIN, "cannot start the thread"),
    ];
    in_own_processes(&cases, |&(call, error, cause)| {
        let mut builder = echoing();
        refuse(call, &[], error);
        if call == libc::SYS_clone3 {
            refuse(libc::SYS_clone, &[], error);
        }
        for _ in 0..2 {
            let outcome = builder.bind("127.0.0.1:0");
            assert!(
                matches!(&outcome, Err(Error::Io(error)) if error.to_string().contains(cause)),
                "{outcome:?}"
            );
        }
    });
}

#[test]
fn a_socket_that_may_no_longer_be_read_is_an_error_and_not_a_silent_spin() {
    in_own_processes(&[libc::EPERM, libc::EACCES], |&error| {
        let mut endpoint = echoing().bind("127.0.0.1:0").unwrap();
        let peer = endpoint.connect(endpoint.local_addr()).unwrap();
        for call in [libc::SYS_recvfrom, libc::SYS_recvmsg, libc::SYS_recvmmsg] {
            refuse(call, &[], error);
        }
        assert!(matches!(endpoint.poll_for(10 * TIMEOUT), Err(Error::Io(_))));
        assert!(matches!(endpoint.close(peer), Err(Error::Io(_))));
    });
}

fn limit(resource: Resource, value: u64) {
    setrlimit(resource, Rlimit { current: Some(value), ..getrlimit(resource) }).unwrap();
}

/// Runs the current test again, where it must call [`serve_for_parent`].
fn start_server() -> (std::process::Child, SocketAddr) {
    let mut server = again(0).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(server.stdout.as_mut().unwrap()).lines().map(Result::unwrap);
    let address = lines.find_map(|line| line.strip_prefix("serving at ")?.parse().ok()).unwrap();
    (server, address)
}

fn serve_for_parent() {
    let mut server = echoing().peer_timeout(None).shared_memory(true).bind("127.0.0.1:0").unwrap();
    println!("\nserving at {}", server.local_addr());
    server.poll_for(Duration::from_secs(120)).unwrap();
}

#[test]
fn clients_beyond_what_a_server_can_share_memory_with_use_udp() {
    // The server keeps half of its descriptors for the program.
    if current_case().is_some() {
        limit(Resource::Nofile, 40);
        return serve_for_parent();
    }
    for is_gradual in [false, true] {
        let (mut server, address) = start_server();
        let shared = catch_unwind(|| {
            let mut clients = Vec::from_iter((0..60).map(|_| {
                let mut builder = echoing();
                let mut client = builder
                    .peer_timeout(Some(10 * TIMEOUT))
                    .shared_memory(true)
                    .bind("127.0.0.1:0")
                    .unwrap();
                let peer = if is_gradual {
                    client.connect(address)
                } else {
                    client.start_connect(address)
                };
                (client, peer.unwrap())
            }));
            clients.iter_mut().for_each(|(client, peer)| exchange(client, *peer));
            clients.iter().filter(|(client, peer)| client.uses_shared_memory(*peer)).count()
        });
        server.kill().and_then(|()| server.wait()).unwrap();
        assert!(shared.is_ok_and(|count| (1..20).contains(&count)));
    }
}

#[test]
fn a_name_that_cannot_be_looked_up_for_lack_of_descriptors_says_so() {
    in_own_process(|| {
        let client = Endpoint::builder().bind_any().unwrap();
        limit(Resource::Nofile, 0);
        let error = client.start_connect("amcell.invalid:1").unwrap_err().to_string();
        assert!(error.contains("Too many open files"), "{error}");
    });
}

#[test]
fn a_key_that_cannot_be_written_leaves_no_file() {
    in_own_process(|| {
        let path = std::env::temp_dir().join(format!("amcell-unwritten-{}", std::process::id()));
        // SAFETY: it takes no pointer to a function.
        unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
        limit(Resource::Fsize, 0);
        assert!(amcell::Key::generate().unwrap().save(&path).is_err() && !path.exists());
    });
}

#[test]
fn a_limit_on_the_size_of_files_stops_only_shared_memory() {
    // The second limit allows rings, and not the blocks that long messages usually cross in.
    in_own_processes(&[(4096, false), (1 << 16, true)], |&(bytes, has_rings)| {
        limit(Resource::Fsize, bytes);
        let address = serve(echoing().shared_memory(true).bind("127.0.0.1:0").unwrap());
        let mut client = echoing().shared_memory(true).bind("127.0.0.1:0").unwrap();
        let peer = client.connect(address).unwrap();
        client.request(peer, ECHO, &[7; 300_000]).unwrap();
        exchange(&mut client, peer);
        assert_eq!(client.uses_shared_memory(peer), has_rings);
    });
}

#[test]
fn a_neighbour_that_answers_late_still_gets_shared_memory() {
    use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
    if current_case().is_some() {
        return serve_for_parent();
    }
    let (mut server, address) = start_server();
    let id = Pid::from_child(&server);
    let shares_memory = || {
        kill_process(id, Signal::STOP).unwrap();
        waitpid(Some(id), WaitOptions::UNTRACED).unwrap();
        let mut client =
            echoing().peer_timeout(None).shared_memory(true).bind("127.0.0.1:0").unwrap();
        let peer = client.start_connect(address).unwrap();
        while client.counters().datagrams_sent < 5 {
            client.poll_for(Duration::from_millis(10)).unwrap();
        }
        kill_process(id, Signal::CONT).unwrap();
        exchange(&mut client, peer);
        client.uses_shared_memory(peer)
    };
    // The server answers all of the hellos at once, in a race with the join, so this is repeated.
    let shared = catch_unwind(|| (0..20).filter(|_| shares_memory()).count());
    server.kill().and_then(|()| server.wait()).unwrap();
    assert_eq!(shared.unwrap(), 20);
}

#[test]
fn shared_memory_is_the_default_and_either_side_or_the_environment_turns_it_off() {
    // The variable, what the server and the client say, and the outcome.
    let cases = [
        ("", [None, None], Some(true)),
        ("auto", [Some(false), None], Some(false)),
        ("auto", [None, Some(false)], Some(false)),
        ("UDP ", [Some(true), Some(true)], Some(false)),
        ("tcp", [None, None], None),
    ];
    in_own_processes(&cases, |&(variable, said, expected)| {
        // SAFETY: this process runs one test, which has started no thread.
        unsafe { std::env::set_var("AMCELL_TRANSPORT", variable) };
        let [mut server, mut client] = said.map(|said| {
            let mut builder = Endpoint::builder();
            said.map(|allowed| builder.shared_memory(allowed));
            builder
        });
        let outcome = server.bind("127.0.0.1:0").and_then(|server| {
            let mut client = client.bind_any()?;
            let peer = client.connect(serve(server))?;
            Ok(client.uses_shared_memory(peer))
        });
        assert_eq!(outcome.as_ref().ok().copied(), expected);
        assert!(outcome.err().is_none_or(|error| error.to_string().contains("AMCELL_TRANSPORT")));
    });
}

/// The bytes of each piece of shared memory that an endpoint of this process has been given by another,
/// and can only read.
fn blocks_of_others() -> Vec<Vec<u8>> {
    use std::os::unix::fs::FileExt;
    let memory = std::fs::File::open("/proc/self/mem").unwrap();
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let read = |line: &str| {
        let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
        let [start, end] = [start, end].map(|hex| u64::from_str_radix(hex, 16).unwrap());
        let mut bytes = vec![0; (end - start) as usize];
        memory.read_exact_at(&mut bytes, start).unwrap();
        bytes
    };
    maps.lines()
        .filter(|line| line.contains("memfd:amcell") && line.contains("r--s"))
        .map(read)
        .collect()
}

#[test]
fn a_neighbour_can_read_only_what_is_sent_to_it_and_that_is_given_back() {
    in_own_processes(&[false, true], |&is_trusted| {
        const NOTE: RequestId<[u8]> = RequestId::named("note");
        let mut sender = echoing();
        if is_trusted {
            sender.trust_neighbours();
        }
        let mut sender = sender.shared_memory(true).bind_any().unwrap();
        let peers = [(); 2].map(|()| {
            let reader =
                echoing().shared_memory(true).on_request(NOTE, |_, _| {}).bind("127.0.0.1:0");
            sender.connect(serve(reader.unwrap())).unwrap()
        });
        let mut send = |peer, byte| {
            sender.request(peer, NOTE, &[byte; 10_000]).unwrap();
            sender.wait_handled(peer).unwrap();
        };
        while blocks_of_others().len() < 2 {
            peers.iter().for_each(|&peer| send(peer, 1));
        }
        // The second may have mapped its blocks just now, and have yet to say so.
        (0..20).for_each(|_| send(peers[1], 0x5E));
        let readers = || {
            let shows = |bytes: &&Vec<u8>| bytes.chunks(64).any(|line| line == [0x5E; 64]);
            blocks_of_others().iter().filter(shows).count()
        };
        assert_eq!(readers(), if is_trusted { 2 } else { 1 });
        while !is_trusted && readers() > 0 {
            sender.poll_for(Duration::from_millis(300)).unwrap();
        }
    });
}

#[test]
fn connections_that_end_leave_no_shared_memory_and_no_descriptor() {
    in_own_process(|| {
        let held = || {
            let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
            let sockets = std::fs::read_dir("/proc/self/fd").unwrap().count();
            [maps.matches("memfd:amcell").count(), sockets]
        };
        let address = serve(echoing().shared_memory(true).bind("127.0.0.1:0").unwrap());
        let mut client = echoing().shared_memory(true).bind_any().unwrap();
        let before = held();
        for round in 0..100 {
            let peer = client.connect(address).unwrap();
            client.request(peer, ECHO, &[7; 30_000]).unwrap();
            client.wait_handled(peer).unwrap();
            assert!(client.uses_shared_memory(peer) && held() > before);
            if round % 2 == 0 {
                client.close(peer).unwrap()
            } else {
                client.disconnect(peer)
            }
            client.poll().unwrap();
        }
        // The server's sleeps may have become naps, which keep one more descriptor.
        while held()[0] > 0 || held()[1] > before[1] + 1 {
            client.poll_for(Duration::from_millis(10)).unwrap();
        }
    });
}

#[test]
fn nothing_that_a_neighbour_writes_to_its_ring_does_harm() {
    in_own_process(|| {
        let mut rng = fastrand::Rng::with_seed(1);
        let scripts = (0..300).map(|_| Vec::from_iter((0..rng.usize(..200)).map(|_| rng.u8(..))));
        let cut_short = scripts.filter(|script| !hostile_neighbour::play(script)).count();
        assert!((10..290).contains(&cut_short), "{cut_short}");
    });
}

#[cfg(feature = "encryption")]
#[test]
fn the_environment_can_turn_encryption_on_and_off_but_not_override_the_program() {
    // The variable, what the program says, the server's host, and the outcome.
    let cases = [
        ("0", None, "10.0.0.2", Some(false)),
        ("Off", None, "10.0.0.2", Some(false)),
        ("", None, "10.0.0.2", Some(true)),
        ("0", Some(true), "10.0.0.2", Some(true)),
        ("1", Some(false), "10.0.0.1", Some(true)),
        ("maybe", None, "10.0.0.1", None),
    ];
    in_own_processes(&cases, |&(variable, said, host, expected)| {
        // SAFETY: this process runs one test, which has started no thread.
        unsafe { std::env::set_var("AMCELL_ENCRYPT", variable) };
        let network = amcell::sim::Network::new(1, amcell::sim::Faults::none());
        let bind = |host| {
            let mut builder = Endpoint::builder();
            said.map(|it| builder.encrypt(it));
            builder.bind_simulated(&network, (host, 0))
        };
        let outcome = bind(host).and_then(|server| {
            let mut client = bind("10.0.0.1")?;
            let peer = client.connect(server.local_addr())?;
            let is_encrypted = client.is_encrypted(peer);
            client.disconnect(peer);
            Ok(is_encrypted)
        });
        assert_eq!(outcome.as_ref().ok().copied(), expected);
        assert!(outcome.err().is_none_or(|it| it.to_string().contains("AMCELL_ENCRYPT")));
    });
}
