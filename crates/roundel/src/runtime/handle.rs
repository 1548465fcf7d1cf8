//! The part of a runtime that tasks can reach.

use std::fmt;
use std::sync::Arc;

use crate::Result;
use crate::buffer::Execution;
use crate::device::Device;
use crate::task::{AsyncCell, Spawner};

/// A runtime's devices and spawner. Cheap to clone, and does not delay the runtime's shutdown.
#[derive(Clone)]
pub struct Handle(Arc<Shared>);

struct Shared {
    spawner: Spawner,
    devices: Vec<Device>,
}

impl Handle {
    /// `spawner` must be new, and `devices` not empty.
    pub(super) fn new(spawner: Spawner, devices: Vec<Device>) -> Self {
        let shared = Arc::new(Shared { spawner, devices });
        shared.spawner.set_owner(Arc::<Shared>::downgrade(&shared));
        Self(shared)
    }

    pub(super) fn current() -> Option<Self> {
        Spawner::current()?.owner()?.downcast().ok().map(Self)
    }

    /// The devices, in the order of their ids. There is at least one.
    pub fn devices(&self) -> &[Device] {
        &self.0.devices
    }

    /// Starts tasks on the runtime's pool or executor.
    pub fn spawner(&self) -> &Spawner {
        &self.0.spawner
    }

    /// Runs `scope` with this as the thread's [current](super::Runtime::current) runtime.
    pub fn enter<T>(&self, scope: impl FnOnce() -> T) -> T {
        self.spawner().enter(scope)
    }

    /// Queues a task, as [`Spawner::spawn`] does.
    #[inline]
    pub fn spawn<T: Send + Sync + 'static>(
        &self,
        task: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> AsyncCell<T> {
        self.spawner().spawn(task)
    }

    /// Starts putting together an execution on the first device, as [`Device::execute`] does.
    pub fn execute(&self, name: impl Into<std::borrow::Cow<'static, str>>) -> Execution<'_> {
        self.devices()[0].execute(name)
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle")
            .field("devices", &self.devices())
            .field("workers", &self.spawner().worker_count())
            .finish()
    }
}
