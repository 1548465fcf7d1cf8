//! A thread's place in a pool, as one of its workers or as a guest, and what it does from there:
//! queueing, helping and blocking.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::fence;

use super::queues::Deque;
use super::{Shared, closed, directory, stack};
use crate::task::executor::reject;
use crate::task::node::{Claim, Node};
use crate::task::spawner::Spawner;
use crate::{Error, ErrorKind};

/// How many forwarded or mapped cells a waiter looks through for the task behind them.
const MAX_HOPS: usize = 8;

/// How many entries of tasks already run may lie in a deque before it is swept.
const MAX_STALE: usize = 1024;

thread_local! {
    static LOCAL: Place = const { Place(RefCell::new(None)) };
    /// The pool whose task this thread was in when its locals were destroyed, as `exit` does before
    /// it runs its handlers.
    static EXITING_FROM: Cell<Option<u64>> = const { Cell::new(None) };
}

struct Place(RefCell<Option<Rc<Local>>>);

impl Drop for Place {
    fn drop(&mut self) {
        let working = self.0.get_mut().as_ref().filter(|local| local.is_working());
        EXITING_FROM.set(working.map(|local| local.pool.id));
    }
}

pub(super) struct Local {
    pub(super) pool: Arc<Shared>,
    spawner: Spawner,
    /// `None` only while being dropped.
    deque: Option<Deque>,
    guest: bool,
    blocked: Cell<bool>,
    /// Set inside [`without_waking`].
    quiet: Cell<bool>,
    /// Tasks run from the middle of a queue since the last sweep. Each left its entry behind.
    stale: Cell<usize>,
    /// The address of the deque's newest task, or zero if that is not known.
    newest: Cell<usize>,
    stack: stack::Limit,
}

impl Local {
    /// Takes a place in `pool` for this thread, giving up any other.
    pub(super) fn join(spawner: &Spawner, pool: &Arc<Shared>, guest: bool) -> Option<Rc<Self>> {
        let local = Rc::new(Self {
            deque: Some(pool.queues.take_deque(guest)?),
            pool: pool.clone(),
            spawner: spawner.clone(),
            guest,
            blocked: Cell::new(false),
            quiet: Cell::new(false),
            stale: Cell::new(0),
            newest: Cell::new(0),
            stack: stack::Limit::of_this_thread(guest),
        });
        LOCAL
            .try_with(|slot| slot.0.replace(Some(local.clone())))
            .ok()?;
        Some(local)
    }

    /// `None` too while the thread's locals are being destroyed.
    #[inline]
    fn get() -> Option<Rc<Self>> {
        LOCAL.try_with(|slot| slot.0.borrow().clone()).ok()?
    }

    /// Gives up this thread's place in `pool`, if it has one.
    pub(super) fn leave(pool: &Shared) {
        if Self::get().is_some_and(|local| local.pool.id == pool.id) {
            drop(LOCAL.with(|slot| slot.0.take()));
        }
    }

    /// Whether this thread is inside a task of `pool`.
    pub(super) fn is_working_for(pool: &Shared) -> bool {
        Self::get().is_some_and(|local| local.pool.id == pool.id && local.is_working())
            || EXITING_FROM.get() == Some(pool.id)
    }

    fn is_working(&self) -> bool {
        !self.guest || self.deque().seat.helping.load(Relaxed) != 0
    }

    #[inline]
    pub(super) fn deque(&self) -> &Deque {
        self.deque.as_ref().expect("held until the drop")
    }

    #[inline(always)]
    fn push(&self, task: Node) {
        self.newest.set(task.address());
        self.deque().push(task);
        if !self.quiet.get() {
            self.pool.demand();
        }
    }

    #[inline]
    pub(super) fn pop(&self) -> Option<Node> {
        self.newest.set(0);
        self.deque().pop()
    }

    /// Runs queued tasks that `awaited` cannot resolve without, until it does or none is at hand.
    #[inline(always)]
    fn help(&self, awaited: &Node) {
        // The pool already counts a worker, as awake or as blocked.
        let (helping, step) = (&self.deque().seat.helping, u32::from(self.guest));
        helping.store(helping.load(Relaxed) + step, Relaxed);
        // A shutdown that sees a task gone from its queue must also see that it is running here.
        fence(Release);
        self.spawner.enter(|| {
            if awaited.state.load().is_queued() {
                self.run_queued(awaited, awaited);
            }
            while !awaited.is_resolved() && self.help_once(awaited, awaited, MAX_HOPS) {}
        });
        helping.store(helping.load(Relaxed) - step, Release);
        if self.guest {
            self.pool.quieter.notify();
        }
    }

    /// Helps with `needed`, which `awaited` is or waits for. Says whether it got anywhere.
    #[inline(never)]
    fn help_once(&self, needed: &Node, awaited: &Node, hops: usize) -> bool {
        if needed.state.load().is_queued() {
            return self.run_queued(needed, awaited);
        }
        match needed.source() {
            Some(source) => hops > 0 && self.help_once(&source, awaited, hops - 1),
            None => self.run_input_of(needed, awaited),
        }
    }

    #[inline(always)]
    fn may_run(&self, task: &Node) -> bool {
        task.body().may_run_inline(self.stack.has_room())
    }

    #[inline(always)]
    fn run_queued(&self, task: &Node, awaited: &Node) -> bool {
        let ours = task.pool.load(Relaxed) == self.pool.id && self.may_run(task);
        let Some(claim) = ours.then(|| task.claim()).flatten() else {
            return false;
        };
        self.remove_entry(&claim);
        claim.run_inline(awaited);
        true
    }

    /// Takes a claimed task's entry off this deque if it is the newest, as it usually is.
    #[inline(always)]
    fn remove_entry(&self, claim: &Claim<'_>) {
        if [0, claim.node().address()].contains(&self.newest.get()) {
            match self.pop() {
                Some(other) if !other.is(claim.node()) => self.push(other),
                _ => return,
            }
        }
        self.stale.set(self.stale.get() + 1);
        if self.stale.get() > MAX_STALE.max(self.deque().len() / 2) {
            self.sweep();
        }
    }

    #[cold]
    fn sweep(&self) {
        self.stale.set(0);
        let newest_first = std::iter::from_fn(|| self.pop());
        let live: Vec<Node> = newest_first
            .filter(|task| task.state.load().is_queued())
            .collect();
        live.into_iter().rev().for_each(|task| self.push(task));
    }

    /// Runs this deque's newest task if it is an input of `needed`, a group or a dependent task.
    fn run_input_of(&self, needed: &Node, awaited: &Node) -> bool {
        let Some(newest) = self.pop() else {
            return false;
        };
        // A coroutine's node may be queued again at any moment, so a stale entry is never claimed.
        if !newest.state.load().is_queued() {
            return true;
        }
        if !(newest.feeds(needed) && self.may_run(&newest)) {
            self.push(newest);
            return false;
        }
        if let Some(claim) = newest.claim() {
            claim.run_inline(awaited);
        }
        true
    }
}

impl Drop for Local {
    fn drop(&mut self) {
        if let Some(deque) = self.deque.take() {
            self.pool.queues.give_back(deque, self.guest);
        }
    }
}

/// Queues `task` on `pool`, which is that of `spawner`.
#[inline(always)]
pub(in crate::task) fn submit(spawner: &Spawner, pool: &Arc<Shared>, task: Node) {
    match Local::get() {
        Some(local) if local.pool.id == pool.id => local.push(task),
        elsewhere => submit_as_stranger(spawner, pool, task, elsewhere),
    }
}

/// Runs `spawn`, whose tasks this thread expects to get to first. If it is a worker of their pool,
/// nobody is woken for them unless it blocks. `spawn` must not unwind.
pub(crate) fn without_waking(spawn: impl FnOnce()) {
    let Some(worker) = Local::get().filter(|local| !local.guest) else {
        return spawn();
    };
    let was_quiet = worker.quiet.replace(true);
    spawn();
    worker.quiet.set(was_quiet);
}

/// Queues `task`, whose inputs have resolved, on the pool that it names.
#[inline]
pub(in crate::task) fn release(task: Node) {
    let id = task.pool.load(Relaxed);
    if let Some(local) = Local::get().filter(|local| local.pool.id == id) {
        return local.push(task);
    }
    match directory::find(id) {
        Some(spawner) => spawner.submit(task),
        None => reject(task, closed()),
    }
}

#[cold]
fn submit_as_stranger(spawner: &Spawner, pool: &Arc<Shared>, task: Node, now: Option<Rc<Local>>) {
    if pool.home.is_elsewhere() {
        let message = "this process is a forked child, and the pool belongs to its parent";
        return reject(task, Error::new(ErrorKind::InvalidState, message));
    }
    let free_to_move = now.is_none_or(|local| !local.is_working());
    match free_to_move
        .then(|| Local::join(spawner, pool, true))
        .flatten()
    {
        Some(local) => local.push(task),
        None => {
            pool.queues.push_shared(task);
            pool.demand();
        }
    }
}

/// A forked child has none of the threads of its parent's pools, so their tasks are to be rejected.
#[cfg(all(target_os = "linux", not(any(roundel_loom, miri))))]
pub(in crate::task) fn forget_inherited() {
    std::mem::forget(std::mem::take(&mut *directory::pools()));
    std::mem::forget(LOCAL.try_with(|slot| slot.0.try_borrow_mut().ok()?.take()));
}

/// Runs on this thread what it can of the work that `awaited` is waiting for.
#[inline(always)]
pub(in crate::task) fn help(awaited: &Node) {
    if let Some(local) = Local::get() {
        local.help(awaited);
    }
}

pub(crate) fn is_worker() -> bool {
    Local::get().is_some_and(|local| !local.guest)
}

/// Whether this thread is a worker whose pool has tasks waiting.
pub(in crate::task) fn is_needed() -> bool {
    Local::get().is_some_and(|local| !local.guest && local.pool.queues.has_work())
}

/// Runs `wait`. If this thread is a worker, another may take its place meanwhile.
pub(in crate::task) fn while_blocked<T>(wait: impl FnOnce() -> T) -> T {
    struct Resume(Rc<Local>);

    impl Drop for Resume {
        fn drop(&mut self) {
            self.0.pool.sleep.unblock();
            self.0.blocked.set(false);
        }
    }

    #[cfg(not(roundel_loom))]
    let _tie = crate::task::foreign::Tie::new();
    let worker = Local::get().filter(|local| !local.guest && !local.blocked.replace(true));
    let _resume = worker.map(|local| {
        let pool = &local.pool;
        pool.perform(pool.sleep.block(|| pool.queues.has_work()));
        pool.quieter.notify();
        Resume(local)
    });
    wait()
}
