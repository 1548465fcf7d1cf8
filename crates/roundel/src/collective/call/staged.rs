//! Moves data by copying it through the slots, a chunk in each round.
//!
//! A slot is cut into lanes: one for all readers if they all read the same bytes, and otherwise one
//! for each. A small call is a single round. A large fold of whole inputs is *relayed*: each rank
//! folds only its share of a chunk, and writes the result over the lanes that it came in. After the
//! next round their owners collect it, and fill them again. So a cache line always moves between
//! cores with data that is wanted.

use std::ops::Range;

use smallvec::SmallVec;

use super::plan::{Blocks, Plan};
use crate::collective::link::Link;
use crate::collective::op::Kind;
use crate::collective::span::Span;
use crate::collective::transport::Slot;
use crate::collective::unload::{Unload, recycling_pays};
use crate::tensor::Kernel;

/// Relaying costs one more round. It pays once a rank would otherwise fold this many bytes.
const RELAY_ABOVE: usize = 16 << 10;
/// When ranks share cores, a round costs a context switch for each.
const RELAY_ABOVE_WITH_SHARED_CORES: usize = 64 << 10;

/// Shorter chunks gain nothing on near cores, and lose on far ones.
const LEAST_ONE_WAY_CHUNK: usize = 32 << 10;

/// A round takes about as long as a copy of this many bytes, when each rank has a core.
const ROUND_BYTES: usize = 8 << 10;

/// A lane is emptied and filled again this much at a time, while it is in the nearest cache.
const REFILL_BYTES: usize = 4 << 10;

/// When data goes one way, only between chunks can writing and reading overlap. So a call takes the
/// time of one chunk more than its data, and of a round for each. That is least at a square root.
/// Where ranks share cores a round costs context switches, so there are few.
#[inline]
fn one_way_chunk(longest: usize, link: &Link) -> usize {
    let best = match link.shares_cores || longest <= LEAST_ONE_WAY_CHUNK {
        true => longest / 4,
        false => longest.saturating_mul(ROUND_BYTES).isqrt(),
    };
    best.max(LEAST_ONE_WAY_CHUNK)
}

/// How a call is cut into rounds. All ranks work out the same.
#[derive(Clone, Copy, Default)]
pub(super) struct Staging {
    lanes: usize,
    lane_bytes: usize,
    relayed: bool,
    pub(super) rounds: usize,
}

impl Staging {
    #[inline(always)]
    pub(super) fn new(plan: &Plan, link: &Link) -> Self {
        let size = link.size();
        let limit = match link.shares_cores {
            true => RELAY_ABOVE_WITH_SHARED_CORES,
            false => RELAY_ABOVE,
        };
        let relayed = plan.kind.folds_whole() && plan.longest.saturating_mul(size) > limit;
        let lanes = if relayed || plan.kind.scatters() {
            size
        } else {
            1
        };
        let longest = match relayed {
            true => Blocks::shares(plan.longest, size).of(0).len(),
            false => plan.longest,
        };
        let mut capacity = link.next_slot().capacity();
        // A step of a call across hosts is a piece of a pipeline already.
        let is_step = || link.shares_cores && link.hosts.is_some();
        if matches!(plan.kind, Kind::Broadcast | Kind::Scatter | Kind::Gather) && !is_step() {
            capacity = capacity.min(one_way_chunk(longest, link).saturating_mul(lanes));
        }
        let (lane_bytes, chunks) = if longest.saturating_mul(lanes) <= capacity {
            (longest, 1)
        } else {
            let lane_bytes = capacity / lanes / Slot::LINE * Slot::LINE;
            (lane_bytes, longest.div_ceil(lane_bytes))
        };
        Self {
            lanes,
            lane_bytes,
            relayed,
            rounds: chunks + usize::from(relayed),
        }
    }

    /// The part of `block` that travels in `chunk`. It is empty past the block's end.
    #[inline]
    fn piece(&self, block: Range<usize>, chunk: usize) -> Range<usize> {
        let start = (block.start + chunk * self.lane_bytes).min(block.end);
        start..(start + self.lane_bytes).min(block.end)
    }

    /// The lane of `slot` that `reader` reads.
    #[inline(always)]
    fn lane(&self, slot: Slot, reader: usize) -> Span {
        let start = reader.min(self.lanes - 1) * self.lane_bytes;
        (slot.payload(self.lanes * self.lane_bytes)).cut(start..start + self.lane_bytes)
    }

    /// The piece of the input that `reader` gets in `chunk`.
    #[inline(always)]
    fn outgoing(&self, plan: &Plan, link: &Link, reader: usize, chunk: usize) -> Range<usize> {
        let block = match self.relayed {
            true => Blocks::shares(plan.input.len, link.size()).of(reader),
            false => plan.sends.of(reader),
        };
        self.piece(block, chunk)
    }

    /// Where this rank finds what `source` sends it in `chunk`.
    #[inline(always)]
    fn incoming(&self, plan: &Plan, link: &Link, source: usize, chunk: usize) -> Span {
        if source == link.rank {
            plan.input.cut(self.outgoing(plan, link, source, chunk))
        } else {
            self.lane(link.slot(source), link.rank)
        }
    }

    /// Copies `chunk` of the input to the next slot.
    ///
    /// # Safety
    /// The round must be complete, and the plan's memory live.
    #[inline(always)]
    pub(super) unsafe fn write(&self, plan: &Plan, link: &Link, chunk: usize) {
        if plan.input.len == 0 {
            return;
        }
        if self.relayed {
            // SAFETY: the caller's promise is the same.
            return unsafe { self.refill(plan, link, chunk) };
        }
        let readers = link.peers().filter(|peer| plan.targets.contains(peer));
        for reader in readers.take(self.lanes) {
            let piece = plan.input.cut(self.outgoing(plan, link, reader, chunk));
            // SAFETY: nobody reads the next slot until it is posted, or writes the input.
            unsafe { self.lane(link.next_slot(), reader).copy_from(piece) };
        }
    }

    /// Collects the results that the lanes of the next slot hold, which are of the chunk before last,
    /// and puts `chunk` in their place.
    ///
    /// # Safety
    /// As for [`Self::write`].
    unsafe fn refill(&self, plan: &Plan, link: &Link, chunk: usize) {
        let collects = chunk >= 2 && plan.targets.contains(&link.rank);
        for peer in link.peers() {
            let lane = self.lane(link.next_slot(), peer);
            let piece = plan.input.cut(self.outgoing(plan, link, peer, chunk));
            let result = match collects {
                true => plan.output.cut(self.outgoing(plan, link, peer, chunk - 2)),
                false => Span::EMPTY,
            };
            let both = piece.len.min(result.len);
            let step = |start: usize| start..both.min(start + REFILL_BYTES);
            // SAFETY: the peer was done with the lane when it posted this round. In place, the result
            // goes to a part of the input that has been sent.
            unsafe {
                for part in (0..both).step_by(REFILL_BYTES).map(step) {
                    result.cut(part.clone()).copy_from(lane.cut(part.clone()));
                    lane.cut(part.clone()).copy_from(piece.cut(part));
                }
                (result.cut(both..result.len)).copy_from(lane.cut(both..result.len));
                (lane.cut(both..piece.len)).copy_from(piece.cut(both..piece.len));
            }
        }
    }

    /// Takes `chunk` from the slots to the output.
    ///
    /// # Safety
    /// The round must be complete, with that chunk in every slot, and the plan's memory live.
    #[inline(always)]
    pub(super) unsafe fn read(&self, plan: &Plan, link: &Link, chunk: usize) {
        if self.relayed {
            // SAFETY: the caller's promise is the same.
            return unsafe { self.relay(plan, link, chunk) };
        }
        let only_reader = self.lanes > 1 || link.size() == 2;
        if let Some(kernel) = plan.kernel {
            let into = plan.output.cut(self.piece(0..plan.output.len, chunk));
            // SAFETY: the piece of the output is as long as the pieces that were sent for it.
            return unsafe {
                match only_reader && recycling_pays(into.len) {
                    true => self.fold_over_lanes(kernel, plan, link, chunk, Some(into), into.len),
                    false => self.fold(kernel, plan, link, chunk, &[into.start], into.len),
                }
            };
        }
        let unload = Unload::to_output_of(plan.output.len);
        for source in plan.sources.clone() {
            let into = plan.output.cut(self.piece(plan.receives.of(source), chunk));
            let from = self.incoming(plan, link, source, chunk).cut(0..into.len);
            // SAFETY: until the next round a lane is its readers', and only this rank uses its output.
            unsafe {
                unload
                    .recycling(only_reader && source != link.rank)
                    .copy(into, from)
            };
        }
    }

    /// Folds this rank's share of `chunk`.
    ///
    /// # Safety
    /// As for [`Self::read`].
    unsafe fn relay(&self, plan: &Plan, link: &Link, chunk: usize) {
        let share = self.outgoing(plan, link, link.rank, chunk);
        let receives = plan.targets.contains(&link.rank);
        if let Some(kernel) = plan.kernel {
            let into = receives.then(|| plan.output.cut(share.clone()));
            // SAFETY: a share fits a lane, and each rank has lanes of its own.
            unsafe { self.fold_over_lanes(kernel, plan, link, chunk, into, share.len()) };
        }
        if chunk + 1 == self.rounds {
            // SAFETY: the caller's promise is the same. There is nothing left to send.
            unsafe { self.refill(plan, link, chunk + 1) };
        }
    }

    /// Folds to the `output`, and also over the lanes that are read, which recycles them.
    ///
    /// # Safety
    /// As for [`Self::fold`], and this rank must be the only reader of those lanes.
    unsafe fn fold_over_lanes(
        &self,
        kernel: Kernel,
        plan: &Plan,
        link: &Link,
        chunk: usize,
        output: Option<Span>,
        len: usize,
    ) {
        let mut outputs = SmallVec::<[*mut u8; 16]>::new();
        outputs.extend(output.map(|output| output.start));
        for peer in link.peers() {
            outputs.push(self.lane(link.slot(peer), link.rank).start);
        }
        // SAFETY: until the next round a lane is its only reader's.
        unsafe { self.fold(kernel, plan, link, chunk, &outputs, len) };
    }

    /// # Safety
    /// As for [`Self::read`], and this rank alone may use the `len` bytes at each output.
    #[inline(always)]
    unsafe fn fold(
        &self,
        kernel: Kernel,
        plan: &Plan,
        link: &Link,
        chunk: usize,
        outputs: &[*mut u8],
        len: usize,
    ) {
        if len == 0 {
            return;
        }
        let mut sources = SmallVec::<[*const u8; 16]>::new();
        for rank in 0..link.size() {
            sources.push(self.incoming(plan, link, rank, chunk).cut(0..len).start);
        }
        // SAFETY: each source was cut to `len`, and is a posted slot or this rank's own input.
        unsafe { kernel.fold(&sources, outputs, plan.elements(len)) };
    }
}
