//! Tokens, values and groups as bare pointers with counted references, for compiled code.

mod alarm;
mod coroutine;
mod fiber;
mod inline;
mod limit;
mod lineage;

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;

pub use coroutine::Continuation;

use self::coroutine::Coroutine;
pub(super) use self::inline::Tie;
use super::cell::{AsyncCell, Payload};
use super::group::Members;
use super::node::Node;
use super::slot::{self, Reader};
use super::{Pool, Token, Value};
use crate::{Error, Result};

/// Marks the pointer of a value. A value's references are its node's readers, so that it lives
/// exactly as a cell's payload does. Those of a token or a group are the node's own.
const VALUE_TAG: usize = 1;

/// A token, a value or a group. Copying it counts no reference.
///
/// # Safety
/// Every unsafe method needs the object to be alive throughout, by a reference that the caller has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Object(NonNull<c_void>);

#[allow(clippy::missing_safety_doc, reason = "the type states it once")]
impl Object {
    /// The object whose pointer this is, unless it is null.
    #[inline]
    pub fn from_ptr(pointer: *mut c_void) -> Option<Self> {
        NonNull::new(pointer).map(Self)
    }

    /// The pointer that compiled code is given.
    #[inline]
    pub fn as_ptr(self) -> *mut c_void {
        self.0.as_ptr()
    }

    fn of_node(node: Node) -> Self {
        Self(node.into_raw())
    }

    fn of_reader(reader: Reader<Payload<Value>>) -> Self {
        Self(reader.into_raw().map_addr(|address| address | VALUE_TAG))
    }

    fn is_value(self) -> bool {
        self.0.addr().get() & VALUE_TAG != 0
    }

    #[inline]
    unsafe fn node(self) -> ManuallyDrop<Node> {
        // SAFETY: without its tag the pointer came from `into_raw`, and the copy is not dropped.
        unsafe { ManuallyDrop::new(Node::from_raw(self.0.byte_sub(self.is_value().into()))) }
    }

    /// The object must be a value.
    #[inline]
    unsafe fn reader(self) -> ManuallyDrop<Reader<Payload<Value>>> {
        // SAFETY: a value's pointer was a reader's, and the copy is not dropped.
        unsafe { ManuallyDrop::new(Reader::from_node(ManuallyDrop::into_inner(self.node()))) }
    }

    /// A pending token with two references, one of which [`Self::settle`] drops.
    #[inline]
    pub fn new_token() -> Self {
        let [own, settlers, noted] = Coroutine::node();
        own.node().state.open_unshared();
        lineage::note_token(noted);
        std::mem::forget(settlers);
        Self::of_node(own.erase())
    }

    /// A pending value of `len` bytes, counted as a token is. If they cannot be had, `report` is told
    /// why, and the value will fail.
    #[inline]
    pub fn new_value(len: Result<usize>, report: impl FnOnce(Error)) -> Self {
        let (value, error) = match len.and_then(|len| Value::zeroed(len, 1)) {
            Ok(value) => (Some(Payload::Own(value)), None),
            Err(error) => (None, Some(error)),
        };
        let reader = slot::unwritten(value);
        let node = reader.node();
        node.state.open_unshared();
        node.state.add_readers(1);
        if let Some(error) = error {
            node.record(error.clone());
            report(error);
        }
        lineage::note_value(node.clone());
        Self::of_reader(reader)
    }

    /// A group with one reference. Without a `size` it is complete, and has failed.
    #[inline]
    pub fn new_group(size: Result<usize>) -> Self {
        let [group] = Members::node(*size.as_ref().unwrap_or(&0));
        size.err()
            .into_iter()
            .for_each(|it| group.node().record(it));
        Self::of_node(group.erase())
    }

    /// `token`, with one reference. Only its resolver can settle it.
    pub fn from_token(token: &Token) -> Self {
        let node = token.node().cloned();
        Self::of_node(node.unwrap_or_else(|| AsyncCell::ready(()).0.node().clone()))
    }

    /// `cell`, with one reference. Only its resolver can settle it.
    pub fn from_cell(cell: &AsyncCell<Value>) -> Self {
        Self::of_reader(cell.0.clone())
    }

    /// The object's completion.
    pub unsafe fn to_token(self) -> Token {
        // SAFETY: the caller has a reference.
        Token::over(Node::clone(&*unsafe { self.node() }))
    }

    /// The cell that the object is, if it is a value.
    pub unsafe fn to_cell(self) -> Option<AsyncCell<Value>> {
        // SAFETY: the caller has a reference, to a value.
        (self.is_value()).then(|| AsyncCell(Reader::clone(&*unsafe { self.reader() })))
    }

    /// Adds `count` references.
    #[inline]
    pub unsafe fn add_references(self, count: usize) {
        // SAFETY: the caller has a reference.
        let node = unsafe { self.node() };
        match self.is_value() {
            true => node.state.add_readers(count),
            false => node.acquire(count),
        }
    }

    /// Gives up `count` references, at least one, which must be the caller's.
    #[inline]
    pub unsafe fn drop_references(self, count: usize) {
        // SAFETY: the caller gives these references up, and keeps one until the last step.
        unsafe {
            let node = self.node();
            if !self.is_value() {
                return Node::give_up(&node, count);
            }
            if count > 1 {
                node.state.remove_readers(count - 1);
            }
            drop(ManuallyDrop::into_inner(self.reader()));
        }
    }

    /// Resolves a token or value made here, and drops the reference kept for that. Changes nothing,
    /// and returns `false`, for any other object and for a second call.
    #[inline]
    pub unsafe fn settle(self, outcome: Result<()>) -> bool {
        // SAFETY: the caller has a reference, or else the object still has the one kept for this.
        let node = unsafe { self.node() };
        if !node.state.close() {
            return false;
        }
        outcome.err().into_iter().for_each(|it| node.record(it));
        node.finish();
        // SAFETY: closing the node won the reference that was kept for this.
        unsafe { self.drop_references(1) };
        true
    }

    /// Whether its outcome is final.
    #[inline]
    pub unsafe fn is_resolved(self) -> bool {
        // SAFETY: the caller has a reference.
        unsafe { self.node() }.is_resolved()
    }

    /// Whether it has failed, or is pending and will.
    #[inline]
    pub unsafe fn has_error(self) -> bool {
        // SAFETY: the caller has a reference.
        unsafe { self.node() }.error().is_some()
    }

    /// Blocks until it resolves, either way. In a [`Continuation`] whose own waiter could go on, it
    /// may return on another thread.
    #[inline]
    pub unsafe fn wait(self) {
        lineage::forget();
        // SAFETY: the caller has a reference, and `Continuation::new` allows the change of thread.
        unsafe { inline::wait(&self.node()) }
    }

    /// Has `continuation` run once this has resolved, either way.
    #[inline]
    pub unsafe fn then(self, continuation: Continuation<'_>) {
        // SAFETY: the caller has a reference.
        continuation.run_after(&*unsafe { self.node() });
    }

    /// A value's bytes, or null if it has none. One that was not made here must have resolved.
    #[inline]
    pub unsafe fn storage(self) -> *mut u8 {
        if !self.is_value() {
            return std::ptr::null_mut();
        }
        // SAFETY: the caller has a reference, and nothing replaces the payload any more.
        match unsafe { self.reader().peek() } {
            Some(Payload::Own(value)) => value.address(),
            Some(Payload::Forwarded(owner)) => owner.value().address(),
            None => std::ptr::null_mut(),
        }
    }

    /// Adds `member` to this, which must have come from [`Self::new_group`], and returns its place.
    #[inline]
    pub unsafe fn add(self, member: Self) -> Result<usize> {
        // SAFETY: the caller has a reference to each, and a group's body is its members.
        unsafe {
            let group = self.node();
            (group.body_as::<Members>()).add(&group, Some(&member.node()))
        }
    }
}

/// Waits until `pool` has nothing to run, and says whether it has no blocked task either.
/// From inside one of its tasks it returns `false` at once.
pub fn drain(pool: &Pool) -> bool {
    lineage::forget();
    pool.drain()
}
