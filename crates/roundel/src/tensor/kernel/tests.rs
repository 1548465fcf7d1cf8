//! Every path that this processor has, against the serial loop.

use super::serial::{self, decode, encode};
use super::{Kernel, isa, table};
use crate::ErrorKind;
use crate::tensor::{DType, Reduce};
use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, TestRng};

const FLOATS: [DType; 6] = {
    use DType::*;
    [F8E4M3FN, F8E5M2, F16, BF16, F32, F64]
};
const ARITHMETIC: [Reduce; 5] = {
    use Reduce::*;
    [Sum, Average, Product, Min, Max]
};
/// Enough elements for a whole block, a short one and single lanes, in every kernel.
const EVERY_BLOCK: usize = 256 + 8 + 3;
const GUARD: u8 = 0xa5;

fn kernels(dtype: DType, reduce: Reduce) -> impl Iterator<Item = Kernel> {
    isa::supported().filter_map(move |path| path(dtype, reduce))
}

/// Elements `skew` bytes into some memory, with guard bytes on both sides.
fn lay_out(dtype: DType, elements: &[u128], skew: usize) -> Vec<u8> {
    let mut bytes = vec![GUARD; skew];
    for element in elements {
        bytes.extend(&element.to_le_bytes()[..dtype.host_bytes()]);
    }
    bytes.extend([GUARD; 64]);
    bytes
}

/// Runs every path over `sources` and expects `result` in the `outputs`, and no other change. An
/// output is an index into the sources, or past them for memory of its own.
fn expect(dtype: DType, reduce: Reduce, sources: &[Vec<u128>], outputs: &[usize], result: &[u128]) {
    let blank = vec![u128::MAX / 3; result.len()];
    let all = 0..outputs
        .iter()
        .fold(sources.len(), |count, &output| count.max(output + 1));
    let skew = |index: usize| (result.len() + 7 * index) % 64;
    let initial = |index: usize| lay_out(dtype, sources.get(index).unwrap_or(&blank), skew(index));
    let before: Vec<Vec<u8>> = all.clone().map(initial).collect();
    let mut after = before.clone();
    for &output in outputs {
        after[output] = lay_out(dtype, result, skew(output));
    }
    let mut paths = 0;
    for kernel in kernels(dtype, reduce) {
        let mut memory = before.clone();
        let starts: Vec<*mut u8> = (all.clone().zip(&mut memory))
            .map(|(index, bytes)| bytes[skew(index)..].as_mut_ptr())
            .collect();
        let from: Vec<_> = starts[..sources.len()]
            .iter()
            .map(|start| start.cast_const())
            .collect();
        let to: Vec<_> = outputs.iter().map(|&output| starts[output]).collect();
        // SAFETY: each vector holds that many elements after its start.
        unsafe { kernel.fold(&from, &to, result.len()) };
        for (index, (found, wanted)) in memory.iter().zip(&after).enumerate() {
            if found != wanted {
                let byte = found.iter().zip(wanted).take_while(|(a, b)| a == b).count();
                let at = byte.wrapping_sub(skew(index)) / dtype.host_bytes();
                let inputs: Vec<_> = sources.iter().map(|source| source.get(at)).collect();
                let (found, wanted) = (&found[byte..][..1], result.get(at));
                panic!(
                    "{dtype} {reduce}, path {paths}, memory {index}, element {at} of {}: \
                     {inputs:x?} should give {wanted:x?}, found the byte {found:x?}",
                    result.len()
                );
            }
        }
        paths += 1;
    }
    assert_eq!(paths, isa::supported().count());
}

fn expect_serial(dtype: DType, reduce: Reduce, sources: &[Vec<u128>], outputs: &[usize]) {
    let result = (0..sources[0].len()).map(|at| {
        let column: Vec<u128> = sources.iter().map(|source| source[at]).collect();
        serial::fold(dtype, reduce, &column).unwrap()
    });
    expect(dtype, reduce, sources, outputs, &result.collect::<Vec<_>>());
}

/// Expects one element from each source to give `result`, in every lane.
fn expect_bits(dtype: DType, reduce: Reduce, elements: &[u128], result: u128) {
    let sources: Vec<_> = elements
        .iter()
        .map(|&bits| vec![bits; EVERY_BLOCK])
        .collect();
    expect(dtype, reduce, &sources, &[0, 1], &[result; EVERY_BLOCK]);
}

fn expect_value(dtype: DType, reduce: Reduce, values: &[f64], result: f64) {
    let elements: Vec<u128> = values.iter().map(|&value| encode(dtype, value)).collect();
    expect_bits(dtype, reduce, &elements, encode(dtype, result));
}

/// Random bits, of a `style`: any, near 1.0 as a float, or at the edges of the type's range.
fn element(rng: &mut TestRng, dtype: DType, style: u32) -> u128 {
    let part = match dtype {
        DType::C64 => Some(DType::F32),
        DType::C128 => Some(DType::F64),
        _ => None,
    };
    if let Some(part) = part {
        return element(rng, part, style) | element(rng, part, style) << part.bits();
    }
    let width = 8 * dtype.host_bytes();
    let random = rng.next_u64();
    let top = match style {
        0 => random,
        1 => ((0x3f << 56) + (random >> 7)) | random << 63,
        _ => {
            // Ones from the top down, if any, give or take one: zero, infinity, NaN and their like.
            let run = !(u64::MAX >> (random % 16));
            let nudge = ((random >> 32) % 3).wrapping_sub(1) << (64 - width);
            run.wrapping_add(nudge) ^ (random & 1 << 63)
        }
    };
    u128::from(top >> (64 - width))
}

#[test]
fn every_path_gives_the_bits_of_a_serial_loop() {
    let mut rng = TestRng::deterministic_rng(RngAlgorithm::XorShift);
    let rounds = if cfg!(debug_assertions) { 24 } else { 120 };
    for kernel in isa::supported().take(1).flat_map(table).flatten().flatten() {
        let Kernel { dtype, reduce, .. } = kernel;
        for round in 0..rounds {
            let ranks = [2, 1, 3, 2, 4, 2, 7, 19][round % 8];
            let most = [3, 70, 600, 600, 2600 / dtype.host_bytes()][round % 5];
            let count = most - rng.next_u32() as usize % (most + 1).min(500);
            let mut source = |_| {
                (0..count)
                    .map(|_| element(&mut rng, dtype, round as u32 % 3))
                    .collect()
            };
            let sources: Vec<Vec<u128>> = (0..ranks).map(&mut source).collect();
            let outputs: Vec<usize> = match rng.next_u32() % 3 {
                0 => (0..ranks + 2)
                    .filter(|_| rng.next_u32().is_multiple_of(2))
                    .collect(),
                1 => vec![ranks + 1, ranks - 1],
                _ => (0..ranks).collect(),
            };
            expect_serial(dtype, reduce, &sources, &outputs);
        }
    }
}

fn every_pair_of_bytes() -> [Vec<u128>; 2] {
    let pairs = || 0..1u128 << 16;
    [
        pairs().map(|pair| pair >> 8).collect(),
        pairs().map(|pair| pair & 0xff).collect(),
    ]
}

#[test]
fn every_pair_of_8_bit_floats_is_reduced_exactly() {
    let sources = every_pair_of_bytes();
    for dtype in [DType::F8E4M3FN, DType::F8E5M2] {
        for reduce in ARITHMETIC {
            expect_serial(dtype, reduce, &sources, &[0, 1]);
        }
    }
}

/// A block with no large value may take a shorter way, which the order above never lets it take.
#[test]
fn every_pair_of_8_bit_floats_is_reduced_exactly_among_no_larger_ones() {
    let mut pairs: Vec<[u128; 2]> = (0..1 << 16).map(|pair| [pair >> 8, pair & 0xff]).collect();
    pairs.sort_by_key(|[a, b]| (a & 0x7f).max(b & 0x7f));
    for pairs in
        pairs.chunk_by(|[a, b], [c, d]| (a & 0x7f).max(b & 0x7f) == (c & 0x7f).max(d & 0x7f))
    {
        let sources = [0, 1].map(|at| pairs.iter().map(|pair| pair[at]).collect());
        for dtype in [DType::F8E4M3FN, DType::F8E5M2] {
            for reduce in ARITHMETIC {
                expect_serial(dtype, reduce, &sources, &[0, 1]);
            }
        }
    }
}

#[test]
fn every_16_bit_float_is_widened_and_rounded_exactly() {
    let all: Vec<u128> = (0..1 << 16).collect();
    let next: Vec<u128> = all.iter().map(|bits| (bits + 1) & 0xffff).collect();
    for dtype in [DType::F16, DType::BF16] {
        expect_serial(dtype, Reduce::Max, std::slice::from_ref(&all), &[0]);
        // Each of these is a tie, and the thirds fall on either side of one.
        expect_serial(
            dtype,
            Reduce::Average,
            &[all.clone(), next.clone()],
            &[0, 1],
        );
        expect_serial(
            dtype,
            Reduce::Average,
            &[all.clone(), next.clone(), all.clone()],
            &[3],
        );
    }
}

#[test]
fn floats_are_folded_in_rank_order() {
    expect_value(DType::F32, Reduce::Sum, &[1e8, 1.0, -1e8, 1.0], 1.0);
    expect_value(DType::F64, Reduce::Sum, &[1.0, 1.0, 1e17, -1e17], 0.0);
}

#[test]
fn narrow_floats_accumulate_in_f32_and_round_once() {
    expect_value(DType::BF16, Reduce::Sum, &[256.0, 1.0, 1.0], 258.0);
    expect_value(DType::F16, Reduce::Sum, &[2048.0, 1.0, 1.0], 2050.0);
    expect_value(DType::F8E4M3FN, Reduce::Sum, &[16.0, 1.0, 1.0], 18.0);
    expect_value(DType::F8E5M2, Reduce::Sum, &[8.0, 1.0, 1.0], 10.0);
    expect_value(DType::F16, Reduce::Average, &[65504.0; 3], 65504.0);
    expect_value(DType::F8E4M3FN, Reduce::Average, &[448.0; 2], 448.0);
}

#[test]
fn fp8_overflows_to_nan_or_to_infinity() {
    expect_value(DType::F8E4M3FN, Reduce::Sum, &[448.0, 16.0], 448.0);
    expect_bits(DType::F8E4M3FN, Reduce::Sum, &[0xfe, 0xfe], 0x7f);
    expect_bits(DType::F8E5M2, Reduce::Sum, &[0xfb, 0xfb], 0xfc);
}

#[test]
fn a_sum_of_negative_zeros_is_negative_zero() {
    for dtype in FLOATS {
        let negative_zero = 1 << (dtype.bits() - 1);
        for ranks in 1..4 {
            expect_bits(
                dtype,
                Reduce::Sum,
                &vec![negative_zero; ranks],
                negative_zero,
            );
            expect_bits(
                dtype,
                Reduce::Average,
                &vec![negative_zero; ranks],
                negative_zero,
            );
        }
    }
}

#[test]
fn any_nan_gives_the_canonical_nan_even_alone() {
    for dtype in FLOATS {
        let (odd, one) = ((1 << dtype.bits()) - 1, encode(dtype, 1.0));
        for reduce in ARITHMETIC {
            for elements in [&[odd][..], &[odd, one], &[one, odd >> 1], &[one, odd, one]] {
                expect_bits(dtype, reduce, elements, encode(dtype, f64::NAN));
            }
        }
    }
}

#[test]
fn a_lone_nan_is_made_canonical_in_any_lane() {
    for (dtype, lane) in FLOATS
        .into_iter()
        .flat_map(|dtype| (0..75).map(move |lane| (dtype, lane)))
    {
        let mut sources = [vec![0; 75], vec![0; 75]];
        sources[1][lane] = (1 << dtype.bits()) - 1;
        expect_serial(dtype, Reduce::Sum, &sources, &[0, 1]);
    }
}

#[test]
fn min_and_max_order_negative_zero_below_zero() {
    for dtype in FLOATS {
        for zeros in [[0.0, -0.0], [-0.0, 0.0]] {
            expect_value(dtype, Reduce::Min, &zeros, -0.0);
            expect_value(dtype, Reduce::Max, &zeros, 0.0);
        }
    }
}

#[test]
fn integer_sums_and_products_wrap() {
    expect_bits(DType::I32, Reduce::Sum, &[0x7fff_ffff, 1], 0x8000_0000);
    expect_bits(DType::U8, Reduce::Product, &[16, 17], 16);
    expect_bits(DType::I4, Reduce::Sum, &[0xf7, 0x13], 0x0a);
}

#[test]
fn integer_averages_truncate_and_never_overflow() {
    let most = u128::from(u64::MAX);
    expect_bits(
        DType::U64,
        Reduce::Average,
        &[most, most, most - 1],
        most - 1,
    );
    expect_bits(DType::I64, Reduce::Average, &[1 << 63; 5], 1 << 63);
    expect_bits(
        DType::I8,
        Reduce::Average,
        &[-3i8 as u8 as u128, 0],
        -1i8 as u8 as u128,
    );
    expect_bits(DType::U8, Reduce::Average, &[255; 300], 255);
    expect_bits(DType::I4, Reduce::Average, &[0x8, 0x9], 0x9);
}

#[test]
fn reductions_with_no_meaning_are_unsupported() {
    for (&dtype, &reduce) in DType::ALL
        .iter()
        .flat_map(|d| Reduce::ALL.iter().map(move |r| (d, r)))
    {
        let refusal = Kernel::new(dtype, reduce).err().map(|error| error.kind());
        let meaningless = serial::fold(dtype, reduce, &[0]).is_none();
        assert_eq!(
            refusal,
            meaningless.then_some(ErrorKind::Unsupported),
            "{dtype} {reduce}"
        );
    }
    assert_eq!(
        Kernel::new(DType::C64, Reduce::Min)
            .unwrap_err()
            .to_string(),
        "c64 has no reduction \"min\": it has sum, average, product"
    );
}

#[test]
fn fp8_values_convert_as_the_serial_loop_says() {
    use crate::tensor::{F8E4M3FN, F8E5M2};
    type Conversions = (DType, fn(u8) -> f32, fn(f32) -> u8);
    let formats: [Conversions; 2] = [
        (
            DType::F8E4M3FN,
            |b| F8E4M3FN::from_bits(b).into(),
            |v| F8E4M3FN::from_f32(v).to_bits(),
        ),
        (
            DType::F8E5M2,
            |b| F8E5M2::from_bits(b).into(),
            |v| F8E5M2::from_f32(v).to_bits(),
        ),
    ];
    for (dtype, widen, narrow) in formats {
        for bits in 0..=u8::MAX {
            let (found, wanted) = (f64::from(widen(bits)), decode(dtype, bits.into()));
            assert!(found.to_bits() == wanted.to_bits() || found.is_nan() && wanted.is_nan());
        }
        // Every tie, and the `f32`s on both sides of it.
        let near_ties = (0..1u32 << 13)
            .flat_map(|top| [-1, 0, 1].map(|by| (top << 19).wrapping_add_signed(by)));
        for value in near_ties.map(f32::from_bits) {
            let found = encode(dtype, decode(dtype, narrow(value).into()));
            assert_eq!(found, encode(dtype, value.into()), "{dtype} {value:e}");
        }
    }
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[test]
fn the_callers_float_mode_changes_nothing_and_is_restored() {
    use super::float_mode::{read, write};
    // Subnormals flushed to zero, and rounding towards zero.
    let odd_mode = if cfg!(target_arch = "x86_64") {
        0xffc0
    } else {
        0x1c8_0000
    };
    let mut rng = TestRng::deterministic_rng(RngAlgorithm::XorShift);
    let kernels = isa::supported().flat_map(table).flatten().flatten();
    for kernel in kernels.filter(|kernel| {
        kernel.dtype.name().contains(['f', 'c']) || kernel.reduce == Reduce::Average
    }) {
        let Kernel { dtype, reduce, .. } = kernel;
        let mut source = || {
            (0..EVERY_BLOCK as u32)
                .map(|at| element(&mut rng, dtype, at % 3))
                .collect()
        };
        let sources: [Vec<u128>; 3] = [source(), source(), source()];
        let result = (0..EVERY_BLOCK)
            .map(|at| serial::fold(dtype, reduce, &sources.each_ref().map(|s| s[at])));
        let expected = lay_out(dtype, &result.flatten().collect::<Vec<_>>(), 0);
        let memory = sources.map(|source| lay_out(dtype, &source, 0));
        let mut output = memory[0].clone();
        let usual = read();
        // SAFETY: the vectors are long enough, and only the kernel runs in the odd mode.
        let left = unsafe {
            write(odd_mode);
            kernel.fold(
                &memory.each_ref().map(|bytes| bytes.as_ptr()),
                &[output.as_mut_ptr()],
                EVERY_BLOCK,
            );
            let left = read();
            write(usual);
            left
        };
        assert_eq!(left, odd_mode);
        assert!(output == expected, "{dtype} {reduce}");
    }
}

#[test]
fn every_8_bit_float_is_rounded_to_exactly_from_f32() {
    let mut rng = TestRng::deterministic_rng(RngAlgorithm::XorShift);
    // Every pair, with a third that nudges it off a tie, or does anything else.
    let pairs = || 0..1u128 << 16;
    let rounds = if cfg!(debug_assertions) { 1 } else { 8 };
    for dtype in [DType::F8E4M3FN, DType::F8E5M2] {
        for _ in 0..rounds {
            let sources = [
                pairs().map(|pair| pair >> 8).collect(),
                pairs().map(|pair| pair & 0xff).collect(),
                pairs().map(|_| element(&mut rng, dtype, 0)).collect(),
            ];
            for reduce in [Reduce::Sum, Reduce::Average, Reduce::Product] {
                expect_serial(dtype, reduce, &sources, &[3]);
            }
        }
    }
}

fn integers() -> impl Iterator<Item = DType> {
    (DType::ALL.iter().copied()).filter(|dtype| dtype.name().starts_with(['i', 'u']))
}

#[test]
fn every_pair_of_bytes_is_averaged_exactly() {
    let sources = every_pair_of_bytes();
    for dtype in integers().filter(|dtype| dtype.host_bytes() == 1) {
        expect_serial(dtype, Reduce::Average, &sources, &[0, 1]);
    }
}

#[test]
fn integer_averages_are_exact_beside_multiples_of_any_count() {
    let mut rng = TestRng::deterministic_rng(RngAlgorithm::XorShift);
    for dtype in integers() {
        let (half, mask) = (1u128 << (dtype.bits() - 1), (1u128 << dtype.bits()) - 1);
        // The ends of the range and zero, signed or not.
        let edges = [0, 1, half - 1, half, half + 1, mask - 1, mask];
        for ranks in (1..20).chain([49, 255, 256, 257, 1000, 32_767, 32_768, 32_769]) {
            let random = [(); 4].map(|()| element(&mut rng, dtype, 0));
            // The sources agree, but for the first: it is one less, the same or one more.
            let usual: Vec<u128> = (edges.iter().chain(&random))
                .flat_map(|&value| [value & mask; 3])
                .cycle()
                .take(if ranks < 1000 { EVERY_BLOCK } else { 33 })
                .collect();
            let first: Vec<u128> = (usual.iter().zip([mask, 0, 1].iter().cycle()))
                .map(|(value, nudge)| (value + nudge) & mask)
                .collect();
            let result = first.iter().zip(&usual).map(|(&first, &usual)| {
                let signed = dtype.name().starts_with('i');
                let value =
                    |bits: u128| bits as i128 - i128::from(signed) * 2 * (bits & half) as i128;
                let total = value(first) + value(usual) * (ranks as i128 - 1);
                (total / ranks as i128) as u128 & mask
            });
            let expected = lay_out(dtype, &result.collect::<Vec<_>>(), 0);
            let memory = [&first, &usual].map(|source| lay_out(dtype, source, 0));
            let mut sources = vec![memory[1].as_ptr(); ranks];
            sources[0] = memory[0].as_ptr();
            for kernel in kernels(dtype, Reduce::Average) {
                let mut output = memory[0].clone();
                // SAFETY: each vector holds that many elements.
                unsafe { kernel.fold(&sources, &[output.as_mut_ptr()], usual.len()) };
                assert_eq!(output, expected, "{dtype}, {ranks} ranks");
            }
        }
    }
}
