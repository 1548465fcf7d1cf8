//! What keyed rounds and standing rounds have in common. Every test here runs on both.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{Receiver, channel};
use std::sync::{Arc, Mutex};
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use roundel::meet::{Rendezvous, Round, Standing};
use roundel::{Error, ErrorKind, WaitPolicy, Warning};

use crate::{assert_error, in_millis, on_threads};

/// A group's way into its next round.
trait Group: Sync {
    type Key: Eq + Sync;

    /// Whom rank 1 of 3 names when it comes after a timeout: on a key, it opens a round of its own.
    const BLAMED_BY_LATECOMER: &[usize];

    fn new(table: &Rendezvous<&'static str>, size: usize) -> Self;
    fn round(&self, rank: usize) -> Round<'_, Self::Key>;
}

impl Group for (Rendezvous<&'static str>, usize) {
    type Key = &'static str;
    const BLAMED_BY_LATECOMER: &[usize] = &[0, 2];

    fn new(table: &Rendezvous<&'static str>, size: usize) -> Self {
        (table.clone(), size)
    }

    fn round(&self, rank: usize) -> Round<'_, Self::Key> {
        self.0.round(&"the key", rank, self.1)
    }
}

impl Group for Vec<Standing> {
    type Key = ();
    const BLAMED_BY_LATECOMER: &[usize] = &[1];

    fn new(table: &Rendezvous<&'static str>, size: usize) -> Self {
        let stand = |rank| table.standing_until(&"the key", rank, size, in_millis(600_000));
        on_threads(size, |rank| stand(rank).unwrap())
    }

    fn round(&self, rank: usize) -> Round<'_, ()> {
        self[rank].round()
    }
}

macro_rules! on_both {
    ($($name:ident,)*) => {
        mod keyed {
            $(#[test] fn $name() { super::$name::<(super::Rendezvous<_>, usize)>() })*
        }
        mod standing {
            $(#[test] fn $name() { super::$name::<Vec<super::Standing>>() })*
        }
    };
}

fn plain<G: Group>(size: usize) -> G {
    G::new(&Rendezvous::new("the name"), size)
}

/// A group whose every wait warns at once, which tells a test that a rank has joined.
fn watched<G: Group>(size: usize) -> (G, Rendezvous<&'static str>, Receiver<Warning>) {
    let (sender, warnings) = channel();
    let policy = WaitPolicy::default()
        .warn_after(Duration::ZERO)
        .on_warning(move |warning| drop(sender.send(warning.clone())));
    let table = Rendezvous::with_wait_policy("the name", policy);
    let group = G::new(&table, size);
    warnings.try_iter().for_each(drop);
    (group, table, warnings)
}

fn one_leader_sees_values_in_rank_order_and_all_share_its_result<G: Group>() {
    let (group, calls) = (plain::<G>(11), AtomicUsize::new(0));
    let results = on_threads(11, |thread| {
        let rank = 10 - thread;
        let word = rank.to_string();
        group
            .round(rank)
            .meet(word.as_str(), |words| {
                calls.fetch_add(1, SeqCst);
                Ok(words.join(" "))
            })
            .unwrap()
    });
    assert_eq!(*results[0], "0 1 2 3 4 5 6 7 8 9 10");
    assert!(
        results
            .iter()
            .all(|result| Arc::ptr_eq(result, &results[0]))
    );
    assert_eq!(calls.into_inner(), 1);
}

fn the_last_to_arrive_leads_and_values_are_borrowed<G: Group>() {
    let (group, _, warnings) = watched::<G>(2);
    let values = [vec![1_u8; 3], vec![2; 5]];
    let meet = |rank: usize| {
        group.round(rank).meet(&values[rank][..], |all| {
            Ok((rank, all[0].as_ptr().addr(), all[1].as_ptr().addr()))
        })
    };
    scope(|scope| {
        scope.spawn(|| meet(1).unwrap());
        warnings.recv().unwrap();
        assert_eq!(
            *meet(0).unwrap(),
            (0, values[0].as_ptr().addr(), values[1].as_ptr().addr())
        );
    });
}

fn all_get_the_leaders_error<G: Group>() {
    let group = plain::<G>(3);
    for result in on_threads(3, |rank| {
        group.round(rank).run::<u8>(|| Err(Error::other("no")))
    }) {
        assert_eq!(result.unwrap_err().to_string(), "no");
    }
}

fn nobody_passes_a_barrier_before_all_arrive<G: Group>() {
    let (group, arrivals) = (plain::<G>(4), AtomicUsize::new(0));
    on_threads(4, |rank| {
        for step in 1..=200 {
            arrivals.fetch_add(1, SeqCst);
            group.round(rank).barrier().unwrap();
            assert!(arrivals.load(SeqCst) >= 4 * step);
        }
    });
}

fn a_single_participant_leads_at_once<G: Group>() {
    let group = plain::<G>(1);
    let result = group
        .round(0)
        .deadline(Instant::now())
        .meet(&4, |all| Ok(all[0] + 1));
    assert_eq!(*result.unwrap(), 5);
}

fn back_to_back_rounds_never_mix<G: Group>() {
    let group = plain::<G>(3);
    on_threads(3, |rank| {
        for step in 0..500 {
            let seen = group
                .round(rank)
                .meet(&step, |all| Ok([*all[0], *all[1], *all[2]]));
            assert_eq!(*seen.unwrap(), [step; 3]);
        }
    });
}

fn the_key_is_free_before_the_function_starts<G: Group>() {
    let group = plain::<G>(2);
    let nested = || Ok(on_threads(2, |rank| group.round(rank).barrier().is_ok()));
    for result in on_threads(2, |rank| group.round(rank).run(nested)) {
        assert_eq!(*result.unwrap(), [true, true]);
    }
}

fn a_duplicate_rank_fails_all_who_joined<G: Group>() {
    let group = plain::<G>(3);
    for result in on_threads(2, |_| group.round(1).barrier()) {
        let error = result.unwrap_err();
        assert_error(
            &error,
            ErrorKind::Mismatch,
            &["the name", "the key", "claim rank 1"],
        );
        assert_eq!(error.ranks(), [1]);
    }
}

fn disagreeing_on_types_or_form_fails_all_who_joined<G: Group>() {
    let group = plain::<G>(2);
    for (case, named) in ["brings u64", "expects i8", "Barrier"]
        .into_iter()
        .enumerate()
    {
        for result in on_threads(2, |rank| match (rank, case) {
            (0, _) => group.round(0).run(|| Ok(())).map(drop),
            (_, 0) => group.round(1).meet(&1_u64, |_| Ok(())).map(drop),
            (_, 1) => group.round(1).run(|| Ok(1_i8)).map(drop),
            _ => group.round(1).barrier(),
        }) {
            let error = result.unwrap_err();
            assert_error(
                &error,
                ErrorKind::Mismatch,
                &[named, "brings () and expects ()"],
            );
            assert_eq!(error.ranks(), [0, 1]);
        }
    }
}

fn a_timeout_names_the_rendezvous_and_the_missing_ranks<G: Group>() {
    let (group, deadline) = (plain::<G>(6), in_millis(5));
    let error = group.round(1).deadline(deadline).barrier().unwrap_err();
    assert!(Instant::now() >= deadline);
    assert_error(
        &error,
        ErrorKind::Timeout,
        &["the name", "the key", "ranks 0, 2-5"],
    );
    assert_eq!(error.ranks(), [0, 2, 3, 4, 5]);
}

fn the_policy_limits_a_round_that_has_no_deadline<G: Group>() {
    let policy = WaitPolicy::default().fail_after(Duration::from_millis(5));
    let group = G::new(&Rendezvous::with_wait_policy("the name", policy), 2);
    assert_eq!(group.round(0).barrier().unwrap_err().ranks(), [1]);
}

fn the_first_to_time_out_fails_all_and_frees_the_key<G: Group>() {
    let (group, _, warnings) = watched::<G>(3);
    scope(|scope| {
        let patient = scope.spawn(|| group.round(0).barrier());
        warnings.recv().unwrap();
        let error = group.round(2).deadline(in_millis(1)).barrier().unwrap_err();
        assert_eq!(error.ranks(), [1]);
        assert_eq!(
            patient.join().unwrap().unwrap_err().to_string(),
            error.to_string()
        );
    });
    let latecomer = group
        .round(1)
        .deadline(Instant::now())
        .barrier()
        .unwrap_err();
    assert_eq!(latecomer.kind(), ErrorKind::Timeout);
    assert_eq!(latecomer.ranks(), G::BLAMED_BY_LATECOMER);
    on_threads(3, |rank| group.round(rank).barrier().unwrap());
}

fn a_round_either_runs_for_all_or_fails_for_all<G: Group>() {
    let (group, runs) = (plain::<G>(2), AtomicUsize::new(0));
    let successes = on_threads(2, |rank| {
        (0..2000)
            .filter(|attempt| {
                let deadline = Instant::now() + Duration::from_micros(attempt % 20);
                group
                    .round(rank)
                    .deadline(deadline)
                    .run(|| Ok(runs.fetch_add(1, SeqCst)))
                    .is_ok()
            })
            .count()
    });
    assert_eq!(successes, [runs.into_inner(); 2]);
}

fn a_sealed_round_is_awaited_past_the_deadline<G: Group>() {
    let group = plain::<G>(2);
    let results = on_threads(2, |rank| {
        loop {
            let deadline = in_millis(10);
            let slow = || {
                sleep(Duration::from_millis(30));
                Ok(7)
            };
            if let Ok(result) = group.round(rank).deadline(deadline).run(slow) {
                assert!(Instant::now() > deadline);
                break *result;
            }
        }
    });
    assert_eq!(results, [7, 7]);
}

fn a_panicking_leader_gives_everyone_an_error<G: Group>() {
    let group = plain::<G>(3);
    for result in on_threads(3, |rank| group.round(rank).run::<u8>(|| panic!("oh dear"))) {
        assert_error(
            &result.unwrap_err(),
            ErrorKind::Panicked,
            &["leader", "oh dear"],
        );
    }
    on_threads(3, |rank| group.round(rank).barrier().unwrap());
}

fn a_warning_names_late_participants_and_the_wait_goes_on<G: Group>() {
    let (group, _, warnings) = watched::<G>(2);
    scope(|scope| {
        scope.spawn(|| group.round(0).barrier().unwrap());
        let warning = warnings.recv().unwrap();
        assert_eq!(warning.ranks, [1]);
        assert!(
            warning.message.contains("the name") && warning.message.contains("rank 1 to arrive")
        );
        group.round(1).barrier().unwrap();
    });
}

fn a_warning_says_when_the_leader_is_late<G: Group>() {
    let (sender, warnings) = channel();
    let policy = WaitPolicy::default()
        .warn_after(Duration::from_millis(20))
        .on_warning(move |warning| drop(sender.send(warning.message.clone())));
    let group = G::new(&Rendezvous::with_wait_policy("the name", policy), 2);
    let warnings = Mutex::new(warnings);
    warnings.lock().unwrap().try_iter().for_each(drop);
    // The leader outlasts the other's warning, which blames a participant if one came late.
    let lead = || Ok(warnings.lock().unwrap().recv().unwrap());
    on_threads(2, |rank| {
        while !group.round(rank).run(lead).unwrap().contains("leader") {}
    });
}

fn abort_fails_waiting_and_later_rounds_with_the_first_cause<G: Group>() {
    let (group, table, warnings) = watched::<G>(3);
    scope(|scope| {
        let waiter = scope.spawn(|| group.round(0).barrier());
        warnings.recv().unwrap();
        table.abort(Error::other("rank 2 died").with_ranks([2]));
        assert_eq!(waiter.join().unwrap().unwrap_err().ranks(), [2]);
    });
    table.abort(Error::other("another cause"));
    assert_eq!(
        group.round(1).barrier().unwrap_err().to_string(),
        "rank 2 died"
    );
    assert_eq!(
        table.standing(&"new", 0, 1).unwrap_err().to_string(),
        "rank 2 died"
    );
}

fn abort_lets_a_running_leader_finish<G: Group>() {
    let (group, table, _) = watched::<G>(2);
    let lead = || {
        table.abort(Error::other("late"));
        Ok(7)
    };
    assert_eq!(
        on_threads(2, |rank| *group.round(rank).run(lead).unwrap()),
        [7, 7]
    );
}

on_both! {
    one_leader_sees_values_in_rank_order_and_all_share_its_result,
    the_last_to_arrive_leads_and_values_are_borrowed,
    all_get_the_leaders_error,
    nobody_passes_a_barrier_before_all_arrive,
    a_single_participant_leads_at_once,
    back_to_back_rounds_never_mix,
    the_key_is_free_before_the_function_starts,
    a_duplicate_rank_fails_all_who_joined,
    disagreeing_on_types_or_form_fails_all_who_joined,
    a_timeout_names_the_rendezvous_and_the_missing_ranks,
    the_policy_limits_a_round_that_has_no_deadline,
    the_first_to_time_out_fails_all_and_frees_the_key,
    a_round_either_runs_for_all_or_fails_for_all,
    a_sealed_round_is_awaited_past_the_deadline,
    a_panicking_leader_gives_everyone_an_error,
    a_warning_names_late_participants_and_the_wait_goes_on,
    a_warning_says_when_the_leader_is_late,
    abort_fails_waiting_and_later_rounds_with_the_first_cause,
    abort_lets_a_running_leader_finish,
}
