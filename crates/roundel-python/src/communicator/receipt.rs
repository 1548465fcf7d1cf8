//! A receive in the background, whose message is either claimed or given back, and never both.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use roundel::__private::prelude::*;
use roundel::collective::{Received, Route};
use roundel::task::{AsyncCell, Resolver};
use roundel::{Communicator, Error, ErrorKind, Result};

use super::operand::Operand;
use crate::cell::Value;
use crate::lock;
use crate::posted::{Posted, Waiting};

enum State {
    Unfinished(Resolver<Value>),
    /// The message has come, and nobody has asked for the outcome.
    Unclaimed(Operand, Received),
    GivenBack,
    /// The cell's outcome stands.
    Settled,
}

/// What the cell of a receive has beside its outcome. It is not for use in a forked child.
pub(crate) struct Receipt {
    posted: Posted,
    state: Arc<Mutex<State>>,
    /// Whether the caller may know that the message has come, without having claimed it.
    may_be_seen: AtomicBool,
}

impl Drop for Receipt {
    /// A message that nobody knows of goes to the next receive.
    fn drop(&mut self) {
        if *self.may_be_seen.get_mut() {
            return;
        }
        Python::try_attach(|py| self.withdraw(py));
    }
}

fn withdrawn() -> Error {
    Error::new(ErrorKind::Cancelled, "the receive was cancelled")
}

impl Receipt {
    /// Starts a receive. This may do some of the work, so it should not hold the GIL.
    pub(super) fn post(
        comm: &Communicator,
        from: Route,
        data: Operand,
    ) -> (AsyncCell<Value>, Self) {
        let (resolver, cell) = AsyncCell::pending();
        let state = Arc::new(Mutex::new(State::Unfinished(resolver)));
        let shared = state.clone();
        let receive = comm.post_receive(from, data, move |mut data, outcome| {
            let outcome = data.deliver(outcome);
            let next = match outcome {
                Ok(got) => State::Unclaimed(data, got),
                Err(_) => State::Settled,
            };
            finish(&shared, next, outcome.map(Value::Received));
        });
        let posted = Posted::new(receive, cell.token().clone());
        let receipt = Self {
            posted,
            state,
            may_be_seen: false.into(),
        };
        (cell, receipt)
    }

    pub(crate) fn note_seen(&self) {
        self.may_be_seen.store(true, Relaxed);
    }

    pub(crate) fn drive(&self, deadline: std::time::Instant) {
        self.posted.drive(deadline);
    }

    pub(crate) fn waiting(&self) -> Option<Waiting> {
        self.posted.waiting()
    }

    /// Withdraws the receive, and returns whether that was in time. If so, the cell is done.
    pub(crate) fn cancel(&self, py: Python<'_>) -> bool {
        let in_time = self.posted.cancel(py);
        if in_time {
            finish(&self.state, State::Settled, Err(withdrawn()));
        }
        in_time
    }

    /// Fails if the message of a finished receive has been given back.
    pub(crate) fn check(&self) -> Result<()> {
        match *lock(&self.state) {
            State::GivenBack => Err(withdrawn()),
            _ => Ok(()),
        }
    }

    /// Makes the message of a finished receive the caller's, unless it has been given back.
    pub(crate) fn claim(&self) -> Result<()> {
        self.take_message(State::Settled);
        self.check()
    }

    /// Cancels the receive, or leaves a message that nobody has claimed to the next.
    pub(crate) fn withdraw(&self, py: Python<'_>) {
        if !self.cancel(py) {
            // It has ended, and some thread may be about to say so.
            py.detach(|| self.posted.await_end());
        }
        if let Some((data, got)) = self.take_message(State::GivenBack) {
            let data: &[u8] = data.as_ref();
            py.detach(|| self.posted.put_back(got, data));
        }
    }

    /// If there is an unclaimed message, returns it and goes on to `next`.
    fn take_message(&self, next: State) -> Option<(Operand, Received)> {
        let mut state = lock(&self.state);
        match std::mem::replace(&mut *state, next) {
            State::Unclaimed(data, got) => return Some((data, got)),
            other => *state = other,
        }
        None
    }
}

/// Resolves the cell. Only a receive that is withdrawn comes here twice.
fn finish(state: &Mutex<State>, next: State, outcome: Result<Value>) {
    let before = std::mem::replace(&mut *lock(state), next);
    if let State::Unfinished(resolver) = before {
        resolver.complete(outcome);
    }
}
