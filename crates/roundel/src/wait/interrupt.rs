//! How an embedder, such as an interpreter that handles Ctrl-C, ends a thread's waits early.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::error::catch;

/// How long a parked thread sleeps between asking. It is how late an interrupt can be noticed.
const INTERVAL: Duration = Duration::from_millis(50);

thread_local! {
    static CHECK: Cell<Option<fn() -> bool>> = const { Cell::new(None) };
}

/// Runs `body`, whose waits on this thread end early once `is_interrupted` says so.
///
/// An interrupt brings a wait's deadline forward to now, with all that a timeout does: a collective
/// ends its group, and a pop from a feed loses nothing. So it reaches only the calls that can time
/// out: those given a deadline, or whose [`WaitPolicy`](crate::WaitPolicy) has a limit.
///
/// `is_interrupted` is called every 50 ms while the thread is parked, and never on a fast path. It
/// should go on saying yes until `body` returns.
///
/// ```
/// use roundel::{__private::interruptible, Communicator, ErrorKind};
///
/// let ranks = Communicator::threads(2)?;
/// let error = interruptible(|| true, || ranks[0].barrier()).unwrap_err();
/// assert_eq!((error.kind(), error.ranks()), (ErrorKind::Cancelled, &[0][..]));
/// # Ok::<(), roundel::Error>(())
/// ```
#[inline]
pub fn interruptible<T>(is_interrupted: fn() -> bool, body: impl FnOnce() -> T) -> T {
    let _outer = Restore(CHECK.replace(Some(is_interrupted)));
    body()
}

struct Restore(Option<fn() -> bool>);

impl Drop for Restore {
    #[inline]
    fn drop(&mut self) {
        CHECK.set(self.0);
    }
}

/// When a sleep that begins now has to end, to ask [`is_interrupted`].
pub(crate) fn next_check() -> Option<Instant> {
    CHECK.get().map(|_| Instant::now() + INTERVAL)
}

/// Asks the embedder. Never unwinds, as the waiter may have lent its memory to other threads.
pub(crate) fn is_interrupted() -> bool {
    // The check may run the user's signal handlers, whose own waits are not for it to end.
    let check = Restore(CHECK.take());
    (check.0).is_some_and(|check| catch("an interrupt check", || Ok(check())).unwrap_or(true))
}
