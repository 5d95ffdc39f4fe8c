//! The memory of a symmetric heap, which PEs on one host map from each other.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;

use rustix::fs::MemfdFlags;
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous};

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

/// The standard ignores all that follows the first letter of the unit.
fn parse_size(text: &str) -> Option<usize> {
    let text = text.trim().to_lowercase();
    let (number, unit) = text.split_at(text.find(['k', 'm', 'g', 't']).unwrap_or(text.len()));
    let shift = unit.chars().next().and_then(|letter| " kmgt".find(letter)).unwrap_or(0) * 10;
    let bytes = number.trim().parse::<f64>().ok()? * (1_u64 << shift) as f64;
    (0.0..1e17).contains(&bytes).then(|| (bytes.ceil() as usize).max(1).next_multiple_of(1 << 16))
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
    if !has_neighbours {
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
    // In another namespace of IDs this is some other process's file.
    let path = format!("/proc/{process}/fd/{descriptor}");
    std::fs::read_link(&path).ok()?.to_str()?.strip_prefix("/memfd:")?.strip_prefix(NAME)?;
    let file = File::options().read(true).write(true).open(path).ok()?;
    file.metadata().ok().filter(|it| it.ino() == inode && it.len() == bytes as u64)?;
    let mapping = std::mem::ManuallyDrop::new(memmap2::MmapRaw::map_raw(&file).ok()?);
    Some(mapping.as_mut_ptr().expose_provenance())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_the_standard_says() {
        for (text, bytes) in [
            ("20m", 20 << 20),
            ("3.1M", 50 << 16),
            ("20kk", 1 << 16),
            (".5m", 1 << 19),
            ("2 GB", 2 << 30),
            ("0", 1 << 16),
            ("1e6", 1 << 20),
        ] {
            assert_eq!(parse_size(text), Some(bytes), "{text}");
        }
        assert!(
            ["", "m", "-1k", "nan", "5x", "1e30t"].iter().all(|text| parse_size(text).is_none())
        );
    }
}
