//! Folds of integers and booleans. All work on unsigned words, whatever the element's sign.

use super::{DType, Fold, Isa, Job, Reduce, map};
use bytemuck::Pod;
use num_traits::{AsPrimitive, PrimInt, WrappingAdd, WrappingMul};
use std::marker::PhantomData;

/// An unsigned integer.
pub(super) trait Word: Pod + PrimInt + WrappingAdd + WrappingMul {
    const BITS: usize = size_of::<Self>() * 8;

    fn truncate(value: u64) -> Self;
}

impl<W> Word for W
where
    W: Pod + PrimInt + WrappingAdd + WrappingMul,
    u64: AsPrimitive<W>,
{
    #[inline(always)]
    fn truncate(value: u64) -> Self {
        value.as_()
    }
}

/// Which bits of a word count, and which to flip so that unsigned order is the order wanted.
#[derive(Clone, Copy)]
pub(super) struct Encoding<W> {
    pub(super) mask: W,
    pub(super) flip: W,
}

impl<W: Word> Encoding<W> {
    /// The order of `dtype`'s values.
    #[inline(always)]
    pub(super) fn of(dtype: DType) -> Self {
        use DType::{I1, I2, I4, I8, I16, I32, I64};
        let signed = matches!(dtype, I1 | I2 | I4 | I8 | I16 | I32 | I64);
        // Only a byte can have spare bits. For wider words the mask compiles to nothing.
        let bits = if W::BITS == 8 {
            dtype.bits().min(8)
        } else {
            W::BITS
        };
        Self {
            mask: W::truncate(u64::MAX >> (64 - bits)),
            flip: W::truncate(u64::from(signed) << (bits - 1)),
        }
    }

    /// Turns an element into its place in the order, and back.
    #[inline(always)]
    pub(super) fn apply(self, word: W) -> W {
        (word ^ self.flip) & self.mask
    }
}

/// An operation whose result's low bits depend only on the low bits of its operands.
pub(super) trait Operator: Copy {
    fn apply<W: Word>(left: W, right: W) -> W;
}

macro_rules! operators {
    ($($name:ident: |$left:ident, $right:ident| $result:expr;)*) => {$(
        #[derive(Clone, Copy)]
        pub(super) struct $name;

        impl Operator for $name {
            #[inline(always)]
            fn apply<W: Word>($left: W, $right: W) -> W {
                $result
            }
        }
    )*};
}

operators! {
    Add: |left, right| left.wrapping_add(&right);
    Multiply: |left, right| left.wrapping_mul(&right);
    And: |left, right| left & right;
    Or: |left, right| left | right;
    Xor: |left, right| left ^ right;
}

/// Sums, products and bitwise operations, which wrap at the element's width.
#[derive(Clone, Copy)]
pub(super) struct Wrapping<W, O>(Encoding<W>, PhantomData<O>);

impl<W: Word, O: Operator> Fold for Wrapping<W, O> {
    type Lane = W;
    type Accumulator = W;

    #[inline(always)]
    fn new(job: &Job<'_>) -> Self {
        Self(Encoding::of(job.dtype), PhantomData)
    }

    #[inline(always)]
    fn start<const N: usize>(self, _: impl Isa, lanes: [W; N]) -> [W; N] {
        lanes
    }

    #[inline(always)]
    fn combine(self, left: W, right: W) -> W {
        O::apply(left, right)
    }

    #[inline(always)]
    fn finish<const N: usize>(self, _: impl Isa, totals: [W; N]) -> [W; N] {
        map(totals, |total| total & self.0.mask)
    }
}

/// A bitwise operation on booleans, each first made 0 or 1.
#[derive(Clone, Copy)]
pub(super) struct Logical<O>(PhantomData<O>);

impl<O: Operator> Fold for Logical<O> {
    type Lane = u8;
    type Accumulator = u8;

    #[inline(always)]
    fn new(_: &Job<'_>) -> Self {
        Self(PhantomData)
    }

    #[inline(always)]
    fn start<const N: usize>(self, _: impl Isa, lanes: [u8; N]) -> [u8; N] {
        map(lanes, |byte| byte.min(1))
    }

    #[inline(always)]
    fn combine(self, left: u8, right: u8) -> u8 {
        O::apply(left, right)
    }

    #[inline(always)]
    fn finish<const N: usize>(self, _: impl Isa, totals: [u8; N]) -> [u8; N] {
        totals
    }
}

/// The minimum, or the maximum as the minimum in the reverse order.
#[derive(Clone, Copy)]
pub(super) struct Extreme<W>(Encoding<W>);

impl<W: Word> Fold for Extreme<W> {
    type Lane = W;
    type Accumulator = W;

    #[inline(always)]
    fn new(job: &Job<'_>) -> Self {
        let mut order = Encoding::<W>::of(job.dtype);
        if job.reduce == Reduce::Max {
            order.flip = !order.flip;
        }
        Self(order)
    }

    #[inline(always)]
    fn start<const N: usize>(self, _: impl Isa, lanes: [W; N]) -> [W; N] {
        map(lanes, |word| self.0.apply(word))
    }

    #[inline(always)]
    fn combine(self, left: W, right: W) -> W {
        left.min(right)
    }

    #[inline(always)]
    fn finish<const N: usize>(self, isa: impl Isa, totals: [W; N]) -> [W; N] {
        self.start(isa, totals)
    }
}
