//! Threads that meet again and again, beside `std::sync::Barrier`.

use std::sync::Barrier;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use roundel::meet::Rendezvous;
use roundel_benches::{compare, pin};

const ROUNDS: usize = 4000;

/// The round that one thread has reached, in a cache line of its own.
#[derive(Default)]
#[repr(align(128))]
struct Progress(AtomicUsize);

/// Times `ROUNDS` meetings of `size` threads, each through the closure that `enter` makes for its rank.
/// Afterwards each thread checks that no other is still in an earlier round.
fn time<M: FnMut(usize)>(size: usize, enter: impl Fn(usize) -> M + Sync) -> Duration {
    let progress: Vec<Progress> = (0..size).map(|_| Progress::default()).collect();
    let run = |rank: usize| {
        pin(rank);
        let mut meet = enter(rank);
        meet(0);
        let start = Instant::now();
        for step in 1..=ROUNDS {
            progress[rank].0.store(step, Relaxed);
            meet(step);
        }
        let taken = start.elapsed();
        assert!(progress.iter().all(|step| step.0.load(Relaxed) == ROUNDS));
        taken
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..size)
            .map(|rank| scope.spawn(move || run(rank)))
            .collect();
        (threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .max())
        .unwrap()
    })
}

fn main() {
    let table = &Rendezvous::new("bench");
    // Waits once before any thread is pinned.
    (table.round(&0, 0, 2).deadline(Instant::now()).barrier()).unwrap_err();
    let sum = |all: &[&usize]| Ok(all.iter().copied().sum::<usize>());
    for size in [2, 8] {
        let barrier = &Barrier::new(size);
        let standing = |rank| table.standing(&0, rank, size).unwrap();
        compare(
            &format!("a round of {size} threads"),
            ROUNDS,
            &mut [
                ("keyed, values and result", &mut || {
                    time(size, |rank| {
                        move |step| {
                            let total = table.round(&step, rank, size).meet(&step, sum);
                            assert_eq!(*total.unwrap(), step * size);
                        }
                    })
                }),
                ("keyed barrier", &mut || {
                    time(size, |rank| {
                        move |step| table.round(&step, rank, size).barrier().unwrap()
                    })
                }),
                ("standing, values and result", &mut || {
                    time(size, |rank| {
                        let standing = standing(rank);
                        move |step| {
                            assert_eq!(*standing.round().meet(&step, sum).unwrap(), step * size);
                        }
                    })
                }),
                ("standing barrier", &mut || {
                    time(size, |rank| {
                        let standing = standing(rank);
                        move |_| standing.round().barrier().unwrap()
                    })
                }),
                ("std::sync::Barrier", &mut || {
                    time(size, |_| |_| _ = barrier.wait())
                }),
            ],
        );
    }
}
