//! One conformance suite for every kind of device, through the public API.
//!
//! A case runs as `cpu`, as `stand_in` on the stand-in for the CUDA driver, and as `real` on this
//! machine's GPUs. The last passes where there are none, and fails where the driver is broken.

#![cfg(all(target_os = "linux", not(roundel_loom)))]

/// Cases that every device passes.
macro_rules! on_every_device {
    ($(fn $name:ident($rig:ident) $body:block)*) => {
        on_gpus!(@cases $($name($rig) $body {
            #[test]
            fn cpu() {
                case(Rig::cpu()).unwrap();
            }
        })*);
    };
}

/// Cases that mean something only on a GPU.
macro_rules! on_gpus {
    ($(fn $name:ident($rig:ident) $body:block)*) => {
        on_gpus!(@cases $($name($rig) $body {})*);
    };
    (@cases $($name:ident($rig:ident) $body:block { $($more:item)? })*) => {$(
        mod $name {
            use super::*;

            fn case($rig: Rig) -> Result<()> $body

            $($more)?

            #[test]
            fn stand_in() {
                on_stand_in(case);
            }

            #[test]
            fn real() {
                Setup::real().run(|_| on_gpus_if_any(case));
            }
        }
    )*};
}

mod buffers;
mod collectives;
mod driver;
mod export;
mod failures;
mod feeds;
mod memory;
mod ordering;
mod programs;
mod rig;

use std::fmt::Debug;
use std::time::{Duration, Instant};

use cuda_stand_in::{Setup, control};
use roundel::device::{MemorySpace, cuda};
use roundel::{Buffer, Device, Error, ErrorKind, Feed, Result, Shape};

use rig::Rig;

/// How long a test waits for what must happen.
const PATIENCE: Duration = Duration::from_secs(60);

/// Runs a case on two GPUs of the stand-in, and requires that it leaves nothing behind there.
fn on_stand_in(case: fn(Rig) -> Result<()>) {
    cuda_stand_in::run(|| {
        case(Rig::cuda([0, 1]).unwrap()).unwrap();
        assert_eq!(control::count("pageable-copies"), 0);
        assert_nothing_is_left();
    });
}

fn assert_nothing_is_left() {
    for what in ["device-bytes", "pinned-bytes", "events"] {
        eventually(&format!("no {what} are left"), || control::count(what) == 0);
    }
    // A device keeps one stream and destroys three. One that failed to open may have made only the first.
    eventually("only the compute streams are left", || {
        3 * control::count("streams") <= control::count("cuStreamDestroy_v2") + 3
    });
}

/// Runs a case on two GPUs, or on the only one twice over.
fn on_gpus_if_any(case: fn(Rig) -> Result<()>) {
    match cuda::device_count().expect("the driver is broken") {
        0 => println!("skipped: there is no GPU"),
        count => case(Rig::cuda([0, 1 % count]).unwrap()).unwrap(),
    }
}

fn shape(text: &str) -> Shape {
    text.parse().unwrap()
}

#[track_caller]
fn values(buffer: &Buffer) -> Vec<u32> {
    buffer.to_vec().unwrap()
}

fn is_pending(buffer: &Buffer) -> bool {
    !buffer.ready().unwrap().is_resolved()
}

#[track_caller]
fn eventually(what: &str, holds: impl Fn() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// Gives what must not happen the time to happen. A slow machine can only make such a test more lenient.
fn pause() {
    std::thread::sleep(Duration::from_millis(10));
}

#[track_caller]
fn assert_fails<T: Debug>(result: Result<T, impl Into<Error>>, kind: ErrorKind, text: &str) {
    let error = result.map_err(Into::into).unwrap_err();
    assert!(
        error.kind() == kind && error.to_string().contains(text),
        "{error:?}"
    );
}
