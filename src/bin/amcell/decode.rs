//! `amcell decode`.

use std::io::{self, IsTerminal, Read, Write};
use std::path::Path;

use amcell::cell::{CELL_BYTES, Cell, crc10, hec};

use crate::Result;

const MAX_INPUT_BYTES: u64 = 64 << 20;

/// Explain cells, given as hex or as raw bytes.
#[derive(clap::Args)]
#[command(
    after_help = "Hex may be in either case, with spaces, colons, commas, dashes, 0x or \\x between bytes.
Dumps from xxd, hexdump -C and Wireshark are read too. Exits with 1 if a checksum is wrong.

Examples:
  amcell decode 00 00 02 00 7f 00 00 ...
  amcell decode datagram.bin
  tshark -r amcell.pcap -T fields -e udp.payload | amcell decode"
)]
pub struct Decode {
    /// Hex, or the name of a file; without either, stdin is read
    #[arg(value_name = "HEX|FILE")]
    input: Vec<String>,
}

impl Decode {
    pub fn run(self) -> Result {
        let bytes = match self.input.as_slice() {
            [] if io::stdin().is_terminal() => {
                return Err("give cells as hex, as a file, or on stdin".into());
            }
            [] => read(io::stdin())?,
            [dash] if dash == "-" => read(io::stdin())?,
            [path] if Path::new(path).exists() => std::fs::File::open(path)
                .map_err(Into::into)
                .and_then(read)
                .map_err(|error| format!("{path}: {error}"))?,
            words => from_hex(&words.join(" "))?,
        };
        let (cells, rest) = bytes.as_chunks::<CELL_BYTES>();
        if cells.is_empty() || !rest.is_empty() {
            return Err(format!(
                "{} bytes are not a whole number of {CELL_BYTES}-byte cells",
                bytes.len()
            )
            .into());
        }
        let mut out = io::BufWriter::new(io::stdout());
        let meanings = amcell::explain_all(cells.iter().copied().map(Cell::from_bytes));
        for ((number, &cell), meaning) in (1..).zip(cells).zip(meanings) {
            writeln!(out, "cell {number}: {meaning}")?;
            describe(&mut out, &Cell::from_bytes(cell))?;
        }
        out.flush()?;
        match cells.iter().filter(|&&cell| Cell::from_bytes(cell).verify().is_err()).count() {
            0 => Ok(()),
            damaged => Err(format!("{damaged} of {} cells are damaged", cells.len()).into()),
        }
    }
}

fn describe(out: &mut impl Write, cell: &Cell) -> io::Result<()> {
    let verdict = |found: u16, right: u16| {
        if found == right { "correct".into() } else { format!("incorrect, should be {right:#x}") }
    };
    let (header, &[a, b, c, d, found_hec, ref body @ ..]) = (cell.header(), cell.as_bytes());
    let found_crc = u16::from_be_bytes([body[46] & 3, body[47]]);
    let (vpi, vci) = (header.circuit.vpi, header.circuit.vci);
    writeln!(
        out,
        "  header   VPI {vpi}, VCI {vci}, GFC {}, PT {}, CLP {}",
        header.gfc,
        header.pt,
        u8::from(header.clp)
    )?;
    writeln!(
        out,
        "  HEC      {found_hec:#04x} ({})",
        verdict(found_hec.into(), hec([a, b, c, d]).into())
    )?;
    writeln!(
        out,
        "  CRC-10   {found_crc:#05x} ({}), length indicator {}",
        verdict(found_crc, crc10(body)),
        cell.length_indicator()
    )?;
    let hex: String = cell.payload().iter().map(|byte| format!("{byte:02x}")).collect();
    let printable =
        |&byte: &u8| if byte == b' ' || byte.is_ascii_graphic() { char::from(byte) } else { '.' };
    writeln!(out, "  payload  {hex} |{}|", cell.payload().iter().map(printable).collect::<String>())
}

/// Reads raw bytes, or text that spells them.
fn read(source: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if source.take(MAX_INPUT_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_INPUT_BYTES {
        return Err(format!("the input is over {} MiB", MAX_INPUT_BYTES >> 20).into());
    }
    // A cell starts with a GFC of 0, so its first byte is never that of a byte order mark.
    let text = match bytes.as_slice() {
        [0xFF, 0xFE, rest @ ..] | [0xFE, 0xFF, rest @ ..] => {
            rest.iter().copied().filter(|&byte| byte != 0).collect()
        }
        all => all.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(all).to_vec(),
    };
    match String::from_utf8(text) {
        Ok(text) if text.chars().all(|letter| letter.is_whitespace() || !letter.is_control()) => {
            from_hex(&text)
        }
        _ => Ok(bytes),
    }
}

fn from_hex(text: &str) -> Result<Vec<u8>> {
    let text = text.to_ascii_lowercase();
    let mut bytes = Vec::new();
    let mut half = None;
    for (number, line) in (1..).zip(without_dump_margins(&text)) {
        let line = line.replace("\\x", " 0x");
        for word in
            line.split(|letter: char| letter.is_whitespace() || ":,;-.[]{}\"'".contains(letter))
        {
            let digits = word.strip_prefix("0x").unwrap_or(word);
            if digits.len() == 1 && word.len() == 3 {
                half = half.or(Some(0));
            }
            for letter in digits.chars() {
                let digit = letter.to_digit(16).ok_or_else(|| {
                    format!("line {number}: {word:.40?} is neither hex nor a file")
                })? as u8;
                match half.take() {
                    Some(high) => bytes.push(high << 4 | digit),
                    None => half = Some(digit),
                }
            }
        }
    }
    if half.is_some() { Err("the hex has an odd number of digits".into()) } else { Ok(bytes) }
}

/// The lines of `text`. If they start with the offsets 0, 16, 32 and so on, it is a dump, and only
/// the part between the offset and the text column is kept.
fn without_dump_margins(text: &str) -> Vec<&str> {
    let lines: Vec<_> = text.lines().map(str::trim).collect();
    let mut rows = lines
        .iter()
        .filter(|line| !line.is_empty())
        .map(|line| line.split_once(char::is_whitespace).unwrap_or((line, "")));
    let offset = |word: &str| {
        usize::from_str_radix(word.trim_start_matches("0x").trim_end_matches(':'), 16)
            .ok()
            .filter(|_| word.len() >= 4)
    };
    let first_three: Vec<_> = rows.by_ref().take(3).map(|(word, _)| offset(word)).collect();
    if first_three != [Some(0), Some(16), Some(32)] {
        return lines;
    }
    let data = lines
        .into_iter()
        .map(|line| line.split_once(char::is_whitespace).map_or("", |(_, rest)| rest.trim_start()));
    // xxd ends its hex with two spaces. The others have two in the middle, and then a bar or three.
    data.map(|rest| {
        let is_xxd = rest.find(' ') != Some(2);
        let hex = rest.split('|').next().unwrap_or_default();
        hex.split(if is_xxd { "  " } else { "   " }).next().unwrap_or_default()
    })
    .collect()
}
