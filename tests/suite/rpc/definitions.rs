//! Two sides whose definitions of a procedure differ: the rows of the manual's table of upgrades.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::fmt::Debug;

use amcell::rpc::{Caller, Error, Result, Sink};
use serde::{Deserialize, Serialize};

use crate::rpc::values::{alone, assert_refused, sent};

const DIFFER: &str = "definitions differ";

/// Declares types with all the derives that the tests need.
macro_rules! types {
    ($($item:item)*) => {$(
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        $item
    )*};
}

/// Calls a server that has the first arguments from a client that has the second. The result is the
/// server's arguments as text.
macro_rules! called {
    ($encoding:ident, ($($theirs:ident $(= $default:expr)?),*), ($($ours:ident $(= $own:expr)?),*), $($value:expr),*) => {{
        amcell::rpc::service! {
            trait Bank for Unused as $encoding { fn pay($($theirs: u64 $(= $default)?),*) -> String; }
        }
        impl Bank for () {
            fn pay(&mut self, _: &mut Caller, $($theirs: u64),*) -> String {
                format!("{:?}", [$($theirs),*] as [u64; _])
            }
        }
        let (_rig, mut endpoint, rpc, peer) = alone(|builder| _ = Bank::serve((), builder));
        {
            amcell::rpc::service! {
                trait Bank for Client as $encoding { fn pay($($ours: u64 $(= $own)?),*) -> String; }
            }
            Client::new(rpc, peer).pay($($value),*).call(&mut endpoint)
        }
    }};
}

#[track_caller]
fn differs<T: Debug>(outcome: Result<T>) {
    assert_refused(outcome, &[DIFFER]);
}

types! {
    struct Payment { from: u64, to: u64 }
    struct Renamed { from: u64, to: u64 }
    struct Reordered { to: u64, from: u64 }
    struct OtherField { source: u64, to: u64 }
    struct KeptName { #[serde(rename = "from")] source: u64, to: u64 }
    struct WithMemo { from: u64, to: u64, memo: Option<u64> }
    enum Side { Buy, Sell }
    enum Swapped { Sell, Buy }
    enum Inserted { Buy, Short, Sell }
    enum Appended { Buy, Sell, Short }
    struct Cents(u64);
}

const PAYMENT: Payment = Payment { from: 1, to: 2 };

#[test]
fn with_postcard_any_other_name_place_or_type_is_an_error() {
    differs(sent!(Postcard, 101, u64 => i64));
    differs(sent!(Postcard, -1, i8 => u8));
    differs(sent!(Postcard, 200, u8 => u16));
    differs(sent!(Postcard, 1, u8 => bool));
    differs(sent!(Postcard, 0, u64 => Option<u64>));
    differs(sent!(Postcard, 1.5, f32 => [u8; 4]));
    differs(sent!(Postcard, "ab".into(), String => char));
    differs(sent!(Postcard, "ab".into(), String => Vec<u8>));
    differs(sent!(Postcard, vec![1, 2], Vec<u32> => Vec<i32>));
    differs(sent!(Postcard, vec![1, 1], Vec<u32> => BTreeSet<u32>));
    differs(sent!(Postcard, Side::Sell, Side => Inserted));
    differs(sent!(Postcard, vec![Side::Buy, Side::Sell], Vec<Side> => Vec<Swapped>));
    differs(sent!(Postcard, Appended::Short, Appended => Side));
    differs(sent!(Postcard, PAYMENT, Payment => Reordered));
    differs(sent!(Postcard, PAYMENT, Payment => OtherField));
    differs(sent!(Postcard, PAYMENT, Payment => WithMemo));
    differs(sent!(Postcard, (PAYMENT, 0), (Payment, u8) => WithMemo));
    differs(sent!(Postcard, 70_000, u64 => u16));
    differs(called!(Postcard, (to, from), (from, to), 1, 2));
    differs(called!(Postcard, (to, cents), (from, cents), 1, 2));
    differs(called!(Postcard, (to, cents), (from, to, cents), 1, 2, 3));
}

#[test]
fn with_postcard_the_safe_changes_are_safe() {
    assert_eq!(sent!(Postcard, PAYMENT, Payment => Renamed).unwrap(), Renamed { from: 1, to: 2 });
    assert_eq!(sent!(Postcard, PAYMENT, Payment => KeptName).unwrap().source, 1);
    assert_eq!(sent!(Postcard, Side::Sell, Side => Appended).unwrap(), Appended::Sell);
    assert_eq!(sent!(Postcard, Appended::Sell, Appended => Side).unwrap(), Side::Sell);
    assert_eq!(sent!(Postcard, 300, u16 => u128).unwrap(), 300);
    assert_eq!(sent!(Postcard, -300, i64 => i16).unwrap(), -300);
    assert_eq!(sent!(Postcard, 5, u64 => Cents).unwrap(), Cents(5));
    assert_eq!(sent!(Postcard, vec![1, 2], Vec<u8> => VecDeque<u8>).unwrap(), [1, 2]);
    assert_eq!(*sent!(Postcard, [1, 2].into(), Box<[u8]>).unwrap(), [1, 2]);
    let map = HashMap::from_iter((0..100).map(|key| (key, (key % 3 > 0).then_some(key))));
    assert_eq!(sent!(Postcard, map.clone(), HashMap<u32, Option<u32>>).unwrap(), map);
    assert_eq!(
        sent!(Postcard, map, HashMap<u32, Option<u32>> => BTreeMap<u64, Option<u64>>)
            .unwrap()
            .len(),
        100
    );
    let set = HashSet::from_iter((0..100).map(|key| (key % 3 > 0).then_some(key)));
    assert_eq!(sent!(Postcard, set.clone(), HashSet<Option<u32>>).unwrap(), set);
}

#[test]
fn results_items_and_kinds_of_procedure_that_differ_are_errors() {
    amcell::rpc::service! {
        trait Meter for Unused {
            fn read() -> u64;
            stream watch() -> u64;
            fn reset();
            stream history() -> u64;
        }
    }
    /// Counts the procedures that have run.
    struct Runs(usize);
    impl Meter for Runs {
        fn read(&mut self, _: &mut Caller) -> u64 {
            101
        }
        fn watch(&mut self, _: &mut Caller, sink: Sink<u64>) {
            sink.feed([101]);
        }
        fn reset(&mut self, _: &mut Caller) {
            self.0 += 1;
        }
        fn history(&mut self, _: &mut Caller, sink: Sink<u64>) {
            self.0 += 1;
            sink.finish();
        }
    }
    let mut runs = None;
    let (_rig, mut endpoint, rpc, peer) = alone(|builder| runs = Some(Runs(0).serve(builder)));
    let endpoint = &mut endpoint;
    {
        amcell::rpc::service! {
            trait Meter for Client {
                fn read() -> i64;
                stream watch() -> i64;
                stream reset();
                fn history() -> u64;
            }
        }
        let meter = Client::new(rpc, peer);
        let item = meter.watch().start(endpoint).unwrap().next(endpoint);
        for error in [meter.read().call(endpoint).unwrap_err(), item.unwrap_err()] {
            assert!(
                matches!(&error, Error::InvalidResult { reason, .. } if reason.contains(DIFFER))
            );
        }
        differs(meter.reset().start(endpoint).unwrap().next(endpoint));
        differs(meter.history().call(endpoint));
    }
    assert_eq!(endpoint[runs.unwrap()].0, 0);
}

#[cfg(feature = "msgpack")]
mod message_pack {
    use super::*;

    fn yes() -> bool {
        true
    }

    types! {
        struct Grown {
            to: i64,
            #[serde(default)]
            fee: u8,
            #[serde(default = "yes")]
            is_signed: bool,
            memo: Option<u8>,
            from: u64,
        }
        struct Strict { from: u64, to: u64, fee: u8 }
        struct Aliased { #[serde(alias = "from")] source: u64, to: u64 }
        enum Open { Buy, #[serde(other)] Unknown }
        #[serde(tag = "kind")]
        enum Tagged<T> { Only(T) }
        #[serde(tag = "kind")]
        enum OpenTagged { #[serde(other)] Unknown }
        #[serde(tag = "kind")]
        enum Plain { Buy }
        #[serde(untagged)]
        enum Loose<T> { Only(T) }
        struct Flat<T> { id: u8, #[serde(flatten)] rest: T }
    }

    const GROWN: Grown = Grown { to: 2, fee: 0, is_signed: true, memo: None, from: 1 };

    #[test]
    fn changes_between_versions_are_as_safe_as_the_manual_says() {
        assert_eq!(sent!(MessagePack, PAYMENT, Payment => Grown).unwrap(), GROWN);
        assert_eq!(sent!(MessagePack, GROWN, Grown => Payment).unwrap(), PAYMENT);
        let many = sent!(MessagePack, vec![GROWN; 5000], Vec<Grown> => Vec<Payment>);
        assert_eq!(many.unwrap(), vec![PAYMENT; 5000]);
        let tagged = sent!(MessagePack, Tagged::Only(GROWN), Tagged<Grown> => Tagged<Payment>);
        assert_eq!(tagged.unwrap(), Tagged::Only(PAYMENT));
        assert_refused(sent!(MessagePack, PAYMENT, Payment => Strict), &[DIFFER, "`fee`"]);
        assert_eq!(sent!(MessagePack, PAYMENT, Payment => Reordered).unwrap().from, 1);
        assert_eq!(sent!(MessagePack, PAYMENT, Payment => KeptName).unwrap().source, 1);
        assert_eq!(sent!(MessagePack, PAYMENT, Payment => Aliased).unwrap().source, 1);
        assert_eq!(sent!(MessagePack, Side::Sell, Side => Inserted).unwrap(), Inserted::Sell);
        assert_refused(sent!(MessagePack, Inserted::Short, Inserted => Side), &[DIFFER, "`Short`"]);
        assert_eq!(sent!(MessagePack, Side::Sell, Side => Open).unwrap(), Open::Unknown);
        assert_eq!(
            sent!(MessagePack, Plain::Buy, Plain => OpenTagged).unwrap(),
            OpenTagged::Unknown
        );
        assert_eq!(sent!(MessagePack, 5, u8 => Option<i128>).unwrap(), Some(5));
        differs(sent!(MessagePack, None, Option<u8> => u8));
        assert_refused(sent!(MessagePack, 300, u64 => u8), &[DIFFER, "300"]);
        assert_eq!(sent!(MessagePack, vec![1, 2], Vec<u8> => Vec<u16>).unwrap(), [1, 2]);
        assert_eq!(sent!(MessagePack, 0.1, f32 => f64).unwrap(), f64::from(0.1_f32));
        let set = HashSet::from_iter(0..100);
        let with_set = sent!(MessagePack, (set.clone(), GROWN), (HashSet<u8>, Grown) => (HashSet<u8>, Payment));
        assert_eq!(with_set.unwrap(), (set, PAYMENT));
    }

    #[test]
    fn a_field_is_dropped_only_if_it_has_the_senders_default() {
        for (grown, field) in [
            (Grown { fee: 3, ..GROWN }, "`fee`"),
            (Grown { is_signed: false, ..GROWN }, "`is_signed`"),
            (Grown { memo: Some(0), ..GROWN }, "`memo`"),
        ] {
            let words = &[DIFFER, field];
            assert_refused(sent!(MessagePack, grown.clone(), Grown => Payment), words);
            let list = [vec![GROWN; 99], vec![grown.clone()]].concat();
            assert_refused(sent!(MessagePack, list, Vec<Grown> => Vec<Payment>), words);
            let tagged = Tagged::Only(grown.clone());
            assert_refused(sent!(MessagePack, tagged, Tagged<Grown> => Tagged<Payment>), words);
            let loose = Loose::Only(grown.clone());
            assert_refused(sent!(MessagePack, loose, Loose<Grown> => Loose<Payment>), words);
            let flat = Flat { id: 0, rest: grown };
            assert_refused(sent!(MessagePack, flat, Flat<Grown> => Flat<Payment>), &[DIFFER]);
        }
        // A zero is data too, unless it is the default, even if another struct has that default.
        let strict = Strict { from: 1, to: 2, fee: 0 };
        differs(sent!(MessagePack, strict.clone(), Strict => Payment));
        differs(sent!(MessagePack, (GROWN, strict), (Grown, Strict) => (Grown, Payment)));
    }

    #[test]
    fn no_other_type_changes_a_value() {
        differs(sent!(MessagePack, 0.1, f64 => f32));
        differs(sent!(MessagePack, u64::MAX, u64 => f64));
        differs(sent!(MessagePack, -1, i128 => u128));
        differs(sent!(MessagePack, i128::MIN, i128 => u128));
        differs(sent!(MessagePack, u128::MAX, u128 => i128));
        differs(sent!(MessagePack, u128::MAX, u128 => Vec<u8>));
        differs(sent!(MessagePack, 1, u8 => Side));
        differs(sent!(MessagePack, (1, 2), (u64, u64) => Reordered));
        differs(sent!(MessagePack, (1, 2, 3), (u8, u8, u8) => (u8, u8)));
        differs(sent!(MessagePack, vec![1, 1], Vec<u32> => BTreeSet<u32>));
    }

    #[test]
    fn arguments_can_be_added_at_the_end_and_are_never_shifted_or_lost() {
        assert_eq!(called!(MessagePack, (a = 1, b = 10), (),).unwrap(), "[1, 10]");
        assert_eq!(called!(MessagePack, (a = 1, b = 10), (a), 2).unwrap(), "[2, 10]");
        assert_eq!(called!(MessagePack, (a), (a, b = 10, c = 5), 2, 10, 5).unwrap(), "[2]");
        assert_eq!(called!(MessagePack, (), (a = 1), 1).unwrap(), "[]");
        assert_eq!(called!(MessagePack, (a = 1), (a = 2), 2).unwrap(), "[2]");
        assert_refused(called!(MessagePack, (a), (a, b = 10), 2, 0), &[DIFFER, "`b`"]);
        assert_refused(called!(MessagePack, (a), (a, b), 2, 0), &[DIFFER, "`b`"]);
        assert_refused(called!(MessagePack, (a, needed), (a), 2), &[DIFFER, "`needed`"]);
        let shifted = called!(MessagePack, (to, cents), (from, to, cents), 1, 2, 3);
        assert_refused(shifted, &[DIFFER, "`from`"]);
        differs(called!(MessagePack, (to, from), (from, to), 1, 2));
    }

    #[test]
    fn encodings_are_never_confused() {
        amcell::rpc::service! { trait Bank for Unused as MessagePack { fn close(); } }
        impl Bank for () {
            fn close(&mut self, _: &mut Caller) {}
        }
        let (_rig, mut endpoint, rpc, peer) = alone(|builder| _ = Bank::serve((), builder));
        {
            amcell::rpc::service! { trait Bank for Client { fn close(); } }
            let outcome = Client::new(rpc, peer).close().call(&mut endpoint);
            assert!(matches!(outcome, Err(Error::UnknownProcedure)));
        }
    }
}
