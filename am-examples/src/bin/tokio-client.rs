//! Many tokio tasks share one client of a `calculator-server` or a `tokio-server`, or with no
//! argument of a server of its own: `tokio-client [ADDR]`.

use am_examples::calculator::aio::CalculatorClient;
use am_examples::calculator::server_address;
use amcell::rpc::{self, aio::Client};

const TASKS: i64 = 100;
const CALLS: i64 = 100;

#[tokio::main(flavor = "current_thread")]
async fn main() -> rpc::Result<()> {
    let calculator = CalculatorClient::new(Client::connect(server_address()?).await?);
    let mut tasks = tokio::task::JoinSet::new();
    for task in 0..TASKS {
        let calculator = calculator.clone();
        tasks.spawn(async move {
            for n in 0..CALLS {
                assert_eq!(calculator.add(task, n).await?, Ok(task + n));
            }
            rpc::Result::Ok(())
        });
    }
    let mut squares = calculator.squares().await?;
    for n in 1..=1000 {
        assert_eq!(squares.next().await.transpose()?, Some(n * n));
    }
    tasks.join_all().await.into_iter().collect::<rpc::Result<()>>()?;
    println!("tokio-client: ok, {} calls from {TASKS} tasks", TASKS * CALLS);
    Ok(())
}
