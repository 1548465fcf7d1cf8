//! The order of a bounded queue that any rank can push to, and one reads.
//!
//! A sender claims any free cell, takes a ticket, fills the cell and stamps it with the ticket. The
//! reader takes the full cell with the lowest. So a sender that is stopped, or dies, with a cell half
//! filled holds up nobody else, and the cells of one sender still keep their order.

use crate::wait::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use crate::wait::sync::atomic::{AtomicU32, AtomicU64, fence};

const FREE: u64 = 0;
const CLAIMED: u64 = 1;
/// Any state from this up is that of a full cell, and is this much more than its ticket.
const FULL: u64 = 2;

#[derive(Default)]
#[repr(C, align(128))]
pub(crate) struct Tickets(AtomicU64);

#[derive(Default)]
#[repr(transparent)]
pub(crate) struct CellState(AtomicU64);

/// What the reader has taken: how many cells, and one more than the highest ticket.
#[derive(Default)]
pub(crate) struct Cursor {
    taken: u64,
    next: u64,
}

pub(crate) trait Queue {
    const CELLS: usize;

    fn tickets(&self) -> &Tickets;

    /// That of the cell at `index`, which is below [`Self::CELLS`].
    fn state(&self, index: usize) -> &CellState;

    /// Has `fill` write the cell at an index that is its alone, or returns false if none is free.
    #[inline]
    fn push_with(&self, fill: impl FnOnce(usize)) -> bool {
        let first = self.tickets().0.load(Relaxed) as usize % Self::CELLS;
        let claim = |&index: &usize| {
            let state = &self.state(index).0;
            // The first is nearly always free, and a look before the claim would cost a transfer.
            (index == first || state.load(Relaxed) == FREE)
                && state
                    .compare_exchange(FREE, CLAIMED, Acquire, Relaxed)
                    .is_ok()
        };
        let Some(index) = (first..first + Self::CELLS)
            .map(|index| index % Self::CELLS)
            .find(claim)
        else {
            return false;
        };
        let ticket = self.tickets().0.fetch_add(1, Relaxed);
        fill(index);
        self.state(index)
            .0
            .store(ticket.wrapping_add(FULL), Release);
        true
    }

    /// The index of the oldest full cell, which is the reader's until [`Self::free`].
    #[inline]
    fn oldest(&self, cursor: &Cursor) -> Option<usize> {
        let expected = cursor.next as usize % Self::CELLS;
        let is_expected = self.state(expected).0.load(Acquire) == cursor.next.wrapping_add(FULL);
        match is_expected && cursor.taken == cursor.next {
            true => Some(expected),
            false => self.search(),
        }
    }

    /// An earlier cell of the same sender may have been filled behind the search, but is seen by the next.
    #[inline(never)]
    fn search(&self) -> Option<usize> {
        let mut lowest = (u64::MAX - 1, None);
        loop {
            let before = lowest.1;
            for index in 0..Self::CELLS {
                // The states of cells that are not full wrap round to the top.
                let ticket = self.state(index).0.load(Acquire).wrapping_sub(FULL);
                if ticket < lowest.0 {
                    lowest = (ticket, Some(index));
                }
            }
            if lowest.1 == before {
                return before;
            }
        }
    }

    #[inline]
    fn free(&self, index: usize, cursor: &mut Cursor) {
        let state = &self.state(index).0;
        cursor.taken += 1;
        cursor.next = cursor.next.max(state.load(Relaxed).wrapping_sub(FULL - 1));
        state.store(FREE, Release);
    }
}

#[cfg(all(any(test, fuzzing), target_os = "linux"))]
impl Tickets {
    pub(crate) fn word(&self) -> &AtomicU64 {
        &self.0
    }
}

#[cfg(all(any(test, fuzzing), target_os = "linux"))]
impl CellState {
    pub(crate) fn word(&self) -> &AtomicU64 {
        &self.0
    }
}

/// Set by a sender that found a queue full.
///
/// The sender sets it, fences, and tries again. The owner frees cells, fences, and reads it. So the
/// owner sees the flag, or the sender sees room.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct RoomWanted(AtomicU32);

impl RoomWanted {
    /// Returns whether `push` succeeded. If not, the owner will wake the senders when there is room.
    #[inline]
    pub(crate) fn push_or_ask(&self, push: impl Fn() -> bool) -> bool {
        push() || {
            self.0.store(1, Relaxed);
            fence(SeqCst);
            push()
        }
    }

    #[inline]
    pub(crate) fn is_set(&self) -> bool {
        self.0.load(Relaxed) != 0
    }

    /// For the owner, after it has freed cells. Returns whether it must wake the senders.
    #[inline]
    pub(crate) fn answer(&self) -> bool {
        fence(SeqCst);
        self.is_set() && self.0.swap(0, Relaxed) != 0
    }

    #[cfg(all(any(test, fuzzing), target_os = "linux"))]
    pub(crate) fn word(&self) -> &AtomicU32 {
        &self.0
    }
}
