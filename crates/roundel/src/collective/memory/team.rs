//! The members of a group that are on one host: how they wake each other, end, and lend memory.
//!
//! A rank that has lent its memory normally waits for a round or a reply that says all are done. One
//! whose group has ended waits for its borrowers. A borrower never blocks, so that wait is short. A
//! process can die or be stopped, though, so between processes the wait has a limit.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use super::block::{Block, Ending, MemberWords};
use super::copy::Unload;
use super::corrupt;
use super::host::{Errand, Host, Pass, Space};
use super::operands::Span;
use super::rounds::Rounds;
use crate::collective::op::{HostRank, JobRank, LocalRank};
use crate::wait::Signal;
use crate::wait::sync::Mutex;
use crate::{Error, Result};

/// A borrower looks for a failure each time that it has copied this much, so that however large
/// a call is, it ends soon after its group does. Less would keep a long copy from bypassing the cache.
const STINT_BYTES: usize = 128 << 20;

/// How long a failed call waits for another process to finish with its memory. One that is running
/// needs only the time of a copy.
const GRACE: Duration = Duration::from_millis(500);

/// What a rank that is leaving has stopped doing. Each follows its last such call.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Gone {
    Collectives = 1,
    Sends = 2,
    Receives = 4,
}

impl Gone {
    pub(crate) const ALL: u32 =
        Self::Collectives as u32 | Self::Sends as u32 | Self::Receives as u32;
}

/// One rank's view.
pub(crate) struct Team {
    /// That of the group.
    pub(crate) id: u64,
    pub(crate) rank: HostRank,
    pub(crate) host: Arc<Host>,
    pub(crate) block: Arc<Block>,
    pub(crate) locals: Arc<[LocalRank]>,
    /// When the grace of the processes that still use this one's memory runs out.
    pub(crate) recall: Mutex<Option<Instant>>,
    pub(super) staging_limit: usize,
    /// The round that this rank has last entered.
    pub(super) round: AtomicU64,
    failed: Once,
}

impl Team {
    /// Takes the place of the host's rank among `locals`, for whom `block` was made.
    pub(crate) fn enter(
        id: u64,
        host: &Arc<Host>,
        block: Block,
        locals: Arc<[LocalRank]>,
    ) -> Result<(Arc<Self>, Rounds)> {
        assert_eq!(block.layout.ranks, locals.len());
        let rank = locals.iter().position(|&rank| rank == host.rank);
        let rank = HostRank::new(rank.expect("it is a member"));
        if block.member(rank).taken.swap(1, Relaxed) != 0 {
            return Err(corrupt("a place that is taken"));
        }
        let team = Arc::new(Self {
            id,
            rank,
            host: host.clone(),
            block: Arc::new(block),
            recall: Mutex::default(),
            staging_limit: host.staging_limit(locals.len()),
            locals,
            round: 0.into(),
            failed: Once::new(),
        });
        Ok((team.clone(), Rounds::new(team)))
    }

    #[inline]
    pub(crate) fn size(&self) -> usize {
        self.locals.len()
    }

    #[inline]
    pub(crate) fn peers(&self) -> impl Iterator<Item = HostRank> + use<> {
        let own = self.rank.index();
        (0..self.size() - 1).map(move |other| HostRank::new(other + usize::from(other >= own)))
    }

    #[inline]
    pub(crate) fn words(&self) -> &MemberWords {
        self.block.member(self.rank)
    }

    #[inline]
    pub(crate) fn local(&self, rank: HostRank) -> LocalRank {
        self.locals[rank.index()]
    }

    pub(crate) fn name(&self, rank: HostRank) -> JobRank {
        self.host.job_ranks[self.local(rank).index()]
    }

    #[inline]
    pub(crate) fn round(&self) -> u64 {
        self.round.load(Relaxed)
    }

    /// The ranks that hold up the round which this one is in. They may be arriving.
    pub(crate) fn missing(&self) -> impl Iterator<Item = HostRank> {
        let is_over = self
            .block
            .layout
            .tree
            .is_some_and(|tree| tree.is_complete(self));
        self.peers().filter(move |&rank| {
            let is_climbing = || self.block.member(rank).own.climbing.load(Acquire) != 0;
            !is_over
                && (self.block.slot(rank, self.round()).round() != self.round() || is_climbing())
        })
    }

    /// The last slot that `rank` has posted. It may be changing, so this is for messages only.
    pub(crate) fn latest(&self, rank: HostRank) -> super::slot::Slot<'_> {
        let [even, odd] = [0, 1].map(|round| self.block.slot(rank, round));
        std::cmp::max_by_key(even, odd, |slot| slot.round())
    }

    // Wake-ups.

    /// Where a blocked collective parks. In a tree that changes from round to round.
    #[inline]
    pub(crate) fn signal(&self) -> &Signal {
        match self.block.layout.tree {
            Some(tree) if !tree.is_complete(self) => {
                &tree.leaf(self, self.rank).signals[self.round() as usize % 2]
            }
            _ => &self.words().signal,
        }
    }

    /// Every signal on which a collective of `rank` may be parked.
    pub(crate) fn signals_of(&self, rank: HostRank) -> impl Iterator<Item = &Signal> {
        let leaf = self
            .block
            .layout
            .tree
            .map(|tree| &tree.leaf(self, rank).signals);
        leaf.into_iter()
            .flatten()
            .chain([&self.block.member(rank).signal])
    }

    /// Counts a collective that no caller is blocked in, or its end.
    pub(crate) fn count_background(&self, change: i32) {
        if let Some(tree) = self.block.layout.tree {
            tree.leaf(self, self.rank)
                .background
                .fetch_add(change as u32, Relaxed);
        }
        self.words().background.add(change);
    }

    /// The same for a send or a receive.
    pub(crate) fn count_transfers(&self, change: i32) {
        self.words().own.transfers.fetch_add(change as u32, Relaxed);
        self.host.words().background.add(change);
    }

    #[inline]
    pub(crate) fn has_background(&self, rank: HostRank) -> bool {
        self.block.member(rank).background.has_calls()
    }

    /// Whether an exit of the process of `rank` would leave a call half done.
    pub(crate) fn has_unfinished_calls(&self, rank: HostRank) -> bool {
        let own = &self.block.member(rank).own;
        self.has_background(rank)
            || own.transfers.load(Relaxed) | own.transferring.load(Relaxed) != 0
    }

    /// Tells `rank` that something which its collective may be waiting for has changed.
    #[inline(always)]
    pub(crate) fn wake(&self, rank: HostRank, heavy: bool, pass: &mut Pass) {
        self.block.member(rank).signal.notify();
        self.wake_background(rank, heavy, pass);
    }

    #[inline(always)]
    pub(super) fn wake_background(&self, rank: HostRank, heavy: bool, pass: &mut Pass) {
        if self.block.member(rank).background.is_unattended() {
            (self.host).dispatch(
                Errand {
                    rank: self.local(rank),
                    group: Some(self.id),
                },
                heavy,
                pass,
            );
        }
    }

    /// Tells `rank` that the group has ended or has lost a member, whatever it waits for.
    #[cold]
    pub(crate) fn bring_news(&self, rank: HostRank, pass: &mut Pass) {
        self.host
            .words_of(self.local(rank))
            .news
            .fetch_add(1, Release);
        self.signals_of(rank).for_each(Signal::notify);
        self.wake_background(rank, false, pass);
        self.host.wake(self.local(rank), pass);
    }

    fn tell_all(&self, pass: &mut Pass) {
        HostRank::all(self.size()).for_each(|rank| self.bring_news(rank, pass));
    }

    // Failure and departure.

    #[inline]
    pub(super) fn has_failed(&self) -> bool {
        self.block.group().failure.rank().is_some()
    }

    /// The first cause, if the group has ended.
    #[inline]
    pub(crate) fn failure(&self) -> Option<Error> {
        (self.block.group().failure.rank()).map(|rank| self.failure_by(rank))
    }

    #[cold]
    fn failure_by(&self, rank: usize) -> Error {
        match rank < self.size() {
            true => self.block.cause(HostRank::new(rank), Ending::Failure),
            false => corrupt(format_args!("a failure by rank {rank}")),
        }
    }

    /// Ends the group on this host. Returns whether it had not ended.
    #[cold]
    pub(crate) fn fail(&self, cause: &Error, pass: &mut Pass) -> bool {
        let mut is_new_here = false;
        self.failed.call_once(|| {
            self.block.record(self.rank, Ending::Failure, cause);
            is_new_here = true;
        });
        let is_first = self.block.group().failure.set(self.rank.index());
        if is_first {
            self.tell_all(pass);
        } else if is_new_here {
            // Whoever ended it may have been stopped before it could say so.
            self.bring_news(self.rank, pass);
        }
        is_first
    }

    /// Says why this rank is leaving, before it [announces](Self::announce) that.
    pub(crate) fn record_departure(&self, cause: &Error) {
        self.block.record(self.rank, Ending::Departure, cause);
    }

    /// Adds to the [`Gone`] bits of `rank`.
    pub(crate) fn announce(&self, rank: HostRank, gone: u32, pass: &mut Pass) {
        if self.block.member(rank).gone.fetch_or(gone, SeqCst) & gone != gone {
            self.block.group().departures.store(1, SeqCst);
            self.tell_all(pass);
        }
    }

    #[inline]
    pub(crate) fn anyone_gone(&self) -> bool {
        self.block.group().departures.load(Acquire) != 0
    }

    /// All that `rank` did before it set these is visible.
    #[inline]
    pub(crate) fn gone(&self, rank: HostRank) -> u32 {
        self.block.member(rank).gone.load(Acquire)
    }

    // Loans.

    /// Runs `work`, which uses memory that other ranks have lent and must not block, unless the group
    /// has ended. After an error the caller must end the group.
    #[inline]
    pub(super) fn borrow(&self, pass: &mut Pass, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let touched = (self.words().own.borrower).touch(&self.block.group().failure, work);
        touched.unwrap_or_else(|rank| {
            self.tell_all(pass);
            Err(self.failure_by(rank))
        })
    }

    /// Has `copy` copy in stints inside [`Self::borrow`], and stops early if the group ends.
    #[inline]
    pub(super) fn in_stints(
        &self,
        into: Span,
        from: Span,
        copy: impl Fn(Span, Span),
    ) -> Result<()> {
        for start in (0..from.len).step_by(STINT_BYTES) {
            self.failure().map_or(Ok(()), Err)?;
            let stint = start..from.len.min(start + STINT_BYTES);
            copy(into.cut(stint.clone()), from.cut(stint));
        }
        Ok(())
    }

    /// Fills `into` with what `lender` has [offered](super::Held::offer) at `address`. After an error
    /// the caller must end the group.
    pub(crate) fn copy_offer(
        &self,
        lender: HostRank,
        address: u64,
        into: &mut [u8],
        pass: &mut Pass,
    ) -> Result<()> {
        let (lender, into) = (self.local(lender), Span::of_mut(into));
        let copy = |data: Span| {
            if data.len != into.len || data.start.addr().abs_diff(into.start.addr()) < data.len {
                return Err(corrupt("an offer that does not fit its receive"));
            }
            let unload = Unload::to_output_of(data.len);
            // SAFETY: a thread cannot take its offer back meanwhile, and the heap of a process stays mapped.
            // The two are apart, and `into` is borrowed mutably.
            self.in_stints(into, data, |into, from| unsafe { unload.copy(into, from) })
        };
        self.borrow(pass, || match &self.host.space {
            Space::Threads(threads) => (threads.offers[lender.index()].with(address, copy))
                .unwrap_or_else(|| Err(corrupt("an offer of no memory"))),
            #[cfg(target_os = "linux")]
            Space::Processes(_) => copy(self.host.resolve(lender, address, into.len)?),
        })
    }

    /// The ranks that are using others' memory, and whose processes have not ended.
    pub(crate) fn borrowers(&self) -> impl Iterator<Item = HostRank> {
        self.peers().filter(|&rank| {
            !self.block.member(rank).own.borrower.is_idle()
                && !self.host.has_ended(self.local(rank))
        })
    }

    /// Whether, the group having ended, no rank can use this one's memory any more. This rank is woken
    /// when that changes.
    pub(crate) fn loans_are_back(&self) -> bool {
        if self.borrowers().next().is_none() {
            return true;
        }
        #[cfg(target_os = "linux")]
        if let Some(processes) = self.host.processes() {
            let mut recall = self.recall.lock();
            if processes.heap.is_retired() {
                return true;
            } else if recall.is_none() {
                *recall = Some(Instant::now() + GRACE);
                processes.raise_alarm();
            }
        }
        false
    }
}

#[cfg(target_os = "linux")]
impl Drop for Team {
    fn drop(&mut self) {
        if let Some(processes) = self
            .host
            .processes()
            .filter(|_| !self.host.home.is_elsewhere())
        {
            processes.sweep();
        }
    }
}
