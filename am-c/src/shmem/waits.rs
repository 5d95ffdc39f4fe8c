//! Waiting for this PE's own variables, and testing them.

use std::cell::Cell;
use std::ffi::c_int;
use std::time::Instant;

use super::ending::Call;
use super::memory::{Use, copy};
use super::pe::Pe;

// As in `shmem.c`. The third kind is for some.
const ALL: c_int = 0;
const ANY: c_int = 1;

/// A loop of the program's own is taken for a wait once it has found the same thing this often.
const SAME_FINDINGS: u32 = 64;

#[repr(C)]
struct Watch {
    variables: *const u8,
    count: usize,
    width: usize,
    is_signed: bool,
    /// Null, or for each variable, whether it is left out.
    status: *const c_int,
    comparison: c_int,
    values: *const u8,
    has_value_each: bool,
    kind: c_int,
    /// For `some`.
    indices: *mut usize,
    /// Null, or the place for the value of a single 64-bit variable.
    found: *mut u64,
}

thread_local! {
    /// What the thread has last found, how many times in a row, and since when that has been a wait.
    static FINDING: Cell<(u64, u32, Option<Instant>)> = const { Cell::new((0, 0, None)) };
}

/// Notes that the program has found `value` at `address`, and gives way if it does that over and over.
#[inline]
pub fn on_finding(address: usize, value: u64) {
    let finding = value ^ (address as u64).rotate_left(32);
    let (last, times, mut since) = FINDING.get();
    if finding != last {
        return FINDING.set((finding, 1, None));
    } else if times.is_multiple_of(SAME_FINDINGS) {
        amcell::give_way(*since.get_or_insert_with(Instant::now));
    }
    FINDING.set((finding, times.wrapping_add(1), since));
}

impl Watch {
    fn load(&self, first: *const u8, index: usize) -> i128 {
        let mut word = 0_u64;
        let unused = 64 - 8 * self.width;
        // SAFETY: the variables have been checked, and the program vouches for the values.
        unsafe { copy(first.add(index * self.width), (&raw mut word).cast(), self.width) };
        let high = word << unused;
        if self.is_signed { (high as i64 >> unused).into() } else { (high >> unused).into() }
    }

    fn is_included(&self, index: &usize) -> bool {
        // SAFETY: the program vouches for it.
        self.status.is_null() || unsafe { *self.status.add(*index) } == 0
    }

    fn holds(&self, index: &usize) -> bool {
        let found = self.load(self.variables, *index);
        let order =
            found.cmp(&self.load(self.values, if self.has_value_each { *index } else { 0 }));
        // SAFETY: it is a variable of the caller's.
        unsafe { self.found.as_mut() }.into_iter().for_each(|it| *it = found as u64);
        // A comparison has a bit each for less, equal and greater.
        self.comparison >> (order as i8 + 1) & 1 == 1
    }

    /// The call's result, if it has one yet. Variables before `first` are known to have held.
    fn look(&self, first: &mut usize) -> Option<usize> {
        let holding = |index: &usize| self.is_included(index) && self.holds(index);
        match self.kind {
            ALL => {
                *first += (*first..self.count)
                    .take_while(|it| !self.is_included(it) || self.holds(it))
                    .count();
                (*first == self.count).then_some(1)
            }
            ANY => {
                // The standard wants each that holds to be returned in the end.
                let start = fastrand::usize(..self.count);
                (start..self.count).chain(0..start).find(holding)
            }
            _ => {
                let found = (0..self.count).filter(holding).enumerate();
                // SAFETY: the program gives room for all.
                let found = found
                    .map(|(place, index)| unsafe { self.indices.add(place).write(index) })
                    .count();
                (found > 0).then_some(found)
            }
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn amcell_shmem_watch(call: Call, watch: &Watch, is_blocking: bool) -> usize {
    let pe = Pe::get(call);
    let nothing = if watch.kind == ANY { usize::MAX } else { 0 };
    if !(1..=6).contains(&watch.comparison) {
        call.fail(format_args!("{} is none of the SHMEM_CMP constants", watch.comparison));
    } else if !(0..watch.count).any(|index| watch.is_included(&index)) {
        return if watch.kind == ALL { 1 } else { nothing };
    }
    pe.place(call, watch.variables, call.bytes(watch.count, watch.width), Use::Read);
    pe.messages.end_streak();
    let mut first = 0;
    let mut result = None;
    let mut look = || {
        result = watch.look(&mut first);
        result.is_some()
    };
    if is_blocking {
        pe.messages.link.wait_for_memory(call, look);
    } else if !look() {
        pe.messages.link.poll(call);
        // A loop can test several variables in turn, so all failed tests count as one finding.
        on_finding(0, 0);
    }
    result.unwrap_or(nothing)
}
