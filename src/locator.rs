//! How a process finds the shared memory of another on its host.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;

use bytemuck::{Pod, Zeroable};

/// Names a file from `memfd_create` to the user's other processes, for as long as it is open. The file's
/// own name must begin with `amcell`. The default names none.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Locator {
    process: u64,
    descriptor: u64,
    inode: u64,
}

impl Locator {
    /// # Errors
    /// If the system cannot say which file it is.
    pub fn of(file: &File) -> io::Result<Self> {
        let process = std::process::id().into();
        let descriptor = file.as_raw_fd() as u64;
        Ok(Self { process, descriptor, inode: file.metadata()?.ino() })
    }

    /// Opens the file to read and write, if the system allows that.
    pub fn open(self) -> Option<File> {
        // In another PID namespace the path leads to some other process's file. Hence the checks.
        let path = format!("/proc/{}/fd/{}", self.process, self.descriptor);
        std::fs::read_link(&path).ok()?.to_str()?.strip_prefix("/memfd:amcell")?;
        let file = File::options().read(true).write(true).open(path).ok()?;
        (file.metadata().ok()?.ino() == self.inode).then_some(file)
    }
}
