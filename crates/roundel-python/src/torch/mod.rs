//! The per-call work of the `torch.distributed` backend, whose classes are in `roundel/torch`.
//!
//! A [`group`] reads a call's [`options`] and its [`tensor`]s, lays those out as [`operands`],
//! describes them for the ranks' [`agreement`], and runs the [`call`] or starts it as a [`task`]. If
//! the ranks that [`join`] are on several hosts, a [`wire`] hands their packets to Gloo.

mod agreement;
mod call;
mod group;
mod join;
mod operands;
mod options;
mod task;
mod tensor;
mod wire;

use pyo3::prelude::*;
use roundel::Error;

use crate::error::to_python;

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<group::Group>()?;
    module.add_class::<group::Allocation>()?;
    module.add_class::<wire::Wire>()?;
    module.add_class::<wire::Parcel>()?;
    module.add_class::<task::Task>()?;
    module.add_class::<task::Finished>()
}

/// The exception for `error`, which is one of torch's as well as one of ours. A `note` goes after
/// its message.
#[cold]
fn raise(py: Python<'_>, error: &Error, note: &str) -> PyErr {
    let ours = to_python(py, error).into_value(py);
    let errors = py.import("roundel.torch._errors");
    let both = errors.and_then(|errors| errors.call_method1("for_torch", (ours, note)));
    both.map_or_else(|failure| failure, PyErr::from_value)
}
