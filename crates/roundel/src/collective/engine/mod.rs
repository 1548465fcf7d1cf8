//! Decides which thread advances a rank's state machines.
//!
//! A blocking collective with nothing queued before it runs on the caller's stack, and allocates
//! nothing. So does a small blocking send or receive that has little to wait for. Any other call
//! becomes a [`Job`] in one of two [`Lane`]s, and is advanced by:
//!
//! - the thread that issues it, and the one that makes its input ready;
//! - a thread of another rank that has just unblocked it, if the step is light;
//! - its caller, if that is blocked on it, or else the rank's [`progress`] thread.

mod blocking;
mod drive;
mod job;
mod lane;
mod progress;
mod queue;
mod tracing;

use std::mem::take;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;
use std::time::Instant;

use crossbeam_utils::CachePadded;

pub(super) use drive::Drive;
use drive::Effort;
pub(super) use job::{Job, Memory};
use lane::Lane;
pub(super) use lane::Work;
use progress::Progress;
use queue::Queue;

use super::hosts::Hosts;
use super::link::{Link, Topic};
use super::mail::{Mailbox, Transfer};
use super::op::Op;
use super::transport::Transport;
use crate::error::contain;
use crate::task::together;
use crate::trace;
use crate::wait::sync::Mutex;
use crate::{Error, WaitPolicy};

/// What a job is to do.
pub(super) enum Request {
    Collective(Op),
    Transfer(Transfer),
}

impl Request {
    fn topic(&self) -> Topic {
        match self {
            Self::Collective(_) => Topic::Collectives,
            Self::Transfer(_) => Topic::Mail,
        }
    }

    fn deadline(&self) -> Option<Instant> {
        match self {
            Self::Collective(op) => op.deadline,
            Self::Transfer(transfer) => transfer.route.deadline,
        }
    }
}

pub(super) struct Engine {
    pub(super) link: Link,
    collectives: CachePadded<Lane<Queue>>,
    mail: CachePadded<Lane<Mailbox>>,
    progress: Mutex<Progress>,
}

impl Engine {
    pub(super) fn new(
        transport: Box<dyn Transport>,
        rank: usize,
        hosts: Option<Arc<Hosts>>,
        policy: WaitPolicy,
    ) -> Arc<Self> {
        let engine = Arc::new(Self {
            link: Link::new(transport, rank, hosts, policy),
            collectives: Lane::new().into(),
            mail: Lane::new().into(),
            progress: Mutex::default(),
        });
        if let Some(hosts) = &engine.link.hosts {
            hosts.attach(&engine);
        }
        engine
    }

    /// Gives a call its place in the order, and leaves it to finish in the background.
    pub(super) fn start(self: &Arc<Self>, request: Request, memory: Box<dyn Memory>) {
        if let Err(cause) = self.link.check_open() {
            return memory.finish(Err(cause));
        }
        let topic = request.topic();
        let gate = memory.gate().filter(|gate| !gate.is_resolved()).cloned();
        self.link.words().background[topic as usize].fetch_add(1, Relaxed);
        // A rank that changes something after this either is seen by the step below, or sees the count.
        fence(SeqCst);
        if let Err(cause) = self.ensure_progress_thread() {
            self.fail(cause.with_ranks([self.link.seat.rank]));
        }
        let deadline = request.deadline();
        self.push(request, Job::background(memory, deadline));
        if let Some(deadline) = deadline {
            self.set_alarm(deadline);
        }
        if let Some(gate) = gate {
            let engine = Arc::downgrade(self);
            gate.on_ready(move |_| {
                if let Some(engine) = engine.upgrade() {
                    engine.advance(topic, Effort::Full);
                }
            });
        }
        self.advance(topic, Effort::Light);
        if self
            .link
            .hosts
            .as_ref()
            .is_some_and(|it| it.needs_polling(topic))
        {
            self.link.ring(self.link.rank);
        }
    }

    fn push(&self, request: Request, mut job: Job) {
        if trace::may_be_on() {
            job.memory = self.trace_memory(&request, job.memory);
        }
        match request {
            Request::Collective(op) => self.collectives.push(op, job),
            Request::Transfer(transfer) => self.mail.push(transfer, job),
        }
    }

    /// Ends the group with `cause`, unless it has ended.
    pub(super) fn fail(&self, cause: Error) {
        if self.link.home.is_elsewhere() {
            return;
        }
        let mut drive = Drive::new(Effort::Light);
        self.link.fail(cause, &mut drive);
        self.run_errands(&mut drive);
    }

    /// As [`Self::fail`], for a thread that must not run the user's code.
    pub(super) fn fail_from_outside(&self, cause: Error) {
        Drive::ringing(&self.link, |drive| self.link.fail(cause, drive));
    }

    /// Takes no more calls, and tells the others once those already issued are out of the way.
    pub(super) fn leave(&self, cause: &Error) {
        if self.link.home.is_elsewhere() {
            return;
        }
        self.link.transport.before_leaving(self);
        self.link.start_leaving(cause);
        trace::flush();
        let announce = || {
            for topic in Topic::ALL {
                self.advance(topic, Effort::Light);
            }
        };
        match &self.link.hosts {
            Some(hosts) => hosts.leave_with(&self.link, announce),
            None => announce(),
        }
        self.link.ring(self.link.rank);
    }

    /// Does all that can be done without waiting. Returns whether data is streaming.
    fn advance(&self, topic: Topic, effort: Effort) -> bool {
        let mut drive = Drive::new(effort);
        self.step(topic, &mut drive);
        self.run_errands(&mut drive);
        drive.streamed
    }

    /// A list, and not recursion: each rank that is helped may unblock others in turn.
    #[inline(never)]
    fn run_errands(&self, drive: &mut Drive) {
        let effort = drive.effort;
        while let Some((rank, topic)) = drive.errands.pop_front() {
            if rank == self.link.rank {
                self.step(topic, drive);
            } else if let Some(neighbour) = self.link.transport.neighbour(rank) {
                drive.effort = Effort::Light;
                neighbour.step(topic, drive);
                drive.effort = effort;
            } else {
                self.link.ring(rank);
            }
        }
    }

    fn step(&self, topic: Topic, drive: &mut Drive) {
        loop {
            match topic {
                Topic::Collectives => self.collectives.step(&self.link, drive),
                Topic::Mail => self.mail.step(&self.link, drive),
            }
            self.settle(topic, drive);
            if !take(&mut drive.again) {
                return;
            }
        }
    }

    /// Acts on what a step collected. This runs the user's code, so no lock or baton may be held.
    fn settle(&self, topic: Topic, drive: &mut Drive) {
        let (link, words) = (&self.link, self.link.words());
        drive.now = None;
        if let Some(at) = drive.alarm.take() {
            self.set_alarm(at);
        }
        if take(&mut drive.deferred) {
            link.ring(link.rank);
            words.signal.notify();
        }
        for (message, ranks) in drive.warnings.drain(..) {
            link.policy.warn(message, ranks);
        }
        match drive.finished.len() {
            0 | 1 => self.hand_over(topic, drive),
            // A waiter of one job may block on another.
            _ => together(|| self.hand_over(topic, drive)),
        }
    }

    fn hand_over(&self, topic: Topic, drive: &mut Drive) {
        let (link, words) = (&self.link, self.link.words());
        for (Job { memory, watch }, outcome) in drive.finished.drain(..) {
            // The count comes first: a process may exit as soon as it has the outcome.
            if watch.is_some() {
                words.background[topic as usize].fetch_sub(1, Relaxed);
            }
            // Memory that nobody waits for is dropped here.
            contain(|| memory.finish(outcome));
            if watch.is_none() {
                words.signal.notify();
                continue;
            }
            // The progress thread of a rank that is leaving ends with its last job.
            fence(SeqCst);
            if link.leaving().is_some() {
                link.ring(link.rank);
                words.signal.notify();
            }
        }
    }
}
