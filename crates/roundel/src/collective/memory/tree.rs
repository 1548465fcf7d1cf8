//! Rounds among many ranks, in which each reads and wakes only a few.
//!
//! Ranks meet at the leaves. The last to reach a node sums up its children's headers, posts that in
//! the node's slot, and goes on to the parent. So nobody waits on the way up, and the one that comes
//! last of all posts the root, which is the only line that the others poll. It also folds a small
//! reduction for everyone, in rank order.
//!
//! The ranks of a leaf park on one signal. Each rank that sees the round end wakes one further leaf,
//! so the wake-ups spread as a tree. The last rank still tries every leaf, so none depends on that.

use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, Release};

use smallvec::SmallVec;

use super::block::LeafWords;
use super::host::Pass;
use super::slot::{SHORT, Summary, content};
use super::team::Team;
use crate::collective::op::HostRank;
use crate::tensor::Kernel;

/// Up to this many ranks, each reads the slot of every other, which takes one transfer and not three.
const MOST_FLAT: usize = 12;
const FAN_IN: usize = 16;
/// The longest input that the root folds.
pub(super) const FOLDED_BYTES: usize = 4 << 10;

/// Nodes are numbered level by level, from the leaves to the root.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tree {
    ranks: usize,
    fan_in: usize,
    root: usize,
}

impl Tree {
    pub(super) fn new(ranks: usize, fan_in: Option<usize>) -> Option<Self> {
        let fan_in = fan_in
            .or((ranks > MOST_FLAT).then_some(FAN_IN))?
            .clamp(2, FAN_IN);
        let (mut level, mut root) = (ranks.div_ceil(fan_in), 0);
        while level > 1 {
            (level, root) = (level.div_ceil(fan_in), root + level);
        }
        Some(Self {
            ranks,
            fan_in,
            root,
        })
    }

    pub(super) fn nodes(self) -> usize {
        self.root + 1
    }

    pub(super) fn leaves(self) -> usize {
        self.ranks.div_ceil(self.fan_in)
    }

    /// The children of the node at `index` in its level, when the level below has `below`.
    fn children(self, index: usize, below: usize) -> Range<usize> {
        index * self.fan_in..below.min((index + 1) * self.fan_in)
    }

    #[inline]
    pub(super) fn leaf(self, team: &Team, rank: HostRank) -> &LeafWords {
        &team.block.node(rank.index() / self.fan_in).0.leaf
    }

    #[inline]
    pub(super) fn root(self, team: &Team) -> super::slot::Slot<'_> {
        team.block.node(self.root).1
    }

    #[inline]
    pub(super) fn is_complete(self, team: &Team) -> bool {
        self.root(team).round() == team.round()
    }

    /// Posts this rank's slot, and goes up for as long as it is the last to come. Returns whether it
    /// has completed the round. `fold` is for a reduction whose input of so many bytes is in the slot.
    ///
    /// # Safety
    /// The rank must have entered a new round, after seeing the last complete.
    pub(super) unsafe fn arrive(
        self,
        team: &Team,
        own: Summary,
        fold: Option<(Kernel, usize)>,
    ) -> bool {
        let (block, round, climbing) = (&*team.block, team.round(), &team.words().own.climbing);
        climbing.store(1, Relaxed);
        block.slot(team.rank, round).post(round, own);
        // Where the nodes of the level below begin, unless that is the level of the ranks.
        let (mut lower, mut below, mut index) = (None, self.ranks, team.rank.index());
        let completed = loop {
            index /= self.fan_in;
            let first = lower.map_or(0, |lower| lower + below);
            let ((words, slot), children) =
                (block.node(first + index), self.children(index, below));
            if !words.meeting.is_last_of(children.len()) {
                break false;
            }
            let child = |child| match lower {
                None => block.slot(HostRank::new(child), round),
                Some(lower) => block.node(lower + child).1,
            };
            let mut summary = own;
            children.clone().for_each(|index| summary.add(child(index)));
            // The ranks below agree, and so all have the same `fold`.
            match fold.filter(|_| summary.content == content::DATA) {
                // SAFETY: every rank has posted, and none reads the root until that is posted too.
                Some((kernel, len)) if first + index == self.root => unsafe {
                    self.fold(team, kernel, len)
                },
                Some((_, len @ ..=SHORT)) if lower.is_none() => {
                    let packed = slot.payload(children.len() * len);
                    for (at, rank) in children.enumerate() {
                        // SAFETY: the rank has posted, and a leaf is read only by the root's fold, later.
                        unsafe {
                            packed
                                .cut(at * len..packed.len)
                                .copy_from(child(rank).to_read(len))
                        };
                    }
                }
                _ => {}
            }
            slot.post(round, summary);
            if first + index == self.root {
                break true;
            }
            (lower, below) = (Some(first), below.div_ceil(self.fan_in));
        };
        climbing.store(0, Release);
        completed
    }

    /// Folds the inputs into the root. Short ones are read from the leaves, where they lie together.
    ///
    /// # Safety
    /// Every rank must have posted an input of `len` bytes, and the root must be this thread's.
    unsafe fn fold(self, team: &Team, kernel: Kernel, len: usize) {
        let input = |rank: HostRank| match len <= SHORT && self.root != 0 {
            true => {
                let (leaf, at) = (rank.index() / self.fan_in, rank.index() % self.fan_in * len);
                let packed = team
                    .block
                    .node(leaf)
                    .1
                    .to_read(self.children(leaf, self.ranks).len() * len);
                packed.cut(at..at + len).start.cast_const()
            }
            false => team.block.slot(rank, team.round()).to_read(len).start,
        };
        let sources: SmallVec<[_; 256]> = HostRank::all(self.ranks).map(input).collect();
        let (into, count) = (
            self.root(team).payload(len).start,
            len / kernel.dtype().host_bytes(),
        );
        // SAFETY: each is `len` bytes long, and the rest is the caller's promise.
        unsafe { kernel.fold(&sources, &[into], count) };
    }

    /// For the rank that has completed the round.
    pub(super) fn wake_all(self, team: &Team, heavy: bool, pass: &mut Pass) {
        for leaf in 0..self.leaves() {
            let words = &team.block.node(leaf).0.leaf;
            #[cfg(test)]
            crate::collective::tests::note_read(std::ptr::from_ref(words).addr(), 1);
            words.signals[team.round() as usize % 2].notify();
            if words.background.load(Relaxed) != 0 {
                let peers = self
                    .children(leaf, self.ranks)
                    .map(HostRank::new)
                    .filter(|&rank| rank != team.rank);
                peers.for_each(|rank| team.wake_background(rank, heavy, pass));
            }
        }
    }

    /// For each other rank, once it has seen the round complete.
    pub(super) fn wake_next(self, team: &Team) {
        let leaf = team.rank.index() + 1;
        if leaf < self.leaves() {
            team.block.node(leaf).0.leaf.signals[team.round() as usize % 2].notify();
        }
    }
}
