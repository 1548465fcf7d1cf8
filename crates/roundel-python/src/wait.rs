//! Blocking calls: the GIL is released, and Ctrl-C ends the wait.

use std::cell::{Cell, RefCell};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use roundel::{Communicator, Error, ErrorKind, Result, WaitPolicy};

use crate::error::{OrRaise, invalid, to_python};
use crate::lifecycle;

/// As good as no limit, for a wait that needs a deadline in order to be interrupted.
const FOREVER: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// Up to this many bytes are copied with the GIL held. Taking it back could cost a whole switch
/// interval, which is far longer than the copy.
pub(crate) const SHORT_COPY: usize = 256 << 10;

/// How often a call that makes many short waits lets signal handlers run.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

thread_local! {
    /// What a signal handler raised during this thread's wait.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
    /// The address of the rank in whose collective this thread is blocked, or zero.
    static BLOCKED_IN: Cell<usize> = const { Cell::new(0) };
    /// The same, but only while signal handlers run.
    static SUSPENDED_IN: Cell<usize> = const { Cell::new(0) };
}

/// Runs `call` without the GIL. If a signal handler raises meanwhile, its waits end as if their
/// deadlines had passed, and that exception is raised in place of the outcome.
///
/// A wait for a cell can be interrupted only if it has a deadline: see [`deadline_or_forever`].
#[inline]
pub(crate) fn blocking<T: Send>(py: Python<'_>, call: impl Send + FnOnce() -> T) -> PyResult<T> {
    let outcome = py.detach(|| roundel::__private::interruptible(handler_has_raised, call));
    RAISED.take().map_or(Ok(outcome), Err)
}

/// As [`blocking`], for a collective of `rank`.
#[inline]
pub(crate) fn in_collective<T: Send>(
    py: Python<'_>,
    rank: &Communicator,
    call: impl Send + FnOnce() -> T,
) -> PyResult<T> {
    let outer = BLOCKED_IN.replace(std::ptr::from_ref(rank).addr());
    let outcome = blocking(py, call);
    BLOCKED_IN.set(outer);
    outcome
}

/// A signal handler's collective would queue behind the one that it interrupted, which cannot go on
/// until the handler has returned.
#[inline]
pub(crate) fn check_not_reentered(rank: &Communicator) -> Result<()> {
    if SUSPENDED_IN.get() != std::ptr::from_ref(rank).addr() {
        return Ok(());
    }
    let message = "a signal handler cannot make a collective call while it interrupts another of \
                   the same group: have it set a flag, and make the call afterwards";
    Err(Error::new(ErrorKind::InvalidState, message))
}

/// Runs `copy`, which moves `bytes` and never waits, without the GIL if it is long.
#[inline]
pub(crate) fn copying<T: Send>(py: Python<'_>, bytes: usize, copy: impl Send + FnOnce() -> T) -> T {
    if bytes <= SHORT_COPY {
        copy()
    } else {
        py.detach(copy)
    }
}

/// Inside [`blocking`], whether it is going to raise.
pub(crate) fn is_interrupted() -> bool {
    RAISED.with_borrow(Option::is_some)
}

/// Hears signals inside [`blocking`], for a loop of waits that are each too short to hear them.
#[derive(Default)]
pub(crate) struct Listener {
    due: Option<Instant>,
}

impl Listener {
    /// Call this before each wait. It fails as an interrupted wait does.
    pub(crate) fn check(&mut self) -> Result<()> {
        let now = Instant::now();
        if *self.due.get_or_insert(now + SIGNAL_INTERVAL) <= now {
            self.due = None;
            if handler_has_raised() {
                return Err(Error::new(ErrorKind::Timeout, "the call was interrupted"));
            }
        }
        Ok(())
    }
}

fn handler_has_raised() -> bool {
    if lifecycle::holds_up_exit() {
        RAISED.set(Some(Python::attach(|py| {
            to_python(py, &lifecycle::exiting())
        })));
    }
    if lifecycle::is_main_thread() && !is_interrupted() {
        let outer = SUSPENDED_IN.replace(BLOCKED_IN.get());
        let raised = Python::try_attach(|py| py.check_signals());
        SUSPENDED_IN.set(outer);
        RAISED.set(raised.and_then(Result::err));
    }
    is_interrupted()
}

/// The deadline for a `timeout=` argument, which is in seconds.
#[inline]
pub(crate) fn deadline(py: Python<'_>, timeout: Option<f64>) -> PyResult<Option<Instant>> {
    (timeout.map(|seconds| Ok(Instant::now() + duration(py, seconds)?))).transpose()
}

/// As [`deadline`], for a wait that has no limit of its own.
pub(crate) fn deadline_or_forever(py: Python<'_>, timeout: Option<f64>) -> PyResult<Instant> {
    Ok(deadline(py, timeout)?.unwrap_or_else(forever))
}

/// A deadline that never comes. It spares a fast path the reading of the clock.
#[inline]
pub(crate) fn forever() -> Instant {
    static NEVER: OnceLock<Instant> = OnceLock::new();
    *NEVER.get_or_init(|| Instant::now() + FOREVER)
}

/// The policy for `timeout=` and `warn_after=` arguments. It has a limit, if only a distant one.
pub(crate) fn policy(py: Python<'_>, timeout: f64, warn_after: f64) -> PyResult<WaitPolicy> {
    let policy = WaitPolicy::default().fail_after(duration(py, timeout)?);
    Ok(policy.warn_after(duration(py, warn_after)?))
}

/// A number of seconds from Python, which may be infinite.
pub(crate) fn duration(py: Python<'_>, seconds: f64) -> PyResult<Duration> {
    if seconds >= 0.0 {
        return Ok(Duration::try_from_secs_f64(seconds).map_or(FOREVER, |it| it.min(FOREVER)));
    }
    let message = format!("a timeout is a number of seconds, zero or more, not {seconds}");
    Err(invalid(message)).or_raise(py)
}
