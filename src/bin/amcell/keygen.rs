//! `amcell keygen`.

use std::io::{self, Write};
use std::path::PathBuf;

use amcell::Key;

use crate::Result;

/// Make a random key for --key-file.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  amcell keygen amcell.key")]
pub struct Keygen {
    /// A new file for the key, which only you can read; without one the key goes to stdout
    file: Option<PathBuf>,
}

impl Keygen {
    pub fn run(self) -> Result {
        let key = Key::generate()?;
        match self.file {
            Some(path) => key.save(path)?,
            None => writeln!(io::stdout(), "{}", key.to_hex())?,
        }
        Ok(())
    }
}
