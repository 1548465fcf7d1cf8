//! Stacks on which a call can be paused, and then finished by another thread.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult, Yielder};

use super::coroutine::Call;
use super::limit;
use crate::sanitize::FiberRecord;
use crate::task::node::Node;
use crate::task::pool::WORKER_STACK;

/// How many fibers a thread keeps for reuse. Making and freeing one takes three system calls.
const MAX_IDLE: usize = 64;

/// How many fibers exist.
static COUNT: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static IDLE: Idle = const { Idle(RefCell::new(Vec::new())) };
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

/// Says whether this thread has a fiber for [`run`], after making one if need be.
#[inline]
pub(super) fn reserve() -> bool {
    IDLE.try_with(Idle::stock) == Ok(true)
}

pub(super) enum Outcome {
    Returned,
    Paused(Paused),
    /// The call has not been made.
    NoFiber,
}

/// Makes `call` on the reserved fiber, until it returns or pauses. First, `enter` is given its exit.
#[inline]
pub(super) fn run(call: Call, enter: impl FnOnce(Exit)) -> Outcome {
    let run = |idle: &Idle| {
        let Some(mut fiber) = idle.take() else {
            return Outcome::NoFiber;
        };
        // Making the next one later, with a task queued, would leave thieves the time to take it.
        idle.stock();
        enter(fiber.exit);
        if let Some(Stop::Waiting(awaited)) = fiber.switch(Some(call)) {
            let fiber = ManuallyDrop::new(fiber);
            return Outcome::Paused(Paused { fiber, awaited });
        }
        idle.put(fiber);
        Outcome::Returned
    };
    IDLE.try_with(run).unwrap_or(Outcome::NoFiber)
}

/// A thread's fibers that have no call.
#[expect(clippy::vec_box, reason = "each task takes one out and puts it back")]
struct Idle(RefCell<Vec<Box<Fiber>>>);

impl Idle {
    /// Makes a fiber if there is none, and says whether there is one now.
    #[inline]
    fn stock(&self) -> bool {
        let in_stock = !self.0.borrow().is_empty();
        in_stock || Fiber::new().map(|fiber| self.put(fiber)).is_some()
    }

    #[inline]
    fn take(&self) -> Option<Box<Fiber>> {
        self.0.borrow_mut().pop()
    }

    #[inline]
    fn put(&self, fiber: Box<Fiber>) {
        let mut fibers = self.0.borrow_mut();
        if fibers.len() < MAX_IDLE {
            fibers.push(fiber);
        }
    }
}

struct Fiber {
    coroutine: Coroutine<Option<Call>, Stop, ()>,
    record: FiberRecord,
    exit: Exit,
}

impl Fiber {
    #[cold]
    fn new() -> Option<Box<Self>> {
        if COUNT.load(Relaxed) >= limit::max_fibers() {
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

    #[inline(always)]
    fn switch(&mut self, call: Option<Call>) -> Option<Stop> {
        self.record.enter(|| self.coroutine.resume(call)).as_yield()
    }
}

/// Only an idle fiber is dropped.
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
        let _ = IDLE.try_with(|idle| idle.put(fiber));
    }
}
