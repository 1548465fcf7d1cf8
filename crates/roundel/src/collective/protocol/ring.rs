//! The order of a bounded queue that any rank can push to and its owner pops.
//!
//! It is a ring of cells that each carry a turn number, after Dmitry Vyukov's bounded queue. The
//! turn of the cell for a position is twice the position's lap while the cell is free, and one
//! more once it is filled.

use crate::wait::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use crate::wait::sync::atomic::{AtomicU32, AtomicU64, fence};

#[derive(Default)]
#[repr(C, align(128))]
struct Position(AtomicU64);

#[derive(Default)]
#[repr(C)]
pub(in crate::collective) struct Ends {
    tail: Position,
    head: Position,
}

#[derive(Default)]
#[repr(transparent)]
pub(in crate::collective) struct Turn(AtomicU64);

pub(in crate::collective) trait Ring {
    const CELLS: u64;

    fn ends(&self) -> &Ends;

    /// The turn of the cell at `index`, which is below [`Self::CELLS`].
    fn turn(&self, index: usize) -> &Turn;

    /// Has `fill` write the cell at an index that is its alone, or returns false if none is free.
    #[inline]
    fn push_with(&self, fill: impl FnOnce(usize)) -> bool {
        let tail = &self.ends().tail.0;
        loop {
            let position = tail.load(Relaxed);
            let (index, turn, free) = place(self, position);
            if turn.load(Acquire) != free {
                if tail.load(Relaxed) == position {
                    return false;
                }
                continue;
            }
            let next = position.wrapping_add(1);
            if (tail.compare_exchange(position, next, Relaxed, Relaxed)).is_ok() {
                fill(index);
                turn.store(free + 1, Release);
                return true;
            }
        }
    }

    /// The index of the oldest cell if it is filled. It is the caller's until [`Self::pop`]. For one
    /// thread at a time.
    #[inline]
    fn oldest(&self) -> Option<usize> {
        let (index, turn, free) = place(self, self.ends().head.0.load(Relaxed));
        (turn.load(Acquire) == free + 1).then_some(index)
    }

    /// Frees the cell that [`Self::oldest`] gave.
    #[inline]
    fn pop(&self) {
        let head = &self.ends().head.0;
        let position = head.load(Relaxed);
        let (_, turn, free) = place(self, position);
        turn.store(free + 2, Release);
        head.store(position.wrapping_add(1), Relaxed);
    }

    /// Whether nothing is in it or on its way in. A cell still being filled hides later ones.
    fn is_drained(&self) -> bool {
        let Ends { head, tail } = self.ends();
        head.0.load(Relaxed) == tail.0.load(Relaxed)
    }

    /// The index of the cell that is `later` than the oldest, with its turn and the ring's ends.
    #[cfg(all(any(test, fuzzing), target_os = "linux"))]
    fn words(&self, later: u64) -> (usize, [&AtomicU64; 3]) {
        let Ends { head, tail } = self.ends();
        let (index, turn, _) = place(self, head.0.load(Relaxed).wrapping_add(later));
        (index, [turn, &head.0, &tail.0])
    }
}

/// The index of the cell for `position`, its turn, and what that is while the cell is free.
#[inline]
fn place<R: Ring + ?Sized>(ring: &R, position: u64) -> (usize, &AtomicU64, u64) {
    let index = (position % R::CELLS) as usize;
    (index, &ring.turn(index).0, position / R::CELLS * 2)
}

/// Set by a sender that found a ring full.
///
/// The sender sets it, fences, and tries again. The owner frees cells, fences, and reads it. So the
/// owner sees the flag, or the sender sees room.
#[derive(Default)]
#[repr(transparent)]
pub(in crate::collective) struct RoomWanted(AtomicU32);

impl RoomWanted {
    /// Returns whether `push` succeeded. If not, the owner will wake the senders when there is room.
    #[inline]
    pub(in crate::collective) fn push_or_ask(&self, push: impl Fn() -> bool) -> bool {
        push() || {
            self.0.store(1, Relaxed);
            fence(SeqCst);
            push()
        }
    }

    #[inline]
    pub(in crate::collective) fn is_set(&self) -> bool {
        self.0.load(Relaxed) != 0
    }

    /// For the owner, after it has freed cells. Returns whether it must wake the senders.
    #[inline]
    pub(in crate::collective) fn answer(&self) -> bool {
        fence(SeqCst);
        self.is_set() && self.0.swap(0, Relaxed) != 0
    }

    #[cfg(all(any(test, fuzzing), target_os = "linux"))]
    pub(in crate::collective) fn word(&self) -> &AtomicU32 {
        &self.0
    }
}
