//! The handle through which tasks are started, and the thread's current one.

use std::any::Any;
use std::fmt;
use std::sync::{Arc, OnceLock, Weak};

use super::cell::{AsyncCell, Payload};
use super::executor::{Executor, Job};
use super::node::Node;
use super::slot::{self, Schedule};
use super::token::Token;
use super::{current, pool};
use crate::error::catch;
use crate::wait::sync::atomic::AtomicUsize;
use crate::wait::sync::atomic::Ordering::{AcqRel, Relaxed};
use crate::{Error, ErrorKind, Result};

pub(super) enum Backend {
    Pool(Arc<pool::Shared>),
    Custom(Box<dyn Executor>),
}

struct Scheduler {
    backend: Backend,
    /// The runtime that this belongs to, which is in a layer above.
    owner: OnceLock<Weak<dyn Any + Send + Sync>>,
}

/// Starts tasks on a [`Pool`](super::Pool), or on an [`Executor`] of your own. Cheap to clone.
#[derive(Clone)]
pub struct Spawner(Arc<Scheduler>);

impl Spawner {
    pub(super) fn over(backend: Backend) -> Self {
        let owner = OnceLock::new();
        Self(Arc::new(Scheduler { backend, owner }))
    }

    /// A spawner whose tasks all run on `executor`.
    pub fn new(executor: impl Executor) -> Self {
        Self::over(Backend::Custom(Box::new(executor)))
    }

    /// This thread's current spawner: that of the running task, or of [`Self::enter`].
    pub fn current() -> Option<Self> {
        current::with(|current| current.cloned())
    }

    /// Lets `look` see the current spawner, which saves cloning it.
    #[inline]
    pub(crate) fn with_current<T>(look: impl FnOnce(Option<&Self>) -> T) -> T {
        current::with(look)
    }

    /// Runs `scope` with this as the thread's current spawner.
    #[inline]
    pub fn enter<T>(&self, scope: impl FnOnce() -> T) -> T {
        current::set(Some(self), scope)
    }

    /// How many tasks run at once: the pool's configured size, or what the executor says. At least 1.
    pub fn worker_count(&self) -> usize {
        match &self.0.backend {
            Backend::Pool(pool) => pool.worker_count(),
            Backend::Custom(executor) => executor.worker_count().max(1),
        }
    }

    /// Queues `task`, and returns the cell of its result. Its panic becomes the cell's error.
    ///
    /// The task runs even if the cell is dropped. If the pool has shut down, the cell fails with
    /// [`Closed`](ErrorKind::Closed).
    #[inline]
    pub fn spawn<T: Send + Sync + 'static>(
        &self,
        task: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> AsyncCell<T> {
        self.start(&[], false, task)
    }

    /// Queues `task` once all of `inputs` have resolved, holding no thread meanwhile.
    /// If any failed, the task is skipped and its cell gets the first error.
    #[inline]
    pub fn spawn_after<'a, T: Send + Sync + 'static>(
        &self,
        inputs: impl IntoIterator<Item = &'a Token>,
        task: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> AsyncCell<T> {
        self.start(&Token::unfinished(inputs), false, task)
    }

    /// As [`Self::spawn_after`], but the task runs whatever the inputs' outcome. If the pool has
    /// shut down it runs on the thread that releases it, so that work once started completes.
    pub(crate) fn spawn_after_any_outcome<'a, T: Send + Sync + 'static>(
        &self,
        inputs: impl IntoIterator<Item = &'a Token>,
        task: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> AsyncCell<T> {
        self.start(&Token::unfinished(inputs), true, task)
    }

    #[inline(always)]
    pub(super) fn start<T: Send + Sync + 'static>(
        &self,
        inputs: &[&Node],
        always_runs: bool,
        task: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> AsyncCell<T> {
        let gate = || Gate {
            remaining: AtomicUsize::new(inputs.len()),
            several: inputs.len() > 1,
            always_runs,
            custom: matches!(self.0.backend, Backend::Custom(_)).then(|| self.clone()),
        };
        // A skipped task is dropped inside `catch`, as its captures' destructors may panic.
        let compute = |go: Result<()>| {
            let result = catch("a task", || go.and_then(|()| task()).map(Payload::Own));
            result.map_err(Error::of_task)
        };
        let (node, reader) = slot::computed(gate, compute);
        self.schedule(node, inputs);
        AsyncCell(reader)
    }

    /// Has the task `node`, which no other thread has seen, run after `inputs`.
    fn schedule(&self, node: Node, inputs: &[&Node]) {
        if let Some(pool) = self.pool() {
            node.pool.store(pool.id, Relaxed);
        }
        let Some((last, others)) = inputs.split_last() else {
            node.state.enqueue_unshared();
            return self.submit(node);
        };
        others.iter().for_each(|input| input.feed(node.clone()));
        last.feed(node);
    }

    /// Hands on a task that is marked as queued. Each task comes here at most once.
    #[inline(always)]
    pub(super) fn submit(&self, node: Node) {
        match &self.0.backend {
            Backend::Pool(pool) => pool::submit(self, pool, node),
            Backend::Custom(executor) => Job::hand_to(&**executor, self, node),
        }
    }

    #[inline]
    pub(super) fn pool(&self) -> Option<&pool::Shared> {
        match &self.0.backend {
            Backend::Pool(pool) => Some(pool),
            Backend::Custom(_) => None,
        }
    }

    /// Names the runtime that this belongs to.
    pub(crate) fn set_owner(&self, owner: Weak<dyn Any + Send + Sync>) {
        self.0.owner.get_or_init(|| owner);
    }

    pub(crate) fn owner(&self) -> Option<Arc<dyn Any + Send + Sync>> {
        self.0.owner.get()?.upgrade()
    }
}

impl fmt::Debug for Spawner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Spawner")
            .field("workers", &self.worker_count()))
        .finish_non_exhaustive()
    }
}

/// Spawns `task` on the [current](Spawner::current) spawner. With none, the cell fails with
/// [`InvalidState`](ErrorKind::InvalidState): there is no global pool.
#[inline]
pub fn spawn<T: Send + Sync + 'static>(
    task: impl FnOnce() -> Result<T> + Send + 'static,
) -> AsyncCell<T> {
    current::with(|current| match current {
        Some(spawner) => spawner.spawn(task),
        None => AsyncCell::failed(
            Error::new(
                ErrorKind::InvalidState,
                "this thread has no current runtime: spawn from a task, or inside `enter`",
            )
            .of_work("a task"),
        ),
    })
}

/// Holds a task back until its inputs have resolved.
struct Gate {
    remaining: AtomicUsize,
    /// With a single input there is nothing to count.
    several: bool,
    always_runs: bool,
    /// A pool is found by the number in the node; any other executor has to be kept here.
    custom: Option<Spawner>,
}

impl Schedule for Gate {
    fn input_resolved(&self, this: &Node, error: Option<&Error>) -> bool {
        if let Some(error) = error.filter(|_| !self.always_runs) {
            this.record(error.clone().of_work("a task"));
        }
        if self.several && self.remaining.fetch_sub(1, AcqRel) > 1 {
            return false;
        }
        this.state.enqueue();
        let handed_on = self.custom.as_ref().map(|it| it.submit(this.clone()));
        handed_on.is_none()
    }

    fn always_runs(&self) -> bool {
        self.always_runs
    }
}
