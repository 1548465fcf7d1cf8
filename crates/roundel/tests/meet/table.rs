//! What is particular to keys, and to forming and leaving a standing group.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::channel;
use std::thread::scope;
use std::time::{Duration, Instant};

use roundel::meet::{MAX_PARTICIPANTS, Rendezvous};
use roundel::{Error, ErrorKind, WaitPolicy};

use crate::{assert_error, in_millis, on_threads};

/// A key whose values all collide, and which cannot be printed.
#[derive(PartialEq, Eq)]
struct Awkward(usize);

impl Hash for Awkward {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

impl fmt::Debug for Awkward {
    fn fmt(&self, _: &mut fmt::Formatter<'_>) -> fmt::Result {
        panic!("unprintable")
    }
}

#[test]
fn different_keys_never_hold_each_other_up_even_when_they_collide() {
    let table = Rendezvous::new("keys");
    let meet = |key, rank, lead: &dyn Fn() -> usize| {
        *table
            .round(&Awkward(key), rank, 2)
            .run(|| Ok(lead()))
            .unwrap()
    };
    // Key 1 is used while key 0's leader is running and key 2 is half full.
    let inner = || on_threads(2, |rank| meet(1, rank, &|| 10))[0] + meet(2, 1, &|| 5);
    let results = on_threads(3, |thread| match thread {
        2 => meet(2, 0, &|| 5),
        rank => meet(0, rank, &inner),
    });
    assert_eq!(results, [15, 15, 5]);
}

#[test]
fn tables_with_one_name_never_interact() {
    let tables = [Rendezvous::new("twin"), Rendezvous::new("twin")];
    let errors = on_threads(2, |rank| {
        (tables[rank]
            .round(&0, rank, 2)
            .deadline(in_millis(20))
            .barrier())
        .unwrap_err()
    });
    assert_eq!((errors[0].ranks(), errors[1].ranks()), (&[1][..], &[0][..]));
    tables[0].abort(Error::other("only the first"));
    tables[1].round(&0, 0, 1).barrier().unwrap();
}

#[test]
fn disagreeing_on_the_size_fails_all_who_joined() {
    let table = Rendezvous::new("sizes");
    for result in on_threads(2, |rank| table.round(&0, rank, 2 + rank).barrier()) {
        let error = result.unwrap_err();
        assert_error(
            &error,
            ErrorKind::Mismatch,
            &["rank 0 expects 2", "rank 1 expects 3"],
        );
        assert_eq!(error.ranks(), [0, 1]);
    }
}

#[test]
fn a_bad_rank_or_size_fails_only_that_caller() {
    let (sender, joined) = channel();
    let policy = (WaitPolicy::default().warn_after(Duration::ZERO))
        .on_warning(move |_| sender.send(()).unwrap());
    let table = Rendezvous::with_wait_policy("bounds", policy);
    scope(|scope| {
        scope.spawn(|| table.round(&0, 0, 2).barrier().unwrap());
        joined.recv().unwrap();
        let too_many = MAX_PARTICIPANTS + 1;
        for (rank, size, found) in [(0, 0, 0), (2, 2, 2), (0, too_many, too_many)] {
            let error = table.round(&0, rank, size).barrier().unwrap_err();
            assert_error(
                &error,
                ErrorKind::InvalidArgument,
                &[&format!("found {found}")],
            );
        }
        table.round(&0, 1, 2).barrier().unwrap();
    });
}

#[test]
fn the_deadline_does_not_move_when_others_arrive() {
    const SIZE: usize = 100_000;
    let table = Rendezvous::new("trickle");
    // Ranks keep arriving, far more often than the limit, until the first one's round has failed.
    scope(|scope| {
        let table = &table;
        let first = scope.spawn(|| table.round(&0, 0, SIZE).deadline(in_millis(50)).barrier());
        let mut arrivals = 0;
        while !first.is_finished() && arrivals < 2000 {
            arrivals += 1;
            scope.spawn(move || table.round(&0, arrivals, SIZE).barrier().unwrap_err());
            std::thread::sleep(Duration::from_millis(10));
        }
        table.abort(Error::other("over"));
        assert_eq!(
            first.join().unwrap().unwrap_err().kind(),
            ErrorKind::Timeout
        );
    });
}

#[test]
fn a_participant_that_panics_while_waiting_leaves_its_round() {
    let policy = WaitPolicy::default().warn_after(Duration::ZERO);
    let table = Rendezvous::with_wait_policy("unwind", policy);
    let wait = || table.round(&Awkward(0), 0, 2).barrier();
    assert!(catch_unwind(AssertUnwindSafe(wait)).is_err());
    // With the seat still there, this would disagree with it on the size.
    table.round(&Awkward(0), 0, 1).barrier().unwrap();
}

#[test]
fn forming_a_standing_group_can_time_out() {
    let table = Rendezvous::new("forming");
    let error = table.standing_until(&0, 0, 2, Instant::now()).unwrap_err();
    assert_eq!(
        (error.kind(), error.ranks()),
        (ErrorKind::Timeout, &[1][..])
    );
}

#[test]
fn leaving_a_standing_group_fails_the_rest_at_once() {
    let table = Rendezvous::new("leaving");
    on_threads(3, |rank| {
        let standing = table.standing(&0, rank, 3).unwrap();
        assert_eq!((standing.rank(), standing.size()), (rank, 3));
        standing.round().barrier().unwrap();
        if rank != 1 {
            let error = standing.round().barrier().unwrap_err();
            assert_error(&error, ErrorKind::Abandoned, &["rank 1 has left"]);
        }
    });
    table.round(&0, 0, 1).barrier().unwrap();
}

#[test]
fn a_latecomer_to_a_standing_group_fails_the_steps_that_it_missed() {
    let table = Rendezvous::new("steps");
    let group = on_threads(3, |rank| table.standing(&0, rank, 3).unwrap());
    for _ in 0..2 {
        let round = group[0].round().deadline(Instant::now());
        assert_eq!(round.barrier().unwrap_err().ranks(), [1, 2]);
    }
    on_threads(3, |rank| {
        for step in if rank == 0 { 2..4 } else { 0..4 } {
            let steps = (group[rank].round()).meet(&step, |all| Ok([0, 1, 2].map(|it| *all[it])));
            match step {
                0 | 1 => assert_error(&steps.unwrap_err(), ErrorKind::Timeout, &["before rank"]),
                _ => assert_eq!(*steps.unwrap(), [step; 3]),
            }
        }
    });
}

#[test]
fn a_standing_group_stays_in_step_after_a_mismatch() {
    let table = Rendezvous::new("steps");
    let group = on_threads(3, |rank| table.standing(&0, rank, 3).unwrap());
    let errors = on_threads(2, |rank| match rank {
        0 => group[0].round().barrier().unwrap_err(),
        _ => group[1].round().run(|| Ok(())).unwrap_err(),
    });
    let late = group[2].round().deadline(Instant::now()).barrier();
    for error in errors.iter().chain([&late.unwrap_err()]) {
        assert_eq!(error.kind(), ErrorKind::Mismatch);
    }
    on_threads(3, |rank| group[rank].round().barrier().unwrap());
}
