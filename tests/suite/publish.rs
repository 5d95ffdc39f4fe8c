//! Publishing to subscribers that are quick, slow, hung or dead.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use amcell::publish::Topic;
use amcell::sim::Faults;
use amcell::{Builder, Cause, Endpoint, Error, Event, RequestId, State};

use crate::rig::{Log, NOTE, PATIENCE, Rig, Server, idle, logging, millis, seeds};

/// A key, and the number of the message.
const PRICE: RequestId<[u64; 2]> = RequestId::named("price");

/// What a subscriber has read: each message, and how many had been published by then.
type Read = Vec<([u64; 2], u64)>;

struct Feed {
    rig: Rig,
    endpoint: Endpoint,
    topic: Topic<[u64; 2]>,
    log: State<Log>,
    published: Arc<AtomicU64>,
}

struct Reader {
    server: Server,
    read: State<Read>,
    log: State<Log>,
}

impl Reader {
    fn stop(self) -> (Read, Vec<Cause>) {
        let mut endpoint = self.server.stop();
        _ = endpoint.poll_for(millis(100));
        (std::mem::take(&mut endpoint[self.read]), endpoint[self.log].causes())
    }
}

impl Feed {
    fn new(rig: Rig, max_behind_bytes: usize) -> Self {
        let (mut builder, log) = logging();
        let topic = Topic::install(&mut builder, PRICE, max_behind_bytes);
        Self { endpoint: rig.bind(builder), rig, topic, log, published: Arc::default() }
    }

    fn subscribe(&mut self, builder: Builder) -> Server {
        let server = self.rig.serve(self.rig.bind(builder));
        let peer = self.endpoint.connect(server.address).unwrap();
        self.topic.subscribe(&mut self.endpoint, peer).unwrap();
        server
    }

    /// Adds a subscriber whose handler takes `time`.
    fn reader(&mut self, time: Duration) -> Reader {
        let (mut builder, log) = logging();
        let (read, network) = (builder.state(Read::new()), Arc::clone(self.rig.network()));
        let published = Arc::clone(&self.published);
        builder.on_request_with(PRICE, read, move |read, _, price| {
            read.push((price, published.load(SeqCst)));
            if !time.is_zero() {
                _ = network.sleep(time);
            }
        });
        Reader { server: self.subscribe(builder), read, log }
    }

    /// Publishes `count` messages, one in each `interval`. With `keys`, they take turns among so many.
    fn publish(&mut self, count: u64, keys: Option<u64>, interval: Duration) {
        for _ in 0..count {
            let number = self.published.fetch_add(1, SeqCst);
            match keys.map(|keys| number % keys) {
                Some(key) => self.topic.publish_newest(&mut self.endpoint, key, [key, number]),
                None => self.topic.publish(&mut self.endpoint, [0, number]),
            }
            .unwrap();
            idle(&mut self.endpoint, interval);
        }
    }

    fn behind_bytes(&self) -> Vec<usize> {
        self.topic.subscribers(&self.endpoint).unwrap().map(|(_, bytes)| bytes).collect()
    }
}

fn numbers(read: &Read) -> Vec<u64> {
    read.iter().map(|([_, number], _)| *number).collect()
}

const TICK: Duration = Duration::from_micros(100);

#[test]
fn each_subscriber_gets_every_message_or_is_disconnected_and_delays_no_other() {
    let mut feed = Feed::new(Rig::perfect(), 40_000);
    let [quick, slow, dead] =
        [Duration::ZERO, 100 * TICK, Duration::ZERO].map(|it| feed.reader(it));
    feed.rig.network().kill(dead.server.address);
    for _ in 0..10 {
        feed.publish(1000, None, TICK);
        assert!(feed.behind_bytes().iter().all(|&bytes| bytes <= 40_040));
    }
    assert_eq!((feed.behind_bytes(), feed.endpoint[feed.log].causes().len()), (vec![0], 2));
    let (read, causes) = quick.stop();
    assert!(numbers(&read).into_iter().eq(0..10_000) && causes.is_empty());
    assert!(read.iter().all(|([_, number], published)| published - number <= 2));
    idle(&mut feed.endpoint, PATIENCE);
    let (read, causes) = slow.stop();
    assert!(numbers(&read).into_iter().eq(0..read.len() as u64) && read.len() < 10_000);
    assert_eq!(causes, [Cause::TooSlow]);
}

#[test]
fn a_slow_subscriber_reads_fresh_values_and_a_quick_one_reads_all() {
    for (latency, reading) in [(0, 10), (0, 1), (20, 10)] {
        let mut feed = Feed::new(
            Rig::simulated(1, Faults::none().latency(millis(latency) + TICK / 2)),
            1 << 20,
        );
        let [quick, slow] = [Duration::ZERO, millis(reading)].map(|time| feed.reader(time));
        feed.publish(20_000, Some(5), TICK);
        assert!(feed.behind_bytes().iter().all(|&bytes| bytes <= 5 * 40));
        feed.endpoint.close_all().unwrap();
        let (quick, slow) = (quick.stop().0, slow.stop().0);
        let late = numbers(&quick).into_iter().filter(|&number| number >= 10_000);
        assert!(late.eq(10_000..20_000), "{latency} {reading}: {}", quick.len());
        // An age counts messages, of which each millisecond has ten. The path itself adds to it.
        let oldest = slow.iter().map(|([_, number], published)| published - number).max().unwrap();
        assert!(oldest <= 10 * (5 * reading + 3 * latency), "{latency} {reading}: {oldest}");
        assert!(slow.len() as u64 > 1500 / reading, "{latency} {reading}: {}", slow.len());
    }
}

#[test]
fn the_last_value_of_each_key_arrives_however_the_feed_ends() {
    for seed in seeds(0..40) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut feed = Feed::new(Rig::simulated(seed, Faults::hostile()), 1 << 20);
        let (reader, keys) = (feed.reader(TICK * rng.u32(..20)), rng.u64(1..50));
        let mut plain = Vec::new();
        for _ in 0..20 {
            let (count, has_keys) = (rng.u64(..60), rng.u8(..4) > 0);
            let first = feed.published.load(SeqCst);
            plain.extend((first..first + count).filter(|_| !has_keys));
            feed.publish(count, has_keys.then_some(keys), TICK * rng.u32(..2));
        }
        feed.publish(keys, Some(keys), Duration::ZERO);
        let Feed { rig, mut endpoint, topic, published, .. } = feed;
        let peer = endpoint.peers().next().unwrap();
        match seed % 5 {
            0 => endpoint.close(peer).unwrap(),
            1 => endpoint.start_close(peer),
            2 => topic.unsubscribe(&mut endpoint, peer).unwrap(),
            3 => idle(&mut endpoint, PATIENCE),
            _ => {}
        }
        drop(endpoint);
        rig.network().sleep(PATIENCE).unwrap();
        let (read, end) = (reader.stop().0, published.load(SeqCst));
        for last in end - keys..end {
            let of_key = read
                .iter()
                .filter(|([key, number], _)| *key == last % keys && !plain.contains(number));
            let of_key = Vec::from_iter(of_key.map(|([_, number], _)| *number));
            assert!(of_key.is_sorted() && of_key.last() == Some(&last), "seed {seed}: {of_key:?}");
        }
        assert!(numbers(&read).iter().filter(|it| plain.contains(it)).eq(&plain), "seed {seed}");
    }
}

#[test]
fn ever_new_keys_cannot_pile_up_for_a_subscriber_that_hangs() {
    let mut feed = Feed::new(Rig::perfect(), 4000);
    let _hung = feed.reader(PATIENCE);
    feed.publish(90, Some(u64::MAX), TICK);
    assert_eq!(feed.behind_bytes().len(), 1);
    feed.publish(20, Some(u64::MAX), TICK);
    assert!(feed.behind_bytes().is_empty() && feed.endpoint.peers().next().is_none());
}

#[test]
fn a_subscriber_that_cannot_take_a_message_is_disconnected_and_fails_no_poll() {
    const NEWS: RequestId<[u8]> = RequestId::named("news");
    let (rig, (mut builder, log)) = (Rig::perfect(), logging());
    let news = Topic::install(&mut builder, NEWS, 1 << 20);
    let mut feed = rig.bind(builder);
    let [whole, _small, _deaf] = [Some(10_000), Some(100), None].map(|limit| {
        let (mut builder, log) = logging();
        if let Some(limit) = limit {
            builder
                .max_message_bytes(limit)
                .on_request_with(NEWS, log, |log, _, it| log.echoes.push(it.into()));
        }
        builder.max_message_bytes(limit.unwrap_or(10_000));
        let server = rig.serve(rig.bind(builder));
        let peer = feed.connect(server.address).unwrap();
        [(); 2].iter().for_each(|()| news.subscribe(&mut feed, peer).unwrap());
        (server, log)
    });
    assert!(matches!(news.publish(&mut feed, &[0; 10_001]), Err(Error::TooLarge { .. })));
    assert_eq!(news.subscribers(&feed).unwrap().count(), 3);
    news.publish(&mut feed, &[7; 5000]).unwrap();
    let is_end = |event: &&Event| matches!(event, Event::Disconnected(..));
    feed.poll_until(|context| context[log].events.iter().filter(is_end).count() == 2).unwrap();
    feed.close_all().unwrap();
    assert_eq!(whole.0.stop()[whole.1].echoes, [[7; 5000]]);
}

#[test]
fn a_failed_message_ends_its_subscriber_though_another_topic_has_the_same_handler() {
    let (rig, (mut builder, log)) = (Rig::perfect(), logging());
    let [_first, second] = [(); 2].map(|()| Topic::install(&mut builder, PRICE, 1 << 20));
    let (_deaf, mut feed, peer) = rig.pair(logging().0, builder);
    second.subscribe(&mut feed, peer).unwrap();
    second.publish(&mut feed, [1, 2]).unwrap();
    idle(&mut feed, millis(100));
    assert_eq!(feed[log].causes(), [Cause::Unhandled]);
}

#[test]
fn a_drop_delivers_the_newest_value_to_a_subscriber_that_is_still_being_connected_to() {
    let feed = Feed::new(Rig::perfect(), 1 << 20);
    let mut builder = logging().0;
    let last = builder.state(0);
    builder.on_request_with(PRICE, last, |last, _, [_, price]| *last = price);
    let reader = feed.rig.serve(feed.rig.bind(builder));
    let Feed { rig, mut endpoint, topic, .. } = feed;
    let peer = endpoint.start_connect(reader.address).unwrap();
    topic.subscribe(&mut endpoint, peer).unwrap();
    for price in 1..=50 {
        topic.publish_newest(&mut endpoint, 7, [7, price]).unwrap();
    }
    drop(endpoint);
    rig.network().sleep(millis(100)).unwrap();
    assert_eq!(reader.stop()[last], 50);
}

#[test]
fn publishing_succeeds_while_the_only_subscriber_is_being_lost() {
    let (rig, (mut builder, _)) = (Rig::perfect(), logging());
    let topic = Topic::install(&mut builder, PRICE, 1 << 20);
    let outcomes = builder.state(Vec::new());
    builder.on_returned_with(outcomes, move |outcomes, context, _| {
        outcomes.push(topic.publish(context, [1, 2]).is_ok());
    });
    let (reader, mut feed, peer) = rig.pair(logging().0, builder);
    topic.subscribe(&mut feed, peer).unwrap();
    rig.network().kill(reader.address);
    feed.post(peer, NOTE, 1).unwrap();
    idle(&mut feed, PATIENCE);
    assert_eq!(feed[outcomes], [true]);
}

#[test]
fn a_subscriber_that_is_cut_off_never_takes_that_for_the_end_of_the_feed() {
    for cause in [Cause::Unhandled, Cause::TooSlow, Cause::GivenUp] {
        let Feed { rig, mut endpoint, topic, .. } = Feed::new(Rig::perfect(), 4000);
        let mut builder = logging().0;
        if cause != Cause::Unhandled {
            builder.on_request(PRICE, |_, _| {}).peer_timeout(None);
        }
        let mut subscriber = rig.bind(builder);
        let peer = endpoint.connect(subscriber.local_addr()).unwrap();
        topic.subscribe(&mut endpoint, peer).unwrap();
        idle(&mut subscriber, millis(10));
        let (feed, address) = (subscriber.peers().next().unwrap(), subscriber.local_addr());
        if cause == Cause::GivenUp {
            rig.network().set_filter(move |from, _, _| from != address);
        }
        for key in 0..if cause == Cause::TooSlow { 1000 } else { 1 } {
            topic.publish_newest(&mut endpoint, key, [key, 0]).unwrap();
        }
        let _feed = rig.serve(endpoint);
        let ended = subscriber.wait_closed(feed);
        assert!(
            matches!(ended, Err(Error::Disconnected { cause: it, .. }) if it == cause),
            "{ended:?}"
        );
    }
}
