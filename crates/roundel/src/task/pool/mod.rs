//! The work-stealing pool: its size, its threads, and its shutdown.
//!
//! A task goes onto the deque of the thread that makes it runnable ([`queues`]), and a sleeper is
//! woken only if nobody is searching ([`sleep`]). It is run by whoever claims it first: a worker
//! ([`worker`]), or a thread that is waiting for that very task ([`local`]).

pub(super) mod directory;
mod local;
mod queues;
mod shutdown;
pub(super) mod sleep;
mod stack;
mod worker;

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;

#[cfg(all(target_os = "linux", not(any(roundel_loom, miri))))]
pub(super) use self::local::forget_inherited;
pub(super) use self::local::{help, is_needed, release, submit, while_blocked};
pub(crate) use self::local::{is_worker, without_waking};
use self::queues::Queues;
use self::sleep::{Duty, Sleep};
pub(super) use self::stack::WORKER_STACK;
use super::executor::reject;
use super::spawner::{Backend, Spawner};
use crate::wait::fork::Home;
use crate::wait::{Signal, usable_cores};
use crate::{Error, ErrorKind, Result, WaitPolicy};

/// The most workers, and the most spares, that a pool can have.
const MAX_THREADS: usize = 4096;

const DEFAULT_SPARES: usize = 512;

/// The options of a [`Pool`].
#[derive(Clone, Debug)]
#[must_use]
pub struct PoolBuilder {
    workers: Option<usize>,
    spares: usize,
    name: String,
    policy: WaitPolicy,
}

impl PoolBuilder {
    /// Sets how many tasks the pool runs at once, from 1 to 4,096. The default is the number of
    /// usable cores, given the process's affinity and its cgroup's quota.
    pub fn workers(mut self, workers: usize) -> Self {
        self.workers = Some(workers);
        self
    }

    /// Sets how many more threads may be started to stand in for blocked workers: 512 by default,
    /// and at most 4,096. Reaching the cap gives a warning, and tasks then wait for a free thread.
    pub fn max_spares(mut self, spares: usize) -> Self {
        self.spares = spares;
        self
    }

    /// Names the threads `NAME-0`, `NAME-1` and so on. The default is `roundel`.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// Sets where the pool's warnings go, and how long a shutdown waits before it gives one.
    pub fn wait_policy(mut self, policy: WaitPolicy) -> Self {
        self.policy = policy;
        self
    }

    /// Starts the workers.
    pub fn build(self) -> Result<Pool> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);

        let workers = (self.workers).unwrap_or_else(|| usable_cores().min(MAX_THREADS));
        self.check(workers)?;
        super::block::install_hook();
        crate::wait::record::open();
        let shared = Arc::new(Shared {
            id: NEXT_ID.fetch_add(1, Relaxed),
            workers,
            sleep: Sleep::new(workers, self.spares),
            queues: Queues::new(workers + self.spares),
            quieter: Signal::default(),
            threads: Mutex::default(),
            started: AtomicUsize::new(0),
            reported: AtomicBool::new(false),
            options: self,
            home: Home::here(),
        });
        let spawner = Spawner::over(Backend::Pool(shared.clone()));
        directory::insert(shared.id, spawner.clone());
        // If a thread cannot be started, dropping this stops those that were.
        let pool = Pool { spawner, shared };
        // Each was counted as searching, so each is started or counted out, even after a failure.
        let started: Vec<Result<()>> = (0..workers).map(|_| pool.shared.start_thread()).collect();
        started.into_iter().collect::<Result<()>>().map(|()| pool)
    }

    fn check(&self, workers: usize) -> Result<()> {
        let problem = if !(1..=MAX_THREADS).contains(&workers) {
            format!("a pool has 1 to {MAX_THREADS} workers, not {workers}")
        } else if self.spares > MAX_THREADS {
            format!(
                "a pool has at most {MAX_THREADS} spares, not {}",
                self.spares
            )
        } else if self.name.contains('\0') {
            format!("a pool's name cannot hold a NUL, as {:?} does", self.name)
        } else {
            return Ok(());
        };
        Err(Error::invalid(problem))
    }
}

/// A work-stealing pool of threads.
///
/// A task may block on other tasks without starving the pool: it runs the awaited task itself, or a
/// spare thread takes its place. Dropping the pool waits for the tasks that are queued or running,
/// and for those that they start. Tasks that become runnable later fail with
/// [`Closed`](ErrorKind::Closed).
pub struct Pool {
    spawner: Spawner,
    shared: Arc<Shared>,
}

impl Pool {
    /// The default options.
    pub fn builder() -> PoolBuilder {
        PoolBuilder {
            workers: None,
            spares: DEFAULT_SPARES,
            name: "roundel".to_owned(),
            policy: WaitPolicy::default(),
        }
    }

    /// The handle that starts tasks on this pool.
    pub fn spawner(&self) -> &Spawner {
        &self.spawner
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("name", &self.shared.options.name)
            .field("workers", &self.shared.workers)
            .finish_non_exhaustive()
    }
}

fn closed() -> Error {
    Error::new(ErrorKind::Closed, "the task's pool has shut down")
}

/// What a pool's threads and spawners share.
pub(super) struct Shared {
    pub(super) id: u64,
    workers: usize,
    sleep: Sleep,
    queues: Queues,
    /// Notified when a thread stops working, for a shutdown to look again.
    quieter: Signal,
    threads: Mutex<Vec<JoinHandle<()>>>,
    started: AtomicUsize,
    /// Whether running out of threads has been reported.
    reported: AtomicBool,
    options: PoolBuilder,
    home: Home,
}

impl Shared {
    pub(super) fn worker_count(&self) -> usize {
        self.workers
    }

    pub(super) fn blocked(&self) -> usize {
        self.sleep.census().1
    }

    /// Whether any of its threads is awake.
    pub(super) fn is_busy(&self) -> bool {
        self.sleep.census().0 != 0
    }

    pub(super) fn wait_policy(&self) -> &WaitPolicy {
        &self.options.policy
    }

    /// Makes sure that a task just queued will be found.
    #[inline]
    fn demand(self: &Arc<Self>) {
        self.perform(self.sleep.demand());
    }

    #[inline]
    fn perform(self: &Arc<Self>, duty: Duty) {
        match duty {
            Duty::None => {}
            Duty::StartThread => self
                .start_thread()
                .unwrap_or_else(|error| self.report(error)),
            Duty::ReportFull => self.report(format_args!(
                "it has reached its cap of {} spare threads",
                self.options.spares
            )),
            Duty::Reject => self.reject_queued(),
        }
    }

    fn threads(&self) -> MutexGuard<'_, Vec<JoinHandle<()>>> {
        self.threads.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Starts a thread that is already counted as searching.
    #[cold]
    fn start_thread(self: &Arc<Self>) -> Result<()> {
        let spawner = directory::find(self.id).expect("a pool cannot close with a thread counted");
        let pool = self.clone();
        let number = self.started.fetch_add(1, Relaxed);
        // Held across the start, so that a shutdown cannot miss a thread that has already run.
        let mut threads = self.threads();
        let started = std::thread::Builder::new()
            .name(format!("{}-{number}", self.options.name))
            .stack_size(WORKER_STACK)
            .spawn(move || worker::main(&spawner, &pool));
        threads.retain(|thread| !thread.is_finished());
        started.map(|thread| threads.push(thread)).map_err(|error| {
            self.sleep.never_started();
            self.quieter.notify();
            Error::from(error).context("cannot start a worker thread")
        })
    }

    #[cold]
    fn report(&self, why: impl fmt::Display) {
        if !self.reported.swap(true, Relaxed) {
            let name = &self.options.name;
            let message = format!("tasks of the pool {name:?} are waiting for blocked ones: {why}");
            self.warn(message);
        }
    }

    pub(super) fn warn(&self, message: String) {
        self.options.policy.warn(message, Vec::new());
    }

    #[cold]
    fn reject_queued(&self) {
        while let Some(task) = self.queues.take_any() {
            reject(task, closed());
        }
    }
}
