//! Expires a table's deadlines on a thread that exists only while there are some.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::table::{Refusal, Ticket};
use crate::Error;
use crate::error::contain;
use crate::wait::Signal;
use crate::wait::sync::Mutex;

/// How long the thread outlives the last deadline. It spares a stream of short waits the cost of
/// starting or waking a thread for each.
const LINGER: Duration = Duration::from_millis(50);

/// A deadline, and a number that tells equal deadlines apart.
type AlarmId = (Instant, u64);

#[derive(Default)]
pub(super) struct Timer {
    state: Mutex<State>,
    signal: Signal,
}

#[derive(Default)]
struct State {
    alarms: BTreeMap<AlarmId, Ticket>,
    /// How many alarms have ever been set.
    set: u64,
    /// When the thread next looks at the alarms unprompted. `None` if there is no thread.
    next_look: Option<Instant>,
}

impl Timer {
    pub(super) fn set(self: &Arc<Self>, at: Instant, ticket: &Ticket) -> Result<Alarm, Refusal> {
        if at <= Instant::now() {
            return Err(Refusal::Expired);
        }
        let mut state = self.state.lock();
        if state.next_look.is_none() {
            self.start().map_err(Refusal::Failed)?;
        }
        state.set += 1;
        let id = (at, state.set);
        state.alarms.insert(id, ticket.clone());
        self.look_by(&mut state, at);
        Ok(Alarm(Arc::clone(self), id))
    }

    fn look_by(&self, state: &mut State, at: Instant) {
        if state.next_look.is_none_or(|next| at < next) {
            state.next_look = Some(at);
            self.signal.notify();
        }
    }

    fn start(self: &Arc<Self>) -> Result<(), Error> {
        let timer = Arc::clone(self);
        let thread = std::thread::Builder::new().name("roundel-timer".to_owned());
        match thread.spawn(move || timer.run()) {
            Ok(_detached) => Ok(()),
            Err(cause) => Err(Error::from(cause).context("starting the hand-off's timer")),
        }
    }

    fn run(&self) {
        // The number of alarms ever set, as it was when the thread last found none waiting.
        let mut idle_at = None;
        loop {
            let mark = self.signal.mark();
            let (mut state, now) = (self.state.lock(), Instant::now());
            let set = state.set;
            let next = match state.alarms.first_entry() {
                Some(first) if first.key().0 <= now => {
                    let ticket = first.remove();
                    drop(state);
                    // A panic in a key's `Debug` or in a destructor must not end this thread.
                    contain(|| ticket.withdraw(Refusal::Expired));
                    continue;
                }
                Some(first) => first.key().0,
                None if idle_at.replace(set) == Some(set) => {
                    state.next_look = None;
                    return;
                }
                None => now + LINGER,
            };
            state.next_look = Some(next);
            drop(state);
            self.signal.sleep(mark, Some(next - now));
        }
    }
}

/// Removes an entry's deadline from the timer when the entry goes.
pub(super) struct Alarm(Arc<Timer>, AlarmId);

impl Drop for Alarm {
    fn drop(&mut self) {
        let Self(timer, id) = self;
        let mut state = timer.state.lock();
        if state.alarms.remove(id).is_some() && state.alarms.is_empty() {
            timer.look_by(&mut state, Instant::now() + LINGER);
        }
    }
}

#[cfg(all(test, not(roundel_loom)))]
mod tests {
    use super::*;
    use crate::meet::HandOff;

    #[test]
    fn the_thread_ends_when_no_deadline_is_left() {
        let hand_off = HandOff::<u8, u8>::new(0);
        let timer = &hand_off.table().timer;
        let distant = Instant::now() + Duration::from_secs(3600);
        let claim = hand_off.key(0).deadline(distant).claim();
        assert_eq!(
            Arc::strong_count(timer),
            3,
            "the table, the alarm and the thread"
        );
        std::thread::sleep(Duration::from_millis(10));
        drop(claim);
        let give_up = Instant::now() + Duration::from_secs(60);
        while Arc::strong_count(timer) > 1 {
            assert!(Instant::now() < give_up, "the thread was left behind");
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}
