//! Floats of 8 bits, and conversions between `f32` and any narrower float.

use bytemuck::{Pod, Zeroable};
use std::fmt;

const F32_MANTISSA_BITS: u32 = 23;
const F32_BIAS: u32 = 127;
const F32_SIGN: u32 = 1 << 31;
const F32_INFINITY: u32 = f32::INFINITY.to_bits();
const F32_NAN: u32 = 0x7fc0_0000;

/// The layout of a float whose exponent is narrower than `f32`'s.
///
/// The conversions have no branches, so that loops over them vectorise. Their float arithmetic is
/// exact and on normal numbers, so the processor's rounding and flush-to-zero modes do not matter.
#[derive(Clone, Copy)]
pub(super) struct Format {
    bits: u32,
    pub(super) mantissa_bits: u32,
    /// The code after that of the largest finite number: infinity if there is one, or else NaN.
    pub(super) overflow: u32,
    pub(super) nan: u32,
}

impl Format {
    pub(super) const E4M3FN: Self = Self {
        bits: 8,
        mantissa_bits: 3,
        overflow: 0x7f,
        nan: 0x7f,
    };
    pub(super) const E5M2: Self = Self {
        bits: 8,
        mantissa_bits: 2,
        overflow: 0x7c,
        nan: 0x7e,
    };
    pub(super) const F16: Self = Self {
        bits: 16,
        mantissa_bits: 10,
        overflow: 0x7c00,
        nan: 0x7e00,
    };

    /// The `f32` exponent field of the smallest normal number.
    const fn least_exponent(self) -> u32 {
        let exponent_bits = self.bits - 1 - self.mantissa_bits;
        F32_BIAS + 2 - (1 << (exponent_bits - 1))
    }

    /// The `f32` with the value of `code`.
    #[inline(always)]
    pub(super) fn widen(self, code: u32) -> f32 {
        let sign = (code << (32 - self.bits)) & F32_SIGN;
        let code = code & ((1 << (self.bits - 1)) - 1);
        let magnitude = if code < 1 << self.mantissa_bits {
            let step = (self.least_exponent() - self.mantissa_bits) << F32_MANTISSA_BITS;
            (code as i32 as f32 * f32::from_bits(step)).to_bits()
        } else if code < self.overflow {
            (code << (F32_MANTISSA_BITS - self.mantissa_bits))
                + ((self.least_exponent() - 1) << F32_MANTISSA_BITS)
        } else if code == self.overflow && self.overflow != self.nan {
            F32_INFINITY
        } else {
            F32_NAN
        };
        f32::from_bits(sign | magnitude)
    }

    /// The code nearest to `value`, the even one in a tie. The sign is kept, a NaN's too.
    #[inline(always)]
    pub(super) fn narrow(self, value: f32) -> u32 {
        let sign = (value.to_bits() & F32_SIGN) >> (32 - self.bits);
        let magnitude = value.to_bits() & !F32_SIGN;
        // A subnormal result keeps the least exponent, and drops more of the mantissa instead.
        let exponent = magnitude >> F32_MANTISSA_BITS;
        let capped = exponent.min(self.least_exponent());
        let rebased = magnitude + (1 << F32_MANTISSA_BITS) - (capped << F32_MANTISSA_BITS);
        let dropped =
            (F32_MANTISSA_BITS - self.mantissa_bits + self.least_exponent() - capped).min(31);
        let odd = (rebased >> dropped) & 1;
        let rounded = (rebased + (1 << (dropped - 1)) - 1 + odd) >> dropped;
        sign | if magnitude > F32_INFINITY {
            self.nan
        } else {
            rounded.min(self.overflow)
        }
    }
}

macro_rules! fp8 {
    ($(#[$doc:meta])* $name:ident, $format:expr) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, Pod, Zeroable)]
        #[repr(transparent)]
        pub struct $name(u8);

        impl $name {
            /// Rounds `value` to the nearest, ties to even, as `ml_dtypes` does.
            #[inline]
            pub fn from_f32(value: f32) -> Self {
                Self($format.narrow(value) as u8)
            }

            /// The value, exactly.
            #[inline]
            pub fn to_f32(self) -> f32 {
                $format.widen(self.0.into())
            }

            /// The number with this encoding.
            pub const fn from_bits(bits: u8) -> Self {
                Self(bits)
            }

            /// The encoding.
            pub const fn to_bits(self) -> u8 {
                self.0
            }
        }

        impl From<$name> for f32 {
            fn from(value: $name) -> Self {
                value.to_f32()
            }
        }

        impl PartialEq for $name {
            fn eq(&self, other: &Self) -> bool {
                self.to_f32() == other.to_f32()
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Debug::fmt(&self.to_f32(), f)
            }
        }
    };
}

fp8! {
    /// A float with 4 bits of exponent and 3 of mantissa. The largest is 448, and there is no
    /// infinity: whatever rounds beyond 448 becomes NaN.
    F8E4M3FN, Format::E4M3FN
}

fp8! {
    /// A float with 5 bits of exponent and 2 of mantissa. The largest is 57344, and whatever rounds
    /// beyond that becomes infinite.
    F8E5M2, Format::E5M2
}
