//! Large gathers, scatters, all-to-alls and permutes across hosts.
//!
//! Each block is for one rank, so passing it through leaders would save no byte on the network. It
//! goes straight there, while the blocks that stay on the host pass through shared memory.

use std::ops::Range;
use std::sync::Arc;

use super::{Rank, piece};
use crate::Result;
use crate::collective::blocks::Starts;
use crate::collective::call::plan::{Blocks, Plan};
use crate::collective::hosts::Room;
use crate::collective::op::{Kind, Op};
use crate::collective::span::Span;

impl Rank {
    /// `targets` are the ranks that this one's input may have a block for.
    pub(super) async fn pairs(&self, plan: &Plan, mut targets: Vec<usize>) -> Result<()> {
        let hosts = self.hosts;
        let is_remote = |&rank: &usize| hosts.local(rank).is_none();
        targets.retain(is_remote);
        // Not all begin with the same target.
        let earlier = targets.partition_point(|&rank| rank < hosts.rank);
        targets.rotate_left(earlier);
        let sources: Vec<usize> = plan.sources.clone().filter(is_remote).collect();
        let peers = if plan.kind == Kind::Permute {
            1
        } else {
            self.size()
        };
        let len = self.piece_bytes(plan.longest, peers);
        // A step with no neighbour and no data never waits, and so would never meet the deadline if
        // the count from another host were damaged.
        let is_alone = self.link.size() == 1 || self.op.root.as_ref().is_some_and(is_remote);
        let steps = match is_alone {
            true => plan.longest_here(self.size()).div_ceil(len),
            false => plan.longest.div_ceil(len),
        };

        hosts.set_talking(true, self.link);
        for step in 0..=steps {
            for &target in &targets {
                let part = plan.input.cut(piece(plan.sends.of(target), len, step));
                if part.len != 0 {
                    // SAFETY: the input is live, and nobody writes it.
                    let room = unsafe { Room::copy_of(part) };
                    self.send(target, &hosts.data(Some(target), room)).await?;
                }
            }
            if step < steps {
                self.within_host(plan, len, step).await?;
            }
            for &source in if step == 0 { &[][..] } else { &sources } {
                let into = plan
                    .output
                    .cut(piece(plan.receives.of(source), len, step - 1));
                if into.len != 0 {
                    let room = self.receive(source, into.len).await?;
                    // SAFETY: the output is live and this rank's own.
                    unsafe { into.copy_from(Span::of(room.payload())) };
                }
            }
        }
        hosts.set_talking(false, self.link);
        Ok(())
    }

    /// Moves one piece of each block that stays on this host.
    async fn within_host(&self, plan: &Plan, len: usize, step: usize) -> Result<()> {
        let (hosts, kind) = (self.hosts, plan.kind);
        let root = match self.op.root.map(|root| hosts.local(root)) {
            Some(None) => return Ok(()),
            root => root.flatten(),
        };
        let side = |memory: Span, blocks: &Blocks, divided: bool| {
            if !divided {
                return (
                    memory.cut(piece(0..memory.len, len, step)),
                    None,
                    Vec::new(),
                );
            }
            let parts = (hosts.neighbours().iter()).map(|&rank| piece(blocks.of(rank), len, step));
            let counts = parts.clone().map(|part: Range<usize>| part.len()).collect();
            (memory, Some(counts), parts.map(|part| part.start).collect())
        };
        let (input, send_counts, from) = side(plan.input, &plan.sends, kind.scatters());
        let (output, receive_counts, to) = side(plan.output, &plan.receives, kind.gathers());
        let op = Op {
            source: self.op.source.and_then(|source| hosts.local(source)),
            send_counts,
            receive_counts,
            starts: Some(Arc::new(Starts {
                input: from,
                output: to,
            })),
            ..Op::new(kind, None, root)
        };
        self.locally(op, input, output).await
    }
}
