//! `amcell serve` with its clients `ping` and `soak`.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::time::Duration;

use serde_json::Value;

use crate::rig::*;

#[test]
fn ping_and_soak_reach_a_server_over_each_link() {
    let key = scratch("link.key");
    succeed(&format!("keygen {}", key.display()));
    let links = [
        "--peer-timeout never".into(),
        format!("--key-file {}", key.display()),
        format!("--key-file {} --encrypt", key.display()),
        "--bare 1/100:1/100".into(),
    ];
    for (link, transport) in links.iter().flat_map(|link| [(link, "auto"), (link, "udp")]) {
        let (_server, address) = serve(link);
        let run = |arguments: String| {
            stdout_of(amcell(&arguments).env("AMCELL_TRANSPORT", transport).output().unwrap())
        };
        let pings = run(format!("ping {address} --count 3 --interval 0.01 {link}"));
        let can_share =
            cfg!(target_os = "linux") && transport == "auto" && !link.contains("--bare");
        assert!(pings.contains(if can_share { "by shared memory" } else { "by UDP" }), "{pings}");
        assert!(
            pings.contains("seq=3") && pings.contains("3 requests sent, 3 replies received"),
            "{pings}"
        );
        let report = run(format!("soak {address} --count 5000 --size 100 --json {link}"));
        let report: Value = serde_json::from_str(&report).unwrap();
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
        (format!("ping {address} --encrypt --no-encrypt"), "cannot be used with"),
        (format!("ping {address} --key-file {ours}"), "holds an identity"),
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
fn a_soak_whose_server_is_killed_fails_with_its_counts() {
    let kill_after = |millis| {
        let (server, address) = serve("");
        let soak = format!("soak {address} --count 10000000000 --json --peer-timeout 2");
        let soak = amcell(&soak).spawn().unwrap();
        std::thread::sleep(Duration::from_millis(millis));
        drop(server);
        let output = soak.wait_with_output().unwrap();
        Some((serde_json::from_slice::<Value>(&output.stdout).ok()?, output))
    };
    // On a busy machine the soak may not have connected yet, and then it has no counts to print.
    let (report, output) = [500, 3000, 20_000].into_iter().find_map(kill_after).unwrap();
    assert!(
        !output.status.success()
            && report["duplicates"] == 0
            && report["sent"].as_u64() >= report["replies"].as_u64()
    );
}

#[test]
fn a_process_that_was_stopped_does_not_blame_its_peer() {
    let (_server, address) = serve("--peer-timeout never");
    let mut ping = Process(
        amcell(&format!("ping {address} --count 5 --interval 0.2 --peer-timeout 3"))
            // A stopped process can be sent SIGHUP if its group is orphaned, as the tests' own may be.
            .process_group(0)
            .spawn()
            .unwrap(),
    );
    let mut lines = BufReader::new(ping.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.nth(1).unwrap().contains("seq=1"));
    ping.signal("STOP");
    std::thread::sleep(Duration::from_millis(4500));
    ping.signal("CONT");
    let rest = Vec::from_iter(lines).join("\n");
    let errors = std::io::read_to_string(ping.0.stderr.take().unwrap()).unwrap();
    let status = ping.0.wait().unwrap();
    assert!(rest.contains("5 replies received") && status.success(), "{status}: {rest}\n{errors}");
}

#[test]
fn a_server_answers_both_kinds_unless_it_is_told_to_encrypt() {
    let (_server, address) = serve("");
    let bench = |address: &str, options| {
        let report = json(format!("bench rate --to {address} --quick --json {options}").trim_end());
        (row_names(&report).len() > 1, report["machine"]["encrypted"] == true)
    };
    assert_eq!(bench(&address, ""), (true, false));
    assert_eq!(bench(&address, "--encrypt"), (false, true));
    // A row that is named as plain is never measured with encryption.
    let (_server, address) = serve("--encrypt");
    assert_eq!(bench(&address, "--no-encrypt"), (false, true));
}
