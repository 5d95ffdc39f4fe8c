//! Collectives, on a team or an active set.
//!
//! These do not use the collectives of `amcell::job`, for three reasons. An active set is known only to its
//! members, whereas making a job's team takes all members of its parent. Threads may run collectives at
//! once, so none may hold the endpoint while it waits. And the element type is known only at run time.

use std::ffi::c_int;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::slice::from_raw_parts;

use super::access::Shape;
use super::ending::{Call, is_exiting};
use super::mail::Post;
use super::memory::{Place, Use};
use super::pe::Pe;
use super::serving::PIECE_BYTES;
use super::teams::{Team, TeamHandle, hash};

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

/// Combines so many elements of the second array into the first.
type Combine = unsafe extern "C" fn(*mut u8, *const u8, usize);

/// What all members must agree on.
#[derive(Hash)]
pub enum Terms {
    Sync,
    Broadcast { bytes: usize, root: c_int },
    Collect { bytes: Option<usize> },
    AllToAll { bytes: usize },
    Reduce { count: usize, size: usize },
    Allocate { bytes: usize, alignment: usize },
    Resize { bytes: usize, offset: usize },
    Finalize,
}

pub struct Collective<'a> {
    pe: &'a Pe,
    team: &'a Team,
    post: Post<'a>,
}

impl<'a> Collective<'a> {
    pub fn new(pe: &'a Pe, call: Call, team: &'a Team, terms: Terms) -> Self {
        let mut hasher = DefaultHasher::new();
        terms.hash(&mut hasher);
        let (rank, signature) = (pe.job.rank(), hasher.finish());
        Self {
            pe,
            team,
            post: Post { messages: &pe.messages, call, group: team.id, rank, signature },
        }
    }

    /// The rank of the member that is `distance` after the one numbered `from`.
    fn after(&self, from: usize, distance: usize) -> usize {
        self.team.ranks[(from + distance) % self.team.ranks.len()]
    }

    /// The dissemination barrier.
    pub fn sync(&self) {
        if is_exiting() {
            return;
        }
        let (own, size) = (self.team.own, self.team.ranks.len());
        for distance in (0..).map(|round| 1 << round).take_while(|&it| it < size) {
            self.post.send(self.after(own, distance), &[]);
            self.post.receive(self.after(own, size - distance), 0, |_| ());
        }
    }

    /// A barrier that first completes this PE's accesses.
    pub fn barrier(&self) {
        self.pe.quiet(self.post.call);
        self.sync();
    }

    /// This member's parent and children in the binomial tree from `root`.
    fn tree(&self, root: usize) -> (Option<usize>, impl DoubleEndedIterator<Item = usize> + Clone) {
        let size = self.team.ranks.len();
        let place = (self.team.own + size - root) % size;
        let children = (0..place.trailing_zeros().min(32)).map(move |bit| place + (1 << bit));
        let parent = (place > 0).then(|| self.after(root, place & (place - 1)));
        (
            parent,
            children.filter(move |&child| child < size).map(move |child| self.after(root, child)),
        )
    }

    /// Passes the root's `bytes` at `from` down the tree, and `into` each other member's memory.
    fn spread(&self, root: usize, from: *const u8, into: *mut u8, bytes: usize) {
        let (parent, children) = self.tree(root);
        // SAFETY: the symmetric address has been checked, and the program vouches for the local one.
        unsafe {
            parent.inspect(|&it| {
                self.post.receive(it, bytes, |piece| into.copy_from(piece.as_ptr(), bytes))
            });
            let piece = from_raw_parts(if parent.is_some() { into } else { from }, bytes);
            children.rev().for_each(|child| self.post.send(child, piece));
        }
    }

    /// Puts to each member what `part` gives for its number. All must be ready for that.
    fn exchange(&self, shape: Shape, part: impl Fn(usize) -> (*mut u8, *const u8)) {
        let (own, size) = (self.team.own, self.team.ranks.len());
        for member in (0..size).map(|distance| (own + distance) % size) {
            let (dest, source) = part(member);
            self.pe.put(self.post.call, dest, source, shape, self.team.ranks[member]);
        }
        self.barrier();
    }
}

impl Group {
    /// Returns 0, or -1 for no team.
    fn run(&self, call: Call, terms: Terms, body: impl FnOnce(&Collective)) -> c_int {
        let (pe, active_set) = (Pe::get(call), (!self.is_team).then(|| self.active_set(call)));
        let team = active_set.as_ref().or_else(|| pe.team(self.team));
        team.map(|team| body(&Collective::new(pe, call, team, terms))).map_or(-1, |()| 0)
    }

    fn active_set(&self, call: Call) -> Team {
        let (pe, &Self { start, log_stride, size, .. }) = (Pe::get(call), self);
        let sync = pe.memory.place_of(self.sync.addr(), 1, Use::Read).unwrap_or(Place(0));
        let ranks =
            (0..31).contains(&log_stride).then(|| pe.world.strided(start, 1 << log_stride, size));
        let id = hash([start as u64, log_stride as u64, size as u64, sync.0]);
        let team = ranks.flatten().and_then(|ranks| Team::new(id, ranks, pe.job.rank())).unwrap_or_else(|| {
            call.fail(format_args!("the active set ({start}, {log_stride}, {size}) lacks this PE, or has one that the job lacks"))
        });
        // Members whose work arrays are at different places would wait for each other for ever.
        for &rank in &team.ranks {
            pe.check_symmetric_with(call, sync, rank);
        }
        team
    }
}

#[unsafe(no_mangle)]
extern "C" fn amcell_shmem_sync(call: Call, group: &Group) -> c_int {
    group.run(call, Terms::Sync, |it| it.sync())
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
    group.run(call, Terms::Broadcast { bytes, root }, |it| {
        let is_root = Pe::rank_in(call, it.team, root) == it.pe.job.rank();
        if bytes == 0 {
            return;
        }
        it.pe.place(call, dest, bytes, Use::Write);
        let (parent, children) = it.tree(root as usize);
        // Each member says that it has come, so that nothing piles up at one that is late.
        parent.inspect(|&parent| it.post.send(parent, &[]));
        children.for_each(|child| it.post.receive(child, 0, |_| ()));
        for start in (0..bytes).step_by(PIECE_BYTES) {
            it.spread(
                root as usize,
                source.wrapping_add(start),
                dest.wrapping_add(start),
                PIECE_BYTES.min(bytes - start),
            );
        }
        // Only a team's root gets a copy too.
        if is_root && group.is_team {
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
    group.run(call, Terms::Collect { bytes: is_fixed.then_some(bytes) }, |it| {
        let (own, size) = (it.team.own, it.team.ranks.len());
        let mut end = if is_fixed { call.bytes(bytes, own + 1) } else { bytes };
        // A scan of the lengths says where this member's part ends.
        for distance in (0..).map(|round| 1 << round).take_while(|&it| it < size && !is_fixed) {
            it.team
                .ranks
                .get(own + distance)
                .inspect(|&&later| it.post.send(later, &end.to_ne_bytes()));
            if let Some(earlier) = own.checked_sub(distance) {
                let (from, read) = (it.team.ranks[earlier], bytemuck::pod_read_unaligned::<usize>);
                end = end.saturating_add(it.post.receive(from, size_of::<usize>(), read));
            }
        }
        it.sync();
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
    group.run(call, Terms::AllToAll { bytes }, |it| {
        it.sync();
        it.exchange(*shape, |member| {
            (dest.wrapping_add(it.team.own * dest_part), source.wrapping_add(member * source_part))
        });
    })
}

/// Combines up the tree and spreads the result, so all members get the same bits.
#[unsafe(no_mangle)]
extern "C" fn amcell_shmem_reduce(
    call: Call,
    group: &Group,
    dest: *mut u8,
    source: *const u8,
    shape: &Shape,
    combine: Combine,
) -> c_int {
    let bytes = call.bytes(shape.count, shape.size);
    group.run(call, Terms::Reduce { count: shape.count, size: shape.size }, |it| {
        if bytes == 0 {
            return;
        }
        it.pe.place(call, dest, bytes, Use::Write);
        let (parent, children) = it.tree(0);
        // These are aligned for any C type.
        let [mut ours, mut theirs] =
            [(); 2].map(|()| vec![0_u128; bytes.min(PIECE_BYTES).div_ceil(16)]);
        for start in (0..bytes).step_by(PIECE_BYTES) {
            let length = PIECE_BYTES.min(bytes - start);
            let [ours, theirs] =
                [&mut ours, &mut theirs].map(|it| &mut bytemuck::cast_slice_mut(it)[..length]);
            // SAFETY: the symmetric address has been checked, and the program vouches for the local one.
            unsafe {
                ours.copy_from_slice(from_raw_parts(source.add(start), length));
                for child in children.clone() {
                    it.post.receive(child, length, |piece| theirs.copy_from_slice(piece));
                    combine(ours.as_mut_ptr(), theirs.as_ptr(), length / shape.size);
                }
                match parent {
                    Some(parent) => it.post.send(parent, ours),
                    None => dest.add(start).copy_from(ours.as_ptr(), length),
                }
                it.spread(0, ours.as_ptr(), dest.add(start), length);
            }
        }
    })
}
