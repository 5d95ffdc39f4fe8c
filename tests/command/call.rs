//! `amcell call`.

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use amcell::rpc::aio::{self, Caller, Incoming, Server, ServerBuilder, Stream};
use amcell::rpc::{CallInfo, Refusal};
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};

use crate::rig::amcell;

#[derive(Serialize, Deserialize)]
enum Side {
    Buy,
    Sell { floor: f64 },
}

#[derive(Serialize, Deserialize)]
struct Order {
    side: Side,
    price: f32,
    blob: Vec<u8>,
    lots: BTreeMap<u32, String>,
}

aio::service! {
    trait Shop for ShopClient as MessagePack {
        async fn place(order: Order, note: Option<String>, count: u8 = 1) -> (Order, Option<String>, u8);
        async fn divide(a: f64, b: f64) -> f64;
        async fn user() -> Option<String>;
        async fn hang();
        stream count(to: u64) -> u64;
        async fn sum(stream numbers: f64) -> f64;
    }
}

amcell::rpc::service! { trait Old for OldClient { fn add(a: u8, b: u8) -> u8; } }

static HAS_SEEN_AN_END: AtomicBool = AtomicBool::new(false);

impl Shop for () {
    async fn place(
        &self,
        _: Caller,
        order: Order,
        note: Option<String>,
        count: u8,
    ) -> (Order, Option<String>, u8) {
        (order, note, count)
    }

    async fn divide(&self, _: Caller, a: f64, b: f64) -> f64 {
        a / b
    }

    async fn user(&self, caller: Caller) -> Option<String> {
        caller.metadata().get("user").map(String::from)
    }

    async fn hang(&self, _: Caller) {
        std::future::pending().await
    }

    async fn count(&self, _: Caller, to: u64) -> impl Stream<Item = u64> {
        stream::iter(1..=to)
    }

    async fn sum(&self, _: Caller, numbers: Incoming<f64>) -> f64 {
        let sum = numbers.fold(0.0, async |sum, number| sum + number.unwrap_or(f64::NAN)).await;
        HAS_SEEN_AN_END.fetch_or(sum == 99.0, SeqCst);
        sum
    }
}

impl Old for () {
    fn add(&mut self, _: &mut amcell::rpc::Caller, a: u8, b: u8) -> u8 {
        a + b
    }
}

/// What the command prints on stdout if it succeeds, and else on stderr.
fn call(address: std::net::SocketAddr, arguments: &[&str], input: &str) -> Result<String, String> {
    let mut child = amcell(&format!("call {address}")).args(arguments).spawn().unwrap();
    _ = child.stdin.take().unwrap().write_all(input.as_bytes());
    let output = child.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap().trim_end().to_owned();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

async fn serve(settings: impl FnOnce(ServerBuilder) -> ServerBuilder) -> Server {
    let builder = Server::builder().serve(Shop::into_service(()));
    settings(builder).bind("127.0.0.1:0").await.unwrap()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn procedures_are_listed_and_called_with_json_as_people_type_it() {
    let server = serve(|it| it.offer_list().configure(|it| (Old::serve((), it), it).1)).await;
    let call = |arguments: &[&str], input| call(server.local_addr(), arguments, input);
    let list = [
        "Old.add(a: u8, b: u8) -> u8 (Postcard)",
        "Shop.count(to: u64) -> stream u64",
        "Shop.divide(a: f64, b: f64) -> f64",
        "Shop.hang()",
        "Shop.place(order: Order, note: Option<String>, count: u8 = 1) -> (Order, Option<String>, u8)",
        "Shop.sum(stream numbers: f64) -> f64",
        "Shop.user() -> Option<String>",
    ];
    assert_eq!(call(&[], "").unwrap(), list.join("\n"));

    let order =
        r#"{"side":{"Sell":{"floor":2.5}},"price":0.1,"blob":[1,255],"lots":{"7":"\"é\u001b"}}"#;
    let shuffled = format!(r#"{{"count": 3, "note": "n", "order": {order}}}"#);
    for (arguments, input, expected) in [
        (&["Shop.place", &format!(r#"{{"order": {order}}}"#)][..], "", format!("[{order},null,1]")),
        (&["Shop.place", "-"], &*shuffled, format!(r#"[{order},"n",3]"#)),
        (&["Shop.divide", r#"{"b": 4, "a": 1}"#], "", "0.25".into()),
        (&["Shop.divide", "[0.30000000000000004, 1]"], "", "0.30000000000000004".into()),
        (&["Shop.divide", "[1, 0]"], "", r#""inf""#.into()),
        (&["Shop.user", "-H", "user=a=b"], "", r#""a=b""#.into()),
        (&["Shop.user", "{}", "-H", "user: ada"], "", r#""ada""#.into()),
        (&["Shop.count", "[3]"], "", "1\n2\n3".into()),
        (&["Shop.sum"], "1 2.5\n3\n", "6.5".into()),
    ] {
        assert_eq!(call(arguments, input), Ok(expected));
    }
    let misspelt = r#"[{"side": "Buy", "price": 1, "blob": [], "lots": {}, "colour": 1}]"#;
    for (arguments, input, expected) in [
        (&["Shop.nothing"][..], "", "has no `Shop.nothing`"),
        (&["divide"], "", "the nearest is `Shop.divide`"),
        (&["Shop.divide", "[1, 2, 3]"], "", "too many"),
        (
            &["Shop.count", r#"["7"]"#],
            "",
            "do not fit Shop.count(to: u64) -> stream u64: in the argument `to`: a value has the wrong type",
        ),
        (&["Old.add", "[1, 2]"], "", "as MessagePack"),
        (&["Shop.divide", "{a: 1}"], "", "not JSON"),
        (&["Shop.divide", "[1]"], "", "\"b\" is missing: Shop.divide(a: f64, b: f64)"),
        (&["Shop.divide", r#"{"a": 1, "c": 2}"#], "", "no argument \"c\""),
        (&["Shop.divide", "[9007199254740993, 1]"], "", "would change"),
        (&["Shop.count", "[-1]"], "", "-1"),
        (&["Shop.place", misspelt], "", "`colour`"),
        (&["Shop.hang", "--timeout", "1"], "", "timed out"),
        (&["Shop.sum"], "99 oops", "not JSON"),
    ] {
        let error = call(arguments, input).unwrap_err();
        assert!(error.contains(expected), "{arguments:?}: {error}");
    }
    assert!(!HAS_SEEN_AN_END.load(SeqCst));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn the_list_is_a_call_like_any_other_and_a_procedure_needs_none() {
    let check = |call: &mut CallInfo| match (call.procedure(), call.metadata().get("user")) {
        ("amcell.rpc.list", None) => Err(call.refuse(Refusal::Unauthenticated, "who\u{1b}?")),
        _ => Ok(()),
    };
    let (guarded, mute) =
        (serve(|it| it.offer_list().intercept(check)).await, serve(|it| it).await);
    assert!(call(guarded.local_addr(), &[], "").unwrap_err().ends_with("refused: who\u{FFFD}?"));
    assert!(call(guarded.local_addr(), &["-H", "user=ada"], "").unwrap().contains("Shop.sum"));
    let hidden = call(guarded.local_addr(), &["Shop.divide", "[1, 2]"], "").unwrap_err();
    assert!(hidden.contains("refused: who"), "{hidden}");
    assert!(call(mute.local_addr(), &[], "").unwrap_err().contains("offer_list"));
    for address in [guarded.local_addr(), mute.local_addr()] {
        assert_eq!(call(address, &["Shop.divide", r#"{"a": 1, "b": 2}"#], "").unwrap(), "0.5");
        assert_eq!(call(address, &["Shop.count", r#"{"to": 2}"#, "--stream"], "").unwrap(), "1\n2");
        assert!(
            call(address, &["Shop.divide", r#"{"b": 2, "a": 1}"#], "").unwrap_err().contains("`a`")
        );
    }
    #[cfg(feature = "tower")]
    {
        let deny = |call: aio::tower::Request| {
            Err::<aio::tower::Request, _>(call.refuse(Refusal::Forbidden, "closed"))
        };
        let layered =
            serve(|it| it.offer_list().layer(tower::ServiceBuilder::new().filter(deny))).await;
        assert!(call(layered.local_addr(), &[], "").unwrap_err().ends_with("refused: closed"));
    }

    let mut builder = amcell::Endpoint::builder();
    amcell::rpc::Rpc::install(&mut builder).offer_list(&mut builder);
    Old::serve((), &mut builder);
    let mut polled = builder.bind("127.0.0.1:0").unwrap();
    let address = polled.local_addr();
    std::thread::spawn(move || polled.poll_until(|_| false));
    assert_eq!(call(address, &[], "").unwrap(), "Old.add(a: u8, b: u8) -> u8 (Postcard)");
}
