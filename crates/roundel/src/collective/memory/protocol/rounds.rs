//! Rounds, in which every rank posts to its slot and waits until all have.
//!
//! Each rank has two slots and uses them in turn. It writes the one for round r + 1 only after it has
//! seen everyone post r, by when they have all finished reading r - 1, so no round needs a closing
//! barrier.

use crate::wait::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use crate::wait::sync::atomic::{AtomicU32, AtomicU64, fence};

/// The last round that was posted to a slot, and in the lowest byte what the slot holds.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct Arrival(AtomicU64);

impl Arrival {
    /// Publishes what was written to the slot, and that the owner has done with the round before.
    #[inline]
    pub(crate) fn post(&self, round: u64, content: u8) {
        self.0.store(round << 8 | u64::from(content), Release);
    }

    #[inline]
    pub(crate) fn round(&self) -> u64 {
        self.0.load(Acquire) >> 8
    }

    #[inline]
    pub(crate) fn content(&self) -> u8 {
        self.0.load(Relaxed) as u8
    }

    #[cfg(all(any(test, fuzzing), target_os = "linux"))]
    pub(crate) fn word(&self) -> &AtomicU64 {
        &self.0
    }
}

/// Whether a rank that has just posted must wake the others. Of ranks that post at the same time,
/// at least one sees that `all_have_posted`.
#[inline(always)]
pub(crate) fn completes_round(all_have_posted: impl Fn() -> bool) -> bool {
    // Looking before the fence fetches the others' lines while our own store is on its way.
    all_have_posted() || {
        fence(SeqCst);
        all_have_posted()
    }
}

/// Counts those who have come to a node of a tree in this round.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct Meeting(AtomicU32);

impl Meeting {
    /// The last to come sees all that the others did before. Nobody comes again until it has completed
    /// the round, or another has after it.
    #[inline]
    pub(crate) fn is_last_of(&self, expected: usize) -> bool {
        let is_last = self.0.fetch_add(1, AcqRel) as usize + 1 == expected;
        if is_last {
            self.0.store(0, Relaxed);
        }
        is_last
    }
}
