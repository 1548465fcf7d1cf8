//! What crosses the network, and the pooled memory that it lies in.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use crate::wait::fork::PerProcess;
use crate::wait::sync::Mutex;

pub(crate) const MAX_PAYLOAD: usize = 1 << 20;
pub(crate) const MAX_BYTES: usize = HEAD_BYTES + MAX_PAYLOAD;
const HEAD_BYTES: usize = size_of::<Head>();

/// Payloads above this are pooled, in sizes that are powers of two. The allocator would give fresh
/// pages for each.
const POOLED_ABOVE: usize = 16 << 10;
const MAX_POOLED_BYTES: usize = 64 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum What {
    /// A part of a collective.
    Data,
    /// A packet of a send or a receive.
    Message,
    /// How much the sender has consumed.
    Credit,
    /// The sender is leaving the group.
    Gone,
    /// The group has ended.
    Failure,
    /// What are the ranks of your host doing?
    Question,
    Answer,
    /// The sender has left every group, and can make no other.
    Left,
    /// For no job: the sender is exiting, and will not wait long for the others.
    Exit,
    /// For no job: a step of a meeting of all processes.
    Meeting,
}

impl What {
    /// Each is at the index that `as u8` gives.
    const ALL: [Self; 10] = [
        Self::Data,
        Self::Message,
        Self::Credit,
        Self::Gone,
        Self::Failure,
        Self::Question,
        Self::Answer,
        Self::Left,
        Self::Exit,
        Self::Meeting,
    ];
}

/// The start of every packet.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Head {
    pub(crate) job: u64,
    /// Ranks of the job.
    pub(crate) to: u32,
    pub(crate) from: u32,
    pub(crate) what: u32,
    pub(crate) len: u32,
    /// Their meaning depends on `what`.
    pub(crate) words: [u64; 5],
}

impl Head {
    pub(crate) fn what(&self) -> Option<What> {
        What::ALL.get(self.what as usize).copied()
    }
}

#[derive(Default)]
struct Pool {
    /// The most recently used last, as it is the most likely to be in a cache.
    free: Vec<Vec<u8>>,
    bytes: usize,
}

static POOL: PerProcess<Mutex<Pool>> = PerProcess::new();

/// Memory for one packet, from [`Port::room`](super::Port::room). Its bytes are arbitrary at first,
/// and do not move when it does.
pub struct Room {
    memory: Vec<u8>,
    len: usize,
}

impl Room {
    pub(crate) fn new(len: usize) -> Self {
        assert!(len <= MAX_BYTES, "no packet has {len} bytes");
        Self::scratch(len)
    }

    /// Memory of any length for other uses. The allocator would give fresh pages each time.
    pub(crate) fn scratch(len: usize) -> Self {
        let payload = len.saturating_sub(HEAD_BYTES);
        if payload <= POOLED_ABOVE {
            let memory = vec![0; len];
            return Self { memory, len };
        }
        let size = HEAD_BYTES + payload.next_power_of_two();
        let mut pool = POOL.get().lock();
        let used = pool.free.iter().rposition(|memory| memory.len() == size);
        let used = used.map(|index| pool.free.remove(index));
        pool.bytes -= used.as_ref().map_or(0, Vec::len);
        drop(pool);
        let memory = used.unwrap_or_else(|| vec![0; size]);
        Self { memory, len }
    }

    /// Scratch memory with `parts` one after another.
    pub(crate) fn joining<'a>(parts: impl IntoIterator<Item = &'a [u8], IntoIter: Clone>) -> Self {
        let parts = parts.into_iter();
        let mut room = Self::scratch(parts.clone().map(<[u8]>::len).sum());
        parts.fold(0, |at, part| {
            room[at..][..part.len()].copy_from_slice(part);
            at + part.len()
        });
        room
    }

    pub(crate) fn holding(payload: &[u8]) -> Self {
        let mut room = Self::new(HEAD_BYTES + payload.len());
        room[HEAD_BYTES..].copy_from_slice(payload);
        room
    }

    pub(crate) fn payload(&self) -> &[u8] {
        &self[HEAD_BYTES..]
    }

    pub(crate) fn payload_mut(&mut self) -> &mut [u8] {
        &mut self[HEAD_BYTES..]
    }

    pub(crate) fn head(&self) -> Head {
        bytemuck::pod_read_unaligned(&self[..HEAD_BYTES])
    }

    pub(crate) fn seal(mut self, head: Head) -> Packet {
        let len = self.payload().len() as u32;
        self[..HEAD_BYTES].copy_from_slice(bytemuck::bytes_of(&Head { len, ..head }));
        Packet(Arc::new(self))
    }

    /// Cuts a received room down to its packet, if it holds a whole one. A short packet moves out of
    /// a long room, so that a queue of them takes little memory.
    pub(crate) fn trim(mut self) -> Option<Self> {
        let payload = (self.len >= HEAD_BYTES).then(|| self.head().len as usize)?;
        self.len = Some(HEAD_BYTES + payload).filter(|&len| len <= self.len)?;
        if payload > POOLED_ABOVE || self.memory.len() == self.len {
            return Some(self);
        }
        let (memory, len) = (self.to_vec(), self.len);
        Some(Self { memory, len })
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        if self.memory.len() <= HEAD_BYTES + POOLED_ABOVE || crate::sanitize::NO_RECYCLING {
            return;
        }
        let mut pool = POOL.get().lock();
        pool.bytes += self.memory.len();
        pool.free.push(std::mem::take(&mut self.memory));
        while pool.bytes > MAX_POOLED_BYTES {
            pool.bytes -= pool.free.remove(0).len();
        }
    }
}

impl Deref for Room {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.memory[..self.len]
    }
}

impl DerefMut for Room {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.memory[..self.len]
    }
}

impl fmt::Debug for Room {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Room({} bytes)", self.len)
    }
}

/// Bytes for a [`Network`](super::Network) to send. They stay in place until the last clone is dropped.
#[derive(Clone)]
pub struct Packet(Arc<Room>);

impl Deref for Packet {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl From<Room> for Packet {
    fn from(room: Room) -> Self {
        Self(Arc::new(room))
    }
}

impl fmt::Debug for Packet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Packet({} bytes)", self.len())
    }
}
