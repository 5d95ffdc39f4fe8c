//! The cost of the cell codec and of dispatch: `cargo bench`.

use std::hint::black_box;
use std::time::Instant;

use amcell::cell::{Cell, Kind, VirtualCircuit};
use amcell::{Endpoint, ReplyId, RequestId};

const ECHO: RequestId<[u8; 40]> = RequestId::named("echo");
const ECHOED: ReplyId<[u8; 40]> = ReplyId::named("echoed");
const COUNT: RequestId<u64> = RequestId::named("count");

/// The median nanoseconds for one of the `operations` that `run` does.
fn time(operations: u32, mut run: impl FnMut(u32)) -> f64 {
    let mut samples = [0.0; 15].map(|_| {
        let started = Instant::now();
        run(operations);
        started.elapsed().as_nanos() as f64 / f64::from(operations)
    });
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let circuit = VirtualCircuit::new(0, 32);
    let cell = Cell::new(circuit, Kind::Request, 1, 7, &[0x5A; 40])?;
    let table = crc::Crc::<u16, crc::Table<16>>::new(&crc::CRC_10_ATM);
    let unit = time(100_000, |n| {
        (0..n).for_each(|_| _ = black_box(table.checksum(&black_box(&cell).as_bytes()[5..])))
    });
    let show = |name: &str, ns: f64| println!("{name:<52}{ns:>9.1} ns{:>9.2} x", ns / unit);
    show("CRC-10 of a cell by the crc crate's 16 tables", unit);
    show(
        "Cell::new",
        time(100_000, |n| {
            (0..n).for_each(|i| {
                _ = black_box(Cell::new(
                    circuit,
                    Kind::Request,
                    i as u16,
                    i,
                    black_box(&[0x5A; 40]),
                ))
            })
        }),
    );
    show(
        "Cell::verify",
        time(100_000, |n| (0..n).for_each(|_| _ = black_box(black_box(&cell).verify()))),
    );

    // One endpoint is both sides here, so these are the costs of sender and receiver together.
    let mut builder = Endpoint::builder();
    let total = builder.state(0_u64);
    builder.on_request(ECHO, |request, bytes| request.reply(ECHOED, bytes));
    builder.on_reply_with(ECHOED, total, |total, _, bytes| *total += u64::from(bytes[0]));
    builder.on_request_with(COUNT, total, |total, _, n| *total += n);
    let mut endpoint = builder.shared_memory(false).bind("127.0.0.1:0")?;
    let peer = endpoint.connect(endpoint.local_addr())?;
    let mut dispatch = |operations, send: &dyn Fn(&mut Endpoint) -> amcell::Result<()>| {
        time(operations, |n| {
            (0..n)
                .try_for_each(|_| send(&mut endpoint))
                .and_then(|()| endpoint.wait_handled(peer))
                .expect("loopback works");
        })
    };
    show("poll with nothing to do", dispatch(20_000, &|endpoint| endpoint.poll().map(drop)));
    show(
        "batched request without a reply",
        dispatch(200_000, &|endpoint| endpoint.batch(peer, COUNT, 1)),
    );
    show(
        "batched request and reply",
        dispatch(200_000, &|endpoint| endpoint.batch(peer, ECHO, [1; 40])),
    );
    show(
        "lone request and reply",
        dispatch(2_000, &|endpoint| {
            endpoint.request(peer, ECHO, [1; 40]).and_then(|()| endpoint.wait_handled(peer))
        }),
    );
    Ok(())
}
