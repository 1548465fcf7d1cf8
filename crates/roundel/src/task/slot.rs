//! A node's payload: one writer until the node resolves, any number of readers after.
//!
//! Readers are counted apart from references, so the payload is destroyed with the last handle that
//! could read it, however long tokens and queue entries keep the node. Whichever comes last of
//! resolution and the last reader's drop destroys it; both are changes to one atomic word.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::task::{Context, Poll};

use super::node::{Attendant, Body, Claim, Node, NodeOf};
use super::token::Token;
use crate::error::contain;
use crate::wait::sync::UnsafeCell;
use crate::{Error, ErrorKind, Result};

pub(super) struct Slot<T>(UnsafeCell<Option<T>>);

// SAFETY: the writer and the last reader have the payload to themselves, which needs only `Send`.
// Shared access goes through `Reader::get` and `Reader::clone`, which ask for `Sync`.
unsafe impl<T: Send> Sync for Slot<T> {}

impl<T: Send + 'static> Body for Slot<T> {}

impl<T> Slot<T> {
    /// # Safety
    /// The caller is the slot's only writer, and `node`, which holds it, is pending.
    #[inline]
    unsafe fn publish(&self, node: &Node) {
        node.finish_with(|before| {
            if before.readers() == 0 {
                // SAFETY: no reader is left, and none can appear.
                contain(|| unsafe { self.clear() });
            }
        });
    }

    /// # Safety
    /// Nothing else is using the payload.
    #[inline]
    unsafe fn take(&self) -> Option<T> {
        // SAFETY: the caller's promise.
        self.0.with_mut(|payload| unsafe { (*payload).take() })
    }

    /// Drops the payload where it lies, which spares a copy.
    ///
    /// # Safety
    /// As for [`Self::take`].
    #[inline]
    unsafe fn clear(&self) {
        // SAFETY: the caller's promise.
        self.0.with_mut(|payload| unsafe { *payload = None });
    }
}

/// A pending node holding `payload`, with its writer and its first reader.
#[inline]
pub(super) fn pair<T: Send + 'static>(payload: Option<T>) -> (Writer<T>, Reader<T>) {
    let [one, other] = NodeOf::new(|| Slot(UnsafeCell::new(payload)));
    (
        Writer {
            node: Some(one.erase()),
            slot: PhantomData,
        },
        Reader::over(other.erase()),
    )
}

#[repr(C)]
struct Attended<T, A> {
    slot: Slot<T>,
    attendant: A,
}

impl<T: Send + 'static, A: Attendant> Body for Attended<T, A> {
    fn attendant(&self) -> Option<&dyn Attendant> {
        Some(&self.attendant)
    }
}

/// As [`pair`], with an [`Attendant`].
#[inline]
pub(super) fn attended_pair<T: Send + 'static>(
    payload: T,
    attendant: impl Attendant,
) -> (Writer<T>, Reader<T>) {
    let slot = Slot(UnsafeCell::new(Some(payload)));
    let [one, other] = NodeOf::new(|| Attended { slot, attendant });
    let (node, slot) = (Some(one.erase()), PhantomData);
    (Writer { node, slot }, Reader::over(other.erase()))
}

/// A pending node holding `payload`, which nobody can replace, with its first reader.
#[inline]
pub(super) fn unwritten<T: Send + 'static>(payload: Option<T>) -> Reader<T> {
    let [node] = NodeOf::new(|| Slot(UnsafeCell::new(payload)));
    Reader::over(node.erase())
}

/// The right to write the payload and resolve the node. Dropping it abandons the node.
pub(super) struct Writer<T> {
    /// `None` once resolved.
    node: Option<Node>,
    /// The node's body starts with this.
    slot: PhantomData<*const Slot<T>>,
}

// SAFETY: a writer owns the payload as a `Box` would.
unsafe impl<T: Send> Send for Writer<T> {}
// SAFETY: `&Writer` gives no more than `&T`.
unsafe impl<T: Send + Sync> Sync for Writer<T> {}

impl<T> Writer<T> {
    #[inline]
    pub(super) fn node(&self) -> &Node {
        self.node.as_ref().expect("finishing consumes the writer")
    }

    #[inline]
    fn slot(&self) -> &Slot<T> {
        // SAFETY: a writer is made only for a node whose body is this slot.
        unsafe { self.node().body_as() }
    }

    #[inline]
    pub(super) fn get(&self) -> Option<&T> {
        // SAFETY: readers leave the payload alone while the node is pending.
        unsafe { self.slot().0.with(|payload| (*payload).as_ref()) }
    }

    #[inline]
    pub(super) fn get_mut(&mut self) -> &mut Option<T> {
        // SAFETY: as in `get`, and the writer is borrowed mutably.
        unsafe { self.slot().0.with_mut(|payload| &mut *payload) }
    }

    #[inline]
    pub(super) fn finish(mut self, outcome: Result<()>) {
        self.finish_once(|| outcome);
    }

    #[inline]
    fn finish_once(&mut self, outcome: impl FnOnce() -> Result<()>) {
        let Some(node) = self.node.take() else { return };
        if let Err(error) = outcome() {
            node.record(error);
        }
        // SAFETY: the body is this slot, and this, its only writer, has now given it up.
        unsafe { node.body_as::<Slot<T>>().publish(&node) }
    }
}

impl<T> Drop for Writer<T> {
    #[inline]
    fn drop(&mut self) {
        self.finish_once(|| {
            let how = match std::thread::panicking() {
                true => "abandoned: its producer panicked",
                false => "abandoned: its producer was dropped before it finished",
            };
            Err(Error::new(ErrorKind::Abandoned, how))
        });
    }
}

/// A counted right to the payload, once the node is resolved.
pub(super) struct Reader<T> {
    /// All the readers of a node share one reference to it, which the last gives up.
    token: ManuallyDrop<Token>,
    /// The node's body starts with this.
    slot: PhantomData<*const Slot<T>>,
}

// SAFETY: a lone reader owns the payload as a `Box` would, and there can be a second one, or a
// shared borrow of the payload, only if it is `Sync`.
unsafe impl<T: Send> Send for Reader<T> {}
// SAFETY: as above.
unsafe impl<T: Send> Sync for Reader<T> {}

impl<T> Reader<T> {
    /// `node`'s body must start with a `Slot<T>`, and its state must count this reader.
    #[inline]
    fn over(node: Node) -> Self {
        let token = ManuallyDrop::new(Token::over(node));
        Self {
            token,
            slot: PhantomData,
        }
    }

    #[inline]
    fn slot(&self) -> &Slot<T> {
        // SAFETY: a reader is made only for a node whose body starts with this slot.
        unsafe { self.node().body_as() }
    }

    #[inline]
    pub(super) fn token(&self) -> &Token {
        &self.token
    }

    pub(super) fn poll_outcome(&mut self, context: &Context<'_>) -> Poll<Result<()>> {
        self.token.poll_outcome(context)
    }

    #[inline]
    pub(super) fn node(&self) -> &Node {
        self.token.node().expect("a reader's token has a node")
    }

    #[inline]
    pub(super) fn get(&self) -> Option<&T>
    where
        T: Sync,
    {
        // SAFETY: the writer is done, and the payload stays until the last reader goes.
        let read = || unsafe { self.slot().0.with(|payload| (*payload).as_ref()) };
        self.node().is_resolved().then(read)?
    }

    /// The payload, resolved or not.
    ///
    /// # Safety
    /// The payload is not being replaced, and the result is used only while a reader exists.
    #[inline]
    pub(super) unsafe fn peek<'a>(&self) -> Option<&'a T> {
        // SAFETY: the caller's promise.
        self.slot().0.with(|payload| unsafe { (*payload).as_ref() })
    }

    /// The node's pointer, which goes on standing for this reader.
    #[inline]
    pub(super) fn into_raw(self) -> NonNull<c_void> {
        // SAFETY: this reader is forgotten, and neither copy of the reference is dropped.
        unsafe { ManuallyDrop::new(self).node().alias() }.into_raw()
    }

    /// # Safety
    /// `node` came from [`Self::into_raw`], and stands for a reader that this now is.
    #[inline]
    pub(super) unsafe fn from_node(node: Node) -> Self {
        Self::over(node)
    }

    /// Takes the payload, if the node is resolved and this is its only reader.
    #[inline]
    pub(super) fn take(&mut self) -> Option<T> {
        let state = self.node().state.load();
        if !state.is_resolved() || state.readers() != 1 {
            return None;
        }
        // SAFETY: the writer is done, and no other reader exists or can be made from this one.
        unsafe { self.slot().take() }
    }
}

impl<T: Sync> Clone for Reader<T> {
    #[inline]
    fn clone(&self) -> Self {
        self.node().state.add_readers(1);
        // SAFETY: the new reader is counted, and only the last drops its token.
        Self::over(unsafe { self.node().alias() })
    }
}

impl<T> Drop for Reader<T> {
    #[inline]
    fn drop(&mut self) {
        self.token.stop_polling();
        let state = &self.node().state;
        let mut before = state.load();
        // The only reader of a resolved node races with nobody, and need not write to the word.
        if !before.is_resolved() || before.readers() > 1 {
            before = state.remove_readers(1);
        }
        if before.readers() == 1 {
            // SAFETY: this was the last reader, so the shared reference is its to drop.
            let node = unsafe { self.node().alias() };
            if before.is_resolved() {
                // SAFETY: the writer is done too.
                unsafe { self.slot().clear() };
            }
            drop(node);
        }
    }
}

/// What a task's node does besides making its result.
pub(super) trait Schedule: Send + Sync + 'static {
    /// As [`Body::input_resolved`].
    fn input_resolved(&self, this: &Node, error: Option<&Error>) -> bool;

    /// Whether the task runs even if an input failed or its pool is gone.
    fn always_runs(&self) -> bool;
}

/// A node whose writer is a closure stored in it, run by whoever claims the node.
#[repr(C)]
struct Computed<S, F, T> {
    result: Slot<T>,
    compute: Slot<F>,
    schedule: S,
}

/// A pending task, not yet queued, with the first reader of its result. `compute` is given the
/// error, if any, because of which it should not do its work. It must not unwind.
#[inline(always)]
pub(super) fn computed<S, F, T>(schedule: impl FnOnce() -> S, compute: F) -> (Node, Reader<T>)
where
    S: Schedule,
    F: FnOnce(Result<()>) -> Result<T> + Send + 'static,
    T: Send + 'static,
{
    let [one, other] = NodeOf::new(|| Computed {
        schedule: schedule(),
        compute: Slot(UnsafeCell::new(Some(compute))),
        result: Slot(UnsafeCell::new(None)),
    });
    (one.erase(), Reader::over(other.erase()))
}

impl<S, F, T> Body for Computed<S, F, T>
where
    S: Schedule,
    F: FnOnce(Result<()>) -> Result<T> + Send + 'static,
    T: Send + 'static,
{
    fn input_resolved(&self, this: &Node, error: Option<&Error>) -> bool {
        self.schedule.input_resolved(this, error)
    }

    fn run(&self, claim: Claim<'_>) {
        let node = claim.node();
        // SAFETY: a task is queued once, so it is claimed once, and only the claim touches this.
        let Some(compute) = (unsafe { self.compute.take() }) else {
            return;
        };
        match compute(node.outcome()) {
            // SAFETY: the claim makes this the only writer, and the node is still pending.
            Ok(value) => (self.result.0).with_mut(|result| unsafe { *result = Some(value) }),
            Err(error) => node.record(error),
        }
        // SAFETY: as above.
        unsafe { self.result.publish(node) }
    }

    fn reject(&self, claim: Claim<'_>, why: Error) {
        if !self.schedule.always_runs() {
            claim.node().record(why.of_work("a task"));
        }
        self.run(claim);
    }
}
