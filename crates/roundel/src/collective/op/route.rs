//! The description of a send or a receive, apart from its memory.

use std::time::{Duration, Instant};

use super::signature::digest_label;
use crate::tensor::DType;

/// Where a message goes to or comes from, and its tag. A plain rank converts to one with tag 0.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Route {
    pub(crate) peer: Option<usize>,
    pub(crate) tag: u32,
    pub(crate) dtype: Option<DType>,
    /// The digest of the label, or zero.
    pub(crate) label: u32,
    pub(crate) deadline: Option<Instant>,
    pub(crate) wait_limit: Option<Duration>,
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
            label: 0,
            deadline: None,
            wait_limit: None,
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

    /// Names what the message holds, such as a type that [`DType`] lacks. A message and its receive
    /// must have the same text, or none.
    pub fn label(mut self, text: &str) -> Self {
        self.label = digest_label(text);
        self
    }

    /// Fails at `deadline`, in place of the limit in the communicator's wait policy. A receive then
    /// fails alone, and takes no message. A send ends the group.
    pub fn deadline(mut self, deadline: Instant) -> Self {
        self.deadline = Some(deadline);
        self
    }

    /// Replaces the wait policy's limit for a started call, and counts as that does.
    pub(crate) fn wait_limit(mut self, limit: Duration) -> Self {
        self.wait_limit = Some(limit);
        self
    }
}

impl From<usize> for Route {
    fn from(rank: usize) -> Self {
        Self::rank(rank)
    }
}

/// What a receive got.
#[derive(Clone, Copy, Eq)]
#[non_exhaustive]
pub struct Received {
    /// The rank that sent the message.
    pub source: usize,
    /// The elements in the message, which are at the start of the memory.
    pub count: usize,
    /// The message's number among those that have come to its rank, by which it can be put back.
    pub(crate) arrival: u64,
}

impl PartialEq for Received {
    fn eq(&self, other: &Self) -> bool {
        (self.source, self.count) == (other.source, other.count)
    }
}

impl std::fmt::Debug for Received {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Received")
            .field("source", &self.source)
            .field("count", &self.count)
            .finish()
    }
}

impl Received {
    pub(crate) const NOTHING: Self = Self {
        source: 0,
        count: 0,
        arrival: 0,
    };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Send = 1,
    Receive = 2,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Transfer {
    pub(crate) direction: Direction,
    pub(crate) route: Route,
}

/// In the word that records a blocking transfer, the direction is lowest, the peer plus one follows,
/// and the tag is the upper half.
const PEER_SHIFT: u32 = 2;

impl Transfer {
    pub(crate) fn send(route: Route) -> Self {
        let direction = Direction::Send;
        Self { direction, route }
    }

    pub(crate) fn receive(route: Route) -> Self {
        let direction = Direction::Receive;
        Self { direction, route }
    }

    /// One word that is not zero, from which other ranks can say what this one is waiting for.
    pub(crate) fn to_word(self) -> u64 {
        let peer = (self.route.peer).map_or(0, |peer| (peer as u32).wrapping_add(1));
        u64::from(self.route.tag) << 32 | u64::from(peer << PEER_SHIFT) | self.direction as u64
    }

    pub(crate) fn from_word(word: u64) -> Option<Self> {
        let direction = [Direction::Send, Direction::Receive]
            .into_iter()
            .find(|&direction| word & direction as u64 != 0)?;
        let route = Route {
            peer: ((word as u32 >> PEER_SHIFT) as usize).checked_sub(1),
            ..Route::any().tag((word >> 32) as u32)
        };
        Some(Self { direction, route })
    }
}
