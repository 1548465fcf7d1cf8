//! Copies into a call's output that do more for the caches than `memcpy` can.
//!
//! **Recycling.** On AMD's processors before Zen 5, a store to a cache line that another core has only
//! read takes three times as long as one to a line that it has written, or longer. So the only reader
//! of a staging area writes to each line that it is done with, and the owner refills it quickly. On
//! Zen 5 that makes a call about a tenth slower.
//!
//! **Streaming.** An output that outgrows the caches is best written past them. `memcpy` sees only a
//! chunk or a block at a time, and takes the whole shared cache to be its own.
//!
//! Other processors are not known to gain, and use `memcpy`.

use super::operands::Span;
#[cfg(all(target_arch = "x86_64", not(miri)))]
use amd::{gains_by_recycling, method};

/// The stores to fewer bytes than this all overlap, slow or not.
const LEAST_BYTES: usize = 512;
/// With its input, and the other ranks', such an output does not stay in a cache of the usual size.
const STREAMED_FROM: usize = 16 << 20;

/// How to copy.
#[derive(Clone, Copy)]
pub(super) struct Unload {
    recycles: bool,
    streams: bool,
}

/// An [`Unload::copy`] between two spans that are equally long, of at least [`LEAST_BYTES`].
type Method = unsafe fn(Unload, Span, Span);

#[cfg(not(all(target_arch = "x86_64", not(miri))))]
fn method() -> Option<Method> {
    None
}

#[cfg(not(all(target_arch = "x86_64", not(miri))))]
fn gains_by_recycling() -> bool {
    false
}

/// Whether a staging area of `len` bytes gains by being written by its reader.
#[inline]
pub(super) fn recycling_pays(len: usize) -> bool {
    len >= LEAST_BYTES && gains_by_recycling()
}

/// Copies a `piece` of a message of `total` bytes out of a cell, whose bytes nobody needs afterwards.
#[inline]
pub(crate) fn unload(into: &mut [u8], piece: &mut [u8], total: usize) {
    // SAFETY: both are borrowed mutably.
    unsafe {
        Unload::to_output_of(total)
            .recycling(true)
            .copy(Span::of_mut(into), Span::of_mut(piece))
    }
}

impl Unload {
    /// As `memcpy`.
    pub(super) const PLAIN: Self = Self {
        recycles: false,
        streams: false,
    };

    /// For the parts of an output of `len` bytes.
    #[inline]
    pub(super) fn to_output_of(len: usize) -> Self {
        Self {
            recycles: false,
            streams: len >= STREAMED_FROM,
        }
    }

    /// Says whether the source is a staging area whose bytes nobody needs afterwards.
    #[inline]
    pub(super) fn recycling(self, recycles: bool) -> Self {
        Self { recycles, ..self }
    }

    /// Copies `source` to the start of `into`.
    ///
    /// # Safety
    /// As for [`Span::copy_from`]. To be recycled, `source` must be writable, apart from `into`, and
    /// used by nobody else.
    #[inline]
    pub(super) unsafe fn copy(self, into: Span, source: Span) {
        let recycles = self.recycles && recycling_pays(source.len);
        if source.len >= LEAST_BYTES
            && (recycles || self.streams && source.start != into.start)
            && let Some(method) = method()
        {
            // SAFETY: the processor has its instructions, and the caller's promise is the same.
            return unsafe { method(self.recycling(recycles), into.cut(0..source.len), source) };
        }
        // SAFETY: the caller's promise is the same.
        unsafe { into.copy_from(source) }
    }
}

#[cfg(all(target_arch = "x86_64", not(miri)))]
mod amd {
    use std::arch::x86_64::{__cpuid, __m256i, __m512i};
    use std::arch::x86_64::{_mm_sfence, _mm256_stream_si256, _mm512_stream_si512};
    use std::sync::LazyLock;

    use super::{Method, Span, Unload};

    const LINE: usize = 64;

    /// The loop for this processor, if it is one of AMD's.
    #[inline]
    pub(super) fn method() -> Option<Method> {
        static METHOD: LazyLock<Option<Method>> = LazyLock::new(|| {
            let is_amd = __cpuid(0).ebx.to_le_bytes() == *b"Auth";
            supported().next().filter(|_| is_amd)
        });
        *METHOD
    }

    #[inline]
    pub(super) fn gains_by_recycling() -> bool {
        const ZEN_5: u32 = 0x1a;
        static GAINS: LazyLock<bool> = LazyLock::new(|| {
            let signature = __cpuid(1).eax;
            let family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
            method().is_some() && family < ZEN_5
        });
        *GAINS
    }

    /// The loops that this processor can run, the best first.
    pub(super) fn supported() -> impl Iterator<Item = Method> {
        let avx512 = is_x86_feature_detected!("avx512f").then_some(avx512 as Method);
        (avx512.into_iter()).chain(is_x86_feature_detected!("avx2").then_some(avx2 as Method))
    }

    #[target_feature(enable = "avx512f")]
    unsafe fn avx512(how: Unload, into: Span, source: Span) {
        // SAFETY: the caller's promise is the same, and `copy` gives an aligned line of `into`.
        unsafe { copy::<__m512i>(how, into, source, |to, line| _mm512_stream_si512(to, line)) }
    }

    #[target_feature(enable = "avx2")]
    unsafe fn avx2(how: Unload, into: Span, source: Span) {
        // SAFETY: as above.
        unsafe {
            copy::<[__m256i; 2]>(how, into, source, |to, [low, high]| {
                _mm256_stream_si256(to.cast(), low);
                _mm256_stream_si256(to.cast::<__m256i>().add(1), high);
            });
        }
    }

    /// # Safety
    /// As for a [`Method`]. Any bytes of a cache line must make a `Line`.
    #[inline(always)]
    unsafe fn copy<Line>(how: Unload, into: Span, source: Span, stream: impl Fn(*mut Line, Line)) {
        let head = into.start.addr().wrapping_neg() % LINE;
        let tail = into.len - (into.len - head) % LINE;
        // SAFETY: every part is within both spans. Each byte that is recycled has just been read.
        unsafe {
            into.copy_from(source.cut(0..head));
            for at in (head..tail).step_by(LINE) {
                let (to, from) = (into.start.add(at).cast::<Line>(), source.start.add(at));
                let line = from.cast::<Line>().read_unaligned();
                match how.streams {
                    true => stream(to, line),
                    false => to.write(line),
                }
                if how.recycles {
                    from.write_volatile(0);
                }
            }
            (into.cut(tail..into.len)).copy_from(source.cut(tail..into.len));
            if how.streams {
                // Streamed stores are not ordered with later ones, such as a release.
                _mm_sfence();
            }
        }
    }
}

#[cfg(all(test, target_arch = "x86_64", not(miri)))]
mod tests {
    use super::*;

    #[test]
    fn every_loop_copies_exactly_its_bytes_at_any_alignment() {
        let ways = [(false, true), (true, false), (true, true)];
        for (method, (recycles, streams)) in
            amd::supported().flat_map(|it| ways.map(|way| (it, way)))
        {
            for (start, len) in (0..64).map(|start| (start, LEAST_BYTES + 7 * start)) {
                let data: Vec<u8> = (0..len).map(|at| (at % 251) as u8 + 1).collect();
                let (mut source, mut memory) = (data.clone(), vec![0u8; 1100]);
                let into = Span::of_mut(&mut memory).cut(start..start + len);
                // SAFETY: the processor supports it, and both vectors are this test's own.
                unsafe {
                    method(
                        Unload { recycles, streams },
                        into,
                        Span::of_mut(&mut source),
                    )
                };
                assert_eq!(source != data, recycles);
                assert_eq!(
                    memory,
                    [vec![0; start], data, vec![0; 1100 - start - len]].concat()
                );
            }
        }
    }
}
