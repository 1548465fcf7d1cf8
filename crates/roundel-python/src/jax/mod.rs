//! The native side of `roundel.jax`: handlers for XLA's FFI, which run without the GIL.

mod abi;
mod arrays;
mod call;
mod collectives;
mod echo;
mod feeds;
mod interrupt;
mod port;

use pyo3::prelude::*;

use self::port::Party;
use crate::communicator::Communicator;
use crate::error::OrRaise;
use crate::feed::{Feed, Layout};

/// The name and address of a C function that serves `$handler`.
macro_rules! handler {
    ($module:ident::$handler:ident) => {{
        unsafe extern "C" fn serve(frame: *mut abi::CallFrame) -> abi::Status {
            // SAFETY: only XLA calls this, as a handler.
            unsafe { call::serve(frame, $module::$handler) }
        }
        (stringify!($handler), serve as *const () as usize)
    }};
}

/// Readies the process for programs, and gives the name and address of each handler.
#[pyfunction]
fn xla_start(py: Python<'_>) -> PyResult<Vec<(&'static str, usize)>> {
    echo::listen(py)?;
    interrupt::watch();
    Ok(vec![
        handler!(feeds::join),
        handler!(feeds::close),
        handler!(feeds::infeed),
        handler!(feeds::outfeed),
        handler!(feeds::agree),
        handler!(collectives::collective),
    ])
}

/// Ends programs' waits for feeds, as the interpreter is exiting.
#[pyfunction]
fn xla_stop() {
    port::begin_exit();
}

/// Gives a feed or a communicator a number, by which programs reach it until `xla_release`.
#[pyfunction]
fn xla_open(party: &Bound<'_, PyAny>) -> PyResult<u32> {
    let py = party.py();
    let party = match party.cast::<Feed>() {
        Ok(feed) => Party::Feed(feed.get().channel(py)?.clone()),
        Err(_) => Party::Group(party.cast::<Communicator>()?.get().handle().clone()),
    };
    port::open(party).or_raise(py)
}

#[pyfunction]
fn xla_release(number: u32) {
    port::release(number);
}

/// The number by which programs name the layout of `tree`.
#[pyfunction]
fn xla_layout(tree: &Bound<'_, PyAny>) -> PyResult<usize> {
    Layout::of(tree).map(feeds::remember)
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(xla_start, module)?)?;
    module.add_function(wrap_pyfunction!(xla_stop, module)?)?;
    module.add_function(wrap_pyfunction!(xla_open, module)?)?;
    module.add_function(wrap_pyfunction!(xla_release, module)?)?;
    module.add_function(wrap_pyfunction!(xla_layout, module)?)
}
