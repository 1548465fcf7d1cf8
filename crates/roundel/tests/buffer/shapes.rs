//! Dynamic shapes, tuples and sub-byte elements.

use roundel::tensor::{ArrayShape, DType, I4, PackOrder, U1, U4};

use crate::*;

fn stored(buffer: &Buffer) -> Vec<u8> {
    buffer
        .start_read_raw(0, vec![0; buffer.stored_bytes()])
        .wait()
        .unwrap()
}

#[test]
fn a_dynamic_array_is_stored_at_its_bounds_followed_by_its_sizes() {
    let (_tasks, device) = manual();
    drop(device.copy_from(&[0xffu8; 14]));
    let buffer = device
        .import(shape("u8[<=3,2]"))
        .dims([2, 2])
        .copy(&[1u8, 2, 3, 4])
        .unwrap();
    let sizes = [2u32.to_ne_bytes(); 2].concat();
    assert_eq!(stored(&buffer), [&[1, 2, 3, 4, 0, 0], &sizes[..]].concat());
    assert_eq!(buffer.logical_shape().unwrap(), shape("u8[2,2]"));
    assert_eq!(*buffer.view::<u8>().unwrap(), [1, 2, 3, 4]);
    assert_eq!(buffer.to_vec::<u8>().unwrap(), [1, 2, 3, 4]);
}

#[test]
fn only_a_dynamic_logical_shape_waits_for_the_definition() {
    let (_tasks, device) = manual();
    let (fixed, _writer) = pending(&device);
    assert_eq!(fixed.logical_shape().unwrap(), shape("i32[3]"));

    let (dynamic, mut writer) = device.allocate(shape("(u8[], (i32[<=4]))")).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| assert_eq!(dynamic.logical_shape().unwrap(), shape("(u8[], (i32[1]))")));
        writer
            .output()
            .unwrap()
            .into_leaves()
            .last()
            .unwrap()
            .set_dims([1])
            .unwrap();
        writer.finish();
    });
}

#[test]
fn a_size_past_its_bound_is_an_error() {
    let (_tasks, device) = manual();
    let (buffer, mut writer) = device.allocate(shape("i32[<=2]")).unwrap();
    let mut output = writer.output().unwrap();
    let (kind, why) = (
        ErrorKind::InvalidArgument,
        "[3] do not fit the bounds of i32[<=2]",
    );
    assert_fails(output.set_dims([3]), kind, why);
    assert_eq!(output.dims().unwrap(), [2]);
    output.bytes_mut().unwrap()[8..].copy_from_slice(&3u32.to_ne_bytes());
    writer.finish();
    assert_fails(buffer.logical_shape(), kind, why);
    assert_fails(buffer.view::<i32>(), kind, why);
    assert_fails(buffer.to_vec::<i32>(), kind, why);
    assert_fails(buffer.start_read([0; 3]).wait(), kind, why);
}

#[test]
fn each_leaf_has_its_own_definition_and_the_tuple_waits_for_all() {
    let (_tasks, device) = manual();
    let (tuple, writer) = device
        .allocate(shape("(i32[1], ((), i32[2]), i32[3])"))
        .unwrap();
    let [first, second, third] = writer.split().unwrap().try_into().unwrap();
    define(second, &[4, 5]);
    third.fail(boom());
    let leaf = |index| tuple.leaf(index).unwrap();
    assert_eq!(*leaf(1).view::<i32>().unwrap(), [4, 5]);
    assert!(!leaf(0).ready().unwrap().is_resolved() && !tuple.ready().unwrap().is_resolved());
    define(first, &[3]);
    assert_eq!(leaf(0).to_vec::<i32>().unwrap(), [3]);
    assert_fails(leaf(2).to_vec::<i32>(), ErrorKind::Other, "boom");
    assert_fails(tuple.ready().unwrap().wait(), ErrorKind::Other, "boom");
    assert_fails(tuple.leaf(3), ErrorKind::InvalidArgument, "no leaf 3");
}

#[test]
fn an_empty_tuple_and_an_empty_array_can_be_read_copied_and_donated() {
    let (_pool, device) = pooled();
    for empty in [
        device.tuple([]).unwrap(),
        device.copy_from::<f64>(&[]).unwrap(),
    ] {
        let (empty, writer) = empty.copy_to(&device).unwrap().donate().unwrap().commit();
        writer.finish();
        assert!(
            empty
                .start_read_bytes(Vec::new())
                .wait()
                .unwrap()
                .is_empty()
        );
    }
}

#[test]
fn a_tuple_takes_its_members_memory_as_each_is_defined() {
    let (_tasks, device) = manual();
    let (late, writer) = pending(&device);
    let early = device.copy_from(&[7]).unwrap();
    let at = address(&early);
    let inner = device
        .tuple([early, device.copy_from(&[8, 9]).unwrap()])
        .unwrap();
    let tuple = device.tuple([late, inner]).unwrap();
    assert_eq!(*tuple.shape(), shape("(i32[3], (i32[1], i32[2]))"));
    assert_eq!(
        tuple
            .leaf(1)
            .unwrap()
            .view::<i32>()
            .unwrap()
            .as_ptr()
            .addr(),
        at
    );
    define(writer, &[1, 2, 3]);
    let bytes = tuple.start_read_bytes([0; 24]).wait().unwrap();
    assert_eq!(bytes[..], [1, 2, 3, 7, 8, 9].map(i32::to_ne_bytes).concat());
}

#[test]
fn a_refused_tuple_hands_its_members_back_intact() {
    let [(_tasks, device), (_other_tasks, other)] = [manual(), manual()];
    let members = [&device, &other].map(|device| device.copy_from(&[1]).unwrap());
    let refused = device.tuple(members).unwrap_err();
    assert!(refused.to_string().contains("another device"), "{refused}");
    assert_eq!(
        refused.value.iter().map(values).collect::<Vec<_>>(),
        [[1], [1]]
    );
}

#[test]
fn packing_ignores_upper_bits_and_zeroes_the_padding() {
    let (_tasks, device) = manual();
    drop(device.copy_from(&[0xffu8; 2]));
    let nibbles = device
        .import(shape("u4[3]"))
        .untyped()
        .copy(&[0xf1u8, 0xe2, 0xd3])
        .unwrap();
    assert_eq!(stored(&nibbles), [0x21, 0x03]);
    assert_eq!(
        stored(&device.copy_from(&[U1::new(1); 9]).unwrap()),
        [0xff, 0x01]
    );
    assert_fails(
        nibbles.view::<U4>(),
        ErrorKind::Unsupported,
        "u4[3] is packed",
    );
}

#[test]
fn unpacking_ignores_padding_and_zero_extends_signed_types() {
    let (_tasks, device) = manual();
    let (buffer, mut writer) = device.allocate(shape("i4[3]")).unwrap();
    writer
        .output()
        .unwrap()
        .bytes_mut()
        .unwrap()
        .copy_from_slice(&[0x8f, 0xa1]);
    writer.finish();
    assert_eq!(
        buffer.start_read_bytes([0; 3]).wait().unwrap(),
        [0x0f, 0x08, 0x01]
    );
    assert_eq!(buffer.to_vec::<I4>().unwrap(), [-1, -8, 1].map(I4::new));
}

#[test]
fn the_packing_order_is_explicit() {
    let (_tasks, device) = manual();
    let cases: [(_, &[u8], _, &[u8]); 4] = [
        (DType::U4, &[1, 2, 3], PackOrder::HighFirst, &[0x12, 0x30]),
        (DType::U4, &[1, 2, 3], PackOrder::LowFirst, &[0x21, 0x03]),
        (DType::U2, &[0, 1, 2, 3], PackOrder::HighFirst, &[0x1b]),
        (DType::U2, &[0, 1, 2, 3], PackOrder::LowFirst, &[0xe4]),
    ];
    for (dtype, elements, order, packed) in cases {
        let array = ArrayShape::new(dtype, [elements.len()])
            .unwrap()
            .with_pack_order(order);
        let buffer = device.import(array).untyped().copy(elements).unwrap();
        assert_eq!(stored(&buffer), packed);
        assert_eq!(
            buffer
                .start_read_bytes(vec![0; elements.len()])
                .wait()
                .unwrap(),
            elements
        );
    }
}

#[test]
fn sub_byte_leaves_of_a_tuple_round_trip() {
    let (_pool, device) = pooled();
    let nibbles = [1, 2, 3].map(U4::new);
    let dynamic = device
        .import(shape("u4[<=5]"))
        .dims([3])
        .copy(&nibbles)
        .unwrap();
    let members = [
        device.copy_from(&nibbles).unwrap(),
        device.copy_from(&[0xabu8]).unwrap(),
        dynamic,
    ];
    let tuple = device.tuple(members).unwrap().copy_to(&device).unwrap();
    assert_eq!(
        tuple.start_read_bytes([0; 7]).wait().unwrap(),
        [1, 2, 3, 0xab, 1, 2, 3]
    );
    assert_eq!(tuple.leaf(2).unwrap().to_vec::<U4>().unwrap(), nibbles);
}

#[test]
fn every_element_type_round_trips() {
    let (_tasks, device) = manual();
    for &dtype in DType::ALL {
        let mask = u8::MAX >> 8usize.saturating_sub(dtype.bits());
        let bytes: Vec<u8> = (0..11 * dtype.host_bytes())
            .map(|at| (at * 37) as u8 & mask)
            .collect();
        let buffer = device
            .import(Shape::array(dtype, [11]).unwrap())
            .untyped()
            .copy(&bytes)
            .unwrap();
        assert_eq!(buffer.stored_bytes(), (11 * dtype.bits()).div_ceil(8));
        assert_eq!(
            buffer
                .start_read_bytes(vec![0; bytes.len()])
                .wait()
                .unwrap(),
            bytes,
            "{dtype}"
        );
    }
}

#[test]
fn an_empty_tuple_waits_for_its_writer_and_passes_its_error_on() {
    let (tasks, device) = manual();
    let failing = || {
        let execution = device.execute("effect").output(shape("()"));
        execution.run(|(): ()| Err(boom())).unwrap()
    };
    let donated = |donor: Buffer| {
        let (buffer, writer) = donor.donate().unwrap().commit();
        writer.finish();
        buffer
    };
    let beside_an_array = || {
        let members = [failing(), device.copy_from(&[7]).unwrap()];
        device.tuple(members).unwrap()
    };
    let results = [
        failing(),
        failing().copy_to(&device).unwrap(),
        donated(failing()),
        device.tuple([failing()]).unwrap(),
        donated(beside_an_array()),
        beside_an_array(),
    ];
    let events = results.each_ref().map(|result| result.ready().unwrap());
    assert!(events.iter().all(|event| !event.is_resolved()));
    assert_eq!(results[5].leaf(0).unwrap().to_vec::<i32>().unwrap(), [7]);
    tasks.run();
    for event in events {
        assert_fails(event.wait(), ErrorKind::Other, "boom");
    }
}

#[test]
fn splitting_the_writer_of_an_empty_tuple_defines_it() {
    let (_tasks, device) = manual();
    let (buffer, writer) = device.allocate(shape("((), ())")).unwrap();
    assert!(writer.split().unwrap().is_empty());
    assert!(matches!(buffer.ready().unwrap().try_get(), Some(Ok(()))));
}
