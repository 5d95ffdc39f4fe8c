//! Reading a neighbour's memory with one copy, by `process_vm_readv`.
#![allow(unsafe_code)]

use super::offer::Source;

/// Fills `place` from `source`. Returns false if the system forbids that, or the bytes are not on offer.
///
/// The ticket is read after the bytes. It differs if the sender has cancelled meanwhile, and so may have
/// changed them, or if its process ID means another process here, as in another PID namespace.
#[cfg(target_os = "linux")]
pub(super) fn read(source: Source, place: &mut [u8]) -> bool {
    /// One call moves less than 2 GiB.
    const MAX_BYTES: usize = 1 << 30;
    /// A shifted part is moved back while it is still in the CPU's cache.
    const MAX_SHIFTED_BYTES: usize = 256 << 10;
    // The kernel's copy is six times as slow on a Zen 3 if the place lies just beyond the source within
    // their pages, as for two vectors in a row. Such bytes land further on, and are then moved back.
    let ahead = (place.as_ptr().addr() as u64).wrapping_sub(source.address) % 4096;
    let is_shifted = (1..SHIFT as u64).contains(&ahead);
    let mut address = source.address;
    place.chunks_mut(if is_shifted { MAX_SHIFTED_BYTES } else { MAX_BYTES }).all(|part| {
        let length = part.len();
        let mut tail = [0; SHIFT];
        let shift = if is_shifted { SHIFT.min(length) } else { 0 };
        let is_read =
            read_into(Source { address, ..source }, &mut part[shift..], &mut tail[..shift]);
        if is_shifted {
            part.copy_within(shift.., 0);
            part[length - shift..].copy_from_slice(&tail[..shift]);
        }
        address = address.wrapping_add(length as u64);
        is_read
    })
}

#[cfg(target_os = "linux")]
const SHIFT: usize = 32;

#[cfg(target_os = "linux")]
fn read_into(source: Source, first: &mut [u8], second: &mut [u8]) -> bool {
    let theirs = |address: u64, iov_len| libc::iovec {
        iov_base: std::ptr::without_provenance_mut(address as usize),
        iov_len,
    };
    let ours = |bytes: &mut [u8]| libc::iovec {
        iov_base: bytes.as_mut_ptr().cast(),
        iov_len: bytes.len(),
    };
    let length = first.len() + second.len();
    let mut ticket = [0; 8];
    let from = [theirs(source.address, length), theirs(source.ticket_address, ticket.len())];
    let to = [ours(first), ours(second), ours(&mut ticket)];
    // SAFETY: the kernel writes only to the slices in `to`, and checks the other addresses.
    let read = unsafe {
        libc::process_vm_readv(source.process as libc::pid_t, to.as_ptr(), 3, from.as_ptr(), 2, 0)
    };
    usize::try_from(read) == Ok(length + ticket.len()) && ticket == source.ticket.to_ne_bytes()
}

#[cfg(not(target_os = "linux"))]
pub(super) fn read(_: Source, _: &mut [u8]) -> bool {
    false
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::super::Lease;
    use super::*;

    #[test]
    fn bytes_are_read_only_while_they_are_on_offer() {
        let bytes = vec![7; 10_000];
        let mut place = vec![0; 10_000];
        // SAFETY: it is dropped below.
        let lease = unsafe { Lease::readable(&bytes) };
        let memory = lease.memory();
        let source = memory.source();
        assert!(!read(Source { ticket: source.ticket ^ 2, ..source }, &mut place));
        assert!(!read(Source { address: 8, ..source }, &mut place));
        // An emulator or a sandbox may lack the call, and transfers then go by message.
        let is_allowed = read(source, &mut place);
        let error = std::io::Error::last_os_error().raw_os_error();
        assert!(is_allowed && place == bytes || matches!(error, Some(libc::EPERM | libc::ENOSYS)));
        drop(lease);
        assert!(!read(source, &mut place));
    }

    #[test]
    fn bytes_come_whole_however_the_place_lies_to_them() {
        let bytes = Vec::from_iter((0..600_000).map(|index| (index % 251) as u8));
        let mut room = vec![0; bytes.len() + 8192];
        let level = bytes.as_ptr().addr().wrapping_sub(room.as_ptr().addr()) % 4096;
        for (ahead, length) in
            [0, 1, 16, 31, 32].into_iter().flat_map(|it| [(it, 5), (it, 600_000)])
        {
            // SAFETY: it is dropped first.
            let lease = unsafe { Lease::readable(&bytes[..length]) };
            let place = &mut room[level + ahead..][..length];
            place.fill(0);
            assert!(!read(lease.memory().source(), place) || *place == bytes[..length]);
        }
    }
}
