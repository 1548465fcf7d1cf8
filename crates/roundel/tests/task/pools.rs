use std::collections::HashSet;
use std::sync::{Arc, Barrier, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use roundel::task::{self, AsyncCell, Executor, Group, Job, Pool, Spawner, Token};
use roundel::{Error, ErrorKind, Result, WaitPolicy};

use crate::{Counter, Tracked, far, pool};

/// Keeps one worker busy, unknown to the pool, until the sender is dropped.
fn occupy(pool: &Pool) -> mpsc::Sender<()> {
    let (release, released) = mpsc::channel::<()>();
    let (begin, begun) = Token::pending();
    pool.spawner().spawn(move || {
        begin.resolve(());
        Ok(released.recv())
    });
    begun.wait_until(far()).unwrap();
    release
}

#[test]
fn a_task_gives_its_value_its_error_or_its_panic() {
    let pool = pool(2);
    let spawner = pool.spawner();
    assert_eq!(spawner.spawn(|| Ok(4)).wait().unwrap(), &4);
    let failed = spawner.spawn::<()>(|| Err(Error::other("mine")));
    assert_eq!(failed.wait().unwrap_err().to_string(), "mine");
    let error = spawner.spawn::<()>(|| panic!("oh")).wait().unwrap_err();
    assert_eq!(error.to_string(), "a task panicked: oh");
}

#[test]
fn a_dependent_task_is_skipped_after_all_its_inputs_if_one_failed() {
    let (pool, drops) = (pool(1), Counter::default());
    let (resolver, pending) = Token::pending();
    let captured = Tracked(drops.clone());
    let inputs = [&Token::failed(Error::other("input")), &pending];
    let task = (pool.spawner()).spawn_after(inputs, move || Ok(captured.0.bump()));
    assert!(task.try_get().is_none());
    resolver.resolve(());
    assert_eq!(task.wait().unwrap_err().to_string(), "input");
    assert_eq!(drops.get(), 1);
}

#[test]
fn every_worker_is_used_and_named() {
    let pool = Pool::builder().workers(4).name("mine").build().unwrap();
    assert_eq!(pool.spawner().worker_count(), 4);
    let together = Arc::new(Barrier::new(4));
    let spawn = |together: Arc<Barrier>| {
        pool.spawner().spawn(move || {
            together.wait();
            Ok(thread::current().name().unwrap().to_owned())
        })
    };
    let tasks: Vec<_> = (0..4).map(|_| spawn(together.clone())).collect();
    let mut names: Vec<_> = tasks
        .iter()
        .map(|it| it.wait_until(far()).unwrap())
        .collect();
    names.sort();
    assert_eq!(names, ["mine-0", "mine-1", "mine-2", "mine-3"]);
}

#[test]
fn bad_options_are_errors() {
    let builder = Pool::builder;
    for bad in [
        builder().workers(0),
        builder().workers(usize::MAX),
        builder().max_spares(usize::MAX),
        builder().name("a\0b"),
    ] {
        assert_eq!(bad.build().unwrap_err().kind(), ErrorKind::InvalidArgument);
    }
}

#[test]
fn tasks_inherit_the_current_spawner_on_whichever_thread_they_run() {
    let (one, three) = (pool(1), pool(3));
    let nested = || {
        task::spawn(|| Ok(Spawner::current().unwrap().worker_count()))
            .wait()
            .copied()
    };
    one.spawner().enter(|| {
        assert_eq!(three.spawner().spawn(nested).wait().unwrap(), &3);
        assert_eq!(three.spawner().spawn(nested).wait_until(far()).unwrap(), &3);
        assert_eq!(nested().unwrap(), 1);
    });
    assert_eq!(nested().unwrap_err().kind(), ErrorKind::InvalidState);
}

#[test]
fn a_waiter_runs_the_task_that_it_waits_for_and_no_other() {
    let pool = pool(1);
    let release = occupy(&pool);
    let spawn = || pool.spawner().spawn(|| Ok(thread::current().id()));
    let (older, awaited, newer) = (spawn(), spawn(), spawn());
    let mapped = awaited.map(|id| Ok(*id));
    assert_eq!(mapped.wait().unwrap(), &thread::current().id());
    assert!(older.try_get().is_none() && newer.try_get().is_none());
    drop(release);
}

#[test]
fn a_waiter_on_a_group_runs_its_members() {
    let pool = pool(1);
    let release = occupy(&pool);
    let (bystander, group) = (pool.spawner().spawn(|| Ok(())), Group::new(100).unwrap());
    for _ in 0..100 {
        group.add(pool.spawner().spawn(|| Ok(())).token()).unwrap();
    }
    group.token().wait().unwrap();
    assert!(bystander.try_get().is_none());
    drop(release);
}

#[test]
fn a_waiter_with_a_deadline_runs_nothing() {
    let pool = pool(1);
    let release = occupy(&pool);
    let task = pool.spawner().spawn(|| Ok(()));
    let soon = std::time::Instant::now() + Duration::from_millis(5);
    assert_eq!(
        task.wait_until(soon).unwrap_err().kind(),
        ErrorKind::Timeout
    );
    drop(release);
}

#[test]
fn one_worker_finishes_64_tasks_that_each_block_on_a_task_of_their_own() {
    let pool = pool(1);
    for deadline in [None, Some(far())] {
        let outer = move || {
            let inner = task::spawn(|| Ok(1));
            deadline
                .map_or_else(|| inner.wait(), |at| inner.wait_until(at))
                .copied()
        };
        let tasks: Vec<_> = (0..64).map(|_| pool.spawner().spawn(outer)).collect();
        let sum: i32 = tasks.iter().map(|it| it.wait_until(far()).unwrap()).sum();
        assert_eq!(sum, 64);
    }
}

#[test]
fn one_worker_finishes_tasks_that_each_block_on_the_previous_one() {
    let (pool, begun) = (pool(1), Counter::default());
    let (gate, first) = AsyncCell::pending();
    let last = (0..64).fold(first, |previous, _| {
        let begun = begun.clone();
        pool.spawner().spawn(move || {
            begun.bump();
            Ok(previous.wait()? + 1)
        })
    });
    while begun.get() < 64 {
        thread::sleep(Duration::from_millis(1));
    }
    gate.resolve(0);
    assert_eq!(last.wait().unwrap(), &64);
}

#[test]
fn recursion_that_blocks_at_every_level_needs_no_thread_for_each() {
    fn descend(depth: u32, threads: Arc<Mutex<HashSet<thread::ThreadId>>>) -> Result<u32> {
        threads.lock().unwrap().insert(thread::current().id());
        match depth {
            0 => Ok(0),
            _ => Ok(task::spawn(move || descend(depth - 1, threads)).wait()? + 1),
        }
    }
    let (pool, threads) = (pool(1), Arc::<Mutex<HashSet<_>>>::default());
    let depth = pool.spawner().enter(|| descend(50_000, threads.clone()));
    assert_eq!(depth.unwrap(), 50_000);
    assert!(threads.lock().unwrap().len() < 200);
}

#[test]
fn a_tree_of_blocking_tasks_gives_the_right_answer() {
    fn fibonacci(n: u32) -> Result<u32> {
        if n < 2 {
            return Ok(n);
        }
        let halves = [1, 2].map(|step| task::spawn(move || fibonacci(n - step)));
        Ok(halves[0].wait()? + halves[1].wait()?)
    }
    for workers in [1, 2, 8] {
        let pool = pool(workers);
        assert_eq!(pool.spawner().enter(|| fibonacci(22)).unwrap(), 17_711);
    }
}

#[test]
fn reaching_the_cap_on_spares_is_reported() {
    let (sender, warnings) = mpsc::channel();
    let policy = WaitPolicy::default().on_warning(move |it| sender.send(it.to_string()).unwrap());
    let options = Pool::builder().workers(1).max_spares(2).wait_policy(policy);
    let pool = options.build().unwrap();
    let (gate, opened) = Token::pending();
    let spawn = |opened: Token| pool.spawner().spawn(move || opened.wait());
    let tasks: Vec<_> = (0..5).map(|_| spawn(opened.clone())).collect();
    let warning = warnings.recv().unwrap();
    assert!(warning.contains("cap of 2 spare threads"), "{warning}");
    gate.resolve(());
    assert!(tasks.iter().all(|task| task.wait().is_ok()));
}

#[test]
fn a_task_that_keeps_spawning_starves_no_other() {
    fn respawn(stop: Token) {
        if !stop.is_resolved() {
            task::spawn(move || {
                respawn(stop);
                Ok(())
            });
        }
    }
    let (pool, (finish, stop)) = (pool(1), Token::pending());
    pool.spawner().enter(|| respawn(stop));
    let other = pool.spawner().spawn(|| Ok(()));
    let outcome = other.wait_until(far());
    finish.resolve(());
    outcome.unwrap();
}

#[test]
fn more_spawning_threads_than_deques_are_served() {
    let (pool, together) = (pool(2), Barrier::new(100));
    let spawn_and_wait = || {
        let task = pool.spawner().spawn(|| Ok(1));
        together.wait();
        *task.wait().unwrap()
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..100).map(|_| scope.spawn(spawn_and_wait)).collect();
        assert_eq!(
            threads
                .into_iter()
                .map(|it| it.join().unwrap())
                .sum::<i32>(),
            100
        );
    });
}

#[test]
fn shutting_down_waits_for_queued_tasks_and_those_that_they_start() {
    let (pool, ran) = (pool(2), Counter::default());
    for _ in 0..1000 {
        let ran = ran.clone();
        pool.spawner()
            .spawn(|| Ok(task::spawn(move || Ok(ran.bump()))));
    }
    drop(pool);
    assert_eq!(ran.get(), 1000);
}

#[test]
fn shutting_down_waits_for_a_task_that_its_waiter_is_running() {
    let (pool, ended) = (pool(1), Counter::default());
    let release = occupy(&pool);
    let (begin, begun) = Token::pending();
    let (spawner, end) = (pool.spawner().clone(), ended.clone());
    let slow = move || {
        begin.resolve(());
        thread::sleep(Duration::from_millis(30));
        Ok(end.bump())
    };
    thread::spawn(move || spawner.spawn(slow).wait().copied());
    begun.wait().unwrap();
    drop((release, pool));
    assert_eq!(ended.get(), 1);
}

#[test]
fn tasks_that_race_with_a_shutdown_run_or_fail_as_closed() {
    for _ in 0..100 {
        let pool = pool(2);
        let spawner = pool.spawner().clone();
        let spawning = thread::spawn(move || {
            loop {
                let task = spawner.spawn(|| Ok(()));
                if let Err(error) = task.wait_until(far()) {
                    return error.kind();
                }
                thread::sleep(Duration::from_micros(100));
            }
        });
        drop(pool);
        assert_eq!(spawning.join().unwrap(), ErrorKind::Closed);
    }
}

#[test]
fn a_pool_can_be_dropped_by_its_own_task() {
    let pool = pool(1);
    let spawner = pool.spawner().clone();
    let dropped = spawner.spawn(move || {
        drop(pool);
        Ok(())
    });
    dropped.wait_until(far()).unwrap();
}

struct Mailbox(mpsc::Sender<Job>);

impl Executor for Mailbox {
    fn execute(&self, job: Job) {
        self.0.send(job).unwrap();
    }

    fn worker_count(&self) -> usize {
        5
    }
}

#[test]
fn an_embedders_executor_runs_tasks_which_inherit_it() {
    let (sender, jobs) = mpsc::channel();
    let outer = Spawner::new(Mailbox(sender)).spawn(|| {
        Ok(task::spawn(|| {
            Ok(Spawner::current().unwrap().worker_count())
        }))
    });
    assert!(outer.try_get().is_none());
    jobs.try_iter().for_each(Job::run);
    assert_eq!(outer.wait().unwrap().wait().unwrap(), &5);
}

#[test]
fn a_job_that_its_executor_drops_is_abandoned() {
    let (sender, jobs) = mpsc::channel();
    let task = Spawner::new(Mailbox(sender)).spawn(|| Ok(()));
    drop(jobs);
    assert_eq!(task.wait().unwrap_err().kind(), ErrorKind::Abandoned);
}
