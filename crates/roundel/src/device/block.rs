//! Blocks of host memory, straight from the system or the CUDA driver.

use std::alloc::{self, Layout};
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use super::allocator::Pooled;
use super::cuda::Context;
use crate::error::{Error, ErrorKind, Result};

/// The alignment of every block: a cache line, and the widest vector register.
pub(crate) const ALIGNMENT: usize = 64;

/// A uniquely owned run of bytes, aligned to [`ALIGNMENT`].
///
/// It starts zeroed, so its bytes are initialised however often it is reused.
pub(crate) struct Block {
    start: NonNull<u8>,
    capacity: usize,
    pinned_by: Option<Arc<Context>>,
}

// SAFETY: a block owns its bytes, as a `Box<[u8]>` does.
unsafe impl Send for Block {}
// SAFETY: a shared block gives only shared access to its bytes.
unsafe impl Sync for Block {}

impl Block {
    /// A block of no bytes, which needs no allocation.
    pub(crate) const EMPTY: Self = Self {
        start: NonNull::without_provenance(std::num::NonZero::new(ALIGNMENT).unwrap()),
        capacity: 0,
        pinned_by: None,
    };

    /// The capacity of a new block for `bytes`. There are four sizes to each doubling, so that
    /// requests of nearly the same size can reuse each other's blocks and waste at most a fifth.
    pub(crate) fn capacity_for(bytes: usize) -> usize {
        let step = ((1 << bytes.max(1).ilog2()) / 4).max(ALIGNMENT);
        bytes.checked_next_multiple_of(step).unwrap_or(usize::MAX)
    }

    /// A zeroed block of at least `bytes`.
    pub(crate) fn new(bytes: usize) -> Result<Self> {
        let capacity = Self::capacity_for(bytes);
        if capacity == 0 {
            return Ok(Self::EMPTY);
        }
        let layout = Layout::from_size_align(capacity, ALIGNMENT).ok();
        let start = layout.and_then(|layout| match capacity {
            #[cfg(target_os = "linux")]
            huge::PAGE.. => huge::map(capacity),
            // SAFETY: the layout's size is not zero.
            _ => NonNull::new(unsafe { alloc::alloc_zeroed(layout) }),
        });
        let start = start.ok_or_else(|| {
            let message = format!("the system could not provide {bytes} bytes");
            Error::new(ErrorKind::OutOfMemory, message)
        })?;
        Ok(Self {
            start,
            capacity,
            pinned_by: None,
        })
    }

    /// As [`Self::new`], in page-locked memory.
    pub(super) fn pinned(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        match Self::capacity_for(bytes) {
            0 => Ok(Self::EMPTY),
            capacity => Ok(Self {
                start: context.allocate_pinned(capacity)?,
                capacity,
                pinned_by: Some(context.clone()),
            }),
        }
    }

    pub(crate) fn is_pinned(&self) -> bool {
        self.pinned_by.is_some()
    }

    #[inline]
    pub(crate) fn capacity(&self) -> usize {
        self.capacity
    }

    /// Tells a sanitizer that it has gone into a pool, or come out.
    #[inline(always)]
    pub(crate) fn set_idle(&self, idle: bool) {
        crate::sanitize::set_idle(self, idle);
    }
}

impl Pooled for Block {
    fn capacity_for(bytes: usize) -> usize {
        Self::capacity_for(bytes)
    }

    fn capacity(&self) -> usize {
        self.capacity
    }

    fn set_idle(&self, idle: bool) {
        self.set_idle(idle);
    }
}

impl Deref for Block {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the block owns `capacity` initialised bytes at `start`.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.capacity) }
    }
}

impl DerefMut for Block {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and the block is borrowed uniquely.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.capacity) }
    }
}

impl Default for Block {
    fn default() -> Self {
        Self::EMPTY
    }
}

impl Drop for Block {
    #[inline]
    fn drop(&mut self) {
        self.set_idle(false);
        if let Some(context) = &self.pinned_by {
            // SAFETY: the context allocated it, and a copy on a stream keeps the block that it uses.
            return unsafe { context.free_pinned(self.start) };
        }
        match self.capacity {
            0 => {}
            // SAFETY: `new` mapped blocks of this size, and nothing borrows this one any more.
            #[cfg(target_os = "linux")]
            huge::PAGE.. => unsafe { huge::unmap(self.start.as_ptr(), self.capacity) },
            // SAFETY: `new` checked this layout and allocated the block with it.
            capacity => unsafe {
                let layout = Layout::from_size_align_unchecked(capacity, ALIGNMENT);
                alloc::dealloc(self.start.as_ptr(), layout);
            },
        }
    }
}

impl fmt::Debug for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Block({} bytes at {:p})", self.capacity, self.start)
    }
}

/// Large blocks are mapped on a huge-page boundary, as the kernel backs only aligned ranges with
/// huge pages. These take one page fault and one TLB entry where small pages take 512.
#[cfg(target_os = "linux")]
mod huge {
    use std::ptr::{NonNull, null_mut};

    use rustix::mm::{self, Advice, MapFlags, ProtFlags};

    pub(super) const PAGE: usize = 2 << 20;

    /// Maps `len` zeroed bytes. `len` is a whole number of small pages and at most `isize::MAX`.
    pub(super) fn map(len: usize) -> Option<NonNull<u8>> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: with no address given, the kernel picks a range that nothing else uses.
        let mapped =
            unsafe { mm::mmap_anonymous(null_mut(), len + PAGE, access, MapFlags::PRIVATE) };
        let base = mapped.ok()?.cast::<u8>();
        let head = base.addr().next_multiple_of(PAGE) - base.addr();
        let start = base.wrapping_add(head);
        // SAFETY: the two trimmed ends and the advised middle all lie in the mapping just made.
        unsafe {
            unmap(base, head);
            unmap(start.add(len), PAGE - head);
            // A kernel without transparent huge pages refuses, and small pages serve as well.
            let _ = mm::madvise(start.cast(), len, Advice::LinuxHugepage);
        }
        NonNull::new(start)
    }

    /// # Safety
    ///
    /// The range was mapped by [`map`], and is never used again.
    pub(super) unsafe fn unmap(start: *mut u8, len: usize) {
        if len > 0 {
            // SAFETY: the caller's promise. A failure leaves the range mapped, which is only a leak.
            let _ = unsafe { mm::munmap(start.cast(), len) };
        }
    }
}

#[cfg(all(test, not(roundel_loom)))]
mod tests {
    use super::*;

    #[test]
    fn capacities_cover_the_request_and_waste_at_most_a_fifth() {
        for bytes in (0..40).flat_map(|shift| [1usize << shift, (1 << shift) + 1, 7 << shift]) {
            let capacity = Block::capacity_for(bytes);
            assert!(capacity >= bytes && capacity - bytes < (capacity / 5).max(ALIGNMENT));
            assert_eq!(Block::capacity_for(capacity), capacity);
        }
    }

    #[test]
    fn blocks_of_every_kind_are_aligned_zeroed_and_writable() {
        for bytes in [0, 1, 4097, 2 << 20, (2 << 20) + 1] {
            let mut block = Block::new(bytes).unwrap();
            assert_eq!(block.as_ptr().addr() % ALIGNMENT, 0);
            assert!(*block == *vec![0; block.capacity()]);
            block.fill(1);
        }
    }

    #[test]
    fn an_impossible_size_is_an_error() {
        for bytes in [1 << (usize::BITS - 2), usize::MAX] {
            assert_eq!(
                Block::new(bytes).unwrap_err().kind(),
                ErrorKind::OutOfMemory
            );
        }
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn large_blocks_ask_for_huge_pages() {
        let block = Block::new(4 << 20).unwrap();
        let start = block.as_ptr().addr();
        assert_eq!(start % huge::PAGE, 0);
        if cfg!(target_arch = "x86_64")
            && std::fs::exists("/sys/kernel/mm/transparent_hugepage").unwrap()
        {
            let holds_block = |line: &str| {
                let (from, to) = line.split(' ').next()?.split_once('-')?;
                let address = |hex| usize::from_str_radix(hex, 16).ok();
                Some((address(from)?..address(to)?).contains(&start))
            };
            let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
            let mut entry = maps
                .lines()
                .skip_while(|line| holds_block(line) != Some(true));
            let flags = entry.find(|line| line.starts_with("VmFlags:")).unwrap();
            assert!(flags.contains(" hg"), "{flags}");
        }
    }
}
