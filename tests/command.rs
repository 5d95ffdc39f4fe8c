//! The `amcell` command, as a user runs it.
#![cfg(feature = "cli")]

use std::io::{BufRead, BufReader, Read, Write};
use std::path::PathBuf;
use std::process::{Child, Command, Output, Stdio};
use std::time::Duration;

use amcell::cell::{Cell, Kind, VirtualCircuit};
use serde_json::Value;

fn amcell(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_amcell"));
    command
        .args(arguments.split(' '))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    command
}

fn stdout_of(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn succeed(arguments: &str) -> String {
    stdout_of(amcell(arguments).output().unwrap())
}

fn fail(arguments: &str) -> String {
    let output = amcell(arguments).output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert!(!output.status.success() && !message.contains("panicked"), "{arguments}: {message}");
    message
}

fn json(arguments: &str) -> Value {
    serde_json::from_str(&succeed(arguments)).unwrap()
}

fn row_names(report: &Value) -> Vec<&str> {
    report["rows"].as_array().unwrap().iter().map(|row| row["name"].as_str().unwrap()).collect()
}

fn scratch(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(format!("{}-{name}", std::process::id()))
}

struct Process(Child);

impl Process {
    fn signal(&self, name: &str) {
        assert!(
            Command::new("sh")
                .args(["-c", &format!("kill -{name} {}", self.0.id())])
                .status()
                .unwrap()
                .success()
        );
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn serve(options: &str) -> (Process, String) {
    let mut server =
        Process(amcell(format!("serve --listen 127.0.0.1:0 {options}").trim()).spawn().unwrap());
    let mut line = String::new();
    BufReader::new(server.0.stdout.take().unwrap()).read_line(&mut line).unwrap();
    (server, line.trim().strip_prefix("listening on ").unwrap().to_owned())
}

#[test]
fn ping_and_soak_reach_a_server_over_each_link() {
    let key = scratch("link.key");
    succeed(&format!("keygen {}", key.display()));
    for link in [
        "--peer-timeout never".into(),
        format!("--key-file {}", key.display()),
        format!("--key-file {} --encrypt", key.display()),
        "--bare 1/100:1/100".into(),
    ] {
        let (_server, address) = serve(&link);
        let pings = succeed(&format!("ping {address} --count 3 --interval 0.01 {link}"));
        assert!(
            pings.contains("seq=3") && pings.contains("3 requests sent, 3 replies received"),
            "{pings}"
        );
        let report = json(&format!("soak {address} --count 5000 --size 100 --json {link}"));
        for (field, value) in [
            ("sent", 5000),
            ("handled", 5000),
            ("replies", 5000),
            ("duplicates", 0),
            ("out_of_order", 0),
            ("corrupt", 0),
        ] {
            assert_eq!(report[field], value, "{field}");
        }
        assert!(report["retransmits"].is_u64() && report["seconds"].is_f64());
    }
    std::fs::remove_file(key).unwrap();
}

#[test]
fn a_keyed_server_turns_others_away_and_offers_no_baselines() {
    let key = scratch("closed.key");
    std::fs::write(&key, succeed("keygen")).unwrap();
    let (_server, address) = serve(&format!("--key-file {}", key.display()));
    assert!(fail(&format!("ping {address} --count 1")).contains("requires a key"));
    let report = json(&format!(
        "bench latency --to {address} --count 2 --json --key-file {}",
        key.display()
    ));
    assert_eq!(row_names(&report), ["amcell-udp", "amcell-udp-blocking"]);
    std::fs::remove_file(key).unwrap();
}

#[test]
fn a_server_with_an_identity_admits_its_list_and_reads_it_again_at_a_hangup() {
    let paths = ["server.id", "client.id", "clients.txt"].map(scratch);
    let [theirs, ours, list] = paths.each_ref().map(|path| path.display());
    let [server_key, client_key] =
        [&theirs, &ours].map(|it| succeed(&format!("keygen --identity {it}")));
    assert!(fail(&format!("keygen --identity {ours}")).contains("exists"));
    assert_eq!(succeed(&format!("keygen --public-of {ours}")), client_key);
    std::fs::write(&paths[2], &client_key).unwrap();
    let (mut server, address) = serve(&format!("--identity {theirs} --clients {list}"));
    let mut said = BufReader::new(server.0.stderr.take().unwrap()).lines().map(Result::unwrap);
    let link = |key: &str| format!("--identity {ours} --server-key {}", key.trim());
    let ping = format!("ping {address} --count 1 {}", link(&server_key));
    succeed(&ping);
    let report = json(&format!("bench rate --to {address} --quick --json {}", link(&server_key)));
    assert!(row_names(&report) == ["amcell-udp"] && report["machine"]["encrypted"] == true);

    std::fs::write(&paths[2], "\nlaptop").unwrap();
    server.signal("HUP");
    assert!(said.next().unwrap().contains("line 2"));
    succeed(&ping);
    std::fs::write(&paths[2], "# nobody").unwrap();
    server.signal("HUP");
    assert!(said.next().unwrap().contains("again"));
    assert!(fail(&ping).contains("unknown client"));
    assert!(said.next().unwrap().contains(client_key.trim()));

    let secret = std::fs::read_to_string(&paths[1]).unwrap().lines().last().unwrap().to_owned();
    for (arguments, cause) in [
        (format!("ping {address} {}", link(&client_key)), "wrong server"),
        (format!("ping {address} {}", link(&secret)), "an identity's secret"),
        (format!("ping {address}"), "requires an identity"),
        (format!("ping {address} --identity {ours}"), "needs --server-key"),
        (format!("ping {address} --encrypt"), "--key-file"),
        (format!("ping {address} --key-file {ours}"), "64 hex digits"),
        (format!("serve --identity {theirs}"), "needs --clients"),
        (format!("serve --identity {theirs} --bare 1/100:1/100"), "cannot be used with"),
        (format!("bench rate {}", link(&server_key)), "--to"),
    ] {
        let message = fail(&arguments);
        assert!(message.contains(cause) && !message.contains(&secret[20..40]), "{message}");
    }
    paths.iter().try_for_each(std::fs::remove_file).unwrap();
}

#[test]
fn the_latency_benchmark_has_every_row_at_every_size() {
    let report = json("bench latency --count 3 --size 1,2K --json");
    let everywhere = [
        "amcell-udp",
        "udp-raw",
        "tcp-spin",
        "tcp-blocking",
        "amcell-udp-blocking",
        "amcell-udp-encrypted",
    ];
    let on_linux = ["amcell-shm", "shm-raw"].into_iter().filter(|_| cfg!(target_os = "linux"));
    for name in everywhere.into_iter().chain(on_linux) {
        for size in [1, 2048] {
            let row = report["rows"]
                .as_array()
                .unwrap()
                .iter()
                .find(|row| row["name"] == name && row["size"] == size)
                .unwrap();
            assert!(
                row["count"] == 3
                    && row["p50_ns"].as_u64() > Some(0)
                    && row["p99_ns"].as_u64() >= row["p50_ns"].as_u64()
            );
        }
    }
}

#[test]
fn the_other_benchmarks_have_their_rows_and_files() {
    let has_rows = |arguments: &str, field: &str, names: &[&str]| {
        let report = json(&format!("bench {arguments} --quick --json"));
        for &name in names.iter().filter(|&&name| cfg!(target_os = "linux") || name != "amcell-shm")
        {
            let row = report["rows"].as_array().unwrap().iter().find(|row| row["name"] == name);
            assert!(row.is_some_and(|row| row[field].as_f64() > Some(0.0)), "{arguments}: {name}");
        }
    };
    let folder = scratch("plots");
    let svg = folder.join("plot.svg");
    has_rows(
        "rate",
        "per_second",
        &[
            "amcell-udp",
            "amcell-udp-keyed",
            "amcell-udp-encrypted",
            "amcell-shm",
            "udp-raw",
            "tcp",
            "tcp-batched",
        ],
    );
    has_rows("collectives --ranks 3 --size 100K", "p50_ns", &["all_reduce", "send", "mapped get"]);
    has_rows("rpc", "per_second", &["amcell-rpc", "amcell-udp"]);
    has_rows(
        "memory --ranks 3",
        "p50_ns",
        &["amcell-udp", "read", "write", "fetch-add", "barrier"],
    );
    has_rows(
        &format!("bandwidth --size 1,1M --plot {}", svg.display()),
        "bytes_per_second",
        &["amcell-udp", "amcell-udp-keyed", "amcell-udp-encrypted", "amcell-shm", "tcp"],
    );
    assert!(std::fs::read_to_string(&svg).unwrap().contains(">1M<"));
    has_rows(
        &format!(
            "latency --rate 5000 --count 2 --plot {} --hgrm {}",
            svg.display(),
            folder.display()
        ),
        "p99_ns",
        &["amcell-shm"],
    );
    assert!(
        std::fs::read_to_string(&svg)
            .is_ok_and(|svg| svg.contains("tcp-spin") && !svg.contains("NaN"))
    );
    assert!(
        std::fs::read_to_string(folder.join("udp-raw-40.hgrm"))
            .unwrap()
            .contains("Total count    =            2")
    );
    std::fs::remove_dir_all(folder).unwrap();
}

#[test]
fn bad_arguments_get_a_message_that_names_the_cause() {
    let (_server, address) = serve("");
    for (arguments, cause) in [
        (&*format!("serve --listen {address}"), "cannot bind"),
        ("ping 127.0.0.1:port", "HOST:PORT"),
        ("ping fe80::1", "fe80::1%eth0"),
        ("ping [fe80::1%no-such-interface]:5348", "such an interface"),
        ("ping [::1]5348", "HOST:PORT"),
        ("ping 127.0.0.1:1 --bare 1/5:1/100", "reserved"),
        ("ping 127.0.0.1:1 --bare 1:100", "two circuits"),
        ("ping 127.0.0.1:1 --key-file /no/such/key", "/no/such/key"),
        ("ping 127.0.0.1:1 --interval nan", "seconds"),
        ("soak 127.0.0.1:1 --count 1 --size 7", "8 bytes"),
        ("bench latency --size 17M", "16M"),
        ("serve --listen 0 --xdp no-such-one", "AF_XDP"),
        ("bench rate --xdp eth0", "--to"),
        ("soak 127.0.0.1:1 --count 1.5", "whole number"),
        ("decode 00zz", "neither hex nor a file"),
        ("decode 0011", "53-byte"),
    ] {
        assert!(fail(arguments).contains(cause), "{arguments}");
    }
}

#[test]
fn a_soak_whose_server_is_killed_fails_with_its_counts() {
    let (server, address) = serve("");
    let soak = amcell(&format!("soak {address} --count 10000000000 --json --peer-timeout 2"))
        .spawn()
        .unwrap();
    std::thread::sleep(Duration::from_millis(1000));
    drop(server);
    let output = soak.wait_with_output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert!(
        !output.status.success()
            && report["duplicates"] == 0
            && report["sent"].as_u64() >= report["replies"].as_u64()
    );
}

#[test]
#[cfg(target_os = "linux")]
fn a_killed_neighbour_is_noticed_and_leaves_no_shared_memory_behind() {
    use amcell::{Cause, Endpoint, Error, ReplyId, RequestId};
    const SHARED_MEMORY_SIDE: [u32; 10] = [6, 0, 0, 0, 0, 0, 0, 0, 0, 0];

    let (server, address) = serve("");
    let mut builder = Endpoint::builder();
    let port = builder.state(0_u16);
    builder.on_reply_with(ReplyId::<u16>::named("amcell.side-port"), port, |port, _, side| {
        *port = side
    });
    builder.shared_memory(true).peer_timeout(None);
    let mut client = builder.bind("127.0.0.1:0").unwrap();
    let main = client.connect(address).unwrap();
    client
        .request(main, RequestId::<[u32; 10]>::named("amcell.open-side"), SHARED_MEMORY_SIDE)
        .unwrap();
    client.wait_handled(main).unwrap();
    let port = client[port];
    let neighbour = client.connect(("127.0.0.1", port)).unwrap();
    let traces = || {
        let has = |path, text: &str| std::fs::read_to_string(path).unwrap().contains(text);
        [
            has("/proc/net/unix", &format!("@amcell/1/127.0.0.1/{port}\n")),
            has("/proc/self/maps", "memfd:amcell"),
        ]
    };
    assert_eq!(traces(), [true, true]);
    drop(server);
    let lost = client.wait().on(neighbour).timeout(Duration::from_secs(60)).until(|_| false);
    assert!(matches!(lost, Err(Error::Disconnected { cause: Cause::PortClosed, .. })), "{lost:?}");
    assert_eq!(traces(), [false, false]);
}

#[test]
fn a_process_that_was_stopped_does_not_blame_its_peer() {
    let (_server, address) = serve("--peer-timeout never");
    let mut ping = Process(
        amcell(&format!("ping {address} --count 5 --interval 0.2 --peer-timeout 1"))
            .spawn()
            .unwrap(),
    );
    let mut lines = BufReader::new(ping.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.nth(1).unwrap().contains("seq=1"));
    ping.signal("STOP");
    std::thread::sleep(Duration::from_millis(2500));
    ping.signal("CONT");
    assert!(
        lines.any(|line| line.contains("5 replies received")) && ping.0.wait().unwrap().success()
    );
}

#[test]
fn decode_reads_cells_in_every_usual_form() {
    let cell =
        Cell::new(VirtualCircuit::new(1, 100), Kind::Request, 9, 7, b"cafe 00 | hello").unwrap();
    let bytes = cell.as_bytes();
    let hex = |bytes: &[u8], between: &str| {
        Vec::from_iter(bytes.iter().map(|byte| format!("{byte:02x}"))).join(between)
    };
    let dump = |row: &dyn Fn(usize, &[u8]) -> String| -> String {
        (0..).step_by(16).zip(bytes.chunks(16)).map(|(at, part)| row(at, part)).collect()
    };
    let expected = succeed(&format!("decode {}", hex(bytes, " ")));
    assert!(
        expected.contains("request 9 for handler 0x00000007")
            && expected.contains("VPI 1, VCI 100")
            && expected.contains("hello")
    );
    let texts: [String; 9] = [
        hex(bytes, "").to_uppercase(),
        format!("\u{feff}{}\r\n", hex(bytes, ":")),
        format!("[0x{}]", hex(bytes, ", 0x")),
        format!("\\x{}", hex(bytes, "\\x")),
        dump(&|at, part| format!("{at:08x}  {}  |cafe 00|\n", hex(part, " "))),
        dump(&|at, part| format!("{at:08x}: {:47}  cafe 00\n", hex(part, " "))),
        dump(&|at, part| format!("{at:06x} {}  >cafe<\n", hex(part, " "))) + "000035\n",
        dump(&|at, part| format!("{at:04x}   {}   cafe\n", hex(part, " "))),
        dump(&|at, part| {
            format!(
                "{at:08x}: {}  cafe\n",
                Vec::from_iter(part.chunks(2).map(|two| hex(two, ""))).join(" ")
            )
        }),
    ];
    for input in texts.iter().map(String::as_bytes).chain([&bytes[..]]) {
        let mut decode = amcell("decode").spawn().unwrap();
        decode.stdin.take().unwrap().write_all(input).unwrap();
        assert_eq!(stdout_of(decode.wait_with_output().unwrap()), expected);
    }
    assert!(
        fail(&format!("decode {}00", hex(&bytes[..52], ""))).contains("1 of 1 cells are damaged")
    );
}

#[test]
fn decode_fills_in_the_rows_that_a_dump_leaves_out_and_names_what_it_cannot_read() {
    let decode = |input: &[u8]| {
        let mut decode = amcell("decode").spawn().unwrap();
        decode.stdin.take().unwrap().write_all(input).unwrap();
        let output = decode.wait_with_output().unwrap();
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    };
    let cell = Cell::new(VirtualCircuit::new(1, 100), Kind::Request, 9, 7, &[0x41; 40]).unwrap();
    let row = |at: usize| {
        let bytes = cell.as_bytes()[at..].iter().take(16);
        format!("{at:08x}  {} |AAAA|\n", String::from_iter(bytes.map(|it| format!("{it:02x} "))))
    };
    let dump = [row(0), row(16), "*\n".into(), row(48), "00000035\n".into()].concat();
    assert_eq!(decode(dump.as_bytes()), decode(cell.as_bytes()));
    for (input, cause) in [
        (dump.replace("00000030", "00000031").as_bytes(), "line 4 is at offset 49"),
        (dump.replace("00000030", "fffffffffffffff0").as_bytes(), "line 4"),
        (b"0000000 0001 0203\n*\n0000035\n", "hexdump -C"),
        (b"\xD4\xC3\xB2\xA1\x02\0\x04\0", "amcell.lua"),
        (b"\x0A\x0D\x0D\x0A\x1C\0\0\0", "amcell.lua"),
    ] {
        assert!(decode(input).contains(cause), "{cause}: {}", decode(input));
    }
}

#[test]
fn a_port_alone_and_numbers_with_units_are_understood() {
    let (_server, address) = serve("--peer-timeout 5s");
    let port = address.rsplit(':').next().unwrap();
    assert!(fail(&format!("serve --listen {port}")).contains(&format!("cannot bind {address}")));
    assert_eq!(
        json(&format!("soak {port} --listen 0 --count 1e3 --size 1KB --json"))["sent"],
        1000
    );
    assert!(succeed(&format!("ping :{port} --count 1_0 --interval 1ms")).contains("10 replies"));
}

#[test]
fn a_file_that_cannot_be_written_is_found_before_the_run() {
    for flags in ["latency --plot", "latency --hgrm", "bandwidth --plot"] {
        // The run would fail too, for another cause.
        let message = fail(&format!("bench {flags} /dev/null/out --to 127.0.0.1:1"));
        assert!(message.contains("cannot write /dev/null/out"), "{message}");
    }
}

#[test]
fn a_report_names_the_path_the_cpu_times_and_what_it_has_skipped() {
    let (_server, address) = serve("");
    let report = json(&format!(
        "bench latency --to {address} --count 5 --size 70K --rate 1k --quick --json"
    ));
    assert!(report["path"]["round_trip_ns"].as_u64() > Some(0) && report["interrupted"] == false);
    assert!(!cfg!(target_os = "linux") || report["path"]["interface"] == "lo");
    assert!(report["skipped"].as_array().unwrap().iter().any(|it| it["name"] == "udp-raw"));
    assert!(row_names(&report).ends_with(&["amcell-udp-loaded", "tcp-loaded"]));
    for row in report["rows"].as_array().unwrap() {
        let is_loaded = row["load_bytes_per_second"].is_u64();
        assert!(
            is_loaded
                || ["client_cpu_ns", "server_cpu_ns"].iter().all(|it| row[it].as_f64() > Some(0.0)),
            "{row}"
        );
    }
}

#[test]
fn a_benchmark_that_is_interrupted_prints_the_rows_that_it_has() {
    // The signal must not come before the command is ready for it, nor before a row has a time.
    let has_rows = |millis| {
        let mut bench = Process(amcell("bench latency --count 1e9 --json").spawn().unwrap());
        std::thread::sleep(Duration::from_millis(millis));
        bench.signal("TERM");
        let report = serde_json::from_reader::<_, Value>(bench.0.stdout.take().unwrap());
        report.is_ok_and(|report| {
            assert!(report["interrupted"] == true && bench.0.wait().unwrap().code() == Some(130));
            row_names(&report) == ["amcell-udp"]
        })
    };
    assert!([500, 2000, 10_000].into_iter().any(has_rows));
}

#[test]
#[cfg(target_os = "linux")]
fn a_baseline_answers_nobody_but_its_client_and_survives_nonsense() {
    use std::net::{TcpStream, UdpSocket};

    use amcell::{Endpoint, ReplyId, RequestId};

    let (_server, address) = serve("");
    let mut builder = Endpoint::builder();
    let port = builder.state(0_u16);
    builder
        .on_reply_with(ReplyId::<u16>::named("amcell.side-port"), port, |port, _, it| *port = it);
    let mut client = builder.bind("127.0.0.1:0").unwrap();
    let server = client.connect(&address).unwrap();
    for (sender, is_answered) in [("127.0.0.2:0", false), ("127.0.0.1:0", true)] {
        client.request(server, RequestId::<[u32; 10]>::named("amcell.open-side"), [0; 10]).unwrap();
        client.wait_handled(server).unwrap();
        let socket = UdpSocket::bind(sender).unwrap();
        socket
            .set_read_timeout(Some(Duration::from_millis(if is_answered { 30_000 } else { 300 })))
            .unwrap();
        socket.send_to(b"hello", ("127.0.0.1", client[port])).unwrap();
        assert_eq!(socket.recv(&mut [0; 99]).ok(), is_answered.then_some(5));
    }
    let mut stream = TcpStream::connect(&address).unwrap();
    stream.write_all(&[0xFF; 40]).unwrap();
    assert_eq!(stream.read(&mut [0]).unwrap(), 0);
    succeed(&format!("ping {address} --count 1"));
}

#[test]
fn completions_cover_the_commands() {
    assert!(succeed("completions bash").contains("latency"));
}
