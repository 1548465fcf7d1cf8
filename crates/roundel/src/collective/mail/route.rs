//! The description of a send or a receive, apart from its memory.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use crate::collective::blame::Blame;
use crate::collective::link::Link;
use crate::tensor::DType;
use crate::wait::record::{Kind, Record};

/// Where a message goes to or comes from, and its tag. A plain rank converts to one with tag 0.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Route {
    pub(super) peer: Option<usize>,
    pub(super) tag: u32,
    pub(in crate::collective) dtype: Option<DType>,
    pub(in crate::collective) deadline: Option<Instant>,
}

impl Route {
    /// To or from `rank`, with tag 0.
    pub fn rank(rank: usize) -> Self {
        Self {
            peer: Some(rank),
            ..Self::any()
        }
    }

    /// From any rank, with tag 0. For receives only.
    pub fn any() -> Self {
        Self {
            peer: None,
            tag: 0,
            dtype: None,
            deadline: None,
        }
    }

    /// Sets the tag. A receive matches only sends with the same one.
    pub fn tag(self, tag: u32) -> Self {
        Self { tag, ..self }
    }

    /// Treats memory passed as `u8` as elements of `dtype`.
    pub fn dtype(mut self, dtype: DType) -> Self {
        self.dtype = Some(dtype);
        self
    }

    /// Fails at `deadline`, in place of the limit in the communicator's wait policy.
    pub fn deadline(mut self, deadline: Instant) -> Self {
        self.deadline = Some(deadline);
        self
    }
}

impl From<usize> for Route {
    fn from(rank: usize) -> Self {
        Self::rank(rank)
    }
}

/// What a receive got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Received {
    /// The rank that sent the message.
    pub source: usize,
    /// The elements in the message, which are at the start of the memory.
    pub count: usize,
}

impl Received {
    pub(in crate::collective) const NOTHING: Self = Self {
        source: 0,
        count: 0,
    };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Direction {
    Send = 1,
    Receive = 2,
}

#[derive(Clone, Copy, Debug)]
pub(in crate::collective) struct Transfer {
    pub(super) direction: Direction,
    pub(in crate::collective) route: Route,
}

/// In the word that records a blocking transfer, the direction is lowest, the peer plus one follows,
/// and the tag is the upper half.
const PEER_SHIFT: u32 = 2;

impl Transfer {
    pub(in crate::collective) fn send(route: Route) -> Self {
        let direction = Direction::Send;
        Self { direction, route }
    }

    pub(in crate::collective) fn receive(route: Route) -> Self {
        let direction = Direction::Receive;
        Self { direction, route }
    }

    /// Lets other ranks say what this one is waiting for.
    pub(in crate::collective) fn record_blocking(transfer: Option<&Self>, link: &Link) {
        let word = transfer.map_or(0, |&Self { direction, route }| {
            let peer = route.peer.map_or(0, |peer| (peer as u32).wrapping_add(1));
            u64::from(route.tag) << 32 | u64::from(peer << PEER_SHIFT) | direction as u64
        });
        link.words().own.blocked_in.store(word, Relaxed);
    }

    /// The transfer that [`Self::record_blocking`] made `word` of.
    pub(in crate::collective) fn recorded(word: u64) -> Option<Self> {
        let direction = [Direction::Send, Direction::Receive]
            .into_iter()
            .find(|&direction| word & direction as u64 != 0)?;
        let route = Route {
            peer: ((word as u32 >> PEER_SHIFT) as usize).checked_sub(1),
            ..Route::any().tag((word >> 32) as u32)
        };
        Some(Self { direction, route })
    }

    pub(in crate::collective) fn blame(&self, link: &Link) -> Blame {
        Blame::new(self.to_string(), self.candidates(link), link)
    }

    pub(in crate::collective) fn describe(&self, link: &Link) -> Record {
        let kind = match self.direction {
            Direction::Send => Kind::Send,
            Direction::Receive => Kind::Receive,
        };
        Record {
            sequence: self.route.tag.into(),
            any: self.route.peer.is_none(),
            ..Record::new(kind, self).awaiting(self.candidates(link))
        }
    }

    /// The ranks that can end it.
    fn candidates(&self, link: &Link) -> Vec<usize> {
        match self.route.peer {
            // A peer out of range is refused as soon as the call is looked at, which may not be yet.
            Some(peer) => vec![peer.min(link.seat.size - 1)],
            None if link.seat.size == 1 => vec![0],
            None => link.seat.peers().collect(),
        }
    }
}

impl fmt::Display for Transfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.direction {
            Direction::Send => "send to ",
            Direction::Receive => "receive from ",
        })?;
        match self.route.peer {
            Some(peer) => write!(f, "rank {peer}")?,
            None => f.write_str("any rank")?,
        }
        write!(f, " with tag {}", self.route.tag)
    }
}
