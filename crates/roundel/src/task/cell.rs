//! A value that will exist later, and the producer's end of it.

use std::fmt;
use std::ops::Deref;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Instant;

use super::node::Node;
use super::slot::{self, Reader, Writer};
use super::spawner::Spawner;
use super::token::Token;
use crate::error::catch;
use crate::{Error, Result};

pub(super) enum Payload<T> {
    Own(T),
    /// The cell that owns the value. It is never itself forwarded, so reading takes one step.
    Forwarded(AsyncCell<T>),
}

/// A value that is pending, and then for good either there or failed.
///
/// Clones share the value, which is dropped with the last of them. A cell can be polled, waited
/// for, called back from, or awaited on any executor.
///
/// ```
/// use roundel::task::AsyncCell;
///
/// let (resolver, cell) = AsyncCell::pending();
/// let doubled = cell.map(|n| Ok(n * 2));
/// std::thread::spawn(move || resolver.resolve(21));
/// assert_eq!(doubled.wait()?, &42);
/// # Ok::<(), roundel::Error>(())
/// ```
pub struct AsyncCell<T>(pub(super) Reader<Payload<T>>);

impl<T: Send + Sync + 'static> AsyncCell<T> {
    /// A pending cell, and the resolver that settles it.
    #[inline]
    pub fn pending() -> (Resolver<T>, Self) {
        let (writer, reader) = slot::pair(None);
        (Resolver(writer), Self(reader))
    }

    /// A cell that holds `value`.
    pub fn ready(value: T) -> Self {
        let (resolver, cell) = Self::pending();
        resolver.resolve(value);
        cell
    }

    /// A cell that has failed with `error`.
    pub fn failed(error: Error) -> Self {
        let (resolver, cell) = Self::pending();
        resolver.fail(error);
        cell
    }

    /// The cell without its value.
    #[inline]
    pub fn token(&self) -> &Token {
        self.0.token()
    }

    /// The value or the error, or `None` while the cell is pending.
    #[inline]
    pub fn try_get(&self) -> Option<Result<&T>> {
        Some(self.token().try_get()?.map(|()| self.value()))
    }

    /// Blocks until the cell resolves.
    ///
    /// If the cell is that of a task which is still queued, this thread may run the task itself.
    /// It never runs one that it is not waiting for.
    #[inline]
    pub fn wait(&self) -> Result<&T> {
        self.token().wait().map(|()| self.value())
    }

    /// Blocks until the cell resolves, or fails with [`Timeout`](crate::ErrorKind::Timeout) at
    /// `deadline`, which leaves the cell as it was.
    pub fn wait_until(&self, deadline: Instant) -> Result<&T> {
        self.token().wait_until(deadline).map(|()| self.value())
    }

    /// Calls `waiter` once with the value or the error.
    ///
    /// It runs on the thread that resolves the cell, after the waiters registered before it, or on
    /// this thread if the cell is resolved. Waiters never nest: one released from inside another
    /// runs when that one returns. A waiter's panic stops neither the resolver nor other waiters.
    pub fn on_ready(&self, waiter: impl FnOnce(Result<&T>) + Send + 'static) {
        let cell = self.clone();
        (self.token()).on_ready(move |outcome| waiter(outcome.map(|()| cell.value())));
    }

    /// As [`Self::on_ready`], but `waiter` runs as a task of `spawner`.
    pub fn on_ready_in(&self, spawner: &Spawner, waiter: impl FnOnce(Result<&T>) + Send + 'static) {
        let cell = self.clone();
        spawner.spawn_after_any_outcome([self.token()], move || {
            waiter(cell.wait());
            Ok(())
        });
    }

    /// A cell for `convert` of this one's value, run as a waiter. An error skips it and flows on.
    pub fn map<U: Send + Sync + 'static>(
        &self,
        convert: impl FnOnce(&T) -> Result<U> + Send + 'static,
    ) -> AsyncCell<U> {
        let (resolver, mapped) = AsyncCell::pending();
        resolver.0.node().set_source(self.0.node().clone());
        self.on_ready(|value| {
            let mapped = catch("a cell's map", || convert(value?));
            resolver.complete(mapped.map_err(|error| error.of_work("a cell's map")));
        });
        mapped
    }

    /// As [`Self::map`], but `convert` runs as a task of `spawner`.
    #[inline]
    pub fn then<U: Send + Sync + 'static>(
        &self,
        spawner: &Spawner,
        convert: impl FnOnce(&T) -> Result<U> + Send + 'static,
    ) -> AsyncCell<U> {
        let cell = self.clone();
        spawner.start(&[self.0.node()], false, move || convert(cell.value()))
    }

    /// The cell that owns the value of this one, which has succeeded.
    #[inline]
    fn owner(&self) -> &Self {
        match self.0.get() {
            Some(Payload::Forwarded(owner)) => owner,
            _ => self,
        }
    }

    /// The value of a cell that has succeeded.
    #[inline]
    pub(super) fn value(&self) -> &T {
        match self.owner().0.get() {
            Some(Payload::Own(value)) => value,
            _ => unreachable!("a cell that succeeded has a value"),
        }
    }
}

impl<T: Send + Sync> Clone for AsyncCell<T> {
    #[inline]
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: Send + Sync + 'static> Future for AsyncCell<T> {
    type Output = Result<Resolved<T>>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let cell = self.get_mut();
        (cell.0.poll_outcome(context)).map_ok(|()| Resolved(cell.clone()))
    }
}

impl<T: fmt::Debug + Send + Sync + 'static> fmt::Debug for AsyncCell<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.try_get() {
            None => f.write_str("AsyncCell(pending)"),
            Some(outcome) => f.debug_tuple("AsyncCell").field(&outcome).finish(),
        }
    }
}

/// The value of an awaited [`AsyncCell`], still shared with the cell's clones.
pub struct Resolved<T>(AsyncCell<T>);

impl<T: Send + Sync + 'static> Deref for Resolved<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.value()
    }
}

impl<T: fmt::Debug + Send + Sync + 'static> fmt::Debug for Resolved<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        T::fmt(self, f)
    }
}

/// The producer's end of a cell or token. Dropping it unused fails the cell with
/// [`Abandoned`](crate::ErrorKind::Abandoned).
///
/// Resolving consumes it, so a cell cannot be resolved twice:
///
/// ```compile_fail,E0382
/// let (resolver, _cell) = roundel::task::AsyncCell::pending();
/// resolver.resolve(1);
/// resolver.resolve(2);
/// ```
#[must_use = "dropping a resolver fails its cell"]
pub struct Resolver<T>(Writer<Payload<T>>);

impl<T: Send + Sync + 'static> Resolver<T> {
    /// Gives the cell its value, and runs its waiters.
    #[inline]
    pub fn resolve(self, value: T) {
        self.settle(Ok(Payload::Own(value)));
    }

    /// Gives the cell its error, and runs its waiters.
    pub fn fail(self, error: Error) {
        self.settle(Err(error));
    }

    /// Resolves or fails the cell, as `result` says.
    #[inline]
    pub fn complete(self, result: Result<T>) {
        self.settle(result.map(Payload::Own));
    }

    /// Gives the cell the value, shared, or the error of `source`, when that resolves.
    ///
    /// Cells forwarded to each other in a ring fail with
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument).
    pub fn forward(self, source: &AsyncCell<T>) {
        if closes_ring(self.0.node(), source.0.node()) {
            return self.fail(Error::invalid("a cell was forwarded, in a ring, to itself"));
        }
        let cell = source.clone();
        source.token().on_ready(move |outcome| {
            self.settle(outcome.map(|()| Payload::Forwarded(cell.owner().clone())));
        });
    }

    #[inline]
    fn settle(mut self, result: Result<Payload<T>>) {
        let outcome = result.map(|payload| *self.0.get_mut() = Some(payload));
        self.0.finish(outcome);
    }
}

impl<T> fmt::Debug for Resolver<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Resolver")
    }
}

/// Links `node` to `source`, and says whether following the links leads back to it.
///
/// The link is made before the walk, so of two threads closing one ring at least one sees it.
fn closes_ring(node: &Node, source: &Node) -> bool {
    node.set_source(source.clone());
    node.state.load().is_followed()
        && std::iter::successors(Some(source.clone()), |link| link.source())
            .any(|link| link.is(node))
}
