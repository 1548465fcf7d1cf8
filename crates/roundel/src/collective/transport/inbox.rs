//! A bounded queue of packets, which any rank can push to and its owner pops.
//!
//! It is a ring of cells that each carry a turn number, after Dmitry Vyukov's bounded queue. The
//! turn of the cell for a position is twice the position's lap while the cell is free, and one
//! more once it is filled.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::collective::span::Span;

const CELLS: u64 = 16;
/// The bytes of a cell before the room for a long payload.
const HEAD_BYTES: usize = 128;

/// The words that say what a packet is. Their meaning is the sender's and receiver's affair.
pub(in crate::collective) type Label = [u64; 5];

#[repr(C, align(128))]
struct Position(AtomicU64);

#[repr(C)]
struct Ends {
    tail: Position,
    head: Position,
}

/// The start of a cell. A payload of a few bytes follows at once, and shares the cache line.
#[repr(C)]
struct Cell {
    turn: AtomicU64,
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
        size_of::<Ends>() + CELLS as usize * (HEAD_BYTES + capacity)
    }

    /// The most that one packet carries.
    #[inline]
    pub(in crate::collective) fn capacity(self) -> usize {
        (self.memory.len - size_of::<Ends>()) / CELLS as usize - HEAD_BYTES
    }

    /// # Safety
    /// `memory` must be an inbox of a control block that outlives the result.
    #[inline]
    pub(super) unsafe fn new(memory: Span) -> Self {
        // SAFETY: an inbox is aligned and starts with these atomics, for which any bits are valid.
        let ends = unsafe { &*memory.start.cast() };
        Self { ends, memory }
    }

    /// The cell for `position`, its room, and its turn while it is free.
    fn cell(self, position: u64) -> (&'a Cell, Room, u64) {
        let len = HEAD_BYTES + self.capacity();
        let start = size_of::<Ends>() + (position % CELLS) as usize * len;
        let memory = self.memory.cut(start..start + len);
        // SAFETY: a cell is aligned and starts with these atomics, for which any bits are valid.
        let cell = unsafe { &*memory.start.cast() };
        (cell, Room(memory), position / CELLS * 2)
    }

    /// Adds a packet, or returns false if the inbox is full.
    ///
    /// # Safety
    /// `payload` must be live, and nobody may write it.
    pub(in crate::collective) unsafe fn push(self, label: Label, payload: Span) -> bool {
        let tail = &self.ends.tail.0;
        loop {
            let position = tail.load(Relaxed);
            let (cell, room, free) = self.cell(position);
            if cell.turn.load(Acquire) != free {
                if tail.load(Relaxed) == position {
                    return false;
                }
                continue;
            }
            let next = position.wrapping_add(1);
            if (tail.compare_exchange(position, next, Relaxed, Relaxed)).is_ok() {
                // SAFETY: winning the position gives this thread the cell until it moves the turn on.
                unsafe {
                    room.payload(payload.len)
                        .expect("it fits")
                        .copy_from(payload)
                };
                for (word, value) in cell.label.iter().zip(label) {
                    word.store(value, Relaxed);
                }
                cell.turn.store(free + 1, Release);
                return true;
            }
        }
    }

    /// The oldest packet, whose cell stays as it is until [`Self::pop`]. For one thread at a time.
    #[inline]
    pub(in crate::collective) fn peek(self) -> Option<(Label, Room)> {
        let (cell, payload, free) = self.cell(self.ends.head.0.load(Relaxed));
        let label = || cell.label.each_ref().map(|word| word.load(Relaxed));
        (cell.turn.load(Acquire) == free + 1).then(|| (label(), payload))
    }

    /// Frees the cell of the packet that [`Self::peek`] gave.
    pub(in crate::collective) fn pop(self) {
        let position = self.ends.head.0.load(Relaxed);
        let (cell, _, free) = self.cell(position);
        cell.turn.store(free + 2, Release);
        self.ends.head.0.store(position.wrapping_add(1), Relaxed);
    }

    /// Its ends, and the start of the cell that is `later` than the oldest.
    #[cfg(all(any(test, fuzzing), target_os = "linux"))]
    pub(in crate::collective) fn words(self, later: u64) -> [&'a AtomicU64; 8] {
        let Ends { head, tail } = self.ends;
        let (cell, ..) = self.cell(head.0.load(Relaxed).wrapping_add(later));
        let [a, b, c, d, e] = &cell.label;
        [a, b, c, d, e, &cell.turn, &head.0, &tail.0]
    }

    /// Whether no packet is in it or on its way in. A cell still being filled hides later ones.
    pub(in crate::collective) fn is_drained(self) -> bool {
        self.ends.head.0.load(Relaxed) == self.ends.tail.0.load(Relaxed)
    }
}
