//! Any collective, with its operands and the results that it must give.

use crate::collective::op::Kind;
use crate::collective::{Communicator, Op};
use crate::fuzz::Input;
use crate::tensor::Reduce;

/// Elements of 4 bytes: the lengths on each side of those at which a call changes its way.
pub(super) fn length(input: &mut Input) -> usize {
    match input.one_in(8) {
        true => input.pick(&[1500, 4200, 8200, 8200, 17_000, 33_000, 33_000, 70_000]),
        false => input.pick(&[1, 0, 3, 8, 9, 20, 21, 129]),
    }
}

/// What `from` has for `to`. No two ranks' differ by a shift.
pub(super) fn block(from: usize, to: usize, len: usize) -> Vec<u32> {
    let period: Vec<u32> = (0..61)
        .map(|at| ((at + 1) * (from * 7 + 3) + to) as u32)
        .collect();
    let mut block = period.repeat(len.div_ceil(period.len()));
    block.truncate(len);
    block
}

pub(super) struct Call {
    kind: Kind,
    size: usize,
    root: usize,
    len: usize,
    is_uneven: bool,
    /// A rank that asks for something else, or names a root that there is not.
    pub(super) dissenter: Option<(usize, Op)>,
}

impl Call {
    pub(super) fn new(input: &mut Input, size: usize) -> Self {
        use Kind::*;
        let kind = match input.one_in(2) {
            true => input.pick(&[AllToAll, ReduceScatter, AllGather, Gather, Scatter]),
            false => input.pick(&[AllReduce, Reduce, Broadcast, Permute]),
        };
        let dissent = |input: &mut Input| match input.one_in(2) {
            true => (input.below(size), Op::broadcast(size)),
            false => (input.below(size), Op::barrier()),
        };
        Self {
            kind,
            size,
            root: input.below(size),
            len: length(input),
            is_uneven: (kind.scatters() || kind.gathers()) && !input.one_in(3),
            dissenter: (size > 1 && input.one_in(8)).then(|| dissent(input)),
        }
    }

    /// The two ranks, as far as the block that goes between them depends on each.
    fn between(&self, from: usize, to: usize) -> Vec<u32> {
        let to = to * usize::from(self.kind.scatters());
        let extra = (from * usize::from(self.kind.gathers()) + 2 * to) % 3;
        block(from, to, self.len + extra * usize::from(self.is_uneven))
    }

    pub(super) fn op(&self, comm: &Communicator) -> Op {
        use Kind::*;
        let (kind, rank, ranks) = (self.kind, comm.rank(), 0..self.size);
        if let Some((_, op)) = self.dissenter.as_ref().filter(|it| it.0 == rank) {
            return op.clone();
        }
        let folds = kind.folds_whole() || kind == ReduceScatter;
        let is_rooted = matches!(kind, Reduce | Broadcast | Gather | Scatter);
        let sent = ranks.clone().map(|to| self.between(rank, to).len());
        let received = ranks.map(|from| self.between(from, rank).len());
        Op {
            source: (kind == Permute).then(|| self.source(rank)),
            send_counts: (self.is_uneven && kind.scatters()).then(|| sent.collect()),
            receive_counts: (self.is_uneven && kind.gathers()).then(|| received.collect()),
            ..Op::new(
                kind,
                folds.then_some(self::Reduce::Sum),
                is_rooted.then_some(self.root),
            )
        }
    }

    fn source(&self, rank: usize) -> usize {
        (self.root + rank * usize::from(self.kind == Kind::Permute)) % self.size
    }

    pub(super) fn input(&self, rank: usize) -> Vec<u32> {
        let blocks = if self.kind.scatters() { self.size } else { 1 };
        let blocks: Vec<_> = (0..blocks).map(|to| self.between(rank, to)).collect();
        blocks.concat()
    }

    pub(super) fn output(&self, rank: usize) -> Vec<u32> {
        let blocks = (0..self.size).map(|from| self.between(from, rank));
        let add = |sum: Vec<u32>, more| sum.iter().zip(more).map(|(a, b)| a + b).collect();
        match self.kind {
            Kind::Reduce | Kind::Gather if rank != self.root => Vec::new(),
            Kind::AllReduce | Kind::Reduce | Kind::ReduceScatter => blocks.reduce(add).unwrap(),
            kind if kind.gathers() => blocks.collect::<Vec<_>>().concat(),
            _ => self.between(self.source(rank), rank),
        }
    }
}
