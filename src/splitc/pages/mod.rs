//! Shared pages: memory that every rank reads and writes with plain loads and stores.
//!
//! Ranks that are all on one host map the same memory. Otherwise each page has a *home* rank, and the others
//! keep copies, with release consistency:
//!
//! - A first read faults, and fetches the page. A first write keeps a *twin* of it.
//! - A *release*, before a barrier or an unlock, sends each home the bytes that differ from the twins. So
//!   several ranks can write one page.
//! - A home notes whose copies a change makes stale. It write-protects the pages that others have copies of,
//!   to learn of its own changes.
//! - An *acquire*, after a barrier or a lock, asks the homes for those notes, and drops the stale copies.
//!
//! A fault can come while its thread has the program's endpoint, and a home may not be polling that. So a
//! rank has two endpoints for this alone: its [`cache`] asks, and its [`home`] answers on a thread of its own.

mod allocate;
mod area;
mod cache;
mod cell;
mod diff;
mod fault;
mod home;
mod link;
mod pager;
mod table;
mod view;
mod wire;

pub use cell::{SharedCell, SharedPages};
pub(super) use pager::Pager;
