//! What the end of the program does about work that is unfinished.

use std::io::Write;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::prelude::*;
use roundel::__private::prelude::*;
use roundel::__private::{any_pool_is_busy, report_unread, waits_for_other_processes};
use roundel::Result;

use crate::lifecycle;

/// How long the exit waits for other ranks, and how long for tasks before it warns.
const PATIENCE: Duration = Duration::from_secs(30);
/// A task that has just been released looks blocked until its thread gets a core.
const BLOCKED_FOR_GOOD: Duration = Duration::from_millis(500);

static HAS_BEGUN: AtomicBool = AtomicBool::new(false);
static IS_INTERRUPTED: AtomicBool = AtomicBool::new(false);

// The unfinished [`Work`]. That which is issued during the exit could go on for ever, and is not waited for.
static TASKS: AtomicUsize = AtomicUsize::new(0);
static CALLS: AtomicUsize = AtomicUsize::new(0);
static LATE: AtomicUsize = AtomicUsize::new(0);

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let py = module.py();
    // As for `concurrent.futures`, this comes before any clean-up, and in a child of `multiprocessing` too.
    // It is refused if the exit has begun.
    _ = (py.import("threading")?)
        .call_method1("_register_atexit", (wrap_pyfunction!(after_main, module)?,));
    (py.import("atexit")?).call_method1("register", (wrap_pyfunction!(at_exit, module)?,))?;
    Ok(())
}

pub(crate) fn after_fork() {
    [&TASKS, &CALLS, &LATE]
        .iter()
        .for_each(|count| count.store(0, SeqCst));
}

/// Other threads of the program may go on after this.
#[pyfunction]
fn after_main(py: Python<'_>) -> PyResult<()> {
    let (sys, modules) = (py.import("sys")?, py.import("sys")?.getattr("modules")?);
    // A loop may have run far ahead when Ctrl-C came.
    let last = sys.getattr("last_value");
    IS_INTERRUPTED.store(
        last.is_ok_and(|it| it.is_instance_of::<PyKeyboardInterrupt>()),
        SeqCst,
    );
    finish_work(py);
    HAS_BEGUN.store(false, SeqCst);
    // Such a child may end without running any other handler.
    if let Ok(multiprocessing) = modules.get_item("multiprocessing")
        && !multiprocessing.call_method0("parent_process")?.is_none()
    {
        report_lost_work();
        report_unread();
    }
    Ok(())
}

#[pyfunction]
fn at_exit(py: Python<'_>) {
    finish_work(py);
    lifecycle::stop_entering();
    wait_while(py, lifecycle::others_have_entered);
    report_lost_work();
}

/// Waits for the work that was issued, for as long as some of it can go on.
fn finish_work(py: Python<'_>) {
    static IS_OUT_OF_PATIENCE: AtomicBool = AtomicBool::new(false);
    HAS_BEGUN.store(true, SeqCst);
    let (began, mut last_busy) = (Instant::now(), Instant::now());
    wait_while(py, || {
        let (has_tasks, has_calls) = (TASKS.load(SeqCst) != 0, CALLS.load(SeqCst) != 0);
        if has_tasks && any_pool_is_busy() {
            last_busy = Instant::now();
        }
        let is_patient = !IS_OUT_OF_PATIENCE.fetch_or(began.elapsed() > PATIENCE, SeqCst);
        let needs_ranks = || has_calls || has_tasks && waits_for_other_processes();
        let goes_on =
            has_tasks && last_busy.elapsed() < BLOCKED_FOR_GOOD || is_patient && needs_ranks();
        goes_on && !IS_INTERRUPTED.load(SeqCst)
    });
}

/// A signal handler that raises ends the wait.
fn wait_while(py: Python<'_>, mut holds: impl FnMut() -> bool) {
    let mut began = Some(Instant::now());
    while holds() {
        py.detach(|| std::thread::sleep(Duration::from_millis(1)));
        if py.check_signals().is_err() {
            return IS_INTERRUPTED.store(true, SeqCst);
        }
        if began
            .take_if(|it| it.elapsed() > PATIENCE + BLOCKED_FOR_GOOD)
            .is_some()
        {
            warn(format_args!(
                "the exit has waited {PATIENCE:?} for tasks or steps that are still running"
            ));
        }
    }
}

fn report_lost_work() {
    let lost: usize = [&TASKS, &CALLS, &LATE]
        .iter()
        .map(|count| count.swap(0, SeqCst))
        .sum();
    if lost != 0 {
        warn(format_args!(
            "the exit has cut short {lost} of the tasks, steps and background calls"
        ));
    }
}

fn warn(text: std::fmt::Arguments<'_>) {
    // With standard error closed there is nobody left to tell.
    let _ = std::io::stderr().write_all(format!("roundel: warning: {text}\n").as_bytes());
}

/// Something that the exit waits for, from when it is issued until it has ended or is skipped.
pub(crate) struct Work(Option<&'static AtomicUsize>);

impl Work {
    /// A task or a step.
    pub(crate) fn task() -> Self {
        Self::counted_in(&TASKS)
    }

    /// A background call that other processes may need.
    pub(crate) fn call() -> Self {
        Self::counted_in(&CALLS)
    }

    fn counted_in(count: &'static AtomicUsize) -> Self {
        let count = if HAS_BEGUN.load(SeqCst) { &LATE } else { count };
        count.fetch_add(1, SeqCst);
        Self(Some(count))
    }

    /// As [`lifecycle::enter`]. What fails because of the exit is reported in one count.
    pub(crate) fn run<T>(mut self, body: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T> {
        let outcome = lifecycle::enter(|py| body(py).inspect(|_| self.end()));
        outcome.map_err(|error| {
            if lifecycle::is_exiting() {
                error.excused()
            } else {
                error
            }
        })
    }

    pub(crate) fn end(&mut self) {
        // The counts begin anew after a fork or a report.
        let less = |count: usize| count.checked_sub(1);
        _ = (self.0.take()).map(|count| count.fetch_update(SeqCst, SeqCst, less));
    }
}

impl Drop for Work {
    fn drop(&mut self) {
        if !lifecycle::is_exiting() {
            self.end();
        }
    }
}
