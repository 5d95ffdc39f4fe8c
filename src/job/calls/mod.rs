//! What a program calls on a team.

mod collectives;
mod finishing;
mod joining;
mod non_blocking;
mod running;
mod tagged;
mod untyped;

pub(super) use joining::Start;
pub use untyped::Untyped;
