//! The memory of a symmetric heap, which PEs on one host map from each other.
//!
//! A mapped region of `amcell::splitc` cannot serve as the heap. It never reveals an address, which keeps it
//! safe, whereas a C program needs plain pointers that have the same alignment at every PE.

use std::fs::File;
use std::io;

use amcell::Locator;
use rustix::fs::MemfdFlags;
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous};
use rustix::process::{Resource, getrlimit};

use super::size::parse_size;

/// Every PE's heap starts at a multiple of this, so that an offset has one alignment at all of them.
pub const ALIGNMENT: usize = 1 << 30;
const DEFAULT_BYTES: usize = 1 << 30;

/// The size that the environment asks for.
pub fn size() -> Result<usize, String> {
    let found = ["SHMEM_SYMMETRIC_SIZE", "SMA_SYMMETRIC_SIZE"]
        .into_iter()
        .find_map(|name| Some((name, std::env::var(name).ok()?)));
    let Some((name, text)) = found else { return Ok(DEFAULT_BYTES) };
    parse_size(&text).ok_or_else(|| format!("{name} is {text:?}, not a size such as 512M or 2.5G"))
}

/// Maps a new heap for the life of the process, and returns its address. It takes memory only where
/// it is used. Neighbours can open it for as long as the file is kept.
pub fn create(bytes: usize, has_neighbours: bool) -> io::Result<(usize, Locator, Option<File>)> {
    let (access, private) =
        (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
    // SAFETY: the kernel chooses the address, so no existing memory is affected.
    let room = unsafe {
        mmap_anonymous(std::ptr::null_mut(), bytes + ALIGNMENT, ProtFlags::empty(), private)?
    };
    let start = room.map_addr(|address| address.next_multiple_of(ALIGNMENT));
    // A file beyond this limit would raise SIGXFSZ, which kills. Neighbours then use messages.
    let is_too_large = getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < bytes as u64);
    if !has_neighbours || is_too_large {
        // SAFETY: this replaces a part of the room that has just been set aside.
        unsafe { mmap_anonymous(start, bytes, access, private | MapFlags::FIXED)? };
        return Ok((start.expose_provenance(), Locator::default(), None));
    }
    let file = File::from(rustix::fs::memfd_create("amcell-heap", MemfdFlags::CLOEXEC)?);
    file.set_len(bytes as u64)?;
    // SAFETY: as above.
    unsafe { mmap(start, bytes, access, MapFlags::SHARED | MapFlags::FIXED, &file, 0)? };
    Ok((start.expose_provenance(), Locator::of(&file)?, Some(file)))
}

/// Maps a neighbour's heap for the life of the process, if the system allows that.
pub fn open(locator: Locator, bytes: usize) -> Option<usize> {
    let file =
        locator.open().filter(|file| file.metadata().is_ok_and(|it| it.len() == bytes as u64))?;
    let mapping = std::mem::ManuallyDrop::new(memmap2::MmapRaw::map_raw(&file).ok()?);
    Some(mapping.as_mut_ptr().expose_provenance())
}
