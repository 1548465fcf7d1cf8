//! The keyed zero-copy hand-off.

mod cancel;
#[cfg(not(roundel_loom))]
pub(super) mod census;
mod lease;
mod table;
mod timer;

use std::fmt;
use std::hash::Hash;
use std::sync::Arc;
use std::time::Instant;

pub use cancel::Cancellation;
pub use lease::{Claim, Lease};

use self::lease::Parcel;
use self::table::{Conditions, Party, Table};
use crate::task::Pending;
use crate::{Error, ErrorKind, WaitPolicy};

/// A table in which a producer lends memory `M`, with metadata `D`, to the consumer of the same key.
///
/// The two come in either order, and neither call blocks. A match frees the key at once. Clones share
/// the table, and dropping the last one fails whoever still waits with [`ErrorKind::Closed`].
/// A key's `eq` runs under the table's lock and must not use the table.
pub struct HandOff<K, M, D = ()>(Arc<Owner<K, M, D>>);

/// Closes the table with the last handle, though a timer or a cancellation may still be using it.
struct Owner<K, M, D>(Arc<Table<K, M, D>>);

impl<K, M, D> Drop for Owner<K, M, D> {
    fn drop(&mut self) {
        let message = format!("the hand-off table of step {} was dropped", self.0.step);
        self.0.abort(Error::new(ErrorKind::Closed, message));
    }
}

/// One of the two parties to a hand-off.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Side {
    /// The party that offers memory.
    Producer,
    /// The party that claims it.
    Consumer,
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Producer => "producer",
            Self::Consumer => "consumer",
        })
    }
}

/// Who was waiting in a [`HandOff`] at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Listing<K> {
    /// The table's step id.
    pub step: u64,
    /// Each waiting key and the side that waits on it, oldest first.
    pub waiting: Vec<(K, Side)>,
}

impl<K, M, D> HandOff<K, M, D> {
    /// An empty table. The step id appears in messages and listings.
    pub fn new(step: u64) -> Self {
        Self::with_wait_policy(step, WaitPolicy::default())
    }

    /// An empty table that warns as `policy` says, when an offer and a claim wait on different keys in
    /// an idle process. Only a [deadline](Terms::deadline) fails them.
    pub fn with_wait_policy(step: u64, policy: WaitPolicy) -> Self {
        Self(Arc::new(Owner(Arc::new(Table::new(step, policy)))))
    }

    /// Starts an offer or a claim on `key`.
    pub fn key(&self, key: K) -> Terms<'_, K, M, D> {
        Terms {
            table: self.table(),
            key,
            conditions: Conditions::default(),
        }
    }

    /// Fails everyone who waits with `cause`, and every later call with the first cause given.
    /// Leases that are out stay valid and end normally.
    pub fn abort(&self, cause: Error) {
        self.table().abort(cause);
    }

    /// Lists who is waiting.
    pub fn list(&self) -> Listing<K>
    where
        K: Clone,
    {
        let waiting = self.table().waiting().into_iter();
        Listing {
            step: self.table().step,
            waiting: waiting.map(|(key, side)| (K::clone(&key), side)).collect(),
        }
    }

    fn table(&self) -> &Arc<Table<K, M, D>> {
        &self.0.0
    }
}

impl<K, M, D> Clone for HandOff<K, M, D> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<K, M, D> fmt::Debug for HandOff<K, M, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("HandOff").field("step", &self.table().step)).finish_non_exhaustive()
    }
}

/// The key and options of an offer or a claim, from [`HandOff::key`].
///
/// A second offer, or a second claim, on a key that is waiting fails with
/// [`ErrorKind::InvalidState`], and the first goes on waiting.
#[must_use = "nothing happens until `offer` or `claim`"]
pub struct Terms<'a, K, M, D = ()> {
    table: &'a Arc<Table<K, M, D>>,
    key: K,
    conditions: Conditions<'a>,
}

impl<'a, K, M, D> Terms<'a, K, M, D>
where
    K: Hash + Eq + fmt::Debug + Send + Sync + 'static,
    M: Send + 'static,
    D: Send + 'static,
{
    /// Fails with [`ErrorKind::Timeout`] if there is no match by `deadline`, whether or not anyone is
    /// blocked on the result. A lease is never taken back.
    pub fn deadline(mut self, deadline: Instant) -> Self {
        self.conditions.deadline = Some(deadline);
        self
    }

    /// Fails with [`ErrorKind::Cancelled`] if `cancellation` is triggered before the match.
    pub fn cancelled_by(mut self, cancellation: &'a Cancellation) -> Self {
        self.conditions.cancellation = Some(cancellation);
        self
    }

    /// For an offer, the incarnation of the producer's device, which is otherwise 0. For a claim, the
    /// incarnation expected: any other fails the claim with [`ErrorKind::Mismatch`] and leaves the
    /// offer waiting.
    pub fn incarnation(mut self, incarnation: u64) -> Self {
        self.conditions.incarnation = Some(incarnation);
        self
    }

    /// Lends `memory` to the key's consumer. It comes back when the lease ends or the offer fails.
    pub fn offer(self, memory: M, metadata: D) -> Pending<M> {
        let (loan, pending) = Pending::new(memory);
        let party = Party::Producer(Parcel { loan, metadata });
        self.table.arrive(self.key, party, &self.conditions);
        pending
    }

    /// Asks for a lease on the memory of the key's producer.
    pub fn claim(self) -> Claim<M, D> {
        Claim::new(|inbox| (self.table).arrive(self.key, Party::Consumer(inbox), &self.conditions))
    }
}

impl<K: fmt::Debug, M, D> fmt::Debug for Terms<'_, K, M, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_tuple("Terms")
            .field(&self.key)
            .field(&self.conditions))
        .finish()
    }
}
