//! The command's parsers.
#![no_main]
#![allow(dead_code)]

// The command is no library, so its modules are included here, under the paths that they have there.
#[path = "../../src/bin/amcell"]
mod command {
    pub mod address;
    pub mod hostile;
    pub mod input;
    pub mod json;
    pub mod protocol;
    pub mod spin;
    pub mod values;
    pub mod run {
        pub mod hosts;
        pub mod pmi;
    }
    pub mod serve {
        pub mod handlers;
        pub mod waiting;
    }
}
use command::*;

type Result<T = (), E = Box<dyn std::error::Error + Send + Sync>> = std::result::Result<T, E>;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| hostile::play(bytes));
