//! A bounded queue of packets, which any rank can push to and its owner pops.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::collective::protocol::{Ends, Ring, Turn};
use crate::collective::span::Span;

/// The bytes of a cell before the room for a long payload.
const HEAD_BYTES: usize = 128;

/// The words that say what a packet is. Their meaning is the sender's and receiver's affair.
pub(in crate::collective) type Label = [u64; 5];

/// The start of a cell. A payload of a few bytes follows at once, and shares the cache line.
#[repr(C)]
struct Cell {
    turn: Turn,
    label: [AtomicU64; 5],
}

/// A cell, as the place of a payload.
#[derive(Clone, Copy)]
pub(in crate::collective) struct Room(Span);

impl Room {
    /// Where a payload of `len` bytes lies, if it fits. A long one is aligned, which copies faster.
    #[inline]
    pub(in crate::collective) fn payload(self, len: usize) -> Option<Span> {
        let start = match len <= HEAD_BYTES - size_of::<Cell>() {
            true => size_of::<Cell>(),
            false => HEAD_BYTES,
        };
        (len <= self.0.len - start).then(|| self.0.cut(start..start + len))
    }
}

#[derive(Clone, Copy)]
pub(in crate::collective) struct Inbox<'a> {
    ends: &'a Ends,
    memory: Span,
}

impl<'a> Inbox<'a> {
    /// What a packet can carry in any group.
    pub(in crate::collective) const PAYLOAD_BYTES: usize = 8 << 10;

    /// The size of an inbox whose packets carry up to `capacity` bytes.
    #[inline]
    pub(super) fn bytes(capacity: usize) -> usize {
        size_of::<Ends>() + Self::CELLS as usize * (HEAD_BYTES + capacity)
    }

    /// The most that one packet carries.
    #[inline]
    pub(in crate::collective) fn capacity(self) -> usize {
        (self.memory.len - size_of::<Ends>()) / Self::CELLS as usize - HEAD_BYTES
    }

    /// # Safety
    /// `memory` must be an inbox of a control block that outlives the result.
    #[inline]
    pub(super) unsafe fn new(memory: Span) -> Self {
        // SAFETY: an inbox is aligned and starts with these atomics, for which any bits are valid.
        let ends = unsafe { &*memory.start.cast() };
        Self { ends, memory }
    }

    #[inline]
    fn cell(self, index: usize) -> (&'a Cell, Room) {
        let len = HEAD_BYTES + self.capacity();
        let start = size_of::<Ends>() + index * len;
        let memory = self.memory.cut(start..start + len);
        // SAFETY: a cell is aligned and starts with these atomics, for which any bits are valid.
        (unsafe { &*memory.start.cast() }, Room(memory))
    }

    /// Adds a packet, or returns false if the inbox is full.
    ///
    /// # Safety
    /// `payload` must be live, and nobody may write it.
    pub(in crate::collective) unsafe fn push(self, label: Label, payload: Span) -> bool {
        self.push_with(|index| {
            let (cell, room) = self.cell(index);
            let room = room.payload(payload.len).expect("it fits");
            // SAFETY: the ring gives this thread the cell until this closure returns.
            unsafe { room.copy_from(payload) };
            for (word, value) in cell.label.iter().zip(label) {
                word.store(value, Relaxed);
            }
        })
    }

    /// The oldest packet, whose cell stays as it is until [`Ring::pop`]. For one thread at a time.
    #[inline]
    pub(in crate::collective) fn peek(self) -> Option<(Label, Room)> {
        let (cell, room) = self.cell(self.oldest()?);
        Some((cell.label.each_ref().map(|word| word.load(Relaxed)), room))
    }

    /// The start of the cell that is `later` than the oldest, and the ends.
    #[cfg(all(any(test, fuzzing), target_os = "linux"))]
    pub(in crate::collective) fn all_words(&self, later: u64) -> [&AtomicU64; 8] {
        let (index, [turn, head, tail]) = self.words(later);
        let [a, b, c, d, e] = &self.cell(index).0.label;
        [a, b, c, d, e, turn, head, tail]
    }
}

impl Ring for Inbox<'_> {
    const CELLS: u64 = 16;

    #[inline]
    fn ends(&self) -> &Ends {
        self.ends
    }

    #[inline]
    fn turn(&self, index: usize) -> &Turn {
        &self.cell(index).0.turn
    }
}
