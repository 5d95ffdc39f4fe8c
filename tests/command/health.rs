//! `amcell ping` as a health check of endpoints that know nothing of it.

use std::time::Duration;

use amcell::Endpoint;
use amcell::rpc::aio::{self, Caller, Client, Server};

use crate::rig::{amcell, succeed};

/// The exit status of one ping, and all that it has printed.
fn check(address: std::net::SocketAddr, options: &str) -> (i32, String) {
    let output = amcell(format!("ping {address} --count 1 {options}").trim()).output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

#[test]
fn a_plain_endpoint_is_serving_while_it_polls() {
    for shares_memory in [false, true] {
        let mut endpoint =
            Endpoint::builder().shared_memory(shares_memory).bind("127.0.0.1:0").unwrap();
        let address = endpoint.local_addr();
        let (status, text) = check(address, if shares_memory { "" } else { "--timeout 2" });
        assert!(status == 4 && text.contains("does not poll"), "{status}: {text}");
        std::thread::spawn(move || endpoint.poll_until(|_| false));
        assert!(succeed(&format!("ping {address} --count 3 --interval 0")).contains("3 replies"));
    }
    let silent = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    let (status, text) = check(silent.local_addr().unwrap(), "-W 100ms");
    assert!(status == 1 && text.contains("no answer"), "{status}: {text}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_service_is_serving_or_draining_whatever_its_interceptors_say() {
    aio::service! { trait Vault for VaultClient { stream watch() -> u8; } }
    impl Vault for () {
        async fn watch(&self, _: Caller) -> impl aio::Stream<Item = u8> {
            futures_util::stream::pending()
        }
    }
    let strict = |call: &mut amcell::rpc::CallInfo| {
        call.metadata().get("token").map(drop).ok_or("no".into())
    };
    let server = Server::builder()
        .serve(().into_service())
        .intercept(strict)
        .bind("127.0.0.1:0")
        .await
        .unwrap();
    let address = server.local_addr();
    assert_eq!(check(address, "-W 30").0, 0);
    let vault = VaultClient::new(Client::connect(address).await.unwrap());
    let endless = vault.watch().metadata("token", "").await.unwrap();
    let mut drain = Box::pin(server.drain(Duration::from_secs(60)));
    assert!(tokio::time::timeout(Duration::from_millis(100), &mut drain).await.is_err());
    let (status, text) = check(address, "-W 30");
    assert!(status == 3 && text.contains("draining"), "{status}: {text}");
    drop(endless);
    drain.await.unwrap();
    assert_eq!(check(address, "-W 30").0, 1);
}
