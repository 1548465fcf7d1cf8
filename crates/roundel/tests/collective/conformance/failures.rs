//! Timeouts, warnings, departures and aborts.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use roundel::ErrorKind::{Abandoned, Cancelled, Panicked, Timeout};
use roundel::collective::{Op, Route};
use roundel::tensor::Reduce;
use roundel::{Error, WaitPolicy};

use super::{COUNTS, World, assert_error, pattern, pattern_sum, side_channel};

pub(super) fn soon() -> Instant {
    Instant::now() + Duration::from_millis(20)
}

pub(crate) fn a_timeout_names_the_missing_ranks_and_ends_the_group(world: &dyn World) {
    for count in COUNTS {
        world.run(3, |comm| {
            let side = side_channel(&comm);
            comm.broadcast(&mut [0u8; 2], 1).unwrap();
            let (op, mut data) = (Op::all_reduce(Reduce::Sum), pattern(comm.rank(), count));
            if comm.rank() == 0 {
                comm.run_in_place(&op.clone().deadline(soon()), &mut data)
                    .unwrap_err();
            }
            side.barrier().unwrap();
            let error = comm.run_in_place(&op, &mut data).unwrap_err();
            let text = "for ranks 1, 2: ranks 1, 2 last entered broadcast of u8[2] with root 1";
            assert_error(&error, Timeout, &[1, 2], text);
            assert!(data == pattern(comm.rank(), count));
            assert_error(&comm.send(0, &[1]).unwrap_err(), Timeout, &[1, 2], text);
        });
    }
}

pub(crate) fn a_timeout_says_what_a_blocked_rank_is_waiting_for(world: &dyn World) {
    world.run(2, |comm| {
        // Rank 1 may not have reached its receive by the deadline: if so, try again.
        let seen = (0..500).any(|_| {
            let group = side_channel(&comm);
            let error = match comm.rank() {
                0 => group.run_in_place::<u8>(&Op::barrier().deadline(soon()), &mut []),
                _ => group.receive(Route::rank(0).tag(7), &mut [0]).map(drop),
            };
            let text = "rank 1 waited in a receive from rank 0 with tag 7";
            error.unwrap_err().to_string().contains(text)
        });
        assert!(seen);
    });
}

pub(crate) fn a_warning_names_the_missing_rank_and_the_wait_goes_on(world: &dyn World) {
    // Ranks in one process share this list, so only rank 0's warnings are looked at.
    let warnings = Arc::new(Mutex::new(Vec::new()));
    let record = warnings.clone();
    let policy = WaitPolicy::default()
        .warn_after(Duration::from_millis(5))
        .on_warning(move |warning| record.lock().unwrap().push(warning.clone()));
    let warned_of = |call: &str| {
        let start = format!("{call} on rank 0 of 2 has waited");
        let warnings = warnings.lock().unwrap();
        (warnings.iter()).any(|warning| warning.message.starts_with(&start) && warning.ranks == [1])
    };
    world.run_with(2, policy, &|comm| {
        let side = side_channel(&comm);
        if comm.rank() == 1 {
            side.barrier().unwrap();
            comm.broadcast(&mut [5u8], 1).unwrap();
            return comm.send(0, &[6u8]).unwrap();
        }
        let broadcast = comm.start_in_place(&Op::broadcast(1), [0u8]);
        std::thread::scope(|scope| {
            scope.spawn(|| assert_eq!(comm.receive(1, &mut [0u8]).unwrap().count, 1));
            while !(warned_of("broadcast of u8[1] with root 1")
                && warned_of("receive from rank 1 with tag 0"))
            {
                std::thread::sleep(Duration::from_millis(1));
            }
            side.barrier().unwrap();
        });
        assert_eq!(broadcast.wait().unwrap(), [5]);
    });
}

pub(crate) fn a_dropped_rank_fails_its_waiters_by_name(world: &dyn World) {
    world.run(3, |comm| {
        let side = side_channel(&comm);
        // Rank 2 is missing too, until rank 0 has failed.
        if comm.rank() == 0 {
            assert_error(
                &comm.barrier().unwrap_err(),
                Abandoned,
                &[1],
                "rank 1 has left",
            );
        }
        let comm = (comm.rank() != 1).then_some(comm);
        side.barrier().unwrap();
        if let Some(comm) = comm {
            assert_error(&comm.barrier().unwrap_err(), Abandoned, &[1], "was dropped");
        }
    });
}

pub(crate) fn a_panicking_rank_fails_its_waiters(world: &dyn World) {
    world.run(3, |comm| {
        let error = match comm.rank() {
            0 => comm.barrier().unwrap_err(),
            1 => comm.receive(Route::any(), &mut [0]).unwrap_err(),
            _ => {
                let unwind = move || {
                    let _comm = comm;
                    resume_unwind(Box::new(()))
                };
                return drop(catch_unwind(AssertUnwindSafe(unwind)));
            }
        };
        assert_error(
            &error,
            Panicked,
            &[2],
            "rank 2 has left: its thread panicked",
        );
    });
}

pub(crate) fn calls_that_a_rank_completed_succeed_after_it_has_left(world: &dyn World) {
    world.run(4, |comm| {
        for turn in 0..150 {
            let (group, count) = (side_channel(&comm), [3, 5000][turn % 2]);
            let mut data = pattern(comm.rank(), count);
            group.all_reduce(&mut data, Reduce::Sum).unwrap();
            assert!(data == pattern_sum(4, count));
            match (comm.rank() + turn) % 4 {
                0 => drop(group),
                1 => group.abort(Error::other("done")),
                _ => drop(group.barrier().unwrap_err()),
            }
        }
    });
}

pub(crate) fn an_abort_reaches_every_kind_of_wait(world: &dyn World) {
    world.run(5, |comm| {
        let large = vec![0u8; 100_000];
        let error = match comm.rank() {
            0 => comm.barrier().unwrap_err(),
            1 => comm.receive(4, &mut [0]).unwrap_err(),
            2 => comm.send(4, &large).unwrap_err(),
            3 => {
                comm.start_in_place(&Op::barrier(), large)
                    .wait()
                    .unwrap_err()
                    .error
            }
            _ => {
                // Most runs then find the others parked. Either order must work.
                std::thread::sleep(Duration::from_millis(10));
                comm.abort(Error::new(Cancelled, "out of time"));
                comm.abort(Error::other("too late"));
                comm.barrier().unwrap_err()
            }
        };
        assert_error(&error, Cancelled, &[4], "rank 4 aborted: out of time");
    });
}

/// Deadlines and aborts land all over the length of a call. As soon as it returns, a rank overwrites
/// its memory: a late reader would get a wrong sum, and a late writer would be seen.
pub(crate) fn memory_is_left_alone_once_a_call_has_given_up(world: &dyn World) {
    const COUNT: usize = 60_000;
    const POISON: i32 = 0x5a5a_5a5a;
    world.run(3, |comm| {
        let rank = comm.rank();
        let (input, sum) = (pattern(rank, COUNT), pattern_sum(3, COUNT));
        let (sent, poison) = (pattern(1, COUNT), vec![POISON; COUNT]);
        let mut slowest = Duration::ZERO;
        for turn in 0..200u32 {
            let (group, mut data) = (side_channel(&comm), input.clone());
            let began = Instant::now();
            let impatient = turn >= 4 && turn % 3 == rank as u32;
            let patience = slowest * (turn * 7 % 50) / 50;
            let deadline = began
                + if impatient {
                    patience
                } else {
                    Duration::from_secs(60)
                };
            let op = Op::all_reduce(Reduce::Sum).deadline(deadline);
            let route = |rank| Route::rank(rank).deadline(deadline);
            let (outcome, expected) = match (turn % 4, rank) {
                (0, _) => (group.run_in_place(&op, &mut data), &sum),
                (1, 0) => {
                    let outcome = group.receive(route(1), &mut data).map(drop);
                    // It has failed alone, and the send would go on waiting.
                    (
                        outcome.inspect_err(|cause| group.abort(cause.clone())),
                        &sent,
                    )
                }
                (1, 1) => (group.send(route(0), &data), &input),
                (1, _) => (Ok(()), &input),
                (form, _) => {
                    let pending = group.start_in_place(&op, data);
                    if form == 3 && impatient {
                        group.abort(Error::new(Timeout, "impatient"));
                    }
                    let outcome = pending.token().wait();
                    data = pending.wait().unwrap_or_else(|failed| failed.value);
                    (outcome, &sum)
                }
            };
            if turn < 4 {
                slowest = slowest.max(began.elapsed()).min(Duration::from_millis(2));
            }
            match outcome {
                Ok(()) => assert!(data == *expected, "wrong data in turn {turn}"),
                Err(error) => assert_eq!(error.kind(), Timeout, "{error}"),
            }
            data.copy_from_slice(&poison);
            comm.barrier().unwrap();
            assert!(data == poison, "written late in turn {turn}");
        }
    });
}
