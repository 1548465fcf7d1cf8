//! The layers tied together: a pool, devices with their feeds, and one program run on all of them.
//!
//! ```
//! use roundel::{Reduce, Runtime, Shape};
//!
//! let runtime = Runtime::builder().cpu_devices(2).build()?;
//! let batch = Shape::of::<f32>([2])?;
//! for (infeed, data) in runtime.infeeds().iter().zip([[1f32, 2.0], [3.0, 4.0]]) {
//!     infeed.push_slice(&batch, &data)?;
//!     infeed.close();
//! }
//!
//! let totals = runtime.spmd(|replica| {
//!     let mut total = replica.device().copy_from(&[0f32])?;
//!     while let Some(batch) = replica.infeed().pop()? {
//!         let add = |total: &mut f32, batch: &[f32]| *total += batch.iter().sum::<f32>();
//!         total = replica.execute("add").donate(total).read(&batch).run(add)?;
//!     }
//!     replica.all_reduce(total, Reduce::Sum)?.to_vec::<f32>()
//! })?;
//! assert_eq!(totals, [[10.0], [10.0]]);
//! # Ok::<(), roundel::Error>(())
//! ```

mod builder;
mod feeds;
mod handle;
mod job;
pub(crate) mod platform;
mod replica;
mod spmd;
mod status;

use std::fmt;
use std::ops::{Deref, Range};

pub use builder::RuntimeBuilder;
use feeds::Feeds;
pub use handle::Handle;
use job::Job;
pub use replica::Replica;
pub use status::RuntimeStatus;

use crate::feed::Feed;
use crate::task::Pool;
use crate::{Error, ErrorKind, Result, WaitPolicy};

/// A pool, some devices, and an infeed and an outfeed for each. The [module](self) has an example.
///
/// Dropping it closes the feeds and waits for the tasks that are queued or running. Buffers outlive
/// it, and work already issued on them still completes.
pub struct Runtime {
    handle: Handle,
    feeds: Feeds,
    policy: WaitPolicy,
    job: Option<Job>,
    /// `None` when the embedder supplies the executor. It is shut down before `handle` is dropped, so
    /// that the last tasks still find their runtime.
    pool: Option<Pool>,
}

impl Runtime {
    /// The default options: one device, and a worker for each usable core.
    pub fn builder() -> RuntimeBuilder {
        RuntimeBuilder::default()
    }

    /// This thread's current runtime: that of the running task or replica, or of [`Handle::enter`].
    pub fn current() -> Option<Handle> {
        Handle::current()
    }

    /// A handle that can be cloned and kept.
    pub fn handle(&self) -> &Handle {
        &self.handle
    }

    /// How many replicas [`spmd`](Self::spmd) runs, over all processes of the
    /// [job](RuntimeBuilder::join_job).
    pub fn replica_count(&self) -> usize {
        self.job.as_ref().map_or(self.devices().len(), Job::size)
    }

    /// The ranks of this process's replicas, in the order of its devices and feeds.
    pub fn local_ranks(&self) -> Range<usize> {
        (self.job.as_ref()).map_or(0..self.devices().len(), Job::local_ranks)
    }

    /// The infeed of each device.
    pub fn infeeds(&self) -> &[Feed] {
        &self.feeds.infeeds
    }

    /// The outfeed of each device.
    pub fn outfeeds(&self) -> &[Feed] {
        &self.feeds.outfeeds
    }

    /// Closes the feeds and puts new, empty ones in their place, for another [`spmd`](Self::spmd).
    /// A clone of an old feed can still drain it.
    pub fn reopen_feeds(&mut self) -> Result<()> {
        let fresh = self.feeds.renewed(self.devices())?;
        self.feeds
            .close(&closed("the runtime's feeds were reopened"));
        self.feeds = fresh;
        Ok(())
    }
}

fn closed(why: impl Into<String>) -> Error {
    Error::new(ErrorKind::Closed, why)
}

impl Deref for Runtime {
    type Target = Handle;

    fn deref(&self) -> &Handle {
        &self.handle
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        self.feeds.close(&closed("the runtime has shut down"));
        drop(self.pool.take());
    }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Runtime").field(&self.handle).finish()
    }
}
