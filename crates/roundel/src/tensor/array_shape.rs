//! The shape of one array.

use super::{DType, Element, PackOrder};
use crate::{Error, Result};
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

/// Shapes of up to this many dimensions are cloned without touching a reference count.
const INLINE_RANK: usize = 4;
/// The bytes of each size that follows the data of a dynamic array.
const SIZE_BYTES: usize = size_of::<u32>();

/// An element type and dimensions, in row-major order.
///
/// A *dynamic* dimension has only an upper bound. Such an array is allocated at its bounds and
/// followed by one native-endian `u32` for each dimension, giving its real size. The real elements
/// lie together at the start, in row-major order.
///
/// Sizes are checked when a shape is made, so none of its byte counts can overflow.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct ArrayShape {
    dims: Dims,
    element_count: usize,
    /// Bit `i` is set if dimension `i` is dynamic.
    dynamic: u64,
    dtype: DType,
    pack_order: PackOrder,
}

/// The tag is a whole word. Every enum around a shape, such as a `Result<Buffer>`, keeps its own tag
/// there, and around a one-byte tag they are moved in overlapping pieces that stall the processor.
#[derive(Clone, PartialEq, Eq, Hash)]
#[repr(usize)]
enum Dims {
    Inline(usize, [usize; INLINE_RANK]),
    Shared(Arc<[usize]>),
}

impl ArrayShape {
    /// The most dimensions that an array can have.
    pub const MAX_DIMS: usize = 64;
    /// The most bytes that an array can take on the host. Dimensions of zero count as one here.
    pub const MAX_BYTES: usize = isize::MAX as usize - Self::MAX_DIMS * SIZE_BYTES;

    /// An array of `T`. With no dimensions it is a scalar.
    pub fn of<T: Element>(dims: impl AsRef<[usize]>) -> Result<Self> {
        Self::checked(T::DTYPE, dims.as_ref())
    }

    /// An array whose element type is known only at run time.
    pub fn new(dtype: DType, dims: impl AsRef<[usize]>) -> Result<Self> {
        Self::checked(dtype, dims.as_ref())
    }

    fn checked(dtype: DType, dims: &[usize]) -> Result<Self> {
        let rank = dims.len();
        if rank > Self::MAX_DIMS {
            return Err(too_many_dimensions());
        }
        let bytes = (dims.iter()).try_fold(dtype.host_bytes(), |bytes, &dim| {
            bytes.checked_mul(dim.max(1))
        });
        if bytes.is_none_or(|bytes| bytes > Self::MAX_BYTES) {
            return Err(Error::invalid(format!(
                "an array of {dtype} with dimensions {dims:?} is past the limit of {} bytes",
                Self::MAX_BYTES
            )));
        }
        Ok(Self {
            dims: if rank <= INLINE_RANK {
                let padded = std::array::from_fn(|axis| dims.get(axis).copied().unwrap_or(0));
                Dims::Inline(rank, padded)
            } else {
                Dims::Shared(dims.into())
            },
            element_count: dims.iter().product(),
            dynamic: 0,
            dtype,
            pack_order: PackOrder::default(),
        })
    }

    /// Makes the dimensions at `axes` dynamic, with their present sizes as upper bounds.
    pub fn with_dynamic(mut self, axes: impl AsRef<[usize]>) -> Result<Self> {
        for &axis in axes.as_ref() {
            if axis >= self.rank() {
                return Err(Error::invalid(format!("{self} has no dimension {axis}")));
            }
            self.dynamic |= 1 << axis;
        }
        if self.is_dynamic() && self.dims().iter().any(|&dim| u32::try_from(dim).is_err()) {
            return Err(Error::invalid(format!(
                "the dimensions of a dynamic shape must fit 32 bits, found {self}"
            )));
        }
        Ok(self)
    }

    /// Sets how sub-byte elements are packed. It has no effect on wider ones.
    #[must_use]
    pub fn with_pack_order(mut self, order: PackOrder) -> Self {
        if self.dtype.is_packed() {
            self.pack_order = order;
        }
        self
    }

    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each dimension, or its bound if it is dynamic.
    #[inline]
    pub fn dims(&self) -> &[usize] {
        match &self.dims {
            Dims::Inline(rank, dims) => &dims[..*rank],
            Dims::Shared(dims) => dims,
        }
    }

    /// The number of dimensions.
    #[inline]
    pub(crate) fn rank(&self) -> usize {
        self.dims().len()
    }

    /// How sub-byte elements are packed.
    pub fn pack_order(&self) -> PackOrder {
        self.pack_order
    }

    /// Whether any dimension is dynamic.
    #[inline]
    pub fn is_dynamic(&self) -> bool {
        self.dynamic != 0
    }

    /// Whether there is a dimension `axis` and it is dynamic.
    pub fn is_dynamic_dim(&self, axis: usize) -> bool {
        axis < Self::MAX_DIMS && self.dynamic >> axis & 1 != 0
    }

    /// The number of elements, with dynamic dimensions at their bounds.
    #[inline]
    pub fn element_count(&self) -> usize {
        self.element_count
    }

    /// The bytes that the elements take on the host, where sub-byte ones take a byte each.
    #[inline]
    pub fn host_bytes(&self) -> usize {
        self.element_count * self.dtype.host_bytes()
    }

    /// The bytes that the elements take in a buffer, where sub-byte ones are packed.
    #[inline]
    pub fn data_bytes(&self) -> usize {
        match self.dtype.bits() {
            bits @ ..8 => self.element_count.div_ceil(8 / bits),
            _ => self.host_bytes(),
        }
    }

    /// The bytes of a buffer: the data, then the sizes if the shape is dynamic.
    #[inline]
    pub fn stored_bytes(&self) -> usize {
        self.data_bytes() + usize::from(self.is_dynamic()) * self.rank() * SIZE_BYTES
    }

    /// Records the real `sizes` of all dimensions in `stored`, the whole memory of such an array.
    pub(crate) fn write_sizes(&self, stored: &mut [u8], sizes: &[usize]) -> Result<()> {
        self.check_stored(stored)?;
        self.check_sizes(sizes)?;
        let (slots, _) = stored[self.data_bytes()..].as_chunks_mut();
        for (slot, &size) in slots.iter_mut().zip(sizes) {
            *slot = (size as u32).to_ne_bytes();
        }
        Ok(())
    }

    /// The static shape that `stored`, the whole memory of such an array, really has.
    ///
    /// Fails if a recorded size exceeds its bound, or differs from a dimension that is not dynamic.
    pub(crate) fn logical(&self, stored: &[u8]) -> Result<Self> {
        self.check_stored(stored)?;
        if !self.is_dynamic() {
            return Ok(self.clone());
        }
        let (slots, _) = stored[self.data_bytes()..].as_chunks();
        let sizes = slots.iter().map(|&slot| u32::from_ne_bytes(slot) as usize);
        let sizes: smallvec::SmallVec<[usize; INLINE_RANK]> = sizes.collect();
        self.with_sizes(&sizes)
    }

    /// The static shape of such an array whose dimensions have these real `sizes`.
    pub(crate) fn with_sizes(&self, sizes: &[usize]) -> Result<Self> {
        self.check_sizes(sizes)?;
        Ok(Self::checked(self.dtype, sizes)?.with_pack_order(self.pack_order))
    }

    fn check_stored(&self, stored: &[u8]) -> Result<()> {
        let (expected, found) = (self.stored_bytes(), stored.len());
        if expected == found {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "{self} is stored in {expected} bytes, found {found}"
        )))
    }

    fn check_sizes(&self, sizes: &[usize]) -> Result<()> {
        let fits =
            |(axis, (size, bound))| size == bound || size < bound && self.is_dynamic_dim(axis);
        if sizes.len() == self.rank() && sizes.iter().zip(self.dims()).enumerate().all(fits) {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "the sizes {sizes:?} do not fit the bounds of {self}"
        )))
    }
}

fn too_many_dimensions() -> Error {
    Error::invalid(format!(
        "an array can have at most {} dimensions",
        ArrayShape::MAX_DIMS
    ))
}

const BOUND: &str = "<=";
const HIGH_FIRST: &str = "{high-first}";

/// Prints `f32[2,<=3]`, or `u4[8]{high-first}` where the pack order is not the default.
impl fmt::Display for ArrayShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}[", self.dtype)?;
        for (axis, dim) in self.dims().iter().enumerate() {
            let comma = if axis > 0 { "," } else { "" };
            let bound = if self.is_dynamic_dim(axis) { BOUND } else { "" };
            write!(f, "{comma}{bound}{dim}")?;
        }
        f.write_str("]")?;
        match self.pack_order {
            PackOrder::LowFirst => Ok(()),
            PackOrder::HighFirst => f.write_str(HIGH_FIRST),
        }
    }
}

impl fmt::Debug for ArrayShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Reads what `Display` prints.
impl FromStr for ArrayShape {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        let malformed = || expected("an array such as f32[2,<=3]", text);
        let (array, order) = match text.strip_suffix(HIGH_FIRST) {
            Some(array) => (array, PackOrder::HighFirst),
            None => (text, PackOrder::LowFirst),
        };
        let parts = array
            .strip_suffix(']')
            .and_then(|rest| rest.split_once('['));
        let (dtype, list) = parts.ok_or_else(malformed)?;
        let (mut dims, mut dynamic) = (Vec::new(), Vec::new());
        for dim in list.trim().split_terminator(',').map(str::trim) {
            if dims.len() == Self::MAX_DIMS {
                return Err(too_many_dimensions());
            }
            let bound = dim
                .strip_prefix(BOUND)
                .inspect(|_| dynamic.push(dims.len()));
            dims.push(
                bound
                    .unwrap_or(dim)
                    .trim()
                    .parse()
                    .map_err(|_| malformed())?,
            );
        }
        let shape = Self::new(dtype.trim().parse()?, dims)?;
        shape.with_pack_order(order).with_dynamic(dynamic)
    }
}

/// The error for a shape's text, quoting only the start of what was `found`.
pub(super) fn expected(what: &str, found: &str) -> Error {
    Error::invalid(format!("expected {what}, found \"{found:.60}\""))
}
