//! Compiled coroutines as tasks.
//!
//! A coroutine's token is its task too: one node, queued again each time the coroutine resumes. So a
//! thread that blocks on the token can run the coroutine, or what the coroutine is suspended on.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr};

use super::fiber::{Outcome, Paused};
use super::inline::{self, Tie};
use super::lineage::{self, Evidence};
use crate::Error;
use crate::task::node::{Body, Claim, Node, NodeOf};
use crate::task::successor::Successor;
use crate::task::{Spawner, Token, current};

type Resume = unsafe extern "C" fn(*mut c_void);

/// How many continuations of objects that are already resolved run one inside another, before the
/// next is queued so that the stack can unwind.
const MAX_NESTING: u32 = 32;

thread_local! {
    /// The task that this thread is running and its coroutine's handle, until it next suspends.
    static RUNNING: Cell<Option<(NonNull<Node>, *mut c_void)>> = const { Cell::new(None) };
    static NESTING: Cell<u32> = const { Cell::new(0) };
}

#[derive(Clone, Copy)]
pub(super) struct Call(Resume, *mut c_void);

// SAFETY: `Continuation::new` asks that the call be valid on any thread.
unsafe impl Send for Call {}

impl Call {
    #[inline]
    pub(super) fn make(self) {
        // SAFETY: `Continuation::new` asks that this be valid once, and each is made once.
        unsafe { self.0(self.1) }
    }

    /// Has `make` make the call as a whole task, which has no part in what was created before or
    /// after it.
    #[inline]
    fn make_as(self, task: Option<&Node>, make: impl FnOnce(Self)) {
        let outer = RUNNING.replace(task.map(|task| (task.into(), self.1)));
        // A call that is paused or finished here leaves the count of only a part of itself.
        let nesting = NESTING.get();
        make(self);
        NESTING.set(nesting);
        RUNNING.set(outer);
        lineage::forget();
    }
}

/// For after a call that may have changed threads. Inlined, it could use the first thread's address.
#[inline(never)]
fn restore_nesting(nesting: u32) {
    NESTING.set(nesting);
}

/// Makes the rest of a paused call a new task of the pool of `task`, to run once its wait is over.
#[cold]
fn finish_later(paused: Paused, task: &Node) {
    unsafe extern "C" fn finish(paused: *mut c_void) {
        // SAFETY: this is the box made below, and a call is made once.
        unsafe { Box::from_raw(paused.cast::<Paused>()) }.finish();
    }

    let awaited = paused.awaited().clone();
    let call = Call(finish, Box::into_raw(Box::new(paused)).cast());
    let [rest] = Coroutine::node();
    awaited.feed(Coroutine::load(rest, call, task.pool.load(Relaxed)));
}

/// Left to the pool, every further level of a recursion would take a thread, until none was left.
#[cold]
fn make_without_a_fiber(call: Call) {
    const MESSAGE: &str = "no more stacks can be mapped, so compiled tasks now share their waiter's: \
        one that blocks after resolving its token can deadlock; raise vm.max_map_count or ulimit -v";
    static WARNED: AtomicBool = AtomicBool::new(false);
    if !WARNED.swap(true, Relaxed) {
        current::with(|it| {
            it.and_then(Spawner::pool)
                .map(|pool| pool.warn(MESSAGE.into()))
        });
    }
    // This may be another task's fiber, whose exit is not this call's to take.
    let _tie = Tie::new();
    call.make();
}

/// The call to make when the node is next claimed. Queueing the node publishes it.
#[derive(Default)]
pub(super) struct Coroutine {
    resume: AtomicPtr<()>,
    handle: AtomicPtr<c_void>,
    successor: Successor,
}

impl Coroutine {
    #[inline]
    pub(super) fn node<const N: usize>() -> [NodeOf<Self>; N] {
        NodeOf::new(Self::default)
    }

    /// Readies `task`, which is neither queued nor waiting for an input, to make `call` on `pool`.
    #[inline]
    fn load(task: NodeOf<Self>, call: Call, pool: u64) -> Node {
        task.body().resume.store(call.0 as *mut (), Relaxed);
        task.body().handle.store(call.1, Relaxed);
        task.node().pool.store(pool, Relaxed);
        task.erase()
    }
}

impl Body for Coroutine {
    fn input_resolved(&self, this: &Node, _: Option<&Error>) -> bool {
        // A task that is nobody's token never resolves, so nothing else would release its source.
        this.clear_source();
        this.state.enqueue();
        true
    }

    fn successor(&self) -> Option<&Successor> {
        Some(&self.successor)
    }

    fn may_run_inline(&self, has_room: bool) -> bool {
        inline::prepare(has_room)
    }

    fn run(&self, claim: Claim<'_>) {
        self.successor.release();
        // SAFETY: a node is queued only after `load` has stored a `Resume` here.
        let resume = unsafe { std::mem::transmute::<*mut (), Resume>(self.resume.load(Relaxed)) };
        let (call, task) = (Call(resume, self.handle.load(Relaxed)), claim.node());
        call.make_as(Some(task), |call| match claim.awaited() {
            None => call.make(),
            Some(awaited) => match inline::run(call, awaited) {
                Outcome::Returned => {}
                Outcome::Paused(paused) => finish_later(paused, task),
                Outcome::NoFiber => make_without_a_fiber(call),
            },
        });
    }

    /// Only the coroutine can resolve its token and free its frame, so it runs even with no pool.
    fn reject(&self, claim: Claim<'_>, _: Error) {
        let _tie = Tie::new();
        self.run(claim);
    }
}

/// A call to `resume(handle)` that is to be made once, and where.
pub struct Continuation<'a> {
    call: Call,
    spawner: &'a Spawner,
}

impl<'a> Continuation<'a> {
    /// # Safety
    /// It must be valid to call `resume(handle)` once, at any time from now, on any thread. If the call
    /// waits for an [`Object`](super::Object) while a thread that waited for it could go on, as after
    /// resolving its token, it must be valid for that wait to return on another thread.
    #[inline]
    pub unsafe fn new(handle: *mut c_void, resume: Resume, spawner: &'a Spawner) -> Self {
        let call = Call(resume, handle);
        Self { call, spawner }
    }

    /// Queues the call.
    #[inline]
    pub fn start(self) {
        let Some(pool) = self.spawner.pool() else {
            return self.hand_to_executor(&Token::ready());
        };
        let task = lineage::task_for(Evidence::Launch, pool);
        let task = Coroutine::load(task, self.call, pool.id);
        task.state.enqueue();
        self.spawner.submit(task);
    }

    #[inline]
    pub(super) fn run_after(self, awaited: &Node) {
        let nesting = NESTING.get();
        if awaited.is_resolved() && nesting < MAX_NESTING {
            NESTING.set(nesting + 1);
            self.call.make();
            return restore_nesting(nesting);
        }
        let Some(pool) = self.spawner.pool() else {
            return self.hand_to_executor(&Token::over(awaited.clone()));
        };
        let task = self.own_task();
        let task = task.unwrap_or_else(|| lineage::task_for(Evidence::Suspension, pool));
        let task = Coroutine::load(task, self.call, pool.id);
        task.set_source(awaited.clone());
        awaited.feed(task);
    }

    /// The running task, if this is its own coroutine suspending. Taking it makes sure that two
    /// continuations never share a node.
    #[inline]
    fn own_task(&self) -> Option<NodeOf<Coroutine>> {
        let (task, _) = RUNNING.get().filter(|&(_, it)| ptr::eq(it, self.call.1))?;
        RUNNING.set(None);
        // SAFETY: `make_as` further up this stack borrows the node, whose body is a coroutine.
        Some(unsafe { NodeOf::assume(task.as_ref().clone()) })
    }

    #[cold]
    fn hand_to_executor(self, after: &Token) {
        lineage::forget();
        let call = self.call;
        self.spawner.spawn_after_any_outcome([after], move || {
            let _tie = Tie::new();
            call.make_as(None, Call::make);
            Ok(())
        });
    }
}
