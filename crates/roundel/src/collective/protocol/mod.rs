//! The lock-free steps of the collectives, apart from the memory that they order.
//!
//! There is no `unsafe` here and no transport, so loom checks this code as it ships. The types that
//! lie in the control block are valid for any bits, and start as zeros.

mod baton;
mod loans;
#[cfg(all(test, roundel_loom))]
mod loom_tests;
mod ring;
mod rounds;
mod stand_in;

pub(super) use baton::Baton;
pub(super) use loans::{Borrower, Failure};
pub(super) use ring::{Ends, Ring, RoomWanted, Turn};
pub(super) use rounds::{Arrival, completes_round};
pub(super) use stand_in::StandIn;
