//! `amcell keygen`.

use std::io::{self, Write};
use std::path::PathBuf;

use amcell::{Identity, Key};

use crate::Result;

/// Make a random key for --key-file, or a key pair for --identity.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  amcell keygen amcell.key
  amcell keygen --identity laptop.id >> clients.txt")]
#[group(multiple = false)]
pub struct Keygen {
    /// A new file for the key, which only you can read; without one the key goes to stdout
    file: Option<PathBuf>,
    /// Write a key pair to this new file, which only you can read, and print its public key
    #[arg(long, value_name = "FILE")]
    identity: Option<PathBuf>,
    /// Print the public key of the identity in this file
    #[arg(long, value_name = "FILE")]
    public_of: Option<PathBuf>,
}

impl Keygen {
    pub fn run(self) -> Result {
        let line = match self {
            Self { file: Some(path), .. } => return Ok(Key::generate()?.save(path)?),
            Self { identity: Some(path), .. } => {
                let identity = Identity::generate()?;
                identity.save(path)?;
                identity.public_key().to_string()
            }
            Self { public_of: Some(path), .. } => Identity::load(path)?.public_key().to_string(),
            _ => Key::generate()?.to_hex(),
        };
        Ok(writeln!(io::stdout(), "{line}")?)
    }
}
