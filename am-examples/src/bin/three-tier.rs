//! A client, a shop and a price list. The shop answers later, once the price list has answered
//! it, so its one thread has thousands of orders under way.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use amcell::Endpoint;
use amcell::rpc::{self, Caller, Responder, Rpc, service};

service! {
    trait Prices for PricesClient {
        fn price(item: u32) -> Option<u64>;
    }
}

service! {
    trait Shop for ShopClient {
        deferred quote(item: u32, count: u64) -> Result<u64, String>;
    }
}

const ITEMS: u32 = 10_000;

struct PriceList;

impl Prices for PriceList {
    fn price(&mut self, _: &mut Caller, item: u32) -> Option<u64> {
        (item < ITEMS).then_some(100 + u64::from(item))
    }
}

struct Counter {
    prices: Option<PricesClient>,
}

impl Shop for Counter {
    fn quote(
        &mut self,
        caller: &mut Caller,
        item: u32,
        count: u64,
        responder: Responder<Result<u64, String>>,
    ) {
        let Some(prices) = self.prices else {
            return responder.respond(Err("not open yet".into()));
        };
        // The client's deadline is passed on to the next tier.
        let timeout = caller.time_left().unwrap_or(Duration::from_secs(10));
        prices.price(item).timeout(timeout).then(caller, move |_, price| {
            responder.respond(match price {
                Ok(Some(price)) => Ok(price.saturating_mul(count)),
                Ok(None) => Err(format!("no item {item}")),
                Err(error) => Err(format!("no prices: {error}")),
            });
        });
    }
}

fn run_in_background(mut endpoint: Endpoint) -> SocketAddr {
    let address = endpoint.local_addr();
    std::thread::spawn(move || endpoint.poll_until(|_| false));
    address
}

fn main() -> rpc::Result<()> {
    let mut builder = Endpoint::builder();
    PriceList.serve(&mut builder);
    let price_list = run_in_background(builder.bind("127.0.0.1:0")?);

    let mut builder = Endpoint::builder();
    let rpc = Rpc::install(&mut builder);
    let counter = Counter { prices: None }.serve(&mut builder);
    let mut shop = builder.bind("127.0.0.1:0")?;
    shop[counter].prices = Some(PricesClient::new(rpc, shop.connect(price_list)?));
    let shop = run_in_background(shop);

    let mut builder = Endpoint::builder();
    let rpc = Rpc::install(&mut builder);
    let endpoint = &mut builder.bind("127.0.0.1:0")?;
    let shop = ShopClient::new(rpc, endpoint.connect(shop)?);

    let started = Instant::now();
    let quote = |item| shop.quote(item, 3).timeout(Duration::from_secs(30)).start(endpoint);
    let tickets = (0..=ITEMS).map(quote).collect::<rpc::Result<Vec<_>>>()?;
    for (item, total) in (0..).zip(rpc::wait_all(endpoint, tickets)) {
        let expected = if item < ITEMS {
            Ok(3 * (100 + u64::from(item)))
        } else {
            Err(format!("no item {item}"))
        };
        assert_eq!(total?, expected);
    }
    println!(
        "three-tier: ok, {:.0} quotes a second",
        f64::from(ITEMS) / started.elapsed().as_secs_f64()
    );
    Ok(())
}
