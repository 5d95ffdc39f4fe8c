//! The messages between `serve` and the commands that call it.

use std::time::Duration;

use amcell::{ReplyId, RequestId};
use bytemuck::{Pod, Zeroable};

/// The default limit of an endpoint.
pub const MAX_BYTES: usize = 16 << 20;

pub const ECHO: RequestId<[u8]> = RequestId::named("amcell.echo");
pub const ECHOED: ReplyId<[u8]> = ReplyId::named("amcell.echoed");

/// A [stamped](stamp) message that gets no reply unless it is wrong.
pub const SINK: RequestId<[u8]> = RequestId::named("amcell.sink");
pub const SPOILED: ReplyId<()> = ReplyId::named("amcell.spoiled");

/// Asks the server to sleep between messages (1) or to spin as usual (0).
pub const SET_SLEEPING: RequestId<u8> = RequestId::named("amcell.set-sleeping");
/// Asks the server never to sleep (1), or to do as usual (0).
pub const SET_SPINNING: RequestId<u8> = RequestId::named("amcell.set-spinning");

pub const GET_ABOUT: RequestId<()> = RequestId::named("amcell.get-about");
pub const ABOUT: ReplyId<About> = ReplyId::named("amcell.about");

/// What a server tells a benchmark of itself.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct About {
    /// The CPU time that the server's process has used.
    pub cpu_ns: u64,
    pub socket_buffer_bytes: u64,
    /// 1 if the server takes TCP connections at the number of its UDP port. Such a connection starts
    /// with a [`SideRequest`], which the server answers with one byte.
    pub has_tcp_port: u32,
    /// 1 if the server was started with `--xdp`.
    pub uses_xdp: u32,
}

pub const SOAK: RequestId<[u8]> = RequestId::named("amcell.soak");
pub const SOAKED: ReplyId<[u8]> = ReplyId::named("amcell.soaked");
pub const GET_TALLY: RequestId<()> = RequestId::named("amcell.get-tally");
pub const TALLY: ReplyId<Tally> = ReplyId::named("amcell.tally");

amcell::rpc::service! {
    pub trait Calculator for CalculatorClient {
        fn add(a: u64, b: u64) -> u64;
    }
}

/// Asks for a side server: one of another kind, on a port of its own, for this client alone.
pub const OPEN_SIDE: RequestId<SideRequest> = RequestId::named("amcell.open-side");
pub const SIDE_PORT: ReplyId<u16> = ReplyId::named("amcell.side-port");
pub const SIDE_REFUSED: ReplyId<[u8]> = ReplyId::named("amcell.side-refused");

/// The kinds of side server. Their numbers go on the wire, so a new kind comes last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// Echoes each datagram.
    UdpRaw,
    /// Echoes each message with a write of its own.
    TcpSpin,
    /// The same, but it sleeps in its reads.
    TcpBlocking,
    /// Echoes all that a read gives with one write.
    TcpBatched,
    /// Checks each message's stamps, and answers one that starts with 0 with a byte.
    TcpSink,
    /// An endpoint with the key in the request.
    Keyed,
    /// An endpoint that offers shared memory.
    SharedMemory,
    /// Echoes through bare shared memory. Each datagram wakes it, and is answered with the ID of
    /// the process and the descriptor of the memory there.
    ShmRaw,
}

impl Side {
    pub fn from_number(number: u32) -> Option<Self> {
        use Side::*;
        [UdpRaw, TcpSpin, TcpBlocking, TcpBatched, TcpSink, Keyed, SharedMemory, ShmRaw]
            .into_iter()
            .find(|&side| side as u32 == number)
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct SideRequest {
    pub side: u32,
    pub message_bytes: u32,
    /// For [`Side::Keyed`], a key that only serves to time the MAC. For a baseline, the first two bytes
    /// say for how many milliseconds it is to spin after a message.
    pub key: [u8; 32],
}

impl SideRequest {
    pub fn new(side: Side, message_bytes: usize, spin_time: Duration) -> Self {
        let millis = spin_time.as_millis().try_into().unwrap_or(u16::MAX);
        let mut key = [0; 32];
        key[..2].copy_from_slice(&millis.to_be_bytes());
        Self { side: side as u32, message_bytes: message_bytes as u32, key }
    }

    pub fn size(&self) -> usize {
        (self.message_bytes as usize).min(MAX_BYTES)
    }

    pub fn spin_time(&self) -> Duration {
        let millis = u16::from_be_bytes([self.key[0], self.key[1]]);
        Duration::from_millis(millis.into()).clamp(crate::spin::SPIN_TIME, Duration::from_secs(2))
    }
}

/// Marks both ends of a message with `number`, as far as they have room.
pub fn stamp(message: &mut [u8], number: u64) {
    let width = stamp_width(message);
    let end = message.len() - width;
    message[..width].copy_from_slice(&number.to_le_bytes()[..width]);
    message[end..].copy_from_slice(&number.to_le_bytes()[..width]);
}

pub fn has_matching_stamps(message: &[u8]) -> bool {
    message.ends_with(&message[..stamp_width(message)])
}

fn stamp_width(message: &[u8]) -> usize {
    if message.len() == 1 { 1 } else { (message.len() / 2).min(8) }
}

/// What one end of a soak has seen.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Tally {
    pub seen: u64,
    pub duplicates: u64,
    pub out_of_order: u64,
    pub corrupt: u64,
    next: u64,
}

impl Tally {
    /// The duplicate, out-of-order and corrupt messages of both ends together. The other end may
    /// report any counts, and they must not wrap around to none.
    pub fn faults_with(&self, other: &Self) -> [u64; 3] {
        [
            self.duplicates.saturating_add(other.duplicates),
            self.out_of_order.saturating_add(other.out_of_order),
            self.corrupt.saturating_add(other.corrupt),
        ]
    }

    pub fn record(&mut self, message: &[u8]) {
        self.seen += 1;
        let numbered =
            message.split_first_chunk().map(|(number, rest)| (u64::from_be_bytes(*number), rest));
        match numbered
            .filter(|&(number, rest)| rest.iter().copied().eq(soak_filler(number).take(rest.len())))
        {
            None => self.corrupt += 1,
            Some((number, _)) if number < self.next => self.duplicates += 1,
            Some((number, _)) => {
                self.out_of_order += u64::from(number > self.next);
                self.next = number.saturating_add(1);
            }
        }
    }
}

/// Writes soak message `number`: the number, then bytes that follow from it.
pub fn fill_soak(message: &mut [u8], number: u64) {
    for (byte, value) in
        message.iter_mut().zip(number.to_be_bytes().into_iter().chain(soak_filler(number)))
    {
        *byte = value;
    }
}

/// Spelled out here so that every version of the command agrees on it.
fn soak_filler(number: u64) -> impl Iterator<Item = u8> {
    (0_u64..)
        .map(move |index| ((number ^ index << 24).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 56) as u8)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tally_notices_each_kind_of_fault() {
        let (mut tally, mut message) = (Tally::default(), [0; 40]);
        for number in [0, 1, 1, 3, 4] {
            fill_soak(&mut message, number);
            tally.record(&message);
        }
        message[39] ^= 1;
        tally.record(&message);
        tally.record(&[]);
        assert_eq!([tally.seen, tally.duplicates, tally.out_of_order, tally.corrupt], [7, 1, 1, 2]);
        assert_eq!(tally.faults_with(&Tally { duplicates: u64::MAX, ..tally }), [u64::MAX, 2, 4]);
    }
}
