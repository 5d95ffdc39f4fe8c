//! Random values of random types, through every form of serde's data model. Each arrives with the
//! meaning that it was sent with, or its call fails, whether or not the two sides' types are the same.

mod changes;
mod model;

use std::cell::RefCell;
use std::collections::BTreeSet;

use amcell::rpc::{Caller, Result};
use amcell::{Endpoint, State};
use fastrand::Rng;
use serde::de::DeserializeSeed;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::rig::seeds;
use crate::rpc::values::alone;
use model::{Type, Value};

const CLIENT: usize = 0;
const SERVER: usize = 1;

thread_local! {
    /// The types that the client and the server have at the moment.
    static TYPES: RefCell<[Type; 2]> = const { RefCell::new([Type::Unit, Type::Unit]) };
}

/// A value of the type that `SIDE` has.
#[derive(Debug)]
struct At<const SIDE: usize>(Value);

impl<const SIDE: usize> Serialize for At<SIDE> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(serializer)
    }
}

impl<'de, const SIDE: usize> Deserialize<'de> for At<SIDE> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        TYPES.with_borrow(|types| types[SIDE].deserialize(deserializer)).map(Self)
    }
}

/// Makes a call. Gives the value that the procedure ran with, if it did, and the result.
type Echo = Box<dyn FnMut(&Value) -> (Option<Value>, Result<Value>)>;

macro_rules! echo {
    ($encoding:ident) => {{
        amcell::rpc::service! {
            trait Mirror for Unused as $encoding { fn echo(value: At<SERVER>) -> At<SERVER>; }
        }
        impl Mirror for Option<Value> {
            fn echo(&mut self, _: &mut Caller, value: At<SERVER>) -> At<SERVER> {
                At(self.insert(value.0).clone())
            }
        }
        let mut seen: Option<State<Option<Value>>> = None;
        let (rig, endpoint, rpc, peer) = alone(|builder| seen = Some(Mirror::serve(None, builder)));
        // The endpoint is dropped before its network.
        let mut both: (Endpoint, _) = (endpoint, rig);
        Box::new(move |value: &Value| {
            amcell::rpc::service! {
                trait Mirror for Client as $encoding { fn echo(value: At<CLIENT>) -> At<CLIENT>; }
            }
            let (endpoint, _) = &mut { &mut both };
            let result = Client::new(rpc, peer).echo(At(value.clone())).call(endpoint);
            (endpoint[seen.unwrap()].take(), result.map(|At(value)| value))
        }) as Echo
    }};
}

fn encodings() -> Vec<(&'static str, Echo)> {
    vec![
        ("postcard", echo!(Postcard)),
        #[cfg(feature = "msgpack")]
        ("MessagePack", echo!(MessagePack)),
    ]
}

#[test]
fn any_value_arrives_equal_or_its_call_fails() {
    let seeds = seeds(0..3000);
    for (encoding, mut echo) in encodings() {
        let mut forms = BTreeSet::new();
        for seed in seeds.clone() {
            let rng = &mut Rng::with_seed(seed);
            let kind = Type::random(rng, 3);
            let value = kind.value(rng);
            TYPES.set([kind.clone(), kind]);
            match echo(&value) {
                (seen, Ok(result)) => {
                    assert_eq!(
                        [seen.as_ref(), Some(&result)],
                        [Some(&value); 2],
                        "{encoding} {seed}"
                    );
                    forms.insert(value.form());
                }
                (seen, Err(error)) => {
                    let is_expected = encoding != "postcard" && value.has_some_of_nothing();
                    assert!(is_expected && seen.is_none(), "{encoding} {seed}: {error}");
                }
            }
        }
        // Serde's data model has 29 types.
        assert!(seeds.clone().count() < 3000 || forms.len() == 29, "{encoding}: {forms:?}");
    }
}

#[test]
fn no_call_runs_or_returns_with_a_value_that_another_definition_has_changed() {
    let seeds = seeds(0..10_000);
    for (encoding, mut echo) in encodings() {
        let (mut ran, mut refused) = (0, 0);
        for seed in seeds.clone() {
            let rng = &mut Rng::with_seed(seed);
            let mut types = [(); 2].map({
                let kind = Type::random(rng, 3);
                move |()| kind.clone()
            });
            let side = rng.usize(..2);
            for _ in 0..rng.usize(1..3) {
                changes::change(&mut types[side], rng);
            }
            let value = types[CLIENT].value(rng);
            TYPES.set(types.clone());
            let (seen, result) = echo(&value);
            let Some(seen) = seen else {
                assert!(result.unwrap_err().is_safe_to_retry(), "{encoding} {seed}");
                refused += 1;
                continue;
            };
            ran += 1;
            let [sent, served] = [&value, &seen].map(changes::meaning);
            assert_eq!(sent, served, "{encoding} {seed}: {value:?} became {seen:?}");
            if let Ok(result) = result {
                assert_eq!(changes::meaning(&result), served, "{encoding} {seed}");
            }
        }
        assert!(seeds.clone().count() < 10_000 || ran > 1000 && refused > 1000, "{ran} {refused}");
    }
}
