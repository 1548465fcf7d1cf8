//! The calls on buffers, which take their place in the graph of a device's work.

use super::Communicator;
use super::engine::{Memory, Request};
use super::mail::{Received, Route, Transfer};
use super::op::{Kind, Op};
use super::span::{Operands, Span};
use crate::buffer::{Buffer, Part, Usage, Writer};
use crate::device::Device;
use crate::error::catch;
use crate::task::{Resolver, Token};
use crate::tensor::{ArrayShape, DType, Reduce, Shape};
use crate::{Error, ErrorKind, Result, Returned};

impl Communicator {
    /// Starts any collective on `input`, and returns its result at once, on the same device.
    ///
    /// The call takes its place in the rank's order now. It waits for its input, and for the other
    /// ranks, without holding a worker or a device. If any rank's input has failed, every rank's
    /// result fails with that cause.
    ///
    /// The input must be an array with no dynamic dimension. Blocks are runs of whole rows, so the
    /// result has the input's shape but for its first dimension. That is zero on a rank that gets
    /// nothing. Each rank of a broadcast or a scatter passes a buffer shaped like the root's, and
    /// each rank of an uneven scatter gives all the counts.
    ///
    /// The buffers of a GPU are staged through its pinned memory.
    pub fn run_buffer(&self, op: &Op, input: &Buffer) -> Result<Buffer> {
        self.start_buffers(Request::Collective(op.clone()), || {
            let shape = result_shape(op, static_array(input.shape())?, self.rank(), self.size())?;
            let usage = input.usage()?.on_host()?;
            let (result, writer) = promise(input.device(), shape.into())?;
            Ok((result, Buffers::new(Some(usage), End::Output(writer))))
        })
    }

    /// Starts an all-reduce, a reduce or a broadcast in the memory of `data`, which is donated.
    ///
    /// It starts once the earlier readers of `data` are done. Otherwise it is as
    /// [`run_buffer`](Self::run_buffer).
    pub fn run_buffer_in_place(&self, op: &Op, data: Buffer) -> Result<Buffer, Returned<Buffer>> {
        let started = self.start_buffers(Request::Collective(op.clone()), || {
            static_array(data.shape())?;
            let (result, writer) = donate(&data)?;
            Ok((result, Buffers::new(None, End::InPlace(writer))))
        });
        started.map_err(|error| Returned::new(error, data))
    }

    /// Starts [`Op::all_reduce`] [in place](Self::run_buffer_in_place).
    pub fn all_reduce_buffer(
        &self,
        data: Buffer,
        reduce: Reduce,
    ) -> Result<Buffer, Returned<Buffer>> {
        self.run_buffer_in_place(&Op::all_reduce(reduce), data)
    }

    /// Starts a [send](Self::send) of `data`. If that buffer fails, so does the matching receive.
    pub fn send_buffer(&self, to: impl Into<Route>, data: &Buffer) -> Result<Token> {
        self.start_buffers(Request::Transfer(Transfer::send(to.into())), || {
            static_array(data.shape())?;
            let usage = data.usage()?.on_host()?;
            let (resolver, sent) = Token::pending();
            Ok((sent, Buffers::new(Some(usage), End::Sent(resolver))))
        })
    }

    /// Starts a [receive](Self::receive), and returns a buffer that the message must fill exactly.
    pub fn receive_buffer(
        &self,
        from: impl Into<Route>,
        device: &Device,
        shape: impl Into<Shape>,
    ) -> Result<Buffer> {
        let shape = shape.into();
        self.start_buffers(Request::Transfer(Transfer::receive(from.into())), || {
            static_array(&shape)?;
            let (result, writer) = promise(device, shape)?;
            Ok((result, Buffers::new(None, End::Received(writer))))
        })
    }

    /// The shape of what `op` gives this rank for `input`, as [`run_buffer`](Self::run_buffer)
    /// describes it.
    pub(crate) fn result_shape(&self, op: &Op, input: &ArrayShape) -> Result<ArrayShape> {
        result_shape(op, input, self.rank(), self.size())
    }

    /// A call that cannot be prepared is still issued, so that the other ranks learn why.
    fn start_buffers<T>(
        &self,
        request: Request,
        prepare: impl FnOnce() -> Result<(T, Buffers)>,
    ) -> Result<T> {
        self.engine.link.check_open()?;
        let (result, memory): (_, Box<dyn Memory>) = match prepare() {
            Ok((result, buffers)) => (Ok(result), Box::new(buffers)),
            Err(error) => (Err(error.clone()), Box::new(Refused(error))),
        };
        self.engine.start(request, memory);
        result
    }
}

/// A result on `device`, and the writer of the host's memory that it comes from.
fn promise(device: &Device, shape: Shape) -> Result<(Buffer, Writer)> {
    let (result, writer) = device.staging().promise_unfilled(shape);
    match device.is_gpu() {
        true => Ok((result.copy_to(device)?, writer)),
        false => Ok((result, writer)),
    }
}

/// The result in the memory of `data`, and a writer that has its contents on the host.
fn donate(data: &Buffer) -> Result<(Buffer, Writer)> {
    let (result, writer) = data.donate()?.commit();
    let Some(pinned) = data.device().pinned() else {
        return Ok((result, writer));
    };
    // The memory is now out of the caller's reach. It is read, and then written with the result.
    writer.finish();
    let (staged, on_host) = result.copy_to(pinned)?.donate()?.commit();
    let (result, on_gpu) = result.donate()?.commit();
    staged.usage()?.copy_into(Part::Whole, on_gpu);
    Ok((result, on_host))
}

fn static_array(shape: &Shape) -> Result<&ArrayShape> {
    let array = shape.as_array().filter(|array| !array.is_dynamic());
    array.ok_or_else(|| {
        let message = format!("expected an array with no dynamic dimension, found {shape}");
        Error::new(ErrorKind::Unsupported, message)
    })
}

fn result_shape(op: &Op, input: &ArrayShape, rank: usize, size: usize) -> Result<ArrayShape> {
    let (&rows, row) = input.dims().split_first().unwrap_or((&1, &[]));
    let in_rows = |elements: usize| match row.iter().product() {
        0 => Ok(0),
        len if elements.is_multiple_of(len) => Ok(elements / len),
        _ => Err(Error::invalid(format!(
            "expected counts that make whole rows of {input}, found {elements} elements"
        ))),
    };
    let kind = op.kind;
    let rows = match (&op.send_counts, &op.receive_counts) {
        _ if matches!(kind, Kind::Reduce | Kind::Gather) && op.root != Some(rank) => 0,
        _ if kind == Kind::Barrier => 0,
        _ if !kind.scatters() && !kind.gathers() => return Ok(input.clone()),
        (_, Some(counts)) => in_rows(counts.iter().fold(0, |sum, &n| n.saturating_add(sum)))?,
        (Some(counts), None) => in_rows(counts.get(rank).copied().unwrap_or(0))?,
        _ if !kind.scatters() => rows.saturating_mul(size),
        _ if !rows.is_multiple_of(size) => {
            return Err(Error::invalid(format!(
                "expected a first dimension that {size} ranks divide, found {input}"
            )));
        }
        _ if kind.gathers() => rows,
        _ => rows / size,
    };
    let shape = ArrayShape::new(input.dtype(), [&[rows], row].concat())?;
    Ok(shape.with_pack_order(input.pack_order()))
}

struct Refused(Error);

// SAFETY: it gives no operands.
unsafe impl Memory for Refused {
    fn open(&mut self) -> Result<Operands> {
        Err(self.0.clone())
    }

    fn finish(self: Box<Self>, _: Result<Received>) {}
}

/// What a call resolves when it ends.
enum End {
    Output(Writer),
    InPlace(Writer),
    Received(Writer),
    Sent(Resolver<()>),
}

struct Buffers {
    input: Option<Usage>,
    end: End,
    /// Sub-byte elements travel a byte each, so the call works on these in place of the buffers.
    unpacked_input: Vec<u8>,
    unpacked_output: Vec<u8>,
}

impl Buffers {
    fn new(input: Option<Usage>, end: End) -> Self {
        Self {
            input,
            end,
            unpacked_input: Vec::new(),
            unpacked_output: Vec::new(),
        }
    }

    fn operands(&mut self) -> Result<Operands> {
        let mut operands = Operands::new(Span::EMPTY, Span::EMPTY, DType::U8);
        if let Some(usage) = &self.input {
            let (array, stored) = (static_array(usage.shape())?, usage.input()?.bytes()?);
            let input = unpack(array, stored, &mut self.unpacked_input)?;
            operands = Operands::new(
                input.unwrap_or(Span::of(stored)),
                Span::EMPTY,
                array.dtype(),
            );
        }
        let in_place = matches!(self.end, End::InPlace(_));
        let (End::Output(writer) | End::InPlace(writer) | End::Received(writer)) = &mut self.end
        else {
            return Ok(operands);
        };
        let output = writer.output()?;
        let (array, stored) = (static_array(output.shape())?, output.into_bytes()?);
        let output = unpack(array, stored, &mut self.unpacked_output)?;
        let output = output.unwrap_or(Span::of_mut(stored));
        Ok(match in_place {
            true => Operands::in_place(output, array.dtype()),
            false => Operands::new(operands.input, output, array.dtype()),
        })
    }
}

// SAFETY: a usage keeps its buffer's memory in place and unwritten, a writer has its memory to
// itself at one address until it ends, and the vectors are not used again before `finish`.
unsafe impl Memory for Buffers {
    fn gate(&self) -> Option<&Token> {
        match &self.end {
            End::InPlace(writer) => Some(writer.token()),
            _ => self.input.as_ref().map(Usage::token),
        }
    }

    fn open(&mut self) -> Result<Operands> {
        // Claiming donated memory can free an import, whose owner's destructor then runs.
        catch("a destructor", || self.operands())
    }

    fn finish(self: Box<Self>, outcome: Result<Received>) {
        // Whoever sees the result can donate the input at once.
        drop(self.input);
        let (mut writer, outcome) = match self.end {
            End::Sent(resolver) => return resolver.complete(outcome.map(drop)),
            End::Output(writer) | End::InPlace(writer) => (writer, outcome.map(drop)),
            End::Received(writer) => {
                let outcome = outcome.and_then(|received| check_filled(writer.shape(), received));
                (writer, outcome)
            }
        };
        let outcome = outcome.and_then(|()| pack(&self.unpacked_output, &mut writer));
        writer.complete(outcome);
    }
}

/// If `array` is packed, puts its elements in `host` and returns them.
fn unpack(array: &ArrayShape, stored: &[u8], host: &mut Vec<u8>) -> Result<Option<Span>> {
    if !array.dtype().is_packed() {
        return Ok(None);
    }
    *host = bytemuck::try_zeroed_vec(array.host_bytes()).map_err(|()| {
        let message = format!("cannot allocate the memory to unpack {array}");
        Error::new(ErrorKind::OutOfMemory, message)
    })?;
    array.unpack(stored, host);
    Ok(Some(Span::of_mut(host)))
}

fn pack(host: &[u8], writer: &mut Writer) -> Result<()> {
    if !host.is_empty() {
        let output = writer.output()?;
        static_array(output.shape())?.pack(host, output.into_bytes()?);
    }
    Ok(())
}

fn check_filled(shape: &Shape, Received { source, count }: Received) -> Result<()> {
    if count == static_array(shape)?.element_count() {
        return Ok(());
    }
    let message = format!("expected {shape} from rank {source}, found {count} elements");
    Err(Error::new(ErrorKind::Mismatch, message).with_ranks([source]))
}
