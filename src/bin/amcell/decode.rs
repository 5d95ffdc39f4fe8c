//! `amcell decode`.

use std::io::{self, IsTerminal, Read, Write};
use std::path::Path;

use amcell::cell::{CELL_BYTES, Cell, crc10, hec};

use crate::{Result, input};

const MAX_BYTES: usize = 64 << 20;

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
            words => input::parse_text(&words.join(" "), MAX_BYTES)?,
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
    let header = cell.header();
    let &[a, b, c, d, found_hec, ref body @ ..] = cell.as_bytes();
    let found_crc = u16::from_be_bytes([body[46] & 3, body[47]]);
    let vpi = header.circuit.vpi;
    let vci = header.circuit.vci;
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

fn read(source: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if source.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)? > MAX_BYTES {
        return Err(format!("the input is over {} MiB", MAX_BYTES >> 20).into());
    }
    input::parse(bytes, MAX_BYTES)
}
