//! A feed of prices, with a quick subscriber and one that reads a hundredth of its rate.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use amcell::publish::Topic;
use amcell::{Endpoint, Waiting};

use crate::Result;
use crate::api::{PRICE, Price, SUBSCRIBE};

const STOCKS: u64 = 10;
const TICK: Duration = Duration::from_millis(1);

/// What a subscriber has read.
#[derive(Default)]
pub struct Reading {
    pub prices: u64,
    /// How many prices had been published after each that it read, in all.
    pub lag: u64,
    last: [u64; STOCKS as usize],
}

/// Publishes until `is_over`, and checks that each subscriber has the last price of every stock.
pub fn run(is_over: &AtomicBool) -> Result<[Reading; 2]> {
    let mut builder = Endpoint::builder();
    let prices = Topic::install(&mut builder, PRICE, 1 << 20);
    builder.waiting(Waiting::Sleep).on_request(SUBSCRIBE, move |mut request, ()| {
        let peer = request.peer();
        prices.subscribe(&mut request, peer).expect("its request is running");
    });
    let mut feed = builder.bind("127.0.0.1:0")?;
    let address = feed.local_addr();
    let published = Arc::new(AtomicU64::new(0));
    let readers = [Duration::ZERO, 100 * TICK].map(|pause| {
        let published = Arc::clone(&published);
        std::thread::spawn(move || subscribe(address, pause, published))
    });
    let wait = feed.wait().timeout(Duration::from_secs(30));
    wait.until(|context| prices.subscribers(context).is_ok_and(|all| all.count() == 2))?;

    let mut last = [0; STOCKS as usize];
    while !is_over.load(SeqCst) {
        let number = published.fetch_add(1, SeqCst);
        let stock = number % STOCKS;
        prices.publish_newest(&mut feed, stock, Price { stock, number })?;
        last[stock as usize] = number;
        feed.poll_for(TICK)?;
    }
    feed.close_all()?;
    let [quick, slow] = readers.map(|reader| reader.join().expect("it does not panic"));
    let readings = [quick?, slow?];
    if readings.iter().any(|reading| reading.last != last) {
        return Err("a subscriber lacks a last price".into());
    }
    Ok(readings)
}

fn subscribe(feed: SocketAddr, pause: Duration, published: Arc<AtomicU64>) -> Result<Reading> {
    let mut builder = Endpoint::builder();
    let reading = builder.state(Reading::default());
    builder.on_request_with(PRICE, reading, move |reading, _, price| {
        reading.prices += 1;
        reading.lag += published.load(SeqCst) - 1 - price.number;
        reading.last[price.stock as usize] = price.number;
        std::thread::sleep(pause);
    });
    let mut endpoint = builder.waiting(Waiting::Sleep).bind_any()?;
    let feed = endpoint.connect(feed)?;
    endpoint.request(feed, SUBSCRIBE, ())?;
    endpoint.wait_closed(feed)?;
    Ok(std::mem::take(&mut endpoint[reading]))
}
