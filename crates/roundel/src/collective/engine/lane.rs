//! A stream of work that any thread may advance, one at a time, and that none waits to advance.
//!
//! The right to advance it is a [`Baton`], so issuing a call never waits behind a long copy.

use super::drive::Drive;
use super::job::Job;
use crate::Error;
use crate::collective::link::Link;
use crate::collective::protocol::Baton;
use crate::wait::sync::Mutex;

pub(in crate::collective) trait Work: Default {
    type Request;

    /// Takes on a job. Jobs come in the order in which they were issued.
    fn admit(&mut self, request: Self::Request, job: Job, link: &Link, drive: &mut Drive);

    /// Does what can be done without waiting. If `leaving`, every job has been admitted.
    fn step(&mut self, leaving: bool, link: &Link, drive: &mut Drive);
}

type Issued<W> = Vec<(<W as Work>::Request, Job)>;

pub(super) struct Lane<W: Work> {
    baton: Baton,
    issued: Mutex<Issued<W>>,
    /// The work, and an empty list to swap with `issued`. Only the baton's holder locks it.
    work: Mutex<(W, Issued<W>)>,
}

impl<W: Work> Lane<W> {
    pub(super) fn new() -> Self {
        Self {
            baton: Baton::default(),
            issued: Mutex::default(),
            work: Mutex::default(),
        }
    }

    /// Gives a job its place in the order. The caller must then call [`Self::step`].
    pub(super) fn push(&self, request: W::Request, job: Job) {
        self.baton.add_job();
        self.issued.lock().push((request, job));
    }

    /// Takes the baton if there is no job, for a caller that will do its own work.
    #[inline]
    pub(super) fn take_idle(&self) -> bool {
        self.baton.take_idle()
    }

    /// Lends the work to the holder of the baton.
    pub(super) fn with_work<T>(&self, visit: impl FnOnce(&W) -> T) -> T {
        visit(&self.work.lock().0)
    }

    /// Lets go of the baton. Returns whether the caller must call [`Self::step`].
    #[inline]
    pub(super) fn release(&self, finished_jobs: usize) -> bool {
        self.baton.release(finished_jobs)
    }

    /// Advances the work, or has the baton's holder do so.
    pub(super) fn step(&self, link: &Link, drive: &mut Drive) {
        if !self.baton.take_or_mark() {
            if let Some(cause) = link.failure() {
                self.refuse_issued(&cause, drive);
            }
            return;
        }
        let earlier = drive.finished.len();
        {
            let (work, arrivals) = &mut *self.work.lock();
            let leaving = link.leaving().is_some();
            std::mem::swap(arrivals, &mut self.issued.lock());
            for (request, job) in arrivals.drain(..) {
                work.admit(request, job, link, drive);
            }
            work.step(leaving, link, drive);
        }
        drive.again |= self.release(drive.finished.len() - earlier);
    }

    /// Visits the jobs that the baton's holder has yet to admit.
    pub(super) fn for_each_issued(&self, mut visit: impl FnMut(&mut Job)) {
        (self.issued.lock().iter_mut()).for_each(|(_, job)| visit(job));
    }

    /// Fails those jobs without the baton, whose holder may be further up this very stack.
    #[cold]
    fn refuse_issued(&self, cause: &Error, drive: &mut Drive) {
        let issued = std::mem::take(&mut *self.issued.lock());
        self.baton.withdraw(issued.len());
        for (_, job) in issued {
            drive.finish(job, Err(cause.clone()));
        }
    }
}
