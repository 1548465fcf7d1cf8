//! Reductions that are done in stages, with the rules of one that is done at once.
//!
//! Between the stages a value may need a wider type than its own: a narrow float is rounded only once,
//! and the sum of an average is exact for integers and is divided only once.

use super::float::Float;
use super::float_mode::Standard;
use super::isa::Portable;
use super::{DType, F8E4M3FN, F8E5M2, Kernel, Reduce, bf16, f16};
use crate::Result;
use bytemuck::Pod;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use smallvec::SmallVec;

/// Wide values are finished this many bytes at a time, on the stack.
const BATCH_BYTES: usize = 4096;

/// A reduction over `ranks` values, of which each stage folds some.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Partial {
    dtype: DType,
    reduce: Reduce,
    ranks: usize,
    /// Folds the values between the stages.
    kernel: Kernel,
    /// How many times longer those are.
    growth: usize,
}

impl Partial {
    pub(crate) fn new(dtype: DType, reduce: Reduce, ranks: usize) -> Result<Self> {
        use {DType as D, Reduce as R};
        let (wide, bytes) = match (dtype, reduce) {
            (D::F8E4M3FN | D::F8E5M2 | D::F16 | D::BF16, R::Sum | R::Average | R::Product) => {
                (D::F32, 4)
            }
            (D::F32 | D::F64 | D::C64 | D::C128, _) => (dtype, dtype.host_bytes()),
            // The two halves are summed apart.
            (D::I64 | D::U64, R::Average) => (D::I64, 16),
            (_, R::Average) => (D::I64, 8),
            _ => (dtype, dtype.host_bytes()),
        };
        let stage = if reduce == R::Average { R::Sum } else { reduce };
        Ok(Self {
            dtype,
            reduce,
            ranks,
            kernel: Kernel::new(wide, stage)?,
            growth: bytes / dtype.host_bytes(),
        })
    }

    /// Folds the values between the stages.
    pub(crate) fn kernel(self) -> Kernel {
        self.kernel
    }

    pub(crate) fn widens(self) -> bool {
        self.growth > 1
    }

    pub(crate) fn wide_bytes(self, bytes: usize) -> usize {
        bytes * self.growth
    }

    /// The bytes of as many whole elements as fit in `wide_bytes` once they are widened.
    pub(crate) fn narrow_bytes(self, wide_bytes: usize) -> usize {
        wide_bytes / self.growth / self.dtype.host_bytes() * self.dtype.host_bytes()
    }

    /// Converts elements to the values that the first stage folds.
    pub(crate) fn widen(self, from: &[u8], into: &mut [u8]) {
        assert_eq!(into.len(), self.wide_bytes(from.len()));
        let halves = |value: i128| [(value >> 32) as i64, i64::from(value as u32)];
        let (spare, signed) = (64 - self.dtype.bits().min(64), self.is_signed());
        let extend = |bits: u64| match signed {
            true => (bits << spare) as i64 >> spare,
            false => (bits << spare >> spare) as i64,
        };
        let _mode = Standard::enter();
        match (self.dtype, self.dtype.host_bytes()) {
            _ if !self.widens() => into.copy_from_slice(from),
            (DType::F8E4M3FN, _) => widen_floats::<F8E4M3FN>(from, into),
            (DType::F8E5M2, _) => widen_floats::<F8E5M2>(from, into),
            (DType::BF16, _) => widen_floats::<bf16>(from, into),
            (DType::F16, _) => convert_batches(from, into, |bits: &[u16], values: &mut [f32]| {
                bits.reinterpret_cast::<f16>().convert_to_f32_slice(values);
            }),
            (DType::I64, _) => convert(from, into, |value: i64| halves(value.into())),
            (DType::U64, _) => convert(from, into, |value: u64| halves(value.into())),
            (_, 1) => convert(from, into, |bits: u8| extend(bits.into())),
            (_, 2) => convert(from, into, |bits: u16| extend(bits.into())),
            _ => convert(from, into, |bits: u32| extend(bits.into())),
        }
    }

    /// Folds the values in `sources`, for a later stage.
    pub(crate) fn combine(self, sources: &[&[u8]], into: &mut [u8]) {
        assert!(!sources.is_empty() && sources.iter().all(|source| source.len() == into.len()));
        let sources: SmallVec<[_; 16]> = sources.iter().map(|source| source.as_ptr()).collect();
        let count = into.len() / self.kernel.dtype.host_bytes();
        // SAFETY: the slices are borrowed, and each has that many elements.
        unsafe { self.kernel.fold(&sources, &[into.as_mut_ptr()], count) };
    }

    /// The last stage: folds the values in `sources` to elements.
    pub(crate) fn finish(self, sources: &[&[u8]], into: &mut [u8]) {
        if !self.widens() && self.reduce != Reduce::Average {
            return self.combine(sources, into);
        }
        let (mut batch, _mode) = ([0; BATCH_BYTES], Standard::enter());
        for (index, into) in into.chunks_mut(self.narrow_bytes(BATCH_BYTES)).enumerate() {
            let totals = &mut batch[..self.wide_bytes(into.len())];
            let parts = sources
                .iter()
                .map(|source| &source[index * BATCH_BYTES..][..totals.len()]);
            self.combine(&parts.collect::<SmallVec<[_; 16]>>(), totals);
            self.narrow(totals, into);
        }
    }

    fn is_signed(self) -> bool {
        use DType::{I1, I2, I4, I8, I16, I32, I64};
        matches!(self.dtype, I1 | I2 | I4 | I8 | I16 | I32 | I64)
    }

    fn narrow(self, totals: &[u8], into: &mut [u8]) {
        let divisor = match self.reduce {
            Reduce::Average => self.ranks,
            _ => 1,
        };
        let mask = u64::MAX >> (64 - self.dtype.bits().min(64));
        let mean = |total: i64| (total / divisor as i64) as u64 & mask;
        match (self.dtype, self.dtype.host_bytes()) {
            (DType::F8E4M3FN, _) => narrow_floats::<F8E4M3FN>(totals, into, divisor),
            (DType::F8E5M2, _) => narrow_floats::<F8E5M2>(totals, into, divisor),
            (DType::BF16, _) => narrow_floats::<bf16>(totals, into, divisor),
            (DType::F32 | DType::C64, _) => narrow_floats::<f32>(totals, into, divisor),
            (DType::F64 | DType::C128, _) => narrow_floats::<f64>(totals, into, divisor),
            // The stage's own NaNs are canonical, and stay so.
            (DType::F16, _) => convert_batches(totals, into, |totals: &[f32], bits: &mut [u16]| {
                let means: [f32; BATCH] = std::array::from_fn(|at| totals[at] / divisor as f32);
                (bits.reinterpret_cast_mut::<f16>()).convert_from_f32_slice(&means);
            }),
            (_, 1) => convert(totals, into, |total| mean(total) as u8),
            (_, 2) => convert(totals, into, |total| mean(total) as u16),
            (_, 4) => convert(totals, into, |total| mean(total) as u32),
            _ => convert(totals, into, |[high, low]: [i64; 2]| {
                (((i128::from(high) << 32) + i128::from(low)) / divisor as i128) as u64
            }),
        }
    }
}

fn widen_floats<T: Float<Wide = f32>>(from: &[u8], into: &mut [u8]) {
    convert(from, into, |bits| T::widen(Portable, [bits]));
}

fn narrow_floats<T: Float>(totals: &[u8], into: &mut [u8], divisor: usize) {
    let divisor: T::Wide = num_traits::cast(divisor).expect("any count is near some float");
    convert(totals, into, |total: T::Wide| {
        T::narrow(Portable, [total / divisor])[0]
    });
}

#[inline(always)]
fn convert<A: Pod, B: Pod>(from: &[u8], into: &mut [u8], each: impl Fn(A) -> B) {
    let pairs = (from.chunks_exact(size_of::<A>())).zip(into.chunks_exact_mut(size_of::<B>()));
    for (from, into) in pairs {
        into.copy_from_slice(bytemuck::bytes_of(&each(bytemuck::pod_read_unaligned(
            from,
        ))));
    }
}

const BATCH: usize = 256;

/// As [`convert`], for a function of aligned slices, each [`BATCH`] long.
fn convert_batches<A: Pod, B: Pod>(from: &[u8], into: &mut [u8], each: impl Fn(&[A], &mut [B])) {
    let (mut before, mut after) = ([A::zeroed(); BATCH], [B::zeroed(); BATCH]);
    let pairs = (from.chunks(size_of_val(&before))).zip(into.chunks_mut(size_of_val(&after)));
    for (from, into) in pairs {
        bytemuck::cast_slice_mut(&mut before)[..from.len()].copy_from_slice(from);
        each(&before, &mut after);
        into.copy_from_slice(&bytemuck::cast_slice(&after)[..into.len()]);
    }
}
