//! The four ways of importing host data.

use roundel::buffer::{CopyReason, Imported, Placement};
use roundel::tensor::U4;

use crate::*;

fn negate(buffer: Buffer) -> Buffer {
    let (next, mut writer) = buffer.donate().unwrap().commit();
    let elements = writer.output().unwrap().into_elements::<i32>().unwrap();
    elements.iter_mut().for_each(|element| *element = -*element);
    writer.finish();
    next
}

#[test]
fn a_copy_is_made_during_the_call() {
    let (_tasks, device) = manual();
    let mut data = COUNTING;
    let buffer = device.import(shape("i32[2,4]")).copy(&data).unwrap();
    data.fill(0);
    assert_eq!(values(&buffer), COUNTING);
}

#[test]
fn a_background_copy_hands_the_data_back_after_the_copy() {
    let (tasks, device) = manual();
    let (data, record) = host();
    let imported = device.import(shape("i32[8]")).start_copy(data).unwrap();
    assert_eq!(imported.placement, Placement::Copied(CopyReason::Requested));
    assert!(
        !imported.host.token().is_resolved() && !imported.buffer.ready().unwrap().is_resolved()
    );
    tasks.run();
    imported.host.wait().unwrap().values.fill(0);
    assert_eq!(
        (values(&imported.buffer), record.drops()),
        (COUNTING.to_vec(), 1)
    );
}

#[test]
fn a_share_uses_the_hosts_memory_and_frees_it_once_with_the_buffers() {
    let (_tasks, device) = manual();
    let (data, record) = host();
    let data = Box::new(data);
    let at = data.values.as_ptr().addr();
    let Imported {
        buffer,
        placement,
        host,
        ..
    } = device.import(shape("i32[8]")).share(Boxed(data)).unwrap();
    assert_eq!(
        (placement, address(&buffer), in_use(&device)),
        (Placement::Shared, at, 0)
    );
    let (usage, freed) = (buffer.usage().unwrap(), host.token().clone());
    drop((buffer, host));
    assert_eq!((freed.is_resolved(), record.drops()), (false, 0));
    drop(usage);
    assert_eq!((freed.is_resolved(), record.drops()), (true, 1));
}

struct Boxed(Box<Host>);

impl AsRef<[i32]> for Boxed {
    fn as_ref(&self) -> &[i32] {
        &self.0.values
    }
}

#[test]
fn a_read_only_share_is_never_written() {
    let (_tasks, device) = manual();
    let imported = device.import(shape("i32[8]")).share(host().0).unwrap();
    let negated = negate(imported.buffer);
    assert_eq!(imported.host.wait().unwrap().values, COUNTING);
    assert_eq!(values(&negated), COUNTING.map(|value| -value));

    let imported = device.import(shape("i32[8]")).share(host().0).unwrap();
    assert!(
        imported
            .buffer
            .release()
            .unwrap()
            .unwrap()
            .as_bytes_mut()
            .is_none()
    );
}

#[test]
fn a_writable_share_is_written_in_place_by_a_donation() {
    let (_tasks, device) = manual();
    let (data, record) = host();
    let buffer = device
        .import(shape("i32[8]"))
        .share_mut(data)
        .unwrap()
        .buffer;
    let negated = negate(buffer);
    assert_eq!((record.drops(), device.memory_stats().allocations), (0, 0));
    drop(negated);
    assert_eq!(
        (record.drops(), *record.last.lock().unwrap()),
        (1, COUNTING.map(|value| -value))
    );
}

#[test]
fn an_import_says_beforehand_and_afterwards_why_it_copies() {
    use {CopyReason::*, Placement::*};
    let (_tasks, device) = manual();
    let import = |text| device.import(shape(text));
    let cases = [
        (
            import("i32[2,2]").byte_strides([8, 4], 16),
            Shared,
            &[4, 5, 6, 7][..],
        ),
        (
            import("i32[3]").byte_strides([4], 4),
            Copied(Alignment),
            &[1, 2, 3],
        ),
        (
            import("i32[2,3]").byte_strides([4, 8], 0),
            Copied(Strides),
            &[0, 2, 4, 1, 3, 5],
        ),
        (
            import("i32[2,2]").byte_strides([0, -4], 28),
            Copied(Strides),
            &[7, 6, 7, 6],
        ),
        (
            import("i32[<=9]").dims([8]),
            Copied(DynamicShape),
            &COUNTING,
        ),
    ];
    for (import, placement, expected) in cases {
        let (data, _) = host();
        assert_eq!(import.placement(&data.values).unwrap(), placement);
        let imported = import.share_mut(data).unwrap();
        assert_eq!(
            (imported.placement, &values(&imported.buffer)[..]),
            (placement, expected)
        );
        assert_eq!(imported.host.token().is_resolved(), placement != Shared);
    }
    let nibbles = [1, 2, 3, 4].map(U4::new);
    let imported = import("u4[2,2]")
        .byte_strides([1, 2], 0)
        .share(nibbles)
        .unwrap();
    assert_eq!(imported.placement, Copied(Packing));
    assert_eq!(
        imported.buffer.to_vec::<U4>().unwrap(),
        [1, 3, 2, 4].map(U4::new)
    );
}

#[test]
fn a_refused_import_hands_the_data_back() {
    let (tasks, _) = manual();
    let device = Device::cpu(&tasks.spawner).memory_limit(16).build();
    let import = |text| device.import(shape(text));
    let cases = [
        (
            import("i32[7]"),
            "i32[7] takes 28 bytes on the host, found 32",
        ),
        (
            import("f32[8]"),
            "expected the elements of f32[8], found i32",
        ),
        (import("(i32[8])"), "found the tuple"),
        (import("i32[8]").byte_strides([8], 0), "there are 32 bytes"),
        (import("i32[<=4]").dims([8]), "do not fit"),
        (import("i32[8]"), "out of memory"),
    ];
    for (import, why) in cases {
        let refused = import.start_copy(host().0).unwrap_err();
        assert!(refused.to_string().contains(why), "{refused}");
        assert_eq!(refused.value.values, COUNTING);
    }
}

#[test]
fn untyped_data_is_taken_as_bytes() {
    let (_tasks, device) = manual();
    let buffer = device
        .import(shape("f32[]"))
        .untyped()
        .copy(&1.5f32.to_ne_bytes())
        .unwrap();
    assert_eq!(buffer.to_vec::<f32>().unwrap(), [1.5]);
}

#[test]
fn host_data_that_answers_differently_each_time_is_asked_once() {
    #[derive(Debug)]
    struct Shifty(Host, AtomicUsize);
    impl AsRef<[i32]> for Shifty {
        fn as_ref(&self) -> &[i32] {
            &self.0.values[self.1.fetch_add(1, SeqCst)..]
        }
    }
    let (_tasks, device) = manual();
    let imported = device
        .import(shape("i32[8]"))
        .share(Shifty(host().0, 0.into()))
        .unwrap();
    assert_eq!(values(&imported.buffer), COUNTING);
    drop(imported.buffer);
    assert_eq!(imported.host.wait().unwrap().1.into_inner(), 1);
}

#[test]
fn the_destructor_of_shared_data_may_use_the_buffer_that_is_being_deleted() {
    struct Nosy(Host, Arc<std::sync::OnceLock<Buffer>>);
    impl AsRef<[i32]> for Nosy {
        fn as_ref(&self) -> &[i32] {
            &self.0.values
        }
    }
    impl Drop for Nosy {
        fn drop(&mut self) {
            self.0.values[0] = self.1.get().unwrap().is_deleted().into();
        }
    }
    let (_tasks, device) = manual();
    for during_donation in [false, true] {
        let (slot, (data, record)) = (Arc::new(std::sync::OnceLock::new()), host());
        let buffer = device
            .import(shape("i32[8]"))
            .share(Nosy(data, slot.clone()))
            .unwrap()
            .buffer;
        let buffer = slot.get_or_init(|| buffer);
        let donation = during_donation.then(|| buffer.donate().unwrap());
        buffer.delete();
        drop(donation);
        assert_eq!(record.last.lock().unwrap()[0], 1);
    }
}

#[test]
fn a_long_chain_of_shared_views_is_freed_on_an_ordinary_stack() {
    let (_tasks, device) = manual();
    let mut buffer = device.copy_from(&[1]).unwrap();
    for _ in 0..50_000 {
        let view = buffer.view::<i32>().unwrap();
        buffer = device.import(buffer.shape()).share(view).unwrap().buffer;
    }
    assert_eq!((values(&buffer), in_use(&device)), (vec![1], 4));
    drop(buffer);
    assert_eq!(in_use(&device), 0);
}
