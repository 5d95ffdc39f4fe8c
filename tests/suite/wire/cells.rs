//! The checksums against outside vectors: Dynamips 0.2.14's output for the HEC, and for the
//! CRC-10 a public test program, apparently Charles Heard's.

use amcell::cell::{Cell, CellError, Header, Kind, VirtualCircuit, crc10, hec};

#[test]
fn headers_match_those_of_a_real_switch() {
    let vectors = [
        ([0x00, 0x00, 0x00, 0x01, 0x52], (0, 0, 0, true)),
        ([0x00, 0x10, 0x06, 0x40, 0x4E], (1, 100, 0, false)),
        ([0x00, 0x20, 0x0C, 0x80, 0x63], (2, 200, 0, false)),
        ([0x00, 0x20, 0x0C, 0x87, 0x76], (2, 200, 3, true)),
        ([0x00, 0x20, 0x0C, 0x8A, 0x55], (2, 200, 5, false)),
        ([0x00, 0x60, 0x30, 0x90, 0x90], (6, 777, 0, false)),
    ];
    for (bytes @ [a, b, c, d, check], (vpi, vci, pt, clp)) in vectors {
        let header = Header { gfc: 0, circuit: VirtualCircuit::new(vpi, vci), pt, clp };
        assert_eq!(hec([a, b, c, d]), check);
        assert_eq!(header.to_bytes(), bytes);
        assert_eq!(Header::from_bytes(header.to_bytes()), header);
    }
}

#[test]
fn the_crc_matches_published_vectors() {
    let padded = |start: &[u8], fill| [start, &vec![fill; 46 - start.len()]].concat();
    let vectors = [
        (padded(&[0x0A, 0x0B, 0x0C, 0x0D, 0x0E, 0x0F], 0), 0x01F6_u16),
        (padded(&[0x11; 10], 0), 0x016B),
        (padded(&[], 0xFF), 0x030F),
        (padded(&[0x12, 0x34, 0x56, 0x78, 0x90].repeat(9), 0x12), 0x02ED),
        (padded(&[0x10], 0x6A), 0x03B9),
        (padded(&[0x11], 0x6A), 0x00AF),
        (padded(&[&[0x18, 1, 0, 0, 0, 0][..], &[0xFF; 16], &[0; 16]].concat(), 0x6A), 0x004A),
        ((0..46).collect(), 0x2C53),
    ];
    for (start, trailer) in vectors {
        let blank = [&[0; 5][..], &start, &(trailer & 0xFC00).to_be_bytes()].concat();
        assert_eq!(crc10(blank[5..].try_into().unwrap()), trailer & 0x3FF);
        let mut cell = Cell::from_bytes(blank.try_into().unwrap());
        cell.seal();
        assert_eq!(cell.as_bytes()[51..], trailer.to_be_bytes());
        assert_eq!(cell.verify(), Ok(()));
    }
}

#[test]
fn fields_survive_and_every_flipped_bit_is_caught() {
    let circuit = VirtualCircuit::new(6, 777);
    let cell = Cell::new(circuit, Kind::Reply, 0x3FFE, 0xDEAD_BEEF, b"payload").unwrap();
    assert_eq!((cell.kind(), cell.sequence(), cell.handler()), (Kind::Reply, 0x3FFE, 0xDEAD_BEEF));
    assert_eq!((cell.header().circuit, cell.payload()), (circuit, &b"payload"[..]));
    for bit in 0..53 * 8 {
        let mut bytes = *cell.as_bytes();
        bytes[bit / 8] ^= 1 << (bit % 8);
        assert_eq!(
            Cell::from_bytes(bytes).verify(),
            Err(if bit < 40 { CellError::BadHec } else { CellError::BadCrc })
        );
    }
    assert_eq!(
        Cell::new(circuit, Kind::Request, 0, 0, &[0; 41]),
        Err(CellError::PayloadTooLong(41))
    );
}
