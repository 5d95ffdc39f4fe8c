//! What the rest of the process can do to an endpoint: fork, signals, loggers, sandboxes and
//! limits.
//!
//! Each of these changes the whole process, so each test runs in one of its own.
#![cfg(target_os = "linux")]
#![allow(unsafe_code)]

#[path = "../suite/io/hostile_neighbour.rs"]
mod hostile_neighbour;

mod forks;
mod neighbours;
mod system;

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

fn limit(resource: Resource, value: u64) {
    setrlimit(resource, Rlimit { current: Some(value), ..getrlimit(resource) }).unwrap();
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
