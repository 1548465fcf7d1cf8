//! The right to advance a stream of work, which no thread ever waits for.
//!
//! A thread that finds the baton taken leaves a mark and goes on its way, and the holder sees the
//! mark as it lets go and comes round again. So no wake-up is lost.

use crate::wait::sync::atomic::AtomicUsize;
use crate::wait::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

const HELD: usize = 1;
const MARKED: usize = 2;
/// The rest of the word counts unfinished jobs.
const JOB: usize = 4;

#[derive(Default)]
pub(in crate::collective) struct Baton(AtomicUsize);

impl Baton {
    #[inline]
    pub(in crate::collective) fn add_job(&self) {
        self.0.fetch_add(JOB, Relaxed);
    }

    /// Takes back jobs that no holder has seen.
    pub(in crate::collective) fn withdraw(&self, jobs: usize) {
        self.0.fetch_sub(jobs * JOB, Relaxed);
    }

    /// Takes it if there is no job and no mark.
    #[inline]
    pub(in crate::collective) fn take_idle(&self) -> bool {
        self.0.compare_exchange(0, HELD, Acquire, Relaxed).is_ok()
    }

    /// Takes it, or else has its holder come round again. Returns whether it was taken.
    #[inline]
    pub(in crate::collective) fn take_or_mark(&self) -> bool {
        let next = |state| match state & HELD {
            0 => Some((state | HELD) & !MARKED),
            _ => Some(state | MARKED),
        };
        let (Ok(state) | Err(state)) = self.0.fetch_update(AcqRel, Relaxed, next);
        state & HELD == 0
    }

    /// Lets go. Returns whether the caller must come round again.
    #[inline]
    pub(in crate::collective) fn release(&self, finished_jobs: usize) -> bool {
        self.0.fetch_sub(HELD + finished_jobs * JOB, AcqRel) & MARKED != 0
    }
}
