//! Choosing among servers: spreading calls, following a name, and leaving a server that hangs.

use std::sync::Mutex;

use amcell::Builder;
use amcell::rpc::aio::{ClientBuilder, ClientState};
use amcell::rpc::{CallInfo, Error, Refusal};
use amcell::sim::{Faults, Network};
use tokio::task::JoinSet;

use super::*;

aio::service! {
    trait Teller for TellerClient {
        /// The server's number.
        idempotent async fn tell() -> usize;
        async fn tell_once() -> usize;
    }
}

struct Desk {
    number: usize,
    time: Duration,
}

impl Teller for Desk {
    async fn tell(&self, _: Caller) -> usize {
        if !self.time.is_zero() {
            tokio::time::sleep(self.time).await;
        }
        self.number
    }

    async fn tell_once(&self, caller: Caller) -> usize {
        self.tell(caller).await
    }
}

fn desk(number: usize, time: Duration) -> ServerBuilder {
    Server::builder().serve(Desk { number, time }.into_service())
}

async fn open(builder: ServerBuilder) -> Server {
    builder.bind("127.0.0.1:0").await.unwrap()
}

fn named(addresses: Vec<SocketAddr>) -> ClientBuilder {
    Client::builder().resolver(move || Ok(addresses.clone())).connect_timeout(PATIENCE)
}

async fn until_connected_to(client: &Client, mut addresses: Vec<SocketAddr>) {
    addresses.sort();
    let (mut state, expected) = (client.state(), ClientState::Connected(addresses));
    let waited =
        tokio::time::timeout(PATIENCE / 3, state.wait_for(|state| *state == expected)).await;
    assert!(waited.is_ok(), "{client:?}, and not {expected:?}");
}

/// The percentages of the calls of 60 clients that servers get which take these times.
async fn shares(network: &Arc<Network>, times: [u64; 3]) -> [usize; 3] {
    fn on(network: &Arc<Network>) -> impl Fn(&mut Builder) -> &mut Builder + use<> {
        let network = Arc::clone(network);
        move |builder| {
            builder
                .simulate(Arc::clone(&network), [127, 0, 0, 1].into())
                .close_timeout(Duration::ZERO)
        }
    }
    let mut servers = Vec::new();
    for (number, time) in times.into_iter().enumerate() {
        servers.push(
            open(desk(number, millis(time)).spin(Duration::ZERO).configure(on(network))).await,
        );
    }
    let addresses = Vec::from_iter(servers.iter().map(Server::local_addr));
    let (mut tasks, mut clients) = (JoinSet::new(), Vec::new());
    for _ in 0..60 {
        let client = named(addresses.clone()).balance().spin(Duration::ZERO).configure(on(network));
        clients.push(client.connect().await.unwrap());
        until_connected_to(&clients[clients.len() - 1], addresses.clone()).await;
    }
    for teller in clients.into_iter().map(TellerClient::new) {
        tasks.spawn(async move {
            let mut told = Vec::new();
            for _ in 0..50 {
                told.push(teller.tell_once().await.unwrap());
            }
            told
        });
    }
    let told = tasks.join_all().await.concat();
    [0, 1, 2].map(|number| 100 * told.iter().filter(|&&it| it == number).count() / told.len())
}

// Time is simulated, as a busy machine would slow all three servers alike.
#[tokio::test(start_paused = true)]
async fn equal_servers_get_equal_shares_and_a_slow_one_gets_few() {
    let network = Arc::new(Network::new(1, Faults::none()));
    let both = async { (shares(&network, [10; 3]).await, shares(&network, [20, 200, 20]).await) };
    let tick = async {
        while network.elapsed() < PATIENCE {
            network.sleep(millis(1)).unwrap();
            tokio::time::sleep(millis(1)).await;
        }
    };
    let (equal, unequal) = tokio::select! {
        shares = both => shares,
        () = tick => panic!("a call hangs"),
    };
    println!("shares: {equal:?} and {unequal:?}");
    assert!(equal.iter().all(|share| (25..=42).contains(share)), "{equal:?}");
    assert!((1..15).contains(&unequal[1]), "{unequal:?}");
}

#[tokio::test]
async fn a_client_that_does_not_balance_stays_with_the_first_server() {
    let servers = [open(desk(0, Duration::ZERO)).await, open(desk(1, Duration::ZERO)).await];
    for first in [0, 1] {
        let [one, other] = [first, 1 - first].map(|number| servers[number].local_addr());
        // The first takes a look-up, and the second does not.
        let teller = TellerClient::new(named(vec![one]).address(other).connect().await.unwrap());
        for _ in 0..50 {
            assert_eq!(teller.tell().await.unwrap(), first);
        }
    }
}

#[tokio::test]
async fn a_client_follows_its_name_and_lets_the_calls_at_an_unlisted_server_finish() {
    for balances in [false, true] {
        let ((old, probe, _), (new, _, _)) = (start(|it| it).await, start(|it| it).await);
        let listed = Arc::new(Mutex::new(vec![old.local_addr()]));
        let name = Arc::clone(&listed);
        let client = Client::builder().resolver(move || Ok(name.lock().unwrap().clone()));
        let client = if balances { client.balance() } else { client };
        let client = client.resolve_every(millis(20)).connect().await.unwrap();
        let lab = LabClient::new(client.clone());
        let slow = tokio::spawn(lab.wait());
        probe.until_running(1).await;

        // A name that has lost all its addresses takes no server away.
        listed.lock().unwrap().clear();
        tokio::time::sleep(millis(100)).await;
        assert_eq!(client.peer_addr(), Some(old.local_addr()));
        listed.lock().unwrap().push(new.local_addr());
        until_connected_to(&client, vec![new.local_addr()]).await;
        lab.echo(Vec::new()).await.unwrap();
        assert_eq!((probe.started.load(SeqCst), client.peers().await.len()), (1, 2));
        probe.gate.add_permits(1);
        slow.await.unwrap().unwrap();
        until_async(async || client.peers().await.len() == 1).await;
    }
}

#[tokio::test]
async fn a_call_that_one_server_is_too_busy_for_goes_to_another() {
    let refusing = |kind| move |call: &mut CallInfo| Err(call.refuse(kind, "no"));
    let quick = |number| desk(number, Duration::ZERO);
    let (overloaded, full) = (
        open(quick(0).intercept(refusing(Refusal::Overloaded))).await,
        open(quick(1).max_pending(0)).await,
    );
    let (free, strict) =
        (open(quick(2)).await, open(quick(3).intercept(refusing(Refusal::Forbidden))).await);
    let connect = async |servers: &[&Server]| {
        let addresses = Vec::from_iter(servers.iter().map(|it| it.local_addr()));
        let client = named(addresses.clone()).balance().connect().await.unwrap();
        until_connected_to(&client, addresses).await;
        TellerClient::new(client)
    };
    let teller = connect(&[&overloaded, &full, &free]).await;
    for _ in 0..100 {
        assert_eq!(teller.tell_once().await.unwrap(), 2);
    }
    let alone = connect(&[&overloaded]).await.tell_once().await;
    assert!(matches!(alone, Err(Error::Refused { kind: Refusal::Overloaded, .. })), "{alone:?}");
    // Any other refusal is final.
    let teller = connect(&[&strict, &free]).await;
    until_async(async || {
        matches!(teller.tell().await, Err(Error::Refused { kind: Refusal::Forbidden, .. }))
    })
    .await;
}

#[tokio::test]
async fn every_address_of_a_name_gets_its_turn() {
    let (draining, probe, lab) = start(|it| it).await;
    let (_call, draining_at) = (tokio::spawn(lab.wait()), draining.local_addr());
    probe.until_running(1).await;
    let _drain = tokio::spawn(draining.drain(PATIENCE));
    let full = open(desk(1, Duration::ZERO).configure(|it| it.max_peers(1))).await;
    let _taken = Client::connect(full.local_addr()).await.unwrap();
    let silent = [(); 12].map(|()| std::net::UdpSocket::bind("127.0.0.1:0").unwrap());
    let good = open(desk(2, Duration::ZERO)).await;
    let mut addresses = vec![draining_at, full.local_addr()];
    addresses.extend(silent.iter().map(|it| it.local_addr().unwrap()).chain([good.local_addr()]));
    let client = tokio::time::timeout(PATIENCE / 3, named(addresses).connect()).await.unwrap();
    assert_eq!(TellerClient::new(client.unwrap()).tell().await.unwrap(), 2);
}

#[tokio::test]
async fn a_slow_look_up_connects_late_and_holds_up_no_other_name() {
    let server = open(desk(0, Duration::ZERO)).await;
    let address = server.local_addr();
    let slow = move || {
        std::thread::sleep(millis(1500));
        Ok(vec![address])
    };
    let client = Client::builder().resolver(slow).connect_timeout(millis(1000));
    assert_eq!(client.connect().await.unwrap().peer_addr(), Some(address));

    let (_release, released) = std::sync::mpsc::channel::<()>();
    let released = Mutex::new(released);
    let stuck =
        move || released.lock().unwrap().recv().map(|()| Vec::new()).map_err(std::io::Error::other);
    let client = Client::builder().resolver(stuck).address(address).connect_timeout(millis(1000));
    assert_eq!(client.connect().await.unwrap().peer_addr(), Some(address));
}

#[tokio::test]
async fn a_client_leaves_a_server_that_hangs_and_takes_its_idempotent_calls_along() {
    for balances in [false, true] {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        let first = runtime.spawn(open(desk(0, Duration::ZERO))).await.unwrap();
        let second = open(desk(1, Duration::ZERO)).await;
        let [at_first, at_second] = [first.local_addr(), second.local_addr()];
        let client = Client::builder().address(at_first).address(at_second).timeout(PATIENCE / 3);
        let client = if balances { client.balance() } else { client }.connect().await.unwrap();
        until_connected_to(&client, [at_first, at_second][..1 + usize::from(balances)].into())
            .await;

        let ((release, released), (hold, held)) =
            (std::sync::mpsc::channel::<()>(), tokio::sync::oneshot::channel());
        runtime.spawn(async move { hold.send(()).is_ok() && released.recv().is_ok() });
        held.await.unwrap();
        let teller = TellerClient::new(client.clone());
        let once = [(); 40].map(|()| tokio::spawn(teller.tell_once()));
        for call in [(); 40].map(|()| tokio::spawn(teller.tell())) {
            assert_eq!(call.await.unwrap().unwrap(), 1);
        }
        assert_eq!(*client.state().borrow(), ClientState::Connected(vec![at_second]));
        assert_eq!(teller.tell_once().await.unwrap(), 1);

        // The other calls have waited where they were.
        drop(release);
        let told = futures_util::future::join_all(once).await;
        assert!(Vec::from_iter(told.into_iter().map(|it| it.unwrap().unwrap())).contains(&0));
        if balances {
            until_connected_to(&client, vec![at_first, at_second]).await;
        }
        runtime.shutdown_background();
    }
}

#[tokio::test]
async fn a_client_leaves_a_server_that_polls_and_answers_no_call() {
    let (stuck, good) = (open(desk(0, PATIENCE)).await, open(desk(1, Duration::ZERO)).await);
    let client = Client::builder().address(stuck.local_addr()).address(good.local_addr());
    let teller = TellerClient::new(client.timeout(millis(100)).connect().await.unwrap());
    until_async(async || teller.tell_once().await.is_ok()).await;
}

#[tokio::test]
async fn a_server_at_two_addresses_serves_a_balancing_client_at_both() {
    // The portable calls do not say which address a datagram has come to, so there the two connections are one.
    if !cfg!(target_os = "linux") || std::env::var("AMCELL_UDP").is_ok_and(|it| it == "portable") {
        return;
    }
    let server = desk(0, Duration::ZERO).bind("0.0.0.0:0").await.unwrap();
    let at = |host| SocketAddr::from(([127, 0, 0, host], server.local_addr().port()));
    let client = named(vec![at(1), at(2), server.local_addr()]).balance().connect().await.unwrap();
    let teller = TellerClient::new(client.clone());
    until_connected_to(&client, vec![at(1), at(2)]).await;
    for _ in 0..200 {
        teller.tell_once().await.unwrap();
    }
    assert_eq!(server.peers().await.len(), 2);
}
