//! Redirects the calls that loaded code makes through the dynamic linker's tables.

use std::ffi::{CStr, c_int, c_void};
use std::ops::Range;
use std::slice::from_raw_parts;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use libc::{Elf64_Rela, Elf64_Sym, PROT_EXEC, PROT_READ, PROT_WRITE, dl_phdr_info};

/// The relocations that fill a slot with a function's address, on x86-64 and on AArch64.
const SLOTS: [u32; 4] = [6, 7, 1025, 1026];
/// The tags, in the dynamic section, of each table of relocations and of its size.
const TABLES: [(usize, usize); 2] = [(7, 8), (23, 2)];
const NAMES: usize = 5;
const SYMBOLS: usize = 6;
const HASHES: usize = 0x6fff_fef5;

/// Takes the file that makes a call and the function's name, or else two empty texts, and the
/// function's address if that is known yet. Gives the address of the function to call instead.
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
    let store = |word: &AtomicUsize, value| {
        let at = word.as_ptr() as usize;
        let has = |flag| {
            let mut those = headers.iter().filter(|it| it.p_flags & flag != 0);
            those.any(|it| at.wrapping_sub(base + it.p_vaddr as usize) < it.p_memsz as usize)
        };
        let rights = PROT_READ | (PROT_EXEC * c_int::from(has(libc::PF_X)));
        let (is_open, start) = (
            has(libc::PF_W) && !sealed.contains(&(at / page)),
            at / page * page,
        );
        // SAFETY: the page loses no right, and ends as the linker left it.
        let protect = |rights| is_open || unsafe { libc::mprotect(start as _, page, rights) } == 0;
        if protect(rights | PROT_WRITE) {
            word.store(value, Relaxed);
            protect(rights);
        }
    };
    let symbols = address(SYMBOLS) as *mut Elf64_Sym;
    for (table, size) in TABLES.into_iter().filter(|it| value(it.0) != 0) {
        let count = value(size) / size_of::<Elf64_Rela>();
        // SAFETY: the section gives the table's place and size.
        let table = unsafe { from_raw_parts(address(table) as *const Elf64_Rela, count) };
        for entry in (table.iter()).filter(|it| SLOTS.contains(&(it.r_info as u32))) {
            // SAFETY: such an entry has a symbol with a name, and an aligned slot in the file's memory.
            let (name, slot) = unsafe {
                let name = (*symbols.add((entry.r_info >> 32) as usize)).st_name as usize;
                let slot = AtomicUsize::from_ptr((base + entry.r_offset as usize) as _);
                (CStr::from_ptr((address(NAMES) + name) as _), slot)
            };
            choose(path, name.to_bytes(), slot.load(Relaxed)).inspect(|&other| store(slot, other));
        }
    }
    if value(HASHES) == 0 {
        return;
    }
    // A slot that is not bound yet, a file that is loaded later and `dlsym` all read the symbol.
    // SAFETY: the section gives the table's place.
    for index in unsafe { exported(address(HASHES) as _) } {
        // SAFETY: the hash table lists only symbols that exist.
        let offset =
            unsafe { AtomicUsize::from_ptr((&raw mut (*symbols.add(index)).st_value).cast()) };
        choose(b"", b"", base.wrapping_add(offset.load(Relaxed)))
            .inspect(|other| store(offset, other.wrapping_sub(base)));
    }
}

/// The numbers of the symbols that a file exports.
///
/// # Safety
/// `table` must be its GNU hash table: four counts, a filter, buckets, and chains that end in an odd word.
unsafe fn exported(table: *const u32) -> Range<usize> {
    // SAFETY: every read is within that layout.
    unsafe {
        let [buckets, first, filter] = [0, 1, 2].map(|index| *table.add(index) as usize);
        let buckets = from_raw_parts(table.add(4 + 2 * filter), buckets);
        let last_chain = buckets.iter().max().map_or(0, |&it| it as usize);
        let is_last = |&index: &usize| {
            index < first || *buckets.as_ptr_range().end.add(index - first) & 1 != 0
        };
        first..(last_chain..).find(is_last).map_or(0, |last| last + 1)
    }
}
