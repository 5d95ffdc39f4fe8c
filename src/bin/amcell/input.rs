//! The input of `decode`: raw bytes, hex in the usual spellings, or a dump from `xxd`, `hexdump -C`,
//! `od` or Wireshark.

use crate::Result;

/// How pcap files start, with micro- or nanoseconds, and pcapng files.
const CAPTURES: [u32; 3] = [0xA1B2_C3D4, 0xA1B2_3C4D, 0x0A0D_0D0A];
/// An error quotes at most this many characters of a word.
const MAX_QUOTED: usize = 40;

/// Gives the bytes that a file spells if it is text, and otherwise the file's own bytes.
pub fn parse(bytes: Vec<u8>, max_bytes: usize) -> Result<Vec<u8>> {
    let starts = bytes.first_chunk().map(|it| [u32::from_be_bytes(*it), u32::from_le_bytes(*it)]);
    if starts.is_some_and(|starts| starts.iter().any(|it| CAPTURES.contains(it))) {
        return Err("this is a packet capture; read it with the dissector, as in \
            `tshark -X lua_script:docs/amcell.lua -r FILE`, or pipe in its payloads, as --help shows"
            .into());
    }
    // A cell starts with a GFC of 0, so its first byte is never that of a byte order mark.
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed || text.chars().any(|letter| letter.is_control() && !letter.is_whitespace()) {
        return Ok(bytes);
    }
    parse_text(&text, max_bytes)
}

/// The `*` rows of a dump stand for any number of repeats, which are filled in only up to `max_bytes`.
pub fn parse_text(text: &str, max_bytes: usize) -> Result<Vec<u8>> {
    let text = text.to_ascii_lowercase();
    let lines = (1..).zip(text.lines().map(str::trim)).filter(|(_, line)| !line.is_empty());
    let mut bytes = Vec::new();
    let mut half = None;
    if is_dump(lines.clone().map(|(_, line)| line)) {
        return parse_dump(lines, max_bytes);
    }
    for (number, line) in lines {
        parse_line(number, line, &mut bytes, &mut half)?;
    }
    if half.is_some() { Err("the hex has an odd number of digits".into()) } else { Ok(bytes) }
}

/// Adds the digits of `line` to `bytes`. A digit that has no partner yet waits in `half`.
fn parse_line(number: usize, line: &str, bytes: &mut Vec<u8>, half: &mut Option<u8>) -> Result {
    let line = line.replace("\\x", " 0x");
    for word in line.split(|letter: char| letter.is_whitespace() || ":,;-.[]{}\"'".contains(letter))
    {
        let digits = word.strip_prefix("0x").unwrap_or(word);
        // `0x5` is a whole byte.
        if digits.len() == 1 && word.len() == 3 {
            *half = half.or(Some(0));
        }
        for letter in digits.chars() {
            let complaint = || {
                let start = String::from_iter(word.chars().take(MAX_QUOTED));
                format!("line {number}: {start:?} is neither hex nor a file")
            };
            let digit = letter.to_digit(16).ok_or_else(complaint)? as u8;
            match half.take() {
                Some(high) => bytes.push(high << 4 | digit),
                None => *half = Some(digit),
            }
        }
    }
    Ok(())
}

/// The offset that starts a row of a dump, whether a colon ends it, and the rest of the row.
fn split_row(line: &str) -> Option<(usize, bool, &str)> {
    let (word, rest) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
    let offset = usize::from_str_radix(word.trim_start_matches("0x").trim_end_matches(':'), 16);
    Some((offset.ok().filter(|_| word.len() >= 4)?, word.ends_with(':'), rest.trim_start()))
}

/// Whether the rows start with offsets that go up evenly from 0, or with a `*` for repeats.
fn is_dump<'a>(lines: impl Iterator<Item = &'a str>) -> bool {
    let offsets = lines.take(3).map(|line| (line != "*").then(|| split_row(line).map(|it| it.0)));
    match Vec::from_iter(offsets)[..] {
        [Some(Some(0)), None, ..] | [Some(Some(0)), Some(Some(1..=64)), None] => true,
        [Some(Some(0)), Some(Some(width @ 1..=64)), Some(Some(third))] => {
            third == 2 * width || third == 53
        }
        _ => false,
    }
}

fn parse_dump<'a>(
    lines: impl Iterator<Item = (usize, &'a str)>,
    max_bytes: usize,
) -> Result<Vec<u8>> {
    // Where the dump and the last row begin. Several dumps can follow each other.
    let mut bytes = Vec::new();
    let mut base = 0;
    let mut last = 0;
    let mut repeats = false;
    for (number, line) in lines {
        if line == "*" {
            repeats = true;
            continue;
        }
        let (offset, has_colon, rest) =
            split_row(line).ok_or_else(|| format!("line {number} of the dump has no offset"))?;
        base = if offset == 0 { bytes.len() } else { base };
        let start = base.saturating_add(offset);
        let row = last..bytes.len();
        while repeats && !row.is_empty() && bytes.len() < start && start <= max_bytes {
            bytes.extend_from_within(row.clone());
        }
        if bytes.len() != start {
            let found = bytes.len() - base;
            return Err(format!("line {number} is at offset {offset}, after {found} bytes").into());
        }
        // In the rows of `xxd`, which have a colon, two spaces end the hex. Other dumps have two spaces
        // in the middle of their hex, so there it takes three.
        let hex = rest.split(['|', '>']).next().unwrap_or_default();
        let hex = hex.split(if has_colon { "  " } else { "   " }).next().unwrap_or_default();
        if !has_colon && hex.find(' ') == Some(4) {
            return Err("this dump has 16-bit words in the host's order; use `hexdump -C`".into());
        }
        last = start;
        repeats = false;
        let mut half = None;
        parse_line(number, hex, &mut bytes, &mut half)?;
        if half.is_some() {
            return Err(format!("line {number} has an odd number of digits").into());
        }
    }
    Ok(bytes)
}
