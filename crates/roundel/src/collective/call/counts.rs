//! The round in which ranks with uneven blocks tell each other their sizes.

use std::sync::atomic::Ordering::Relaxed;

use super::plan::Plan;
use crate::collective::link::Link;
use crate::collective::op::Kind;
use crate::{Error, ErrorKind, Result};

/// Writes to the next slot, for each rank, the length of the block sent to it, and the offset at
/// which it is to use this rank's memory.
pub(super) fn write(plan: &Plan, link: &Link) {
    let slot = link.next_slot();
    for (rank, [offset, len]) in slot.pairs(link.size()).iter().enumerate() {
        let pair = pair_for(rank, plan);
        offset.store(pair[0], Relaxed);
        len.store(pair[1], Relaxed);
    }
}

fn pair_for(rank: usize, plan: &Plan) -> [u64; 2] {
    let lent = match plan.kind {
        Kind::Gather => &plan.receives,
        _ => &plan.sends,
    };
    [lent.of(rank).start, plan.sends.of(rank).len()].map(|bytes| bytes as u64)
}

/// Completes `plan` from what the others wrote. Each rank checks only the blocks that come to it,
/// so an error here must be passed on in the next round.
pub(super) fn read(plan: &mut Plan, link: &Link) -> Result<()> {
    let counts = (0..link.size()).map(|rank| link.slot(rank).header().count);
    // Nothing checks the place of this rank's own block later, so it is not read back.
    let own = pair_for(link.rank, plan);
    let [offset, len] = [0, 1].map(|word| {
        move |rank: usize| match rank == link.rank {
            true => own[word],
            false => link.slot(rank).pairs(link.size())[link.rank][word].load(Relaxed),
        }
    });
    plan.offsets = (0..link.size()).map(offset).collect();
    check(plan, counts.max().unwrap_or(0), link.rank, len)
}

/// Takes the elements in the `longest` block of any rank, and the bytes that each source sends `rank`.
pub(super) fn check(
    plan: &mut Plan,
    longest: u64,
    rank: usize,
    len: impl Fn(usize) -> u64,
) -> Result<()> {
    let longest = usize::try_from(longest).unwrap_or(usize::MAX);
    let own = plan.elements(plan.longest);
    if longest < own {
        let message = format!("a count was damaged on its way: {longest}, and not {own} or more");
        return Err(Error::new(ErrorKind::InvalidState, message));
    }
    plan.longest = longest.saturating_mul(plan.dtype.host_bytes());
    for source in plan.sources.clone() {
        let (sent, expected) = (len(source) as usize, plan.receives.of(source).len());
        if sent != expected || sent > plan.longest {
            let [sent, expected] = [sent, expected].map(|bytes| plan.elements(bytes));
            let message = format!(
                "rank {source} sends {sent} elements to rank {rank}, which expects {expected}"
            );
            return Err(Error::new(ErrorKind::Mismatch, message));
        }
    }
    Ok(())
}
