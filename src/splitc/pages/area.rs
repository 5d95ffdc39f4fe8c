//! One region's memory at a rank, which has its home pages and its copies of the others.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::view::{Level, View};
use crate::mapping::Mapping;

pub(super) struct Area {
    pub pages: Range<usize>,
    /// The pages whose home is here.
    pub own: Range<usize>,
    /// How many pages in a row each rank is the home of.
    block: usize,
    page_bytes: usize,
    view: Arc<View>,
    file: File,
    /// The same memory as the view's, and always accessible. A page is filled here before any thread sees it.
    alias: Mapping,
}

impl Area {
    pub fn new(
        view: Arc<View>,
        (file, alias): (File, Mapping),
        page_bytes: usize,
        [rank, size]: [usize; 2],
    ) -> Self {
        let pages = view.start / page_bytes..(view.start + view.bytes) / page_bytes;
        let block = pages.len().div_ceil(size);
        let [first, end] = [rank, rank + 1].map(|rank| pages.end.min(pages.start + rank * block));
        Self { pages, own: first..end, block, page_bytes, view, file, alias }
    }

    pub fn home_of(&self, page: usize) -> usize {
        (page - self.pages.start) / self.block
    }

    fn offsets(&self, pages: Range<usize>) -> Range<usize> {
        (pages.start - self.pages.start) * self.page_bytes
            ..(pages.end - self.pages.start) * self.page_bytes
    }

    pub fn protect(&self, pages: Range<usize>, level: Level) -> io::Result<()> {
        self.view.protect(self.offsets(pages), level)
    }

    pub fn words(&self, pages: Range<usize>) -> &[AtomicU64] {
        let bytes = self.offsets(pages);
        &self.alias.words()[bytes.start / 8..bytes.end / 8]
    }

    pub fn read(&self, page: usize) -> impl Iterator<Item = u64> {
        self.words(page..page + 1).iter().map(|word| word.load(Relaxed))
    }

    /// Home `pages` that are write-protected, to be copied into a reply while the table is locked.
    pub fn bytes(&self, pages: Range<usize>) -> &[u8] {
        let words = self.words(pages);
        // SAFETY: nothing can change them meanwhile.
        unsafe { std::slice::from_raw_parts(words.as_ptr().cast(), size_of_val(words)) }
    }

    /// Stores copies from `first` on. Writing to the file spares the kernel clearing and mapping each page.
    pub fn store(&self, first: usize, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all_at(bytes, self.offsets(first..first).start as u64)
    }

    pub fn give_back(&self, pages: Range<usize>) {
        let bytes = self.offsets(pages);
        self.alias.give_back(bytes.start / 8..bytes.end / 8);
    }
}
