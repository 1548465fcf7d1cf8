//! The suite on threads, and what holds only between threads.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::error::Error as _;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use roundel::collective::{Communicator, CommunicatorBuilder, Op, Route};
use roundel::tensor::Reduce;
use roundel::{Error, ErrorKind, WaitPolicy};

use crate::conformance::{World, assert_error};

pub(crate) struct Threads(pub(crate) CommunicatorBuilder);

impl World for Threads {
    fn run_with(&self, size: usize, policy: WaitPolicy, body: &(dyn Fn(Communicator) + Sync)) {
        let ranks = self.0.clone().wait_policy(policy).threads(size).unwrap();
        std::thread::scope(|scope| {
            for comm in ranks {
                scope.spawn(|| body(comm));
            }
        });
    }
}

mod by_default {
    conformance_suite!(super::Threads(super::Communicator::builder()));
}

mod always_staged {
    use roundel::__private::prelude::*;

    conformance_suite!(super::Threads(
        super::Communicator::builder().staging_limit(usize::MAX)
    ));
}

mod in_a_tree {
    use roundel::__private::prelude::*;
    conformance_suite!(super::Threads(super::Communicator::builder().fan_in(2)));
}

mod never_staged {
    use roundel::__private::prelude::*;

    conformance_suite!(super::Threads(
        super::Communicator::builder().staging_limit(0)
    ));
}

#[test]
fn a_closed_rank_is_told_so_and_the_others_that_it_left() {
    let [closed, other] = pair();
    closed.close();
    assert_error(
        &closed.barrier().unwrap_err(),
        ErrorKind::Closed,
        &[0],
        "was closed",
    );
    assert_error(
        &other.barrier().unwrap_err(),
        ErrorKind::Abandoned,
        &[0],
        "was closed",
    );
}

#[test]
fn a_lone_rank_that_receives_from_any_waits_for_itself() {
    let alone = Communicator::threads(1).unwrap().remove(0);
    let route = Route::any().deadline(Instant::now() + Duration::from_millis(1));
    let error = alone.receive(route, &mut [0u8]).unwrap_err();
    assert_error(&error, ErrorKind::Timeout, &[0], "for rank 0");
}

fn pair() -> [Communicator; 2] {
    Communicator::threads(2).unwrap().try_into().unwrap()
}

#[test]
fn the_size_of_a_group_is_limited() {
    for size in [0, Communicator::MAX_THREADS + 1, usize::MAX] {
        let error = Communicator::threads(size).unwrap_err();
        assert_error(
            &error,
            ErrorKind::InvalidArgument,
            &[],
            "expected 1 to 4096 ranks",
        );
    }
}

#[test]
fn the_policy_warns_and_then_fails_a_blocking_call() {
    let (warnings, warned) = std::sync::mpsc::channel();
    let policy = WaitPolicy::default()
        .warn_after(Duration::from_millis(1))
        .fail_after(Duration::from_millis(20))
        .on_warning(move |warning| warnings.send(warning.ranks.clone()).unwrap());
    let ranks = Communicator::builder()
        .wait_policy(policy)
        .threads(4)
        .unwrap();
    let error = ranks[0].barrier().unwrap_err();
    assert_error(
        &error,
        ErrorKind::Timeout,
        &[1, 2, 3],
        "ranks 1-3 had entered no collective",
    );
    assert_eq!(warned.try_iter().collect::<Vec<_>>(), [[1, 2, 3]]);
}

#[test]
fn one_thread_can_start_the_calls_of_many_ranks() {
    let ranks = Communicator::threads(300).unwrap();
    let start =
        |comm: &Communicator| comm.start_in_place(&Op::all_reduce(Reduce::Sum), vec![1; 200]);
    for pending in ranks.iter().map(start).collect::<Vec<_>>() {
        assert_eq!(pending.wait().unwrap(), [300; 200]);
    }
}

#[test]
fn a_waiter_may_block_on_a_call_that_fails_along_with_its_own() {
    let [first, _second] = pair();
    let [earlier, later] = [0, 1].map(|tag| first.start_receive(Route::rank(1).tag(tag), [0u8]));
    let ((seen, outcome), later) = (std::sync::mpsc::channel(), later.token().clone());
    let limit = Instant::now() + Duration::from_secs(5);
    (earlier.token()).on_ready(move |_| seen.send(later.wait_until(limit)).unwrap());
    first.abort(Error::new(ErrorKind::Cancelled, "stop"));
    let error = outcome.recv().unwrap().unwrap_err();
    assert_error(&error, ErrorKind::Cancelled, &[0], "stop");
}

#[test]
fn a_started_call_keeps_its_deadline_behind_another_threads_blocking_call() {
    let (warnings, warned) = std::sync::mpsc::channel();
    let policy = WaitPolicy::default()
        .warn_after(Duration::ZERO)
        .fail_after(None)
        .on_warning(move |_| _ = warnings.send(()));
    let builder = Communicator::builder().wait_policy(policy);
    let ranks = builder.threads(2).unwrap();
    std::thread::scope(|scope| {
        let blocked = scope.spawn(|| ranks[0].barrier());
        warned.recv().unwrap();
        let op = Op::barrier().deadline(Instant::now() + Duration::from_millis(20));
        let started = ranks[0].start_in_place(&op, [0u8; 0]);
        let outcome = started.wait_until(Instant::now() + Duration::from_secs(10));
        ranks[1].abort(Error::new(ErrorKind::Cancelled, "the deadline was missed"));
        for error in [outcome, blocked.join().unwrap()].map(Result::unwrap_err) {
            assert_error(&error, ErrorKind::Timeout, &[1], "timed out");
        }
    });
}

#[test]
fn a_call_made_from_inside_a_blocking_call_still_times_out() {
    let (rank, (seen, outcome)) = (Arc::new(OnceLock::new()), std::sync::mpsc::channel());
    let own: Weak<OnceLock<Communicator>> = Arc::downgrade(&rank);
    let reenter = move |_: &_| {
        let (op, own) = (
            Op::barrier().deadline(Instant::now()),
            own.upgrade().unwrap(),
        );
        _ = seen.send(own.get().unwrap().run::<u8>(&op, &[], &mut []));
    };
    let policy = WaitPolicy::default().warn_after(Duration::ZERO);
    let builder = Communicator::builder().wait_policy(policy.on_warning(reenter));
    let mut ranks = builder.threads(2).unwrap();
    let outer = rank.get_or_init(|| ranks.remove(0)).barrier();
    for error in [outcome.recv().unwrap(), outer].map(Result::unwrap_err) {
        assert_error(&error, ErrorKind::Timeout, &[1], "timed out");
    }
}

/// The blocking call makes the other rank's call end, on this very thread.
#[test]
fn a_callback_can_use_the_rank_whose_blocking_call_ended_its_own() {
    for count in [1, 10_000] {
        let [first, second] = pair().map(Arc::new);
        let (seen, outcome) = std::sync::mpsc::channel();
        let sum = Op::all_reduce(Reduce::Sum).deadline(Instant::now() + Duration::from_secs(20));
        let calls = [count, 1].map(|count| second.start_in_place(&sum, vec![1; count]));
        let (again, op) = (first.clone(), sum.clone());
        calls[0].token().on_ready(move |_| {
            let mut data = [2];
            _ = seen.send(again.run_in_place(&op, &mut data).map(|()| data));
        });
        first.run_in_place(&sum, &mut vec![1; count]).unwrap();
        assert_eq!(outcome.recv().unwrap().unwrap(), [3]);
    }
}

#[test]
fn a_callback_that_blocks_the_progress_thread_holds_up_no_other_call() {
    let [first, _second] = pair().map(Arc::new);
    let soon = || Route::rank(1).deadline(Instant::now() + Duration::from_millis(50));
    let (timed, (seen, outcome)) = (
        first.start_receive(soon(), [0u8]),
        std::sync::mpsc::channel(),
    );
    let again = first.clone();
    timed.token().on_ready(move |_| {
        let receive = again.start_receive(soon(), [0u8]);
        _ = seen.send(receive.wait_until(Instant::now() + Duration::from_secs(20)));
    });
    assert_error(
        &outcome.recv().unwrap().unwrap_err(),
        ErrorKind::Timeout,
        &[1],
        "receive",
    );
}

#[test]
fn many_ranks_match_the_model_and_name_who_is_missing() {
    let world: &dyn World = &Threads(Communicator::builder());
    world.run(37, |comm| {
        for count in [1, 9, 300] {
            crate::conformance::results::check_all(&comm, count);
        }
        let error = comm
            .broadcast(&mut [0], usize::from(comm.rank() == 33))
            .unwrap_err();
        assert_error(&error, ErrorKind::Mismatch, &[33], "rank 33 asked for");
        if comm.rank() != 20 {
            assert_error(
                &comm.barrier().unwrap_err(),
                ErrorKind::Abandoned,
                &[20],
                "rank 20 has left",
            );
        }
    });
}

#[test]
fn the_cause_of_an_abort_keeps_its_type() {
    let [first, second] = pair();
    first.abort(Error::from(std::io::Error::other("disk")));
    assert!(
        second
            .barrier()
            .unwrap_err()
            .source()
            .unwrap()
            .is::<std::io::Error>()
    );
}

#[test]
fn memory_that_nobody_waits_for_is_dropped_when_its_call_ends() {
    struct Fragile(Vec<u8>, #[expect(dead_code)] Arc<()>);
    impl AsMut<[u8]> for Fragile {
        fn as_mut(&mut self) -> &mut [u8] {
            &mut self.0
        }
    }
    impl Drop for Fragile {
        fn drop(&mut self) {
            std::panic::resume_unwind(Box::new(()));
        }
    }
    let ([first, second], alive) = (pair(), Arc::new(()));
    drop(first.start_in_place(&Op::broadcast(0), Fragile(vec![3; 9000], alive.clone())));
    assert_eq!(Arc::strong_count(&alive), 2);
    let mut data = vec![0u8; 9000];
    second.broadcast(&mut data, 0).unwrap();
    assert_eq!(data, [3; 9000]);
    while Arc::strong_count(&alive) > 1 {
        std::thread::yield_now();
    }
}

#[test]
fn small_sends_end_at_once_until_64_mib_are_waiting() {
    let [sender, receiver] = pair();
    let message: Arc<[u8]> = vec![7; 8192].into();
    let send = |_| sender.start_send(1, message.clone());
    let sends: Vec<_> = (0..8300).map(send).collect();
    // They need no receiver, but the progress thread may have taken some over, and be behind.
    assert!(sends[..8192].iter().all(|send| send.token().wait().is_ok()));
    assert!(!sends.last().unwrap().token().is_resolved());

    let other_tag = sender.start_send(Route::rank(1).tag(1), [0u8; 0]);
    receiver
        .receive::<u8>(Route::any().tag(1), &mut [])
        .unwrap();
    other_tag.wait().unwrap();
    let mut data = [0u8; 8192];
    for send in sends {
        assert_eq!(receiver.receive(0, &mut data).unwrap().count, 8192);
        send.wait().unwrap();
    }
}

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise is the same.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise is the same.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_blocking_collective_allocates_nothing() {
    use roundel::__private::prelude::*;

    // Each task for a helper is an allocation.
    let world: &dyn World = &Threads(Communicator::builder().cores(1));
    world.run(2, |comm| {
        let (mut data, mut joined) = (vec![1f32; 20_000], vec![0f32; 40_000]);
        let mut calls = || {
            for count in [1, 100, 20_000] {
                comm.barrier().unwrap();
                comm.all_reduce(&mut data[..count], Reduce::Max).unwrap();
                comm.all_gather(&data[..count], &mut joined[..2 * count])
                    .unwrap();
            }
        };
        let allocations = |_| {
            let before = ALLOCATIONS.get();
            calls();
            ALLOCATIONS.get() - before
        };
        // A wait that a busy machine draws out allocates its record.
        assert_eq!((0..20).map(allocations).min(), Some(0));
    });
}
