//! Address vectors, which give names their numbers.

use std::collections::BTreeSet;
use std::ffi::c_char;
use std::sync::{Arc, Mutex};

use super::abi::{Handle, Result, complain, guard};
use super::name::{Id, Name};
use crate::lock::lock;

#[derive(Default)]
pub struct Vector(Mutex<Table>);

#[derive(Default)]
struct Table {
    entries: Vec<Option<(Id, Name)>>,
    /// The numbers that have been removed. The lowest is used first.
    free: BTreeSet<usize>,
}

impl Vector {
    #[inline]
    pub fn get(&self, address: u64) -> Result<(Id, Name)> {
        lock(&self.0).entries.get(address as usize).copied().flatten().ok_or(libc::EINVAL)
    }
}

#[unsafe(no_mangle)]
extern "C" fn amcell_fabric_open_vector() -> Handle<Vector> {
    Box::default()
}

#[unsafe(no_mangle)]
extern "C" fn amcell_fabric_close_vector(_: Handle<Vector>) {}

#[unsafe(no_mangle)]
extern "C" fn amcell_fabric_insert(vector: &Arc<Vector>, name: &Name) -> isize {
    guard(|| {
        if !name.is_valid() {
            complain("an address is no endpoint's name, or comes from another release of amcell");
            return Err(libc::EINVAL);
        }
        let Table { entries, free } = &mut *lock(&vector.0);
        let address = free.pop_first().unwrap_or(entries.len());
        entries.resize(entries.len().max(address + 1), None);
        entries[address] = Some((name.id(), *name));
        Ok(address)
    })
}

#[unsafe(no_mangle)]
extern "C" fn amcell_fabric_remove(vector: &Arc<Vector>, address: u64) -> isize {
    guard(|| {
        let Table { entries, free } = &mut *lock(&vector.0);
        entries.get_mut(address as usize).and_then(Option::take).ok_or(libc::EINVAL)?;
        free.insert(address as usize);
        Ok(0)
    })
}

#[unsafe(no_mangle)]
extern "C" fn amcell_fabric_look_up(vector: &Arc<Vector>, address: u64, name: &mut Name) -> isize {
    guard(|| {
        (_, *name) = vector.get(address)?;
        Ok(0)
    })
}

/// Writes as much of the text as fits, and returns the room that all of it needs.
#[unsafe(no_mangle)]
extern "C" fn amcell_fabric_show(name: &Name, text: *mut c_char, room: usize) -> isize {
    guard(|| {
        let shown = format!("{name}\0");
        // SAFETY: the caller has so much room, and `shown` ends in a zero.
        unsafe { libc::snprintf(text, room, c"%s".as_ptr(), shown.as_ptr()) };
        Ok(shown.len())
    })
}
