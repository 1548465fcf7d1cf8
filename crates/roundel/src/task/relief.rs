//! Lets a thread that runs the user's callbacks between duties of its own have those taken over
//! while a callback blocks.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::sync::Arc;

/// Called with `true` before the thread blocks, and with `false` after.
pub(crate) type Relief = Arc<dyn Fn(bool) + Send + Sync>;

thread_local! {
    /// Empty outside [`with_relief`]. Having no destructor keeps it usable while the thread ends.
    static RELIEF: Cell<ManuallyDrop<Option<Relief>>> = const { Cell::new(ManuallyDrop::new(None)) };
}

#[inline]
fn replace(relief: Option<Relief>) -> Option<Relief> {
    ManuallyDrop::into_inner(RELIEF.replace(ManuallyDrop::new(relief)))
}

/// Runs `work`, which must not panic, and keeps it on this thread. An outer relief comes before this one.
#[inline]
pub(crate) fn with_relief<T>(relief: &Relief, work: impl FnOnce() -> T) -> T {
    super::block::install_hook();
    let _tie = super::foreign::Tie::new();
    let outer = replace(None);
    let is_outermost = outer.is_none();
    replace(outer.or_else(|| Some(relief.clone())));
    let value = work();
    if is_outermost {
        replace(None);
    }
    value
}

pub(super) fn while_blocked<T>(wait: impl FnOnce() -> T) -> T {
    struct Resume(Relief);

    impl Drop for Resume {
        fn drop(&mut self) {
            (self.0)(false);
            replace(Some(self.0.clone()));
        }
    }

    let _resume = replace(None).inspect(|relief| relief(true)).map(Resume);
    wait()
}
