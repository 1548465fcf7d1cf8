//! Ranks that are stopped, and wake later.

use std::time::{Duration, Instant};

use roundel::ErrorKind::Timeout;
use roundel::Reduce;
use roundel::collective::{Op, Route};

use super::harness::{Part, finish, patient, pause, say, scene};
use super::tools::assert_works;
use crate::conformance::{assert_error, side_channel};

#[test]
fn the_warning_and_the_timeout_say_what_a_stopped_rank_last_did() {
    const LAST: &str = "for rank 1: rank 1 last entered all-reduce (sum) of i32[100]";
    let play = |part: Part| {
        let policy = patient()
            .warn_after(Duration::from_millis(10))
            .on_warning(|warning| {
                if warning.message.starts_with("barrier") {
                    say(warning);
                }
            });
        let comm = part.try_join(policy).unwrap();
        assert_works(&comm);
        say("ready");
        pause();
        let op = Op::barrier().deadline(Instant::now() + Duration::from_millis(500));
        assert_error(
            &comm.run::<u8>(&op, &[], &mut []).unwrap_err(),
            Timeout,
            &[1],
            LAST,
        );
    };
    scene(play, |stage| {
        let [waiter, stopped] = [0, 1].map(|rank| stage.start(rank, 2));
        waiter.expect("ready");
        stopped.expect("ready");
        stopped.stop();
        waiter.resume();
        assert!(waiter.hear().contains(LAST));
        waiter.finish();
        stopped.wake();
        stopped.resume();
        stopped.finish();
    });
}

#[test]
fn a_rank_that_is_stopped_and_woken_in_a_wait_goes_on() {
    let play = |part: Part| {
        let comm = part.join();
        say("ready");
        match part.rank {
            0 => {
                pause();
                comm.send(Route::rank(1).tag(3), &[5]).unwrap();
            }
            _ => assert_eq!(
                comm.receive(Route::rank(0).tag(3), &mut [0]).unwrap().count,
                1
            ),
        }
        assert_works(&comm);
    };
    scene(play, |stage| {
        let ranks = stage.start_all(2);
        ranks.iter().for_each(|rank| rank.expect("ready"));
        ranks[1].stop();
        ranks[0].resume();
        ranks[1].wake();
        finish(ranks);
    });
}

#[test]
fn a_rank_that_is_stopped_while_joining_is_named() {
    let play = |part: Part| {
        let limit = (part.rank == 2).then_some(Duration::from_secs(2));
        let policy = limit.map_or(patient(), |limit| patient().fail_after(limit));
        let error = part.try_join(policy).unwrap_err();
        assert_error(&error, Timeout, &[1], "arrived, and then stopped answering");
    };
    scene(play, |stage| {
        let [host, stopped] = [0, 1].map(|rank| stage.start(rank, 3));
        stopped.wait_until_admitted();
        stopped.stop();
        finish([stage.start(2, 3), host]);
        stopped.wake();
        stopped.finish();
    });
}

/// Rank 2 has come, but rank 0 cannot let it in.
#[test]
fn a_stopped_rank_0_is_blamed_by_every_rank_and_blames_no_other() {
    let play = |part: Part| {
        let limit = (part.rank != 0).then_some(Duration::from_secs(2));
        let policy = limit.map_or(patient(), |limit| patient().fail_after(limit));
        assert_error(
            &part.try_join(policy).unwrap_err(),
            Timeout,
            &[0],
            "stopped",
        );
    };
    scene(play, |stage| {
        let host = stage.start(0, 3);
        host.wait_until_admitted();
        let early = stage.start(1, 3);
        early.wait_until_admitted();
        host.stop();
        finish([stage.start(2, 3), early]);
        host.wake();
        host.finish();
    });
}

/// Rank 2 says that it is ready and then gives up, and rank 0 wakes to read only the first.
#[test]
fn a_rank_that_gives_up_at_the_end_of_a_join_is_not_waited_for() {
    let play = |part: Part| {
        let limit = (part.rank == 2).then_some(Duration::from_secs(2));
        let policy = limit.map_or(patient(), |limit| patient().fail_after(limit));
        let error = (part.try_join(policy).and_then(|comm| comm.barrier())).unwrap_err();
        assert!(
            error.to_string().contains("rank 2 of 3 has waited"),
            "{error}"
        );
        say("failed");
        pause();
    };
    scene(play, |stage| {
        let [host, last] = [0, 2].map(|rank| stage.start(rank, 3));
        last.wait_until_admitted();
        last.stop();
        let other = stage.start(1, 3);
        other.wait_until_admitted();
        // Most runs then find rank 0 waiting for rank 2. Either order must work.
        std::thread::sleep(Duration::from_millis(200));
        host.stop();
        last.wake();
        last.expect("failed");
        host.wake();
        host.expect("failed");
        other.expect("failed");
        let ranks = [host, other, last];
        ranks.iter().for_each(|rank| rank.resume());
        finish(ranks);
    });
}

/// Rank 2 is stopped while it folds into the others' heaps, and will finish that when it wakes.
#[test]
fn a_rank_that_is_stopped_in_the_heap_ends_every_group_and_is_not_waited_for() {
    let play = |part: Part| {
        let comm = part.join();
        let (side, mut data) = (side_channel(&comm), comm.allocate::<f32>(4 << 20).unwrap());
        let mut old = comm.allocate::<f32>(1 << 16).unwrap();
        let error = std::thread::scope(|scope| {
            if part.rank == 0 {
                scope.spawn(|| {
                    pause();
                    // An abort would end the side group too.
                    let past = Route::rank(2).deadline(Instant::now());
                    comm.send(past, &[0u8; 1 << 16]).unwrap_err();
                });
            }
            comm.all_reduce(&mut data, Reduce::Sum).unwrap();
            say("folding");
            std::iter::repeat_with(|| comm.all_reduce(&mut data, Reduce::Sum)).find_map(Result::err)
        });
        assert_error(&error.unwrap(), Timeout, &[2], "timed out");
        if part.rank != 2 {
            let (survivors, data) = (comm.group(&[0, 1], "").unwrap(), &mut old[..]);
            data.fill(part.rank as f32 + 1.0);
            survivors.all_reduce(data, Reduce::Sum).unwrap();
            assert!(data.iter().all(|&sum| sum == 3.0));
        }
        match side.allocate::<u8>(1) {
            Ok(_) => say("not caught"),
            Err(error) => {
                assert_error(&error, Timeout, &[2], "is stuck in the shared heap");
                say("caught");
            }
        }
    };
    scene(play, |stage| {
        let caught = (0..50).any(|attempt| {
            let stage = stage.with_new_job();
            let [lender, other, borrower] = [0, 1, 2].map(|rank| stage.start(rank, 3));
            lender.expect("folding");
            other.expect("folding");
            borrower.expect("folding");
            std::thread::sleep(Duration::from_millis(attempt));
            borrower.stop();
            lender.resume();
            let verdict = lender.hear();
            borrower.wake();
            finish([lender, other, borrower]);
            verdict == "caught"
        });
        assert!(caught);
    });
}
