//! The thread that serves a rank's home pages to the others.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Waker;

use bytemuck::{bytes_of, cast_slice};

use super::diff;
use super::link::or_end_job;
use super::table::Table;
use super::view::Level;
use super::wire::{ASK, CHANGES, FETCH, Fetch, MAX_FETCH_BYTES, MAX_STALE, PAGES, STALE};
use crate::logging::postponed;
use crate::unwind::lock;
use crate::{Builder, Context, Endpoint, Request, State};

/// Ends the thread when it is dropped.
pub(super) struct Home(Arc<AtomicBool>, Waker);

pub(super) struct Lender {
    table: Arc<Mutex<Table>>,
    /// A lone page is sent before it is write-protected, which takes longer than the rest of its fetch. This is
    /// its number until then, and what was sent of it.
    unprotected: Option<usize>,
    sent: Vec<u64>,
}

impl Lender {
    /// Locks the table, once no change can have gone unnoticed.
    fn settle(&mut self) -> MutexGuard<'_, Table> {
        let mut table = lock(&self.table);
        if let Some(page) = self.unprotected.take()
            && let Some(area) = table.area(page).cloned()
        {
            or_end_job(table.restrict([page]));
            if !area.read(page).eq(self.sent.iter().copied()) {
                table.note_change(page, None);
            }
        }
        table
    }

    fn on_fetch(
        &mut self,
        mut request: Request<'_>,
        Fetch { rank, first, count }: Fetch,
        size: usize,
    ) {
        let peer = request.peer();
        let pages = first as usize..first.saturating_add(count) as usize;
        let mut table = self.settle();
        let area = table.area(pages.start).cloned().filter(|area| {
            let is_here = area.own.contains(&pages.start) && pages.end <= area.own.end;
            is_here
                && rank < size as u64
                && (count == 1 || size_of_val(area.words(pages.clone())) <= MAX_FETCH_BYTES)
        });
        let Some(area) = area else { return request.disconnect(peer) };
        table.lend(pages.clone(), rank as usize);
        if count == 1 {
            drop(table);
            self.unprotected = Some(pages.start);
            self.sent.clear();
            self.sent.extend(area.read(pages.start));
            request.reply_from(PAGES, [bytes_of(&first), cast_slice(&self.sent)]);
        } else {
            or_end_job(table.restrict(pages.clone()));
            if pages.clone().all(|page| table.level(page) < Level::Write) {
                return request.reply_from(PAGES, [bytes_of(&first), area.bytes(pages)]);
            }
            // Some are pinned, and may be changing.
            let words = Vec::from_iter(pages.flat_map(|page| area.read(page)));
            request.reply_from(PAGES, [bytes_of(&first), cast_slice(&words)]);
        }
    }
}

/// Adds the handlers for a job of `size` ranks. A request that no rank would make ends its connection.
pub(super) fn install(
    builder: &mut Builder,
    table: &Arc<Mutex<Table>>,
    size: usize,
) -> State<Lender> {
    let key =
        builder.state(Lender { table: Arc::clone(table), unprotected: None, sent: Vec::new() });
    builder.on_request_with(FETCH, key, move |lender, request, fetch| {
        lender.on_fetch(request, fetch, size)
    });
    builder.on_request_with(CHANGES, key, |lender, mut request, message| {
        if apply(&mut lender.settle(), message).is_none() {
            let peer = request.peer();
            request.disconnect(peer);
        }
    });
    builder.on_request_with(ASK, key, |lender, request, rank| {
        request.reply(STALE, &lender.settle().take_stale(rank as usize, MAX_STALE));
    });
    key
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
    pub fn start(mut endpoint: Endpoint, lender: State<Lender>) -> io::Result<Self> {
        let home = Self(Arc::default(), endpoint.waker());
        let has_ended = Arc::clone(&home.0);
        crate::spawn_thread("amcell-pages", move || {
            let is_done = |context: &mut Context| {
                if context[lender].unprotected.is_some() {
                    drop(context[lender].settle());
                }
                has_ended.load(SeqCst)
            };
            // The logger may be in a fault, and waiting for a rank whose logger waits for this thread.
            or_end_job(postponed(|| endpoint.poll_until(is_done)));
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
