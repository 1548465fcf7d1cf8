//! Exact division by the number of sources, as a multiplication: no instruction set divides vectors
//! of integers.

use super::integer::Word;

/// The greatest divisor.
pub(super) const MOST: usize = 1 << 15;

/// A count of sources, and its reciprocal.
#[derive(Clone, Copy)]
pub(super) struct Divisor<T: Total> {
    pub(super) count: T,
    reciprocal: T::Reciprocal,
}

impl<T: Total> Divisor<T> {
    #[inline(always)]
    pub(super) fn new(count: usize) -> Self {
        let count = T::truncate(count as u64);
        Self {
            count,
            reciprocal: count.reciprocal(),
        }
    }

    /// What to add to a total so that its quotient rounds `up`, or else down.
    #[inline(always)]
    pub(super) fn lift(self, up: bool) -> T {
        if up { self.count - T::one() } else { T::zero() }
    }
}

/// A type that narrower words are summed in.
pub(super) trait Total: Word {
    type Reciprocal: Copy;
    /// Whether dividing does float arithmetic.
    const ROUNDS: bool = false;

    fn reciprocal(self) -> Self::Reciprocal;

    /// The quotient, rounded down.
    fn divide(self, by: Divisor<Self>) -> Self;
}

impl Total for u16 {
    /// In units of 2^-16.
    type Reciprocal = Self;

    #[inline(always)]
    fn reciprocal(self) -> Self {
        Self::MAX / self
    }

    /// The guess is right or one too low.
    #[inline(always)]
    fn divide(self, by: Divisor<Self>) -> Self {
        // Given a factor that never changes, the compiler widens it early and then misses `pmulhuw`.
        let (small, large) = (self.min(by.reciprocal), self.max(by.reciprocal));
        let guess = ((u32::from(small) * u32::from(large)) >> 16) as Self;
        guess + Self::from(self - guess * by.count >= by.count)
    }
}

/// For totals below 2^31, with quotients below 2^16.
impl Total for u32 {
    type Reciprocal = f32;
    const ROUNDS: bool = true;

    #[inline(always)]
    fn reciprocal(self) -> f32 {
        (self as f32).recip()
    }

    /// The guess is right or one too high.
    #[inline(always)]
    fn divide(self, by: Divisor<Self>) -> Self {
        // Floats from this one up are 1 apart, so adding it converts, sooner than `as` does.
        const SHIFT: f32 = (1 << 23) as f32;
        let guess = (self as i32 as f32 * by.reciprocal + SHIFT).to_bits() - SHIFT.to_bits();
        guess - (self.wrapping_sub(guess * by.count) >> 31)
    }
}

/// For totals below 2^48.
impl Total for u64 {
    type Reciprocal = f64;
    const ROUNDS: bool = true;

    #[inline(always)]
    fn reciprocal(self) -> f64 {
        (self as f64).recip()
    }

    /// Less the middle remainder, the quotient is nearer to the answer than to any other integer, by
    /// far more than the product's error.
    #[inline(always)]
    fn divide(self, by: Divisor<Self>) -> Self {
        // Floats around this one are 1 apart, so adding it converts. AVX2 has no other way.
        const SHIFT: f64 = (3u64 << 51) as f64;
        let total = f64::from_bits(self | SHIFT.to_bits()) - SHIFT;
        let middle = (by.count - 1) as f64 / 2.0;
        ((total - middle) * by.reciprocal + SHIFT).to_bits() - SHIFT.to_bits()
    }
}
