//! Cells in words, for people who are looking at the wire.

use super::cell::{Cell, Kind};
use super::{Acks, Farewell, Lane, LinkCell, Receipt, Setup, Status};

/// Says in one line what a cell means to amcell. The wording is for people, and may change.
pub fn explain(cell: &Cell) -> String {
    let sequence = cell.sequence();
    let message = |kind| {
        let (handler, bytes) = (cell.handler(), cell.payload().len());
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
            .or_else(|| Status::decode(cell).map(status))
            .or_else(|| Setup::decode(cell).map(setup))
            .unwrap_or_else(|| "control cell of an unknown kind or version".into()),
    }
}

fn acks(acks: &Acks) -> String {
    let [requests, replies] = [acks.requests, acks.replies]
        .map(|ack| format!("{} (credit {})", ack.received, ack.credit));
    format!("has request cells to {requests} and reply cells to {replies}")
}

fn link_cell(cell: LinkCell) -> String {
    format!(
        "link cell for connection {:016x} at position {}; {}",
        cell.to,
        cell.position,
        acks(&cell.acks)
    )
}

fn status(status: Status) -> String {
    let mut parts = vec![format!("status: {}", acks(&status.acks))];
    for (lane, name) in [(Lane::Requests, "request"), (Lane::Replies, "reply")] {
        let ranges = status.ranges_of(lane);
        parts.extend(
            ranges.map(|range| format!("has {} {name} cells at +{}", range.length, range.offset)),
        );
    }
    parts.extend(status.probe.map(|number| format!("probe {number}")));
    parts.extend(status.echo.map(|number| format!("answers probe {number}")));
    parts.extend(status.saw_duplicate.then(|| "saw a duplicate".into()));
    parts.extend(status.farewell.map(|farewell| match farewell {
        Farewell::Closing(end) => format!("closing after request cell {end}"),
        Farewell::Gone(end) => format!("gone, running no request cell from {end}"),
    }));
    parts.join("; ")
}

fn setup(setup: Setup) -> String {
    match setup {
        Setup::Hello { from, .. } => format!("hello from connection {from:016x}"),
        Setup::ForeignHello { from, .. } => {
            format!("hello in another version from connection {from:016x}")
        }
        Setup::Challenge { to, cookie, .. } => {
            format!("challenge to connection {to:016x}, cookie {cookie:016x}")
        }
        Setup::Join { cookie, offer, .. } => {
            format!("join from connection {:016x}, cookie {cookie:016x}", offer.id)
        }
        Setup::Welcome { to, offer } => {
            format!("welcome to connection {to:016x} from {:016x}", offer.id)
        }
        Setup::Refusal { to, reason, .. } => format!("refusal of connection {to:016x}: {reason:?}"),
        Setup::Reset { id } => format!("reset: connection {id:016x} is unknown"),
    }
}
