//! Defects that a sanitizer must report, so that its silence elsewhere means something. They are tests
//! only under `.ci/sanitize`.

#![allow(dead_code)]

use std::hint::black_box;
use std::process::Command;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering::Relaxed};
use std::{env, thread};

use roundel::task::{AsyncCell, Pool};
use roundel::{Device, Feed, Shape};

/// Runs `defect` in a child, which must end with `report`.
fn caught(report: &str, defect: impl FnOnce(&Pool)) {
    const CHILD: &str = "ROUNDEL_TEST_DEFECT";
    if env::var_os(CHILD).is_some() {
        return defect(&Pool::builder().workers(2).build().unwrap());
    }
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap()]);
    for name in ["ASAN_OPTIONS", "TSAN_OPTIONS"] {
        let options = env::var(name).unwrap_or_default();
        command.env(name, options + ":log_path=stderr:symbolize=0");
    }
    let output = command.env(CHILD, "1").output().unwrap();
    let text = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && text.contains(report), "{text}");
}

fn read_dangling(address: *const u8) {
    // SAFETY: none. This is the defect.
    black_box(unsafe { address.read_volatile() });
}

#[cfg_attr(roundel_asan, test)]
fn a_read_of_a_dropped_cell() {
    caught("heap-use-after-free", |_| {
        let cell = AsyncCell::ready(1u8);
        let address = &raw const *cell.wait().unwrap();
        drop(cell);
        read_dangling(address);
    });
}

#[cfg_attr(roundel_asan, test)]
fn a_read_of_a_buffer_that_is_back_in_its_pool() {
    caught("use-after-poison", |pool| {
        let device = Device::cpu(pool.spawner()).build();
        let buffer = device.copy_from(&[1u8; 64]).unwrap();
        let address = buffer.view::<u8>().unwrap().as_ptr();
        drop(buffer);
        read_dangling(address);
    });
}

#[cfg_attr(roundel_asan, test)]
fn a_read_of_an_item_that_is_back_in_its_feed() {
    caught("use-after-poison", |pool| {
        let device = Device::cpu(pool.spawner()).build();
        let feed = Feed::infeed(&device).budget(128).build().unwrap();
        let shape = Shape::of::<u8>([64]).unwrap();
        feed.push_slice(&shape, &[1u8; 64]).unwrap();
        let item = feed.pop().unwrap().unwrap();
        let address = item.view::<u8>().unwrap().as_ptr();
        drop(item);
        read_dangling(address);
    });
}

#[cfg_attr(roundel_asan, test)]
fn a_read_of_a_frame_that_has_returned() {
    #[inline(never)]
    fn lend() -> *const u8 {
        let local = [1u8; 64];
        black_box(local.as_ptr())
    }
    caught("stack-use-after-return", |_| read_dangling(lend()));
}

#[cfg_attr(roundel_asan, test)]
fn a_forgotten_cell() {
    caught("detected memory leaks", |_| {
        (0..100).for_each(|value| std::mem::forget(AsyncCell::ready(value)));
    });
}

#[cfg_attr(roundel_tsan, test)]
fn two_tasks_that_write_one_byte() {
    static BYTE: AtomicPtr<u8> = AtomicPtr::new(std::ptr::null_mut());
    static STEPS: AtomicUsize = AtomicUsize::new(0);
    caught("data race", |pool| {
        BYTE.store(Box::leak(Box::new(0)), Relaxed);
        let write = || {
            // They take turns, with no synchronisation: writes at one instant can both pass unseen.
            let turn = STEPS.fetch_add(1, Relaxed);
            while STEPS.load(Relaxed) < 2 + turn {
                thread::yield_now();
            }
            // SAFETY: none. This is the defect.
            unsafe { BYTE.load(Relaxed).write_volatile(1) };
            STEPS.fetch_add(1, Relaxed);
            Ok(())
        };
        for task in [write; 2].map(|write| pool.spawner().spawn(write)) {
            task.wait().unwrap();
        }
    });
}
