//! One rank's end of the protocol: rounds, wake-ups, failure, and the loan of memory.
//!
//! [`protocol`](super::protocol) has the races, and why each is safe.
//!
//! **Rounds.** Once any rank has left a call, the others wait for nothing more: as they look for
//! progress before they look for failure, what happens later cannot fail them.
//!
//! **Loans.** A rank that has exposed its memory normally waits for a round that says all are done.
//! One that gives up waits for its borrowers. A borrower never blocks, so that wait is short. A
//! process can die or be stopped, though, so its transport says how long to wait for it.
//!
//! **Hosts.** If the group spans hosts, all that is among the ranks of one, which are numbered from 0
//! in the control block. The numbers that callers and errors use are those of the [`Seat`].

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::{Arc, Once, OnceLock};

use super::engine::Drive;
use super::fork::Home;
use super::header::{Content, Header};
use super::hosts::Hosts;
use super::presence::Presence;
use super::protocol::completes_round;
use super::span::Span;
use super::transport::{Control, Ending, RankWords, Slot, Transport};
use super::unload::Unload;
use crate::{Error, ErrorKind, Result, WaitPolicy};

/// A borrower looks for a failure each time that it has read about this much, so that however large
/// a call is, it ends soon after its group does. Less would keep a long copy from bypassing the cache.
pub(super) const STINT_BYTES: usize = 128 << 20;

/// The two streams of work of a rank, which never wait for each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Topic {
    Collectives,
    Mail,
}

impl Topic {
    pub(super) const ALL: [Self; 2] = [Self::Collectives, Self::Mail];
}

/// What a rank that is leaving has stopped doing. Each follows its last such call.
#[derive(Clone, Copy, Debug)]
pub(super) enum Gone {
    Collectives = 1,
    Sends = 2,
    Receives = 4,
}

impl Gone {
    pub(super) const ALL: u32 =
        Self::Collectives as u32 | Self::Sends as u32 | Self::Receives as u32;
}

/// A rank's number, and how many ranks there are.
#[derive(Clone, Copy)]
pub(super) struct Seat {
    pub(super) rank: usize,
    pub(super) size: usize,
}

impl Seat {
    #[inline]
    pub(super) fn peers(self) -> impl Iterator<Item = usize> {
        (0..self.size - 1).map(move |other| other + usize::from(other >= self.rank))
    }

    /// Checks that the caller's `what`, such as a root, is one of the ranks.
    #[inline]
    pub(super) fn check_rank(self, what: &str, rank: Option<usize>) -> Result<()> {
        let size = self.size;
        match rank {
            Some(rank) if rank >= size => Err(Error::invalid(format!(
                "expected a {what} below {size}, the number of ranks, found {rank}"
            ))),
            _ => Ok(()),
        }
    }
}

pub(super) struct Link {
    /// Its number in the control block.
    pub(super) rank: usize,
    /// Its place in the whole group.
    pub(super) seat: Seat,
    pub(super) hosts: Option<Arc<Hosts>>,
    pub(super) control: Control,
    pub(super) transport: Box<dyn Transport>,
    pub(super) policy: WaitPolicy,
    pub(super) staging_limit: usize,
    pub(super) shares_cores: bool,
    pub(super) home: Home,
    pub(super) presence: OnceLock<Presence>,
    round: AtomicU64,
    /// Why this rank takes no new calls.
    leaving: OnceLock<Error>,
    failed: Once,
}

impl Link {
    pub(super) fn new(
        transport: Box<dyn Transport>,
        rank: usize,
        hosts: Option<Arc<Hosts>>,
        policy: WaitPolicy,
    ) -> Self {
        let control = transport.control();
        let seat = Seat {
            rank: hosts.as_ref().map_or(rank, |hosts| hosts.rank),
            size: (hosts.as_ref()).map_or(control.ranks(), |hosts| hosts.roster.size()),
        };
        Self {
            rank,
            seat,
            hosts,
            control,
            staging_limit: transport.staging_limit(),
            shares_cores: transport.shares_cores(),
            home: Home::here(),
            transport,
            policy,
            presence: OnceLock::new(),
            round: AtomicU64::new(0),
            leaving: OnceLock::new(),
            failed: Once::new(),
        }
    }

    #[inline]
    pub(super) fn size(&self) -> usize {
        self.control.ranks()
    }

    #[inline]
    pub(super) fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        self.seat_on_host().peers()
    }

    #[inline]
    pub(super) fn seat_on_host(&self) -> Seat {
        let (rank, size) = (self.rank, self.size());
        Seat { rank, size }
    }

    /// The number in the whole group of a rank of the control block.
    #[inline]
    pub(super) fn global(&self, rank: usize) -> usize {
        (self.hosts.as_ref()).map_or(rank, |hosts| hosts.neighbours()[rank])
    }

    /// For a rank of the whole group: its number in the control block, or else the way to it.
    #[inline]
    pub(super) fn locate(&self, rank: usize) -> Result<usize, &Hosts> {
        match &self.hosts {
            None => Ok(rank),
            Some(hosts) => hosts.local(rank).ok_or(hosts),
        }
    }

    #[inline]
    pub(super) fn words(&self) -> &RankWords {
        self.control.rank(self.rank)
    }

    // Rounds. Only the thread that is driving the rank's collectives enters one.

    /// The round that this rank has last entered.
    #[inline]
    pub(super) fn round(&self) -> u64 {
        self.round.load(Relaxed)
    }

    /// What `rank` has posted in this round.
    #[inline]
    pub(super) fn slot(&self, rank: usize) -> Slot<'_> {
        self.control.slot(rank, self.round())
    }

    /// This rank's slot for the next round, which is free once this round is complete.
    #[inline]
    pub(super) fn next_slot(&self) -> Slot<'_> {
        self.control.slot(self.rank, self.round().wrapping_add(1))
    }

    /// Enters the next round. Returns whether that completed it: if so the caller must wake the
    /// others.
    #[inline(always)]
    pub(super) fn post(&self, header: Header, content: Content, note_len: usize) -> bool {
        let round = self.round().wrapping_add(1);
        self.next_slot().post(round, header, content, note_len);
        self.round.store(round, Relaxed);
        completes_round(|| self.first_missing(0).is_none())
    }

    /// The lowest rank, from `from` up, that has not posted this round.
    #[inline(always)]
    pub(super) fn first_missing(&self, from: usize) -> Option<usize> {
        let round = self.round();
        let missing = |rank| self.control.slot(rank, round).round() != round;
        (from..self.size()).find(|&rank| rank != self.rank && missing(rank))
    }

    pub(super) fn is_missing(&self, rank: usize) -> bool {
        self.first_missing(rank) == Some(rank)
    }

    // Wake-ups.

    /// Tells `rank` that something it may be waiting for has changed. If no caller of its is
    /// driving that work, this thread does so afterwards, unless the work is `heavy`.
    #[inline]
    pub(super) fn wake(&self, rank: usize, topic: Topic, heavy: bool, drive: &mut Drive) {
        let words = self.control.rank(rank);
        words.signal.notify();
        if words.background[topic as usize].load(Relaxed) != 0 {
            if heavy {
                self.ring(rank);
            } else if !words.stand_in.call() {
                drive.help(rank, topic);
            }
        }
    }

    /// Wakes every rank, this one too, whatever it waits for.
    #[cold]
    pub(super) fn wake_all(&self, drive: &mut Drive) {
        for rank in 0..self.size() {
            for topic in Topic::ALL {
                self.wake(rank, topic, false, drive);
            }
        }
    }

    /// Wakes the progress thread of `rank`.
    pub(super) fn ring(&self, rank: usize) {
        let words = self.control.rank(rank);
        words.rung.store(1, Release);
        words.bell.notify();
    }

    // Failure and departure.

    /// The first cause, if the group has ended.
    #[inline]
    pub(super) fn failure(&self) -> Option<Error> {
        (self.control.group().failure.rank()).map(|rank| self.failure_by(rank))
    }

    #[cold]
    fn failure_by(&self, rank: usize) -> Error {
        if rank < self.size() {
            self.transport.cause(rank, Ending::Failure)
        } else {
            corrupt(format_args!("a failure by rank {rank}"))
        }
    }

    /// Ends the group. Returns the first cause, which is `cause` unless another came before it.
    #[cold]
    pub(super) fn fail(&self, cause: Error, drive: &mut Drive) -> Error {
        if self.fail_this_host(&cause, drive)
            && let Some(hosts) = &self.hosts
        {
            hosts.tell_failure(&self.failure_by(self.rank));
        }
        self.failure().unwrap_or(cause)
    }

    /// Ends the group in the control block. Returns whether it had not ended.
    pub(super) fn fail_this_host(&self, cause: &Error, drive: &mut Drive) -> bool {
        (self.failed).call_once(|| self.transport.record(Ending::Failure, cause));
        let is_first = self.control.group().failure.set(self.rank);
        if is_first {
            self.wake_all(drive);
        }
        is_first
    }

    /// Whether a new call may be made.
    #[inline]
    pub(super) fn check_open(&self) -> Result<()> {
        self.home.check()?;
        let ended = self.failure().or_else(|| self.leaving().map(as_own));
        ended.map_or(Ok(()), Err)
    }

    /// Refuses new calls from now on. The others are told by [`Self::announce`].
    pub(super) fn start_leaving(&self, cause: &Error) {
        self.leaving.get_or_init(|| {
            self.transport.record(Ending::Departure, cause);
            self.departure_of(self.seat.rank)
        });
    }

    pub(super) fn leaving(&self) -> Option<&Error> {
        self.leaving.get()
    }

    pub(super) fn announce(&self, gone: Gone, drive: &mut Drive) {
        if self.words().gone.fetch_or(gone as u32, SeqCst) & gone as u32 == 0 {
            self.control.group().departures.store(1, SeqCst);
            self.wake_all(drive);
            if let Some(hosts) = &self.hosts {
                hosts.tell_departure(self);
            }
        }
    }

    #[inline]
    pub(super) fn anyone_gone(&self) -> bool {
        self.control.group().departures.load(Acquire) != 0
    }

    /// If this is true, all that `rank` of the whole group did before it went is visible.
    #[inline]
    pub(super) fn is_gone(&self, rank: usize, gone: Gone) -> bool {
        match self.locate(rank) {
            Ok(rank) => self.control.rank(rank).gone.load(Acquire) & gone as u32 != 0,
            Err(hosts) => hosts.is_gone(rank, gone),
        }
    }

    /// The error for those who wait for `rank` of the whole group, which has gone.
    pub(super) fn departure_of(&self, rank: usize) -> Error {
        let cause = match self.locate(rank) {
            Ok(rank) => self.transport.cause(rank, Ending::Departure),
            Err(hosts) => hosts.departure_of(rank),
        };
        (cause.context(format_args!("rank {rank} has left"))).with_ranks([rank])
    }

    // Loans.

    /// An address for `memory` that the other ranks can resolve, if there is one.
    #[inline]
    pub(super) fn expose(&self, memory: Span) -> Option<u64> {
        match memory.len {
            0 => Some(0),
            _ => self.transport.expose(memory),
        }
    }

    /// Runs `work`, which uses memory that other ranks have exposed and must not block, unless the
    /// group has ended. An error from `work` ends the group.
    #[inline]
    pub(super) fn touch(&self, drive: &mut Drive, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let touched = (self.words().own.borrower).touch(&self.control.group().failure, work);
        let outcome = touched.unwrap_or_else(|rank| Err(self.failure_by(rank)));
        outcome.map_err(|error| {
            self.wake_all(drive);
            self.fail(error, drive)
        })
    }

    /// Copies inside [`Self::touch`], and stops early if the group ends.
    ///
    /// # Safety
    /// As for [`Span::copy_from`].
    #[inline]
    pub(super) unsafe fn copy(&self, into: Span, from: Span, unload: Unload) -> Result<()> {
        for start in (0..from.len).step_by(STINT_BYTES) {
            self.failure().map_or(Ok(()), Err)?;
            let stint = start..from.len.min(start + STINT_BYTES);
            // SAFETY: the caller's promise is the same.
            unsafe { unload.copy(into.cut(stint.clone()), from.cut(stint)) };
        }
        Ok(())
    }

    /// Whether, the group having ended, no rank can use this one's memory any more.
    pub(super) fn loans_are_back(&self) -> bool {
        let idle = |rank| self.control.rank(rank).own.borrower.is_idle();
        (self.peers()).all(|rank| idle(rank) || !self.transport.waits_for_borrower(rank))
    }
}

/// The error for something read from the control block that no rank would have written.
#[cold]
pub(super) fn corrupt(found: impl std::fmt::Display) -> Error {
    let message = format!("the group's shared memory is damaged: it holds {found}");
    Error::new(ErrorKind::InvalidState, message)
}

/// A rank's `departure` as its own later calls report it. Only the others have been abandoned.
#[cold]
fn as_own(departure: &Error) -> Error {
    match departure.kind() {
        ErrorKind::Abandoned => Error::new(ErrorKind::Closed, departure.to_string())
            .with_ranks(departure.ranks().iter().copied()),
        _ => departure.clone(),
    }
}
