//! A started receive, which lasts only as long as the Python object that stands for it.

use std::time::{Duration, Instant};

use pyo3::prelude::*;
use roundel::__private::PostedReceive;
use roundel::__private::prelude::*;
use roundel::Error;
use roundel::collective::Received;
use roundel::task::Token;

use crate::lifecycle::Local;

/// Dropping it withdraws the receive, unless that has its message.
pub(crate) struct Posted(Local<(PostedReceive, Token)>);

/// The group's limit for a receive runs while one of these exists.
pub(crate) struct Waiting(Local<PostedReceive>);

impl Posted {
    /// `end` resolves once the receive has ended.
    pub(crate) fn new(receive: PostedReceive, end: Token) -> Self {
        Self(Local::new((receive, end)))
    }

    /// The receive, unless it has ended or belongs to the parent of a forked child.
    fn unfinished(&self) -> Option<&PostedReceive> {
        let (receive, end) = self.0.here()?;
        (!end.is_resolved()).then_some(receive)
    }

    /// Returns whether that was in time.
    pub(crate) fn cancel(&self, py: Python<'_>) -> bool {
        (self.unfinished()).is_some_and(|receive| py.detach(|| receive.cancel()))
    }

    /// For a receive that could not be cancelled. The limit is far longer than that ever takes.
    pub(crate) fn await_end(&self) {
        if let Some((_, end)) = self.0.here() {
            _ = end
                .wait_until(Instant::now() + Duration::from_secs(10))
                .inspect_err(Error::leave_unread);
        }
    }

    /// Gives the message that this `got`, at the start of `data`, its place again.
    pub(crate) fn put_back(&self, got: Received, data: &[u8]) {
        if let Some((receive, _)) = self.0.here() {
            receive.put_back(got, data);
        }
    }

    /// Call this as a wait begins, without the GIL.
    pub(crate) fn drive(&self, deadline: Instant) {
        if let Some((receive, end)) = self.0.here() {
            receive.drive_until(end, deadline);
        }
    }

    pub(crate) fn waiting(&self) -> Option<Waiting> {
        let receive = self.unfinished()?;
        receive.wait_began();
        Some(Waiting(Local::new(receive.clone())))
    }
}

impl Drop for Posted {
    fn drop(&mut self) {
        if let Some(receive) = self.unfinished() {
            Python::try_attach(|py| py.detach(|| receive.cancel()))
                .unwrap_or_else(|| receive.cancel());
        }
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        if let Some(receive) = self.0.here() {
            receive.wait_ended();
        }
    }
}
