//! The calls on teams and contexts.

use std::ffi::c_int;
use std::ptr::{null_mut, without_provenance_mut};

use super::collectives::Collective;
use super::ending::{Call, is_exiting};
use super::pe::Pe;
use super::teams::{
    ContextHandle, DEFAULT_CONTEXT, FOR_SPLIT, SHARED, Team, TeamHandle, WORLD, hash,
};

impl Pe {
    #[inline]
    pub fn team(&self, handle: TeamHandle) -> Option<&Team> {
        match handle.addr() {
            WORLD => Some(&self.world),
            SHARED => Some(&self.shared),
            // SAFETY: the program must not use a team that it has destroyed.
            _ => unsafe { handle.as_ref() },
        }
    }

    /// The rank in the job of the PE that is number `pe` in `context`.
    #[inline]
    pub fn rank(&self, call: Call, context: ContextHandle, pe: c_int) -> usize {
        let team = self.team(amcell_shmem_context_team(context));
        Self::rank_in(
            call,
            team.unwrap_or_else(|| call.fail("the context is SHMEM_CTX_INVALID")),
            pe,
        )
    }
}

#[unsafe(no_mangle)]
extern "C" fn amcell_shmem_context_team(context: ContextHandle) -> TeamHandle {
    match context.addr() {
        0 => null_mut(),
        DEFAULT_CONTEXT => without_provenance_mut(WORLD),
        // SAFETY: the program must not use a context that it has destroyed.
        _ => unsafe { *context },
    }
}

#[unsafe(no_mangle)]
extern "C" fn amcell_shmem_context_create(call: Call, team: TeamHandle) -> ContextHandle {
    Pe::get(call).team(team).map_or(null_mut(), |it| it.create_context(team))
}

#[unsafe(no_mangle)]
extern "C" fn amcell_shmem_context_destroy(call: Call, context: ContextHandle) {
    let pe = Pe::get(call);
    if let Some(team) = pe.team(amcell_shmem_context_team(context)) {
        pe.quiet(call);
        team.destroy_context(context);
    }
}

/// What the queries return. Each is -1 for no team.
#[repr(C)]
struct Facts {
    my_pe: c_int,
    n_pes: c_int,
    num_contexts: c_int,
}

#[unsafe(no_mangle)]
extern "C" fn amcell_shmem_team_facts(call: Call, team: TeamHandle) -> Facts {
    let facts =
        |it: &Team| [it.of_job.rank() as c_int, it.ranks.len() as c_int, it.wanted_contexts];
    let [my_pe, n_pes, num_contexts] = Pe::get(call).team(team).map_or([-1; 3], facts);
    Facts { my_pe, n_pes, num_contexts }
}

#[unsafe(no_mangle)]
extern "C" fn amcell_shmem_translate(
    call: Call,
    from: TeamHandle,
    number: c_int,
    to: TeamHandle,
) -> c_int {
    let pe = Pe::get(call);
    let rank = pe.team(from).and_then(|team| team.ranks.get(number as usize));
    let place = match to.addr() {
        WORLD => rank.copied(),
        _ => pe.team(to).and_then(|team| team.ranks.iter().position(|it| Some(it) == rank)),
    };
    place.map_or(-1, |place| place as c_int)
}

/// Each member of `parent` names the part that it may be in. Those with one `start` name the same.
#[unsafe(no_mangle)]
extern "C" fn amcell_shmem_split(
    call: Call,
    parent: TeamHandle,
    start: c_int,
    stride: c_int,
    size: c_int,
    wanted_contexts: c_int,
    part: &mut std::mem::MaybeUninit<TeamHandle>,
) -> c_int {
    let pe = Pe::get(call);
    let part = part.write(null_mut());
    let Some(parent) = pe.team(parent) else { return -1 };
    let name = hash([FOR_SPLIT, parent.next_split(), start as u64]);
    Collective::new(pe, call, parent, "sync").sync();
    let Some(members) = parent.strided(start, stride, size).filter(|_| wanted_contexts >= 0) else {
        return -1;
    };
    if members.contains(&parent.of_job.rank()) {
        let of_job = parent.of_job.part(&mut pe.messages.link.lock(call), name, &members);
        let mut team = Team::new(call.check(of_job), parent.ranks_of(&members));
        team.wanted_contexts = wanted_contexts;
        *part = Box::into_raw(Box::new(team));
        pe.splits().insert(part.expose_provenance());
    }
    0
}

#[unsafe(no_mangle)]
extern "C" fn amcell_shmem_team_destroy(call: Call, team: TeamHandle) {
    match team.addr() {
        0 => {}
        WORLD | SHARED => call.fail("a predefined team cannot be destroyed"),
        address if !Pe::get(call).splits().remove(&address) => call.fail("there is no such team"),
        _ => {
            let pe = Pe::get(call);
            // SAFETY: it is a box from a split, which the program uses no more.
            let team = unsafe { Box::from_raw(team) };
            pe.quiet(call);
            if !is_exiting() {
                team.of_job.release(&mut pe.messages.link.lock(call));
            }
        }
    }
}
