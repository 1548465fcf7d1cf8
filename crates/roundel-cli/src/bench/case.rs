//! One rank's part in one collective of one size: its call, its input, and what it must receive.

use super::memory::Memory;
use super::options::{Collective, Options};
use super::pattern::{Pattern, Recipe};
use roundel::Result;
use roundel::collective::{Communicator, Op};
use roundel::tensor::Reduce;
use std::ops::Range;

pub(super) struct Case {
    pub(super) recipe: Recipe,
    /// The elements in the larger buffer.
    pub(super) count: usize,
    collective: Collective,
    op: Op,
    input: Pattern,
    input_bytes: usize,
    /// The output, from its start.
    pieces: Vec<Piece>,
    /// The pattern of the last piece. The others' are made when needed, as there may be thousands.
    last: Option<Pattern>,
}

/// A part of an output: the reduction of `elements` of the inputs of `ranks`, or one rank's as it is.
struct Piece {
    ranks: Range<usize>,
    elements: Range<usize>,
}

/// The blocks of the larger buffer.
struct Blocks {
    /// Where each starts, and where the last ends, through two such buffers back to back.
    starts: Vec<usize>,
}

impl Blocks {
    fn new(count: usize, ranks: usize, uneven: bool) -> Self {
        let share = |blocks: usize| {
            if uneven {
                blocks * (blocks + 1) / 2
            } else {
                blocks
            }
        };
        let start =
            |block| block / ranks * count + scale(count, share(block % ranks), share(ranks));
        Self {
            starts: (0..=2 * ranks).map(start).collect(),
        }
    }

    /// The block at `index` of a buffer whose sizes begin with that of block `first`.
    fn range(&self, first: usize, index: usize) -> Range<usize> {
        let start = |index: usize| self.starts[first + index] - self.starts[first];
        start(index)..start(index + 1)
    }

    fn counts(&self, first: usize) -> Vec<usize> {
        (0..self.starts.len() / 2)
            .map(|index| self.range(first, index).len())
            .collect()
    }
}

fn scale(count: usize, numerator: usize, denominator: usize) -> usize {
    (count as u128 * numerator as u128 / denominator as u128) as usize
}

impl Case {
    /// As in nccl-tests, `size` is rounded down to whole blocks, but here never to nothing.
    pub(super) fn new(options: &Options, recipe: Recipe, rank: usize, size: usize) -> Self {
        use Collective as C;
        let Options {
            collective, ranks, ..
        } = *options;
        let (root, width) = (options.root.unwrap_or(0), recipe.dtype.host_bytes());
        let unit = if collective.has_blocks() { ranks } else { 1 };
        let count = (size / width / unit).max(size.min(1)) * unit;
        let blocks = Blocks::new(count, ranks, options.uneven);
        let own = blocks.range(0, rank);
        let before = (rank + ranks - 1) % ranks;

        let reduced = |elements| {
            vec![Piece {
                ranks: 0..ranks,
                elements,
            }]
        };
        let from = |source: usize, elements| Piece {
            ranks: source..source + 1,
            elements,
        };
        let pieces = match collective {
            C::Barrier => vec![],
            C::Reduce | C::Gather if rank != root => vec![],
            C::AllReduce | C::Reduce => reduced(0..count),
            C::ReduceScatter => reduced(own.clone()),
            C::AllGather | C::Gather => (0..ranks)
                .map(|r| from(r, 0..blocks.range(0, r).len()))
                .collect(),
            C::Scatter => vec![from(root, own.clone())],
            C::Broadcast => vec![from(root, 0..count)],
            C::AllToAll => (0..ranks).map(|r| from(r, blocks.range(r, rank))).collect(),
            C::Permute | C::SendReceive => vec![from(before, 0..count)],
        };
        let input_count = match collective {
            C::AllGather | C::Gather => own.len(),
            C::Scatter if rank != root => 0,
            _ => count,
        };
        let op = describe(
            collective,
            recipe.reduce.unwrap_or(Reduce::Sum),
            root,
            before,
        );
        let op = match collective {
            _ if !options.uneven => op,
            C::AllGather | C::Gather => op.receive_counts(blocks.counts(0)),
            C::AllToAll => op
                .send_counts(blocks.counts(rank))
                .receive_counts(blocks.counts(rank)),
            _ => op.send_counts(blocks.counts(0)),
        };
        Self {
            recipe,
            count,
            collective,
            op: op.dtype(recipe.dtype),
            input: Pattern::new(recipe, rank..rank + 1),
            input_bytes: input_count * width,
            last: pieces
                .last()
                .map(|piece| Pattern::new(recipe, piece.ranks.clone())),
            pieces,
        }
    }

    pub(super) fn input_bytes(&self) -> usize {
        self.input_bytes
    }

    /// The bytes of the result, which for a collective in place is in the input's memory.
    pub(super) fn result_bytes(&self) -> usize {
        let count: usize = self.pieces.iter().map(|piece| piece.elements.len()).sum();
        count * self.recipe.dtype.host_bytes()
    }

    /// Writes the input of the call numbered `call`. It changes every time, so no old result passes.
    pub(super) fn write_input(&self, call: usize, input: &mut [u8]) {
        self.input.write(call, input);
    }

    #[inline]
    pub(super) fn call(
        &self,
        group: &Communicator,
        input: &mut [u8],
        output: &mut [u8],
    ) -> Result<()> {
        match self.collective {
            Collective::SendReceive => pass_on(group, input, output),
            collective if collective.is_in_place() => group.run_in_place(&self.op, input),
            _ => group.run(&self.op, input, output),
        }
    }

    /// Starts the call, and waits for it.
    #[inline]
    pub(super) fn start(
        &self,
        group: &Communicator,
        [input, output]: [Memory; 2],
    ) -> Result<[Memory; 2]> {
        Ok(match self.collective.is_in_place() {
            true => [group.start_in_place(&self.op, input).wait()?, output],
            false => group.start(&self.op, input, output).wait()?.into(),
        })
    }

    /// How many elements of the `result` of a call are wrong.
    pub(super) fn count_wrong(&self, call: usize, mut result: &[u8]) -> usize {
        let mut wrong = 0;
        for Piece { ranks, elements } in &self.pieces {
            let part;
            (part, result) = result.split_at(elements.len() * self.recipe.dtype.host_bytes());
            let start = call + elements.start;
            wrong += match &self.last {
                Some(pattern) if self.pieces.len() == 1 => pattern.count_wrong(start, part),
                _ => self.recipe.count_wrong(ranks.clone(), start, part),
            };
        }
        wrong
    }

    /// The same for the last element alone, which takes no time and leaves the cache as it is.
    pub(super) fn count_last_wrong(&self, call: usize, result: &[u8]) -> usize {
        let position = self
            .pieces
            .last()
            .and_then(|piece| piece.elements.clone().last());
        self.last
            .as_ref()
            .zip(position)
            .map_or(0, |(pattern, position)| {
                let element = &result[result.len() - self.recipe.dtype.host_bytes()..];
                pattern.count_wrong(call + position, element)
            })
    }
}

fn describe(collective: Collective, reduce: Reduce, root: usize, source: usize) -> Op {
    match collective {
        Collective::AllReduce => Op::all_reduce(reduce),
        Collective::Reduce => Op::reduce(reduce, root),
        Collective::ReduceScatter => Op::reduce_scatter(reduce),
        Collective::AllGather => Op::all_gather(),
        Collective::Gather => Op::gather(root),
        Collective::Scatter => Op::scatter(root),
        Collective::Broadcast => Op::broadcast(root),
        Collective::AllToAll => Op::all_to_all(),
        Collective::Permute | Collective::SendReceive => Op::permute(Some(source)),
        Collective::Barrier => Op::barrier(),
    }
}

/// Sends to the next rank of a ring and receives from the one before.
fn pass_on(group: &Communicator, input: &[u8], output: &mut [u8]) -> Result<()> {
    let (rank, ranks) = (group.rank(), group.size());
    let (next, before) = ((rank + 1) % ranks, (rank + ranks - 1) % ranks);
    // A large send waits for its receive, so neighbours cannot both send first.
    if rank % 2 == 0 {
        group.send(next, input)?;
        group.receive(before, output).map(drop)
    } else {
        group.receive(before, output)?;
        group.send(next, input)
    }
}
