//! `amcell serve`.

mod baselines;
pub mod handlers;
mod sides;
pub mod waiting;

use std::io::{self, Write};

use crate::address::resolve;
use crate::options::LinkOptions;
use crate::protocol::{ABOUT, About, GET_ABOUT};
use crate::security::ClientList;
use crate::{Result, host};
use waiting::ChosenWaiting;

/// Answer ping, soak and bench, the benchmarks' baselines included. It encrypts for each client that asks.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  amcell serve
  amcell serve --listen '[::]:5348' --key-file amcell.key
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
    pub fn run(mut self) -> Result {
        self.link.security.leave_plain();
        if let Some(id) = self.child_on {
            core_affinity::set_for_current(core_affinity::CoreId { id });
            std::thread::spawn(|| {
                let _ = io::copy(&mut io::stdin(), &mut io::sink());
                std::process::exit(0);
            });
        }
        let is_authenticated = self.link.security.is_authenticated();
        let usual = if self.link.xdp.is_some() { "[::]" } else { "127.0.0.1" };
        let addresses = resolve(self.listen.as_deref().unwrap_or(usual))?;
        let mut builder = self.clients.apply(&self.link.security, self.link.builder()?)?;
        handlers::answer_benchmarks(&mut builder);
        handlers::answer_soak(&mut builder);
        let sides = sides::install(&mut builder, self.link.security.is_protected());
        let waiting = ChosenWaiting::install(&mut builder);
        let about = builder.state(About::default());
        builder.on_request_with(GET_ABOUT, about, move |about, mut request, ()| {
            waiting.rest(&mut request);
            request.reply(ABOUT, About { cpu_ns: host::cpu_time().as_nanos() as u64, ..*about });
        });

        let mut endpoint = builder.bind(&addresses[..])?;
        let address = endpoint.local_addr();
        endpoint[sides].address = Some(address);
        endpoint[about] = About {
            cpu_ns: 0,
            socket_buffer_bytes: host::socket_buffer_bytes().unwrap_or(0) as u64,
            has_tcp_port: endpoint[sides].listen_for_tcp(address).into(),
            uses_xdp: self.link.xdp.is_some().into(),
        };
        writeln!(io::stdout(), "listening on {address}")?;
        if !is_authenticated && !address.ip().to_canonical().is_loopback() {
            crate::warn(format_args!(
                "warning: anyone who can reach {address} can use this server; consider --key-file"
            ));
        }
        waiting.serve_until(&mut endpoint, |_| false)
    }
}
