//! The layout of the memory that a group shares.
//!
//! It holds no pointers, starts as all zeros, and every bit pattern of it is safe to read. After
//! one [`GroupWords`] comes a region for each rank: its [`RankWords`], its two slots, and its inbox.

use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::inbox::Inbox;
use super::slot::Slot;
use crate::collective::note;
use crate::collective::protocol::{Borrower, Failure, RoomWanted, StandIn};
use crate::collective::span::Span;
use crate::wait::Signal;

/// Longer packets save little more, and the ring of them takes too much of the cache.
const LARGEST_PACKET: usize = 32 << 10;

/// Words that every rank polls, and that change only when something ends.
#[repr(C, align(128))]
pub(in crate::collective) struct GroupWords {
    pub(in crate::collective) failure: Failure,
    /// Not zero once any rank's `gone` is.
    pub(in crate::collective) departures: AtomicU32,
}

/// Words of one rank that others read all the time, and that seldom change.
#[repr(C, align(128))]
pub(in crate::collective) struct RankWords {
    /// Where the rank's blocking calls park.
    pub(in crate::collective) signal: Signal,
    /// Where its progress thread parks, until `rung` is set.
    pub(in crate::collective) bell: Signal,
    pub(in crate::collective) rung: AtomicU32,
    /// Its unfinished calls that no caller is driving, for each topic.
    pub(in crate::collective) background: [AtomicU32; 2],
    pub(in crate::collective) stand_in: StandIn,
    /// A bit for each kind of call that it will never make again.
    pub(in crate::collective) gone: AtomicU32,
    pub(in crate::collective) inbox_wanted: RoomWanted,
    /// Set while it holds too many unmatched messages to take more.
    pub(in crate::collective) crowded: AtomicU32,
    pub(in crate::collective) own: OwnWords,
}

impl RankWords {
    /// Whether an exit of its process would leave a call half done.
    pub(in crate::collective) fn has_unfinished_calls(&self) -> bool {
        let mut counts = self.background.iter().chain([&self.own.transferring]);
        counts.any(|count| count.load(Relaxed) != 0)
    }
}

/// Words that one rank changes all the time, and others read only when something is wrong.
#[repr(C, align(128))]
pub(in crate::collective) struct OwnWords {
    pub(in crate::collective) borrower: Borrower,
    /// Set while it has a send or a receive under way, which an exit would leave half done.
    pub(in crate::collective) transferring: AtomicU32,
    /// The blocking send or receive that it is in, for messages.
    pub(in crate::collective) blocked_in: AtomicU64,
    /// In a group that spans hosts, how many collectives it has entered, and the header of the last.
    pub(in crate::collective) entered: AtomicU64,
    pub(in crate::collective) header: [AtomicU64; 2],
}

/// The sizes from which every rank computes the same offsets.
#[derive(Clone, Copy, Debug)]
pub(in crate::collective) struct Layout {
    ranks: usize,
    slot_bytes: usize,
    inbox_bytes: usize,
}

impl Layout {
    /// The alignment of the block and of each part: a pair of cache lines, as they are prefetched.
    pub(in crate::collective) const ALIGN: usize = 128;

    /// A layout whose slots each hold at least `staging` bytes. Packets grow with them.
    pub(in crate::collective) fn new(ranks: usize, staging: usize) -> Self {
        let room = staging.max(ranks * Slot::LINE).max(note::MAX_BYTES);
        Self {
            ranks,
            slot_bytes: (Slot::LINE + room).next_multiple_of(Self::ALIGN),
            inbox_bytes: Inbox::bytes(
                (staging / 4)
                    .clamp(Inbox::PAYLOAD_BYTES, LARGEST_PACKET)
                    .next_multiple_of(Self::ALIGN),
            ),
        }
    }

    #[inline]
    fn rank_bytes(self) -> usize {
        size_of::<RankWords>() + 2 * self.slot_bytes + self.inbox_bytes
    }

    /// The bytes before the region of `rank`.
    pub(super) fn start_of(self, rank: usize) -> usize {
        size_of::<GroupWords>() + rank * self.rank_bytes()
    }

    pub(in crate::collective) fn bytes(self) -> usize {
        self.start_of(self.ranks)
    }
}

/// A view of a control block.
#[derive(Clone, Copy)]
pub(in crate::collective) struct Control {
    memory: Span,
    layout: Layout,
}

impl Control {
    /// # Safety
    /// `start` must be aligned to [`Layout::ALIGN`] and hold `layout.bytes()` initialised bytes,
    /// which are used only through views like this one and outlive every use of them.
    pub(in crate::collective) unsafe fn new(start: NonNull<u8>, layout: Layout) -> Self {
        let memory = Span {
            start: start.as_ptr(),
            len: layout.bytes(),
        };
        Self { memory, layout }
    }

    #[inline]
    pub(in crate::collective) fn ranks(&self) -> usize {
        self.layout.ranks
    }

    #[inline]
    pub(in crate::collective) fn group(&self) -> &GroupWords {
        // SAFETY: the block starts with these atomics, for which any bits are valid.
        unsafe { &*self.memory.start.cast() }
    }

    /// The `len` bytes at `offset` in the region of `rank`.
    #[inline]
    fn part(&self, rank: usize, offset: usize, len: usize) -> Span {
        assert!(rank < self.layout.ranks);
        let offset = size_of::<GroupWords>() + rank * self.layout.rank_bytes() + offset;
        let start = self.memory.start.wrapping_add(offset);
        Span { start, len }
    }

    #[inline]
    pub(in crate::collective) fn rank(&self, rank: usize) -> &RankWords {
        // SAFETY: each region is aligned and starts with these atomics, for which any bits are valid.
        unsafe { &*self.part(rank, 0, size_of::<RankWords>()).start.cast() }
    }

    /// The slot that `rank` uses in `round`.
    #[inline]
    pub(in crate::collective) fn slot(&self, rank: usize, round: u64) -> Slot<'_> {
        let len = self.layout.slot_bytes;
        let offset = size_of::<RankWords>() + (round % 2) as usize * len;
        // SAFETY: this part of the block is aligned, and is used as nothing but a slot.
        unsafe { Slot::new(self.part(rank, offset, len)) }
    }

    #[inline]
    pub(in crate::collective) fn inbox(&self, rank: usize) -> Inbox<'_> {
        let offset = size_of::<RankWords>() + 2 * self.layout.slot_bytes;
        // SAFETY: this part of the block is aligned, and is used as nothing but an inbox.
        unsafe { Inbox::new(self.part(rank, offset, self.layout.inbox_bytes)) }
    }
}
