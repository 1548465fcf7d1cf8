//! The warning of a wait for a cell that nothing is working on.
//!
//! A resolver can move between threads unseen, so this is a guess, and gives a warning and not an error.

use std::cell::Cell;

use super::{Spawner, pool};
use crate::WaitPolicy;
use crate::wait::record;
use crate::wait::stall::Stall;

/// Whether a task is running or about to be, and is not blocked in Roundel.
pub fn any_pool_is_busy() -> bool {
    let is_busy = |spawner: &Spawner| spawner.pool().is_some_and(pool::Shared::is_busy);
    pool::directory::pools().values().any(is_busy)
}

/// Whether a call has been waiting for a while for ranks that are processes.
pub fn waits_for_other_processes() -> bool {
    record::waits_for_ranks(true)
}

/// A call that waits for other ranks has a policy of its own.
pub(crate) fn has_work_under_way() -> bool {
    any_pool_is_busy() || record::waits_for_ranks(false)
}

#[cold]
pub(super) fn look(stall: Stall, has_warned: &Cell<bool>) {
    let of_pool = |spawner: Option<&Spawner>| Some(spawner?.pool()?.wait_policy().clone());
    let (policy, idle): (WaitPolicy, _) = (
        Spawner::with_current(of_pool).unwrap_or_default(),
        stall.idle,
    );
    if policy.warns_by(idle)
        && !stall.is_explained
        && !has_work_under_way()
        && !has_warned.replace(true)
    {
        let message = format!(
            "the process has been idle for {idle:.1?}, and a thread waits for a cell or a buffer that \
             no task or call is working on"
        );
        policy.warn(message, Vec::new());
    }
}
