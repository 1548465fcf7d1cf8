//! A caller that spins, ready to do its rank's light steps, so that no other thread has to.

use crate::wait::sync::atomic::AtomicU32;
use crate::wait::sync::atomic::Ordering::{AcqRel, Relaxed, SeqCst};

/// Set while the caller spins. Whoever has a step for it clears this.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct StandIn(AtomicU32);

impl StandIn {
    /// Calls `pause` until there is a step to take, or it returns false. Either way the caller must
    /// take a step afterwards.
    pub(crate) fn wait(&self, mut pause: impl FnMut() -> bool) {
        self.0.swap(1, AcqRel);
        while self.0.load(Relaxed) != 0 && pause() {}
        self.0.swap(0, AcqRel);
    }

    /// Hands it a step that has become possible. Returns false if nobody is standing in.
    #[inline]
    pub(crate) fn call(&self) -> bool {
        self.0.load(Relaxed) != 0 && self.0.swap(0, SeqCst) != 0
    }

    #[cfg(all(any(test, fuzzing), target_os = "linux"))]
    pub(crate) fn word(&self) -> &AtomicU32 {
        &self.0
    }
}
