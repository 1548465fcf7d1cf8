//! The memory that the ranks of one host share, between threads or between processes.
//!
//! All the `unsafe` of the collectives is here. A [`Host`] is a rank's view of what the whole job
//! shares: inboxes, heaps and staging areas. A [`Team`] is its view of one group's block. The ranks of
//! a team go through [`Rounds`] together, and an [`Exchange`] carries out a plan in some of those.

mod block;
#[cfg(target_os = "linux")]
mod children;
mod copy;
mod direct;
mod exchange;
#[cfg(target_os = "linux")]
pub(crate) mod heap;
mod held;
mod helpers;
mod host;
mod inbox;
#[cfg(target_os = "linux")]
mod mapping;
mod offers;
mod operands;
#[cfg(target_os = "linux")]
pub(crate) mod processes;
mod protocol;
mod rounds;
mod slice;
pub(crate) mod slot;
mod staged;
mod team;
mod threads;
mod tree;

pub(crate) use block::{Block, Ending};
pub(crate) use copy::unload;
pub(crate) use exchange::{Exchange, Outcome, Progress, Started};
pub(crate) use held::{Held, Owner};
pub(crate) use host::{Errand, Host, Pass, Settings};
pub(crate) use inbox::{Inbox, Words};
pub(crate) use operands::Operands;
pub(crate) use protocol::{Background, Baton, Holder};
pub(crate) use rounds::Rounds;
pub use slice::SharedSlice;
pub(crate) use team::{Gone, Team};

use crate::{Error, ErrorKind};

/// The error for something read from shared memory that no rank would have written.
#[cold]
pub(crate) fn corrupt(found: impl std::fmt::Display) -> Error {
    let message = format!("the group's shared memory is damaged: it holds {found}");
    Error::new(ErrorKind::InvalidState, message)
}
