//! NVIDIA GPUs, through the CUDA driver, which is loaded when it is first asked for.
//!
//! A CUDA device takes the same buffers, copies, feeds and collectives as a CPU device. Its executions
//! end in [`launch`](crate::buffer::Execution::launch), whose closure puts kernels on a stream.
//!
//! ```no_run
//! use roundel::{device::{Device, cuda::Launch}, task::Pool};
//! # fn start_doubling(_: *mut std::ffi::c_void, _: u64, _: usize) -> roundel::Result<()> { Ok(()) }
//!
//! let pool = Pool::builder().build()?;
//! let gpu = Device::cuda(pool.spawner()).ordinal(0).build()?;
//!
//! let x = gpu.copy_from(&[1f32, 2.0])?;
//! let x = gpu.execute("double").donate(x).launch(|launch: &Launch| {
//!     let x = &launch.outputs()[0];
//!     start_doubling(launch.stream().as_raw(), x.ptr(), x.shape().element_count())
//! })?;
//! assert_eq!(x.to_vec::<f32>()?, [2.0, 4.0]);
//! # Ok::<(), roundel::Error>(())
//! ```

mod child;
mod context;
mod copy;
mod driver;
mod fence;
mod lasting;
mod launch;
mod lingering;
mod memory;
mod watcher;
mod work;

use std::sync::Arc;

pub(crate) use context::Context;
pub(crate) use copy::Upload;
pub(crate) use driver::CUDA_LIBRARY;
pub(crate) use fence::Fence;
pub use launch::{DeviceArray, Launch, Stream};
pub(crate) use memory::DeviceMemory;

use super::allocator::Allocator;
use super::{Backend, Device, MemoryStats};
use crate::WaitPolicy;
use crate::error::{ErrorKind, Result};
use crate::task::Spawner;
use context::DeviceBlock;
use driver::Driver;
use lingering::Tally;
use watcher::Watcher;
use work::Lane;

/// Pinning is slow and unpinning waits for the GPU, so this is more than a CPU device keeps.
const PINNED_IDLE_LIMIT: usize = 1 << 30;

/// How many GPUs the driver has. That is 0 if there is no driver, and an error if it is broken.
///
/// A child that is forked afterwards can still use CUDA: until something in this process has initialised
/// the driver, the question is put in a short-lived child.
pub fn device_count() -> Result<usize> {
    match Driver::count_without_init() {
        Err(error) if error.kind() == ErrorKind::Unsupported => Ok(0),
        count => count,
    }
}

/// The version of CUDA that the driver supports, and how many GPUs it shows.
#[cfg(not(roundel_loom))]
pub(crate) fn identify() -> Result<(Option<(u32, u32)>, usize)> {
    let driver = Driver::get()?;
    Ok((driver.version(), driver.device_count()?))
}

/// What a CUDA device has that a CPU device has not.
pub(super) struct Gpu {
    compute: Lane,
    upload: Lane,
    download: Lane,
    /// For copies that wait for another stream.
    deferred: Lane,
    /// Watches the streams of those to whom buffers were exported.
    exports: Watcher,
    allocator: Allocator<DeviceBlock>,
    lingering: Arc<Tally>,
    pub(super) pinned: Device,
    pub(super) context: Arc<Context>,
}

impl Gpu {
    pub(super) fn memory_stats(&self) -> MemoryStats {
        self.allocator.stats()
    }

    pub(super) fn trim_memory(&self) {
        self.allocator.trim();
        self.pinned.trim_memory();
    }
}

/// Where a host device gets pinned memory.
pub(super) struct PinnedPool {
    pub(super) context: Arc<Context>,
    pub(super) lingering: Arc<Tally>,
}

/// The options of a CUDA device, from [`Device::cuda`].
#[derive(Clone, Debug)]
#[must_use]
pub struct CudaDeviceBuilder {
    spawner: Spawner,
    ordinal: usize,
    id: Option<usize>,
    memory_limit: Option<usize>,
    idle_limit: usize,
    pinned_limit: Option<usize>,
    policy: WaitPolicy,
}

impl CudaDeviceBuilder {
    /// Chooses the GPU, as the driver numbers them. The default is 0.
    pub fn ordinal(self, ordinal: usize) -> Self {
        Self { ordinal, ..self }
    }

    /// Sets [`Device::id`]. The default is the ordinal.
    pub fn id(self, id: usize) -> Self {
        Self {
            id: Some(id),
            ..self
        }
    }

    /// Fails allocations that would bring the GPU memory in use past `bytes`. By default the only
    /// limit is the GPU's.
    pub fn memory_limit(self, bytes: impl Into<Option<usize>>) -> Self {
        Self {
            memory_limit: bytes.into(),
            ..self
        }
    }

    /// Keeps at most `bytes` of freed GPU memory for reuse. By default all is kept until memory runs
    /// out, since giving any back makes the driver wait for the GPU.
    pub fn idle_limit(self, bytes: usize) -> Self {
        Self {
            idle_limit: bytes,
            ..self
        }
    }

    /// Fails allocations that would bring the pinned memory in use past `bytes`. By default there is
    /// no limit.
    pub fn pinned_limit(self, bytes: impl Into<Option<usize>>) -> Self {
        Self {
            pinned_limit: bytes.into(),
            ..self
        }
    }

    pub(crate) fn wait_policy(self, policy: WaitPolicy) -> Self {
        Self { policy, ..self }
    }

    /// Opens the GPU. With no driver, or no such GPU, this is [`ErrorKind::Unsupported`].
    pub fn build(self) -> Result<Device> {
        let ordinal = self.ordinal;
        (self.open()).map_err(|error| error.context(format_args!("cannot open cuda:{ordinal}")))
    }

    fn open(self) -> Result<Device> {
        let (ordinal, spawner) = (self.ordinal, &self.spawner);
        let (context, id) = (Context::retain(ordinal)?, self.id.unwrap_or(ordinal));
        let pool = PinnedPool {
            context: context.clone(),
            lingering: Arc::default(),
        };
        let host = Device::cpu(spawner).id(id).wait_policy(self.policy);
        let pinned = (host.clone().memory_limit(self.pinned_limit))
            .idle_limit(PINNED_IDLE_LIMIT)
            .build_on(Backend::Pinned(pool));
        let gpu = Gpu {
            compute: Lane::lasting(&context, "compute", spawner)?,
            upload: Lane::new(&context, "upload", spawner)?,
            download: Lane::new(&context, "download", spawner)?,
            deferred: Lane::new(&context, "deferred", spawner)?,
            exports: Watcher::start(format!("cuda{ordinal}-exports"), spawner)?,
            allocator: Allocator::new(self.memory_limit, self.idle_limit),
            lingering: Arc::default(),
            pinned,
            context,
        };
        Ok(host.build_on(Backend::Cuda(Box::new(gpu))))
    }
}

impl Device {
    /// Starts building a CUDA device. `spawner` runs the closures of its executions, and the waiters
    /// of its buffers.
    pub fn cuda(spawner: &Spawner) -> CudaDeviceBuilder {
        CudaDeviceBuilder {
            spawner: spawner.clone(),
            ordinal: 0,
            id: None,
            memory_limit: None,
            idle_limit: usize::MAX,
            pinned_limit: None,
            policy: WaitPolicy::default(),
        }
    }

    /// The driver's number for this GPU, or `None` if the device is on the host.
    pub fn cuda_ordinal(&self) -> Option<usize> {
        self.as_gpu().map(|gpu| gpu.context.ordinal())
    }

    /// A GPU's pinned memory, as a CPU device. Its buffers go to and from any GPU without staging.
    pub fn pinned(&self) -> Option<&Device> {
        self.as_gpu().map(|gpu| &gpu.pinned)
    }

    /// Where the host reads and writes this device's data: the device itself, unless it is a GPU.
    pub(crate) fn staging(&self) -> &Device {
        self.pinned().unwrap_or(self)
    }

    #[inline]
    pub(crate) fn is_gpu(&self) -> bool {
        self.as_gpu().is_some()
    }

    #[inline]
    fn as_gpu(&self) -> Option<&Gpu> {
        match &self.0.backend {
            Backend::Cuda(gpu) => Some(gpu),
            _ => None,
        }
    }

    fn gpu(&self) -> &Gpu {
        self.as_gpu().expect("only a GPU has streams")
    }

    fn pinned_pool(&self) -> Option<&PinnedPool> {
        match &self.0.backend {
            Backend::Pinned(pool) => Some(pool),
            _ => None,
        }
    }
}
