//! The memory of one array on a GPU, with the fences of its last writer and of its readers since.

use std::collections::VecDeque;
use std::mem;
use std::sync::{Arc, OnceLock};

use super::context::DeviceBlock;
use super::fence::Fence;
use super::lingering::Lingering;
use crate::device::{Device, Fill, Memory};
use crate::error::Result;
use crate::task::Token;
use crate::wait::sync::Mutex;

pub(crate) struct DeviceMemory {
    pub(super) claim: Arc<Claim>,
    /// What new memory is to hold. Its first writer sees to that, on its own stream.
    pub(super) blank: Option<Fill>,
    /// A pinned copy that the host is writing, to be uploaded when it has finished.
    pub(super) mirror: Option<Memory>,
    writer: Option<Fence>,
    readers: Mutex<VecDeque<Fence>>,
}

/// The host's hold on an allocation. When it ends, only streams have the allocation.
pub(super) struct Claim(Arc<Allocation>);

/// A block that goes back to its pool when the host, and all work that names it, have let go.
struct Allocation {
    block: DeviceBlock,
    len: usize,
    device: Device,
    /// The infeed slot that it was filled from, whose room is taken for as long as the item is in use.
    slot: Mutex<Option<Arc<Memory>>>,
    lingering: OnceLock<Lingering>,
}

impl Drop for Claim {
    fn drop(&mut self) {
        let Allocation { len, device, .. } = &*self.0;
        (self.0.lingering).get_or_init(|| device.gpu().lingering.add(*len));
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let block = mem::take(&mut self.block);
        self.device.gpu().allocator.free(block, self.len);
    }
}

impl DeviceMemory {
    pub(crate) fn allocate(device: &Device, len: usize, fill: Fill) -> Result<Box<Self>> {
        let gpu = device.gpu();
        let create = |len| DeviceBlock::new(&gpu.context, len);
        let (block, _) = (gpu.lingering).patiently(|| gpu.allocator.allocate(len, create))?;
        let allocation = Allocation {
            block,
            len,
            device: device.clone(),
            slot: Mutex::default(),
            lingering: OnceLock::new(),
        };
        Ok(Box::new(Self {
            claim: Arc::new(Claim(Arc::new(allocation))),
            blank: Some(fill),
            mirror: None,
            writer: None,
            readers: Mutex::default(),
        }))
    }

    pub(crate) fn ptr(&self) -> u64 {
        self.claim.0.block.start()
    }

    pub(crate) fn len(&self) -> usize {
        self.claim.0.len
    }

    pub(crate) fn device(&self) -> &Device {
        &self.claim.0.device
    }

    /// The bytes that the host is writing. There are none unless the memory has been opened.
    pub(crate) fn mirror(&self) -> &[u8] {
        self.mirror.as_ref().map_or(&[], Memory::bytes)
    }

    pub(crate) fn mirror_mut(&mut self) -> Option<&mut [u8]> {
        self.mirror.as_mut()?.as_bytes_mut()
    }

    /// Resolves when the GPU has written the memory, or with the reason why it has not.
    pub(crate) fn written(&self) -> Token {
        self.writer.as_ref().map_or(Token::ready(), Fence::token)
    }

    /// How that writing has ended, if it has.
    pub(crate) fn outcome(&self) -> Option<Result<()>> {
        (self.writer.as_ref()).map_or(Some(Ok(())), |fence| fence.outcome().cloned())
    }

    /// Resolves, with an outcome that means nothing, when no stream reads the memory any more.
    pub(crate) fn unread(&self) -> Token {
        let readers: Vec<Token> = self.readers().iter().map(Fence::token).collect();
        Token::all(&readers)
    }

    /// Holds an infeed's slot, or with `None` lets go of it.
    pub(crate) fn hold_slot(&self, slot: Option<Arc<Memory>>) {
        let _held = mem::replace(&mut *self.claim.0.slot.lock(), slot);
    }

    /// What keeps the block out of its pool.
    pub(super) fn keep(&self) -> Arc<dyn Send + Sync> {
        self.claim.0.clone()
    }

    /// Whether a write would have nothing to wait for.
    pub(super) fn is_idle(&self) -> bool {
        let readers = self.readers.lock();
        (readers.iter().chain(&self.writer)).all(|fence| fence.outcome().is_some())
    }

    pub(super) fn writer(&self) -> Option<&Fence> {
        self.writer.as_ref()
    }

    pub(super) fn readers(&self) -> VecDeque<Fence> {
        self.readers.lock().clone()
    }

    pub(super) fn note_read(&self, fence: Fence) {
        let mut readers = self.readers.lock();
        while (readers.pop_front_if(|oldest| oldest.outcome().is_some())).is_some() {}
        readers.push_back(fence);
    }

    /// The work of `fence` has been put after every earlier use, so it stands for them all.
    pub(super) fn note_write(&mut self, fence: Fence) {
        self.readers.get_mut().clear();
        (self.writer, self.blank) = (Some(fence), None);
    }
}
