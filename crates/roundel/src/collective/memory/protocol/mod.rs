//! The lock-free steps of the collectives, apart from the memory that they order.
//!
//! Loom checks this code as it ships. The types that lie in shared memory are valid for any bits, and
//! start as zeros.

mod background;
mod baton;
mod loans;
#[cfg(all(test, roundel_loom))]
mod loom_tests;
mod queue;
mod rounds;

pub(crate) use background::Background;
pub(crate) use baton::{Baton, Holder};
pub(crate) use loans::{Borrower, Failure};
pub(crate) use queue::{CellState, Cursor, Queue, RoomWanted, Tickets};
pub(crate) use rounds::{Arrival, Meeting, completes_round};
