//! Cells in words, for people who are looking at the wire.

use super::cell::{Cell, Kind};
use super::noise_cells::part_of_noise;
use super::{
    Acks, BARE, ENCRYPTED, FRAMED, Farewell, Features, Framing, Lane, LinkCell, Offer, PathCell,
    Receipt, SackRange, Setup, Status,
};
use crate::peer::Cause;

/// Says what each cell of one or more whole datagrams means to amcell, in one line for each cell.
///
/// Use this in place of [`explain`] for captured traffic. Only a datagram's first cell shows that
/// the others are encrypted, so `explain` would take their ciphertext for fields. The wording is for
/// people, and may change.
pub fn explain_all(cells: impl IntoIterator<Item = Cell>) -> impl Iterator<Item = String> {
    cells.into_iter().scan(false, |is_encrypted, cell| {
        if cell.0.starts_with(&Framing::LINK_HEADER) {
            *is_encrypted = LinkCell::decode(&cell).is_some_and(|it| it.version & ENCRYPTED != 0);
        } else if *is_encrypted {
            return Some("encrypted".into());
        }
        Some(explain(&cell))
    })
}

/// Says in one line what a cell means to amcell. The wording is for people, and may change.
///
/// A cell of an encrypted datagram cannot be recognised alone. [`explain_all`] can tell those.
pub fn explain(cell: &Cell) -> String {
    let sequence = cell.sequence();
    let message = |kind| {
        let handler = cell.handler();
        let bytes = cell.payload().len();
        let more = if cell.is_continued() { ", continued in the next cell" } else { "" };
        format!("{kind} {sequence} for handler {handler:#010x}, {bytes} bytes{more}")
    };
    match cell.kind() {
        Kind::Request => message("request"),
        Kind::Reply => message("reply"),
        Kind::Receipt => match Receipt::decode(cell) {
            Some(Receipt::Handled(count)) => {
                format!("receipt {sequence}: {count} handled without a reply")
            }
            Some(refusal) => format!("receipt {sequence}: refused, {refusal:?}"),
            None => format!("receipt {sequence} of an unknown kind"),
        },
        Kind::Control => (LinkCell::decode(cell).map(link_cell))
            .or_else(|| {
                let decode = |format| Status::decode(format, std::slice::from_ref(cell));
                decode(BARE).or(decode(FRAMED)).map(status)
            })
            .or_else(|| {
                let parts = Vec::from_iter(Status::more_ranges(cell)?.map(range));
                Some(format!("status, continued: {}", parts.join("; ")))
            })
            .or_else(|| PathCell::decode(cell).map(path_cell))
            .or_else(|| Some(format!("{} bytes of a Noise message", part_of_noise(cell)?.len())))
            .or_else(|| Setup::decode(cell).map(setup))
            .unwrap_or_else(|| "control cell of an unknown kind or version".into()),
    }
}

fn acks(acks: &Acks) -> String {
    let [requests, replies] = [acks.requests, acks.replies]
        .map(|ack| format!("{} (credit {})", ack.received, ack.credit));
    format!("has request cells to {requests} and reply cells to {replies}")
}

fn link_cell(LinkCell { version, to, position, lanes }: LinkCell) -> String {
    let acks = acks(&lanes.acks);
    let channel = lanes.channel;
    let text = format!("link cell for connection {to:016x} at position {position}; {acks}");
    let [requests, replies] = Lane::BOTH.map(|lane| lanes.bases[lane].first());
    let (version, hidden) =
        (version & !ENCRYPTED, if version & ENCRYPTED == 0 { "" } else { "; encrypted" });
    format!(
        "{text}; format {version}, channel {channel}, requests count from {requests} and replies from {replies}{hidden}"
    )
}

fn range(SackRange { lane, offset, length, follows_omission }: SackRange) -> String {
    let name = if lane == Lane::Requests { "request" } else { "reply" };
    let omission = if follows_omission { ", after ranges that are left out" } else { "" };
    format!("has {length} {name} cells at +{offset}{omission}")
}

fn status(status: Status) -> String {
    let mut parts = Vec::from_iter(status.acks.as_ref().map(acks));
    parts.extend(status.ranges.into_iter().map(range));
    parts.extend(status.probe.map(|number| format!("probe {number}")));
    parts.extend(status.echo.map(|number| format!("answers probe {number}")));
    parts.extend(status.saw_duplicate.then(|| "saw a duplicate".into()));
    parts.extend((status.duplicates > 0).then(|| format!("{} duplicates", status.duplicates)));
    parts.extend(status.farewell.map(|farewell| match farewell {
        Farewell::Closing(end) => format!("closing after request cell {end}"),
        Farewell::Gone { not_run_from, end, has_cut_others, cause } => {
            let after = end.map(|end| format!(" after request cell {end}")).unwrap_or_default();
            let cut =
                if has_cut_others { ", with requests undelivered on other channels" } else { "" };
            let why = if cause == Cause::Closed { String::new() } else { format!(" ({cause:?})") };
            format!("gone{why}{after}, running no request cell from {not_run_from}{cut}")
        }
        Farewell::NoChannel => "has no such channel".into(),
    }));
    format!("status: {}", if parts.is_empty() { "no gaps".into() } else { parts.join("; ") })
}

fn path_cell(cell: PathCell) -> String {
    match cell {
        PathCell::Challenge(token) => format!("path challenge {token:016x}"),
        PathCell::Response(token) => format!("path response {token:016x}"),
        PathCell::Padding => "padding, to test a datagram size".into(),
        PathCell::SizeAck(cells) => format!("size acknowledgement: {cells} cells of padding came"),
    }
}

fn setup(setup: Setup) -> String {
    let words = |features: Features| match features {
        it if it.identifies() => ", encrypts with an identity",
        it if it.encrypts() && it.can_encrypt() => ", encrypts",
        it if it.encrypts() => ", needs encryption but lacks it",
        it if it.can_encrypt() => ", can encrypt",
        _ => "",
    };
    let terms =
        |it: Offer| format!("format {}, credit {}{}", it.version, it.credit, words(it.features));
    match setup {
        Setup::Hello { from, newest, features, .. } => {
            format!("hello from connection {from:016x}, up to format {newest}{}", words(features))
        }
        Setup::ForeignHello { from, .. } => {
            format!("hello in another version from connection {from:016x}")
        }
        Setup::Challenge { to, cookie, newest, features, door, .. } => {
            let near = if door == 0 { "" } else { ", can share memory" };
            format!(
                "challenge to connection {to:016x}, cookie {cookie:016x}, format {newest}{}{near}",
                words(features)
            )
        }
        Setup::Join { cookie, offer, .. } => {
            format!(
                "join from connection {:016x}, cookie {cookie:016x}, {}",
                offer.id,
                terms(offer)
            )
        }
        Setup::Welcome { to, offer } => {
            let near = if offer.features.has_rings() { ", shares memory" } else { "" };
            format!(
                "welcome to connection {to:016x} from {:016x}, {}{near}",
                offer.id,
                terms(offer)
            )
        }
        Setup::Refusal { to, reason, .. } => format!("refusal of connection {to:016x}: {reason:?}"),
        Setup::Reset { id } => format!("reset: connection {id:016x} is unknown"),
    }
}
