//! Collectives whose blocks are separate slices, and not parts of one.

use std::sync::Arc;

use super::Communicator;
use super::engine::Request;
use super::op::Op;
use super::span::{Operands, Span};
use crate::task::Pending;
use crate::tensor::{DType, Element};
use crate::{Error, Result};

/// Where each block begins in the span that covers all those of its side, in bytes.
#[derive(Debug)]
pub(super) struct Starts {
    pub(super) input: Vec<usize>,
    pub(super) output: Vec<usize>,
}

impl Communicator {
    /// As [`run`](Self::run), with a slice for each block, so that none is copied to join them.
    ///
    /// A side of N blocks takes N slices and any other takes one, or none if the rank ignores it.
    /// The call is uneven, and its counts are the slices' lengths.
    ///
    /// ```
    /// use roundel::__private::prelude::*;
    /// use roundel::collective::{Communicator, Op};
    ///
    /// let ranks = Communicator::threads(2)?;
    /// let other = ranks[1].start_blocks(&Op::gather(0), vec![[2, 3]], Vec::<[i32; 0]>::new());
    /// let mut parts = [vec![0], vec![0, 0]];
    /// ranks[0].run_blocks(&Op::gather(0), &[[1]], &mut parts)?;
    /// assert_eq!(parts, [vec![1], vec![2, 3]]);
    /// other.wait()?;
    /// # Ok::<(), roundel::Error>(())
    /// ```
    pub(crate) fn run_blocks<T, I, O>(&self, op: &Op, inputs: &[I], outputs: &mut [O]) -> Result<()>
    where
        T: Element,
        I: AsRef<[T]>,
        O: AsMut<[T]>,
    {
        match describe(op, inputs, outputs) {
            // SAFETY: every block is borrowed until this returns, and a call uses only its blocks.
            Ok((op, operands)) => unsafe { self.engine.run(&op, operands) },
            Err(cause) => self.refuse(op, cause).wait(),
        }
    }

    /// Starts what [`run_blocks`](Self::run_blocks) does.
    pub(crate) fn start_blocks<T, I, O>(
        &self,
        op: &Op,
        inputs: Vec<I>,
        outputs: Vec<O>,
    ) -> Pending<(Vec<I>, Vec<O>)>
    where
        T: Element,
        I: AsRef<[T]> + Send + 'static,
        O: AsMut<[T]> + Send + 'static,
    {
        let borrow = |(inputs, outputs): &mut (Vec<I>, Vec<O>)| match describe(op, inputs, outputs)
        {
            Ok((op, operands)) => (Request::Collective(op), Ok(operands)),
            Err(cause) => (Request::Collective(op.clone()), Err(cause)),
        };
        self.start_described((inputs, outputs), borrow, |_, _| ())
    }
}

fn describe<T: Element>(
    op: &Op,
    inputs: &[impl AsRef<[T]>],
    outputs: &mut [impl AsMut<[T]>],
) -> Result<(Op, Operands)> {
    let inputs: Vec<_> = inputs.iter().map(|it| Span::of(it.as_ref())).collect();
    let outputs: Vec<_> = (outputs.iter_mut().map(|it| Span::of_mut(it.as_mut()))).collect();
    let dtype = op.dtype.unwrap_or(T::DTYPE);
    let (input, output) = (cover(&inputs), cover(&outputs));
    let starts = Starts {
        input: starts_in(input, &inputs),
        output: starts_in(output, &outputs),
    };
    let op = Op {
        send_counts: counts("input", &inputs, op.kind.scatters(), dtype)?,
        receive_counts: counts("output", &outputs, op.kind.gathers(), dtype)?,
        starts: Some(Arc::new(starts)),
        ..op.clone()
    };
    Ok((op, Operands::new(input, output, T::DTYPE)))
}

/// A span that has all of `blocks` in it. What lies between them must never be used.
fn cover(blocks: &[Span]) -> Span {
    if let [only] = blocks {
        return *only;
    }
    let used = || blocks.iter().filter(|block| block.len != 0);
    let address = |block: &Span| block.start.expose_provenance();
    let end = used().map(|block| address(block) + block.len).max();
    let bounds = used().map(address).min().zip(end);
    bounds.map_or(Span::EMPTY, |(start, end)| Span {
        start: std::ptr::with_exposed_provenance_mut(start),
        // A whole number of elements of any type, however the blocks are aligned.
        len: (end - start).next_multiple_of(DType::C128.host_bytes()),
    })
}

fn starts_in(cover: Span, blocks: &[Span]) -> Vec<usize> {
    let start = |block: &Span| match block.len {
        0 => 0,
        _ => block.start.addr() - cover.start.addr(),
    };
    blocks.iter().map(start).collect()
}

fn counts(
    side: &str,
    blocks: &[Span],
    divided: bool,
    dtype: DType,
) -> Result<Option<Arc<[usize]>>> {
    if !divided && blocks.len() > 1 {
        let found = blocks.len();
        return Err(Error::invalid(format!(
            "expected one {side}, found {found}"
        )));
    }
    let count = |&Span { len, .. }: &Span| match len % dtype.host_bytes() {
        0 => Ok(len / dtype.host_bytes()),
        _ => Err(Error::invalid(format!(
            "expected a whole number of {dtype} elements in each {side}, found {len} bytes"
        ))),
    };
    (divided.then(|| blocks.iter().map(count).collect())).transpose()
}
