//! Reading and writing the files that hold keys.

use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use zeroize::Zeroizing;

/// Gives `parse` the first `limit` bytes of a file as text, and whether it has that many. An error
/// names the file as `what`.
pub(super) fn load<T, E: Into<Box<dyn std::error::Error + Send + Sync>>>(
    what: &str,
    path: &Path,
    limit: usize,
    parse: impl FnOnce(&str, bool) -> Result<T, E>,
) -> io::Result<T> {
    let read = || {
        // With room for all of a secret's file, no copy is left behind by growing.
        let mut bytes = Zeroizing::new(Vec::with_capacity(8192));
        let is_cut =
            std::fs::File::open(path)?.take(limit as u64).read_to_end(&mut bytes)? == limit;
        // Editors and shells on Windows add a byte order mark, or save UTF-16.
        let text = Zeroizing::new(encoding_rs::UTF_8.decode(&bytes).0.into_owned());
        parse(&text, is_cut).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
    };
    read().map_err(|error| about(what, path, &error))
}

/// Writes `parts` to a new file that only its owner can read.
pub(super) fn save(what: &str, path: &Path, parts: &[&str]) -> io::Result<()> {
    let file = std::fs::OpenOptions::new().write(true).create_new(true).mode(0o600).open(path);
    let text = Zeroizing::new(parts.concat());
    let mut file = file.map_err(|error| about(what, path, &error))?;
    file.write_all(text.as_bytes()).map_err(|error| {
        // The stump would keep the next attempt from making the file.
        _ = std::fs::remove_file(path);
        about(what, path, &error)
    })
}

/// The lines of `text` that are neither blank nor comments, each with its number.
pub(super) fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let all = text.lines().flat_map(|line| line.split('\r'));
    // Files that have been joined keep their byte order marks.
    let is_blank = |letter: char| letter.is_whitespace() || letter == '\u{FEFF}';
    let bare =
        all.map(move |line| line.split('#').next().unwrap_or_default().trim_matches(is_blank));
    (1..).zip(bare).filter(|(_, line)| !line.is_empty())
}

fn about(what: &str, path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{what} {}: {error}", path.display()))
}
