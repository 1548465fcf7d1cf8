//! The thread that does a rank's heavy background steps and keeps its background deadlines.
//!
//! It starts with the rank's first asynchronous call and is parked nearly always. Light steps are
//! done by whichever thread makes them possible, and an alarm that is already set early enough is
//! left alone, so a steady stream of small calls never wakes it.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::{Duration, Instant};

use super::{Drive, Effort, Engine};
use crate::collective::blame::Blame;
use crate::collective::link::Topic;
use crate::task::Token;
use crate::wait::{Wait, back_off};
use crate::{Error, Result};

#[derive(Default)]
pub(super) struct Progress {
    running: bool,
    alarm: Option<Instant>,
}

impl Engine {
    /// Call this after counting a background job, so that the thread does not end before the job.
    pub(super) fn ensure_progress_thread(self: &Arc<Self>) -> Result<()> {
        let mut progress = self.progress.lock();
        if !progress.running {
            let engine = self.clone();
            std::thread::Builder::new()
                .name(format!("roundel-rank-{}", self.link.seat.rank))
                .spawn(move || engine.make_progress())
                .map_err(|cause| Error::from(cause).context("cannot start a progress thread"))?;
            progress.running = true;
        }
        Ok(())
    }

    /// Has the thread look at the background jobs no later than `at`.
    pub(super) fn set_alarm(&self, at: Instant) {
        let mut progress = self.progress.lock();
        if progress.alarm.is_none_or(|alarm| at < alarm) {
            progress.alarm = Some(at);
            drop(progress);
            self.link.ring(self.link.rank);
        }
    }

    /// Does the thread's light steps in its place, until `token` resolves or for `limit`.
    ///
    /// Others leave the thread asleep only while this one spins, and not while it takes a step,
    /// which may run a callback that blocks. So a step always follows the spinning.
    pub(in crate::collective) fn hasten(&self, token: &Token, limit: Duration) {
        if token.is_resolved() || self.link.home.is_elsewhere() || self.link.shares_cores {
            return;
        }
        let (words, began, mut spins) = (self.link.words(), Instant::now(), 0);
        let goes_on = || !token.is_resolved() && began.elapsed() < limit;
        loop {
            for topic in Topic::ALL {
                if words.background[topic as usize].load(Relaxed) != 0 {
                    self.advance(topic, Effort::Light);
                }
            }
            if !goes_on() {
                return;
            }
            words
                .stand_in
                .wait(|| goes_on().then(|| back_off(&mut spins)).is_some());
        }
    }

    /// A blocking collective holds the baton while it waits, so the calls that other threads start
    /// meanwhile are in no queue that would keep their deadlines.
    fn keep_time_of_issued(&self) {
        let (link, mut drive) = (&self.link, Drive::new(Effort::Light));
        self.collectives.for_each_issued(|job| {
            if job.deadline().is_some() {
                job.inspect(link, &mut drive, || Blame::round(link));
            }
        });
        self.settle(Topic::Collectives, &mut drive);
        self.run_errands(&mut drive);
    }

    fn make_progress(&self) {
        let words = self.link.words();
        let rung = || (words.rung.load(Relaxed) != 0).then_some(());
        loop {
            words.rung.swap(0, Acquire);
            self.progress
                .lock()
                .alarm
                .take_if(|at| *at <= Instant::now());
            let streamed = Topic::ALL.map(|topic| self.advance(topic, Effort::Full));
            self.keep_time_of_issued();

            let mut progress = self.progress.lock();
            let idle = words.background.iter().all(|jobs| jobs.load(Relaxed) == 0);
            if idle && self.link.leaving().is_some() {
                *progress = Progress::default();
                return;
            }
            let alarm = progress.alarm;
            drop(progress);
            let hosts = self.link.hosts.as_ref();
            let _expecting = hosts.map(|hosts| hosts.attend(&self.link, &mut || rung()));
            if streamed.contains(&true) {
                let mut wait = Wait::new(alarm).crowded(self.link.shares_cores);
                wait.until(&words.bell, rung);
            } else {
                // Nothing is expected soon, and spinning would take a core from the caller's work.
                let ticket = words.bell.mark();
                if rung().is_none() {
                    let left = alarm.map(|at| at.saturating_duration_since(Instant::now()));
                    words.bell.sleep(ticket, left);
                }
            }
        }
    }
}
