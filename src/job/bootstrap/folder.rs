//! A rendezvous in a private folder that all hosts can see, for an `srun` with neither PMI-1 nor PMIx.
//!
//! In each round every rank writes a line, and rank 0 writes them all to one file. The folder may hold
//! the files of an attempt that was interrupted. So rank 0 empties it first, the others write again
//! what has vanished, and each line starts with a random number by which its writer knows it.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::claim::claim_rank;
use super::environment::{place, variable};
use super::exchange::{Exchange, LATE};
use super::parse::{self, Result};

const LOOK_INTERVAL: Duration = Duration::from_millis(5);

pub(super) struct Folder {
    path: PathBuf,
    rank: usize,
    size: usize,
    deadline: Instant,
    nonce: u64,
    /// The rounds of the join that is under way.
    rounds: Vec<String>,
    /// Each rank's word in each round of the latest join, as the files are gone once it is over.
    words: HashMap<String, Vec<String>>,
}

impl Folder {
    /// The values of the variables `names` tell this job from others.
    pub fn open(names: &[&str], deadline: Instant) -> Result<Self> {
        let (rank, size) = place("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")?;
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
        let path = base.join(format!("job-{}", &job[..24]));
        claim_rank(&path.to_string_lossy(), rank)?;
        let nonce = getrandom::u64().map_err(|error| error.to_string())?;
        let folder =
            Self { path, rank, size, deadline, nonce, rounds: Vec::new(), words: HashMap::new() };
        if rank == 0 {
            folder.empty();
        }
        Ok(folder)
    }

    fn empty(&self) {
        if self.path.symlink_metadata().is_ok_and(|it| it.is_dir()) {
            let files = self.path.read_dir().into_iter().flatten().flatten();
            files.for_each(|file| _ = fs::remove_file(file.path()));
        }
    }

    fn file(&self, round: &str, writer: impl std::fmt::Display) -> PathBuf {
        self.path.join(format!("{round}-{writer}"))
    }

    /// Makes `file` appear whole, in a folder that is known to be private.
    fn try_write(&self, file: &Path, text: &str) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.path)?;
        let draft = self.file("draft", self.nonce);
        let mut own = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&draft)?;
        // A file of our own shows which user we are.
        let folder = fs::symlink_metadata(&self.path)?;
        if !folder.is_dir() || folder.uid() != own.metadata()?.uid() || folder.mode() & 0o077 != 0 {
            return Err(io::Error::other("other users can reach it"));
        }
        // Different users can look alike, as a user namespace or NFS shows all that it does not know as
        // `nobody`. Only the real owner may set the mode.
        fs::set_permissions(&self.path, folder.permissions())?;
        own.write_all(text.as_bytes())?;
        drop(own);
        fs::rename(draft, file)
    }

    /// Returns false if the folder was emptied meanwhile.
    fn write(&self, file: &Path, text: &str) -> Result<bool> {
        match self.try_write(file, text) {
            Ok(()) => Ok(true),
            Err(error)
                if error.kind() == io::ErrorKind::NotFound && Instant::now() < self.deadline =>
            {
                Ok(false)
            }
            Err(error) => Err(format!(
                "cannot use the folder {}: {error}; AMCELL_RENDEZVOUS chooses another",
                self.path.display()
            )),
        }
    }

    fn line(&self, word: &str) -> String {
        format!("{} {word}\n", self.nonce)
    }

    /// All ranks' lines of a round, once rank 0 has written them with this rank's.
    fn summary(&self, round: &str) -> Option<String> {
        let all = fs::read_to_string(self.file(round, "all")).ok()?;
        parse::has_own_line(&all, self.rank, self.nonce).then_some(all)
    }

    /// Gives `word`, and waits until `look` finds something.
    fn offer<T>(
        &mut self,
        round: &str,
        word: &str,
        mut look: impl FnMut(&Self) -> Option<T>,
    ) -> Result<T> {
        self.rounds.push(round.into());
        let own = self.file(round, self.rank);
        let line = self.line(word);
        self.write(&own, &line)?;
        loop {
            if let Some(found) = look(self) {
                return Ok(found);
            } else if Instant::now() >= self.deadline {
                let missing = (0..self.size).find(|&rank| !self.file(round, rank).exists());
                let rank = missing.unwrap_or(0);
                let path = self.path.display();
                return Err(format!("rank {rank} did not join {LATE}; can all hosts see {path}?"));
            } else if !own.exists() {
                self.write(&own, &line)?;
            }
            std::thread::sleep(LOOK_INTERVAL);
            // Listing a folder makes NFS drop its memory of files that were missing.
            let _ = self.path.read_dir().map(Iterator::count);
        }
    }

    /// Rank 0's wait for every rank's line.
    fn gather(&mut self, round: &str, word: &str) -> Result<String> {
        let mut lines = Vec::new();
        self.offer(round, word, |folder| {
            let next = |rank| fs::read_to_string(folder.file(round, rank)).ok();
            lines.extend((lines.len()..folder.size).map_while(next));
            (lines.len() == folder.size).then(|| lines.concat())
        })
    }

    fn trade(&mut self, round: &str, word: &str) -> Result<Vec<String>> {
        let all = if self.rank == 0 {
            let all = self.gather(round, word)?;
            while !self.write(&self.file(round, "all"), &all)? {}
            all
        } else {
            self.offer(round, word, |folder| folder.summary(round))?
        };
        parse::folder_words(&all, self.size)
    }
}

impl Exchange for Folder {
    fn place(&self) -> (usize, usize) {
        (self.rank, self.size)
    }

    fn share(&mut self, round: &str, word: &str, deadline: Instant) -> Result<()> {
        self.deadline = deadline;
        if self.rounds.is_empty() {
            self.words.clear();
        }
        let words = self.trade(round, word)?;
        self.words.insert(round.into(), words);
        Ok(())
    }

    fn get(&mut self, round: &str, rank: usize, _: Instant) -> Result<String> {
        let word = self.words.get(round).and_then(|words| words.get(rank));
        word.cloned().ok_or_else(|| format!("the folder had no {round} for rank {rank}"))
    }

    /// Rank 0 empties the folder once all are ready, which is the others' signal to go.
    fn finish(&mut self, _: Instant) -> Result<()> {
        let first = self.rounds[0].clone();
        match self.rank {
            0 => self.gather("ready", "").map(drop),
            _ => self.offer("ready", "", |folder| folder.summary(&first).is_none().then_some(())),
        }
    }

    /// Leaves no key behind. On NFS a file that another host has open lingers, so every rank tries to
    /// remove the folder, and none minds if that fails.
    fn clean_up(&mut self) {
        if self.rank == 0 {
            self.empty();
        }
        let rounds = std::mem::take(&mut self.rounds);
        let own = rounds.iter().map(|round| self.file(round, self.rank));
        own.chain([self.file("draft", self.nonce)]).for_each(|file| _ = fs::remove_file(file));
        let _ = fs::remove_dir(&self.path);
    }
}
