//! Signals, loggers, sandboxes and limits.

use super::*;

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
