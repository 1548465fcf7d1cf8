//! The runtime as a whole, through the public API.

#![cfg(not(roundel_loom))]

#[cfg(target_os = "linux")]
mod job;
mod lifetime;
mod spmd;

use roundel::Runtime;

fn runtime(devices: usize) -> Runtime {
    Runtime::builder().cpu_devices(devices).build().unwrap()
}
