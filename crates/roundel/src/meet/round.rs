//! One participant's part in one round: joining, leading, waiting and giving up.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use smallvec::SmallVec;

use super::room::{Conflict, Joined, Room, Taken};
use super::seat::{Outcome, Seat};
use crate::error::{catch, name_ranks};
use crate::trace::{self, Event, Span};
use crate::wait::record::{Kind, Place, Record};
use crate::wait::{Wait, Waited};
use crate::{Error, ErrorKind, Result, WaitPolicy};

/// The most participants that a round may have.
pub const MAX_PARTICIPANTS: usize = 1 << 20;

/// What a barrier expects in place of a result, so that it pairs only with other barriers.
enum Barrier {}

/// What messages call a round.
#[derive(Clone, Copy)]
pub(super) struct Label<'a> {
    pub(super) name: &'a str,
    pub(super) key: &'a (dyn fmt::Debug + Sync),
}

impl fmt::Display for Label<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rendezvous {:?}, key {:?}", self.name, self.key)
    }
}

/// A round about to be joined, from [`Rendezvous::round`](super::Rendezvous::round) or
/// [`Standing::round`](super::Standing::round).
///
/// Every participant must end it in the same way, and with the same types. A participant that
/// disagrees on those or on the size, or repeats a rank, fails the round for all who have joined
/// with [`ErrorKind::Mismatch`].
#[must_use = "a round is joined by `meet`, `run` or `barrier`"]
pub struct Round<'a, K> {
    pub(super) room: &'a Room<K>,
    pub(super) key: &'a K,
    pub(super) hash: u32,
    pub(super) rank: usize,
    pub(super) size: usize,
    pub(super) label: Label<'a>,
    pub(super) policy: &'a WaitPolicy,
    pub(super) deadline: Option<Instant>,
}

impl<K: Eq + Sync> Round<'_, K> {
    /// Gives up at `deadline`, in place of the policy's limit.
    ///
    /// The first to give up fails the round for all who have joined, with [`ErrorKind::Timeout`] and
    /// the missing ranks, and frees the key. Once everyone has arrived nobody gives up, because the
    /// leader is reading their values.
    pub fn deadline(self, deadline: Instant) -> Self {
        let deadline = Some(deadline);
        Self { deadline, ..self }
    }

    /// Waits for everyone. The last to arrive calls its `lead` on all the values, in rank order, and
    /// everyone gets that result. A panic in `lead` becomes everyone's error.
    pub fn meet<V, R>(self, value: &V, lead: impl FnOnce(&[&V]) -> Result<R>) -> Result<Arc<R>>
    where
        V: ?Sized + Sync + 'static,
        R: Send + Sync + 'static,
    {
        match trace::may_be_on() {
            true => self.traced(move |round, span| {
                round.gather(value, |values| {
                    let _leader = span.inner("leader");
                    lead(values)
                })
            }),
            false => self.gather(value, lead),
        }
    }

    /// Like [`meet`](Self::meet), with no values.
    pub fn run<R: Send + Sync + 'static>(self, lead: impl FnOnce() -> Result<R>) -> Result<Arc<R>> {
        self.meet(&(), |_| lead())
    }

    /// Waits for everyone, with no values and no function.
    pub fn barrier(self) -> Result<()> {
        match trace::may_be_on() {
            true => self.traced(|round, _| round.pass()),
            false => self.pass(),
        }
    }

    #[inline(always)]
    fn gather<V, R>(&self, value: &V, lead: impl FnOnce(&[&V]) -> Result<R>) -> Result<Arc<R>>
    where
        V: ?Sized + Sync + 'static,
        R: Send + Sync + 'static,
    {
        let seat = Seat::new::<V, R>(self.key, self.rank, &value);
        let result = self.attend(seat, |round| {
            let values: Option<SmallVec<[&V; 8]>> =
                round.seats().map(|seat| seat.value::<V, R>()).collect();
            let values = values.expect("the types have been checked");
            catch("the leader of a rendezvous", || {
                Ok(Some(Arc::new(lead(&values)?) as _))
            })
        })?;
        let result = result.and_then(|result| result.downcast().ok());
        Ok(result.expect("participants agree on the result's type"))
    }

    #[inline(always)]
    fn pass(&self) -> Result<()> {
        let seat = Seat::new::<(), Barrier>(self.key, self.rank, &&());
        self.attend(seat, |_| Ok(None)).map(drop)
    }

    /// The traced round is a copy of the code, so that the other pays for one check and no more.
    #[cold]
    #[inline(never)]
    fn traced<T>(&self, attend: impl FnOnce(&Self, &Span) -> Result<T>) -> Result<T> {
        let mut span = trace::span(|| self.event());
        let outcome = attend(self, &span);
        span.note_outcome(&outcome);
        outcome
    }

    #[inline(always)]
    fn attend(&self, seat: Seat<'_, K>, lead: impl FnOnce(&Taken<'_, K>) -> Outcome) -> Outcome {
        if self.rank >= self.size || self.size > MAX_PARTICIPANTS {
            return Err(self.out_of_range());
        }
        // SAFETY: `join` either drops the reference, or puts it in a `Taken`, which answers it even
        // when dropped, or leaves it in the room, and then `Waiting` outstays it.
        let shared = unsafe { seat.share() };
        match self.room.join(shared, self.hash, self.size) {
            Joined::Waiting => Waiting(self.room, &seat).wait(self),
            Joined::Leading(mut round) => {
                let outcome = lead(&round);
                round.answer(&outcome);
                outcome
            }
            Joined::Conflicting(mut round, conflict) => {
                let outcome = Err(self.mismatch(&seat, conflict));
                round.answer(&outcome);
                outcome
            }
            Joined::Late(kind) => Err(self.late(kind)),
            Joined::Closed(cause) => Err(cause),
        }
    }
}

impl<K> Round<'_, K> {
    #[cold]
    fn event(&self) -> Event {
        let Label { name, key } = self.label;
        let event = Event::new("rendezvous", name).text("key", format_args!("{key:?}"));
        event.number("rank", self.rank).number("ranks", self.size)
    }

    #[cold]
    fn out_of_range(&self) -> Error {
        let Self { rank, size, .. } = self;
        Error::invalid(match size {
            1..=MAX_PARTICIPANTS => format!("expected a rank below {size}, found {rank}"),
            _ => format!("expected 1 to {MAX_PARTICIPANTS} participants, found {size}"),
        })
        .context(self.label)
    }

    #[cold]
    fn mismatch(&self, seat: &Seat<'_, K>, conflict: Conflict) -> Error {
        let (own, own_size) = (self.rank, self.size);
        let (other, what) = match conflict {
            Conflict::DuplicateRank => (own, format!("two participants claim rank {own}")),
            Conflict::Size { rank, size } => (
                rank,
                format!(
                    "rank {rank} expects {size} participants, but rank {own} expects {own_size}"
                ),
            ),
            Conflict::Types { rank, types } => {
                let (types, own_types) = (types(), (seat.signature.describe)());
                (
                    rank,
                    format!("rank {rank} {types}, but rank {own} {own_types}"),
                )
            }
        };
        Error::new(ErrorKind::Mismatch, format!("{}: {what}", self.label)).with_ranks([own, other])
    }

    #[cold]
    fn timeout(&self, wait: &Wait<'_>, missing: Vec<usize>) -> Error {
        let (label, waited, names) = (self.label, wait.elapsed(), name_ranks(&missing));
        let message = format!("{label}: timed out after {waited:.1?} waiting for {names}");
        Error::new(ErrorKind::Timeout, message).with_ranks(missing)
    }

    #[cold]
    fn late(&self, kind: ErrorKind) -> Error {
        let (label, rank) = (self.label, self.rank);
        let message = format!("{label}: the round failed before rank {rank} came to it");
        // Only a timeout is the latecomer's fault.
        Error::new(kind, message).with_ranks((kind == ErrorKind::Timeout).then_some(rank))
    }

    #[cold]
    fn describe(&self, missing: Option<Vec<usize>>) -> Record {
        let (label, rank) = (self.label, self.rank);
        let stage = missing.as_ref().map_or("the leader's function of ", |_| "");
        let place = Place {
            group: std::ptr::from_ref(self.room).addr() as u64 ^ u64::from(self.hash) << 32,
            rank: rank as u32,
            size: self.size as u32,
            ..Place::default()
        };
        let record = Record::new(
            Kind::Meeting,
            format_args!("{stage}{label}, as rank {rank}"),
        );
        record.at(place).awaiting(missing.unwrap_or_default())
    }

    #[cold]
    fn warn(&self, wait: &Wait<'_>, missing: Option<Vec<usize>>) {
        let late = match &missing {
            Some(ranks) => format!("{} to arrive", name_ranks(ranks)),
            None => "the leader's function: all participants have arrived".to_owned(),
        };
        let (label, rank, waited) = (self.label, self.rank, wait.elapsed());
        let message = format!("{label}: rank {rank} has waited {waited:.1?} for {late}");
        wait.warn(message, missing.unwrap_or_default());
    }
}

impl<K> fmt::Debug for Round<'_, K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Round({}, rank {} of {})",
            self.label, self.rank, self.size
        )
    }
}

/// Keeps a participant whose seat is in a round from leaving, by a panic too, until it is answered.
struct Waiting<'a, K>(&'a Room<K>, &'a Seat<'a, K>);

impl<K> Waiting<'_, K> {
    fn wait(self, round: &Round<'_, K>) -> Outcome {
        let Self(room, seat) = self;
        let _span = trace::span(|| Event::new("rendezvous", "wait"));
        let describe = || round.describe(room.missing(seat));
        let mut wait = Wait::with_policy(round.policy)
            .about(&describe)
            .deadline(round.deadline)
            .among(round.size);
        loop {
            match wait.until(&room.signal, || seat.take_outcome()) {
                Waited::Ready(outcome) => return outcome,
                Waited::Slow => round.warn(&wait, room.missing(seat)),
                Waited::TimedOut => match room.give_up(seat, ErrorKind::Timeout) {
                    Some(mut open) => open.answer(&Err(round.timeout(&wait, open.missing()))),
                    None => return self.outstay_deadline(round, &wait),
                },
            }
        }
    }

    /// Waits for a leader that took the round in time, still warning if it is slow.
    #[cold]
    fn outstay_deadline(&self, round: &Round<'_, K>, so_far: &Wait<'_>) -> Outcome {
        let warn_in =
            (round.policy.warn_after).and_then(|after| after.checked_sub(so_far.elapsed()));
        let mut wait = Wait::new(warn_in.and_then(|left| Instant::now().checked_add(left)));
        loop {
            if let Waited::Ready(outcome) = wait.until(&self.0.signal, || self.1.take_outcome()) {
                return outcome;
            }
            round.warn(so_far, None);
            wait = Wait::new(None);
        }
    }
}

impl<K> Drop for Waiting<'_, K> {
    #[inline]
    fn drop(&mut self) {
        let Self(room, seat) = *self;
        if !seat.is_answered() {
            drop(room.give_up(seat, ErrorKind::Panicked));
            Wait::new(None).until(&room.signal, || seat.is_answered().then_some(()));
        }
    }
}
