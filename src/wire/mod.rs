//! The bytes on the wire, and nothing else: no state, no time and no decisions.
//!
//! Every offset, code and size of a wire format is in this folder, and `docs/wire-format.md`
//! describes them. The rest of the crate sees only the typed values that are decoded here.

pub mod cell;

mod burst;
mod control;
mod explain;
mod format;
mod framing;
mod lane;
mod link_cell;
mod message;
mod noise_cells;
mod packing;
mod path_cell;
#[cfg(test)]
mod samples;
mod setup;
mod status;

pub(crate) use burst::Burst;
pub(crate) use control::{Tag, set_tag, tag};
pub use explain::{explain, explain_all};
pub(crate) use format::{
    BARE, EPOCH_BITS, ETHERNET_CELLS, FALLBACK_CELLS, FRAMED, Format, MAX_CARRIED_CELLS,
    MAX_SHORT_MAC_BYTES, MIN_WINDOW_CELLS,
};
pub(crate) use framing::{Addressee, Datagram, Flaw, Framing};
pub(crate) use lane::{Base, Lane, PerLane, continued_run_length, run_length};
pub(crate) use link_cell::{Ack, Acks, ENCRYPTED, LaneFields, LinkCell};
pub(crate) use message::{Fragment, Piece, Receipt, cells_for, handler_number, push_message};
pub(crate) use noise_cells::{cells_of_noise, noise_in};
pub(crate) use packing::{Packed, Readable, decrypt_cells};
pub(crate) use path_cell::PathCell;
pub(crate) use setup::{Features, MAX_CHOICES, Offer, Refusal, Setup};
pub(crate) use status::{Farewell, SackRange, Status, widen};
