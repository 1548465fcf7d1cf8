//! The steps in which the ranks of a team go forward together.
//!
//! In a round every rank posts its slot, and waits until all have. Once any rank has left a call, the
//! others wait for nothing more: as they look for progress before they look for failure, what happens
//! later cannot fail them.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use super::copy::Unload;
use super::helpers::LEAST_TILE;
use super::host::Pass;
use super::operands::Span;
use super::protocol::completes_round;
use super::slot::{Slot, Summary, content};
use super::team::Team;
use crate::collective::op::{Header, HostRank};
use crate::tensor::Kernel;

/// The right to post a rank's slots. Each rank of a team has one.
pub(crate) struct Rounds {
    pub(super) team: Arc<Team>,
    /// The ranks below this one are known to have posted the last round.
    arrived: usize,
    /// During a call that uses staging areas, that of each rank which this one reads.
    pub(super) areas: Vec<Span>,
    /// Whether the thread that is taking the step may use the rank's other cores.
    pub(super) may_spread: bool,
}

impl Rounds {
    pub(super) fn new(team: Arc<Team>) -> Self {
        Self {
            arrived: team.size(),
            team,
            areas: Vec::new(),
            may_spread: false,
        }
    }

    /// Calls `work` with ranges that make up `0..len`, on several cores if that pays.
    ///
    /// # Safety
    /// It must be sound for several threads to call `work` at once, with ranges that do not overlap.
    #[inline(always)]
    pub(super) unsafe fn spread(&self, len: usize, work: impl Fn(Range<usize>)) {
        match len >= 2 * LEAST_TILE && self.may_spread && self.team.host.cores > 1 {
            // SAFETY: the caller's promise is the same.
            true => unsafe {
                self.team
                    .host
                    .helpers
                    .spread(self.team.host.cores, len, &work)
            },
            false => work(0..len),
        }
    }

    /// [Spreads](Self::spread) a copy.
    ///
    /// # Safety
    /// As for [`Unload::copy`].
    #[inline(always)]
    pub(super) unsafe fn copy(&self, into: Span, from: Span, unload: Unload) {
        // SAFETY: each thread has its own part of both, and the caller's promise is the same.
        unsafe {
            self.spread(from.len, |part| {
                unload.copy(into.cut(part.clone()), from.cut(part))
            })
        }
    }

    /// [Spreads](Self::spread) a fold of `len` bytes.
    ///
    /// # Safety
    /// As for [`Kernel::fold`].
    #[inline(always)]
    pub(super) unsafe fn fold(
        &self,
        kernel: &Kernel,
        sources: &[*const u8],
        outputs: &[*mut u8],
        len: usize,
    ) {
        let width = kernel.dtype().host_bytes().trailing_zeros();
        let fold_part = |part: Range<usize>| {
            let sources: SmallVec<[_; 16]> = sources
                .iter()
                .map(|it| it.wrapping_add(part.start))
                .collect();
            let outputs: SmallVec<[_; 16]> = outputs
                .iter()
                .map(|it| it.wrapping_add(part.start))
                .collect();
            // SAFETY: a part is whole elements, of which each depends on no other.
            unsafe { kernel.fold(&sources, &outputs, part.len() >> width) }
        };
        // SAFETY: each thread has its own part of all, and the caller's promise is the same.
        unsafe {
            match len < 2 * LEAST_TILE {
                true => kernel.fold(sources, outputs, len >> width),
                false => self.spread(len, fold_part),
            }
        }
    }

    /// Whether every rank is known to have posted the last round.
    #[inline]
    fn is_settled(&self) -> bool {
        self.arrived == self.team.size()
    }

    /// What `rank` has posted in the last round. It stays as it is until this rank posts again.
    #[inline]
    pub(super) fn slot(&self, rank: usize) -> Slot<'_> {
        self.team.block.slot(HostRank::new(rank), self.team.round())
    }

    /// This rank's slot for the next round. No other rank uses it until it is posted.
    #[inline]
    pub(super) fn next_slot(&self) -> Slot<'_> {
        assert!(self.is_settled());
        self.team.block.slot(self.team.rank, self.team.round() + 1)
    }

    /// Enters the next round, whose payload has been written. What the others can do once it is complete
    /// may be `heavy`. In a tree, the root can `fold` that many bytes.
    #[inline(always)]
    pub(super) fn post(
        &mut self,
        own: Summary,
        fold: impl FnOnce() -> Option<(Kernel, usize)>,
        heavy: bool,
        pass: &mut Pass,
    ) {
        let (team, slot) = (&*self.team, self.next_slot());
        let round = team.round() + 1;
        team.round.store(round, Relaxed);
        if team.block.layout.tree.is_some() {
            return self.post_in_tree(own, fold(), heavy, pass);
        }
        slot.post(round, own);
        let is_last = completes_round(|| self.first_missing(0) == team.size());
        if is_last {
            for peer in team.peers() {
                team.wake(peer, heavy, pass);
            }
        }
        self.arrived = if is_last { team.size() } else { 0 };
    }

    #[inline(never)]
    fn post_in_tree(
        &mut self,
        own: Summary,
        fold: Option<(Kernel, usize)>,
        heavy: bool,
        pass: &mut Pass,
    ) {
        let team = &*self.team;
        let tree = team.block.layout.tree.expect("it has one");
        // SAFETY: `post` has entered a new round, and has checked that the last was complete.
        match unsafe { tree.arrive(team, own, fold) } {
            true => tree.wake_all(team, heavy, pass),
            false => self.arrived = 0,
        }
        // Another thread of this rank may have to move to the leaf's signal.
        team.words().signal.notify();
    }

    #[inline(always)]
    fn first_missing(&self, from: usize) -> usize {
        let (team, round) = (&*self.team, self.team.round());
        let missing = |&rank: &usize| rank != team.rank.index() && self.slot(rank).round() != round;
        (from..team.size()).find(missing).unwrap_or(team.size())
    }

    /// Whether every rank has posted the last round.
    #[inline(always)]
    pub(crate) fn is_complete(&mut self) -> bool {
        if !self.is_settled() {
            match &self.team.block.layout.tree {
                None => self.arrived = self.first_missing(self.arrived),
                Some(tree) if tree.is_complete(&self.team) => {
                    tree.wake_next(&self.team);
                    self.arrived = self.team.size();
                }
                Some(_) => {}
            }
        }
        self.is_settled()
    }

    /// Sums up a complete round, in which this rank posted `own`. Every rank finds the same.
    #[inline(always)]
    pub(super) fn summary(&self, mut own: Summary) -> Summary {
        match &self.team.block.layout.tree {
            None => self
                .team
                .peers()
                .for_each(|peer| own.add(self.slot(peer.index()))),
            Some(tree) => own.add(tree.root(&self.team)),
        }
        own
    }

    /// Enters the next round with a note. A call that any other rank is making then ends in discord.
    pub(crate) fn post_note(&mut self, header: Header, note: &[u8], pass: &mut Pass) {
        let slot = self.next_slot();
        slot.words(1)[0].store(note.len() as u64, Relaxed);
        // SAFETY: nobody reads the next slot until it is posted.
        unsafe { slot.note(note.len()).copy_from(Span::of(note)) };
        self.post(
            Summary {
                header,
                content: content::NOTE,
            },
            || None,
            false,
            pass,
        );
    }

    /// What `rank` posted in the last round, which must be complete: its header, and any note.
    pub(crate) fn posted(&self, rank: HostRank) -> (Header, Option<&[u8]>) {
        assert!(self.is_settled());
        let slot = self.slot(rank.index());
        let len = || slot.words(1)[0].load(Relaxed) as usize;
        // SAFETY: nobody writes a note in a complete round, which lasts until this rank posts again.
        let note = (slot.content() == content::NOTE).then(|| unsafe { slot.note(len()).bytes() });
        (slot.header(), note)
    }
}
