//! Pushing buffers, defined or not.

use std::sync::mpsc::channel;
use std::thread::scope;
use std::time::Duration;

use roundel::buffer::Writer;
use roundel::feed::Feed;
use roundel::{Error, ErrorKind, WaitPolicy};

use crate::{assert_fails, bytes, device, first_byte, in_use, pop, push, shape, soon};

fn outfeed(budget: usize) -> Feed {
    Feed::outfeed(&device()).budget(budget).build().unwrap()
}

/// Pushes a one-byte buffer that is not defined, drops its handle, and gives its writer.
fn push_undefined(feed: &Feed) -> Writer {
    let (buffer, writer) = feed.device().allocate(bytes(1)).unwrap();
    feed.try_push(&buffer).unwrap();
    writer
}

fn define(mut writer: Writer, value: u8) {
    writer.output().unwrap().copy_from(&[value]).unwrap();
    writer.finish();
}

#[test]
fn a_program_can_outfeed_up_to_the_budget_before_the_host_asks() {
    let feed = outfeed(4 * 64);
    let buffers = [0_u8, 1, 2, 3, 4].map(|value| feed.device().copy_from(&[value]).unwrap());
    assert_eq!(
        buffers
            .iter()
            .map_while(|buffer| feed.try_push(buffer).ok())
            .count(),
        4
    );
    assert_eq!([(); 4].map(|()| first_byte(&pop(&feed))), [0, 1, 2, 3]);
}

#[test]
fn undefined_buffers_keep_their_order_even_across_a_close() {
    let feed = outfeed(1024);
    let (first, second) = (push_undefined(&feed), push_undefined(&feed));
    push(&feed, 1, 3).unwrap();
    feed.close();
    define(second, 2);
    assert_fails(
        feed.pop_until(soon()),
        ErrorKind::Timeout,
        &["not defined yet"],
    );
    scope(|scope| {
        scope.spawn(|| {
            // The receiver is most likely asleep by then.
            std::thread::sleep(Duration::from_millis(5));
            define(first, 1);
        });
        assert_eq!([(); 3].map(|()| first_byte(&pop(&feed))), [1, 2, 3]);
    });
    assert!(feed.pop().unwrap().is_none());
}

#[test]
fn a_buffers_error_reaches_the_host_in_its_turn() {
    let feed = outfeed(1024);
    push(&feed, 1, 1).unwrap();
    let (buffer, writer) = feed.device().allocate(bytes(1)).unwrap();
    let mut slot = feed.reserve(buffer.shape()).unwrap();
    let completion = slot.completion();
    slot.push_buffer(&buffer).unwrap();
    writer.fail(Error::other("overflow"));
    feed.push(&buffer).unwrap();
    push(&feed, 1, 4).unwrap();

    assert_eq!(first_byte(&pop(&feed)), 1);
    assert_fails(feed.pop(), ErrorKind::Other, &["overflow"]);
    assert_fails(feed.pop(), ErrorKind::Other, &["overflow"]);
    assert_fails(completion.wait(), ErrorKind::Other, &["overflow"]);
    assert_eq!(first_byte(&pop(&feed)), 4);
    assert_eq!(in_use(&feed), [0; 3]);
}

#[test]
fn a_pushed_buffer_may_be_donated_before_the_host_reads_it() {
    let feed = outfeed(1024);
    let (mut buffer, writer) = feed.device().allocate(bytes(1)).unwrap();
    for _ in 0..3 {
        feed.push(&buffer).unwrap();
        let double = |data: &mut [u8]| data[0] *= 2;
        buffer = feed
            .device()
            .execute("double")
            .donate(buffer)
            .run(double)
            .unwrap();
    }
    define(writer, 1);
    assert_eq!(first_byte(&buffer), 8);
    assert_eq!([(); 3].map(|()| first_byte(&pop(&feed))), [1, 2, 4]);
}

#[test]
fn a_tuple_buffer_is_copied_leaf_by_leaf() {
    let (feed, tuple) = (outfeed(1024), shape("(u8[2], (u8[<=3]))"));
    let (buffer, mut writer) = feed.device().allocate(&tuple).unwrap();
    feed.push(&buffer).unwrap();
    for (mut leaf, data) in writer
        .output()
        .unwrap()
        .into_leaves()
        .zip([[1_u8, 2], [3, 4]])
    {
        leaf.set_dims([2]).unwrap();
        leaf.copy_from(&data).unwrap();
    }
    writer.finish();
    let item = pop(&feed.expecting(tuple));
    assert_eq!(
        [0, 1].map(|leaf| item.leaf(leaf).unwrap().to_vec::<u8>().unwrap()),
        [[1, 2], [3, 4]]
    );
}

#[test]
fn a_deleted_buffer_is_refused() {
    let feed = outfeed(64);
    let buffer = feed.device().copy_from(&[1_u8]).unwrap();
    buffer.delete();
    assert_fails(feed.push(&buffer), ErrorKind::InvalidState, &["deleted"]);
    assert_eq!(in_use(&feed), [0; 3]);
}

#[test]
fn the_host_waits_on_an_outfeed_without_warning() {
    let (sender, warnings) = channel();
    let policy = (WaitPolicy::default().warn_after(Duration::ZERO))
        .on_warning(move |_| sender.send(()).unwrap());
    let feed = Feed::outfeed(&device())
        .wait_policy(policy)
        .build()
        .unwrap();
    assert_fails(
        feed.pop_until(soon()),
        ErrorKind::Timeout,
        &["outfeed of cpu:0"],
    );
    assert!(warnings.try_recv().is_err());
}
