//! Collectives, through the public API.

#![cfg(not(roundel_loom))]

#[macro_use]
mod conformance;
#[cfg(target_os = "linux")]
mod hosts;
#[cfg(target_os = "linux")]
mod processes;
mod threads;
