//! How the processes of one host find each other.
//!
//! Rank 0 is the [`listener`]. It waits at a [`Door`], a socket in the abstract namespace, which needs
//! no file and goes with its process. Every other rank is a [`guest`].
//!
//! 1. A guest says `Hello`, with its own pidfd. The listener answers `Failed`, and goes on waiting, or
//!    `Welcome`, with the shared files.
//! 2. When all have come, the listener sends each in turn the `Roster` of pidfds, and waits until it is
//!    `Ready`. Taking turns keeps few descriptors in flight, which the kernel limits.
//! 3. The listener says `Go` to all.
//!
//! Until then any rank can say `Failed`, which the listener passes on, so all fail with one cause.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{PidfdFlags, getpid, pidfd_open};

use super::door::Door;
use super::file::{File, cannot};
use super::wire::Hello;
use super::{guest, listener};
use crate::collective::op::rank::MAX_PROCESSES;
use crate::error::name_ranks;
use crate::wait::record::{Entry, Kind, Place, Record};
use crate::wait::{interrupt, parked};
use crate::{Error, ErrorKind, Result, WaitPolicy};

/// How far a process has come. Each has a byte at the start of the first shared file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    Absent,
    Admitted,
    Ready,
}

impl Stage {
    pub(crate) fn new_file() -> Result<Arc<File>> {
        let file = File::new("roundel-groups")?;
        file.extend_to(MAX_PROCESSES as u64)?;
        file.reserve(0..MAX_PROCESSES as u64).map(|()| file)
    }

    pub(crate) fn set(self, rank: usize, file: &File) -> Result<()> {
        let written = rustix::io::pwrite(file, &[self as u8], rank as u64);
        written.map(drop).map_err(cannot("write to shared memory"))
    }

    pub(crate) fn ranks_in(self, file: &File) -> Vec<usize> {
        let stages: [u8; MAX_PROCESSES] = file.read(0).unwrap_or([0; _]);
        (1..MAX_PROCESSES)
            .filter(|&rank| stages[rank] == self as u8)
            .collect()
    }
}

/// All that a process has gathered by the time that everyone has arrived.
pub(crate) struct Parts {
    /// That of the ranks' words and blocks, and that of the user's slices.
    pub(crate) files: [Arc<File>; 2],
    /// A pidfd for each rank.
    pub(crate) processes: Arc<[OwnedFd]>,
    pub(crate) shares_cores: bool,
    pub(crate) door: Option<Door>,
}

/// One process's attempt to join, and its clock.
pub(crate) struct Joiner<'a, T> {
    pub(crate) hello: Hello,
    policy: &'a WaitPolicy,
    /// Makes this process ready for the others. None of them goes on until all have done so.
    pub(crate) enter: &'a dyn Fn(Parts) -> Result<T>,
    /// Undoes that, for the others that may be going on all the same.
    pub(crate) call_off: fn(&T, Error),
    pub(crate) began: Instant,
    deadline: Option<Instant>,
    warn_at: Option<Instant>,
    entry: Option<Entry>,
}

impl<'a, T> Joiner<'a, T> {
    pub(crate) fn new(
        hello: Hello,
        policy: &'a WaitPolicy,
        enter: &'a dyn Fn(Parts) -> Result<T>,
        call_off: fn(&T, Error),
    ) -> Self {
        let began = Instant::now();
        let (deadline, warn_at) = policy.alarms(began, None);
        Self {
            hello,
            policy,
            enter,
            call_off,
            began,
            deadline,
            warn_at,
            entry: None,
        }
    }

    /// `limit` can shorten the policy's.
    pub(crate) fn join(&mut self, limit: Option<Instant>) -> Result<T> {
        self.deadline = self.deadline.into_iter().chain(limit).min();
        let process = pidfd_open(getpid(), PidfdFlags::empty());
        let process = process.map_err(cannot("open a pidfd, which needs Linux 5.3"))?;
        parked(|| match self.hello.rank() {
            // If the door is taken, whoever has it will say why this process cannot be rank 0.
            0 => loop {
                if let Some(door) = Door::open(&self.hello)? {
                    return listener::join(self, door, process);
                }
                guest::knock(self, &process)?;
            },
            _ => guest::join(self, &process),
        })
    }

    /// Sleeps until one of `descriptors` is readable, or until `limit`. Warns or fails when that is
    /// due, blaming those whom `stages` shows to be late: rank 0, if it has sent none.
    pub(crate) fn wait<'fd>(
        &mut self,
        descriptors: impl Iterator<Item = BorrowedFd<'fd>>,
        limit: Option<Instant>,
        stages: Option<&File>,
    ) -> Result<Vec<bool>> {
        let now = Instant::now();
        if self.warn_at.take_if(|at| *at <= now).is_some() {
            let (message, ranks) = self.blame(stages);
            let (rank, job) = (self.hello.rank(), self.hello.job());
            let message = format!("rank {rank} is joining job {job}: {message}");
            self.policy.warn(message, ranks);
        }
        if self.deadline.is_some_and(|deadline| deadline <= now) {
            let (message, ranks) = self.blame(stages);
            let message = format!("timed out: {message}");
            return Err(Error::new(ErrorKind::Timeout, message).with_ranks(ranks));
        }
        if interrupt::is_interrupted() {
            let message = format!("interrupted: {}", self.blame(stages).0);
            return Err(Error::new(ErrorKind::Cancelled, message));
        }
        self.record(stages);
        let alarms = [self.warn_at, self.deadline, limit, interrupt::next_check()];
        readable(descriptors, alarms.into_iter().flatten().min())
    }

    fn record(&mut self, stages: Option<&File>) {
        let (rank, job) = (self.hello.rank(), self.hello.job());
        let place = Place {
            // The group that it is to become counts its rounds from another start.
            group: !job.short(),
            rank: rank as u32,
            size: self.hello.size() as u32,
            between_processes: true,
            ..Place::default()
        };
        let record = Record::new(
            Kind::Meeting,
            format_args!("the join of job {job}, as rank {rank}"),
        );
        let record = record.at(place).awaiting(self.blame(stages).1).here();
        match &self.entry {
            Some(entry) => entry.update(record),
            None => self.entry = Entry::new(record, self.began.elapsed()),
        }
    }

    fn blame(&self, stages: Option<&File>) -> (String, Vec<usize>) {
        const ELSEWHERE: &str = "not started, stopped, on another host, or given another job id";
        let (rank, size) = (self.hello.rank(), self.hello.size());
        let at = |stage: Stage| {
            stages
                .into_iter()
                .flat_map(move |file| stage.ranks_in(file))
                .filter(move |&it| it < size)
        };
        let absent: Vec<_> = at(Stage::Absent).collect();
        let (ranks, state) = match stages {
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

    /// What the other ranks are told when this one cannot go on.
    pub(crate) fn for_others(&self, cause: &Error) -> Error {
        let rank = self.hello.rank();
        match cause.ranks() {
            [] => (cause.clone().context(format_args!("rank {rank} failed"))).with_ranks([rank]),
            _ => cause.clone(),
        }
    }
}

pub(crate) fn died(rank: usize) -> Error {
    let message = format!("rank {rank} has died: its process ended while the job was joining");
    Error::new(ErrorKind::Abandoned, message).with_ranks([rank])
}

pub(crate) fn has_ended(process: &OwnedFd) -> Result<bool> {
    Ok(readable([process.as_fd()].into_iter(), Some(Instant::now()))?[0])
}

/// Sleeps until one of `descriptors` is readable or closed, and says which are. It may be none,
/// at `limit` or after a signal.
pub(crate) fn readable<'fd>(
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
