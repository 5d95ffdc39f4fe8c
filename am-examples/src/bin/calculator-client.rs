//! Calls a `calculator-server`, or with no argument one of its own: `calculator-client [ADDR]`.

use std::time::{Duration, Instant};

use am_examples::calculator::{CalculatorClient, MathError, server_address};
use amcell::Endpoint;
use amcell::rpc::{self, Rpc};

const PIPELINED: i64 = 100_000;

fn main() -> rpc::Result<()> {
    let mut builder = Endpoint::builder();
    let rpc = Rpc::install(&mut builder);
    let endpoint = &mut builder.bind_any()?;
    let calculator = CalculatorClient::new(rpc, endpoint.connect(server_address()?)?);

    assert_eq!(calculator.add(2, 3).call(endpoint)?, Ok(5));
    let quotient = calculator.divide(1, 0).timeout(Duration::from_secs(10)).call(endpoint)?;
    assert_eq!(quotient, Err(MathError::DivisionByZero));

    let mut squares = calculator.squares().start(endpoint)?;
    for n in 1..=1000 {
        assert_eq!(squares.next(endpoint)?, Some(n * n));
    }

    let started = Instant::now();
    let tickets = (0..PIPELINED)
        .map(|n| calculator.add(n, n).start(endpoint))
        .collect::<rpc::Result<Vec<_>>>()?;
    for (n, sum) in (0..).zip(rpc::wait_all(endpoint, tickets)) {
        assert_eq!(sum?, Ok(2 * n));
    }
    println!(
        "calculator-client: ok, {:.0} pipelined calls a second",
        PIPELINED as f64 / started.elapsed().as_secs_f64()
    );
    Ok(())
}
