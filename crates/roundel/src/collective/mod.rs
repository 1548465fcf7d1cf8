//! Collectives: all-reduce and its relatives, sends and receives, and sub-groups.
//!
//! Each rank holds a [`Communicator`]. An [`Op`] describes a collective, which can be run over
//! slices, started over memory that it owns, or put in the graph of work on buffers. The common
//! calls have methods of their own.
//!
//! ```
//! use roundel::collective::{Communicator, Op};
//! use roundel::tensor::Reduce;
//!
//! let ranks = Communicator::threads(3)?.into_iter().map(|comm| {
//!     std::thread::spawn(move || {
//!         let mut data = [comm.rank() as f32, 1.0];
//!         comm.all_reduce(&mut data, Reduce::Sum)?;
//!         assert_eq!(data, [3.0, 3.0]);
//!
//!         let gathering = comm.start(&Op::all_gather(), [comm.rank() as u8], vec![0; 3]);
//!         // Other work can go here.
//!         let (_, everyone) = gathering.wait()?;
//!         assert_eq!(everyone, [0, 1, 2]);
//!         Ok::<(), roundel::Error>(())
//!     })
//! });
//! for rank in ranks.collect::<Vec<_>>() {
//!     rank.join().unwrap()?;
//! }
//! # Ok::<(), roundel::Error>(())
//! ```
//!
//! The ranks can also be processes, on one host or several: see [`Communicator::from_env`].
//!
//! Reductions fold in rank order, so every rank gets the same bits on every run. Ranks that ask for
//! different things all get an error that says who asked for what, and can go on. A timeout, an
//! abort or a wait for a rank that has left ends the group: every later call returns that cause.

// From the top: `communicator`, `join`, `owned`, `buffers`, `shared` and `family` are the public
// calls. `engine` decides which thread advances the state machines in `call` and `mail`. Those speak
// the `protocol` over a `link`, through the memory that a `transport` supplies, and with other `hosts`.
mod blame;
mod blocks;
mod buffers;
mod call;
mod communicator;
mod ending;
mod engine;
mod family;
mod fork;
#[cfg(all(any(test, fuzzing), target_os = "linux"))]
pub(crate) mod fuzz;
mod header;
pub(crate) mod hosts;
mod job_id;
mod join;
mod launcher;
mod link;
mod mail;
mod note;
mod op;
mod owned;
mod presence;
mod protocol;
mod shared;
mod span;
mod subdivide;
#[cfg(test)]
mod tests;
mod traced;
mod transport;
mod unload;

pub use communicator::{Communicator, CommunicatorBuilder};
pub use job_id::JobId;
pub use mail::{Received, Route};
pub use op::Op;
pub use shared::SharedSlice;
#[cfg(target_os = "linux")]
pub(crate) use {hosts::mpi::identify_mpi, transport::processes::exact_core_quota};
