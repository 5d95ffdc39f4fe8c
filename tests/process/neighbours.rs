//! Shared memory between processes.

use std::collections::HashMap;

use super::*;

/// The case with which a test is run again as its own server.
const SERVER: usize = usize::MAX;

/// Runs the current test again, where it must call [`serve_for_parent`].
fn start_server() -> (std::process::Child, SocketAddr) {
    let mut server = again(SERVER).stdout(Stdio::piped()).spawn().unwrap();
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

/// The size of each piece of shared memory that this process has mapped, by its inode.
fn shared_memory() -> HashMap<u64, usize> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let piece = |line: &str| {
        let fields = Vec::from_iter(line.split_whitespace());
        let (start, end) = fields[0].split_once('-').unwrap();
        let [start, end] = [start, end].map(|hex| usize::from_str_radix(hex, 16).unwrap());
        (fields[4].parse().unwrap(), end - start)
    };
    maps.lines().filter(|line| line.contains("memfd:amcell")).map(piece).collect()
}

#[test]
fn a_killed_neighbour_is_noticed_and_leaves_no_shared_memory_behind() {
    if current_case() == Some(SERVER) {
        return serve_for_parent();
    }
    in_own_process(|| {
        let (mut server, address) = start_server();
        let mut client = echoing().shared_memory(true).peer_timeout(None).bind_any().unwrap();
        let neighbour = client.connect(address).unwrap();
        let has_shared = client.uses_shared_memory(neighbour) && !shared_memory().is_empty();
        server.kill().unwrap();
        server.wait().unwrap();
        assert!(has_shared);
        let lost = client.wait().on(neighbour).until(|_| false);
        assert!(
            matches!(lost, Err(Error::Disconnected { cause: Cause::PortClosed, .. })),
            "{lost:?}"
        );
        assert_eq!(shared_memory(), HashMap::new());
    });
}

/// Polls all of `endpoints` in turn on this thread, until none waits for an answer.
fn settle(endpoints: &mut [Endpoint]) {
    let is_waiting = |it: &Endpoint| it.peers().any(|peer| it.unconfirmed(peer) > 0);
    while {
        endpoints.iter_mut().for_each(|endpoint| _ = endpoint.poll().unwrap());
        endpoints.iter().any(is_waiting)
    } {}
}

type Echoes = Vec<Vec<u8>>;

/// So many endpoints, each of which has sent a long message to every other.
fn all_to_all(ranks: usize) -> Vec<Endpoint> {
    let mut all = Vec::from_iter((0..ranks).map(|_| {
        let mut builder = Endpoint::builder();
        let echoes = builder.state(Echoes::new());
        builder.shared_memory(true).peer_timeout(None).trust_neighbours();
        builder.on_request(ECHO, |request, bytes| request.reply(ECHOED, bytes));
        builder.on_reply_with(ECHOED, echoes, |echoes, _, bytes| echoes.push(bytes.to_vec()));
        builder.bind("127.0.0.1:0").unwrap()
    }));
    for (caller, called) in (0..ranks).flat_map(|caller| (0..caller).map(move |to| (caller, to))) {
        let address = all[called].local_addr();
        let peer = all[caller].start_connect(address).unwrap();
        all[caller].try_request(peer, ECHO, &[1; 30_000]).unwrap();
        // Until the connection opens, it is not among the peers that `settle` waits for.
        while all[caller].unconfirmed(peer) > 0 {
            settle(&mut all);
        }
        assert!(all[caller].uses_shared_memory(peer));
    }
    all
}

/// How many pairs of rings in this process hold memory.
fn rings_in_memory() -> usize {
    let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let held = maps.split("memfd:amcell").skip(1).filter(|piece| {
        let kilobytes =
            |name| piece.split_whitespace().skip_while(|it| *it != name).nth(1).unwrap();
        ["8", "32"].contains(&kilobytes("Size:")) && kilobytes("Rss:") != "0"
    });
    // Both ends have each pair mapped.
    held.count() / 2
}

#[test]
fn twenty_four_ranks_share_little_and_give_back_the_rings_that_they_do_not_use() {
    in_own_process(|| {
        let mut all = all_to_all(24);
        let bytes: usize = shared_memory().values().sum();
        println!("24 ranks share {:.1} MiB", bytes as f64 / f64::from(1 << 20));
        assert!((24 << 20..60 << 20).contains(&bytes), "{bytes} bytes");

        // Of the 276 pairs, each rank goes on watching eight.
        while rings_in_memory() > 24 * 8 {
            settle(&mut all);
        }
        for endpoint in &mut all {
            for peer in Vec::from_iter(endpoint.peers()) {
                endpoint.try_request(peer, ECHO, &[2; 3000]).unwrap();
            }
        }
        settle(&mut all);
        for (rank, endpoint) in all.iter().enumerate() {
            let echoes = &endpoint[endpoint.find_state::<Echoes>().unwrap()];
            assert!(
                echoes[rank..] == [[2; 3000]; 23] && endpoint.counters().cells_retransmitted == 0
            );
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
