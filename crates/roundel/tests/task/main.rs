//! Cells, groups, values and the pool, through the public API.

#![cfg(not(roundel_loom))]

mod cells;
mod groups;
mod pools;
mod waiters;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use roundel::task::Pool;

fn pool(workers: usize) -> Pool {
    Pool::builder().workers(workers).build().unwrap()
}

/// A deadline that only a hang reaches. Waiting with one also keeps the waiter from helping.
fn far() -> Instant {
    Instant::now() + Duration::from_secs(120)
}

#[derive(Clone, Default)]
struct Counter(Arc<AtomicUsize>);

impl Counter {
    fn bump(&self) -> usize {
        self.0.fetch_add(1, SeqCst)
    }

    fn get(&self) -> usize {
        self.0.load(SeqCst)
    }
}

/// Counts its own destruction.
struct Tracked(Counter);

impl Drop for Tracked {
    fn drop(&mut self) {
        self.0.bump();
    }
}
