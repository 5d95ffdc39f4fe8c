//! The XDP program that turns an endpoint's short frames over to its rings, and passes all others on.
//!
//! Long datagrams come in batches, which the UDP socket reads together. Short ones must not overtake
//! them. So after a long one the program passes everything on, until it is [told](Program::resume)
//! that the socket has been emptied.
//!
//! It is so short that it is assembled here. RFC 9669 has the instructions, and bpf(2) the calls.
#![allow(unsafe_code)]

use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicU32, Ordering};

use bytemuck::{Pod, Zeroable};
use memmap2::{MmapOptions, MmapRaw};

use super::next_hop::Interface;
use crate::wire::cell::CELL_BYTES;

/// Only a datagram of up to so many bytes goes by AF_XDP. Those of a batch are longer on any usual path.
pub(super) const MAX_SHORT_BYTES: usize = 20 * CELL_BYTES;
/// An interface's further addresses are left to the socket.
pub(super) const MAX_ADDRESSES: usize = 256;

// Commands.
const MAP_CREATE: i32 = 0;
const MAP_UPDATE_ELEM: i32 = 2;
const MAP_DELETE_ELEM: i32 = 3;
const PROG_LOAD: i32 = 5;
const LINK_CREATE: i32 = 28;

const MAP_TYPE_HASH: u32 = 1;
const MAP_TYPE_ARRAY: u32 = 2;
const MAP_TYPE_XSKMAP: u32 = 17;
const MAP_MMAPABLE: u32 = 1 << 10;
const PROG_TYPE_XDP: u32 = 6;
const ATTACH_TYPE_XDP: u32 = 37;
const XDP_FLAGS_SKB_MODE: u32 = 2;
const XDP_FLAGS_DRV_MODE: u32 = 4;
const XDP_PASS: i32 = 2;

/// Where the kernel runs the program.
#[derive(Clone, Copy)]
pub(super) enum Hook {
    Driver,
    /// It works on any interface, and turns GRO off for all of that one's traffic.
    Generic,
}

pub(super) struct Program {
    /// Keeps the program attached, until the process has gone at the latest.
    _link: OwnedFd,
    /// The destinations whose frames it takes. IPv4 ones are mapped into IPv6.
    addresses: OwnedFd,
    /// By queue.
    sockets: OwnedFd,
    /// A word that the program sets when it has passed a long datagram on.
    is_passing: MmapRaw,
}

impl Program {
    /// Attaches one that takes frames for `port`, unless the interface has a program already. It
    /// takes none before it has a socket and an address.
    pub fn attach(interface: &Interface, hook: Hook, port: u16) -> io::Result<Self> {
        let addresses = create(MAP_CREATE, &[MAP_TYPE_HASH, 16, 1, MAX_ADDRESSES as u32])?;
        let sockets = create(MAP_CREATE, &[MAP_TYPE_XSKMAP, 4, 4, interface.max_queues])?;
        let flag = create(MAP_CREATE, &[MAP_TYPE_ARRAY, 4, 4, 1, MAP_MMAPABLE])?;
        let is_passing = MmapOptions::new().len(4).map_raw(&flag)?;
        let maps = [&addresses, &sockets, &flag].map(AsRawFd::as_raw_fd);
        let code = assemble(interface.index, port, maps);
        let load = Load {
            kind: PROG_TYPE_XDP,
            attach_type: ATTACH_TYPE_XDP,
            name: *b"amcell\0\0\0\0\0\0\0\0\0\0",
            length: code.len() as u32,
            code: pointer(&code[..]),
            licence: pointer(c""),
            ..Load::zeroed()
        };
        let program = create(PROG_LOAD, &load)?;
        let flags = match hook {
            Hook::Driver => XDP_FLAGS_DRV_MODE,
            Hook::Generic => XDP_FLAGS_SKB_MODE,
        };
        let link = [program.as_raw_fd() as u32, interface.index, ATTACH_TYPE_XDP, flags];
        let link =
            create(LINK_CREATE, &link).map_err(|error| match (hook, error.raw_os_error()) {
                (Hook::Driver, Some(libc::EOPNOTSUPP | libc::EINVAL | libc::ERANGE)) => {
                    needs_generic(&format!("its driver has no XDP, or none for this MTU ({error})"))
                }
                _ => error,
            })?;
        Ok(Self { _link: link, addresses, sockets, is_passing })
    }

    pub fn set_socket(&self, queue: u32, socket: BorrowedFd<'_>) -> io::Result<()> {
        change(MAP_UPDATE_ELEM, &self.sockets, pointer(&queue), pointer(&socket.as_raw_fd()))
    }

    #[inline(always)]
    fn flag(&self) -> &AtomicU32 {
        // SAFETY: the mapping begins with this word, which the program writes whole.
        unsafe { AtomicU32::from_ptr(self.is_passing.as_mut_ptr().cast()) }
    }

    /// Whether all datagrams go to the UDP socket for now. Any in the rings have come before those.
    #[inline(always)]
    pub fn is_passing(&self) -> bool {
        self.flag().load(Ordering::Acquire) != 0
    }

    /// Has short frames go to the rings again.
    pub fn resume(&self) {
        self.flag().store(0, Ordering::Release);
    }

    /// Starts or stops taking the frames for `ip`.
    pub fn set_address(&self, ip: IpAddr, is_taken: bool) -> io::Result<()> {
        let key: Ipv6Addr = match ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        let (command, value) =
            if is_taken { (MAP_UPDATE_ELEM, pointer(&1_u8)) } else { (MAP_DELETE_ELEM, 0) };
        change(command, &self.addresses, pointer(&key.octets()), value)
    }
}

/// The error for an interface on which only the generic hook works, because of `reason`.
pub(super) fn needs_generic(reason: &str) -> io::Error {
    let cure = "add `:generic` to its name to use the kernel's generic hook, which turns GRO off for \
                all of the interface's traffic";
    io::Error::new(io::ErrorKind::Unsupported, format!("{reason}; {cure}"))
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Load {
    kind: u32,
    length: u32,
    code: u64,
    licence: u64,
    unused: [u32; 6],
    name: [u8; 16],
    interface: u32,
    attach_type: u32,
}

fn pointer<T: ?Sized>(value: &T) -> u64 {
    std::ptr::from_ref(value).expose_provenance() as u64
}

fn bpf(command: i32, attributes: &impl Pod) -> io::Result<i32> {
    let bytes = bytemuck::bytes_of(attributes);
    // SAFETY: for these commands, and with no log, the kernel only reads, and checks each address.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, bytes.as_ptr(), bytes.len()) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
}

fn create(command: i32, attributes: &impl Pod) -> io::Result<OwnedFd> {
    // SAFETY: each command that creates something returns a new descriptor.
    bpf(command, attributes).map(|fd| unsafe { OwnedFd::from_raw_fd(fd) })
}

fn change(command: i32, map: &OwnedFd, key: u64, value: u64) -> io::Result<()> {
    bpf(command, &[bytemuck::cast([map.as_raw_fd(), 0]), key, value, 0_u64]).map(drop)
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Instruction {
    opcode: u8,
    registers: u8,
    offset: i16,
    immediate: i32,
}

// Opcodes. Those that end in X take a register, and the others the immediate.
const LOAD_8: u8 = 0x71;
const LOAD_16: u8 = 0x69;
const LOAD_32: u8 = 0x61;
const STORE_32: u8 = 0x62;
const STORE_32_X: u8 = 0x63;
const LOAD_MAP: u8 = 0x18;
const MOVE: u8 = 0xB7;
const MOVE_X: u8 = 0xBF;
const ADD: u8 = 0x07;
const JUMP: u8 = 0x05;
const IF_EQUAL: u8 = 0x15;
const IF_UNEQUAL: u8 = 0x55;
const IF_ANY_BIT: u8 = 0x45;
const IF_ABOVE_X: u8 = 0x2D;
const CALL: u8 = 0x85;
const EXIT: u8 = 0x95;

/// As a jump's offset, this stands for the end, where the frame is passed on.
const PASS: i16 = i16::MAX;

fn assemble(interface: u32, port: u16, [addresses, sockets, flag]: [i32; 3]) -> Vec<Instruction> {
    const LOOK_UP: i32 = 1;
    const REDIRECT: i32 = 51;
    const HEADER_BYTES: i32 = 62;
    // Registers. The first two are also a call's arguments, and the third its result.
    let [first, second, result, third, frame, end, value, context, is_long, stack] =
        [1, 2, 0, 3, 2, 3, 4, 6, 7, 10];
    let op = |opcode, to: u8, from: u8, offset, immediate| Instruction {
        opcode,
        registers: from << 4 | to,
        offset,
        immediate,
    };
    let wire = |number: u16| i32::from(number.to_be());
    let expect =
        |load, at, wanted| [op(load, value, frame, at, 0), op(IF_UNEQUAL, value, 0, PASS, wanted)];
    let to_key = |at, word: i16| {
        [op(LOAD_32, value, frame, at, 0), op(STORE_32_X, stack, value, 4 * word - 16, 0)]
    };
    let reach = |bytes| [op(MOVE_X, value, frame, 0, 0), op(ADD, value, 0, 0, bytes)];
    let map = |fd| [op(LOAD_MAP, first, 1, 0, fd), op(0, 0, 0, 0, 0)];
    let first_value = |fd| [op(LOAD_MAP, first, 2, 0, fd), op(0, 0, 0, 0, 0)];

    // Headers with options or extensions are passed on, as are fragments.
    let ipv6 = [
        &[op(IF_UNEQUAL, value, 0, PASS, wire(0x86DD))][..],
        &expect(LOAD_8, 20, libc::IPPROTO_UDP),
        &expect(LOAD_16, 56, wire(port)),
        [0, 1, 2, 3].map(|word| to_key(38 + 4 * word, word)).as_flattened(),
    ]
    .concat();
    let ipv4 = [
        &expect(LOAD_8, 14, 0x45)[..],
        &[op(LOAD_16, value, frame, 20, 0), op(IF_ANY_BIT, value, 0, PASS, wire(0x3FFF))],
        &expect(LOAD_8, 23, libc::IPPROTO_UDP),
        &expect(LOAD_16, 36, wire(port)),
        &[(-16, 0), (-12, 0), (-8, 0xFFFF_i32.to_be())]
            .map(|(at, it)| op(STORE_32, stack, 0, at, it)),
        &to_key(30, 3),
        &[op(JUMP, 0, 0, ipv6.len() as i16, 0)],
    ]
    .concat();
    let mut code = [
        &[
            op(MOVE_X, context, first, 0, 0),
            op(LOAD_32, frame, context, 0, 0),
            op(LOAD_32, end, context, 4, 0),
        ][..],
        // A driver can run the program for an interface below its own, whose frames the rings would drop.
        &[op(LOAD_32, value, context, 12, 0), op(IF_UNEQUAL, value, 0, PASS, interface as i32)],
        // It must hold the headers of either family.
        &reach(HEADER_BYTES),
        &[op(IF_ABOVE_X, value, end, PASS, 0)],
        &reach(HEADER_BYTES + MAX_SHORT_BYTES as i32 + 1),
        &[op(MOVE, is_long, 0, 0, 0), op(IF_ABOVE_X, value, end, 1, 0), op(MOVE, is_long, 0, 0, 1)],
        &[
            op(LOAD_16, value, frame, 12, 0),
            op(IF_UNEQUAL, value, 0, ipv4.len() as i16, wire(0x0800)),
        ],
        &ipv4,
        &ipv6,
        &map(addresses),
        &[op(MOVE_X, second, stack, 0, 0), op(ADD, second, 0, 0, -16), op(CALL, 0, 0, 0, LOOK_UP)],
        &[op(IF_EQUAL, result, 0, PASS, 0)],
        &first_value(flag),
        &[op(LOAD_32, value, first, 0, 0), op(IF_UNEQUAL, value, 0, PASS, 0)],
        &[op(IF_EQUAL, is_long, 0, 2, 0), op(STORE_32, first, 0, 0, 1), op(JUMP, 0, 0, PASS, 0)],
        // A queue that has no socket gets the verdict in the third argument.
        &map(sockets),
        &[op(LOAD_32, second, context, 16, 0), op(MOVE, third, 0, 0, XDP_PASS)],
        &[op(CALL, 0, 0, 0, REDIRECT), op(EXIT, 0, 0, 0, 0)],
    ]
    .concat();
    for (distance, jump) in (0..).zip(code.iter_mut().rev()).filter(|(_, it)| it.offset == PASS) {
        jump.offset = distance;
    }
    code.extend([op(MOVE, result, 0, 0, XDP_PASS), op(EXIT, 0, 0, 0, 0)]);
    code
}
