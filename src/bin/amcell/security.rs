//! The options for keys, encryption and identities.

use std::path::PathBuf;

use amcell::{Builder, Clients, Endpoint, Identity, Key};
use signal_hook::consts::SIGHUP;

use crate::{Result, warn};

#[derive(clap::Args, Clone)]
#[group(skip)]
pub struct Security {
    /// Authenticate all traffic with the key in this file (see `amcell keygen`)
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,
    /// Encrypt all traffic, on loopback too, and refuse peers that cannot
    #[arg(long)]
    encrypt: bool,
    /// Encrypt only if the peer asks for that, even between hosts
    #[arg(long, conflicts_with_all = ["encrypt", "identity"])]
    no_encrypt: bool,
    /// Encrypt all traffic, and authenticate with the identity in this file (see `amcell keygen --identity`)
    #[arg(long, value_name = "FILE")]
    identity: Option<PathBuf>,
}

impl Security {
    pub fn is_authenticated(&self) -> bool {
        self.key_file.is_some() || self.identity.is_some()
    }

    /// Whether the options rule out plain traffic, such as that of the baselines.
    pub fn is_protected(&self) -> bool {
        self.is_authenticated() || self.encrypt
    }

    /// Has it encrypt only when told to or asked, as a benchmark's rows say which they are.
    pub fn leave_plain(&mut self) {
        self.no_encrypt = !self.encrypt;
    }

    pub fn builder(&self) -> Result<Builder> {
        let mut builder = Endpoint::builder();
        if let Some(path) = &self.key_file {
            builder.key(Key::load(path)?);
        }
        if let Some(path) = &self.identity {
            builder.identity(Identity::load(path)?);
        }
        if self.encrypt || self.no_encrypt {
            builder.encrypt(self.encrypt);
        }
        Ok(builder)
    }
}

/// Whom a client that has an identity talks to.
#[derive(clap::Args, Clone)]
pub struct ServerKey {
    /// The public key that the server must have; needs --identity
    // Clap would quote a value that it cannot parse, and that may be a secret.
    #[arg(long, value_name = "KEY", requires = "identity")]
    server_key: Option<String>,
}

impl ServerKey {
    pub fn apply(&self, security: &Security, mut builder: Builder) -> Result<Builder> {
        if let Some(text) = &self.server_key {
            builder.server_key(text.parse().map_err(|error| format!("--server-key: {error}"))?);
        } else if security.identity.is_some() {
            return Err("--identity needs --server-key, with the server's public key".into());
        }
        Ok(builder)
    }
}

/// Whom a server that has an identity talks to.
#[derive(clap::Args)]
pub struct ClientList {
    /// Admit the clients whose public keys are in this file, and read it again at SIGHUP; needs --identity
    #[arg(long, value_name = "FILE", requires = "identity")]
    clients: Option<PathBuf>,
}

impl ClientList {
    pub fn apply(self, security: &Security, mut builder: Builder) -> Result<Builder> {
        if let Some(path) = self.clients {
            let clients = Clients::load(&path)?;
            builder.clients(clients.clone());
            let mut hangups = signal_hook::iterator::Signals::new([SIGHUP])?;
            std::thread::Builder::new().spawn(move || {
                hangups.forever().for_each(|_| match clients.reload(&path) {
                    Ok(()) => warn(format_args!("has read {} again", path.display())),
                    Err(error) => warn(format_args!("keeps the clients that it had: {error}")),
                });
            })?;
        } else if security.identity.is_some() {
            return Err("--identity needs --clients, a file with the clients' public keys".into());
        }
        Ok(builder)
    }
}
