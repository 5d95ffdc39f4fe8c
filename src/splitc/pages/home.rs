//! The thread that serves a rank's home pages to the others.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::task::Waker;

use bytemuck::bytes_of;

use super::diff;
use super::link::or_end_job;
use super::table::Table;
use super::wire::{ASK, CHANGES, FETCH, Fetch, MAX_FETCH_BYTES, MAX_STALE, PAGES, STALE};
use crate::unwind::lock;
use crate::{Builder, Endpoint};

/// Ends the thread when it is dropped.
pub(super) struct Home(Arc<AtomicBool>, Waker);

/// Adds the handlers for a job of `size` ranks. A request that no rank would make ends its connection.
pub(super) fn install(builder: &mut Builder, table: &Arc<Mutex<Table>>, size: usize) {
    let key = builder.state(Arc::clone(table));
    builder.on_request_with(FETCH, key, move |table, mut request, Fetch { rank, first, count }| {
        let (peer, pages) = (request.peer(), first as usize..first.saturating_add(count) as usize);
        let mut table = lock(table);
        let area = table.area(pages.start).cloned().filter(|area| {
            let is_here = area.own.contains(&pages.start) && pages.end <= area.own.end;
            is_here
                && rank < size as u64
                && (count == 1 || area.bytes(pages.clone()).len() <= MAX_FETCH_BYTES)
        });
        let Some(area) = area else { return request.disconnect(peer) };
        or_end_job(table.lend(pages.clone(), rank as usize));
        request.reply_from(PAGES, [bytes_of(&first), area.bytes(pages)]);
    });
    builder.on_request_with(CHANGES, key, |table, mut request, message| {
        if apply(&mut lock(table), message).is_none() {
            let peer = request.peer();
            request.disconnect(peer);
        }
    });
    builder.on_request_with(ASK, key, |table, request, rank| {
        request.reply(STALE, &lock(table).take_stale(rank as usize, MAX_STALE));
    });
}

fn apply(table: &mut Table, message: &[u8]) -> Option<()> {
    let (writer, mut diffs) = message.split_first_chunk()?;
    while !diffs.is_empty() {
        let (page, changes) = diff::read(&mut diffs)?;
        diff::apply(
            table.area(page).filter(|it| it.own.contains(&page))?.words(page..page + 1),
            changes,
        );
        table.note_change(page, Some(u64::from_le_bytes(*writer) as usize));
    }
    Some(())
}

impl Home {
    pub fn start(mut endpoint: Endpoint) -> io::Result<Self> {
        let home = Self(Arc::default(), endpoint.waker());
        let has_ended = Arc::clone(&home.0);
        crate::spawn_thread("amcell-pages", move || {
            or_end_job(endpoint.poll_until(|_| has_ended.load(SeqCst)));
        })?;
        Ok(home)
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
        self.1.wake_by_ref();
    }
}
