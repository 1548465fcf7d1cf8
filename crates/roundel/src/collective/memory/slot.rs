//! Where a rank, or a node of the tree, posts its part of a round for others to read.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::operands::Span;
use super::protocol::Arrival;
use crate::collective::op::Header;

pub(super) const LINE: usize = 64;
/// The alignment of every part of shared memory: a pair of cache lines, as they are prefetched.
pub(super) const ALIGN: usize = 2 * LINE;

/// What the rest of a slot holds, as bits, so that those of several slots can be joined.
pub(super) mod content {
    /// A piece of the input, the address of a staging area that has one, or nothing.
    pub(crate) const DATA: u8 = 1;
    /// Where the input and the output are.
    pub(crate) const ADDRESSES: u8 = 2;
    /// The offset and length of the block for each rank.
    pub(crate) const COUNTS: u8 = 4;
    /// Bytes that are no part of a call, such as why the rank cannot take part.
    pub(crate) const NOTE: u8 = 8;
    /// In a node: the headers below it differ.
    pub(crate) const DISCORD: u8 = 16;
}

/// The start of a slot. The header shares a cache line with the word that signals arrival, and so
/// does a payload that is short enough: such a round costs one transfer between cores.
#[repr(C)]
struct Head {
    arrival: Arrival,
    header: [AtomicU64; 3],
}

/// The longest payload that lies beside the header.
pub(super) const SHORT: usize = LINE - size_of::<Head>();

/// Its owner writes a slot between the rounds in which others use it. In those, a part of the payload
/// that has only one reader may be written by that reader.
#[derive(Clone, Copy)]
pub(crate) struct Slot<'a> {
    head: &'a Head,
    memory: Span,
}

/// What some slots have posted between them.
#[derive(Clone, Copy)]
pub(super) struct Summary {
    pub(super) header: Header,
    pub(super) content: u8,
}

impl Summary {
    #[inline(always)]
    pub(super) fn add(&mut self, slot: Slot) {
        let header = slot.header();
        self.content |= slot.content();
        if header != self.header {
            self.merge(header);
        }
    }

    #[inline(never)]
    fn merge(&mut self, header: Header) {
        match self.header.merge(header) {
            Some(both) => self.header = both,
            None => self.content |= content::DISCORD,
        }
    }
}

impl Slot<'_> {
    /// The size of a slot that holds `capacity` bytes.
    pub(super) const fn bytes(capacity: usize) -> usize {
        (LINE + capacity).next_multiple_of(ALIGN)
    }

    /// # Safety
    /// `memory` must be aligned, outlive the result, and be used as nothing but a slot.
    #[inline]
    pub(super) unsafe fn new(memory: Span) -> Self {
        Self {
            // SAFETY: a slot starts with these atomics, for which any bits are valid.
            head: unsafe { &*memory.start.cast() },
            memory,
        }
    }

    /// Where a payload of `len` bytes lies.
    #[inline]
    pub(super) fn payload(self, len: usize) -> Span {
        let start = if len <= SHORT {
            size_of::<Head>()
        } else {
            LINE
        };
        self.memory.cut(start..start + len)
    }

    /// A payload of `len` words.
    #[inline]
    pub(crate) fn words(&self, len: usize) -> &[AtomicU64] {
        let payload = self.payload(len * size_of::<u64>());
        // SAFETY: the payload is in bounds and aligned, and any bits are valid atomics. Its use as
        // plain bytes in other rounds is ordered with this one by the posts between them.
        unsafe { std::slice::from_raw_parts(payload.start.cast(), len) }
    }

    /// Where a note of `len` bytes lies, or as much of it as fits. The first word has its length.
    pub(super) fn note(self, len: usize) -> Span {
        self.memory
            .cut(LINE..LINE + len.min(self.memory.len - LINE))
    }

    /// Publishes the header, and the payload written before.
    #[inline]
    pub(super) fn post(self, round: u64, Summary { header, content }: Summary) {
        self.head.header[0].store(header.call, Relaxed);
        self.head.header[1].store(header.count, Relaxed);
        self.head.header[2].store(header.dims, Relaxed);
        self.head.arrival.post(round, content);
    }

    #[inline]
    pub(crate) fn round(self) -> u64 {
        #[cfg(test)]
        crate::collective::tests::note_read(self.memory.start.addr(), 1);
        self.head.arrival.round()
    }

    #[inline]
    pub(super) fn content(self) -> u8 {
        self.head.arrival.content()
    }

    #[inline]
    pub(crate) fn header(self) -> Header {
        #[cfg(test)]
        crate::collective::tests::note_read(self.memory.start.addr(), 1);
        let [call, count, dims] = &self.head.header;
        Header {
            call: call.load(Relaxed),
            count: count.load(Relaxed),
            dims: dims.load(Relaxed),
        }
    }

    /// The payload, for a rank that is about to read it.
    #[inline]
    pub(super) fn to_read(self, len: usize) -> Span {
        #[cfg(test)]
        crate::collective::tests::note_read(self.payload(len).start.addr(), len);
        self.payload(len)
    }

    #[cfg(all(any(test, fuzzing), target_os = "linux"))]
    pub(crate) fn head_words(&self) -> [&AtomicU64; 4] {
        let [call, count, dims] = &self.head.header;
        [self.head.arrival.word(), call, count, dims]
    }
}
