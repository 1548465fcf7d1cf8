//! The documented rules of reduction, one element at a time.

use roundel::{DType, Reduce};

/// The layout of a float.
#[derive(Clone, Copy)]
pub(super) struct Format {
    exponent: u32,
    pub(super) mantissa: u32,
    has_infinity: bool,
}

/// Exact for normal powers, and for those of an `f64`'s subnormals.
fn power_of_two(exponent: i32) -> f64 {
    match exponent {
        ..-1022 => f64::from_bits(1 << (exponent + 1074)),
        _ => f64::from_bits(((exponent + 1023) as u64) << 52),
    }
}

impl Format {
    const fn ieee(exponent: u32, mantissa: u32) -> Self {
        Self {
            exponent,
            mantissa,
            has_infinity: true,
        }
    }

    pub(super) fn bias(self) -> i32 {
        (1 << (self.exponent - 1)) - 1
    }

    pub(super) fn sign(self) -> u64 {
        1 << (self.exponent + self.mantissa)
    }

    /// The least encoding that is not finite.
    fn overflow(self) -> u64 {
        self.sign()
            - if self.has_infinity {
                1 << self.mantissa
            } else {
                1
            }
    }

    fn decode(self, bits: u64) -> f64 {
        let magnitude = bits & (self.sign() - 1);
        let value = if magnitude < self.overflow() {
            let above_least = (magnitude >> self.mantissa).saturating_sub(1);
            let steps = magnitude - (above_least << self.mantissa);
            steps as f64 * power_of_two(above_least as i32 + 1 - self.bias() - self.mantissa as i32)
        } else if self.has_infinity && magnitude == self.overflow() {
            f64::INFINITY
        } else {
            f64::NAN
        };
        if bits & self.sign() == 0 {
            value
        } else {
            -value
        }
    }

    /// Rounds to nearest, ties to even.
    fn encode(self, value: f64) -> u64 {
        let least = 1 - self.bias();
        let exponent = ((value.abs().to_bits() >> 52) as i32 - 1023).max(least);
        let magnitude = if value.is_finite() && exponent <= self.bias() + 1 {
            let steps = value.abs() / power_of_two(exponent - self.mantissa as i32);
            (((exponent - least) as u64) << self.mantissa) + steps.round_ties_even() as u64
        } else {
            u64::MAX
        };
        if value.is_nan() || (!self.has_infinity && magnitude >= self.overflow()) {
            return self.overflow() | 1 << (self.mantissa - 1);
        }
        magnitude.min(self.overflow()) | (u64::from(value.is_sign_negative()) * self.sign())
    }

    /// Rounds a step of a fold. An `f64` has enough bits that rounding twice changes nothing.
    fn round(self, value: f64) -> f64 {
        match self.mantissa {
            52 => value,
            _ => f64::from(value as f32),
        }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Class {
    Bool,
    Integer { bits: usize, signed: bool },
    Float(Format),
    Complex(Format),
}

impl Class {
    pub(super) fn of(dtype: DType) -> Self {
        match dtype {
            DType::Bool => Self::Bool,
            DType::F8E4M3FN => Self::Float(Format {
                has_infinity: false,
                ..Format::ieee(4, 3)
            }),
            DType::F8E5M2 => Self::Float(Format::ieee(5, 2)),
            DType::F16 => Self::Float(Format::ieee(5, 10)),
            DType::BF16 => Self::Float(Format::ieee(8, 7)),
            DType::F32 => Self::Float(Format::ieee(8, 23)),
            DType::F64 => Self::Float(Format::ieee(11, 52)),
            DType::C64 => Self::Complex(Format::ieee(8, 23)),
            DType::C128 => Self::Complex(Format::ieee(11, 52)),
            _ => Self::Integer {
                bits: dtype.bits(),
                signed: dtype.name().starts_with('i'),
            },
        }
    }

    /// The bytes of an element, or of one part of a complex one.
    pub(super) fn lane_bytes(self) -> usize {
        match self {
            Self::Bool => 1,
            Self::Integer { bits, .. } => bits.div_ceil(8),
            Self::Float(it) | Self::Complex(it) => (1 + it.exponent + it.mantissa) as usize / 8,
        }
    }

    pub(super) fn reductions(self) -> &'static [Reduce] {
        use Reduce::{And, Average, Max, Min, Or, Product, Sum, Xor};
        match self {
            Self::Bool => &[Sum, Product, Min, Max, And, Or, Xor],
            Self::Integer { .. } => Reduce::ALL,
            Self::Float(_) => &[Sum, Average, Product, Min, Max],
            Self::Complex(_) => &[Sum, Average, Product],
        }
    }
}

/// Reduces one block from each rank: those of each host in turn, and then the hosts' values.
pub(super) fn fold(dtype: DType, reduce: Reduce, hosts: &[Vec<Vec<u8>>]) -> Vec<u8> {
    let class = Class::of(dtype);
    let (width, len) = (class.lane_bytes(), hosts[0][0].len());
    let ranks: usize = hosts.iter().map(Vec::len).sum();
    let divisor = if reduce == Reduce::Average { ranks } else { 1 };
    let lane = |block: &[u8], index: usize| {
        let mut bytes = [0; 8];
        bytes[..width].copy_from_slice(&block[index * width..][..width]);
        u64::from_le_bytes(bytes)
    };
    let element = |index: usize| match class {
        Class::Bool => in_order(
            hosts,
            |it| lane(it, index) != 0,
            |a, b| booleans(reduce, a, b),
        )
        .into(),
        Class::Integer { bits, signed } => {
            let extension = if signed { 128 - bits } else { 0 };
            let read = |it: &[u8]| i128::from(lane(it, index)) << extension >> extension;
            let folded = in_order(hosts, read, |a, b| integers(reduce, a, b));
            (folded / divisor as i128) as u64 & u64::MAX >> (64 - bits)
        }
        Class::Complex(format) if reduce == Reduce::Product => {
            let round = |value| format.round(value);
            let read =
                |it: &[u8]| [index & !1, index | 1].map(|part| format.decode(lane(it, part)));
            let product = in_order(hosts, read, |[a, b], [c, d]| {
                [round(a * c) - round(b * d), round(a * d) + round(b * c)].map(round)
            });
            format.encode(product[index & 1])
        }
        Class::Float(format) | Class::Complex(format) => {
            let read = |it: &[u8]| format.decode(lane(it, index));
            let folded = in_order(hosts, read, |a, b| format.round(floats(reduce, a, b)));
            format.encode(format.round(folded / divisor as f64))
        }
    };
    let mut result = Vec::with_capacity(len);
    for index in 0..len / width {
        result.extend_from_slice(&element(index).to_le_bytes()[..width]);
    }
    result
}

/// More than eight hosts are cut into even runs, as few as have at most a power of eight each.
fn in_order<T>(
    hosts: &[Vec<Vec<u8>>],
    read: impl Fn(&[u8]) -> T + Copy,
    join: impl Fn(T, T) -> T + Copy,
) -> T {
    if let [host] = hosts {
        return host.iter().map(|it| read(it)).reduce(join).unwrap();
    }
    let mut longest = 1;
    while longest * 8 < hosts.len() {
        longest *= 8;
    }
    let runs = hosts.len().div_ceil(longest);
    let run = |run| &hosts[hosts.len() * run / runs..hosts.len() * (run + 1) / runs];
    (0..runs)
        .map(|it| in_order(run(it), read, join))
        .reduce(join)
        .unwrap()
}

fn booleans(reduce: Reduce, a: bool, b: bool) -> bool {
    match reduce {
        Reduce::Sum | Reduce::Max | Reduce::Or => a | b,
        Reduce::Xor => a ^ b,
        _ => a & b,
    }
}

fn integers(reduce: Reduce, a: i128, b: i128) -> i128 {
    match reduce {
        Reduce::Product => a.wrapping_mul(b),
        Reduce::Min => a.min(b),
        Reduce::Max => a.max(b),
        Reduce::And => a & b,
        Reduce::Or => a | b,
        Reduce::Xor => a ^ b,
        _ => a + b,
    }
}

fn floats(reduce: Reduce, a: f64, b: f64) -> f64 {
    match reduce {
        _ if a.is_nan() || b.is_nan() => f64::NAN,
        Reduce::Product => a * b,
        Reduce::Min => std::cmp::min_by(a, b, f64::total_cmp),
        Reduce::Max => std::cmp::max_by(a, b, f64::total_cmp),
        _ => a + b,
    }
}
