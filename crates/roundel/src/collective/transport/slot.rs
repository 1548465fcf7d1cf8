//! Where a rank posts its part of a round for the others to read.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::collective::header::{Content, Header};
use crate::collective::protocol::Arrival;
use crate::collective::span::Span;

/// The start of a slot. The header shares a cache line with the word that signals arrival, and so
/// does a payload that is short enough: such a round costs one transfer between cores.
#[repr(C)]
struct Words {
    arrival: Arrival,
    call: AtomicU64,
    count: AtomicU64,
    /// A [`Content`] in the lowest byte, and above it the length of a note.
    content: AtomicU64,
}

/// Its owner writes a slot between the rounds in which others use it. In those, a part of the payload
/// that has only one reader may be written by that reader.
#[derive(Clone, Copy)]
pub(in crate::collective) struct Slot<'a> {
    words: &'a Words,
    memory: Span,
}

impl Slot<'_> {
    pub(in crate::collective) const LINE: usize = 64;

    /// # Safety
    /// `memory` must be a slot of a control block that outlives the result.
    #[inline]
    pub(super) unsafe fn new(memory: Span) -> Self {
        // SAFETY: a slot is aligned and starts with these atomics, for which any bits are valid.
        let words = unsafe { &*memory.start.cast() };
        Self { words, memory }
    }

    /// The longest payload.
    #[inline]
    pub(in crate::collective) fn capacity(self) -> usize {
        self.memory.len - Self::LINE
    }

    /// Where a payload of `len` bytes lies.
    #[inline]
    pub(in crate::collective) fn payload(self, len: usize) -> Span {
        let fits_beside_header = size_of::<Words>() + len <= Self::LINE;
        let start = if fits_beside_header {
            size_of::<Words>()
        } else {
            Self::LINE
        };
        self.memory.cut(start..start + len)
    }

    /// Publishes the header, and the payload written before.
    #[inline]
    pub(in crate::collective) fn post(
        self,
        round: u64,
        header: Header,
        content: Content,
        note_len: usize,
    ) {
        self.words.call.store(header.call, Relaxed);
        self.words.count.store(header.count, Relaxed);
        let content = content as u64 | (note_len as u64) << 8;
        self.words.content.store(content, Relaxed);
        self.words.arrival.post(round);
    }

    #[inline]
    pub(in crate::collective) fn round(self) -> u64 {
        self.words.arrival.round()
    }

    #[inline]
    pub(in crate::collective) fn header(self) -> Header {
        Header {
            call: self.words.call.load(Relaxed),
            count: self.words.count.load(Relaxed),
        }
    }

    #[inline]
    pub(in crate::collective) fn holds(self, content: Content) -> bool {
        self.words.content.load(Relaxed) & content as u64 != 0
    }

    #[cfg(all(any(test, fuzzing), target_os = "linux"))]
    pub(in crate::collective) fn header_words(&self) -> [&AtomicU64; 4] {
        let words = self.words;
        [
            words.arrival.word(),
            &words.call,
            &words.count,
            &words.content,
        ]
    }

    /// The payload of a refusal.
    pub(in crate::collective) fn note(self) -> Span {
        let len = self.words.content.load(Relaxed) >> 8;
        self.payload(len.min(self.capacity() as u64) as usize)
    }

    /// A payload of `len` pairs of words: addresses, or offsets and lengths.
    #[inline]
    pub(in crate::collective) fn pairs(&self, len: usize) -> &[[AtomicU64; 2]] {
        let payload = self.payload(len * size_of::<[u64; 2]>());
        // SAFETY: the payload is in bounds and aligned, and any bits are valid atomics. Its use as
        // plain bytes in other rounds is ordered with this one by the posts between them.
        unsafe { std::slice::from_raw_parts(payload.start.cast(), len) }
    }
}
