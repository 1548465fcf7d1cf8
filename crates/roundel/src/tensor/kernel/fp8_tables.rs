//! The tables with which `fp8_pair` adds and multiplies 8-bit floats.
//!
//! They work on levels. A level is like the code of a magnitude, an exponent above a mantissa, but
//! has no subnormals and no greatest exponent. So scaling by a power of two only adds to it.

use crate::tensor::fp8::Format;
use std::array::from_fn;

impl Format {
    /// The levels from one power of two to the next.
    fn octave(self) -> i32 {
        1 << self.mantissa_bits
    }

    /// The level of a positive `value`, rounded down. That of 1.0 is 0.
    fn level_below(self, value: f32) -> i32 {
        (value.to_bits() as i32 - 1f32.to_bits() as i32) >> (23 - self.mantissa_bits)
    }

    /// The level nearest to a positive `value`, the even one in a tie.
    fn level(self, value: f32) -> i32 {
        let below = self.level_below(value);
        let middle = self.value(below).midpoint(self.value(below + 1));
        below + i32::from(value > middle || value == middle && below % 2 != 0)
    }

    fn value(self, level: i32) -> f32 {
        f32::from_bits((1f32.to_bits() as i32 + (level << (23 - self.mantissa_bits))) as u32)
    }

    /// The number from 1 up to 2 that has the mantissa of `level`.
    fn significand(self, level: i32) -> f32 {
        self.value(level & (self.octave() - 1))
    }

    /// The code of 1.0, which is also what turns the level of a normal number into its code.
    fn one(self) -> i32 {
        self.narrow(1.0) as i32
    }

    /// The level of each magnitude plus `offset`, with stand-ins for those that have none.
    fn levels(self, offset: i32, [zero, infinity, nan]: [u8; 3]) -> [u8; 128] {
        from_fn(|code| match self.widen(code as u32) {
            0.0 => zero,
            f32::INFINITY => infinity,
            value if value.is_nan() => nan,
            value => (self.level(value) + offset) as u8,
        })
    }
}

/// For the sum or the average. Levels are unsigned here.
///
/// Significands get two extra bits to be added: one to round by, and one that says whether any others
/// were lost. They get three to be subtracted, since the result may be an octave lower.
#[derive(Clone, Copy)]
pub(super) struct SumTables {
    pub(super) format: Format,
    /// Two levels below this one have a finite sum.
    pub(super) large: u8,
    /// By code.
    pub(super) levels: [u8; 128],
    /// By the greater level: its significand, for adding and for subtracting.
    pub(super) greater: [[u8; 64]; 2],
    /// By how far the lesser level is below the top of the greater's octave: its significand, shifted
    /// to match, for adding and negated for subtracting.
    pub(super) lesser: [[u8; 64]; 2],
    /// By the total of the significands: how far the result is above the top of that octave, or of
    /// the one below it after subtracting.
    pub(super) steps: [u8; 128],
    /// By the low bits of a level: the code of a subnormal result.
    pub(super) subnormals: [u8; 64],
}

impl SumTables {
    /// How far the level of a normal number is above its code.
    pub(super) const RAISE: u8 = 64;
    // These are so far from each other and from the rest that the greater of two is the sum.
    const ZERO: u8 = 8;
    pub(super) const INFINITY: u8 = 216;
    pub(super) const NAN: u8 = 244;

    /// For the sum times `scale`, a power of two.
    pub(super) fn new(format: Format, scale: f32) -> Self {
        let (offset, top) = (format.one() + i32::from(Self::RAISE), format.octave() - 1);
        let [adding, subtracting] = [2, 3].map(|extra| (format.octave() << extra) as f32);
        let shifted = |gap: usize, unit: f32| {
            let exact = format.value(top - gap as i32) * unit;
            exact as u8 | u8::from(exact.fract() != 0.0)
        };
        Self {
            format,
            large: Self::RAISE + format.overflow as u8 - format.octave() as u8,
            levels: format.levels(offset, [Self::ZERO, Self::INFINITY, Self::NAN]),
            greater: [adding, subtracting]
                .map(|unit| from_fn(|level| (format.significand(level as i32) * unit) as u8)),
            lesser: [
                from_fn(|gap| shifted(gap, adding)),
                from_fn(|gap| shifted(gap, subtracting).wrapping_neg()),
            ],
            steps: from_fn(|total| {
                (format.level(total.max(1) as f32 / adding * scale) - top) as u8
            }),
            // A sum that is small enough to be rounded again here was exact.
            subnormals: from_fn(|bits| {
                let level = top + 1 + (bits as i32 - top - 1).rem_euclid(64);
                format.narrow(format.value(level - offset)) as u8
            }),
        }
    }
}

/// For the product. Levels are signed here, and the sum of two is nearly that of their product.
#[derive(Clone, Copy)]
pub(super) struct ProductTables {
    pub(super) format: Format,
    /// The code of 1.0.
    pub(super) one: u8,
    /// The level of the least normal number.
    pub(super) normal: u8,
    /// Any sum of levels up to this one gives zero.
    pub(super) tiny: u8,
    /// By code.
    pub(super) levels: [u8; 128],
    /// By the two mantissas: what the sum of the levels lacks.
    pub(super) steps: [u8; 64],
    /// The same in half levels, where an odd number stands for anything between two levels.
    pub(super) half_steps: [u8; 64],
    /// By the low bits of a half level: the code of a subnormal product.
    pub(super) subnormals: [u8; 128],
    /// By the low bits of the level of infinity or NaN: its code.
    pub(super) not_finite: [u8; 64],
}

impl ProductTables {
    pub(super) const ZERO: u8 = i8::MIN as u8;
    pub(super) const INFINITY: u8 = Self::NAN - 1;
    const NAN: u8 = i8::MAX as u8;

    pub(super) fn new(format: Format) -> Self {
        let normal = format.octave() - format.one();
        let tiny = normal - 6 * format.octave();
        // The product of two significands, and the sum of their levels.
        let multiply = |mantissas: usize| {
            let both = [mantissas >> format.mantissa_bits, mantissas];
            let [left, right] = both.map(|bits| bits as i32 % format.octave());
            (format.value(left) * format.value(right), left + right)
        };
        Self {
            format,
            one: format.one() as u8,
            normal: normal as u8,
            tiny: tiny as u8,
            levels: format.levels(0, [Self::ZERO, Self::INFINITY, Self::NAN]),
            steps: from_fn(|mantissas| {
                let (product, sum) = multiply(mantissas);
                (format.level(product) - sum) as u8
            }),
            half_steps: from_fn(|mantissas| {
                let (product, sum) = multiply(mantissas);
                let below = format.level_below(product);
                2 * (below - sum) as u8 + u8::from(format.value(below) != product)
            }),
            subnormals: from_fn(|bits| {
                let halves = 2 * tiny + (bits as i32 - 2 * tiny).rem_euclid(128);
                let [below, above] = [halves, halves + 1].map(|halves| format.value(halves >> 1));
                format.narrow(below.midpoint(above)) as u8
            }),
            not_finite: from_fn(|bits| match bits as u8 == Self::INFINITY % 64 {
                true => format.overflow as u8,
                false => format.nan as u8,
            }),
        }
    }
}
