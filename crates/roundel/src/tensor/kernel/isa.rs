//! The instruction sets that the kernels are compiled for, and the choice among them.

use super::{Fold, Job, Path, fold_range, map, select};
use crate::tensor::fp8::Format;
use std::ops::Range;

/// An instruction set. A value of the type is proof that this processor has it.
///
/// The methods are the few steps for which the compiler does not find the best instructions itself.
pub(super) trait Isa: Copy {
    /// [`fold_range`], compiled for this instruction set.
    ///
    /// # Safety
    ///
    /// As for [`Kernel::fold`](super::Kernel::fold), and the processor must have the instructions.
    unsafe fn run<F: Fold, const N: usize>(job: &Job<'_>, bytes: Range<usize>);

    /// Whether the processor converts `f16`s itself.
    #[inline(always)]
    fn has_f16(self) -> bool {
        true
    }

    fn widen_f16<const N: usize>(self, lanes: [u16; N]) -> [f32; N];

    fn narrow_f16<const N: usize>(self, values: [f32; N]) -> [u16; N];

    /// False only if no value is a NaN. Worth writing where it costs less than replacing NaNs.
    #[inline(always)]
    fn may_hold_nan<const N: usize>(self, _: [f32; N]) -> bool {
        true
    }
}

/// The paths that this processor can run, best first.
pub(super) fn supported() -> impl Iterator<Item = Path> {
    named().map(|(_, path)| path)
}

/// The name of the path that is used.
#[cfg_attr(roundel_loom, expect(dead_code))]
pub(crate) fn simd_path() -> &'static str {
    named().next().expect("the portable path is always there").0
}

fn named() -> impl Iterator<Item = (&'static str, Path)> {
    let paths: [(bool, _, Path); _] = [
        #[cfg(target_arch = "x86_64")]
        (
            x86::Avx512::is_supported() && is_x86_feature_detected!("avx512vbmi"),
            "AVX-512",
            super::fp8_pair::select::<x86::Avx512>,
        ),
        #[cfg(target_arch = "x86_64")]
        (
            x86::Avx512::is_supported(),
            "AVX-512",
            select::<x86::Avx512>,
        ),
        #[cfg(target_arch = "x86_64")]
        (x86::Avx2::is_supported(), "AVX2", select::<x86::Avx2>),
        #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
        (arm::Neon::is_supported(), "NEON", select::<arm::Neon>),
        (true, "portable", select::<Portable>),
    ];
    (paths.into_iter()).filter_map(|(supported, name, path)| supported.then_some((name, path)))
}

#[derive(Clone, Copy)]
pub(super) struct Portable;

impl Isa for Portable {
    unsafe fn run<F: Fold, const N: usize>(job: &Job<'_>, bytes: Range<usize>) {
        // SAFETY: passed on from the caller.
        unsafe { fold_range::<F, N>(Self, job, bytes) }
    }

    #[inline(always)]
    fn has_f16(self) -> bool {
        false
    }

    #[inline(always)]
    fn widen_f16<const N: usize>(self, lanes: [u16; N]) -> [f32; N] {
        map(lanes, |bits| Format::F16.widen(bits.into()))
    }

    #[inline(always)]
    fn narrow_f16<const N: usize>(self, values: [f32; N]) -> [u16; N] {
        map(values, |value| Format::F16.narrow(value) as u16)
    }
}

/// Declares an instruction set by its features, the `f32`s in a vector, and its intrinsics.
///
/// They cannot be passed as closures, which would be compiled without the features and so keep the
/// intrinsics from being inlined.
#[cfg(any(
    target_arch = "x86_64",
    all(target_arch = "aarch64", target_endian = "little")
))]
macro_rules! isa {
    ($name:ident {
        features: $detect:ident[$($feature:tt),*],
        width: $width:literal,
        widen_f16: $widen:expr,
        narrow_f16: $narrow:expr,
        $(unordered: |$left:ident, $right:ident| $unordered:expr,)?
    }) => {
        #[derive(Clone, Copy)]
        pub(super) struct $name(());

        impl $name {
            pub(super) fn is_supported() -> bool {
                $(std::arch::$detect!($feature))&&*
            }
        }

        #[allow(clippy::missing_transmute_annotations, reason = "the intrinsics name the types")]
        impl Isa for $name {
            $(#[target_feature(enable = $feature)])*
            unsafe fn run<F: Fold, const N: usize>(job: &Job<'_>, bytes: Range<usize>) {
                // SAFETY: passed on from the caller.
                unsafe { fold_range::<F, N>(Self(()), job, bytes) }
            }

            #[inline(always)]
            fn widen_f16<const N: usize>(self, lanes: [u16; N]) -> [f32; N] {
                isa!(@convert lanes, [u16 => f32; $width], $widen)
            }

            #[inline(always)]
            fn narrow_f16<const N: usize>(self, values: [f32; N]) -> [u16; N] {
                isa!(@convert values, [f32 => u16; $width], $narrow)
            }

            $(#[inline(always)]
            fn may_hold_nan<const N: usize>(self, values: [f32; N]) -> bool {
                let (pairs, rest) = values.as_chunks::<{ 2 * $width }>();
                let mut mask = 0;
                for &pair in pairs {
                    // SAFETY: `self` proves that the instructions exist, and vectors are plain data.
                    mask |= unsafe {
                        let [$left, $right] = transmute(pair);
                        $unordered
                    };
                }
                mask != 0 || !rest.is_empty()
            })?
        }
    };
    (@convert $input:ident, [$from:ty => $to:ty; $width:literal], $convert:expr) => {{
        const { assert!(N < $width || N % $width == 0) };
        let mut output = [<$to>::default(); N];
        let used = N.min($width);
        for start in (0..N / used).map(|chunk| chunk * used) {
            let mut chunk = [<$from>::default(); $width];
            chunk[..used].copy_from_slice(&$input[start..start + used]);
            // SAFETY: `self` proves that the instruction exists, and vectors are plain data.
            let chunk: [$to; $width] = unsafe { transmute($convert(transmute(chunk))) };
            output[start..start + used].copy_from_slice(&chunk[..used]);
        }
        output
    }};
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use super::{Fold, Isa, Job, Range, fold_range};
    use std::arch::asm;
    use std::arch::x86_64::*;
    use std::mem::transmute;

    isa!(Avx512 {
        features: is_x86_feature_detected["avx512f", "avx512bw", "avx512dq", "avx512vl"],
        width: 16,
        // Unlike `_mm512_cvtph_ps`, this form can read straight from memory.
        widen_f16: _mm512_cvt_roundph_ps::<_MM_FROUND_CUR_DIRECTION>,
        narrow_f16: narrow_16,
        unordered: |left, right| _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(left, right),
    });

    isa!(Avx2 {
        features: is_x86_feature_detected["avx2", "f16c"],
        width: 8,
        widen_f16: _mm256_cvtph_ps,
        narrow_f16: narrow_8,
        unordered: |left, right| _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_UNORD_Q>(left, right)),
    });

    // Given the intrinsics, the compiler converts again for each output, as part of the store. The
    // conversions are the slowest step, so that takes half as long again.

    #[inline]
    #[target_feature(enable = "avx512f")]
    fn narrow_16(values: __m512) -> __m256i {
        let halves;
        // SAFETY: touches only the registers named.
        unsafe {
            asm!("vcvtps2ph {}, {}, 0", lateout(ymm_reg) halves, in(zmm_reg) values,
                options(pure, nomem, nostack));
        }
        halves
    }

    #[inline]
    #[target_feature(enable = "f16c")]
    fn narrow_8(values: __m256) -> __m128i {
        let halves;
        // SAFETY: touches only the registers named.
        unsafe {
            asm!("vcvtps2ph {}, {}, 0", lateout(xmm_reg) halves, in(ymm_reg) values,
                options(pure, nomem, nostack));
        }
        halves
    }
}

#[cfg(all(target_arch = "aarch64", target_endian = "little"))]
mod arm {
    use super::{Fold, Isa, Job, Range, fold_range};
    use std::arch::aarch64::{vcvt_f16_f32, vcvt_f32_f16};
    use std::mem::transmute;

    isa!(Neon {
        features: is_aarch64_feature_detected["neon"],
        width: 4,
        widen_f16: vcvt_f32_f16,
        narrow_f16: vcvt_f16_f32,
    });
}
