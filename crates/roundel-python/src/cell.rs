//! A value that will exist later.

use std::sync::Mutex;

use pyo3::exceptions::PyBaseException;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use pyo3::{PyTraverseError, PyVisit};
use roundel::__private::prelude::*;
use roundel::collective::Received;
use roundel::task::{AsyncCell, Pending, Resolver, Token};
use roundel::{Error, ErrorKind, Result};

use crate::cause::Cause;
use crate::communicator::Receipt;
use crate::error::{OrRaise, to_python};
use crate::kept::Kept;
use crate::lifecycle::{self, Local};
use crate::lock;
use crate::posted::Waiting;
use crate::wait::{blocking, deadline_or_forever};

/// What a cell holds. A thread that has no GIL can make either.
pub(crate) enum Value {
    Object(Py<PyAny>),
    /// One of the user's, which may lead back to the cell.
    Kept(Py<Kept>),
    Received(Received),
}

impl Value {
    pub(crate) fn kept(object: Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self::Kept(Kept::new(object)?.unbind()))
    }

    pub(crate) fn object(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        match self {
            Self::Object(object) => Ok(object.clone_ref(py)),
            Self::Kept(kept) => Ok(kept.get().object(py).unwrap_or_else(|| py.None())),
            Self::Received(got) => Ok(PyTuple::new(py, [got.source, got.count])?.into()),
        }
    }
}

/// A value that is pending, and then for good either there or failed.
///
/// Wait for it with `result()`, or `await` it. `Cell()` makes one that you resolve yourself.
#[pyclass(frozen, weakref, generic, module = "roundel")]
pub(crate) struct Cell {
    cell: Local<AsyncCell<Value>>,
    /// Only a cell that the user made has one.
    resolver: Local<Mutex<Option<Resolver<Value>>>>,
    /// Only the cell of a receive has one.
    receipt: Option<Box<Local<Receipt>>>,
    cause: Cause,
}

impl From<AsyncCell<Value>> for Cell {
    fn from(cell: AsyncCell<Value>) -> Self {
        let cause = Cause::of(cell.token());
        let (cell, resolver) = (Local::new(cell), Local::new(Mutex::new(None)));
        Self {
            cell,
            resolver,
            receipt: None,
            cause,
        }
    }
}

impl Cell {
    /// A cell for what `finish` makes of the memory that `work` hands back.
    pub(crate) fn of_work<M: Send + 'static>(
        work: Pending<M>,
        finish: impl FnOnce(M) -> Result<Value> + Send + 'static,
    ) -> Self {
        let (resolver, cell) = AsyncCell::pending();
        cell.token().follow(work.token());
        (work.token().clone()).watch(|_| {
            let result = work.wait().map_err(Error::from).and_then(finish);
            resolver.complete(result.map_err(Error::of_call));
        });
        cell.into()
    }

    /// A cell that gives `object` once `event` has passed.
    pub(crate) fn giving(event: &Token, object: Py<PyAny>) -> Self {
        let (resolver, cell) = AsyncCell::pending();
        event.on_ready(|outcome| resolver.complete(outcome.map(|()| Value::Object(object))));
        cell.into()
    }

    /// The cell of a receive, which is withdrawn if the cell is dropped.
    pub(crate) fn of_receive(cell: AsyncCell<Value>, receipt: Receipt) -> Self {
        let receipt = Some(Box::new(Local::new(receipt)));
        Self {
            receipt,
            ..cell.into()
        }
    }

    fn receipt(&self) -> Option<&Receipt> {
        self.receipt.as_ref()?.here()
    }

    pub(crate) fn token(&self, py: Python<'_>) -> PyResult<&Token> {
        self.cell.get(py).map(AsyncCell::token)
    }

    /// The outcome. Only the wait's own failures are raised.
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Result<&Value>> {
        let (cell, deadline) = (self.cell.get(py)?, deadline_or_forever(py, timeout)?);
        let receipt = self.receipt();
        let outcome = match cell.try_get() {
            Some(outcome) => outcome,
            None => {
                let waited = blocking(py, || {
                    receipt.inspect(|it| it.drive(deadline));
                    let _waiting = receipt.and_then(Receipt::waiting);
                    cell.wait_until(deadline)
                })?;
                (cell.try_get()).map_or_else(|| waited.map(Ok).or_raise(py), Ok)?
            }
        };
        Ok(receipt.map_or(Ok(()), Receipt::claim).and(outcome))
    }

    fn resolve(&self, py: Python<'_>, outcome: Result<Value>) -> PyResult<()> {
        let resolver = lock(self.resolver.get(py)?).take();
        let message = "the cell is resolved already, or was not made by Cell()";
        let resolver = resolver.ok_or_else(|| Error::new(ErrorKind::InvalidState, message));
        resolver.or_raise(py)?.complete(outcome);
        Ok(())
    }
}

#[pymethods]
impl Cell {
    #[new]
    fn new() -> Self {
        let (resolver, cell) = AsyncCell::pending();
        let resolver = Local::new(Mutex::new(Some(resolver)));
        Self {
            resolver,
            ..cell.into()
        }
    }

    /// Whether the cell has its value or its error.
    fn done(&self, py: Python<'_>) -> PyResult<bool> {
        let is_done = self.token(py)?.is_resolved();
        self.receipt()
            .filter(|_| is_done)
            .inspect(|it| it.note_seen());
        Ok(is_done)
    }

    /// Waits for the value, or raises the error. A timeout leaves the cell as it was.
    #[pyo3(signature = (timeout=None))]
    fn result(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        self.wait(py, timeout)?.or_raise(py)?.object(py)
    }

    /// Waits for the cell, and returns its error, or None if it has a value.
    #[pyo3(signature = (timeout=None))]
    fn exception(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Option<PyErr>> {
        let outcome = self.wait(py, timeout)?;
        Ok(outcome.err().map(|error| to_python(py, &error)))
    }

    /// Withdraws a receive that has no message yet, and returns whether this call did so.
    ///
    /// The cell then fails with `CancelledError`. No other work can be cancelled.
    fn cancel(&self, py: Python<'_>) -> PyResult<bool> {
        self.cell.get(py)?;
        Ok(self.receipt().is_some_and(|receipt| receipt.cancel(py)))
    }

    /// Gives a cell from `Cell()` its value.
    #[pyo3(signature = (value, /))]
    fn set_result(&self, py: Python<'_>, value: Py<PyAny>) -> PyResult<()> {
        self.resolve(py, Ok(Value::kept(value.into_bound(py))?))
    }

    /// Fails a cell from `Cell()`.
    #[pyo3(signature = (exception, /))]
    fn set_exception(&self, exception: &Bound<'_, PyBaseException>) -> PyResult<()> {
        self.resolve(exception.py(), Err(self.cause.error(exception)))
    }

    /// Calls `callback(cell)` on the thread that resolves the cell, or now. It should not block.
    #[pyo3(signature = (callback, /))]
    fn add_done_callback(this: &Bound<'_, Self>, callback: Py<PyAny>) -> PyResult<()> {
        let cell = this.clone().unbind();
        this.get().receipt().inspect(|it| it.note_seen());
        this.get().token(this.py())?.watch(|_| {
            // It is skipped only if the interpreter is exiting, and then there is nobody to tell.
            let _ = lifecycle::enter(|py| {
                let callback = callback.into_bound(py);
                if let Err(error) = lifecycle::call(&callback, &PyTuple::new(py, [cell])?, None) {
                    error.write_unraisable(py, Some(&callback));
                }
                Ok(())
            });
        });
        Ok(())
    }

    /// Begins the await of a receive. Any other cell gives None.
    fn _await_receive(this: &Bound<'_, Self>) -> Option<AwaitedReceive> {
        let receipt = this.get().receipt()?;
        Some(AwaitedReceive {
            waiting: Mutex::new(this.py().detach(|| receipt.waiting())),
            cell: this.clone().unbind(),
        })
    }

    pub(crate) fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        let waiting = (this.py().import("roundel._awaiting")?).call_method1("wait", (this,))?;
        waiting.call_method0("__await__")
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        // No other Python object has this cell, so its value is counted once.
        match self
            .cell
            .here()
            .filter(|it| it.token().has_succeeded())
            .and_then(AsyncCell::try_get)
        {
            Some(Ok(Value::Object(object))) => visit.call(object),
            Some(Ok(Value::Kept(kept))) => visit.call(kept),
            _ => self.cause.traverse(visit),
        }
    }

    fn __clear__(&self) {
        self.cause.clear();
    }

    fn __repr__(&self) -> String {
        let kept = self.receipt().map_or(Ok(()), Receipt::check);
        self.cell.describe("Cell", |cell| {
            match cell.try_get().map(|outcome| kept.and(outcome)) {
                None => "pending".to_owned(),
                Some(Ok(_)) => "done".to_owned(),
                Some(Err(error)) => format!("failed: {error}"),
            }
        })
    }
}

/// One await of a receive, for `roundel._awaiting`.
#[pyclass(frozen, module = "roundel._native")]
pub(crate) struct AwaitedReceive {
    cell: Py<Cell>,
    waiting: Mutex<Option<Waiting>>,
}

#[pymethods]
impl AwaitedReceive {
    /// Leaves the message to the next receive, unless somebody has asked the cell for it.
    fn withdraw(&self, py: Python<'_>) {
        if let Some(receipt) = self.cell.get().receipt() {
            receipt.withdraw(py);
        }
    }

    /// The await no longer counts towards the group's timeout.
    fn end(&self, py: Python<'_>) {
        let waiting = lock(&self.waiting).take();
        py.detach(|| drop(waiting));
    }
}
