//! How long a thread that has a core to itself spins before it parks.
//!
//! Being woken costs tens of microseconds, so the thread spins for about twice as long as its recent waits
//! have lasted, unless they are too long for that to matter. It never yields, which would give a whole
//! time slice to whoever else wants the core. If somebody takes the core all the same, spinning only uses
//! up this thread's share of it, and it goes back to the least.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// Longer than a rank takes over one chunk of a call.
const LEAST: Duration = Duration::from_micros(50);
const MOST: Duration = Duration::from_millis(4);
/// A longer gap between two polls is another thread's turn on the core, and not an interrupt.
const TURN: Duration = Duration::from_micros(500);
/// After such a turn it spins the least for so many times as long.
const HOLD_OFF: u32 = 100;
const POLLS_BETWEEN_CLOCKS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
struct Patience {
    limit: Duration,
    held_off_until: Option<Instant>,
    /// When the last wait began, if it went on to park and has not ended.
    parked_since: Option<Instant>,
}

thread_local! {
    static PATIENCE: Cell<Patience> = const { Cell::new(Patience::NEW) };
}

impl Patience {
    const NEW: Self = Self {
        limit: LEAST,
        held_off_until: None,
        parked_since: None,
    };

    fn limit_at(&self, now: Instant) -> Duration {
        match self.held_off_until.is_some_and(|until| now < until) {
            true => LEAST,
            false => self.limit,
        }
    }

    /// The short waits within a call say nothing of how late the next call's ranks will be.
    fn learn(&mut self, waited: Duration) {
        if waited > MOST {
            self.limit = LEAST.max(self.limit / 4);
        } else if waited > LEAST {
            self.limit = (self.limit - self.limit / 8).max(2 * waited).min(MOST);
        }
    }
}

/// Polls until there is a value, or the wait that `began` should park.
pub(super) fn spin<T>(
    began: Instant,
    deadline: Option<Instant>,
    poll: &mut dyn FnMut() -> Option<T>,
) -> Option<T> {
    let mut patience = PATIENCE.get();
    let end = began + patience.limit_at(began);
    let (mut end, mut now) = (deadline.map_or(end, |deadline| end.min(deadline)), began);
    let value = loop {
        let value = (0..POLLS_BETWEEN_CLOCKS).find_map(|_| {
            std::hint::spin_loop();
            poll()
        });
        // The last poll has done the work that was waited for, which may take long.
        if value.is_some() {
            patience.learn(now - began);
            break value;
        }
        let before = std::mem::replace(&mut now, Instant::now());
        if now - before > TURN {
            (patience.held_off_until, end) = (Some(now + HOLD_OFF * (now - before).min(MOST)), now);
        }
        if now >= end {
            break None;
        }
    };
    patience.parked_since = value.is_none().then_some(began);
    PATIENCE.set(patience);
    value
}

/// Call this when a wait has ended that [spun](spin) in vain.
pub(super) fn note_end() {
    let mut patience = PATIENCE.get();
    if let Some(began) = patience.parked_since.take() {
        patience.learn(began.elapsed());
        PATIENCE.set(patience);
    }
}

#[cfg(all(test, not(roundel_loom)))]
mod tests {
    use super::*;

    #[test]
    fn it_covers_waits_of_a_millisecond_and_gives_up_on_long_ones() {
        let (mut patience, millisecond) = (Patience::NEW, Duration::from_millis(1));
        for waited in [millisecond, LEAST / 2, LEAST / 2, LEAST / 2] {
            patience.learn(waited);
            assert_eq!(patience.limit, 2 * millisecond);
        }
        patience.learn(3 * millisecond);
        assert_eq!(patience.limit, MOST);
        (0..4).for_each(|_| patience.learn(10 * millisecond));
        assert_eq!(patience, Patience::NEW);
    }

    #[test]
    fn a_thread_that_loses_its_core_spins_the_least() {
        PATIENCE.set(Patience {
            limit: MOST,
            ..Patience::NEW
        });
        let (began, mut polls) = (Instant::now(), 0);
        let mut lose_the_core = || {
            polls += 1;
            std::thread::sleep(TURN / 10);
            None::<()>
        };
        assert_eq!(spin(began, None, &mut lose_the_core), None);
        assert_eq!(
            (polls, PATIENCE.get().limit_at(began)),
            (POLLS_BETWEEN_CLOCKS, LEAST)
        );
    }
}
