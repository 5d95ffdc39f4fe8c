//! `amcell call`.

use std::io::{self, Write};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use amcell::rpc::__macros::{Kind, LIST, Listed, Procedure};
use amcell::rpc::aio::__macros::Draft;
use amcell::rpc::aio::{self, Client, Stream};
use amcell::rpc::{self, Error};
use rmpv::Value;
use tokio::sync::{mpsc, oneshot};

use crate::address::resolve;
use crate::security::{Security, ServerKey};
use crate::values::seconds;
use crate::{Result, json};

/// Without `--timeout`, a result or the start of a stream may take this long.
const TIMEOUT: Duration = Duration::from_secs(30);

/// List a service's procedures, or call one with JSON.
#[derive(clap::Args)]
#[command(after_help = r#"Examples:
  amcell call 127.0.0.1:7000
  amcell call 127.0.0.1:7000 Store.put '{"key": "a", "value": 7}' -H token=secret
  seq 3 | amcell call 127.0.0.1:7000 Store.sum

A server lists its procedures only if it has `offer_list`, and only those of a MessagePack service can be
called. Each result or item is printed as a line of JSON. The items of an upload are read from stdin.
The exit status is 0 if the procedure has returned, whatever it has returned."#)]
pub struct Call {
    /// The server, as HOST:PORT
    #[arg(value_name = "ADDR")]
    server: String,
    /// The procedure, as Trait.procedure; without it, all are listed
    procedure: Option<String>,
    /// The arguments, as an object by name or a list in order; - reads them from stdin
    #[arg(value_name = "JSON")]
    arguments: Option<String>,
    /// Add a pair to the call's metadata
    #[arg(short = 'H', long, value_name = "KEY=VALUE", value_parser = pair)]
    metadata: Vec<(String, String)>,
    /// Give up if the whole call takes longer [default: 30, until a stream or an upload has begun]
    #[arg(short, long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
    /// The procedure gives a stream; needed only if the server offers no list
    #[arg(long)]
    stream: bool,
    /// The procedure takes an upload; needed only if the server offers no list
    #[arg(long)]
    upload: bool,
    #[command(flatten)]
    security: Security,
    #[command(flatten)]
    server_key: ServerKey,
}

/// `KEY=VALUE`, or `KEY: VALUE` as in an HTTP header.
fn pair(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once(['=', ':']).ok_or("expected KEY=VALUE")?;
    let is_header = text[key.len()..].starts_with(':');
    Ok((key.into(), if is_header { value.trim_start() } else { value }.into()))
}

impl Call {
    pub fn run(self) -> Result {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(self.talk()).map_err(|error| match error.downcast::<io::Error>() {
            Ok(error) => error as _,
            Err(error) => harmless(&error.to_string()).into(),
        })
    }

    async fn talk(&self) -> Result {
        let client = self.connect().await?;
        let listed =
            self.send(Draft::new(&client, LIST, true, ()).with_result::<Vec<Listed>>()).await;
        let Some(name) = &self.procedure else {
            let all = listed.map_err(|error| match error {
                Error::UnknownProcedure => {
                    "the server offers no list; it needs `offer_list`".into()
                }
                other => other.to_string(),
            })?;
            for procedure in &all {
                writeln!(io::stdout(), "{}", harmless(&signature(procedure)))?;
            }
            return Ok(());
        };
        match listed {
            Ok(all) => {
                let found =
                    all.iter().filter(|it| it.0 == *name).max_by_key(|it| it.1 == "MessagePack");
                let found = found.ok_or_else(|| unknown(name, &all))?;
                self.call(&client, name, Some(found)).await.map_err(|error| explain(error, found))
            }
            Err(Error::UnknownProcedure) => {
                self.call(&client, name, None).await.map_err(|error| match error.downcast_ref() {
                    Some(Error::InvalidArguments { .. }) => {
                        format!("{error}; the server offers no list, so say --stream or --upload if they apply").into()
                    }
                    _ => error,
                })
            }
            // The refusal may be why the call cannot be made, as when a token is wrong.
            Err(refusal @ Error::Refused { .. }) => {
                self.call(&client, name, None).await.map_err(|error| match error.downcast_ref() {
                    Some(Error::Refused { .. }) => error,
                    _ if error.is::<io::Error>() => error,
                    _ => {
                        format!("{error}; the list of procedures is not known, as {refusal}").into()
                    }
                })
            }
            Err(error) => Err(error.into()),
        }
    }

    async fn connect(&self) -> Result<Client> {
        let settings = self.server_key.apply(&self.security, self.security.builder()?)?;
        let mut builder = Client::builder().configure(|endpoint| {
            *endpoint = settings;
            endpoint
        });
        for address in resolve(&self.server)? {
            builder = builder.address(address);
        }
        let builder = self.timeout.into_iter().fold(builder, aio::ClientBuilder::connect_timeout);
        Ok(builder.timeout(TIMEOUT).retry_for(Duration::ZERO).connect().await?)
    }

    fn send<T>(&self, call: aio::Call<T>) -> aio::Call<T> {
        let call = self.metadata.iter().fold(call, |call, (key, value)| call.metadata(key, value));
        self.timeout.into_iter().fold(call, aio::Call::timeout)
    }

    async fn call(&self, client: &Client, name: &str, listed: Option<&Listed>) -> Result {
        let mut kind = Kind { is_stream: self.stream, has_upload: self.upload };
        if let Some((_, encoding, _, upload, is_stream, _)) = listed {
            if encoding != "MessagePack" {
                let why =
                    "which has no names; only a service that is `as MessagePack` can be called";
                return Err(format!("`{name}` uses {encoding}, {why}").into());
            }
            kind = Kind { is_stream: *is_stream, has_upload: !upload.is_empty() };
        }
        let given = match self.arguments.as_deref() {
            Some("-") if kind.has_upload => return Err("stdin is for the upload's items".into()),
            Some("-") => Some(json::parse(&io::read_to_string(io::stdin())?)?),
            text => text.map(json::parse).transpose()?,
        };
        let arguments = json::arguments(given, listed.map(|it| &it.2[..]));
        let mut arguments = arguments.map_err(|error| match listed {
            Some(listed) => format!("{error}: {}", signature(listed)).into(),
            None => error,
        })?;
        let procedure = Procedure::by_name::<Value>(name, kind);
        let outcome = self.attempt(Draft::new(client, procedure, false, &arguments), kind).await;
        // Such a call has not run, and has read nothing from stdin.
        let is_invalid = |error: &rpc::Error| matches!(error, Error::InvalidArguments { .. });
        if outcome.as_ref().is_err_and(|it| it.downcast_ref().is_some_and(is_invalid))
            && json::unquote_keys(&mut arguments)
        {
            return self.attempt(Draft::new(client, procedure, false, &arguments), kind).await;
        }
        outcome
    }

    async fn attempt(&self, mut draft: Draft, kind: Kind) -> Result {
        let (report, flaw) = oneshot::channel();
        if kind.has_upload {
            draft = draft.upload(Stdin { report: Some(report), items: None });
        }
        let printed = async {
            if !kind.is_stream {
                return print(self.send(draft.with_result()).await?);
            }
            let mut items = self.send(draft.with_stream()).await?;
            while let Some(item) = items.next().await {
                print(item?)?;
            }
            Ok(())
        };
        tokio::select! {
            outcome = printed => outcome,
            Ok(error) = flaw => Err(format!("an item on stdin is not JSON: {error}").into()),
        }
    }
}

/// The error for a procedure that is not among `all`.
fn unknown(name: &str, all: &[Listed]) -> String {
    let likeness = |listed: &&Listed| {
        let [ours, theirs] = [name, &listed.0].map(|it| it.rsplit('.').next().unwrap_or(it));
        (1e3 * strsim::jaro(&ours.to_lowercase(), &theirs.to_lowercase())) as u32
    };
    let nearest = all.iter().max_by_key(likeness).map(|it| format!("the nearest is `{}`; ", it.0));
    format!("the server has no `{name}`; {}leave it out for a list", nearest.unwrap_or_default())
}

/// Words an error about the arguments for someone who has typed them, and has no definition that could differ.
fn explain(
    error: Box<dyn std::error::Error + Send + Sync>,
    listed: &Listed,
) -> Box<dyn std::error::Error + Send + Sync> {
    let Some(Error::InvalidArguments { reason, .. }) = error.downcast_ref() else { return error };
    let reason = reason.replace("the two sides' definitions differ: ", "");
    let reason = reason.replace("wrong msgpack marker", "a value has the wrong type:");
    format!("the arguments do not fit {}: {reason}", signature(listed)).into()
}

fn print(value: Value) -> Result {
    Ok(writeln!(io::stdout(), "{}", json::print(value)?)?)
}

/// A procedure much as it is declared.
fn signature((name, encoding, arguments, upload, is_stream, result): &Listed) -> String {
    let mut arguments = arguments.clone();
    arguments.extend((!upload.is_empty()).then(|| format!("stream {upload}")));
    let arrow = match (is_stream, result.is_empty()) {
        (true, _) => " -> stream ",
        (false, false) => " -> ",
        (false, true) => "",
    };
    let note = if encoding == "MessagePack" { String::new() } else { format!(" ({encoding})") };
    let text = format!("{name}({}){arrow}{result}{note}", arguments.join(", "));
    Vec::from_iter(text.split_whitespace()).join(" ")
}

/// A server's text, with nothing that a terminal would obey.
fn harmless(text: &str) -> String {
    text.replace(char::is_control, "\u{FFFD}")
}

/// The JSON values on stdin, which are read from the first poll on. After a flaw it never ends, so that the
/// procedure cannot take the upload for whole.
struct Stdin {
    report: Option<oneshot::Sender<serde_json::Error>>,
    items: Option<mpsc::Receiver<Option<Value>>>,
}

impl Stream for Stdin {
    type Item = Value;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Value>> {
        if let Some(report) = self.report.take() {
            let (sender, items) = mpsc::channel(64);
            self.items = Some(items);
            std::thread::spawn(move || {
                for item in serde_json::Deserializer::from_reader(io::stdin().lock()).into_iter() {
                    match item.map(|item| sender.blocking_send(Some(item))) {
                        Ok(Ok(())) => {}
                        Ok(Err(_)) => return,
                        Err(error) => return drop(report.send(error)),
                    }
                }
                _ = sender.blocking_send(None);
            });
        }
        match self.items.as_mut().map(|items| items.poll_recv(context)) {
            Some(Poll::Ready(Some(next))) => Poll::Ready(next),
            _ => Poll::Pending,
        }
    }
}
