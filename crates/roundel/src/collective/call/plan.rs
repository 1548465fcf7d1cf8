//! Checks one rank's arguments, and reduces every collective to who reads which bytes of whom.

use std::ops::Range;

use crate::collective::header::Header;
use crate::collective::link::Seat;
use crate::collective::op::{Kind, Op};
use crate::collective::span::{Operands, Span};
use crate::tensor::{DType, Kernel};
use crate::{Error, Result};

/// Which bytes of an input go to each rank, or of an output come from each.
pub(super) enum Blocks {
    /// All of this many, whichever the rank.
    Whole(usize),
    /// `step` bytes for each, as far as `len` goes.
    Even { step: usize, len: usize },
    /// Each rank's own bytes. They need not be in order, or together.
    Uneven(Box<[Range<usize>]>),
}

impl Blocks {
    /// Divides the work on `len` bytes. Shares are whole blocks of the kernels.
    #[inline]
    pub(super) fn shares(len: usize, ranks: usize) -> Self {
        let step = len.div_ceil(ranks).next_multiple_of(256);
        Self::Even { step, len }
    }

    #[inline]
    pub(super) fn of(&self, rank: usize) -> Range<usize> {
        match *self {
            Self::Whole(len) => 0..len,
            Self::Even { step, len } => (rank * step).min(len)..((rank + 1) * step).min(len),
            Self::Uneven(ref blocks) => blocks[rank].clone(),
        }
    }
}

/// One rank's part in a collective.
pub(super) struct Plan {
    pub(super) kind: Kind,
    pub(super) dtype: DType,
    /// Empty on a rank that sends nothing.
    pub(super) input: Span,
    /// Empty on a rank that receives nothing.
    pub(super) output: Span,
    pub(super) sends: Blocks,
    pub(super) receives: Blocks,
    /// The ranks whose input reaches this rank's output.
    pub(super) sources: Range<usize>,
    /// The ranks whose output a fold of whole inputs goes to.
    pub(super) targets: Range<usize>,
    /// Folds the sources. Without one they are copied.
    pub(super) kernel: Option<Kernel>,
    /// The bytes in the longest block: of any rank, once uneven counts have been exchanged.
    pub(super) longest: usize,
    /// For uneven blocks, where this rank's block starts in what each rank lends: its input, or in
    /// a gather its output.
    pub(super) offsets: Vec<u64>,
}

impl Plan {
    /// Fills in a plan that does [`nothing`](Self::nothing), and returns the call's header. Working
    /// in place spares a small call the copies of a returned plan, which would show in its time.
    #[inline(always)]
    pub(super) fn prepare(&mut self, seat: Seat, op: &Op, operands: &Operands) -> Result<Header> {
        let (kind, rank, size) = (op.kind, seat.rank, seat.size);
        let dtype = operands.dtype(op.dtype)?;
        seat.check_rank("root", op.root)?;
        seat.check_rank("source", op.source)?;
        if operands.in_place && !kind.can_be_in_place() {
            return Err(not_in_place(kind));
        }
        if op.is_uneven() {
            check_counts_given(op)?;
        }
        if let Some(reduce) = op.reduce {
            self.kernel = Some(Kernel::new(dtype, reduce)?);
        }
        (self.kind, self.dtype) = (kind, dtype);

        let only = |rank: Option<usize>| rank.map_or(0..0, |rank| rank..rank + 1);
        let (senders, targets) = match kind {
            Kind::Barrier => return Ok(Header::new(op, None, 0)),
            Kind::Reduce | Kind::Gather => (0..size, only(op.root)),
            Kind::Scatter | Kind::Broadcast => (only(op.root), 0..size),
            _ => (0..size, 0..size),
        };
        let input = senders.contains(&rank).then_some(operands.input);
        let output = targets.contains(&rank).then_some(operands.output);
        self.input = input.unwrap_or(Span::EMPTY);
        self.output = output.unwrap_or(Span::EMPTY);
        self.targets = targets;
        self.sources = match kind {
            Kind::Permute => only(op.source),
            _ if output.is_some() => senders,
            _ => 0..0,
        };
        let input = Side::new("input", input, kind.scatters());
        let output = Side::new("output", output, kind.gathers());
        if op.is_uneven() {
            self.divide_unevenly(input, output, op, size)?;
        } else {
            self.divide_evenly(input, output, size)?;
        }
        Ok(Header::new(op, Some(dtype), self.elements(self.longest)))
    }

    #[inline(always)]
    fn divide_evenly(&mut self, input: Side, output: Side, ranks: usize) -> Result<()> {
        let undivided = |side: Side| side.len.filter(|_| !side.divided);
        self.longest = match (undivided(input).or(undivided(output)), input.len) {
            (Some(len), _) => len,
            (None, Some(len)) if self.elements(len).is_multiple_of(ranks) => len / ranks,
            _ => return Err(input.wrong_length(format!("a multiple of {ranks}"), self.dtype)),
        };
        self.sends = input.even(self.longest, ranks, self.dtype)?;
        self.receives = output.even(self.longest, ranks, self.dtype)?;
        Ok(())
    }

    #[inline(never)]
    fn divide_unevenly(&mut self, input: Side, output: Side, op: &Op, ranks: usize) -> Result<()> {
        let starts = op.starts.as_deref();
        let (from, to) = starts.map(|it| (&it.input[..], &it.output[..])).unzip();
        self.sends = input.uneven(op.send_counts.as_deref(), from, ranks, self.dtype)?;
        self.receives = output.uneven(op.receive_counts.as_deref(), to, ranks, self.dtype)?;
        let lens = (0..ranks).map(|rank| self.sends.of(rank).len());
        self.longest = lens.max().unwrap_or(0);
        Ok(())
    }

    /// The plan of a barrier, or of a rank that refuses.
    #[inline]
    pub(super) fn nothing() -> Self {
        Self {
            kind: Kind::Barrier,
            dtype: DType::U8,
            input: Span::EMPTY,
            output: Span::EMPTY,
            sends: Blocks::Whole(0),
            receives: Blocks::Whole(0),
            sources: 0..0,
            targets: 0..0,
            kernel: None,
            longest: 0,
            offsets: Vec::new(),
        }
    }

    #[inline]
    pub(super) fn elements(&self, bytes: usize) -> usize {
        // Every width is a power of two, and a division would show in the time of a small call.
        bytes >> self.dtype.host_bytes().trailing_zeros()
    }

    /// The bytes in the longest block that this rank sends or receives. It takes no other rank's word.
    pub(super) fn longest_here(&self, ranks: usize) -> usize {
        let longer = |rank| (self.sends.of(rank).len()).max(self.receives.of(rank).len());
        (0..ranks).map(longer).max().unwrap_or(0)
    }

    /// Writes the result of a permute that has no source.
    ///
    /// # Safety
    /// The output must be live, and used by no other rank.
    #[inline]
    pub(super) unsafe fn zero_if_unsourced(&self) {
        if self.kind == Kind::Permute && self.sources.is_empty() {
            // SAFETY: the caller's promise is the same.
            unsafe { self.output.start.write_bytes(0, self.output.len) };
        }
    }

    /// A bound on any rank's input, which all ranks agree on.
    #[inline]
    pub(super) fn input_bound(&self, ranks: usize) -> usize {
        let blocks = if self.kind.scatters() { ranks } else { 1 };
        self.longest.saturating_mul(blocks)
    }
}

#[cold]
fn not_in_place(kind: Kind) -> Error {
    Error::invalid(format!(
        "{kind} cannot run in place: expected an input and an output"
    ))
}

#[inline(never)]
fn check_counts_given(op: &Op) -> Result<()> {
    let given = (op.send_counts.is_some(), op.receive_counts.is_some());
    let needed = (op.kind.scatters(), op.kind.gathers());
    if given == needed {
        return Ok(());
    }
    let [needed, given] = [needed, given].map(|counts| match counts {
        (true, true) => "send and receive counts",
        (true, false) => "only send counts",
        (false, true) => "only receive counts",
        (false, false) => "no counts",
    });
    let kind = op.kind;
    Err(Error::invalid(format!(
        "expected {needed} for {kind}, found {given}"
    )))
}

/// An input or an output, as the caller gave it.
#[derive(Clone, Copy)]
struct Side {
    name: &'static str,
    /// `None` if this rank does not use it.
    len: Option<usize>,
    /// Whether it has a block for each rank.
    divided: bool,
}

impl Side {
    #[inline]
    fn new(name: &'static str, memory: Option<Span>, divided: bool) -> Self {
        let len = memory.map(|memory| memory.len);
        Self { name, len, divided }
    }

    #[cold]
    fn wrong_length(self, expected: impl std::fmt::Display, dtype: DType) -> Error {
        let (name, found) = (self.name, self.len.unwrap_or(0) / dtype.host_bytes());
        Error::invalid(format!(
            "expected an {name} of {expected} elements, found {found}"
        ))
    }

    /// Divides it into blocks of `step` bytes.
    #[inline(always)]
    fn even(self, step: usize, ranks: usize, dtype: DType) -> Result<Blocks> {
        let Some(len) = self.len else {
            return Ok(Blocks::Whole(0));
        };
        let expected = step.saturating_mul(if self.divided { ranks } else { 1 });
        match (len == expected, self.divided) {
            (false, _) => Err(self.wrong_length(expected / dtype.host_bytes(), dtype)),
            (true, true) => Ok(Blocks::Even { step, len }),
            (true, false) => Ok(Blocks::Whole(len)),
        }
    }

    fn uneven(
        self,
        counts: Option<&[usize]>,
        starts: Option<&[usize]>,
        ranks: usize,
        dtype: DType,
    ) -> Result<Blocks> {
        let (Some(len), Some(counts)) = (self.len, counts) else {
            return Ok(Blocks::Whole(self.len.unwrap_or(0)));
        };
        if counts.len() != ranks {
            let (name, found) = (self.name, counts.len());
            return Err(Error::invalid(format!(
                "expected {ranks} counts for the {name}, one for each rank, found {found}"
            )));
        }
        if let Some(starts) = starts {
            let block = |(&start, count)| start..start + count * dtype.host_bytes();
            return Ok(Blocks::Uneven(
                starts.iter().zip(counts).map(block).collect(),
            ));
        }
        let total: u128 = counts.iter().map(|&count| count as u128).sum();
        if total != (len / dtype.host_bytes()) as u128 {
            return Err(self.wrong_length(total, dtype));
        }
        let blocks = counts.iter().scan(0, |end, count| {
            let start = std::mem::replace(end, *end + count * dtype.host_bytes());
            Some(start..*end)
        });
        Ok(Blocks::Uneven(blocks.collect()))
    }
}
