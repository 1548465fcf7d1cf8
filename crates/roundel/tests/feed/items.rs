//! What items can be, and how they arrive.

use std::thread::scope;

use roundel::ErrorKind;
use roundel::tensor::U4;

use crate::{assert_fails, bytes, first_byte, in_use, infeed, pop, push, shape};

#[test]
fn items_from_many_senders_arrive_once_each_and_in_order() {
    const EACH: u32 = 3000;
    let (feed, pair) = (infeed(40 * 64), shape("u32[2]"));
    let (feed, pair) = (&feed, &pair);
    let receive = || {
        let items = std::iter::from_fn(|| feed.pop().unwrap());
        items
            .map(|item| item.to_vec::<u32>().unwrap())
            .collect::<Vec<_>>()
    };
    let send = |id| move || (0..EACH).for_each(|n| feed.push_slice(pair, &[id, n]).unwrap());
    let received = scope(|scope| {
        let receivers = [scope.spawn(receive), scope.spawn(receive)];
        for sender in [0, 1, 2].map(|id| scope.spawn(send(id))) {
            sender.join().unwrap();
        }
        feed.close();
        receivers.map(|receiver| receiver.join().unwrap())
    });
    for (items, id) in received
        .iter()
        .flat_map(|items| [0, 1, 2].map(|id| (items, id)))
    {
        assert!(items.iter().filter(|item| item[0] == id).is_sorted());
    }
    let mut all = received.concat();
    all.sort();
    assert!(
        all.into_iter()
            .eq((0..3).flat_map(|id| (0..EACH).map(move |n| vec![id, n])))
    );
    assert_eq!(in_use(feed), [0; 3]);
}

#[test]
fn a_popped_item_is_the_memory_that_was_filled() {
    let (feed, matrix) = (infeed(1024), shape("f32[2,3]"));
    let mut slot = feed.reserve(&matrix).unwrap();
    let elements = slot.view::<&mut [f32]>().unwrap();
    elements.fill(1.5);
    let address = elements.as_ptr();
    slot.push().unwrap();
    let item = pop(&feed);
    let view = item.view::<f32>().unwrap();
    assert_eq!((view.as_ptr(), &*view), (address, &[1.5; 6][..]));
    assert_eq!((item.shape(), item.device()), (&matrix, feed.device()));
}

#[test]
fn the_sender_may_reuse_its_memory_and_change_shape_at_will() {
    let (feed, mut data) = (infeed(4096), [0_u8; 100]);
    let lengths = [3, 3, 100, 3, 4, 4, 4];
    for (value, len) in (0..).zip(lengths) {
        data.fill(value);
        feed.push_slice(&bytes(len), &data[..len]).unwrap();
    }
    for (value, len) in (0..).zip(lengths) {
        assert_eq!(pop(&feed).to_vec::<u8>().unwrap(), vec![value; len]);
    }
}

#[test]
fn a_nested_tuple_is_queued_whole_or_not_at_all() {
    let (feed, nested) = (infeed(3 * 64), shape("(f32[2], (i32[], (), u8[3]))"));
    push(&feed, 1, 9).unwrap();
    assert_fails(
        feed.try_reserve(&nested),
        ErrorKind::WouldBlock,
        &["192 bytes"],
    );
    assert_eq!(in_use(&feed), [0, 64, 0]);
    drop(pop(&feed));

    let mut slot = feed.reserve(&nested).unwrap();
    let (x, (count, (), labels)) = slot
        .view::<(&mut [f32], (&mut i32, (), &mut [u8]))>()
        .unwrap();
    x.fill(0.5);
    *count = 7;
    labels.copy_from_slice(&[1, 2, 3]);
    assert_fails(feed.try_pop(), ErrorKind::WouldBlock, &[]);
    slot.push().unwrap();

    let item = pop(&feed);
    assert_eq!(item.shape(), &nested);
    assert_eq!(item.leaf(0).unwrap().to_vec::<f32>().unwrap(), [0.5; 2]);
    assert_eq!(item.leaf(1).unwrap().to_vec::<i32>().unwrap(), [7]);
    assert_eq!(item.leaf(2).unwrap().to_vec::<u8>().unwrap(), [1, 2, 3]);
}

#[test]
fn packed_and_dynamic_arrays_are_items() {
    let (feed, dynamic) = (infeed(64), shape("i32[<=4]"));
    let nibbles: &[U4] = bytemuck::cast_slice(&[1_u8, 2, 15]);
    feed.push_slice(&shape("u4[3]"), nibbles).unwrap();
    assert_eq!(pop(&feed).to_vec::<U4>().unwrap(), nibbles);

    let mut slot = feed.reserve(&dynamic).unwrap();
    slot.output().set_dims([2]).unwrap();
    slot.output().copy_from(&[5, 6]).unwrap();
    slot.push().unwrap();
    assert_eq!(pop(&feed).to_vec::<i32>().unwrap(), [5, 6]);

    // The same memory again, with its sizes back at the bounds.
    feed.push_slice(&dynamic, &[1, 2, 3, 4]).unwrap();
    assert_eq!(pop(&feed).to_vec::<i32>().unwrap(), [1, 2, 3, 4]);
}

#[test]
fn empty_items_are_valid_and_still_bounded() {
    for empty in [shape("f32[0,5]"), shape("()")] {
        let feed = infeed(3 * 64);
        let sent = (0..10)
            .map_while(|_| feed.try_reserve(&empty).ok())
            .map(|slot| slot.push());
        assert_eq!(sent.filter(Result::is_ok).count(), 3);
        for _ in 0..3 {
            assert_eq!(pop(&feed).shape(), &empty);
        }
        assert_eq!(in_use(&feed), [0; 3]);
    }
}

#[test]
fn data_that_does_not_fit_its_shape_is_refused_without_waiting_for_room() {
    let (feed, vector) = (infeed(64), shape("f32[2]"));
    let mut slot = feed.reserve(&vector).unwrap();
    let invalid = ErrorKind::InvalidArgument;
    assert_fails(slot.view::<&mut [i32]>(), invalid, &["f32[2]", "i32"]);
    assert_fails(slot.view::<(&mut [f32],)>(), invalid, &["f32[2]", "tuple"]);
    assert_fails(
        feed.push_slice(&vector, &[1_f32; 3]),
        invalid,
        &["f32[2]", "3 f32"],
    );
    assert_fails(
        feed.push_slice(&vector, &[1_i32; 2]),
        invalid,
        &["f32[2]", "2 i32"],
    );
    assert_fails(
        feed.push_slice(&shape("(u8[1])"), &[1_u8]),
        invalid,
        &["(u8[1])"],
    );
}

#[test]
fn a_mismatch_fails_both_sides_and_the_feed_goes_on() {
    let feed = infeed(128);
    let picky = feed.expecting(bytes(2));
    for wrong in ["i8[2]", "u8[3]", "u8[1,2]", "(u8[2])"] {
        let sent = shape(wrong);
        let mut slot = feed.reserve(&sent).unwrap();
        let completion = slot.completion();
        slot.push().unwrap();
        assert_fails(picky.pop(), ErrorKind::Mismatch, &["expected u8[2]", wrong]);
        assert_fails(
            completion.wait(),
            ErrorKind::Mismatch,
            &["expected u8[2]", wrong],
        );
        assert_eq!(in_use(&feed), [0; 3]);
    }
    push(&feed, 2, 8).unwrap();
    assert_eq!(first_byte(&pop(&picky)), 8);
}

#[test]
fn a_completion_tells_whether_the_item_was_received() {
    let (feed, item) = (infeed(1024), bytes(1));
    let send = || {
        let mut slot = feed.reserve(&item).unwrap();
        let completion = slot.completion();
        slot.push().map(|()| completion).unwrap()
    };
    let (received, stranded) = (send(), send());
    assert!(!received.is_resolved());
    let outlives_the_feed = pop(&feed);
    received.try_get().unwrap().unwrap();
    let unsent = feed.reserve(&item).unwrap().completion();
    drop(feed);
    assert_fails(unsent.wait(), ErrorKind::Abandoned, &[]);
    assert_fails(stranded.wait(), ErrorKind::Abandoned, &[]);
    assert_eq!(first_byte(&outlives_the_feed), 0);
}

#[test]
fn a_slot_holds_nothing_of_an_earlier_item() {
    for text in ["u8[100]", "u8[<=100]", "u4[200]", "(u8[100], (u8[<=90]))"] {
        let (feed, item) = (infeed(1024), shape(text));
        let stored = |buffer: roundel::Buffer| -> Vec<Vec<u8>> {
            let usage = buffer.usage().unwrap();
            let leaves = usage.input().unwrap().leaves();
            leaves.map(|it| it.bytes().unwrap().to_vec()).collect()
        };
        let (zeros, writer) = feed.device().allocate(&item).unwrap();
        writer.finish();
        let mut slot = feed.reserve(&item).unwrap();
        for leaf in slot.output().into_leaves() {
            leaf.into_bytes().unwrap()[..90].fill(7);
        }
        slot.push().unwrap();
        drop(pop(&feed));
        feed.try_reserve(&item).unwrap().push().unwrap();
        assert_eq!(stored(pop(&feed)), stored(zeros), "{text}");
    }
}

#[test]
fn only_the_handle_that_asks_skips_the_zeroing() {
    let (feed, item) = (infeed(64), bytes(64));
    for (sender, expected) in [(&feed.without_zeroing(), 7), (&feed, 0)] {
        push(&feed, 64, 7).unwrap();
        drop(pop(&feed));
        sender.reserve(&item).unwrap().push().unwrap();
        assert_eq!(first_byte(&pop(&feed)), expected);
    }
}
