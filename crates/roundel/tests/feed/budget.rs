//! The bound in bytes, the line of senders and the pool.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::channel;
use std::thread::scope;
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use roundel::feed::Feed;
use roundel::{ErrorKind, WaitPolicy};

use crate::{
    assert_fails, await_blocked_senders, bytes, device, first_byte, in_use, infeed, pop, push, soon,
};

#[test]
fn room_is_counted_from_the_reservation_until_the_receiver_is_done() {
    let (feed, item) = (infeed(100), bytes(100));
    let is_full = || feed.try_reserve(&bytes(1)).is_err();
    let slot = feed.reserve(&item).unwrap();
    assert!(is_full() && in_use(&feed) == [100, 0, 0]);
    slot.push().unwrap();
    assert!(is_full() && in_use(&feed) == [0, 100, 0]);
    let usage = pop(&feed).usage().unwrap();
    assert!(is_full() && in_use(&feed) == [0, 0, 100]);
    drop(usage);
    assert!(!is_full());
}

#[test]
fn donating_or_releasing_an_item_moves_its_charge_to_the_device() {
    let feed = infeed(200);
    let on_device = || feed.device().memory_stats().in_use;
    push(&feed, 100, 1).unwrap();
    push(&feed, 100, 2).unwrap();
    let (first, second) = (pop(&feed), pop(&feed));
    assert_eq!((in_use(&feed), on_device()), ([0, 0, 200], 0));

    let released = first.release().unwrap().unwrap();
    assert_eq!((in_use(&feed), on_device()), ([0, 0, 100], 100));
    let add = |data: &mut [u8]| data[0] += 5;
    let donated = feed
        .device()
        .execute("add")
        .donate(second)
        .run(add)
        .unwrap();
    assert_eq!(first_byte(&donated), 7);
    assert_eq!((in_use(&feed), on_device()), ([0; 3], 200));

    push(&feed, 100, 3).unwrap();
    push(&feed, 100, 4).unwrap();
    assert_eq!(
        (released.as_bytes().unwrap()[0], first_byte(&donated)),
        (1, 7)
    );
}

#[test]
fn a_sender_that_waits_long_warns_of_the_bytes_that_receivers_hold() {
    let (sender, warnings) = channel();
    let policy = (WaitPolicy::default().warn_after(Duration::from_millis(1)))
        .on_warning(move |warning| sender.send(warning.to_string()).unwrap());
    let feed = Feed::infeed(&device())
        .budget(300)
        .wait_policy(policy)
        .build()
        .unwrap();
    push(&feed, 200, 0).unwrap();
    push(&feed, 70, 0).unwrap();
    let held = pop(&feed);
    scope(|scope| {
        scope.spawn(|| push(&feed, 100, 0).unwrap());
        let warning = warnings.recv().unwrap();
        drop(held);
        assert!(warning.contains("infeed of cpu:0") && warning.contains("hold 200, 70 are queued"));
    });
}

#[test]
fn the_policy_limits_senders_and_a_starved_infeed() {
    let policy = WaitPolicy::default().fail_after(Duration::from_millis(1));
    let feed = Feed::infeed(&device())
        .budget(64)
        .wait_policy(policy)
        .build()
        .unwrap();
    assert_fails(feed.pop(), ErrorKind::Timeout, &["no item"]);
    push(&feed, 1, 0).unwrap();
    assert_fails(push(&feed, 1, 0), ErrorKind::Timeout, &["no room"]);
}

#[test]
fn an_item_larger_than_the_budget_fails_at_once() {
    assert_fails(
        push(&infeed(100), 101, 0),
        ErrorKind::InvalidArgument,
        &["101", "100"],
    );
    let tiny = Feed::infeed(&device()).budget(63).build();
    assert_fails(tiny, ErrorKind::InvalidArgument, &["64", "63"]);
}

#[test]
fn small_items_cannot_overtake_a_large_one_that_waits() {
    let feed = infeed(256);
    push(&feed, 128, 0).unwrap();
    scope(|scope| {
        for (place, len) in [(1, 256), (2, 200), (3, 64)] {
            let feed = &feed;
            scope.spawn(move || push(feed, len, place).unwrap());
            await_blocked_senders(feed, place.into());
        }
        assert_fails(feed.try_reserve(&bytes(1)), ErrorKind::WouldBlock, &[]);
        assert_eq!([(); 4].map(|()| first_byte(&pop(&feed))), [0, 1, 2, 3]);
    });
}

#[test]
fn a_timeout_loses_no_item_and_no_room() {
    let (feed, item) = (infeed(64), bytes(1));
    assert_fails(feed.try_pop(), ErrorKind::WouldBlock, &["no item"]);
    assert_fails(feed.pop_until(soon()), ErrorKind::Timeout, &["no item"]);
    feed.try_push_slice(&item, &[1_u8]).unwrap();

    let buffer = feed.device().copy_from(&[2_u8]).unwrap();
    assert_fails(feed.try_push(&buffer), ErrorKind::WouldBlock, &["no room"]);
    assert_fails(
        feed.try_push_slice(&item, &[2_u8]),
        ErrorKind::WouldBlock,
        &["no room"],
    );
    assert_fails(
        feed.push_until(&buffer, soon()),
        ErrorKind::Timeout,
        &["no room"],
    );
    assert_fails(
        feed.push_slice_until(&item, &[2_u8], soon()),
        ErrorKind::Timeout,
        &["no room"],
    );
    assert_fails(
        feed.reserve_until(&item, soon()),
        ErrorKind::Timeout,
        &["no room"],
    );

    assert_eq!(first_byte(&feed.pop_until(soon()).unwrap().unwrap()), 1);
    feed.try_push(&buffer).unwrap();
    assert_eq!(first_byte(&feed.try_pop().unwrap().unwrap()), 2);
}

#[test]
fn an_abandoned_panicking_or_failed_transfer_returns_its_room() {
    let (feed, item) = (infeed(usize::MAX), bytes(100));
    drop(feed.reserve(&item).unwrap());
    let overrun = || feed.reserve(&item).unwrap().view::<&mut [u8]>().unwrap()[100] = 1;
    assert!(catch_unwind(AssertUnwindSafe(overrun)).is_err());
    let other = feed.device().copy_from(&[0_u8; 99]).unwrap();
    let wrong = feed.reserve(&item).unwrap().push_buffer(&other);
    assert_fails(wrong, ErrorKind::InvalidArgument, &["u8[100]", "u8[99]"]);
    assert_fails(
        feed.reserve(&bytes(usize::MAX / 4)),
        ErrorKind::OutOfMemory,
        &["infeed"],
    );
    assert_eq!(in_use(&feed), [0; 3]);
    assert_fails(feed.try_pop(), ErrorKind::WouldBlock, &[]);
}

#[test]
fn a_full_or_closed_feed_affects_no_other() {
    let (full, closed) = (infeed(64), infeed(64));
    push(&full, 64, 0).unwrap();
    closed.close();
    for other in [infeed(64), Feed::outfeed(full.device()).build().unwrap()] {
        other.try_push_slice(&bytes(1), &[5_u8]).unwrap();
        assert_eq!(first_byte(&pop(&other)), 5);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn idle_and_used_memory_together_stay_within_the_budget(
        steps in prop::collection::vec((0..3, 1..900_usize), 0..200),
    ) {
        const BUDGET: usize = 2000;
        let (feed, mut queued, mut held) = (infeed(BUDGET), VecDeque::new(), Vec::new());
        let mut used = 0;
        for (action, len) in steps {
            let data = vec![len as u8; len];
            if action == 0 {
                let fits = used + len.max(64) <= BUDGET;
                prop_assert_eq!(feed.try_push_slice(&bytes(len), &data).is_ok(), fits);
                if fits {
                    used += len.max(64);
                    queued.push_back(data);
                }
            } else if action == 1 {
                held.extend(queued.pop_front().map(|data| (pop(&feed), data)));
            } else if !held.is_empty() {
                let (item, data) = held.swap_remove(len % held.len());
                used -= data.len().max(64);
                prop_assert_eq!(item.to_vec::<u8>().unwrap(), data);
            }
            // Looking collects returned memory, so only some steps look.
            if len % 4 == 0 {
                let stats = feed.stats();
                prop_assert_eq!(stats.queued + stats.held, used);
                prop_assert!(used + stats.idle <= BUDGET);
            }
        }
    }
}

#[test]
fn a_slow_receiver_that_holds_nearly_the_whole_budget_gets_every_item() {
    let feed = infeed(16 * 64);
    std::thread::scope(|scope| {
        scope.spawn(|| feed.close_after(|| (0..60).try_for_each(|n| push(&feed, 64, n))));
        let (mut window, mut seen) = (std::collections::VecDeque::new(), Vec::new());
        for item in &feed {
            let item = item.unwrap();
            seen.push(item.view::<u8>().unwrap()[0]);
            window.push_back(item);
            std::thread::sleep(std::time::Duration::from_millis(1));
            window.drain(..window.len().saturating_sub(15));
        }
        assert!(seen.into_iter().eq(0..60));
    });
}
