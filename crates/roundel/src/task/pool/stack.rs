//! Whether this thread's stack has room to run a task inline.

/// The stack of each of a pool's threads.
pub(in crate::task) const WORKER_STACK: usize = 8 << 20;

/// The least stack that a task run inline is given.
const TASK_ROOM: usize = 1 << 20;

/// The most of a stack that is used. One with no limit is measured as reaching down to the nearest
/// mapping, and a fiber's stack may later be mapped in between.
const MAX_STACK: usize = 1 << 30;

/// The addresses of this thread's stack at which a task may still start.
pub(super) struct Limit(std::ops::Range<usize>);

#[inline]
fn position() -> usize {
    let marker = 0u8;
    crate::sanitize::stack_address(&raw const marker)
}

impl Limit {
    /// For a worker, call this near the top of its stack. A guest whose stack cannot be measured
    /// never runs tasks.
    pub(super) fn of_this_thread(guest: bool) -> Self {
        let assumed = || position().saturating_sub(WORKER_STACK)..position();
        let stack = measure().or_else(|| (!guest).then(assumed)).unwrap_or(0..0);
        let start = stack.start.max(stack.end.saturating_sub(MAX_STACK));
        Self(start + TASK_ROOM..stack.end)
    }

    /// False too on a stack that is not the thread's own, such as a coroutine's.
    #[inline]
    pub(super) fn has_room(&self) -> bool {
        self.0.contains(&position())
    }
}

#[cfg(all(target_os = "linux", not(miri)))]
fn measure() -> Option<std::ops::Range<usize>> {
    let mut attributes = std::mem::MaybeUninit::uninit();
    let (mut low, mut size) = (std::ptr::null_mut(), 0);
    // SAFETY: the first call initialises `attributes`; only if it did are they read and destroyed.
    let found = unsafe {
        libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) == 0 && {
            let status = libc::pthread_attr_getstack(attributes.as_ptr(), &mut low, &mut size);
            libc::pthread_attr_destroy(attributes.as_mut_ptr());
            status == 0
        }
    };
    found.then(|| low.addr()..low.addr() + size)
}

#[cfg(not(all(target_os = "linux", not(miri))))]
fn measure() -> Option<std::ops::Range<usize>> {
    None
}
