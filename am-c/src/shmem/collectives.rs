//! Collectives, on a team or an active set.
//!
//! They are the job's. A collect and an all-to-all are puts between two of its barriers, which on one host
//! copies each byte once.

use std::ffi::c_int;
use std::hash::{BuildHasher, Hash};

use amcell::EndpointGuard;
use amcell::job::{self, Combine, Untyped};

use super::access::Shape;
use super::ending::{Call, is_exiting};
use super::memory::Use;
use super::pe::Pe;
use super::teams::{FOR_ACTIVE_SET, Team, TeamHandle, hash};

/// Who takes part: a team, or else the active set that the other fields give.
#[repr(C)]
struct Group {
    is_team: bool,
    team: TeamHandle,
    start: c_int,
    log_stride: c_int,
    size: c_int,
    /// The program's work array. It is never written, but tells apart collectives that run at once.
    sync: *const u8,
}

/// Combines so many elements of the second array into the first. The flag says that the second has the left
/// operands. Neither need be aligned.
type CombineFunction = unsafe extern "C" fn(*mut u8, *const u8, usize, bool);

struct Operation {
    function: CombineFunction,
    element_bytes: usize,
}

impl Combine for Operation {
    fn element_bytes(&self) -> usize {
        self.element_bytes
    }

    fn combine(&self, ours: &mut [u8], theirs: &[u8], is_theirs_first: bool) {
        let count = ours.len().min(theirs.len()) / self.element_bytes;
        // SAFETY: both have so many elements of the function's type.
        unsafe { (self.function)(ours.as_mut_ptr(), theirs.as_ptr(), count, is_theirs_first) }
    }
}

/// Adds up the lengths of a collect's parts.
struct AddLengths;

impl Combine for AddLengths {
    fn element_bytes(&self) -> usize {
        size_of::<usize>()
    }

    fn combine(&self, ours: &mut [u8], theirs: &[u8], _: bool) {
        let [a, b] = [&*ours, theirs].map(bytemuck::pod_read_unaligned::<usize>);
        ours.copy_from_slice(&a.saturating_add(b).to_ne_bytes());
    }
}

/// The program's memory, whose pointer can be null if there are no `bytes`.
///
/// # Safety
/// The memory must be there, and nothing else may use it for as long as the slice lives.
unsafe fn slice<'a>(start: *mut u8, bytes: usize) -> &'a mut [u8] {
    // SAFETY: the caller has promised that.
    if bytes == 0 { &mut [] } else { unsafe { std::slice::from_raw_parts_mut(start, bytes) } }
}

pub struct Collective<'a> {
    pe: &'a Pe,
    call: Call,
    team: &'a Team,
    terms: u32,
}

impl<'a> Collective<'a> {
    /// All members must agree on `terms`, besides what the job checks itself. They begin with the kind of call.
    pub fn new(pe: &'a Pe, call: Call, team: &'a Team, terms: impl Hash) -> Self {
        Self { pe, call, team, terms: rustc_hash::FxBuildHasher.hash_one(terms) as u32 }
    }

    fn run(&self, collective: impl FnOnce(Untyped, &mut EndpointGuard<'_>) -> job::Result<()>) {
        let Self { pe, call, team, terms } = *self;
        pe.messages.end_streak();
        call.check(collective(
            team.of_job.untyped(call.name(), terms),
            &mut pe.messages.link.lock(call),
        ));
    }

    pub fn sync(&self) {
        if !is_exiting() {
            self.run(|team, endpoint| team.barrier(endpoint));
        }
    }

    /// A barrier that first completes this PE's accesses.
    pub fn barrier(&self) {
        self.pe.quiet(self.call);
        self.sync();
    }

    /// Puts to each member what `part` gives for its number. All must be ready for that.
    fn exchange(&self, shape: Shape, part: impl Fn(usize) -> (*mut u8, *const u8)) {
        let own = self.team.of_job.rank();
        let size = self.team.ranks.len();
        for member in (0..size).map(|distance| (own + distance) % size) {
            let (dest, source) = part(member);
            self.pe.put(self.call, dest, source, shape, self.team.ranks[member]);
        }
        self.barrier();
    }
}

impl Group {
    /// Returns 0, or -1 for no team.
    fn run(&self, call: Call, terms: impl Hash, body: impl FnOnce(&Collective)) -> c_int {
        let pe = Pe::get(call);
        let active_set = (!self.is_team).then(|| self.active_set(call));
        let team = active_set.as_ref().or_else(|| pe.team(self.team));
        team.map(|team| body(&Collective::new(pe, call, team, terms))).map_or(-1, |()| 0)
    }

    fn active_set(&self, call: Call) -> Team {
        let pe = Pe::get(call);
        let &Self { start, log_stride, size, .. } = self;
        let sync = pe.memory.place_of(self.sync.addr(), 1, Use::Read).unwrap_or_default();
        let ranks =
            (0..31).contains(&log_stride).then(|| pe.world.strided(start, 1 << log_stride, size));
        let Some(ranks) = ranks.flatten().filter(|ranks| ranks.contains(&pe.job.rank())) else {
            call.fail(format_args!("the active set ({start}, {log_stride}, {size}) lacks this PE, or has one that the job lacks"))
        };
        // Members whose work arrays are at different places would wait for each other for ever.
        for &rank in &ranks {
            pe.check_symmetric_with(call, sync, rank);
        }
        let name = [start as usize, log_stride as usize, size as usize, sync.segment, sync.offset];
        let name = hash([FOR_ACTIVE_SET].into_iter().chain(name.map(|word| word as u64)));
        Team::new(call.check(pe.job.part(&mut pe.messages.link.lock(call), name, &ranks)), ranks)
    }
}

#[unsafe(no_mangle)]
extern "C" fn amcell_shmem_sync(call: Call, group: &Group) -> c_int {
    // An exit handler's barrier has nobody left to wait for.
    if is_exiting() { 0 } else { group.run(call, "sync", |it| it.sync()) }
}

#[unsafe(no_mangle)]
extern "C" fn amcell_shmem_broadcast(
    call: Call,
    group: &Group,
    dest: *mut u8,
    source: *const u8,
    shape: &Shape,
    root: c_int,
) -> c_int {
    let bytes = call.bytes(shape.count, shape.size);
    group.run(call, "broadcast", |it| {
        let is_root = Pe::rank_in(call, it.team, root) == it.pe.job.rank();
        if bytes > 0 {
            it.pe.place(call, dest, bytes, Use::Write);
        }
        // SAFETY: `dest` has been checked. The program vouches for `source`, which is only read.
        let values = unsafe { slice(if is_root { source.cast_mut() } else { dest }, bytes) };
        it.run(|team, endpoint| team.broadcast(endpoint, root as usize, values));
        // Only a team's root gets a copy too.
        if is_root && group.is_team && dest.cast_const() != source {
            it.pe.put(call, dest, source, *shape, it.pe.job.rank());
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn amcell_shmem_collect(
    call: Call,
    group: &Group,
    dest: *mut u8,
    source: *const u8,
    shape: &Shape,
    is_fixed: bool,
) -> c_int {
    let bytes = call.bytes(shape.count, shape.size);
    group.run(call, ("collect", is_fixed.then_some(bytes)), |it| {
        let mut end = bytes;
        if is_fixed {
            end = call.bytes(bytes, it.team.of_job.rank() + 1);
            it.sync();
        } else {
            // A scan says where this member's part ends. Like any collective, it waits for all to come.
            it.run(|team, endpoint| {
                team.scan(endpoint, bytemuck::bytes_of_mut(&mut end), AddLengths)
            });
        }
        it.exchange(*shape, |_| (dest.wrapping_add(end - bytes), source));
    })
}

#[unsafe(no_mangle)]
extern "C" fn amcell_shmem_all_to_all(
    call: Call,
    group: &Group,
    dest: *mut u8,
    source: *const u8,
    shape: &Shape,
) -> c_int {
    let bytes = call.bytes(shape.count, shape.size);
    let [dest_part, source_part] =
        [shape.dest_stride, shape.source_stride].map(|stride| match stride {
            1.. => call.bytes(bytes, stride as usize),
            _ => call.fail(format_args!("a stride is {stride}, and must be at least 1")),
        });
    group.run(call, ("all-to-all", bytes), |it| {
        it.sync();
        it.exchange(*shape, |member| {
            (
                dest.wrapping_add(it.team.of_job.rank() * dest_part),
                source.wrapping_add(member * source_part),
            )
        });
    })
}

/// Whose values each member gets the combination of, if not of all members.
const THOSE_UP_TO_IT: c_int = 1;
const THOSE_BEFORE_IT: c_int = 2;

#[unsafe(no_mangle)]
extern "C" fn amcell_shmem_reduce(
    call: Call,
    group: &Group,
    dest: *mut u8,
    source: *const u8,
    shape: &Shape,
    function: CombineFunction,
    extent: c_int,
) -> c_int {
    let bytes = call.bytes(shape.count, shape.size);
    // The name has the type and the operation.
    group.run(call, call.name(), |it| {
        if bytes > 0 {
            it.pe.place(call, dest, bytes, Use::Write);
            // SAFETY: the symmetric address has been checked, and the program vouches for the local one.
            unsafe { dest.copy_from(source, bytes) };
        }
        let operation = Operation { function, element_bytes: shape.size };
        // SAFETY: as above.
        let values = unsafe { slice(dest, bytes) };
        it.run(|team, endpoint| match extent {
            THOSE_UP_TO_IT => team.scan(endpoint, values, operation),
            THOSE_BEFORE_IT => team.exclusive_scan(endpoint, values, operation),
            _ => team.all_reduce(endpoint, values, operation),
        });
    })
}
