//! Failures of background work that nobody reads.
//!
//! The error of such work carries a [`Failure`], which all the errors made from it share. A cell counts a
//! reader whenever it hands the error out, and storing that copy in another cell takes the count back. A
//! failure with no reader is reported when its last error is dropped, or else at exit.

use std::hash::BuildHasher;
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use super::{Details, Error, ErrorKind};
use crate::wait::fork::Home;
use crate::wait::registry::Registry;

static FAILURES: Registry<Failure> = Registry::new();

struct Failure {
    report: String,
    readers: AtomicUsize,
    home: Home,
}

/// An error's part in a failure.
#[derive(Clone)]
pub(super) struct Watch {
    failure: Arc<Failure>,
    /// Whether this error and its clones count as a reader.
    is_read: Arc<AtomicBool>,
}

impl Error {
    /// This error as the outcome of `work`, to be reported unless somebody reads it. If it comes from the
    /// failure of other work, the two are one failure.
    #[cold]
    pub(crate) fn of_work(self, work: &str) -> Self {
        if self.0.watch.is_some() || self.0.is_excused {
            self.leave_unread();
            return self;
        }
        let failure = Arc::new(Failure {
            report: format!("{work} failed, and nobody read its result: {self}"),
            readers: AtomicUsize::new(0),
            home: Home::here(),
        });
        FAILURES.enrol(Arc::downgrade(&failure));
        #[cfg(all(target_os = "linux", not(miri)))]
        report_at_exit();
        self.watched_as(failure, false)
    }

    /// As [`Self::of_work`], for a call that its caller may have cancelled.
    #[cold]
    pub(crate) fn of_call(self) -> Self {
        match (self.kind(), self.ranks()) {
            (ErrorKind::Cancelled, []) => self,
            _ => self.of_work("a background call"),
        }
    }

    /// The same for what a task returns. Closing its feed or its runtime is how a task is told to stop.
    #[cold]
    pub(crate) fn of_task(self) -> Self {
        match (self.kind(), self.ranks()) {
            (ErrorKind::Closed, []) => self,
            _ => self.of_work("a task"),
        }
    }

    /// This error as an outcome that nobody need read. Whoever reads it and then fails has no such excuse.
    #[cold]
    pub(crate) fn excused(mut self) -> Self {
        Arc::make_mut(&mut self.0).is_excused = true;
        self
    }

    /// A clone for a reader.
    #[cold]
    pub(crate) fn hand_out(&self) -> Self {
        let Some(Watch { failure, .. }) = &self.0.watch else {
            let mut error = self.clone();
            if error.0.is_excused {
                Arc::make_mut(&mut error.0).is_excused = false;
            }
            return error;
        };
        failure.readers.fetch_add(1, Relaxed);
        self.watched_as(failure.clone(), true)
    }

    /// Says that whoever was [handed](Self::hand_out) this has only passed it on, or had no use for it.
    #[cold]
    pub(crate) fn leave_unread(&self) {
        if let Some(Watch { failure, is_read }) = &self.0.watch
            && is_read.swap(false, Relaxed)
        {
            failure.readers.fetch_sub(1, Relaxed);
        }
    }

    /// For an error that came second to `first` as one outcome. Only that one is to be read.
    #[cold]
    pub(crate) fn give_way_to(&self, first: &Self) {
        let failure = |error: &Self| error.0.watch.as_ref().map(|it| Arc::as_ptr(&it.failure));
        if failure(self) != failure(first) {
            self.hand_out();
        }
    }

    fn watched_as(&self, failure: Arc<Failure>, is_read: bool) -> Self {
        let is_read = Arc::new(AtomicBool::new(is_read));
        Self(Arc::new(Details {
            watch: Some(Watch { failure, is_read }),
            ..Details::clone(&self.0)
        }))
    }
}

impl Failure {
    /// The end of a group fails all its calls alike, so a line is not repeated twice in a row.
    fn report(&self) {
        static LAST: AtomicU64 = AtomicU64::new(0);
        if self.home.is_elsewhere() || self.readers.fetch_add(1, Relaxed) != 0 {
            return;
        }
        let digest = foldhash::fast::FixedState::default().hash_one(&self.report);
        if LAST.swap(digest, Relaxed) != digest {
            // One write keeps it whole among the lines of other ranks.
            let line = format!("roundel: warning: {}\n", self.report);
            // With standard error closed there is nobody left to tell.
            let _ = std::io::stderr().write_all(line.as_bytes());
        }
    }
}

impl Drop for Failure {
    fn drop(&mut self) {
        self.report();
    }
}

/// Reports the failures that nobody has read so far, for a process that is about to end.
pub fn report_unread() {
    FAILURES.live().iter().for_each(|failure| failure.report());
}

/// Neither `exit` nor the end of `main` drops what is in statics, or on the stacks of other threads.
#[cfg(all(target_os = "linux", not(miri)))]
fn report_at_exit() {
    extern "C" fn report() {
        report_unread();
    }
    static IS_REGISTERED: AtomicBool = AtomicBool::new(false);
    if !IS_REGISTERED.swap(true, Relaxed) {
        // SAFETY: the handler does not unwind, and needs no thread's locals.
        unsafe { libc::atexit(report) };
    }
}
