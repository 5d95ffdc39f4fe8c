//! The memory of a symmetric heap, which PEs on one host map from each other.
//!
//! A mapped region of `amcell::splitc` cannot serve as the heap. It never reveals an address, which keeps it
//! safe, whereas a C program needs plain pointers that have the same alignment at every PE.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;

use rustix::fs::MemfdFlags;
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous};
use rustix::process::{Resource, getrlimit};

use super::size::parse_size;

/// Every PE's heap starts at a multiple of this, so that an offset has one alignment at all of them.
pub const ALIGNMENT: usize = 1 << 30;
const DEFAULT_BYTES: usize = 1 << 30;
const NAME: &str = "amcell-heap";

/// How a neighbour finds a heap: a process ID, a descriptor there, and the file's inode.
pub type Locator = [u64; 3];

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
        return Ok((start.expose_provenance(), [0; 3], None));
    }
    let file = File::from(rustix::fs::memfd_create(NAME, MemfdFlags::CLOEXEC)?);
    file.set_len(bytes as u64)?;
    // SAFETY: as above.
    unsafe { mmap(start, bytes, access, MapFlags::SHARED | MapFlags::FIXED, &file, 0)? };
    let locator = [std::process::id().into(), file.as_raw_fd() as u64, file.metadata()?.ino()];
    Ok((start.expose_provenance(), locator, Some(file)))
}

/// Maps a neighbour's heap for the life of the process, if the system allows that.
pub fn open([process, descriptor, inode]: Locator, bytes: usize) -> Option<usize> {
    // In another PID namespace the path leads to some other process's file. Hence the checks.
    let path = format!("/proc/{process}/fd/{descriptor}");
    std::fs::read_link(&path).ok()?.to_str()?.strip_prefix("/memfd:")?.strip_prefix(NAME)?;
    let file = File::options().read(true).write(true).open(path).ok()?;
    file.metadata().ok().filter(|it| it.ino() == inode && it.len() == bytes as u64)?;
    let mapping = std::mem::ManuallyDrop::new(memmap2::MmapRaw::map_raw(&file).ok()?);
    Some(mapping.as_mut_ptr().expose_provenance())
}
