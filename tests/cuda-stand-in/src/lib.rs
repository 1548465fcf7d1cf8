//! A strict stand-in for the CUDA driver library, and the means to run a test against it.
//!
//! As a shared library, this crate exports the driver's functions over imaginary GPUs. It takes every
//! liberty that NVIDIA's documentation leaves a driver, and grants none that a caller is not promised.
//! A broken rule ends the process with a message, so that no caller can swallow it.
//!
//! As a Rust library, it has [`run`], which repeats a test in processes that find the stand-in under the
//! name `libcuda.so.1`, and [`control`], with which such a test steers it.
#![cfg(target_os = "linux")]

mod abi;
pub mod control;
mod harness;
mod machine;
mod ptx;

pub use harness::{Setup, has_real_driver, run};
