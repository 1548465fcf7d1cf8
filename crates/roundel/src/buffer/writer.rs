//! Defining a buffer.

use std::fmt;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::storage::{PerLeaf, Storage, slots_written};
use super::{Buffer, Output};
use crate::device::{Device, Fill, Memory};
use crate::error::{Error, ErrorKind, Result};
use crate::task::{Pending, Resolver, Token, together};
use crate::tensor::{ArrayShape, Shape};

/// The sole right to write a buffer, or some leaves of one, and the duty to say when that is done.
///
/// A writer that is dropped unfinished fails its buffer as [`ErrorKind::Abandoned`].
#[must_use = "dropping a writer fails its buffer"]
pub struct Writer {
    /// Taken when the writer ends.
    leaves: Option<Unwritten>,
    shape: Shape,
    origin: Origin,
    writable: Token,
}

/// Where a writer's memory comes from.
pub(super) enum Origin {
    /// It is allocated when first needed.
    Unallocated(Fill),
    Donated(Pending<PerLeaf<Memory>>),
    /// The writer has it, or knows why it never will.
    Claimed(Result<PerLeaf<Memory>>),
}

/// A run of leaves that are yet to be defined.
pub(super) struct Unwritten {
    storage: Arc<Storage>,
    device: Device,
    first: usize,
    /// Last leaf first, so that runs can be taken off the front cheaply.
    resolvers: PerLeaf<Resolver<()>>,
}

impl Unwritten {
    pub(super) fn new(device: &Device, shape: Shape, slots: usize) -> (Buffer, Self) {
        let (storage, mut resolvers) = Storage::promised(device, shape, slots);
        resolvers.reverse();
        let buffer = Buffer::new(device, storage.clone());
        (
            buffer,
            Self {
                storage,
                device: device.clone(),
                first: 0,
                resolvers,
            },
        )
    }

    /// The writer of the next leaves, those of `shape`.
    pub(super) fn writer(&mut self, shape: Shape, origin: Origin) -> Writer {
        let count = slots_written(&shape);
        let leaves = Self {
            storage: self.storage.clone(),
            device: self.device.clone(),
            first: self.first,
            resolvers: self
                .resolvers
                .drain(self.resolvers.len() - count..)
                .collect(),
        };
        self.first += count;
        leaves.into_writer(shape, origin)
    }

    fn into_writer(self, shape: Shape, origin: Origin) -> Writer {
        let writable = match &origin {
            Origin::Donated(memory) => memory.token().clone(),
            _ => Token::ready(),
        };
        Writer {
            leaves: Some(self),
            shape,
            origin,
            writable,
        }
    }

    fn define(self, memory: PerLeaf<Memory>, outcome: &Result<()>) {
        let Self {
            storage,
            first,
            resolvers,
            ..
        } = self;
        let mut memory = memory.into_iter();
        for slot in &storage.slots[first..][..resolvers.len()] {
            slot.write(memory.next().unwrap_or_default(), outcome.clone());
        }
        // Letting go first means that whoever sees the buffer ready can free its memory at once.
        drop(storage);
        for resolver in resolvers.into_iter().rev() {
            resolver.complete(outcome.clone());
        }
    }
}

impl Device {
    /// A zeroed buffer that is defined when its writer finishes. Dynamic sizes start at their bounds.
    pub fn allocate(&self, shape: impl Into<Shape>) -> Result<(Buffer, Writer)> {
        let shape = shape.into();
        let memory = self.allocate_leaves(&shape, Fill::Zeros)?;
        Ok(self.buffer_with_writer(shape, Origin::Claimed(Ok(memory))))
    }

    /// As [`Self::allocate`], but the memory is allocated by the first [`Writer::output`].
    pub(crate) fn promise(&self, shape: impl Into<Shape>) -> (Buffer, Writer) {
        self.buffer_with_writer(shape.into(), Origin::Unallocated(Fill::Zeros))
    }

    /// As [`Self::promise`], without the zeroing, for a writer that sets every byte or fails.
    pub(crate) fn promise_unfilled(&self, shape: impl Into<Shape>) -> (Buffer, Writer) {
        self.buffer_with_writer(shape.into(), Origin::Unallocated(Fill::Any))
    }

    pub(super) fn buffer_with_writer(&self, shape: Shape, origin: Origin) -> (Buffer, Writer) {
        let (buffer, leaves) = Unwritten::new(self, shape.clone(), slots_written(&shape));
        (buffer, leaves.into_writer(shape, origin))
    }

    fn allocate_leaves(&self, shape: &Shape, fill: Fill) -> Result<PerLeaf<Memory>> {
        shape
            .leaves()
            .iter()
            .map(|array| self.allocate_array(array, fill))
            .collect()
    }

    pub(super) fn allocate_array(&self, array: &ArrayShape, fill: Fill) -> Result<Memory> {
        let mut memory = Memory::allocate(self, array.stored_bytes(), fill)?;
        if let Some(stored) = memory.as_bytes_mut() {
            array.write_sizes(stored, array.dims())?;
        }
        Ok(memory)
    }
}

impl Writer {
    /// The shape of what this writer defines.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// Resolves when the memory may be written: at once, unless it was donated and is still in use.
    /// On a GPU a use counts as over once it has been enqueued, as the writing will be put after it.
    pub fn token(&self) -> &Token {
        &self.writable
    }

    /// The memory. Blocks until [`token`](Self::token) has resolved.
    ///
    /// After an error, the buffer fails with that error unless [`fail`](Self::fail) gives another.
    ///
    /// On a GPU this is a copy in pinned memory, which [`finish`](Self::finish) uploads.
    pub fn output(&mut self) -> Result<Output<'_>> {
        let (shape, memory) = self.memory_after(Memory::open)?;
        Ok(Output::new(shape, memory))
    }

    /// The memory itself, wherever it is. Otherwise it is as [`Self::output`].
    pub(super) fn memory(&mut self) -> Result<(&Shape, &mut PerLeaf<Memory>)> {
        self.memory_after(|_, _| Ok(()))
    }

    /// Claims the memory, and passes each leaf through `visit`. A failure of either is final.
    #[inline]
    fn memory_after(
        &mut self,
        visit: impl Fn(&mut Memory, &ArrayShape) -> Result<()>,
    ) -> Result<(&Shape, &mut PerLeaf<Memory>)> {
        if !matches!(self.origin, Origin::Claimed(_)) {
            self.origin = Origin::Claimed(self.claim());
        }
        if let Origin::Claimed(Ok(memory)) = &mut self.origin {
            let mut leaves = memory.iter_mut().zip(self.shape.leaves());
            if let Err(error) = leaves.try_for_each(|(leaf, array)| visit(leaf, array)) {
                self.origin = Origin::Claimed(Err(error));
            }
        }
        match &mut self.origin {
            Origin::Claimed(Ok(memory)) => Ok((&self.shape, memory)),
            Origin::Claimed(Err(error)) => Err(error.clone()),
            _ => unreachable!("the memory has just been claimed"),
        }
    }

    pub(super) fn device(&self) -> &Device {
        let leaves = self.leaves.as_ref();
        &leaves.expect("the writer has not ended").device
    }

    /// Notes that this writer cannot finish without a turn on its device.
    pub(super) fn needs_turn(&self) {
        if let Some(Unwritten {
            storage, device, ..
        }) = &self.leaves
        {
            storage.writers_turn.get_or_init(|| device.turn());
        }
    }

    /// Notes that it has had that turn, so that the device's later jobs can wait for it.
    pub(super) fn had_turn(&self) {
        if let Some(leaves) = &self.leaves {
            leaves.storage.writer_had_turn.store(true, Relaxed);
        }
    }

    /// Takes the memory out of `origin`, ready to be written.
    fn claim(&mut self) -> Result<PerLeaf<Memory>> {
        let origin = self.origin.take();
        let device = self.device();
        match origin {
            Origin::Claimed(memory) => memory,
            Origin::Unallocated(fill) => device.allocate_leaves(&self.shape, fill),
            Origin::Donated(pending) => {
                let mut memory = pending.wait()?;
                memory
                    .iter_mut()
                    .try_for_each(|leaf| leaf.make_writable(device))?;
                Ok(memory)
            }
        }
    }

    /// A writer for each leaf, depth first, so that they can be defined one by one.
    ///
    /// Blocks until [`token`](Self::token) has resolved. An error fails the buffer too.
    /// A shape with no leaf is defined at once.
    pub fn split(mut self) -> Result<Vec<Writer>> {
        self.memory()?;
        if self.shape.leaves().is_empty() {
            self.finish();
            return Ok(Vec::new());
        }
        let memory = self.claim()?;
        let mut leaves = self.leaves.take().expect("the writer has not ended");
        let writers = self
            .shape
            .leaves()
            .iter()
            .zip(memory)
            .map(|(array, memory)| {
                let origin = Origin::Claimed(Ok(PerLeaf::from_buf([memory])));
                leaves.writer(array.clone().into(), origin)
            });
        Ok(writers.collect())
    }

    /// Defines the buffer as what its memory now holds. Never blocks.
    pub fn finish(mut self) {
        if !self.writable.is_resolved() {
            return self.writable.clone().watch(move |_| self.finish());
        }
        let outcome = self.memory_after(Memory::close).map(drop);
        self.end(&outcome.map_err(|error| error.of_work("the writing of a buffer")));
    }

    /// Fails the buffer with `error`.
    pub fn fail(mut self, error: Error) {
        self.end(&Err(error.of_work("the writing of a buffer")));
    }

    /// Finishes or fails, as `outcome` says.
    pub fn complete(self, outcome: Result<()>) {
        match outcome {
            Ok(()) => self.finish(),
            Err(error) => self.fail(error),
        }
    }

    fn end(&mut self, outcome: &Result<()>) {
        let memory = match self.origin.take() {
            Origin::Claimed(Ok(memory)) => memory,
            _ => PerLeaf::new(),
        };
        if let Some(leaves) = self.leaves.take() {
            together(|| leaves.define(memory, outcome));
        }
    }
}

impl Origin {
    fn take(&mut self) -> Self {
        mem::replace(self, Self::Unallocated(Fill::Zeros))
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        if self.leaves.is_none() {
            return;
        }
        let error = match &self.origin {
            Origin::Claimed(Err(error)) => error.clone(),
            _ => {
                let message = format!("the writer of {} was dropped unfinished", self.shape);
                Error::new(ErrorKind::Abandoned, message)
            }
        };
        self.end(&Err(error));
    }
}

impl fmt::Debug for Writer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Writer({})", self.shape)
    }
}
