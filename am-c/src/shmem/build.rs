//! Telling whether two PEs run the same executable. If they do not, a variable's place at one of them can be
//! another variable's at the other.

use std::ffi::{c_int, c_void};
use std::hash::{DefaultHasher, Hasher};

/// The type of the ELF note that holds a build ID, and the name of its owner.
const NT_GNU_BUILD_ID: u32 = 3;
const GNU: &[u8] = b"GNU\0";

/// Where the executable is loaded, and its program headers.
pub fn program() -> (usize, &'static [libc::Elf64_Phdr]) {
    /// The first object is the program, and the rest are its libraries.
    unsafe extern "C" fn copy(
        object: *mut libc::dl_phdr_info,
        bytes: usize,
        to: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader gives a description of so many bytes, and `program` has room for one.
        unsafe {
            object.cast::<u8>().copy_to(to.cast(), bytes.min(size_of::<libc::dl_phdr_info>()))
        };
        1
    }
    // SAFETY: a description is plain data. The program stays loaded, with as many headers as it says.
    unsafe {
        let mut program: libc::dl_phdr_info = std::mem::zeroed();
        libc::dl_iterate_phdr(Some(copy), (&raw mut program).cast());
        (
            program.dlpi_addr as usize,
            std::slice::from_raw_parts(program.dlpi_phdr, program.dlpi_phnum.into()),
        )
    }
}

/// A hash of the executable's layout and its build ID. If it has no ID, its code and constants stand in.
pub fn identify() -> u64 {
    let (base, headers) = program();
    let mut hasher = DefaultHasher::new();
    // The segments that are readable and never change, each with its offset from the program's base.
    let mut constants = Vec::new();
    for header in headers.iter().filter(|header| header.p_type == libc::PT_LOAD) {
        let offset = header.p_vaddr as usize;
        hasher.write_usize(offset);
        hasher.write_usize(header.p_memsz as usize);
        if header.p_flags & (libc::PF_R | libc::PF_W) == libc::PF_R {
            let start = std::ptr::with_exposed_provenance(base + offset);
            // SAFETY: the loader has mapped it there for reading, and nothing writes to it.
            let bytes = unsafe { std::slice::from_raw_parts(start, header.p_filesz as usize) };
            constants.push((offset, bytes));
        }
    }
    let id = headers.iter().filter(|header| header.p_type == libc::PT_NOTE).find_map(|header| {
        let notes = constants.iter().find_map(|&(offset, bytes)| {
            let start = (header.p_vaddr as usize).checked_sub(offset)?;
            bytes.get(start..)?.get(..header.p_filesz as usize)
        });
        find_build_id(notes?, if header.p_align == 8 { 8 } else { 4 })
    });
    // The ID is preferred because it is short, and because a debugger's breakpoints change the code.
    match id {
        Some(id) => hasher.write(id),
        None => constants.iter().for_each(|(_, bytes)| hasher.write(bytes)),
    }
    hasher.finish()
}

/// Each note is three words, a name and a description, and the last two are padded. See elf(5).
fn find_build_id(mut notes: &[u8], alignment: usize) -> Option<&[u8]> {
    const HEAD_BYTES: usize = 12;
    loop {
        let [name_bytes, description_bytes, kind]: [u32; 3] =
            bytemuck::pod_read_unaligned(notes.get(..HEAD_BYTES)?);
        let name = notes[HEAD_BYTES..].get(..name_bytes as usize)?;
        let start = (HEAD_BYTES + name.len()).next_multiple_of(alignment);
        let description = notes.get(start..)?.get(..description_bytes as usize)?;
        if kind == NT_GNU_BUILD_ID && name == GNU {
            return Some(description);
        }
        notes = notes.get((start + description.len()).next_multiple_of(alignment)..)?;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_build_id_is_found_among_other_notes_unless_it_is_cut_short() {
        let gnu = u32::from_ne_bytes(GNU.try_into().unwrap());
        let words = [4, 5, 1, gnu, 0, 0, 4, 4, NT_GNU_BUILD_ID, gnu, 0x0707_0707];
        let notes: &[u8] = bytemuck::cast_slice(&words);
        assert_eq!(find_build_id(notes, 4), Some(&[7; 4][..]));
        assert!((0..notes.len()).all(|end| find_build_id(&notes[..end], 4).is_none()));
    }
}
