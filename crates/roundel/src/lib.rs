//! The host runtime under tensor programs.
//!
//! Roundel is a few parts, each usable alone and each built from those below it:
//!
//! | module | what it gives |
//! |---|---|
//! | [`runtime`] | a pool, devices and feeds together, and one program run on every device |
//! | [`feed`] | infeed and outfeed: queues of buffers, bounded in bytes |
//! | [`collective`] | all-reduce and its relatives, sends and receives, sub-groups |
//! | [`buffer`] | tracked buffers, and executions ordered by their events |
//! | [`device`] | where buffers live and executions run |
//! | [`meet`] | rendezvous, and zero-copy hand-off |
//! | [`task`] | async cells on a work-stealing pool |
//! | [`status`] | who waits for what, in this process or another |
//! | [`tensor`] | element types and shapes |
//!
//! Nothing hangs in silence. A failure is an [`Error`] that names the ranks at fault, and a wait for
//! another rank warns and then fails as its [`WaitPolicy`] says. Start with [`runtime`].

// The loom build leaves out the upper layers, and so the users of much that is below.
#![cfg_attr(roundel_loom, allow(dead_code, unused_imports, unreachable_pub))]

#[cfg(not(roundel_loom))]
#[doc(hidden)]
#[path = "private.rs"]
pub mod __private;
pub mod buffer;
#[cfg(not(roundel_loom))]
pub mod collective;
#[cfg(all(test, roundel_loom))]
mod collective {
    mod memory {
        mod protocol;
    }
}
pub mod device;
mod error;
pub mod feed;
#[cfg(all(any(test, fuzzing), target_os = "linux", not(roundel_loom)))]
pub mod fuzz;
pub mod meet;
#[cfg(not(roundel_loom))]
mod network;
#[cfg(not(roundel_loom))]
pub mod runtime;
mod sanitize;
#[cfg(not(roundel_loom))]
pub mod status;
pub mod task;
pub mod tensor;
mod trace;
mod wait;

pub use buffer::Buffer;
#[cfg(not(roundel_loom))]
pub use collective::Communicator;
pub use device::Device;
pub use error::{Error, ErrorKind, Result, Returned};
pub use feed::Feed;
#[cfg(not(roundel_loom))]
pub use runtime::{Replica, Runtime};
pub use tensor::{DType, Reduce, Shape};
pub use wait::{WaitPolicy, Warning};
