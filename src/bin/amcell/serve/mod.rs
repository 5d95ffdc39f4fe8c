//! `amcell serve`.

mod baselines;
mod sides;
mod waiting;

use std::collections::HashMap;
use std::io::{self, Write};

use amcell::{Builder, Event, Peer};

use crate::options::{LinkOptions, resolve};
use crate::protocol::{
    self, ABOUT, About, ECHO, ECHOED, GET_ABOUT, GET_TALLY, SINK, SOAK, SOAKED, SPOILED, TALLY,
    Tally,
};
use crate::security::ClientList;
use crate::{Result, host};
use waiting::Wish;

/// Answer ping, soak and bench, the benchmarks' baselines included.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  amcell serve
  amcell serve --listen '[::]:5348' --key-file amcell.key --encrypt
  amcell serve --listen '[::]:5348' --identity server.id --clients clients.txt")]
pub struct Serve {
    /// The address to listen on, or a port on loopback; port 0 picks a free one [default: 127.0.0.1:5348, or [::]:5348 with --xdp]
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
    #[command(flatten)]
    link: LinkOptions,
    #[command(flatten)]
    clients: ClientList,
    /// Serve a benchmark from this CPU, and exit when stdin closes
    #[arg(long, hide = true, value_name = "CPU")]
    child_on: Option<usize>,
}

impl Serve {
    pub fn run(self) -> Result {
        if let Some(id) = self.child_on {
            core_affinity::set_for_current(core_affinity::CoreId { id });
            std::thread::spawn(|| {
                let _ = io::copy(&mut io::stdin(), &mut io::sink());
                std::process::exit(0);
            });
        }
        let keyed = self.link.security.is_authenticated();
        let usual = if self.link.xdp.is_some() { "[::]" } else { "127.0.0.1" };
        let addresses = resolve(self.listen.as_deref().unwrap_or(usual))?;
        let mut builder = self.clients.apply(&self.link.security, self.link.builder()?)?;
        answer_benchmarks(&mut builder);
        answer_soak(&mut builder);
        let listening = sides::install(&mut builder, keyed);
        let (wish, about) = (Wish::install(&mut builder), builder.state(About::default()));
        builder.on_request_with(GET_ABOUT, about, |about, request, ()| {
            request.reply(ABOUT, About { cpu_nanos: host::cpu_time().as_nanos() as u64, ..*about });
        });

        let mut endpoint = builder.bind(&addresses[..])?;
        let address = endpoint.local_addr();
        endpoint[listening].address = Some(address);
        endpoint[about] = About {
            cpu_nanos: 0,
            socket_buffer_bytes: host::socket_buffer_bytes().unwrap_or(0) as u64,
            has_tcp_port: endpoint[listening].listen_for_tcp(address).into(),
            uses_xdp: self.link.xdp.is_some().into(),
        };
        writeln!(io::stdout(), "listening on {address}")?;
        if !keyed && !address.ip().to_canonical().is_loopback() {
            crate::warn(format_args!(
                "warning: anyone who can reach {address} can use this server; consider --key-file"
            ));
        }
        wish.serve_until(&mut endpoint, |_| false)
    }
}

struct Adder;

impl protocol::Calculator for Adder {
    fn add(&mut self, _: &mut amcell::rpc::Caller, a: u64, b: u64) -> u64 {
        a.wrapping_add(b)
    }
}

fn answer_benchmarks(builder: &mut Builder) {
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

fn answer_soak(builder: &mut Builder) {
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
