//! The handle to a buffer, and the states that it passes through.

use std::fmt;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::storage::{Heir, Storage};
use crate::device::{Device, Memory, MemorySpace};
use crate::error::{Error, ErrorKind, Result, Returned};
use crate::task::{Pending, Token};
use crate::tensor::{ArrayShape, Shape};
use crate::wait::sync::Mutex;

/// An array, or a tuple of arrays, on a device. Its data may be yet to come.
///
/// Dropping the handle [deletes](Self::delete) the buffer. The [module](super) has an example.
pub struct Buffer {
    shape: Shape,
    device: Device,
    state: Mutex<State>,
}

pub(super) enum State {
    Live(Arc<Storage>),
    /// A donation has been opened, and the handle has yet to see how it ended.
    Offered(Arc<Mutex<Escrow>>),
    /// Completes "the buffer has been".
    Gone(&'static str),
}

pub(super) const DELETED: State = State::Gone("deleted");
pub(super) const DONATED: State = State::Gone("donated");
const RELEASED: State = State::Gone("released");

/// What a handle and an open donation share, since either may outlive the other.
#[derive(Default)]
pub(super) struct Escrow {
    /// The handle's next state, once the donation has ended.
    pub(super) outcome: Option<State>,
    /// The buffer was deleted meanwhile, so a donation that is called off does not restore it.
    pub(super) deleted: bool,
}

impl State {
    /// Takes on the outcome of a donation that has ended.
    #[inline]
    fn settle(&mut self) -> &mut Self {
        if let Self::Offered(escrow) = self {
            let outcome = escrow.lock().outcome.take();
            if let Some(outcome) = outcome {
                *self = outcome;
            }
        }
        self
    }
}

impl Buffer {
    #[inline]
    pub(super) fn new(device: &Device, storage: Arc<Storage>) -> Self {
        Self {
            shape: storage.shape.clone(),
            device: device.clone(),
            state: Mutex::new(State::Live(storage)),
        }
    }

    /// A defined buffer over one memory for each leaf, depth first. It costs one allocation.
    #[inline]
    pub(crate) fn defined(
        device: &Device,
        shape: Shape,
        memory: impl IntoIterator<Item = Memory>,
    ) -> Self {
        Self::new(device, Storage::filled(device, shape, memory))
    }

    /// The shape as declared, with dynamic dimensions at their bounds. It outlasts deletion.
    #[inline]
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// The device that holds the buffer.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The bytes that the buffer takes on its device.
    pub fn stored_bytes(&self) -> usize {
        self.shape.stored_bytes()
    }

    /// Where the buffer's memory lives, which also tells whether the host can address it.
    pub fn memory_space(&self) -> MemorySpace {
        self.device.memory_space()
    }

    /// The event that resolves when every leaf has been written, or with the first writer's error.
    pub fn ready(&self) -> Result<Token> {
        Ok(self.own_usage()?.token().clone())
    }

    /// Invalidates the handle, without waiting. Deleting twice is fine.
    ///
    /// Work already issued completes. The memory is freed after the writer, the usages and the
    /// external references have ended. During an open donation, this takes effect when it ends.
    pub fn delete(&self) {
        let mut state = self.state.lock();
        if let State::Offered(escrow) = &*state {
            escrow.lock().deleted = true;
        }
        if let State::Live(_) = state.settle() {
            let storage = mem::replace(&mut *state, DELETED);
            drop(state);
            drop(storage);
        }
    }

    /// Whether the buffer has been deleted, donated or released.
    pub fn is_deleted(&self) -> bool {
        matches!(self.state.lock().settle(), State::Gone(_))
    }

    /// Invalidates the handle and takes the memory, once the writer and all usages have ended.
    ///
    /// Fails with the writer's error, or else the first that a usage reported.
    /// Otherwise it is as [`start_release`](Self::start_release).
    pub fn release(&self) -> Result<Option<Memory>> {
        let waited = self.start_release()?.map(Pending::wait).transpose();
        waited.map_err(|Returned { error, .. }| error)
    }

    /// Invalidates the handle and takes the memory without waiting. It may be dropped at any time.
    ///
    /// Gives `None` if the buffer is gone already. A tuple, an open donation or a live external
    /// reference is an error, and the handle stays valid.
    pub fn start_release(&self) -> Result<Option<Pending<Memory>>> {
        let taken = self.as_array().and_then(|_| self.take_storage(RELEASED));
        let storage = match taken {
            Ok(storage) => storage,
            Err(_) if self.is_deleted() => return Ok(None),
            Err(error) => return Err(error),
        };
        let (loan, memory) = Pending::new(Memory::default());
        storage.bequeath(Heir::Release(loan), &self.device);
        Ok(Some(memory))
    }

    /// Takes a defined buffer apart into a buffer for each leaf, in the same memory. A feed's item
    /// stays on the feed's account.
    ///
    /// It is refused, and the buffer handed back, while it has a writer or any other hold.
    pub fn into_leaves(mut self) -> Result<Vec<Buffer>, Returned<Buffer>> {
        let state = self.state.get_mut();
        *state = match mem::replace(state.settle(), DELETED) {
            State::Live(storage) => match storage.into_leaves() {
                Ok(memory) => {
                    let leaves = self.shape.leaves().iter().cloned().zip(memory);
                    let whole =
                        |(array, memory)| Self::defined(&self.device, Shape::from(array), [memory]);
                    return Ok(leaves.map(whole).collect());
                }
                Err(storage) => State::Live(storage),
            },
            other => other,
        };
        let error = self.with_storage(|_| ()).err().unwrap_or_else(|| {
            let Self { shape, device, .. } = &self;
            let message = format!("the buffer {shape} on {device} is in use, or is not defined");
            Error::new(ErrorKind::InvalidState, message)
        });
        Err(Returned::new(error, self))
    }

    #[inline]
    pub(super) fn as_array(&self) -> Result<&ArrayShape> {
        super::access::array(&self.shape)
    }

    /// Calls `visit` under the lock, if the buffer is there to be used.
    #[inline]
    pub(super) fn with_storage<T>(&self, visit: impl FnOnce(&Arc<Storage>) -> T) -> Result<T> {
        match self.state.lock().settle() {
            State::Live(storage) => Ok(visit(storage)),
            other => Err(self.unavailable(other)),
        }
    }

    /// Moves to `next`, unless an external reference holds the memory in place.
    pub(super) fn take_storage(&self, next: State) -> Result<Arc<Storage>> {
        let mut state = self.state.lock();
        let storage = match state.settle() {
            State::Live(storage) if storage.pins.load(Relaxed) == 0 => storage.clone(),
            other => return Err(self.unavailable(other)),
        };
        *state = next;
        Ok(storage)
    }

    #[cold]
    fn unavailable(&self, state: &State) -> Error {
        let Self { shape, device, .. } = self;
        let why = match state {
            State::Live(_) => "is pinned by an external reference or a view".to_owned(),
            State::Offered(_) => "has a donation open".to_owned(),
            State::Gone(how) => format!("has been {how}"),
        };
        Error::new(
            ErrorKind::InvalidState,
            format!("the buffer {shape} on {device} {why}"),
        )
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = match self.state.lock().settle() {
            State::Live(storage) => match storage.outcome() {
                None => "pending",
                Some(Ok(())) => "ready",
                Some(Err(_)) => "failed",
            },
            State::Offered(_) => "donation open",
            State::Gone(how) => how,
        };
        write!(f, "Buffer({} on {}, {state})", self.shape, self.device)
    }
}
