//! The end of a stream.

use std::sync::mpsc::channel;
use std::thread::scope;
use std::time::Duration;

use roundel::feed::Feed;
use roundel::{Error, ErrorKind, WaitPolicy};

use crate::{
    assert_fails, await_blocked_senders, bytes, device, first_byte, in_use, infeed, pop, push,
};

#[test]
fn after_a_close_sends_fail_and_receivers_drain() {
    let (feed, item) = (infeed(1024), bytes(1));
    push(&feed, 1, 7).unwrap();
    let mut late = feed.reserve(&item).unwrap();
    let completion = late.completion();
    feed.close();
    feed.close_with(Error::other("too late to matter"));
    assert!(feed.is_closed());
    assert_fails(late.push(), ErrorKind::Closed, &["infeed of cpu:0"]);
    assert_fails(completion.wait(), ErrorKind::Closed, &[]);
    assert_fails(push(&feed, 1, 8), ErrorKind::Closed, &[]);
    assert_eq!(first_byte(&pop(&feed)), 7);
    assert!(feed.pop().unwrap().is_none() && feed.try_pop().unwrap().is_none());
    assert_eq!(in_use(&feed), [0; 3]);
}

#[test]
fn the_cause_reaches_senders_at_once_and_receivers_after_the_last_item() {
    let feed = infeed(1024);
    push(&feed, 1, 7).unwrap();
    feed.close_with(Error::other("bad file"));
    feed.close();
    assert_fails(push(&feed, 1, 8), ErrorKind::Other, &["bad file"]);
    assert_eq!(first_byte(&pop(&feed)), 7);
    assert_fails(feed.pop(), ErrorKind::Other, &["bad file"]);
    assert_fails(feed.pop(), ErrorKind::Other, &["bad file"]);
}

#[test]
fn closing_wakes_every_blocked_sender_and_receiver() {
    let (sender, parked) = channel();
    let policy = (WaitPolicy::default().warn_after(Duration::from_millis(1)))
        .on_warning(move |_| sender.send(()).unwrap());
    let feed = Feed::infeed(&device())
        .budget(64)
        .wait_policy(policy)
        .build()
        .unwrap();
    push(&feed, 1, 0).unwrap();
    let _held = pop(&feed);
    scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| assert_fails(push(&feed, 1, 0), ErrorKind::Closed, &[]));
            scope.spawn(|| assert!(feed.pop().unwrap().is_none()));
        }
        parked.iter().take(4).for_each(drop);
        feed.close();
    });
    await_blocked_senders(&feed, 0);
}

#[test]
fn a_loader_that_ends_fails_or_panics_closes_its_feed() {
    let feeds = [(); 3].map(|()| infeed(64));
    assert_eq!(feeds[0].close_after(|| Ok(5)).unwrap(), 5);
    assert!(
        feeds[1]
            .close_after::<()>(|| Err(Error::other("bad file")))
            .is_err()
    );
    assert!(feeds[2].close_after::<()>(|| panic!("bad index")).is_err());
    assert!(feeds[0].pop().unwrap().is_none());
    assert_fails(feeds[1].pop(), ErrorKind::Other, &["bad file"]);
    assert_fails(feeds[2].pop(), ErrorKind::Panicked, &["bad index"]);
}
