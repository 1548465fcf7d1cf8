//! Devices: where buffers live and executions run.
//!
//! A CPU device is an account of memory and a turn on a pool. It runs one execution at a time, so
//! N devices use N cores. See [`buffer`](crate::buffer) for what to do with one, and [`cuda`]
//! for GPUs.
//!
//! ```
//! use roundel::{ErrorKind, device::Device, task::Pool};
//!
//! let pool = Pool::builder().workers(2).build()?;
//! let device = Device::cpu(pool.spawner()).id(1).memory_limit(1024).build();
//!
//! let buffer = device.copy_from(&[0f32; 200])?;
//! assert_eq!(device.memory_stats().in_use, 800);
//! assert_eq!(device.copy_from(&[0f32; 200]).unwrap_err().kind(), ErrorKind::OutOfMemory);
//! drop(buffer);
//! assert_eq!(device.memory_stats().in_use, 0);
//! # Ok::<(), roundel::Error>(())
//! ```

mod allocator;
mod block;
pub mod cuda;
mod lease;
mod memory;
mod share;
mod stream;

use std::fmt;
use std::sync::Arc;

use crossbeam_utils::CachePadded;

pub use allocator::MemoryStats;
pub(crate) use block::Block;
pub(crate) use lease::Lease;
pub(crate) use memory::{Fill, LentBlock};
pub use memory::{Memory, MemorySpace};
pub(crate) use share::Share;
pub(crate) use stream::{Job, Turn};

use crate::WaitPolicy;
use crate::error::{Error, ErrorKind, Result};
use crate::task::Spawner;
use allocator::{Age, Allocator};
use cuda::{Gpu, PinnedPool};
use stream::Stream;

/// Enough to hold the temporaries of a large step between one step and the next.
const DEFAULT_IDLE_LIMIT: usize = 256 << 20;

/// A handle to a device. Clones are the same device, and only they compare equal.
#[derive(Clone)]
pub struct Device(Arc<Inner>);

struct Inner {
    id: usize,
    spawner: Spawner,
    backend: Backend,
    policy: WaitPolicy,
    /// Of host memory. Padded away from the reference count, which every new buffer changes.
    allocator: CachePadded<Allocator<Block>>,
    stream: Stream,
}

enum Backend {
    Cpu,
    /// A CPU device whose memory a GPU's driver has pinned.
    Pinned(PinnedPool),
    Cuda(Box<Gpu>),
}

impl Device {
    /// Starts building a CPU device whose executions and copies run on `spawner`.
    pub fn cpu(spawner: &Spawner) -> CpuDeviceBuilder {
        CpuDeviceBuilder {
            spawner: spawner.clone(),
            id: 0,
            memory_limit: None,
            idle_limit: DEFAULT_IDLE_LIMIT,
            policy: WaitPolicy::default(),
        }
    }

    /// The number that names the device: in a runtime, its position. Messages call a GPU by its ordinal.
    pub fn id(&self) -> usize {
        self.0.id
    }

    /// Where the device's buffers live.
    pub fn memory_space(&self) -> MemorySpace {
        match self.0.backend {
            Backend::Cpu => MemorySpace::Host,
            Backend::Pinned(_) => MemorySpace::Pinned,
            Backend::Cuda(_) => MemorySpace::Device,
        }
    }

    /// The device's memory as it stands now.
    pub fn memory_stats(&self) -> MemoryStats {
        match &self.0.backend {
            Backend::Cuda(gpu) => gpu.memory_stats(),
            _ => self.0.allocator.stats(),
        }
    }

    /// Gives the memory kept for reuse back to the system. On a GPU that includes the pinned memory.
    pub fn trim_memory(&self) {
        match &self.0.backend {
            Backend::Cuda(gpu) => gpu.trim_memory(),
            _ => self.0.allocator.trim(),
        }
    }

    /// When to warn of a donation or a release that is held up.
    pub(crate) fn wait_policy(&self) -> &WaitPolicy {
        &self.0.policy
    }

    /// Charges a host device for `len` bytes, and finds a block for them.
    #[inline]
    fn allocate_block(&self, len: usize) -> Result<(Block, Age)> {
        let allocator = &self.0.allocator;
        let allocated = match &self.0.backend {
            Backend::Pinned(PinnedPool { context, lingering }) => {
                lingering.patiently(|| allocator.allocate(len, |len| Block::pinned(context, len)))
            }
            _ => allocator.allocate(len, Block::new),
        };
        allocated.map_err(|error| self.cannot_allocate(len, error))
    }

    #[cold]
    fn cannot_allocate(&self, len: usize, error: Error) -> Error {
        match error.kind() {
            ErrorKind::OutOfMemory => error.context(format_args!("{self} is out of memory")),
            _ => error.context(format_args!("{self} cannot allocate {len} bytes")),
        }
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

/// Prints `cpu:0`, `cuda:0` or `pinned:0`.
impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0.backend {
            Backend::Cpu => write!(f, "cpu:{}", self.0.id),
            Backend::Pinned(pool) => write!(f, "pinned:{}", pool.context.ordinal()),
            Backend::Cuda(gpu) => write!(f, "cuda:{}", gpu.context.ordinal()),
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({self})")
    }
}

/// The options of a CPU device, from [`Device::cpu`].
#[derive(Clone, Debug)]
#[must_use]
pub struct CpuDeviceBuilder {
    spawner: Spawner,
    id: usize,
    memory_limit: Option<usize>,
    idle_limit: usize,
    policy: WaitPolicy,
}

impl CpuDeviceBuilder {
    /// Sets the number that names the device. The default is 0.
    pub fn id(self, id: usize) -> Self {
        Self { id, ..self }
    }

    /// Fails allocations that would bring the bytes in use past `bytes`. By default there is no limit.
    pub fn memory_limit(self, bytes: impl Into<Option<usize>>) -> Self {
        Self {
            memory_limit: bytes.into(),
            ..self
        }
    }

    /// Keeps at most `bytes` of freed memory for reuse. The default is 256 MiB.
    pub fn idle_limit(self, bytes: usize) -> Self {
        Self {
            idle_limit: bytes,
            ..self
        }
    }

    pub(crate) fn wait_policy(self, policy: WaitPolicy) -> Self {
        Self { policy, ..self }
    }

    /// Makes the device. It takes no memory and no thread until it is used.
    pub fn build(self) -> Device {
        self.build_on(Backend::Cpu)
    }

    fn build_on(self, backend: Backend) -> Device {
        Device(Arc::new(Inner {
            id: self.id,
            spawner: self.spawner,
            backend,
            policy: self.policy,
            allocator: CachePadded::new(Allocator::new(self.memory_limit, self.idle_limit)),
            stream: Stream::default(),
        }))
    }
}
