//! Rounds, in which every rank posts to its slot and waits until all have.
//!
//! Each rank has two slots and uses them in turn. It writes the one for round r + 1 only after it has
//! seen everyone post r, by when they have all finished reading r - 1, so no round needs a closing
//! barrier.

use crate::wait::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use crate::wait::sync::atomic::{AtomicU64, fence};

/// The last round that was posted to a slot.
#[derive(Default)]
#[repr(transparent)]
pub(in crate::collective) struct Arrival(AtomicU64);

impl Arrival {
    /// Publishes what was written to the slot, and that the owner has done with the round before.
    #[inline]
    pub(in crate::collective) fn post(&self, round: u64) {
        self.0.store(round, Release);
    }

    #[inline]
    pub(in crate::collective) fn round(&self) -> u64 {
        self.0.load(Acquire)
    }

    #[cfg(all(any(test, fuzzing), target_os = "linux"))]
    pub(in crate::collective) fn word(&self) -> &AtomicU64 {
        &self.0
    }
}

/// Whether a rank that has just posted must wake the others. Of ranks that post at the same time,
/// at least one sees that `all_have_posted`.
#[inline(always)]
pub(in crate::collective) fn completes_round(all_have_posted: impl Fn() -> bool) -> bool {
    // Looking before the fence fetches the others' lines while our own store is on its way.
    all_have_posted() || {
        fence(SeqCst);
        all_have_posted()
    }
}
