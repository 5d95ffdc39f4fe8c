//! The same service, polled and async, and the life of its server.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use amcell::rpc::{self, Responder, Rpc, Sink, aio};
use amcell::sim::Task;
use amcell::{Builder, Endpoint, State};
use fastrand::Rng;
use futures_util::stream;

use super::{
    CLIENTS, Check, Fate, HANGING_SERVER, MESSAGE_BYTES, PATIENCE, REASSEMBLY_BYTES,
    REPLY_BUDGET_BYTES, SERVER, Work, World, size,
};

const GRACE: Duration = Duration::from_secs(2);

pub mod polled {
    amcell::rpc::service! {
        pub trait Lab for LabClient {
            fn quick(work: super::Work) -> Vec<u8>;
            deferred slow(work: super::Work) -> Vec<u8>;
            stream items(work: super::Work) -> Vec<u8>;
        }
    }
}

pub mod asynchronous {
    amcell::rpc::aio::service! {
        pub trait Lab for LabClient {
            async fn quick(work: super::Work) -> Vec<u8>;
            async fn slow(work: super::Work) -> Vec<u8>;
            stream items(work: super::Work) -> Vec<u8>;
            async fn upload(work: super::Work, stream items: Vec<u8>) -> Vec<Vec<u8>>;
        }
    }
}

/// The slow calls, and when each is to be answered.
type Due = Vec<(Instant, Responder<Vec<u8>>, Vec<u8>)>;

struct Polled(Arc<World>, State<Due>);

impl polled::Lab for Polled {
    fn quick(&mut self, _: &mut rpc::Caller, mut work: Work) -> Vec<u8> {
        self.0.on_run(&mut work);
        work.item(0)
    }

    fn slow(&mut self, caller: &mut rpc::Caller, mut work: Work, responder: Responder<Vec<u8>>) {
        self.0.on_run(&mut work);
        if self.0.sabotage == Some(Check::Leak) && caller.time_left().is_some() {
            return std::mem::forget(responder);
        }
        let extra =
            if self.0.sabotage == Some(Check::Progress) { PATIENCE } else { Duration::ZERO };
        let due_at = caller.now() + work.delay + extra;
        caller.wake_at(due_at);
        caller[self.1].push((due_at, responder, work.item(0)));
    }

    fn items(&mut self, _: &mut rpc::Caller, mut work: Work, sink: Sink<Vec<u8>>) {
        self.0.on_run(&mut work);
        sink.feed((0..work.items).map(move |index| work.item(index)));
    }
}

impl asynchronous::Lab for Arc<World> {
    async fn quick(&self, _: aio::Caller, mut work: Work) -> Vec<u8> {
        self.on_run(&mut work);
        work.item(0)
    }

    async fn slow(&self, _: aio::Caller, mut work: Work) -> Vec<u8> {
        self.on_run(&mut work);
        tokio::time::sleep(work.delay).await;
        work.item(0)
    }

    async fn items(&self, _: aio::Caller, mut work: Work) -> impl aio::Stream<Item = Vec<u8>> {
        self.on_run(&mut work);
        stream::iter((0..work.items).map(move |index| work.item(index)))
    }

    async fn upload(
        &self,
        _: aio::Caller,
        mut work: Work,
        mut items: aio::Incoming<Vec<u8>>,
    ) -> Vec<Vec<u8>> {
        self.on_run(&mut work);
        tokio::time::sleep(work.delay).await;
        let mut all = Vec::new();
        while let Some(item) = items.next().await {
            // A result of an upload that has broken must never reach the caller.
            all.push(item.unwrap_or_default());
        }
        all
    }
}

impl World {
    fn configure_server<'a>(self: &Arc<Self>, builder: &'a mut Builder) -> &'a mut Builder {
        let (rpc, mut world) = (Rpc::install(builder), Some(Arc::clone(self)));
        builder.on_event(move |context, _| {
            if let Some(world) = world.take() {
                world.gauges.lock().unwrap().push(Box::new(rpc.gauge(context)));
            }
        });
        self.configure(builder, 1)
    }

    /// After its grace, a drain waits only for answers that are still crossing.
    fn on_drained(&self, since: Duration) {
        let took = self.network.elapsed() - since;
        self.findings
            .require(Check::Progress, took < 3 * GRACE, || format!("a drain took {took:?}"));
    }

    fn pending_limit(&self) -> usize {
        if self.sabotage == Some(Check::Limit) { usize::MAX } else { self.max_pending }
    }
}

fn bind_polled(world: &Arc<World>, address: &str) -> rpc::Result<(Endpoint, Rpc)> {
    let mut builder = Endpoint::builder();
    let (rpc, due) = (Rpc::install(&mut builder), builder.state(Due::new()));
    polled::Lab::serve(Polled(Arc::clone(world), due), &mut builder);
    builder.on_wake_with(due, |due, context| {
        for (_, responder, result) in due.extract_if(.., |call| call.0 <= context.now()) {
            responder.respond(result);
        }
        due.iter().for_each(|call| context.wake_at(call.0));
    });
    let mut endpoint = world.configure_server(&mut builder).bind(address)?;
    rpc.set_max_pending(&mut endpoint, world.pending_limit())?;
    rpc.set_max_pending_bytes(&mut endpoint, world.max_pending_bytes)?;
    Ok((endpoint, rpc))
}

/// Starts a server that soon stops polling, for longer than a polite call may take.
pub fn start_hanging(world: &Arc<World>, mut rng: Rng) -> Task<()> {
    let own = Arc::clone(world);
    world.other_servers.fetch_add(1, SeqCst);
    world.network.spawn(move || {
        let (mut endpoint, _) = bind_polled(&own, HANGING_SERVER).unwrap();
        endpoint.poll_for(Duration::from_millis(size(&mut rng, 100) as u64)).unwrap();
        own.network.sleep(PATIENCE * 5 / 4).unwrap();
        while !own.is_over.load(SeqCst) {
            endpoint.poll_for(Duration::from_millis(100)).unwrap();
        }
        own.network.kill(endpoint.local_addr());
        own.other_servers.fetch_sub(1, SeqCst);
    })
}

/// Serves until the run is over, or until `ends_at`, when the server meets its fate.
fn serve_polled(world: &Arc<World>, ends_at: Duration) -> rpc::Result<()> {
    let (mut endpoint, rpc) = bind_polled(world, SERVER)?;
    while !world.is_over.load(SeqCst) && world.network.elapsed() < ends_at {
        // It looks at the accounts after every poll that has had work.
        let mut polls = 0..;
        let wait = endpoint.wait().keep_returned().timeout(Duration::from_millis(100));
        _ = wait.until(|_| polls.next() > Some(1));
        let [partial, replies] = endpoint.accounted_bytes();
        world.accounted.store(partial + replies, SeqCst);
        // One request and one reply can always finish, and each of 3 channels a client can hold a window.
        let most_partial = REASSEMBLY_BYTES + 2 * MESSAGE_BYTES + 3 * CLIENTS * 256 * 40;
        let most_replies = CLIENTS * (REPLY_BUDGET_BYTES / 4 + MESSAGE_BYTES + 256 * 40);
        let is_within = partial <= most_partial && replies <= most_replies;
        world.findings.require(Check::Limit, is_within, || {
            format!("{partial} partial, {replies} in replies")
        });
    }
    world.accounted.store(0, SeqCst);
    if world.fate == Fate::Drains && !world.is_over.load(SeqCst) {
        let since = world.network.elapsed();
        _ = rpc.drain(&mut endpoint, GRACE);
        world.on_drained(since);
    } else {
        world.network.kill(world.address());
    }
    Ok(())
}

async fn serve_async(world: &Arc<World>, ends_at: Duration) -> rpc::Result<()> {
    let configured = Arc::clone(world);
    let server = aio::Server::builder()
        .serve(asynchronous::Lab::into_service(Arc::clone(world)))
        .configure(move |builder| configured.configure_server(builder))
        .max_running(8)
        .max_pending(world.pending_limit())
        .max_pending_bytes(world.max_pending_bytes)
        .spin(Duration::ZERO);
    let server = server.bind(world.address()).await?;
    while !world.is_over.load(SeqCst) && world.network.elapsed() < ends_at {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    if world.fate == Fate::Drains && !world.is_over.load(SeqCst) {
        let since = world.network.elapsed();
        _ = server.drain(GRACE).await;
        world.on_drained(since);
    } else {
        world.network.kill(world.address());
    }
    Ok(())
}

/// Starts the server, which has a successor if it ends early. The flag says when the last has ended.
pub fn start(
    world: &Arc<World>,
    is_async: bool,
    mut rng: Rng,
) -> (Option<Task<()>>, Arc<AtomicBool>) {
    let mut lives = vec![Duration::MAX];
    if world.fate != Fate::Lives {
        lives.insert(0, Duration::from_millis(size(&mut rng, 400) as u64));
    }
    let (own, has_ended) = (Arc::clone(world), Arc::new(AtomicBool::new(false)));
    let flag = Arc::clone(&has_ended);
    if is_async {
        tokio::spawn(async move {
            for ends_at in lives {
                serve_async(&own, ends_at).await.unwrap();
            }
            flag.store(true, SeqCst);
        });
        return (None, has_ended);
    }
    let task = world.network.spawn(move || {
        lives.into_iter().for_each(|ends_at| serve_polled(&own, ends_at).unwrap());
        flag.store(true, SeqCst);
    });
    (Some(task), has_ended)
}
