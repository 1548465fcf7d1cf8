//! Memory as the layers above hold it, whoever it belongs to.

use std::fmt;
use std::mem;

use super::Device;
use super::allocator::Age;
use super::block::Block;
use super::cuda::DeviceMemory;
use super::share::Share;
use crate::error::{Error, ErrorKind, Result};
use crate::tensor::ArrayShape;

/// Where memory lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemorySpace {
    /// The ordinary, pageable memory of the host.
    Host,
    /// Page-locked memory of the host, which a GPU copies to and from while it computes.
    Pinned,
    /// The memory of a GPU.
    Device,
}

impl MemorySpace {
    /// Whether code on the host can read and write this space through a pointer.
    pub fn is_host_addressable(self) -> bool {
        matches!(self, Self::Host | Self::Pinned)
    }
}

/// A block that stays on its lender's account while a buffer holds it. Exactly one of the two
/// consuming methods is called, and never under a lock.
pub(crate) trait LentBlock: Send + Sync {
    /// The bytes in use, from the start of the block.
    fn bytes(&self) -> &[u8];

    /// The same bytes, to write.
    fn bytes_mut(&mut self) -> &mut [u8];

    fn is_pinned(&self) -> bool;

    /// Nothing uses the block any more.
    fn give_back(self: Box<Self>);

    /// The block leaves its lender for good, and the device is charged for it from now on.
    fn surrender(self: Box<Self>) -> Block;
}

/// What new memory holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fill {
    Zeros,
    /// Whatever the block's last user left, for a caller that overwrites every byte.
    Any,
}

/// The memory of one array, owned. Dropping it frees it.
///
/// [`Buffer::release`](crate::buffer::Buffer::release) gives one.
#[derive(Default)]
pub struct Memory(Source);

#[derive(Default)]
enum Source {
    #[default]
    Empty,
    Pooled {
        block: Block,
        len: usize,
        device: Device,
    },
    Lent(Box<dyn LentBlock>),
    Shared(Share),
    Gpu(Box<DeviceMemory>),
}

impl Memory {
    pub(crate) fn allocate(device: &Device, len: usize, fill: Fill) -> Result<Self> {
        if device.is_gpu() {
            let memory = DeviceMemory::allocate(device, len, fill);
            let memory = memory.map_err(|error| device.cannot_allocate(len, error))?;
            return Ok(Self(Source::Gpu(memory)));
        }
        let (mut block, age) = device.allocate_block(len)?;
        if (fill, age) == (Fill::Zeros, Age::Reused) {
            block[..len].fill(0);
        }
        Ok(Self::pooled(device, block, len))
    }

    fn pooled(device: &Device, block: Block, len: usize) -> Self {
        Self(Source::Pooled {
            block,
            len,
            device: device.clone(),
        })
    }

    #[inline]
    pub(crate) fn lent(block: Box<dyn LentBlock>) -> Self {
        Self(Source::Lent(block))
    }

    pub(crate) fn shared(share: Share) -> Self {
        Self(Source::Shared(share))
    }

    /// Takes a lent block from its lender and charges `device` for it. A GPU is charged from the start.
    pub(crate) fn move_charge_to(&mut self, device: &Device) {
        if let Some(memory) = self.on_gpu() {
            return memory.hold_slot(None);
        }
        match mem::take(&mut self.0) {
            Source::Lent(lent) => {
                let len = lent.bytes().len();
                device.0.allocator.adopt(len);
                *self = Self::pooled(device, lent.surrender(), len);
            }
            other => self.0 = other,
        }
    }

    /// Puts a copy on `device` in the place of memory that may not be written.
    pub(crate) fn make_writable(&mut self, device: &Device) -> Result<()> {
        if matches!(self.0, Source::Shared(_)) && self.as_bytes_mut().is_none() {
            let mut copy = Self::allocate(device, self.len(), Fill::Any)?;
            copy.bytes_mut().copy_from_slice(self.bytes());
            *self = copy;
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn on_gpu(&self) -> Option<&DeviceMemory> {
        match &self.0 {
            Source::Gpu(memory) => Some(memory),
            _ => None,
        }
    }

    #[inline]
    pub(crate) fn on_gpu_mut(&mut self) -> Option<&mut DeviceMemory> {
        match &mut self.0 {
            Source::Gpu(memory) => Some(memory),
            _ => None,
        }
    }

    /// Lets the host write `array` through [`Self::bytes_mut`]. On a GPU it writes a mirror.
    #[inline]
    pub(crate) fn open(&mut self, array: &ArrayShape) -> Result<()> {
        (self.on_gpu_mut()).map_or(Ok(()), |memory| memory.open_mirror(array))
    }

    /// Ends the host's writing, whether or not the memory was opened.
    #[inline]
    pub(crate) fn close(&mut self, array: &ArrayShape) -> Result<()> {
        (self.on_gpu_mut()).map_or(Ok(()), |memory| memory.close_mirror(array))
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        (self.on_gpu()).map_or_else(|| self.bytes().len(), DeviceMemory::len)
    }

    /// Whether the size is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Where the memory lives.
    pub fn space(&self) -> MemorySpace {
        match &self.0 {
            Source::Pooled { device, .. } => device.memory_space(),
            Source::Lent(lent) if lent.is_pinned() => MemorySpace::Pinned,
            Source::Gpu(_) => MemorySpace::Device,
            _ => MemorySpace::Host,
        }
    }

    /// The address, as a `CUdeviceptr`, if the memory is on a GPU. Dropping the memory frees it at
    /// once, so wait first for any work of your own that uses it.
    pub fn device_ptr(&self) -> Option<u64> {
        self.on_gpu().map(DeviceMemory::ptr)
    }

    /// The bytes as they are stored, if the host can address them.
    pub fn as_bytes(&self) -> Option<&[u8]> {
        self.space().is_host_addressable().then(|| self.bytes())
    }

    /// The bytes as they are stored, if the host can address them and they are not a read-only share.
    pub fn as_bytes_mut(&mut self) -> Option<&mut [u8]> {
        match &mut self.0 {
            Source::Empty => Some(&mut []),
            Source::Pooled { block, len, .. } => Some(&mut block[..*len]),
            Source::Lent(lent) => Some(lent.bytes_mut()),
            Source::Shared(share) => share.bytes_mut(),
            Source::Gpu(memory) => memory.mirror_mut(),
        }
    }

    /// The bytes of a defined array, for a reader.
    #[inline]
    pub(crate) fn readable(&self) -> Result<&[u8]> {
        match self.on_gpu() {
            Some(memory) => Err(not_addressable(memory.device())),
            None => Ok(self.bytes()),
        }
    }

    /// The bytes of memory that is on the host, or has been [opened](Self::open).
    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        match &self.0 {
            Source::Empty => &[],
            Source::Pooled { block, len, .. } => &block[..*len],
            Source::Lent(lent) => lent.bytes(),
            Source::Shared(share) => share.bytes(),
            Source::Gpu(memory) => memory.mirror(),
        }
    }

    /// The bytes of memory that was just allocated, or has been through [`Self::make_writable`].
    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        self.as_bytes_mut()
            .expect("a writer holds only writable memory")
    }
}

#[cold]
fn not_addressable(device: &Device) -> Error {
    let message = format!("the host cannot address the memory of {device}: read a copy of it");
    Error::new(ErrorKind::Unsupported, message)
}

impl Drop for Memory {
    #[inline]
    fn drop(&mut self) {
        match mem::take(&mut self.0) {
            Source::Pooled { block, len, device } => device.0.allocator.free(block, len),
            Source::Lent(lent) => lent.give_back(),
            Source::Empty | Source::Shared(_) | Source::Gpu(_) => {}
        }
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Memory({} bytes, {:?})", self.len(), self.space())
    }
}
