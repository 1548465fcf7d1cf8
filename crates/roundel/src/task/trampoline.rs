//! Runs waiters in a loop, never one inside another, so that a long chain needs no deep stack.
//!
//! The first resolution on a thread runs its waiters itself. Resolutions made by those waiters only
//! queue theirs, and the same loop picks them up.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::sync::mpsc;

use super::spawner::Spawner;
use super::waiters::Waiter;
use crate::Error;
use crate::wait::sync::per_thread;

/// Waiters still to run, each with the error of the node that released it.
type Queue = VecDeque<(Waiter, Option<Error>)>;

struct Trampoline {
    running: Cell<bool>,
    /// Empty and unallocated outside the loop. Having no destructor keeps it usable while the
    /// thread's other locals, which may hold resolvers, are destroyed.
    queue: RefCell<ManuallyDrop<Queue>>,
}

per_thread! {
    static TRAMPOLINE: Trampoline = Trampoline {
        running: Cell::new(false),
        queue: RefCell::new(ManuallyDrop::new(VecDeque::new())),
    };
}

impl Trampoline {
    fn next(&self) -> Option<(Waiter, Option<Error>)> {
        self.queue.borrow_mut().pop_front()
    }

    fn take_queue(&self) -> Queue {
        std::mem::take(&mut **self.queue.borrow_mut())
    }

    #[inline]
    fn drain(&self) {
        if self.queue.borrow().capacity() == 0 {
            return;
        }
        while let Some((waiter, error)) = self.next() {
            waiter.run(error.as_ref());
        }
        drop(self.take_queue());
    }

    fn run_queue(&self, queue: Queue) {
        let was_running = self.running.replace(true);
        **self.queue.borrow_mut() = queue;
        self.drain();
        self.running.set(was_running);
    }
}

/// Runs a resolved node's waiters in order: now, or after the waiter that this thread is in.
#[inline(always)]
pub(super) fn run(error: Option<&Error>, first: Waiter, later: Vec<Waiter>) {
    if TRAMPOLINE.with(|trampoline| trampoline.running.replace(true)) {
        return defer(error, Some(first), later);
    }
    // The rest are queued before the first runs, so that they can be rescued if it blocks.
    if !later.is_empty() {
        defer(error, None, later);
    }
    first.run(error);
    TRAMPOLINE.with(|trampoline| {
        trampoline.drain();
        trampoline.running.set(false);
    });
}

/// Runs `resolve`, which resolves several cells, and only then the waiters that it released, so that
/// a waiter of one may block on another. A panic in `resolve` goes no further.
pub(crate) fn together(resolve: impl FnOnce()) {
    TRAMPOLINE.with(|trampoline| {
        let outermost = !trampoline.running.replace(true);
        crate::error::contain(resolve);
        if outermost {
            trampoline.drain();
            trampoline.running.set(false);
        }
    });
}

/// Whether this thread is inside a waiter.
#[cfg(not(roundel_loom))]
#[inline]
pub(super) fn is_running() -> bool {
    TRAMPOLINE.with(|trampoline| trampoline.running.get())
}

fn defer(error: Option<&Error>, first: Option<Waiter>, later: Vec<Waiter>) {
    super::block::install_hook();
    let waiters = first
        .into_iter()
        .chain(later)
        .map(|waiter| (waiter, error.cloned()));
    TRAMPOLINE.with(|trampoline| trampoline.queue.borrow_mut().extend(waiters));
}

/// Runs `long`, which may block, as if this thread were not inside a waiter.
///
/// The waiters queued behind the current one move to a thread of their own. Running them here
/// would bury the caller beneath them, and one of them may block on what the caller does next.
#[inline]
pub(super) fn step_aside<T>(long: impl FnOnce() -> T) -> T {
    struct Resume;

    impl Drop for Resume {
        fn drop(&mut self) {
            TRAMPOLINE.with(|trampoline| trampoline.running.set(true));
        }
    }

    let inside_waiter = TRAMPOLINE.with(|trampoline| trampoline.running.replace(false));
    let _resume = inside_waiter.then(|| {
        rescue(TRAMPOLINE.with(Trampoline::take_queue));
        Resume
    });
    long()
}

#[cold]
fn rescue(queue: Queue) {
    if queue.is_empty() {
        return;
    }
    let run = |queue| TRAMPOLINE.with(|trampoline| trampoline.run_queue(queue));
    let (sender, receiver) = mpsc::channel();
    let current = Spawner::current();
    // If no thread can be had, the receiver is dropped and the queue comes back.
    let _detached = std::thread::Builder::new()
        .name("roundel-waiters".to_owned())
        .spawn(move || super::current::set(current.as_ref(), || receiver.recv().map(run)));
    if let Err(mpsc::SendError(queue)) = sender.send(queue) {
        run(queue);
    }
}
