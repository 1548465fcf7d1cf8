//! The rendezvous, the once-flag and the hand-off, through the public API.

#![cfg(not(roundel_loom))]

mod hand_off;
mod once;
mod rounds;
mod table;

use std::time::{Duration, Instant};

/// Runs `rank` on `count` threads, and gives their results in rank order.
fn on_threads<T: Send>(count: usize, rank: impl Fn(usize) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let rank = &rank;
        let threads: Vec<_> = (0..count)
            .map(|index| scope.spawn(move || rank(index)))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    })
}

fn in_millis(millis: u64) -> Instant {
    Instant::now() + Duration::from_millis(millis)
}

#[track_caller]
fn assert_error(error: &roundel::Error, kind: roundel::ErrorKind, words: &[&str]) {
    assert_eq!(error.kind(), kind, "{error}");
    for word in words {
        assert!(
            error.to_string().contains(word),
            "{word:?} is not in: {error}"
        );
    }
}
