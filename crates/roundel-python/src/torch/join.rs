//! Joins a group by way of torch's store.

use std::cell::RefCell;

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use roundel::__private::prelude::*;
use roundel::{Communicator, Result, WaitPolicy};

use super::wire::Wire;
use crate::error::{from_python, invalid};
use crate::wait::{blocking, duration};

/// `meeting` is a `roundel.torch._meeting.Meeting`. The outer error is an interrupt.
pub(super) fn join(meeting: &Bound<'_, PyAny>) -> PyResult<Result<Communicator>> {
    let py = meeting.py();
    let (rank, size) = (
        meeting.getattr("rank")?.extract()?,
        meeting.getattr("size")?.extract()?,
    );
    let timeout = duration(py, meeting.getattr("timeout")?.extract()?)?;
    let builder = (Communicator::builder().host_label(meeting.getattr("host_label")?.extract()?))
        .wait_policy(WaitPolicy::default().fail_after(timeout));
    let meeting = meeting.as_unbound();

    blocking(py, || {
        let interrupt = RefCell::new(None);
        let failed = |py: Python<'_>, exception: PyErr| {
            if !exception.is_instance_of::<PyException>(py) {
                interrupt.replace(Some(exception.clone_ref(py)));
            }
            from_python(py, exception)
        };
        let all_gather = |mine: &[u8], all: &mut [u8]| {
            let found: Vec<u8> = Python::attach(|py| {
                let found = meeting.call_method1(py, "all_gather", (PyBytes::new(py, mine),));
                found
                    .and_then(|it| it.extract(py))
                    .map_err(|it| failed(py, it))
            })?;
            if found.len() != all.len() {
                return Err(invalid("the ranks differ on the size of the group"));
            }
            all.copy_from_slice(&found);
            Ok(())
        };
        let connect = |port| {
            let (wire, network) = Wire::new(port);
            Python::attach(|py| match meeting.call_method1(py, "connect", (wire,)) {
                Ok(_) => Ok(network),
                Err(it) => Err(failed(py, it).context("Gloo cannot connect the hosts")),
            })
        };
        let joined = builder.join_hosts(rank, size, all_gather, connect);
        interrupt.take().map_or(Ok(joined), Err)
    })?
}
