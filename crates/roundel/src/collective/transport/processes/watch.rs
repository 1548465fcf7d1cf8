//! The thread that notices when another process of the job ends, or keeps memory too long.
//!
//! It sleeps on a pidfd for each process. A socket would not do: a forked child keeps it open.
//! Every process has such a thread, and each wakes its own ranks, so none depends on another.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, eventfd};

use super::heap::Heap;
use super::job::{Commons, Parts, Stage};
use super::join::{Door, readable};
use super::memory::cannot;
use crate::collective::engine::Engine;
use crate::collective::fork::Home;
use crate::collective::link::{Gone, Link};
use crate::wait::sync::Mutex;
use crate::{Error, ErrorKind, Result};

/// How long a failed call waits for another process to finish with its memory. One that is running
/// needs only the time of a copy.
const GRACE: Duration = Duration::from_millis(500);

/// What the thread knows of one group.
pub(super) struct Group {
    /// Each rank's number in the job.
    pub(super) members: Box<[usize]>,
    /// When the grace of the ranks that still use this one's memory runs out.
    recall: Mutex<Option<Instant>>,
}

impl Group {
    pub(super) fn new(members: impl Iterator<Item = usize>) -> Arc<Self> {
        Arc::new(Self {
            members: members.collect(),
            recall: Mutex::default(),
        })
    }
}

struct State {
    commons: Arc<Commons>,
    heap: Arc<Heap>,
    processes: Arc<[OwnedFd]>,
    groups: Mutex<Vec<(Weak<Engine>, Arc<Group>)>>,
    stopping: AtomicBool,
    /// Has the thread look at `stopping`, and at each group's `recall`.
    bell: OwnedFd,
}

pub(super) struct Watch {
    state: Arc<State>,
    thread: Option<JoinHandle<()>>,
    home: Home,
}

impl Watch {
    pub(super) fn start(parts: Parts) -> Result<Self> {
        let flags = EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK;
        let state = Arc::new(State {
            commons: parts.commons,
            heap: parts.heap,
            processes: parts.processes,
            groups: Mutex::default(),
            stopping: false.into(),
            bell: eventfd(0, flags).map_err(cannot("create an event descriptor"))?,
        });
        let (watched, door) = (state.clone(), parts.door);
        let (starting, started) = std::sync::mpsc::channel::<()>();
        let thread = std::thread::Builder::new()
            .name("roundel-watch".to_owned())
            .spawn(move || {
                drop(starting);
                watched.run(door);
            })
            .map_err(|cause| Error::from(cause).context("cannot start a thread"))?;
        // A thread maps memory as it starts, and aborts the process if it cannot. That must be over
        // before the caller can use the memory up.
        let _ = started.recv();
        Ok(Self {
            state,
            thread: Some(thread),
            home: Home::here(),
        })
    }

    pub(super) fn add(&self, engine: &Arc<Engine>, group: &Arc<Group>) {
        let mut groups = self.state.groups.lock();
        groups.retain(|(engine, _)| engine.strong_count() != 0);
        groups.push((Arc::downgrade(engine), group.clone()));
        drop(groups);
        // The thread marks an end and then reads the list, so one of the two sees the other.
        self.report_ends(engine, group);
    }

    /// Tells a group now what the thread is about to.
    pub(super) fn report_ends(&self, engine: &Engine, group: &Group) {
        self.state.report_ends(engine, &group.members);
    }

    pub(super) fn waits_for_borrower(&self, group: &Group, rank: usize) -> bool {
        let state = &self.state;
        if state.commons.has_ended(group.members[rank]) || state.heap.is_retired() {
            return false;
        }
        let mut recall = group.recall.lock();
        if recall.is_none() {
            *recall = Some(Instant::now() + GRACE);
            state.ring();
        }
        true
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.home.is_elsewhere() {
            return std::mem::forget(thread);
        }
        self.state.stopping.store(true, SeqCst);
        self.state.ring();
        // The thread itself may be the last to let go of a group.
        if let Some(thread) = thread.filter(|it| it.thread().id() != std::thread::current().id()) {
            let _ = thread.join();
        }
    }
}

impl State {
    fn ring(&self) {
        // This fails only if it has been rung 2^64 times.
        let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
    }

    fn groups(&self) -> Vec<(Arc<Engine>, Arc<Group>)> {
        let alive =
            |(engine, group): &(Weak<_>, Arc<Group>)| Some((engine.upgrade()?, group.clone()));
        self.groups.lock().iter().filter_map(alive).collect()
    }

    fn next_recall(&self) -> Option<Instant> {
        let groups = self.groups.lock();
        let alive = groups
            .iter()
            .filter(|(engine, _)| engine.strong_count() != 0);
        alive.filter_map(|(_, group)| *group.recall.lock()).min()
    }

    fn run(&self, mut door: Option<Door>) {
        let mut living = (0..self.processes.len()).collect();
        while !self.stopping.load(SeqCst) {
            if let Err(cause) = self.look(&mut living, &mut door) {
                self.fail_all(|link, _| cause.clone().with_ranks([link.seat.rank]));
                return;
            }
        }
    }

    /// Sleeps until something happens, and deals with it.
    fn look(&self, living: &mut Vec<usize>, door: &mut Option<Door>) -> Result<()> {
        let pidfds = living
            .iter()
            .map(|&process| self.processes[process].as_fd());
        let others = door
            .iter()
            .flat_map(Door::descriptors)
            .chain([self.bell.as_fd()]);
        let ready = readable(pidfds.chain(others), self.next_recall())?;
        let _ = rustix::io::read(&self.bell, &mut [0; 8]);

        let any_ended = ready[..living.len()].contains(&true);
        for index in (0..living.len()).rev().filter(|&index| ready[index]) {
            self.commons.set_ended(living.swap_remove(index));
        }
        for (engine, group) in self.groups() {
            if any_ended {
                self.report_ends(&engine, &group.members);
            }
            let overdue = group.recall.lock().take_if(|at| *at <= Instant::now());
            if overdue.is_some() {
                self.give_up_on_borrowers(&engine.link, &group.members);
            }
        }
        // A door that cannot be answered, for lack of descriptors, is better closed.
        door.take_if(|door| door.turn_away(&self.processes).is_err());
        Ok(())
    }

    /// Tells a group about those of its processes that have ended.
    fn report_ends(&self, engine: &Engine, members: &[usize]) {
        let link = &engine.link;
        let has_ended = |&rank: &usize| self.commons.has_ended(members[rank]);
        let ended: Vec<_> = link.peers().filter(has_ended).collect();
        if ended.is_empty() {
            return;
        }
        // A death comes first, as it may be why the others exited.
        let faults = ended
            .iter()
            .filter_map(|&rank| self.fault(link, rank, members[rank]));
        match faults.min_by_key(|&(exited, _)| exited) {
            Some((_, cause)) => engine.fail_from_outside(cause),
            None => {
                for rank in ended {
                    link.control.rank(rank).gone.store(Gone::ALL, SeqCst);
                }
                link.control.group().departures.store(1, SeqCst);
            }
        }
        rouse(link);
    }

    /// Unless a rank's end was in good order: whether its process exited, and the group's failure.
    fn fault(&self, link: &Link, rank: usize, process: usize) -> Option<(bool, Error)> {
        let (words, exited) = (
            link.control.rank(rank),
            self.commons.is_at(process, Stage::Exiting),
        );
        let how = match (exited, words.has_unfinished_calls()) {
            (true, false) => return None,
            (false, false) if words.gone.load(SeqCst) == Gone::ALL => return None,
            (true, true) => "has left: its process exited with calls unfinished",
            (false, _) => "has died: its process was killed or crashed",
        };
        let rank = link.global(rank);
        let cause = Error::new(ErrorKind::Abandoned, format!("rank {rank} {how}"));
        Some((exited, cause.with_ranks([rank])))
    }

    /// A process that is stopped in the middle of a fold will write to this one's heap when it
    /// wakes. No call may then succeed with that memory, so every group of the job ends.
    fn give_up_on_borrowers(&self, link: &Link, members: &[usize]) {
        let borrows = |&rank: &usize| {
            !link.control.rank(rank).own.borrower.is_idle()
                && !self.commons.has_ended(members[rank])
        };
        let (Some(rank), Some(cause)) = (link.peers().find(borrows), link.failure()) else {
            // One that has let go may have been stopped before it could say so.
            return rouse(link);
        };
        let process = members[rank];
        let cause = cause.context(format_args!(
            "rank {process} of the job is stuck in the shared heap, after a failure in another group"
        ));
        self.fail_all(|link, members| {
            let rank = members.iter().position(|&member| member == process);
            (cause.clone()).with_ranks(rank.map(|rank| link.global(rank)))
        });
    }

    /// Ends every group, and every wait for a borrower.
    fn fail_all(&self, cause: impl Fn(&Link, &[usize]) -> Error) {
        // Until its parent has ended, a split can add a group.
        let mut groups = self.groups();
        while (groups.iter()).any(|(engine, _)| engine.link.failure().is_none()) {
            for (engine, group) in &groups {
                engine.fail_from_outside(cause(&engine.link, &group.members));
            }
            groups = self.groups();
        }
        self.heap.retire();
        groups.iter().for_each(|(engine, _)| rouse(&engine.link));
    }
}

/// Wakes this rank's threads, even if a process cleared their marks and ended before waking them.
fn rouse(link: &Link) {
    let words = link.words();
    words.signal.mark();
    words.signal.notify();
    words.bell.mark();
    link.ring(link.rank);
}
