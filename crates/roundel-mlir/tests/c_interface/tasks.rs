use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};

use roundel::Runtime;

use super::*;

/// Runs `program` on a runtime of its own, and then waits for all of that runtime's tasks.
fn on_workers(workers: usize, program: impl FnOnce()) {
    Runtime::builder()
        .workers(workers)
        .build()
        .unwrap()
        .enter(program);
}

#[test]
fn a_continuation_runs_once_after_resolution_errors_included() {
    let (sender, ran) = mpsc::channel();
    on_workers(2, || unsafe {
        let (token, value) = (
            mlirAsyncRuntimeCreateToken(),
            mlirAsyncRuntimeCreateValue(1),
        );
        let report = |what: &'static str| {
            let sender = sender.clone();
            move || sender.send(what).unwrap()
        };
        after(token, report("early"));
        let (handle, resume) = coroutine(report("value"));
        mlirAsyncRuntimeAwaitValueAndExecute(value, handle, resume);
        assert!(ran.try_recv().is_err());
        mlirAsyncRuntimeSetTokenError(token);
        mlirAsyncRuntimeEmplaceValue(value);
        after(token, report("late"));
        mlirAsyncRuntimeDropRef(value.as_ptr(), 1);
        join(token);
    });
    let mut ran: Vec<_> = ran.try_iter().collect();
    ran.sort_unstable();
    assert_eq!(ran, ["early", "late", "value"]);
}

#[test]
fn continuations_start_oldest_first() {
    let (sender, order) = mpsc::channel();
    on_workers(1, || {
        let gate = mlirAsyncRuntimeCreateToken();
        for place in 0..100 {
            let sender = sender.clone();
            after(gate, move || sender.send(place).unwrap());
        }
        execute(move || unsafe { mlirAsyncRuntimeEmplaceToken(gate) });
        drop(unsafe { gate.into_token() });
    });
    assert!(order.try_iter().eq(0..100));
}

#[test]
fn continuations_of_one_token_can_run_side_by_side() {
    let (together, met) = (
        Arc::new(std::sync::Barrier::new(3)),
        Arc::new(AtomicUsize::new(0)),
    );
    on_workers(3, || {
        let gate = mlirAsyncRuntimeCreateToken();
        for _ in 0..3 {
            let (together, met) = (together.clone(), met.clone());
            after(gate, move || {
                together.wait();
                met.fetch_add(1, SeqCst);
            });
        }
        unsafe { mlirAsyncRuntimeEmplaceToken(gate) };
        join(gate);
    });
    assert_eq!(met.load(SeqCst), 3);
}

#[test]
fn a_continuation_may_await_the_token_that_woke_it_without_end() {
    fn again(token: RawToken, count: Arc<AtomicUsize>) {
        after(token, move || match count.fetch_add(1, SeqCst) {
            199_999 => assert!(!join(token)),
            _ => again(token, count),
        });
    }
    let count = Arc::new(AtomicUsize::new(0));
    on_workers(1, || again(launch(|| {}), count.clone()));
    assert_eq!(count.load(SeqCst), 200_000);
}

#[test]
fn one_worker_finishes_tasks_that_block_on_their_own_tasks_and_on_each_other() {
    let order = Arc::new(AtomicUsize::new(0));
    on_workers(1, || {
        let gate = mlirAsyncRuntimeCreateToken();
        let last = (0..64).fold(gate, |previous, place| {
            let order = order.clone();
            launch(move || {
                join(previous);
                join(launch(move || {
                    assert_eq!(order.fetch_add(1, SeqCst), place)
                }));
            })
        });
        unsafe { mlirAsyncRuntimeEmplaceToken(gate) };
        join(last);
    });
    assert_eq!(order.load(SeqCst), 64);
}

#[test]
fn a_waiter_does_not_run_a_task_whose_token_is_in_doubt() {
    on_workers(1, || unsafe {
        let (go, ready) = (mlirAsyncRuntimeCreateToken(), mlirAsyncRuntimeCreateToken());
        // On this thread's stack, it would wait for what this thread does next.
        execute(move || {
            mlirAsyncRuntimeEmplaceToken(ready);
            join(go);
        });
        assert!(!join(ready));
        mlirAsyncRuntimeEmplaceToken(go);
    });
}

#[test]
fn the_worker_query_gives_the_size_of_the_current_pool() {
    on_workers(3, || assert_eq!(mlirAsyncRuntimGetNumWorkerThreads(), 3));
    assert!(mlirAsyncRuntimGetNumWorkerThreads() >= 1);
}

#[test]
fn a_continuation_released_after_its_runtime_has_gone_still_runs() {
    let (token, (sender, ran)) = (mlirAsyncRuntimeCreateToken(), mpsc::channel());
    on_workers(1, || after(token, move || sender.send(()).unwrap()));
    unsafe { mlirAsyncRuntimeEmplaceToken(token) };
    ran.try_recv().unwrap();
    join(token);
}

#[cfg(target_os = "linux")]
#[test]
fn a_forked_child_gets_a_default_pool_of_its_own() {
    let runs_beside_its_caller = || {
        let (sender, ran) = mpsc::channel();
        let token = launch(move || sender.send(()).unwrap());
        ran.recv_timeout(std::time::Duration::from_secs(60)).is_ok() && !join(token)
    };
    assert!(runs_beside_its_caller());
    let mut status = -1;
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::_exit((!runs_beside_its_caller()).into());
        }
        libc::waitpid(child, &raw mut status, 0);
    }
    assert_eq!(status, 0);
}
