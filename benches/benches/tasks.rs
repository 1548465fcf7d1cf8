//! The pool beside rayon and tokio, each with one worker for every core.
//!
//! Every pattern is timed twice: driven from a thread outside the pool, and from a task inside it.

use std::hint::black_box;
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use roundel::task::{AsyncCell, Pool, Resolver, Spawner};
use roundel_benches::compare;

const WIDTH: u64 = 1000;
const ROUNDS: u64 = 50;
const TRIPS: u64 = 5000;

/// Each of these runs a pattern and returns the number of tasks, as the tasks counted it.
struct Pattern {
    name: &'static str,
    tasks: u64,
    roundel: fn(&Spawner) -> u64,
    rayon: fn(&rayon::ThreadPool) -> u64,
    tokio: fn() -> std::pin::Pin<Box<dyn Future<Output = u64> + Send>>,
}

const SPAWN_AND_JOIN: Pattern = Pattern {
    name: "spawn and join",
    tasks: WIDTH * ROUNDS,
    roundel: |spawner| {
        let round = |_| {
            let spawn = |_| spawner.spawn(|| Ok(black_box(1)));
            let tasks: Vec<AsyncCell<u64>> = (0..WIDTH).map(spawn).collect();
            tasks
                .into_iter()
                .map(|task| *task.wait().unwrap())
                .sum::<u64>()
        };
        (0..ROUNDS).map(round).sum()
    },
    rayon: |pool| {
        let round = |_| {
            let mut results = vec![0; WIDTH as usize];
            pool.in_place_scope(|scope| {
                for result in &mut results {
                    scope.spawn(move |_| *result = black_box(1));
                }
            });
            results.iter().sum::<u64>()
        };
        (0..ROUNDS).map(round).sum()
    },
    tokio: || {
        Box::pin(async {
            let mut sum = 0;
            for _ in 0..ROUNDS {
                let spawn = |_| tokio::spawn(async { black_box(1) });
                for task in (0..WIDTH).map(spawn).collect::<Vec<_>>() {
                    sum += task.await.unwrap();
                }
            }
            sum
        })
    },
};

const LAUNCH_THEN_WAIT: Pattern = Pattern {
    name: "launch then wait",
    tasks: TRIPS,
    roundel: |spawner| {
        (0..TRIPS).fold(0, |n, _| {
            *spawner.spawn(move || Ok(black_box(n + 1))).wait().unwrap()
        })
    },
    rayon: |pool| {
        let mut n = 0;
        for _ in 0..TRIPS {
            pool.in_place_scope(|scope| scope.spawn(|_| n = black_box(n + 1)));
        }
        n
    },
    tokio: || {
        Box::pin(async {
            let mut n = 0;
            for _ in 0..TRIPS {
                n = tokio::spawn(async move { black_box(n + 1) }).await.unwrap();
            }
            n
        })
    },
};

/// Every link is declared, with the one that it depends on, before that one need have run.
const CHAIN: Pattern = Pattern {
    name: "dependency chain",
    tasks: WIDTH * ROUNDS,
    roundel: |spawner| {
        let link = |cell: AsyncCell<u64>, _| cell.then(spawner, |n| Ok(black_box(n + 1)));
        let chain = |_| *(0..WIDTH).fold(AsyncCell::ready(0), link).wait().unwrap();
        (0..ROUNDS).map(chain).sum()
    },
    rayon: |pool| {
        let chain = |_| {
            let head = Arc::new(Link::default());
            head.0.lock().unwrap().0 = Some(0);
            let end = pool.in_place_scope(|scope| (0..WIDTH).fold(head, |it, _| it.then(scope)));
            end.0.lock().unwrap().0.unwrap()
        };
        (0..ROUNDS).map(chain).sum()
    },
    tokio: || {
        Box::pin(async {
            let link = |before: tokio::task::JoinHandle<u64>, _| {
                tokio::spawn(async { black_box(before.await.unwrap() + 1) })
            };
            let mut sum = 0;
            for _ in 0..ROUNDS {
                sum += (0..WIDTH)
                    .fold(tokio::spawn(async { 0 }), link)
                    .await
                    .unwrap();
            }
            sum
        })
    },
};

/// Rayon has no dependencies between tasks. This is the least that adds them: a result, and the one
/// link that waits for it.
#[derive(Default)]
struct Link(Mutex<(Option<u64>, Option<Arc<Link>>)>);

impl Link {
    fn then(&self, scope: &rayon::Scope<'_>) -> Arc<Self> {
        let next = Arc::new(Self::default());
        let mut state = self.0.lock().unwrap();
        match state.0 {
            Some(n) => next.clone().start(scope, n),
            None => state.1 = Some(next.clone()),
        }
        next
    }

    fn start(self: Arc<Self>, scope: &rayon::Scope<'_>, n: u64) {
        scope.spawn(move |scope| {
            let n = black_box(n + 1);
            let (_, next) = std::mem::replace(&mut *self.0.lock().unwrap(), (Some(n), None));
            next.into_iter().for_each(|next| next.start(scope, n));
        });
    }
}

/// A chain with no dependencies declared, which is the only kind that rayon has by itself.
const RELAY: Pattern = Pattern {
    name: "each task spawns the next",
    tasks: WIDTH * ROUNDS,
    roundel: |_| {
        fn link(n: u64, end: Resolver<u64>) -> roundel::Result<()> {
            match n == RELAY.tasks {
                true => end.resolve(n),
                false => drop(roundel::task::spawn(move || link(black_box(n + 1), end))),
            }
            Ok(())
        }
        let (end, count) = AsyncCell::pending();
        link(0, end).unwrap();
        *count.wait().unwrap()
    },
    rayon: |pool| {
        fn link<'a>(scope: &rayon::Scope<'a>, n: u64, end: &'a mut u64) {
            match n == RELAY.tasks {
                true => *end = n,
                false => scope.spawn(move |scope| link(scope, black_box(n + 1), end)),
            }
        }
        let mut end = 0;
        pool.in_place_scope(|scope| link(scope, 0, &mut end));
        end
    },
    tokio: || {
        fn link(n: u64, end: tokio::sync::oneshot::Sender<u64>) {
            match n == RELAY.tasks {
                true => end.send(n).unwrap(),
                false => drop(tokio::spawn(async move { link(black_box(n + 1), end) })),
            }
        }
        Box::pin(async {
            let (end, count) = tokio::sync::oneshot::channel();
            link(0, end);
            count.await.unwrap()
        })
    },
};

fn timed(tasks: u64, run: impl FnOnce() -> u64) -> Duration {
    let start = Instant::now();
    let counted = run();
    let took = start.elapsed();
    assert_eq!(counted, tasks);
    took
}

fn main() {
    let ours = Pool::builder().build().unwrap();
    let (spawner, workers) = (ours.spawner(), ours.spawner().worker_count());
    let rayon = rayon::ThreadPoolBuilder::new()
        .num_threads(workers)
        .build()
        .unwrap();
    let mut tokio = tokio::runtime::Builder::new_multi_thread();
    let tokio = tokio.worker_threads(workers).build().unwrap();

    for pattern in [SPAWN_AND_JOIN, LAUNCH_THEN_WAIT, CHAIN, RELAY] {
        let Pattern {
            name,
            tasks,
            roundel,
            ..
        } = pattern;
        compare(
            &format!("{name}, from outside the pool"),
            tasks as usize,
            &mut [
                ("roundel", &mut || {
                    timed(tasks, || spawner.enter(|| roundel(spawner)))
                }),
                ("rayon", &mut || timed(tasks, || (pattern.rayon)(&rayon))),
                ("tokio", &mut || {
                    timed(tasks, || tokio.block_on((pattern.tokio)()))
                }),
            ],
        );
        // A channel keeps this thread from running the outer task itself.
        let mut on_a_worker = || {
            let ((sender, result), inner) = (mpsc::channel(), spawner.clone());
            spawner.spawn(move || Ok(sender.send(timed(tasks, || roundel(&inner)))));
            result.recv().unwrap()
        };
        let mut on_rayon = || rayon.install(|| timed(tasks, || (pattern.rayon)(&rayon)));
        let mut on_tokio = || {
            let outer = async move {
                let start = Instant::now();
                assert_eq!((pattern.tokio)().await, tasks);
                start.elapsed()
            };
            tokio.block_on(tokio.spawn(outer)).unwrap()
        };
        compare(
            &format!("{name}, from a task"),
            tasks as usize,
            &mut [
                ("roundel", &mut on_a_worker),
                ("rayon", &mut on_rayon),
                ("tokio", &mut on_tokio),
            ],
        );
    }
}
