//! Stacks on which a call can be paused, and then finished by another thread.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult, Yielder};

use super::coroutine::Call;
use crate::sanitize::FiberRecord;
use crate::task::node::Node;
use crate::task::pool::WORKER_STACK;

/// How many fibers a thread keeps for reuse. Making and freeing one takes three system calls.
const MAX_IDLE: usize = 64;

/// Linux's default limit on the memory mappings of a process.
const USUAL_MAPPINGS: usize = 65_530;

/// How many fibers exist.
static COUNT: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    #[expect(clippy::vec_box, reason = "each task takes one out and puts it back")]
    static IDLE: RefCell<Vec<Box<Fiber>>> = const { RefCell::new(Vec::new()) };
}

/// A fiber is two mappings, its stack and its guard. A quarter of the limit is left to the program.
fn max_count() -> usize {
    // Not a `OnceLock`, which a fork during the read would leave locked in the child.
    static MAX: AtomicUsize = AtomicUsize::new(0);
    if MAX.load(Relaxed) == 0 {
        let text = std::fs::read_to_string("/proc/sys/vm/max_map_count").unwrap_or_default();
        let mappings = text.trim().parse().unwrap_or(USUAL_MAPPINGS);
        MAX.store(mappings / 8 * 3, Relaxed);
    }
    MAX.load(Relaxed)
}

/// Why a fiber has switched back.
enum Stop {
    /// It has no call. Given none, it ends.
    Idle(Exit),
    /// Its call cannot go on until this has resolved.
    Waiting(Node),
}

/// The way back from a fiber to the thread that is running it.
#[derive(Clone, Copy)]
pub(super) struct Exit(NonNull<Yielder<Option<Call>, Stop>>);

impl Exit {
    /// Returns once `awaited` has resolved, perhaps on another thread.
    ///
    /// # Safety
    /// This is called on the exit's own fiber, and all that is on that stack may change threads.
    pub(super) unsafe fn pause(self, awaited: Node) {
        // SAFETY: the yielder lives at the base of the stack that this is running on.
        unsafe { self.0.as_ref() }.suspend(Stop::Waiting(awaited));
    }
}

/// An idle fiber, except inside a [`Paused`].
pub(super) struct Fiber {
    coroutine: Coroutine<Option<Call>, Stop, ()>,
    record: FiberRecord,
    exit: Exit,
}

impl Fiber {
    /// Makes sure that [`Self::take`] has a fiber to give, and says whether it has.
    #[inline]
    pub(super) fn reserve() -> bool {
        let reserve = |idle: &RefCell<Vec<_>>| {
            let at_hand = !idle.borrow().is_empty();
            at_hand || Self::new().map(|new| idle.borrow_mut().push(new)).is_some()
        };
        IDLE.try_with(reserve) == Ok(true)
    }

    #[inline]
    pub(super) fn take() -> Option<Box<Self>> {
        IDLE.try_with(|idle| idle.borrow_mut().pop()).ok()?
    }

    #[cold]
    fn new() -> Option<Box<Self>> {
        if COUNT.load(Relaxed) >= max_count() {
            return None;
        }
        // This loop moves between threads, so it must use none of their locals.
        let serve = |yielder: &Yielder<Option<Call>, Stop>, _| {
            while let Some(call) = yielder.suspend(Stop::Idle(Exit(yielder.into()))) {
                call.make();
            }
        };
        let mut coroutine = Coroutine::with_stack(DefaultStack::new(WORKER_STACK).ok()?, serve);
        let mut record = FiberRecord::new();
        let CoroutineResult::Yield(Stop::Idle(exit)) = record.enter(|| coroutine.resume(None))
        else {
            return None;
        };
        COUNT.fetch_add(1, Relaxed);
        Some(Box::new(Self {
            coroutine,
            record,
            exit,
        }))
    }

    #[inline]
    pub(super) fn exit(&self) -> Exit {
        self.exit
    }

    /// Makes `call` on this fiber, until it returns or pauses.
    #[inline]
    pub(super) fn run(mut self: Box<Self>, call: Call) -> Option<Paused> {
        if let Some(Stop::Waiting(awaited)) = self.switch(Some(call)) {
            let fiber = ManuallyDrop::new(self);
            return Some(Paused { fiber, awaited });
        }
        self.put_back();
        None
    }

    #[inline(always)]
    fn switch(&mut self, call: Option<Call>) -> Option<Stop> {
        self.record.enter(|| self.coroutine.resume(call)).as_yield()
    }

    #[inline]
    fn put_back(self: Box<Self>) {
        let _ = IDLE.try_with(|idle| {
            let mut idle = idle.borrow_mut();
            if idle.len() < MAX_IDLE {
                idle.push(self);
            }
        });
    }
}

impl Drop for Fiber {
    fn drop(&mut self) {
        self.switch(None);
        COUNT.fetch_sub(1, Relaxed);
    }
}

/// A call that stopped in [`Exit::pause`]. Compiled code cannot be unwound, so dropping this leaks it.
pub(super) struct Paused {
    fiber: ManuallyDrop<Box<Fiber>>,
    awaited: Node,
}

impl Paused {
    pub(super) fn awaited(&self) -> &Node {
        &self.awaited
    }

    /// Runs the rest of the call, which is given no exit and so cannot pause again.
    pub(super) fn finish(self) {
        let mut fiber = ManuallyDrop::into_inner(self.fiber);
        fiber.switch(None);
        fiber.put_back();
    }
}
