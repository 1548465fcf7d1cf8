//! An event count: what a parked waiter sleeps on until some state, kept elsewhere, changes.
//!
//! The race is the lost wake-up: the waiter finds the state unchanged, the notifier changes it and
//! finds nobody asleep, and then the waiter sleeps. Each side therefore writes, fences, and only
//! then reads what the other writes. The waiter marks the word and reads the state; the notifier
//! writes the state and reads the word. At least one of them sees the other.

use std::time::Duration;

use super::futex::Futex;
use super::sync::atomic::Ordering::{Relaxed, SeqCst};
use super::sync::atomic::fence;

/// The word's lowest bit: someone may be asleep.
const MARKED: u32 = 1;
/// Waiters and notifiers may be in different processes.
const SHARED: u32 = 2;
/// The other bits count wake-ups.
const WAKE_UP: u32 = 4;

/// On Linux this is one `u32`, valid when zeroed.
#[derive(Debug, Default)]
#[repr(C)]
pub(crate) struct Signal(Futex);

/// The word as a waiter marked it. Sleeping on it returns at once if a notifier came since.
pub(crate) struct Ticket(u32);

impl Signal {
    /// Wakes every waiter. Call it after changing the state. Makes no system call unless one sleeps.
    #[inline]
    pub(crate) fn notify(&self) {
        fence(SeqCst);
        let word = self.0.word.load(Relaxed);
        if word & MARKED != 0 {
            self.wake(word);
        }
    }

    #[cold]
    fn wake(&self, word: u32) {
        let next = (word & !MARKED).wrapping_add(WAKE_UP);
        // Losing means that another notifier is waking the same sleepers.
        if (self.0.word.compare_exchange(word, next, Relaxed, Relaxed)).is_ok() {
            #[cfg(all(test, not(roundel_loom)))]
            super::WAKE_UPS.set(super::WAKE_UPS.get() + 1);
            self.0.wake_all(word & SHARED != 0);
        }
    }

    /// Makes it work between processes that map it. Call this before anyone waits.
    #[cfg(all(target_os = "linux", not(roundel_loom)))]
    pub(crate) fn share(&self) {
        self.0.word.fetch_or(SHARED, Relaxed);
    }

    /// Announces a sleeper, who must read the state once more before calling [`Self::sleep`].
    pub(crate) fn mark(&self) -> Ticket {
        let word = self.0.word.fetch_or(MARKED, Relaxed) | MARKED;
        fence(SeqCst);
        Ticket(word)
    }

    /// Sleeps until a notifier comes or `limit` passes. May return early for no reason.
    pub(crate) fn sleep(&self, ticket: Ticket, limit: Option<Duration>) {
        self.0.sleep(ticket.0, limit, ticket.0 & SHARED != 0);
    }
}
