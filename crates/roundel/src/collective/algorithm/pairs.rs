//! Large gathers, scatters, all-to-alls and permutes across hosts.
//!
//! Each block is for one rank, so passing it through others would only add bytes to the network. It goes
//! straight there, in one hop, while the blocks that stay on the host pass through shared memory.

use super::Rank;
use super::rails::piece_bytes;
use crate::Result;
use crate::collective::memory::Operands;
use crate::collective::op::{Blocks, GroupRank, Kind, Plan, piece};

/// About how much a rank sends in one step, to all others together.
const STEP_BYTES: usize = 16 << 20;
/// The shortest piece, however many peers share a step.
const LEAST_PIECE: usize = 16 << 10;

impl Rank<'_> {
    /// `targets` are the ranks that this one's input may have a block for.
    pub(super) async fn pairs(
        &mut self,
        plan: &Plan,
        mut targets: Vec<usize>,
        operands: &mut Operands<'_>,
    ) -> Result<()> {
        let group = self.group;
        let local = |rank: usize| {
            group
                .on_this_host(GroupRank::new(rank))
                .map(|rank| rank.index())
        };
        targets.retain(|&rank| local(rank).is_none());
        // Not all begin with the same target.
        let earlier = targets.partition_point(|&rank| rank < group.rank.index());
        targets.rotate_left(earlier);
        let sources: Vec<_> = plan
            .sources
            .clone()
            .filter(|&rank| local(rank).is_none())
            .collect();
        let peers = if plan.kind == Kind::Permute {
            1
        } else {
            group.size()
        };
        let most = (STEP_BYTES / peers).clamp(LEAST_PIECE, group.job.packet_bytes());
        let len = piece_bytes(plan.longest.min(STEP_BYTES), most);
        let has_local_part = self.op.root.is_none_or(|root| local(root).is_some());
        // A step with no neighbour and no data never waits, and so would never meet the deadline if the
        // count from another host were damaged.
        let steps = match self.place().1 > 1 && has_local_part {
            true => plan.longest.div_ceil(len),
            false => plan.longest_here(group.size()).div_ceil(len),
        };
        for step in 0..=steps {
            for &target in &targets {
                let part = piece(plan.sends.of(target), len, step);
                if !part.is_empty() {
                    self.send(GroupRank::new(target), operands.input(part))
                        .await?;
                }
            }
            if step < steps && has_local_part {
                let side = |blocks: &Blocks| {
                    Blocks::Uneven(
                        group
                            .neighbours()
                            .iter()
                            .map(|rank| piece(blocks.of(rank.index()), len, step))
                            .collect(),
                    )
                };
                let (peer, longest) = (
                    self.op.root.or(self.op.source).and_then(local),
                    piece(0..plan.longest, len, step).len(),
                );
                let within = Plan::step(
                    plan.kind,
                    self.place(),
                    peer,
                    [&plan.sends, &plan.receives].map(side),
                    longest,
                );
                self.exchange(within, operands.reborrow()).await?;
            }
            for &source in if step == 0 { &[][..] } else { &sources } {
                let part = piece(plan.receives.of(source), len, step - 1);
                if !part.is_empty() {
                    let packet = self
                        .receive(GroupRank::new(source), Some(part.len()))
                        .await?;
                    operands.output(part).copy_from_slice(packet.payload());
                }
            }
        }
        Ok(())
    }
}
