//! Running the command, and reading what it prints.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Output, Stdio};

use amcell::{Builder, Endpoint, Peer, ReplyId, RequestId, State};
use serde_json::Value;

pub fn amcell(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_amcell"));
    command
        .args(arguments.split(' '))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    command
}

pub fn stdout_of(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

pub fn succeed(arguments: &str) -> String {
    stdout_of(amcell(arguments).output().unwrap())
}

pub fn fail(arguments: &str) -> String {
    let output = amcell(arguments).output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert!(!output.status.success() && !message.contains("panicked"), "{arguments}: {message}");
    message
}

pub fn json(arguments: &str) -> Value {
    serde_json::from_str(&succeed(arguments)).unwrap()
}

pub fn row_names(report: &Value) -> Vec<&str> {
    report["rows"].as_array().unwrap().iter().map(|row| row["name"].as_str().unwrap()).collect()
}

pub fn scratch(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(format!("{}-{name}", std::process::id()))
}

pub struct Process(pub Child);

impl Process {
    pub fn signal(&self, name: &str) {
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

pub fn serve(options: &str) -> (Process, String) {
    let mut server =
        Process(amcell(format!("serve --listen 127.0.0.1:0 {options}").trim()).spawn().unwrap());
    let mut line = String::new();
    BufReader::new(server.0.stdout.take().unwrap()).read_line(&mut line).unwrap();
    (server, line.trim().strip_prefix("listening on ").unwrap().to_owned())
}

// The numbers of the side servers that a benchmark can ask `amcell serve` for.
pub const UDP_RAW_SIDE: u32 = 0;
pub const TCP_BLOCKING_SIDE: u32 = 2;

/// A client that asks for side servers, as a benchmark does.
pub struct SideClient {
    pub endpoint: Endpoint,
    pub server: Peer,
    port: State<u16>,
}

impl SideClient {
    pub fn connect(mut builder: Builder, address: &str) -> Self {
        let port = builder.state(0);
        let reply = ReplyId::<u16>::named("amcell.side-port");
        builder.on_reply_with(reply, port, |port, _, it| *port = it);
        let mut endpoint = builder.bind("127.0.0.1:0").unwrap();
        Self { server: endpoint.connect(address).unwrap(), endpoint, port }
    }

    /// Returns the port of a new side server.
    pub fn open(&mut self, side: u32) -> u16 {
        let open = RequestId::<[u32; 10]>::named("amcell.open-side");
        self.endpoint.request(self.server, open, [side, 0, 0, 0, 0, 0, 0, 0, 0, 0]).unwrap();
        self.endpoint.wait_handled(self.server).unwrap();
        self.endpoint[self.port]
    }
}
