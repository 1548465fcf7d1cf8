//! The transport between processes of one host.
//!
//! The processes that [`join()`] together are a [`job`]. They share two anonymous files, which the
//! kernel frees with the last of them. One holds a [`block`] for each group, and the other is the
//! [`heap`]. Splitting a group therefore passes no descriptor. One thread in each process
//! [`watch`]es for the end of the others.

mod block;
mod exit;
#[cfg(any(test, fuzzing))]
pub(in crate::collective) mod fuzz;
mod heap;
mod job;
mod join;
mod limits;
mod memory;
mod watch;

use std::sync::Arc;

use block::Block;
use job::Job;
pub(in crate::collective) use join::join;
pub(crate) use limits::exact_core_quota;
use watch::Group;

use super::{Control, Ending, Layout, Membership, Transport};
use crate::collective::Communicator;
use crate::collective::engine::Engine;
use crate::collective::hosts::Hosts;
use crate::collective::op::{Kind, Op};
use crate::collective::shared::Allocation;
use crate::collective::span::Span;
use crate::{Error, Result, WaitPolicy};

/// The room in a slot, and so the most that one round stages.
const STAGING_BYTES: usize = 256 << 10;

/// Heap memory is staged up to these sizes, for the reasons that hold between threads.
const STAGED_WITH_OWN_CORES: usize = 512;
const STAGED_IN_ALL_WITH_SHARED_CORES: usize = 64 << 10;

fn layout(ranks: usize) -> Layout {
    Layout::new(ranks, STAGING_BYTES)
}

struct Processes {
    block: Block,
    group: Arc<Group>,
    job: Arc<Job>,
}

impl Processes {
    /// Takes this process's place in the group whose block is at `offset`. No rank may use the
    /// group until all have done so.
    fn enter(
        job: &Arc<Job>,
        offset: u64,
        group: Arc<Group>,
        rank: usize,
        hosts: Option<Arc<Hosts>>,
        policy: &WaitPolicy,
    ) -> Result<Arc<Engine>> {
        let transport = Self {
            block: Block::open(&job.commons, offset, rank, group.members.len())?,
            group: group.clone(),
            job: job.clone(),
        };
        let engine = Engine::new(Box::new(transport), rank, hosts, policy.clone());
        job.watch.add(&engine, &group);
        Ok(engine)
    }
}

// SAFETY: the block stays mapped while the transport lives, and so does every part of the heap
// that has been resolved.
unsafe impl Transport for Processes {
    fn control(&self) -> Control {
        self.block.control()
    }

    fn staging_limit(&self) -> usize {
        self.job.staging_limit.unwrap_or(match self.shares_cores() {
            true => (STAGED_IN_ALL_WITH_SHARED_CORES / self.group.members.len())
                .max(STAGED_WITH_OWN_CORES),
            false => STAGED_WITH_OWN_CORES,
        })
    }

    fn expose(&self, memory: Span) -> Option<u64> {
        self.job.heap.address_of(memory)
    }

    fn resolve(&self, rank: usize, address: u64, len: usize) -> Result<Span> {
        self.job
            .heap
            .resolve(self.group.members[rank], address, len)
    }

    fn waits_for_borrower(&self, rank: usize) -> bool {
        self.job.watch.waits_for_borrower(&self.group, rank)
    }

    fn shares_cores(&self) -> bool {
        self.job.shares_cores
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Allocation>> {
        Ok(Box::new(self.job.heap.allocate(bytes)?))
    }

    fn before_leaving(&self, engine: &Engine) {
        self.job.watch.report_ends(engine, &self.group);
    }

    fn record(&self, ending: Ending, cause: &Error) {
        self.block.record(ending, cause);
    }

    fn cause(&self, rank: usize, ending: Ending) -> Error {
        self.block.cause(rank, ending)
    }

    fn neighbour(&self, _rank: usize) -> Option<Arc<Engine>> {
        None
    }

    /// The first member of each new group finds a place for its block.
    fn split(
        &self,
        parent: &Communicator,
        membership: Option<Membership>,
    ) -> Result<Option<Arc<Engine>>> {
        let offset = match &membership {
            Some(Membership {
                members, rank: 0, ..
            }) => self.job.commons.place(Block::bytes(members.len()))?,
            _ => 0,
        };
        let (op, mut offsets) = (Op::new(Kind::Split, None, None), vec![0; parent.size()]);
        parent.run(&op, &[offset], &mut offsets)?;
        let enter = |Membership {
                         members,
                         rank,
                         hosts,
                         ..
                     }| {
            let here = (members.iter()).flat_map(|&rank| parent.engine.link.locate(rank));
            let group = Group::new(here.map(|rank| self.group.members[rank]));
            Self::enter(
                &self.job,
                offsets[members[0]],
                group,
                rank,
                hosts,
                parent.policy(),
            )
        };
        let engine = membership.map(enter).transpose()?;
        // A rank that comes just as this one gives up succeeds, and would wait in the new group.
        let call_off = |cause: &Error| {
            let Some(engine) = &engine else { return };
            let rank = engine.link.seat.rank;
            let cause = (cause.clone()).context(format_args!("the split failed on rank {rank}"));
            engine.fail(cause.with_ranks([rank]));
        };
        parent.run::<u8>(&op, &[], &mut []).inspect_err(call_off)?;
        Ok(engine)
    }
}
