//! Every kind of control cell and receipt, written out from `docs/wire-format.md`. The formats are
//! frozen, so a sample never changes.
//!
//! The recordings in `tests/suite` have what a short exchange sends. These have the rarer cells, and
//! a different value in each field.

use super::cell::{Cell, Kind};
use super::*;

const A: u64 = 0xA1A2_A3A4_A5A6_A7A8;
const B: u64 = 0xB1B2_B3B4_B5B6_B7B8;

/// A cell that has `hex` from byte 5 on and then zeros, with this length indicator.
fn sample(hex: &str, length: u8) -> Cell {
    let hex =
        hex.replace('A', "a1a2a3a4a5a6a7a8").replace('B', "b1b2b3b4b5b6b7b8").replace(' ', "");
    let mut cell = Cell([0; 53]);
    for (byte, at) in cell.0[5..].iter_mut().zip((0..hex.len()).step_by(2)) {
        *byte = u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
    }
    cell.0[51] = length << 2;
    cell
}

fn control(hex: &str) -> Cell {
    sample(hex, 40)
}

#[test]
fn set_up_cells() {
    let features = Features::IDENTIFIES;
    let framed = Offer {
        id: B,
        nonce: 0xC1C2_C3C4,
        max_message_bytes: 0xD1D2_D3D4,
        version: 2,
        credit: 0xE1E2,
        features: Features::ENCRYPTS,
    };
    let bare = Offer { nonce: A, version: 1, credit: 16, features: Features::NONE, ..framed };
    for (setup, hex) in [
        (
            Setup::Hello { from: B, choice: 5, newest: 2, features },
            "e901 0000000000000000 B 02 0007",
        ),
        (
            Setup::Hello { from: B, choice: 0, newest: 1, features: Features::NONE },
            "c101 0000000000000000 B",
        ),
        (
            Setup::Challenge { to: A, cookie: B, choice: 5, newest: 2, features, door: 0 },
            "ea01 A B 02 0007",
        ),
        (
            Setup::Challenge { to: A, cookie: B, choice: 5, newest: 2, features, door: A },
            "ea01 A B 02 0007 00 A",
        ),
        (
            Setup::Join { cookie: A, offer: framed, choice: 5 },
            "eb02 A B 0003 e1e2 c1c2c3c4 d1d2d3d4",
        ),
        (Setup::Join { cookie: A, offer: bare, choice: 0 }, "c301 A B A d1d2d3d4"),
        (Setup::Welcome { to: A, offer: framed }, "c402 A B 0003 e1e2 c1c2c3c4 d1d2d3d4"),
        (Setup::Welcome { to: A, offer: bare }, "c401 A B A d1d2d3d4"),
        (Setup::Refusal { to: A, reason: Refusal::Version(2), choice: 0 }, "c502 A"),
        (Setup::Reset { id: A }, "c601 A"),
    ] {
        assert_eq!((setup.encode(), Setup::decode(&control(hex))), (control(hex), Some(setup)));
    }
    assert_eq!(framed.to_bytes(), control("02 B 0003 e1e2 c1c2c3c4 d1d2d3d4").0[5..26]);
}

#[test]
fn refusals() {
    use Refusal::*;
    let reasons = [
        Version(1),
        KeyRequired,
        KeyUnexpected,
        WrongKey,
        Full,
        EncryptionRequired,
        CannotEncrypt,
        IdentityRequired,
        IdentityUnexpected,
        WrongServer,
        UnknownClient,
        NotAccepting,
        Other(12),
    ];
    for (code, reason) in reasons.into_iter().enumerate() {
        let refusal = Setup::Refusal { to: A, reason, choice: 5 };
        let cell = control(&format!("ed01 A {code:016x}"));
        assert_eq!((refusal.encode(), Setup::decode(&cell)), (cell, Some(refusal)));
    }
}

fn acks() -> Acks {
    PerLane {
        requests: Ack { received: 0x12_3456, credit: 0x9A << 3 },
        replies: Ack { received: 0x65_4321, credit: 0x7B },
    }
}

#[test]
fn link_cells() {
    let bases = PerLane { requests: Base::of(0xABC << 13), replies: Base::of(0xDEF << 13) };
    let lanes = LaneFields { channel: 0xC1C2_C3C4, acks: acks(), bases };
    let position = 0xD1D2_D3D4;
    for (version, hex) in [
        (2, "c002 A d1d2d3d4 c1c2c3c4 abc 123456 3 9a def 654321 0 7b"),
        (0x82, "c082 A d1d2d3d4 c1c2c3c4 abc 123456 3 9a def 654321 0 7b"),
    ] {
        let (link_cell, cell) = (LinkCell { version, to: A, position, lanes }, control(hex));
        assert_eq!((link_cell.encode([0; 16]), LinkCell::decode(&cell)), (cell, Some(link_cell)));
    }
    let circuit = |channel| cell::Header::from_bytes(Framing::data_header(channel)).circuit.vci;
    assert_eq!([0, 1, 65_503, 65_504].map(circuit), [32, 33, 65_535, 32]);
}

#[test]
fn statuses() {
    let range = |lane, offset, follows_omission| SackRange {
        lane,
        offset,
        length: 0x0789,
        follows_omission,
    };
    let with = |farewell| Status { farewell: Some(farewell), ..Status::default() };
    let gone = |end, has_cut_others| Farewell::Gone {
        not_run_from: 0xC1C2_C3C4,
        end,
        has_cut_others,
        cause: crate::peer::Cause::Closed,
    };
    let asking = Status {
        probe: Some(0x0102),
        echo: Some(0x0304),
        saw_duplicate: true,
        ..Status::default()
    };
    let bare = |status| Status { acks: Some(acks()), ..status };
    let mut ranges = Vec::from_iter((1..6).map(|offset| range(Lane::Requests, offset, false)));
    ranges.extend([range(Lane::Requests, 0x12_3456, true), range(Lane::Replies, 7, false)]);
    let samples: [(_, _, &[_]); _] = [
        (
            BARE,
            bare(Status { ranges: vec![ranges[0], ranges[6]], ..asking.clone() }),
            &["c713 0102 0304 00123456 04d0 00654321 007b 00000000 00010789 80070789"],
        ),
        (
            BARE,
            bare(with(Farewell::Closing(0xD1D2_D3D4))),
            &["c704 0000 0000 00123456 04d0 00654321 007b d1d2d3d4"],
        ),
        (
            BARE,
            bare(with(gone(None, false))),
            &["c708 0000 0000 00123456 04d0 00654321 007b c1c2c3c4"],
        ),
        (
            FRAMED,
            Status { duplicates: 0x0506, ranges, ..asking },
            &[
                "cf13 0102 0304 00000000 00000000 0506 \
                 000001000789 000002000789 000003000789 000004000789 000005000789",
                "d700 0000 523456000789 800007000789",
            ],
        ),
        (FRAMED, with(Farewell::Closing(0xD1D2_D3D4)), &["cf04 0000 0000 d1d2d3d4"]),
        (FRAMED, with(gone(Some(0xD1D2_D3D4), false)), &["cf08 0000 0000 d1d2d3d4 c1c2c3c4"]),
        (FRAMED, with(gone(Some(0xD1D2_D3D4), true)), &["cf48 0000 0000 d1d2d3d4 c1c2c3c4"]),
        (FRAMED, with(Farewell::NoChannel), &["cf20"]),
    ];
    for (format, status, hex) in samples {
        let (cells, mut encoded) = (Vec::from_iter(hex.iter().map(|it| control(it))), Vec::new());
        status.encode(format, |cell| encoded.push(cell));
        assert_eq!((Status::decode(format, &cells), encoded), (Some(status), cells));
    }
}

#[test]
fn path_cells_and_noise_messages() {
    for (path_cell, hex) in [
        (PathCell::Challenge(A), "df00 A"),
        (PathCell::Response(A), "e700 A"),
        (PathCell::Padding, "ef00"),
        (PathCell::SizeAck(168), "f700 00000000000000a8"),
    ] {
        let cell = control(hex);
        assert_eq!((path_cell.encode(), PathCell::decode(&cell)), (cell, Some(path_cell)));
    }
    let message = A.to_be_bytes().repeat(6);
    let cells = ["ff2c A A A A A a1a2a3a4", "ff04 a5a6a7a8"]
        .map(|hex| control(hex).sealed(Framing::data_header(0)));
    assert!(cells_of_noise(&message).eq(cells) && noise_in(&cells) == Some(message));
}

#[test]
fn receipts() {
    use Receipt::*;
    let receipts = [
        Handled(9),
        UnknownHandler,
        WrongSize,
        Panicked,
        TooLarge(9),
        Overloaded,
        ReplyTooLarge(9),
    ];
    for (code, (receipt, number)) in receipts.into_iter().zip([9, 0, 0, 0, 9, 0, 9]).enumerate() {
        let (cell, mut pushed) = (sample(&format!("8000 {code:08x} {number:08x}"), 4), Vec::new());
        receipt.push(&mut pushed);
        assert!(pushed == [cell] && cell.kind() == Kind::Receipt);
        assert_eq!(Receipt::decode(&cell), Some(receipt));
    }
}
