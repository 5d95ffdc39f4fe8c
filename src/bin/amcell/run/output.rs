//! Passing the ranks' output on in whole lines.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::Child;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// Longer lines are passed on in pieces.
const MAX_LINE_BYTES: u64 = 16 << 20;
/// At the end, a pipe that is open but silent for this long belongs to a daemon that a rank left.
const SILENCE: Duration = Duration::from_millis(500);

/// One lock for both streams, which may be the same file.
static WRITING: Mutex<()> = Mutex::new(());

#[derive(Default)]
pub struct Output {
    threads: Vec<JoinHandle<io::Result<()>>>,
    lines: Arc<AtomicU64>,
}

impl Output {
    pub fn forward(&mut self, child: &mut Child, tag: String) -> io::Result<()> {
        if let Some((stdout, stderr)) = child.stdout.take().zip(child.stderr.take()) {
            self.copy(stdout, io::stdout(), tag.clone())?;
            self.copy(stderr, io::stderr(), tag)?;
        }
        Ok(())
    }

    fn copy(
        &mut self,
        from: impl Read + Send + 'static,
        mut to: impl Write + Send + 'static,
        tag: String,
    ) -> io::Result<()> {
        let lines = Arc::clone(&self.lines);
        self.threads.push(std::thread::Builder::new().spawn(move || {
            let (mut from, mut line) = (BufReader::new(from), tag.clone().into_bytes());
            loop {
                line.truncate(tag.len());
                if from.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? == 0 {
                    return Ok(());
                }
                if !line.ends_with(b"\n") {
                    line.push(b'\n');
                }
                let _writing = WRITING.lock().unwrap_or_else(PoisonError::into_inner);
                to.write_all(&line)?;
                lines.fetch_add(1, Ordering::Relaxed);
            }
        })?);
        Ok(())
    }

    /// Waits until all output has been passed on, however slowly it is being read.
    pub fn finish(self) -> io::Result<()> {
        let mut progress = (0, Instant::now());
        while !self.threads.iter().all(JoinHandle::is_finished) && progress.1.elapsed() < SILENCE {
            std::thread::sleep(Duration::from_millis(1));
            let _writing = WRITING.lock();
            let lines = self.lines.load(Ordering::Relaxed);
            if lines != progress.0 {
                progress = (lines, Instant::now());
            }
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
