//! The asynchronous calls, which own their memory until they end.

use std::time::Duration;

use super::Communicator;
use super::engine::{Memory, Request};
use super::mail::{Received, Route, Transfer};
use super::op::Op;
use super::span::{Operands, Span};
use crate::task::{Loan, Pending, Token};
use crate::tensor::Element;
use crate::{Error, Result};

struct Owned<M> {
    loan: Loan<M>,
    operands: Result<Operands>,
    /// Stores what a receive got.
    report: fn(&mut M, Received),
}

// SAFETY: the operands were borrowed from the loan's memory, which stays where it is and is not used
// again before `finish`.
unsafe impl<M: Send + 'static> Memory for Owned<M> {
    fn open(&mut self) -> Result<Operands> {
        self.operands.clone()
    }

    fn finish(mut self: Box<Self>, outcome: Result<Received>) {
        let outcome = outcome.map(|received| (self.report)(&mut self.loan, received));
        self.loan.finish(outcome);
    }
}

impl Communicator {
    /// Starts any collective from `input` to `output`, and returns without waiting for other ranks.
    ///
    /// The call takes its place in the rank's order now, and goes on while the caller does other
    /// work. Both come back through the [`Pending`], after a failure too.
    pub fn start<T, I, O>(&self, op: &Op, input: I, output: O) -> Pending<(I, O)>
    where
        T: Element,
        I: AsRef<[T]> + Send + 'static,
        O: AsMut<[T]> + Send + 'static,
    {
        let borrow =
            |(input, output): &mut (I, O)| Operands::apart(input.as_ref(), output.as_mut());
        let request = Request::Collective(op.clone());
        self.start_owned(request, (input, output), borrow, |_, _| ())
    }

    /// Starts an all-reduce, a reduce or a broadcast with `data` as both its input and its output.
    pub fn start_in_place<T, M>(&self, op: &Op, data: M) -> Pending<M>
    where
        T: Element,
        M: AsMut<[T]> + Send + 'static,
    {
        let borrow = |data: &mut M| Operands::in_place(Span::of_mut(data.as_mut()), T::DTYPE);
        self.start_owned(Request::Collective(op.clone()), data, borrow, |_, _| ())
    }

    /// Starts a [send](Self::send).
    pub fn start_send<T, M>(&self, to: impl Into<Route>, data: M) -> Pending<M>
    where
        T: Element,
        M: AsRef<[T]> + Send + 'static,
    {
        let borrow = |data: &mut M| Operands::apart(M::as_ref(data), &mut []);
        let request = Request::Transfer(Transfer::send(to.into()));
        self.start_owned(request, data, borrow, |_, _| ())
    }

    /// Starts a [receive](Self::receive). After a failure the [`Received`] counts no elements.
    pub fn start_receive<T, M>(&self, from: impl Into<Route>, data: M) -> Pending<(M, Received)>
    where
        T: Element,
        M: AsMut<[T]> + Send + 'static,
    {
        let borrow = |(data, _): &mut (M, Received)| Operands::apart(&[], data.as_mut());
        let request = Request::Transfer(Transfer::receive(from.into()));
        self.start_owned(request, (data, Received::NOTHING), borrow, |memory, got| {
            memory.1 = got;
        })
    }

    /// Takes this rank's place in a collective only to fail it with `cause`, on every rank. The
    /// group stays usable. This is for arguments that cannot be made into slices.
    ///
    /// It returns at once. The token fails when the other ranks have been told.
    pub(crate) fn refuse(&self, op: &Op, cause: Error) -> Token {
        let refusal = |_: &mut ()| (Request::Collective(op.clone()), Err(cause));
        self.start_described((), refusal, |_, _| ()).token().clone()
    }

    /// Advances this rank's started calls on this thread until `token` resolves, for `limit` at
    /// most. It spins, which spares a small call the waking of another thread: keep the limit short.
    pub(crate) fn hasten(&self, token: &Token, limit: Duration) {
        self.engine.hasten(token, limit);
    }

    /// The ranks that this rank's current collective is waiting for. They may be arriving, so this
    /// is for messages. Other hosts have to be asked, which takes a second if one is lost.
    pub(crate) fn missing_ranks(&self) -> Vec<usize> {
        let link = &self.engine.link;
        match &link.hosts {
            Some(hosts) if hosts.is_in_collective(link) => hosts.culprits(link).0,
            Some(_) => Vec::new(),
            None => link.peers().filter(|&rank| link.is_missing(rank)).collect(),
        }
    }

    fn start_owned<M: Send + 'static>(
        &self,
        request: Request,
        memory: M,
        borrow: impl FnOnce(&mut M) -> Operands,
        report: fn(&mut M, Received),
    ) -> Pending<M> {
        self.start_described(memory, |memory| (request, Ok(borrow(memory))), report)
    }

    /// `describe` runs once, on the memory in its final place, so it need not give the same twice.
    pub(super) fn start_described<M: Send + 'static>(
        &self,
        memory: M,
        describe: impl FnOnce(&mut M) -> (Request, Result<Operands>),
        report: fn(&mut M, Received),
    ) -> Pending<M> {
        let (mut loan, pending) = Pending::new(memory);
        let (request, operands) = describe(&mut loan);
        let owned = Owned {
            loan,
            operands,
            report,
        };
        self.engine.start(request, Box::new(owned));
        pending
    }
}
