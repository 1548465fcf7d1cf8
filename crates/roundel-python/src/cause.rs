//! The exception behind an error, kept where the collector of cycles can see it.
//!
//! Its traceback usually leads back to an object that has the error, and the collector cannot look
//! into errors. So each such object has a [`Cause`], which holds the exception in the error's stead. The
//! error has it back when the last of those goes. The locks here are taken only with the GIL.

use std::error::Error as _;
use std::fmt;
use std::sync::{Arc, Mutex};

use pyo3::exceptions::PyBaseException;
use pyo3::prelude::*;
use pyo3::types::PyWeakrefReference;
use pyo3::{PyTraverseError, PyVisit};
use roundel::__private::prelude::*;
use roundel::Error;
use roundel::task::Token;

use crate::error::from_python;
use crate::kept::Kept;
use crate::{lifecycle, lock};

/// The source of an error that began as an exception.
#[derive(Debug)]
pub(crate) struct Raised {
    text: String,
    /// The collector clears this before it takes the exception apart.
    weak: Py<PyWeakrefReference>,
    custody: Mutex<Custody>,
}

#[derive(Debug)]
struct Custody {
    holders: usize,
    /// Only while there is no holder.
    own: Option<Py<Kept>>,
}

impl Raised {
    pub(crate) fn new(py: Python<'_>, exception: &PyErr) -> PyResult<Self> {
        let kept = Kept::new(
            exception
                .clone_ref(py)
                .into_value(py)
                .into_bound(py)
                .into_any(),
        )?;
        Ok(Self {
            text: exception.to_string(),
            weak: PyWeakrefReference::new(&kept)?.unbind(),
            custody: Mutex::new(Custody {
                holders: 0,
                own: Some(kept.unbind()),
            }),
        })
    }

    pub(crate) fn behind(error: &Error) -> Option<&Self> {
        error.source()?.downcast_ref()
    }

    /// The exception, unless it was collected along with all its holders.
    pub(crate) fn exception(&self, py: Python<'_>) -> Option<PyErr> {
        let exception = self.kept(py)?.get().object(py)?;
        Some(PyErr::from_value(exception.into_bound(py)))
    }

    fn kept<'py>(&self, py: Python<'py>) -> Option<Bound<'py, Kept>> {
        self.weak.bind(py).upgrade_as().ok()?
    }
}

impl fmt::Display for Raised {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl std::error::Error for Raised {}

/// One object's share in the exception of an error.
struct Holder {
    error: Error,
    /// Taken when it is dropped.
    kept: Option<Py<Kept>>,
}

impl Holder {
    fn new(py: Python<'_>, error: &Error) -> Option<Self> {
        let raised = Raised::behind(error)?;
        let kept = Some(raised.kept(py)?.unbind());
        let mut custody = lock(&raised.custody);
        custody.holders += 1;
        custody.own = None;
        let error = error.clone();
        Some(Self { error, kept })
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        if let Some(raised) = Raised::behind(&self.error) {
            let mut custody = lock(&raised.custody);
            custody.holders -= 1;
            if custody.holders == 0 {
                custody.own = self.kept.take();
            }
        }
    }
}

/// A field of an object that can have an error. The object's `__traverse__` must come here.
#[derive(Default)]
pub(crate) struct Cause(Arc<Mutex<Option<Holder>>>);

impl Cause {
    /// For an object that fails if `event` does.
    pub(crate) fn of(event: &Token) -> Self {
        let cause = Self::default();
        if event.has_succeeded() {
            return cause;
        }
        let weak = Arc::downgrade(&cause.0);
        event.watch(move |error| {
            if let Some(error) = error.filter(|error| Raised::behind(error).is_some()) {
                // It is skipped only if the interpreter is exiting, when nothing need be collected.
                let _ = lifecycle::enter(|py| {
                    if let Some(cause) = weak.upgrade() {
                        Self(cause).hold(py, error);
                    }
                    Ok(())
                });
            }
        });
        cause
    }

    /// The error with which to end the object. As there, the first exception stands.
    pub(crate) fn error(&self, exception: &Bound<'_, PyBaseException>) -> Error {
        let py = exception.py();
        let error = from_python(py, PyErr::from_value(exception.clone().into_any()));
        self.hold(py, &error);
        error
    }

    fn hold(&self, py: Python<'_>, error: &Error) {
        if lock(&self.0).is_none() {
            let holder = Holder::new(py, error);
            *lock(&self.0) = holder;
        }
    }

    pub(crate) fn traverse(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(lock(&self.0).as_ref().and_then(|it| it.kept.as_ref()))
    }

    pub(crate) fn clear(&self) {
        let holder = lock(&self.0).take();
        drop(holder);
    }
}
