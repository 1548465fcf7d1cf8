//! Waiting for a pool's work to end.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;
use std::time::{Duration, Instant};

use super::local::Local;
use super::{Pool, Shared, directory};
use crate::wait::record::{Kind, Record};
use crate::wait::{Wait, Waited};

/// How long a drain watches a pool whose tasks are all blocked. One that has just been released
/// looks the same until its thread gets a core.
const BLOCKED_FOR_GOOD: Duration = Duration::from_secs(1);

impl Drop for Pool {
    fn drop(&mut self) {
        if self.shared.home.is_elsewhere() {
            return;
        }
        if !Local::is_working_for(&self.shared) {
            return self.shared.shut_down();
        }
        // A task cannot wait for its own end. If no thread can be had, the workers stay asleep.
        let shared = self.shared.clone();
        let _detached = std::thread::Builder::new().spawn(move || shared.shut_down());
    }
}

impl Pool {
    /// Waits until there is nothing to run, and says whether no task is blocked either.
    pub(in crate::task) fn drain(&self) -> bool {
        let pool = &*self.shared;
        if Local::is_working_for(pool) {
            return false;
        }
        loop {
            let blocked = pool.wait_for_tasks(|| pool.quiet_with());
            let stirred = || (blocked == 0 || pool.quiet_with() != Some(blocked)).then_some(());
            let mut watch = Wait::new(Some(Instant::now() + BLOCKED_FOR_GOOD));
            if watch.until(&pool.quieter, stirred) == Waited::TimedOut || blocked == 0 {
                return blocked == 0;
            }
        }
    }
}

impl Shared {
    fn is_idle(&self) -> bool {
        let queued = self.queues.has_work();
        // A guest marks itself as helping before it takes a task from a queue.
        fence(SeqCst);
        !queued && self.queues.helping_guests() == 0
    }

    /// If no thread is running a task or about to, how many are blocked.
    fn quiet_with(&self) -> Option<usize> {
        // A task that leaves a queue is in the hands of a thread that is already counted.
        let idle = self.is_idle();
        let (awake, blocked) = self.sleep.census();
        let stuck = blocked > 0 && self.queues.helping_guests() == 0;
        (awake == 0 && (idle || stuck)).then_some(blocked)
    }

    /// Waits, with a warning but no deadline, until `ended` gives a value.
    fn wait_for_tasks<T>(&self, ended: impl Fn() -> Option<T>) -> T {
        let policy = self.options.policy.clone().fail_after(None);
        let name = &self.options.name;
        let describe = || Record::new(Kind::Other, format_args!("the end of the pool {name:?}"));
        let mut wait = Wait::with_policy(&policy)
            .among(usize::MAX)
            .about(&describe);
        loop {
            if let Waited::Ready(value) = wait.until(&self.quieter, &ended) {
                return value;
            }
            let time = wait.elapsed();
            let message = format!("the pool {name:?} has waited {time:.0?} for its tasks to end");
            wait.warn(message, Vec::new());
        }
    }

    fn shut_down(&self) {
        self.wait_for_tasks(|| self.sleep.try_close(|| self.is_idle()).then_some(()));
        directory::remove(self.id);
        let threads = std::mem::take(&mut *self.threads());
        for thread in threads {
            // Tasks' panics are caught where they run, so a thread has none to pass on.
            let _ = thread.join();
        }
        Local::leave(self);
        crate::trace::flush();
    }
}
