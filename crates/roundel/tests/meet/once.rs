use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use roundel::Error;
use roundel::meet::{OnceFlag, Rendezvous};

use crate::on_threads;

#[test]
fn a_complete_flag_skips_at_once() {
    let flag = OnceFlag::new();
    assert_eq!(flag.call(|| Ok(1)).unwrap(), Some(1));
    assert!(flag.is_complete() && flag.join().is_none());
    assert_eq!(flag.call(|| Ok(2)).unwrap(), None);
}

#[test]
fn the_flag_completes_only_when_nobody_is_in_flight() {
    let flag = OnceFlag::new();
    let straggler = flag.join().unwrap();
    flag.join().unwrap().succeed();
    assert!(!flag.is_complete() && flag.join().is_some());
    drop(straggler);
    assert!(flag.is_complete());
}

#[test]
fn racing_groups_each_join_or_skip_as_a_whole() {
    let (table, flag, runs) = (
        Rendezvous::new("once"),
        OnceFlag::new(),
        AtomicUsize::new(0),
    );
    let joined = on_threads(16 * 8, |thread| {
        let key = thread / 8;
        let meet = || {
            table
                .round(&key, thread % 8, 8)
                .run(|| Ok(runs.fetch_add(1, SeqCst)))
        };
        flag.call(meet).unwrap().is_some()
    });
    assert!(joined.chunks(8).all(|group| group == [group[0]; 8]));
    assert_eq!(
        joined.iter().filter(|&&joined| joined).count(),
        8 * runs.load(SeqCst)
    );
    assert!(runs.into_inner() >= 1 && flag.is_complete());
}

#[test]
fn an_error_a_timeout_or_a_panic_leaves_the_flag_retryable() {
    let (table, flag) = (Rendezvous::new("once"), OnceFlag::new());
    let alone = || table.round(&0, 0, 1);
    assert!(
        flag.call(|| alone().run::<u8>(|| Err(Error::other("no"))))
            .is_err()
    );
    assert!(
        flag.call(|| alone().run::<u8>(|| panic!("in the leader")))
            .is_err()
    );
    assert!(
        flag.call(|| table.round(&0, 0, 2).deadline(Instant::now()).barrier())
            .is_err()
    );
    assert!(catch_unwind(AssertUnwindSafe(|| flag.call::<u8>(|| panic!("outside")))).is_err());
    assert!(!flag.is_complete());
    assert_eq!(flag.call(|| alone().barrier()).unwrap(), Some(()));
    assert!(flag.is_complete());
}
