//! Running tasks on the embedder's threads in place of our pool.

use std::fmt;

use super::node::Node;
use super::spawner::Spawner;
use super::trampoline;
use super::waiters::Waiter;
use crate::error::contain;
use crate::{Error, ErrorKind};

/// Somewhere to run tasks, in place of Roundel's pool.
///
/// A blocked waiter never runs such tasks itself, and no spare worker replaces one that blocks, so
/// tasks that wait for each other need enough threads.
///
/// ```
/// use roundel::task::{Executor, Job, Spawner};
///
/// struct ThreadEach;
///
/// impl Executor for ThreadEach {
///     fn execute(&self, job: Job) {
///         std::thread::spawn(|| job.run());
///     }
/// }
///
/// assert_eq!(Spawner::new(ThreadEach).spawn(|| Ok(7)).wait()?, &7);
/// # Ok::<(), roundel::Error>(())
/// ```
pub trait Executor: Send + Sync + 'static {
    /// Has `job` run soon, on any thread.
    fn execute(&self, job: Job);

    /// How many jobs can run at once. Callers divide their work by it.
    fn worker_count(&self) -> usize {
        1
    }
}

/// A task for an [`Executor`] to run. Dropping it unrun fails its cell with
/// [`Abandoned`](ErrorKind::Abandoned).
pub struct Job {
    node: Node,
    spawner: Spawner,
}

impl Job {
    pub(super) fn hand_to(executor: &dyn Executor, spawner: &Spawner, node: Node) {
        let spawner = spawner.clone();
        contain(|| executor.execute(Self { node, spawner }));
    }

    /// Runs the task, with its spawner as the thread's current one. Never panics.
    pub fn run(self) {
        if let Some(claim) = self.node.claim() {
            self.spawner.enter(|| claim.run());
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if self.node.state.load().is_queued() {
            let why = "abandoned: the executor dropped the task without running it";
            reject(self.node.clone(), Error::new(ErrorKind::Abandoned, why));
        }
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Job")
    }
}

/// Ends a queued task that nobody will run. It goes through the trampoline, because a task that
/// runs regardless may start another.
#[cold]
pub(super) fn reject(node: Node, why: Error) {
    let reject = move |_: Option<&Error>| {
        if let Some(claim) = node.claim() {
            claim.reject(why);
        }
    };
    trampoline::run(None, Waiter::Call(Box::new(reject)), Vec::new());
}
