//! The layout of the memory that a group has on one host.
//!
//! It holds no pointers, starts as all zeros, and every bit pattern of it is safe to read. After one
//! [`GroupWords`] come the nodes of the tree, if there is one, and then a part for each rank: its
//! [`MemberWords`], its two slots, and its two causes.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use super::operands::Span;
use super::protocol::{Background, Borrower, Failure, Meeting};
use super::slot::{ALIGN, Slot};
use super::threads::Private;
use super::tree::{self, Tree};
use crate::collective::op::{HostRank, note};
use crate::wait::Signal;
use crate::{Error, ErrorKind};

/// The room in a slot. A call that needs more uses a staging area, or the ranks' own memory.
pub(super) const SLOT_BYTES: usize = 16 << 10;

/// Words that every rank polls, and that change only when something ends.
#[repr(C, align(128))]
pub(crate) struct GroupWords {
    /// Between processes, one more than the number that have yet to close the block.
    pub(super) open: AtomicU64,
    pub(crate) failure: Failure,
    /// Not zero once any rank's `gone` is.
    pub(crate) departures: AtomicU32,
}

/// Words of one rank that others read all the time, and that seldom change.
#[repr(C, align(128))]
pub(crate) struct MemberWords {
    /// Where its blocking collectives park, unless they are waiting in the tree.
    pub(crate) signal: Signal,
    /// Its collectives.
    pub(crate) background: Background,
    /// A bit for each kind of call that it will never make again.
    pub(crate) gone: AtomicU32,
    /// Set by the one that takes this place.
    pub(super) taken: AtomicU32,
    pub(crate) own: OwnWords,
}

/// Words that one rank changes all the time, and others seldom read.
#[repr(C, align(128))]
pub(crate) struct OwnWords {
    pub(crate) borrower: Borrower,
    /// Set from its arrival in a round until it has done its part in the tree.
    pub(super) climbing: AtomicU32,
    /// Set while it has a send or a receive under way, which an exit would leave half done.
    pub(crate) transferring: AtomicU32,
    /// Its unfinished sends and receives that no caller is driving.
    pub(crate) transfers: AtomicU32,
    /// While it may use the others' staging areas, the round in which that began. Otherwise zero.
    pub(super) staging_since: AtomicU64,
    /// The blocking send or receive that it is in, for messages.
    pub(crate) blocked_in: AtomicU64,
    /// In a group that spans hosts, how many collectives it has entered.
    pub(crate) entered: AtomicU64,
    /// One more than the rank on another host that its collective is waiting for, or zero.
    pub(crate) awaits: AtomicU64,
}

#[repr(C, align(128))]
pub(super) struct NodeWords {
    pub(super) meeting: Meeting,
    pub(super) leaf: LeafWords,
}

#[repr(C, align(128))]
pub(super) struct LeafWords {
    /// Where its ranks park, in even rounds and in odd ones.
    pub(super) signals: [Signal; 2],
    /// The sum of its ranks' own counts.
    pub(super) background: AtomicU32,
}

/// The two things for which a rank leaves a cause, each at most once.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Ending {
    /// It ended the whole group.
    Failure,
    /// It makes no more calls.
    Departure,
}

/// An error with its ranks, or nothing.
#[repr(C, align(128))]
struct Cause {
    len: AtomicU32,
    bytes: [AtomicU8; note::MAX_BYTES_WITH_RANKS],
}

const NODE_BYTES: usize = size_of::<NodeWords>() + Slot::bytes(tree::FOLDED_BYTES);

/// The sizes from which every rank computes the same offsets.
#[derive(Clone, Copy, Debug)]
pub(super) struct Layout {
    pub(super) ranks: usize,
    pub(super) tree: Option<Tree>,
    /// The longest payload of a slot.
    pub(super) capacity: usize,
    slot_bytes: usize,
    members_at: usize,
    member_bytes: usize,
}

impl Layout {
    pub(super) fn new(ranks: usize, fan_in: Option<usize>) -> Self {
        let tree = Tree::new(ranks, fan_in);
        // There is room for two words, or one of the widest elements, for each rank.
        let capacity = SLOT_BYTES.max(ranks * 16);
        let slot_bytes = Slot::bytes(capacity);
        Self {
            ranks,
            tree,
            capacity,
            slot_bytes,
            members_at: size_of::<GroupWords>() + tree.map_or(0, Tree::nodes) * NODE_BYTES,
            member_bytes: size_of::<MemberWords>() + 2 * (slot_bytes + size_of::<Cause>()),
        }
    }

    pub(super) fn bytes(self) -> usize {
        self.members_at + self.ranks * self.member_bytes
    }
}

/// What keeps a block's memory alive.
pub(super) enum Backing {
    Threads(Arc<Private>),
    #[cfg(target_os = "linux")]
    Processes(super::processes::SharedBlock),
}

/// One rank's view of a group's memory.
pub(crate) struct Block {
    memory: Span,
    pub(super) layout: Layout,
    backing: Backing,
}

impl Block {
    /// # Safety
    /// `memory` must be aligned to [`ALIGN`], be initialised, live as long as `backing`, and be used
    /// only through blocks of this layout.
    pub(super) unsafe fn new(memory: Span, layout: Layout, backing: Backing) -> Self {
        assert!(memory.len >= layout.bytes() && memory.start.addr().is_multiple_of(ALIGN));
        Self {
            memory,
            layout,
            backing,
        }
    }

    #[inline]
    pub(crate) fn group(&self) -> &GroupWords {
        // SAFETY: the block starts with these atomics, for which any bits are valid.
        unsafe { &*self.memory.start.cast() }
    }

    /// The `len` bytes at `offset` in the part of `rank`.
    #[inline]
    fn part(&self, rank: HostRank, offset: usize, len: usize) -> Span {
        assert!(rank.index() < self.layout.ranks);
        let offset = self.layout.members_at + rank.index() * self.layout.member_bytes + offset;
        Span {
            start: self.memory.start.wrapping_add(offset),
            len,
        }
    }

    #[inline]
    pub(crate) fn member(&self, rank: HostRank) -> &MemberWords {
        // SAFETY: each part is aligned and starts with these atomics, for which any bits are valid.
        unsafe { &*self.part(rank, 0, size_of::<MemberWords>()).start.cast() }
    }

    /// The slot that `rank` uses in `round`.
    #[inline]
    pub(crate) fn slot(&self, rank: HostRank, round: u64) -> Slot<'_> {
        let len = self.layout.slot_bytes;
        let offset = size_of::<MemberWords>() + (round % 2) as usize * len;
        // SAFETY: this part of the block is aligned, and is used as nothing but a slot.
        unsafe { Slot::new(self.part(rank, offset, len)) }
    }

    #[inline]
    pub(super) fn node(&self, index: usize) -> (&NodeWords, Slot<'_>) {
        let nodes = self
            .memory
            .cut(size_of::<GroupWords>()..self.layout.members_at);
        let node = nodes.cut(index * NODE_BYTES..(index + 1) * NODE_BYTES);
        // SAFETY: a node is aligned, and is these atomics, for which any bits are valid, and a slot.
        unsafe {
            (
                &*node.start.cast(),
                Slot::new(node.cut(size_of::<NodeWords>()..NODE_BYTES)),
            )
        }
    }

    #[cfg(target_os = "linux")]
    fn cause_of(&self, rank: HostRank, ending: Ending) -> &Cause {
        let offset = self.layout.member_bytes - (2 - ending as usize) * size_of::<Cause>();
        // SAFETY: each part ends with two of these, and any bits are valid atomics.
        unsafe { &*self.part(rank, offset, size_of::<Cause>()).start.cast() }
    }

    /// Stores a cause of `rank`, which publishes it afterwards through another word.
    pub(super) fn record(&self, rank: HostRank, ending: Ending, error: &Error) {
        match &self.backing {
            Backing::Threads(block) => {
                _ = block.causes[rank.index()][ending as usize].set(error.clone())
            }
            #[cfg(target_os = "linux")]
            Backing::Processes(_) => {
                let (cause, note) = (self.cause_of(rank, ending), note::encode_with_ranks(error));
                for (place, &byte) in cause.bytes.iter().zip(&note) {
                    place.store(byte, Relaxed);
                }
                cause.len.store(note.len() as u32, Relaxed);
            }
        }
    }

    /// A rank that exits without leaving records nothing: the others announce its departure.
    pub(crate) fn cause(&self, rank: HostRank, ending: Ending) -> Error {
        let recorded = match &self.backing {
            Backing::Threads(block) => block.causes[rank.index()][ending as usize].get().cloned(),
            #[cfg(target_os = "linux")]
            Backing::Processes(_) => {
                let cause = self.cause_of(rank, ending);
                let bytes = cause.bytes.iter().take(cause.len.load(Relaxed) as usize);
                let note: Vec<_> = bytes.map(|byte| byte.load(Relaxed)).collect();
                (!note.is_empty()).then(|| note::decode_with_ranks(&note))
            }
        };
        recorded.unwrap_or_else(|| Error::new(ErrorKind::Abandoned, "its process exited"))
    }

    /// Makes a new block's signals work between processes.
    #[cfg(target_os = "linux")]
    pub(super) fn share(&self) {
        HostRank::all(self.layout.ranks).for_each(|rank| self.member(rank).signal.share());
        for leaf in 0..self.layout.tree.map_or(0, Tree::leaves) {
            self.node(leaf)
                .0
                .leaf
                .signals
                .iter()
                .for_each(Signal::share);
        }
    }
}

#[cfg(target_os = "linux")]
impl Drop for Block {
    fn drop(&mut self) {
        if let Backing::Processes(block) = &self.backing {
            block.close(|| {
                self.group()
                    .open
                    .fetch_sub(1, std::sync::atomic::Ordering::AcqRel)
                    == 2
            });
        }
    }
}
