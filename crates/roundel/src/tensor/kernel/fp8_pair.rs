//! Arithmetic on exactly two sources of 8-bit floats, with AVX-512 VBMI.
//!
//! One instruction looks 64 bytes up in a table, so the values never have to leave their bytes. That
//! is several times faster than going through `f32`, and gives the same bits.

use super::float::{FloatProduct, FloatSum};
use super::fp8_tables::{ProductTables, SumTables};
use super::vbmi::*;
use super::{CACHE_LINE, PREFETCH_DISTANCE, prefetch};
use super::{DType, F8E4M3FN, F8E5M2, Isa, Job, Kernel, Reduce, Run, keep_rolled, lanes};
use crate::tensor::fp8::Format;
use std::ops::Range;
use std::sync::LazyLock;

const SIGN: u8 = 0x80;
const FORMATS: [Format; 2] = [Format::E4M3FN, Format::E5M2];

static SUMS: LazyLock<[SumTables; 2]> = LazyLock::new(|| FORMATS.map(|it| SumTables::new(it, 1.0)));
static AVERAGES: LazyLock<[SumTables; 2]> =
    LazyLock::new(|| FORMATS.map(|it| SumTables::new(it, 0.5)));
static PRODUCTS: LazyLock<[ProductTables; 2]> = LazyLock::new(|| FORMATS.map(ProductTables::new));

/// The kernels of `I`, with these loops for two sources. The processor must have VBMI as well.
pub(super) fn select<I: Isa>(dtype: DType, reduce: Reduce) -> Option<Kernel> {
    let mut kernel = super::select::<I>(dtype, reduce)?;
    macro_rules! pick {
        ($pair:ident, $fold:ty) => {
            |sources| -> Run {
                match sources {
                    2 => $pair,
                    _ => I::run::<$fold, { lanes::<$fold>() }>,
                }
            }
        };
    }
    kernel.pick = match (dtype, reduce) {
        (DType::F8E4M3FN, Reduce::Sum | Reduce::Average) => pick!(run_sum, FloatSum<F8E4M3FN>),
        (DType::F8E5M2, Reduce::Sum | Reduce::Average) => pick!(run_sum, FloatSum<F8E5M2>),
        (DType::F8E4M3FN, Reduce::Product) => pick!(run_product, FloatProduct<F8E4M3FN>),
        (DType::F8E5M2, Reduce::Product) => pick!(run_product, FloatProduct<F8E5M2>),
        _ => kernel.pick,
    };
    Some(kernel)
}

/// # Safety
///
/// As for [`fold_pairs`].
#[target_feature(enable = "avx512bw,avx512vbmi")]
unsafe fn run_sum(job: &Job<'_>, bytes: Range<usize>) {
    let tables = match job.reduce {
        Reduce::Sum => &SUMS,
        _ => &AVERAGES,
    };
    let tables = tables[usize::from(job.dtype == DType::F8E5M2)];
    // SAFETY: passed on from the caller.
    unsafe { fold_pairs(job, bytes, |a, b| sum(&tables, a, b)) }
}

/// # Safety
///
/// As for [`fold_pairs`].
#[target_feature(enable = "avx512bw,avx512vbmi")]
unsafe fn run_product(job: &Job<'_>, bytes: Range<usize>) {
    let tables = PRODUCTS[usize::from(job.dtype == DType::F8E5M2)];
    // SAFETY: passed on from the caller.
    unsafe { fold_pairs(job, bytes, |a, b| product(&tables, a, b)) }
}

/// # Safety
///
/// As for [`Kernel::fold`], with two sources, and the processor must have the instructions.
#[inline]
#[target_feature(enable = "avx512bw,avx512vbmi")]
unsafe fn fold_pairs(job: &Job<'_>, bytes: Range<usize>, combine: impl Fn(Bytes, Bytes) -> Bytes) {
    let (left, right, outputs) = (job.sources[0], job.sources[1], job.outputs);
    // One loop takes the last, short block too: `combine` is inlined only if it is called once.
    for at in bytes.clone().step_by(BLOCK) {
        if at + PREFETCH_DISTANCE + BLOCK <= bytes.end {
            prefetch(&[left, right], at + PREFETCH_DISTANCE, BLOCK / CACHE_LINE);
        }
        let count = BLOCK.min(bytes.end - at);
        // SAFETY: the bytes are within every source.
        let [a, b] = unsafe { [read(left.add(at), count), read(right.add(at), count)] };
        let result = combine(a, b);
        for output in outputs {
            keep_rolled();
            // SAFETY: the bytes are within every output. If that is a source, it has been read.
            unsafe { write(output.add(at), count, result) };
        }
    }
}

/// Lines the lesser significand up with the greater, adds or subtracts it, and rounds.
#[inline]
#[target_feature(enable = "avx512bw,avx512vbmi")]
fn sum(tables: &SumTables, a: Bytes, b: Bytes) -> Bytes {
    let format = tables.format;
    let (x, y) = (look_up_128(tables.levels, a), look_up_128(tables.levels, b));
    let (high, low) = (max(x, y), min(x, y));
    let signs = choose(below(y, x), a, b);
    let top = or(high, splat((1 << format.mantissa_bits) - 1));
    let gap = min(sub(top, low), splat(63));
    let opposed = negative(xor(a, b));
    let look_up = |[adding, subtracting]: [[u8; 64]; 2], index| {
        choose(
            opposed,
            look_up_64(subtracting, index),
            look_up_64(adding, index),
        )
    };
    let top = choose(opposed, sub(top, splat(1 << format.mantissa_bits)), top);
    let total = add(look_up(tables.greater, high), look_up(tables.lesser, gap));
    let level = add(top, look_up_128(tables.steps, total));
    let small = below(level, splat(SumTables::RAISE + (1 << format.mantissa_bits)));
    let code = sub(level, splat(SumTables::RAISE));
    let code = choose(small, look_up_64(tables.subnormals, level), code);
    let cancelled = equal(total, splat(0));
    let finish = |code| choose(cancelled, splat(0), blend(splat(SIGN), signs, code));
    if all_below(tables.large, high) {
        return finish(code);
    }

    let (code, nan) = (
        min(code, splat(format.overflow as u8)),
        splat(format.nan as u8),
    );
    let sum = choose(
        cancelled,
        splat(0),
        choose(equal(code, nan), nan, finish(code)),
    );
    // Opposite infinities give NaN.
    let invalid = choose(cancelled, splat(SumTables::INFINITY), splat(SumTables::NAN));
    choose(below(high, invalid), sum, nan)
}

/// Adds the levels, and corrects that by the mantissas.
#[inline]
#[target_feature(enable = "avx512bw,avx512vbmi")]
fn product(tables: &ProductTables, a: Bytes, b: Bytes) -> Bytes {
    let format = tables.format;
    let (overflow, nan) = (splat(format.overflow as u8), splat(format.nan as u8));
    let (x, y) = (look_up_128(tables.levels, a), look_up_128(tables.levels, b));
    let mantissa = splat((1 << format.mantissa_bits) - 1);
    let mantissas = blend(mantissa, y, shift_up(format.mantissa_bits, x));
    let sum = signed_max(signed_saturating_add(x, y), splat(tables.tiny));
    let level = signed_saturating_add(sum, look_up_64(tables.steps, mantissas));
    let code = min(add(level, splat(tables.one)), overflow);
    // A subnormal is rounded from the exact product, since `level` is rounded already.
    let halves = add(add(sum, sum), look_up_64(tables.half_steps, mantissas));
    let small = signed_below(level, splat(tables.normal));
    let code = choose(small, look_up_128(tables.subnormals, halves), code);

    // With a zero the product is zero, or else NaN. With none, infinity and NaN give themselves.
    let high = signed_max(x, y);
    let zero = equal(signed_min(x, y), splat(ProductTables::ZERO));
    let finite = signed_below(high, splat(ProductTables::INFINITY));
    let code = choose(zero, splat(0), code);
    let other = choose(zero, nan, look_up_64(tables.not_finite, high));
    let code = choose(finite, code, other);
    choose(equal(code, nan), nan, blend(splat(SIGN), xor(a, b), code))
}
