//! A reference that the collector of cycles can break, for a holder that cannot change.

use std::sync::Mutex;

use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use crate::lock;

#[pyclass(frozen, weakref, module = "roundel._native", name = "_Kept")]
pub(crate) struct Kept(Mutex<Option<Py<PyAny>>>);

impl Kept {
    pub(crate) fn new(object: Bound<'_, PyAny>) -> PyResult<Bound<'_, Self>> {
        Bound::new(object.py(), Self(Mutex::new(Some(object.unbind()))))
    }

    /// The object, unless it has been collected.
    pub(crate) fn object(&self, py: Python<'_>) -> Option<Py<PyAny>> {
        lock(&self.0).as_ref().map(|it| it.clone_ref(py))
    }
}

#[pymethods]
impl Kept {
    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(lock(&self.0).as_ref())
    }

    fn __clear__(&self) {
        let object = lock(&self.0).take();
        drop(object);
    }
}
