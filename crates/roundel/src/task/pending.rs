//! Work that owns the caller's memory while it runs, and hands it back.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Instant;

use super::slot::{self, Reader, Writer};
use super::token::Token;
use crate::{Result, Returned};

/// Work in progress that owns some memory `M`, and hands it back whether it succeeds or fails.
///
/// Dropping it does not stop the work; the memory is then dropped when the work ends.
#[must_use = "the memory and any error come back through this"]
pub struct Pending<M>(Reader<M>);

/// The working side of a [`Pending`]. The memory stays at one address until it is finished.
pub(crate) struct Loan<M>(Writer<M>);

impl<M: Send + 'static> Pending<M> {
    #[inline]
    pub(crate) fn new(memory: M) -> (Loan<M>, Self) {
        let (writer, reader) = slot::pair(Some(memory));
        (Loan(writer), Self(reader))
    }

    /// Resolves when the work ends.
    pub fn token(&self) -> &Token {
        self.0.token()
    }

    /// Blocks until the work ends, and hands the memory back.
    pub fn wait(mut self) -> Result<M, Returned<M>> {
        let outcome = self.token().wait();
        self.hand_back(outcome)
    }

    /// Blocks until the work ends, or fails with [`Timeout`](crate::ErrorKind::Timeout) at
    /// `deadline` while it goes on. Either way the memory stays here, for [`Self::wait`].
    pub fn wait_until(&self, deadline: Instant) -> Result<()> {
        self.token().wait_until(deadline)
    }

    fn hand_back(&mut self, outcome: Result<()>) -> Result<M, Returned<M>> {
        let memory = self.0.take().expect("polled after it had completed");
        match outcome {
            Ok(()) => Ok(memory),
            Err(error) => Err(Returned::new(error, memory)),
        }
    }
}

impl<M: Send + 'static> Future for Pending<M> {
    type Output = Result<M, Returned<M>>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let pending = self.get_mut();
        (pending.0.poll_outcome(context)).map(|outcome| pending.hand_back(outcome))
    }
}

impl<M> fmt::Debug for Pending<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pending").field(self.0.token()).finish()
    }
}

impl<M> Loan<M> {
    pub(crate) fn finish(self, outcome: Result<()>) {
        self.0.finish(outcome);
    }
}

impl<M> Deref for Loan<M> {
    type Target = M;

    fn deref(&self) -> &M {
        self.0.get().expect("a loan holds its memory")
    }
}

impl<M> DerefMut for Loan<M> {
    fn deref_mut(&mut self) -> &mut M {
        self.0.get_mut().as_mut().expect("a loan holds its memory")
    }
}
