//! Warnings for waits that may rightly last for hours, such as that for a cell.
//!
//! Such a wait does not know what holds it up. So whatever might is enrolled as a [`Suspect`], and a
//! thread that stays blocked asks each one from time to time. A suspect that looks guilty could still be
//! waiting for a long computation, so it is told for how long the process has computed nothing.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::registry::Registry;
use super::{REFRESH, WaitPolicy, record};
use crate::error::contain;

pub(crate) static SUSPECTS: Registry<dyn Suspect> = Registry::new();

/// A process is idle while it uses less than one core divided by this.
const IDLE_SHARE: u32 = 20;

/// How many threads are waiting for a GPU.
static ON_GPUS: AtomicUsize = AtomicUsize::new(0);

/// Runs `wait`, which must not unwind. The process is not idle meanwhile, since a GPU is working for it.
pub(crate) fn while_a_gpu_works<T>(wait: impl FnOnce() -> T) -> T {
    ON_GPUS.fetch_add(1, Relaxed);
    let result = wait();
    ON_GPUS.fetch_sub(1, Relaxed);
    result
}

pub(crate) trait Suspect: Send + Sync {
    /// Returns whether it may be why this thread is blocked, and if so warns once.
    fn look(&self, stall: Stall) -> bool;
}

/// How a blocked thread's wait has gone.
#[derive(Clone, Copy)]
pub(crate) struct Stall {
    pub(crate) waited: Duration,
    /// For how much of the end of that time the whole process has been idle.
    pub(crate) idle: Duration,
    /// Whether a suspect has owned up.
    pub(crate) is_explained: bool,
}

impl WaitPolicy {
    /// Whether a wait that has lasted so long is due a warning.
    pub(crate) fn warns_by(&self, lasted: Duration) -> bool {
        self.warn_after.is_some_and(|after| lasted > after)
    }
}

/// A number that no other live thread has. It needs no system call.
#[inline]
pub(crate) fn thread_mark() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

/// The looks of one parked thread.
pub(super) struct Lookout {
    began: Instant,
    pub(super) due: Instant,
    /// The time of the last look, and the processor time used by then.
    last: Option<(Instant, Duration)>,
    idle: Duration,
}

impl Lookout {
    pub(super) fn new(began: Instant) -> Self {
        Self {
            began,
            due: began + record::DELAY,
            last: None,
            idle: Duration::ZERO,
        }
    }

    /// Asks the process's suspects, and then the wait's `own`. Never unwinds.
    #[cold]
    pub(super) fn look(&mut self, own: Option<&dyn Fn(Stall)>) {
        let now = Instant::now();
        let reading = processor_time().map(|used| (now, used));
        self.idle = match (std::mem::replace(&mut self.last, reading), reading) {
            (Some((then, before)), Some((_, used)))
                if used.saturating_sub(before) * IDLE_SHARE < now - then
                    && ON_GPUS.load(Relaxed) == 0 =>
            {
                self.idle + (now - then)
            }
            _ => Duration::ZERO,
        };
        let (waited, idle) = (now - self.began, self.idle);
        self.due = now + waited.min(REFRESH);
        let mut stall = Stall {
            waited,
            idle,
            is_explained: false,
        };
        for suspect in SUSPECTS.live() {
            let stall = &mut stall;
            // A key prints itself with the user's code.
            contain(move || stall.is_explained |= suspect.look(*stall));
        }
        contain(|| own.into_iter().for_each(|own| own(stall)));
    }
}

#[cfg(all(target_os = "linux", not(miri)))]
fn processor_time() -> Option<Duration> {
    use rustix::time::{ClockId, clock_gettime};
    clock_gettime(ClockId::ProcessCPUTime).try_into().ok()
}

#[cfg(not(all(target_os = "linux", not(miri))))]
fn processor_time() -> Option<Duration> {
    None
}
