//! The consumer's side: the claim that waits, and the lease that it yields.

use std::fmt;
use std::ops::Deref;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use super::table::{Refusal, Ticket};
use crate::task::{Loan, Resolver, Token};
use crate::wait::sync::Mutex;
use crate::{Error, ErrorKind, Result};

/// What a producer sends. If it is dropped before it becomes a lease, the producer learns that it
/// was abandoned.
pub(super) struct Parcel<M, D> {
    pub(super) loan: Loan<M>,
    pub(super) metadata: D,
}

type Tray<M, D> = Arc<Mutex<Option<Parcel<M, D>>>>;

/// The table's end of a [`Claim`].
pub(super) struct Inbox<M, D> {
    tray: Tray<M, D>,
    matched: Resolver<()>,
}

impl<M, D> Inbox<M, D> {
    pub(super) fn deliver(self, parcel: Parcel<M, D>) {
        *self.tray.lock() = Some(parcel);
        self.matched.resolve(());
    }

    pub(super) fn fail(self, error: Error) {
        self.matched.fail(error);
    }
}

/// A consumer's request, which ends in a [`Lease`] or an error. It is also a `Future`.
///
/// Dropping it cancels it. If it had been matched by then, the producer gets its memory back with
/// [`ErrorKind::Abandoned`], since nobody read it.
#[must_use = "dropping a claim cancels it"]
pub struct Claim<M, D = ()> {
    tray: Tray<M, D>,
    matched: Token,
    ticket: Option<Ticket>,
}

impl<M, D> Claim<M, D> {
    pub(super) fn new(arrive: impl FnOnce(Inbox<M, D>) -> Option<Ticket>) -> Self {
        let tray = Arc::new(Mutex::new(None));
        let (resolver, matched) = Token::pending();
        let ticket = arrive(Inbox {
            tray: Arc::clone(&tray),
            matched: resolver,
        });
        Self {
            tray,
            matched,
            ticket,
        }
    }

    /// Blocks until the claim is matched or fails.
    pub fn wait(self) -> Result<Lease<M, D>> {
        self.matched.wait()?;
        self.collect()
    }

    /// Blocks until [`wait`](Self::wait) would not, or until `deadline`. Timing out here leaves the
    /// claim waiting, unlike the deadline of [`Terms::deadline`](super::Terms::deadline).
    pub fn wait_until(&self, deadline: Instant) -> Result<()> {
        self.matched.wait_until(deadline)
    }

    /// Resolves when the claim is matched or fails.
    pub fn token(&self) -> &Token {
        &self.matched
    }

    fn collect(&self) -> Result<Lease<M, D>> {
        let parcel = self.tray.lock().take();
        let taken = || {
            Error::new(
                ErrorKind::InvalidState,
                "the claim has already given its lease",
            )
        };
        let Parcel { loan, metadata } = parcel.ok_or_else(taken)?;
        let loan = Some(loan);
        Ok(Lease { loan, metadata })
    }
}

impl<M, D> Future for Claim<M, D> {
    type Output = Result<Lease<M, D>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let matched = Pin::new(&mut self.matched).poll(context);
        matched.map(|matched| matched.and_then(|()| self.collect()))
    }
}

impl<M, D> Drop for Claim<M, D> {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket.as_ref().filter(|_| !self.matched.is_resolved()) {
            ticket.withdraw(Refusal::Cancelled);
        }
    }
}

impl<M, D> fmt::Debug for Claim<M, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Claim").field(&self.matched).finish()
    }
}

/// Read access to the producer's own memory. It may outlive its table.
///
/// Dropping it gives the memory back as a success, or with [`ErrorKind::Panicked`] during a panic.
pub struct Lease<M, D = ()> {
    /// `None` only while the lease is ending.
    loan: Option<Loan<M>>,
    metadata: D,
}

impl<M, D> Lease<M, D> {
    /// What the producer sent with its memory.
    pub fn metadata(&self) -> &D {
        &self.metadata
    }

    /// Gives the memory back, with `error` for the producer.
    pub fn fail(mut self, error: Error) {
        self.end(Err(error));
    }

    fn end(&mut self, outcome: Result<()>) {
        if let Some(loan) = self.loan.take() {
            loan.finish(outcome);
        }
    }
}

impl<M, D> Deref for Lease<M, D> {
    type Target = M;

    fn deref(&self) -> &M {
        self.loan
            .as_ref()
            .expect("a lease holds its loan until it ends")
    }
}

impl<M, D> Drop for Lease<M, D> {
    fn drop(&mut self) {
        self.end(match std::thread::panicking() {
            true => Err(Error::new(
                ErrorKind::Panicked,
                "the consumer panicked during its lease",
            )),
            false => Ok(()),
        });
    }
}

impl<M, D> fmt::Debug for Lease<M, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease").finish_non_exhaustive()
    }
}
