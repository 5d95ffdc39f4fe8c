//! Collectives.
//!
//! Every message carries its collective's signature, and is compared with the receiver's own when it
//! arrives. Ranks that disagree might send each other nothing, so each also sends its signature to
//! the next rank. Where the data alone would let a rank finish without hearing from all, further
//! rounds make that a dissemination barrier. This *agreement* runs beside the data, not before it.

mod layout;
mod line;
mod members;
mod moving;
mod operation;
mod reducing;
mod running;
mod runs;
mod signature;
mod teams;

pub(super) use layout::Terms;
pub(super) use line::Line;
pub(super) use members::Members;
pub(super) use moving::children;
pub(super) use running::{AGREE, PIECE, Resume, resume};
pub(super) use signature::{Header, Kind, Signature};
pub(super) use teams::{ABORT, JOINING, Teams, WHOLE_JOB};
