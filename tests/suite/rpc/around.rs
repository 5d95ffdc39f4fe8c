//! Metadata and interceptors, for polled clients and servers.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use amcell::rpc::{CallInfo, Caller, Error, Interceptor, Responder, Rpc, Sink, service};
use amcell::{Builder, Endpoint};

use crate::rig::{Rig, Server, builder, idle, millis};

service! {
    trait Desk for DeskClient {
        fn read(key: String) -> Option<String>;
        fn explode();
        deferred never();
        stream count(to: u8) -> u8;
    }
}

#[derive(Default)]
struct Clerk(Vec<Responder<()>>);

impl Desk for Clerk {
    fn read(&mut self, caller: &mut Caller, key: String) -> Option<String> {
        caller.metadata().get(&key).map(String::from)
    }

    fn explode(&mut self, _: &mut Caller) {
        std::panic::resume_unwind(Box::new(()));
    }

    fn never(&mut self, _: &mut Caller, responder: Responder<()>) {
        self.0.push(responder);
    }

    fn count(&mut self, _: &mut Caller, to: u8, sink: Sink<u8>) {
        sink.feed(0..to);
    }
}

/// Writes down each call's procedure and outcome, and how long it took.
#[derive(Clone, Default)]
pub struct Record(Arc<Mutex<Vec<(String, Duration)>>>);

impl Record {
    pub fn outcomes(&self) -> Vec<String> {
        self.0.lock().unwrap().iter().map(|(text, _)| text.clone()).collect()
    }
}

impl Interceptor for Record {
    fn after(&self, call: &CallInfo, outcome: Result<(), &Error>, duration: Duration) {
        let outcome = outcome.map_or_else(|error| format!("{error:?}"), |()| "Ok".into());
        let text = format!("{} {}", call.procedure(), outcome.split(' ').next().unwrap());
        assert!(call.peer().is_some() && call.peer_addr().is_some());
        self.0.lock().unwrap().push((text, duration));
    }
}

/// Refuses a call that has the key `no`, with its value as the reason, and adds `seen` to others.
pub fn guard(call: &mut CallInfo) -> Result<(), String> {
    call.metadata().get("no").map_or(Ok(()), |reason| Err(reason.to_string()))?;
    call.metadata_mut().insert("seen", "yes");
    Ok(())
}

fn pair(
    rig: &Rig,
    mut client: Builder,
    record: Option<&Record>,
) -> (Server, Endpoint, Rpc, DeskClient) {
    let mut builder = builder();
    Clerk::default().serve(&mut builder);
    let (rpc, mut server) = (Rpc::install(&mut builder), rig.bind(builder));
    if let Some(record) = record {
        rpc.intercept_incoming(&mut server, record.clone()).unwrap();
        rpc.intercept_incoming(&mut server, guard).unwrap();
    }
    let (server, rpc) = (rig.serve(server), Rpc::install(&mut client));
    let endpoint = rig.bind(client);
    let peer = endpoint.start_connect(server.address).unwrap();
    (server, endpoint, rpc, DeskClient::new(rpc, peer))
}

#[test]
fn metadata_reaches_the_procedure_within_its_limits_and_on_a_bare_link() {
    let rig = Rig::perfect();
    let (_server, mut endpoint, _, desk) = pair(&rig, builder(), None);
    let call = desk.read("é".into()).metadata("é", "\"\0\n");
    assert_eq!(call.call(&mut endpoint).unwrap().unwrap(), "\"\0\n");
    assert_eq!(desk.read("é".into()).call(&mut endpoint).unwrap(), None);
    let error = call.metadata("long", "x".repeat(16 << 10)).call(&mut endpoint).unwrap_err();
    assert!(matches!(error, Error::InvalidArguments { .. }) && error.to_string().contains("16384"));

    let mut side = crate::rig::bare(builder());
    let rpc = Rpc::install(&mut side);
    Clerk::default().serve(&mut side);
    let mut endpoint = rig.bind(side);
    let desk = DeskClient::new(rpc, endpoint.connect(endpoint.local_addr()).unwrap());
    let value = desk.read("a".into()).metadata("a", "b").call(&mut endpoint);
    assert_eq!(value.unwrap().unwrap(), "b");
}

#[test]
fn interceptors_on_both_sides_see_each_call_once_and_can_refuse_it() {
    let (rig, [sent, served]) = (Rig::perfect(), [(); 2].map(|()| Record::default()));
    let (_server, mut endpoint, rpc, desk) = pair(&rig, builder(), Some(&served));
    let endpoint = &mut endpoint;
    rpc.intercept_outgoing(endpoint, sent.clone()).unwrap();
    assert_eq!(desk.read("seen".into()).call(endpoint).unwrap().unwrap(), "yes");
    let error = desk.explode().metadata("no", "not today").call(endpoint).unwrap_err();
    assert!(matches!(&error, Error::Refused { reason, .. } if reason == "not today"));
    assert!(error.is_safe_to_retry());
    desk.explode().call(endpoint).unwrap_err();
    desk.never().timeout(millis(300)).call(endpoint).unwrap_err();
    let mut stream = desk.count(100).start(endpoint).unwrap();
    while stream.next(endpoint).unwrap().is_some() {}
    desk.never().start(endpoint).unwrap().cancel(endpoint);
    desk.read(String::new()).one_way(endpoint).unwrap();
    idle(endpoint, millis(100));

    let expected = [
        "read Ok",
        "explode Refused",
        "explode Panicked",
        "never TimedOut",
        "count Ok",
        "never Cancelled",
        "read Ok",
    ];
    let mut expected = expected.map(|text| format!("Desk.{text}"));
    assert_eq!(sent.outcomes(), expected);
    // The caller's deadline comes first, and the server hears of that as a cancellation.
    expected[3] = served.outcomes()[3].replace("TimedOut", "Cancelled");
    assert_eq!(
        Vec::from_iter(served.outcomes().iter().map(|it| it.replace("TimedOut", "Cancelled"))),
        expected
    );
    assert!(
        [&sent, &served]
            .iter()
            .all(|it| it.0.lock().unwrap()[3].1.abs_diff(millis(300)) < millis(5))
    );

    rpc.intercept_outgoing(endpoint, guard).unwrap();
    let refused = desk.explode().metadata("no", "").call(endpoint);
    assert!(matches!(refused, Err(Error::Refused { .. })));
    assert_eq!((sent.outcomes().len(), served.outcomes().len()), (8, 7));
}
