//! The memory behind a buffer, and the events that guard it.
//!
//! Tracking is ownership. The handle, the writer, every usage and every external reference hold the
//! same `Arc<Storage>`, through which memory can only be read. A writer owns the memory outright
//! until it finishes. When the last holder lets go, the memory is freed, or passes to the [`Heir`]
//! that a donation or a release has named. So nothing can write while something reads, and a finished
//! usage leaves no record behind.
//!
//! On a GPU all of this happens as work is *enqueued*. The memory carries the fences of its writer and
//! its readers, and so the next user's stream waits where a CPU device would. The host's events, which
//! resolve when the GPU gets there, are made from those fences on demand.

use std::mem;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak};

use smallvec::SmallVec;

use super::holder::Holder;
use crate::device::cuda::DeviceMemory;
use crate::device::{Device, Memory, Turn};
use crate::error::{Error, ErrorKind, Result};
use crate::task::{Loan, Resolver, Token};
use crate::tensor::Shape;
use crate::wait::registry::add_member;
use crate::wait::sync::Mutex;

/// One item for each leaf of a shape, depth first.
pub(super) type PerLeaf<T> = SmallVec<[T; 1]>;

/// How many slots the writer of `shape` defines. With no leaf it still has one, which holds no
/// memory, so that its end and its error are not lost.
pub(super) fn slots_written(shape: &Shape) -> usize {
    shape.leaves().len().max(1)
}

pub(super) struct Storage {
    pub(super) shape: Shape,
    /// One for each leaf, and then one for each writer that has no leaf.
    pub(super) slots: PerLeaf<Slot>,
    /// Resolves when every leaf is defined, or on a GPU when its writing has been enqueued.
    pub(super) defined: Token,
    gpu: Option<Box<OnGpu>>,
    /// Counts external references. It grows only under the handle's lock or that of `ending`, and
    /// guards no memory.
    pub(super) pins: AtomicUsize,
    /// The turn that the writer needs, if that is an execution.
    pub(super) writers_turn: OnceLock<Turn>,
    /// Set before the writer gives up that turn, so the device's next job sees it.
    pub(super) writer_had_turn: AtomicBool,
    ending: Mutex<Ending>,
}

struct OnGpu {
    device: Device,
    written: OnceLock<Token>,
}

impl OnGpu {
    #[inline]
    fn of(device: &Device) -> Option<Box<Self>> {
        device.is_gpu().then(|| Self::new(device))
    }

    #[inline(never)]
    fn new(device: &Device) -> Box<Self> {
        let (device, written) = (device.clone(), OnceLock::new());
        Box::new(Self { device, written })
    }
}

/// The memory of one leaf.
pub(super) enum Slot {
    /// Defined from the start.
    Filled(Memory),
    /// The writer sets `written`, and then resolves `defined`.
    Promised {
        written: OnceLock<(Memory, Result<()>)>,
        defined: Token,
    },
}

#[derive(Default)]
struct Ending {
    heir: Option<Box<(Heir, Device)>>,
    first_usage_error: Option<Error>,
    /// Of the usages that the program has taken.
    holders: Vec<Weak<Holder>>,
}

/// Who gets the memory when nothing uses it any more.
pub(super) enum Heir {
    /// A reader's failure leaves the data as it was, so a donation does not hear of it.
    Donation(Loan<PerLeaf<Memory>>),
    Release(Loan<Memory>),
}

impl Storage {
    #[inline(always)]
    fn new(
        gpu: Option<Box<OnGpu>>,
        shape: Shape,
        slots: PerLeaf<Slot>,
        defined: Token,
    ) -> Arc<Self> {
        debug_assert!(slots.len() >= shape.leaves().len());
        Arc::new(Self {
            shape,
            slots,
            defined,
            gpu,
            pins: AtomicUsize::new(0),
            writers_turn: OnceLock::new(),
            writer_had_turn: AtomicBool::new(false),
            ending: Mutex::default(),
        })
    }

    /// Storage that is defined already, with one memory for each leaf.
    #[inline]
    pub(super) fn filled(
        device: &Device,
        shape: Shape,
        memory: impl IntoIterator<Item = Memory>,
    ) -> Arc<Self> {
        let gpu = OnGpu::of(device);
        let mut slots = memory.into_iter().map(Slot::Filled);
        // An array's slot is built in place, which spares a feed's small items a copy of it.
        match shape.as_array().and_then(|_| slots.next()) {
            Some(only) => Self::new(gpu, shape, PerLeaf::from_buf([only]), Token::ready()),
            None => Self::new(gpu, shape, slots.collect(), Token::ready()),
        }
    }

    /// Storage whose `slots` are yet to be written, and the resolver of each one's definition.
    pub(super) fn promised(
        device: &Device,
        shape: Shape,
        slots: usize,
    ) -> (Arc<Self>, PerLeaf<Resolver<()>>) {
        let (resolvers, tokens): (PerLeaf<_>, PerLeaf<_>) =
            (0..slots).map(|_| Token::pending()).unzip();
        let defined = match &tokens[..] {
            [only] => only.clone(),
            tokens => Token::all(tokens),
        };
        let slots = tokens.into_iter().map(|defined| Slot::Promised {
            written: OnceLock::new(),
            defined,
        });
        (
            Self::new(OnGpu::of(device), shape, slots.collect(), defined),
            resolvers,
        )
    }

    /// The GPU that has the memory.
    #[inline]
    pub(super) fn gpu(&self) -> Option<&Device> {
        self.gpu.as_ref().map(|gpu| &gpu.device)
    }

    /// The GPU's memory for each of `slots`, which are defined.
    pub(super) fn on_gpu(&self, slots: Range<usize>) -> impl Iterator<Item = &DeviceMemory> {
        (self.slots[slots].iter()).filter_map(|slot| slot.memory().ok()?.on_gpu())
    }

    /// Resolves when every leaf has been written.
    #[inline]
    pub(super) fn ready(self: &Arc<Self>) -> &Token {
        match &self.gpu {
            None => &self.defined,
            Some(gpu) => {
                (gpu.written).get_or_init(|| self.written(&self.defined, 0..self.slots.len()))
            }
        }
    }

    /// How the writing has ended, if it has.
    pub(super) fn outcome(&self) -> Option<Result<()>> {
        if let Err(error) = self.defined.try_get()? {
            return Some(Err(error));
        }
        self.on_gpu(0..self.slots.len())
            .map(|memory| Some(memory.outcome()?.map_err(|error| error.hand_out())))
            .collect()
    }

    /// Resolves when leaf `index` has been written.
    pub(super) fn leaf_ready(self: &Arc<Self>, index: usize) -> Token {
        let defined = self.slots[index].defined();
        match self.gpu {
            None => defined,
            Some(_) => self.written(&defined, index..index + 1),
        }
    }

    /// The second stage of the definition of `slots`, whose first is `enqueued`.
    fn written(self: &Arc<Self>, enqueued: &Token, slots: Range<usize>) -> Token {
        let fences = |storage: &Self| {
            let each: PerLeaf<_> = storage.on_gpu(slots).map(DeviceMemory::written).collect();
            Token::all(&each)
        };
        if let Some(outcome) = enqueued.try_get() {
            return outcome.map_or_else(Token::failed, |()| fences(self));
        }
        let (storage, (resolver, written)) = (self.clone(), Token::pending());
        enqueued.on_ready(move |outcome| {
            let fences = outcome.map_or_else(Token::failed, |()| fences(&storage));
            drop(storage);
            fences.on_ready(|outcome| resolver.complete(outcome));
        });
        written
    }

    /// Blocks until every leaf has been written.
    pub(super) fn wait(self: &Arc<Self>) -> Result<()> {
        self.check_can_be_defined()?;
        self.ready().wait()
    }

    /// Blocks until leaf `index` is defined, and gives its stored bytes.
    #[inline]
    pub(super) fn wait_for_leaf(&self, index: usize) -> Result<&[u8]> {
        self.check_can_be_defined()?;
        self.slots[index].wait()
    }

    /// Refuses a wait that could never end, because the waiter holds the turn that the writer needs.
    #[inline]
    pub(super) fn check_can_be_defined(&self) -> Result<()> {
        if self.defined.is_resolved()
            || self.writer_had_turn.load(Relaxed)
            || !self
                .writers_turn
                .get()
                .is_some_and(|turn| turn.is_held_here())
        {
            return Ok(());
        }
        let message = format!(
            "an execution cannot wait for {}, which an unfinished execution on the same device writes",
            self.shape
        );
        Err(Error::new(ErrorKind::InvalidState, message))
    }

    pub(super) fn record_usage_error(&self, error: Error) {
        let mut ending = self.ending.lock();
        if ending.first_usage_error.is_none() {
            ending.first_usage_error = Some(error);
        }
    }

    pub(super) fn note_holder(&self, holder: &Arc<Holder>) {
        add_member(&mut self.ending.lock().holders, Arc::downgrade(holder));
    }

    /// Lets go, leaving the memory to `heir`, on the account of `device`.
    pub(super) fn bequeath(self: Arc<Self>, heir: Heir, device: &Device) {
        let what = match heir {
            Heir::Donation(_) => "donation",
            Heir::Release(_) => "release",
        };
        let mut ending = self.ending.lock();
        ending.heir = Some(Box::new((heir, device.clone())));
        let holders = mem::take(&mut ending.holders);
        drop(ending);
        for holder in holders.iter().filter_map(Weak::upgrade) {
            let heir = format!("the {what} of {} on {device}", self.shape);
            holder.holds_up(heir, device.wait_policy());
        }
        self.disinherit_if_pinned();
    }

    /// Counts an external reference that comes without the handle, which may have named an heir.
    pub(super) fn pin_late(&self) {
        let ending = self.ending.lock();
        self.pins.fetch_add(1, Relaxed);
        drop(ending);
        self.disinherit_if_pinned();
    }

    /// An heir would wait for an external reference, which may never end.
    fn disinherit_if_pinned(&self) {
        if self.pins.load(Relaxed) == 0 {
            return;
        }
        let bequest = self.ending.lock().heir.take();
        let shape = &self.shape;
        let message = format!("the buffer {shape} was pinned by a reference that outlived its use");
        let outcome = Err(Error::new(ErrorKind::InvalidState, message));
        match bequest.map(|bequest| bequest.0) {
            Some(Heir::Donation(loan)) => loan.finish(outcome),
            Some(Heir::Release(loan)) => loan.finish(outcome),
            None => {}
        }
    }

    /// The memory of each leaf, if all have been written without error and nothing else holds them.
    pub(super) fn into_leaves(mut self: Arc<Self>) -> Result<PerLeaf<Memory>, Arc<Self>> {
        let is_defined = self.defined.has_succeeded();
        let Some(storage) = Arc::get_mut(&mut self).filter(|_| is_defined) else {
            return Err(self);
        };
        let slots = mem::take(&mut storage.slots).into_iter();
        Ok(slots.map(|slot| slot.into_parts().0).collect())
    }

    #[inline(never)]
    fn hand_over(&mut self, heir: Heir, device: &Device) {
        let mut outcome = Ok(());
        let mut memories = PerLeaf::new();
        for slot in mem::take(&mut self.slots) {
            let (mut memory, written) = slot.into_parts();
            memory.move_charge_to(device);
            memories.push(memory);
            outcome = outcome.and(written);
        }
        match heir {
            Heir::Donation(mut loan) => {
                *loan = memories;
                loan.finish(outcome);
            }
            Heir::Release(mut loan) => {
                *loan = memories.pop().unwrap_or_default();
                let usage_error = self.ending.get_mut().first_usage_error.take();
                release(loan, outcome.and(usage_error.map_or(Ok(()), Err)));
            }
        }
    }
}

/// Hands memory to the caller, once no stream uses it.
fn release(loan: Loan<Memory>, outcome: Result<()>) {
    let Some(memory) = loan.on_gpu() else {
        return loan.finish(outcome);
    };
    let written = memory.written();
    memory.unread().watch(move |_| {
        written.on_ready(|written| loan.finish(written.and(outcome)));
    });
}

impl Drop for Storage {
    #[inline]
    fn drop(&mut self) {
        if let Some(bequest) = self.ending.get_mut().heir.take() {
            let (heir, device) = *bequest;
            self.hand_over(heir, &device);
        }
    }
}

impl Slot {
    pub(super) fn defined(&self) -> Token {
        match self {
            Self::Filled(_) => Token::ready(),
            Self::Promised { defined, .. } => defined.clone(),
        }
    }

    /// Blocks until the leaf is defined, and gives its stored bytes or its writer's error.
    #[inline]
    pub(super) fn wait(&self) -> Result<&[u8]> {
        self.memory()?.readable()
    }

    /// As [`Self::wait`], for memory anywhere.
    #[inline]
    pub(super) fn memory(&self) -> Result<&Memory> {
        match self {
            Self::Filled(memory) => Ok(memory),
            Self::Promised { written, defined } => {
                defined.wait()?;
                let (memory, _) = written
                    .get()
                    .expect("a leaf is written before it is defined");
                Ok(memory)
            }
        }
    }

    /// The writer's last step before it resolves the definition.
    pub(super) fn write(&self, memory: Memory, outcome: Result<()>) {
        if let Self::Promised { written, .. } = self {
            written.get_or_init(|| (memory, outcome));
        }
    }

    fn into_parts(self) -> (Memory, Result<()>) {
        match self {
            Self::Filled(memory) => (memory, Ok(())),
            Self::Promised { written, .. } => written
                .into_inner()
                .expect("a writer writes before it lets go"),
        }
    }
}
