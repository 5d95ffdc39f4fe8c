//! Jobs.

mod collectives;
mod hangs;
mod hostile;
mod lost_rank;
mod on_demand;
mod tagged;
pub mod teams;
mod transfers;
mod untyped;
