//! Blocks of bytes in AVX-512 vectors, with VBMI's table look-ups.

use bytemuck::cast;
use std::arch::x86_64::*;
use std::mem::transmute;

/// Each step is done on this many vectors in turn. A vector's steps depend on each other, and the
/// processor does not look far enough ahead to overlap long chains of them by itself.
const VECTORS: usize = 4;
pub(super) const BLOCK: usize = VECTORS * 64;

#[derive(Clone, Copy)]
pub(super) struct Bytes([__m512i; VECTORS]);

/// A bit for each byte.
#[derive(Clone, Copy)]
pub(super) struct Mask([__mmask64; VECTORS]);

/// Declares functions by what they do to one vector of each argument before the semicolon.
macro_rules! steps {
    ($($(#[$doc:meta])* $name:ident($($each:ident: $type:ty),*; $($other:ident: $its:ty),*)
        -> $result:ident $step:block)*) => {$(
        $(#[$doc])*
        #[inline]
        #[target_feature(enable = "avx512bw,avx512vbmi")]
        pub(super) fn $name($($other: $its,)* $($each: $type),*) -> $result {
            let step = |_at: usize| {
                $(let $each = $each.0[_at];)*
                $step
            };
            $result([step(0), step(1), step(2), step(3)])
        }
    )*};
}

steps! {
    splat(; byte: u8) -> Bytes { _mm512_set1_epi8(byte as i8) }
    or(a: Bytes, b: Bytes;) -> Bytes { _mm512_or_si512(a, b) }
    xor(a: Bytes, b: Bytes;) -> Bytes { _mm512_xor_si512(a, b) }
    add(a: Bytes, b: Bytes;) -> Bytes { _mm512_add_epi8(a, b) }
    sub(a: Bytes, b: Bytes;) -> Bytes { _mm512_sub_epi8(a, b) }
    min(a: Bytes, b: Bytes;) -> Bytes { _mm512_min_epu8(a, b) }
    max(a: Bytes, b: Bytes;) -> Bytes { _mm512_max_epu8(a, b) }
    signed_min(a: Bytes, b: Bytes;) -> Bytes { _mm512_min_epi8(a, b) }
    signed_max(a: Bytes, b: Bytes;) -> Bytes { _mm512_max_epi8(a, b) }
    signed_saturating_add(a: Bytes, b: Bytes;) -> Bytes { _mm512_adds_epi8(a, b) }
    /// The bits that are shifted in may be anything.
    shift_up(a: Bytes; by: u32) -> Bytes { _mm512_sllv_epi16(a, _mm512_set1_epi16(by as i16)) }
    /// The bits of `set` where `bits` are set, and those of `clear` elsewhere.
    blend(bits: Bytes, set: Bytes, clear: Bytes;) -> Bytes {
        _mm512_ternarylogic_epi32::<0xca>(bits, set, clear)
    }

    negative(a: Bytes;) -> Mask { _mm512_movepi8_mask(a) }
    equal(a: Bytes, b: Bytes;) -> Mask { _mm512_cmpeq_epi8_mask(a, b) }
    below(a: Bytes, b: Bytes;) -> Mask { _mm512_cmplt_epu8_mask(a, b) }
    signed_below(a: Bytes, b: Bytes;) -> Mask { _mm512_cmplt_epi8_mask(a, b) }
    choose(mask: Mask, yes: Bytes, no: Bytes;) -> Bytes { _mm512_mask_mov_epi8(no, mask, yes) }

    /// Ignores the top two bits of an index.
    look_up_64(index: Bytes; table: [u8; 64]) -> Bytes {
        _mm512_permutexvar_epi8(index, vector(table))
    }
    /// Ignores the top bit of an index.
    look_up_128(index: Bytes; table: [u8; 128]) -> Bytes {
        let [low, high] = cast(table);
        _mm512_permutex2var_epi8(vector(low), index, vector(high))
    }
}

#[inline]
#[target_feature(enable = "avx512bw")]
pub(super) fn all_below(limit: u8, Bytes([a, b, c, d]): Bytes) -> bool {
    let greatest = _mm512_max_epu8(_mm512_max_epu8(a, b), _mm512_max_epu8(c, d));
    _mm512_cmpge_epu8_mask(greatest, _mm512_set1_epi8(limit as i8)) == 0
}

/// Reads the first `count` bytes of a block. The rest are zero.
///
/// # Safety
///
/// That many bytes must be readable.
#[inline]
#[target_feature(enable = "avx512bw")]
pub(super) unsafe fn read(from: *const u8, count: usize) -> Bytes {
    // Masks are several times slower out of the cache.
    if count == BLOCK {
        // SAFETY: the whole block is readable, and vectors are plain data.
        return unsafe { from.cast::<Bytes>().read_unaligned() };
    }
    let mut block = [_mm512_setzero_si512(); VECTORS];
    for (vector, at) in block.iter_mut().zip((0..BLOCK).step_by(64)) {
        // SAFETY: the mask keeps to the first `count` bytes.
        *vector =
            unsafe { _mm512_maskz_loadu_epi8(within(count, at), from.wrapping_add(at).cast()) };
    }
    Bytes(block)
}

/// Writes the first `count` bytes of a block.
///
/// # Safety
///
/// That many bytes must be writable.
#[inline]
#[target_feature(enable = "avx512bw")]
pub(super) unsafe fn write(to: *mut u8, count: usize, block: Bytes) {
    if count == BLOCK {
        // SAFETY: the whole block is writable.
        return unsafe { to.cast::<Bytes>().write_unaligned(block) };
    }
    for (vector, at) in block.0.into_iter().zip((0..BLOCK).step_by(64)) {
        // SAFETY: the mask keeps to the first `count` bytes.
        unsafe { _mm512_mask_storeu_epi8(to.wrapping_add(at).cast(), within(count, at), vector) };
    }
}

/// Which bytes of the vector that starts `at` are among the first `count`.
#[inline(always)]
fn within(count: usize, at: usize) -> __mmask64 {
    !u64::MAX.unbounded_shl(count.saturating_sub(at) as u32)
}

#[inline(always)]
fn vector(bytes: [u8; 64]) -> __m512i {
    // SAFETY: vectors are plain data.
    unsafe { transmute(bytes) }
}
