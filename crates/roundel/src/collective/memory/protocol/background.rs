//! Counts the calls that no caller is blocked in, for the ranks that must then see to their steps.
//!
//! Whoever makes a step possible fences, and then reads this word. Whoever changes the word fences, and
//! then takes a step. So one of the two sees the other.

use crate::wait::sync::atomic::Ordering::{Relaxed, SeqCst};
use crate::wait::sync::atomic::{AtomicU32, fence};

/// Set while a thread spins on the calls, and so takes each step as it becomes possible.
const DRIVEN: u32 = 1 << 31;

#[derive(Default)]
#[repr(transparent)]
pub(crate) struct Background(AtomicU32);

impl Background {
    #[inline]
    pub(crate) fn add(&self, change: i32) {
        self.0.fetch_add(change as u32, Relaxed);
        fence(SeqCst);
    }

    #[inline]
    pub(crate) fn has_calls(&self) -> bool {
        self.0.load(Relaxed) & !DRIVEN != 0
    }

    /// If so, the driver takes a step after this.
    pub(crate) fn is_driven(&self) -> bool {
        fence(SeqCst);
        self.0.load(Relaxed) & DRIVEN != 0
    }

    /// Whether a step that has become possible is taken only if some thread is told.
    #[inline]
    pub(crate) fn is_unattended(&self) -> bool {
        (1..DRIVEN).contains(&self.0.load(Relaxed))
    }

    /// Runs `spin`, which must neither block nor unwind, unless another thread is doing so. The caller
    /// must take a step afterwards.
    #[inline]
    pub(crate) fn drive<T>(&self, spin: impl FnOnce() -> T) -> Option<T> {
        (self.0.fetch_or(DRIVEN, Relaxed) & DRIVEN == 0).then(|| {
            let value = spin();
            self.0.fetch_and(!DRIVEN, Relaxed);
            fence(SeqCst);
            value
        })
    }
}
