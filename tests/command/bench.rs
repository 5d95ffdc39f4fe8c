//! `amcell bench`: its rows, its files and its baselines.

use std::time::Duration;

use serde_json::Value;

use crate::rig::*;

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
    use std::io::{Read, Write};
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
