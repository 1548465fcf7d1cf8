//! The two events after which Roundel's threads and the interpreter part ways: a fork, and the exit.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict, PyTuple};
use roundel::{Error, ErrorKind, Result};

use crate::error::{OrRaise, from_python};

/// How many forks lie between this process and the one that imported the module.
static FORKS: AtomicUsize = AtomicUsize::new(0);
/// The `threading.get_ident()` of the main thread.
static MAIN_THREAD: AtomicU64 = AtomicU64::new(0);
static EXITING: AtomicBool = AtomicBool::new(false);

/// The calls of [`enter`] in progress.
static ENTERED: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// This thread's share of `ENTERED`.
    static DEPTH: Cell<usize> = const { Cell::new(0) };
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let py = module.py();
    let main = py.import("threading")?.call_method0("main_thread")?;
    MAIN_THREAD.store(main.getattr("ident")?.extract()?, Relaxed);
    let hooks = [("after_in_child", wrap_pyfunction!(after_fork, module)?)].into_py_dict(py)?;
    (py.import("os")?).call_method("register_at_fork", (), Some(&hooks))?;
    crate::exit::register(module)
}

#[pyfunction]
fn after_fork() {
    FORKS.fetch_add(1, Relaxed);
    MAIN_THREAD.store(this_thread(), Relaxed);
    ENTERED.store(DEPTH.get(), SeqCst);
    crate::exit::after_fork();
}

/// Lets no more of the user's functions start.
pub(crate) fn stop_entering() {
    EXITING.store(true, SeqCst);
}

pub(crate) fn is_exiting() -> bool {
    EXITING.load(SeqCst)
}

/// Whether another thread is in [`enter`].
pub(crate) fn others_have_entered() -> bool {
    ENTERED.load(SeqCst) > DEPTH.get()
}

fn this_thread() -> u64 {
    // SAFETY: it needs no GIL.
    unsafe { ffi::PyThread_get_thread_ident() as _ }
}

/// Whether this is the one thread on which Python runs signal handlers.
pub(crate) fn is_main_thread() -> bool {
    this_thread() == MAIN_THREAD.load(Relaxed)
}

/// Runs Python code from any thread, unless the interpreter is exiting.
pub(crate) fn enter<T>(body: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T> {
    struct Entered;
    impl Drop for Entered {
        fn drop(&mut self) {
            DEPTH.set(DEPTH.get() - 1);
            ENTERED.fetch_sub(1, SeqCst);
        }
    }
    DEPTH.set(DEPTH.get() + 1);
    ENTERED.fetch_add(1, SeqCst);
    let _entered = Entered;
    if EXITING.load(SeqCst) {
        return Err(exiting());
    }
    Python::attach(|py| body(py).map_err(|exception| from_python(py, exception)))
}

/// Whether the exit is waiting for this thread, whose own waits must then end.
pub(crate) fn holds_up_exit() -> bool {
    DEPTH.get() > 0 && EXITING.load(Relaxed)
}

pub(crate) fn exiting() -> Error {
    Error::new(ErrorKind::Cancelled, "the interpreter is exiting")
}

/// Calls a function that may let go of the GIL, from a thread that may outlive the interpreter.
///
/// Before 3.14, Python ends such a thread by unwinding it, which would abort the process on its way
/// through our frames. The thread sleeps instead, as it does from 3.14.
pub(crate) fn call<'py>(
    function: &Bound<'py, PyAny>,
    arguments: &Bound<'py, PyTuple>,
    keywords: Option<&Bound<'py, PyDict>>,
) -> PyResult<Bound<'py, PyAny>> {
    type Object = *mut ffi::PyObject;
    unsafe extern "C-unwind" {
        fn PyObject_Call(function: Object, arguments: Object, keywords: Object) -> Object;
    }
    struct SleepOnUnwind;
    impl Drop for SleepOnUnwind {
        fn drop(&mut self) {
            loop {
                std::thread::park();
            }
        }
    }
    let keywords = keywords.map_or(std::ptr::null_mut(), Bound::as_ptr);
    // PyO3 declares the same function as one that cannot unwind, and the compiler may take its word.
    let call: unsafe extern "C-unwind" fn(Object, Object, Object) -> Object =
        std::hint::black_box(PyObject_Call);
    let guard = SleepOnUnwind;
    // SAFETY: the thread is attached, and the objects are alive and have the types that it takes.
    let result = unsafe { call(function.as_ptr(), arguments.as_ptr(), keywords) };
    std::mem::forget(guard);
    // SAFETY: a call gives a new reference, or null with an exception set.
    unsafe { Bound::from_owned_ptr_or_err(function.py(), result) }
}

/// As [`call`], with no arguments.
pub(crate) fn call0<'py>(function: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    call(function, &PyTuple::empty(function.py()), None)
}

/// A value that a forked child can neither use nor drop, as it has none of the parent's threads and
/// may find their locks held for ever.
pub(crate) struct Local<T> {
    value: ManuallyDrop<T>,
    forks: usize,
}

impl<T> Local<T> {
    pub(crate) fn new(value: T) -> Self {
        let (value, forks) = (ManuallyDrop::new(value), FORKS.load(Relaxed));
        Self { value, forks }
    }

    /// The value, unless this is a forked child.
    #[inline]
    pub(crate) fn here(&self) -> Option<&T> {
        (self.forks == FORKS.load(Relaxed)).then_some(&self.value)
    }

    #[inline]
    pub(crate) fn get(&self, py: Python<'_>) -> PyResult<&T> {
        let message = "this process is a forked child, and the object belongs to its parent";
        let forked = || Error::new(ErrorKind::InvalidState, message);
        self.here().ok_or_else(forked).or_raise(py)
    }

    /// A repr, which a forked child has too.
    pub(crate) fn describe(&self, class: &str, state: impl FnOnce(&T) -> String) -> String {
        let state = (self.here()).map_or_else(|| "of the parent process".to_owned(), state);
        format!("<roundel.{class} {state}>")
    }
}

impl<T> Drop for Local<T> {
    fn drop(&mut self) {
        if self.here().is_some() {
            // SAFETY: the value is not used again.
            unsafe { ManuallyDrop::drop(&mut self.value) };
        }
    }
}
