//! Publishes 40 bytes over UDP to subscribers that share one other process, and prints a line of JSON.
//! `compare.sh` runs it beside `zeromq.c`, which does the same.
//!
//! `publish WORK SUBSCRIBERS`, where the work is one of these:
//!
//! | work | publishes |
//! |---|---|
//! | `latency` | 600 messages, 5 ms apart |
//! | `rate` | 20 million deliveries' worth, as fast as they are taken |
//! | `newest` | as `latency`, but for 10 keys and twice as long |
//! | `slow` | the same, and one of the subscribers reads a hundredth of them |

use std::os::fd::AsRawFd;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use amcell::publish::Topic;
use amcell::{Builder, Endpoint, RequestId, Waiting};
use hdrhistogram::Histogram;
use serde_json::{Value, json};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const SUBSCRIBE: RequestId<()> = RequestId::named("subscribe");
/// When it was published, its number, and the count of all.
const NEWS: RequestId<[u64; 5]> = RequestId::named("news");
const INTERVAL: Duration = Duration::from_millis(5);
const DELIVERIES: u64 = 20_000_000;
const KEYS: u64 = 10;
/// How many messages `rate` publishes between polls.
const BATCH: u64 = 1024;

#[global_allocator]
static HEAP: &stats_alloc::StatsAlloc<std::alloc::System> = &stats_alloc::INSTRUMENTED_SYSTEM;

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_nanos() as u64)
}

fn builder() -> Builder {
    let mut builder = Endpoint::builder();
    builder.shared_memory(false).waiting(Waiting::Sleep);
    builder
}

fn publish(work: &str, subscribers: usize) -> Result {
    let mut builder = builder();
    let topic = Topic::install(&mut builder, NEWS, 1 << 20);
    builder.on_request(SUBSCRIBE, move |mut request, ()| {
        let peer = request.peer();
        topic.subscribe(&mut request, peer).expect("its request is running");
    });
    let mut endpoint = builder.bind("127.0.0.1:0")?;
    let arguments = [work.into(), subscribers.to_string(), endpoint.local_addr().to_string()];
    let child =
        Command::new(std::env::current_exe()?).args(arguments).stdout(Stdio::piped()).spawn()?;
    let wait = endpoint.wait().timeout(Duration::from_secs(60));
    wait.until(|context| topic.subscribers(context).is_ok_and(|all| all.count() == subscribers))?;

    let count = match work {
        "rate" => DELIVERIES / subscribers as u64,
        "latency" => 600,
        _ => 1200,
    };
    let (mut heap, mut stamp) = (Vec::new(), now());
    for number in 0..count {
        if work == "rate" {
            topic.publish(&mut endpoint, [stamp, number, count, 0, 0])?;
            if number % BATCH == BATCH - 1 {
                endpoint.poll()?;
                endpoint.poll_until(|cx| {
                    topic.subscribers(cx).is_ok_and(|mut all| all.all(|it| it.1 == 0))
                })?;
            }
            continue;
        }
        stamp = now();
        match work {
            "latency" => topic.publish(&mut endpoint, [stamp, number, count, 0, 0])?,
            _ => {
                topic.publish_newest(&mut endpoint, number % KEYS, [stamp, number, count, 0, 0])?
            }
        }
        endpoint.poll_for(INTERVAL.saturating_sub(Duration::from_nanos(now() - stamp)))?;
        if number % (count / 4) == count / 4 - 1 {
            heap.push((HEAP.stats().bytes_allocated - HEAP.stats().bytes_deallocated) >> 10);
        }
    }
    endpoint.close_all()?;
    let mut figures: Value = serde_json::from_slice(&child.wait_with_output()?.stdout)?;
    figures["publisher_heap_kib"] = heap.into();
    println!("{figures}");
    Ok(())
}

/// Returns how many of its own reads old the oldest value was that it read, while the publisher ran.
fn subscribe_slowly(address: &str) -> Result<f64> {
    let (mut builder, reading) = (builder(), 100 * INTERVAL);
    let ages = builder.state(Vec::new());
    builder.on_request_with(NEWS, ages, move |ages, _, [stamp, number, count, ..]| {
        if number + KEYS < count {
            ages.push((now() - stamp) as f64 / reading.as_nanos() as f64);
            std::thread::sleep(reading);
        }
    });
    let mut endpoint = builder.bind("127.0.0.1:0")?;
    let publisher = endpoint.connect(address)?;
    endpoint.request(publisher, SUBSCRIBE, ())?;
    endpoint.wait_closed(publisher)?;
    Ok(endpoint[ages].iter().copied().fold(0.0, f64::max))
}

fn subscribe(work: &str, subscribers: usize, address: String) -> Result {
    let slow = (work == "slow").then(|| address.clone());
    let slow = slow.map(|address| std::thread::spawn(move || subscribe_slowly(&address)));
    let times = Arc::new(Mutex::new(Histogram::<u64>::new(3)?));
    let (mut poll, mut endpoints) = (mio::Poll::new()?, Vec::new());
    let (is_timed, has_all) = (work != "rate", matches!(work, "rate" | "latency"));
    for index in 0..subscribers - usize::from(slow.is_some()) {
        let (mut builder, times) = (builder(), Arc::clone(&times));
        let next = builder.state(0);
        builder.on_request_with(NEWS, next, move |next, _, [stamp, number, count, ..]| {
            if has_all && number != std::mem::replace(next, number + 1) {
                std::process::abort();
            } else if is_timed || number + 1 == count {
                times.lock().unwrap().record(now() - stamp).unwrap();
            }
        });
        let mut endpoint = builder.bind("127.0.0.1:0")?;
        let publisher = endpoint.connect(&address)?;
        endpoint.request(publisher, SUBSCRIBE, ())?;
        let descriptor = endpoint.descriptor()?;
        let source = &mut mio::unix::SourceFd(&descriptor.as_raw_fd());
        poll.registry().register(source, mio::Token(index), mio::Interest::READABLE)?;
        endpoints.push((endpoint, descriptor, 0));
    }
    // Each endpoint is polled when its descriptor is readable, or at the time that it has asked for.
    let mut events = mio::Events::with_capacity(subscribers);
    while endpoints.iter().any(|(endpoint, ..)| endpoint.peers().next().is_some()) {
        events.iter().for_each(|event| endpoints[event.token().0].2 = 0);
        let started = now();
        for (endpoint, ..) in endpoints.iter_mut().filter(|it| it.2 <= started) {
            endpoint.poll()?;
        }
        for (endpoint, _, due_at) in endpoints.iter_mut().filter(|it| it.2 <= started) {
            let pause = endpoint.prepare_to_sleep()?.unwrap_or(Duration::from_secs(1));
            *due_at = now() + pause.as_nanos() as u64;
        }
        let due_at = endpoints.iter().map(|it| it.2).min().unwrap_or(0);
        poll.poll(&mut events, Some(Duration::from_nanos(due_at.saturating_sub(now()))))?;
    }
    let slow_age = slow.map(|slow| slow.join().expect("it does not panic")).transpose()?;
    let times = times.lock().unwrap();
    let [p50, p99] = [0.5, 0.99].map(|share| times.value_at_quantile(share) as f64 / 1e3);
    let figures = match is_timed {
        true => json!({"p50_us": p50, "p99_us": p99, "slow_age_in_reads": slow_age}),
        false => json!({"million_a_second": DELIVERIES as f64 * 1e3 / times.max() as f64}),
    };
    println!("{figures}");
    Ok(())
}

fn main() -> Result {
    match &Vec::from_iter(std::env::args().skip(1).filter(|it| it != "--bench"))[..] {
        [] => publish("latency", 10),
        [work, subscribers] => publish(work, subscribers.parse()?),
        [work, subscribers, address] => subscribe(work, subscribers.parse()?, address.clone()),
        _ => Err("usage: publish latency|rate|newest|slow SUBSCRIBERS".into()),
    }
}
