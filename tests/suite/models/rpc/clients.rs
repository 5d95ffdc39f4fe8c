//! The clients: a polite and a greedy one of each kind, and a polled one that stalls or is killed.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use amcell::rpc::{self, Error, Rpc, Stream, Ticket, aio};
use amcell::sim::Task;
use amcell::{Endpoint, Outcome, Peer, State};
use fastrand::Rng;
use futures_util::{future, stream};

use super::servers::{asynchronous, polled};
use super::{Check, Fate, HANGING_SERVER, PATIENCE, VALUE_BYTES, Work, World, size};

type Values = rpc::Result<Vec<Vec<u8>>>;

#[derive(Clone, Copy, PartialEq)]
enum Manner {
    /// Makes one call at a time.
    Polite,
    /// Makes many calls at once, on several channels.
    Greedy,
    /// Does so too, and then stops polling for a while, or for good.
    Stalling,
}

fn timeout(rng: &mut Rng) -> Option<Duration> {
    (rng.u8(..5) == 0).then(|| Duration::from_millis(size(rng, 200) as u64))
}

/// A call that has been started.
enum Started {
    Ticket(Ticket<Vec<u8>>),
    Stream(Stream<Vec<u8>>),
    /// Its callback puts the outcome in the client's list.
    Callback,
    Ended(Values),
}

struct Polled {
    world: Arc<World>,
    endpoint: Endpoint,
    rpc: Rpc,
    called_back: State<Vec<(u64, Values)>>,
    rng: Rng,
}

impl Polled {
    /// Returns the call, and how many values it should give.
    fn start(
        &mut self,
        peer: Peer,
        work: &Work,
        timeout: Option<Duration>,
        may_wait: bool,
    ) -> (rpc::Result<Started>, usize) {
        let Self { endpoint, rng, called_back, .. } = self;
        let (lab, id, called_back) =
            (polled::LabClient::new(self.rpc, peer), work.id, *called_back);
        if rng.u8(..4) == 0 {
            let call = timeout.into_iter().fold(lab.items(work.clone()), rpc::StreamCall::timeout);
            let stream = if may_wait { call.start(endpoint) } else { call.post(endpoint) };
            return (stream.map(Started::Stream), work.items);
        }
        let call = if rng.bool() { lab.quick(work.clone()) } else { lab.slow(work.clone()) };
        let call = timeout.into_iter().fold(call, rpc::Call::timeout);
        let started = match rng.u8(if may_wait { 1..4 } else { 0..2 }) {
            0 => call.post(endpoint).map(Started::Ticket),
            1 => {
                let note = move |context: &mut amcell::Context, result: rpc::Result<_>| {
                    context[called_back].push((id, result.map(|value| vec![value])));
                };
                call.then(endpoint, note);
                Ok(Started::Callback)
            }
            2 => call.start(endpoint).map(Started::Ticket),
            _ => Ok(Started::Ended(call.call(endpoint).map(|value| vec![value]))),
        };
        (started, 1)
    }

    fn finish(&mut self, work: &Work, started: rpc::Result<Started>) -> Values {
        let Self { endpoint, called_back, .. } = self;
        match started? {
            Started::Ticket(ticket) => Ok(vec![ticket.wait(endpoint)?]),
            Started::Stream(mut stream) => {
                std::iter::from_fn(|| stream.next(endpoint).transpose()).collect()
            }
            Started::Callback => {
                let place = |list: &[(u64, Values)]| list.iter().position(|(id, _)| *id == work.id);
                endpoint
                    .wait()
                    .keep_returned()
                    .until(|context| place(&context[*called_back]).is_some())?;
                let place = place(&endpoint[*called_back]).unwrap();
                endpoint[*called_back].swap_remove(place).1
            }
            Started::Ended(values) => values,
        }
    }

    fn call_politely(&mut self, peer: Peer) {
        for _ in 0..6 {
            let (work, timeout) = (self.world.work(&mut self.rng), timeout(&mut self.rng));
            let since = self.world.network.elapsed();
            let (started, count) = self.start(peer, &work, timeout, true);
            let values = self.finish(&work, started);
            if timeout.is_none() {
                self.world.on_polite_call(
                    since,
                    values.as_ref().err(),
                    self.world.fate != Fate::Lives,
                );
            }
            self.world.on_outcome(&work, count, values.as_ref().cloned(), false);
            if values.is_err() {
                // A call that has timed out counts at the server until it has ended there.
                _ = self.endpoint.poll_for(Duration::from_secs(1));
            }
        }
    }

    fn call_greedily(&mut self, peer: Peer, manner: Manner) {
        let further =
            (0..self.rng.usize(..3)).filter_map(|_| self.endpoint.open_channel(peer).ok());
        let peers = Vec::from_iter(further.chain([peer]));
        let (mut calls, mut one_way) = (Vec::new(), Vec::new());
        for _ in 0..self.rng.usize(5..30) {
            let (work, peer) =
                (self.world.work(&mut self.rng), peers[self.rng.usize(..peers.len())]);
            if self.rng.u8(..5) == 0 {
                match polled::LabClient::new(self.rpc, peer)
                    .slow(work.clone())
                    .post_one_way(&mut self.endpoint)
                {
                    Ok(()) => one_way.push(work.id),
                    Err(error) => self.world.on_outcome(&work, 0, Err(&error), false),
                }
            } else {
                let timeout = timeout(&mut self.rng);
                calls.push((self.start(peer, &work, timeout, false), work));
            }
        }
        if manner == Manner::Stalling {
            _ = self.endpoint.poll_for(Duration::from_micros(size(&mut self.rng, 20_000) as u64));
            if self.rng.bool() {
                return self.world.network.kill(self.endpoint.local_addr());
            }
            self.world
                .network
                .sleep(Duration::from_millis(size(&mut self.rng, 20_000) as u64))
                .unwrap();
        }
        self.rng.shuffle(&mut calls);
        for ((started, count), work) in calls {
            match started {
                Ok(Started::Ticket(ticket)) if self.rng.u8(..8) == 0 => {
                    ticket.cancel(&mut self.endpoint)
                }
                started => {
                    let values = self.finish(&work, started);
                    self.world.on_outcome(&work, count, values.as_ref().cloned(), false);
                }
            }
        }
        // After a close, a one-way call has run or come back.
        _ = self.endpoint.close_all();
        _ = self.endpoint.poll_for(Duration::from_millis(1));
        for id in one_way {
            if self.world.claims.lock().unwrap()[&id].1 == "nothing" {
                self.world.claim(id, 1..=1, "of no failure of a one-way call");
            }
        }
    }
}

/// The ID of a one-way call that has come back. Its arguments follow its number and the check of their types.
fn id_of(world: &World, bytes: &[u8]) -> Option<u64> {
    let starts_work = |start: &usize| postcard::from_bytes::<Work>(&bytes[*start..]).ok();
    let is_made = |work: &Work| work.id < world.last_id.load(SeqCst) && work.length <= VALUE_BYTES;
    starts_work(&8).filter(is_made).map(|work| work.id)
}

fn run_polled(world: Arc<World>, host: u8, manner: Manner, rng: Rng) {
    let mut builder = Endpoint::builder();
    let (rpc, called_back) = (Rpc::install(&mut builder), builder.state(Vec::new()));
    let told = Arc::clone(&world);
    builder.on_returned(move |_, returned| {
        let Some(id) = id_of(&told, returned.bytes()) else {
            return told
                .findings
                .require(Check::Outcome, false, || format!("{returned:?} is no one-way call"));
        };
        told.claim(id, 0..=u32::from(returned.outcome() != Outcome::NotRun), returned);
    });
    let mut endpoint = world.configure(&mut builder, host).bind_any().unwrap();
    // The server may not be there yet, or be on its way out.
    let connect = |_| {
        endpoint
            .poll_for(Duration::from_millis(2))
            .and_then(|()| endpoint.connect(world.address()))
            .ok()
    };
    let peer = (0..20).find_map(connect);
    let mut client = Polled { world: Arc::clone(&world), endpoint, rpc, called_back, rng };
    match (peer, manner) {
        (Some(peer), Manner::Polite) => client.call_politely(peer),
        (Some(peer), _) => client.call_greedily(peer, manner),
        (None, _) => assert_ne!(world.fate, Fate::Lives),
    }
    drop(client);
    world.busy_clients.fetch_sub(1, SeqCst);
}

async fn call_async(
    world: &World,
    lab: &asynchronous::LabClient,
    has_uploads: bool,
    manner: Manner,
    mut rng: Rng,
) {
    let (mut work, timeout, is_repeated) =
        (world.work(&mut rng), timeout(&mut rng), rng.u8(..3) == 0);
    macro_rules! prepared {
        ($call:expr) => {{
            let call = timeout.into_iter().fold($call, aio::Call::timeout);
            if is_repeated { call.idempotent() } else { call }
        }};
    }
    if is_repeated {
        world.claim(work.id, 0..=u32::MAX, "nothing");
    }
    let (since, kind) = (world.network.elapsed(), rng.u8(..if has_uploads { 4 } else { 3 }));
    if kind == 3 {
        work.length /= work.items + 1;
    }
    let call = async {
        match kind {
            0 => Ok(vec![prepared!(lab.quick(work.clone())).await?]),
            1 => Ok(vec![prepared!(lab.slow(work.clone())).await?]),
            2 => {
                let (mut items, mut all) = (prepared!(lab.items(work.clone())).await?, Vec::new());
                while let Some(item) = items.next().await {
                    all.push(item?);
                }
                Ok(all)
            }
            _ => {
                let items = Vec::from_iter((0..work.items).map(|index| work.item(index)));
                prepared!(lab.upload(work.clone(), stream::iter(items))).await
            }
        }
    };
    // A greedy client drops some of its calls at any point.
    let is_dropped = manner == Manner::Greedy && rng.u8(..6) == 0;
    let kept_for =
        if is_dropped { Duration::from_millis(size(&mut rng, 50) as u64) } else { 10 * PATIENCE };
    let Ok(values) = tokio::time::timeout(kept_for, call).await else { return };
    let values: Result<_, Error> = values;
    // Only a call that can be repeated is taken from a server that hangs, and only before its stream.
    let may_be_held = world.has_hanging_server && !(is_repeated && kind < 2);
    if manner == Manner::Polite && timeout.is_none() && !may_be_held {
        // It follows a server that drains to its successor, and repeats what a killed one may have run.
        let may_fail = world.fate == Fate::IsKilled && !(is_repeated && kind < 2);
        world.on_polite_call(since, values.as_ref().err(), may_fail);
    }
    world.on_outcome(
        &work,
        if kind < 2 { 1 } else { work.items },
        values.as_ref().cloned(),
        is_repeated,
    );
}

async fn run_async(world: Arc<World>, host: u8, has_uploads: bool, manner: Manner, mut rng: Rng) {
    let mut client = aio::Client::builder().retry_for(PATIENCE).spin(Duration::ZERO);
    if world.has_hanging_server {
        client = client.address(HANGING_SERVER);
    }
    if rng.bool() {
        client = client.balance();
    }
    let client = client.address(world.address());
    let client = client.configure(|builder| world.configure(builder, host));
    let lab = asynchronous::LabClient::new(client.start_connect().unwrap());
    let count = if manner == Manner::Polite { 6 } else { rng.usize(5..20) };
    let calls = (0..count).map(|_| call_async(&world, &lab, has_uploads, manner, rng.fork()));
    if manner == Manner::Polite {
        for call in calls {
            call.await;
        }
    } else {
        future::join_all(calls).await;
    }
    world.busy_clients.fetch_sub(1, SeqCst);
}

pub fn start(world: &Arc<World>, has_uploads: bool, rng: &mut Rng) -> Vec<Task<()>> {
    for (host, manner) in [(2, Manner::Polite), (3, Manner::Greedy)] {
        tokio::spawn(run_async(Arc::clone(world), host, has_uploads, manner, rng.fork()));
    }
    let start = |(host, manner)| {
        let (own, rng) = (Arc::clone(world), rng.fork());
        world.network.spawn(move || run_polled(own, host, manner, rng))
    };
    [(4, Manner::Polite), (5, Manner::Greedy), (6, Manner::Stalling)].map(start).into()
}
