//! The entries that wait for a match.
//!
//! Whoever removes an entry under the lock decides its fate, be it a match, a deadline, a cancellation
//! or an abort. Parties are told only after the lock is released, because telling runs their waiters.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::{Arc, Weak};
use std::time::Instant;

use super::Side;
use super::cancel::{Cancellation, Registration};
use super::lease::{Inbox, Parcel};
use super::timer::{Alarm, Timer};
use crate::error::contain;
use crate::task::together;
use crate::wait::stall::{SUSPECTS, Stall, Suspect};
use crate::wait::sync::Mutex;
use crate::{Error, ErrorKind, WaitPolicy};

pub(super) struct Table<K, M, D> {
    pub(super) step: u64,
    policy: WaitPolicy,
    hasher: RandomState,
    state: Mutex<State<K, M, D>>,
    pub(super) timer: Arc<Timer>,
}

struct State<K, M, D> {
    /// Ordered by a hash taken beforehand, so that a key's `hash` never runs under the lock.
    entries: BTreeMap<EntryId, Entry<K, M, D>>,
    arrivals: u64,
    is_enrolled: bool,
    /// How many had arrived at the last warning, which was about all of them.
    warned_of: u64,
    aborted: Option<Error>,
}

/// Names one wait on a key, so that a late cancellation cannot hit the key's next user.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct EntryId {
    hash: u64,
    arrival: u64,
}

struct Entry<K, M, D> {
    key: Arc<K>,
    party: Party<M, D>,
    incarnation: Option<u64>,
    _alarm: Option<Alarm>,
    _registration: Option<Registration>,
}

pub(super) enum Party<M, D> {
    Producer(Parcel<M, D>),
    Consumer(Inbox<M, D>),
}

impl<M, D> Party<M, D> {
    fn side(&self) -> Side {
        match self {
            Self::Producer(_) => Side::Producer,
            Self::Consumer(_) => Side::Consumer,
        }
    }

    fn fail(self, error: Error) {
        match self {
            Self::Producer(parcel) => parcel.loan.finish(Err(error)),
            Self::Consumer(inbox) => inbox.fail(error),
        }
    }

    /// Delivers the producer's parcel to the consumer.
    fn pair(self, other: Self) {
        match (self, other) {
            (Self::Producer(parcel), Self::Consumer(inbox))
            | (Self::Consumer(inbox), Self::Producer(parcel)) => inbox.deliver(parcel),
            _ => unreachable!("a second party of the same side is refused"),
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Conditions<'a> {
    pub(super) deadline: Option<Instant>,
    pub(super) cancellation: Option<&'a Cancellation>,
    pub(super) incarnation: Option<u64>,
}

/// Why a party gets no match.
pub(super) enum Refusal {
    Cancelled,
    Expired,
    Duplicate,
    Incarnation { expected: u64, found: u64 },
    Failed(Error),
}

/// A way to end one entry's wait from outside, whatever the table's types.
#[derive(Clone)]
pub(super) struct Ticket {
    table: Weak<dyn Withdraw>,
    id: EntryId,
}

impl Ticket {
    /// Fails the entry. Does nothing if it is no longer waiting.
    pub(super) fn withdraw(&self, why: Refusal) {
        if let Some(table) = self.table.upgrade() {
            table.withdraw(self.id, why);
        }
    }
}

trait Withdraw: Send + Sync {
    fn withdraw(&self, id: EntryId, why: Refusal);
}

impl<K: Debug + Send + Sync, M: Send, D: Send> Withdraw for Table<K, M, D> {
    fn withdraw(&self, id: EntryId, why: Refusal) {
        let entry = self.state.lock().entries.remove(&id);
        if let Some(entry) = entry {
            self.refuse(&entry.key, entry.party, why);
        }
    }
}

/// A mistyped key leaves a producer and a consumer waiting side by side.
impl<K: Debug + Send + Sync, M: Send, D: Send> Suspect for Table<K, M, D> {
    fn look(&self, Stall { idle, .. }: Stall) -> bool {
        if !self.policy.warns_by(idle) {
            return false;
        }
        let mut state = self.state.lock();
        let latest = |side| {
            let entries = state.entries.iter().filter(|it| it.1.party.side() == side);
            let (id, entry) = entries.max_by_key(|it| it.0.arrival)?;
            Some((id.arrival, Arc::clone(&entry.key)))
        };
        let (offer, claim) = (latest(Side::Producer), latest(Side::Consumer));
        let newest = offer
            .as_ref()
            .zip(claim.as_ref())
            .map(|(offer, claim)| offer.0.max(claim.0));
        let is_new = newest.is_some_and(|arrival| arrival > state.warned_of);
        if is_new {
            state.warned_of = state.arrivals;
        }
        let (step, waiting) = (self.step, state.entries.len());
        drop(state);
        if let (true, Some((_, offered)), Some((_, claimed))) = (is_new, offer, claim) {
            let message = format!(
                "hand-off of step {step}: the process has been idle for {idle:.1?}, and no two keys \
                 match: of {waiting} waiting, a producer has {offered:?} and a consumer {claimed:?}"
            );
            self.policy.warn(message, Vec::new());
        }
        newest.is_some()
    }
}

/// What a newcomer finds on its key.
enum Found<K, M, D> {
    Nobody,
    Partner(Entry<K, M, D>),
    /// A consumer that expects another incarnation than the newcomer's. It fails; the offer waits.
    Misfit(Entry<K, M, D>, Refusal),
    Refused(Refusal),
}

impl<K: Eq, M, D> State<K, M, D> {
    fn find(&mut self, key: &K, hash: u64, side: Side, own: &Conditions<'_>) -> Found<K, M, D> {
        if let Some(cause) = &self.aborted {
            return Found::Refused(Refusal::Failed(cause.clone()));
        }
        if own.cancellation.is_some_and(Cancellation::is_cancelled) {
            return Found::Refused(Refusal::Cancelled);
        }
        let id = |arrival| EntryId { hash, arrival };
        let mut same_hash = self.entries.range(id(0)..=id(u64::MAX));
        let Some((&id, entry)) = same_hash.find(|(_, entry)| *entry.key == *key) else {
            return Found::Nobody;
        };
        if entry.party.side() == side {
            return Found::Refused(Refusal::Duplicate);
        }
        let (offered, expected) = match side {
            Side::Producer => (own.incarnation, entry.incarnation),
            Side::Consumer => (entry.incarnation, own.incarnation),
        };
        let found = offered.unwrap_or(0);
        let misfit = (expected.filter(|&expected| expected != found))
            .map(|expected| Refusal::Incarnation { expected, found });
        let mut remove = || self.entries.remove(&id).expect("it was just found");
        match (misfit, side) {
            (None, _) => Found::Partner(remove()),
            (Some(why), Side::Producer) => Found::Misfit(remove(), why),
            (Some(why), Side::Consumer) => Found::Refused(why),
        }
    }
}

impl<K, M, D> Table<K, M, D> {
    pub(super) fn new(step: u64, policy: WaitPolicy) -> Self {
        Self {
            step,
            policy,
            hasher: RandomState::new(),
            state: Mutex::new(State {
                entries: BTreeMap::new(),
                arrivals: 0,
                is_enrolled: false,
                warned_of: 0,
                aborted: None,
            }),
            timer: Arc::default(),
        }
    }

    pub(super) fn abort(&self, cause: Error) {
        let mut state = self.state.lock();
        state.aborted.get_or_insert_with(|| cause.clone());
        let entries = std::mem::take(&mut state.entries);
        drop(state);
        // A waiter of one party may block on another.
        together(|| {
            for entry in entries.into_values() {
                contain(|| entry.party.fail(cause.clone()));
            }
        });
    }

    pub(super) fn waiting(&self) -> Vec<(Arc<K>, Side)> {
        let by_arrival: BTreeMap<_, _> = (self.state.lock().entries.iter())
            .map(|(id, entry)| (id.arrival, (Arc::clone(&entry.key), entry.party.side())))
            .collect();
        by_arrival.into_values().collect()
    }

    #[cold]
    fn refuse(&self, key: &dyn Debug, party: Party<M, D>, why: Refusal) {
        let error = explain(self.step, key, party.side(), why);
        party.fail(error);
    }
}

fn explain(step: u64, key: &dyn Debug, side: Side, why: Refusal) -> Error {
    let (kind, what) = match why {
        Refusal::Failed(cause) => return cause,
        Refusal::Cancelled => (ErrorKind::Cancelled, format!("the {side} was cancelled")),
        Refusal::Expired => (
            ErrorKind::Timeout,
            format!("the {side} was unmatched at its deadline"),
        ),
        Refusal::Duplicate => (
            ErrorKind::InvalidState,
            format!("a {side} is already waiting"),
        ),
        Refusal::Incarnation { expected, found } => (
            ErrorKind::Mismatch,
            format!("expected incarnation {expected} of the producer, found {found}"),
        ),
    };
    Error::new(
        kind,
        format!("hand-off of step {step}, key {key:?}: {what}"),
    )
}

impl<K, M, D> Table<K, M, D>
where
    K: Hash + Eq + Debug + Send + Sync + 'static,
    M: Send + 'static,
    D: Send + 'static,
{
    /// Matches `party`, refuses it, or leaves it waiting and gives its ticket.
    pub(super) fn arrive(
        self: &Arc<Self>,
        key: K,
        party: Party<M, D>,
        conditions: &Conditions<'_>,
    ) -> Option<Ticket> {
        let hash = self.hasher.hash_one(&key);
        let mut state = self.state.lock();
        let misfit = match state.find(&key, hash, party.side(), conditions) {
            Found::Nobody => None,
            Found::Misfit(entry, why) => Some((entry, why)),
            Found::Partner(entry) => {
                drop(state);
                party.pair(entry.party);
                return None;
            }
            Found::Refused(why) => {
                drop(state);
                self.refuse(&key, party, why);
                return None;
            }
        };
        if !std::mem::replace(&mut state.is_enrolled, true) {
            #[cfg(not(roundel_loom))]
            super::census::TABLES.enrol(Arc::<Self>::downgrade(self));
            SUSPECTS.enrol(Arc::<Self>::downgrade(self));
        }
        let seated = self.seat(&mut state, key, hash, party, conditions);
        drop(state);
        if let Some((entry, why)) = misfit {
            self.refuse(&entry.key, entry.party, why);
        }
        (seated.map_err(|(key, party, why)| self.refuse(&key, party, why))).ok()
    }

    fn seat(
        self: &Arc<Self>,
        state: &mut State<K, M, D>,
        key: K,
        hash: u64,
        party: Party<M, D>,
        conditions: &Conditions<'_>,
    ) -> Result<Ticket, (K, Party<M, D>, Refusal)> {
        state.arrivals += 1;
        let arrival = state.arrivals;
        let ticket = Ticket {
            table: Arc::downgrade(self) as _,
            id: EntryId { hash, arrival },
        };
        let watch = || {
            let registration = conditions.cancellation.map(|by| by.register(&ticket));
            let alarm = conditions.deadline.map(|at| self.timer.set(at, &ticket));
            Ok((registration.transpose()?, alarm.transpose()?))
        };
        let (_registration, _alarm) = match watch() {
            Ok(watchers) => watchers,
            Err(why) => return Err((key, party, why)),
        };
        let entry = Entry {
            key: Arc::new(key),
            party,
            incarnation: conditions.incarnation,
            _alarm,
            _registration,
        };
        state.entries.insert(ticket.id, entry);
        Ok(ticket)
    }
}
