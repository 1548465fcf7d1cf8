//! Running a compiled task on its waiter's thread, without trapping the waiter beneath it.
//!
//! Nothing makes compiled code resolve its token last, or at all, so a waiter's wait can end while
//! the task that it is running has not. Each such task therefore gets a fiber. When it awaits and a
//! waiter beneath it could go on, it is paused, and the pool finishes it. If that waiter is several
//! levels down, those in between are paused in their turn.
//!
//! A task whose waiters all still need it is never paused, so it stays on one thread.

use std::cell::{Cell, OnceCell};
use std::ptr;
use std::sync::Arc;

use super::alarm::{Alarm, Bell};
use super::coroutine::Call;
use super::fiber::{self, Exit, Outcome};
use crate::task::node::Node;
use crate::task::{Spawner, current, pool, trampoline};

thread_local! {
    /// The innermost level, or null.
    static TOP: Cell<*const Level<'static>> = const { Cell::new(ptr::null()) };
    /// Counts calls of [`Level::holds_up_a_waiter`], and wraps.
    static LOOKS: Cell<u8> = const { Cell::new(0) };
}

/// A waiter, and the task that it is running.
struct Level<'a> {
    awaited: &'a Node,
    below: Option<&'a Level<'a>>,
    /// Set on `awaited` only when needed. If a level has one, so have all below it.
    alarm: OnceCell<Alarm>,
    /// `None` inside a [`Tie`].
    exit: Cell<Option<Exit>>,
    /// The thread's current spawner when the task began. It is only compared.
    spawner: *const Spawner,
}

/// # Safety
/// The level is used only until the caller returns, and not after the caller has been paused.
#[inline(always)]
unsafe fn top<'a>() -> Option<&'a Level<'a>> {
    // SAFETY: `run` is in progress beneath the caller, and keeps its level until the task stops.
    unsafe { TOP.get().cast::<Level<'a>>().as_ref() }
}

#[inline(always)]
fn current_spawner() -> *const Spawner {
    current::with(|spawner| spawner.map_or(ptr::null(), ptr::from_ref))
}

impl Level<'_> {
    /// Whether this level's waiter, or one beneath it, could go on. Those beneath are noticed late,
    /// which spares most levels an alarm and still stops a task that never has to park.
    #[inline]
    fn holds_up_a_waiter(&self) -> bool {
        LOOKS.set(LOOKS.get().wrapping_add(1));
        self.awaited.is_resolved()
            || match self.alarm.get() {
                Some(alarm) => alarm.bell().is_ringing(),
                None => LOOKS.get() == 0 && self.set_alarms().is_ringing(),
            }
    }

    /// Gives this level and all beneath it an alarm, and returns the bell that they share.
    #[cold]
    fn set_alarms(&self) -> Arc<Bell> {
        let levels = || std::iter::successors(Some(self), |level| level.below);
        let set = levels().find_map(|level| level.alarm.get());
        let bell = set.map_or_else(Arc::default, |alarm| alarm.bell().clone());
        for level in levels().take_while(|level| level.alarm.get().is_none()) {
            (level.alarm).get_or_init(|| Alarm::set(level.awaited, bell.clone()));
        }
        bell
    }

    /// The task's exit, unless it has called into Rust and is inside a scope that has changed this
    /// thread's state, and must change it back.
    #[inline]
    fn free_exit(&self) -> Option<Exit> {
        let in_scope = self.spawner != current_spawner() || trampoline::is_running();
        self.exit.get().filter(|_| !in_scope)
    }
}

/// Keeps the task that this thread is running inline, if any, on this thread until it is dropped.
pub(in crate::task) struct Tie(Option<Exit>);

impl Tie {
    #[inline]
    pub(in crate::task) fn new() -> Self {
        // SAFETY: the level is not kept.
        Self(unsafe { top() }.and_then(|level| level.exit.take()))
    }
}

impl Drop for Tie {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the level is not kept.
        if let Some(level) = self.0.and_then(|_| unsafe { top() }) {
            level.exit.set(self.0);
        }
    }
}

/// Says whether this thread may run one more task: on a fiber, or failing that on the thread's own
/// stack, if it is on that and `has_room`.
#[inline]
pub(super) fn prepare(has_room: bool) -> bool {
    // SAFETY: the level is not kept.
    !unsafe { top() }.is_some_and(Level::holds_up_a_waiter) && (fiber::reserve() || has_room)
}

/// Makes `call` for a thread that is waiting for `awaited`, and has just called [`prepare`].
#[inline]
pub(super) fn run(call: Call, awaited: &Node) -> Outcome {
    let level = Level {
        awaited,
        // SAFETY: only the innermost task can be paused, and this level is gone before that is ours.
        below: unsafe { top() },
        alarm: OnceCell::new(),
        exit: Cell::new(None),
        spawner: current_spawner(),
    };
    let outer = TOP.replace(ptr::from_ref(&level).cast());
    let outcome = fiber::run(call, |exit| level.exit.set(Some(exit)));
    TOP.set(outer);
    outcome
}

/// Blocks until `node` resolves. An error stays in the node.
///
/// Never inlined, so that the addresses of the thread's locals that it uses do not outlast it.
///
/// # Safety
/// If a waiter is running the caller's task and could go on, the task may change threads. The compiler
/// does not expect that, so no caller may use one of the thread's locals both before and after.
#[inline(never)]
pub(super) unsafe fn wait(node: &Node) {
    // SAFETY: the level is not used after the pause.
    let pausable = unsafe { top() }.and_then(|level| Some((level, level.free_exit()?)));
    let Some((level, exit)) = pausable else {
        return drop(node.wait(None));
    };
    if !level.holds_up_a_waiter() {
        if !node.is_resolved() {
            pool::help(node);
        }
        if !node.is_resolved() {
            level.set_alarms().wait(node);
        }
        if node.is_resolved() {
            return;
        }
    }
    // SAFETY: anything else that runs on top of the level's fiber has a level or a tie of its own, so
    // this is that fiber. None of our scopes is open on it, and the caller vouches for the rest.
    unsafe { exit.pause(node.clone()) }
}
