//! Memory for nodes, recycled so that spawning does not go through the general allocator.
//!
//! Nodes are often made on one thread and freed on another, which allocators serve with a lock or an
//! atomic for each block. Here each thread keeps a stack of blocks for each size, and trades them
//! with a shared depot a batch at a time.

use std::alloc::{self, Layout};
use std::cell::RefCell;
use std::ptr::NonNull;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Sizes are rounded up to a multiple of this.
const STEP: usize = 64;
pub(super) const CLASSES: usize = 8;
const ALIGN: usize = 16;

/// Blocks traded at once. A thread keeps up to two batches of each size.
const BATCH: usize = 64;

/// The most that the depot keeps of each size: a burst of about ten thousand tasks.
const DEPOT_BYTES: usize = 2 << 20;

/// An unused allocation, which this owns.
pub(super) struct Block(NonNull<u8>);

// SAFETY: it is plain memory that nothing else points to.
unsafe impl Send for Block {}

struct Stacks([Vec<Block>; CLASSES]);

static DEPOT: [Mutex<Vec<Block>>; CLASSES] = [const { Mutex::new(Vec::new()) }; CLASSES];

thread_local! {
    static STACKS: RefCell<Stacks> = const { RefCell::new(Stacks([const { Vec::new() }; CLASSES])) };
}

#[inline]
fn class_of(layout: Layout) -> Option<usize> {
    let fits = layout.size() <= STEP * CLASSES && layout.align() <= ALIGN;
    // Loom, Miri and the sanitizers must see each node's real life.
    let watched = cfg!(any(roundel_loom, miri)) || crate::sanitize::NO_RECYCLING;
    (fits && !watched).then(|| (layout.size() - 1) / STEP)
}

#[inline]
fn layout_of(class: usize) -> Layout {
    Layout::from_size_align((class + 1) * STEP, ALIGN).expect("a small size")
}

pub(super) fn depot(class: usize) -> MutexGuard<'static, Vec<Block>> {
    super::fork::guard_shared_tables();
    DEPOT[class].lock().unwrap_or_else(PoisonError::into_inner)
}

/// Uninitialised memory for a `T`, which must not be zero-sized.
#[inline]
pub(super) fn allocate<T>() -> NonNull<T> {
    const { assert!(size_of::<T>() > 0) };
    let class = class_of(Layout::new::<T>());
    if let Some(Block(block)) = class.and_then(take) {
        return block.cast();
    }
    let layout = class.map_or(Layout::new::<T>(), layout_of);
    // SAFETY: the size is not zero.
    let fresh = NonNull::new(unsafe { alloc::alloc(layout) });
    fresh
        .unwrap_or_else(|| alloc::handle_alloc_error(layout))
        .cast()
}

/// # Safety
/// `memory` came from [`allocate`] for a `T`, and is not used again.
#[inline]
pub(super) unsafe fn free<T>(memory: NonNull<T>) {
    match class_of(Layout::new::<T>()) {
        Some(class) => put(class, memory.cast()),
        // SAFETY: without a class it was allocated with this layout.
        None => unsafe { alloc::dealloc(memory.as_ptr().cast(), Layout::new::<T>()) },
    }
}

#[inline(always)]
fn take(class: usize) -> Option<Block> {
    let pop = |stacks: &RefCell<Stacks>| {
        let stack = &mut stacks.borrow_mut().0[class];
        stack.pop().or_else(|| refill(class, stack))
    };
    STACKS.try_with(pop).ok()?
}

#[cold]
fn refill(class: usize, stack: &mut Vec<Block>) -> Option<Block> {
    let mut depot = depot(class);
    let keep = depot.len().saturating_sub(BATCH);
    stack.extend(depot.drain(keep..));
    stack.pop()
}

#[inline(always)]
fn put(class: usize, block: NonNull<u8>) {
    let push = |stacks: &RefCell<Stacks>| {
        let stack = &mut stacks.borrow_mut().0[class];
        if stack.len() == 2 * BATCH {
            deposit(class, stack.drain(..BATCH));
        }
        stack.push(Block(block));
    };
    if STACKS.try_with(push).is_err() {
        deposit(class, [Block(block)].into_iter());
    }
}

#[cold]
fn deposit(class: usize, mut blocks: impl Iterator<Item = Block>) {
    let layout = layout_of(class);
    let mut depot = depot(class);
    let room = DEPOT_BYTES / layout.size() - depot.len();
    depot.extend(blocks.by_ref().take(room));
    drop(depot);
    for Block(block) in blocks {
        // SAFETY: every block of a class was allocated with its layout.
        unsafe { alloc::dealloc(block.as_ptr(), layout) }
    }
}

impl Drop for Stacks {
    fn drop(&mut self) {
        for (class, stack) in self.0.iter_mut().enumerate() {
            deposit(class, stack.drain(..));
        }
    }
}

#[cfg(all(test, not(any(roundel_loom, roundel_asan, roundel_tsan))))]
mod tests {
    use super::*;

    #[test]
    fn idle_memory_stays_bounded_after_a_burst() {
        type Largest = [u8; STEP * CLASSES];
        let limit = DEPOT_BYTES / size_of::<Largest>();
        let blocks: Vec<_> = (0..2 * limit).map(|_| allocate::<Largest>()).collect();
        // SAFETY: each was just allocated, and is freed once.
        blocks.into_iter().for_each(|block| unsafe { free(block) });
        assert!((limit / 2..=limit).contains(&depot(CLASSES - 1).len()));
        assert!(STACKS.with_borrow(|stacks| stacks.0[CLASSES - 1].len()) <= 2 * BATCH);
    }
}
