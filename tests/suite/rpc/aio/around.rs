//! Interceptors, tower layers and traces around async calls.

use amcell::rpc::Error;

use super::*;
use crate::rpc::around::{Record, guard};

#[tokio::test]
async fn interceptors_see_each_async_call_once_and_can_refuse_it() {
    let [sent, served] = [(); 2].map(|()| Record::default());
    let (server, probe, _) = start(|it| it.intercept(served.clone()).intercept(guard)).await;
    let client = Client::builder().address(server.local_addr()).intercept(sent.clone());
    let lab = LabClient::new(client.connect().await.unwrap());
    assert_eq!(lab.read("seen".into()).await.unwrap().unwrap(), "yes");
    assert_eq!(lab.read("a".into()).metadata("a", "b").await.unwrap().unwrap(), "b");
    let refused = lab.items(1, 1).metadata("no", "not today").await;
    assert!(matches!(refused, Err(Error::Refused { reason, .. }) if reason == "not today"));
    lab.explode(true).await.unwrap_err();
    assert_eq!(lab.items(3, 1).await.unwrap().count().await, 3);
    let call = tokio::spawn(lab.wait());
    probe.until_running(1).await;
    call.abort();
    server.drain(PATIENCE).await.unwrap();
    let expected =
        ["read Ok", "read Ok", "items Refused", "explode Panicked", "items Ok", "wait Cancelled"];
    let expected = expected.map(|text| format!("Lab.{text}"));
    assert_eq!([sent.outcomes(), served.outcomes()], [expected.clone(), expected]);
}

#[tokio::test]
async fn every_interceptor_of_a_chain_sees_a_deadline_as_a_timeout() {
    with_enough_time(async |timeout| {
        let served = Record::default();
        let (server, probe, lab) = start(|it| it.intercept(served.clone())).await;
        let late = lab.forward(server.local_addr(), 2, true).timeout(timeout).await;
        assert!(matches!(late, Err(Error::TimedOut) | Ok(None)), "{late:?}");
        probe.until_running(0).await;
        server.drain(PATIENCE).await.unwrap();
        late.is_err() && served.outcomes() == ["Lab.forward TimedOut"; 3]
    })
    .await;
}

#[cfg(feature = "tower")]
#[tokio::test]
async fn tower_layers_work_on_both_sides_and_say_whether_the_call_ran() {
    use tower::ServiceBuilder;

    let (server, probe, _) =
        start(|it| it.layer(ServiceBuilder::new().load_shed().concurrency_limit(1))).await;
    let tag =
        |mut request: aio::tower::Request| (request.metadata_mut().insert("a", "b"), request).1;
    let client = Client::builder()
        .address(server.local_addr())
        .layer(ServiceBuilder::new().map_request(tag));
    let lab = LabClient::new(client.connect().await.unwrap());
    assert_eq!(lab.read("a".into()).await.unwrap().unwrap(), "b");
    assert!(matches!(lab.explode(true).await, Err(Error::Panicked)));
    // A stream that has begun holds no place in the limit.
    let items = lab.items(5000, 1).await.unwrap();
    assert_eq!(lab.items(3, 1).await.unwrap().count().await, 3);
    assert_eq!(items.map(Result::unwrap).count().await, 5000);
    let call = tokio::spawn(lab.wait());
    probe.until_running(1).await;
    let shed = lab.zeros(1).await;
    let Err(Error::Refused { kind, reason, .. }) = shed else { panic!("{shed:?}") };
    assert!(kind == amcell::rpc::Refusal::Overloaded && reason.contains("overloaded"));
    probe.gate.add_permits(1);
    call.await.unwrap().unwrap();

    let hasty = Client::builder()
        .address(server.local_addr())
        .layer(ServiceBuilder::new().timeout(millis(20)));
    let late = LabClient::new(hasty.connect().await.unwrap()).wait().await;
    assert!(matches!(late, Err(Error::Failed { reason, .. }) if reason.contains("timed out")));
    probe.until_running(0).await;
}

#[cfg(feature = "tracing")]
#[tokio::test]
async fn a_trace_continues_from_client_to_server_and_on_to_the_next() {
    use amcell::rpc::Tracing;

    #[derive(Clone, Default)]
    struct Lines(Arc<std::sync::Mutex<Vec<u8>>>);
    impl std::io::Write for Lines {
        fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
            self.0.lock().unwrap().write(bytes)
        }
        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }
    aio::service! { trait Relay for RelayClient { async fn relay() -> Option<String>; } }
    impl Relay for LabClient {
        async fn relay(&self, _: Caller) -> Option<String> {
            tokio::task::yield_now().await;
            self.read("tracestate".into()).await.unwrap()
        }
    }
    let lines = Lines::default();
    let writer = lines.clone();
    let _logging = tracing::subscriber::set_default(
        tracing_subscriber::fmt().with_writer(move || writer.clone()).finish(),
    );
    let traced = async |server: &Server| {
        Client::builder()
            .address(server.local_addr())
            .intercept(Tracing::new())
            .connect()
            .await
            .unwrap()
    };
    let (back, ..) = start(|it| it.intercept(Tracing::new())).await;
    let front = Server::builder()
        .intercept(Tracing::new())
        .serve(Relay::into_service(LabClient::new(traced(&back).await)));
    let front = front.bind("127.0.0.1:0").await.unwrap();
    let parent = format!("00-{:032x}-{:016x}-01", 0xABC, 7);
    let call = RelayClient::new(traced(&front).await).relay().metadata("traceparent", parent);
    let state = call.metadata("tracestate", format!("a=1,b=2,c={}", "3".repeat(2000))).await;
    assert_eq!(state.unwrap().as_deref(), Some("a=1,b=2"));

    let text = String::from_utf8(lines.0.lock().unwrap().clone()).unwrap();
    let field = |line: &str, name, digits| line.rsplit(name).next().unwrap()[..digits].to_string();
    // The innermost span ends first, and each has the next as its parent.
    let ends = Vec::from_iter(text.lines().filter(|line| line.contains("done")));
    assert_eq!(ends.len(), 4, "{text}");
    assert!(
        ends.iter().all(|line| field(line, "trace_id=", 32) == format!("{:032x}", 0xABC)),
        "{text}"
    );
    let parents = ends.iter().map(|line| field(line, "parent_id=", 16));
    let spans = ends[1..].iter().map(|line| field(line, "span_id=", 16));
    assert!(parents.eq(spans.chain([format!("{:016x}", 7)])), "{text}");
}

#[cfg(feature = "encryption")]
#[tokio::test]
async fn async_calls_know_their_peer_and_a_client_names_each_servers_key() {
    use amcell::rpc::CallInfo;

    use crate::modes::{Mode, identity};

    let tell = |call: &mut CallInfo| {
        let (key, who) =
            (if call.is_incoming() { "client" } else { "server" }, call.peer_identity());
        call.metadata_mut().insert(key, who.unwrap().to_string());
        Ok(())
    };
    fn identified(builder: &mut amcell::Builder, side: u8) -> &mut amcell::Builder {
        Mode::Identified.apply(builder, side);
        builder
    }
    let server = lab().0.intercept(tell).configure(|it| identified(it, 0));
    let server = server.bind("127.0.0.1:0").await.unwrap();
    let connect = |side| {
        let client = Client::builder().configure(|it| identified(it, 1)).intercept(tell);
        client.address_with_server_key(server.local_addr(), identity(side).public_key()).connect()
    };
    assert!(connect(2).await.unwrap_err().to_string().contains("wrong server"));
    let lab = LabClient::new(connect(0).await.unwrap());
    for (key, side) in [("server", 0), ("client", 1)] {
        let who = lab.read(key.into()).await.unwrap();
        assert_eq!(who, Some(identity(side).public_key().to_string()));
    }
    assert_eq!(lab.echo(vec![3; 100_000]).await.unwrap(), [3; 100_000]);
}

#[tokio::test]
async fn a_client_accepts_no_connection() {
    let (send, addresses) = std::sync::mpsc::channel();
    let tell = move |call: &mut amcell::rpc::CallInfo| {
        send.send(call.peer_addr()).map_err(|error| error.to_string())
    };
    let (_server, _, lab) = start(|it| it.intercept(tell)).await;
    lab.zeros(1).await.unwrap();
    let client = addresses.recv().unwrap().unwrap();
    let call = move || crate::rig::Rig::Udp.bind(crate::rig::builder()).connect(client);
    let refusal = tokio::task::spawn_blocking(call).await.unwrap().unwrap_err().to_string();
    assert!(refusal.contains("accepts no connections"), "{refusal}");
}
