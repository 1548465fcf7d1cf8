//! Threads that meet on keys.

use std::fmt;

use pyo3::exceptions::PyBaseException;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyString, PyTuple};
use pyo3::{PyTraverseError, PyVisit};
use roundel::Shape;
use roundel::meet::Round;

use crate::cause::Cause;
use crate::error::{OrRaise, invalid};
use crate::lifecycle::{self, Local};
use crate::wait::{blocking, deadline, policy};

/// A key that can be compared under the table's lock, where no Python code may run.
#[derive(PartialEq, Eq, Hash)]
enum Key {
    Int(i128),
    Text(String),
    Bytes(Vec<u8>),
    Tuple(Vec<Key>),
}

impl Key {
    /// `room` counts down the tuples that a key may have, which bounds its depth too.
    fn of(key: &Bound<'_, PyAny>, room: &mut usize) -> PyResult<Self> {
        if let Ok(text) = key.cast::<PyString>() {
            return text.extract().map(Self::Text);
        }
        if let Ok(bytes) = key.cast::<PyBytes>() {
            return Ok(Self::Bytes(bytes.as_bytes().to_vec()));
        }
        if let (Ok(members), 1..) = (key.cast::<PyTuple>(), *room) {
            *room -= 1;
            let members = members.iter().map(|member| Self::of(&member, room));
            return members.collect::<PyResult<_>>().map(Self::Tuple);
        }
        let (most, found) = (Shape::MAX_DEPTH, key.get_type().name()?);
        let wrong = |_| {
            invalid(format!(
                "a key is made of int, str, bytes and up to {most} tuples, found {found}"
            ))
        };
        key.extract()
            .map(Self::Int)
            .map_err(wrong)
            .or_raise(key.py())
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Int(value) => value.fmt(f),
            Self::Text(text) => text.fmt(f),
            Self::Bytes(bytes) => write!(f, "b\"{}\"", bytes.escape_ascii()),
            Self::Tuple(members) => {
                let mut tuple = f.debug_tuple("");
                members
                    .iter()
                    .fold(&mut tuple, |tuple, it| tuple.field(it))
                    .finish()
            }
        }
    }
}

/// A table in which groups of threads meet on keys: ints, strs, bytes, or tuples of them.
///
/// A round warns after `warn_after` seconds and fails after `timeout`, naming the missing ranks.
#[pyclass(frozen, weakref, module = "roundel")]
pub(crate) struct Rendezvous {
    table: Local<roundel::meet::Rendezvous<Key>>,
    name: String,
    cause: Cause,
}

impl Rendezvous {
    fn attend<T: Send>(
        &self,
        key: &Bound<'_, PyAny>,
        (rank, size): (usize, usize),
        timeout: Option<f64>,
        join: impl FnOnce(Round<'_, Key>) -> roundel::Result<T> + Send,
    ) -> PyResult<T> {
        let py = key.py();
        let (table, deadline) = (self.table.get(py)?, deadline(py, timeout)?);
        let key = Key::of(key, &mut { Shape::MAX_DEPTH })?;
        let round = || {
            deadline
                .into_iter()
                .fold(table.round(&key, rank, size), Round::deadline)
        };
        blocking(py, || join(round()))?.or_raise(py)
    }
}

#[pymethods]
impl Rendezvous {
    #[new]
    #[pyo3(signature = (name="", *, timeout=600.0, warn_after=30.0))]
    fn new(py: Python<'_>, name: &str, timeout: f64, warn_after: f64) -> PyResult<Self> {
        let table =
            roundel::meet::Rendezvous::with_wait_policy(name, policy(py, timeout, warn_after)?);
        let (table, name) = (Local::new(table), name.to_owned());
        Ok(Self {
            table,
            name,
            cause: Cause::default(),
        })
    }

    /// Waits until `size` ranks have come to `key`, and returns a tuple of their values in rank order.
    ///
    /// With `combine`, the last to arrive calls it on that tuple, and every rank gets what it returns.
    #[pyo3(signature = (key, rank, size, value=None, *, combine=None, timeout=None))]
    fn meet(
        &self,
        key: &Bound<'_, PyAny>,
        rank: usize,
        size: usize,
        value: Option<Py<PyAny>>,
        combine: Option<Py<PyAny>>,
        timeout: Option<f64>,
    ) -> PyResult<Py<PyAny>> {
        let lead = |values: &[&Option<Py<PyAny>>]| {
            lifecycle::enter(|py| {
                let values = PyTuple::new(py, values.iter().copied())?;
                let Some(combine) = &combine else {
                    return Ok(values.into_any().unbind());
                };
                lifecycle::call(combine.bind(py), &PyTuple::new(py, [values])?, None)
                    .map(Bound::unbind)
            })
        };
        let result = self.attend(key, (rank, size), timeout, |round| round.meet(&value, lead))?;
        Ok(result.clone_ref(key.py()))
    }

    /// Waits until `size` ranks have come to `key`.
    #[pyo3(signature = (key, rank, size, *, timeout=None))]
    fn barrier(
        &self,
        key: &Bound<'_, PyAny>,
        rank: usize,
        size: usize,
        timeout: Option<f64>,
    ) -> PyResult<()> {
        self.attend(key, (rank, size), timeout, |round| round.barrier())
    }

    /// Fails every waiting round and every later one, with an error for `exception`.
    #[pyo3(signature = (exception, /))]
    fn abort(&self, exception: &Bound<'_, PyBaseException>) -> PyResult<()> {
        let table = self.table.get(exception.py())?;
        table.abort(self.cause.error(exception));
        Ok(())
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.cause.traverse(visit)
    }

    fn __clear__(&self) {
        self.cause.clear();
    }

    fn __repr__(&self) -> String {
        format!("<roundel.Rendezvous {:?}>", self.name)
    }
}
