//! Many tokio tasks share one endpoint through a handle: `tokio-client [ADDR]`.

use am_examples::calculator::{CalculatorClient, server_address};
use amcell::Endpoint;
use amcell::rpc::{self, Handle, Rpc};

const TASKS: i64 = 100;
const CALLS: i64 = 100;

#[tokio::main(flavor = "current_thread")]
async fn main() -> rpc::Result<()> {
    let mut builder = Endpoint::builder();
    let rpc = Rpc::install(&mut builder);
    let handle = Handle::spawn(builder.bind_any()?)?;
    let address = server_address()?;
    let calculator =
        CalculatorClient::new(rpc, handle.run(|endpoint| endpoint.connect(address)).await??);

    let mut tasks = tokio::task::JoinSet::new();
    for task in 0..TASKS {
        let handle = handle.clone();
        tasks.spawn(async move {
            for n in 0..CALLS {
                assert_eq!(calculator.add(task, n).via(&handle).await?, Ok(task + n));
            }
            rpc::Result::Ok(())
        });
    }
    tasks.join_all().await.into_iter().collect::<rpc::Result<()>>()?;
    println!("tokio-client: ok, {} calls from {TASKS} tasks", TASKS * CALLS);
    Ok(())
}
