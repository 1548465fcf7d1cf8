//! What all the ranks of a job share on one host, whatever groups they are in.
//!
//! That is a [`RankWords`] and an inbox for each, and a way to make blocks and to reach each other's
//! memory, which differs between [`threads`](super::threads) and [`processes`](super::processes).

use std::sync::Arc;
use std::sync::atomic::Ordering::Release;
use std::sync::atomic::{AtomicBool, AtomicU32};

use super::block::{Block, Layout, SLOT_BYTES};
use super::helpers::{Helpers, MOST_CORES};
use super::inbox::Cells;
use super::operands::Span;
#[cfg(target_os = "linux")]
use super::processes::Processes;
use super::protocol::{Background, RoomWanted};
use super::threads::Threads;
use crate::Result;
use crate::collective::op::{JobRank, LocalRank};
use crate::wait::Signal;
use crate::wait::fork::Home;

/// Moving this many bytes takes about as long as waking a parked thread. Less is done by whichever
/// thread is at hand. More is left to each rank's own thread, so that the shares run side by side.
const HEAVY_BYTES: usize = 2 << 20;

/// Staging saves a round and costs a copy. With a core for each rank a round is worth this many
/// bytes. When ranks share cores it costs a context switch for each, and is worth far more.
const STAGED_WITH_OWN_CORES: usize = 512;
const STAGED_IN_ALL_WITH_SHARED_CORES: usize = 64 << 10;

/// Choices that change no result. Tests set them, alike on every rank, to reach every path.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Settings {
    /// The most bytes of input that are staged even if they could be used in place.
    pub(crate) staging_limit: Option<usize>,
    /// Gives every group a tree, whose nodes have this many children.
    pub(crate) fan_in: Option<usize>,
    /// How many cores each rank is to use, whatever it has.
    pub(crate) cores: Option<usize>,
}

impl Settings {
    pub(super) fn cores_of(self, own: usize) -> usize {
        self.cores.unwrap_or(own).clamp(1, MOST_CORES)
    }
}

/// Work that has become possible on a rank where no caller is driving it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Errand {
    pub(crate) rank: LocalRank,
    /// The group whose collectives can go on, or none for the rank's messages.
    pub(crate) group: Option<u64>,
}

/// One thread's pass over a rank's work: how much it is willing to do, and what came of it.
pub(crate) struct Pass {
    /// It has other things to do, and leaves heavy steps to the progress thread.
    pub(crate) light: bool,
    /// It is waiting for the call, so the rank's other cores may well be idle.
    pub(super) is_waiter: bool,
    pub(crate) errands: smallvec::SmallVec<[Errand; 1]>,
    /// A heavy step was left undone.
    pub(crate) deferred: bool,
    /// A chunk of a long transfer moved, so the next is about to.
    pub(crate) streamed: bool,
}

impl Pass {
    #[inline]
    pub(crate) fn new(light: bool) -> Self {
        Self {
            light,
            is_waiter: false,
            errands: smallvec::SmallVec::new(),
            deferred: false,
            streamed: false,
        }
    }

    /// That of a thread which has nothing else to do until the call ends.
    #[inline]
    pub(crate) fn of_waiter() -> Self {
        Self {
            is_waiter: true,
            ..Self::new(false)
        }
    }

    #[inline]
    pub(super) fn is_heavy(bytes: usize) -> bool {
        bytes > HEAVY_BYTES
    }

    /// Whether a step that moves `bytes` must be left to another thread, which will then be woken.
    #[inline]
    pub(crate) fn defers(&mut self, bytes: usize) -> bool {
        let defers = self.light && Self::is_heavy(bytes);
        self.deferred |= defers;
        defers
    }

    #[inline(never)]
    pub(crate) fn help(&mut self, errand: Errand) {
        if self.errands.last() != Some(&errand) {
            self.errands.push(errand);
        }
    }
}

#[repr(C, align(128))]
pub(crate) struct RankWords {
    /// Where the rank's blocking sends and receives park.
    pub(crate) signal: Signal,
    /// Where its progress thread parks, until `rung` is set.
    pub(crate) bell: Signal,
    pub(crate) rung: AtomicU32,
    /// Its sends and receives.
    pub(crate) background: Background,
    pub(crate) inbox_wanted: RoomWanted,
    /// Set while it holds too many unmatched messages to take more.
    pub(crate) crowded: AtomicU32,
    /// Changes when one of its groups has ended, or has lost a member.
    pub(crate) news: AtomicU32,
    /// Set once it has left every group.
    pub(crate) left: AtomicU32,
}

pub(super) enum Space {
    Threads(Arc<Threads>),
    #[cfg(target_os = "linux")]
    Processes(Processes),
}

/// One rank's view.
pub(crate) struct Host {
    pub(crate) rank: LocalRank,
    pub(crate) job_ranks: Arc<[JobRank]>,
    /// Whether the ranks outnumber the cores that they have between them.
    pub(crate) shares_cores: bool,
    /// How many each rank uses for a large call. It is the same for all, and at least one.
    pub(super) cores: usize,
    pub(super) helpers: Helpers,
    pub(crate) home: Home,
    /// The most that one cell of an inbox carries.
    pub(crate) cell_bytes: usize,
    pub(super) settings: Settings,
    pub(super) space: Space,
    /// Whether its inbox has a reader.
    pub(super) is_read: AtomicBool,
    memory: Span,
}

impl Host {
    /// The size of each rank's part.
    #[inline]
    pub(super) const fn rank_bytes(cell_bytes: usize) -> usize {
        size_of::<RankWords>() + Cells::bytes(cell_bytes)
    }

    /// Each rank has so many `cores` to itself, which may be none.
    ///
    /// # Safety
    /// `memory` must be aligned and initialised, live as long as `space`, and be used only by hosts
    /// with the same `cell_bytes`, of which no other is `rank`.
    pub(super) unsafe fn new(
        (memory, cell_bytes): (Span, usize),
        space: Space,
        rank: LocalRank,
        job_ranks: Arc<[JobRank]>,
        cores: usize,
        settings: Settings,
    ) -> Arc<Self> {
        assert!(memory.len >= job_ranks.len() * Self::rank_bytes(cell_bytes));
        let home = Home::here();
        Arc::new(Self {
            rank,
            job_ranks,
            shares_cores: cores == 0,
            cores: settings.cores_of(cores),
            helpers: Helpers::default(),
            home,
            cell_bytes,
            settings,
            space,
            is_read: false.into(),
            memory,
        })
    }

    #[inline]
    pub(crate) fn size(&self) -> usize {
        self.job_ranks.len()
    }

    #[inline]
    fn part(&self, rank: LocalRank) -> Span {
        let len = Self::rank_bytes(self.cell_bytes);
        self.memory
            .cut(rank.index() * len..(rank.index() + 1) * len)
    }

    #[inline]
    pub(crate) fn words_of(&self, rank: LocalRank) -> &RankWords {
        // SAFETY: each part is aligned and starts with these atomics, for which any bits are valid.
        unsafe { &*self.part(rank).start.cast() }
    }

    #[inline]
    pub(crate) fn words(&self) -> &RankWords {
        self.words_of(self.rank)
    }

    #[inline]
    pub(crate) fn cells(&self, rank: LocalRank) -> Cells<'_> {
        let part = self.part(rank);
        // SAFETY: this part is aligned, and is used as nothing but an inbox.
        unsafe { Cells::new(part.cut(size_of::<RankWords>()..part.len), self.cell_bytes) }
    }

    /// Whether one thread can do the work of another rank.
    #[inline]
    pub(crate) fn is_threads(&self) -> bool {
        matches!(self.space, Space::Threads(_))
    }

    #[cfg(target_os = "linux")]
    #[inline]
    pub(crate) fn processes(&self) -> Option<&Processes> {
        match &self.space {
            Space::Processes(processes) => Some(processes),
            Space::Threads(_) => None,
        }
    }

    /// The most that a round stages in an area. Threads have none.
    pub(super) fn staging_bytes(&self) -> Option<usize> {
        match &self.space {
            Space::Threads(_) => None,
            #[cfg(target_os = "linux")]
            Space::Processes(processes) => Some(processes.staging_bytes),
        }
    }

    /// Wakes the progress thread of `rank`.
    pub(crate) fn ring(&self, rank: LocalRank) {
        let words = self.words_of(rank);
        words.rung.store(1, Release);
        words.bell.notify();
    }

    /// Has every progress thread of this process look for work.
    pub(crate) fn ring_neighbours(&self) {
        match self.is_threads() {
            true => (0..self.size()).for_each(|rank| self.ring(LocalRank::new(rank))),
            false => self.ring(self.rank),
        }
    }

    /// Sees that an errand is done: by this thread after its pass, unless the work is `heavy`.
    pub(super) fn dispatch(&self, errand: Errand, heavy: bool, pass: &mut Pass) {
        if heavy {
            self.ring(errand.rank);
        } else {
            pass.help(errand);
        }
    }

    /// Tells `rank` that something which its sends or receives may be waiting for has changed.
    #[inline]
    pub(crate) fn wake(&self, rank: LocalRank, pass: &mut Pass) {
        let words = self.words_of(rank);
        words.signal.notify();
        if words.background.is_unattended() {
            self.dispatch(Errand { rank, group: None }, false, pass);
        }
    }

    /// Leaves the errands of a pass to each rank's own thread.
    pub(crate) fn delegate(&self, pass: &mut Pass) {
        pass.errands
            .drain(..)
            .for_each(|errand| self.ring(errand.rank));
    }

    /// Runs `work` for a thread that must not run the user's code.
    pub(crate) fn delegating<T>(&self, work: impl FnOnce(&mut Pass) -> T) -> T {
        let mut pass = Pass::new(false);
        let value = work(&mut pass);
        self.delegate(&mut pass);
        value
    }

    pub(super) fn staging_limit(&self, ranks: usize) -> usize {
        let most = if self.is_threads() {
            SLOT_BYTES
        } else {
            usize::MAX
        };
        self.settings
            .staging_limit
            .unwrap_or(match self.shares_cores {
                true => {
                    (STAGED_IN_ALL_WITH_SHARED_CORES / ranks).clamp(STAGED_WITH_OWN_CORES, most)
                }
                false => STAGED_WITH_OWN_CORES,
            })
    }

    /// A new block for so many `ranks`, and the address by which the others open it.
    pub(crate) fn create_block(&self, ranks: usize) -> Result<(Block, u64)> {
        let layout = Layout::new(ranks, self.settings.fan_in);
        match &self.space {
            Space::Threads(threads) => threads.create_block(layout),
            #[cfg(target_os = "linux")]
            Space::Processes(processes) => processes.create_block(layout),
        }
    }

    #[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
    pub(crate) fn open_block(
        &self,
        creator: LocalRank,
        address: u64,
        ranks: usize,
    ) -> Result<Block> {
        match &self.space {
            Space::Threads(threads) => threads.open_block(address, ranks),
            #[cfg(target_os = "linux")]
            Space::Processes(processes) => {
                processes.open_block(creator, address, Layout::new(ranks, self.settings.fan_in))
            }
        }
    }

    /// An address by which the other ranks can reach `memory`, if there is one.
    #[inline]
    pub(super) fn expose(&self, memory: Span) -> Option<u64> {
        match &self.space {
            _ if memory.len == 0 => Some(0),
            Space::Threads(_) => Some(memory.start.expose_provenance() as u64),
            #[cfg(target_os = "linux")]
            Space::Processes(processes) => processes.heap.address_of(memory),
        }
    }

    /// The `len` bytes, at least one, at an address that `rank` exposed. Between threads they are
    /// valid for as long as it lends them, and between processes for as long as this lives.
    #[inline]
    #[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
    pub(super) fn resolve(&self, rank: LocalRank, address: u64, len: usize) -> Result<Span> {
        match &self.space {
            Space::Threads(_) => Ok(Span {
                start: std::ptr::with_exposed_provenance_mut(address as usize),
                len,
            }),
            #[cfg(target_os = "linux")]
            Space::Processes(processes) => processes.heap.resolve(rank.index(), address, len),
        }
    }

    /// Whether the process of `rank` is known to have ended.
    #[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
    pub(crate) fn has_ended(&self, rank: LocalRank) -> bool {
        match &self.space {
            Space::Threads(_) => false,
            #[cfg(target_os = "linux")]
            Space::Processes(processes) => processes.has_ended(rank),
        }
    }

    /// Whether its process has ended other than by exiting.
    pub(crate) fn has_died(&self, rank: LocalRank) -> bool {
        match &self.space {
            Space::Threads(_) => false,
            #[cfg(target_os = "linux")]
            Space::Processes(processes) => processes.has_ended(rank) && !processes.has_exited(rank),
        }
    }
}
