//! How many fibers a process can have, and still map memory and start threads.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::task::pool::WORKER_STACK;

/// Linux's default limit on the memory mappings of a process.
const USUAL_MAPPINGS: usize = 65_530;

/// Fibers take at most three quarters of the mappings, two each, and a quarter of the addresses.
pub(super) fn max_fibers() -> usize {
    // Not a `OnceLock`, which a fork during the read would leave locked in the child.
    static MAX: AtomicUsize = AtomicUsize::new(0);
    if MAX.load(Relaxed) == 0 {
        let text = std::fs::read_to_string("/proc/sys/vm/max_map_count").unwrap_or_default();
        let mappings = text.trim().parse().unwrap_or(USUAL_MAPPINGS);
        let max = (mappings / 8 * 3).min(addresses() / 4 / WORKER_STACK);
        MAX.store(max.max(1), Relaxed);
    }
    MAX.load(Relaxed)
}

#[cfg(target_os = "linux")]
fn addresses() -> usize {
    use rustix::process::{Resource, getrlimit};
    let limits = [Resource::As, Resource::Data].map(|resource| getrlimit(resource).current);
    let least = limits.into_iter().flatten().min();
    (least.and_then(|bytes| bytes.try_into().ok())).unwrap_or(usize::MAX)
}

#[cfg(not(target_os = "linux"))]
fn addresses() -> usize {
    usize::MAX
}
