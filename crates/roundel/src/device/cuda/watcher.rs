//! The threads that learn when a stream's work has ended. There are no driver callbacks.
//!
//! Everything that waits for the GPU depends on a watcher, so a watcher runs none of the user's
//! code: it leaves the resolving of cells to the pool.

use std::borrow::Cow;
use std::cell::Cell;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};

use smallvec::SmallVec;

use super::fence::Fence;
use crate::device::Device;
use crate::error::Result;
use crate::task::{Resolver, Spawner};
use crate::trace::Span;
use crate::wait::stall::while_a_gpu_works;

thread_local! {
    static IS_WATCHER: Cell<bool> = const { Cell::new(false) };
}

/// Work that a stream has been given.
pub(super) struct Flight {
    /// What messages call it.
    pub(super) name: Cow<'static, str>,
    pub(super) device: Device,
    pub(super) fence: Fence,
    /// Whether all of it could be enqueued.
    pub(super) enqueued: Result<()>,
    /// The writers of what it reads. If one fails, so does this.
    pub(super) upstream: SmallVec<[Fence; 2]>,
    /// The memory that it uses.
    pub(super) kept: SmallVec<[Arc<dyn Send + Sync>; 4]>,
    /// From its enqueueing until the host has seen it end.
    pub(super) _span: Span,
}

impl Flight {
    /// Blocks until the GPU has finished with the work, or can run nothing any more.
    fn wait(&self) -> Result<()> {
        let context = &self.device.gpu().context;
        let reached = match self.fence.event() {
            Some((event, _)) => event.synchronize(),
            None => context.synchronize(),
        };
        if reached.is_err() {
            // A fault stops the whole context, but a wait that failed for another reason has not.
            let _ = context.synchronize();
        }
        self.enqueued.clone()?;
        self.upstream.iter().try_for_each(Fence::wait)?;
        let Self { name, device, .. } = self;
        reached.map_err(|error| error.context(format_args!("{device} failed in or before {name}")))
    }
}

/// Waits for flights in the order in which it is given them.
pub(super) struct Watcher(Option<(Sender<Flight>, JoinHandle<()>)>);

impl Watcher {
    pub(super) fn start(name: String, spawner: &Spawner) -> Result<Self> {
        let (sender, flights) = mpsc::channel::<Flight>();
        let spawner = spawner.clone();
        let thread = thread::Builder::new().name(name).spawn(move || {
            IS_WATCHER.set(true);
            for flight in flights {
                let outcome = while_a_gpu_works(|| flight.wait());
                let (outcome, fence) = (
                    outcome.map_err(|error| error.of_work("work on a GPU")),
                    flight.fence.clone(),
                );
                // Whoever sees the fence pass finds the memory free.
                drop(flight);
                if let Some(resolver) = fence.pass(outcome.clone()) {
                    resolve_elsewhere(&spawner, resolver, outcome);
                }
            }
        })?;
        Ok(Self(Some((sender, thread))))
    }

    pub(super) fn watch(&self, flight: Flight) {
        let (sender, _) = self.0.as_ref().expect("it is taken only by the drop");
        sender.send(flight).expect("a watcher outlives its sender");
    }
}

fn resolve_elsewhere(spawner: &Spawner, resolver: Resolver<()>, outcome: Result<()>) {
    spawner.spawn_after_any_outcome([], || {
        let resolve = || resolver.complete(outcome);
        // A pool that has shut down, and some executors, run a task on the spot.
        match IS_WATCHER.get() {
            true => drop(thread::Builder::new().spawn(resolve)?),
            false => resolve(),
        }
        Ok(())
    });
}

impl Drop for Watcher {
    /// A flight keeps its device alive, so there is none left to wait for.
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.0.take() {
            drop(sender);
            if !IS_WATCHER.get() {
                let _ = thread.join();
            }
        }
    }
}
