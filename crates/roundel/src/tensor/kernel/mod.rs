//! The reduction kernels.
//!
//! Each reduction is written once, as a [`Fold`] over a block of lanes. [`fold_range`] is the one
//! loop around them, and `isa` compiles it for each instruction set. All paths run the same
//! arithmetic in the same order, which is why they give the same bits. The exception is `fp8_pair`,
//! which has so few inputs that the tests try them all.
//!
//! Everyone pays for these instances at compile time, so variants that differ only by a constant
//! (signed or not, min or max, sub-byte or not) share one, and take the constant at run time.

mod average;
mod divisor;
mod float;
mod float_mode;
#[cfg(target_arch = "x86_64")]
mod fp8_pair;
#[cfg(target_arch = "x86_64")]
mod fp8_tables;
mod integer;
mod isa;
#[cfg(not(roundel_loom))]
mod partial;
#[cfg(all(test, not(roundel_loom)))]
mod serial;
#[cfg(all(test, not(roundel_loom)))]
mod tests;
#[cfg(target_arch = "x86_64")]
mod vbmi;

use super::{DType, F8E4M3FN, F8E5M2, Reduce, bf16, f16};
use crate::{Error, ErrorKind, Result};
use average::{Average, LongAverage, Midpoint, SplitAverage};
use bytemuck::Pod;
use divisor::MOST;
use float::{ComplexProduct, FloatExtreme, FloatProduct, FloatSum};
use integer::{Add, And, Extreme, Logical, Multiply, Or, Wrapping, Xor};
use isa::{Isa, Portable};
use std::ops::Range;
use std::sync::LazyLock;
#[cfg(not(roundel_loom))]
pub(crate) use {isa::simd_path, partial::Partial};

/// The bytes of accumulators in a block. They must fit the vector registers, and should be enough
/// to hide the loops over sources and outputs.
const BLOCK_BYTES: usize = 256;
/// The lanes in the smaller blocks that take what whole ones leave over.
const SHORT_BLOCK: usize = 8;
const CACHE_LINE: usize = 64;
/// From this many bytes up, it pays to start the blocks on a cache line.
const ALIGN_FROM: usize = 2048;
const PREFETCH_DISTANCE: usize = 2048;

/// One reduction of one element type, for the best instruction set of this processor.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Kernel {
    /// Picks the loop for a number of sources.
    pick: fn(usize) -> Run,
    dtype: DType,
    reduce: Reduce,
    /// Whether it does float arithmetic, and so depends on the processor's mode.
    rounds: bool,
}

/// Folds a range of bytes, which begins and ends between elements.
type Run = unsafe fn(&Job<'_>, Range<usize>);
type Table = [[Option<Kernel>; Reduce::ALL.len()]; DType::ALL.len()];

static KERNELS: LazyLock<Table> = LazyLock::new(|| {
    let mut paths = isa::supported();
    table(paths.next().expect("the portable path is always there"))
});

struct Job<'a> {
    dtype: DType,
    reduce: Reduce,
    sources: &'a [*const u8],
    outputs: &'a [*mut u8],
}

impl Kernel {
    /// Looks up the kernel, or fails as [`ErrorKind::Unsupported`].
    #[inline]
    pub(crate) fn new(dtype: DType, reduce: Reduce) -> Result<Self> {
        KERNELS[dtype as usize][reduce as usize].ok_or_else(|| unsupported(dtype, reduce))
    }

    #[cfg(not(roundel_loom))]
    pub(crate) fn dtype(&self) -> DType {
        self.dtype
    }

    /// Folds `count` elements of the `sources`, in order, and writes them to all `outputs`, in one
    /// pass. Elements are in the host's form, and need no alignment.
    ///
    /// # Safety
    ///
    /// There must be a source. Every source must be readable, and every output writable, for `count`
    /// elements, with no other thread writing a source or touching an output meanwhile. An output
    /// may be exactly a source, but must not overlap one in any other way.
    #[inline]
    pub(crate) unsafe fn fold(&self, sources: &[*const u8], outputs: &[*mut u8], count: usize) {
        let job = Job {
            dtype: self.dtype,
            reduce: self.reduce,
            sources,
            outputs,
        };
        let element = self.dtype.host_bytes();
        let bytes = count * element;
        let _mode = self.rounds.then(float_mode::Standard::enter);
        let run = (self.pick)(sources.len());
        let mut start = 0;
        if let (ALIGN_FROM.., Some(output)) = (bytes, outputs.first()) {
            // A store that straddles two cache lines costs as much as two stores.
            start = (output.addr().wrapping_neg() % CACHE_LINE) & !(element - 1);
        }
        if start > 0 {
            // SAFETY: as below.
            unsafe { run(&job, 0..start) };
        }
        // SAFETY: the caller vouches for the memory, and `run` is for a supported instruction set.
        unsafe { run(&job, start..bytes) };
    }
}

#[cold]
fn unsupported(dtype: DType, reduce: Reduce) -> Error {
    let kernels = KERNELS[dtype as usize].iter().flatten();
    let supported: Vec<&str> = kernels.map(|kernel| kernel.reduce.name()).collect();
    let supported = supported.join(", ");
    Error::new(
        ErrorKind::Unsupported,
        format!("{dtype} has no reduction \"{reduce}\": it has {supported}"),
    )
}

/// [`select`] for one instruction set.
type Path = fn(DType, Reduce) -> Option<Kernel>;

fn table(path: Path) -> Table {
    use std::array::from_fn;
    from_fn(|dtype| from_fn(|reduce| path(DType::ALL[dtype], Reduce::ALL[reduce])))
}

const fn lanes<F: Fold>() -> usize {
    BLOCK_BYTES / size_of::<F::Accumulator>()
}

/// Says which fold serves which reduction.
fn select<I: Isa>(dtype: DType, reduce: Reduce) -> Option<Kernel> {
    use {DType as D, Reduce as R};
    macro_rules! kernel {
        ($($sources:pat => $fold:ty, $isa:ty;)*) => {
            Some(Kernel {
                pick: |sources| match sources {
                    $($sources => <$isa>::run::<$fold, { lanes::<$fold>() }>,)*
                },
                dtype,
                reduce,
                rounds: $(<$fold>::ROUNDS)||*,
            })
        };
        ($fold:ty) => {
            kernel!(_ => $fold, I;)
        };
    }
    macro_rules! integer {
        ($word:ty, $long:ty, $($sources:pat => $average:ty),*) => {
            match reduce {
                R::Sum => kernel!(Wrapping<$word, Add>),
                R::Average => kernel! {
                    2 => Midpoint<$word>, I;
                    $($sources => $average, I;)*
                    _ => LongAverage<$word, $long>, Portable;
                },
                R::Product => kernel!(Wrapping<$word, Multiply>),
                R::Min | R::Max => kernel!(Extreme<$word>),
                R::And => kernel!(Wrapping<u8, And>),
                R::Or => kernel!(Wrapping<u8, Or>),
                R::Xor => kernel!(Wrapping<u8, Xor>),
            }
        };
    }
    macro_rules! float {
        ($float:ty, $word:ty) => {
            match reduce {
                R::Sum | R::Average => kernel!(FloatSum<$float>),
                R::Product => kernel!(FloatProduct<$float>),
                R::Min | R::Max => kernel!(FloatExtreme<$word>),
                R::And | R::Or | R::Xor => None,
            }
        };
    }
    macro_rules! complex {
        ($part:ty) => {
            match reduce {
                R::Sum | R::Average => kernel!(FloatSum<$part>),
                R::Product => kernel!(ComplexProduct<$part>),
                R::Min | R::Max | R::And | R::Or | R::Xor => None,
            }
        };
    }
    match dtype {
        D::Bool => match reduce {
            R::Product | R::Min | R::And => kernel!(Logical<And>),
            R::Sum | R::Max | R::Or => kernel!(Logical<Or>),
            R::Xor => kernel!(Logical<Xor>),
            R::Average => None,
        },
        D::I1 | D::I2 | D::I4 | D::I8 | D::U1 | D::U2 | D::U4 | D::U8 => {
            integer!(u8, i64, 1..=256 => Average<u8, u16>, 257..=MOST => Average<u8, u32>)
        }
        D::I16 | D::U16 => integer!(u16, i64, 1..=MOST => Average<u16, u32>),
        D::I32 | D::U32 => integer!(u32, i64, 1..=MOST => Average<u32, u64>),
        D::I64 | D::U64 => integer!(u64, i128, 1..=MOST => SplitAverage),
        D::F8E4M3FN => float!(F8E4M3FN, u8),
        D::F8E5M2 => float!(F8E5M2, u8),
        D::F16 => float!(f16, u16),
        D::BF16 => float!(bf16, u16),
        D::F32 => float!(f32, u32),
        D::F64 => float!(f64, u64),
        D::C64 => complex!(f32),
        D::C128 => complex!(f64),
    }
}

/// A reduction, as three steps on a block of `N` lanes. The compiler vectorises them, provided that
/// they are inlined into the function that enables the instruction set.
trait Fold: Copy {
    /// What lies in memory: an element, or a part of one.
    type Lane: Pod;
    type Accumulator: Pod;
    /// Whether it does float arithmetic.
    const ROUNDS: bool = false;
    /// Whether to compile a second loop, for exactly two sources and two outputs.
    const PAIRED: bool = false;
    /// Whether a block takes so many instructions that the processor does not look far enough ahead
    /// in two sources. With fewer instructions or more sources, prefetching only slows it down.
    const PREFETCHES: bool = false;

    fn new(job: &Job<'_>) -> Self;

    /// The accumulators may be in any order, so long as `finish` undoes it.
    fn start<const N: usize>(self, isa: impl Isa, lanes: [Self::Lane; N])
    -> [Self::Accumulator; N];

    fn combine(self, left: Self::Accumulator, right: Self::Accumulator) -> Self::Accumulator;

    fn finish<const N: usize>(self, isa: impl Isa, all: [Self::Accumulator; N]) -> [Self::Lane; N];
}

/// Folds the `bytes` of a job, in blocks of `N` lanes as far as they go.
///
/// # Safety
///
/// As for [`Kernel::fold`].
#[inline(always)]
unsafe fn fold_range<F: Fold, const N: usize>(isa: impl Isa, job: &Job<'_>, bytes: Range<usize>) {
    let fold = F::new(job);
    let mut bytes = bytes;
    if F::PAIRED
        && let (&[a, b], &[c, d]) = (job.sources, job.outputs)
    {
        let pair = Job {
            sources: &[a, b],
            outputs: &[c, d],
            ..*job
        };
        // SAFETY: it is the same job.
        bytes = unsafe { fold_blocks::<F, N>(isa, fold, &pair, bytes) };
    }
    // SAFETY: passed on from the caller, each call taking the part that the last one left.
    unsafe {
        let rest = fold_blocks::<F, N>(isa, fold, job, bytes);
        let rest = fold_blocks::<F, SHORT_BLOCK>(isa, fold, job, rest);
        fold_blocks::<F, 1>(isa, fold, job, rest);
    }
}

/// Folds as many blocks of `N` lanes as fit in `bytes`, and returns the rest of the range.
///
/// # Safety
///
/// As for [`Kernel::fold`].
#[inline(always)]
unsafe fn fold_blocks<F: Fold, const N: usize>(
    isa: impl Isa,
    fold: F,
    job: &Job<'_>,
    mut bytes: Range<usize>,
) -> Range<usize> {
    let (first, others) = (job.sources[0], &job.sources[1..]);
    let block = size_of::<[F::Lane; N]>();
    let prefetches = F::PREFETCHES && job.sources.len() == 2 && block >= CACHE_LINE;
    while bytes.end - bytes.start >= block {
        let at = bytes.start;
        if prefetches && at + PREFETCH_DISTANCE + block <= bytes.end {
            prefetch(job.sources, at + PREFETCH_DISTANCE, block / CACHE_LINE);
        }
        // SAFETY: the block is within every source, and any bits make a lane.
        let read =
            |source: *const u8| unsafe { source.add(at).cast::<[F::Lane; N]>().read_unaligned() };
        let mut totals = fold.start(isa, read(first));
        for &source in others {
            keep_rolled();
            let next = fold.start(isa, read(source));
            for lane in 0..N {
                totals[lane] = fold.combine(totals[lane], next[lane]);
            }
        }
        let result = fold.finish(isa, totals);
        for &output in job.outputs {
            keep_rolled();
            // SAFETY: the block is within every output. If that is a source, it has been read.
            unsafe {
                output
                    .add(at)
                    .cast::<[F::Lane; N]>()
                    .write_unaligned(result)
            };
        }
        bytes.start += block;
    }
    bytes
}

/// Asks for `lines` cache lines of each source, from byte `at`.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
fn prefetch(sources: &[*const u8], at: usize, lines: usize) {
    #[cfg(target_arch = "x86_64")]
    for source in sources {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        keep_rolled();
        for line in 0..lines {
            // SAFETY: every x86-64 has the instruction, and it cannot fault.
            unsafe {
                _mm_prefetch::<_MM_HINT_T0>(source.wrapping_add(at + line * CACHE_LINE).cast())
            };
        }
    }
}

/// Stops the compiler from unrolling or vectorising the loop around it. Loops over sources and outputs
/// mostly run once or twice, so that would only add branches, and double the compile time.
#[inline(always)]
fn keep_rolled() {
    #[cfg(all(any(target_arch = "x86_64", target_arch = "aarch64"), not(miri)))]
    // SAFETY: it is no instruction at all.
    unsafe {
        std::arch::asm!("", options(nomem, nostack, preserves_flags));
    }
}

/// `array::map`, but certain to be inlined.
#[inline(always)]
fn map<A: Pod, B: Pod, const N: usize>(from: [A; N], convert: impl Fn(A) -> B) -> [B; N] {
    let mut to = [B::zeroed(); N];
    for lane in 0..N {
        to[lane] = convert(from[lane]);
    }
    to
}
