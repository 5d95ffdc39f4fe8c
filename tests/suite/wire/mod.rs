//! The bytes on the wire.

mod cells;
mod recordings;
