//! Folds of floats and complex numbers.

use super::integer::Word;
use super::{DType, F8E4M3FN, F8E5M2, Fold, Isa, Job, Reduce, bf16, f16, map};
use crate::tensor::Element;
use bytemuck::Pod;
use num_traits::float::FloatCore;
use std::marker::PhantomData;

/// How a float type encodes NaN.
#[derive(Clone, Copy)]
struct Nans<W> {
    /// The greatest magnitude that is not a NaN.
    above: W,
    canonical: W,
    /// How many there are of each sign.
    count: W,
}

impl<W: Word> Nans<W> {
    #[inline(always)]
    fn of(dtype: DType) -> Self {
        let (above, canonical, count) = match dtype {
            DType::F8E4M3FN => (0x7e, 0x7f, 1),
            DType::F8E5M2 => (0x7c, 0x7e, 3),
            DType::F16 => (0x7c00, 0x7e00, 0x3ff),
            DType::BF16 => (0x7f80, 0x7fc0, 0x7f),
            DType::F32 => (0x7f80 << 16, 0x7fc0 << 16, (1 << 23) - 1),
            _ => (0x7ff0 << 48, 0x7ff8 << 48, (1 << 52) - 1),
        };
        Self {
            above: W::truncate(above),
            canonical: W::truncate(canonical),
            count: W::truncate(count),
        }
    }

    #[inline(always)]
    fn includes(self, bits: W) -> bool {
        bits & (W::max_value() >> 1) > self.above
    }

    #[inline(always)]
    fn canonicalize(self, bits: W) -> W {
        if self.includes(bits) {
            self.canonical
        } else {
            bits
        }
    }
}

/// A float type, and the type that arithmetic on it is done in.
pub(super) trait Float: Element {
    type Bits: Word;
    type Wide: Pod + FloatCore;

    /// Exact. The lanes may come out in any order that `narrow` undoes.
    fn widen<const N: usize>(isa: impl Isa, lanes: [Self::Bits; N]) -> [Self::Wide; N];

    /// Rounds to nearest, ties to even, and makes NaNs canonical.
    fn narrow<const N: usize>(isa: impl Isa, values: [Self::Wide; N]) -> [Self::Bits; N];
}

impl Float for f32 {
    type Bits = u32;
    type Wide = Self;

    #[inline(always)]
    fn widen<const N: usize>(_: impl Isa, lanes: [u32; N]) -> [Self; N] {
        map(lanes, Self::from_bits)
    }

    #[inline(always)]
    fn narrow<const N: usize>(isa: impl Isa, values: [Self; N]) -> [u32; N] {
        if isa.may_hold_nan(values) {
            map(values, canonical_bits)
        } else {
            map(values, Self::to_bits)
        }
    }
}

impl Float for f64 {
    type Bits = u64;
    type Wide = Self;

    #[inline(always)]
    fn widen<const N: usize>(_: impl Isa, lanes: [u64; N]) -> [Self; N] {
        map(lanes, Self::from_bits)
    }

    #[inline(always)]
    fn narrow<const N: usize>(_: impl Isa, values: [Self; N]) -> [u64; N] {
        map(values, canonical_bits)
    }
}

#[inline(always)]
fn canonical_bits<T: Float + FloatCore>(value: T) -> T::Bits {
    let nan = Nans::of(T::DTYPE).canonical;
    if value.is_nan() {
        nan
    } else {
        bytemuck::cast(value)
    }
}

impl Float for F8E4M3FN {
    type Bits = u8;
    type Wide = f32;

    /// Moved into the fields of an `f16`, whose exponent's bias is 8 more, a value is 256 times less.
    #[inline(always)]
    fn widen<const N: usize>(isa: impl Isa, lanes: [u8; N]) -> [f32; N] {
        let halves = map(lanes, |bits| {
            let moved = (i16::from(bits as i8) << 7) as u16 & !0x4000;
            if moved & 0x7fff == 0x3f80 {
                f16::NAN.to_bits()
            } else {
                moved
            }
        });
        map(isa.widen_f16(halves), |value| value * 256.0)
    }

    #[inline(always)]
    fn narrow<const N: usize>(isa: impl Isa, values: [f32; N]) -> [u8; N] {
        let lanes = if isa.has_f16() {
            let halves = isa.narrow_f16(map(values, |value| shorten(value / 256.0)));
            map(halves, |half| {
                let magnitude = (half & 0x7fff).min(0x3f80);
                let code = (magnitude + 0x3f + (magnitude >> 7 & 1)) >> 7;
                (code | half >> 8 & 0x80) as u8
            })
        } else {
            map(values, |value| Self::from_f32(value).to_bits())
        };
        map(lanes, |bits| Nans::of(Self::DTYPE).canonicalize(bits))
    }
}

impl Float for F8E5M2 {
    type Bits = u8;
    type Wide = f32;

    /// It is the upper half of an `f16`.
    #[inline(always)]
    fn widen<const N: usize>(isa: impl Isa, lanes: [u8; N]) -> [f32; N] {
        isa.widen_f16(map(lanes, |bits| u16::from(bits) << 8))
    }

    #[inline(always)]
    fn narrow<const N: usize>(isa: impl Isa, values: [f32; N]) -> [u8; N] {
        let values = map(f32::narrow(isa, values), f32::from_bits);
        if isa.has_f16() {
            let halves = isa.narrow_f16(map(values, shorten));
            map(halves, |half| ((half + 0x7f + (half >> 8 & 1)) >> 8) as u8)
        } else {
            map(values, |value| Self::from_f32(value).to_bits())
        }
    }
}

/// Keeps six significant bits, and sets the last if any were lost. The result rounds to the same
/// 8-bit float as `value`, and the way there through `f16` does not round it twice.
#[inline(always)]
fn shorten(value: f32) -> f32 {
    const LOST: u32 = (1 << 18) - 1;
    let bits = value.to_bits();
    f32::from_bits((bits | ((bits & LOST) + LOST)) & !LOST)
}

impl Float for f16 {
    type Bits = u16;
    type Wide = f32;

    #[inline(always)]
    fn widen<const N: usize>(isa: impl Isa, lanes: [u16; N]) -> [f32; N] {
        isa.widen_f16(lanes)
    }

    #[inline(always)]
    fn narrow<const N: usize>(isa: impl Isa, values: [f32; N]) -> [u16; N] {
        isa.narrow_f16(map(f32::narrow(isa, values), f32::from_bits))
    }
}

/// Neighbours are taken as one 32-bit word, whose halves go to the two halves of the block: no
/// value then has to move between vector lanes.
impl Float for bf16 {
    type Bits = u16;
    type Wide = f32;

    #[inline(always)]
    fn widen<const N: usize>(_: impl Isa, lanes: [u16; N]) -> [f32; N] {
        let mut wide = [0; N];
        for (index, &pair) in lanes.as_chunks::<2>().0.iter().enumerate() {
            let pair: u32 = bytemuck::cast(pair);
            wide[index] = pair << 16;
            wide[N / 2 + index] = pair & 0xffff_0000;
        }
        if N % 2 == 1 {
            wide[N - 1] = u32::from(lanes[N - 1]) << 16;
        }
        map(wide, f32::from_bits)
    }

    #[inline(always)]
    fn narrow<const N: usize>(isa: impl Isa, values: [f32; N]) -> [u16; N] {
        let wide = f32::narrow(isa, values);
        // Rounding once the halves are parted takes one vector operation where it would take two.
        let (mut kept, mut dropped) = ([0u16; N], [0u16; N]);
        for index in 0..N / 2 {
            let (low, high) = (wide[index], wide[N / 2 + index]);
            kept.as_chunks_mut::<2>().0[index] = bytemuck::cast(low >> 16 | high & 0xffff_0000);
            dropped.as_chunks_mut::<2>().0[index] = bytemuck::cast(low & 0xffff | high << 16);
        }
        if N % 2 == 1 {
            (kept[N - 1], dropped[N - 1]) = ((wide[N - 1] >> 16) as u16, wide[N - 1] as u16);
        }
        let mut lanes = kept;
        for lane in 0..N {
            lanes[lane] += u16::from(dropped[lane] | kept[lane] & 1 > 0x8000);
        }
        lanes
    }
}

/// The sum, or the average.
#[derive(Clone, Copy)]
pub(super) enum FloatSum<T: Float> {
    Plain,
    /// The reciprocal of a power of two is exact, so this gives the bits of a division, far sooner.
    Times(T::Wide),
    Over(T::Wide),
}

impl<T: Float> Fold for FloatSum<T> {
    type Lane = T::Bits;
    type Accumulator = T::Wide;
    const ROUNDS: bool = true;
    const PAIRED: bool = size_of::<T>() > 1;
    const PREFETCHES: bool = size_of::<T>() == 2;

    #[inline(always)]
    fn new(job: &Job<'_>) -> Self {
        if job.reduce == Reduce::Sum {
            return Self::Plain;
        }
        let sources = job.sources.len();
        let divisor: T::Wide = num_traits::cast(sources).expect("any count is near some float");
        if sources.is_power_of_two() {
            Self::Times(divisor.recip())
        } else {
            Self::Over(divisor)
        }
    }

    #[inline(always)]
    fn start<const N: usize>(self, isa: impl Isa, lanes: [T::Bits; N]) -> [T::Wide; N] {
        T::widen(isa, lanes)
    }

    #[inline(always)]
    fn combine(self, left: T::Wide, right: T::Wide) -> T::Wide {
        left + right
    }

    #[inline(always)]
    fn finish<const N: usize>(self, isa: impl Isa, totals: [T::Wide; N]) -> [T::Bits; N] {
        let values = match self {
            Self::Plain => totals,
            Self::Times(factor) => map(totals, |total| total * factor),
            Self::Over(divisor) => map(totals, |total| total / divisor),
        };
        T::narrow(isa, values)
    }
}

#[derive(Clone, Copy)]
pub(super) struct FloatProduct<T>(PhantomData<T>);

impl<T: Float> Fold for FloatProduct<T> {
    type Lane = T::Bits;
    type Accumulator = T::Wide;
    const ROUNDS: bool = true;

    #[inline(always)]
    fn new(_: &Job<'_>) -> Self {
        Self(PhantomData)
    }

    #[inline(always)]
    fn start<const N: usize>(self, isa: impl Isa, lanes: [T::Bits; N]) -> [T::Wide; N] {
        T::widen(isa, lanes)
    }

    #[inline(always)]
    fn combine(self, left: T::Wide, right: T::Wide) -> T::Wide {
        left * right
    }

    #[inline(always)]
    fn finish<const N: usize>(self, isa: impl Isa, totals: [T::Wide; N]) -> [T::Bits; N] {
        T::narrow(isa, totals)
    }
}

/// The schoolbook product, with every operation rounded: nothing is fused.
#[derive(Clone, Copy)]
pub(super) struct ComplexProduct<T>(PhantomData<T>);

impl<T: Float + FloatCore> Fold for ComplexProduct<T> {
    type Lane = [T::Bits; 2];
    type Accumulator = [T; 2];
    const ROUNDS: bool = true;

    #[inline(always)]
    fn new(_: &Job<'_>) -> Self {
        Self(PhantomData)
    }

    #[inline(always)]
    fn start<const N: usize>(self, _: impl Isa, lanes: [[T::Bits; 2]; N]) -> [[T; 2]; N] {
        map(lanes, bytemuck::cast)
    }

    #[inline(always)]
    fn combine(self, [a, b]: [T; 2], [c, d]: [T; 2]) -> [T; 2] {
        [a * c - b * d, a * d + b * c]
    }

    #[inline(always)]
    fn finish<const N: usize>(self, _: impl Isa, totals: [[T; 2]; N]) -> [[T::Bits; 2]; N] {
        map(totals, |parts| map(parts, canonical_bits))
    }
}

/// The minimum or maximum, found among integer keys with no float arithmetic.
///
/// Keys are in the order of the values, or its reverse for the maximum, with -0.0 below +0.0. That
/// puts NaNs at both ends, so keys are then raised until those at the top wrap round. All NaNs win.
#[derive(Clone, Copy)]
pub(super) struct FloatExtreme<W> {
    nans: Nans<W>,
    flip: W,
}

impl<W: Word> FloatExtreme<W> {
    /// Inverts the magnitude of a negative number, which makes signed order the order of values.
    #[inline(always)]
    fn reflect(bits: W) -> W {
        bits ^ (bits.signed_shr(W::BITS as u32 - 1) >> 1)
    }
}

impl<W: Word> Fold for FloatExtreme<W> {
    type Lane = W;
    type Accumulator = W;
    const PAIRED: bool = W::BITS == 8;

    #[inline(always)]
    fn new(job: &Job<'_>) -> Self {
        let sign = W::one() << (W::BITS - 1);
        Self {
            nans: Nans::of(job.dtype),
            flip: if job.reduce == Reduce::Max {
                !sign
            } else {
                sign
            },
        }
    }

    #[inline(always)]
    fn start<const N: usize>(self, _: impl Isa, lanes: [W; N]) -> [W; N] {
        map(lanes, |bits| {
            (Self::reflect(bits) ^ self.flip).wrapping_add(&self.nans.count)
        })
    }

    #[inline(always)]
    fn combine(self, left: W, right: W) -> W {
        left.min(right)
    }

    #[inline(always)]
    fn finish<const N: usize>(self, _: impl Isa, keys: [W; N]) -> [W; N] {
        map(keys, |key| {
            if key < self.nans.count << 1 {
                self.nans.canonical
            } else {
                Self::reflect((key - self.nans.count) ^ self.flip)
            }
        })
    }
}
