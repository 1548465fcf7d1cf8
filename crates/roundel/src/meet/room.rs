//! Where open rounds wait: one shard of a keyed table, or the whole of a standing group.
//!
//! Whoever takes a round out of its room, under the room's lock, decides how it ends: the last to
//! arrive takes it to lead it, and the first to give up takes it to fail it. That makes giving up
//! atomic against the leader's borrowing of the values, and frees the key before the function runs.

use std::collections::{BTreeMap, VecDeque};

use smallvec::{SmallVec, smallvec};

use super::seat::{Outcome, Seat, SeatRef};
use crate::wait::Signal;
use crate::wait::sync::Mutex;
use crate::{Error, ErrorKind};

/// The seats of one round, by rank.
type Seats<K> = SmallVec<[Option<SeatRef<K>>; 4]>;

#[repr(C, align(128))]
pub(super) struct Room<K> {
    state: Mutex<State<K>>,
    /// Apart from the lock, so that a notifier reads it from its own cache.
    pub(super) signal: crossbeam_utils::CachePadded<Signal>,
}

struct State<K> {
    /// Each open round has a thread blocked in it, so there are few, and a scan is the fastest search.
    open: SmallVec<[OpenRound<K>; 1]>,
    closed: Option<Error>,
    /// For a standing group, how each of the rounds failed that a rank has yet to come to. They have
    /// no key to tell them apart, so its next calls stand for those rounds and not for the open one.
    missed: Option<BTreeMap<usize, VecDeque<ErrorKind>>>,
}

struct OpenRound<K> {
    hash: u32,
    /// The rank that came first, whose key and types the others must match.
    opener: u32,
    arrived: u32,
    seats: Seats<K>,
}

/// What became of a participant that asked to join.
pub(super) enum Joined<'a, K> {
    /// Its seat is in the round.
    Waiting,
    /// It came last. Every seat is here, its own included.
    Leading(Taken<'a, K>),
    /// It contradicts those who had joined, whose seats are here. Its own is not.
    Conflicting(Taken<'a, K>, Conflict),
    /// The round that it comes to has failed in this way without it.
    Late(ErrorKind),
    Closed(Error),
}

/// How a newcomer contradicts an open round, and the rank there that it contradicts.
pub(super) enum Conflict {
    Size { rank: usize, size: usize },
    Types { rank: usize, types: fn() -> String },
    DuplicateRank,
}

impl<K> OpenRound<K> {
    fn opener(&self) -> &Seat<'_, K> {
        let seat = self.seats[self.opener as usize].as_ref();
        seat.expect("an open round keeps its opener's seat").get()
    }

    fn conflict(&self, newcomer: &Seat<'_, K>, size: usize) -> Option<Conflict> {
        let (rank, signature) = (self.opener as usize, self.opener().signature);
        if self.seats.len() != size {
            let size = self.seats.len();
            Some(Conflict::Size { rank, size })
        } else if self.seats[newcomer.rank].is_some() {
            Some(Conflict::DuplicateRank)
        } else if signature != newcomer.signature {
            let types = signature.describe;
            Some(Conflict::Types { rank, types })
        } else {
            None
        }
    }
}

impl<K> State<K> {
    /// The open round that holds `seat`.
    fn position(&self, seat: &Seat<'_, K>) -> Option<usize> {
        self.open.iter().position(
            |round| matches!(round.seats.get(seat.rank), Some(Some(held)) if held.is(seat)),
        )
    }

    /// Takes out a round that fails as `kind`. A `newcomer` has come to it, though it has no seat.
    #[cold]
    fn fail(&mut self, index: usize, kind: ErrorKind, newcomer: Option<usize>) -> Seats<K> {
        let seats = self.open.swap_remove(index).seats;
        if let Some(missed) = &mut self.missed {
            for rank in vacant(&seats)
                .into_iter()
                .filter(|&it| Some(it) != newcomer)
            {
                missed.entry(rank).or_default().push_back(kind);
            }
        }
        seats
    }

    #[inline]
    fn take_missed(&mut self, rank: usize) -> Option<ErrorKind> {
        self.missed.as_mut()?.get_mut(&rank)?.pop_front()
    }
}

impl Room<()> {
    /// The room of a standing group, in which every rank's nth call is for the nth round.
    pub(super) fn standing() -> Self {
        let mut room = Self::default();
        room.state.get_mut().missed = Some(BTreeMap::new());
        room
    }
}

impl<K> Default for Room<K> {
    fn default() -> Self {
        Self {
            state: Mutex::new(State {
                open: SmallVec::new(),
                closed: None,
                missed: None,
            }),
            signal: Default::default(),
        }
    }
}

impl<K> Room<K> {
    /// Puts `seat`, whose rank is below `size`, in the round on its key, opening one if need be.
    /// If this unwinds, which a key's `eq` may cause, the seat has not joined.
    pub(super) fn join(&self, seat: SeatRef<K>, hash: u32, size: usize) -> Joined<'_, K>
    where
        K: Eq,
    {
        let (key, rank) = (seat.get().key(), seat.get().rank);
        let mut state = self.state.lock();
        if let Some(cause) = &state.closed {
            return Joined::Closed(cause.clone());
        }
        if let Some(kind) = state.take_missed(rank) {
            return Joined::Late(kind);
        }
        let same_key = |round: &OpenRound<K>| round.hash == hash && round.opener().key() == key;
        let Some(index) = state.open.iter().position(same_key) else {
            if size == 1 {
                return Joined::Leading(self.taken(smallvec![Some(seat)]));
            }
            let mut seats: Seats<K> = (0..size).map(|_| None).collect();
            seats[rank] = Some(seat);
            state.open.push(OpenRound {
                hash,
                opener: rank as u32,
                arrived: 1,
                seats,
            });
            return Joined::Waiting;
        };
        let round = &mut state.open[index];
        if let Some(conflict) = round.conflict(seat.get(), size) {
            let seats = state.fail(index, ErrorKind::Mismatch, Some(rank));
            return Joined::Conflicting(self.taken(seats), conflict);
        }
        round.seats[rank] = Some(seat);
        round.arrived += 1;
        if (round.arrived as usize) < size {
            return Joined::Waiting;
        }
        Joined::Leading(self.taken(state.open.swap_remove(index).seats))
    }

    /// Takes out the round that holds `seat`, unless someone else has, and so will answer it.
    pub(super) fn give_up(&self, seat: &Seat<'_, K>, why: ErrorKind) -> Option<Taken<'_, K>> {
        let mut state = self.state.lock();
        let index = state.position(seat)?;
        Some(self.taken(state.fail(index, why, None)))
    }

    /// The ranks that the round of `seat` waits for, if it is still open.
    pub(super) fn missing(&self, seat: &Seat<'_, K>) -> Option<Vec<usize>> {
        let state = self.state.lock();
        Some(vacant(&state.open[state.position(seat)?].seats))
    }

    /// Fails every open and later round. The first cause stands.
    pub(super) fn close(&self, cause: &Error) {
        let mut state = self.state.lock();
        state.closed.get_or_insert_with(|| cause.clone());
        let open = std::mem::take(&mut state.open);
        drop(state);
        for round in open {
            self.taken(round.seats).answer(&Err(cause.clone()));
        }
    }

    fn taken(&self, seats: Seats<K>) -> Taken<'_, K> {
        let signal = &self.signal;
        Taken { seats, signal }
    }
}

fn vacant<K>(seats: &Seats<K>) -> Vec<usize> {
    (0..seats.len())
        .filter(|&rank| seats[rank].is_none())
        .collect()
}

/// A round that has left its room. Its participants wait, whatever their deadlines, for its answer.
pub(super) struct Taken<'a, K> {
    seats: Seats<K>,
    signal: &'a Signal,
}

impl<K> Taken<'_, K> {
    pub(super) fn seats(&self) -> impl Iterator<Item = &SeatRef<K>> {
        self.seats.iter().flatten()
    }

    pub(super) fn missing(&self) -> Vec<usize> {
        vacant(&self.seats)
    }

    pub(super) fn answer(&mut self, outcome: &Outcome) {
        for seat in self.seats.drain(..).flatten() {
            seat.answer(outcome.clone());
        }
        self.signal.notify();
    }
}

impl<K> Drop for Taken<'_, K> {
    fn drop(&mut self) {
        if !self.seats.is_empty() {
            let message = "a participant panicked before the round could end";
            self.answer(&Err(Error::new(ErrorKind::Panicked, message)));
        }
    }
}
