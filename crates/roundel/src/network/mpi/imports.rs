//! Redirects the calls that loaded code makes through the dynamic linker's tables.

use std::ffi::{CStr, c_int, c_void};
use std::slice::from_raw_parts;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use libc::{Elf64_Rela, Elf64_Sym, dl_phdr_info};

/// The relocations that fill a slot with a function's address, on x86-64 and on AArch64.
const SLOTS: [u32; 4] = [6, 7, 1025, 1026];
/// The tags, in the dynamic section, of each table of relocations and of its size.
const TABLES: [(usize, usize); 2] = [(7, 8), (23, 2)];
const NAMES: usize = 5;
const SYMBOLS: usize = 6;

/// Takes the file that makes a call, the function's name and its address, which may be wrong if it
/// is in another file and has yet to be called. Gives the address of the function to call instead.
type Choice<'a> = &'a dyn Fn(&[u8], &[u8], usize) -> Option<usize>;

/// # Safety
/// Each function that is chosen must be able to stand for the other, on any thread and for ever.
pub(super) unsafe fn redirect(mut choose: Choice) {
    unsafe extern "C" fn visit(file: *mut dl_phdr_info, _: usize, choose: *mut c_void) -> c_int {
        // SAFETY: the file stays loaded during this call, and `choose` is the argument below.
        crate::error::contain(|| unsafe { redirect_in(&*file, *choose.cast::<Choice>()) });
        0
    }
    if cfg!(target_pointer_width = "64") {
        // SAFETY: `choose` outlives the call.
        unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut choose).cast()) };
    }
}

/// # Safety
/// As for [`redirect`], and `file` must be loaded.
unsafe fn redirect_in(file: &dl_phdr_info, choose: Choice) {
    let (base, page) = (file.dlpi_addr as usize, rustix::param::page_size());
    // SAFETY: the linker gives that many headers, and a path.
    let (headers, path) = unsafe {
        let headers = from_raw_parts(file.dlpi_phdr, file.dlpi_phnum.into());
        (headers, CStr::from_ptr(file.dlpi_name).to_bytes())
    };
    let segment = |kind| {
        let found = headers.iter().find(|it| it.p_type == kind);
        found.map(|it| (base + it.p_vaddr as usize, it.p_memsz as usize))
    };
    let Some((start, len)) = segment(libc::PT_DYNAMIC) else {
        return;
    };
    // SAFETY: that segment is loaded, and holds pairs of a tag and a value.
    let entries = unsafe { from_raw_parts(start as *const [usize; 2], len / 16) };
    let value = |tag| entries.iter().find(|it| it[0] == tag).map_or(0, |it| it[1]);
    // Some linkers have added the base, and some have not.
    let address = |tag| value(tag) + if value(tag) < base { base } else { 0 };
    let (sealed, len) = segment(libc::PT_GNU_RELRO).unwrap_or_default();
    let sealed = sealed / page..(sealed + len) / page;
    for (table, size) in TABLES.into_iter().filter(|it| value(it.0) != 0) {
        let count = value(size) / size_of::<Elf64_Rela>();
        // SAFETY: the section gives the table's place and size.
        let table = unsafe { from_raw_parts(address(table) as *const Elf64_Rela, count) };
        for entry in (table.iter()).filter(|it| SLOTS.contains(&(it.r_info as u32))) {
            // SAFETY: such an entry has a symbol with a name, and an aligned slot in the file's memory.
            let (symbol, name, slot) = unsafe {
                let symbol =
                    &*(address(SYMBOLS) as *const Elf64_Sym).add(entry.r_info as usize >> 32);
                let name = CStr::from_ptr((address(NAMES) + symbol.st_name as usize) as _);
                let slot = AtomicUsize::from_ptr((base + entry.r_offset as usize) as _);
                (symbol, name.to_bytes(), slot)
            };
            let target = match symbol.st_shndx {
                0 => slot.load(Relaxed),
                _ => base + symbol.st_value as usize,
            };
            let number = slot.as_ptr() as usize / page;
            let protect = |rights| {
                // SAFETY: the page stays readable, and ends as the linker left it.
                let change = || unsafe { libc::mprotect((number * page) as _, page, rights) };
                !sealed.contains(&number) || change() == 0
            };
            if let Some(other) = choose(path, name, target)
                && protect(libc::PROT_READ | libc::PROT_WRITE)
            {
                slot.store(other, Relaxed);
                protect(libc::PROT_READ);
            }
        }
    }
}
