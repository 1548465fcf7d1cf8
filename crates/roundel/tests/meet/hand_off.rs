use std::sync::mpsc::channel;
use std::time::{Duration, Instant};

use futures_executor::block_on;
use roundel::meet::{Cancellation, HandOff, Side};
use roundel::task::Pending;
use roundel::{Error, ErrorKind};

use crate::{assert_error, in_millis, on_threads};

type Table = HandOff<&'static str, Vec<u8>, u32>;

const HOUR: u64 = 3_600_000;

fn offer(table: &Table, key: &'static str) -> Pending<Vec<u8>> {
    table.key(key).offer(vec![1, 2, 3], 9)
}

/// The error of an offer that has failed, which must have handed its memory back.
#[track_caller]
fn failure(offer: Pending<Vec<u8>>) -> Error {
    let returned = offer.wait().unwrap_err();
    assert_eq!(returned.value, [1, 2, 3]);
    returned.error
}

#[test]
fn either_side_may_come_first_and_the_lease_is_on_the_producers_own_bytes() {
    let table = Table::new(0);
    for consumer_first in [false, true] {
        let memory = vec![5; 100];
        let address = memory.as_ptr();
        let early = consumer_first.then(|| table.key("k").claim());
        let offer = table.key("k").offer(memory, 42);
        let lease = early
            .unwrap_or_else(|| table.key("k").claim())
            .wait()
            .unwrap();
        assert_eq!((lease.as_ptr(), *lease.metadata()), (address, 42));
        drop(lease);
        let memory = offer.wait().unwrap();
        assert_eq!(memory.as_ptr(), address);
    }
}

#[test]
fn the_producer_is_told_once_and_only_when_the_lease_ends() {
    let (table, (sender, told)) = (Table::new(0), channel());
    let offer = offer(&table, "k");
    offer
        .token()
        .on_ready(move |outcome| sender.send(outcome.is_ok()).unwrap());
    let lease = block_on(table.key("k").claim()).unwrap();
    assert!(told.try_recv().is_err());
    drop(lease);
    assert_eq!(told.iter().collect::<Vec<_>>(), [true]);
}

#[test]
fn a_key_can_be_used_again_while_its_lease_is_out() {
    let table = Table::new(0);
    let first = offer(&table, "k");
    let lease = table.key("k").claim().wait().unwrap();
    let second = table.key("k").offer(vec![4], 0);
    assert_eq!(*table.key("k").claim().wait().unwrap(), [4]);
    assert!(second.wait().is_ok() && !first.token().is_resolved());
    assert_eq!(*lease, [1, 2, 3]);
}

#[test]
fn a_second_party_of_one_side_fails_and_the_first_stays() {
    let table = Table::new(0);
    let (_offer, claim) = (offer(&table, "p"), table.key("c").claim());
    assert_error(
        &failure(offer(&table, "p")),
        ErrorKind::InvalidState,
        &["\"p\"", "producer"],
    );
    let error = table.key("c").claim().wait().unwrap_err();
    assert_error(&error, ErrorKind::InvalidState, &["\"c\"", "consumer"]);
    let _other = offer(&table, "c");
    assert!(claim.wait().is_ok() && table.key("p").claim().wait().is_ok());
}

#[test]
fn the_consumers_error_reaches_the_producer() {
    let table = Table::new(0);
    let offer = offer(&table, "k");
    table
        .key("k")
        .claim()
        .wait()
        .unwrap()
        .fail(Error::other("too short"));
    assert_eq!(failure(offer).to_string(), "too short");
}

#[test]
fn a_panic_during_the_lease_releases_the_producer() {
    let table = Table::new(0);
    let (offer, claim) = (offer(&table, "k"), table.key("k").claim());
    let consumer = std::thread::spawn(|| claim.wait().unwrap()[99]);
    assert!(consumer.join().is_err());
    assert_eq!(failure(offer).kind(), ErrorKind::Panicked);
}

#[test]
fn a_dropped_claim_frees_its_key_or_abandons_its_match() {
    let table = Table::new(0);
    drop(table.key("k").claim());
    let offer = offer(&table, "k");
    assert_eq!(table.list().waiting, [("k", Side::Producer)]);
    drop(table.key("k").claim());
    assert_eq!(failure(offer).kind(), ErrorKind::Abandoned);
}

#[test]
fn abort_fails_waiting_and_later_parties_but_not_leases() {
    let table = Table::new(0);
    let leased = offer(&table, "leased");
    let lease = table.key("leased").claim().wait().unwrap();
    let (waiting, claim) = (offer(&table, "p"), table.key("c").claim());
    table.abort(Error::other("first"));
    table.abort(Error::other("second, on an empty table"));
    let claims = [claim, table.key("later").claim()].map(|claim| claim.wait().unwrap_err());
    let offers = [waiting, offer(&table, "later")].map(failure);
    assert!(
        claims
            .iter()
            .chain(&offers)
            .all(|error| error.to_string() == "first")
    );
    assert_eq!(*lease, [1, 2, 3]);
    drop(lease);
    leased.wait().unwrap();
}

#[test]
fn dropping_the_table_fails_waiting_parties_and_leases_outlive_it() {
    let table = Table::new(4);
    let leased = offer(&table, "leased");
    let lease = table.key("leased").claim().wait().unwrap();
    let (waiting, claim) = (
        offer(&table, "p"),
        table.key("c").deadline(in_millis(HOUR)).claim(),
    );
    drop(table.clone());
    assert!(!claim.token().is_resolved());
    drop(table);
    assert_error(&failure(waiting), ErrorKind::Closed, &["step 4"]);
    assert_eq!(claim.wait().unwrap_err().kind(), ErrorKind::Closed);
    assert_eq!(*lease, [1, 2, 3]);
    drop(lease);
    leased.wait().unwrap();
}

#[test]
fn waiting_parties_can_be_cancelled() {
    let (table, cancellation) = (Table::new(0), Cancellation::new());
    let waiting = table
        .key("p")
        .cancelled_by(&cancellation)
        .offer(vec![1, 2, 3], 0);
    let claim = table.key("c").cancelled_by(&cancellation).claim();
    let _bystander = offer(&table, "other");
    cancellation.cancel();
    assert_error(&failure(waiting), ErrorKind::Cancelled, &["\"p\""]);
    assert_error(&claim.wait().unwrap_err(), ErrorKind::Cancelled, &["\"c\""]);
    assert_eq!(table.list().waiting, [("other", Side::Producer)]);
}

#[test]
fn cancelling_beforehand_fails_the_call_even_if_it_could_match() {
    let (table, cancellation) = (Table::new(0), Cancellation::new());
    let _offer = offer(&table, "k");
    cancellation.cancel();
    let claim = table.key("k").cancelled_by(&cancellation).claim();
    assert_error(
        &claim.token().try_get().unwrap().unwrap_err(),
        ErrorKind::Cancelled,
        &["\"k\""],
    );
    assert_eq!(table.list().waiting, [("k", Side::Producer)]);
}

#[test]
fn cancelling_after_the_match_does_nothing_and_no_record_is_kept() {
    let (table, cancellation) = (Table::new(0), Cancellation::new());
    let claim = table.key("k").cancelled_by(&cancellation).claim();
    assert!(format!("{cancellation:?}").contains("waiting: 1"));
    let (matched, _next) = (offer(&table, "k"), offer(&table, "k"));
    assert!(format!("{cancellation:?}").contains("waiting: 0"));
    cancellation.cancel();
    assert_eq!(*claim.wait().unwrap(), [1, 2, 3]);
    assert!(matched.wait().is_ok() && table.list().waiting.len() == 1);
}

#[test]
fn deadlines_expire_in_order_with_nobody_blocked_on_them() {
    let (table, (sender, expired)) = (Table::new(0), channel());
    let _distant = table.key("distant").deadline(in_millis(HOUR)).claim();
    let deadline = in_millis(20);
    let waiting = table.key("p").deadline(deadline).offer(vec![1, 2, 3], 0);
    let claim = table.key("c").deadline(deadline).claim();
    claim
        .token()
        .on_ready(move |_| sender.send(Instant::now()).unwrap());
    assert!(expired.recv().unwrap() >= deadline);
    assert_eq!(table.list().waiting, [("distant", Side::Consumer)]);
    assert_error(
        &failure(waiting),
        ErrorKind::Timeout,
        &["\"p\"", "producer"],
    );
    assert_error(
        &claim.wait().unwrap_err(),
        ErrorKind::Timeout,
        &["\"c\"", "consumer"],
    );
}

#[test]
fn deadlines_still_expire_after_the_table_has_been_idle() {
    let table = Table::new(0);
    for idle in [120, 0] {
        let error = table
            .key("k")
            .deadline(in_millis(2))
            .claim()
            .wait()
            .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Timeout);
        std::thread::sleep(Duration::from_millis(idle));
    }
}

#[test]
fn a_deadline_never_takes_back_a_lease_and_a_timed_wait_leaves_the_claim() {
    let table = Table::new(0);
    let claim = table.key("k").claim();
    assert_eq!(
        claim.wait_until(in_millis(1)).unwrap_err().kind(),
        ErrorKind::Timeout
    );
    let offer = table.key("k").deadline(in_millis(1)).offer(vec![8], 0);
    let lease = claim.wait().unwrap();
    assert!(
        table
            .key("later")
            .deadline(in_millis(5))
            .claim()
            .wait()
            .is_err()
    );
    assert!(*lease == [8] && !offer.token().is_resolved());
}

#[test]
fn expiry_is_atomic_against_a_match() {
    let table = HandOff::<u64, u64>::new(0);
    let matched = on_threads(2, |side| {
        let attempt = |&key: &u64| {
            let terms = table
                .key(key)
                .deadline(Instant::now() + Duration::from_micros(key % 200));
            match side {
                0 => terms.offer(key, ()).wait().is_ok(),
                _ => terms.claim().wait().is_ok_and(|lease| *lease == key),
            }
        };
        (0..500).filter(attempt).collect::<Vec<_>>()
    });
    assert_eq!(matched[0], matched[1]);
    assert_eq!(table.list().waiting, []);
}

#[test]
fn a_wrong_incarnation_fails_the_consumer_and_leaves_the_offer() {
    let table = Table::new(0);
    let early = table.key("k").incarnation(1).claim();
    let _offer = table.key("k").incarnation(2).offer(vec![], 0);
    for claim in [early, table.key("k").incarnation(1).claim()] {
        assert_error(
            &claim.wait().unwrap_err(),
            ErrorKind::Mismatch,
            &["incarnation 1", "found 2"],
        );
    }
    table.key("k").incarnation(2).claim().wait().unwrap();
    let _offer = table.key("k").incarnation(3).offer(vec![], 0);
    table.key("k").claim().wait().unwrap();
}

#[test]
fn waiting_keys_are_listed_oldest_first_with_the_step() {
    let table = Table::new(12);
    let _waiting = (
        offer(&table, "z"),
        table.key("a").claim(),
        offer(&table, "m"),
    );
    let listing = table.list();
    assert_eq!(listing.step, 12);
    assert_eq!(
        listing.waiting,
        [
            ("z", Side::Producer),
            ("a", Side::Consumer),
            ("m", Side::Producer)
        ]
    );
}

#[test]
fn a_waiter_may_use_the_table_that_woke_it() {
    let (table, (sender, lists)) = (Table::new(0), channel());
    let (claim, theirs) = (table.key("k").claim(), table.clone());
    claim
        .token()
        .on_ready(move |_| sender.send(theirs.list().waiting).unwrap());
    let _offer = offer(&table, "k");
    assert_eq!(lists.recv().unwrap(), []);
}

#[test]
fn a_waiter_may_block_on_a_party_that_fails_along_with_its_own() {
    let endings: [fn(&Table, &Cancellation); 2] = [
        |table, _| table.abort(Error::new(ErrorKind::Cancelled, "stop")),
        |_, cancellation| cancellation.cancel(),
    ];
    for end in endings {
        let (table, cancellation) = (Table::new(0), Cancellation::new());
        let claims = ["a", "b"].map(|key| table.key(key).cancelled_by(&cancellation).claim());
        let (seen, outcomes) = channel();
        for (own, other) in [(0, 1), (1, 0)] {
            let (seen, other) = (seen.clone(), claims[other].token().clone());
            let waiter = move |_| seen.send(other.wait_until(in_millis(5000))).unwrap();
            claims[own].token().on_ready(waiter);
        }
        end(&table, &cancellation);
        for outcome in outcomes.iter().take(2) {
            assert_error(&outcome.unwrap_err(), ErrorKind::Cancelled, &[]);
        }
    }
}

#[test]
fn a_key_that_cannot_be_printed_does_not_stop_a_cancellation() {
    #[derive(PartialEq, Eq, Hash)]
    struct Unprintable(u8);
    impl std::fmt::Debug for Unprintable {
        fn fmt(&self, _: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            std::panic::resume_unwind(Box::new(()))
        }
    }
    let (table, cancellation) = (HandOff::<_, u8>::new(0), Cancellation::new());
    let claims = [0, 1].map(|n| {
        table
            .key(Unprintable(n))
            .cancelled_by(&cancellation)
            .claim()
    });
    cancellation.cancel();
    assert!(claims.iter().all(|claim| claim.token().is_resolved()));
}
