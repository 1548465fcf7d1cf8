//! A steady stream allocates no item memory, as seen by the global allocator.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use crate::{bytes, infeed, pop, shape};

thread_local! {
    /// How many allocations this thread has made.
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
    /// How many of them were of [`ITEM`] bytes or more.
    static LARGE: Cell<usize> = const { Cell::new(0) };
}

const ITEM: usize = 10_000;

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every request is passed on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        LARGE.set(LARGE.get() + usize::from(layout.size() >= ITEM));
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[test]
fn a_steady_stream_stops_allocating_item_memory() {
    for item in [bytes(ITEM), shape("(u8[10000], f32[9000])")] {
        let feed = infeed(4 * item.stored_bytes());
        let large_allocations = |bursts| {
            let before = LARGE.get();
            for _ in 0..bursts {
                (0..4).for_each(|_| feed.reserve(&item).unwrap().push().unwrap());
                drop([(); 4].map(|()| pop(&feed)));
            }
            LARGE.get() - before
        };
        assert_eq!(large_allocations(1), 4 * item.leaves().len());
        assert_eq!(large_allocations(100), 0);
    }
}

#[test]
fn a_sender_of_arrays_stops_allocating_altogether() {
    const COUNT: usize = 250;
    const BURSTS: usize = 40;
    let (feed, item) = (infeed(64), bytes(64));
    std::thread::scope(|scope| {
        scope.spawn(|| (0..(1 + BURSTS) * COUNT).for_each(|_| drop(pop(&feed))));
        let send = || {
            let before = ALLOCATIONS.get();
            (0..COUNT).for_each(|_| feed.push_slice(&item, &[1_u8; 64]).unwrap());
            ALLOCATIONS.get() - before
        };
        assert!(send() > 0);
        // A sender's first wait allocates its place in the line, and a long wait its record.
        assert_eq!((0..BURSTS).map(|_| send()).min(), Some(0));
    });
}
