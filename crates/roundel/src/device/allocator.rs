//! A device's pool of blocks, and its account of the bytes in use.

use std::collections::BTreeMap;

use crate::error::{Error, ErrorKind, Result};
use crate::wait::sync::Mutex;

/// A device's memory at one moment. Sizes are in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryStats {
    /// What buffers and released [`Memory`](super::Memory) hold, by their own sizes.
    /// Shared host memory and items that a feed still accounts for are not in it.
    pub in_use: usize,
    /// The most that `in_use` has been.
    pub peak: usize,
    /// What the pool keeps for reuse.
    pub idle: usize,
    /// The most that allocations may bring `in_use` to.
    pub limit: Option<usize>,
    /// How many allocations there have been.
    pub allocations: u64,
    /// How many of those the pool served, without asking the system.
    pub reused: u64,
}

/// A block of some memory space, which frees itself when it is dropped.
pub(super) trait Pooled {
    /// The capacity of a new block for `bytes`.
    fn capacity_for(bytes: usize) -> usize;

    fn capacity(&self) -> usize;

    /// It has gone onto a shelf, or come off one.
    fn set_idle(&self, _idle: bool) {}
}

/// Whether a block has been used before.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Age {
    /// All zeros, if it is on the host.
    Fresh,
    /// Holds what its last user left.
    Reused,
}

pub(super) struct Allocator<Block> {
    idle_limit: usize,
    state: Mutex<State<Block>>,
}

struct State<Block> {
    stats: MemoryStats,
    /// The idle blocks, by capacity. There are few capacities, so empty shelves stay.
    shelves: BTreeMap<usize, Shelf<Block>>,
    /// Counts the blocks put on a shelf.
    clock: u64,
}

#[derive(Default)]
struct Shelf<Block> {
    /// The last one, being the likeliest to be in cache, goes first.
    blocks: Vec<Block>,
    last_stocked: u64,
}

impl<Block: Pooled + Default> Allocator<Block> {
    pub(super) fn new(limit: Option<usize>, idle_limit: usize) -> Self {
        let state = State {
            stats: MemoryStats {
                limit,
                ..MemoryStats::default()
            },
            shelves: BTreeMap::new(),
            clock: 0,
        };
        Self {
            idle_limit,
            state: Mutex::new(state),
        }
    }

    pub(super) fn stats(&self) -> MemoryStats {
        self.state.lock().stats
    }

    /// Charges `len` bytes and finds a block for them, or has `create` make one.
    pub(super) fn allocate(
        &self,
        len: usize,
        create: impl Fn(usize) -> Result<Block>,
    ) -> Result<(Block, Age)> {
        let mut state = self.state.lock();
        // Charged first, so that racing allocations cannot pass the limit together.
        state.charge_within_limit(len)?;
        if let Some(block) = state.take(Block::capacity_for(len)) {
            state.stats.reused += 1;
            state.count_allocation();
            return Ok((block, Age::Reused));
        }
        let evicted = state.evict(self.idle_limit);
        drop(state);
        drop(evicted);

        let block = create(len).or_else(|error| match error.kind() {
            ErrorKind::OutOfMemory => {
                self.trim();
                create(len)
            }
            _ => Err(error),
        });
        let mut state = self.state.lock();
        match block {
            Ok(_) => state.count_allocation(),
            Err(_) => state.stats.in_use -= len,
        }
        Ok((block?, Age::Fresh))
    }

    /// Charges for a block that exists already. Refusing would free nothing and lose its data,
    /// so this may pass the limit.
    pub(super) fn adopt(&self, len: usize) {
        let stats = &mut self.state.lock().stats;
        stats.in_use = stats.in_use.saturating_add(len);
        stats.peak = stats.peak.max(stats.in_use);
    }

    /// Ends the charge of `len` bytes, and keeps their block for reuse if there is room.
    pub(super) fn free(&self, block: Block, len: usize) {
        let mut state = self.state.lock();
        state.stats.in_use -= len;
        if (1..=self.idle_limit).contains(&block.capacity()) {
            state.stock(block);
        }
        let evicted = state.evict(self.idle_limit);
        drop(state);
        drop(evicted);
    }

    /// Gives every idle block back to the system.
    pub(super) fn trim(&self) {
        let evicted = self.state.lock().evict(0);
        drop(evicted);
    }
}

impl<Block: Pooled + Default> State<Block> {
    fn charge_within_limit(&mut self, len: usize) -> Result<()> {
        let MemoryStats { in_use, limit, .. } = self.stats;
        let limit = limit.unwrap_or(usize::MAX);
        let total = in_use
            .checked_add(len)
            .filter(|&total| total <= limit || len == 0);
        self.stats.in_use = total.ok_or_else(|| {
            let message =
                format!("{len} bytes were asked for, with {in_use} in use of a limit of {limit}");
            Error::new(ErrorKind::OutOfMemory, message)
        })?;
        Ok(())
    }

    fn count_allocation(&mut self) {
        self.stats.allocations += 1;
        self.stats.peak = self.stats.peak.max(self.stats.in_use);
    }

    fn take(&mut self, capacity: usize) -> Option<Block> {
        let block = self.shelves.get_mut(&capacity)?.blocks.pop()?;
        block.set_idle(false);
        self.stats.idle -= capacity;
        Some(block)
    }

    fn stock(&mut self, block: Block) {
        block.set_idle(true);
        self.clock += 1;
        self.stats.idle += block.capacity();
        let shelf = self.shelves.entry(block.capacity()).or_default();
        shelf.last_stocked = self.clock;
        shelf.blocks.push(block);
    }

    /// Takes blocks of the sizes longest out of use, until the rest fit in `idle_limit` and under the
    /// device's limit. The caller frees them once it has unlocked, as unmapping is slow.
    fn evict(&mut self, idle_limit: usize) -> Vec<Block> {
        let MemoryStats { in_use, limit, .. } = self.stats;
        let room = limit.map_or(idle_limit, |limit| {
            limit.saturating_sub(in_use).min(idle_limit)
        });
        let mut evicted = Vec::new();
        while self.stats.idle > room {
            let stocked = self
                .shelves
                .iter()
                .filter(|(_, shelf)| !shelf.blocks.is_empty());
            let Some((&capacity, _)) = stocked.min_by_key(|(_, shelf)| shelf.last_stocked) else {
                break;
            };
            evicted.extend(self.take(capacity));
        }
        evicted
    }
}
