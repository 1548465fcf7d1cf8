//! Copies between devices, and so between memory spaces.

use std::mem;
use std::ops::Range;
use std::sync::Arc;

use super::storage::Storage;
use super::{Buffer, Usage, Writer};
use crate::device::cuda::Upload;
use crate::device::{Device, Memory, MemorySpace};
use crate::error::Result;
use crate::task::Token;
use crate::tensor::Shape;
use crate::trace::{self, Event};

/// What is copied of a buffer. Only a download takes less than the whole.
#[derive(Clone, Copy)]
pub(crate) enum Part {
    Whole,
    Leaf(usize),
    /// Of an array's stored form, from this offset.
    Bytes(usize),
}

impl Part {
    fn leaves(self, of: &Storage) -> Range<usize> {
        match self {
            Self::Leaf(index) => index..index + 1,
            _ => 0..of.shape.leaves().len(),
        }
    }

    fn defined(self, of: &Storage) -> Token {
        match self {
            Self::Leaf(index) => of.slots[index].defined(),
            _ => of.defined.clone(),
        }
    }
}

impl Buffer {
    /// Starts a copy onto `device`, which may be this buffer's own or belong to another runtime.
    ///
    /// The copy has its own memory, allocated once the source is defined. The source's error, or a
    /// failed allocation, becomes the copy's error.
    pub fn copy_to(&self, device: &Device) -> Result<Buffer> {
        let source = match device.memory_space() {
            MemorySpace::Host => self.own_usage()?.on_host()?,
            _ => self.own_usage()?,
        };
        Ok(source.copy(Part::Whole, self.shape().clone(), device))
    }
}

impl Usage {
    #[inline]
    pub(crate) fn is_on_gpu(&self) -> bool {
        self.0.gpu().is_some()
    }

    /// This very usage, or for a GPU's buffer that of a copy on its way to pinned memory. Either is
    /// [Roundel's own](Buffer::own_usage).
    #[inline]
    pub(crate) fn on_host(mut self) -> Result<Self> {
        self.1 = None;
        let Some(gpu) = self.0.gpu() else {
            return Ok(self);
        };
        let (shape, pinned) = (self.shape().clone(), gpu.staging().clone());
        self.copy(Part::Whole, shape, &pinned).own_usage()
    }

    /// As [`Self::copy_into`], for a new buffer of `shape`.
    pub(super) fn copy(self, part: Part, shape: Shape, device: &Device) -> Buffer {
        let (copy, writer) = device.promise_unfilled(shape);
        self.copy_into(part, writer);
        copy
    }

    /// Starts defining `target` as a copy of `part`. From a GPU, the target is not in pageable memory.
    pub(crate) fn copy_into(self, part: Part, mut target: Writer) {
        let gate = Token::all([&part.defined(&self.0), target.token()]);
        target.device().clone().in_background(&gate, move || {
            let outcome = match (self.is_on_gpu(), target.device().is_gpu()) {
                (true, false) => return self.download_into(part, target),
                (true, true) => self.copy_across(&mut target),
                (false, true) if self.is_pinned() => self.upload(&mut target),
                (false, _) => self.copy_on_host(&mut target),
            };
            target.complete(outcome);
        });
    }

    fn is_pinned(&self) -> bool {
        let leaves = &self.0.slots[Part::Whole.leaves(&self.0)];
        self.defined().has_succeeded()
            && (leaves.iter()).all(|slot| {
                slot.memory()
                    .is_ok_and(|it| it.space() == MemorySpace::Pinned)
            })
    }

    fn copy_on_host(self, target: &mut Writer) -> Result<()> {
        let leaves = self.input()?.leaves();
        let _span = trace::span(|| Event::copy("copy to a device", self.shape().stored_bytes()));
        for (from, to) in leaves.zip(target.output()?.into_leaves()) {
            to.into_bytes()?.copy_from_slice(from.bytes()?);
        }
        Ok(())
    }

    fn copy_across(self, target: &mut Writer) -> Result<()> {
        self.defined().wait()?;
        let sources = self.0.on_gpu(Part::Whole.leaves(&self.0));
        let targets = target.memory()?.1.iter_mut().filter_map(Memory::on_gpu_mut);
        let gpu = self.0.gpu().expect("the source is on a GPU");
        gpu.copy_across(sources.zip(targets))
    }

    fn upload(self, target: &mut Writer) -> Result<()> {
        self.defined().wait()?;
        let targets = target.memory()?.1.iter_mut().filter_map(Memory::on_gpu_mut);
        for (index, target) in targets.enumerate() {
            let source = Arc::new(PinnedLeaf(self.0.clone(), index));
            let (fence, outcome) = target.upload(source.clone());
            // The end of a usage can run the user's code, so the stream's watcher must not be the last.
            fence.token().watch(move |_| drop(source));
            outcome?;
        }
        Ok(())
    }

    fn download_into(self, part: Part, mut target: Writer) {
        let memory =
            (part.defined(&self.0).wait()).and_then(|()| Ok(mem::take(target.memory()?.1)));
        match memory {
            Ok(memory) => self.download(part, memory.into_vec(), |filled, outcome| {
                let restored = target.memory().map(|(_, memory)| memory.extend(filled));
                target.complete(outcome.and(restored));
            }),
            Err(error) => {
                drop(self);
                target.fail(error);
            }
        }
    }

    /// Fills the pinned `targets` from a GPU's buffer, whose `part` is defined or has failed, and then
    /// hands them to `then`.
    pub(crate) fn download(
        self,
        part: Part,
        targets: Vec<Memory>,
        then: impl FnOnce(Vec<Memory>, Result<()>) + Send + 'static,
    ) {
        if let Err(error) = part.defined(&self.0).wait() {
            return then(targets, Err(error));
        }
        let offset = match part {
            Part::Bytes(offset) => offset,
            _ => 0,
        };
        let gpu = self.0.gpu().expect("the source is on a GPU");
        let landing = gpu.download(self.0.on_gpu(part.leaves(&self.0)), offset, targets);
        // Whoever sees the copy finds the source free.
        drop(self);
        landing.then(then);
    }
}

/// A usage of one defined leaf.
struct PinnedLeaf(Arc<Storage>, usize);

// SAFETY: storage neither frees nor writes a defined leaf until its last holder has let go.
unsafe impl Upload for PinnedLeaf {
    fn memory(&self) -> &Memory {
        (self.0.slots[self.1].memory()).expect("the leaf is defined")
    }
}
