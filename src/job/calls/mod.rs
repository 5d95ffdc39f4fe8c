//! What a program calls on a team.

mod collectives;
mod finishing;
mod non_blocking;
mod running;
mod tagged;
mod untyped;

pub use untyped::Untyped;
