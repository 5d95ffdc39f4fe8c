//! `amcell decode`, on the dumps that people paste.

use std::io::Write;

use amcell::cell::{Cell, Kind, VirtualCircuit};

use crate::rig::*;

#[test]
fn decode_reads_cells_in_every_usual_form() {
    let cell =
        Cell::new(VirtualCircuit::new(1, 100), Kind::Request, 9, 7, b"cafe 00 | hello").unwrap();
    let bytes = cell.as_bytes();
    let hex = |bytes: &[u8], between: &str| {
        Vec::from_iter(bytes.iter().map(|byte| format!("{byte:02x}"))).join(between)
    };
    let dump = |row: &dyn Fn(usize, &[u8]) -> String| -> String {
        (0..).step_by(16).zip(bytes.chunks(16)).map(|(at, part)| row(at, part)).collect()
    };
    let expected = succeed(&format!("decode {}", hex(bytes, " ")));
    assert!(
        expected.contains("request 9 for handler 0x00000007")
            && expected.contains("VPI 1, VCI 100")
            && expected.contains("hello")
    );
    let texts: [String; 9] = [
        hex(bytes, "").to_uppercase(),
        format!("\u{feff}{}\r\n", hex(bytes, ":")),
        format!("[0x{}]", hex(bytes, ", 0x")),
        format!("\\x{}", hex(bytes, "\\x")),
        dump(&|at, part| format!("{at:08x}  {}  |cafe 00|\n", hex(part, " "))),
        dump(&|at, part| format!("{at:08x}: {:47}  cafe 00\n", hex(part, " "))),
        dump(&|at, part| format!("{at:06x} {}  >cafe<\n", hex(part, " "))) + "000035\n",
        dump(&|at, part| format!("{at:04x}   {}   cafe\n", hex(part, " "))),
        dump(&|at, part| {
            format!(
                "{at:08x}: {}  cafe\n",
                Vec::from_iter(part.chunks(2).map(|two| hex(two, ""))).join(" ")
            )
        }),
    ];
    // PowerShell's `>` writes UTF-16.
    let wide = Vec::from_iter(texts[1].encode_utf16().flat_map(u16::to_le_bytes));
    for input in texts.iter().map(String::as_bytes).chain([&bytes[..], &wide]) {
        let mut decode = amcell("decode").spawn().unwrap();
        decode.stdin.take().unwrap().write_all(input).unwrap();
        assert_eq!(stdout_of(decode.wait_with_output().unwrap()), expected);
    }
    assert!(
        fail(&format!("decode {}00", hex(&bytes[..52], ""))).contains("1 of 1 cells are damaged")
    );
}

#[test]
fn decode_fills_in_the_rows_that_a_dump_leaves_out_and_names_what_it_cannot_read() {
    let decode = |input: &[u8]| {
        let mut decode = amcell("decode").spawn().unwrap();
        decode.stdin.take().unwrap().write_all(input).unwrap();
        let output = decode.wait_with_output().unwrap();
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    };
    let cell = Cell::new(VirtualCircuit::new(1, 100), Kind::Request, 9, 7, &[0x41; 40]).unwrap();
    let row = |at: usize| {
        let bytes = cell.as_bytes()[at..].iter().take(16);
        format!("{at:08x}  {} |AAAA|\n", String::from_iter(bytes.map(|it| format!("{it:02x} "))))
    };
    let dump = [row(0), row(16), "*\n".into(), row(48), "00000035\n".into()].concat();
    assert_eq!(decode(dump.as_bytes()), decode(cell.as_bytes()));
    for (input, cause) in [
        (dump.replace("00000030", "00000031").as_bytes(), "line 4 is at offset 49"),
        (dump.replace("00000030", "fffffffffffffff0").as_bytes(), "line 4"),
        (dump.replace("\n00000035", "\n00000035  a").as_bytes(), "line 5 has an odd number"),
        (b"0000000 0001 0203\n*\n0000035\n", "hexdump -C"),
        (b"\xD4\xC3\xB2\xA1\x02\0\x04\0", "amcell.lua"),
        (b"\x0A\x0D\x0D\x0A\x1C\0\0\0", "amcell.lua"),
    ] {
        assert!(decode(input).contains(cause), "{cause}: {}", decode(input));
    }
}
