//! What the two ends say on a channel.

use amcell::RequestId;

/// A channel's first request. It names no address, as the far end has only one target.
pub const OPEN: RequestId<()> = RequestId::named("tunnel.open");
/// Bytes of the stream. An empty message ends that direction.
pub const DATA: RequestId<[u8]> = RequestId::named("tunnel.data");
/// The sender of this has written so many bytes to its socket, and has room for as many more.
pub const ROOM: RequestId<u32> = RequestId::named("tunnel.room");
/// A channel's last request, if the sender's TCP connection has been reset or has failed.
pub const RESET: RequestId<()> = RequestId::named("tunnel.reset");

/// How much of a stream can wait for a slow reader.
pub const WINDOW_BYTES: usize = 2 << 20;
pub const READ_BYTES: usize = 64 << 10;
