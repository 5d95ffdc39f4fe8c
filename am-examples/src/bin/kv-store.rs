//! A key-value store made of handlers. Puts need no reply, and because requests run in the order
//! sent, a get sees every put before it without waiting for them.

use std::collections::HashMap;
use std::time::Instant;

use amcell::{Builder, Endpoint, ReplyId, RequestId};

/// An 8-byte key, then the value.
const PUT: RequestId<[u8]> = RequestId::named("kv.put");
const DELETE: RequestId<u64> = RequestId::named("kv.delete");
const GET: RequestId<u64> = RequestId::named("kv.get");
const STOP: RequestId<()> = RequestId::named("kv.stop");
const FOUND: ReplyId<[u8]> = ReplyId::named("kv.found");
const MISSING: ReplyId<()> = ReplyId::named("kv.missing");

const OPERATIONS: u64 = 200_000;

fn serve_store(builder: &mut Builder) {
    let store = builder.state(HashMap::<u64, Vec<u8>>::new());
    builder.on_request_with(PUT, store, |store, _, bytes| {
        if let Some((key, value)) = bytes.split_first_chunk() {
            store.insert(u64::from_le_bytes(*key), value.to_vec());
        }
    });
    builder.on_request_with(DELETE, store, |store, _, key| drop(store.remove(&key)));
    builder.on_request_with(GET, store, |store, request, key| match store.get(&key) {
        Some(value) => request.reply(FOUND, value),
        None => request.reply(MISSING, ()),
    });
}

fn main() -> amcell::Result<()> {
    let mut builder = Endpoint::builder();
    serve_store(&mut builder);
    let stopped = builder.state(false);
    builder.on_request_with(STOP, stopped, |stopped, _, ()| *stopped = true);
    let mut server = builder.bind("127.0.0.1:0")?;
    let address = server.local_addr();
    let server = std::thread::spawn(move || server.poll_until(|server| server[stopped]));

    // Replies come in the order of their requests, so they need no tag.
    let mut builder = Endpoint::builder();
    let answers = builder.state(Vec::new());
    builder.on_reply_with(FOUND, answers, |answers, _, value| answers.push(Some(value.to_vec())));
    builder.on_reply_with(MISSING, answers, |answers, _, ()| answers.push(None));
    let mut client = builder.bind("127.0.0.1:0")?;
    let peer = client.connect(address)?;

    let mut model = HashMap::new();
    let mut expected = Vec::new();
    let started = Instant::now();
    for step in 0..OPERATIONS {
        let key = step * step % 1009;
        match step % 7 {
            0..3 => {
                let value = vec![step as u8; (step % 200) as usize];
                client.batch(peer, PUT, &[&key.to_le_bytes()[..], &value].concat())?;
                model.insert(key, value);
            }
            3 => {
                client.batch(peer, DELETE, key)?;
                model.remove(&key);
            }
            _ => {
                client.batch(peer, GET, key)?;
                expected.push(model.get(&key).cloned());
            }
        }
    }
    client.request(peer, STOP, ())?;
    client.wait_handled(peer)?;
    assert!(client[answers] == expected, "the store disagrees with a local map");
    println!(
        "kv-store: ok, {:.0} operations a second",
        OPERATIONS as f64 / started.elapsed().as_secs_f64()
    );
    server.join().expect("the server does not panic")
}
