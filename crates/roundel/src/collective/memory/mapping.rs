//! Parts of a shared file, in this process's address space.

use std::os::fd::AsFd;

use rustix::mm::{self, MapFlags, ProtFlags};

use super::corrupt;
use super::operands::Span;
use crate::Result;
use crate::collective::join::file::{File, cannot};

const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// It is aligned to a page.
pub(super) struct Mapping(Span);

impl Mapping {
    /// Maps `len` bytes at `offset`, which may be any number that another process gave.
    pub(super) fn new(file: &File, offset: u64, len: usize) -> Result<Self> {
        if offset.saturating_add(len as u64) > file.len()? {
            return Err(corrupt(format_args!("an offset past its end, {offset}")));
        }
        Self::anywhere_in(file, offset, len)
    }

    /// Touching a page that lies past the file's end raises a signal.
    pub(super) fn anywhere_in(file: impl AsFd, offset: u64, len: usize) -> Result<Self> {
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let start = unsafe {
            mm::mmap(
                std::ptr::null_mut(),
                len,
                ACCESS,
                MapFlags::SHARED,
                file,
                offset,
            )
        };
        let start = start.map_err(cannot("map shared memory"))?.cast();
        Ok(Self(Span { start, len }))
    }

    #[inline]
    pub(super) fn span(&self) -> Span {
        self.0
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the whole of a mapping, and whoever uses its span keeps it alive.
        let _ = unsafe { mm::munmap(self.0.start.cast(), self.0.len) };
    }
}

/// Gives this process its own copy of `pages`, in place, which other processes cannot write. Its own
/// threads may go on using them meanwhile, and lose nothing.
///
/// # Safety
/// `pages` are whole pages of a live [`Mapping`] of `file`, that start at `offset` in it.
pub(super) unsafe fn unshare(file: &File, pages: Span, offset: u64) {
    // Populating a private, writable mapping copies every page.
    let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::POPULATE;
    // SAFETY: the same bytes replace those that were there. If the kernel refuses, for want of
    // memory, they stay shared, and there is nothing else to try.
    let _ = unsafe { mm::mmap(pages.start.cast(), pages.len, ACCESS, flags, file, offset) };
}
