//! The ways in which a rank is numbered. Only a [`JobRank`] can be printed, so that is what every
//! message names.

use std::fmt;

use crate::{Error, ErrorKind, Result};

/// The most ranks of a job on all its hosts, which is also what each type here holds.
pub(crate) const MAX_RANKS: usize = 1 << 16;
/// The most ranks of a job of processes on one host.
pub(crate) const MAX_PROCESSES: usize = 256;

macro_rules! rank_types {
    ($($(#[$doc:meta])* $name:ident)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub(crate) struct $name(u16);

        impl $name {
            #[inline]
            pub(crate) const fn new(index: usize) -> Self {
                debug_assert!(index < MAX_RANKS);
                Self(index as u16)
            }

            #[inline]
            pub(crate) const fn index(self) -> usize {
                self.0 as usize
            }

            /// Every rank of `size`, in order.
            #[inline]
            pub(crate) fn all(size: usize) -> impl Iterator<Item = Self> + Clone {
                (0..size).map(Self::new)
            }
        }
    )*};
}

rank_types! {
    /// Among all the ranks that joined together.
    JobRank
    /// Among the ranks of the job that are on this host.
    LocalRank
    /// Among the members of a group. This is what callers pass, and what `Error::ranks` gives.
    GroupRank
    /// Among the members of a group that are on one host.
    HostRank
}

impl fmt::Display for JobRank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {}", self.0)
    }
}

/// "rank 3", or "ranks 0, 2, 5-9".
pub(crate) fn name(ranks: impl IntoIterator<Item = JobRank>) -> String {
    let mut ranks: Vec<_> = ranks.into_iter().map(JobRank::index).collect();
    ranks.sort_unstable();
    crate::error::name_ranks(&ranks)
}

/// Checks that the caller's `what`, such as a root, is one of `size` ranks.
#[inline]
pub(crate) fn check(what: &str, rank: Option<usize>, size: usize) -> Result<()> {
    match rank {
        Some(rank) if rank >= size => Err(Error::invalid(format!(
            "expected a {what} below {size}, the number of ranks, found {rank}"
        ))),
        _ => Ok(()),
    }
}

/// The error for an uneven block of another length than its receiver expects.
pub(crate) fn counts_differ(
    source: JobRank,
    target: JobRank,
    [sent, expected]: [usize; 2],
) -> Error {
    let message = format!("{source} sends {sent} elements to {target}, which expects {expected}");
    Error::new(ErrorKind::Mismatch, message)
}
