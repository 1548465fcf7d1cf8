//! The two steps of a donation.

use std::sync::Barrier;

use crate::lifetime::assert_unavailable;
use crate::*;
use roundel::__private::prelude::*;

#[test]
fn the_receiver_gets_the_same_memory_after_the_definition_and_all_usages() {
    let (_tasks, device) = manual();
    let (donor, first_writer) = pending(&device);
    let usage = donor.usage().unwrap();
    let (next, mut writer) = donor.donate().unwrap().commit();
    define(first_writer, &[1, 2, 3]);
    assert!(!writer.token().is_resolved());
    let at = usage.input().unwrap().bytes().unwrap().as_ptr().addr();
    usage.fail(boom());

    writer.output().unwrap().elements_mut::<i32>().unwrap()[0] = 9;
    writer.finish();
    assert_eq!((address(&next), values(&next)), (at, vec![9, 2, 3]));
    assert_eq!(device.memory_stats().allocations, 1);
}

#[test]
fn a_commit_invalidates_the_donor_even_if_the_receiver_fails() {
    let (_tasks, device) = manual();
    let donor = device.copy_from(&[1, 2, 3]).unwrap();
    let (next, writer) = donor.donate().unwrap().commit();
    writer.fail(boom());
    assert!(donor.is_deleted());
    assert_fails(next.to_vec::<i32>(), ErrorKind::Other, "boom");
    assert_eq!(in_use(&device), 0);
}

#[test]
fn a_donors_error_becomes_the_receivers() {
    let (_tasks, device) = manual();
    let (donor, first_writer) = pending(&device);
    let (next, writer) = donor.donate().unwrap().commit();
    writer.finish();
    assert!(!next.ready().unwrap().is_resolved());
    first_writer.fail(boom());
    assert_fails(next.to_vec::<i32>(), ErrorKind::Other, "boom");
}

#[test]
fn an_open_donation_refuses_other_requests_and_dropping_it_restores_the_buffer() {
    let (_tasks, device) = manual();
    let buffer = device.copy_from(&[1, 2, 3]).unwrap();
    let (at, donation) = (address(&buffer), buffer.donate().unwrap());
    assert_unavailable(&buffer, "has a donation open");
    assert_fails(
        buffer.release(),
        ErrorKind::InvalidState,
        "has a donation open",
    );
    drop(donation);
    assert_eq!((address(&buffer), values(&buffer)), (at, vec![1, 2, 3]));
}

#[test]
fn a_delete_during_a_donation_takes_effect_when_it_ends() {
    let (_tasks, device) = manual();
    let buffer = device.copy_from(&[1, 2, 3]).unwrap();
    let donation = buffer.donate().unwrap();
    buffer.delete();
    assert_eq!((buffer.is_deleted(), in_use(&device)), (false, 12));
    drop(donation);
    assert_eq!(in_use(&device), 0);
    assert_unavailable(&buffer, "has been deleted");
}

#[test]
fn a_delete_just_after_a_donation_is_called_off_frees_the_memory() {
    let (_tasks, device) = manual();
    let buffer = device.copy_from(&[1, 2, 3]).unwrap();
    drop(buffer.donate().unwrap());
    buffer.delete();
    assert_eq!(in_use(&device), 0);
}

#[test]
fn a_donation_outlives_its_handle() {
    let (_tasks, device) = manual();
    let donation = device.copy_from(&[1, 2, 3]).unwrap().donate().unwrap();
    let (next, writer) = donation.commit();
    writer.finish();
    assert_eq!(values(&next), [1, 2, 3]);
    drop((next.donate().unwrap(), next));
    assert_eq!(in_use(&device), 0);
}

#[test]
fn racing_donors_have_one_winner_and_readers_never_see_its_writes() {
    let (_pool, device) = pooled();
    let buffers: Vec<_> = (0..300)
        .map(|_| device.copy_from(&[1; 256]).unwrap())
        .collect();
    let (start, winners) = (Barrier::new(3), AtomicUsize::new(0));
    let donate = |buffer: &Buffer| {
        if let Ok(donation) = buffer.donate() {
            let (_next, writer) = donation.commit();
            define(writer, &[2; 256]);
            winners.fetch_add(1, SeqCst);
        }
    };
    let read = |buffer: &Buffer| {
        while let Ok(seen) = buffer.to_vec::<i32>() {
            assert_eq!(seen, [1; 256]);
            std::thread::yield_now();
        }
    };
    std::thread::scope(|scope| {
        for act in [&donate as &(dyn Fn(&Buffer) + Sync), &donate, &read] {
            let (buffers, start) = (&buffers, &start);
            scope.spawn(move || {
                for buffer in buffers {
                    start.wait();
                    act(buffer);
                }
            });
        }
    });
    assert_eq!((winners.into_inner(), in_use(&device)), (300, 0));
}

#[test]
fn a_usage_that_is_pinned_fails_a_waiting_donation_and_refuses_later_ones() {
    let (_tasks, device) = manual();
    let [early, late] = [(); 2].map(|()| device.copy_from(&[1, 2, 3]).unwrap());
    let usage = early.usage().unwrap();
    let (next, writer) = early.donate().unwrap().commit();
    writer.finish();
    let pin = usage.pin();
    assert_fails(next.to_vec::<i32>(), ErrorKind::InvalidState, "pinned");
    assert_eq!(pin.input().unwrap().elements::<i32>().unwrap(), [1, 2, 3]);

    let pin = late.usage().unwrap().pin();
    assert_fails(late.donate(), ErrorKind::InvalidState, "pinned");
    drop(pin);
    assert!(late.donate().is_ok());
}
