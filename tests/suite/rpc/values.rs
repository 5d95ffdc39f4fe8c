//! RPC values: each arrives as it was sent, or its call fails with the reason.

use std::collections::BTreeMap;
use std::fmt::Debug;

use amcell::rpc::{Caller, Error, Result, Rpc};
use amcell::{Builder, Endpoint, Peer, RequestId};
use serde::{Deserialize, Serialize};

use crate::rig::{Rig, builder};

/// An endpoint that is connected to itself.
pub fn alone(serve: impl FnOnce(&mut Builder)) -> (Rig, Endpoint, Rpc, Peer) {
    let (rig, mut builder) = (Rig::perfect(), builder());
    let rpc = Rpc::install(&mut builder);
    serve(&mut builder);
    let mut endpoint = rig.bind(builder);
    let peer = endpoint.connect(endpoint.local_addr()).unwrap();
    (rig, endpoint, rpc, peer)
}

/// Sends a value as one type to a server that takes it as another, and gives it back as that.
macro_rules! sent {
    ($encoding:ident, $value:expr, $type:ty) => {
        sent!($encoding, $value, $type => $type)
    };
    ($encoding:ident, $value:expr, $from:ty => $to:ty) => {{
        amcell::rpc::service! { trait Echo for Unused as $encoding { fn echo(value: $to) -> $to; } }
        impl Echo for () {
            fn echo(&mut self, _: &mut amcell::rpc::Caller, value: $to) -> $to {
                value
            }
        }
        let (_rig, mut endpoint, rpc, peer) = $crate::rpc::values::alone(|builder| _ = Echo::serve((), builder));
        {
            amcell::rpc::service! { trait Echo for Client as $encoding { fn echo(value: $from) -> $to; } }
            Client::new(rpc, peer).echo($value).call(&mut endpoint)
        }
    }};
}
pub(crate) use sent;

#[track_caller]
pub fn assert_refused<T: Debug>(outcome: Result<T>, words: &[&str]) {
    let error = outcome.unwrap_err();
    assert!(matches!(error, Error::InvalidArguments { .. }) && error.is_safe_to_retry(), "{error}");
    assert!(words.iter().all(|word| error.to_string().contains(word)), "{error}");
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Order {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    discount: Option<u8>,
    quantity: u8,
    items: Vec<u8>,
}

fn order(discount: Option<u8>) -> Order {
    Order { discount, quantity: 1, items: vec![42, 1, 7] }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Untagged {
    Number(u64),
    Order(Order),
    Address(std::net::IpAddr),
    Nothing,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind")]
enum Tagged {
    Order(Order),
    Bare,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Flat {
    id: u32,
    #[serde(flatten)]
    order: Order,
}

#[test]
fn a_skipped_field_never_shifts_the_others() {
    assert_eq!(sent!(Postcard, order(Some(3)), Order).unwrap(), order(Some(3)));
    assert_refused(sent!(Postcard, order(None), Order), &["`Order`", "`discount`"]);
    assert_refused(sent!(Postcard, vec![Some(order(None))], Vec<Option<Order>>), &["`discount`"]);

    #[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
    struct Unwritten {
        #[serde(skip_serializing)]
        secret: u8,
        list: Vec<u8>,
    }
    let unwritten = Unwritten { secret: 1, list: vec![1, 0] };
    assert_refused(sent!(Postcard, unwritten, Unwritten), &["`secret`"]);
    #[derive(Debug, Serialize, Deserialize)]
    struct Unread {
        #[serde(skip_deserializing)]
        derived: u8,
        list: Vec<u8>,
    }
    assert_refused(sent!(Postcard, Unread { derived: 2, list: vec![9] }, Unread), &["`derived`"]);
    #[derive(Debug, Serialize, Deserialize)]
    struct Pair(
        #[serde(default, skip_serializing_if = "Option::is_none")] Option<u8>,
        #[serde(default)] Vec<u8>,
    );
    assert_refused(sent!(Postcard, Pair(None, vec![0]), Pair), &["`Pair`", "skipped"]);
    #[derive(Debug, Serialize, Deserialize)]
    enum Gapped {
        #[serde(skip)]
        _Local,
        First,
        Second,
    }
    assert_refused(sent!(Postcard, Gapped::First, Gapped), &["`Gapped`", "`First`"]);

    // What is skipped both ways, or has another name too, shifts nothing.
    #[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
    struct Cached {
        #[serde(skip)]
        cache: u8,
        #[serde(alias = "a", alias = "z")]
        first: u8,
        second: u8,
    }
    let cached = sent!(Postcard, Cached { cache: 1, first: 2, second: 3 }, Cached);
    assert_eq!(cached.unwrap(), Cached { cache: 0, first: 2, second: 3 });
}

#[test]
fn each_failure_to_encode_or_decode_gives_its_reason() {
    assert_refused(sent!(Postcard, Untagged::Number(1), Untagged), &["untagged", "MessagePack"]);
    assert_refused(sent!(Postcard, Tagged::Bare, Tagged), &["tag", "MessagePack"]);
    assert_refused(sent!(Postcard, Flat { id: 1, order: order(Some(1)) }, Flat), &["flatten"]);
    assert_refused(sent!(Postcard, serde_json::json!([1]), serde_json::Value), &["Value"]);

    #[derive(Debug, Serialize, Deserialize)]
    #[serde(try_from = "u8")]
    struct Even(u8);
    impl TryFrom<u8> for Even {
        type Error = String;
        fn try_from(number: u8) -> Result<Self, String> {
            number.is_multiple_of(2).then_some(Self(number)).ok_or(format!("{number} is odd"))
        }
    }
    assert_refused(sent!(Postcard, 7, u8 => Even), &["7 is odd"]);
    let before_1970 = std::time::UNIX_EPOCH - std::time::Duration::from_secs(1);
    assert_refused(sent!(Postcard, before_1970, std::time::SystemTime), &["UNIX_EPOCH"]);
    assert!(matches!(sent!(Postcard, (1, 2), (u8, u8) => u8), Err(Error::InvalidArguments { .. })));

    amcell::rpc::service! { trait Shop for ShopClient { fn order() -> Order; } }
    impl Shop for () {
        fn order(&mut self, _: &mut Caller) -> Order {
            order(None)
        }
    }
    let (_rig, mut endpoint, rpc, peer) = alone(|builder| _ = Shop::serve((), builder));
    let error = ShopClient::new(rpc, peer).order().call(&mut endpoint).unwrap_err();
    assert!(matches!(&error, Error::InvalidResult { reason, .. } if reason.contains("`discount`")));
    assert!(!error.is_safe_to_retry());
}

#[test]
fn a_length_that_no_bytes_back_is_refused_quickly() {
    assert_eq!(sent!(Postcard, vec![(); 1000], Vec<()>).unwrap().len(), 1000);
    assert!(matches!(
        sent!(Postcard, u64::MAX / 2, u64 => Vec<()>),
        Err(Error::InvalidArguments { .. })
    ));
    let map = sent!(Postcard, u64::MAX / 2, u64 => BTreeMap<(), ()>);
    assert!(matches!(map, Err(Error::InvalidArguments { .. })));
    // Each of these would be allowed alone.
    let nested = sent!(Postcard, vec![1 << 19; 100_000], Vec<u64> => Vec<Vec<()>>);
    assert!(matches!(nested, Err(Error::InvalidArguments { .. })));
}

/// A list whose drop takes no stack.
#[derive(Debug, Default, Serialize, Deserialize)]
struct Link(Option<Box<Link>>);

impl Link {
    fn nested(depth: usize) -> Self {
        (0..depth).fold(Self(None), |link, _| Self(Some(Box::new(link))))
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        while let Some(mut next) = self.0.take() {
            self.0 = next.0.take();
        }
    }
}

#[test]
fn a_short_message_cannot_grow_into_a_huge_value() {
    type Row = [[u64; 32]; 8];
    assert_eq!(sent!(Postcard, vec![None; 10_000], Vec<Option<Row>>).unwrap().len(), 10_000);
    let sparse = sent!(Postcard, vec![None; 100_000], Vec<Option<u8>> => Vec<Option<Row>>);
    assert_refused(sparse, &["more memory"]);
}

#[cfg(feature = "msgpack")]
#[test]
fn nor_can_what_is_ignored_or_read_with_no_type() {
    #[derive(Debug, Serialize, Deserialize)]
    struct Wide {
        extra: Vec<[[[[(); 1]; 1]; 1]; 1]>,
    }
    #[derive(Debug, Serialize, Deserialize)]
    struct Narrow {}
    let wide = Wide { extra: vec![[[[[()]]]]; 1 << 20] };
    assert_refused(sent!(MessagePack, wide, Wide => Narrow), &["more memory"]);
    let block = sent!(MessagePack, vec![0; 5 << 20], Vec<u8> => serde_json::Value);
    assert_refused(block.map(drop), &["more memory"]);
}

#[test]
fn a_value_that_is_nested_too_deeply_fails_with_its_depth_at_either_end() {
    amcell::rpc::service! {
        trait Deep for DeepClient {
            fn make(depth: usize) -> Link;
            fn take(link: Link);
        }
    }
    impl Deep for () {
        fn make(&mut self, _: &mut Caller, depth: usize) -> Link {
            Link::nested(depth)
        }
        fn take(&mut self, _: &mut Caller, _: Link) {}
    }
    let (_rig, mut endpoint, rpc, peer) = alone(|builder| _ = Deep::serve((), builder));
    let deep = DeepClient::new(rpc, peer);
    deep.take(deep.make(100).call(&mut endpoint).unwrap()).call(&mut endpoint).unwrap();
    for depth in [20_000, 200_000] {
        assert_refused(deep.take(Link::nested(depth)).call(&mut endpoint), &["a depth of"]);
        let error = deep.make(depth).call(&mut endpoint).map(drop).unwrap_err().to_string();
        let (_, depth) = error.split_once("a depth of ").unwrap();
        assert!(depth.split(' ').next().unwrap().parse::<usize>().unwrap() > 100, "{error}");
    }
}

#[test]
fn arguments_have_the_bytes_that_postcard_gives_them() {
    #[derive(Clone, Serialize, Deserialize)]
    enum Part {
        Bytes(Vec<u8>),
        Named { text: String, number: i64, order: Order },
        Table(BTreeMap<u32, Option<[u8; 3]>>),
    }
    amcell::rpc::service! { trait Sink for SinkClient { fn take(parts: Vec<Part>, last: u128); } }
    const TAKE: RequestId<[u8]> = RequestId::named("Sink.take/Postcard");
    let (report, reports) = std::sync::mpsc::channel();
    let (_rig, mut endpoint, rpc, peer) = alone(|builder| {
        builder.on_request(TAKE, move |_, bytes| report.send(bytes[8..].to_vec()).unwrap());
    });
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..2000 {
        let count = random.usize(..5);
        let mut part = || match (random.u8(..3), random.u64(..) >> random.u8(..64)) {
            (0, number) => Part::Bytes(vec![number as u8; number as usize % 200]),
            (1, number) => {
                let text = "é".repeat(number as usize % 30);
                Part::Named { text, number: number as i64, order: order(Some(1)) }
            }
            (_, number) => Part::Table([(number as u32, None), (7, Some([1, 2, 3]))].into()),
        };
        let arguments = (Vec::from_iter((0..count).map(|_| part())), 1 << (30 * count));
        let expected = postcard::to_slice(&arguments, &mut [0; 2000]).unwrap().to_vec();
        drop(
            SinkClient::new(rpc, peer).take(arguments.0, arguments.1).start(&mut endpoint).unwrap(),
        );
        endpoint.wait_handled(peer).unwrap();
        assert_eq!(reports.try_recv().unwrap(), expected);
    }
}

#[test]
fn a_procedure_can_be_left_out_by_cfg() {
    amcell::rpc::service! {
        trait Partly for PartlyClient {
            #[cfg(any())]
            fn absent(value: NoSuchType) -> NoSuchType;
            #[cfg(test)]
            #[doc(alias = "here")]
            fn present() -> u8;
        }
    }
    impl Partly for () {
        fn present(&mut self, _: &mut Caller) -> u8 {
            7
        }
    }
    let (_rig, mut endpoint, rpc, peer) = alone(|builder| _ = Partly::serve((), builder));
    assert_eq!(PartlyClient::new(rpc, peer).present().call(&mut endpoint).unwrap(), 7);
}

#[cfg(feature = "msgpack")]
mod message_pack {
    use super::*;

    #[test]
    fn types_that_need_names_arrive_whole() {
        assert_eq!(sent!(MessagePack, order(None), Order).unwrap(), order(None));
        let address = Untagged::Address([10, 0, 0, 1].into());
        let all =
            vec![Untagged::Number(1), Untagged::Order(order(None)), address, Untagged::Nothing];
        assert_eq!(sent!(MessagePack, all.clone(), Vec<Untagged>).unwrap(), all);
        let all = [Tagged::Order(order(Some(1))), Tagged::Bare];
        assert_eq!(sent!(MessagePack, all.clone(), [Tagged; 2]).unwrap(), all);
        let flat = Flat { id: 1, order: order(None) };
        assert_eq!(sent!(MessagePack, flat.clone(), Flat).unwrap(), flat);
        let json = serde_json::json!({ "a": [1, -2, 0.5, null, "é", {}], "b": { "c": true } });
        assert_eq!(sent!(MessagePack, json.clone(), serde_json::Value).unwrap(), json);
    }

    #[test]
    fn some_of_nothing_never_arrives_as_none() {
        use serde_json::Value;
        assert_refused(sent!(MessagePack, Some(None), Option<Option<u8>>), &["`Some(None)`"]);
        assert_refused(sent!(MessagePack, vec![Some(())], Vec<Option<()>>), &["`Some(())`"]);
        assert_refused(sent!(MessagePack, Some(Value::Null), Option<Value>), &["null"]);
        let all = vec![Some(Some(0)), None];
        assert_eq!(sent!(MessagePack, all.clone(), Vec<Option<Option<u8>>>).unwrap(), all);
        assert_eq!(sent!(Postcard, Some(None), Option<Option<u8>>).unwrap(), Some(None));
    }

    #[test]
    fn the_limit_of_nesting_is_named() {
        let nested =
            |depth| (0..depth).fold(0.into(), |inner: serde_json::Value, _| vec![inner].into());
        assert_eq!(sent!(MessagePack, nested(50), serde_json::Value).unwrap(), nested(50));
        assert_refused(sent!(MessagePack, nested(300), serde_json::Value), &["a depth of"]);
    }

    #[test]
    fn damaged_and_deeply_nested_messages_are_only_refused() {
        amcell::rpc::service! {
            trait Any for AnyClient as MessagePack { fn take(json: serde_json::Value, rest: Vec<Untagged>); }
        }
        impl Any for () {
            fn take(&mut self, _: &mut Caller, _: serde_json::Value, _: Vec<Untagged>) {}
        }
        const TAKE: RequestId<[u8]> = RequestId::named("Any.take/MessagePack");
        let (_rig, mut endpoint, rpc, peer) = alone(|builder| _ = Any::serve((), builder));
        let mut random = fastrand::Rng::with_seed(1);
        let marks =
            [0x91, 0x92, 0x81, 0xA1, 0xC0, 0xC4, 0xC6, 0xC7, 0xD4, 0xDB, 0xDD, 0xDF, 0xFF, 0, 1];
        let noise =
            (0..5000).map(|_| Vec::from_iter((0..12).map(|_| random.choice(marks).unwrap())));
        let (json, rest) = (&b"\x94\xA4json"[..], &b"\x94\xA4json\xC0\xA4rest"[..]);
        let further = &b"\x96\xA4json\xC0\xA4rest\x90\xA1x"[..];
        let starts = [json, rest, further];
        let noise =
            noise.zip(starts.iter().cycle()).map(|(noise, start)| [start, &noise[..]].concat());
        let deep = starts.map(|start| [start, &[0x91; 100_000]].concat());
        for value in noise.chain(deep) {
            // A panic in the decoder would return the request.
            let message = [&[0, 0, 0, 0, 0x80, 0, 0, 0][..], &value, &[0]].concat();
            endpoint.request(peer, TAKE, &message).unwrap();
        }
        endpoint.wait_handled(peer).unwrap();
        AnyClient::new(rpc, peer).take(1.into(), Vec::new()).call(&mut endpoint).unwrap();
    }
}
