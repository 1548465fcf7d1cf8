//! The threads with which a rank that has several cores copies and folds.
//!
//! The caller and its helpers claim tiles of the work until none is left. So a helper that is slow to
//! wake delays nobody, and each byte is computed as it would be by one thread.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, OnceLock};

use crate::task::Pool;
use crate::wait::back_off;

/// A few cores use up what a socket's memory can give.
pub(super) const MOST_CORES: usize = 16;
/// Handing over less takes as long as copying it.
pub(super) const LEAST_TILE: usize = 32 << 10;
/// Tiles are whole pages, and so whole elements and cache lines.
const TILE_UNIT: usize = 4 << 10;

/// They start with the first call that can use them. If they cannot, the caller works alone.
#[derive(Default)]
pub(super) struct Helpers(OnceLock<Option<Pool>>);

struct Tiles {
    /// Valid until every byte is done.
    work: *const (dyn Fn(Range<usize>) + 'static),
    len: usize,
    tile: usize,
    claimed: AtomicUsize,
    done: AtomicUsize,
}

// SAFETY: the caller of `spread` promises that any thread may call `work`.
unsafe impl Send for Tiles {}
// SAFETY: as above.
unsafe impl Sync for Tiles {}

impl Tiles {
    /// Being `extern "C"` makes a panic abort, as other threads may be using what it would free.
    extern "C" fn work_off(&self) {
        loop {
            let start = self.claimed.fetch_add(self.tile, Relaxed);
            if start >= self.len {
                return;
            }
            let tile = start..self.len.min(start + self.tile);
            // SAFETY: `spread` does not return until this tile is counted below.
            (unsafe { &*self.work })(tile.clone());
            self.done.fetch_add(tile.len(), Release);
        }
    }
}

impl Helpers {
    /// Has up to `cores` threads call `work` with ranges that make up `0..len` between them.
    ///
    /// # Safety
    /// It must be sound for several threads to call `work` at once, with ranges that do not overlap.
    #[inline(never)]
    pub(super) unsafe fn spread(&self, cores: usize, len: usize, work: &dyn Fn(Range<usize>)) {
        let start = || {
            let pool = Pool::builder().workers(cores - 1).max_spares(0);
            pool.name("roundel-helper").build().ok()
        };
        let Some(pool) = self.0.get_or_init(start) else {
            return work(0..len);
        };
        let tile = (len.div_ceil(2 * cores).max(LEAST_TILE)).next_multiple_of(TILE_UNIT);
        let tiles = Arc::new(Tiles {
            // SAFETY: this changes only the lifetime, and the loop below outlasts every use.
            work: unsafe {
                std::mem::transmute::<&dyn Fn(Range<usize>), &'static dyn Fn(Range<usize>)>(work)
            },
            len,
            tile,
            claimed: 0.into(),
            done: 0.into(),
        });
        for _ in 1..cores.min(len.div_ceil(tile)) {
            let tiles = tiles.clone();
            pool.spawner().spawn(move || {
                tiles.work_off();
                Ok(())
            });
        }
        tiles.work_off();
        let mut spins = 0;
        while tiles.done.load(Acquire) != len {
            back_off(&mut spins);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Barrier, Mutex};

    use super::*;

    #[test]
    fn every_byte_is_done_once_and_a_helper_takes_part() {
        let (len, meeting, done) = (10 * LEAST_TILE + 5, Barrier::new(2), Mutex::new(Vec::new()));
        let work = |tile: Range<usize>| {
            // The first two tiles end only if two threads have them.
            if done.lock().unwrap().is_empty() {
                meeting.wait();
            }
            done.lock().unwrap().push(tile);
        };
        // SAFETY: the work is `Sync`.
        unsafe { Helpers::default().spread(2, len, &work) };
        let mut done = done.into_inner().unwrap();
        done.sort_by_key(|tile| tile.start);
        assert!(done.into_iter().flatten().eq(0..len));
    }
}
