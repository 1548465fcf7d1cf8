//! DLPack, both ways, in its versioned form and in the older one that JAX speaks.

use std::any::Any;
use std::ffi::{CStr, c_void};

use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyCapsule, PyTuple};
use roundel::tensor::ArrayShape;
use roundel::{Error, ErrorKind, Result};

use super::{Array, dtype};
use crate::error::{OrRaise, invalid};
use crate::lifecycle::{self, Local};

/// A kind of device, and its number.
pub(crate) type Place = [i32; 2];

pub(crate) const HOST: Place = [1, 0];
/// The kinds of device whose memory the host can address: itself, and what CUDA or ROCm has pinned.
const HOST_KINDS: [i32; 3] = [1, 3, 11];

/// 1.1 added the 8-bit floats.
const VERSION: [u32; 2] = [1, 1];
const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;
const SUBBYTE_PADDED: u64 = 4;

/// DLPack's `DLTensor`.
#[repr(C)]
pub(crate) struct Tensor {
    pub(crate) data: *mut u8,
    pub(crate) place: Place,
    pub(crate) rank: i32,
    pub(crate) code: u8,
    pub(crate) bits: u8,
    pub(crate) lanes: u16,
    pub(crate) dims: *const i64,
    /// In elements. Null means row-major.
    pub(crate) strides: *const i64,
    pub(crate) byte_offset: u64,
}

#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
    flags: u64,
    tensor: Tensor,
}

#[repr(C)]
struct Legacy {
    tensor: Tensor,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

/// What a capsule points to.
trait Managed: Sized {
    /// The capsule's name, until a consumer takes it over.
    const NAME: &'static CStr;
}

impl Managed for Versioned {
    const NAME: &'static CStr = c"dltensor_versioned";
}

impl Managed for Legacy {
    const NAME: &'static CStr = c"dltensor";
}

/// The memory that `export`, a bound `__dlpack__`, gives.
///
/// The capsule is kept and not consumed. Its destructor then frees the tensor, under the GIL.
pub(super) fn read(export: &Bound<'_, PyAny>) -> PyResult<Array> {
    let (py, [major, minor]) = (export.py(), VERSION);
    let keywords = [("max_version", (major, minor))].into_py_dict(py)?;
    let ask = |keywords| lifecycle::call(export, &PyTuple::empty(py), keywords);
    let capsule = match ask(Some(&keywords)) {
        Err(error) if error.is_instance_of::<PyTypeError>(py) => ask(None),
        answer => answer,
    };
    let capsule = capsule?.cast_into::<PyCapsule>()?;
    let (tensor, flags) = if capsule.is_valid_checked(Some(Versioned::NAME)) {
        let managed = capsule.pointer_checked(Some(Versioned::NAME))?;
        // SAFETY: the name vouches for the pointer, and every version starts with its number.
        let [found, _] = unsafe { managed.cast::<[u32; 2]>().read() };
        if found != major {
            let message = format!("expected DLPack version {major}, found {found}");
            return Err(PyBufferError::new_err(message));
        }
        // SAFETY: this is the layout of that version, and the capsule keeps it alive.
        let managed = unsafe { managed.cast::<Versioned>().as_ref() };
        (&managed.tensor, managed.flags)
    } else {
        let managed = capsule.pointer_checked(Some(Legacy::NAME))?;
        // This form cannot say that it is read-only, and JAX's arrays are.
        // SAFETY: the name vouches for the pointer, and the capsule keeps it alive.
        (
            unsafe { &managed.cast::<Legacy>().as_ref().tensor },
            READ_ONLY,
        )
    };
    tensor.read(flags, capsule.into_any().unbind()).or_raise(py)
}

impl Tensor {
    fn read(&self, flags: u64, owner: Py<PyAny>) -> Result<Array> {
        let unsupported = |message| Error::new(ErrorKind::Unsupported, message);
        let Self {
            code,
            bits,
            lanes,
            place: [kind, _],
            ..
        } = *self;
        if !HOST_KINDS.contains(&kind) {
            let message = format!("expected host memory, found DLPack device type {kind}");
            return Err(unsupported(message));
        }
        let is_packed = bits < 8 && flags & SUBBYTE_PADDED == 0;
        let names = (dtype::NAMES.iter())
            .find(|names| (names.dlpack, names.dtype.bits(), 1) == (code, bits.into(), lanes))
            .filter(|_| !is_packed);
        let unknown = || format!("cannot read DLPack type {code} of {bits} bits and {lanes} lanes");
        let dtype = names.ok_or_else(|| unsupported(unknown()))?.dtype;

        let malformed = || invalid("a DLPack tensor has impossible dimensions or strides");
        let dims = self.list(self.dims, |size| usize::try_from(size).ok());
        let shape = ArrayShape::new(dtype, dims.ok_or_else(malformed)?)?;
        let in_bytes = |stride: i64| {
            stride
                .checked_mul(dtype.host_bytes() as i64)?
                .try_into()
                .ok()
        };
        let strides = (!self.strides.is_null()).then(|| self.list(self.strides, in_bytes));
        let strides = strides.map(|it| it.ok_or_else(malformed)).transpose()?;
        let first = self.data.wrapping_add(self.byte_offset as usize);
        let writable = flags & (READ_ONLY | IS_COPIED) == 0;
        // SAFETY: the producer vouches for the memory until the capsule is destroyed.
        unsafe { Array::new(owner, shape, first, strides.as_deref(), writable) }
    }

    /// Converts `values`, which are the dimensions or the strides.
    fn list<T>(&self, values: *const i64, convert: impl Fn(i64) -> Option<T>) -> Option<Vec<T>> {
        let rank = usize::try_from(self.rank).ok()?;
        if rank > ArrayShape::MAX_DIMS || rank > 0 && values.is_null() {
            return None;
        }
        // SAFETY: the producer gives one value for each dimension.
        (0..rank)
            .map(|axis| convert(unsafe { values.add(axis).read() }))
            .collect()
    }
}

/// Memory for a consumer, in a buffer's stored form.
pub(crate) struct Export<'a> {
    pub(crate) shape: &'a ArrayShape,
    /// Stays valid while `keeper` lives.
    pub(crate) data: *const u8,
    pub(crate) place: Place,
    pub(crate) is_copy: bool,
    pub(crate) writable: bool,
    /// Dropped on whichever thread the consumer chooses, with or without the GIL.
    pub(crate) keeper: Box<dyn Any + Send>,
}

/// One allocation for all that a consumer holds. The pointer that it gets is to the first field.
#[repr(C)]
struct Lent<M> {
    managed: M,
    dims_and_strides: Vec<i64>,
    keeper: Local<Box<dyn Any + Send>>,
}

/// Whether a consumer that gives this `max_version=` takes the versioned form.
pub(crate) fn is_versioned(max_version: Option<(u32, u32)>) -> bool {
    max_version.is_some_and(|(major, _)| major >= 1)
}

impl Export<'_> {
    pub(crate) fn into_capsule(
        self,
        py: Python<'_>,
        versioned: bool,
    ) -> PyResult<Bound<'_, PyAny>> {
        let (dims, dtype) = (self.shape.dims(), self.shape.dtype());
        let sizes = dims.iter().map(|&size| size as i64);
        let strides = (1..=dims.len()).map(|axis| sizes.clone().skip(axis).product());
        let lists: Vec<i64> = sizes.clone().chain(strides).collect();
        let tensor = Tensor {
            data: self.data.cast_mut(),
            place: self.place,
            rank: dims.len() as i32,
            code: dtype::names(dtype).dlpack,
            bits: dtype.bits() as u8,
            lanes: 1,
            dims: lists.as_ptr(),
            strides: lists[dims.len()..].as_ptr(),
            byte_offset: 0,
        };
        let context = std::ptr::null_mut();
        if !versioned {
            let deleter = Some(delete::<Legacy> as _);
            return lend(
                py,
                Legacy {
                    tensor,
                    context,
                    deleter,
                },
                lists,
                self.keeper,
            );
        }
        let managed = Versioned {
            version: VERSION,
            context,
            deleter: Some(delete),
            flags: (IS_COPIED * u64::from(self.is_copy)) | (READ_ONLY * u64::from(!self.writable)),
            tensor,
        };
        lend(py, managed, lists, self.keeper)
    }
}

fn lend<M: Managed>(
    py: Python<'_>,
    managed: M,
    dims_and_strides: Vec<i64>,
    keeper: Box<dyn Any + Send>,
) -> PyResult<Bound<'_, PyAny>> {
    let keeper = Local::new(keeper);
    let lent = Box::into_raw(Box::new(Lent {
        managed,
        dims_and_strides,
        keeper,
    }));
    // SAFETY: the name is static, and the call gives a new reference or null.
    let capsule = unsafe {
        let capsule = ffi::PyCapsule_New(lent.cast(), M::NAME.as_ptr(), Some(destroy::<M>));
        Bound::from_owned_ptr_or_err(py, capsule)
    };
    // SAFETY: with no capsule, nobody else has the pointer.
    capsule.inspect_err(|_| unsafe { delete::<M>(lent.cast()) })
}

/// # Safety
/// `managed` came from [`lend`], and is not used again.
unsafe extern "C" fn delete<M>(managed: *mut M) {
    // SAFETY: it is the first field of a box.
    drop(unsafe { Box::from_raw(managed.cast::<Lent<M>>()) });
}

/// # Safety
/// `capsule` came from [`lend`], and is being destroyed.
unsafe extern "C" fn destroy<M: Managed>(capsule: *mut ffi::PyObject) {
    // SAFETY: a consumer that takes on the duty to delete the tensor renames the capsule.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, M::NAME.as_ptr()) != 0 {
            delete::<M>(ffi::PyCapsule_GetPointer(capsule, M::NAME.as_ptr()).cast());
        }
    }
}
