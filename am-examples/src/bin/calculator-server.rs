//! Serves the calculator until it is stopped: `calculator-server [ADDR]`.

fn main() -> amcell::Result<()> {
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:5349".into());
    let (mut endpoint, _) = am_examples::calculator::bind_server(&address)?;
    println!("listening on {}", endpoint.local_addr());
    endpoint.poll_until(|_| false)
}
