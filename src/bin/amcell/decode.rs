//! `amcell decode`.

use std::io::{self, IsTerminal, Read, Write};
use std::path::Path;

use amcell::cell::{CELL_BYTES, Cell, crc10, hec};

use crate::{Result, hex};

const MAX_INPUT_BYTES: u64 = hex::MAX_BYTES as u64;
/// How pcap files start, with micro- or nanoseconds, and pcapng files.
const CAPTURES: [u32; 3] = [0xA1B2_C3D4, 0xA1B2_3C4D, 0x0A0D_0D0A];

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
            words => hex::parse(&words.join(" "))?,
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
    let starts = bytes.first_chunk().map(|it| [u32::from_be_bytes(*it), u32::from_le_bytes(*it)]);
    if starts.is_some_and(|starts| starts.iter().any(|it| CAPTURES.contains(it))) {
        return Err("this is a packet capture; read it with the dissector, as in \
            `tshark -X lua_script:docs/amcell.lua -r FILE`, or pipe in its payloads, as --help shows"
            .into());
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
            hex::parse(&text)
        }
        _ => Ok(bytes),
    }
}
