//! Models of the races in the rendezvous, the once-flag and the hand-off.

use std::sync::Arc;
use std::time::Instant;

use loom::thread::spawn;

use super::{Cancellation, HandOff, OnceFlag, Rendezvous};
use crate::wait::sync::Checked;
use crate::{Error, ErrorKind};

/// Meets with a deadline that has passed, then reuses the value that it lent.
fn meet_impatiently(table: &Rendezvous<u8>, rank: usize) -> Result<u32, ErrorKind> {
    let value = Checked::new(rank as u32 + 1);
    let sum = |all: &[&Checked]| Ok(all.iter().map(|value| value.get()).sum::<u32>());
    let result = table
        .round(&0, rank, 2)
        .deadline(Instant::now())
        .meet(&value, sum);
    value.set(0);
    result.map(|sum| *sum).map_err(|error| error.kind())
}

#[test]
fn giving_up_races_the_leader() {
    loom::model(|| {
        let table = Rendezvous::new("model");
        let theirs = table.clone();
        let other = spawn(move || meet_impatiently(&theirs, 0));
        let own = meet_impatiently(&table, 1);
        assert!(matches!(own, Ok(3) | Err(ErrorKind::Timeout)));
        assert_eq!(own, other.join().unwrap());
    });
}

#[test]
fn abort_races_a_joiner() {
    loom::model(|| {
        let table = Rendezvous::new("model");
        let theirs = table.clone();
        let waiter = spawn(move || theirs.round(&0_u8, 0, 2).barrier());
        table.abort(Error::other("dead"));
        assert_eq!(waiter.join().unwrap().unwrap_err().to_string(), "dead");
    });
}

#[test]
fn completing_a_flag_publishes_what_the_caller_wrote() {
    loom::model(|| {
        let shared = Arc::new((OnceFlag::new(), Checked::new(0)));
        let theirs = Arc::clone(&shared);
        let caller = spawn(move || {
            let guard = theirs.0.join().unwrap();
            theirs.1.set(1);
            guard.succeed();
        });
        if shared.0.join().is_none() {
            assert_eq!(shared.1.get(), 1);
        }
        caller.join().unwrap();
        assert!(shared.0.is_complete());
    });
}

/// An expiry withdraws an entry by the same path as a cancellation.
#[test]
fn withdrawal_races_a_match() {
    loom::model(|| {
        let (table, cancellation) = (HandOff::new(0), Cancellation::new());
        let offer = table
            .key(0_u8)
            .cancelled_by(&cancellation)
            .offer(Checked::new(7), ());
        let producer = spawn(move || {
            cancellation.cancel();
            let back = offer.wait();
            let leased = back.is_ok();
            back.unwrap_or_else(|returned| returned.value).set(0);
            leased
        });
        let claim = table.key(0).claim();
        let matched = claim.token().is_resolved();
        if matched {
            assert_eq!(claim.wait().unwrap().get(), 7);
        }
        assert_eq!(producer.join().unwrap(), matched);
    });
}

#[test]
fn cancellation_races_an_arrival() {
    loom::model(|| {
        let (table, cancellation) = (HandOff::<u8, u8>::new(0), Cancellation::new());
        let theirs = cancellation.clone();
        let canceller = spawn(move || theirs.cancel());
        let claim = table.key(0).cancelled_by(&cancellation).claim();
        canceller.join().unwrap();
        let outcome = claim.token().try_get().expect("the cancellation was lost");
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Cancelled);
    });
}
