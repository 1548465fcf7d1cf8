//! The buffer protocol, which pyo3 offers only to modules built for Python 3.11 or later.
//!
//! `Py_buffer` and its two slots joined the stable ABI in 3.11 exactly as 3.10 has them, and
//! `PyType_FromSpec` has taken those slots since 3.9. So `roundel.Buffer` is a subclass, made here,
//! that adds them to the class that has the methods.

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{from_ref, null, null_mut};

use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyTuple;
use roundel::buffer::ExternalRef;
use roundel::{Error, ErrorKind};

use super::Buffer;
use crate::array::dtype;
use crate::error::{is_ours, to_python};
use crate::lifecycle::Local;

const GET_SLOT: c_int = 1;
const RELEASE_SLOT: c_int = 2;

// What a consumer can ask for.
const WRITABLE: c_int = 0x1;
const FORMAT: c_int = 0x4;
const DIMS: c_int = 0x8;
const STRIDES: c_int = 0x10;
const COLUMN_MAJOR: c_int = 0x40;

const DOC: &CStr = c"An array on a device, whose data may be yet to come.

It is made by `Device.put` or `Device.execute`. NumPy, torch and JAX read it in place, through DLPack
or the buffer protocol. `await buffer` waits for its data, and so do `float`, `int` and `bool`.";

/// `Py_buffer`.
#[repr(C)]
struct View {
    data: *const u8,
    owner: *mut PyObject,
    len: isize,
    item_size: isize,
    read_only: c_int,
    rank: c_int,
    format: *const c_char,
    dims: *const isize,
    strides: *const isize,
    suboffsets: *const isize,
    internal: *mut Lent,
}

/// What a view holds until it is released.
struct Lent {
    dims_and_strides: Vec<isize>,
    _pin: Local<ExternalRef>,
}

thread_local! {
    /// The contents of the object that is being made.
    static NEWBORN: RefCell<Option<Buffer>> = const { RefCell::new(None) };
    /// What a signal handler raised while the last view was waiting, and that buffer's address.
    static INTERRUPT: RefCell<Option<(PyErr, usize)>> = const { RefCell::new(None) };
}

/// `roundel.Buffer`.
pub(crate) fn class(py: Python<'_>) -> PyResult<&Bound<'_, PyAny>> {
    static CLASS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let class = CLASS.get_or_try_init(py, || {
        let slot = |slot, pfunc| ffi::PyType_Slot { slot, pfunc };
        let mut slots = [
            slot(GET_SLOT, get as *mut c_void),
            slot(RELEASE_SLOT, release as *mut c_void),
            slot(ffi::Py_tp_doc, DOC.as_ptr().cast_mut().cast()),
            slot(0, null_mut()),
        ];
        let mut spec = ffi::PyType_Spec {
            name: c"roundel.Buffer".as_ptr(),
            basicsize: 0,
            itemsize: 0,
            flags: ffi::Py_TPFLAGS_DEFAULT as _,
            slots: slots.as_mut_ptr(),
        };
        let bases = PyTuple::new(py, [py.get_type::<Buffer>()])?;
        // SAFETY: the name is static, the slots end in zero, and a size of zero is the base's.
        let class = unsafe {
            let class = ffi::PyType_FromSpecWithBases(&raw mut spec, bases.as_ptr());
            Bound::from_owned_ptr_or_err(py, class)
        };
        class.map(Bound::unbind)
    });
    Ok(class?.bind(py))
}

/// Only a call of the class can make an instance of a subclass.
pub(super) fn instantiate(py: Python<'_>, buffer: Buffer) -> PyResult<Bound<'_, PyAny>> {
    let class = class(py)?;
    NEWBORN.set(Some(buffer));
    class.call0()
}

pub(super) fn take_newborn() -> PyResult<Buffer> {
    let message = "a Buffer is made by Device.put or Device.execute";
    NEWBORN.take().ok_or_else(|| PyTypeError::new_err(message))
}

/// NumPy drops whatever the buffer protocol raises, and goes on to `__array__`. That must not wait
/// again if the user has just pressed Ctrl-C.
pub(super) fn raise_swallowed_interrupt(buffer: &Buffer) -> PyResult<()> {
    match INTERRUPT.take() {
        Some((raised, address)) if address == from_ref(buffer).addr() => Err(raised),
        _ => Ok(()),
    }
}

fn describe(owner: &Bound<'_, PyAny>, flags: c_int) -> PyResult<View> {
    let buffer = owner.cast::<Buffer>()?.get();
    let (array, asks) = (&buffer.array, |flag| flags & flag != 0);
    let refuse = |why| PyBufferError::new_err(format!("the buffer {array} {why}"));
    if buffer.is_on_gpu() {
        return Err(refuse("is on a GPU"));
    }
    if asks(WRITABLE) {
        return Err(refuse("is read-only"));
    }
    if asks(COLUMN_MAJOR) && array.dims().iter().filter(|&&size| size > 1).count() > 1 {
        return Err(refuse("is row-major"));
    }
    let format = dtype::names(array.dtype()).format;
    if format.is_none() && (asks(FORMAT) || array.dtype().is_packed()) {
        return Err(refuse(
            "has elements that the buffer protocol cannot describe",
        ));
    }
    let py = owner.py();
    let (bytes, pin) = buffer.pin(py, None).inspect_err(|error| {
        if !is_ours(py, error) {
            INTERRUPT.set(Some((error.clone_ref(py), from_ref(buffer).addr())));
        }
    })?;
    let (rank, item_size) = (array.dims().len(), array.dtype().host_bytes() as isize);
    let sizes = array.dims().iter().map(|&size| size as isize);
    let strides = (1..=rank).map(|axis| sizes.clone().skip(axis).product::<isize>() * item_size);
    let lent = Box::new(Lent {
        dims_and_strides: sizes.clone().chain(strides).collect(),
        _pin: Local::new(pin),
    });
    let list = |flag, start| match asks(flag) && rank > 0 {
        true => lent.dims_and_strides[start..].as_ptr(),
        false => null(),
    };
    Ok(View {
        data: bytes.cast(),
        owner: owner.clone().into_ptr(),
        len: bytes.len() as isize,
        item_size,
        read_only: 1,
        rank: if asks(DIMS) { rank as c_int } else { 1 },
        format: format.filter(|_| asks(FORMAT)).map_or(null(), CStr::as_ptr),
        dims: list(DIMS, 0),
        strides: list(STRIDES, rank),
        suboffsets: null(),
        internal: Box::into_raw(lent),
    })
}

/// # Safety
/// The interpreter calls it, with a live object and room for a view.
unsafe extern "C" fn get(owner: *mut PyObject, view: *mut View, flags: c_int) -> c_int {
    Python::attach(|py| {
        INTERRUPT.take();
        // SAFETY: the object is alive.
        let owner = unsafe { Bound::from_borrowed_ptr(py, owner) };
        let panicked = Error::new(ErrorKind::Panicked, "exporting a buffer panicked");
        let described = catch_unwind(AssertUnwindSafe(|| describe(&owner, flags)));
        match described.unwrap_or_else(|_| Err(to_python(py, &panicked))) {
            Ok(described) => {
                // SAFETY: the view is ours to fill.
                unsafe { view.write(described) };
                0
            }
            Err(error) => {
                error.restore(py);
                // SAFETY: as above.
                unsafe { (*view).owner = null_mut() };
                -1
            }
        }
    })
}

/// # Safety
/// The interpreter calls it once for each view that [`get`] filled.
unsafe extern "C" fn release(_owner: *mut PyObject, view: *mut View) {
    // SAFETY: a consumer leaves this field alone.
    let lent = unsafe { Box::from_raw((*view).internal) };
    // Memory that was shared goes back to its owner at once only if pyo3 knows that we have the GIL.
    Python::try_attach(|_| drop(lent));
}
