//! What a program calls on a team.

mod collectives;
mod non_blocking;
mod running;
mod tagged;

pub use non_blocking::Barrier;
