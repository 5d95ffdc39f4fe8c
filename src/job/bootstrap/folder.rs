//! A rendezvous in a private folder that all hosts can see, for launchers without PMI-1.

use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::{Exchange, LATE, Place, Result, variable};

const LOOK_INTERVAL: Duration = Duration::from_millis(5);

pub(super) struct Folder {
    path: PathBuf,
    place: Place,
}

impl Folder {
    /// The values of the variables `names` tell this job from others.
    pub fn open(names: &[&str], place: Place) -> Result<Self> {
        let values: Vec<_> = names.iter().map(|name| variable(name)).collect();
        if values.iter().all(Option::is_none) {
            return Err(format!(
                "the launcher set none of {}, so jobs cannot be told apart",
                names.join(", ")
            ));
        }
        let base = std::env::var_os("AMCELL_RENDEZVOUS")
            .map(PathBuf::from)
            .or_else(|| Some(std::env::home_dir()?.join(".amcell")));
        let base = base.ok_or(
            "there is no home folder; set AMCELL_RENDEZVOUS to a folder that all hosts share",
        )?;
        let job = blake3::hash(format!("{values:?}").as_bytes()).to_hex();
        let folder = Self { path: base.join(format!("job-{}", &job[..24])), place };
        folder.make_private().map_err(|error| folder.explain(&error))?;
        Ok(folder)
    }

    fn make_private(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.path)?;
        // A file of our own shows which user we are. It exists already if the folder is stale.
        let own = self.create(&format!("rank-{}", self.place.rank))?.metadata()?;
        let folder = fs::symlink_metadata(&self.path)?;
        let is_private = folder.is_dir() && folder.uid() == own.uid() && folder.mode() & 0o077 == 0;
        if is_private { Ok(()) } else { Err(io::Error::other("other users can reach it")) }
    }

    fn create(&self, name: &str) -> io::Result<fs::File> {
        OpenOptions::new().write(true).create_new(true).mode(0o600).open(self.path.join(name))
    }

    fn explain(&self, error: &io::Error) -> String {
        format!(
            "cannot use the folder {}: {error}; AMCELL_RENDEZVOUS chooses another",
            self.path.display()
        )
    }

    fn publish(&self, round: &str, word: &str) -> Result<()> {
        let file = self.create(&format!("{round}-{}", self.place.rank));
        file.and_then(|mut file| file.write_all(format!("{word}\n").as_bytes()))
            .map_err(|error| self.explain(&error))
    }

    fn collect(&self, round: &str) -> Result<Vec<String>> {
        let word = |rank| {
            // The newline shows that a file is whole.
            let read = || {
                Some(
                    fs::read_to_string(self.path.join(format!("{round}-{rank}")))
                        .ok()?
                        .strip_suffix('\n')?
                        .into(),
                )
            };
            self.wait_for(read).ok_or_else(|| {
                format!(
                    "rank {rank} did not join {LATE}; can all hosts see {}?",
                    self.path.display()
                )
            })
        };
        (0..self.place.size).map(word).collect()
    }

    fn wait_for<T>(&self, look: impl Fn() -> Option<T>) -> Option<T> {
        loop {
            match look() {
                None if Instant::now() < self.place.deadline => std::thread::sleep(LOOK_INTERVAL),
                found => return found,
            }
            // Listing a folder makes NFS drop its memory of files that were missing.
            let _ = self.path.read_dir().map(Iterator::count);
        }
    }
}

impl Exchange for Folder {
    fn trade(&mut self, round: &str, word: &str) -> Result<Vec<String>> {
        self.publish(round, word)?;
        self.collect(round)
    }

    /// Rank 0 removes the folder once all are ready, which is the others' signal to go.
    fn finish(&mut self) -> Result<()> {
        self.publish("ready", "")?;
        if self.place.rank == 0 {
            self.collect("ready")?;
            return fs::remove_dir_all(&self.path).map_err(|error| self.explain(&error));
        }
        self.wait_for(|| (!self.path.exists()).then_some(()))
            .ok_or_else(|| format!("not every rank joined {LATE}"))
    }
}

impl Drop for Folder {
    /// Leaves no key behind after a failure.
    fn drop(&mut self) {
        for round in ["rank", "host", "address", "ready"] {
            let _ = fs::remove_file(self.path.join(format!("{round}-{}", self.place.rank)));
        }
        let _ = fs::remove_dir(&self.path);
    }
}
