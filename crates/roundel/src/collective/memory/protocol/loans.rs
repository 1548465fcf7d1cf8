//! How a rank whose group has ended gets back the memory that it lent.
//!
//! The race is between a rank that gives up and one that starts to use its memory. The borrower
//! counts itself, and then reads the failure word. The lender sees the failure word set, and then
//! waits for every count to be zero. All four accesses are sequentially consistent, so either the
//! borrower backs off or the lender waits.

use crate::wait::sync::atomic::AtomicU32;
use crate::wait::sync::atomic::Ordering::SeqCst;

/// Zero, or one more than the rank whose cause ended the group.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct Failure(AtomicU32);

impl Failure {
    /// The rank that ended the group, if one has.
    #[inline]
    pub(crate) fn rank(&self) -> Option<usize> {
        (self.0.load(SeqCst) as usize).checked_sub(1)
    }

    /// Ends the group. Returns whether it had not ended.
    pub(crate) fn set(&self, rank: usize) -> bool {
        (self.0.compare_exchange(0, rank as u32 + 1, SeqCst, SeqCst)).is_ok()
    }

    #[cfg(any(roundel_loom, all(any(test, fuzzing), target_os = "linux")))]
    pub(crate) fn word(&self) -> &AtomicU32 {
        &self.0
    }
}

/// How many of a rank's threads are using other ranks' memory.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct Borrower(AtomicU32);

impl Borrower {
    /// Runs `work` unless the group has ended. If it has ended before or since, this gives the rank
    /// that ended it, and the caller must wake the lenders: one may be waiting for this thread. Or
    /// it has stopped waiting, and may have changed what `work` read.
    #[inline]
    pub(crate) fn touch<T>(&self, failure: &Failure, work: impl FnOnce() -> T) -> Result<T, usize> {
        self.0.fetch_add(1, SeqCst);
        let outcome = failure.rank().map_or_else(|| Ok(work()), Err);
        self.0.fetch_sub(1, SeqCst);
        failure.rank().map_or(outcome, Err)
    }

    /// Once a lender has seen the failure, true means that this rank is done with its memory.
    pub(crate) fn is_idle(&self) -> bool {
        self.0.load(SeqCst) == 0
    }

    #[cfg(any(roundel_loom, all(any(test, fuzzing), target_os = "linux")))]
    pub(crate) fn word(&self) -> &AtomicU32 {
        &self.0
    }
}
