//! How processes find each other.
//!
//! Rank 0 is the [`host`]. It listens at a [`door`], a socket in the abstract namespace, which needs
//! no file and goes with its process. Every other rank is a [`guest`].
//!
//! 1. A guest says `Hello`, with its own pidfd. The host answers `Failed`, and goes on waiting, or
//!    `Welcome`, with the shared files.
//! 2. When all have come, the host sends each in turn the `Roster` of pidfds, and waits until it is
//!    `Ready`. Taking turns keeps few descriptors in flight, which the kernel limits.
//! 3. The host says `Go` to all.
//!
//! Until then any rank can say `Failed`, which the host passes on, so all fail with one cause.

mod door;
#[cfg(any(test, fuzzing))]
pub(super) mod fuzz;
mod guest;
mod host;
#[cfg(test)]
mod tests;
mod wire;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

pub(super) use door::Door;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{PidfdFlags, getpid, pidfd_open};
use wire::Hello;

use super::Processes;
use super::job::{Commons, Job, Parts, Stage};
use super::memory::cannot;
use super::watch::Group;
use crate::collective::engine::Engine;
use crate::collective::hosts::Hosts;
use crate::collective::{CommunicatorBuilder, JobId, presence};
use crate::error::name_ranks;
use crate::wait::record::{Entry, Kind, Place, Record};
use crate::wait::{interrupt, parked};
use crate::{Error, ErrorKind, Result};

/// With `hosts`, these ranks are one host's part of a group. `limit` can shorten the policy's.
pub(in crate::collective) fn join(
    job: JobId,
    rank: usize,
    size: usize,
    options: &CommunicatorBuilder,
    hosts: Option<&Arc<Hosts>>,
    limit: Option<Instant>,
) -> Result<Arc<Engine>> {
    let mut joiner = Joiner::new(Hello::new(job, rank, size), options);
    joiner.hosts = hosts;
    joiner.deadline = joiner.deadline.into_iter().chain(limit).min();
    joiner.join()
}

/// One process's attempt to join, and its clock.
struct Joiner<'a> {
    hello: Hello,
    options: &'a CommunicatorBuilder,
    hosts: Option<&'a Arc<Hosts>>,
    began: Instant,
    deadline: Option<Instant>,
    warn_at: Option<Instant>,
    entry: Option<Entry>,
}

impl<'a> Joiner<'a> {
    fn new(hello: Hello, options: &'a CommunicatorBuilder) -> Self {
        let began = Instant::now();
        let (deadline, warn_at) = options.policy.alarms(began, None);
        Self {
            hello,
            options,
            hosts: None,
            began,
            deadline,
            warn_at,
            entry: None,
        }
    }

    fn join(&mut self) -> Result<Arc<Engine>> {
        let process = pidfd_open(getpid(), PidfdFlags::empty());
        let process = process.map_err(cannot("open a pidfd, which needs Linux 5.3"))?;
        parked(|| match self.hello.rank() {
            // If the door is taken, whoever has it will say why this process cannot be rank 0.
            0 => loop {
                if let Some(door) = Door::open(&self.hello)? {
                    return host::join(self, door, process);
                }
                guest::knock(self, &process)?;
            },
            _ => guest::join(self, &process),
        })
    }

    /// Sleeps until one of `descriptors` is readable, or until `limit`. Warns or fails when that is
    /// due, blaming those whom `commons` shows to be late: rank 0, if it has sent none.
    fn wait<'fd>(
        &mut self,
        descriptors: impl Iterator<Item = BorrowedFd<'fd>>,
        limit: Option<Instant>,
        commons: Option<&Commons>,
    ) -> Result<Vec<bool>> {
        let now = Instant::now();
        if self.warn_at.take_if(|at| *at <= now).is_some() {
            let (message, ranks) = self.blame(commons);
            let (rank, job) = (self.hello.rank(), self.hello.job());
            let message = format!("rank {rank} is joining job {job}: {message}");
            self.options.policy.warn(message, ranks);
        }
        if self.deadline.is_some_and(|deadline| deadline <= now) {
            let (message, ranks) = self.blame(commons);
            let message = format!("timed out: {message}");
            return Err(Error::new(ErrorKind::Timeout, message).with_ranks(ranks));
        }
        if interrupt::is_interrupted() {
            let message = format!("interrupted: {}", self.blame(commons).0);
            return Err(Error::new(ErrorKind::Cancelled, message));
        }
        self.record(commons);
        let alarms = [self.warn_at, self.deadline, limit, interrupt::next_check()];
        readable(descriptors, alarms.into_iter().flatten().min())
    }

    fn record(&mut self, commons: Option<&Commons>) {
        let (rank, job) = (self.hello.rank(), self.hello.job());
        let place = Place {
            // The group that it is to become counts its rounds from another start.
            group: !presence::group_id(&job.to_bytes()),
            rank: rank as u32,
            size: self.hello.size() as u32,
            between_processes: true,
            ..Place::default()
        };
        let record = Record::new(
            Kind::Meeting,
            format_args!("the join of job {job}, as rank {rank}"),
        );
        let record = record.at(place).awaiting(self.blame(commons).1).here();
        match &self.entry {
            Some(entry) => entry.update(record),
            None => self.entry = Entry::new(record, self.began.elapsed()),
        }
    }

    fn blame(&self, commons: Option<&Commons>) -> (String, Vec<usize>) {
        const ELSEWHERE: &str = "not started, stopped, on another host, or given another job id";
        let (rank, size) = (self.hello.rank(), self.hello.size());
        let at = |stage| (1..size).filter(move |&it| commons.is_some_and(|c| c.is_at(it, stage)));
        let absent: Vec<_> = at(Stage::Absent).collect();
        let (ranks, state) = match commons {
            None => (vec![0], ELSEWHERE),
            Some(_) if !absent.is_empty() => (absent, ELSEWHERE),
            Some(_) => {
                let next = at(Stage::Admitted).next().filter(|&next| next != rank);
                (
                    vec![next.unwrap_or(0)],
                    "arrived, and then stopped answering",
                )
            }
        };
        let (waited, late) = (self.began.elapsed(), name_ranks(&ranks));
        let message = format!("rank {rank} of {size} has waited {waited:.1?} for {late}: {state}");
        (message, ranks)
    }

    /// Starts this process's part of the job, and enters the group of all.
    fn enter(&self, parts: Parts) -> Result<Arc<Engine>> {
        let (rank, everyone) = (self.hello.rank(), Group::new(0..self.hello.size()));
        let job = Job::start(parts, rank, self.options.staging_limit)?;
        Processes::enter(
            &job,
            Commons::first_place(),
            everyone,
            rank,
            self.hosts.cloned(),
            &self.options.policy,
        )
    }

    /// What the other ranks are told when this one cannot go on.
    fn for_others(&self, cause: &Error) -> Error {
        let rank = self.hello.rank();
        match cause.ranks() {
            [] => (cause.clone().context(format_args!("rank {rank} failed"))).with_ranks([rank]),
            _ => cause.clone(),
        }
    }
}

fn died(rank: usize) -> Error {
    let message = format!("rank {rank} has died: its process ended while the job was joining");
    Error::new(ErrorKind::Abandoned, message).with_ranks([rank])
}

fn has_ended(process: &OwnedFd) -> Result<bool> {
    Ok(readable([process.as_fd()].into_iter(), Some(Instant::now()))?[0])
}

/// Sleeps until one of `descriptors` is readable or closed, and says which are. It may be none,
/// at `limit` or after a signal.
pub(super) fn readable<'fd>(
    descriptors: impl Iterator<Item = BorrowedFd<'fd>>,
    limit: Option<Instant>,
) -> Result<Vec<bool>> {
    let watch = |descriptor| PollFd::from_borrowed_fd(descriptor, PollFlags::IN);
    let mut watched: Vec<_> = descriptors.map(watch).collect();
    let left = limit.map(|at| at.saturating_duration_since(Instant::now()));
    let left = left.and_then(|left| Timespec::try_from(left).ok());
    match poll(&mut watched, left.as_ref()) {
        Ok(_) | Err(Errno::INTR) => Ok(watched.iter().map(|it| !it.revents().is_empty()).collect()),
        Err(errno) => Err(cannot("watch the other processes")(errno)),
    }
}
