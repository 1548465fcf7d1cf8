//! The operands and results of a call, as checked slices.

use std::ffi::c_int;
use std::slice;

use roundel::{DType, Error, ErrorKind, Result};
use smallvec::SmallVec;

use super::abi;

/// Memory that XLA has lent to one call. A token has no type and no bytes.
#[derive(Clone, Copy)]
struct Array<'a> {
    dtype: Option<DType>,
    dims: &'a [i64],
    data: *mut u8,
    len: usize,
}

/// A call's arrays, which are its alone until the handler returns.
pub(super) struct Arrays<'a> {
    operands: SmallVec<[Array<'a>; 8]>,
    results: SmallVec<[Array<'a>; 8]>,
}

impl<'a> Arrays<'a> {
    /// # Safety
    ///
    /// `frame` came from XLA in the execute stage, and this is the only value made from it.
    pub(super) unsafe fn of(frame: &'a abi::CallFrame) -> Result<Self> {
        let (args, rets) = (&frame.args, &frame.rets);
        // SAFETY: each list has `size` types and as many pointers.
        unsafe {
            Ok(Self {
                operands: list(args.size, args.types, args.args, abi::ARG_BUFFER)?,
                results: list(rets.size, rets.types, rets.rets, abi::RET_BUFFER)?,
            })
        }
    }

    /// The bytes of an operand, which must be of `dtype`.
    pub(super) fn operand(&self, index: usize, dtype: DType) -> Result<&[u8]> {
        let array = find(&self.operands, index, dtype)?;
        // SAFETY: the memory is the call's, and is written only through `&mut self`.
        Ok(unsafe { slice::from_raw_parts(array.data, array.len) })
    }

    /// The bytes of a result, which must be of `dtype`.
    pub(super) fn result(&mut self, index: usize, dtype: DType) -> Result<&mut [u8]> {
        let array = find(&self.results, index, dtype)?;
        // SAFETY: the memory is the call's, and `&mut self` excludes every other slice of it.
        Ok(unsafe { slice::from_raw_parts_mut(array.data, array.len) })
    }

    /// The dimensions of the last operand.
    pub(super) fn last_dims(&self) -> Result<SmallVec<[usize; 4]>> {
        let dims = self.operands.last().ok_or_else(malformed)?.dims;
        Ok(dims.iter().map(|&size| size as usize).collect())
    }

    /// The last operand and the last result together, with the type that they share.
    pub(super) fn last_pair(&mut self) -> Result<(DType, &[u8], &mut [u8])> {
        let input = self.operands.last().ok_or_else(malformed)?;
        let dtype = input.dtype.ok_or_else(malformed)?;
        let output = find(&self.results, self.results.len().wrapping_sub(1), dtype)?;
        let ends_before = |a: &Array<'_>, b: &Array<'_>| a.data.addr() + a.len <= b.data.addr();
        if !(ends_before(input, &output) || ends_before(&output, input)) {
            return Err(malformed());
        }
        // SAFETY: as for `result`, and the two do not overlap.
        unsafe {
            let output = slice::from_raw_parts_mut(output.data, output.len);
            Ok((dtype, slice::from_raw_parts(input.data, input.len), output))
        }
    }
}

/// The error for a call that `roundel.jax` did not make.
#[cold]
pub(super) fn malformed() -> Error {
    let message = "the call does not have the operands, results and attributes of its handler";
    Error::new(ErrorKind::InvalidArgument, message)
}

fn find<'a>(arrays: &[Array<'a>], index: usize, dtype: DType) -> Result<Array<'a>> {
    let found = arrays.get(index).filter(|array| array.dtype == Some(dtype));
    found.copied().ok_or_else(malformed)
}

/// The `size` values at `start`, which may be null if there are none.
///
/// # Safety
///
/// They are valid, and unchanged, for `'a`.
pub(super) unsafe fn counted<'a, T>(start: *const T, size: i64) -> &'a [T] {
    match usize::try_from(size) {
        // SAFETY: the caller's promise.
        Ok(size @ 1..) => unsafe { slice::from_raw_parts(start, size) },
        _ => &[],
    }
}

/// # Safety
///
/// There are `size` of both `kinds` and `buffers`, and those of `buffer_kind` are buffers that
/// are valid for `'a`.
unsafe fn list<'a>(
    size: i64,
    kinds: *const c_int,
    buffers: *const *const abi::Buffer,
    buffer_kind: c_int,
) -> Result<SmallVec<[Array<'a>; 8]>> {
    // SAFETY: the caller's promise.
    let (kinds, buffers) = unsafe { (counted(kinds, size), counted(buffers, size)) };
    let mut arrays = SmallVec::new();
    for (&kind, &buffer) in kinds.iter().zip(buffers) {
        if kind != buffer_kind {
            return Err(malformed());
        }
        // SAFETY: it is a buffer, which has `rank` dimensions.
        let (buffer, dims) = unsafe { (&*buffer, counted((*buffer).dims, (*buffer).rank)) };
        let dtype = dtype(buffer.dtype)?;
        let len = dims.iter().product::<i64>() as usize * dtype.map_or(0, DType::host_bytes);
        let data = match len {
            0 => std::ptr::dangling_mut(),
            _ => buffer.data,
        };
        arrays.push(Array {
            dtype,
            dims,
            data,
            len,
        });
    }
    Ok(arrays)
}

fn dtype(code: c_int) -> Result<Option<DType>> {
    Ok(Some(match code {
        abi::TOKEN => return Ok(None),
        abi::PRED => DType::Bool,
        abi::S8 => DType::I8,
        abi::S16 => DType::I16,
        abi::S32 => DType::I32,
        abi::S64 => DType::I64,
        abi::U8 => DType::U8,
        abi::U16 => DType::U16,
        abi::U32 => DType::U32,
        abi::U64 => DType::U64,
        abi::F8E4M3FN => DType::F8E4M3FN,
        abi::F8E5M2 => DType::F8E5M2,
        abi::F16 => DType::F16,
        abi::BF16 => DType::BF16,
        abi::F32 => DType::F32,
        abi::F64 => DType::F64,
        abi::C64 => DType::C64,
        abi::C128 => DType::C128,
        _ => {
            let message = format!("XLA's element type {code} is not supported");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
    }))
}
