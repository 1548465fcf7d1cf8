//! Definition, usage, deletion, external references and release.

use roundel::buffer::{Donation, ExternalRef, Usage, View};

use crate::*;

#[test]
fn handles_and_guards_can_cross_threads() {
    fn roundtrip<T: Send + 'static>(value: T) -> T {
        std::thread::spawn(|| value).join().unwrap()
    }
    let (_tasks, device) = manual();
    let buffer = roundtrip(Arc::new(device.copy_from(&[1, 2, 3]).unwrap()));
    roundtrip::<Usage>(buffer.usage().unwrap());
    roundtrip::<ExternalRef>(buffer.external_ref().unwrap());
    assert_eq!(*roundtrip::<View<i32>>(buffer.view().unwrap()), [1, 2, 3]);
    let (next, writer) = roundtrip::<Donation>(buffer.donate().unwrap()).commit();
    roundtrip(writer).finish();
    assert_eq!(values(&next), [1, 2, 3]);
}

#[test]
fn the_ready_event_resolves_when_the_writer_finishes() {
    let (_tasks, device) = manual();
    let (buffer, writer) = pending(&device);
    let ready = buffer.ready().unwrap();
    assert!(!ready.is_resolved());
    define(writer, &[1, 2, 3]);
    assert!(matches!(ready.try_get(), Some(Ok(()))));
    assert_eq!(values(&buffer), [1, 2, 3]);
}

#[test]
fn a_writers_error_reaches_every_way_of_reading() {
    let (_pool, device) = pooled();
    let (buffer, writer) = pending(&device);
    let start = || {
        (
            buffer.start_read([0; 3]),
            buffer.start_read_raw(0, [0; 4]),
            buffer.copy_to(&device).unwrap(),
        )
    };
    let early = start();
    writer.fail(boom());
    for (read, raw, copy) in [early, start()] {
        assert_fails(read.wait(), ErrorKind::Other, "boom");
        assert_fails(raw.wait(), ErrorKind::Other, "boom");
        assert_fails(copy.ready().unwrap().wait(), ErrorKind::Other, "boom");
    }
    assert_fails(buffer.ready().unwrap().wait(), ErrorKind::Other, "boom");
    assert_fails(buffer.to_vec::<i32>(), ErrorKind::Other, "boom");
    assert_fails(buffer.view::<i32>(), ErrorKind::Other, "boom");
}

#[test]
fn a_writer_dropped_unfinished_fails_the_buffer() {
    let (_tasks, device) = manual();
    let (buffer, writer) = pending(&device);
    drop(writer);
    assert_fails(
        buffer.to_vec::<i32>(),
        ErrorKind::Abandoned,
        "the writer of i32[3]",
    );
}

#[test]
fn usages_overlap_and_a_dropped_one_has_succeeded() {
    let (_tasks, device) = manual();
    let buffer = device.copy_from(&[5]).unwrap();
    let mut usages: Vec<_> = (0..100).map(|_| buffer.usage().unwrap()).collect();
    let released = buffer.start_release().unwrap().unwrap();
    while let Some(usage) = usages.pop() {
        assert!(!released.token().is_resolved());
        assert_eq!(usage.input().unwrap().elements::<i32>().unwrap(), [5]);
    }
    assert_eq!(released.wait().unwrap().len(), 4);
}

#[test]
fn memory_is_freed_after_the_last_of_handle_writer_usage_and_reference() {
    for last in 0..4 {
        let (_tasks, device) = manual();
        let (buffer, writer) = pending(&device);
        let (usage, reference) = (buffer.usage().unwrap(), buffer.external_ref().unwrap());
        let mut endings: [Box<dyn FnOnce()>; 4] = [
            Box::new(|| buffer.delete()),
            Box::new(|| writer.finish()),
            Box::new(|| drop(usage)),
            Box::new(|| drop(reference)),
        ];
        endings.swap(last, 3);
        for end in endings {
            assert_eq!(in_use(&device), 12);
            end();
        }
        buffer.delete();
        assert!(buffer.is_deleted());
        assert_eq!((in_use(&device), device.memory_stats().idle), (0, 64));
    }
}

#[test]
fn work_issued_before_a_delete_completes() {
    let (_pool, device) = pooled();
    let (buffer, writer) = pending(&device);
    let (read, copy) = (buffer.start_read([0; 3]), buffer.copy_to(&device).unwrap());
    drop(buffer);
    define(writer, &[1, 2, 3]);
    assert_eq!(
        (read.wait().unwrap(), values(&copy)),
        ([1, 2, 3], vec![1, 2, 3])
    );
}

/// Checks that every request of `buffer`, an `i32[3]`, fails saying `why`.
pub(crate) fn assert_unavailable(buffer: &Buffer, why: &str) {
    let kind = ErrorKind::InvalidState;
    assert_fails(buffer.usage(), kind, why);
    assert_fails(buffer.donate(), kind, why);
    assert_fails(buffer.external_ref(), kind, why);
    assert_fails(buffer.to_vec::<i32>(), kind, why);
    assert_fails(buffer.view::<i32>(), kind, why);
    assert_fails(buffer.start_read([0; 3]).wait(), kind, why);
    assert_fails(buffer.start_read_raw(0, [0; 4]).wait(), kind, why);
    assert_fails(buffer.copy_to(buffer.device()), kind, why);
    assert_fails(buffer.ready(), kind, why);
    assert_eq!(*buffer.shape(), shape("i32[3]"));
}

#[test]
fn a_buffer_that_is_gone_refuses_everything_but_keeps_its_shape() {
    let (_tasks, device) = manual();
    let [deleted, donated, released] = [(); 3].map(|()| device.copy_from(&[1, 2, 3]).unwrap());
    deleted.delete();
    drop(donated.donate().unwrap().commit());
    released.release().unwrap();
    assert_unavailable(&deleted, "i32[3] on cpu:0 has been deleted");
    assert_unavailable(&donated, "has been donated");
    assert_unavailable(&released, "has been released");
}

#[test]
fn an_external_reference_keeps_its_address_after_the_handle_is_dropped() {
    let (_tasks, device) = manual();
    let buffer = device.copy_from(&[1, 2, 3]).unwrap();
    let (at, reference, view) = (
        address(&buffer),
        buffer.external_ref().unwrap(),
        buffer.view::<i32>().unwrap(),
    );
    drop(buffer);
    let _would_reuse_the_block = device.copy_from(&[9, 9, 9]).unwrap();
    assert_eq!(
        reference.input().unwrap().bytes().unwrap().as_ptr().addr(),
        at
    );
    drop(reference);
    assert_eq!((view.as_ptr().addr(), &*view), (at, &[1, 2, 3][..]));
}

#[test]
fn donation_and_release_are_refused_until_the_last_external_reference_ends() {
    let (_tasks, device) = manual();
    let buffer = device.copy_from(&[1, 2, 3]).unwrap();
    let pins: [Box<dyn Debug>; 2] = [
        Box::new(buffer.external_ref().unwrap()),
        Box::new(buffer.view::<i32>().unwrap()),
    ];
    for _pin in pins {
        assert_fails(
            buffer.donate(),
            ErrorKind::InvalidState,
            "external reference",
        );
        assert_fails(
            buffer.release(),
            ErrorKind::InvalidState,
            "external reference",
        );
        assert_eq!(values(&buffer), [1, 2, 3]);
    }
    drop(buffer.donate().unwrap());
    assert!(buffer.release().unwrap().is_some());
}

#[test]
fn an_external_reference_yields_the_defined_bytes_or_the_error_of_a_failed_source() {
    let (_pool, device) = pooled();
    let [(good, good_writer), (bad, bad_writer)] = [(); 2].map(|()| pending(&device));
    let [good, bad] =
        [good, bad].map(|source| source.copy_to(&device).unwrap().external_ref().unwrap());
    assert!(!good.token().is_resolved());
    std::thread::scope(|scope| {
        scope.spawn(|| assert_eq!(good.input().unwrap().elements::<i32>().unwrap(), [1, 2, 3]));
        scope.spawn(|| assert_fails(bad.input(), ErrorKind::Other, "boom"));
        define(good_writer, &[1, 2, 3]);
        bad_writer.fail(boom());
    });
}

#[test]
fn release_gives_the_same_memory_which_is_counted_until_dropped() {
    let (_tasks, device) = manual();
    let buffer = device.copy_from(&[1u8, 2]).unwrap();
    let at = address(&buffer);
    let mut memory = buffer.release().unwrap().unwrap();
    assert_eq!(memory.as_bytes(), Some(&[1, 2][..]));
    assert_eq!(memory.as_bytes_mut().unwrap().as_ptr().addr(), at);
    assert!(buffer.is_deleted() && buffer.release().unwrap().is_none());
    assert_eq!(in_use(&device), 2);
    drop(memory);
    assert_eq!(in_use(&device), 0);
}

#[test]
fn unwaited_memory_can_be_dropped_while_it_is_still_in_use() {
    let (_tasks, device) = manual();
    let (buffer, writer) = pending(&device);
    let usage = buffer.usage().unwrap();
    drop(buffer.start_release().unwrap().unwrap());
    define(writer, &[1, 2, 3]);
    assert_eq!(usage.input().unwrap().elements::<i32>().unwrap(), [1, 2, 3]);
    drop(usage);
    assert_eq!(in_use(&device), 0);
}

#[test]
fn releasing_a_deleted_buffer_yields_nothing_and_a_tuple_is_refused() {
    let (_tasks, device) = manual();
    let buffer = device.copy_from(&[1]).unwrap();
    buffer.delete();
    assert!(buffer.release().unwrap().is_none());
    let tuple = device.tuple([device.copy_from(&[1]).unwrap()]).unwrap();
    assert_fails(
        tuple.release(),
        ErrorKind::InvalidArgument,
        "the tuple (i32[1])",
    );
    assert!(!tuple.is_deleted());
}

#[test]
fn release_waits_for_the_writer_of_an_unread_buffer() {
    let (_tasks, device) = manual();
    let (buffer, writer) = pending(&device);
    let released = buffer.start_release().unwrap().unwrap();
    assert!(!released.token().is_resolved());
    define(writer, &[-1; 3]);
    assert_eq!(released.wait().unwrap().as_bytes().unwrap(), [0xff; 12]);
}

#[test]
fn release_reports_the_first_error() {
    let (_tasks, device) = manual();
    for (written, expected) in [(Err(boom()), "boom"), (Ok(()), "first")] {
        let (buffer, writer) = pending(&device);
        writer.complete(written);
        buffer.usage().unwrap().fail(Error::other("first"));
        buffer.usage().unwrap().fail(Error::other("second"));
        assert_fails(buffer.release(), ErrorKind::Other, expected);
        assert_eq!(in_use(&device), 0);
    }
}
