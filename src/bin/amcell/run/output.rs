//! Passing the ranks' output on: byte for byte, and in whole lines where those come soon enough.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::sys;

/// The start of a line is held back for this long in case its end comes, or until it has this size.
const HOLD_TIME: Duration = Duration::from_millis(200);
const MAX_HELD_BYTES: usize = 16 << 20;
/// Once the job has ended, a pipe that stays open and silent for this many naps of a millisecond is
/// taken to belong to a daemon that a rank has left. Naps are counted, and not time, so that no output
/// is lost if this whole process is held up.
const SILENT_NAPS: u32 = 500;

/// What has been written to stdout and stderr. They share one lock, as they may be the same file.
#[derive(Default)]
struct Written {
    writes: u64,
    /// For each stream, the rank whose tagged line has not ended.
    open_lines: [Option<usize>; 2],
}

#[derive(Default)]
pub struct Output {
    threads: Vec<JoinHandle<io::Result<()>>>,
    written: Arc<Mutex<Written>>,
}

fn lock(written: &Mutex<Written>) -> MutexGuard<'_, Written> {
    written.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Where one of a rank's two streams goes.
struct Sink<W> {
    to: W,
    stream: usize,
    rank: usize,
    is_tagged: bool,
    written: Arc<Mutex<Written>>,
}

impl<W: Write> Sink<W> {
    fn copy(&mut self, mut from: File) -> io::Result<()> {
        let mut buffer = vec![0; 64 << 10];
        let mut held = Vec::new();
        let mut since = Instant::now();
        loop {
            let left = HOLD_TIME.saturating_sub(since.elapsed());
            let is_overdue = left.is_zero() || held.len() > MAX_HELD_BYTES;
            if !held.is_empty() && (is_overdue || !sys::is_readable(&from, left)) {
                self.write(&std::mem::take(&mut held))?;
            }
            let read = match from.read(&mut buffer) {
                Ok(0) => break,
                // A terminal ends so.
                Err(error) if error.raw_os_error() == Some(libc::EIO) => break,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                length => &buffer[..length?],
            };
            let (lines, rest) =
                read.split_at(read.iter().rposition(|&it| it == b'\n').map_or(0, |at| at + 1));
            if !lines.is_empty() {
                held.extend_from_slice(lines);
                self.write(&held)?;
                held.clear();
            }
            if held.is_empty() {
                since = Instant::now();
            }
            held.extend_from_slice(rest);
        }
        let is_open = lock(&self.written).open_lines[self.stream] == Some(self.rank);
        held.extend((self.is_tagged && (is_open || !held.is_empty())).then_some(b'\n'));
        self.write(&held)
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        let mut written = lock(&self.written);
        let mut tagged = Vec::new();
        let open_line = &mut written.open_lines[self.stream];
        for line in bytes.split_inclusive(|&it| it == b'\n').take_while(|_| self.is_tagged) {
            if *open_line != Some(self.rank) {
                write!(tagged, "{}[{}] ", if open_line.is_some() { "\n" } else { "" }, self.rank)?;
            }
            tagged.extend_from_slice(line);
            *open_line = Some(self.rank).filter(|_| !line.ends_with(b"\n"));
        }
        self.to.write_all(if self.is_tagged { &tagged } else { bytes })?;
        written.writes += 1;
        self.to.flush()
    }
}

/// Makes the files in `folder` for a rank's stdout and stderr.
pub fn create_files(folder: &Path, rank: usize) -> io::Result<[(PathBuf, File); 2]> {
    let create = |ending| {
        let path = folder.join(format!("rank-{rank}.{ending}"));
        let file = std::fs::create_dir_all(folder).and_then(|()| File::create(&path));
        file.map_err(|error| about(&path, &error)).map(|file| (path, file))
    };
    Ok([create("out")?, create("err")?])
}

fn about(path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot write {}: {error}", path.display()))
}

impl Output {
    /// Passes on a rank's stdout and stderr.
    pub fn forward(
        &mut self,
        streams: [OwnedFd; 2],
        rank: usize,
        is_tagged: bool,
    ) -> io::Result<()> {
        let [stdout, stderr] = streams.map(File::from);
        let written = || Arc::clone(&self.written);
        let mut out = Sink { to: io::stdout(), stream: 0, rank, is_tagged, written: written() };
        let mut err = Sink { to: io::stderr(), stream: 1, rank, is_tagged, written: written() };
        self.threads.push(std::thread::Builder::new().spawn(move || out.copy(stdout))?);
        self.threads.push(std::thread::Builder::new().spawn(move || err.copy(stderr))?);
        Ok(())
    }

    /// Writes a rank's stdout and stderr to its `files`. It could do that itself, but could then not say that
    /// their disk is full.
    pub fn save(
        &mut self,
        streams: [OwnedFd; 2],
        rank: usize,
        files: [(PathBuf, File); 2],
    ) -> io::Result<()> {
        for (stream, (from, (path, to))) in streams.into_iter().zip(files).enumerate() {
            let mut sink =
                Sink { to, stream, rank, is_tagged: false, written: Arc::clone(&self.written) };
            let copy = move || sink.copy(from.into()).map_err(|error| about(&path, &error));
            self.threads.push(std::thread::Builder::new().spawn(copy)?);
        }
        Ok(())
    }

    /// Waits until all output has been passed on, however slowly it is being read.
    pub fn finish(self) -> io::Result<()> {
        let mut seen = 0;
        let mut silent_naps = 0;
        while !self.threads.iter().all(JoinHandle::is_finished) && silent_naps < SILENT_NAPS {
            std::thread::sleep(Duration::from_millis(1));
            // A write holds the lock, so waiting for a slow reader does not count as silence.
            let writes = lock(&self.written).writes;
            (seen, silent_naps) = (writes, if writes == seen { silent_naps + 1 } else { 0 });
        }
        let outcomes = self
            .threads
            .into_iter()
            .filter(JoinHandle::is_finished)
            .filter_map(|thread| thread.join().ok());
        // A reader that has seen enough, such as `head`, is no failure.
        outcomes
            .filter_map(Result::err)
            .find(|error| error.kind() != io::ErrorKind::BrokenPipe)
            .map_or(Ok(()), Err)
    }
}
