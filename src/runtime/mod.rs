//! What runs the protocol: the engine that joins it to a transport, the lock around that, the
//! keeper thread, and the clock. The program's code never runs in here.

mod clock;
mod engine;
mod giving_way;
mod host;
mod idle;
mod keeper;
mod shared;
mod stops;
mod wake;

pub(crate) use clock::Clock;
pub(crate) use engine::{Engine, Intake};
pub use giving_way::give_way;
pub(crate) use host::{Host, System};
pub(crate) use idle::Idler;
pub use idle::Waiting;
pub(crate) use keeper::{BackgroundProgress, KEEPER_INTERVAL};
pub(crate) use shared::{Locked, SharedEngine};
pub(crate) use stops::Stops;
