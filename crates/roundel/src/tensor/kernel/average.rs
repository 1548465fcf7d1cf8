//! Averages of integers: exact, and truncated towards zero.
//!
//! Flipping the sign bit adds its weight to a value, so all sums here are of unsigned numbers. Their
//! quotients round down, so those that stand for negative numbers must be made to round up.

use super::divisor::{Divisor, Total};
use super::integer::{Encoding, Word};
use super::{Fold, Isa, Job, map};
use bytemuck::{Pod, bytes_of, cast_slice, cast_slice_mut, pod_read_unaligned};
use num_traits::{AsPrimitive, PrimInt};

/// The average of exactly two sources, which needs no wider type.
#[derive(Clone, Copy)]
pub(super) struct Midpoint<W>(Encoding<W>);

impl<W: Word> Fold for Midpoint<W> {
    type Lane = W;
    type Accumulator = W;
    const PAIRED: bool = true;

    #[inline(always)]
    fn new(job: &Job<'_>) -> Self {
        Self(Encoding::of(job.dtype))
    }

    #[inline(always)]
    fn start<const N: usize>(self, _: impl Isa, lanes: [W; N]) -> [W; N] {
        map(lanes, |word| self.0.apply(word))
    }

    #[inline(always)]
    fn combine(self, left: W, right: W) -> W {
        let down = (left & right) + ((left ^ right) >> 1);
        let negative = (!down & self.0.flip).min(W::one());
        down + ((left ^ right) & negative)
    }

    #[inline(always)]
    fn finish<const N: usize>(self, _: impl Isa, means: [W; N]) -> [W; N] {
        map(means, |mean| mean ^ self.0.flip)
    }
}

/// The average summed in `T`, for no more sources than `T` can sum and divide by.
///
/// Neighbours are taken as one `T`, whose parts go to different parts of the block: no value then has
/// to move between vector lanes.
#[derive(Clone, Copy)]
pub(super) struct Average<W, T: Total> {
    encoding: Encoding<W>,
    divisor: Divisor<T>,
    /// The total that stands for zero.
    zero: T,
}

impl<W: Word, T: Total> Average<W, T> {
    /// Whether a block of so many `lanes` is taken in groups. With 32-bit words that is slower.
    const fn groups(lanes: usize) -> bool {
        W::BITS < 32 && lanes >= T::BITS / W::BITS
    }
}

impl<W: Word + Into<T>, T: Total + AsPrimitive<W>> Fold for Average<W, T> {
    type Lane = W;
    type Accumulator = T;
    const ROUNDS: bool = T::ROUNDS;

    #[inline(always)]
    fn new(job: &Job<'_>) -> Self {
        let encoding = Encoding::<W>::of(job.dtype);
        let divisor = Divisor::<T>::new(job.sources.len());
        Self {
            encoding,
            divisor,
            zero: divisor.count * encoding.flip.into(),
        }
    }

    #[inline(always)]
    fn start<const N: usize>(self, _: impl Isa, lanes: [W; N]) -> [T; N] {
        let lanes = map(lanes, |word| self.encoding.apply(word));
        let parts = T::BITS / W::BITS;
        if !const { Self::groups(N) } {
            return map(lanes, W::into);
        }
        let (mut totals, groups) = ([T::zero(); N], N / parts);
        for group in 0..groups {
            let word: T = pod_read_unaligned(cast_slice(&lanes[group * parts..][..parts]));
            for part in 0..parts {
                totals[part * groups + group] = word >> (part * W::BITS) & W::max_value().into();
            }
        }
        totals
    }

    #[inline(always)]
    fn combine(self, left: T, right: T) -> T {
        left + right
    }

    #[inline(always)]
    fn finish<const N: usize>(self, _: impl Isa, totals: [T; N]) -> [W; N] {
        let means = map(totals, |total| {
            T::divide(total + self.divisor.lift(total < self.zero), self.divisor)
        });
        let parts = T::BITS / W::BITS;
        let mut lanes = map(means, T::as_);
        if const { Self::groups(N) } {
            let groups = N / parts;
            for group in 0..groups {
                let mut word = T::zero();
                for part in 0..parts {
                    word = word | means[part * groups + group] << (part * W::BITS);
                }
                let lanes = &mut lanes[group * parts..][..parts];
                cast_slice_mut(lanes).copy_from_slice(bytes_of(&word));
            }
        }
        map(lanes, |mean| mean ^ self.encoding.flip)
    }
}

/// The average of 64-bit words, whose halves are summed apart and divided as two digits.
#[derive(Clone, Copy)]
pub(super) struct SplitAverage {
    flip: u64,
    divisor: Divisor<u64>,
}

const LOW_HALF: u64 = u32::MAX as u64;

impl Fold for SplitAverage {
    type Lane = u64;
    /// A block holds all its low halves first, so that none has to move between vector lanes.
    type Accumulator = [u64; 2];
    const ROUNDS: bool = u64::ROUNDS;

    #[inline(always)]
    fn new(job: &Job<'_>) -> Self {
        Self {
            flip: Encoding::of(job.dtype).flip,
            divisor: Divisor::new(job.sources.len()),
        }
    }

    #[inline(always)]
    fn start<const N: usize>(self, _: impl Isa, lanes: [u64; N]) -> [[u64; 2]; N] {
        let mut block = [[0; 2]; N];
        let halves = block.as_flattened_mut();
        for lane in 0..N {
            halves[lane] = lanes[lane] & LOW_HALF;
            halves[N + lane] = (lanes[lane] ^ self.flip) >> 32;
        }
        block
    }

    #[inline(always)]
    fn combine(self, [a, b]: [u64; 2], [c, d]: [u64; 2]) -> [u64; 2] {
        [a + c, b + d]
    }

    #[inline(always)]
    fn finish<const N: usize>(self, _: impl Isa, block: [[u64; 2]; N]) -> [u64; N] {
        let (halves, count) = (block.as_flattened(), self.divisor.count & LOW_HALF);
        let zero = count * (self.flip >> 32);
        let (mut highs, mut lows) = ([0; N], [0; N]);
        lows.copy_from_slice(&halves[..N]);
        highs.copy_from_slice(&halves[N..]);
        let mut means = [0; N];
        for lane in 0..N {
            let high = highs[lane] + (lows[lane] >> 32);
            let low = (lows[lane] & LOW_HALF) + self.divisor.lift(high < zero);
            let upper = u64::divide(high, self.divisor) & LOW_HALF;
            let lower = u64::divide(((high - upper * count) << 32) + low, self.divisor);
            means[lane] = ((upper << 32) + lower) ^ self.flip;
        }
        means
    }
}

/// The average of any number of sources, summed in a signed type `S` with at least 31 bits to
/// spare. It divides one element at a time.
#[derive(Clone, Copy)]
pub(super) struct LongAverage<W, S> {
    encoding: Encoding<W>,
    sources: S,
}

impl<W, S> Fold for LongAverage<W, S>
where
    W: Word + Into<S>,
    S: Pod + PrimInt + AsPrimitive<W> + From<u32>,
{
    type Lane = W;
    type Accumulator = S;

    #[inline(always)]
    fn new(job: &Job<'_>) -> Self {
        Self {
            encoding: Encoding::of(job.dtype),
            sources: (job.sources.len() as u32).into(),
        }
    }

    #[inline(always)]
    fn start<const N: usize>(self, _: impl Isa, lanes: [W; N]) -> [S; N] {
        // Flipping the sign bit added its weight to the value.
        let encoding = self.encoding;
        map(lanes, |word| {
            encoding.apply(word).into() - encoding.flip.into()
        })
    }

    #[inline(always)]
    fn combine(self, left: S, right: S) -> S {
        left + right
    }

    #[inline(always)]
    fn finish<const N: usize>(self, _: impl Isa, totals: [S; N]) -> [W; N] {
        map(totals, |total| {
            (total / self.sources).as_() & self.encoding.mask
        })
    }
}
