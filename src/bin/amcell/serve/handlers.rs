//! The handlers that answer `ping`, `soak` and amcell's own rows of `bench`.

use std::collections::HashMap;

use amcell::{Builder, Event, Peer};

use crate::protocol::{self, ECHO, ECHOED, GET_TALLY, SINK, SOAK, SOAKED, SPOILED, TALLY, Tally};

struct Adder;

impl protocol::Calculator for Adder {
    fn add(&mut self, _: &mut amcell::rpc::Caller, a: u64, b: u64) -> u64 {
        a.wrapping_add(b)
    }
}

pub fn answer_benchmarks(builder: &mut Builder) {
    protocol::Calculator::serve(Adder, builder);
    builder.on_request(ECHO, |request, bytes| request.reply(ECHOED, bytes));
    builder.on_request(SINK, |request, bytes| {
        if !protocol::has_matching_stamps(bytes) {
            request.reply(SPOILED, ());
        }
    });
    // A client that has gone is no reason to stop serving.
    builder.on_returned(|_, returned| log::debug!("{returned}"));
}

pub fn answer_soak(builder: &mut Builder) {
    let tallies = builder.state(HashMap::<Peer, Tally>::new());
    builder.on_request_with(SOAK, tallies, |tallies, request, message| {
        tallies.entry(request.peer()).or_default().record(message);
        request.reply(SOAKED, message);
    });
    builder.on_request_with(GET_TALLY, tallies, |tallies, request, ()| {
        let tally = tallies.get(&request.peer()).copied().unwrap_or_default();
        request.reply(TALLY, tally);
    });
    builder.on_event_with(tallies, |tallies, _, event| {
        if let Event::Disconnected(peer, _) = event {
            tallies.remove(&peer);
        }
    });
}
