//! Tasks that their waiter runs, and that go on after its wait is over.

use std::sync::mpsc;
use std::thread::ThreadId;
use std::time::Duration;

use roundel::task::{Pool, Spawner, Token, blocking};
use roundel::{Communicator, collective::Op};

use super::*;

/// Never inlined, since a task may be on another thread each time that it asks.
#[inline(never)]
fn this_thread() -> ThreadId {
    std::thread::current().id()
}

/// Runs `program` on a thread of its own, so that a deadlock fails the test.
fn must_end(program: impl FnOnce() + Send + 'static) {
    let (sender, ended) = mpsc::channel();
    let thread = std::thread::spawn(move || {
        program();
        sender.send(()).unwrap();
    });
    ended.recv_timeout(Duration::from_secs(120)).unwrap();
    thread.join().unwrap();
}

/// Runs `program` with the pool's only worker held until it drops its argument. Until then, only
/// waiters run tasks.
fn with_the_worker_held(program: impl FnOnce(mpsc::Sender<()>) + Send + 'static) {
    must_end(|| {
        let pool = Pool::builder().workers(1).build().unwrap();
        let ((hold, released), (report, held)) = (mpsc::channel(), mpsc::channel());
        pool.spawner().spawn(move || {
            report.send(()).unwrap();
            Ok(released.recv().is_err())
        });
        held.recv().unwrap();
        pool.spawner().enter(|| program(hold));
    });
}

/// Launches a task that is taken to resolve the token that this returns, and that `body` is given.
fn launch_by_hand(body: impl FnOnce(RawToken) + Send + 'static) -> RawToken {
    let token = mlirAsyncRuntimeCreateToken();
    execute(move || body(token));
    token
}

fn resolve(token: RawToken) {
    unsafe { mlirAsyncRuntimeEmplaceToken(token) }
}

/// A token that no task is taken to resolve.
fn gate() -> (roundel::task::Resolver<()>, RawToken) {
    let (resolver, token) = Token::pending();
    (resolver, RawToken::new(&token))
}

/// A task resolves its token, and awaits a gate that opens after `wait` has returned.
fn an_early_task_is_finished_by_the_pool(wait: fn(RawToken)) {
    with_the_worker_held(move |hold| {
        let ((opener, gate), (sender, threads)) = (gate(), mpsc::channel());
        wait(launch_by_hand(move |ready| {
            sender.send(this_thread()).unwrap();
            resolve(ready);
            join(gate);
            sender.send(this_thread()).unwrap();
        }));
        assert!(threads.try_iter().eq([this_thread()]));
        drop(hold);
        opener.resolve(());
        assert_ne!(threads.recv().unwrap(), this_thread());
    });
}

#[test]
fn a_compiled_waiter_leaves_an_early_task_to_the_pool() {
    an_early_task_is_finished_by_the_pool(|ready| assert!(!join(ready)));
}

#[test]
fn a_rust_waiter_leaves_an_early_task_to_the_pool() {
    an_early_task_is_finished_by_the_pool(|ready| unsafe { ready.into_token() }.wait().unwrap());
}

#[test]
fn a_parked_task_is_set_aside_when_another_thread_resolves_its_waiters_token() {
    with_the_worker_held(|_hold| {
        let (opener, gate) = gate();
        join(launch_by_hand(move |ready| {
            std::thread::spawn(move || {
                std::thread::sleep(Duration::from_millis(50));
                resolve(ready);
            });
            join(launch(move || _ = join(gate)));
        }));
        opener.resolve(());
    });
}

#[test]
fn an_early_task_does_not_run_a_rust_task_that_could_trap_them_both() {
    with_the_worker_held(|_hold| {
        let (opener, gate) = Token::pending();
        join(launch_by_hand(move |ready| {
            std::thread::spawn(move || {
                std::thread::sleep(Duration::from_millis(50));
                resolve(ready);
            });
            let task = roundel::task::spawn(move || gate.wait());
            join(RawToken::new(task.token()));
        }));
        opener.resolve(());
    });
}

#[test]
fn a_task_that_its_waiter_still_needs_stays_on_its_thread() {
    with_the_worker_held(|_hold| {
        let waiter = this_thread();
        join(launch(move || {
            for _ in 0..3 {
                // The alarm of one child's wait must not ring for the next.
                join(launch(move || {
                    let (opener, gate) = gate();
                    let opening = std::thread::spawn(move || {
                        std::thread::sleep(Duration::from_millis(10));
                        opener.resolve(());
                    });
                    join(gate);
                    assert_eq!(this_thread(), waiter);
                    opening.join().unwrap();
                }));
            }
            assert_eq!(this_thread(), waiter);
        }));
    });
}

#[test]
fn an_early_task_keeps_its_thread_inside_one_of_our_scopes() {
    type Body = Box<dyn FnOnce() + Send>;
    struct Memory(Option<Body>);
    impl AsMut<[u8]> for Memory {
        fn as_mut(&mut self) -> &mut [u8] {
            &mut []
        }
    }
    impl Drop for Memory {
        fn drop(&mut self) {
            self.0.take().unwrap()();
        }
    }
    let scopes: [fn(Body); 4] = [
        |body| blocking(body),
        |body| Token::pending().1.on_ready(|_| body()),
        |body| Spawner::current().unwrap().enter(body),
        // The second rank's call usually ends the first's, and drops its memory, on this thread.
        |body| {
            let ranks = Communicator::threads(2).unwrap();
            drop(ranks[0].start_in_place(&Op::barrier(), Memory(Some(body))));
            ranks[1].barrier().unwrap();
        },
    ];
    for scope in scopes {
        with_the_worker_held(move |hold| {
            let (sender, threads) = mpsc::channel();
            join(launch_by_hand(move |ready| {
                resolve(ready);
                scope(Box::new(|| _ = join(RawToken::new(&Token::ready()))));
                sender.send(this_thread()).unwrap();
                // Outside the scope, it can be set aside again.
                join(RawToken::new(&Token::ready()));
                sender.send(this_thread()).unwrap();
            }));
            assert!(threads.try_iter().eq([this_thread()]));
            drop(hold);
            assert_ne!(threads.recv().unwrap(), this_thread());
        });
    }
}

#[test]
fn a_task_set_aside_inside_a_continuation_goes_on_to_suspend_and_to_wait() {
    with_the_worker_held(|hold| {
        let ((opener, gate), (sender, ended)) = (gate(), mpsc::channel());
        join(launch_by_hand(move |ready| {
            let resolved = RawToken::new(&Token::ready());
            after(resolved, move || {
                resolve(ready);
                join(gate);
                let child = launch(|| _ = join(launch(|| {})));
                after(child, move || sender.send(join(child)).unwrap());
            });
            join(resolved);
        }));
        drop(hold);
        opener.resolve(());
        assert!(!ended.recv().unwrap());
    });
}

#[test]
fn a_task_has_megabytes_of_stack_whatever_its_waiter_has_left() {
    with_the_worker_held(|_hold| {
        join(launch(|| _ = std::hint::black_box(&mut [1u8; 3 << 20])));
    });
}

/// Each task resolves its token at a random step, and opens the gates of its children at the next.
#[test]
fn random_trees_of_early_tasks_all_end() {
    fn grow(seed: u64, depth: u32, ended: mpsc::Sender<u32>, mut unresolved: Option<RawToken>) {
        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..if depth == 0 { 0 } else { 3 } {
            if let Some(own) = unresolved.take_if(|_| random.bool()) {
                resolve(own);
            }
            let ((opener, gate), seed, ended) = (gate(), random.u64(..), ended.clone());
            join(launch_by_hand(move |ready| {
                grow(seed, depth - 1, ended.clone(), Some(ready));
                join(gate);
                ended.send(1).unwrap();
            }));
            opener.resolve(());
        }
        unresolved.into_iter().for_each(resolve);
    }
    for workers in [1, 2, 4] {
        must_end(move || {
            let pool = Pool::builder().workers(workers).build().unwrap();
            for seed in 0..20 {
                let (sender, ended) = mpsc::channel();
                pool.spawner().enter(|| grow(seed, 4, sender, None));
                assert_eq!(ended.iter().sum::<u32>(), 3 + 9 + 27 + 81);
            }
        });
    }
}
