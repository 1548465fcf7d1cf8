//! Read-back, raw reads and copies.

use crate::*;

#[test]
fn a_read_back_is_a_usage_that_waits_in_the_background() {
    let (tasks, device) = manual();
    let (buffer, writer) = pending(&device);
    let read = buffer.start_read(vec![0; 3]);
    let (_next, next_writer) = buffer.donate().unwrap().commit();
    define(writer, &[1, 2, 3]);
    assert!(!read.token().is_resolved() && !next_writer.token().is_resolved());
    tasks.run();
    assert!(next_writer.token().is_resolved());
    assert_eq!(read.wait().unwrap(), [1, 2, 3]);
}

#[test]
fn a_defined_buffer_under_100_kib_is_read_on_the_calling_thread() {
    let (tasks, device) = manual();
    for (len, inline) in [(100 * 1024 - 1, true), (100 * 1024, false)] {
        let read = device
            .copy_from(&vec![7u8; len])
            .unwrap()
            .start_read(vec![0u8; len]);
        assert_eq!(
            (read.token().is_resolved(), tasks.run()),
            (inline, usize::from(!inline))
        );
        assert!(read.wait().unwrap() == vec![7; len]);
    }
}

#[test]
fn a_destination_of_the_wrong_size_or_type_comes_back_untouched() {
    let (_tasks, device) = manual();
    let (buffer, _writer) = pending(&device);
    for len in [2, 4] {
        let refused = buffer.start_read(vec![9; len]).wait().unwrap_err();
        assert_eq!(
            refused.to_string(),
            format!("i32[3] takes 12 bytes on the host, found {}", len * 4)
        );
        assert_eq!(refused.value, vec![9; len]);
    }
    let wrong_type = "expected the elements of i32[3], found f32";
    assert_fails(
        buffer.start_read([0f32; 3]).wait(),
        ErrorKind::InvalidArgument,
        wrong_type,
    );
    assert_fails(
        buffer.to_vec::<f32>(),
        ErrorKind::InvalidArgument,
        wrong_type,
    );
    assert_fails(buffer.view::<f32>(), ErrorKind::InvalidArgument, wrong_type);
}

#[test]
fn starting_to_read_a_dynamic_shape_does_not_block() {
    let (tasks, device) = manual();
    let (buffer, mut writer) = device.allocate(shape("i32[<=4]")).unwrap();
    let (right, at_bound) = (buffer.start_read([0; 2]), buffer.start_read([0; 4]));
    writer.output().unwrap().set_dims([2]).unwrap();
    define(writer, &[1, 2]);
    tasks.run();
    assert_eq!(right.wait().unwrap(), [1, 2]);
    assert_fails(
        at_bound.wait(),
        ErrorKind::InvalidArgument,
        "i32[2] takes 8 bytes",
    );
}

#[test]
fn a_raw_read_copies_a_checked_range() {
    let (_tasks, device) = manual();
    let buffer = device.copy_from(&[1u8, 2, 3, 4]).unwrap();
    let read = |offset, len| buffer.start_read_raw(offset, vec![0; len]).wait();
    assert_eq!(read(1, 2).unwrap(), [2, 3]);
    assert!(read(4, 0).unwrap().is_empty());
    for (offset, len) in [(3, 2), (5, 0), (usize::MAX, 2)] {
        assert_fails(
            read(offset, len),
            ErrorKind::InvalidArgument,
            "stored in 4 bytes",
        );
    }
    let tuple = device.tuple([buffer]).unwrap();
    assert_fails(
        tuple.start_read_raw(0, [0]).wait(),
        ErrorKind::InvalidArgument,
        "tuple",
    );
}

#[test]
fn a_copy_returns_at_once_holds_its_source_and_has_its_own_memory() {
    let (tasks, device) = manual();
    let other = Device::cpu(&tasks.spawner).id(1).build();
    let (source, writer) = pending(&device);
    let copy = source.copy_to(&other).unwrap();
    let (_next, next_writer) = source.donate().unwrap().commit();
    define(writer, &[1, 2, 3]);
    assert!(!copy.ready().unwrap().is_resolved() && !next_writer.token().is_resolved());
    tasks.run();
    define(next_writer, &[0; 3]);
    assert_eq!(
        (copy.device(), values(&copy), in_use(&other)),
        (&other, vec![1, 2, 3], 12)
    );
}

#[test]
fn a_failed_allocation_becomes_the_copys_error() {
    let (pool, device) = pooled();
    let small = Device::cpu(pool.spawner()).id(1).memory_limit(8).build();
    let source = device.copy_from(&[1, 2, 3]).unwrap();
    let copy = source.copy_to(&small).unwrap();
    assert_fails(copy.to_vec::<i32>(), ErrorKind::OutOfMemory, "cpu:1");
    assert_eq!(values(&source), [1, 2, 3]);
}

#[test]
fn a_copy_between_runtimes_completes_even_if_both_have_shut_down() {
    let [(first_pool, first), (second_pool, second)] = [pooled(), pooled()];
    let (source, writer) = pending(&first);
    let copy = source.copy_to(&second).unwrap();
    drop((first_pool, second_pool));
    define(writer, &[1, 2, 3]);
    assert_eq!(values(&copy), [1, 2, 3]);
}
