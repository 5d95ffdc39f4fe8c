//! Word of a rank's loss, which the few that are connected to it pass on to all.

use bytemuck::{bytes_of, try_pod_read_unaligned};

use super::roster::{Roster, audience};
use crate::{Cause, Context, RequestId};

/// A rank, and the place of its cause in [`CAUSES`].
pub(super) const LOST: RequestId<[u8]> = RequestId::named("amcell.job.lost");

/// The last stands for any other.
const CAUSES: [Cause; 10] = [
    Cause::Closed,
    Cause::Abandoned,
    Cause::PortClosed,
    Cause::Unreachable,
    Cause::Silent,
    Cause::Restarted,
    Cause::WrongKey,
    Cause::ProtocolViolation,
    Cause::GivenUp,
    Cause::Refused,
];

pub(super) fn spread(roster: &Roster, context: &mut Context, rank: usize, cause: Cause) {
    let code = CAUSES.iter().position(|&known| known == cause).unwrap_or(CAUSES.len() - 1);
    let word = [rank as u32, code as u32];
    // A request has a quiet connection to the lost rank find out for itself.
    let lost = roster.contact(rank).map(|_| rank);
    for other in audience(roster.rank, roster.size()).filter(|&other| other != rank).chain(lost) {
        roster.post(context, other, LOST, [bytes_of(&word), &[]]);
    }
}

pub(super) fn read(message: &[u8]) -> Option<(usize, Cause)> {
    let [rank, code]: [u32; 2] = try_pod_read_unaligned(message).ok()?;
    Some((rank as usize, *CAUSES.get(code as usize)?))
}
