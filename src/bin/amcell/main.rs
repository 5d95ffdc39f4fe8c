//! The `amcell` command.

mod address;
mod bench;
mod call;
mod decode;
mod host;
#[cfg(test)]
mod hostile;
mod input;
mod json;
mod keygen;
#[cfg(target_os = "linux")]
mod mailbox;
mod options;
mod ping;
mod protocol;
mod run;
mod security;
mod serve;
mod soak;
mod spin;
mod values;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

type Result<T = (), E = Box<dyn std::error::Error + Send + Sync>> = std::result::Result<T, E>;

/// Active Messages over UDP: measure, test and launch.
#[derive(Parser)]
#[command(
    name = "amcell",
    version,
    after_help = "Examples:
  amcell bench latency             compare round trips with TCP on this machine
  amcell serve                     answer ping, soak and bench
  amcell ping 127.0.0.1:5348       check that a server answers
  amcell call 127.0.0.1:7000       list the procedures of a service
  amcell run -n 4 -- PROGRAM       start a parallel job

Set AMCELL_LOG=info or debug to see connection events."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Serve(serve::Serve),
    Ping(ping::Ping),
    Call(call::Call),
    #[command(subcommand)]
    Bench(bench::Bench),
    Run(run::Run),
    Soak(soak::Soak),
    Decode(decode::Decode),
    Keygen(keygen::Keygen),
    /// Print a completion script for a shell.
    #[command(after_help = "Example:\n  source <(amcell completions bash)")]
    Completions {
        /// The shell to complete in
        shell: clap_complete::Shell,
    },
}

fn execute(command: Command) -> Result<ExitCode> {
    match command {
        Command::Serve(serve) => serve.run()?,
        Command::Ping(ping) => return ping.run(),
        Command::Call(call) => call.run()?,
        Command::Bench(bench) => return bench.run(),
        Command::Run(run) => return run.run(),
        Command::Soak(soak) => soak.run()?,
        Command::Decode(decode) => decode.run()?,
        Command::Keygen(keygen) => keygen.run()?,
        Command::Completions { shell } => {
            // The generator panics if its writer fails, so it gets one that cannot.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "amcell", &mut script);
            io::stdout().write_all(&script)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    // A client that is refused cannot always be told why, so a server says it.
    let shown = "amcell::proto::setup::refusals=warn";
    env_logger::init_from_env(env_logger::Env::new().filter_or("AMCELL_LOG", shown));
    execute(Cli::parse().command).unwrap_or_else(|error| {
        // A reader that has seen enough, such as `head`, needs no message.
        if error
            .downcast_ref::<io::Error>()
            .is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe)
        {
            warn(format_args!("{error}"));
        }
        ExitCode::FAILURE
    })
}

/// Like `eprintln!`, without the panic when stderr is closed.
fn warn(message: std::fmt::Arguments) {
    let _ = writeln!(io::stderr(), "amcell: {message}");
}
