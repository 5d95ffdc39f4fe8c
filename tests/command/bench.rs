//! `amcell bench`: its rows, its files and its baselines.

use std::time::Duration;

use serde_json::Value;

use crate::rig::*;

/// The names of an object's fields, in alphabetical order.
fn fields(object: &Value) -> String {
    Vec::from_iter(object.as_object().unwrap().keys().cloned()).join(" ")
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
        report
    };
    let folder = scratch("plots");
    let svg = folder.join("plot.svg");
    let rate = has_rows(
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
    let collectives = has_rows(
        "collectives --ranks 3 --size 100K",
        "p50_ns",
        &[
            "barrier",
            "broadcast",
            "all-reduce",
            "all-gather",
            "all-to-all",
            "all-to-all-into",
            "send",
            "mapped-write",
            "mapped-read",
            "mapped-fetch-add",
        ],
    );
    let rpc = has_rows("rpc", "per_second", &["amcell-rpc", "amcell-udp"]);
    let memory = has_rows(
        "memory --ranks 3",
        "p50_ns",
        &["amcell-udp", "read", "write", "fetch-add", "barrier"],
    );
    let bandwidth = has_rows(
        &format!("bandwidth --size 1,1M --plot {}", svg.display()),
        "bytes_per_second",
        &["amcell-udp", "amcell-udp-keyed", "amcell-udp-encrypted", "amcell-shm", "tcp"],
    );
    assert!(std::fs::read_to_string(&svg).unwrap().contains(">1M<"));
    assert_eq!(fields(&collectives["rows"][0]), "name p50_ns size");
    assert_eq!(fields(&collectives["settings"]), "ranks shared_memory sizes");
    assert!(collectives["path"].is_null() && memory["path"].is_null());
    for row in [&rate, &rpc, &bandwidth].map(|report| &report["rows"][0]) {
        assert!(row["client_cpu_ns"].is_f64() && row["server_cpu_ns"].is_f64(), "{row}");
    }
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
    assert_eq!(
        fields(&report),
        "benchmark interrupted machine path rows settings skipped version warnings"
    );
    assert!(report["interrupted"] == false && report["warnings"].is_array());
    assert_eq!(report["machine"]["encrypted"], false);
    let path = &report["path"];
    for field in ["round_trip_ns", "socket_buffer_bytes", "server_socket_buffer_bytes"] {
        assert!(path[field].as_u64() > Some(0), "{field}");
    }
    if cfg!(target_os = "linux") {
        assert!(path["interface"] == "lo" && path["mtu_bytes"].as_u64() > Some(0), "{path}");
        // It is null where the kernel does not answer ethtool.
        assert!(path.get("offloads").is_some_and(|it| it.is_array() || it.is_null()), "{path}");
    }
    let skipped = report["skipped"].as_array().unwrap().iter().find(|it| it["name"] == "udp-raw");
    assert_eq!(fields(skipped.unwrap()), "name reason size");
    assert!(skipped.is_some_and(|it| it["size"] == 70 << 10 && it["reason"].is_string()));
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
fn a_baseline_answers_nobody_but_its_client() {
    use std::net::UdpSocket;

    let (_server, address) = serve("");
    let mut client = SideClient::connect(amcell::Endpoint::builder(), &address);
    for (sender, is_answered) in [("127.0.0.2:0", false), ("127.0.0.1:0", true)] {
        let port = client.open(UDP_RAW_SIDE);
        let socket = UdpSocket::bind(sender).unwrap();
        socket
            .set_read_timeout(Some(Duration::from_millis(if is_answered { 30_000 } else { 300 })))
            .unwrap();
        socket.send_to(b"hello", ("127.0.0.1", port)).unwrap();
        assert_eq!(socket.recv(&mut [0; 99]).ok(), is_answered.then_some(5));
    }
}

#[test]
fn a_server_keeps_the_messages_that_other_releases_rely_on_and_survives_nonsense() {
    use std::io::{Read, Write};

    use amcell::{Endpoint, ReplyId, RequestId};

    let (_server, address) = serve("");
    let mut builder = Endpoint::builder();
    let about = builder.state([0_u32; 6]);
    builder.on_reply_with(ReplyId::<[u32; 6]>::named("amcell.about"), about, |about, _, it| {
        *about = it
    });
    let SideClient { mut endpoint, server, .. } = SideClient::connect(builder, &address);
    for name in ["amcell.set-spinning", "amcell.set-sleeping"] {
        endpoint.request(server, RequestId::<u8>::named(name), 0).unwrap();
    }
    endpoint.request(server, RequestId::<()>::named("amcell.get-about"), ()).unwrap();
    endpoint.wait_handled(server).unwrap();
    let [cpu @ .., buffer_0, buffer_1, has_tcp_port, uses_xdp] = endpoint[about];
    assert!(cpu != [0; 2] && buffer_0 | buffer_1 > 0 && uses_xdp == 0);

    // The system has chosen a free UDP port, and another program may have that number for TCP.
    if has_tcp_port == 1 {
        let mut stream = std::net::TcpStream::connect(&address).unwrap();
        stream.write_all(&[0xFF; 40]).unwrap();
        assert_eq!(stream.read(&mut [0]).unwrap(), 0);

        let mut stream = std::net::TcpStream::connect(&address).unwrap();
        let request = [TCP_BLOCKING_SIDE, 5, 0, 0, 0, 0, 0, 0, 0, 0].map(u32::to_ne_bytes);
        stream.write_all(&[request.as_flattened(), b"hello"].concat()).unwrap();
        let mut answer = [0; 6];
        stream.read_exact(&mut answer).unwrap();
        assert_eq!(&answer, b"\x01hello");
    }
}
