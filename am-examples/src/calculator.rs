//! The calculator service, which a server and its clients both depend on.

use amcell::rpc::{Caller, Sink, service};
use amcell::{Endpoint, State};
use serde::{Deserialize, Serialize};

/// An error of the application. It travels as part of a result, apart from the errors of RPC.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MathError {
    Overflow,
    DivisionByZero,
}

service! {
    /// Arithmetic on whole numbers.
    pub trait Calculator for CalculatorClient {
        fn add(a: i64, b: i64) -> Result<i64, MathError>;
        fn divide(a: i64, b: i64) -> Result<i64, MathError>;
        /// The squares of 1, 2, 3 and so on, for as long as the caller reads.
        stream squares() -> u64;
    }
}

#[derive(Debug, Default)]
pub struct Arithmetic {
    pub calls: u64,
}

impl Calculator for Arithmetic {
    fn add(&mut self, _: &mut Caller, a: i64, b: i64) -> Result<i64, MathError> {
        self.calls += 1;
        a.checked_add(b).ok_or(MathError::Overflow)
    }

    fn divide(&mut self, _: &mut Caller, a: i64, b: i64) -> Result<i64, MathError> {
        self.calls += 1;
        divide(a, b)
    }

    fn squares(&mut self, _: &mut Caller, sink: Sink<u64>) {
        self.calls += 1;
        sink.feed(squares());
    }
}

/// The same service for tokio. Its names are the same, so either kind of client calls either server.
pub mod aio {
    use amcell::rpc::aio::{Caller, Stream, service};
    use futures_util::{StreamExt, stream};

    use super::MathError;

    service! {
        pub trait Calculator for CalculatorClient {
            idempotent async fn add(a: i64, b: i64) -> Result<i64, MathError>;
            idempotent async fn divide(a: i64, b: i64) -> Result<i64, MathError>;
            stream squares() -> u64;
        }
    }

    #[derive(Debug)]
    pub struct Arithmetic;

    impl Calculator for Arithmetic {
        async fn add(&self, _: Caller, a: i64, b: i64) -> Result<i64, MathError> {
            a.checked_add(b).ok_or(MathError::Overflow)
        }

        async fn divide(&self, _: Caller, a: i64, b: i64) -> Result<i64, MathError> {
            super::divide(a, b)
        }

        async fn squares(&self, caller: Caller) -> impl Stream<Item = u64> {
            stream::iter(super::squares()).take_until(caller.draining())
        }
    }
}

fn divide(a: i64, b: i64) -> Result<i64, MathError> {
    a.checked_div(b).ok_or(if b == 0 { MathError::DivisionByZero } else { MathError::Overflow })
}

fn squares() -> impl Iterator<Item = u64> {
    (1..=u64::from(u32::MAX)).map(|n| n * n)
}

pub fn bind_server(address: &str) -> amcell::Result<(Endpoint, State<Arithmetic>)> {
    let mut builder = Endpoint::builder();
    let arithmetic = Arithmetic::default().serve(&mut builder);
    Ok((builder.bind(address)?, arithmetic))
}

/// The address in the program's argument or, without one, that of a server on a new thread.
pub fn server_address() -> amcell::Result<String> {
    if let Some(address) = std::env::args().nth(1) {
        return Ok(address);
    }
    let (mut server, _) = bind_server("127.0.0.1:0")?;
    let address = server.local_addr().to_string();
    std::thread::spawn(move || server.poll_until(|_| false));
    Ok(address)
}
