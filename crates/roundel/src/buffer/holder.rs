//! Who has a usage that the program took, so that a thread which waits behind its own is told.
//!
//! A usage can move between threads unseen, so this is a guess, and gives a warning and not an error.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};

use crate::WaitPolicy;
use crate::wait::stall::{SUSPECTS, Stall, Suspect, thread_mark};

pub(super) struct Holder {
    /// The thread that last touched the usage.
    thread: AtomicUsize,
    /// What waits for the usage to end, and when to warn of it.
    heir: OnceLock<(String, WaitPolicy)>,
    has_warned: AtomicBool,
}

impl Holder {
    pub(super) fn here() -> Arc<Self> {
        Arc::new(Self {
            thread: AtomicUsize::new(thread_mark()),
            heir: OnceLock::new(),
            has_warned: AtomicBool::new(false),
        })
    }

    #[inline]
    pub(super) fn touch(&self) {
        self.thread.store(thread_mark(), Relaxed);
    }

    pub(super) fn holds_up(self: Arc<Self>, heir: String, policy: &WaitPolicy) {
        self.heir.get_or_init(|| (heir, policy.clone()));
        SUSPECTS.enrol(Arc::<Self>::downgrade(&self));
    }
}

impl Suspect for Holder {
    fn look(&self, Stall { idle, .. }: Stall) -> bool {
        let heir = (self.heir.get()).filter(|(_, policy)| {
            policy.warns_by(idle) && self.thread.load(Relaxed) == thread_mark()
        });
        if let Some((heir, policy)) = heir
            && !self.has_warned.swap(true, Relaxed)
        {
            let message = format!(
                "the process has been idle for {idle:.1?}, and {heir} waits for a usage that a \
                 blocked thread holds"
            );
            policy.warn(message, Vec::new());
        }
        heir.is_some()
    }
}
