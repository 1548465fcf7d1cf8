//! Tells a forked child from its parent, and a parent of its forks, without a system call.

use std::marker::PhantomData;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

/// How many forks lie between this process and the first of its ancestors that asked.
static FORKS: AtomicUsize = AtomicUsize::new(0);

/// How many forks this process has begun, and how many of those have returned.
static BEGUN: AtomicUsize = AtomicUsize::new(0);
static RETURNED: AtomicUsize = AtomicUsize::new(0);

/// A point in the life of a parent.
#[cfg(target_os = "linux")]
#[derive(Clone, Copy)]
pub(crate) struct Moment(usize);

#[cfg(target_os = "linux")]
impl Moment {
    pub(crate) fn now() -> Self {
        Home::here();
        Self(RETURNED.load(SeqCst))
    }

    /// A fork that was under way then, or is now, counts.
    pub(crate) fn has_forked_since(self) -> bool {
        BEGUN.load(SeqCst) != self.0
    }
}

/// The process that made something. A forked child has a copy of it, but none of its threads.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Home(usize);

impl Home {
    pub(crate) fn here() -> Self {
        #[cfg(all(target_os = "linux", not(miri)))]
        count_forks();
        Self(FORKS.load(Relaxed))
    }

    #[inline]
    pub(crate) fn is_elsewhere(self) -> bool {
        self.0 != FORKS.load(Relaxed)
    }

    /// A forked child may not use its parent's communicators.
    #[inline]
    pub(crate) fn check(self) -> crate::Result<()> {
        let message = "this process is a forked child, and the communicator belongs to its parent";
        match self.is_elsewhere() {
            true => Err(crate::Error::new(crate::ErrorKind::InvalidState, message)),
            false => Ok(()),
        }
    }
}

#[cfg(all(target_os = "linux", not(miri)))]
fn count_forks() {
    use std::sync::atomic::AtomicBool;
    use std::sync::atomic::Ordering::Release;

    extern "C" fn before() {
        BEGUN.fetch_add(1, SeqCst);
    }
    extern "C" fn in_parent() {
        RETURNED.fetch_add(1, SeqCst);
    }
    extern "C" fn in_child() {
        FORKS.fetch_add(1, Relaxed);
        RETURNED.store(BEGUN.load(Relaxed), Relaxed);
    }
    // Not a `Once`, which a fork could leave locked. Counting a fork twice does no harm.
    static COUNTING: AtomicBool = AtomicBool::new(false);
    if !COUNTING.load(Acquire) {
        // SAFETY: the handlers only change atomics, which a forked child may do.
        let status = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
        COUNTING.fetch_or(status == 0, Release);
    }
}

/// A static that a forked child makes anew, so that it never finds a lock in it held.
pub struct PerProcess<T: 'static> {
    current: AtomicPtr<(Home, T)>,
    shares: PhantomData<&'static T>,
}

impl<T: Send + Sync + Default> PerProcess<T> {
    /// The value is made when it is first asked for.
    #[expect(clippy::new_without_default, reason = "it is only ever a static")]
    pub const fn new() -> Self {
        Self {
            current: AtomicPtr::new(std::ptr::null_mut()),
            shares: PhantomData,
        }
    }

    /// This process's value.
    #[inline]
    pub fn get(&self) -> &'static T {
        loop {
            let seen = self.current.load(Acquire);
            // SAFETY: a value that has been published is never freed.
            match unsafe { seen.as_ref() } {
                Some((home, value)) if !home.is_elsewhere() => return value,
                _ => {}
            }
            let fresh = Box::into_raw(Box::new((Home::here(), T::default())));
            if (self.current.compare_exchange(seen, fresh, AcqRel, Acquire)).is_err() {
                // SAFETY: it came from a box, and was not published.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}
